"""Showing the engine's source, and the experiments' results, in a notebook."""

import ast
import inspect
import textwrap
from typing import Any

import experiments
from lessons._index import ROOT
from xtrain import XtrainError


def show(*targets: Any, start: str = "", stop: str = "") -> None:
    """Show source code: a function, a class, "path/from/root.py" or "that/path.py:Class.method".
    After the colon may also come a variable of the module.

    A path is read and not imported, so device code can be shown on any machine. `start` and `stop`
    cut out a part: from the first line that holds `start`, to just before the next with `stop`.
    """
    from IPython.display import display

    files: dict[str, list[str]] = {}
    for target in targets:
        path, text = _source(target)
        files.setdefault(path, []).append(_cut(text, start, stop, path))
    for path, texts in files.items():
        code = "\n\n\n".join(texts)
        markdown = f"From [`{path}`](../{path}):\n\n```python\n{code}\n```"
        display({"text/markdown": markdown, "text/plain": f"<source from {path}>"}, raw=True)


def _source(target: Any) -> tuple[str, str]:
    if not isinstance(target, str):
        target = inspect.unwrap(target)
        name = "" if inspect.ismodule(target) else target.__qualname__
        parts = inspect.getmodule(target).__name__.split(".")  # type: ignore[union-attr]
        path = "/".join(parts)
        if parts[0] == "xtrain_kernels":
            path = f"kernels/{path}"
        elif parts[0] == "lessons" and parts[1] not in ("trainer", "solutions"):
            path = path.replace("lessons", "lessons/machinery", 1)
        target = f"{path}/__init__.py:{name}" if (ROOT / path).is_dir() else f"{path}.py:{name}"
    path, _, name = target.partition(":")
    text = (ROOT / path).read_text(encoding="utf-8")
    if not name:
        return path, text
    node: Any = ast.parse(text)
    for part in name.split("."):
        if (node := _definition(node, part)) is None:
            raise XtrainError(f"{path} does not define {name}")
    first = min(x.lineno for x in [node, *getattr(node, "decorator_list", [])])
    return path, "\n".join(text.splitlines()[first - 1 : node.end_lineno])


def _definition(scope: Any, name: str) -> Any:
    for node in ast.walk(scope):
        if node is not scope and hasattr(node, "decorator_list") and node.name == name:
            return node
    for node in getattr(scope, "body", []):
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if any(isinstance(target, ast.Name) and target.id == name for target in targets):
            return node
    return None


def _cut(text: str, start: str, stop: str, path: str) -> str:
    lines = text.splitlines()
    try:
        first = next(i for i, line in enumerate(lines) if start in line)
        after = (i for i, line in enumerate(lines) if i > first and stop in line)
        last = next(after) if stop else len(lines)
    except StopIteration:
        raise XtrainError(f"{path} has no part from {start!r} to {stop!r}") from None
    return textwrap.dedent("\n".join(lines[first:last])).strip("\n")


def experiment(name: str) -> None:
    """Run a phase's experiment here, at the size that $XTRAIN_SIZE names, and show it."""
    _present(experiments.run(name))


def recorded(name: str) -> None:
    """Show the full-size results that ship with the course. They name the GPU that made them."""
    if (experiments.RESULTS / f"{name}.json").exists():
        _present(experiments.recorded(name))
    else:
        print(f"There is no recorded GPU result for {name}.")


def _present(results: dict[str, Any]) -> None:
    from IPython.display import display

    print(experiments.summary(results))
    display(experiments.plot(results))
