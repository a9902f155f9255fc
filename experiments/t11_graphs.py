"""T11: how much of a step is Python, and can it be paid only once?

Python takes as long over a small batch as over a large one, so it puts a floor under the step's
time. A graph replays the same kernels without it. For that their addresses must stay the same,
which a pool of memory sees to.
"""

import mmap

import numpy as np

from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import backend

COMPUTE = lab.named(precision="fp32", gemm="cublas", attention="batched", fused=False, graph=False)
SIZES = {
    "smoke": {"model": lab.TINY, "batches": [1, 2], "steps": 3},
    "quick": {
        "model": lab.SMALL | {"width": 32, "context": 8},
        "batches": [1, 4, 16, 64, 256],
        "steps": 5,
    },
    "quick on a GPU": {"model": lab.LARGE, "batches": [1, 4, 16], "steps": 5},
    "full": {"model": lab.LARGE, "batches": [1, 4, 16, 64], "steps": 5},
}
NBYTES = 1 << 24


def allocation_seconds():
    """The time to get a block of memory that is ready for use, and to give it back."""
    if lab.gpu():
        from xtrain.backend.cuda import driver

        ways = {
            "from the driver": lambda: driver.release(driver.allocate(NBYTES)),
            "from the pool": lambda: backend.empty((NBYTES // 4,), np.float32),
        }
    else:  # the system hands over a page only when it is first touched
        ways = {
            "from the system": lambda: np.frombuffer(mmap.mmap(-1, NBYTES), np.uint8)[::4096].fill(
                1
            ),
            "from the pool": lambda: backend.empty((NBYTES,), np.uint8)[::4096].fill(1),
        }
    for way in ways.values():
        way()
    return {label: lab.seconds(way) for label, way in ways.items()}


def measure(compute, model, batches, steps):
    variants = {"graph = false": compute}
    if lab.gpu():
        variants["graph = true"] = compute | {"graph": True}
    ms = {label: [] for label in variants}
    for batch in batches:
        runs = lab.compare(variants, model | {"batch": batch}, steps)
        lab.check("the replayed loss", runs[-1]["loss"], runs[0]["loss"], tolerance=0)
        for run in runs:
            ms[run["label"]].append(run["ms"])
    note = "graph = true, which needs a GPU. The floor that it removes shows on a CPU too."
    return {"ms": ms, "allocation": allocation_seconds(), "left_out": [] if lab.gpu() else [note]}


def report(results):
    ms, batches = results["ms"], results["settings"]["batches"]
    rows = [{"batch": b} | {label: ms[label][i] for label in ms} for i, b in enumerate(batches)]
    costs = ", ".join(f"{1e6 * t:,.1f} µs {label}" for label, t in results["allocation"].items())
    lines = lab.table(rows, batch="d", **dict.fromkeys(ms, ".2f"))
    return ["Milliseconds for a step:", *lines, f"{NBYTES >> 20} MiB of memory: {costs}."]


def draw(results, figure):
    left, right = figure.subplots(1, 2)
    batches, costs = results["settings"]["batches"], results["allocation"]
    for label, ms in results["ms"].items():
        left.loglog(batches, ms, "o-", label=label)
    drawing.plain_ticks(left, batches)
    same = "; the losses are equal to the bit" * (len(results["ms"]) > 1)
    left.set(xlabel="sequences in a batch", ylabel="milliseconds", title=f"One step{same}")
    left.legend()
    drawing.bars(
        right, list(costs), [1e6 * t for t in costs.values()], "{:,.1f}", color=drawing.COLORS
    )
    right.set(xlabel="microseconds", title=f"Getting {NBYTES >> 20} MiB and giving it back")
    right.locator_params(axis="x", nbins=5)


if __name__ == "__main__":
    main("t11")
