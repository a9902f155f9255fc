"""T3: how much of cuBLAS's speed does each idea buy a matmul?

Every rung is checked against float64, and timed beside cuBLAS in its own precision. Without a GPU
the tiled kernel is checked in the simulator, and the first two rungs are climbed as CPU loops.
"""

from functools import partial

import ml_dtypes
import numpy as np

from experiments import drawing, lab, loops
from experiments.__main__ import main
from xtrain import backend
from xtrain.backend.types import ceil_div
from xtrain_kernels.gemm_tiled import TILE, gemm_tiled

COMPUTE = lab.named(precision="fp32", gemm="cublas", attention="batched", fused=False, graph=False)
SIZES = {
    "smoke": {"side": 40},
    "quick": {"side": 1024},
    "quick on a GPU": {"side": 2048},
    "full": {"side": 4096},
}


def tiled(a, b, c):
    grid = ceil_div(c.shape[0], TILE), ceil_div(c.shape[1], TILE)
    backend.launch(gemm_tiled, grid, (TILE, TILE), a[None], b[None], c[None], 1.0, 0.0)


def launch_rung(rung, a, b, c, m, n, k):
    from xtrain.backend.cuda import driver, launcher

    # With nothing to sum, nothing is read, but a map still needs a size.
    described = [(a, max(k, 8), m), (b, n, max(k, 1))][: rung.kernel.tensor_maps]
    maps = b"".join(
        driver.tensor_map((x if k else c).ptr, rung.dtype, (columns, rows), [2 * columns], (64, 64))
        for x, columns, rows in described
    )
    launcher.run(rung.kernel, rung.grid(m, n, k), a, b, c, m, n, k, tensor_maps=maps)


def gpu_rungs():
    """Each rung's name, type and function, as far as this GPU can climb."""
    from xtrain.backend.cuda import tensor_core
    from xtrain_kernels.ladder import RUNGS

    def multiply(rung, a, b, c):
        launch_rung(rung, a, b, c, *c.shape, a.shape[1])

    rungs = [
        (name, rung.dtype, partial(multiply, rung))
        for name, rung in RUNGS.items()
        if rung.runs_on(lab.gpu().capability)
    ]
    if lab.gpu().capability == (9, 0):
        rungs.append(("persistent", "bfloat16", lambda *abc: tensor_core.gemm(*abc, 1, 0, None)))
    return [*rungs[:2], ("tiled", "float32", tiled), *rungs[2:]]


class Problem:
    """Random operands, and some rows of a @ b in float64."""

    def __init__(self, m, n, k, dtype):
        rng = np.random.default_rng(0)
        a, b = (rng.standard_normal(s, np.float32).astype(dtype) for s in [(m, k), (k, n)])
        self.rows = slice(None, None, 31 if m > 1000 else 1)  # an odd step visits all of a tile
        self.expected = a[self.rows].astype(np.float64) @ b.astype(np.float64)
        self.operands = backend.array(a), backend.array(b), backend.empty((m, n), a.dtype)
        # Sums of k float32 roundings grow like a random walk; then the result is rounded.
        self.tolerance = 2 * k**0.5 * 2.0**-24 + float(ml_dtypes.finfo(a.dtype).eps)

    def check(self, name, multiply):
        backend.write(self.operands[2], np.nan)  # so that an element left out is noticed
        multiply(*self.operands)
        found = backend.to_numpy(self.operands[2])[self.rows]
        return lab.check(name, found, self.expected, self.tolerance)


def measure(compute, side):
    Problem(TILE + 1, 5, TILE + 3, "float32").check("tiled", tiled)  # with tiles over the edges
    if lab.gpu():
        rungs, library = gpu_rungs(), "cuBLAS"
        left_out = [] if lab.has_bf16() else ["tensor cores, which this GPU lacks for bf16."]
    else:
        rungs = [("naive", "float32", loops.naive), ("along rows", "float32", loops.along_rows)]
        library = "NumPy's BLAS"
        left_out = ["timing the kernels, which needs a GPU. The tiled one passed its check."]

    problems = {dtype: Problem(side, side, side, dtype) for dtype in {rung[1] for rung in rungs}}
    rows = []
    for name, dtype, multiply in rungs:
        problem = problems[dtype]
        problem.check(library, backend.matmul)
        row = {"rung": name, "dtype": dtype, "error": problem.check(name, multiply)}
        ours, theirs = (
            lab.seconds(partial(f, *problem.operands)) for f in (multiply, backend.matmul)
        )
        rows.append(row | {"gflops": 2 * side**3 / ours / 1e9, "share": theirs / ours})
    return {"library": library, "rungs": rows, "left_out": left_out}


def report(results):
    heading = "Matrices of {side} x {side}, beside {0}:".format(
        results["library"], **results["settings"]
    )
    return [
        heading,
        *lab.table(results["rungs"], rung="", dtype="", error=".1e", gflops=",.1f", share=".1%"),
    ]


def draw(results, figure):
    axes, rungs, side = figure.subplots(), results["rungs"], results["settings"]["side"]
    labels = [f"{row['rung']}\n{row['dtype']}" for row in rungs]
    digits = int(min(row["gflops"] for row in rungs) < 100)
    texts = [f"{row['share']:.1%}\n{row['gflops']:,.{digits}f} GFLOP/s" for row in rungs]
    drawing.bars(axes, labels, [100 * row["share"] for row in rungs], texts)
    axes.axvline(100, color=drawing.GREY, ls="--", label=results["library"], zorder=0)
    axes.set(
        xlabel=f"% of {results['library']} in the same precision",
        title=f"{side:,} × {side:,} matrices",
    )
    axes.set_xlim(0, max(120, axes.get_xlim()[1]))
    axes.legend(loc="upper right")


if __name__ == "__main__":
    main("t03")
