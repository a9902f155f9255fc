"""What each part of the `speedrun` recipe is worth.

    python -m experiments.benchmarks ablations --set data.path=train.txt data.val_path=val.txt

Each row changes one thing, and trains for the same steps. A change must also pay for the time that
it adds to a step, so a run of twice the steps shows what time is worth.
"""

import argparse
import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from experiments.benchmarks import workloads
from experiments.benchmarks.harness import Contestant, Json, race, timed
from xtrain import nn, optim
from xtrain.config import apply_overrides, load_config
from xtrain.models.speedrun import Block, Speedrun, fill_uniformly
from xtrain.optim.muon import NEWTON_SCHULZ
from xtrain.trainer import Trainer

BASE = "model.layers=4 model.context=1024 train.batch=16 train.steps=600 train.eval_tokens=0"
SMOKE = f"""{workloads.SMOKE} compute.cpu=numpy train.steps=2 train.eval_tokens=64
    data.tokenizer=byte model.vocab_size=0"""


def without_value_embeddings(block: Block) -> None:
    block.attention.value_embedding = block.attention.gate = None


def without_mixing(block: Block) -> None:
    block.a, block.b = 1.0, 0.0


def without_qk_norm(block: Block) -> None:
    block.attention.norm = nn.Identity()


def without_zero_init(block: Block) -> None:
    for layer in block.attention.out, block.mlp.down:
        fill_uniformly(layer, layer.weight.shape[1])


class Unsplit(optim.NorMuon):
    def split(self, x):
        return x


class NewtonSchulz(optim.NorMuon):
    coefficients = NEWTON_SCHULZ


class Unnormalized(optim.NorMuon):
    def normalize(self, update, state):
        return update


class Cautious(optim.NorMuon):
    """Cautious weight decay (Chen et al., 2025) spares the weights that the update enlarges. That
    is about half of them, so the others decay twice as fast."""

    def rule(self, weight, grad, state, hyper):
        stepped = super().rule(weight, grad, state, hyper._replace(weight_decay=0.0))
        shrinks = (weight - stepped) * weight >= 0
        return stepped - hyper.lr * 2 * hyper.weight_decay * weight * shrinks


class Change(NamedTuple):
    keys: str = ""
    edit: Callable[[Block], None] | None = None
    optimizer: type[optim.Optimizer] | None = None


ADAMW = "optim.name=adamw optim.lr=2e-3 optim.warmup=50 optim.clip=1 optim.betas=0.9,0.95"
EMBEDDINGS = 'optim.groups=[{params="*_embedding",lr=0.3,weight_decay=0}]'
CASES = {
    "recipe": Change(),
    "twice_the_steps": Change(),
    "gpt2": Change(f"model.family=gpt2 model.window=0 {ADAMW}"),
    "adamw": Change(f"{ADAMW} {EMBEDDINGS}"),
    "no_embedding_lr": Change("optim.embedding_lr=0"),
    "no_value_embeddings": Change(edit=without_value_embeddings),
    "no_x0_mixing": Change(edit=without_mixing),
    "no_qk_norm": Change(edit=without_qk_norm),
    "no_zero_init": Change(edit=without_zero_init),
    "gelu": Change("model.activation=gelu"),
    "no_soft_cap": Change("model.softcap=10000"),
    "no_window": Change("model.window=1024"),
    "no_lr_decay": Change("optim.hold=1"),
    "momentum_warmup": Change("optim.momentum=0.95 optim.momentum_warmup=300"),
    "constant_weight_decay": Change("optim.weight_decay_schedule=constant"),
    "plain_muon": Change("optim.name=muon"),
    "no_qkv_split": Change(optimizer=Unsplit),
    "no_polar_express": Change(optimizer=NewtonSchulz),
    "no_neuron_variance": Change(optimizer=Unnormalized),
    "cautious_decay": Change(optimizer=Cautious),
}
ROUNDS = 5
COLUMNS = {
    "case": "",
    "bits_per_byte": ".4f",
    "spread": ".4f",
    "change": "+.4f",
    "ms": ".2f",
    "change_in_equal_time": "+.4f",
}


def trainer_for(case: str, keys: list[str], seed: int) -> Trainer:
    change, parts = CASES[case], {}
    config = load_config("speedrun", keys)
    steps = config.train.steps * (2 if case == "twice_the_steps" else 1)
    fixed = ["train.auto=", f"train.steps={steps}", f"train.seed={seed}", "train.accumulate=1"]
    fixed.append("optim.weight_decay_schedule=linear")  # as published. The preset's is constant
    config = apply_overrides(config, [*fixed, *change.keys.split()])

    def edited(model_config):
        model = Speedrun(model_config)
        for block in model.blocks:
            change.edit(block)
        return model

    if change.edit:
        parts["model"] = edited
    return Trainer(config, optimizer=change.optimizer, **parts)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=3, help="processes that train")
    workloads.add_arguments(parser)


def bits_per_byte(case: str, keys: list[str], seed: int) -> float:
    trainer = trainer_for(case, keys, seed)
    for _ in range(trainer.config.train.steps):
        trainer.step()
    return trainer.evaluate()["val_bits_per_byte"]


def step_of(case: str, keys: list[str]) -> Contestant:
    trainer = trainer_for(case, keys, seed=0)
    for _ in range(2):  # these compile and capture
        trainer.step()
    return Contestant(timed(trainer.step, min(trainer.config.train.steps, 20), trainer.metrics))


def measure(args: argparse.Namespace) -> Json:
    keys = [*BASE.split(), *(SMOKE.split() if args.smoke else []), *args.set]
    cases = list(dict.fromkeys(["recipe", "twice_the_steps", *args.cases]))
    # The losses do not depend on the clock, so those runs share the GPU. Only the timing is alone.
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        runs = {
            case: [pool.submit(bits_per_byte, case, keys, seed) for seed in range(args.seeds)]
            for case in cases
        }
        contestants = {case: step_of(case, keys) for case in cases}
        scores = {case: [run.result() for run in runs[case]] for case in cases}
    times = race({"": contestants}, args.rounds)[""]

    base = np.mean(scores["recipe"])
    per_doubling = base - np.mean(scores["twice_the_steps"])
    rows = []
    for case, found in scores.items():
        row = {"case": case, "bits_per_byte": np.mean(found), "spread": max(found) - min(found)}
        row |= {"change": np.mean(found) - base, "ms": 1e3 * times[case].median, "seeds": found}
        if case != "twice_the_steps":
            doublings = math.log2(times["recipe"].speedup_over(times[case]))
            row["change_in_equal_time"] = row["change"] + per_doubling * doublings
        rows.append(row)
    return {"keys": BASE, "gain_of_twice_the_time": per_doubling, "rows": rows}
