import numpy as np
from numba import cuda

TILE = 4


def naive(a, b, c):
    row = cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y
    column = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if row < c.shape[0] and column < c.shape[1]:
        total = np.float32(0)  # a plain 0.0 would make the sum float64, which a GPU does slowly
        for i in range(a.shape[1]):
            total += a[row, i] * b[i, column]
        c[row, column] = total


def tiled(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), np.float32)
    b_tile = cuda.shared.array((TILE, TILE), np.float32)
    m, k, n = a.shape[0], a.shape[1], b.shape[1]
    y, x = cuda.threadIdx.y, cuda.threadIdx.x
    row, column = cuda.blockIdx.y * TILE + y, cuda.blockIdx.x * TILE + x
    total = np.float32(0)
    for start in range(0, k, TILE):
        a_tile[y, x] = a[row, start + x] if row < m and start + x < k else 0
        b_tile[y, x] = b[start + y, column] if start + y < k and column < n else 0
        cuda.syncthreads()
        for i in range(TILE):
            total += a_tile[y, i] * b_tile[i, x]
        cuda.syncthreads()  # or a quick thread would refill a tile that a slow one still reads
    if row < m and column < n:
        c[row, column] = total
