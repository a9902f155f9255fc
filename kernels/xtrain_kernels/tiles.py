"""Matrices of 64 rows for the tensor cores, each handled by four warps.

In shared memory a tile is bfloat16 or float16, in panels of 64 columns. A panel's rows are 128
bytes, the width of all the banks, so a column would sit in one bank. The 16-byte chunks of each row
are therefore shuffled by the row's number (a swizzle), and any 8 rows can be read at once.
A tile's width is any multiple of 16, so its last panel may be partly unused.

In registers a tile is float32, in the layout that the tensor cores give. Warp w has 16 rows. Its
lane 4g + q holds rows g and g + 8, and of every 8 columns, 2q and 2q + 1. So a Vec lists, for each
8 columns: (g, 2q), (g, 2q + 1), (g + 8, 2q), (g + 8, 2q + 1).
"""

from typing import Any, NamedTuple, TypeAlias

from xtrain_kernels import ptx, ptx_hopper
from xtrain_kernels.ptx import Half
from xtrain_kernels.registers import I64, U32, Pointer, convert, inline, join, when
from xtrain_kernels.vectors import (
    across_warp,
    full,
    load,
    load_words,
    store_words,
    where,
    within_thread,
)

SIZE = 64
THREADS = 128
PANEL_BYTES = SIZE * 128

Vector: TypeAlias = Any  # a Vec, which may be a thread's share of a tile in registers
Address: TypeAlias = Any  # of a byte in shared memory
Tile: TypeAlias = Address  # where a tile in shared memory starts
Strided: TypeAlias = tuple[Pointer, int]  # (B, T, heads, size), and the stride of its positions


class Head(NamedTuple):
    """One head of one sequence: a (T, size) matrix in a `Strided` array, cut into tiles."""

    sequence: int
    number: int
    heads: int  # how many the array has
    length: int  # T


def _thread() -> Vector:
    """Its number among the four warps. A block may have further fours, with tiles of their own."""
    return ptx.thread() & THREADS - 1


def count(positions: Vector) -> Vector:
    """How many tiles cover them."""
    return (positions + SIZE - 1) // SIZE


