import numpy as np

from lessons.judge import compare, compare_counts, simulate, unwritten
from lessons.on_a_card import beside_cublas
from lessons.solutions import t03 as best
from xtrain.backend.types import ceil_div

_TILE = 4
_ALONE = "a few threads do the work of all. Each should compute one element of c"
_UNFILLED = (
    "nan comes from an element of c that nobody stored, or from a part of a tile that nobody "
    "filled. Past an edge, store zeros in both tiles: 0 times nan is nan"
)


def _run(kernel, m, k, n):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(1, 10, shape).astype(np.float32) for shape in [(m, k), (k, n)])
    c, given = unwritten(m, n), f"a of shape {a.shape} and b of shape {b.shape}"
    cause = "a missed edge: a's rows end at m, b's columns at n, and the sum between them at k"
    grid = ceil_div(n, _TILE), ceil_div(m, _TILE)
    return a, b, c, given, simulate(kernel, grid, (_TILE, _TILE), a, b, c, given=given, cause=cause)


def _measure(kernel, solution, **limits):
    (a, b, c, given, counts), (*_, least) = (_run(f, 8, 24, 8) for f in (kernel, solution))
    compare(c, a @ b, given, _causes(a, b), "it was right for shorter sums", "c")
    note = compare_counts(counts, least, given, **limits)
    return note + beside_cublas(kernel, (_TILE, _TILE), (_TILE, _TILE))


def _causes(a, b):
    causes = {
        "the sum was added to what c held before, which may be anything; or nothing was stored": (
            unwritten(len(a), b.shape[1])
        ),
        "transposed: c[row, column] takes a row of a and a column of b": (a @ b).T,
        "only the last pair was kept: use += and not =": a[:, -1:] @ b[-1:],
    }
    if a.shape == b.shape:
        causes["b is read transposed: walk down its column"] = a @ b.T
        causes["a is read transposed: walk along its row"] = a.T @ b
    return causes


def check_naive(naive):
    for m, k, n in [(4, 4, 4), (3, 5, 7), (6, 2, 3)]:
        a, b, c, given, _ = _run(naive, m, k, n)
        causes = _causes(a, b) | {
            "no thread wrote the elements that are nan. Columns go with .x and rows with .y, and "
            "each needs its block's offset": lambda c: np.isnan(c).any()
        }
        hint = "the sum runs over k, which is a.shape[1]"
        compare(c, a @ b, given, causes, hint, "c")
    return _measure(naive, best.naive, work=(2.5, _ALONE))


def check_tiled(tiled):
    for m, k, n in [(4, 8, 4), (4, 4, 4), (4, 6, 4), (5, 7, 6), (9, 2, 3), (2, 1, 5)]:
        a, b, c, given, _ = _run(tiled, m, k, n)
        whole = k // _TILE * _TILE
        stale = slice(k - _TILE, whole)
        causes = {_UNFILLED: lambda c: np.isnan(c).any()} | _causes(a, b)
        causes |= {
            "a missed edge tile: the last, partial tile along k was left out": (
                a[:, :whole] @ b[:whole]
            ),
            "past the edge, the tiles still hold the last round's numbers. Store zeros there": (
                a @ b + a[:, stale] @ b[stale] if whole else 0
            ),
            "the total starts again in each round": a[:, -_TILE:] @ b[-_TILE:],
        }
        hint = (
            "in the blocks at the edge, a thread outside c must still fetch its share of the tiles"
            if m % _TILE
            else "a_tile[y, x] is a[row, start + x], b_tile[y, x] is b[start + y, column], and the "
            "sum is over a_tile[y, i] * b_tile[i, x]"
        )
        compare(c, a @ b, given, causes, hint, "c")
    unshared = "the sum reads global memory. Fetch one element a round, and sum the tiles"
    return _measure(tiled, best.tiled, loads=(1.25, unshared), work=(1.6, _ALONE))
