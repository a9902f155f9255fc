import numpy as np
from numba import cuda, float32


def sums_in_place(a, b, c):
    column, row = cuda.grid(2)
    if row < len(a) and column < b.shape[1]:
        c[row, column] = 0
        for i, from_a in enumerate(a[row]):
            c[row, column] += from_a * b[i][column]


def double_buffered(a, b, c):
    tiles = cuda.shared.array((2, 2, 4, 4), float32)
    (m, k), n, (column, row) = a.shape, b.shape[1], cuda.grid(2)
    y, x, total = cuda.threadIdx.y, cuda.threadIdx.x, 0.0
    for turn, start in enumerate(range(0, k, 4)):
        a_tile, b_tile = tiles[turn % 2, 0], tiles[turn % 2, 1]
        a_tile[y, x] = a[row, start + x] if row < m and start + x < k else 0
        b_tile[y, x] = b[start + y, column] if start + y < k and column < n else 0
        cuda.syncthreads()
        for i in range(4):
            total += a_tile[y, i] * b_tile[i, x]
    if row < m and column < n:
        c[row, column] = total


def short_last_round(a, b, c):
    """No zeros: the sum stops at k. And the barrier against overwriting comes first."""
    a_tile = cuda.shared.array(shape=(4, 4), dtype=np.float32)
    b_tile = cuda.shared.array(shape=(4, 4), dtype=np.float32)
    (m, k), n, (column, row) = a.shape, b.shape[1], cuda.grid(2)
    y, x, total = cuda.threadIdx.y, cuda.threadIdx.x, 0.0
    for start in range(0, k, 4):
        cuda.syncthreads()
        if row < m and start + x < k:
            a_tile[y, x] = a[row, start + x]
        if start + y < k and column < n:
            b_tile[x, y] = b[start + y, column]
        cuda.syncthreads()
        for i in range(min(4, k - start)):
            total = cuda.fma(a_tile[y, i], b_tile[x, i], total)
    if row < m and column < n:
        c[row, column] = total


RIGHT = [
    ("naive", sums_in_place),
    ("tiled", double_buffered),
    ("tiled", short_last_round),
]
