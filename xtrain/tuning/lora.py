"""Low-rank adapters: a linear layer's weight W stays as it is, and stands for W + scale * B @ A.

A is (rank, in) and B is (out, rank). B starts at zero, so the model starts as it was.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from xtrain import nn, ops
from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.tensor import Tensor

ATTRIBUTES = ("lora_a", "lora_b", "lora_scale")


class Adapted(nn.Linear):
    """What a linear layer becomes. Called or read, it is the same layer, so merging is exact."""

    lora_a: nn.Parameter
    lora_b: nn.Parameter
    lora_scale: float

    def forward(self, x: Tensor) -> Tensor:
        """Two thin products, so that neither B @ A nor its gradient is ever formed."""
        low = ops.linear(x, self.lora_a) * self.lora_scale  # (..., rank)
        return ops.linear(x, vars(self)["weight"], self.bias) + ops.linear(low, self.lora_b)

    @property
    def weight(self) -> Any:
        """For a model that does something of its own with the matrix."""
        return vars(self)["weight"] + self.lora_scale * (self.lora_b @ self.lora_a)

    @weight.setter
    def weight(self, value: Any) -> None:
        vars(self)["weight"] = value


class _Retired(nn.Parameter):
    """A weight as it was before its adapter. Only something like a closure can still hold it, and
    would compute without the adapter in training, but with it once merged."""

    @property
    def array(self) -> Any:
        raise XtrainError(
            "the model uses a linear layer's weight that it took before model.lora gave the layer "
            "an adapter. Read `layer.weight` inside `forward` instead"
        )


@functools.cache
def _adapted_class(kind: type) -> type:
    """`Adapted` goes beneath a subclass, whose own `forward` then reaches it through `super()`."""
    return Adapted if kind is nn.Linear else type(kind.__name__, (kind, Adapted), {})


def attach(model: nn.Module, config: ModelConfig) -> None:
    """One adapter for each weight, however many layers share it."""
    taken = [name for module in model.modules() for name in ATTRIBUTES if hasattr(module, name)]
    if taken:
        raise XtrainError(f"model.lora needs the name {taken[0]}, which the model already uses")
    if not (sharers := _adaptable(model)):
        raise XtrainError(
            f"model.lora = {config.lora}, but the model has no nn.Linear that can take an adapter: "
            "one whose weight is neither frozen nor tied to another kind of layer"
        )
    for weight, layers in sharers.items():
        outputs, inputs = weight.shape
        a = nn.Parameter(nn.normal((config.lora, inputs), (3 * inputs) ** -0.5))  # PEFT's variance
        b = nn.Parameter(np.zeros((outputs, config.lora)))
        base = copy.copy(weight)
        for layer in layers:
            layer.__class__ = _adapted_class(type(layer))  # type: ignore[arg-type]
            vars(layer).update(weight=base, lora_a=a, lora_b=b, lora_scale=config.lora_scale)
        weight.__class__ = _Retired


def _adaptable(model: nn.Module) -> dict[nn.Parameter, list[nn.Module]]:
    """A weight that is also held elsewhere, as a tied head's is, would change there on merging."""
    sharers: dict[nn.Parameter, list[nn.Module]] = {}
    elsewhere: set[nn.Parameter] = set()
    for module in model.modules():
        for name, x in vars(module).items():
            is_weight = isinstance(module, nn.Linear) and name == "weight"
            if is_weight and isinstance(x, nn.Parameter) and x.ndim == 2 and x.requires_grad:
                sharers.setdefault(x, []).append(module)
            else:
                elsewhere.update(_parameters_in(x))
    return {weight: layers for weight, layers in sharers.items() if weight not in elsewhere}


def _parameters_in(value: Any) -> Iterator[nn.Parameter]:
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parameters_in(item)


def drop_frozen(model: nn.Module) -> None:
    """An adapter whose B stays zero would cost time, and add nothing."""
    for layer in model.modules():
        if isinstance(layer, Adapted) and not layer.lora_b.requires_grad:
            layer.__class__ = type(layer).__bases__[0]
            for name in ATTRIBUTES:
                delattr(layer, name)


def left_out(model: nn.Module) -> list[str]:
    """The matrices, such as experts, that are neither a linear layer's nor a table."""
    layers = [x for x in model.modules() if isinstance(x, nn.Linear | nn.Embedding)]
    usual = {p for layer in layers for p in _parameters_in(vars(layer))}
    return [name for name, p in model.named_parameters() if p.ndim > 1 and p not in usual]


def merged(weights: dict[str, np.ndarray], scale: float) -> dict[str, np.ndarray]:
    """The weights of the same model without adapters."""
    weights = dict(weights)
    for layer in [name.removesuffix("lora_a") for name in weights if is_named(name, "lora_a")]:
        try:
            change = scale * (weights.pop(f"{layer}lora_b") @ weights.pop(f"{layer}lora_a"))
            weights[f"{layer}weight"] = weights[f"{layer}weight"] + change
        except (KeyError, ValueError):
            raise XtrainError(f"the adapter {layer}lora_a does not fit its layer") from None
    return weights


def is_named(name: str, *attributes: str) -> bool:
    return name.rpartition(".")[2] in attributes
