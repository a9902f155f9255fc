"""`rowwise`, for results in 8 bits: the kernel that makes the values also finds their maximum,
rounds them, and writes the transposed copy.

To round it needs the scale, which depends on that maximum. So it guesses that the scale is last
step's, and is then launched again to check. That second launch nearly always ends at once, and
otherwise does the work again. Either way the result does not depend on the guess.

A thread takes eight rows, so that it holds eight neighbours of each transposed row too.
"""

import functools
import struct
from typing import Any, NamedTuple

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.elementwise import Program, offset_of, position_of
from xtrain_kernels.ptx import asm, reinterpret
from xtrain_kernels.registers import I64, Index, Pointer, Vector, convert, inline, join, when
from xtrain_kernels.rowwise import Layout, Share, Values, reader
from xtrain_kernels.vectors import (
    NAN,
    across_block,
    block_reduction_bytes,
    full,
    load,
    load_words,
    store,
    store_words,
    where,
)

ROWS = 8
# The words that a matrix keeps from step to step. The first two are one 64-bit number, with the
# launch's number in its upper half. So a new maximum beats every older one, and nobody clears it.
TOP, GUESS, LAUNCHES, KEPT_WORDS = 0, 2, 3, 4
SCALE, TRIED = 0, 1


class Format(NamedTuple):
    name: str  # "e4m3" or "e5m2"
    largest: float
    step: int  # a scale is a power of 2 ** step
    least: float  # stands in for a smaller maximum


def scale_for(top: Vector, kind: Format) -> Vector:
    """A float's bits rise with it, by 1 << 23 for each doubling. So this is a logarithm."""
    (largest,), step = struct.unpack("I", struct.pack("f", kind.largest)), kind.step << 23
    bits = reinterpret(where(top < kind.least, kind.least, top))
    steps = (bits + ((128 << 23) - largest + step - 1)) // step
    return where(top - top == 0, reinterpret(steps * step - (1 << 23)), NAN)


def larger(top: Vector, x: Vector) -> Vector:
    """The largest size so far. A NaN stays."""
    for value in x:
        top = asm("{ .reg .f32 t; abs.f32 t, $2; max.NaN.f32 $0, $1, t; }", "f", top, value)
    return top


def pack(x: Vector, kind: Format) -> Vector:
    """Four to a word, the first in the lowest byte."""
    round_two = f"cvt.rn.satfinite.{kind.name}x2.f32"
    halves = f"{round_two} low, $2, $1; {round_two} high, $4, $3;"
    text = f"{{ .reg .b16 low, high; {halves} mov.b32 $0, {{low, high}}; }}"
    return join(asm(text, "r", x[i : i + 4]) for i in range(0, len(x), 4))


def transpose(rows: list[Vector]) -> list[Vector]:
    """Four words, as a 4 x 4 matrix of bytes. Each hex digit picks one of two words' 8 bytes."""

    def pick(digits: int, first: Vector, second: Vector) -> Vector:
        return asm(f"prmt.b32 $0, $1, $2, {digits};", "r", first, second)

    pairs = [(pick(half, *rows[:2]), pick(half, *rows[2:])) for half in (0x5140, 0x7362)]
    return [pick(half, *pair) for pair in pairs for half in (0x5410, 0x7632)]


def store_both_ways(
    share: Share, arrays: Any, first: Index, rows: Index, width: int, words: list[Vector]
) -> None:
    """`words` has the thread's share of each of its rows, from row `first` on."""
    (values, transposed, *_), count = arrays, share.layout.vector // 4
    for n, (column, inside) in enumerate(share.places(width)):
        column, own = convert(column, I64), [row[n * count : (n + 1) * count] for row in words]
        with when(inside):
            for i, row in enumerate(own):
                store_words(values, (first + i) * width + column, row)
            for w in range(count if transposed is not None else 0):
                upper, lower = (transpose([row[w] for row in own[at : at + 4]]) for at in (0, 4))
                for j, pair in enumerate(zip(upper, lower, strict=True)):
                    store_words(transposed, (column + 4 * w + j) * rows + first, join(pair))


def offer(kept: Pointer, top: Vector) -> None:
    """A maximum is the same in any order, so an atomic keeps a run's bits."""
    launch = convert(load_words(kept, LAUNCHES, 1), I64)
    both = (launch << 32) | convert(reinterpret(top), I64)
    asm("red.global.max.u64 [$0], $1;", "", kept + TOP, both, ordered=True)


