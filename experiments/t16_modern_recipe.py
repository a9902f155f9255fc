"""T16: what do Llama's blocks and Muon gain over the T6 baseline?

The data, the seed, the schedule and the full size are T6's, and one thing changes at a time. A
dearer step must earn its cost, so the scores are also drawn against time. No recipe here is tuned.
"""

import math

import numpy as np

from experiments import drawing, lab, t06_training
from experiments.__main__ import main
from xtrain import backend, optim

COMPUTE = lab.named(precision="bf16", gemm="cublas", attention="flash", fused=True, graph=True)
SIZES = {
    size: {key: settings[key] for key in ("model", "steps", "lr")}
    for size, settings in t06_training.SIZES.items()
}
SIZES["quick"] = {"model": lab.SMALL | {"tokenizer": "bpe"}, "steps": 200, "lr": 1.5e-3}
RECIPES = {
    "GPT-2, AdamW": ("gpt2", "adamw"),
    "Llama, AdamW": ("llama", "adamw"),
    "Llama, Muon": ("llama", "muon"),
}


def check_muon():
    """Muon's step must have every singular value near 1. Returns them, before and after."""
    x = np.random.default_rng(0).standard_normal((1, 16, 32), np.float32)
    y = backend.to_numpy(optim.orthogonalize(backend.array(x)))
    before, after = (np.linalg.svdvals(matrix[0]) for matrix in (x, y))
    lab.check("Muon's singular values", after, np.ones(16), tolerance=0.35)
    return {"before": before.tolist(), "after": after.tolist()}


def measure(compute, model, steps, lr):
    singular_values, runs = check_muon(), []
    for label, (family, name) in RECIPES.items():
        config = lab.config(
            compute, model | {"family": family}, steps, name=name, lr=lr, min_lr=lr / 10
        )
        trainer = lab.trainer(config)
        count = sum(math.prod(parameter.shape) for parameter in trainer.model.parameters())
        runs.append({"label": label, "parameters": count, "lines": lab.learn(trainer, looks=10)})
    return {"singular_values": singular_values, "runs": runs}


def report(results):
    rows = [run | run["lines"][-1] for run in results["runs"]]
    return lab.table(
        rows, label="", parameters=",", val_loss=".3f", val_bits_per_byte=".3f", seconds=".2f"
    )


def draw(results, figure):
    for axes, against in zip(figure.subplots(1, 2, sharey=True), ("step", "seconds"), strict=True):
        for run in results["runs"]:
            drawing.scores(axes, run, against)
        baseline = results["runs"][0]["lines"][-1]["val_bits_per_byte"]
        axes.axhline(baseline, color=drawing.GREY, ls="--", lw=1, label="where the baseline ends")
        axes.set_title(
            f"On validation text, by {'steps' if against == 'step' else 'training time'}"
        )
        axes.legend()


if __name__ == "__main__":
    main("t16")
