"""T1: how close does a first kernel come to the speed of memory?

Adding two arrays takes one addition for every 12 bytes moved, so only the bytes matter. No kernel
moves them faster than a plain copy does, and a short array cannot even pay for its launch.
"""

from functools import partial

import numpy as np
from numba import cuda

from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import backend
from xtrain.backend.types import ceil_div

COMPUTE = lab.named(precision="fp32", gemm="cublas", attention="batched", fused=False, graph=False)
SIZES = {
    "smoke": {"powers": [8, 10, 12]},
    "quick": {"powers": [8, 10, 12, 14, 16, 18, 20, 22, 24]},
    "quick on a GPU": {"powers": [10, 12, 14, 16, 18, 20, 22, 24, 26]},
    "full": {"powers": [10, 12, 14, 16, 18, 20, 22, 24, 26, 28]},
}
THREADS = 256  # in a block


def add(a, b, out):
    i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if i < out.shape[0]:  # the last block may reach past the end
        out[i] = a[i] + b[i]


def add_scattered(a, b, out):
    """The same sums, but neighbouring threads take elements that lie far apart."""
    i = cuda.threadIdx.x * cuda.gridDim.x + cuda.blockIdx.x
    if i < out.shape[0]:
        out[i] = a[i] + b[i]


def launch(kernel, a, b, out):
    backend.launch(kernel, ceil_div(out.shape[0], THREADS), THREADS, a, b, out)


def engine_add(a, b, out):
    backend.elementwise(np.add, a, b, out=out)


def copy(a, _, out):
    backend.elementwise(lambda x: x, a, out=out)


def measure(compute, powers):
    kernels = {"first kernel": partial(launch, add), "scattered": partial(launch, add_scattered)}
    a, b = np.random.default_rng(0).standard_normal((2, THREADS + 44), np.float32)
    for label, way in (kernels | {"engine's add": engine_add}).items():
        out = backend.full(a.shape, np.nan)
        way(backend.array(a), backend.array(b), out)
        lab.check(label, backend.to_numpy(out), a + b, tolerance=0)

    ways = (kernels if lab.gpu() else {}) | {"engine's add": engine_add, "copy": copy}
    rates = {label: [] for label in ways}
    for power in powers:
        arrays = [backend.full((2**power,), value) for value in (1, 2, 0)]
        for label, way in ways.items():
            way(*arrays)
            moved = arrays[0].nbytes * (2 if way is copy else 3)
            rates[label].append(moved / lab.seconds(partial(way, *arrays)) / 1e9)
    note = "timing the kernels, which needs a GPU. They passed their check in the simulator."
    return {
        "elements": [2**power for power in powers],
        "gb_per_s": rates,
        "left_out": [] if lab.gpu() else [note],
    }


def report(results):
    last = {label: rates[-1] for label, rates in results["gb_per_s"].items()}
    rows = [{"way": k, "GB_per_s": v, "of_a_copy": v / last["copy"]} for k, v in last.items()]
    heading = f"With {results['elements'][-1]:,} elements:"
    return [heading, *lab.table(rows, way="", GB_per_s=",.1f", of_a_copy=".0%")]


def draw(results, figure):
    left, right = figure.subplots(1, 2)
    rates, elements = results["gb_per_s"], results["elements"]
    colors = [*drawing.COLORS[: len(rates) - 1], drawing.GREY]
    for (label, values), color in zip(rates.items(), colors, strict=True):
        left.loglog(elements, values, "o-", label=label, color=color, ms=4)
    left.set(xlabel="elements", ylabel="GB/s", title="Bandwidth against length")
    left.legend()
    last = [values[-1] for values in rates.values()]
    texts = [f"{rate:,.0f} ({rate / last[-1]:.0%})" for rate in last]
    drawing.bars(right, list(rates), last, texts, color=colors)
    right.set(xlabel="GB/s, and share of a copy's", title=f"{elements[-1]:,} elements")


if __name__ == "__main__":
    main("t01")
