"""The one-file trainer, and the learner's copy of it, of which nothing may ever be lost."""

import ast
import json
import linecache
import subprocess
import sys
import uuid

import numpy as np
import pytest

pytest.importorskip("nbclient", reason="needs the lessons extra")

from nbformat import v4, write

from lessons import (
    _checking,
    _my_trainer,
    _notebooks,
    check,
    column_major,
    copy_weights,
    losses,
    my_trainer,
    tiny_trainer,
    trainer,
    yours,
)  # fmt: skip
from lessons.__main__ import main
from lessons._checking import pieces
from lessons._definitions import definitions
from lessons._my_trainer import REFERENCE, SOLUTIONS
from xtrain import XtrainError

TEXT = "to be, or not to be, that is the question.\n" * 20
TINY = "--layers 1 --heads 2 --width 16 --context 8 --batch 8 --tokens 20 --lr 0.02".split()  # noqa: SIM905
ADD = "def add(a, b):\n    return record(b.data + a.data, [a, b], lambda g: [g, g])  # mine"
ADD_AGAIN = ADD.replace("# mine", "# second try")
BLANK = "def add(a, b):\n    raise NotImplementedError"


@pytest.fixture(autouse=True)
def fresh_session(monkeypatch):
    monkeypatch.setattr(_checking, "_latest", {})


@pytest.fixture
def file(work):
    return work / "my_trainer.py"


@pytest.fixture
def answer(capsys):
    """Run cells as a notebook does, check an exercise, and return what the learner reads."""

    def run(exercise, *cells):
        namespace = {"__name__": "__main__", "np": np}
        for cell in cells:
            name = f"ipykernel_1/{uuid.uuid4()}.py"
            linecache.cache[name] = len(cell), None, cell.splitlines(True), name
            exec(compile(cell, name, "exec"), namespace)
        check(exercise, namespace[exercise[4:]])
        return " ".join(capsys.readouterr().out.split())

    return run


def command(file, *arguments):
    """Isolated, so that it finds neither the course nor xtrain by way of the tests' path."""
    line = [sys.executable, "-I", "-X", "utf8", file, *TINY, *arguments]
    return subprocess.run(line, capture_output=True, encoding="utf-8", check=False)


def test_it_imports_only_numpy_and_pythons_own():
    nodes = list(ast.walk(ast.parse(REFERENCE)))
    names = [x.module for x in nodes if isinstance(x, ast.ImportFrom)]
    names += [alias.name for x in nodes if isinstance(x, ast.Import) for alias in x.names]
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"numpy"}


def test_every_definition_but_the_command_line_is_an_exercise():
    defined = {x.name for x in ast.parse(REFERENCE).body if hasattr(x, "name")}
    assert defined - set(pieces().values()) == {"command_line"}
    for exercise, name in pieces().items():
        assert _checking.solution(exercise) is getattr(trainer, name)


def test_it_has_xtrains_losses_from_the_same_weights_and_batches():
    # At the default rate. Three times that magnifies rounding a thousandfold within these steps.
    rates = "optim.lr=0.001", "optim.min_lr=0.0001", "optim.warmup=3", "train.steps=60"
    theirs = tiny_trainer("model.layers=2", "model.heads=4", *rates)
    model = trainer.GPT(theirs.corpus.tokenizer.vocab_size, 16, 32, 4, 2, np.random.default_rng(0))
    copy_weights(theirs.model, model)
    inputs, targets = theirs.corpus.val.windows(16, 2048)
    val_ids = np.append(inputs, targets[-1, -1])
    found = trainer.train(
        model, lambda step: theirs.corpus.train.batch(0, step, 8, 16), val_ids, 60, 0.001
    )
    np.testing.assert_allclose(found, losses(theirs, 60), atol=1e-5)
    assert found[-1] < found[0] - 1
    assert trainer.evaluate(model, val_ids) == pytest.approx(
        theirs.evaluate()["val_loss"], abs=1e-4
    )


def test_the_command_learns_and_reads_a_file_however_it_was_saved(tmp_path):
    (plain := tmp_path / "plain.txt").write_bytes(TEXT.encode())
    (windows := tmp_path / "Zoë's.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    options = "--steps", "400", "--prompt", "that is", "--temperature", "0"
    printed = command(trainer.__file__, plain, *options).stdout
    assert "that is the question.\nto be" in printed
    assert command(trainer.__file__, windows, *options).stdout == printed


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (None, [], "cannot read"),
        (TEXT.encode("utf-16"), [], "cannot read"),
        (b"short", [], "too short"),
        (TEXT.encode(), ["--prompt", "Z"], "not in the text"),
        (TEXT.encode(), ["--heads", "3"], "a multiple of --heads"),
    ],
    ids=["missing", "utf-16", "short", "prompt", "heads"],
)
def test_the_command_names_bad_input(tmp_path, monkeypatch, capsys, content, options, words):
    if content:
        (tmp_path / "text").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["trainer.py", str(tmp_path / "text"), *options])
    with pytest.raises(SystemExit):
        trainer.command_line()
    assert words in capsys.readouterr().err


