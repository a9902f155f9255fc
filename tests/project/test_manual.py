"""The examples in the docs, run as they are written."""

import glob
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import xtrain
from docs.tools import reference
from tests.support.runs import ROOT, TEXT, bits, lines, manual_blocks
from xtrain import cli
from xtrain.config import config_from_dict
from xtrain.train import train

PAGES = sorted(path.name for path in (ROOT / "docs").glob("*.md"))
TINY = "data.path=text.txt data.tokenizer=byte model.layers=1 model.width=16 model.context=32 "
TINY += "train.sample_tokens=2 compute.device=cpu"
# The shell spells out each xtrain command, as words that end in a tab, and runs no other program.
SHELL = """set -f
xtrain() { printf '%s\\t' "$@"; echo; }
pip() { :; }; python() { :; }; mpiexec() { :; }
"""


@pytest.fixture
def follow(on_cpu, monkeypatch, capsys):
    """Does what a page says, in order, and returns its Python variables and its commands' output.

    A block with a title is saved as that file. Training is made tiny.
    """

    def follow(page):
        text = (ROOT / "docs" / page).read_text("utf-8")
        blocks = re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', text, re.M | re.S)
        variables = {}
        with xtrain.use(device="cpu"):
            for number, (language, title, code) in enumerate(blocks):
                if title:
                    Path(title).write_text(code, "utf-8")
                elif language == "python":
                    Path(file := f"block{number}.py").write_text(code, "utf-8")
                    exec(compile(code, os.path.abspath(file), "exec"), variables)
                elif language == "sh":
                    for words in commands_in(code):
                        monkeypatch.setattr(sys, "argv", ["xtrain", *words])
                        with xtrain.use(device="cpu"):
                            cli.main()
        return variables, capsys.readouterr().out

    return follow


def commands_in(script):
    if not shutil.which("sh"):
        pytest.skip("the manual's commands are written for sh")
    for line in subprocess.check_output(["sh", "-ec", SHELL + script], text=True).splitlines():
        line = re.sub(r"steps=(\d+)", lambda steps: f"steps={int(steps[1]) // 200 + 2}", line)
        line = re.sub(r"minutes=\d+", "minutes=0.05", line)
        words = [x for word in line.split("\t")[:-1] for x in sorted(glob.glob(word)) or [word]]
        if words[0] == "train" and not Path(words[1]).is_dir():
            words[2:2] = TINY.split() + ["train.steps=4"] * ("minutes" not in line)
        if words != ["info"]:  # which has tests of its own, and takes seconds
            yield words


def test_the_generated_pages_are_current():
    for path, text in reference.pages().items():
        assert path.read_text("utf-8") == text, "run `make reference`"


def test_every_page_that_the_code_names_exists():
    sources = [path for name in ("xtrain", "experiments") for path in (ROOT / name).rglob("*.py")]
    text = "".join(path.read_text("utf-8") for path in sources)
    assert set(re.findall(r"docs/([\w-]+\.md)", text)) <= set(PAGES)


@pytest.mark.parametrize("page", PAGES)
def test_every_config_on_a_page_is_valid(page):
    for language, code in manual_blocks(page):
        if language == "toml":
            assert config_from_dict(tomllib.loads(code)) != xtrain.Config()


def test_the_page_on_getting_started(follow):
    follow("getting-started.md")
    assert len(list(Path("runs").glob("*/best.safetensors"))) == 2


def test_the_page_on_tensors(follow):
    variables, _ = follow("api.md")  # the examples hold their own assertions
    assert "Softplus" in variables


def test_the_page_on_changing_the_model(follow):
    _, output = follow("change-the-model.md")
    runs = [f"runs/{model}-{seed}" for model in ("base", "sandwich") for seed in (1, 2, 3)]
    assert len({lines(run)[-1]["val_loss"] for run in runs}) == 6
    assert "model.blocks.0.after_mlp.weight" in bits("runs/sandwich-3")
    assert "model.family" in output and "model.head.weight" in bits("runs/tiny")


def test_the_page_on_changing_the_training(follow):
    variables, _ = follow("change-the-training.md")
    assert variables["lion"].steps == 70
    assert Path("count-model/config.json").is_file()


@pytest.mark.gpu
@pytest.mark.parametrize("page", ["api.md", "change-the-training.md"])
def test_a_page_of_python_on_a_gpu(page, follow):
    follow(page)  # both take the device "auto"


def test_the_page_on_sampling(follow):
    Path("unseen.txt").write_text(TEXT[:300], "utf-8")
    train("tiny.toml", "run.dir=runs/notes", *TINY.split(), "train.steps=2")
    variables, output = follow("sampling.md")
    assert "bits_per_byte" in output and "accuracy_norm" in output
    assert variables["text"].startswith("Good morning.\n")


@pytest.mark.slow
def test_the_pages_on_runs_formats_and_speed(follow):
    Path("text.txt").write_text(TEXT * 2, "utf-8")  # for the longer context
    _, output = follow("runs.md")
    assert "model.width" in output and Path("compare.png").is_file()
    variables, _ = follow("formats.md")
    assert variables["weights"]["model.token_embedding.weight"].shape[1] == 16
    assert "TFLOP/s" in follow("speed.md")[1]


@pytest.mark.slow
def test_the_page_on_your_own_text(tmp_path):
    """The notes are Python's own help topics."""
    texts = [text for _, text in sorted(topics.items()) if 1500 < len(text) < 6000]
    (tmp_path / "notes").mkdir()
    (tmp_path / "unseen.txt").write_text(texts.pop(), "utf-8")
    for number, text in enumerate(texts):
        (tmp_path / "notes" / f"{number}.txt").write_text(text, "utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    outputs = []
    for language, code in manual_blocks("your-own-text.md"):
        if language == "toml":
            if "[model]" in code:
                (tmp_path / "notes.toml").write_text(code, "utf-8")
            continue
        shell = ["sh", "-ec"] if language == "sh" else [sys.executable, "-c"]
        done = subprocess.run(
            [*shell, code],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == 0, done.stderr
        outputs.append(done.stdout)
        print(code, done.stdout, done.stderr, sep="\n")
    *_, in_transformers, in_xtrain, tuning, _ = outputs
    assert in_transformers == in_xtrain + "\n"
    original, tuned = map(float, re.findall(r"^loss +(\S+)", tuning, re.MULTILINE))
    assert tuned < original
