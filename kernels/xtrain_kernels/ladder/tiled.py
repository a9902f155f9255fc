"""The third rung fixes the two global loads for every multiply-add, by sharing tiles in a block.

It is also the engine's reference implementation, and lives in `gemm_tiled.py`, which needs no CUDA
compiler. Unlike the other rungs it is plain numba, and takes stacks of matrices with any strides.
"""

from xtrain_kernels.gemm_tiled import TILE, gemm_tiled

__all__ = ["TILE", "gemm_tiled"]
