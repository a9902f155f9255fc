"""For lesson 7: a GEMM that is called as cuBLAS's is, but works on NumPy arrays."""

import numpy as np
from numpy.lib.stride_tricks import as_strided


def gemm(m, n, k, a, lda, b, ldb, c, ldc, trans_a=False, trans_b=False):
    """C = A B, for A (m, k), B (k, n) and C (m, n), all stored by columns in flat memory.

    With a `trans` flag, what is stored is that operand's transpose.
    """
    left = a[addresses(k, m, lda)].T if trans_a else a[addresses(m, k, lda)]
    right = b[addresses(n, k, ldb)].T if trans_b else b[addresses(k, n, ldb)]
    c[addresses(m, n, ldc)] = left @ right


def addresses(rows, columns, ld):
    if ld < rows:
        raise ValueError(f"a leading dimension is {ld}, but the columns are {rows} long")
    return np.arange(rows)[:, None] + ld * np.arange(columns)


def pointer(x):
    """The flat memory from a view's first element to its last, with no copy."""
    last = np.dot(np.subtract(x.shape, 1), x.strides) // x.itemsize
    return as_strided(x, (last + 1,), (x.itemsize,))
