"""cuBLAS and cuBLASLt for row-major arrays, in place, with every argument checked first.

Operands are `View`s, or numba, CuPy and PyTorch arrays. This package needs nothing else of xtrain.
"""

from ._errors import BlasError, NoAlgorithmError
from ._gemm import gemm, gemm_batched, gemm_grouped, gemm_strided_batched
from ._handle import close
from ._level1 import asum, axpy, copy, dot, iamax, iamin, nrm2, rot, rotg, scal, swap
from ._level2 import gemv, ger, symv, syr, trmv, trsv
from ._level3 import dgmm, geam, symm, syrk, trmm, trsm
from ._plan import MatmulPlan
from ._view import View

__all__ = [
    "BlasError", "MatmulPlan", "NoAlgorithmError", "View", "close",
    "asum", "axpy", "copy", "dot", "iamax", "iamin", "nrm2", "rot", "rotg", "scal", "swap",
    "gemv", "ger", "symv", "syr", "trmv", "trsv",
    "dgmm", "geam", "symm", "syrk", "trmm", "trsm",
    "gemm", "gemm_batched", "gemm_grouped", "gemm_strided_batched",
]  # fmt: skip
