"""The index, the links that a learner clicks, and the text of the notebooks."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("nbclient", reason="needs the lessons extra")

from nbformat import v4, write

from lessons import _index, _notebooks
from lessons.__main__ import main

PAGES = sorted([*_index.FOLDER.rglob("README.md"), *_index.FOLDER.glob("t??_*.ipynb")])


def markdown(page):
    if page.suffix == ".md":
        return page.read_text(encoding="utf-8")
    texts = []
    for cell in _notebooks.read(page).cells:
        if cell.cell_type == "markdown":
            texts.append(cell.source)
        texts += [x.get("data", {}).get("text/markdown", "") for x in cell.get("outputs", [])]
    return "\n".join(texts)


def links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", markdown(page), flags=re.DOTALL)
    return [link for link in re.findall(r"\]\((.+?)\)", prose) if "://" not in link]


@pytest.fixture
def served(monkeypatch):
    """The options with which the course starts JupyterLab."""
    monkeypatch.setitem(sys.modules, "jupyterlab.labapp", labapp := mock.Mock())
    main(["open"])
    return dict(option.split("=", 1) for option in labapp.LabApp.launch_instance.call_args.args[0])


def test_make_lessons_opens_on_the_rendered_index(served):
    assert "python -m lessons open\n" in (_index.ROOT / "Makefile").read_text(encoding="utf-8")
    first = served["--LabApp.default_url"].removeprefix("/lab/tree/")
    assert Path(served["--ServerApp.root_dir"], first) == _index.INDEX
    settings = Path(served["--LabApp.app_settings_dir"], "overrides.json")
    assert '"markdown": "Markdown Preview"' in settings.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links_lead_to_files_under_the_root_that_is_served(served, page):
    assert links(page)
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve()
        assert target.is_file() and target.is_relative_to(served["--ServerApp.root_dir"]), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", markdown(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], link


def test_index_links_every_notebook():
    linked = [entry.file for entry in _index.entries() if entry.file.endswith(".ipynb")]
    assert sorted(linked) == [_notebooks.notebook_path(x).name for x in _notebooks.SOURCES]


@pytest.mark.parametrize("lesson", _notebooks.SOURCES)
def test_lesson_links_to_the_index_and_its_solutions(lesson):
    assert {"README.md", f"solutions/{lesson}.py"} <= set(links(_notebooks.notebook_path(lesson)))


def test_no_lesson_builds_on_a_later_one():
    rows = re.findall(r"^\| (\d+) \|(.*)", markdown(_index.INDEX), re.MULTILINE)
    earlier = set()
    for number, columns in rows:
        assert set(re.findall(r"\d+", columns.split("|")[3])) <= earlier, number
        earlier.add(number)


def test_new_prose_keeps_the_outputs_and_new_code_is_refused(tmp_path, monkeypatch, capsys):
    built = _notebooks.read(_notebooks.notebook_path("t01"))
    monkeypatch.setattr(_notebooks, "notebook_path", lambda lesson: tmp_path / "t01.ipynb")
    stale = v4.new_notebook(cells=[cell for cell in built.cells if cell.cell_type == "code"])
    write(stale, tmp_path / "t01.ipynb")
    assert main(["build", "t01", "--text"]) == 0
    assert _notebooks.read(tmp_path / "t01.ipynb") == built

    stale.cells[0].source += "\nprint(1)"
    write(stale, tmp_path / "t01.ipynb")
    assert main(["build", "t01", "--text"]) == 2
    assert "code of t01 has changed" in capsys.readouterr().err
