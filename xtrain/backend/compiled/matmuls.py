"""Matrix products, cut into blocks for the pool."""

import functools
import math

import numpy as np

from xtrain.backend.compiled import limits, twin
from xtrain.backend.compiled.native import LANES
from xtrain.backend.compiled.pool import Kernel, pool
from xtrain.backend.types import Array, Shape, ceil_div, float32, float64, round_up
from xtrain.backend.writes import memory_of

ROWS = 8 if LANES == 32 else 6  # of a tile, which must leave a few registers free
DEPTH, PANELS = 192, 16  # of a packed block
WIDTH = PANELS * LANES
PACKED = 2 * (DEPTH + 1) * WIDTH  # floats of scratch memory that a product needs
_GEMM = Kernel("gemm.gemm", 4, "ffii")
# Apple's library has a matrix unit to itself, which no vector code matches.
_BLAS_IS_FASTER = "accelerate" in str(np.show_config("dicts").get("Build Dependencies")).lower()


def gemm(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    small = out.size * a.shape[-1] < limits.PRODUCT and b.size < limits.PRODUCT // 8
    fits = out.shape == (*a.shape[:-1], b.shape[-1]) and a.size and b.size and out.flags.writeable
    fits = fits and (bias is None or bias.shape == out.shape[-1:])
    if small or not fits or _BLAS_IS_FASTER or a.dtype == float64:
        twin.gemm(a, b, out, alpha, beta, bias)
    else:
        multiply(a, b, out, alpha, beta, bias)


def multiply(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    if out.ndim > 3:
        for operands in zip(a, b, out, strict=True):
            multiply(*operands, alpha, beta, bias)
        return
    a, b, c = limits.floats(a), limits.floats(b), out
    related = id(memory_of(out)) in (id(memory_of(a)), id(memory_of(b)))
    if related or out.dtype != float32 or out.strides[-1] != 4:
        c = limits.copy(out)
    tasks, height, width = _blocks(c.shape, pool().threads)
    bias = bias if bias is None else limits.rows(bias)
    _GEMM(tasks, (a, b, c, bias), alpha, beta, height, width, scratch=PACKED)
    if c is not out:
        twin.write(out, c)


@functools.lru_cache(1024)
def _blocks(shape: Shape, threads: int) -> tuple[int, int, int]:
    """A few for each thread, as square as may be: each packs its own part of b, and reads its a."""
    count, m, n = (1, *shape)[-3:]
    wanted, down, across = math.ceil(2 * threads / count) if threads > 1 else 1, 1, 1
    while down * across < wanted:
        taller = m / down > n / across and m / down > 8
        down, across = (2 * down, across) if taller else (down, 2 * across)
    height, width = round_up(ceil_div(m, down), 8), round_up(ceil_div(n, across), LANES)
    return count * ceil_div(m, height) * ceil_div(n, width), height, width


def gemm_groups(a: list[Array], b: list[Array], out: list[Array], beta: float) -> None:
    for left, right, result in zip(a, b, out, strict=True):
        gemm(left, right, result, 1, beta, None)
