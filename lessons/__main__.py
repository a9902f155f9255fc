"""Open the course, build its notebooks, or check a learner's."""

import argparse
import json
import sys
from pathlib import Path

import experiments
from lessons import _notebooks
from lessons._checking import Verdict, describe
from lessons._index import FOLDER, ROOT
from lessons._my_trainer import scratch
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
    return parser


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


def main(argv: list[str] | None = None) -> int:
    args, others = _parser().parse_known_args(argv)
    if args.command == "open":
        return _open(others)
    if others:
        _parser().error(f"unrecognized arguments: {' '.join(others)}")
    if args.command == "build":
        return _build(args.lessons or list(_notebooks.SOURCES), args.size, args.text)
    try:
        return _check(args.notebook, args.json, args.timeout)
    except XtrainError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every console has ✓
    sys.exit(main())
