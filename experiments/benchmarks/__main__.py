"""Run one benchmark: print its table, and perhaps write its results as JSON."""

import argparse
import importlib
import json
import os
import pkgutil
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from experiments import benchmarks, lab
from experiments.benchmarks.harness import Json
from xtrain import XtrainError

SHARED = {"__main__", "harness", "workloads", "device"}
NAMES = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if m.name not in SHARED]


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


def describe_machine() -> Json:
    """`machine` is the GPU, if there is one. The host matters too, since Python runs on it."""
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    processor = found[1] if found else platform.processor()
    return {"machine": lab.machine(), "processor": processor, "cores": os.cpu_count()}


def report(results: Json, columns: dict[str, str]) -> str:
    """The machine and the other single figures, the table, and why any contestant failed."""
    rows = results["rows"]
    lines = []
    for key, value in results.items():
        if isinstance(value, float):
            lines.append(f"{key}: {value:.4g}")
        elif isinstance(value, str | int):
            lines.append(f"{key}: {value}")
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
    results = describe_machine() | found
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report(results, benchmark.COLUMNS))
    if any("error" in row for row in results["rows"]):
        sys.exit(1)


if __name__ == "__main__":
    main()
