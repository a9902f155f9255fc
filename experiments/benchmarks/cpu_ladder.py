"""The GEMM ladder on a CPU, from three loops to the kernel that trains. c = a @ b, in float32.

    python -m experiments.benchmarks cpu_ladder [--size 1024]

Each rung adds one idea, and takes matrices of any size. The first two are in `../loops.py`, and
the last two are the engine's own, in `xtrain/backend/compiled/kernels/gemm.py`. A rung's best call
counts.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import numba
import numpy as np

from experiments import loops
from experiments.benchmarks.harness import Contestant, Json, race, timed
from xtrain.backend.compiled import matmuls, native, pool
from xtrain.backend.compiled.kernels.vectors import floats_at, load, multiply_add, spread, store
from xtrain.backend.compiled.native import LANES

DEPTH, WIDTH = 64, 512  # a block of b is 128 KB
TURN_SECONDS = 0.3
ROUNDS = 3
COLUMNS = {"rung": "", "gflops": ".1f"}


@numba.njit(fastmath={"contract"})
def cache_blocks(a, b, c):
    """Every row of a meets one block of b before the next block is fetched, so b is read from
    memory once, and not once for each row."""
    c[:] = 0
    for left in range(0, b.shape[1], WIDTH):
        for top in range(0, b.shape[0], DEPTH):
            for i in range(a.shape[0]):
                out = c[i, left : left + WIDTH]
                for k in range(top, min(top + DEPTH, b.shape[0])):
                    x, row = a[i, k], b[k, left : left + WIDTH]
                    for j in range(len(out)):
                        out[j] += x * row[j]


@numba.njit
def registers(a, b, c):
    """The rung below loads twice and stores once for each multiplication. Here four vectors of c
    stay in registers, and one load of b serves them all."""
    (m, depth), n = a.shape, b.shape[1]
    b_at, c_at = floats_at(np.int64(b.ctypes.data)), floats_at(np.int64(c.ctypes.data))
    c[:] = 0
    for top in range(0, depth, DEPTH):
        for i in range(0, m, 4):
            i1, i2, i3 = min(i + 1, m - 1), min(i + 2, m - 1), min(i + 3, m - 1)
            for j in range(0, n, LANES):
                c0 = c1 = c2 = c3 = spread(0.0)
                for k in range(top, min(top + DEPTH, depth)):
                    row = load(b_at + (k * n + j), n - j)
                    c0, c1 = multiply_add(a[i, k], row, c0), multiply_add(a[i1, k], row, c1)
                    c2, c3 = multiply_add(a[i2, k], row, c2), multiply_add(a[i3, k], row, c3)
                for done in range(i, min(i + 4, m)):
                    at = c_at + (done * n + j)
                    store(at, load(at, n - j) + c0, n - j)
                    c0, c1, c2 = c1, c2, c3


def packed(a, b, c):
    """A block of b is first copied into the order in which it is read, and the tile is taller."""
    with mock.patch.object(matmuls, "_blocks", lambda shape, threads: (1, *shape)):
        threads(a, b, c)


def threads(a, b, c):
    """Each core takes blocks of c."""
    matmuls.multiply(a, b, c, 1, 0, None)


RUNGS = [loops.naive, loops.along_rows, cache_blocks, registers, packed, threads]


def blas(a, b, c):
    np.matmul(a, b, out=c)


def checked(rung: Callable, a: np.ndarray, b: np.ndarray) -> Contestant:
    c = np.full_like(a, np.nan)
    rung(a, b, c)  # compiles
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, atol=1e-6 * len(a))
    call = timed(partial(rung, a, b, c))

    def turn() -> float:
        best, end = call(), time.perf_counter() + TURN_SECONDS
        while time.perf_counter() + best < end:
            best = min(best, call())
        return best

    return Contestant(turn)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=int, default=1024)


def measure(args: argparse.Namespace) -> Json:
    a, b = np.random.default_rng(0).standard_normal((2, args.size, args.size), np.float32)
    contestants = {rung.__name__: checked(rung, a, b) for rung in [*RUNGS, blas]}
    results = race({"gemm": contestants}, args.rounds, pause=0.15, warm_up=False)["gemm"]
    rows = [
        {"rung": name, "gflops": 2 * args.size**3 / min(result.seconds) / 1e9}
        for name, result in results.items()
    ]
    setup = {"compiled_for": native.PROCESSOR, "size": args.size, "threads": pool.pool().threads}
    return setup | {"rows": rows}
