"""Launchers for our flash attention. `cudnn.py` has the same `forward` and `backward`."""

import contextlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import copy_into, empty, packed
from xtrain.backend.cuda.launcher import is_hopper, run
from xtrain.backend.settings import current
from xtrain.backend.types import (
    Array,
    AttentionParams,
    Mask,
    Shape,
    ceil_div,
    float16,
    float32,
    int32,
)
from xtrain_kernels import flash as kernels
from xtrain_kernels import tilings, visibility
from xtrain_kernels.compiler import Capability, Kernel
from xtrain_kernels.streams import PAGE, Role, Stream
from xtrain_kernels.tiles import SIZE
from xtrain_kernels.vectors import LOG2_E

Strided: TypeAlias = tuple[Array, int]  # (B, T, heads, size), and the stride of its positions
Rule: TypeAlias = tuple[int | None, int | None, tuple[Array, Array] | None]

DEFAULTS = AttentionParams()
USUAL_DOCUMENT = 512  # positions. Only the speed depends on this
FEWEST_IN_COHORT = 16  # heads. `xtrain_kernels/schedule.py` says what a cohort is


class Saved(NamedTuple):
    q: Array
    k: Array
    v: Array
    out: Array
    scale: float
    reach: int
    shared: tuple[object, ...]  # the arguments that are the same for all three kernels


def fits(size: int, value_size: int, capability: Capability) -> bool:
    """Whether the GPU's shared memory holds the tiles of such heads."""
    return tilings.simple("keys", size, value_size, capability).resident > 0


def forward(
    q: Array, k: Array, v: Array, mask: Mask | None, options: AttentionParams = DEFAULTS
) -> tuple[Array, Saved]:
    """q is (B, T, heads, size), k (B, T, kv_heads, size), and v (B, T, kv_heads, value_size)."""
    batch, length, heads, size = q.shape
    scale = scale_of(options, size)
    q, k, v = readable(q), readable(k), readable(v)
    out = empty((batch, length, heads, v.shape[3]), q.dtype)
    statistics = empty((batch, heads, ceil_div(length, SIZE), PAGE), float32)
    shared = statistics, mask, _rule(options, batch, length), scale * LOG2_E
    reach = _reach(options, length)

    _run("forward", kernels.flash_forward, (*_strided(q, k, v, out), *shared), [k, v, q], reach)
    return out, Saved(q, k, v, out, scale, reach, shared)


def backward(dout: Array, saved: Saved, dq: Array, dk: Array, dv: Array) -> None:
    """Overwrite dq, dk and dv."""
    q, k, v, out, scale, reach, shared = saved
    dout = readable(dout)
    with writable(dq) as dq:  # first, since it completes the statistics
        arguments = *_strided(q, k, v, out, dout, dq), scale, *shared
        _run("queries", kernels.flash_backward_queries, arguments, [k, v, q, dout, out], reach)
    at_once = tilings.gathers_both(k.shape[3], v.shape[3])
    with writable(dk) as dk, writable(dv) as dv:
        arguments = *_strided(q, k, v, dout, dk, dv), scale, *shared
        for with_dk, with_dv in [(True, True)] if at_once else [(True, False), (False, True)]:
            factory = partial(kernels.flash_backward_keys, with_dk=with_dk, with_dv=with_dv)
            _run("keys", factory, arguments, [q, dout, k, v], reach)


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


def _reach(options: AttentionParams, length: int) -> int:
    """How many keys a query sees at most. The host does not know the documents, and guesses."""
    reach = min(options.window or length, length)
    return reach if options.documents is None else min(reach, USUAL_DOCUMENT)


def _run(
    role: Role,
    factory: Callable[..., Kernel],
    arguments: tuple[object, ...],
    fetched: list[Array],  # the two arrays that are streamed, and then those of the own tiles
    reach: int,
) -> None:
    first, second, owned, *_ = fetched
    batch, length, heads, size = owned.shape
    stream = stream_for(role, size, second.shape[3], batch * heads, length, reach)
    kernel = factory(stream, "f16" if owned.dtype == float16 else "bf16")
    jobs_of_a_head = ceil_div(length, stream.groups * SIZE)
    blocks, tensor_maps = batch * heads * jobs_of_a_head, b""
    if stream.specialised:
        blocks = min(blocks, driver.sm_count())
        tensor_maps = b"".join(_tensor_map(x.ptr, x.dtype, x.shape, x.strides[1]) for x in fetched)

    other_heads = first.shape[2]
    cohort = cohort_size(stream, batch * heads, jobs_of_a_head)
    sizes = batch, length, max(heads, other_heads), min(heads, other_heads), cohort
    run(kernel, blocks, *arguments, sizes, tensor_maps=tensor_maps)


def stream_for(
    role: Role, size: int, value_size: int, heads: int, length: int, reach: int
) -> Stream:
    """`heads` counts those of all the sequences."""
    if is_hopper():
        stream = tilings.specialised(role, size, value_size)
        jobs = heads * ceil_div(length, stream.groups * SIZE)
        if tilings.specialising_pays(stream, jobs / driver.sm_count(), reach):
            return stream
    return tilings.simple(role, size, value_size, current().capability)


def cohort_size(stream: Stream, heads: int, jobs_of_a_head: int) -> int:
    """Small, for the L2 cache, but with two jobs for each block, or the last would end unevenly."""
    wanted = max(2 * stream.resident * driver.sm_count() / max(jobs_of_a_head, 1), FEWEST_IN_COHORT)
    return ceil_div(heads, max(round(heads / wanted), 1))


@lru_cache(maxsize=1024)  # the memory pool hands out the same addresses in every step
def _tensor_map(address: int, dtype: np.dtype, shape: Shape, stride: int) -> bytes:
    _, length, _, size = shape
    byte_strides = 2 * size, 2 * stride, 2 * stride * length
    return driver.tensor_map(address, dtype.name, shape[::-1], byte_strides, (64, 1, SIZE, 1))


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
