"""A model of your own: finding the class that `model.family` names, and what is asked of it."""

import copy
import hashlib
import importlib
import inspect
import os
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xtrain import nn
from xtrain.backend.types import Shape, int32
from xtrain.config import ModelConfig
from xtrain.config.options import Options, storable
from xtrain.errors import XtrainError
from xtrain.models.transformer import Transformer
from xtrain.tensor import Tensor

Factory = Callable[[ModelConfig], nn.Module]


def file_of(family: str) -> Path | None:
    """For `file.py:Class`, and not for `package.module:Class`."""
    place = family.rpartition(":")[0]
    return Path(os.path.abspath(os.path.expanduser(place))) if place.endswith(".py") else None


def find(family: str) -> Factory:
    """This runs the file. A `family` that came out of a folder must pass `run.permission` first."""
    place, _, name = family.rpartition(":")
    module = _run_file(path) if (path := file_of(family)) else _import(place, family)
    if not callable(found := getattr(module, name, None)):
        classes = [key for key, x in vars(module).items() if _defines(module, x)]
        raise XtrainError(
            f"model.family = {family!r}: {place} has no class {name}. "
            f"It defines {', '.join(classes) or 'none'}"
        )
    try:
        inspect.signature(found).bind(None)
    except (TypeError, ValueError):
        raise XtrainError(f"model.family = {family!r}: expected __init__(self, config)") from None

    sources = _users_files(module)

    def build(config: ModelConfig) -> nn.Module:
        # So that a table of `context` positions still fits when it is tuned on fewer.
        config = copy.copy(config)
        config.context = config.longest
        model = construct(found, config)
        vars(model).setdefault("config", config)
        vars(model)["_sources"] = sources
        return model

    return build


def _defines(module: types.ModuleType, value: Any) -> bool:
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
    sys.path += [folder] * (folder not in sys.path)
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


def construct(factory: Factory, config: ModelConfig) -> nn.Module:
    config = copy.copy(config)  # what the model does to it is not saved as the run's
    options: Any = config.options
    config.options = Options(storable(options), getattr(options, "read", None))
    if not isinstance(model := factory(config), nn.Module):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise XtrainError(f"the model is a {kind}: expected an xtrain.nn.Module")
    vars(model).setdefault("_built_from", config)  # it need not keep its config itself
    return model


def longest_of(model: nn.Module) -> int:
    """The most tokens that it accepts, or 0 if it was made by hand and does not say."""
    config = model.config if isinstance(model, Transformer) else vars(model).get("_built_from")
    return config.longest if config else 0


def sources_of(model: nn.Module) -> dict[str, str]:
    return vars(model).get("_sources", {})


def changed_sources(model: nn.Module, recorded: dict[str, str]) -> str:
    """A sentence, or "". Files are known by their content, since they may have moved."""
    changed = [
        file for file, digest in sources_of(model).items() if digest not in recorded.values()
    ]
    if not (changed and recorded):
        return ""
    return f"the model's source has changed since these weights were saved: {', '.join(changed)}"


def takes_cache(model: nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters
    passes_on = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
    return "cache" in parameters or (passes_on and isinstance(model, Transformer))


def checked(logits: Any, rows: Shape, vocab: int) -> Tensor:
    """What `forward` gave for ids of shape `rows`, if it is logits."""
    is_tensor = isinstance(logits, Tensor)
    fits = is_tensor and logits.shape[:-1] == rows and logits.shape[-1] >= vocab
    if fits and logits.dtype != int32:
        return logits
    found = f"{logits.dtype} of shape {logits.shape}" if is_tensor else f"a {type(logits).__name__}"
    raise XtrainError(
        f"the model's forward returned {found} for ids of shape {rows}: expected logits of shape "
        f"({rows[0]}, {rows[1]}, config.vocab_size), with at least {vocab} columns"
    )


def came_from_users_code(error: BaseException) -> bool:
    """Such an error is the user's to debug, so it keeps its traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    importing = any(frame.f_code is _import.__code__ for frame in frames)
    return importing or any("__sha256__" in frame.f_globals for frame in frames)
