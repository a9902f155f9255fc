"""What fewer bits cost in validation loss, beside what the seed's luck does.

    python -m experiments.bench_precisions gpt2-124m --packages torch scipy sympy --json out.json

Each precision trains from the same seeds, and so from the same weights on the same batches. A gap
is to bf16 at the same seed. The curves are drawn beside the JSON. Any config key may follow.
With --packages, the corpus is their Python files, shuffled, and no run sees any of it twice.
"""

import argparse
import dataclasses
import importlib.util
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from experiments import lab
from experiments.benchmark import BUT_HEAD, head_as_in
from xtrain import load_config
from xtrain.data import Split, prepare
from xtrain.trainer import Trainer

PRECISIONS, POINTS = ["bf16", "fp16", "fp8", BUT_HEAD], 8


class OnePass(Split):
    """A run's batches are drawn with replacement. These are dealt from a shuffled pack."""

    def batch(self, seed: int, step: int, batch: int, context: int):
        order = np.random.default_rng(seed).permutation((len(self) - 1) // context)
        starts = context * order[step * batch : (step + 1) * batch]
        if len(starts) < batch:
            raise SystemExit(f"{len(self):,} tokens last only {step} steps. Name more packages")
        rows = np.array([self._read(start, start + context + 1) for start in starts], np.int32)
        return rows[:, :-1], rows[:, 1:]


def write_sources(packages: list[str], path: Path) -> None:
    folders = [Path(importlib.util.find_spec(name).origin).parent for name in packages]
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    texts = [*dict.fromkeys(file.read_text("utf-8", "replace") for file in files)]
    np.random.default_rng(0).shuffle(texts)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts if text))


def curve(name: str, keys: list[str], once: bool) -> dict:
    config, corpus = load_config(name, keys), None
    if once:
        corpus = prepare(config.data, config.model.context)
        corpus = dataclasses.replace(corpus, train=OnePass(*corpus.train._parts))
    trainer = Trainer(config, corpus=corpus)
    total, losses = trainer.config.train.steps, {}
    for until in np.linspace(0, total, POINTS + 1, dtype=int)[1:]:
        while trainer.steps < until:
            trainer.step()
        losses[int(until)] = round(trainer.evaluate()["val_loss"], 4)
    tokens = len(trainer.corpus.train)
    return {"corpus_tokens": tokens, "steps": [*losses], "val_loss": [*losses.values()]}


def summary(runs: dict[str, list[dict]]) -> dict:
    ends = {name: np.array([run["val_loss"][-1] for run in own]) for name, own in runs.items()}
    return {
        name: {
            "val_loss": round(end.mean(), 4),
            "seed_range_percent": round(100 * np.ptp(end) / end.mean(), 2),
            "gap_percent": (100 * (end / ends["bf16"][: len(end)] - 1)).round(2).tolist(),
        }
        for name, end in ends.items()
    }


def draw(runs: dict[str, list[dict]], path: Path) -> None:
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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("config")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--packages", nargs="+", default=[])
    parser.add_argument("--json", type=Path)
    parser.add_argument("--resume", action="store_true", help="keep the runs that --json has")
    args = parser.parse_args(argv)
    keys, runs = list(args.keys), {name: [] for name in PRECISIONS}
    runs |= json.loads(args.json.read_text())["runs"] if args.resume else {}
    with tempfile.TemporaryDirectory() as folder:
        if args.packages:
            write_sources(args.packages, path := Path(folder, "sources.jsonl"))
            keys.append(f"data.path={path}")
        for seed, name in itertools.product(range(args.seeds), PRECISIONS):
            own = [*keys, f"compute.precision={name.partition('_')[0]}", f"train.seed={seed}"]
            if seed >= len(runs[name]):
                with head_as_in(name):
                    runs[name].append(curve(args.config, own, once=bool(args.packages)))
                print(name, seed, json.dumps(runs[name][-1]), flush=True)
    results = {"machine": lab.machine(), "config": args.config, "keys": args.keys}
    results |= {"packages": args.packages, "summary": summary(runs), "runs": runs}
    print(json.dumps(results["summary"], indent=1))
    if args.json:
        args.json.write_text(json.dumps(results) + "\n")
        draw(runs, args.json.with_suffix(".png"))


if __name__ == "__main__":
    main()
