"""The launchers of one token's kernels. Each takes formulas, with their arguments, for operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import empty, packed
from xtrain.backend.cuda.formulas import Trace
from xtrain.backend.cuda.launcher import run
from xtrain.backend.types import Array, AttentionParams, bfloat16, ceil_div, float32
from xtrain_kernels import decode as attention_kernels
from xtrain_kernels import matvec as product_kernels
from xtrain_kernels.rowwise import Layout

Formula = tuple[Callable[..., Any], Sequence[Array]]

MATVEC_THREADS = 256  # to a block, unless a row is so long that each would hold too much of it
MATVEC_WEIGHTS = 64  # that a thread loads, at most
MATVEC_BLOCKS = 128  # a block makes fewer results, if it takes that to get so many blocks
TEAM_SLOTS = 4  # that a team loads at a time, where blocks are few and so have registers to spare
SPLIT_SLOTS = 256  # for each split, at least. Up to twice that, the merge costs more than it saves
MOST_SPLITS = 32


def matvec(x: Formula, stored: Sequence[Array], weight: Array, bias: Array, out: Array) -> None:
    """out (B, N) = the formula's first result (B, K) @ weight (N, K).T + bias. Its arguments are
    (B, width), or (1, width) for all, and its further results go to `stored`."""
    trace, weight, (count, width) = Trace(*x), packed(weight), weight.shape
    inputs = [_with_plain_rows(x) for x in trace.inputs]
    widths = (*(x.shape[-1] for x in inputs), width, *(y.shape[-1] for y in stored))
    piece, vector, pieces = _pieces([trace], widths, [*inputs, *stored, weight], weight.dtype)
    most = MATVEC_THREADS if pieces * piece <= 16 * MATVEC_THREADS else 2 * MATVEC_THREADS
    threads = min(most, max(32, _power_of_two(piece // vector)))
    layout = Layout(piece, vector, ceil_div(piece, vector * threads), threads, threads, 1)

    at_once = 8
    while at_once > 1 and at_once * layout.registers(width) > MATVEC_WEIGHTS:
        at_once //= 2
    while at_once > 2 and count * out.shape[0] < at_once * MATVEC_BLOCKS:
        at_once //= 2
    rounds = (weight.dtype, out.dtype) == (float32, bfloat16)
    rough = out.dtype == bfloat16 and all(y.dtype == bfloat16 for y in stored)
    kernel = product_kernels.matvec(trace.program(rough), widths, layout, at_once, rounds)
    operands, layer = _operands(trace, inputs), (weight, packed(bias), out, count)
    run(kernel, (out.shape[0], ceil_div(count, at_once)), operands, tuple(stored), layer)


def attend(
    formulas: Sequence[Formula],
    k: Array,
    v: Array,
    positions: Array,
    how: AttentionParams,
    out: Array,
) -> None:
    """out (B, heads, size), from a cache (B, slots, kv_heads, size) at `positions` (B,) or (1,).

    The formulas give the queries, and perhaps the keys and values to be stored at those positions.
    Their arguments broadcast to (B, heads, width).
    """
    (batch, heads, size), slots = out.shape, k.shape[1]
    traces, cache = [Trace(*x) for x in formulas], [_with_plain_rows(x) for x in (k, v)]
    inputs = [[_with_plain_rows(x) for x in trace.inputs] for trace in traces]
    arrays = [*cache, out, *(x for some in inputs for x in some)]
    piece, vector, _ = _pieces(traces, [x.shape[-1] for x in arrays], arrays, k.dtype)
    lanes, few = min(32, _power_of_two(piece // vector)), batch * heads <= driver.sm_count()
    layout = Layout(piece, vector, ceil_div(piece, vector * lanes), lanes, 256 if few else 128, 1)
    sources = tuple(
        attention_kernels.Source(trace.program(False), tuple(x.shape[-1] for x in some))
        for trace, some in zip(traces, inputs, strict=True)
    )
    at_once = 1 if layout.registers(size) > 32 else TEAM_SLOTS if few else 2
    kernel = attention_kernels.attend(sources, size, layout, at_once)

    window = how.window or slots + (1 << 31)
    splits = _splits(batch * heads, min(slots, window))
    shapes = [(batch * heads, splits, n) for n in (size, 1, 1)]
    parts = tuple(empty(shape, float32) for shape in shapes) if splits > 1 else (out, None, None)
    run(
        kernel,
        (batch, heads, splits),
        tuple(map(_operands, traces, inputs)),
        tuple((x, x.strides[:3]) for x in cache),
        (positions, positions.strides[0] if positions.size > 1 else 0),
        (slots, heads // k.shape[2], window, how.scale),
        parts,
    )
    if splits > 1:
        merge = attention_kernels.merge(splits)
        run(merge, (batch * heads, ceil_div(size, merge.threads)), parts, out, size)


def _splits(blocks: int, slots: int) -> int:
    """Enough to fill the card twice, if the cache is long enough for that."""
    if slots <= 2 * SPLIT_SLOTS:
        return 1
    wanted = min(ceil_div(slots, SPLIT_SLOTS), 2 * driver.sm_count() // blocks, MOST_SPLITS)
    return _power_of_two(max(wanted, 1))


def _operands(trace: Trace, inputs: list[Array]) -> Any:
    """An axis of length 1 is broadcast."""
    strides = [[s * (n > 1) for n, s in zip(x.shape, x.strides, strict=True)] for x in inputs]
    placed = tuple((x, tuple(s[:-1])) for x, s in zip(inputs, strides, strict=True))
    return placed, tuple(trace.constants)


def _with_plain_rows(x: Array) -> Array:
    return x if x.shape[-1] == 1 or x.strides[-1] == 1 else x.copy()


def _pieces(
    traces: list[Trace], widths: Sequence[int], arrays: list[Array], dtype: Any
) -> tuple[int, int, int]:
    """A `Layout`'s piece and vector, and the number of pieces in the widest row."""
    sizes = [(name, sizes) for trace in traces for name, _, sizes in trace.steps]
    piece = math.gcd(*(n for n in [*widths, *(n for _, some in sizes for n in some)] if n > 1))
    pieces = max([*widths, *(sum(some) for name, some in sizes if name == "join")]) // piece
    vector = 16 // dtype.itemsize
    while vector > 1 and (
        piece % vector or pieces * vector > 16 or not all(_aligned(x, vector) for x in arrays)
    ):
        vector //= 2
    return piece, vector, pieces


def _aligned(x: Array, vector: int) -> bool:
    steps = [step for n, step in zip(x.shape[:-1], x.strides, strict=False) if n > 1]
    starts = x.ptr % min(16, vector * x.dtype.itemsize) == 0
    return x.shape[-1] == 1 or (starts and all(step % vector == 0 for step in steps))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
