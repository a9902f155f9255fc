"""What activation checkpointing (`compute.recompute`) saves and costs, on a Llama of 16 layers.

    python -m experiments.benchmarks recompute
    python -m experiments.benchmarks recompute --set model.width=2048 model.heads=32

Activations are a step's peak memory, less what is held between steps. The cost is the step's time
with checkpointing over its time without.
"""

import argparse

import xtrain
from experiments.benchmarks import workloads
from experiments.benchmarks.harness import Contestant, Json, race, timed
from xtrain.trainer import Trainer

KEYS = """model.family=llama model.layers=16 model.width=256 model.context=256
    model.vocab_size=8192 train.batch=4"""
STEPS = 2  # in a turn
ROUNDS = 7
COLUMNS = {"recompute": "", "activations_mib": ",.0f", "ms": ".1f", "loss": ".6f"}

add_arguments = workloads.add_arguments


def prepare(config: xtrain.Config) -> Contestant:
    corpus = workloads.random_corpus(config.model.vocab_size, config.model.context)
    trainer = Trainer(config, corpus=corpus)
    with xtrain.use(trainer.settings):
        xtrain.backend.trim()
    # A trainer measures its first step, but on the CPU its peak starts out allowing for a save.
    trainer.memory.peak = 0
    trainer.step()
    activations = (trainer.memory.peak - trainer.memory.held) / 2**20
    turn = timed(trainer.step, STEPS, wait=trainer.metrics)
    return Contestant(
        turn, lambda: {"activations_mib": activations, "loss": trainer.metrics()["loss"]}
    )


def measure(args: argparse.Namespace) -> Json:
    contestants = {}
    for choice in "false", "true":
        keys = " ".join([KEYS, *args.set, f"compute.recompute={choice}"])
        contestants[choice] = prepare(workloads.load_config("shakespeare-cpu", keys, args.smoke))
    results = race({"step": contestants}, args.rounds)["step"]
    return {
        "keys": [*KEYS.split(), *args.set],
        "cost": results["false"].speedup_over(results["true"]),
        "rows": [{"recompute": choice} | result.row() for choice, result in results.items()],
    }
