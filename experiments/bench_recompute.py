"""What `compute.recompute` saves and costs, on a Llama of 16 layers. Any config key may be given.

    python -m experiments.bench_recompute --json recompute.json
    python -m experiments.bench_recompute model.width=2048 model.heads=32 model.context=2048

Activations are a step's peak memory, less what is held between steps. The two trainers take turns,
and the cost is the median of the rounds' own ratios.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from experiments.benchmark import random_corpus
from experiments.cpu_ladder import processor
from xtrain import backend
from xtrain.backend.hardware import find_card
from xtrain.config import Config, apply_overrides
from xtrain.trainer import Trainer

USUAL = "model.family=llama model.layers=16 model.width=256 model.context=256 train.batch=4"


def seconds(trainer: Trainer, steps: int) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        trainer.step()
    trainer.metrics()  # which waits for the device
    return (time.perf_counter() - began) / steps


def activations(trainer: Trainer) -> int:
    """The first step is measured anyway, but on the CPU that figure allows for a save too."""
    trainer.memory.peak = 0
    trainer.step()
    return trainer.memory.peak - trainer.memory.held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=2, help="in a round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path)
    args = parser.parse_intermixed_args()
    keys, trainers, rows = [*USUAL.split(), "train.accumulate=1", *args.keys], [], {}
    for choice in "false", "true":
        config = apply_overrides(Config(), [*keys, f"compute.recompute={choice}"])
        trainers.append(trainer := Trainer(config, corpus=random_corpus(8192)))
        with backend.use(trainer.settings):
            backend.trim()
        rows[choice] = {"activations_mib": round(activations(trainer) / 2**20)}
    times = np.array([[seconds(x, args.steps) for x in trainers] for _ in range(1 + args.rounds)])
    for row, trainer, own in zip(rows.values(), trainers, times[1:].T, strict=True):
        row |= {"ms": round(1e3 * np.median(own), 1), "loss": trainer.metrics()["loss"]}
    machine = find_card()[0].name if trainer.settings.device == "cuda" else processor()
    cost = round(np.median(times[1:, 1] / times[1:, 0]), 2)
    text = json.dumps({"machine": machine, "keys": keys, "recompute": rows, "cost": cost}, indent=1)
    print(text)
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
