"""Running an exercise's check, and remembering how it went."""

import importlib
import textwrap
import traceback
from typing import Any, NamedTuple

from lessons.judge import Wrong
from xtrain import XtrainError, backend


class Verdict(NamedTuple):
    exercise: str  # such as "t01.add"
    status: str  # "passed", "wrong" or "blank"
    message: str


_latest: dict[str, tuple[Any, Verdict]] = {}


def exercises(lesson: str) -> list[str]:
    checks = vars(importlib.import_module(f"lessons.checks.{lesson}"))
    return [f"{lesson}.{name[6:]}" for name in checks if name.startswith("check_")]


def solution(exercise: str) -> Any:
    lesson, _, name = exercise.partition(".")
    return getattr(importlib.import_module(f"lessons.solutions.{lesson}"), name)


def grade(exercise: str, answer: Any) -> Verdict:
    lesson, _, name = exercise.partition(".")
    if exercise not in (known := exercises(lesson)):
        raise XtrainError(f"there is no exercise {exercise!r}: expected one of {', '.join(known)}")
    test = getattr(importlib.import_module(f"lessons.checks.{lesson}"), f"check_{name}")
    try:
        # Always on the CPU: the simulator names a stray index, where a card would corrupt memory.
        with backend.use(device="cpu", precision="fp32"):
            note = test(answer)
    except NotImplementedError:
        message = "Put your code in the place of `raise NotImplementedError`, and run both cells."
        return Verdict(exercise, "blank", message)
    except Wrong as wrong:
        return Verdict(exercise, "wrong", str(wrong))
    except Exception as error:
        return Verdict(exercise, "wrong", _crash(error))
    return Verdict(exercise, "passed", note or "")


def _crash(error: Exception) -> str:
    """The error, and the last line of the learner's own that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if "ipykernel_" in frame.filename]
    where = f"\nThe line: {lines[-1]}" if lines else ""
    return f"Your code raised {type(error).__name__}: {error}{where}"


def check(exercise: str, answer: Any) -> None:
    """Try an answer and print the verdict. A wrong answer does not stop the notebook."""
    # This stands if the check is interrupted, so that a report does not enter the same loop again.
    _latest[exercise] = answer, Verdict(exercise, "wrong", "It was stopped. Is a loop endless?")
    _latest[exercise] = answer, (verdict := grade(exercise, answer))
    print(describe(verdict))


def describe(verdict: Verdict) -> str:
    words = {"passed": "✓ {} passes.", "wrong": "✗ {} is not right yet.", "blank": "… {} is blank."}
    lines = [words[verdict.status].format(verdict.exercise.partition(".")[2])]
    for line in verdict.message.splitlines():
        lines += textwrap.wrap(line, 96, initial_indent="  ", subsequent_indent="  ")
    return "\n".join(lines)


def yours(exercise: str) -> Any:
    """The answer that was last checked if it passed, or else the solution. Says which."""
    name = exercise.partition(".")[2]
    if exercise in _latest and _latest[exercise][1].status == "passed":
        print(f"Running your {name}.")
        return _latest[exercise][0]
    print(f"Your {name} has not passed its check yet, so the solution stands in for it.")
    return solution(exercise)


def verdicts(lesson: str, namespace: dict[str, Any]) -> list[Verdict]:
    """For a notebook that has been run: every exercise, even if its check cell was deleted."""
    found = []
    for exercise in exercises(lesson):
        name = exercise.partition(".")[2]
        if name not in namespace:
            found.append(Verdict(exercise, "blank", f"The notebook does not define {name}."))
        elif exercise in _latest and _latest[exercise][0] is namespace[name]:
            found.append(_latest[exercise][1])
        else:
            found.append(grade(exercise, namespace[name]))
    return found
