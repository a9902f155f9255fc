"""What must hold for every lesson. A new file in lessons/machinery/source/ is found by name."""

import importlib
import json
import re
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("nbclient", reason="needs the lessons extra")

from nbformat import v4, writes

import experiments
from lessons import _checking, _notebooks, check, recorded, show, swap, yours
from lessons.__main__ import main
from lessons._checking import exercises, grade, solution
from xtrain import XtrainError, ops

LESSONS = list(_notebooks.SOURCES)
EXERCISES = [exercise for lesson in LESSONS for exercise in exercises(lesson)]

WITH_RIGHT_ANSWERS = sorted(path.stem for path in Path(__file__).parent.glob("right/t*.py"))

ONLY_THE_LESSONS_EXTRA = """
import sys
assert not {"torch", "transformers", "mpi4py"} & set(sys.modules)
"""


def mistakes(lesson):
    return importlib.import_module(f"tests.lessons.wrong.{lesson}").WRONG


def other_designs(lesson):
    return importlib.import_module(f"tests.lessons.right.{lesson}").RIGHT


QUICK = {"t01", "t02", "t04", "t08", "t14"}  # all the notebooks together take minutes


@pytest.mark.parametrize(
    "lesson", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in LESSONS]
)
def test_notebook_runs_with_every_exercise_blank(lesson):
    # Jupyter may start in either folder, so the lessons take turns.
    folder = _notebooks.FOLDER.parent if int(lesson[1:]) % 2 else _notebooks.FOLDER
    notebook = _notebooks.from_source(lesson)
    notebook.cells.append(v4.new_code_cell(ONLY_THE_LESSONS_EXTRA))
    report = _notebooks.examine(notebook, folder=folder)
    assert report["errors"] == []
    assert report["total"] >= 2
    for verdict in report["checks"]:
        assert verdict["status"] == "blank", verdict
        assert "Put your code in the place of" in verdict["message"]


@pytest.mark.slow
@pytest.mark.parametrize("lesson", LESSONS)
def test_notebook_runs_with_its_solutions(lesson):
    notebook = _notebooks.from_source(lesson)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            solved = rf"from lessons.solutions.{lesson} import \1\n\g<0>"
            cell.source = re.sub(rf'^check\("{lesson}\.(\w+)"', solved, cell.source, flags=re.M)
    report = _notebooks.examine(notebook)
    assert report["errors"] == []
    assert {verdict["status"] for verdict in report["checks"]} == {"passed"}


@pytest.mark.parametrize("exercise", EXERCISES)
def test_solution_passes(exercise):
    verdict = grade(exercise, solution(exercise))
    assert verdict.status == "passed", verdict.message


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        pytest.param(f"{lesson}.{name}", answer, id=f"{lesson}.{name}-{number}")
        for lesson in WITH_RIGHT_ANSWERS
        for number, (name, answer) in enumerate(other_designs(lesson))
    ],
)
def test_right_answer_of_another_design_passes(exercise, answer):
    assert answer is not solution(exercise)
    verdict = grade(exercise, answer)
    assert verdict.status == "passed", verdict.message


@pytest.mark.slow
@pytest.mark.parametrize("lesson", ["t01", "t02", "t03", "t14", "t17", "t18", "t19"])
def test_the_compiler_agrees_with_the_rules(compiler, lesson):
    for name, answer in other_designs(lesson):
        for right in answer, solution(f"{lesson}.{name}"):
            verdict = grade(f"{lesson}.{name}", right)
            assert verdict.status == "passed", verdict.message
    for name, answer, words in mistakes(lesson):
        assert words in grade(f"{lesson}.{name}", answer).message


def test_the_compiler_refuses_what_no_rule_names(compiler):
    from numba import cuda

    def add(a, b, out):
        for i in reversed(range(cuda.grid(1), len(out), cuda.gridsize(1))):
            out[i] = a[i] + b[i]

    message = grade("t01.add", add).message
    assert "Untyped global name 'reversed'" in message and "The line: `for i in rev" in message
    assert grade("t01.add", solution("t01.add")).status == "passed"


