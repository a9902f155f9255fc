"""Picking from each row of a matrix, ranking a row, and its running sum.

Columns are counted in integers, and integer values never become float32, which would round both
beyond 2**24. Nothing is added atomically, so the results have the same bits every time.
"""

import functools

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import F32, I64, U32, Index, Pointer, Vector, convert, inline, when
from xtrain_kernels.vectors import holds_floats, load, load_exactly, store, store_invalid, where

WARPS = 4  # to a block, where a warp takes a row
SIGN, ALL_BITS, LAST_COLUMN = 1 << 31, (1 << 32) - 1, (1 << 31) - 1
HIGHEST = (1 << 63) - 1


@functools.cache
def take_along() -> Kernel:
    """out[row, j] = x[row, ids[row, j]]. A bad id gives NaN."""

    @kernel(threads=256)
    def run(x: Pointer, ids: Pointer, out: Pointer, count: int, picks: int, width: int) -> None:
        i = cuda.blockIdx.x * 256 + cuda.threadIdx.x
        if i >= count:
            return
        if 0 <= ids[i] < width:
            out[i] = x[i // picks * width + ids[i]]
        else:
            store_invalid(out, i, 1)

    return run


@functools.cache
def add_along() -> Kernel:
    """out[row, ids[row, j]] += x[row, j], in the order of j.

    A row has `threads` threads, a power of two. Each reads all its ids, and owns some columns.
    """

    @kernel(threads=256)
    def run(
        x: Pointer, ids: Pointer, out: Pointer, rows: int, picks: int, width: int, threads: int
    ) -> None:
        i = cuda.blockIdx.x * 256 + cuda.threadIdx.x
        row = i // threads
        if row >= rows:
            return
        for j in range(row * picks, (row + 1) * picks):
            if 0 <= ids[j] < width and (ids[j] ^ i) & (threads - 1) == 0:
                at = row * width + ids[j]
                store(out, at, load_exactly(out, at, 1) + load_exactly(x, j, 1))

    return run


def from_lane(x: Vector, distance: int) -> Vector:
    if x.kind == F32:
        return ptx.shuffle_xor(x, distance)
    if x.kind == I64:  # a shuffle moves 32 bits
        high, low = (convert(from_lane(convert(y, U32), distance), I64) for y in (x >> 32, x))
        return high << 32 | low
    return ptx.reinterpret(ptx.shuffle_xor(ptx.reinterpret(x), distance))


@inline
def _rank(x: Pointer, start: Index, column: Index, largest: Index) -> Index:
    """An integer that is higher for a better value and, among equals, for an earlier column."""
    value = load(x, start + column, 1)
    bits = ptx.reinterpret(value + 0.0)  # they rise with a float's size; adding 0 makes -0 into 0
    key = where(value != value, ALL_BITS, where(bits >= SIGN, bits ^ ALL_BITS, bits ^ SIGN))
    return convert(where(largest, key, key ^ ALL_BITS), I64) << 31 | (LAST_COLUMN - column)


@inline
def _highest_in_warp(rank: Index) -> Index:
    rank = convert(rank, I64)
    for distance in 1, 2, 4, 8, 16:
        other = from_lane(rank, distance)
        rank = where(other > rank, other, rank)
    return rank


@functools.cache
def top_columns() -> Kernel:
    """One pass over the row for each column wanted: the best of those below the last one found."""

    @kernel(threads=32 * WARPS)
    def run(x: Pointer, out: Pointer, rows: int, width: int, picks: int, largest: bool) -> None:
        row, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
        if row >= rows:
            return
        ceiling = HIGHEST
        for pick in range(picks):
            best = -1
            for column in range(lane, width, 32):
                rank = _rank(x, row * width, column, largest)
                if best < rank <= ceiling:
                    best = rank
            best = _highest_in_warp(best)
            ceiling = best - 1
            if lane == 0:
                out[row * picks + pick] = LAST_COLUMN - (best & LAST_COLUMN)

    return run


@functools.cache
def top_integer_columns() -> Kernel:
    """The same for integers, whose 64 bits leave no space in a rank for the column."""

    @kernel(threads=32 * WARPS)
    def run(x: Pointer, out: Pointer, rows: int, width: int, picks: int, largest: bool) -> None:
        row, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
        if row >= rows:
            return
        last, last_column = HIGHEST, -1
        for pick in range(picks):
            best, best_column = ~HIGHEST, width
            for column in range(lane, width, 32):
                value = load_exactly(x, row * width + column, 1)
                key = value if largest else ~value
                is_left = key < last or (key == last and column > last_column)
                if is_left and (key > best or best_column == width):
                    best, best_column = key, column
            last = _highest_in_warp(best)
            last_column = -_highest_in_warp(-best_column if best == last else -width)
            if lane == 0:
                out[row * picks + pick] = last_column

    return run


@inline
def _zero_like(x: Pointer) -> Vector:
    return convert(0, F32 if holds_floats(x) else I64)


@inline
def _sum_on(x: Pointer, out: Pointer, at: Index, inside: Index, before: Vector) -> Vector:
    """The warp's 32 running sums, from `before` on. Returns the last."""
    running = total = where(inside, load_exactly(x, where(inside, at, 0), 1), 0)
    for distance in 1, 2, 4, 8, 16:  # `total` is that of a group of lanes, which doubles
        other = from_lane(total, distance)
        running, total = where(ptx.thread() & distance, other + running, running), total + other
    with when(inside):
        store(out, at, before + running)
    return before + total


@functools.cache
def running_sums() -> Kernel:
    @kernel(threads=32 * WARPS)
    def run(x: Pointer, out: Pointer, rows: int, width: int, backwards: bool) -> None:
        row, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
        if row >= rows:
            return
        total = _zero_like(x)
        for start in range(0, width, 32):
            column = width - 1 - start - lane if backwards else start + lane
            total = _sum_on(x, out, row * width + column, start + lane < width, total)

    return run
