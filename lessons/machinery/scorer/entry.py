"""Read an entry: a Python file with a model, its keys, and any other parts of its training."""

import ast
import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lessons.scorer import Refused
from lessons.scorer.meter import METERED_KEYS, UNCOUNTED
from xtrain import XtrainError
from xtrain.config import Config, apply_overrides, family
from xtrain.config.loading import parse_overrides
from xtrain.context import Variable

PARTS = ("model", "optimizer", "schedule", "loss", "objective", "groups")  # `Trainer`'s keywords
_OTHER_KEYWORDS = ("corpus", "tokenizer", "callback", "gemm")
_FREE_KEYS = ("data.tokenizer", "data.vocab_size", "train.batch", "train.steps")
_FREE_KEYS += ("compute.device", "compute.cpu")
_NOT_TENSORS = ("np", "numpy", "backend", "self")  # their `.array` is something else
# By a key or a section: why an entry may not set it.
_FIXED = {
    "model.init": "an entry starts from random weights, and not from pretrained ones",
    "train.eval_tokens": "the score is that of the whole validation text",
    "train.seed": "the seeds are chosen with --seeds",
    "data": "every entry trains on the same text, and never on the validation text",
    "compute": "the FLOPs are counted in fp32 and without fusion, to be the same on every backend",
}


class Entry(NamedTuple):
    keys: list[str]  # its own, and then those of the command line
    config: Config
    parts: dict[str, Any]

    @property
    def sets_steps(self) -> bool:
        return "train.steps" in parse_overrides(self.keys)


def read(path: Path, overrides: Sequence[str] = ()) -> Entry:
    """This runs the file."""
    if path.suffix != ".py" or not path.is_file():
        raise XtrainError(f"{path}: expected a Python file, such as lessons/capstone/starter.py")
    module = family._run_file(path.resolve())
    for file in family._users_files(module):
        _check_source(Path(file))
    names = vars(module)
    for name in _OTHER_KEYWORDS:
        if name in names:
            raise Refused(f"it defines `{name}`, and an entry may define only {', '.join(PARTS)}")
    own = names.get("KEYS", [])
    if not isinstance(own, list | tuple) or not all(isinstance(key, str) for key in own):
        raise XtrainError(f'KEYS in {path}: expected a list such as ["model.width=64"]')

    keys = [*own, *overrides]
    parts = {name: names[name] for name in PARTS if name in names}
    if ("model" in parts) == ("model.family" in parse_overrides(keys)):
        raise XtrainError(f"{path}: expected either `model = YourClass` or the key model.family")
    own_family = [f"model.family={path}:model"] if "model" in parts else []
    config = apply_overrides(Config(), ["data.tokenizer=char", *keys, *own_family, *METERED_KEYS])
    if not config.model.is_stock and "model" not in parts:
        raise XtrainError(f"{path}: import your class there, and write `model = YourClass`")
    _check_keys(keys, config)
    return Entry(keys, config, parts)


def _check_keys(keys: list[str], config: Config) -> None:
    for override in keys:
        key = next(iter(parse_overrides([override])))
        section = key.partition(".")[0]
        if key in _FREE_KEYS or (section in ("model", "optim") and key not in _FIXED):
            continue
        reason = _FIXED.get(key) or _FIXED.get(section) or "the scorer runs the training loop"
        raise Refused(f"it sets {key}, but {reason}")
    if config.data.tokenizer not in ("char", "byte", "bpe"):
        raise Refused(
            f"its tokenizer is {config.data.tokenizer}, which may lose text, or may have learnt "
            'from other text. Set data.tokenizer to "char", "byte" or "bpe"'
        )


# ---- What the meter could not see ----


def _check_source(path: Path) -> None:
    tree = ast.parse(path.read_bytes())
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    # Muon's core takes an array, and computes with the backend's primitives.
    for_muon = [x for call in calls if _name(call.func) == "orthogonalize" for x in call.args]
    for node in ast.walk(tree):
        problem = _problem(node)
        if problem and node not in for_muon:
            raise Refused(f"line {node.lineno} of {path.name} {problem}")


def _problem(node: ast.AST) -> str:
    match node:
        case ast.Attribute(attr="array") if _name(node.value) not in _NOT_TENSORS:
            return f"takes a tensor's bare array, {UNCOUNTED}"
        case ast.Call() if _name(node.func) in ("use", "using"):
            return "changes the backend's settings, which would turn off the count of its FLOPs"
        case ast.Import() | ast.ImportFrom() if "safetensors" in ast.unparse(node):
            return "imports safetensors, but an entry may not load pretrained weights"
    return ""


def _name(node: ast.AST) -> str:
    """The last name of `a.b.c`."""
    return getattr(node, "attr", "") or getattr(node, "id", "")


# ---- Files ----

_guarded_folder = Variable("guarded_folder", "")


@contextlib.contextmanager
def reading_refused(path: Path) -> Iterator[None]:
    """Keep the code in this file's folder from reading text or weights. It may still import."""
    _install_hook()
    with _guarded_folder.using(str(path.resolve().parent)):
        yield


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)  # Python has no way to remove one


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and not args[2] & os.O_WRONLY:
        action = f"reads {args[0]}"
    elif event == "socket.connect":
        action = "uses the network"
    else:
        return
    if _guarded_folder.get() and _entry_is_calling():
        raise Refused(
            f"it {action}, and so could get pretrained weights or the validation text. "
            "An entry learns only from the batches that it is given"
        )


def _entry_is_calling() -> bool:
    """Imports, warnings and the cache of kernels read files too, on the entry's behalf."""
    frame = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("importlib", "linecache", "xtrain.backend.", "lessons.scorer.")):
            return False
        if os.path.dirname(frame.f_code.co_filename) == _guarded_folder.get():
            return True
        frame = frame.f_back
    return False