def shared_bytes(*widths: int) -> int:
    """Of one tile for each width. A panel takes its whole space, however few columns it has."""
    return sum((columns + 63) // 64 * PANEL_BYTES for columns in widths)


def chunk_address(tile: Tile, row: Vector, chunk: Vector, down: int = 0, right: int = 0) -> Address:
    """Where a chunk of 8 columns lies. `down` (rows, by 8s) and `right` (chunks) are constants."""
    swizzled = ((chunk + right % 8) ^ (row & 7)) << 4
    return tile + (row * 128 + swizzled) + (down * 128 + right // 8 * PANEL_BYTES)


def _corner(array: Strided, head: Head, index: int, columns: int) -> Pointer:
    """Where a head's tile number `index` starts in global memory."""
    (pointer, stride), (sequence, number, _, length) = array, head
    return pointer + ((sequence * length + index * SIZE) * stride + number * columns)


@inline
def fetch(tile: Tile, source: Strided, head: Head, index: int, columns: int) -> None:
    """Start copying a head's tile number `index` to shared memory. Rows past T become zeros."""
    row, chunk, stride = _thread() >> 3, _thread() & 7, source[1]
    start = _corner(source, head, index, columns) + (row * stride + chunk * 8)
    for down in range(0, SIZE, 16):
        for left in range(0, columns, 64):
            exists = row + down < head[3] - index * SIZE
            if left + 64 > columns:
                exists = exists & (chunk * 8 < columns - left)
            address = chunk_address(tile, row, chunk, down, left // 8)
            ptx.copy_async(address, start + down * stride, left, exists)


@inline
def arrive(hopper: bool) -> None:
    """Wait until every fetch has landed, and every warp has finished what came before."""
    ptx.commit_copies()
    ptx.await_copies(0)
    if hopper:
        ptx.publish_to_tensor_cores()
    ptx.barrier()


@inline
def read(tile: Tile, columns: int, half: Half) -> Vector:
    """From shared memory to registers."""
    row, within = own_rows()[0], (_thread() & 3) * 4
    pairs = [chunk_address(tile, row, 0, down, j) for j in range(columns // 8) for down in (0, 8)]
    return ptx.unpack(join(ptx.load_shared(at + within, "r", 1) for at in pairs), half)


@inline
def read_global(source: Strided, head: Head, index: int, columns: int) -> Vector:
    """From global memory straight to registers. Rows past T repeat the last one."""
    last = head[3] - 1 - index * SIZE
    rows = convert(where(own_rows() < last, own_rows(), last), I64)
    start = _corner(source, head, index, columns) + (_thread() & 3) * 2
    return join(load(start + row * source[1], j, 2) for j in range(0, columns, 8) for row in rows)


def _transposed(words: Vector) -> Vector:
    """Four neighbouring lanes have four words each. Lane q receives every lane's word q."""
    values = list(ptx.reinterpret(words))
    for distance in (1, 2):
        is_upper = _thread() & distance != 0
        for low in (i for i in range(4) if not i & distance):
            first, second = values[low], values[low + distance]
            received = ptx.shuffle_xor(where(is_upper, first, second), distance)
            values[low] = where(is_upper, received, first)
            values[low + distance] = where(is_upper, second, received)
    return ptx.reinterpret(join(values))


@inline
def write(x: Vector, target: Strided, head: Head, index: int, half: Half) -> None:
    """From registers to global memory. Lanes first trade their pairs for whole chunks of a row."""
    columns, chunk = 2 * len(x), _thread() & 3
    words = ptx.pack(x, half)
    words = join([words, words[:4]])  # the last step may have only two chunks
    for side, row in enumerate(own_rows()):
        start = _corner(target, head, index, columns) + (convert(row, I64) * target[1] + chunk * 8)
        for left in range(0, columns, 32):
            whole = _transposed(words[left // 4 + side :: 2][:4])
            exists = row < head[3] - index * SIZE
            if left + 32 > columns:
                exists = exists & (chunk < 2)
            with when(exists):
                store_words(start, left, whole)


# ---- Rows and columns of a tile in registers ----


@inline
def own_rows() -> Vector:
    first = (_thread() >> 5) * 16 + ((_thread() & 31) >> 2)
    return join([first, first + 8])


@inline
def by_row(values: Vector, columns: int) -> Vector:
    """Spread one value for each of this thread's two rows over its elements."""
    return join([values[0], values[0], values[1], values[1]] * (columns // 8))


@inline
def own_columns(start: int) -> Vector:
    """The column of each element, counted from `start`."""
    first = convert(start, U32) + (_thread() & 3) * 2
    return join(first + (j + i % 2) for j in range(0, SIZE, 8) for i in range(4))


@inline
def by_column(table: Address | Pointer, line: int, letter: str) -> Vector:
    """Spread a line of 64 words, one per column, over this thread's elements."""
    if isinstance(table, Pointer):
        first = table + line * SIZE + (_thread() & 3) * 2
        get = load if letter == "f" else load_words
        pairs = [get(first, j, 2) for j in range(0, SIZE, 8)]
    else:
        first = table + line * 4 * SIZE + (_thread() & 3) * 8
        pairs = [ptx.load_shared(first + 4 * j, letter, 2) for j in range(0, SIZE, 8)]
    return join(pair for pair in pairs for _ in range(2))


@inline
def own_share(kind: str, x: Vector) -> Vector:
    """The "sum" or "max" of this thread's part of each of its two rows."""
    return join(within_thread(kind, join([x[i::4], x[i + 1 :: 4]])) for i in (0, 2))


@inline
def across_row(kind: str, shares: Vector) -> Vector:
    """Combine those shares: four neighbouring lanes hold a row."""
    return across_warp(kind, shares, 1, 4)


# ---- Matmuls ----


@inline
def held(a: Tile, columns: int, in_registers: bool) -> Vector:
    """A left operand that is used again and again. Read from shared memory each time, it takes as
    long as the matmul itself, so Hopper keeps it in registers where there are enough."""
    if not in_registers:
        return a
    row, side = (_thread() >> 5) * 16 + (_thread() & 15), _thread() >> 4 & 1
    steps = range(0, columns // 8, 2)
    return join(ptx.load_matrices(chunk_address(a, row, side, 0, k), False) for k in steps)


@inline
def times_transposed(
    a: Tile, b: Tile, depth: int, hopper: bool, half: Half, wait: bool = True
) -> Vector:
    """a @ b.T, for two tiles of `depth` columns."""
    steps = range(0, depth // 8, 2)  # the tensor cores take 16 columns, two chunks, at a time
    if hopper:
        return ptx_hopper.matmul(None, a, b, False, False, False, depth, wait, half)

    lane, result = _thread() & 31, [full(4, 0.0)] * 8
    a_row, b_row = (_thread() >> 5) * 16 + (lane & 15), (lane & 7) + (lane >> 4) * 8
    for k in steps:
        left = ptx.load_matrices(chunk_address(a, a_row, lane >> 4, 0, k), False)
        for j in range(0, 8, 2):
            right = ptx.load_matrices(chunk_address(b, b_row, (lane >> 3) & 1, 8 * j, k), False)
            result[j] = ptx.mma(result[j], left, right[:2], half)
            result[j + 1] = ptx.mma(result[j + 1], left, right[2:], half)
    return join(result)


@inline
def add_matmul(
    total: Vector, a: Vector, b: Tile, hopper: bool, half: Half, wait: bool = True
) -> Vector:
    """total + a @ b, for `a` in registers and a shared tile `b`.

    A matmul's result has the layout of a left operand, so `a` never leaves the thread.
    """
    left = ptx.pack(a, half)
    if hopper:
        return ptx_hopper.matmul(total, left, b, False, True, True, SIZE, wait, half)

    lane, result = _thread() & 31, [total[i : i + 4] for i in range(0, len(total), 4)]
    for k in range(4):
        for j in range(0, len(result), 2):
            right = ptx.load_matrices(chunk_address(b, lane & 15, lane >> 4, 16 * k, j), True)
            result[j] = ptx.mma(result[j], left[4 * k : 4 * k + 4], right[:2], half)
            result[j + 1] = ptx.mma(result[j + 1], left[4 * k : 4 * k + 4], right[2:], half)
    return join(result)


@inline
def done(result: Vector, later: int, waited: bool) -> Vector:
    """The result of a matmul that was started without waiting, before so many `later` ones."""
    return result if waited else ptx_hopper.await_matmul(result, later)
