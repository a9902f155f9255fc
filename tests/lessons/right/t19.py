import numpy as np
from numba import cuda

from lessons.simulator.notation import full, inline, join, kernel, load, ptx, store


@cuda.jit(device=True)
def fetch(fetched, a, b, start):
    """The block fetches as one flat row of threads."""
    for turn in range(4):
        i = 64 * turn + 8 * cuda.threadIdx.y + cuda.threadIdx.x
        row, column = cuda.blockIdx.y * 32 + i // 8, start + i % 8
        fetched[0, turn] = a[row, column] if row < len(a) and column < len(b) else 0
        row, column = start + i // 32, cuda.blockIdx.x * 32 + i % 32
        fetched[1, turn] = b[row, column] if row < len(b) and column < b.shape[1] else 0


def product(buffers):
    """A thread's 4 x 4 results are neighbours, and the tile of a is transposed."""

    def answer(a, b, c):
        a_tiles = cuda.shared.array((buffers, 8, 36), np.float32)
        b_tiles = cuda.shared.array((buffers, 8, 32), np.float32)
        total, fetched = cuda.local.array((4, 4), np.float32), cuda.local.array((3, 4), np.float32)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        total[:] = 0
        fetch(fetched, a, b, 0)
        for turn, start in enumerate(range(0, len(b), 8)):
            a_tile, b_tile = a_tiles[turn % buffers], b_tiles[turn % buffers]
            for j, i in enumerate(range(y * 8 + x, 256, 64)):
                a_tile[i % 8, i // 8], b_tile[i // 32, i % 32] = fetched[0, j], fetched[1, j]
            cuda.syncthreads()
            fetch(fetched, a, b, start + 8)
            for step in range(8):
                for j in range(4):
                    fetched[2, j] = b_tile[step, 4 * x + j]
                for i, from_a in enumerate(a_tile[step, 4 * y : 4 * y + 4]):
                    for j in range(4):
                        total[i, j] += from_a * fetched[2, j]
            if buffers == 1:
                cuda.syncthreads()
        mine = c[cuda.blockIdx.y * 32 + 4 * y :, cuda.blockIdx.x * 32 + 4 * x :][:4, :4]
        for i in range(mine.shape[0]):
            for j in range(mine.shape[1]):
                mine[i, j] = total[i, j]

    return answer


def tensor_product(rows, columns):
    """A lane takes four neighbours along k. Any order of k will do, if a and b agree on it."""
    corners = [(down, right) for down in range(0, rows, 16) for right in range(0, columns, 8)]
    sums = 4 * len(corners)

    @inline
    def add(total, a, b, top, left, at, n, k):
        from_a, from_b = {}, {}
        for down in range(0, rows, 16):
            packed = ptx.pack_bf16(join(load(a, (top + down + i) * k + at, 4) for i in (0, 8)))
            from_a[down] = join(packed[i] for i in (0, 2, 1, 3))
        for right in range(0, columns, 8):
            column = join(load(b, (at + i) * n + left + right, 1) for i in range(4))
            from_b[right] = ptx.pack_bf16(column)
        return join(
            ptx.mma(total[4 * i : 4 * i + 4], from_a[down], from_b[right])
            for i, (down, right) in enumerate(corners)
        )

    @inline
    def write(c, total, top, left, n):
        for piece, (down, right) in enumerate(corners):
            for i in range(4):
                store(c, (top + down + i // 2 * 8) * n + left + right + i % 2, total[4 * piece + i])

    @kernel(threads=32)
    def answer(a, b, c, m, n, k):
        g, q = cuda.threadIdx.x // 4, cuda.threadIdx.x % 4
        top, left, total = cuda.blockIdx.y * rows + g, cuda.blockIdx.x * columns, full(sums, 0.0)
        for at in range(4 * q, k, 16):
            total = add(total, a, b, top, left + g, at, n, k)
        write(c, total, top, left + 2 * q, n)

    return answer


RIGHT = [
    ("register_tiled", product(buffers=1)),
    ("double_buffered", product(buffers=2)),
    ("any_shape", product(buffers=2)),
    ("tensor_tile", tensor_product(16, 8)),
    ("warp_tiled", tensor_product(32, 32)),
]
