"""For lesson 7: `column_major.gemm`, argument for argument, on the real cuBLAS. Needs a GPU."""

import numpy as np

from xtrain import backend, blas


def gemm(m, n, k, a, lda, b, ldb, c, ldc, trans_a=False, trans_b=False):
    """The memory goes to the GPU as it lies, and c's comes back."""
    with backend.use(device="cuda", precision="fp32"):
        left = _upload(a, k, m, lda)[1].T if trans_a else _upload(a, m, k, lda)[1]
        right = _upload(b, n, k, ldb)[1].T if trans_b else _upload(b, k, n, ldb)[1]
        memory, result = _upload(c, m, n, ldc)
        blas.gemm(left, right, result)  # a column-major result, so it swaps nothing
        used = (n - 1) * ldc + m
        c[:used] = backend.to_numpy(memory).ravel()[:used]


def _upload(pointer, rows, columns, ld):
    """Whole columns, gaps and all, and the matrix that lies in them."""
    memory = backend.array(np.resize(pointer, (columns, ld)).astype(np.float32))
    return memory, memory[:, :rows].T
