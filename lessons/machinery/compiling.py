"""Would a GPU take this kernel? The simulator runs any Python, and the compiler only some.

Where the CUDA compiler is installed, it decides. The rules that the lessons state explain its
refusals, and decide where it is not installed.
"""

import ast
import functools
import importlib.util
import linecache
import re
import warnings
from collections.abc import Iterator, Sequence
from types import CellType, FunctionType

import numpy as np
from numba import cuda

from lessons._functions import names_used, tree_of, unwrapped, with_helpers
from lessons.judge import Launch, Wrong
from lessons.simulator import notation
from lessons.simulator.threads import quoted

ROWS = "a kernel works on one number at a time, and not on whole rows. Write a loop"
NUMPY = "a kernel cannot call NumPy's functions. Use loops, `math`, `min` and `max`"
LISTS = "a kernel cannot build a list, a dictionary or a generator. Write a loop over a `range`"
HELPER = "a function that a kernel calls must be marked `@cuda.jit(device=True)`"
SHAPE = "an array's shape must be numbers, or names from outside the kernel, with no arithmetic"
INLINE = "lists, `join` and parts of a Vec work only in an `@inline` helper"
OUTSIDE = "an `@inline` helper cannot use `cuda`. Hand it what it needs as an argument"
_BUILDERS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.List, ast.Set, ast.Dict


def require_compilable(launches: Sequence[Launch]) -> None:
    """Raise `Wrong` unless a GPU could run the kernel of the first launch, which is the answer."""
    kernel, args, _ = launches[0]
    broken = list(_broken_rules(kernel))
    if not _in_notation(kernel):  # whose `load` and `store` move rows on purpose
        lines = [x.counts.whole_rows for x in launches if x.kernel is kernel]
        broken += [(line, ROWS) for line in lines if line]
    reasons = [f"At {line}: {rule}." for line, rule in broken[:1]]
    if has_compiler():
        refusal = _refusal(kernel, args)
        reasons = (reasons or [f"It says: {refusal}"]) if refusal else []
    if reasons:
        raise Wrong(f"The values are right, but the CUDA compiler refuses it.\n{reasons[0]}")


def _in_notation(kernel: object) -> bool:
    return hasattr(kernel, "threads")


# ---- The rules ----


def _broken_rules(kernel: object) -> Iterator[tuple[str, str]]:
    for function in with_helpers(kernel):
        if (tree := tree_of(function)) is None:
            continue
        names = names_used(function)
        nodes = [node for statement in tree.body for node in ast.walk(statement)]
        loops = [node.iter for node in nodes if isinstance(node, ast.For)]
        for node in nodes:
            if hasattr(function, "is_inline"):
                rule = OUTSIDE if _value(node, names) is cuda else None
            elif isinstance(node, ast.List) and node in loops:  # `for d in [1, 2]` builds nothing
                rule = None
            else:
                rule = _rule_against(node, names, _in_notation(kernel))
            if rule:
                yield quoted((function.__code__.co_filename, node.lineno)), rule


def _value(node: ast.AST, names: dict[str, object]) -> object:
    """What a name from outside the function, such as `np.dot`, stands for."""
    if isinstance(node, ast.Attribute):
        return getattr(_value(node.value, names), node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _rule_against(node: ast.AST, names: dict[str, object], in_notation: bool) -> str | None:
    if isinstance(node, _BUILDERS):
        return INLINE if in_notation else LISTS
    if isinstance(node, ast.Slice) and in_notation:
        return INLINE
    if not isinstance(node, ast.Call):
        return None
    name, called = ast.unparse(node.func), _value(node.func, names)
    if called is notation.join or name in ("list", "dict", "set", "sorted"):
        return INLINE if in_notation else LISTS
    if name.endswith(("shared.array", "local.array")):
        shape = [*node.args, *(x.value for x in node.keywords if x.arg == "shape")][0]
        return None if _is_constant(shape, names) else SHAPE
    if in_notation and (name in notation.__all__ or "ptx." in name):
        return None
    if isinstance(called, np.ufunc) or _is_numpy_function(called):
        return NUMPY
    if isinstance(called, FunctionType) and with_helpers(called):
        if hasattr(called, "is_inline"):
            return None
        return f"{HELPER} or `@inline`" if in_notation else HELPER
    return None


def _is_numpy_function(called: object) -> bool:
    module = getattr(called, "__module__", None) or ""
    return module.startswith("numpy") and not isinstance(called, type)  # np.float32 is a type


def _is_constant(shape: ast.expr, names: dict[str, object]) -> bool:
    if isinstance(shape, ast.Tuple):
        return all(_is_constant(size, names) for size in shape.elts)
    only_numbers = not any(isinstance(node, ast.Name) for node in ast.walk(shape))
    return only_numbers or _value(shape, names) is not None


# ---- The compiler ----


@functools.cache
def has_compiler() -> bool:
    if not importlib.util.find_spec("numba_cuda"):
        return False
    from numba.cuda.cudadrv import nvvm

    return nvvm.is_available()


def compiled(kernel: object) -> object:
    """A kernel as the compiler takes it, with the real words in the place of the simulator's.

    It and its helpers are copies, since numba remembers a helper as it first compiled it.
    """
    from xtrain_kernels import compiler, registers, vectors

    words = {id(getattr(notation, name)): getattr(vectors, name, None) for name in notation.__all__}
    words = words | {id(notation): vectors} if _in_notation(kernel) else {}

    def real(value: object) -> object:
        if hasattr(value, "is_inline"):
            return registers.inline(copy(value))
        if hasattr(value, "py_func"):
            return cuda.jit(device=True)(copy(value.py_func))
        return words.get(id(value), value)

    def copy(function: FunctionType) -> FunctionType:
        names = {name: real(value) for name, value in names_used(function).items()}
        cells = tuple(CellType(names[name]) for name in function.__code__.co_freevars)
        names["__name__"] = "lesson"
        return FunctionType(function.__code__, names, None, function.__defaults__, cells)

    function = copy(unwrapped(kernel))
    return compiler.Kernel(function, kernel.threads) if _in_notation(kernel) else function


def _kind(argument: object, in_notation: bool) -> str:
    if isinstance(argument, np.ndarray):
        return f"*{argument.dtype}" if in_notation else f"{argument.dtype}[{argument.ndim}]"
    return "float32" if isinstance(argument, float) else "int64"


def _refusal(kernel: object, args: Sequence[object]) -> str | None:
    from xtrain_kernels import compiler

    kinds = tuple(_kind(argument, _in_notation(kernel)) for argument in args)
    try:
        with warnings.catch_warnings(action="ignore"):
            compiler.to_ptx(compiled(kernel), kinds, (8, 0))  # the first GPUs with bf16
    except Exception as error:  # numba raises many kinds
        return _summary(error)
    return None


def _summary(error: Exception) -> str:
    """The reason and the line, from a message that may fill a page."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    lines = [x for x in text.splitlines() if x.strip() and not x.startswith("Failed in")]
    reason = lines[0].strip() if lines else type(error).__name__
    for file, number in re.findall(r'File "(.+?)", line (\d+)', text):
        if "site-packages" not in file and linecache.getline(file, int(number)):
            return f"{reason}\nThe line: {quoted((file, int(number)))}"
    return reason
