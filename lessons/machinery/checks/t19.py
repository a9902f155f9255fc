import ml_dtypes
import numpy as np

from lessons.judge import compare, compare_counts, require, simulate, unwritten
from lessons.on_a_card import beside_cublas
from lessons.solutions import t19 as best
from lessons.solutions.t19 import SIDE, TILE
from xtrain.backend.types import ceil_div

_STRAY = "an index runs past a tile, or a fetch past k. The last round has no next tiles to fetch"
_TILED = dict(
    loads=(1.1, "the sum reads global memory, and should read tiles"),
    shared_loads=(1.1, "a number is read anew for each product. Read 4 and 4, and use every pair"),
    work=(1.5, "a few threads do the work of all"),
    transactions=(2, "the fetches are not coalesced. Let .x run along the rows of a and of b"),
    conflicts=(1, "a warp is 4 rows of 8 threads, and those rows meet in the same banks"),
)
_BUFFERED = dict(
    barriers=(1.25, "there are still two in a round. With two buffers, one is enough"),
    stalls=(1, "a fetch goes straight to shared memory. Do this round's sums in between"),
)


def _product(kernel, m, k, n, stray=_STRAY):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 10, shape).astype(np.float32) for shape in [(m, k), (k, n)])
    c, given = unwritten(m, n), f"a of shape {a.shape} and b of shape {b.shape}"
    grid = ceil_div(n, TILE), ceil_div(m, TILE)
    counts = simulate(kernel, grid, (SIDE, SIDE), a, b, c, given=given, cause=stray)
    causes = {
        "nan comes from a sum that did not start at 0, a part of a tile that nobody filled, or an "
        "element that nobody stored": lambda c: np.isnan(c).any(),
        "the last tiles were never multiplied": a[:, : -best.DEPTH] @ b[: -best.DEPTH],
        "the sums start again in each round": a[:, -best.DEPTH :] @ b[-best.DEPTH :],
    }
    hint = "a thread must store its sums at the same rows and columns that it read the tiles at"
    compare(c, a @ b, given, causes, hint, "c")
    return counts, given


def _check_product(kernel, solution, **limits):
    (counts, given), (least, _) = (_product(f, 32, 32, 32) for f in (kernel, solution))
    _product(kernel, 64, 8, 32), _product(kernel, 32, 24, 32), _product(kernel, 32, 8, 64)
    note = compare_counts(counts, least, given, **_TILED, **limits)
    return note + beside_cublas(kernel, (TILE, TILE), (SIDE, SIDE))


def check_register_tiled(register_tiled):
    return _check_product(register_tiled, best.register_tiled)


def check_double_buffered(double_buffered):
    return _check_product(double_buffered, best.double_buffered, **_BUFFERED)


def check_any_shape(any_shape):
    edge = "a missed edge: a's rows end at m, b's columns at n, and the sum between them at k"
    _product(any_shape, 33, 3, 5, edge), _product(any_shape, 2, 11, 37, edge)
    (counts, given), (least, _) = (_product(f, 32, 32, 32) for f in (any_shape, best.any_shape))
    note = compare_counts(counts, least, given, **_TILED, **_BUFFERED)
    return note + beside_cublas(any_shape, (TILE, TILE), (SIDE, SIDE))


def _tensor_product(kernel, tile, m, k, n):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float32) for shape in [(m, k), (k, n)])
    c, given = unwritten(m, n), f"m = {m}, n = {n} and k = {k}"
    launch = (n // tile[1], m // tile[0]), 32, a.ravel(), b.ravel(), c.ravel(), m, n, k
    corner = f"a block starts at row blockIdx.y * {tile[0]} and column blockIdx.x * {tile[1]}"
    stray = f"a wrong corner or offset: {corner}. A row of a is k long, and one of b or c is n"
    counts = simulate(kernel, *launch, given=given, cause=stray)
    require(counts.mmas, f"With {given}, ptx.mma was never called: the tensor cores stood idle.")
    a, b = (x.astype(ml_dtypes.bfloat16).astype(float) for x in (a, b))
    exchanged = a.reshape(m // 16, 2, 8, k // 16, 2, 8).swapaxes(1, 4).reshape(m, k)
    causes = {
        f"no lane stored the elements that are nan: {corner}": lambda c: np.isnan(c).any(),
        "a's four pairs are in the wrong order: go down first, and then right": exchanged @ b,
        "the sums start again at each step. Give mma the total so far": a[:, -16:] @ b[-16:],
    }
    compare(c, a @ b, given, causes, "follow lane 5 through the picture", "c", 1e-4)
    return counts, given


def _check_tensor_product(kernel, solution, tile, again):
    _tensor_product(kernel, tile, tile[0], 16, 2 * tile[1])
    sizes = 2 * tile[0], 48, 32
    (counts, given), (least, _) = (_tensor_product(f, tile, *sizes) for f in (kernel, solution))
    spare = "each piece of c needs one mma for each 16 of k"
    note = compare_counts(counts, least, given, loads=(1.1, again), mmas=(1, spare))
    return note + beside_cublas(kernel, tile, 32)


def check_tensor_tile(tensor_tile):
    again = "a lane loads more than its own 8 numbers of a and 4 of b for each step"
    return _check_tensor_product(tensor_tile, best.tensor_tile, (16, 8), again)


def check_warp_tiled(warp_tiled):
    again = "fragments are loaded anew for each piece. Load 2 of a and 4 of b, and use every pair"
    return _check_tensor_product(warp_tiled, best.warp_tiled, (TILE, TILE), again)
