"""What must hold for every lesson. A new file in lessons/source/ is found by its name."""

import importlib
import re

import pytest

pytest.importorskip("nbclient", reason="needs the lessons extra")

from lessons import _notebooks
from lessons._checking import exercises, grade, solution

LESSONS = list(_notebooks.SOURCES)
EXERCISES = [exercise for lesson in LESSONS for exercise in exercises(lesson)]


def mistakes(lesson):
    return importlib.import_module(f"tests.lessons.wrong.{lesson}").WRONG


@pytest.mark.parametrize("lesson", LESSONS)
def test_notebook_runs_with_every_exercise_blank(lesson):
    # Jupyter may start in either folder, so the lessons take turns.
    folder = _notebooks.FOLDER.parent if int(lesson[1:]) % 2 else _notebooks.FOLDER
    report = _notebooks.examine(_notebooks.from_source(lesson), folder=folder)
    assert report["errors"] == []
    assert report["total"] >= 2
    for check in report["checks"]:
        assert check["status"] == "blank", check
        assert "Put your code in the place of" in check["message"]


@pytest.mark.parametrize("exercise", EXERCISES)
def test_solution_passes(exercise):
    verdict = grade(exercise, solution(exercise))
    assert verdict.status == "passed", verdict.message


@pytest.mark.parametrize(
    ("exercise", "answer", "words"),
    [
        pytest.param(f"{lesson}.{name}", answer, words, id=f"{lesson}.{name}-{number}")
        for lesson in LESSONS
        for number, (name, answer, words) in enumerate(mistakes(lesson))
    ],
)
def test_typical_mistake_is_explained(exercise, answer, words):
    verdict = grade(exercise, answer)
    assert verdict.status == "wrong"
    assert words in verdict.message


@pytest.mark.parametrize("lesson", LESSONS)
def test_every_exercise_has_a_check_cell_and_a_typical_mistake(lesson):
    text = _notebooks.SOURCES[lesson].read_text(encoding="utf-8")
    cells = re.findall(r'^check\("(t\d\d\.(\w+))", \2\)', text, re.MULTILINE)
    assert [exercise for exercise, _ in cells] == exercises(lesson)
    assert {f"{lesson}.{name}" for name, _, _ in mistakes(lesson)} == set(exercises(lesson))


@pytest.mark.parametrize("lesson", LESSONS)
def test_notebook_is_in_step_with_its_source(lesson):
    path = _notebooks.notebook_path(lesson)
    built, source = _notebooks.read(path), _notebooks.from_source(lesson)
    assert [(cell.cell_type, cell.source) for cell in built.cells] == [
        (cell.cell_type, cell.source) for cell in source.cells
    ], f"run: python -m lessons build {lesson}"
    code = [cell for cell in built.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert any("image/png" in output.get("data", {}) for cell in code for output in cell.outputs)
    assert _notebooks.blemishes(built) == []
    assert path.stat().st_size < 400_000
