"""This rung fixes the next limit, the float32 units themselves, by leaving them.

One `mma` instruction has a warp multiply 16 x 16 by 16 x 8 bfloat16 numbers, summing in float32.
The work is now so quick that feeding it is everything. Each of four warps keeps 64 x 64 results,
so that it reuses what it loads. Tiles are copied to shared memory in the background, two ahead of
the one in use, and `load_matrices` lays them out over the lanes as `mma` wants them.
Needs compute capability 8.0.
"""

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import kernel
from xtrain_kernels.registers import Index, Pointer, SharedAddress, Vector, inline, join, when
from xtrain_kernels.vectors import count_from, full, store

TILE, DEPTH, THREADS = 128, 64, 128
ALIGNMENT = 8  # rows must be whole chunks: 16 bytes, 8 numbers
NUMBER_BYTES, CHUNK_BYTES = 2, 16
TILE_BYTES = NUMBER_BYTES * TILE * DEPTH
STAGE_BYTES = 2 * TILE_BYTES  # a's tile (TILE, DEPTH), then b's (DEPTH, TILE)


def _row_bytes(rows: Index, width: int) -> Index:
    """The size of so many rows of a shared tile of `width` columns."""
    return rows * (NUMBER_BYTES * width)


def _place(row: Index, chunk: Index, width: int) -> Index:
    """A chunk's offset in a shared tile of `width` columns.

    `load_matrices` reads one chunk from each of 8 rows, which would all be in the same banks.
    Shuffling each row's chunks by the row's number (a swizzle) spreads them over all the banks.
    """
    return _row_bytes(row, width) + (chunk ^ (row & 7)) * CHUNK_BYTES


def _copy(
    tile: SharedAddress,
    matrix: Pointer,
    top: Index,
    left: Index,
    rows: Index,
    columns: Index,
    width: int,
) -> None:
    """Start copying the tile whose corner is (top, left), with zeros past the matrix's edges."""
    row, chunk = ptx.thread() // (width // 8), ptx.thread() % (width // 8)
    address, row, column = tile + _place(row, chunk, width), top + row, left + chunk * 8
    for down in range(0, TILE * DEPTH // width, THREADS * 8 // width):
        inside = (row + down < rows) & (column < columns)
        target = address + _row_bytes(down, width)
        ptx.copy_async(target, matrix, (row + down) * columns + column, inside)


@inline
def _fetch_a(
    stage: SharedAddress, a: Pointer, top: Index, start: Index, m: Index, k: Index
) -> None:
    _copy(stage, a, top, start, m, k, DEPTH)


@inline
def _fetch_b(
    stage: SharedAddress, b: Pointer, start: Index, left: Index, k: Index, n: Index
) -> None:
    """This follows `_fetch_a`, and closes the group of copies that fills a stage."""
    _copy(stage + TILE_BYTES, b, start, left, k, n, TILE)
    ptx.commit_copies()


@inline
def _operands(stage: SharedAddress, step: int) -> Vector:
    """The warp's 64 x 16 of `a` and 16 x 64 of `b`, as 16 x 16 squares of four registers each."""
    warp, row, chunk = ptx.thread() >> 5, ptx.thread() & 15, ptx.thread() >> 4 & 1
    a_at = stage + _place((warp >> 1) * 64 + row, 2 * step + chunk, DEPTH)
    squares = [ptx.load_matrices(a_at + _row_bytes(16 * i, DEPTH), False) for i in range(4)]
    for j in range(4):
        b_at = stage + _place(row, (warp & 1) * 8 + 2 * j + chunk, TILE)
        squares.append(ptx.load_matrices(b_at + (TILE_BYTES + _row_bytes(16 * step, TILE)), True))
    return join(squares)


@inline
def _add_matmul(total: Vector, operands: Vector) -> Vector:
    """`total` is 4 x 8 fragments of 16 x 8 results, four registers each."""
    return join(
        ptx.mma(total[32 * i + 4 * j :][:4], operands[4 * i :][:4], operands[16 + 2 * j :][:2])
        for i in range(4)
        for j in range(8)
    )


@inline
def _write(c: Pointer, total: Vector, top: Index, left: Index, m: Index, n: Index) -> None:
    """Of each fragment, lane 4g + q holds columns 2q and 2q + 1 of rows g and g + 8."""
    warp, lane = ptx.thread() >> 5, ptx.thread() & 31
    top, left = top + (warp >> 1) * 64 + (lane >> 2), left + (warp & 1) * 64 + (lane & 3) * 2
    for i in range(8):
        start_of_row = c + (top + 8 * i) * n + left
        for j in range(8):
            with when((top + 8 * i < m) & (left + 8 * j < n)):
                store(start_of_row, 8 * j, total[i // 2 * 32 + 4 * j + i % 2 * 2 :][:2])


@kernel(THREADS, shared_bytes=3 * STAGE_BYTES, resident=2)
def gemm_tensor_core(a: Pointer, b: Pointer, c: Pointer, m: int, n: int, k: int) -> None:
    """c (m, n) = a (m, k) @ b (k, n), in row-major bfloat16. n and k are multiples of 8."""
    top, left = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE
    stage = ptx.shared_base()
    coming, spare = stage + STAGE_BYTES, stage + 2 * STAGE_BYTES
    start = count_from(0, 1)  # a uint32, as 64-bit arithmetic takes twice the instructions
    _fetch_a(stage, a, top, start, m, k)
    _fetch_b(stage, b, start, left, k, n)
    _fetch_a(coming, a, top, start + DEPTH, m, k)
    _fetch_b(coming, b, start + DEPTH, left, k, n)
    ptx.await_copies(1)
    ptx.barrier()

    # A stage is four steps of 16 along k. Each step's operands are loaded one step early.
    total, first = full(128, 0.0), _operands(stage, 0)
    while start < k:
        second = _operands(stage, 1)
        _fetch_a(spare, a, top, start + 2 * DEPTH, m, k)
        total = _add_matmul(total, first)
        third = _operands(stage, 2)
        _fetch_b(spare, b, start + 2 * DEPTH, left, k, n)
        total = _add_matmul(total, second)
        fourth = _operands(stage, 3)
        total = _add_matmul(total, third)
        ptx.await_copies(1)
        ptx.barrier()  # the coming stage is whole, and nobody still reads this one
        stage, coming, spare, start = coming, spare, stage, start + DEPTH
        first = _operands(stage, 0)
        total = _add_matmul(total, fourth)
    ptx.await_copies(0)
    _write(c, total, top, left, m, n)
