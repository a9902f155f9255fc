"""Running an exercise's check, and remembering how it went."""

import contextlib
import importlib
import textwrap
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

from lessons import _my_trainer, judge
from lessons._definitions import source_of
from lessons._functions import remove_leftover_raises
from lessons._my_trainer import FILE, SOLUTIONS
from lessons.checks import engine
from lessons.judge import Wrong, require
from xtrain import XtrainError, backend


class Verdict(NamedTuple):
    exercise: str  # such as "t01.add"
    status: str  # "passed", "wrong" or "blank"
    message: str


_latest: dict[str, tuple[Any, Verdict]] = {}
_KERNEL = "t03.tiled"  # kept, since lesson 7 runs it
# The pieces that use no other. A notebook that does not import `my_trainer` has only these.
_SELF_CONTAINED = "t04.unbroadcast", "t05.cross_entropy", "t05.layer", "t06.adamw", "t06.schedule"
# Earlier copies of lesson 6 lack both, and are graded without them.
_EPOCHS = {"t06.epoch", "t06.rows_at"}


def exercises(lesson: str) -> list[str]:
    checks = vars(importlib.import_module(f"lessons.checks.{lesson}"))
    return [f"{lesson}.{name[6:]}" for name in checks if name.startswith("check_")]


def pieces() -> dict[str, str]:
    """The exercises that make up the learner's trainer, and their names, in the course's order."""
    found = [exercise for n in range(4, 8) for exercise in exercises(f"t0{n}")]
    return {exercise: exercise[4:] for exercise in found if exercise[4:] in SOLUTIONS}


def solution(exercise: str) -> Any:
    lesson, _, name = exercise.partition(".")
    return getattr(importlib.import_module(f"lessons.solutions.{lesson}"), name)


def grade(exercise: str, answer: Any) -> Verdict:
    lesson, _, name = exercise.partition(".")
    if exercise not in (known := exercises(lesson)):
        raise XtrainError(f"there is no exercise {exercise!r}: expected one of {', '.join(known)}")
    test = getattr(importlib.import_module(f"lessons.checks.{lesson}"), f"check_{name}")
    verdict = _verdict(exercise, lambda: test(answer))
    if verdict.status == "blank":  # or finished, with the stub's `raise` still below it
        with contextlib.ExitStack() as undo:
            if remove_leftover_raises(answer, undo):
                without = _verdict(exercise, lambda: test(answer))
                if without.status == "passed":
                    undo.pop_all()
                    return without
    return verdict


def _verdict(exercise: str, test: Callable[[], Any], source: str = "") -> Verdict:
    judge.launches.clear()
    try:
        # Always on the CPU: the simulator names a stray index, where a GPU would corrupt memory.
        with backend.use(device="cpu", precision="fp32"):
            note = test()
        if judge.launches:
            from lessons.compiling import require_compilable  # it imports numba

            require_compilable(judge.launches)
    except NotImplementedError:
        message = "Put your code in the place of `raise NotImplementedError`, and run both cells."
        return Verdict(exercise, "blank", message)
    except Wrong as wrong:
        return Verdict(exercise, "wrong", str(wrong))
    except Exception as error:
        return Verdict(exercise, "wrong", _crash(error, source))
    return Verdict(exercise, "passed", note or "")


def _crash(error: Exception, source: str) -> str:
    """The error, and the last line of the learner's own that led to it."""
    lines = [
        frame.line
        for frame in traceback.extract_tb(error.__traceback__)
        if "ipykernel_" in frame.filename or (FILE in frame.filename and frame.line in source)
    ]
    where = f"\nThe line: {lines[-1]}" if lines else ""
    return f"Your code raised {type(error).__name__}: {error}{where}"


def _grade_inside(exercise: str, source: str, among_solutions: bool = False) -> Verdict:
    """A piece is tried as part of a trainer, so what it calls is not a notebook's blank cell."""
    lesson, _, name = exercise.partition(".")
    test = getattr(importlib.import_module(f"lessons.checks.{lesson}"), f"check_{name}")

    def inside() -> Any:
        text = _my_trainer.REFERENCE if among_solutions else _my_trainer.read()
        module = _my_trainer.load(_my_trainer.with_answer(text, name, source))
        with mock.patch.object(engine, "mine", module):
            return test(getattr(module, name))

    return _verdict(exercise, inside, source)


