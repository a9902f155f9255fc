"""The GEMM ladder's ideas on a CPU, as loops that numba compiles. c = a @ b, in float32."""

import numba
import numpy as np


@numba.njit(cache=True)
def naive(a, b, c):
    """The definition. The inner loop walks down a column of b: one number from each cache line."""
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            total = np.float32(0)
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            c[i, j] = total


@numba.njit(cache=True)
def along_rows(a, b, c):
    """The inner loop walks along a row of b, so every byte that is fetched is used."""
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            c[i, j] = 0
        for k in range(a.shape[1]):
            x = a[i, k]
            for j in range(b.shape[1]):
                c[i, j] += x * b[k, j]


def compiled_loops(a, b, c):
    """A GEMM for the engine, which passes stacks of matrices with any strides."""
    for i in range(len(c)):
        along_rows(np.ascontiguousarray(a[i]), np.ascontiguousarray(b[i]), c[i])
