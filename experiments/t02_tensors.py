"""T2: what does a view cost, and what does a copy cost?

A view is a new shape and new strides over the same memory, so its cost does not depend on the
size. A copy moves every byte, and slowly if the strides make it jump about.
"""

from functools import partial

import numpy as np

import xtrain
from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import backend
from xtrain.backend.types import Destination

COMPUTE = lab.named(precision="fp32", gemm="cublas", attention="batched", fused=False, graph=False)
SIZES = {
    "smoke": {"sides": [8, 32]},
    "quick": {"sides": [16, 64, 256, 1024, 4096]},
    "full": {"sides": [16, 64, 256, 1024, 4096, 16384]},
}
VIEWS = {  # each works on a Tensor and on a NumPy array
    "x": lambda x: x[:],
    "x[::2]": lambda x: x[::2],
    "x[:, ::2]": lambda x: x[:, ::2],
    "x.T": lambda x: x.T,
}


def check_views():
    """Views made first must show values written later. A copy would keep the old ones."""
    x, values = xtrain.tensor(np.zeros((6, 10))), np.arange(60.0).reshape(6, 10)
    views = {name: view(x) for name, view in VIEWS.items()}
    flattened = x.T.reshape(-1)  # no strides can say this, so it is a copy
    backend.write(x.data, values)
    for name, view in views.items():
        lab.check(name, view.numpy(), VIEWS[name](values), tolerance=0)
    lab.check("x.T.reshape(-1)", flattened.numpy(), np.zeros(60), tolerance=0)


def copy_seconds(view):
    copy = partial(backend.deposit, view.data, Destination(backend.empty(view.shape, view.dtype)))
    copy()
    return lab.seconds(copy)


def measure(compute, sides):
    check_views()
    times = {"view x.T": [], "copy x": [], "copy x.T": []}
    for side in sides:
        x = xtrain.Tensor(backend.full((side, side), 1))
        times["view x.T"].append(lab.seconds(partial(VIEWS["x.T"], x)))
        times["copy x"].append(copy_seconds(x))
        times["copy x.T"].append(copy_seconds(x.T))
    views = {name: view(x) for name, view in VIEWS.items()}
    rates = {name: 2 * v.data.nbytes / copy_seconds(v) / 1e9 for name, v in views.items()}
    return {"sides": sides, "times": times, "copy_gb_per_s": rates}


def report(results):
    rows = [{"work": k, "microseconds": 1e6 * v[-1]} for k, v in results["times"].items()]
    heading = "With x of {0:,} x {0:,}:".format(results["sides"][-1])
    return [heading, *lab.table(rows, work="", microseconds=",.1f")]


def draw(results, figure):
    left, right = figure.subplots(1, 2)
    sides, rates = np.array(results["sides"]), results["copy_gb_per_s"]
    for label, times in results["times"].items():
        left.loglog(sides**2, 1e6 * np.array(times), "o-", label=label, ms=4)
    left.set(xlabel="elements", ylabel="microseconds", title="Time against size")
    left.legend()
    drawing.bars(right, list(rates), list(rates.values()), "{:,.1f}")
    right.set(xlabel="GB/s", title=f"Copying a view of x, which is {sides[-1]:,} × {sides[-1]:,}")


if __name__ == "__main__":
    main("t02")
