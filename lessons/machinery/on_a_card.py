"""Timing a learner's matmul beside cuBLAS, where there is a GPU."""

import functools
from typing import Any

import numpy as np

from experiments import lab
from lessons.compiling import compiled
from xtrain import backend
from xtrain.backend import hardware

SIDE = 2048


def beside_cublas(kernel: Any, tile: tuple[int, int], block: Any, transposed: bool = False) -> str:
    """A line for a check's verdict. A block computes `tile`, (rows, columns), of the result.
    If `transposed`, the kernel multiplies by the transpose of its second matrix."""
    if hardware.find_gpu()[1]:
        return ""
    try:
        with backend.use(device="cuda", precision="fp32", gemm="cublas"):
            return "\n" + _timed(kernel, tile, block, transposed)
    except Exception as error:  # the check goes on to say why the compiler refuses it
        return f"\nIt could not be timed on your GPU: {' '.join(str(error).split())[:400]}"


def _timed(kernel: Any, tile: tuple[int, int], block: Any, transposed: bool) -> str:
    # Small whole numbers, so that any order of the sums, and bfloat16 too, gives the same result.
    values = np.random.default_rng(0).integers(-4, 5, (2, SIDE, SIDE)).astype(np.float32)
    a, b, c = *map(backend.array, values), backend.full((SIDE, SIDE), np.nan)
    grid, sizes = (
        (SIDE // tile[1], SIDE // tile[0]),
        [SIDE] * 3 if hasattr(kernel, "threads") else [],
    )
    run = functools.partial(backend.launch, compiled(kernel), grid, block, a, b, c, *sizes)
    run()
    found, b = backend.to_numpy(c), b.T if transposed else b
    cublas = functools.partial(backend.matmul, a, b, c)
    if not np.array_equal(found, backend.to_numpy(cublas())):
        return f"On your GPU its matmul of two {SIDE} x {SIDE} matrices is wrong."
    yours, theirs = lab.seconds(run), lab.seconds(cublas)
    return (
        f"On your GPU, at {SIDE} x {SIDE}: {2 * SIDE**3 / yours / 1e9:,.0f} GFLOP/s, which is "
        f"{theirs / yours:.1%} of cuBLAS in float32."
    )
