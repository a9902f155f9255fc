"""Python source as a list of named definitions, and the source of an answer that a notebook ran."""

import ast
import contextlib
import functools
import inspect
import linecache
import symtable
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from lessons._functions import unwrapped, without_leftover_raises
from lessons.judge import require

_PACKAGES = {*sys.stdlib_module_names, "numpy", "numba"}  # numba for lesson 3's kernel


class Definition(NamedTuple):
    start: int  # its first line, counted from 0, and the one after its last
    stop: int
    text: str


@functools.lru_cache(16)
def definitions(source: str) -> dict[str, Definition]:
    """The top-level statements by the names that they bind, each with its own comments."""
    lines, found = source.split("\n"), {}
    for node in ast.parse(source).body:
        start = min(x.lineno for x in [node, *getattr(node, "decorator_list", [])]) - 1
        stop = node.end_lineno or 0
        while start and lines[start - 1].startswith("#"):
            start -= 1
        for number, line in enumerate(lines[stop:], stop):  # comments that end its body
            if line[:1].strip():
                break
            stop = number + 1 if line.strip() else stop
        for name in _bound(node):
            found[name] = Definition(start, stop, "\n".join(lines[start:stop]))
    return found


def _bound(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
        return ["__main__"]
    names = (x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
    return [x.id for x in names] if isinstance(node, ast.Assign | ast.AnnAssign) else []


def source_of(answer: Any, name: str, provided: Collection[str] = ()) -> str | None:
    """The definition of `answer`, after those of the helpers, constants and imports that it uses
    and that are not `provided`. None if it was not written as `def name` or `class name`."""
    texts, seen = [], {name, *provided}

    def add(text: str, cell: dict[str, Definition], namespace: dict[str, Any]) -> None:
        for used in _globals(symtable.symtable(text, name, "exec")):
            if used not in seen and used in namespace:
                seen.add(used)
                if used in cell:
                    add(cell[used].text, cell, namespace)
                elif home := _home(namespace[used], used, namespace):
                    add(home[used].text, home, namespace)
                elif line := _restated(used, namespace[used]):
                    texts.append(line)
                elif home := _latest_cell(used, namespace):
                    add(home[used].text, home, namespace)
        texts.append(text)

    namespace = next((function.__globals__ for function in _functions(answer)), {})
    if not (cell := _home(answer, name, namespace)):
        return None
    add(cell[name].text, cell, namespace)
    source = without_leftover_raises("\n\n\n".join(dict.fromkeys(texts)) + "\n")
    for package in _imported(source):
        require(package in _PACKAGES, f"It uses {package}, and your trainer has only NumPy.")
    return source


def _functions(value: Any) -> list[Any]:
    members = vars(value).values() if inspect.isclass(value) else [value]
    return list(filter(inspect.isfunction, map(inspect.unwrap, map(unwrapped, members))))


def _home(value: Any, name: str, namespace: dict[str, Any]) -> dict[str, Definition] | None:
    """The definitions of the cell in which a function or a class was written."""
    for function in _functions(value):
        if function.__globals__ is namespace and getattr(value, "__qualname__", "") == name:
            cell = definitions("".join(linecache.getlines(function.__code__.co_filename)))
            return cell if name in cell else _latest_cell(name, namespace)
    return None


def _latest_cell(name: str, namespace: dict[str, Any]) -> dict[str, Definition] | None:
    """The definitions of the last cell that bound `name`. IPython keeps every cell in `In`."""
    for text in reversed(namespace.get("In", [])):
        with contextlib.suppress(SyntaxError):
            if name in (cell := definitions(_under_magic(text))):
                return cell
    return None


def _under_magic(text: str) -> str:
    """A cell under a line such as %%time is kept as a call, with the code as its last argument."""
    while text.startswith("get_ipython().run_cell_magic("):
        text = ast.literal_eval(ast.parse(text).body[0].value.args[-1])
    return text


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (x.get_name() for x in table.get_symbols() if x.is_global() and x.is_referenced())
    for child in table.get_children():
        yield from _globals(child)


def _restated(name: str, value: Any) -> str | None:
    """A line that binds `name` to what some other cell bound it to."""
    if inspect.ismodule(value):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    with contextlib.suppress(ValueError, SyntaxError):  # numbers and strings, and tuples of them
        ast.literal_eval(repr(value))
        return f"{name} = {value!r}"
    module = getattr(value, "__module__", None) or "numpy"  # whose ufuncs may name none
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        return f"from {module} import {name}"
    return None


def _imported(source: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]
