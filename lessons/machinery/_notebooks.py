"""From a lesson's source to its notebook, and running a notebook without a browser."""

import base64
import io
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from PIL import Image
from traitlets.config import Config

from lessons._index import FOLDER, navigation
from xtrain import XtrainError

SOURCES = {path.stem[:3]: path for path in sorted(FOLDER.glob("machinery/source/t??_*.py"))}
_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
_REPORT = """
import json as _json, lessons._checking as _checking
print(_json.dumps([each._asdict() for each in _checking.verdicts({!r}, globals())]))
"""


def notebook_path(lesson: str) -> Path:
    return FOLDER / f"{SOURCES[lesson].stem}.ipynb"


def from_source(lesson: str) -> Any:
    """The lesson's cells, with no outputs."""
    import jupytext  # only authors need it

    if lesson not in SOURCES:
        raise XtrainError(f"there is no lesson {lesson!r}: expected one of {', '.join(SOURCES)}")
    notebook = jupytext.read(SOURCES[lesson], fmt="py:percent")
    notebook.metadata = nbformat.from_dict(_METADATA)
    links = navigation(lesson)
    notebook.cells[0].source = f"{links}\n\n{notebook.cells[0].source}"
    notebook.cells.append(nbformat.v4.new_markdown_cell(links))
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"{lesson}-{number}", {}  # random ids would change every build
    return notebook


def _execute(notebook: Any, size: str, folder: Path, **options: Any) -> None:
    options |= {"kernel_name": "python3", "record_timing": False, "coalesce_streams": True}
    with tempfile.TemporaryDirectory() as private:
        # Talk to the kernel through files where that is possible: no port to share or to clash on.
        link = {"transport": "ipc", "ip": f"{private}/kernel"} if os.name == "posix" else {}
        client = NotebookClient(notebook, config=Config(KernelManager=link), **options)
        client.execute(cwd=str(folder), env=os.environ | {"XTRAIN_SIZE": size})


def build(lesson: str, size: str) -> Path:
    notebook = from_source(lesson)
    try:
        _execute(notebook, size, FOLDER)
    except CellExecutionError as error:
        raise XtrainError(f"{lesson} failed. {_plain(str(error))}") from None
    notebook.metadata = nbformat.from_dict(_METADATA)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = _shrunk(output.data["image/png"])
    if found := blemishes(notebook):
        raise XtrainError(f"{lesson} was not written. {found[0]}")
    nbformat.write(notebook, path := notebook_path(lesson))
    return path


def refresh_text(lesson: str) -> Path:
    """Give a notebook its source's prose and keep its outputs, which needs the same code."""
    notebook, path = from_source(lesson), notebook_path(lesson)
    new, old = _code_cells(notebook), _code_cells(read(path))
    if [cell.source for cell in new] != [cell.source for cell in old]:
        raise XtrainError(f"the code of {lesson} has changed, so build it without --text")
    for cell, built in zip(new, old, strict=True):
        cell.outputs, cell.execution_count = built.outputs, built.execution_count
    nbformat.write(notebook, path)
    return path


def _code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def _shrunk(encoded: str) -> str:
    """Diagrams have few colours, and a palette takes a third of the bytes."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    image = image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    image.save(file := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def blemishes(notebook: Any) -> list[str]:
    """Outputs that should not be published: errors, warnings, and paths of this machine."""
    places = [f"{place}{os.sep}" for place in (FOLDER.parent, Path.home(), tempfile.gettempdir())]
    found = []
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            texts = [v for k, v in output.get("data", {}).items() if k.startswith("text/")]
            text = "".join([output.get("text", ""), output.get("evalue", ""), *texts])
            if output.output_type == "error" or output.get("name") == "stderr":
                found.append(f"Cell {cell.id} gave a warning or an error: {text}")
            elif any(re.search(rf"(?<![\w.]){re.escape(place)}", text) for place in places):
                found.append(f"Cell {cell.id} printed a path of this machine: {text}")
    return found


def _plain(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def read(path: Path) -> Any:
    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except OSError as error:
        raise XtrainError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, AttributeError, nbformat.ValidationError):
        raise XtrainError(f"{path} is not a Jupyter notebook (.ipynb)") from None


def examine(notebook: Any, timeout: int = 120, folder: Path = FOLDER) -> dict[str, Any]:
    """Run every cell, whatever fails, and report each exercise and each cell that raised."""
    code = "\n".join(cell.source for cell in _code_cells(notebook))
    named = re.search(r"""check\(\s*["'](t\d\d)\.""", code)
    if not named or named[1] not in SOURCES:
        raise XtrainError(
            'this notebook is not a lesson: it has no cell like check("t01.add", add)'
        )
    notebook.cells.append(last := nbformat.v4.new_code_cell(_REPORT.format(named[1])))
    try:
        _execute(
            notebook, "smoke", folder, allow_errors=True, timeout=timeout, interrupt_on_timeout=True
        )
    except DeadKernelError:
        raise XtrainError("Python crashed or exited while it ran this notebook") from None
    errors = [
        {"cell": number, "error": _error(output, timeout)}
        for number, cell in enumerate(notebook.cells, 1)
        for output in cell.get("outputs", [])
        if output.output_type == "error"
    ]
    printed = [output.text for output in last.outputs if output.get("name") == "stdout"]
    if errors and errors[-1]["cell"] == len(notebook.cells):
        raise XtrainError(f"the checks did not finish: {errors[-1]['error']}")
    checks = json.loads(printed[-1].splitlines()[-1])
    passed = sum(check["status"] == "passed" for check in checks)
    counts = {"lesson": named[1], "passed": passed, "total": len(checks)}
    return counts | {"checks": checks, "errors": errors}


def _error(output: Any, timeout: int) -> str:
    if output.ename == "KeyboardInterrupt":
        return f"stopped after {timeout} s"
    return _plain(f"{output.ename}: {output.evalue}")