@functools.cache
def quantize(
    program: Program,
    widths: tuple[int, ...],
    kinds: tuple[Format | None, ...],
    layout: Layout,
    ahead: int,
) -> Kernel:
    """Each output has a kind. With None it is (array, strides), as in `rowwise`, and otherwise
    (values, transposed, scale, kept). The inputs are loaded for `ahead` rows at once."""
    result_widths, rows_at_once = widths[program.inputs :], layout.rows * ROWS
    narrow = {n: kind for n, kind in enumerate(kinds) if kind}
    summed = result_widths[len(kinds) :]

    @inline
    def scales_to_use(outputs: Any, checking: Any, leads: Any) -> Vector:
        scales = []
        for n, kind in narrow.items():
            scale, kept = outputs[n][2:]
            right = scale_for(load(kept, TOP, 1), kind)
            scales.append(where(checking, right, load(kept, GUESS, 1)))
            with when(leads & (ptx.thread() == 0)):
                store(scale, where(checking, SCALE, TRIED), scales[-1])
                with when(checking):
                    store(kept, GUESS, right)
                    store_words(kept, LAUNCHES, load_words(kept, LAUNCHES, 1) + 1)
        return join(scales)

    @inline
    def guessed_right(outputs: Any, scales: Vector) -> Any:
        same = [load(outputs[n][2], TRIED, 1) == x for n, x in zip(narrow, scales, strict=True)]
        return functools.reduce(lambda a, b: a & b, same)

    @inline
    def nothing_yet() -> Vector:
        """The maxima, and then the sums."""
        return full(len(narrow) + sum(map(layout.registers, summed)), 0.0)

    def values_of(row: Index, share: Share, shape: Any, arrays: Any) -> Values:
        (inputs, _, constants), position = arrays, position_of(row, shape)
        values = Values(program, share, reader(share, inputs, widths, row, position), constants)
        for n in range(program.inputs):
            values[n]
        return values

    def results_by_row(first: Index, share: Share, shape: Any, arrays: Any) -> Any:
        for at in range(0, ROWS, ahead):
            rows = [first + i for i in range(at, at + ahead)]
            loaded = [values_of(row, share, shape, arrays) for row in rows]
            for row, values in zip(rows, loaded, strict=True):
                for n in values.steps:
                    values[n]
                results = zip(program.results, result_widths, strict=True)
                yield row, [share.spread(values[n], width) for n, width in results]

    @inline
    def apply(
        start: Index, tile: Index, rows: Index, shape: Any, arrays: Any, by: Vector, so_far: Vector
    ) -> Vector:
        outputs, share = arrays[1], Share(layout, tile)
        first = start + convert(ptx.thread() // layout.lanes, I64) * ROWS
        inside = first < rows
        first = where(inside, first, start)  # spare threads repeat the work of others
        tops, totals = dict(zip(narrow, so_far, strict=False)), list(so_far)[len(narrow) :]
        words: dict[int, list[Vector]] = {n: [] for n in narrow}
        for row, results in results_by_row(first, share, shape, arrays):
            for (n, kind), factor in zip(narrow.items(), by, strict=True):
                tops[n] = larger(tops[n], real_columns(share, results[n], result_widths[n]))
                words[n].append(pack(results[n] * factor, kind))
            with when(inside):
                for n in set(range(len(kinds))) - set(narrow):
                    place = outputs[n][0] + offset_of(position_of(row, shape), outputs[n][1])
                    share.store(place, result_widths[n], results[n])
            if summed:
                totals = list(join(totals) + join(results[len(kinds) :]))
        with when(inside):
            for n in narrow:
                store_both_ways(share, outputs[n], first, rows, result_widths[n], words[n])
        return where(inside, join([*tops.values(), *totals]), so_far)

    @inline
    def publish(outputs: Any, partials: Any, block: Index, tile: Index, so_far: Vector) -> None:
        """Write out this block's maxima and its partial sums."""
        share = Share(layout, tile)
        at = len(narrow)
        for n, top in zip(narrow, so_far, strict=False):
            top = across_block("max_or_nan", top, layout.threads)
            with when(ptx.thread() == 0):
                offer(outputs[n][3], top)
        for y, width in zip(partials, summed, strict=True):
            x = share.over_rows(so_far[at : at + layout.registers(width)])
            at += layout.registers(width)
            with when(ptx.thread() < layout.lanes):
                share.store(y + block * width, width, x)

    shared = block_reduction_bytes(layout.threads, layout.vector, layout.lanes)

    @kernel(layout.threads, shared, layout.resident)
    def run(rows: int, shape: Any, arrays: Any, partials: Any, again: int) -> None:
        tile, block, checking = cuda.blockIdx.x, cuda.blockIdx.y, again != 0
        scales = scales_to_use(arrays[1], checking, tile + block == 0)
        if checking and guessed_right(arrays[1], scales):
            return
        so_far = nothing_yet()
        by = 1.0 / scales
        start = block * rows_at_once
        while start < rows:
            so_far = apply(start, tile, rows, shape, arrays, by, so_far)
            start += cuda.gridDim.y * rows_at_once
        if not checking:
            publish(arrays[1], partials, block, tile, so_far)

    return run


def real_columns(share: Share, x: Vector, width: int) -> Vector:
    """Past the end of a segment, a thread works on stand-ins."""
    parts = zip(share.vectors(x), share.places(width), strict=True)
    return join(where(inside, part, 0.0) for part, (_, inside) in parts)
