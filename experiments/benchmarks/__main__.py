"""Run one benchmark: print its table, and perhaps write its results as JSON."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from experiments import lab
from experiments.benchmarks.harness import Json
from xtrain import XtrainError

NAMES = ["regression"]


def parser_for(name: str, benchmark: ModuleType) -> argparse.ArgumentParser:
    """The options that every benchmark has, those that its constants call for, and its own."""
    parser = argparse.ArgumentParser(
        prog=f"python -m experiments.benchmarks {name}",
        description=benchmark.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results here")
    if hasattr(benchmark, "CASES"):
        known = ", ".join(benchmark.CASES)
        parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{known}; default: all")
    if hasattr(benchmark, "ROUNDS"):
        parser.add_argument("--rounds", type=int, default=benchmark.ROUNDS, help="of timing")
    if hasattr(benchmark, "add_arguments"):
        benchmark.add_arguments(parser)
    return parser


def parse(name: str, benchmark: ModuleType, argv: Sequence[str]) -> argparse.Namespace:
    parser = parser_for(name, benchmark)
    args = parser.parse_intermixed_args(argv)
    if "rounds" in args and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent}")
    if "cases" in args:
        for case in args.cases:
            if case not in benchmark.CASES:
                parser.error(f"there is no case {case!r}: choose from {', '.join(benchmark.CASES)}")
        args.cases = args.cases or list(benchmark.CASES)
    return args


def report(results: Json, columns: dict[str, str]) -> str:
    """The machine and the other single figures, the table, and why any contestant failed."""
    rows = results["rows"]
    lines = [f"{key}: {x}" for key, x in results.items() if x and not isinstance(x, list | dict)]
    used = {key: style for key, style in columns.items() if any(key in row for row in rows)}
    lines += ["", *lab.table(rows, **used)]
    for row in rows:
        if "error" in row:
            who = " ".join(str(row[key]) for key in used if key in row)
            lines += ["", f"{who} failed:", row["error"]]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks", description=__doc__)
    parser.add_argument("name", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("options", nargs=argparse.REMAINDER, help="see NAME --help")
    command = parser.parse_args(argv)
    try:
        benchmark = importlib.import_module(f"experiments.benchmarks.{command.name}")
        args = parse(command.name, benchmark, command.options)
        found = benchmark.measure(args)
    except (XtrainError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"{command.name}: {error}")
    results = {"machine": lab.machine()} | found
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report(results, benchmark.COLUMNS))
    if any("error" in row for row in results["rows"]):
        sys.exit(1)


if __name__ == "__main__":
    main()
