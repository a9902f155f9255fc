"""Sums and maxima down the columns of a matrix, without atomics, so always in the same order.

A team of threads takes `lanes` vectors of columns and one share of the rows, `depth` rows at once.
It is a whole block, or for short sums a part of a warp. Each share leaves a partial result; where
there are several, a second launch reduces those.
"""

import functools

from numba import cuda

from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import Index, Pointer, Vector, inline
from xtrain_kernels.vectors import (
    INFINITY,
    across_block,
    across_warp,
    block_reduction_bytes,
    combine,
    full,
    load,
    load_exactly,
    quotient,
    store,
    within_thread,
)

THREADS = 256


@functools.cache
def reduce_columns(
    kind: str, squares: bool, vector: int, lanes: int, depth: int, fold: bool
) -> Kernel:
    """x (outer, rows, columns) to out (outer, shares, columns). The grid is (teams, shares).

    With `fold` the columns are one vector, which is reduced too, and out is (outer, shares).
    """
    neutral, team_size = 0.0 if kind == "sum" else -INFINITY, lanes * depth

    @inline
    def term(x: Pointer, at: Index) -> Vector:
        value = load(x, at, vector)
        return value * value if squares else value

    @inline
    def across_team(total: Vector) -> Vector:
        if fold:
            total = within_thread(kind, total)
        if team_size == THREADS:
            return across_block(kind, total, THREADS, lanes)
        return across_warp(kind, total, lanes, team_size)

    kept = 1 if fold else vector

    @kernel(THREADS, block_reduction_bytes(THREADS, kept, lanes), resident=4)
    def run(x: Pointer, out: Pointer, shape: tuple[int, int, int], groups: int, add: bool) -> None:
        outers, rows, columns = shape
        team = cuda.blockIdx.x * (THREADS // team_size) + cuda.threadIdx.x // team_size
        outer, share, shares = quotient(team, groups), cuda.blockIdx.y, cuda.gridDim.y
        column = ((team - outer * groups) * lanes + cuda.threadIdx.x % lanes) * vector
        row = cuda.threadIdx.x % team_size // lanes
        at = (outer * rows + share * depth + row) * columns + column
        end, step = (outer + 1) * rows * columns, shares * depth * columns
        inside = outer < outers and column < columns

        total = full(vector, neutral)
        if inside:
            while at + 3 * step < end:  # with one load in flight per thread, the bus would idle
                first = combine(kind, term(x, at), term(x, at + step))
                second = combine(kind, term(x, at + 2 * step), term(x, at + 3 * step))
                total, at = combine(kind, total, combine(kind, first, second)), at + 4 * step
            while at < end:
                total, at = combine(kind, total, term(x, at)), at + step
        result = across_team(total)

        if inside and row == 0:
            at = (outer * shares + share) * (1 if fold else columns) + column
            store(out, at, result + load(out, at, kept) if add else result)

    return run


@functools.cache
def reduce_integers(is_sum: bool) -> Kernel:
    """The same in int64, written for simplicity: a thread takes one share of one column."""

    @kernel(THREADS)
    def run(x: Pointer, out: Pointer, count: int, rows: int, columns: int, shares: int) -> None:
        i = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if i >= count:
            return
        outer, share, column = i // columns // shares, i // columns % shares, i % columns
        total = 0 if is_sum else -(1 << 63)
        for row in range(share, rows, shares):
            value = load_exactly(x, (outer * rows + row) * columns + column, 1)
            total = total + value if is_sum else max(total, value)
        store(out, i, total)

    return run
