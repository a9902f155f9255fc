"""The launcher of the kernel that samples tokens."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from xtrain.backend.cuda import memory
from xtrain.backend.cuda.arrays import empty
from xtrain.backend.cuda.launcher import run
from xtrain.backend.types import Array, Shape, bfloat16, float32, round_up
from xtrain_kernels import sampling as kernels

NO_CUT = 0  # as a `top_k` or a `top_p`, to the kernel
NO_TOKEN = -1


def empty_logits(shape: Shape, dtype: DTypeLike) -> Array:
    """(B, V) as `sample` needs it: each row starts a vector. bfloat16 halves its passes."""
    rows, vocab = shape
    dtype = bfloat16 if dtype == bfloat16 else float32
    return empty((rows, round_up(vocab, kernels.VECTOR)), dtype)[:, :vocab]


def sample(
    logits: Array,
    points: Array,
    temperature: float,
    top_k: int,
    top_p: float,
    ends: Sequence[int],
    state: tuple[Array, ...],
) -> None:
    """A token for each row, at its point in [0, 1). The kernel describes the `state`."""
    rows, vocab = logits.shape
    if temperature == 0:  # greedy decoding
        temperature, top_k = 1, 1
    elif top_k >= vocab:
        top_k = NO_CUT
    top_p = NO_CUT if top_p == 1 or top_k == 1 else max(top_p, kernels.TINY)
    # Within these bounds, the scale times a difference of logits is never 0 times infinity.
    scale = min(max(1 / temperature, 1e-30), 1e30)
    # A kernel is compiled for each length of `ends`. Padded, one kernel serves up to three.
    ends = (*ends, *[NO_TOKEN] * (4 - len(ends) % 4))

    kernel = kernels.sample(bits=8 * logits.dtype.itemsize)
    options = float(scale), top_k, float(top_p)
    run(kernel, rows, (logits, logits.strides[0], vocab), options, points, ends, state)


def fetch(results: Array) -> Callable[[], np.ndarray]:
    """A function that gives what a contiguous array holds once the work queued so far is done."""
    read = memory.download_later(results.ptr, results.nbytes)
    return lambda: np.frombuffer(read(), results.dtype).reshape(results.shape)
