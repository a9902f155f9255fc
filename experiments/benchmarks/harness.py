"""How contestants are timed against each other.

A machine's speed drifts: a GPU heats up and meets its power limit, and a CPU has neighbours. So
all contestants stay ready, and take short turns, which lets the drift affect them alike.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from xtrain.parallel import world

Json = dict[str, Any]
Turn = Callable[[], float]  # does some work, and returns the seconds that one unit of it took
ROOT = Path(__file__).parents[2]
ANSWER = "answer: "  # tells a process's answer from whatever else it prints


@dataclass
class Contestant:
    """Work that is compiled and ready to be timed."""

    turn: Turn
    figures: Callable[[], Json] = dict  # what else it reports after its last turn, such as memory


def timed(
    call: Callable[[], object], calls: int = 1, wait: Callable[[], object] = tuple, units: int = 1
) -> Turn:
    """A turn of `calls` calls on the host's clock. If they only queue work, `wait` must wait for
    it. The time is divided among the `units` of a call, such as the tokens that it samples."""

    def turn() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - began) / (calls * units)

    return turn


class ContestantError(Exception):
    """A contestant's process has failed. The race goes on without it."""


class Process:
    """The contestant that `prepare(*args)` returns, in a process of its own.

    There it shares no memory pool and no threads with the others, and can import another xtrain.
    `args` must be JSON. `launcher` is a command that starts the process, such as `mpiexec`.
    """

    def __init__(
        self,
        prepare: Callable[..., Contestant],
        *args: object,
        environment: dict[str, str] | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        # -P keeps the current folder off the path, so that PYTHONPATH alone decides what is found.
        python = [sys.executable, "-P", "-m", "experiments.benchmarks.harness"]
        self.command = [*launcher, *python, prepare.__module__, prepare.__name__, json.dumps(args)]
        self.environment = os.environ | (environment or {})
        folders = [(environment or {}).get("PYTHONPATH"), str(ROOT), os.environ.get("PYTHONPATH")]
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    def __enter__(self) -> "Process":
        self.log = tempfile.TemporaryFile("w+", errors="replace")
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log)
        self.process = subprocess.Popen(self.command, env=self.environment, text=True, **pipes)
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        if error_type:
            self.process.terminate()
        self.process.communicate("\n")  # an empty request ends it
        self.log.close()

    def ask(self, request: str) -> Any:
        with contextlib.suppress(OSError):  # if the process has ended, its log says why
            os.write(self.process.stdin.fileno(), f"{request}\n".encode())
        for line in self.process.stdout:
            if line.startswith(ANSWER):
                return json.loads(line.removeprefix(ANSWER))
        status = self.process.wait()
        self.log.seek(0)
        raise ContestantError(self.log.read().strip()[-1500:] or f"it ended with status {status}")

    def turn(self) -> float:
        return self.ask("turn")

    def figures(self) -> Json:
        return self.ask("figures")


def serve(module: str, function: str, args: str) -> None:
    """The other end of a `Process`. Under `mpiexec`, the first rank speaks for all."""
    contestant = getattr(importlib.import_module(module), function)(*json.loads(args))
    answers = {"ready": lambda: True, "turn": contestant.turn, "figures": contestant.figures}
    while request := world().first(sys.stdin.readline).strip():
        answer = answers[request]()
        if world().rank == 0:
            print(f"\n{ANSWER}{json.dumps(answer)}", flush=True)


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)  # of a unit of work, in each round
    figures: Json = field(default_factory=dict)
    error: str = ""

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    def speedup_over(self, other: "Result") -> float:
        """The median of the rounds' own ratios, from which slow drift cancels."""
        return float(np.median(np.divide(other.seconds, self.seconds)))

    def row(self) -> Json:
        """The median time, its spread from the 10th to the 90th percentile, and the figures."""
        if self.error:
            return {"error": self.error}
        low, high = np.percentile(self.seconds, [10, 90])
        return {"ms": 1e3 * self.median, "spread_ms": 1e3 * (high - low)} | self.figures


def race(
    cases: dict[str, dict[str, Contestant | Process]],
    rounds: int,
    pause: float = 0,
    warm_up: bool = True,
) -> dict[str, dict[str, Result]]:
    """Time the contestants of each case against each other.

    All processes start and compile side by side, and nothing is timed until all are ready. A
    `pause` after each turn lets a CPU contestant's threads stop spinning before the next turn.
    With `warm_up`, an extra round comes first, and does not count.
    """
    results = {case: {name: Result() for name in cases[case]} for case in cases}

    @contextlib.contextmanager
    def noting_failure(result: Result):
        try:
            yield
        except ContestantError as error:
            result.error = str(error)

    with contextlib.ExitStack() as running:
        processes = [
            (running.enter_context(contestant), results[case][name])
            for case in cases
            for name, contestant in cases[case].items()
            if isinstance(contestant, Process)
        ]
        for process, result in processes:
            with noting_failure(result):
                process.ask("ready")

        for case, contestants in cases.items():
            order = [(contestants[name], results[case][name]) for name in contestants]
            for number in range(-1 if warm_up else 0, rounds):
                for contestant, result in order:
                    with noting_failure(result):
                        seconds = contestant.turn()
                        if number >= 0:
                            result.seconds.append(seconds)
                        time.sleep(pause)
                order.reverse()  # so that nobody always goes first
            for contestant, result in order:
                with noting_failure(result):
                    result.figures = contestant.figures()
    return results


if __name__ == "__main__":
    serve(*sys.argv[1:])
