"""Run some of the course's experiments, or all, and write NAME.json and NAME.png for each."""

import argparse
import json
import os
import sys
import traceback
from pathlib import Path

import experiments
from xtrain import XtrainError


def run_one(name: str, size: str | None, folder: Path, replot: bool) -> None:
    file = folder / f"{name}.json"
    if replot:
        results = experiments._read(file)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        results = experiments.run(name, size)
        file.write_text(json.dumps(results, indent=1) + "\n")  # first, in case drawing fails
    results["recorded"] = folder.resolve() == experiments.RESULTS.resolve()
    experiments.plot(results).savefig(file.with_suffix(".png"), dpi=130)
    print(experiments.summary(results))
    print(f"{file.with_suffix('.png')} ({results['seconds']:.1f} s)\n", flush=True)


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
        names = [experiments._name(name) for name in chosen or args.names]
    except XtrainError as error:
        parser.error(str(error))
    present = [name for name in experiments.NAMES if (args.out / f"{name}.json").exists()]
    if args.replot and not (names or present):
        parser.error(f"{args.out} holds no results to draw")

    failed = []
    for name in names or (present if args.replot else experiments.NAMES):
        try:
            run_one(name, args.size, args.out, args.replot)
        except Exception as error:  # the other experiments are still worth running
            failed.append(name)
            if not isinstance(error, XtrainError | OSError):
                traceback.print_exc()
            print(f"{name} failed: {error}\n", file=sys.stderr, flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
