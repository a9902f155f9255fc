"""LoRA, low-rank adaptation: a linear layer keeps its weight W, and uses W + scale * B @ A.

A is (rank, in) and B is (out, rank). B starts at zero, so the model starts as it was.
"""

import copy
import functools
from collections import Counter
from collections.abc import Iterable
from types import MethodType
from typing import NamedTuple, NoReturn

import numpy as np

from xtrain import nn, ops, trees
from xtrain.errors import XtrainError
from xtrain.tensor import Tensor

ATTRIBUTES = ("lora_a", "lora_b", "lora_scale")


class LoRALinear(nn.Linear):
    """Takes the place of a linear layer, and has that layer's attributes under the same names."""

    def __init__(self, layer: nn.Linear, a: nn.Parameter, b: nn.Parameter, scale: float) -> None:
        vars(self).update(vars(layer))
        self.lora_a = a
        self.lora_b = b
        self.lora_scale = scale

    def forward(self, x: Tensor) -> Tensor:
        """Two thin matmuls, so that neither B @ A nor its gradient is ever formed."""
        low_rank = ops.linear(x, self.lora_a) * self.lora_scale  # (..., rank)
        return ops.linear(x, vars(self)["weight"], self.bias) + ops.linear(low_rank, self.lora_b)

    @property  # type: ignore[override]
    def weight(self) -> Tensor:
        """A model that reads the matrix gets the adapted one, so merging changes nothing."""
        return vars(self)["weight"] + self.lora_scale * (self.lora_b @ self.lora_a)

    @weight.setter
    def weight(self, value: nn.Parameter) -> None:
        vars(self)["weight"] = value


# ---- Putting adapters into a model ----


class Adapter(NamedTuple):
    layers: list[nn.Linear]  # all those that share one weight
    a: nn.Parameter
    b: nn.Parameter


def new_adapters(model: nn.Module, rank: int) -> dict[str, Adapter]:
    """One for each weight that can take it, by the name of the first layer with that weight."""
    taken = [name for module in model.modules() for name in ATTRIBUTES if hasattr(module, name)]
    if taken:
        raise XtrainError(f"model.lora needs the name {taken[0]}, which the model already uses")
    names = {parameter: name for name, parameter in model.named_parameters()}
    adapters = {}
    for weight, layers in _adaptable(model).items():
        outputs, inputs = weight.shape
        a = nn.Parameter(nn.normal((rank, inputs), (3 * inputs) ** -0.5))  # PEFT's variance
        b = nn.Parameter(np.zeros((outputs, rank)))
        adapters[names[weight].removesuffix(".weight")] = Adapter(layers, a, b)
    if not adapters:
        raise XtrainError(
            f"model.lora = {rank}, but the model has no nn.Linear that can take an adapter: "
            "one whose weight is neither frozen nor tied to another kind of layer"
        )
    return adapters


def _adaptable(model: nn.Module) -> dict[nn.Parameter, list[nn.Linear]]:
    """A weight that is also held elsewhere, as a tied head's is, would change there on merging."""
    layers_with: dict[nn.Parameter, list[nn.Linear]] = {}
    for layer in model.modules()[1:]:  # the model itself cannot be replaced
        weight = vars(layer).get("weight")
        if not (isinstance(layer, nn.Linear) and isinstance(weight, nn.Parameter)):
            continue
        if weight.ndim == 2 and weight.requires_grad:
            layers_with.setdefault(weight, []).append(layer)
    holders = Counter(x for _, x in nn.walk(model) if isinstance(x, nn.Parameter))
    return {w: layers for w, layers in layers_with.items() if holders[w] == len(layers)}


def attach(model: nn.Module, adapters: Iterable[Adapter], scale: float) -> None:
    """Put a `LoRALinear` in the place of each of the adapters' layers."""
    replacements: dict[int, nn.Module] = {}
    for layers, a, b in adapters:
        # A closure may hold the old weight or the old layer, and cannot be given the new one.
        # So the old weight refuses to be used, and the old layer passes its calls on.
        old_weight = layers[0].weight
        weight = copy.copy(old_weight)
        old_weight.array = _Replaced()
        for layer in layers:
            new = _with_lora(type(layer))(layer, a, b, scale)  # type: ignore[arg-type]
            new.weight = weight
            replacements[id(layer)] = vars(layer)["forward"] = new
    _replace(model, replacements)


@functools.cache
def _with_lora(kind: type[nn.Linear]) -> type[LoRALinear]:
    """LoRA goes beneath a subclass, whose own `forward` then reaches it through `super()`."""
    if kind is nn.Linear:
        return LoRALinear
    attributes = {"__init__": LoRALinear.__init__, "__module__": kind.__module__}
    return type(kind.__name__, (kind, LoRALinear), attributes)


def _replace(model: nn.Module, replacements: dict[int, nn.Module]) -> None:
    """Exchange layers, which are given by their ids, wherever the model holds them."""

    def replaced(value: object) -> object:
        if isinstance(value, MethodType) and id(value.__self__) in replacements:
            return MethodType(value.__func__, replacements[id(value.__self__)])
        return replacements.get(id(value), value)

    for _, holder in nn.walk([model, *replacements.values()]):
        items = holder if isinstance(holder, list | dict) else getattr(holder, "__dict__", None)
        if isinstance(items, list | dict):
            for key, item in list(trees.children(items)):
                if isinstance(item, list | dict):  # it is changed in place, when its turn comes
                    continue
                if any(replaced(x) is not x for x in trees.leaves(item)):  # it may be a tuple
                    items[key] = trees.map_leaves(replaced, item)


class _Replaced:
    """Stands for the array of a weight without its adapter. A closure that computed with that
    would be one model in training, and another once merged."""

    def __getattr__(self, name: str) -> NoReturn:
        raise XtrainError(
            "the model uses a linear layer's weight that it took before model.lora gave the layer "
            "an adapter. Read `self.layer.weight` inside `forward` instead"
        )


def left_out(model: nn.Module) -> list[str]:
    """The matrices, such as experts, that are neither a linear layer's nor an embedding's."""
    layers = [x for x in model.modules() if isinstance(x, nn.Linear | nn.Embedding)]
    usual = {id(x) for layer in layers for x in trees.leaves(vars(layer))}
    return [name for name, p in model.named_parameters() if p.ndim > 1 and id(p) not in usual]


# ---- Taking them out again ----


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
