"""A MODEL is a run folder or a checkpoint in it, a Hugging Face folder or a hub name. This opens
one, and makes one from a model in memory."""

import dataclasses
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from xtrain import backend, checkpoint, hub, memory, nn
from xtrain.autograd import no_grad
from xtrain.backend.types import HALVES
from xtrain.checkpoint import BEST, LAST
from xtrain.config import Config, ModelConfig, apply_overrides
from xtrain.config.family import file_of
from xtrain.config.loading import parse_overrides
from xtrain.config.options import Options
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError
from xtrain.forward_pass import seeded
from xtrain.hub.staging import require_empty
from xtrain.models import build_model
from xtrain.models.build import FAMILIES, Factory, construct, factory_for
from xtrain.models.sizes import weight_count
from xtrain.tensor import tensor
from xtrain.tuning import lora
from xtrain.user_model import interface, permission, saving

__all__ = ["load_model", "save_model"]
_FOR_TRAINING = ("context", "dropout", "balance", "init", "freeze", "lora", "lora_scale")


@dataclasses.dataclass
class Pretrained:
    config: ModelConfig
    weights: dict[str, np.ndarray]
    tokenizer: Tokenizer
    path: Path  # the checkpoint or the folder that was read
    sources: dict[str, str] = dataclasses.field(default_factory=dict)  # as in a checkpoint
    seed: int = 0
    from_python: bool = False  # a model that `config` does not describe
    allowed: str = ""  # the class that this user named for it. `config.family` is only hearsay

    def _family(self) -> str:
        """One that may be built."""
        if self.allowed or (self.config.is_stock and not self.from_python):
            return self.allowed or self.config.family
        if self.from_python:
            raise XtrainError(f"cannot use {self.path}: {checkpoint.FROM_PYTHON}")
        raise permission.refusal(self.path, self.config.family)

    def config_for_tuning(self, asked: ModelConfig, own_model: bool = False) -> ModelConfig:
        """The weights fix the architecture. The run keeps only how it wants to train them.

        Take `weights` after this call, which makes them fit the config it returns.
        With `own_model`, the caller will build the model.
        """
        if not self.from_python:
            interface.check_growth(self.config, asked.context, asked.init)
        if not asked.is_stock:
            family = asked.family
        else:  # the caller's own code may well pass the config to `build_model`
            family = self.config.family if own_model and self.config.is_stock else self._family()
        if self.config.is_stock and not self.from_python:
            self._pad_vocabulary()
        kept = {key: getattr(asked, key) for key in _FOR_TRAINING}
        # Only the options that are given here can be misspelt.
        old, new = (dict(dict.items(config.options)) for config in (self.config, asked))
        kept |= {"family": family, "options": Options(old | new, read=old.keys() - new.keys())}
        return replace(self.config, positions=self.config.longest, **kept)

    def _pad_vocabulary(self) -> None:
        """To a size that suits tensor cores, with rows whose logits do not stand out."""
        if (extra := -self.config.vocab_size % 64) and "token_embedding.weight" in self.weights:
            tables = ("token_embedding.weight", "value_embedding.weight", "head.weight")
            for name in [name for name in self.weights if name.endswith(tables)]:
                x = self.weights[name]
                self.weights[name] = np.concatenate([x, x.mean(0, keepdims=True).repeat(extra, 0)])
            self.config = replace(self.config, vocab_size=self.config.vocab_size + extra)

    def build(self) -> nn.Module:
        """The model on the current device, ready to predict."""
        config = replace(self.config, family=self._family())
        if config.is_stock:
            self._check_size(config)
            with nn.blank_weights():
                model = build_model(config)
        else:
            model = self._build_own(config)
        saving.load_weights(model.eval(), self.weights, config)
        nn.keep_half_copies(model.parameters())
        return model

    def _build_own(self, config: ModelConfig) -> nn.Module:
        factory, remedy = factory_for(config.family), f"{self.path} is too large for it"
        # With the run's seed, since the model may draw more than its weights.
        with seeded(self.seed), memory.refusing(backend.free_memory(), remedy):
            model = factory(config)
        if change := interface.changed_sources(model, self.sources):
            warnings.warn(change, stacklevel=1)
        return model

    def _check_size(self, config: ModelConfig) -> None:
        """A few bytes of config can ask for any amount of memory."""
        per_weight = 6 if backend.current().dtype in HALVES else 4  # with its 16-bit copy
        # Rotary positions have no weights to show their number, but they have a table of angles.
        angles = 0 if config.family == "gpt2" else config.longest * config.head_width
        needed = per_weight * weight_count(config) + 16 * angles
        remedy = f"{self.path} is too large for it, with its {config.longest:,} positions"
        memory.require(needed, backend.free_memory(), remedy)