def _attempt(exercise: str, answer: Any) -> tuple[Verdict, str | None]:
    """The verdict, and the answer's source if it is one to keep."""
    name, source = exercise.partition(".")[2], None
    if exercise not in (*pieces(), _KERNEL):
        return grade(exercise, answer), None
    try:
        source = source_of(answer, name, () if exercise == _KERNEL else SOLUTIONS)
        require(source, f"Write it in a cell, with `def {name}` or `class {name}`.")
    except Wrong as wrong:
        verdict = Verdict(exercise, "wrong", str(wrong))
    if exercise == _KERNEL:
        verdict = grade(exercise, answer)
    elif source:
        verdict = _grade_inside(exercise, source)
        if verdict.status != "passed":  # the fault may lie in another piece
            trouble, verdict = (
                verdict.message,
                _grade_inside(exercise, source, among_solutions=True),
            )
            if verdict.status == "passed":
                note = f"But look at the rest of {FILE}, with which it fails:\n{trouble}"
                verdict = verdict._replace(message=note)
    if verdict.status == "passed":
        return verdict, source
    if exercise in _SELF_CONTAINED:  # it may be right as the notebook has it
        note, verdict = f"But it cannot go into {FILE}. {verdict.message}", grade(exercise, answer)
        verdict = verdict._replace(message=note) if verdict.status == "passed" else verdict
    return verdict, None


def check(exercise: str, answer: Any) -> None:
    """Try an answer and print the verdict. A wrong answer does not stop the notebook."""
    # This stands if the check is interrupted, so that a report does not enter the same loop again.
    _latest[exercise] = answer, Verdict(exercise, "wrong", "It was stopped. Is a loop endless?")
    try:
        verdict, source = _attempt(exercise, answer)
    except KeyboardInterrupt as interruption:
        if interruption.args:  # from the simulator, which knows the kernel's line
            _latest[exercise] = answer, Verdict(exercise, "wrong", str(interruption))
        print(describe(_latest[exercise][1]))
        raise
    _latest[exercise] = answer, verdict
    print(describe(verdict._replace(message=f"{verdict.message}\n{_save(exercise, source)}")))


def _save(exercise: str, source: str | None) -> str:
    try:
        if source:
            _my_trainer.keep(exercise, source)
        if exercise not in (names := pieces()):
            return ""
        return _my_trainer.update(exercise, source, [*names.values()][: [*names].index(exercise)])
    except (OSError, SyntaxError, XtrainError) as error:
        return f"{FILE} was not changed: {error}"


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
    if exercise == _KERNEL and (kept := _my_trainer.answers(exercise)):
        print(f"Running your {name}, as it last passed.")
        exec(kept[-1], namespace := {})
        return namespace[name]
    print(f"Your {name} has not passed its check yet, so the solution stands in for it.")
    return solution(exercise)


def my_trainer(upto: str = "t07") -> ModuleType:
    """The learner's file as a module. Says which of the pieces `upto` a lesson are solutions."""
    text = _my_trainer.read()
    due = {exercise: name for exercise, name in pieces().items() if exercise[:3] <= upto}
    others = [name for exercise, name in due.items() if not _my_trainer.is_yours(exercise, text)]
    news = f"Of the {len(due)} pieces so far, {len(due) - len(others)} are yours."
    if 0 < len(others) < len(due):
        news += f" Solutions stand in for {', '.join(others)}."
    print(textwrap.fill(news + " The solutions stand in." * (len(others) == len(due)), 96))
    return _my_trainer.load(text)


def my_pieces(upto: str) -> dict[str, Any]:
    """What `my_trainer` has `upto` a lesson, by name, for the next notebook to build on."""
    module = my_trainer(upto)
    names = [name for exercise, name in pieces().items() if exercise[:3] <= upto]
    return {name: getattr(module, name) for name in ("tape", "product", *names)}


def verdicts(lesson: str, namespace: dict[str, Any]) -> list[Verdict]:
    """For a notebook that has been run: every exercise, even if its check cell was deleted."""
    found = []
    absent = set() if "epoch" in namespace or "rows_at" in namespace else set(_EPOCHS)
    if "my_trainer" not in namespace:
        absent |= {*pieces(), "t06.batch"} - {*_SELF_CONTAINED}
    for exercise in (exercise for exercise in exercises(lesson) if exercise not in absent):
        name = exercise.partition(".")[2]
        if name not in namespace:
            found.append(Verdict(exercise, "blank", f"The notebook does not define {name}."))
        elif exercise in _latest and _latest[exercise][0] is namespace[name]:
            found.append(_latest[exercise][1])
        else:
            found.append(_attempt(exercise, namespace[name])[0])
    return found
