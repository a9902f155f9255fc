"""Sums and maxima down the columns of a matrix, without atomics, so always in the same order.

A block takes `lanes` groups of `vector` columns and one share of the rows. Each share leaves a
partial result; where there are several, a second launch reduces those.
"""

import functools

from numba import cuda

from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import Index, Pointer, Vector, inline
from xtrain_kernels.vectors import (
    INFINITY,
    across_block,
    block_reduction_bytes,
    combine,
    full,
    load,
    load_exactly,
    quotient,
    store,
)

THREADS = 256


@functools.cache
def reduce_columns(kind: str, squares: bool, vector: int, lanes: int) -> Kernel:
    """x (outer, rows, columns) to out (outer, shares, columns). The grid is (groups, shares)."""
    neutral = 0.0 if kind == "sum" else -INFINITY

    @inline
    def term(x: Pointer, at: Index) -> Vector:
        value = load(x, at, vector)
        return value * value if squares else value

    @kernel(THREADS, block_reduction_bytes(THREADS, vector, lanes), resident=4)
    def run(x: Pointer, out: Pointer, rows: int, columns: int, groups: int, add: bool) -> None:
        outer, share, shares = quotient(cuda.blockIdx.x, groups), cuda.blockIdx.y, cuda.gridDim.y
        column = ((cuda.blockIdx.x - outer * groups) * lanes + cuda.threadIdx.x % lanes) * vector
        depth = THREADS // lanes  # rows that the block reads at once
        at = (outer * rows + share * depth + cuda.threadIdx.x // lanes) * columns + column
        end, step = (outer + 1) * rows * columns, shares * depth * columns

        total = full(vector, neutral)
        if column < columns:
            while at + 3 * step < end:  # with one load in flight per thread, the bus would idle
                first = combine(kind, term(x, at), term(x, at + step))
                second = combine(kind, term(x, at + 2 * step), term(x, at + 3 * step))
                total, at = combine(kind, total, combine(kind, first, second)), at + 4 * step
            while at < end:
                total, at = combine(kind, total, term(x, at)), at + step
        total = across_block(kind, total, THREADS, lanes)

        if cuda.threadIdx.x < lanes and column < columns:
            at = (outer * shares + share) * columns + column
            store(out, at, total + load(out, at, vector) if add else total)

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
