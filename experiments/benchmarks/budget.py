"""Does `train.minutes` keep its budget, and does the `speedrun` preset choose the best depth?

    python -m experiments.benchmarks budget 0.5 2 --set data.path=train.txt data.val_path=val.txt

Each budget gets a whole run as a user would start it, and one for each neighbouring depth.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

from experiments.benchmarks.harness import Json
from xtrain.train import train

COLUMNS = {
    "minutes": "g",
    "depth": "",
    "layers": "",
    "tokens": ",",
    "share_of_budget": ".2f",
    "start_up_seconds": ".0f",
    "bits_per_byte": ".4f",
}


def run(minutes: float, keys: list[str]) -> Json:
    """The budget runs from the end of the first step, which compiles, to the end of the run."""
    times = [time.perf_counter()]

    def note_first_step(trainer) -> None:
        if trainer.steps == 1:
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        place = f"run.dir={Path(folder, 'run')}"
        trainer = train(
            "speedrun", f"train.minutes={minutes}", place, *keys, callback=note_first_step
        )
        times.append(time.perf_counter())
    config = trainer.config
    return {
        "minutes": minutes,
        "layers": config.model.layers,
        "context": config.model.context,
        "batch": config.train.batch,
        "tokens": trainer.steps * config.train.batch * config.model.context,
        "share_of_budget": (times[2] - times[1]) / (60 * minutes),
        "start_up_seconds": times[1] - times[0],
        "bits_per_byte": trainer.evaluate()["val_bits_per_byte"],
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("minutes", nargs="+", type=float)
    parser.add_argument("--alone", action="store_true", help="leave out the neighbouring depths")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config keys")


def measure(args: argparse.Namespace) -> Json:
    rows = []
    for minutes in args.minutes:
        chosen = run(minutes, args.set)
        rows.append({"depth": "chosen"} | chosen)
        for layers in () if args.alone else (chosen["layers"] - 1, chosen["layers"] + 1):
            if layers:
                rows.append(
                    {"depth": "given"} | run(minutes, [*args.set, f"model.layers={layers}"])
                )
    return {"rows": rows}
