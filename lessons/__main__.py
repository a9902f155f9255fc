"""Open the course, build its notebooks, check a learner's, or score an entry for the capstone."""

import argparse
import contextlib
import json
import math
import statistics
import sys
from pathlib import Path

import experiments
from lessons import _notebooks
from lessons._checking import Verdict, describe
from lessons._index import FOLDER, ROOT
from lessons._my_trainer import scratch
from lessons.scorer import Refused, contest
from xtrain import XtrainError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m lessons", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("open", help="open the index in JupyterLab, which takes any other options")
    build = commands.add_parser("build", help="run the lessons' sources and write the notebooks")
    build.add_argument("lessons", nargs="*", metavar="tNN", help="default: all")
    build.add_argument("--size", choices=experiments.SIZES, default="quick")
    build.add_argument("--text", action="store_true", help="renew only the prose, and run nothing")
    check = commands.add_parser("check", help="run a notebook and report every exercise")
    check.add_argument("notebook", type=Path)
    check.add_argument("--json", action="store_true")
    check.add_argument("--timeout", type=int, default=120, help="seconds a cell (default: 120)")
    score = commands.add_parser("score", help="train an entry for the capstone, and score it")
    score.add_argument("entry", type=Path, help="a Python file; any section.key=value may follow")
    score.add_argument("--seeds", type=_seeds, default=[0], help="as in 0,1,2 (default: 0)")
    score.add_argument("--budget", type=_flops, default=contest.BUDGET, help="FLOPs, for a trial")
    score.add_argument("--text", type=Path, help="a copy of the text, in the place of its download")
    score.add_argument("--json", action="store_true")
    return parser


def _seeds(text: str) -> list[int]:
    if not all(seed.isdecimal() for seed in text.split(",")):
        raise argparse.ArgumentTypeError("expected whole numbers, as in 0,1,2")
    return [int(seed) for seed in text.split(",")]


def _flops(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError("expected a number of FLOPs, such as 2e11")


def _open(options: list[str]) -> int:
    from jupyterlab.labapp import LabApp

    ours = [
        f"--ServerApp.root_dir={ROOT}",
        "--LabApp.default_url=/lab/tree/lessons/README.md",
        f"--LabApp.app_settings_dir={FOLDER / 'machinery' / 'jupyter'}",  # renders Markdown files
    ]
    LabApp.launch_instance(ours + options)
    return 0


def _build(lessons: list[str], size: str, only_text: bool) -> int:
    """One lesson that fails does not keep the others from being built."""
    status = 0
    for lesson in (Path(name).name[:3].lower() for name in lessons):
        try:
            with scratch():
                path = (
                    _notebooks.refresh_text(lesson) if only_text else _notebooks.build(lesson, size)
                )
            print(f"wrote lessons/{path.name} ({path.stat().st_size // 1000} kB)", flush=True)
        except XtrainError as error:
            print(f"error: {error}", file=sys.stderr)
            status = 2
    return status


def _check(path: Path, as_json: bool, timeout: int) -> int:
    with scratch(copy_of=path.parent):  # its pieces may call on the trainer that lies beside it
        report = {"notebook": str(path)} | _notebooks.examine(_notebooks.read(path), timeout)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        for check in report["checks"]:
            print(describe(Verdict(**check)))
        for error in report["errors"]:
            print("Cell {cell} failed: {error}".format(**error))
        print("{passed} of {total} exercises of {lesson} pass.".format(**report))
    return 0 if report["passed"] == report["total"] else 1


def _score(args: argparse.Namespace, keys: list[str]) -> int:
    text, runs = contest.read_text(args.text), []
    # With --json, whatever else is printed, even by the entry, stays out of the report.
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        for seed in args.seeds:
            runs.append(contest.score(args.entry, text, keys, seed, args.budget))
            print(contest.describe(runs[-1], args.budget), flush=True)
        mean = round(statistics.fmean(run.bits_per_byte for run in runs), 4)
        if len(runs) > 1:
            print(f"mean of {len(runs)} seeds: {mean:.4f} bits per byte")
        if args.budget != contest.BUDGET:
            print(f"This was a trial. The capstone's budget is {contest.BUDGET:.3g} FLOPs.")
    if args.json:
        report = {"entry": args.entry.as_posix(), "keys": keys, "budget": args.budget}
        report |= {"bits_per_byte": mean, "runs": [run._asdict() for run in runs]}
        print(json.dumps(report, indent=2))
    return 0


def main(argv: list[str] | None = None) -> int:
    args, others = _parser().parse_known_args(argv)
    if args.command == "open":
        return _open(others)
    if others and args.command != "score":
        _parser().error(f"unrecognized arguments: {' '.join(others)}")
    if args.command == "build":
        return _build(args.lessons or list(_notebooks.SOURCES), args.size, args.text)
    try:
        if args.command == "score":
            return _score(args, others)
        return _check(args.notebook, args.json, args.timeout)
    except Refused as reason:
        print(f"{args.entry.name} is refused: {reason}.", file=sys.stderr)
        return 1
    except XtrainError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every console has ✓
    sys.exit(main())
