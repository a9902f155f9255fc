"""The examples in the docs, run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import xtrain
from tests.support.runs import manual_blocks


def test_the_api_page(tmp_path, monkeypatch):
    """Its examples hold their own assertions, and use a GPU if there is one."""
    program = tmp_path / "page.py"
    program.write_text("\n".join(code for _, code in manual_blocks("api.md")), "utf-8")
    monkeypatch.chdir(tmp_path)
    with xtrain.use(device="cpu"):
        exec(compile(program.read_text("utf-8"), program, "exec"), names := {})
    assert names["mine"].steps == 70
    assert (tmp_path / "count-model" / "config.json").is_file()


@pytest.mark.gpu
def test_the_api_page_on_a_gpu(tmp_path, monkeypatch):
    test_the_api_page(tmp_path, monkeypatch)


@pytest.mark.slow
def test_the_worked_page(tmp_path):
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
    *_, in_transformers, in_xtrain, tuning = outputs
    assert in_transformers == in_xtrain + "\n"
    original, tuned = map(float, re.findall(r"^loss +(\S+)", tuning, re.MULTILINE))
    assert tuned < original