def test_the_corpus_is_fetched_once(tmp_path, monkeypatch):
    (source := tmp_path / "source").write_text(TEXT)
    monkeypatch.setattr(trainer, "SHAKESPEARE", source.as_uri())
    monkeypatch.setattr(trainer, "__file__", str(tmp_path / "trainer.py"))
    monkeypatch.setattr(sys, "argv", ["trainer.py"])
    assert trainer.command_line()[0] == TEXT
    source.unlink()
    assert trainer.command_line()[0] == TEXT


def test_a_whole_course_of_answers_makes_a_program(answer, file, tmp_path, capsys):
    for exercise, name in pieces().items():
        said = answer(exercise, f"# my own\n{SOLUTIONS[name].text}")
        assert said == f"✓ {name} passes. It is now in my_trainer.py."
    text = file.read_text(encoding="utf-8").replace("# my own\n", "")
    assert text[text.index("import argparse") :] == REFERENCE[REFERENCE.index("import argparse") :]
    my_trainer()
    assert f"{len(pieces())} are yours" in capsys.readouterr().out
    (tmp_path / "text").write_text(TEXT)
    assert "validation loss" in command(file, tmp_path / "text", "--steps", "2").stdout


def test_the_file_gives_away_no_later_piece_and_fills_in_a_skipped_lesson(answer, file):
    answer("t04.add", ADD)
    assert {"add", "backward"} <= (names := definitions(file.read_text()).keys())
    assert "mul" not in names
    answer("t06.schedule", SOLUTIONS["schedule"].text)
    assert {"GPT", "adamw"} <= definitions(file.read_text()).keys()
    assert ADD in file.read_text()


@pytest.mark.parametrize("later", [BLANK, ADD.replace("[g, g]", "[g, -g]")], ids=["blank", "wrong"])
def test_a_later_failure_leaves_the_earlier_answer(answer, file, later):
    answer("t04.add", ADD)
    before = file.read_bytes()
    assert "keeps your earlier answer" in answer("t04.add", later)
    assert file.read_bytes() == before


def test_a_new_answer_replaces_the_old_which_is_kept(answer, file):
    for cell in BLANK, ADD, ADD, ADD_AGAIN:
        answer("t04.add", cell)
    assert ADD_AGAIN in file.read_text() and ADD not in file.read_text()
    assert _my_trainer.answers("t04.add") == [f"{ADD}\n", f"{ADD_AGAIN}\n"]


@pytest.mark.parametrize("first", [ADD, BLANK], ids=["own answer", "stand-in"])
def test_an_edit_in_the_file_is_never_overwritten(answer, file, first):
    answer("t04.add", first)
    edited = file.read_text() + "    # Zoë's note\n\n\ndef extra():\n    pass\n"
    file.write_text(edited, "utf-8-sig", newline="\r\n")
    before = file.read_bytes()
    for cell in ADD, ADD_AGAIN:
        assert "a different add of your own, which stays" in answer("t04.add", cell)
        assert file.read_bytes() == before
    answer("t04.mul", f"# mine\n{SOLUTIONS['mul'].text}")
    assert all(x in file.read_text("utf-8") for x in ["Zoë's note", "def extra", "# mine\ndef mul"])


def test_a_file_that_is_half_edited_is_left_alone(answer, file):
    file.write_text("def add(a, b:\n")
    said = answer("t04.add", ADD)
    assert "add passes" in said and "was not changed" in said
    assert file.read_text() == "def add(a, b:\n"
    assert _my_trainer.answers("t04.add") == [f"{ADD}\n"]
    with pytest.raises(XtrainError, match="line 1"):
        my_trainer()


def test_a_fault_in_another_piece_is_not_blamed_on_this_one(answer, file):
    answer("t04.add", BLANK)
    file.write_text(file.read_text().replace("tape.pop()", "tape.pop(0)"))
    assert "add passes. But look at the rest" in answer("t04.add", ADD)


def test_helpers_constants_and_imports_come_along(answer):
    earlier = "from math import cos\nimport functools as f\nHALF = 0.5\ndef wave(x): return cos(x)"
    cell = """TURN = np.float64(np.pi)
unrelated = print
@f.cache
def schedule(step, peak, floor, warmup, total):
    x = min((step - warmup) / (total - warmup), 1)
    falling = floor + (peak - floor) * HALF * (1 + wave(TURN * x))
    return peak * (step + 1) / (warmup + 1) if x < 0 else falling"""
    assert "It is now in" in answer("t06.schedule", earlier, cell)
    module = my_trainer()
    assert module.schedule(5, 1, 0, 0, 10) == pytest.approx(0.5) and module.HALF == 0.5
    assert not hasattr(module, "unrelated")


