"""Run some of the course's experiments, or all, and write NAME.json and NAME.png for each."""

import argparse
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import experiments
from xtrain import XtrainError


def run_all(names: list[str], size: str | None, folder: Path, replot: bool) -> list[str]:
    """Returns the names of those that failed.

    After a kernel's fault, the GPU refuses all further work from that process. So the experiments
    run in a second process, and a failure or a crash gets the rest a new one.
    """
    waiting, failed = list(names), []
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            try:
                while waiting:
                    name = waiting.pop(0)
                    worker.submit(experiments.write_results, name, size, folder, replot).result()
            except Exception as error:
                failed.append(name)
                if not isinstance(error, XtrainError | OSError):
                    traceback.print_exception(error.__cause__ or error)
                print(f"{name} failed: {error}\n", file=sys.stderr, flush=True)
    return failed


def main(*chosen: str) -> None:
    """A script that is run alone passes its own name."""
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    if not chosen:
        parser.add_argument("names", nargs="*", help="t01 to t16, or speed_ladder; default: all")
    parser.add_argument("--size", choices=experiments.SIZES, help="default: $XTRAIN_SIZE or quick")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"), metavar="DIR")
    parser.add_argument("--replot", action="store_true", help="only draw again from DIR's JSON")
    parser.add_argument("--model", help="for t09: a Hugging Face folder or a hub name")
    args = parser.parse_args()
    if args.model:
        os.environ["XTRAIN_MODEL"] = args.model
    try:
        names = [experiments.short_name(name) for name in chosen or args.names]
        size = None if args.replot else experiments.checked_size(args.size)
    except XtrainError as error:
        parser.error(str(error))
    names = names or [
        name
        for name in experiments.NAMES
        if not args.replot or (args.out / f"{name}.json").exists()
    ]
    if not names:
        parser.error(f"{args.out} holds no results to draw")
    if failed := run_all(names, size, args.out, args.replot):
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
