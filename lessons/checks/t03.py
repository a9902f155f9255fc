import threading
from collections import defaultdict

import numpy as np

from lessons.judge import compare, require, simulate, unwritten

_TILE = 4


class _Watched:
    """A matrix that notes, for each read, how many barriers the reading thread has passed."""

    def __init__(self, values):
        self.values, self.shape, self.reads = values, values.shape, defaultdict(list)

    def __getitem__(self, index):
        thread = threading.current_thread()
        if thread not in self.reads and not hasattr(thread, "barriers"):
            thread.barriers, wait = 0, thread.syncthreads

            def counted():
                thread.barriers += 1
                wait()

            thread.syncthreads = counted
        self.reads[thread].append(thread.barriers)
        return self.values[index]


def _run(kernel, m, k, n):
    rng = np.random.default_rng(0)
    a, b = (_Watched(rng.integers(1, 10, s).astype(np.float32)) for s in [(m, k), (k, n)])
    c, given = unwritten(m, n), f"a of shape {a.shape} and b of shape {b.shape}"
    cause = "a missed edge: a's rows end at m, b's columns at n, and the sum between them at k"
    grid = -(-n // _TILE), -(-m // _TILE)
    simulate(kernel, grid, (_TILE, _TILE), a, b, c, given=given, cause=cause)
    return a, b, c, given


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
        a, b, c, given = _run(naive, m, k, n)
        causes = _causes(a.values, b.values) | {
            "no thread wrote the elements that are nan. Columns go with .x and rows with .y, and "
            "each needs its block's offset": lambda c: np.isnan(c).any()
        }
        hint = "the sum runs over k, which is a.shape[1]"
        compare(c, a.values @ b.values, given, causes, hint, "c")


def _check_sharing(a, b, given):
    """Whether a race spoils the result is luck, so count the barriers instead."""
    rounds = a.shape[1] // _TILE
    for name, matrix in [("a", a), ("b", b)]:
        most = max(map(len, matrix.reads.values()), default=0)
        require(
            most <= rounds,
            f"With {given}, one thread read {name} {most} times, and {rounds} would do.\nLikely "
            "cause: the sum reads global memory. Fetch one element a round, and sum the tiles.",
        )
    for passed in a.reads.values():
        barriers = min(np.diff(passed), default=2)
        require(
            barriers >= 2,
            f"With {given}, a thread passed {barriers} barrier(s) from one fetch to the next.\n"
            "Likely cause: a missing cuda.syncthreads(). One must come before the tiles are read, "
            "and one before they are overwritten.",
        )


def check_tiled(tiled):
    for m, k, n in [(4, 8, 4), (4, 4, 4), (4, 6, 4), (5, 7, 6)]:
        a, b, c, given = _run(tiled, m, k, n)
        if k == 2 * _TILE:
            _check_sharing(a, b, given)
        a, b, whole = a.values, b.values, k // _TILE * _TILE
        stale = slice(k - _TILE, whole)
        causes = _causes(a, b) | {
            "a missed edge tile: the last, partial tile along k was left out": (
                a[:, :whole] @ b[:whole]
            ),
            "past the edge, the tiles still hold the last round's numbers. Store zeros there": (
                a @ b + a[:, stale] @ b[stale]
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
