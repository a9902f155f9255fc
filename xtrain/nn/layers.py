"""The standard layers. Each owns its parameters, and leaves the arithmetic to an op."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from xtrain import ops
from xtrain.backend.types import accumulator
from xtrain.nn.initial import normal
from xtrain.nn.module import Module
from xtrain.nn.parameter import Parameter
from xtrain.tensor import Tensor


class Linear(Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        std: float = 0.02,
        *,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(normal((out_features, in_features), std))
        self.bias = Parameter(np.zeros(out_features)) if bias else None
        self.to(device, dtype)  # this only checks them: there is one device, and one type

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Embedding(Module):
    """The row `padding_idx`, if there is one, starts as zeros and gets no gradient."""

    padding_idx: int | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        std: float = 0.02,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if isinstance(padding_idx, float | np.floating):  # the call was (rows, width, std)
            std = padding_idx
            padding_idx = None
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        table = normal((num_embeddings, embedding_dim), std)
        if padding_idx is not None:
            table[padding_idx] = 0
            self.padding_idx = padding_idx % num_embeddings
        self.weight = Parameter(table)
        self.to(device, dtype)

    def forward(self, ids: Tensor) -> Tensor:
        rows = ops.embedding(ids, self.weight)
        if self.padding_idx is not None:
            rows = ops.where(ids[..., None] == self.padding_idx, rows.detach(), rows)
        return rows.to(accumulator(rows.dtype))  # a frozen table may be held in 16 bits


class Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p, self.training)


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if isinstance(eps, bool):  # the call was (width, bias, eps). A first reading can skip this
            bias = eps
            eps = 1e-5
            if not isinstance(elementwise_affine, bool):
                eps, elementwise_affine = elementwise_affine, True
        if np.size(normalized_shape) != 1:
            raise ValueError(f"a norm works along the last axis alone, not over {normalized_shape}")
        self.weight = Parameter(np.ones(normalized_shape)) if elementwise_affine else None
        self.bias = Parameter(np.zeros(normalized_shape)) if bias and elementwise_affine else None
        self.eps = eps
        self.to(device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(LayerNorm):
    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        **placement: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias=False, **placement)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


class ModuleList(Module):
    """A list of modules or functions that is itself a module. They are named 0, 1, 2, ..."""

    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def append(self, module: Any) -> Self:
        name = str(len(self))
        if name in vars(self):  # as it can be in a slice of a `Sequential`
            raise ValueError(f"there is a module named {name} already; use `add_module`")
        self.add_module(name, module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def _names(self) -> list[str]:
        """Of the callable attributes. Activation checkpointing sets `forward`, which is no item."""
        return [name for name, x in vars(self).items() if callable(x) and name != "forward"]

    def __iter__(self) -> Iterator[Any]:
        return iter([vars(self)[name] for name in self._names()])

    def __len__(self) -> int:
        return len(self._names())

    def __getitem__(self, key: int | slice) -> Any:
        items = list(self)
        return ModuleList(items[key]) if isinstance(key, slice) else items[key]

    def __setitem__(self, index: int, module: Any) -> None:
        self.add_module(self._names()[index], module)


class Sequential(ModuleList):
    """Modules or functions, called in turn. Given a dict, they are named by its keys."""

    def __init__(self, *layers: Any) -> None:
        is_named = len(layers) == 1 and isinstance(layers[0], dict)
        for name, layer in layers[0].items() if is_named else enumerate(layers):
            self.add_module(str(name), layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):  # the layers keep their names
            return type(self)({name: vars(self)[name] for name in self._names()[key]})
        return super().__getitem__(key)
