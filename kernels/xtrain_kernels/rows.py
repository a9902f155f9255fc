"""Looking rows up in a table, and the gradient of that: adding rows into a table.

The same id occurs many times in a batch. Atomic additions would come in any order, and floats
added in another order give other bits. So the gradient takes two passes. The first sums equal ids
within each chunk of positions, and notes where; the second adds each id's chunks, first to last.
"""

import functools

from numba import cuda

from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.ptx import ballot, lowest_bit
from xtrain_kernels.registers import Pointer
from xtrain_kernels.vectors import full, load, load_exactly, quotient, store, store_invalid

CHUNK = 256  # positions
WARPS = 4  # a warp takes 32 * vector columns of one row; the grid is (rows / WARPS, column groups)


@functools.cache
def move_rows(vector: int, gather: bool) -> Kernel:
    """rows[i] = table[ids[i]], or the other way."""

    @kernel(threads=256)
    def run(
        table: Pointer, ids: Pointer, rows: Pointer, count: int, per_row: int, entries: int
    ) -> None:
        i = cuda.blockIdx.x * 256 + cuda.threadIdx.x
        if i >= count:
            return
        row = quotient(i, per_row)
        entry = ids[row]
        at = (i + (entry - row) * per_row) * vector
        if not 0 <= entry < entries:  # a bad id must not reach someone else's memory
            if gather:
                store_invalid(rows, i * vector, vector)
        elif gather:
            store(rows, i * vector, load_exactly(table, at, vector))
        else:
            store(table, at, load_exactly(rows, i * vector, vector))

    return run


@functools.cache
def sum_within_chunks(vector: int) -> Kernel:
    """An id's first position in a chunk gets the sum, and is noted in leaders[id, chunk]."""

    @kernel(threads=32 * WARPS)
    def run(
        grad: Pointer,
        ids: Pointer,
        sums: Pointer,
        leaders: Pointer,
        count: int,
        width: int,
        entries: int,
    ) -> None:
        position, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
        column = (cuda.blockIdx.y * 32 + lane) * vector
        if position >= count or not 0 <= ids[position] < entries:
            return
        entry, chunk = ids[position], position // CHUNK

        total = full(vector, 0.0)
        for start in range(chunk * CHUNK, min(count, (chunk + 1) * CHUNK), 32):
            matches = ballot(ids[min(start + lane, count - 1)] == entry and start + lane < count)
            while matches:
                other = start + lowest_bit(matches)
                if other < position:
                    return
                if column < width:
                    total += load(grad, other * width + column, vector)
                matches &= matches - 1

        if column < width:
            store(sums, position * width + column, total)
        if column == 0:
            leaders[entry * ((count + CHUNK - 1) // CHUNK) + chunk] = position

    return run


@functools.cache
def sum_across_chunks(vector: int) -> Kernel:
    @kernel(threads=32 * WARPS)
    def run(
        sums: Pointer,
        leaders: Pointer,
        table: Pointer,
        chunks: int,
        width: int,
        entries: int,
        add: bool,
    ) -> None:
        entry, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
        column = (cuda.blockIdx.y * 32 + lane) * vector
        if entry >= entries:
            return

        total, seen = full(vector, 0.0), False
        for start in range(0, chunks, 32):
            present = ballot(start + lane < chunks and leaders[entry * chunks + start + lane] >= 0)
            while present:
                leader = leaders[entry * chunks + start + lowest_bit(present)]
                if column < width:
                    total += load(sums, leader * width + column, vector)
                present &= present - 1
                seen = True

        at = entry * width + column
        if column < width and (seen or not add):  # most of a large vocabulary is left untouched
            store(table, at, total + load(table, at, vector) if add else total)

    return run