def test_a_stubs_raise_below_a_right_kernel_is_taken_out():
    from numba import cuda

    from lessons import simulator

    def add(a, b, out):
        for i in range(cuda.grid(1), len(out), cuda.gridsize(1)):
            out[i] = a[i] + b[i]
        raise NotImplementedError

    assert grade("t01.add", add).status == "passed"
    simulator.launch(add, 1, 2, np.ones(3), np.ones(3), out := np.zeros(3))
    assert out.tolist() == [2, 2, 2]


@pytest.mark.parametrize("lesson", WITH_RIGHT_ANSWERS)
def test_every_exercise_has_a_right_answer_of_another_design(lesson):
    assert {f"{lesson}.{name}" for name, _ in other_designs(lesson)} == set(exercises(lesson))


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


def test_instructor_gets_every_exercise_and_error_as_json(tmp_path, capsys):
    cells = [
        "import sys; sys.path += ['..']\nfrom lessons import check",
        "from lessons.solutions.t06 import adamw\ncheck('t06.adamw', adamw)",
        "1 / 0",
        "def merge(tokens, pair):  # and its check cell was deleted\n    return tokens[99]",
    ]
    path = tmp_path / "Zoë's copy (1).ipynb"
    path.write_text(writes(v4.new_notebook(cells=list(map(v4.new_code_cell, cells)))), "utf-8-sig")
    assert main(["check", str(path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["lesson"], report["passed"], report["total"]) == ("t06", 1, 3)
    assert [verdict["status"] for verdict in report["checks"]] == ["passed", "blank", "wrong"]
    assert "The line: return tokens[99]" in report["checks"][2]["message"]
    assert report["errors"] == [{"cell": 3, "error": "ZeroDivisionError: division by zero"}]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read"),
        ("print(1)", "is not a Jupyter notebook"),
        ("[]", "is not a Jupyter notebook"),
        ("{}", "is not a Jupyter notebook"),
        (writes(v4.new_notebook()), "is not a lesson"),
    ],
    ids=["missing", "script", "list", "object", "empty notebook"],
)
def test_check_refuses_what_is_not_a_lesson(tmp_path, capsys, content, words):
    path = tmp_path / "work.ipynb"
    if content:
        path.write_text(content)
    assert main(["check", str(path)]) == 2
    assert words in capsys.readouterr().err


def test_only_an_answer_that_passed_goes_into_the_trainer(monkeypatch):
    monkeypatch.setattr(_checking, "_latest", {})

    def mine(tokens, pair):
        return solution("t06.merge")(tokens, pair)

    check("t06.merge", mine)
    assert yours("t06.merge") is mine
    check("t06.merge", lambda tokens, pair: tokens)
    assert yours("t06.merge") is solution("t06.merge")


def test_interrupted_check_is_reported_and_not_run_again(monkeypatch):
    monkeypatch.setattr(_checking, "_latest", {})
    calls = []

    def merge(tokens, pair):
        if not calls:
            calls.append(tokens)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check("t06.merge", merge)
    assert "endless" in _checking.verdicts("t06", {"merge": merge})[-1].message


def test_show_refuses_source_that_has_moved():
    with pytest.raises(XtrainError, match="does not define Trainer.fly"):
        show("xtrain/trainer.py:Trainer.fly")
    with pytest.raises(XtrainError, match="has no part from 'no such line'"):
        show("xtrain/trainer.py:Trainer.step", start="no such line")


def test_show_finds_a_variable_by_name(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda data, raw: shown.append(data))
    show("xtrain/ops/arithmetic.py:ADD", "xtrain/fusion/patterns.py:PATTERNS")
    plain, annotated = (data["text/markdown"] for data in shown)
    assert "```python\nADD = " in plain and "SUBTRACT" not in plain
    assert "```python\nPATTERNS: " in annotated and annotated.endswith("}\n```")


def test_a_swap_that_nothing_calls_is_an_error():
    engines = ops.rotate
    with swap(ops, "rotate", lambda x, by: x + by):
        assert ops.rotate(1, by=2) == 3
    with pytest.raises(XtrainError, match="nothing called it"), swap(ops, "rotate", print):
        pass
    assert ops.rotate is engines


def test_missing_recording_is_said_and_not_raised(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(experiments, "RESULTS", tmp_path)
    recorded("t01")
    assert "no recorded GPU result" in capsys.readouterr().out
