"""What `nn` has besides the core's layers."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from xtrain import nn, ops
from xtrain.tensor import Tensor, as_shape
from xtrain.vocabulary import init
from xtrain.vocabulary.losses import group_norm
from xtrain.vocabulary.matmuls import conv1d
from xtrain.vocabulary.shapes import pad

__all__ = [
    "Conv1d", "CrossEntropyLoss", "GELU", "GroupNorm", "Identity", "ModuleDict", "ParameterList",
    "ReLU", "SiLU", "Sigmoid", "Softmax", "Tanh", "ZeroPad2d", "init",
]  # fmt: skip


class ModuleDict(nn.Module):
    """Its modules are attributes, so `self.parts["wte"]` is also `self.parts.wte`."""

    def __init__(
        self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None
    ) -> None:
        self.update(modules or {})

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def __setitem__(self, name: str, module: nn.Module) -> None:
        if hasattr(type(self), name):
            raise KeyError(f"{name!r} is the name of a method, and cannot be a key")
        self.add_module(name, module)

    def _modules(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if callable(x) and name != "forward"}

    def __getitem__(self, name: str) -> Any:
        return self._modules()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules())

    def __len__(self) -> int:
        return len(self._modules())

    def keys(self) -> Iterable[str]:
        return self._modules().keys()

    def values(self) -> Iterable[Any]:
        return self._modules().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._modules().items()


ParameterList = list  # a module finds the parameters in any list


class Conv1d(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        **placement: Any,
    ) -> None:
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups} groups do not divide {in_channels} and {out_channels}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.kernel_size = as_shape([kernel_size])
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight = nn.Parameter(np.zeros(shape))
        self.bias = nn.Parameter(np.zeros(out_channels)) if bias else None
        bound = math.prod(shape[1:]) ** -0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)
        self.to(**placement)

    def forward(self, x: Tensor) -> Tensor:
        options = self.stride, self.padding, self.dilation, self.groups
        return conv1d(x, self.weight, self.bias, *options)


class GroupNorm(nn.Module):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        self.num_groups, self.eps = num_groups, eps
        self.weight = nn.Parameter(np.ones(num_channels)) if affine else None
        self.bias = nn.Parameter(np.zeros(num_channels)) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class ZeroPad2d(nn.Module):
    """With (0, 0, 1, -1), this is RWKV's token shift."""

    def __init__(self, padding: int | tuple[int, ...]) -> None:
        self.padding = (padding,) * 4 if isinstance(padding, int) else padding

    def forward(self, x: Tensor) -> Tensor:
        return pad(x, self.padding)


class Identity(nn.Module):
    def __init__(self, *unused: Any, **also_unused: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class ReLU(nn.Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return x.relu_() if self.inplace else x.relu()


class SiLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.silu()


class Sigmoid(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()


class Tanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()


class GELU(nn.Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return x.gelu(self.approximate)


class Softmax(nn.Module):
    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.dim)


class CrossEntropyLoss(nn.Module):
    def __init__(self, **options: Any) -> None:
        self.options = options

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ops.cross_entropy(logits, targets, **self.options)
