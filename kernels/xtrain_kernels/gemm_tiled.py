"""The reference implementation: a matmul simple enough to trust by reading it.

A block computes one TILE x TILE square of the result. Its threads carry a square of each operand
into shared memory together, so every number fetched from global memory is used TILE times.
This file needs only plain numba, whose simulator runs it on any machine.
"""

import numpy as np
from numba import cuda

TILE = 16


def gemm_tiled(a: np.ndarray, b: np.ndarray, c: np.ndarray, alpha: float, beta: float) -> None:
    """c[i] = alpha * a[i] @ b[i] + beta * c[i] in float32. Transposes are only strides here."""
    a_tile = cuda.shared.array((TILE, TILE), np.float32)
    b_tile = cuda.shared.array((TILE, TILE), np.float32)
    m, k, n = a.shape[1], a.shape[2], b.shape[2]
    y, x = cuda.threadIdx.y, cuda.threadIdx.x
    batch, row, column = cuda.blockIdx.z, cuda.blockIdx.x * TILE + y, cuda.blockIdx.y * TILE + x

    total = zero = np.float32(0)
    for start in range(0, k, TILE):
        # Past an edge, a thread stores zero rather than leave: the others wait for it below.
        a_tile[y, x] = a[batch, row, start + x] if row < m and start + x < k else zero
        b_tile[y, x] = b[batch, start + y, column] if start + y < k and column < n else zero
        cuda.syncthreads()  # the tiles are whole
        for i in range(TILE):
            total += a_tile[y, i] * b_tile[i, x]
        cuda.syncthreads()  # nobody still reads them

    if row < m and column < n:
        # With beta = 0, c may hold anything, and 0 * NaN is NaN.
        old = beta * c[batch, row, column] if beta != 0 else zero
        c[batch, row, column] = alpha * total + old
