"""Looking into a function that a learner wrote: its source, and the helpers that it calls."""

import ast
import contextlib
import dis
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType


def unwrapped(value: object) -> object:
    """The Python function under a `@cuda.jit`. Anything else as it is."""
    return getattr(value, "py_func", value)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def names_used(function: FunctionType) -> dict[str, object]:
    """The globals and the enclosing variables that a function reads."""
    found = {}
    for code in _codes(function.__code__):
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                found[step.argval] = function.__globals__[step.argval]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return found | {name: cell.cell_contents for name, cell in cells}


def with_helpers(answer: object) -> list[FunctionType]:
    """A function, or a class's methods, and what they call that is not a library's."""
    found, waiting = [], [*vars(answer).values()] if isinstance(answer, type) else [answer]
    while waiting:
        function = unwrapped(waiting.pop(0))
        if not isinstance(function, FunctionType) or function in found:
            continue
        if not (function.__module__ or "").startswith(("lessons.simulator", "num", "xtrain")):
            found.append(function)
            waiting += names_used(function).values()
    return found


def _file_of(function: FunctionType) -> ast.Module:
    return ast.parse("".join(linecache.getlines(function.__code__.co_filename)))


def tree_of(function: FunctionType) -> ast.FunctionDef | None:
    """None if Python has not kept its source."""
    for node in ast.walk(_file_of(function)):
        if isinstance(node, ast.FunctionDef) and node.name == function.__code__.co_name:
            first = min(x.lineno for x in [node, *node.decorator_list])
            if first == function.__code__.co_firstlineno:
                return node
    return None


def leftover_raises(tree: ast.AST) -> list[ast.Raise]:
    """Each stub's `raise NotImplementedError` that still stands below some code."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            code = node.body[1:] if ast.get_docstring(node) else node.body
            if len(code) > 1 and ast.unparse(code[-1]) == "raise NotImplementedError":
                found.append(code[-1])
    return found


def without_leftover_raises(source: str) -> str:
    numbers = {node.lineno for node in leftover_raises(ast.parse(source))}
    lines = enumerate(source.splitlines(keepends=True), 1)
    return "".join(line for number, line in lines if number not in numbers)


def remove_leftover_raises(answer: object, undo: contextlib.ExitStack) -> bool:
    """Take them out of the answer itself, until `undo` closes. Returns whether there were any."""
    removed = False
    for function in with_helpers(answer):
        old, file = function.__code__, _file_of(function)
        leftovers = leftover_raises(file)
        for node in ast.walk(file):
            if isinstance(node, ast.FunctionDef) and node.body[-1] in leftovers:
                node.body.pop()
        for new in _codes(compile(file, old.co_filename, "exec")) if leftovers else ():
            if (new.co_qualname, new.co_firstlineno) == (old.co_qualname, old.co_firstlineno):
                undo.callback(setattr, function, "__code__", old)
                function.__code__, removed = new, True
    return removed