def read_model(source: str | Path) -> Pretrained:
    """Of a run, this takes the best weights on its present data if there are any, or the last.

    Adapters are merged, so what comes back is a plain model.
    """
    path = Path(os.path.expanduser(source))
    if not source or not os.path.exists(path):
        path = _from_hub(source)
    if path.is_dir():
        saves = [name for name in (BEST, LAST) if (path / name).exists()]
        if len(saves) == 2 and checkpoint.supersedes(*(hub.member(path, x) for x in (LAST, BEST))):
            path = hub.member(path, LAST)
        elif saves:
            path = hub.member(path, saves[0])
        elif (path / "config.json").exists():
            return Pretrained(*hub.read_folder(path), path)
        else:
            raise XtrainError(
                f"{source} holds no model: expected a run's checkpoint.safetensors, "
                "or the config.json of a Hugging Face model"
            )
    elif (path.parent / "config.json").exists() and path.name.startswith(("model", "config.json")):
        raise XtrainError(f"{source} is one file of a model: name its folder, {path.parent}")
    elif not path.is_file() or path.suffix != ".safetensors":
        raise XtrainError(f"{source} is not a model: expected a folder, or a .safetensors file")
    saved = checkpoint.load(path, own_model=True)
    found = Pretrained(saved.config.model, saved.weights, saved.tokenizer, path, saved.sources)
    if found.config.lora:
        found.weights = lora.merged(found.weights, found.config.lora_scale)
        found.config = replace(found.config, lora=0)
    found.seed, found.from_python = saved.config.train.seed, saved.model_from_python
    if found.from_python or not found.config.is_stock:
        found.allowed = permission.allowed(path.parent, saved.model_name)
    return found


def _from_hub(source: str | Path) -> Path:
    """Only what cannot well be a mistyped path is sent to the hub."""
    name = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", str(source), re.ASCII)
    if not (isinstance(source, str) and name) or name[1] == "runs" or os.path.exists(name[1]):
        raise XtrainError(
            f"there is no folder {str(source)!r} (from {os.getcwd()}). Expected a run folder, "
            "a Hugging Face folder, or a hub name with its owner, such as openai-community/gpt2"
        )
    return hub.download(source)


def load_model(source: str | Path, *overrides: str) -> tuple[nn.Module, Tokenizer]:
    """Load a run, a Hugging Face folder or a hub model onto the device in use.

    Returns the model and its tokenizer. `overrides` may set `model.family` and
    `model.options.NAME`. The logits from `tokenizer.vocab_size` on are padding.
    """
    named = parse_overrides(overrides)
    for key in named:
        if key != "model.family" and not key.startswith("model.options."):
            raise XtrainError(f"{key} cannot change here: only model.family and model.options can")
    found = read_model(source)
    found.config = apply_overrides(Config(model=found.config), overrides).model
    if "model.family" in named:
        found.allowed = found.config.family
    options: Any = found.config.options
    given = {key.split(".")[2] for key in named if key != "model.family"}
    options.read |= options.keys() - given
    model = found.build()
    if given - options.read:  # `forward` may read them too
        with no_grad():
            model(tensor(np.zeros((1, found.config.context), int)))
        options.refuse_unread()
    return model, found.tokenizer


# ---- Saving a model that is in memory ----


