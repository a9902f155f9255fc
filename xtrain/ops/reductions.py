"""Sums and maxima. Those of 16-bit floats are float32, and a sum of integers or bools is int64."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from xtrain import backend
from xtrain.autograd import Op, fusable
from xtrain.backend.types import Array, Shape
from xtrain.tensor import Axes, Tensor


def axes_of(x: Tensor, dim: Axes) -> tuple[int, ...]:
    """The axes that `dim` names, counted from 0. None names them all."""
    if dim is None:
        return tuple(range(x.ndim))
    axes = normalize_axis_tuple(dim, x.ndim or 1)
    if x.ndim and not axes:  # PyTorch would take all the axes, and NumPy none
        raise ValueError("`dim` is empty; leave it out to take all the axes")
    return axes if x.ndim else ()  # as in PyTorch, a scalar answers to 0 and -1


def _kept(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """The result's shape under `keepdim`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


class Sum(Op):
    def forward(self, x: Array, axes: tuple[int, ...], keepdim: bool) -> Array:
        self.kept = _kept(x.shape, axes)
        y = backend.reduce("sum", x, axes)
        return y.reshape(self.kept) if keepdim else y

    def backward(self, grad: Array) -> Array:
        """Every element that was summed gets the gradient of its sum, by broadcasting."""
        return backend.deposit(grad.reshape(self.kept), self.destination(0))


class Max(Op):
    def forward(self, x: Array, axes: tuple[int, ...], keepdim: bool) -> Array:
        y = backend.reduce("max", x, axes)
        self.x, self.axes, self.top = x, axes, y.reshape(_kept(x.shape, axes))
        return self.top if keepdim else y

    def backward(self, grad: Array) -> Array:
        """Elements that tie for the maximum share its gradient."""
        shape = self.top.shape
        winners = backend.elementwise(np.equal, self.x, self.top)
        ties = backend.reduce("sum", winners, self.axes).reshape(shape)
        return backend.elementwise(
            lambda won, g, n: won * g / n, winners, grad.reshape(shape), ties
        )


@fusable
def sum(
    x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    if dtype is not None:
        return sum(x.to(dtype), dim, keepdim).to(dtype)
    return Sum.apply(x, axes_of(x, dim), keepdim)


def mean(
    x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    if dtype is not None:
        return mean(x.to(dtype), dim, keepdim).to(dtype)
    return sum(x, dim, keepdim) / math.prod(x.shape[axis] for axis in axes_of(x, dim))


def amax(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return Max.apply(x, axes_of(x, dim), keepdim)
