"""Launchers for our flash attention. `cudnn.py` has the same `forward` and `backward`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import empty, packed
from xtrain.backend.cuda.formulas import apply_formula
from xtrain.backend.cuda.launcher import run
from xtrain.backend.settings import current
from xtrain.backend.types import Array, Attending, Mask, ceil_div, float16, float32, int32
from xtrain_kernels import flash as kernels
from xtrain_kernels import visibility
from xtrain_kernels.tiles import SIZE
from xtrain_kernels.vectors import LOG2_E

DEFAULTS = Attending()
PAIRED_FROM = 2048  # positions. On fewer, starting and ending take too much of a paired block


def forward(
    q: Array, k: Array, v: Array, mask: Mask | None, options: Attending = DEFAULTS
) -> tuple[Array, Any]:
    """q and the result are (B, T, heads, size), and k and v (B, T, kv_heads, size)."""
    batch, length, heads, size = q.shape
    scale, sizes = scale_of(options, size), (batch, length, heads, k.shape[2])
    inputs, out = _strided(readable(q), readable(k), readable(v)), empty(q.shape, q.dtype)
    statistics = empty((batch, heads, ceil_div(length, SIZE), kernels.PAGE), float32)
    common = statistics, mask, _rule(options, batch, length), scale * LOG2_E, sizes
    _run(kernels.flash_forward, q, inputs[1:], *inputs, *_strided(out), *common)
    return out, (inputs, out, scale, common)


def backward(dout: Array, saved: Any, dq: Array, dk: Array, dv: Array) -> None:
    """Overwrite dq, dk and dv."""
    inputs, out, scale, common = saved
    dout = readable(dout)
    with writable(dq) as dq:  # first, since it completes the statistics
        arguments = *inputs, *_strided(out, dout, dq), scale, *common
        _run(kernels.flash_backward_queries, dq, inputs[1:], *arguments)
    with writable(dk) as dk, writable(dv) as dv:
        arguments = *inputs, *_strided(dout, dk, dv), scale, *common
        _run(kernels.flash_backward_keys, dk, [inputs[0], *_strided(dout)], *arguments)


def scale_of(options: Attending, size: int) -> float:
    """A hidden score is -inf and is scaled with the rest, so the scale must be positive."""
    scale = size**-0.5 if options.scale is None else float(options.scale)
    limits = np.finfo(float32)
    if not float(limits.tiny) <= scale <= float(limits.max) / LOG2_E:
        raise ValueError(f"flash attention needs a positive scale that fits float32, not {scale}")
    return scale


def _rule(options: Attending, batch: int, length: int) -> tuple[Any, ...]:
    """The options as `visibility` takes them."""
    if options.window < 0:
        raise ValueError(f"a window is a number of positions, or 0 for none, not {options.window}")
    reach = min(options.window or length, length) - 1
    return (
        reach if options.window else None,
        None if options.causal else reach,
        None if options.documents is None else _survey(options.documents, batch, length),
    )


def _survey(given: Array, batch: int, length: int) -> tuple[Array, Array]:
    """The ids padded to whole tiles, and the span of tiles that each tile has to visit."""
    if given.shape != (batch, length) or given.dtype != int32:
        raise ValueError(
            f"document ids are int32 of shape {(batch, length)}, not {given.dtype} of {given.shape}"
        )
    tiles = ceil_div(length, SIZE)
    documents = empty((batch, tiles, SIZE), int32), empty((batch, tiles, 4), int32)
    run(visibility.survey_documents(), (tiles, batch), packed(given), documents, length)
    return documents


def _is_hopper() -> bool:
    return current().capability == (9, 0)


def _run(factory: Any, owned: Array, streamed: list[tuple[Array, int]], *arguments: Any) -> None:
    """A block for each tile of each head of `owned`, or for as many as it has registers for."""
    batch, length, heads, size = owned.shape
    paired, jobs = _is_hopper() and size == 128 and length >= PAIRED_FROM, batch * heads
    groups = 1 if not paired else 3 if factory is kernels.flash_forward else 2
    grid = min(jobs, kernels.GROUP), ceil_div(length, groups * SIZE), ceil_div(jobs, kernels.GROUP)
    maps = b"".join(_tensor_map(*x) for x in streamed) if paired else b""
    half, turing = "f16" if owned.dtype == float16 else "bf16", current().capability < (8, 0)
    run(factory(size, _is_hopper(), groups, half, turing), grid, *arguments, tensor_maps=maps)


def _tensor_map(x: Array, stride: int) -> bytes:
    batch, length, heads, size = x.shape
    sizes, strides = (heads * size, length, batch), (2 * stride, 2 * stride * length)
    return driver.tensor_map(x.ptr, x.dtype.name, sizes, strides, (64, SIZE, 1))


# ---- Layouts ----


def _strided(*arrays: Array) -> list[tuple[Array, int]]:
    return [(x, x.strides[1]) for x in arrays]


def _is_usable(x: Array) -> bool:
    """Whether the only gaps are between positions, all alike, and every head is aligned."""
    (_, length, heads, size), stride = x.shape, x.strides[1]
    layout = zip(x.shape, x.strides, (length * stride, stride, size, 1), strict=True)
    regular = all(count == 1 or have == want for count, have, want in layout)
    aligned = x.ptr % 16 == 0 and stride * x.dtype.itemsize % 16 == 0
    return regular and aligned and stride >= heads * size


def readable(x: Array) -> Array:
    """`x`, or a copy of it if a kernel cannot read it where it lies."""
    return x if _is_usable(x) else x.copy()


@contextlib.contextmanager
def writable(x: Array) -> Iterator[Array]:
    """`x`, or a temporary that is copied to it afterwards."""
    target = x if _is_usable(x) else empty(x.shape, x.dtype)
    yield target
    if target is not x:
        apply_formula(lambda value: value, [target], [x], None)