def save_model(
    model: nn.Module, tokenizer: Tokenizer, folder: str | Path, config: ModelConfig | None = None
) -> Path:
    """Write a model into a new or empty folder that every command opens. Adapters are merged.

    `config` is for a model that was made by hand, and does not keep its config as `self.config`. Of
    several ranks, only one should call this.
    """
    require_empty(folder := Path(os.path.expanduser(folder)))
    config = config or interface.config_of(model) or vars(model).get("config")
    if not isinstance(config, ModelConfig):
        raise XtrainError(
            f"a {type(model).__name__} that was made by hand cannot be built again without its "
            "ModelConfig: pass that as config=, to a class whose __init__ takes it"
        )
    if tokenizer.vocab_size > config.vocab_size:
        raise XtrainError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, "
            f"and the model's vocab_size is only {config.vocab_size:,}"
        )
    family, factory = _family_of(model, config)
    weights = lora.merged(model.state_dict(), config.lora_scale)
    config = replace(config, family=family or config.family, init="", freeze=(), lora=0)
    _check_rebuilt(model, factory, config, weights)

    saved = checkpoint.Checkpoint(Config(model=config), tokenizer, 0, weights, optimizer={})
    saved.custom_parts = [] if family else ["model"]
    saved.sources, saved.buffers = interface.sources_of(model), dict(model.named_buffers())
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint.save(folder / BEST, saved)
    if not family:
        warnings.warn(
            f"{type(model).__name__} cannot be imported from where it is defined. To open "
            f"{folder}, put the class in a file, and add model.family=file.py:Class",
            stacklevel=2,
        )
    elif not config.is_stock:  # its user is running that code already
        (folder / permission.ORIGIN).write_text("{}")
        permission.grant(folder, family, formerly=[])
    return folder


def _family_of(model: nn.Module, config: ModelConfig) -> tuple[str, Factory]:
    """The `model.family` that builds it, or "" if there is none, and what does the building."""
    kind = type(model)
    if interface.sources_of(model):  # it was built from that key
        path, name = file_of(config.family), config.family.rpartition(":")[2]
        return f"{path}:{name}" if path else config.family, factory_for(config.family)
    for name, stock in FAMILIES.items():
        if kind is stock:
            return name, stock
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None) or ""
    if getattr(module, kind.__name__, None) is not kind or not os.path.isfile(file):
        return "", kind
    if kind.__module__ == "__main__" and b"__main__" not in Path(file).read_bytes():
        return "", kind  # to import such a script is to run all of it again
    place = kind.__module__ if "." in kind.__module__ else os.path.abspath(file)
    return f"{place}:{kind.__name__}", kind


def _check_rebuilt(
    model: nn.Module, factory: Factory, config: ModelConfig, weights: dict[str, np.ndarray]
) -> None:
    """Only the weights are saved, so a change to anything else would be lost in silence."""
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(1, min(config.context, 32)))

    def logits(model: nn.Module) -> np.ndarray:
        with no_grad(), nn.Evaluating(model):
            return np.asarray(model(tensor(ids)), np.float32)

    on_cpu = all(isinstance(x.array, np.ndarray) for x in model.parameters())
    settings = backend.Settings() if on_cpu else backend.current()
    if not on_cpu and settings.device == "cpu":
        settings = backend.choose(device="cuda")
    with backend.using(settings), seeded(0):
        expected = logits(model)
    try:
        with backend.using(backend.Settings()), seeded(0):  # in fp32, on the CPU
            rebuilt = construct(factory, config)
            saving.load_weights(rebuilt, weights, config)
            found = logits(rebuilt)
        tolerance = 1e-3 if settings.precision == "fp32" else 0.1
        if np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected):
            return
        problem = "it gives other logits"
    except (XtrainError, TypeError) as error:
        problem = str(error)
    raise XtrainError(
        f"cannot save this {type(model).__name__}: when it is built again from its config and its "
        f"weights, {problem}. Make every change in the __init__(self, config) of a class of yours"
    )
