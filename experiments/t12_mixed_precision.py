"""T12: does bf16 follow the fp32 curve, and why do the weights stay in fp32?

bf16 has 8 bits of precision: enough for a matmul's operands, whose errors average out. It is not
enough for a weight, which takes steps of a thousandth of itself. Those round to nothing.
"""

import numpy as np

from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import backend, optim
from xtrain.backend.types import Destination

COMPUTE = lab.named(precision="fp32", gemm="cublas", attention="batched", fused=False, graph=True)
SIZES = {
    "smoke": {"model": lab.TINY, "steps": 3},
    "quick": {"model": lab.SMALL | {"batch": 8}, "steps": 100},
    "full": {"model": lab.LARGE, "steps": 60},
}
SMALL_LR = 1e-5  # as in fine-tuning, or at the end of a schedule


class WithoutMasterWeights(optim.AdamW):
    """After each update, the weights keep only what bf16 can hold."""

    def update(self, scale):
        super().update(scale)
        backend.deposit(self.flat.half_weights, Destination(self.weights))


def small_steps(compute, model, steps, optimizer):
    """The losses at a small learning rate, and the share of weights that the last step moved."""
    config = lab.config(compute, model, steps, lr=SMALL_LR, warmup=0)
    with backend.use(**compute):
        trainer = lab.trainer(config, optimizer=optimizer)
        losses = lab.curve(trainer, steps - 1)["loss"]
        before = backend.to_numpy(trainer.optimizer.weights)
        losses += lab.curve(trainer, 1)["loss"]
        changed = np.mean(backend.to_numpy(trainer.optimizer.weights) != before)
    return {"loss": losses, "changed": float(changed)}


def measure(compute, model, steps):
    precisions, left_out = ["fp32", "tf32", "bf16"], []
    if not lab.has_bf16():
        compute = compute | {"device": "cpu", "gemm": "auto", "graph": False}
        precisions = ["fp32", "bf16"]
        left_out = [
            "tf32, and bf16's speed, which need a recent GPU. The CPU rounds like one, but slowly."
        ]
    runs = lab.compare({name: compute | {"precision": name} for name in precisions}, model, steps)
    optimizers = {"fp32 master weights": optim.AdamW, "bf16 weights alone": WithoutMasterWeights}
    bf16 = compute | {"precision": "bf16"}
    masters = {label: small_steps(bf16, model, steps, kind) for label, kind in optimizers.items()}
    return {"compute": compute, "runs": runs, "masters": masters, "left_out": left_out}


def report(results):
    rows = [
        {"weights": label, "last_loss": run["loss"][-1], "weights_that_move": run["changed"]}
        for label, run in results["masters"].items()
    ]
    lines = lab.table(rows, weights="", last_loss=".3f", weights_that_move=".0%")
    return [*lab.comparison(results["runs"]), f"At a learning rate of {SMALL_LR:g}:", *lines]


def draw(results, figure):
    left, middle, right = figure.subplots(1, 3)
    drawing.speeds(left, results["runs"])
    if results["compute"]["device"] == "cpu":
        left.set_title("Speed on a CPU, which emulates bf16")
    drawing.curves(middle, results["runs"])
    for (label, run), color in zip(
        results["masters"].items(), (drawing.GREEN, drawing.RED), strict=True
    ):
        steps = np.arange(len(run["loss"])) + 1
        right.plot(steps, run["loss"], color=color, label=f"{label}: {run['changed']:.0%} move")
    right.set(xlabel="step", title=f"At a learning rate of {SMALL_LR:g}")
    low, high = right.get_ylim()
    right.set_ylim(low, high + (high - low) / 5)  # space for the legend
    right.legend(loc="upper right")


if __name__ == "__main__":
    main("t12")
