"""Do our GEMM's epilogues, which round at other places than separate passes, learn the same?

    python -m experiments.benchmarks rounding --set data.path=train.txt data.val_path=val.txt

Each family trains from the same seeds with `compute.gemm=auto` and with `cublas`. The models are
large enough for `auto` to take the activation as an epilogue, and without a soft cap, the loss too.
"""

import argparse

import numpy as np

from experiments.benchmarks import workloads
from experiments.benchmarks.harness import Json
from xtrain.trainer import Trainer

CASES = ("gpt2", "llama", "speedrun")
KEYS = """model.layers=4 model.width=256 model.context=512 model.window=0 train.batch=16
    train.steps=600 train.eval_tokens=262144"""
COLUMNS = {"case": "", "cublas": ".4f", "auto": ".4f", "seed_range": ".4f", "gaps": ""}


def val_loss(keys: str, smoke: bool) -> float:
    trainer = Trainer(workloads.load_config("speedrun", f"{KEYS} {keys}", smoke))
    while trainer.steps < trainer.config.train.steps:
        trainer.step()
    return trainer.evaluate()["val_loss"]


def compare(family: str, args: argparse.Namespace) -> Json:
    def losses(gemm: str) -> np.ndarray:
        keys = f"model.family={family} {' '.join(args.set)} compute.gemm={gemm}"
        seeds = range(args.seeds)
        return np.array([val_loss(f"{keys} train.seed={seed}", args.smoke) for seed in seeds])

    cublas, auto = losses("cublas"), losses("auto")
    row = {"case": family, "cublas": cublas.mean(), "auto": auto.mean()}
    return row | {"seed_range": np.ptp(cublas), "gaps": (auto - cublas).round(4).tolist()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=3)
    workloads.add_arguments(parser)


def measure(args: argparse.Namespace) -> Json:
    return {"rows": [compare(family, args) for family in args.cases]}
