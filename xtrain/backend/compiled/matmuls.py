"""Matmuls, cut into blocks for the thread pool."""

import functools
import math

import numpy as np

from xtrain.backend.compiled import limits
from xtrain.backend.compiled import reference
from xtrain.backend.compiled.native import LANES
from xtrain.backend.compiled.pool import Kernel, pool
from xtrain.backend.types import Array, Shape, ceil_div, float32, float64, round_up
from xtrain.backend.writes import memory_of

ROWS = 8 if LANES == 32 else 6  # of a tile, which must leave a few registers free
DEPTH, PANELS = 192, 16  # of a packed block
WIDTH = PANELS * LANES
PACKED = 2 * (DEPTH + 1) * WIDTH  # floats of scratch memory that a matmul needs
_GEMM = Kernel("gemm.gemm", 4, "ffii")
# Apple's library has a matrix unit to itself, which no vector code matches.
_BLAS_IS_FASTER = "accelerate" in str(np.show_config("dicts").get("Build Dependencies")).lower()


def gemm(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    small = out.size * a.shape[-1] < limits.MATMUL and b.size < limits.MATMUL // 8
    if small or _BLAS_IS_FASTER or not _kernel_takes(a, b, out, bias):
        reference.gemm(a, b, out, alpha, beta, bias)
    else:
        multiply(a, b, out, alpha, beta, bias)


def _kernel_takes(a: Array, b: Array, out: Array, bias: Array) -> bool:
    """The kernel checks nothing. NumPy computes, or refuses, whatever it cannot take."""
    return (
        a.dtype != float64
        and a.size > 0
        and b.size > 0
        and out.shape == (*a.shape[:-1], b.shape[-1])
        and out.flags.writeable
        and (bias is None or bias.shape == out.shape[-1:])
    )


def multiply(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    if out.ndim > 3:
        for operands in zip(a, b, out, strict=True):
            multiply(*operands, alpha, beta, bias)
        return
    a, b = limits.floats(a), limits.floats(b)
    may_overlap = memory_of(out) is memory_of(a) or memory_of(out) is memory_of(b)
    c = out
    if may_overlap or out.dtype != float32 or out.strides[-1] != 4:
        c = limits.copy(out)
    tasks, height, width = _blocks(c.shape, pool().threads)
    if bias is not None:
        bias = limits.rows(bias)
    _GEMM(tasks, (a, b, c, bias), alpha, beta, height, width, scratch=PACKED)
    if c is not out:
        reference.write(out, c)


@functools.lru_cache(1024)
def _blocks(shape: Shape, threads: int) -> tuple[int, int, int]:
    """The number of blocks, and their height and width.

    There are a few for each thread. Each packs its own part of b and reads its own part of a, so
    they are as square as may be.
    """
    count, m, n = (1, *shape)[-3:]
    wanted = math.ceil(2 * threads / count) if threads > 1 else 1
    down = across = 1
    while down * across < wanted:
        if m / down > max(n / across, 8):
            down *= 2
        else:
            across *= 2
    height, width = round_up(ceil_div(m, down), 8), round_up(ceil_div(n, across), LANES)
    return count * ceil_div(m, height) * ceil_div(n, width), height, width


def gemm_groups(a: list[Array], b: list[Array], out: list[Array], beta: float) -> None:
    for left, right, result in zip(a, b, out, strict=True):
        gemm(left, right, result, 1, beta, None)
