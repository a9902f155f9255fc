"""The launchers of a decode step's kernels. Their operands are formulas, with their arguments."""

from collections.abc import Sequence

from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import empty, packed
from xtrain.backend.cuda.formulas import render
from xtrain.backend.cuda.launcher import next_power_of_two, run
from xtrain.backend.cuda.rowwise import vector_for_rows, with_packed_rows
from xtrain.backend.program import Formula, Segments, Trace, trace
from xtrain.backend.types import Array, AttentionParams, Shape, bfloat16, ceil_div, float32
from xtrain.blas import View
from xtrain_kernels import decode as attention_kernels
from xtrain_kernels import matvec as matvec_kernels
from xtrain_kernels.rowwise import Layout

Operand = tuple[Formula, Sequence[Array]]

MATVEC_THREADS = 256  # to a block, unless a row is so long that each would hold too much of it
MATVEC_WEIGHTS = 64  # that a thread loads, at most
MATVEC_BLOCKS = 128  # a block makes fewer results, if it takes that to get so many blocks
TEAM_SLOTS = 4  # that a team loads at a time, where blocks are few and so have registers to spare
SPLIT_SLOTS = 256  # for each split, at least. Up to twice that, the merge costs more than it saves
MOST_SPLITS = 32


def matvec(x: Operand, stored: Sequence[Array], weight: Array, bias: Array, out: Array) -> None:
    """out (B, N) = the formula's first result (B, K) @ weight (N, K).T + bias. Its arguments are
    (B, width), or (1, width) for all, and its further results go to `stored`."""
    traced = _trace(x)
    weight = packed(weight)
    count, width = weight.shape
    widths = (*_widths(traced.arrays), width, *_widths(stored))
    segments = Segments.of(traced.program.steps, widths)
    vector = vector_for_rows(segments, weight.dtype.itemsize, [*traced.arrays, *stored, weight])
    is_long = segments.most * segments.width > 16 * MATVEC_THREADS
    most_threads = 2 * MATVEC_THREADS if is_long else MATVEC_THREADS
    threads = min(most_threads, max(32, next_power_of_two(segments.width // vector)))
    runs = ceil_div(segments.width, vector * threads)
    layout = Layout(segments.width, vector, runs, threads, threads, 1)

    at_once = 8
    while at_once > 1 and at_once * layout.registers(width) > MATVEC_WEIGHTS:
        at_once //= 2
    while at_once > 2 and count * out.shape[0] < at_once * MATVEC_BLOCKS:
        at_once //= 2
    rounds = (weight.dtype, out.dtype) == (float32, bfloat16)
    rough = out.dtype == bfloat16 and all(y.dtype == bfloat16 for y in stored)
    kernel = matvec_kernels.matvec(render(traced, rough), widths, layout, at_once, rounds)
    layer = weight, packed(bias), out, count
    run(kernel, (out.shape[0], ceil_div(count, at_once)), _arguments(traced), tuple(stored), layer)


def attend(
    formulas: Sequence[Operand],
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
    batch, heads, size = out.shape
    slots = k.shape[1]
    traces = [_trace(x) for x in formulas]
    cache = [with_packed_rows(x) for x in (k, v)]
    arrays = [*cache, out, *(x for traced in traces for x in traced.arrays)]
    steps = [step for traced in traces for step in traced.program.steps]
    segments = Segments.of(steps, _widths(arrays))
    vector = vector_for_rows(segments, k.dtype.itemsize, arrays)
    lanes = min(32, next_power_of_two(segments.width // vector))
    runs = ceil_div(segments.width, vector * lanes)
    few_blocks = batch * heads <= driver.sm_count()
    layout = Layout(segments.width, vector, runs, lanes, 256 if few_blocks else 128, 1)
    at_once = TEAM_SLOTS if few_blocks else 2
    if layout.registers(size) > 32:
        at_once = 1
    sources = tuple(
        attention_kernels.Source(render(traced, rough=False), _widths(traced.arrays))
        for traced in traces
    )
    kernel = attention_kernels.attend(sources, size, layout, at_once)

    window = how.window or slots + (1 << 31)
    splits = _splits(batch * heads, min(slots, window))
    shapes = [(batch * heads, splits, n) for n in (size, 1, 1)]
    parts = tuple(empty(shape, float32) for shape in shapes) if splits > 1 else (out, None, None)
    run(
        kernel,
        (batch, heads, splits),
        tuple(map(_arguments, traces)),
        tuple((x, x.strides[:3]) for x in cache),
        (positions, positions.strides[0] if positions.size > 1 else 0),
        (slots, heads // k.shape[2], window, how.scale),
        parts,
    )
    if splits > 1:
        merge = attention_kernels.merge(splits)
        run(merge, (batch * heads, ceil_div(size, merge.threads)), parts, out, size)


def _splits(blocks: int, slots: int) -> int:
    """Enough to fill the GPU twice, if the cache is long enough for that."""
    if slots <= 2 * SPLIT_SLOTS:
        return 1
    wanted = min(ceil_div(slots, SPLIT_SLOTS), 2 * driver.sm_count() // blocks, MOST_SPLITS)
    return next_power_of_two(max(wanted, 1))


def _trace(operand: Operand) -> Trace:
    formula, args = operand
    return trace(formula, [with_packed_rows(x) for x in args], View)


def _widths(arrays: Sequence[Array]) -> Shape:
    return tuple(x.shape[-1] for x in arrays)


def _arguments(traced: Trace) -> tuple[object, ...]:
    """Each array with its rows' strides, and the constants. An axis of length 1 is broadcast."""

    def row_strides(x: Array) -> Shape:
        return tuple(s if n > 1 else 0 for n, s in zip(x.shape[:-1], x.strides, strict=False))

    return tuple((x, row_strides(x)) for x in traced.arrays), traced.constants
