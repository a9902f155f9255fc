"""The standard layers. Each owns its parameters, and leaves the arithmetic to an op."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xtrain import ops
from xtrain.backend.types import accumulator
from xtrain.nn.argument_order import unlike_pytorch
from xtrain.nn.initial import normal
from xtrain.nn.module import Module
from xtrain.nn.parameter import Parameter
from xtrain.tensor import Tensor


class Linear(Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True, std: float = 0.02) -> None:
        self.weight = Parameter(normal((outputs, inputs), std))
        self.bias = Parameter(np.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Embedding(Module):
    # It warns of `Embedding(n, width, 0)`, whose third argument means something else in PyTorch.
    @unlike_pytorch(3, int | np.integer, ours="std", theirs="padding_idx")
    def __init__(self, entries: int, width: int, std: float = 0.02) -> None:
        self.weight = Parameter(normal((entries, width), std))

    def forward(self, ids: Tensor) -> Tensor:
        rows = ops.embedding(ids, self.weight)
        return rows.to(accumulator(rows.dtype))  # a frozen table may be held in 16 bits


class Dropout(Module):
    def __init__(self, p: float) -> None:
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p if self.training else 0.0)


class LayerNorm(Module):
    @unlike_pytorch(2, float | np.floating, ours="bias", theirs="eps")
    def __init__(
        self, width: int, bias: bool = True, eps: float = 1e-5, *, elementwise_affine: bool = True
    ) -> None:
        if np.size(width) != 1:
            raise ValueError(f"a norm works along the last axis alone, not over shape {width}")
        self.weight = Parameter(np.ones(width)) if elementwise_affine else None
        self.bias = Parameter(np.zeros(width)) if bias and elementwise_affine else None
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(LayerNorm):
    def __init__(self, width: int, eps: float = 1e-5, elementwise_affine: bool = True) -> None:
        super().__init__(width, bias=False, eps=eps, elementwise_affine=elementwise_affine)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


class Sequential(Module):
    """Modules or functions, called in turn. They are named 0, 1, 2, ..., or by a dict's keys."""

    def __init__(self, *layers: Any) -> None:
        is_named = len(layers) == 1 and isinstance(layers[0], dict)
        for name, layer in layers[0].items() if is_named else enumerate(layers):
            if not callable(layer):
                raise TypeError(f"Sequential takes modules, not a {type(layer).__name__}")
            setattr(self, str(name), layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __iter__(self) -> Iterator[Callable[[Any], Any]]:
        """The callable attributes. Activation checkpointing sets `forward`, which is no layer."""
        return iter([x for name, x in vars(self).items() if callable(x) and name != "forward"])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: int | slice) -> Any:
        layers = list(self)
        return type(self)(*layers[key]) if isinstance(key, slice) else layers[key]
