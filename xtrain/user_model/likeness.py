"""Whether a model that came from Python is a stock one, so that its config can build it again."""

from typing import Any

import numpy as np

from xtrain import backend, nn
from xtrain.config import ModelConfig
from xtrain.models import FAMILIES
from xtrain.tensor import Tensor
from xtrain.tuning import frozen, lora

_AS_BUILT: dict[type, type] = {lora.Adapted: nn.Linear, frozen.Frozen: nn.Parameter}


def is_stock(model: nn.Module, config: ModelConfig) -> bool:
    """Its weights may have any values, and any of them may be frozen or have adapters."""
    if type(model) is not FAMILIES.get(config.family):
        return False
    with backend.use(device="cpu"), nn.blank_weights():
        twin = FAMILIES[config.family](config)
    # One that is shared is listed once.
    theirs = [
        name for name, _ in model.named_parameters() if not lora.is_named(name, *lora.ATTRIBUTES)
    ]
    return len(twin.parameters()) == len(theirs) and _alike(twin, model)


def _alike(ours: Any, theirs: Any) -> bool:
    if type(ours) is not _AS_BUILT.get(type(theirs), type(theirs)):
        return False
    if isinstance(ours, nn.Module):
        names = (vars(ours).keys() | vars(theirs).keys()) - {"training", "_built_from"}
        names -= set(lora.ATTRIBUTES if isinstance(theirs, lora.Adapted) else ())
        return all(_alike(vars(ours).get(name, ...), vars(theirs).get(name)) for name in names)
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(_alike, ours, theirs))
    if isinstance(ours, nn.Parameter):
        return ours.shape == theirs.shape
    if isinstance(ours, Tensor):
        return np.array_equal(ours.array, theirs.numpy())
    return np.array_equal(ours, theirs) if isinstance(ours, np.ndarray) else ours == theirs
