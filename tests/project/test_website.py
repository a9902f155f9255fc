"""`make site`, on a project of three pages. CI builds the real one."""

import json
import subprocess

import pytest

from tests.support.runs import ROOT

pytestmark = pytest.mark.slow  # it installs the generator

PRINTED = {"output_type": "stream", "name": "stdout", "text": ["a stored output\n"]}
CELLS = [
    {"cell_type": "markdown", "source": ["# One\n\n$x^2$ is in [a file](../code.py)."]},
    {"cell_type": "code", "source": ["kernel[grid](x)"], "outputs": [PRINTED]},
]


def build(root, link):
    (root / "lessons").mkdir()
    (root / "README.md").write_text(f"# Home\n\n[The course](lessons/README.md), [it]({link})\n")
    index = "# Course\n\n### Part I\n\n| | Lesson |\n|---|---|\n| 1 | [First](one.ipynb) |\n"
    (root / "lessons/README.md").write_text(index)
    (root / "lessons/one.ipynb").write_text(json.dumps({"cells": CELLS}))
    (root / "code.py").write_text("answer = 42\n")
    subprocess.run(["make", ".venv-site/ready"], cwd=ROOT, check=True)
    program = "import sys, pathlib; from docs.tools.website import build\n"
    program += "root = pathlib.Path(sys.argv[1]); build(root, root / 'site')"
    command = [ROOT / ".venv-site/bin/python", "-c", program, root.resolve()]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")


def test_a_notebook_is_shown_with_its_outputs_and_the_source_that_it_links_to(tmp_path):
    done = build(tmp_path, "lessons/one.ipynb#one")
    assert done.returncode == 0, done.stderr
    lesson = (tmp_path / "site/lessons/one.html").read_text("utf-8")
    assert all(x in lesson for x in ("a stored output", "<msup>", "../code.py.html", "1. First"))
    assert "answer" in (tmp_path / "site/code.py.html").read_text("utf-8")
    assert "a stored output" in (tmp_path / "site/search.json").read_text("utf-8")


@pytest.mark.parametrize(
    ("link", "message"),
    [("gone.md", "broken link to gone.md"), ("lessons/README.md#gone", "anchor does not exist")],
)
def test_a_broken_link_fails_the_build(tmp_path, link, message):
    done = build(tmp_path, link)
    assert done.returncode == 1 and message in done.stdout + done.stderr
    assert not (tmp_path / "site").exists()