def test_a_piece_may_be_timed_use_other_cells_and_keep_its_stubs_raise(work):
    cells = [
        "import sys; sys.path += ['..']\nimport numpy as np\nfrom lessons import check, my_trainer",
        "AXES = (-1, -2)\nONE = np.float32(1)",
        "%%time\ndef add(a, b):\n    return record(ONE * a.data + b.data, [a, b], lambda g: [g,g])",
        SOLUTIONS["matmul"].text.replace("-1, -2", "*AXES"),
        SOLUTIONS["backward"].text + "\n    raise NotImplementedError  # about eight lines",
        "check('t04.add', add)\ncheck('t04.matmul', matmul)\ncheck('t04.backward', backward)",
    ]
    report = _notebooks.examine(v4.new_notebook(cells=list(map(v4.new_code_cell, cells))))
    passed = [x["exercise"] for x in report["checks"] if x["status"] == "passed"]
    assert passed == ["t04.backward", "t04.add", "t04.matmul"]
    text = (work / "my_trainer.py").read_text(encoding="utf-8")
    assert "AXES = (-1, -2)" in text and "ONE = np.float32(1)" in text and "raise" not in text


def test_a_piece_cannot_borrow_from_the_engine(answer, file):
    cell = "def probabilities(x):\n    return xtrain.ops.softmax(xtrain.tensor(x)).numpy()"
    assert "not right yet. It uses xtrain" in answer("t05.probabilities", "import xtrain", cell)
    assert "xtrain" not in definitions(file.read_text())


def test_a_crash_names_the_learners_own_line(answer):
    said = answer("t05.softmax", "def softmax(x):\n    return reshape(x, (99,))")
    assert "The line: return reshape(x, (99,))" in said


def test_an_answer_whose_helper_has_a_pieces_name_still_passes(answer):
    cell = """def softmax(x):
    return x - np.logaddexp.reduce(x, 1, keepdims=True)  # its logarithm
def cross_entropy(logits, targets):
    return -softmax(logits)[range(len(targets)), targets].mean()"""
    assert "passes. But it cannot go into" in answer("t05.cross_entropy", cell)


def test_the_kernel_of_lesson_3_is_there_in_a_later_session(answer, monkeypatch, capsys):
    solved = definitions((_notebooks.FOLDER / "solutions/t03.py").read_text(encoding="utf-8"))
    cell = f"TILE = 4\n{solved['tiled'].text}"
    assert "passes" in answer("t03.tiled", "from numba import cuda", cell)
    monkeypatch.setattr(_checking, "_latest", {})
    kernel = yours("t03.tiled")
    assert "Running your tiled" in capsys.readouterr().out
    assert kernel is not _checking.solution("t03.tiled")
    assert _checking.grade("t03.tiled", kernel).status == "passed"


def test_check_and_build_leave_the_learners_folder_alone(work, tmp_path, monkeypatch, capsys):
    cells = [
        "import sys; sys.path += ['..']\nimport numpy as np\nfrom lessons import check, my_trainer",
        SOLUTIONS["Tensor"].text,  # a class, in a real kernel
        "check('t04.Tensor', Tensor)",
        ADD,  # and its check cell was deleted
    ]
    notebook = v4.new_notebook(cells=list(map(v4.new_code_cell, cells)))
    write(notebook, path := work / "copy.ipynb")
    (work / "my_trainer.py").write_text("# mine\n")
    main(["check", str(path), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["total"]) == (2, len(_checking.exercises("t04")))

    monkeypatch.setattr(_notebooks, "from_source", lambda lesson: notebook)
    monkeypatch.setattr(_notebooks, "notebook_path", lambda lesson: tmp_path / "built.ipynb")
    assert main(["build", "t04"]) == 0
    assert sorted(x.name for x in work.iterdir()) == ["copy.ipynb", "my_trainer.py"]
    assert (work / "my_trainer.py").read_text() == "# mine\n"


@pytest.mark.parametrize(
    ("lesson", "names"),
    [
        ("t04", ["unbroadcast", "matmul_backward", "Gate"]),
        ("t05", ["cross_entropy", "attend", "layer"]),
        ("t06", ["adamw", "schedule", "merge"]),
        ("t07", ["multiply", "describe"]),
    ],
)
def test_a_notebook_without_the_trainer_is_graded_on_its_own_exercises(lesson, names):
    namespace = {name: _checking.solution(f"{lesson}.{name}") for name in names}
    found = [(x.exercise[4:], x.status) for x in _checking.verdicts(lesson, namespace)]
    assert found == [(name, "passed") for name in names]


def test_a_copy_of_lesson_6_without_epochs_is_graded_without_them(monkeypatch):
    monkeypatch.setattr(_checking, "_attempt", lambda exercise, answer: (exercise, None))
    earlier = [x for x in _checking.exercises("t06") if x not in ("t06.epoch", "t06.rows_at")]
    namespace = dict.fromkeys(["my_trainer", *(exercise[4:] for exercise in earlier)])
    assert "t06.batch" in earlier and _checking.verdicts("t06", namespace) == earlier


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_cublas_does_what_its_stand_in_does(cuda, trans_a, trans_b):
    from lessons import cublas

    a, b, c = np.random.default_rng(0).standard_normal((3, 30), np.float32)
    found, expected = c.copy(), c.copy()
    cublas.gemm(2, 3, 4, a, 5, b, 6, found, 7, trans_a, trans_b)
    column_major.gemm(2, 3, 4, a, 5, b, 6, expected, 7, trans_a, trans_b)
    np.testing.assert_allclose(found, expected, atol=1e-5)
