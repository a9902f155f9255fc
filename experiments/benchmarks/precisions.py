"""What fewer bits cost in validation loss, beside what the seed's luck does.

    python -m experiments.benchmarks precisions gpt2-124m --packages torch scipy --json out.json

Each precision trains from the same seeds, and so from the same weights on the same batches. A gap
is to bf16 at the same seed. The curves are plotted beside the JSON. With --packages, the corpus is
their Python files, shuffled, and no run sees any of it twice.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from experiments.benchmarks.harness import Json
from experiments.benchmarks.training import head_in_bf16
from xtrain import Config, XtrainError, load_config
from xtrain.trainer import Trainer

# Each contestant's `compute.precision`.
PRECISIONS = {"bf16": "bf16", "fp16": "fp16", "fp8": "fp8", "fp8_bf16_head": "fp8"}
EVALUATIONS = 8  # in a run
COLUMNS = {"precision": "", "val_loss": ".4f", "seed_range_percent": ".2f", "gap_percent": ""}


def write_sources(packages: list[str], path: Path) -> None:
    folders = [Path(importlib.util.find_spec(name).origin).parent for name in packages]
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    texts = [*dict.fromkeys(file.read_text("utf-8", "replace") for file in files)]
    np.random.default_rng(0).shuffle(texts)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts if text))


def curve(config: Config, single_epoch: bool) -> Json:
    trainer = Trainer(config)
    corpus, train = trainer.corpus, trainer.config.train
    if single_epoch and corpus.passes(train.steps, train.batch, config.model.context) > 1:
        raise XtrainError(f"{len(corpus.train):,} tokens are too few. Name more packages")
    total, losses = train.steps, {}
    for until in np.linspace(0, total, EVALUATIONS + 1, dtype=int)[1:]:
        while trainer.steps < until:
            trainer.step()
        losses[int(until)] = round(trainer.evaluate()["val_loss"], 4)
    return {"corpus_tokens": len(corpus.train), "steps": [*losses], "val_loss": [*losses.values()]}


def summary(runs: dict[str, list[Json]]) -> list[Json]:
    ends = {name: np.array([run["val_loss"][-1] for run in own]) for name, own in runs.items()}
    return [
        {
            "precision": name,
            "val_loss": round(end.mean(), 4),
            "seed_range_percent": round(100 * np.ptp(end) / end.mean(), 2),
            "gap_percent": (100 * (end / ends["bf16"][: len(end)] - 1)).round(2).tolist(),
        }
        for name, end in ends.items()
    ]


def plot(runs: dict[str, list[Json]], path: Path) -> None:
    figure = Figure((9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    mean = np.mean([run["val_loss"] for run in runs["bf16"]], axis=0)
    for number, (name, own) in enumerate(runs.items()):
        for seed, run in enumerate(own):
            style = dict(color=f"C{number}", linewidth=1, label=None if seed else name)
            left.plot(run["steps"], run["val_loss"], **style)
            right.plot(run["steps"], 100 * (run["val_loss"] / mean - 1), **style)
    left.set(xlabel="step", ylabel="validation loss", title="A line for each seed")
    right.set(xlabel="step", ylabel="%", title="The same, against the mean of bf16")
    left.legend()
    figure.savefig(path, dpi=90)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a preset or a TOML file")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config keys")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--packages", nargs="+", default=[])
    parser.add_argument("--resume", action="store_true", help="keep the runs that --json has")


def measure(args: argparse.Namespace) -> Json:
    keys, runs = list(args.set), {name: [] for name in PRECISIONS}
    if args.resume:
        if not args.json:
            raise XtrainError("--resume needs --json")
        runs |= json.loads(args.json.read_text())["runs"]
    with tempfile.TemporaryDirectory() as folder:
        if args.packages:
            path = Path(folder, "sources.jsonl")
            write_sources(args.packages, path)
            keys.append(f"data.path={path}")
        for seed, name in itertools.product(range(args.seeds), PRECISIONS):
            if seed < len(runs[name]):
                continue
            own = [f"compute.precision={PRECISIONS[name]}", f"train.seed={seed}"]
            config = load_config(args.config, keys + own)
            with head_in_bf16() if name == "fp8_bf16_head" else contextlib.nullcontext():
                runs[name].append(curve(config, single_epoch=bool(args.packages)))
            print(name, seed, json.dumps(runs[name][-1]), flush=True)
    if args.json:
        plot(runs, args.json.with_suffix(".png"))
    setup = {"config": args.config, "keys": args.set, "packages": args.packages}
    return setup | {"rows": summary(runs), "runs": runs}
