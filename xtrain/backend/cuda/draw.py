"""The launcher of the kernel that draws tokens."""

from collections.abc import Sequence
from typing import Any

from xtrain.backend.cuda.arrays import empty
from xtrain.backend.cuda.launcher import run
from xtrain.backend.types import Array, Shape, bfloat16, float32, round_up
from xtrain_kernels import draw as kernels


def empty_logits(shape: Shape, dtype: Any) -> Array:
    """(B, V) as `draw` needs it: each row starts a vector. bfloat16 halves its passes."""
    rows, vocab = shape
    dtype = bfloat16 if dtype == bfloat16 else float32
    return empty((rows, round_up(vocab, kernels.VECTOR)), dtype)[:, :vocab]


def draw(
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
    # Within these bounds, a product with a difference of logits is never 0 times infinity.
    scale = min(max(1 / (temperature or 1), 1e-30), 1e30)
    top_k = 1 if temperature == 0 else top_k if top_k < vocab else 0
    top_p = 0 if top_p == 1 or top_k == 1 else max(top_p, kernels.TINY)
    ends = (*ends, *[-1] * (4 - len(ends) % 4))  # one kernel serves up to three
    how = float(scale), top_k, float(top_p)
    kernel = kernels.draw(8 * logits.dtype.itemsize)
    run(kernel, rows, (logits, logits.strides[0], vocab), how, points, ends, state)
