"""T10: what does it cost to do attention one head at a time?

The arithmetic is the same either way. But the loop asks for two small matmuls for every head of
every sequence, and each request costs Python more than it costs the device.
"""

from unittest import mock

from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import backend

COMPUTE = lab.named(precision="fp32", gemm="cublas", attention="batched", fused=False, graph=False)
SIZES = {
    "smoke": {"model": lab.TINY, "steps": 2},
    "quick": {"model": lab.SMALL | {"heads": 8, "context": 32, "batch": 32}, "steps": 20},
    "full": {"model": lab.LARGE | {"batch": 8}, "steps": 10},
}


def count_matmuls(config):
    """How many times one step asks for a matmul."""
    trainer = lab.trainer(config)
    with backend.using(trainer.settings):
        device = backend.primitives()
    count, gemm = 0, device.gemm

    def counted(*args):
        nonlocal count
        count += 1
        gemm(*args)

    with mock.patch.object(device, "gemm", counted):
        trainer.step()
    return count


def measure(compute, model, steps):
    runs = lab.compare(
        {kind: compute | {"attention": kind} for kind in ("loop", "batched")}, model, steps
    )
    for run in runs:
        run["matmuls"] = count_matmuls(lab.config(run["compute"], model, steps))
    return {"runs": runs}


def report(results):
    counts = " and ".join(f"{run['matmuls']:,} ({run['label']})" for run in results["runs"])
    return [*lab.comparison(results["runs"]), f"Calls for a matmul in one step: {counts}."]


def draw(results, figure):
    runs, (left, middle, right) = results["runs"], figure.subplots(1, 3)
    labels, counts = [run["label"] for run in runs], [run["matmuls"] for run in runs]
    drawing.bars(left, labels, counts, "{:,}", color=drawing.COLORS)
    left.set(xlabel="calls", title="Matmuls in one step")
    drawing.speeds(middle, runs)
    drawing.curves(right, runs)


if __name__ == "__main__":
    main("t10")
