"""The fourth rung fixes the tiled kernel's two shared-memory loads for every multiply-add.

Each thread keeps 8 x 8 results in registers. For one step along k it loads 8 numbers of `a` and 8
of `b`, 16 bytes at a time, and multiplies every pair: 64 multiply-adds for 4 loads. A warp covers
32 x 64 results, and a block 128 x 128. Nothing waits for a load: the next tiles travel from global
memory into a second buffer, and the next step's numbers into registers, during the arithmetic.
"""

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import kernel
from xtrain_kernels.registers import Index, Pointer, SharedAddress, Vector, inline, join, when
from xtrain_kernels.vectors import count_from, full, store

TILE, DEPTH = 128, 8
ALIGNMENT = 4  # rows must be whole 16-byte chunks
# A buffer is DEPTH lines of a's tile, transposed so that a thread's rows are neighbours, then DEPTH
# lines of b's. The 4 spare floats put the lines that a warp writes at once in different banks.
LINE_BYTES = ptx.WORD_BYTES * (TILE + 4)
TILE_BYTES = DEPTH * LINE_BYTES
BUFFER_BYTES = 2 * TILE_BYTES


def _move(address: SharedAddress, lines: Index, numbers: Index) -> SharedAddress:
    """The place in a tile that is so many lines down, and so many numbers along."""
    return address + lines * LINE_BYTES + numbers * ptx.WORD_BYTES


def _corner() -> tuple[Index, Index]:
    """This thread has 4 rows from here and 4 more 16 below; 4 columns, and 4 more 32 to the right.

    Lanes zigzag over the warp's area, so that in every load, lanes 1 or 2 apart ask for the same
    bytes. Shared memory then serves 16 lanes per cycle instead of 8.
    """
    warp, lane = ptx.thread() >> 5, ptx.thread() & 31
    row = (warp >> 1) * 32 + (lane >> 4) * 8 + (lane & 1) * 4
    return row, (warp & 1) * 64 + (lane >> 1 & 7) * 4


@inline
def _fetch(
    a: Pointer, b: Pointer, top: Index, left: Index, start: Index, m: Index, n: Index, k: Index
) -> Vector:
    """This thread's share of the tiles at `start` along k: 4 numbers of each, zero past an edge."""
    t = ptx.thread()
    row, column = top + (t >> 1), start + (t & 1) * 4
    from_a = ptx.load_or_zeros(a, row * k + column, (row < m) & (column < k))
    row, column = start + (t >> 5), left + (t & 31) * 4
    return join([from_a, ptx.load_or_zeros(b, row * n + column, (row < k) & (column < n))])


@inline
def _share(buffer: SharedAddress, fetched: Vector) -> None:
    """Put what `_fetch` gave into shared memory."""
    t = ptx.thread()
    a_at = _move(buffer, (t & 1) * 4, t >> 1)
    for i in range(4):
        ptx.store_shared(_move(a_at, i, 0), fetched[i])
    ptx.store_shared(_move(buffer, t >> 5, (t & 31) * 4) + TILE_BYTES, fetched[4:])


@inline
def _operands(buffer: SharedAddress, step: int) -> Vector:
    """This thread's 8 numbers of `a` and 8 of `b`."""
    row, column = _corner()
    a_at, b_at = _move(buffer, 0, row), _move(buffer, 0, column) + TILE_BYTES
    places = a_at, _move(a_at, 0, 16), b_at, _move(b_at, 0, 32)
    return join(ptx.load_shared(_move(at, step, 0), "f", 4) for at in places)


@inline
def _add_outer_product(total: Vector, operands: Vector) -> Vector:
    return total + join(from_a * operands[8:] for from_a in operands[:8])


@inline
def _all_steps_but_last(total: Vector, operands: Vector, buffer: SharedAddress) -> Vector:
    """The sums so far, then the last step's operands: its arithmetic hides the change of buffer."""
    for step in range(1, DEPTH):
        following = _operands(buffer, step)
        total, operands = _add_outer_product(total, operands), following
    return join([total, operands])


@inline
def _last_step(state: Vector) -> Vector:
    return _add_outer_product(state[:64], state[64:])


@inline
def _write(c: Pointer, total: Vector, top: Index, left: Index, m: Index, n: Index) -> None:
    first_row, first_column = _corner()
    for i in range(8):
        for j in range(2):
            row, column = top + first_row + (i // 4 * 16 + i % 4), left + first_column + 32 * j
            with when((row < m) & (column < n)):
                store(c, row * n + column, total[8 * i + 4 * j :][:4])


@kernel(threads=256, shared_bytes=2 * BUFFER_BYTES, resident=2)
def gemm_register_tiled(a: Pointer, b: Pointer, c: Pointer, m: int, n: int, k: int) -> None:
    """c (m, n) = a (m, k) @ b (k, n), in row-major float32. n and k are multiples of 4."""
    top, left = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE
    buffer, spare = ptx.shared_base(), ptx.shared_base() + BUFFER_BYTES
    start = count_from(0, 1)  # a uint32, as 64-bit arithmetic takes twice the instructions
    _share(buffer, _fetch(a, b, top, left, start, m, n, k))
    ptx.barrier()

    total, operands = full(64, 0.0), _operands(buffer, 0)
    while start < k:
        start += DEPTH
        fetched = _fetch(a, b, top, left, start, m, n, k)
        state = _all_steps_but_last(total, operands, buffer)
        _share(spare, fetched)
        ptx.barrier()  # the spare buffer is whole, and nobody still reads the other
        buffer, spare = spare, buffer
        operands = _operands(buffer, 0)
        total = _last_step(state)
    _write(c, total, top, left, m, n)
