"""Check every rung of the GEMM ladder against float64, then time it beside cuBLAS.

    python experiments/gemm_ladder.py [--size 4096] [--out DIR]

Needs a CUDA card. Prints a table, and writes gemm_ladder.json and gemm_ladder.png to DIR.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from matplotlib.figure import Figure

from xtrain import backend, blas
from xtrain.backend import cuda, probe
from xtrain.backend.cuda import launcher
from xtrain_kernels.gemm_tiled import TILE, gemm_tiled
from xtrain_kernels.ladder import RUNGS

ORDER = ["naive", "coalesced", "tiled", "register-tiled", "tensor-core"]


def multiply(name, a, b, c):
    (m, k), n = a.shape, b.shape[1]
    if name == "cuBLAS":
        blas.gemm(a, b, c)
    elif name == "tiled":
        grid = -(-m // TILE), -(-n // TILE)
        cuda.launch(gemm_tiled, grid, (TILE, TILE), a[None], b[None], c[None], 1.0, 0.0)
    else:
        launcher.run(RUNGS[name].kernel, RUNGS[name].grid(m, n, k), a, b, c, m, n, k)


class Problem:
    """Random square operands, and some rows of their product in float64."""

    def __init__(self, size, dtype):
        a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32).astype(dtype)
        self.rows = slice(None, None, 31)  # an odd step reaches every position within a tile
        self.expected = a[self.rows].astype(np.float64) @ b.astype(np.float64)
        self.operands = cuda.array(a), cuda.array(b), cuda.empty(a.shape, a.dtype)
        # Sums of `size` float32 roundings grow like a random walk; then the result is rounded.
        self.tolerance = size**0.5 * 2.0**-24 + float(ml_dtypes.finfo(a.dtype).eps) / 2

    def check(self, name):
        cuda.write(self.operands[2], np.nan)
        multiply(name, *self.operands)
        result = cuda.to_numpy(self.operands[2]).astype(np.float32)
        error = np.linalg.norm(result[self.rows] - self.expected) / np.linalg.norm(self.expected)
        if not (error <= self.tolerance and np.isfinite(result).all()):
            raise SystemExit(f"{name} is wrong: relative error {error:.2g}, or elements left out")
        return float(error)


def seconds(work, repeats):
    work()  # so that the card is already busy when the clock starts
    start = cuda.mark()
    for _ in range(repeats):
        work()
    return cuda.seconds_between(start, cuda.mark()) / repeats


def measure(name, problem, rounds):
    """Median seconds for the rung and for cuBLAS. Taking turns lets heat affect both alike."""
    works = [partial(multiply, each, *problem.operands) for each in (name, "cuBLAS")]
    repeats = [int(np.clip(0.01 / max(seconds(work, 1), 1e-6), 1, 20)) for work in works]
    turns = [list(map(seconds, works, repeats)) for _ in range(rounds)]
    return map(statistics.median, zip(*turns, strict=True))


def plot(results, title, path):
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    names = [f"{row['rung']} ({row['dtype']})" for row in results]
    bars = axes.barh(names, [100 * row["share"] for row in results])
    axes.bar_label(bars, [f"{row['tflops']:.1f} TFLOP/s" for row in results], padding=4)
    axes.axvline(100, color="gray", linestyle="--")
    axes.set(title=title, xlabel="% of cuBLAS in the same precision", xlim=(0, 125))
    axes.invert_yaxis()
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=4096, help="m, n and k; a multiple of 8")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/gemm_ladder"))
    args = parser.parse_args()
    if args.size < 8 or args.size % 8 or args.rounds < 1:
        parser.error("--size must be a positive multiple of 8, and --rounds at least 1")
    card, why_not = probe.find_card()
    if card is None:
        raise SystemExit(f"the ladder needs a CUDA card: {why_not}")

    results, problems, teraflop = [], {}, 2 * args.size**3 / 1e12
    print(f"{'rung':16}{'dtype':10}{'error':>9}{'ms':>10}{'TFLOP/s':>10}{'cuBLAS':>10}{'share':>8}")
    with backend.use(device="cuda"):
        for name in ORDER:
            rung = RUNGS.get(name, RUNGS["naive"])  # the oracle needs no more than the first rung
            if card.capability < rung.capability:
                print(f"{name:16}needs compute capability {rung.capability}")
                continue
            if rung.dtype not in problems:
                problems[rung.dtype] = Problem(args.size, rung.dtype)
                problems[rung.dtype].check("cuBLAS")
            error = problems[rung.dtype].check(name)
            ours, theirs = measure(name, problems[rung.dtype], args.rounds)
            row = {"rung": name, "dtype": rung.dtype, "error": error, "ms": 1000 * ours}
            row |= {"tflops": teraflop / ours, "cublas_tflops": teraflop / theirs}
            results.append(row | {"share": theirs / ours})
            print("{:16}{:10}{:9.1e}{:10.3f}{:10.1f}{:10.1f}{:8.1%}".format(*results[-1].values()))

    args.out.mkdir(parents=True, exist_ok=True)
    report = {"card": card.name, "size": args.size, "rungs": results}
    (args.out / "gemm_ladder.json").write_text(json.dumps(report, indent=1) + "\n")
    plot(results, f"{args.size}³ on {card.name}", args.out / "gemm_ladder.png")


if __name__ == "__main__":
    main()
