"""Launchers for our flash attention. `cudnn.py` has the same `forward` and `backward`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import copy_into, empty, packed
from xtrain.backend.cuda.launcher import is_hopper, run
from xtrain.backend.settings import current
from xtrain.backend.types import Array, AttentionParams, Mask, ceil_div, float16, float32, int32
from xtrain_kernels import flash as kernels
from xtrain_kernels import visibility
from xtrain_kernels.compiler import Kernel
from xtrain_kernels.tiles import SIZE
from xtrain_kernels.vectors import LOG2_E

Strided: TypeAlias = tuple[Array, int]  # (B, T, heads, size), and the stride of its positions
Rule: TypeAlias = tuple[int | None, int | None, tuple[Array, Array] | None]

DEFAULTS = AttentionParams()
PAIRED_FROM = 2048  # positions. On fewer, starting and ending take too much of a paired block


class Saved(NamedTuple):
    qkv: list[Strided]
    out: Array
    scale: float
    last_arguments: tuple[object, ...]  # the same for all three kernels


def forward(
    q: Array, k: Array, v: Array, mask: Mask | None, options: AttentionParams = DEFAULTS
) -> tuple[Array, Saved]:
    """q and the result are (B, T, heads, size), and k and v (B, T, kv_heads, size)."""
    batch, length, heads, size = q.shape
    scale = scale_of(options, size)
    qkv = _strided(readable(q), readable(k), readable(v))
    out = empty(q.shape, q.dtype)
    statistics = empty((batch, heads, ceil_div(length, SIZE), kernels.PAGE), float32)
    sizes = batch, length, heads, k.shape[2]
    last_arguments = statistics, mask, _rule(options, batch, length), scale * LOG2_E, sizes

    arguments = *qkv, *_strided(out), *last_arguments
    _run(kernels.flash_forward, arguments, owned=q, streamed=qkv[1:])
    return out, Saved(qkv, out, scale, last_arguments)


def backward(dout: Array, saved: Saved, dq: Array, dk: Array, dv: Array) -> None:
    """Overwrite dq, dk and dv."""
    qkv, out, scale, last_arguments = saved
    dout = readable(dout)
    with writable(dq) as dq:  # first, since it completes the statistics
        arguments = *qkv, *_strided(out, dout, dq), scale, *last_arguments
        _run(kernels.flash_backward_queries, arguments, owned=dq, streamed=qkv[1:])
    with writable(dk) as dk, writable(dv) as dv:
        arguments = *qkv, *_strided(dout, dk, dv), scale, *last_arguments
        _run(kernels.flash_backward_keys, arguments, owned=dk, streamed=[qkv[0], *_strided(dout)])


def scale_of(options: AttentionParams, size: int) -> float:
    """A hidden score is -inf and is scaled with the rest, so the scale must be positive."""
    scale = size**-0.5 if options.scale is None else float(options.scale)
    limits = np.finfo(float32)
    if not float(limits.tiny) <= scale <= float(limits.max) / LOG2_E:
        raise ValueError(f"flash attention needs a positive scale that fits float32, not {scale}")
    return scale


def _rule(options: AttentionParams, batch: int, length: int) -> Rule:
    """The options as `visibility` takes them."""
    if options.window < 0:
        raise ValueError(f"a window is a number of positions, or 0 for none, not {options.window}")
    reach = min(options.window or length, length) - 1
    behind = reach if options.window else None
    ahead = None if options.causal else reach
    documents = None if options.documents is None else _survey(options.documents, batch, length)
    return behind, ahead, documents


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


def _run(
    factory: Callable[..., Kernel],
    arguments: tuple[object, ...],
    owned: Array,
    streamed: list[Strided],
) -> None:
    """Each warp group owns one tile of one head of `owned`, and reads `streamed` tile by tile."""
    batch, length, heads, size = owned.shape
    groups, tensor_maps = 1, b""
    if is_hopper() and size == 128 and length >= PAIRED_FROM:  # see `xtrain_kernels/streams.py`
        groups = 3 if factory is kernels.flash_forward else 2  # as many as the registers allow
        tensor_maps = b"".join(_tensor_map(x, stride) for x, stride in streamed)
    half = "f16" if owned.dtype == float16 else "bf16"
    is_turing = current().capability < (8, 0)
    kernel = factory(size, is_hopper(), groups, half, is_turing)

    jobs = batch * heads
    grid = min(jobs, kernels.GROUP), ceil_div(length, groups * SIZE), ceil_div(jobs, kernels.GROUP)
    run(kernel, grid, *arguments, tensor_maps=tensor_maps)


def _tensor_map(x: Array, stride: int) -> bytes:
    batch, length, heads, size = x.shape
    sizes = heads * size, length, batch
    byte_strides = 2 * stride, 2 * stride * length
    return driver.tensor_map(x.ptr, x.dtype.name, sizes, byte_strides, (64, SIZE, 1))


# ---- Layouts ----


def _strided(*arrays: Array) -> list[Strided]:
    return [(x, x.strides[1]) for x in arrays]


def _is_usable(x: Array) -> bool:
    """Whether the only gaps are between positions, all alike, and every head is aligned."""
    _, length, heads, size = x.shape
    stride = x.strides[1]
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
        copy_into(x, target)
