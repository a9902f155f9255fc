"""A model of your own: what is asked of it."""

import inspect
from typing import Any

from xtrain import nn
from xtrain.backend.types import Shape, int32
from xtrain.errors import XtrainError
from xtrain.models.transformer import Transformer
from xtrain.tensor import Tensor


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
