"""Names that a package takes from outside the core, when a program first asks for one."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any


def on_demand(
    package: str, *modules: str, **singles: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package that also offers what `modules` list in their
    `__all__`, and each name among `singles` from the module that is given for it."""
    namespace = vars(sys.modules[package])

    def offered() -> Iterator[tuple[str, str]]:
        """Each name with its module. A module is imported only when the search reaches it."""
        yield from singles.items()
        for module in filter(_is_present, modules):
            yield from ((name, module) for name in importlib.import_module(module).__all__)

    def names() -> list[str]:
        return sorted({*namespace, *dict(offered())})

    def find(wanted: str) -> Any:
        problem = f"module {package!r} has no attribute {wanted!r}"
        # Python asks for such names itself, and for a submodule just before it imports that.
        if wanted.startswith("_") or _is_present(f"{package}.{wanted}"):
            raise AttributeError(problem)
        for name, module in offered():
            if name == wanted:
                namespace[name] = getattr(importlib.import_module(module), name)
                return namespace[name]
        problem += ": docs/reference.md lists what xtrain has of PyTorch's vocabulary"
        for similar in difflib.get_close_matches(wanted, names(), n=1):
            problem += f". The nearest name is {similar!r}"
        raise AttributeError(problem)

    return find, names


def _is_present(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # what should hold it is absent, or is no package
        return False
