"""Looking rows up in a table, and the gradient of that: adding rows into a table.

The same id occurs many times in a batch. Atomic additions would come in any order, and floats
added in another order give other bits. So the gradient takes two passes. The first sums equal ids
within each chunk of positions, and notes where; the second adds up each id's chunks. Most ids occur
only once in a chunk, and the first pass leaves their rows where they are.

In both passes a warp first lists the rows that it has to add, in shared memory. With their numbers
at hand it can load several at once, where a search would wait for each in turn.
"""

import functools

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import (
    I64,
    U32,
    Condition,
    Index,
    Pointer,
    SharedAddress,
    Vector,
    convert,
    device_function,
    inline,
    join,
    when,
)
from xtrain_kernels.vectors import full, load, load_exactly, quotient, store, store_invalid, where

CHUNK = 256  # positions. It is also the most rows that a list holds
WARPS = 8  # a warp takes 32 * vector columns at a time
ROWS_IN_FLIGHT = 4
LIST_BYTES = CHUNK * ptx.WORD_BYTES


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


@inline
def _own_list(number: int) -> SharedAddress:
    """Each warp has two."""
    return ptx.shared_base() + ((ptx.thread() >> 5) * 2 + number) * LIST_BYTES


@inline
def _append(listed: SharedAddress, length: Index, row: Index, wanted: Condition) -> Index:
    """The lanes add their rows to the list, if those are wanted. Returns its new length."""
    lanes = convert(ptx.ballot(wanted), U32)
    ahead = ptx.count_bits(lanes & ((1 << (ptx.thread() & 31)) - 1))
    with when(wanted):
        ptx.store_shared(listed + (length + ahead) * ptx.WORD_BYTES, convert(row, U32))
    return length + ptx.count_bits(lanes)


@inline
def _next_rows(
    listed: SharedAddress, done: Index, length: Index, x: Pointer, at: tuple, total: Vector
) -> Vector:
    """Add the next few rows of the list to the total. `at` is x's width, and the first column."""
    width, column = at
    rows = ptx.load_shared(listed + done * ptx.WORD_BYTES, "r", ROWS_IN_FLIGHT)
    for i, row in enumerate(rows):
        inside = done + i < length
        start = convert(where(inside, row, rows[0]), I64) * width + column
        total = total + where(inside, load(x, start, len(total)), 0.0)
    return total


@device_function
def _add_listed(listed: SharedAddress, length: int, x: Pointer, at: tuple, total: Vector) -> Vector:
    for done in range(0, length, ROWS_IN_FLIGHT):
        total = _next_rows(listed, done, length, x, at, total)
    return total


@inline
def _ids_from(ids: Pointer, first: Index, count: Index) -> Vector:
    """Every 32nd id of a chunk, and -1 past the end."""
    positions = [first + i for i in range(0, CHUNK, 32)]
    return join(
        where(i < count, load_exactly(ids, where(i < count, i, 0), 1), -1) for i in positions
    )


@inline
def _list_equals(listed: SharedAddress, held: Vector, first: Index, entry: Index) -> Index:
    """List the positions of the chunk that have this id. Returns how many there are."""
    length = 0
    for i, other in enumerate(held):
        length = _append(listed, length, first + 32 * i, other == entry)
    return length


@inline
def _first_listed(listed: SharedAddress) -> Index:
    return convert(ptx.load_shared(listed, "r", 1), I64)


@functools.cache
def sum_within_chunks(vector: int) -> Kernel:
    """A warp takes every 32nd position of a chunk. If one is its id's first there, then
    leaders[id, chunk] gets the position. If the id occurs again, the sum goes to that row of
    `sums`, and `count` is added to the leader to say so."""

    @kernel(32 * WARPS, 2 * WARPS * LIST_BYTES)
    def run(
        grad: Pointer,
        ids: Pointer,
        sums: Pointer,
        leaders: Pointer,
        count: int,
        width: int,
        entries: int,
    ) -> None:
        warp, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
        chunk, equals = warp // 32, _own_list(0)
        start = chunk * CHUNK
        held = _ids_from(ids, start + lane, count)

        for position in range(start + warp % 32, min(count, start + CHUNK), 32):
            entry = ids[position]
            cuda.syncwarp()  # all lanes are done with the last list
            length = _list_equals(equals, held, start + lane, entry)
            cuda.syncwarp()
            if not 0 <= entry < entries or _first_listed(equals) != position:
                continue
            if lane == 0 and cuda.blockIdx.y == 0:
                leader = position if length == 1 else count + position
                leaders[entry * ((count + CHUNK - 1) // CHUNK) + chunk] = leader
            column = (cuda.blockIdx.y * 32 + lane) * vector
            if length > 1 and column < width:
                total = _add_listed(equals, length, grad, (width, column), full(vector, 0.0))
                store(sums, position * width + column, total)

    return run


@device_function
def _list_leaders(leaders: Pointer, first: int, stop: int, count: int) -> tuple[int, int]:
    """Sort these leaders into the warp's two lists, and return their lengths: the rows of `grad`
    whose id occurs once in its chunk, and the rows of `sums`."""
    single, summed = 0, 0
    for start in range(first, stop, 32):
        at = start + cuda.threadIdx.x % 32
        leader = leaders[at] if at < stop else -1
        single = _append(_own_list(0), single, leader, (leader >= 0) & (leader < count))
        summed = _append(_own_list(1), summed, leader - count, leader >= count)
    return single, summed


@functools.cache
def sum_across_chunks(vector: int) -> Kernel:
    """A warp takes one entry of the table, and its groups of columns in turn."""

    @kernel(32 * WARPS, 2 * WARPS * LIST_BYTES)
    def run(
        grad: Pointer,
        sums: Pointer,
        leaders: Pointer,
        table: Pointer,
        sizes: tuple[int, int, int],
        add: bool,
    ) -> None:
        count, width, entries = sizes
        entry, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
        if entry >= entries:
            return
        chunks = (count + CHUNK - 1) // CHUNK
        start, stop = entry * chunks, (entry + 1) * chunks  # of this entry's leaders

        for left in range(cuda.blockIdx.y * 32 * vector, width, cuda.gridDim.y * 32 * vector):
            column = left + lane * vector
            total, seen = full(vector, 0.0), False
            for first in range(start, stop, CHUNK):
                single, summed = _list_leaders(leaders, first, min(stop, first + CHUNK), count)
                cuda.syncwarp()
                if column < width:
                    total = _add_listed(_own_list(0), single, grad, (width, column), total)
                    total = _add_listed(_own_list(1), summed, sums, (width, column), total)
                cuda.syncwarp()
                seen = seen or single + summed > 0

            if add and not seen:  # most of a large vocabulary is left untouched
                return
            at = entry * width + column
            if column < width:
                store(table, at, total + load(table, at, vector) if add else total)

    return run
