"""T13: what does fusion buy, and how far is the step from the roof?

Work is limited either by arithmetic or by memory, according to how many FLOPs it does for each byte
that it moves. Fusing does the same arithmetic on fewer bytes. Only matmuls' FLOPs are counted.
"""

import dataclasses
import os

import numpy as np
from matplotlib.ticker import LogLocator

from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import backend
from xtrain.diagnostics import profiler

COMPUTE = lab.named(precision="bf16", gemm="cublas", attention="batched", fused=True, graph=True)
SIZES = {
    "smoke": {"model": lab.TINY | {"bias": True}, "steps": 2, "repeats": 1},
    "quick": {"model": lab.SMALL | {"bias": True}, "steps": 30, "repeats": 5},
    "full": {"model": lab.LARGE | {"bias": True}, "steps": 40, "repeats": 5},
}


def epilogue_seconds(rows, width):
    """x @ w + bias in two passes, and in one: a cuBLASLt plan adds the bias as it stores a tile."""
    rng, dtype = np.random.default_rng(0), backend.current().dtype
    shapes = (rows, width), (width, 4 * width), (4 * width,)
    x, w, bias = (backend.array(rng.standard_normal(s, np.float32).astype(dtype)) for s in shapes)
    ways = {
        "afterwards": lambda: backend.elementwise(np.add, backend.matmul(x, w), bias),
        "in the matmul": lambda: backend.matmul(x, w, bias=bias),
    }
    two, one = (backend.to_numpy(way()[:256]) for way in ways.values())
    lab.check("the epilogue", one, two, tolerance=2**-6)  # up to three roundings to bf16
    replays = {label: lab.replayed(way) for label, way in ways.items()}
    for replay in [*replays.values()] * 2:  # run once, then captured
        replay()
    return {label: lab.seconds(replay) for label, replay in replays.items()}


def measure(compute, model, steps, repeats):
    variants = {"unfused": compute | {"fused": False}, "fused": compute}
    runs = lab.compare(variants, model, steps)
    for run in runs:
        entries = profiler.profile(lab.trainer(lab.config(run["compute"], model, steps)), repeats)
        run["profile"] = [  # results are published, so they hold no folders of this machine
            dataclasses.asdict(e) | {"source": os.path.basename(e.source)} for e in entries
        ]
        run |= {key: sum(e[key] for e in run["profile"]) for key in ("calls", "bytes", "flops")}
    bandwidth, rate = profiler.ceilings()
    found = {"runs": runs, "bytes_per_s": bandwidth, "flops_per_s": rate}
    if not lab.gpu():
        return found | {"left_out": ["cuBLASLt's bias epilogue, which needs a GPU."]}
    return found | {"epilogue": epilogue_seconds(model["batch"] * model["context"], model["width"])}


def report(results):
    runs = results["runs"]
    rows = [
        run | {"MB_moved": run["bytes"] / 1e6, "FLOPs_per_byte": run["flops"] / run["bytes"]}
        for run in runs
    ]
    lines = [
        *lab.comparison(runs),
        *lab.table(rows, label="", calls=",", MB_moved=",.0f", FLOPs_per_byte=".1f"),
    ]
    lines.append(
        f"The roof: {results['bytes_per_s'] / 1e9:,.0f} GB/s "
        f"and {results['flops_per_s'] / 1e9:,.0f} GFLOP/s."
    )
    for label, seconds in results.get("epilogue", {}).items():
        lines.append(f"A matmul with its bias added {label}: {1e3 * seconds:.3f} ms.")
    return lines


def draw_roofline(axes, results):
    runs, bandwidth, rate = results["runs"], results["bytes_per_s"], results["flops_per_s"]
    matmuls = [entry for entry in runs[-1]["profile"] if entry["flops"] and entry["seconds"]]
    x = [entry["flops"] / entry["bytes"] for entry in matmuls]
    y = [entry["flops"] / entry["seconds"] / 1e9 for entry in matmuls]
    axes.loglog(x, y, "o", ms=4, color=drawing.GREY, alpha=0.6, label="single matmuls")
    for run, color in zip(runs, drawing.COLORS, strict=False):
        x.append(run["flops"] / run["bytes"])
        achieved = run["flops"] / run["ms"] / 1e6
        axes.plot(x[-1], achieved, "D", ms=9, color=color, label=f"the step, {run['label']}")
    ridge = rate / bandwidth
    roof = np.array([min(*x, ridge) / 2, ridge, max(*x, ridge) * 2])
    axes.plot(
        roof, np.minimum(roof * bandwidth, rate) / 1e9, color="black", label="the measured roof"
    )
    axes.set(xlabel="FLOPs per byte", ylabel="GFLOP/s", title="The roofline")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.set_ylim(bottom=axes.get_ylim()[0] / 3)  # space for the legend
    axes.legend(loc="lower right")


def draw(results, figure):
    left, middle, right = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    draw_roofline(left, results)
    labels, bottom = [run["label"] for run in results["runs"]], np.zeros(2)
    for name, matmuls, color in [
        ("matmuls", True, drawing.GREY),
        ("the rest", False, drawing.RED),
    ]:
        ms = [
            1e3 * sum(e["seconds"] for e in run["profile"] if bool(e["flops"]) == matmuls)
            for run in results["runs"]
        ]
        drawn = middle.bar(labels, ms, 0.6, bottom, label=name, color=color)
        middle.bar_label(drawn, fmt="{:.1f}", label_type="center", color="white")
        bottom += ms
    middle.set(
        ylabel="milliseconds", title="Where a step's time goes", ylim=(0, 1.25 * bottom.max())
    )
    middle.legend(ncols=2, loc="upper center")
    drawing.curves(right, results["runs"])


if __name__ == "__main__":
    main("t13")
