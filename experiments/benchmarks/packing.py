"""Real tokens a second, with examples packed and with each padded to the context.

    python -m experiments.benchmarks packing chats.jsonl
    python -m experiments.benchmarks packing chats.jsonl --set model.init=HuggingFaceTB/SmolLM2-135M

A real token is an input that is not padding, whether or not it has a target.
"""

import argparse
from pathlib import Path

import numpy as np

from experiments.benchmarks.harness import Contestant, Json, race, timed
from xtrain.config import Config, apply_overrides
from xtrain.trainer import Trainer

KEYS = ["model.family=llama", "model.context=1024", "train.batch=8", "data.val_fraction=0"]
ROUNDS = 5
COLUMNS = {"contestant": "", "real_tokens_per_s": ",.0f", "full": ".0%"}


def prepare(config: Config, steps: int) -> Contestant:
    """A turn gives the seconds for one real token."""
    trainer = Trainer(config)
    train, context = trainer.config.train, trainer.config.model.context
    corpus = trainer.corpus.packed(context) if config.data.pack else trainer.corpus
    lengths = []  # of the text in each sequence so far

    def turn() -> float:
        coming = range(trainer.steps, trainer.steps + steps)
        batches = [corpus.train.batch(train.seed, i, train.batch, context) for i in coming]
        targets = np.concatenate([batch[1] for batch in batches])
        real = context - np.argmax(targets[:, ::-1] >= 0, axis=1)  # text ends with its last target
        lengths.extend(real)
        return timed(trainer.step, steps, wait=trainer.metrics)() * steps / int(real.sum())

    for _ in range(2):  # compiles, and captures
        trainer.step()
    return Contestant(turn, lambda: {"full": float(np.mean(lengths)) / context})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="conversations, or prompts and completions")
    parser.add_argument("--steps", type=int, default=10, help="in a turn")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config keys")


def measure(args: argparse.Namespace) -> Json:
    keys = [*KEYS, f"data.path={args.file}", *args.set]
    contestants = {
        "packed": prepare(apply_overrides(Config(), [*keys, "data.pack=true"]), args.steps),
        "padded": prepare(apply_overrides(Config(), [*keys, "data.pack=false"]), args.steps),
    }
    results = race({"step": contestants}, args.rounds)["step"]
    rows = [
        {"contestant": name, "real_tokens_per_s": 1 / result.median} | result.figures
        for name, result in results.items()
    ]
    ratio = results["packed"].speedup_over(results["padded"])
    return {"file": args.file.name, "keys": KEYS + args.set, "ratio": ratio, "rows": rows}
