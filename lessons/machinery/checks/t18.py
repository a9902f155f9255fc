import numpy as np

from lessons.judge import compare, compare_counts, simulate, unwritten
from lessons.on_a_card import beside_cublas
from lessons.solutions import t18 as best
from lessons.solutions.t18 import ROWS, TILE
from xtrain.backend.types import ceil_div

_BLOCK, _LANES = (TILE, ROWS), np.arange(32)
_ALONE = "a few threads do the work of all. The block's eight warps should share it"
_EDGE = "a missed edge. Guard each index against the axis that it is used for"
_REQUESTS = {
    "lane": _LANES,
    "2 * lane": 2 * _LANES,
    "lane + 3": _LANES + 3,
    "32 * lane": 32 * _LANES,
    "33 * lane": 33 * _LANES,
    "7, the same for all": 0 * _LANES + 7,
    "lane % 4 * 64": _LANES % 4 * 64,
    "lane * lane": _LANES**2,
}


def _random(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)


def check_sectors(sectors):
    for name, words in _REQUESTS.items():
        causes = {
            "a sector is 32 bytes, which is 8 words": len(set(words // 32)),
            "sectors start at multiples of 8, and not at the first word that is asked for": len(
                set((words - words[0]) // 8)
            ),
            "the sectors in between, which no lane wants, are not fetched": np.ptp(words // 8) + 1,
        }
        given, hint = f"words = {name}", "word w lies in sector w // 8. Count the different ones"
        compare(sectors(words.tolist()), best.sectors(words), given, causes, hint)


def _column_sums(column_sums, *shape):
    x, out, given = _random(*shape), unwritten(shape[1]), f"x of shape {shape}"
    grid = ceil_div(shape[1], TILE)
    counts = simulate(column_sums, grid, _BLOCK, x, out, given=given, cause=_EDGE)
    causes = {"that is only the first warp's share": x[::ROWS].sum(0)}
    compare(out, x.sum(0), given, causes, "every row must be added once", "out")
    return counts, given


def check_column_sums(column_sums):
    _column_sums(column_sums, 19, 40), _column_sums(column_sums, 3, 5)
    (counts, given), (least, _) = (
        _column_sums(f, 128, 32) for f in (column_sums, best.column_sums)
    )
    down = "a warp reads down a column. Its lanes should lie along a row"
    return compare_counts(counts, least, given, transactions=(1.25, down), work=(2, _ALONE))


def check_turns(turns):
    for name, words in _REQUESTS.items():
        causes = {
            "lanes that want the very same word get it in one turn": np.bincount(words % 32).max(),
            "count the first turn too": best.turns(words) - 1,
        }
        given, hint = f"words = {name}", "word w is in bank w % 32. Find the bank with most to do"
        compare(turns(words.tolist()), best.turns(words), given, causes, hint)


def _transpose(transpose, *shape):
    x, out, given = _random(*shape), unwritten(*shape[::-1]), f"x of shape {shape}"
    grid = ceil_div(shape[1], TILE), ceil_div(shape[0], TILE)
    counts = simulate(transpose, grid, _BLOCK, x, out, given=given, cause=_EDGE)
    causes = {
        "the tile was copied, and not transposed": x,
        "the elements that are nan were never stored, or came from a part of the tile that nobody "
        "filled. A block has 8 warps for 32 rows": lambda out: np.isnan(out).any(),
    }
    hint = "the tile whose corner is [top, left] in x has its corner at [left, top] in out"
    compare(out, x.T, given, causes, hint, "out")
    return counts, given


def _check_transpose(transpose, solution, cure, **limits):
    (counts, given), (least, _) = (_transpose(f, 32, 32) for f in (transpose, solution))
    _transpose(transpose, 37, 43), _transpose(transpose, 5, 34)
    return compare_counts(
        counts,
        least,
        given,
        work=(1.5, _ALONE),
        transactions=(1.1, "a warp goes down a column of x or of out. Let it turn in the tile"),
        conflicts=(1, f"a column of the tile lies in too few banks. {cure}"),
        **limits,
    )


def check_transpose(transpose):
    return _check_transpose(transpose, best.transpose, "Make each row one word longer")


def check_swizzled(swizzled):
    cure, padded = "Shift each row's words differently", "the tile is padded"
    return _check_transpose(swizzled, best.swizzled, cure, shared_bytes=(1, padded))


def _linear(linear, m, k, n):
    x, w, out = _random(m, k), _random(n, k), unwritten(m, n)
    given, grid = f"x of shape {x.shape} and w of {w.shape}", (ceil_div(n, TILE), ceil_div(m, ROWS))
    counts = simulate(linear, grid, _BLOCK, x, w, out, given=given, cause=_EDGE)
    causes = {
        "nan comes from a part of a tile that nobody filled, or an element that nobody stored. "
        "Past an edge, store zeros in the tiles": lambda out: np.isnan(out).any()
    }
    if k == n:
        causes["that is x @ w. Walk along a row of w"] = x @ w
    compare(out, x @ w.T, given, causes, "out[i, j] is row i of x times row j of w", "out")
    return counts, given


def check_linear(linear):
    (counts, given), (least, _) = (_linear(f, 8, 32, 32) for f in (linear, best.linear))
    _linear(linear, 9, 35, 3), _linear(linear, 2, 5, 34)
    note = compare_counts(
        counts,
        least,
        given,
        work=(1.5, _ALONE),
        loads=(1.25, "the sum reads global memory, and should read tiles"),
        transactions=(1.25, "a warp fetches down a column of w. Fetch along its rows"),
        conflicts=(1, "the lanes go down a column of w's tile, which lies in one bank"),
    )
    return note + beside_cublas(linear, (ROWS, TILE), _BLOCK, transposed=True)
