"""A `model.family` of `file.py:Class` or `package.module:Class` names code. This imports it."""

import hashlib
import importlib
import inspect
import os
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from xtrain.errors import XtrainError


class UserClass(NamedTuple):
    construct: Callable[..., Any]  # from a `ModelConfig`
    sources: dict[str, str]  # the user's files that it comes from, each with its SHA-256


def file_of(family: str) -> Path | None:
    """For `file.py:Class`, and not for `package.module:Class`."""
    place = family.rpartition(":")[0]
    return Path(os.path.abspath(os.path.expanduser(place))) if place.endswith(".py") else None


def load(family: str) -> UserClass:
    """This runs the file. A `family` that came out of a folder must pass `permission.py` first."""
    place, _, name = family.rpartition(":")
    path = file_of(family)
    module = _run_file(path) if path else _import(place, family)
    found = getattr(module, name, None)
    if not callable(found):
        classes = [key for key, x in vars(module).items() if _defines(module, x)]
        raise XtrainError(
            f"model.family = {family!r}: {place} has no class {name}. "
            f"It defines {', '.join(classes) or 'none'}"
        )
    try:
        inspect.signature(found).bind(None)
    except (TypeError, ValueError):
        raise XtrainError(f"model.family = {family!r}: expected __init__(self, config)") from None
    return UserClass(found, _users_files(module))


def _defines(module: types.ModuleType, value: object) -> bool:
    return isinstance(value, type) and value.__module__ == module.__name__


def _run_file(path: Path) -> types.ModuleType:
    """From its text each time, so that neither a second edit nor a .pyc can hide what it says."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise XtrainError(f"model.family: cannot read {path}: {error.strerror}") from None
    _search_last(str(path.parent))
    name = f"<{path.stem}>"  # which no other module can have
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(__file__=str(path), __sha256__=_digest(text))
    exec(compile(text, path, "exec"), vars(module))
    return module


def _import(name: str, family: str) -> types.ModuleType:
    _search_last(os.getcwd())  # `python -m` looks here by itself, and the `xtrain` script does not
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # it is one of the module's own imports
            raise
        raise XtrainError(
            f"model.family = {family!r}: there is no module {error.name} (from {os.getcwd()})"
        ) from None


def _search_last(folder: str) -> None:
    """Its files can be imported, but cannot take the place of a library."""
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def _users_files(module: types.ModuleType) -> dict[str, str]:
    """Its file, and those of its folder or package that it uses, each with its SHA-256."""
    package, found, waiting = module.__name__.partition(".")[0], {}, [module]
    home = Path(getattr(module, "__file__", None) or "").parent
    installed = home.name.endswith("-packages")  # where its neighbours are libraries
    while waiting:
        other = waiting.pop()
        top, file = other.__name__.partition(".")[0], getattr(other, "__file__", None) or ""
        beside = file == str(home / f"{top}.py") or Path(file).is_relative_to(home / top)
        users = top == package or (beside and not installed)
        if users and file not in found and os.path.isfile(file):
            # A module that is already imported goes on running its old text after an edit.
            found[file] = vars(other).setdefault("__sha256__", _digest(Path(file).read_bytes()))
            used = [inspect.getmodule(x) for x in vars(other).values()]
            waiting += [x for x in used if x and x.__name__.partition(".")[0] != "xtrain"]
    return found


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def came_from_users_code(error: BaseException) -> bool:
    """Such an error is the user's to debug, so it keeps its traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    importing = any(frame.f_code is _import.__code__ for frame in frames)
    return importing or any("__sha256__" in frame.f_globals for frame in frames)
