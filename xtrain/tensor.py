"""A Tensor is an array on the current device, and an edge that says where its gradient goes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import xtrain
from xtrain import backend
from xtrain.backend import writes
from xtrain.backend.types import HALVES, Array, Shape, bfloat16, float32, float64, int32

Axes = int | tuple[int, ...] | None


class Edge(NamedTuple):
    """Where a gradient goes: to an output of an op, or to a leaf tensor.

    It holds no data. So the tape keeps alive only what an op chose to save for its backward.
    """

    node: Any
    output: int
    shape: Shape
    dtype: np.dtype


def _comparison(test: np.ufunc) -> Callable[[Tensor, Any], Any]:
    def compare(self: Tensor, other: Any) -> Any:
        fits = isinstance(other, Tensor | int | float | np.number | np.ndarray)
        return xtrain.ops.arithmetic.compare(test, self, other) if fits else NotImplemented

    return compare


class Tensor:
    __array_ufunc__ = None  # so that `numpy_scalar * tensor` comes to us

    def __init__(self, data: Array, requires_grad: bool = False, edge: Edge | None = None) -> None:
        if edge is not None and data.dtype.kind in "iub":  # integers have no gradient
            edge = None
        self.array = data
        self.requires_grad = requires_grad or edge is not None
        self.grad: Tensor | None = None
        self._edge = edge
        # An optimizer points these into its flat buffers.
        self._grad_storage: Array = None
        self._bf16: Array = None  # its rounding to bf16, or under fp16 to that

    @property
    def data(self) -> Array:
        """The array, for code outside the engine, which may well write to it."""
        writes.announce(self.array, always=True)
        if isinstance(self.array, np.ndarray):  # NumPy tells nobody of a write
            writes.lend(self.array)
        return self.array

    @data.setter
    def data(self, array: Array) -> None:
        self.array = (array if isinstance(array, Tensor) else Tensor(array)).data

    @property
    def edge(self) -> Edge | None:
        if self._edge is None and self.requires_grad:
            return Edge(self, 0, self.shape, checked_type(self.dtype, requires_grad=True))
        return self._edge

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def backward(self, grad: Tensor | None = None) -> None:
        """Add the gradient of this tensor to the `grad` of every leaf that it came from."""
        xtrain.autograd.backward(self, grad)

    def detach(self) -> Tensor:
        return xtrain.ops.views.detach(self)

    def to(self, dtype: Any) -> Tensor:
        """The same values in another type. A float's gradient goes straight to the original."""
        return xtrain.ops.views.cast(self, np.dtype(dtype))

    def numpy(self) -> np.ndarray:
        """A copy on the host. On a GPU this waits for all the work that has been queued."""
        return backend.to_numpy(backend.on_device(self.array))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def item(self) -> float:
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)
    __hash__ = object.__hash__

    # Everything below is a spelling of something in xtrain.ops. `ops/methods.py` adds more.

    def __add__(self, other: Tensor | float) -> Tensor:
        return xtrain.ops.add(self, other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return xtrain.ops.subtract(self, other)

    def __rsub__(self, other: float) -> Tensor:
        return xtrain.ops.subtract(other, self)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return xtrain.ops.multiply(self, other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return xtrain.ops.divide(self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return xtrain.ops.divide(other, self)

    def __neg__(self) -> Tensor:
        return self * -1

    def __pow__(self, exponent: Tensor | float) -> Tensor:
        return xtrain.ops.power(self, exponent)

    def __matmul__(self, other: Tensor) -> Tensor:
        return xtrain.ops.matmul(self, other)

    def __getitem__(self, key: Any) -> Tensor:
        return xtrain.ops.index(self, key)

    __radd__, __rmul__ = __add__, __mul__

    def sum(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return xtrain.ops.sum(self, dim, keepdim)

    def mean(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return xtrain.ops.mean(self, dim, keepdim)

    def amax(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return xtrain.ops.amax(self, dim, keepdim)

    def reshape(self, *shape: Any) -> Tensor:
        return xtrain.ops.reshape(self, as_one(shape))

    def permute(self, *dims: Any) -> Tensor:
        return xtrain.ops.permute(self, as_one(dims))

    def transpose(self, first: int, second: int) -> Tensor:
        dims = list(range(self.ndim))
        dims[first], dims[second] = (normalize_axis_index(x, self.ndim) for x in (second, first))
        return self.permute(*dims)

    @property
    def T(self) -> Tensor:
        return self.permute(*reversed(range(self.ndim)))


def tensor(values: Any, dtype: Any = None, requires_grad: bool = False) -> Tensor:
    """Copy host values to the current device: integers as int32, other numbers as float32."""
    values = np.asarray(values)
    if dtype is None:
        integers = values.dtype.kind in "iu" and not requires_grad
        dtype = int32 if integers else bfloat16 if values.dtype == bfloat16 else float32
    narrowed = checked_type(dtype, requires_grad) == int32 != values.dtype and values.size
    if narrowed and not -(2**31) <= values.min().item() <= values.max().item() < 2**31:
        raise ValueError(f"int32 cannot hold values from {values.min()} to {values.max()}")
    return Tensor(backend.array(values.astype(dtype, copy=False)), requires_grad)


def as_one(sizes: Any) -> Shape:
    """From `f(2, 3)` or `f((2, 3))`."""
    return tuple(sizes[0] if len(sizes) == 1 and np.ndim(sizes[0]) == 1 else sizes)


def checked_type(dtype: Any, requires_grad: bool) -> np.dtype:
    if np.dtype(dtype) not in (float32, *HALVES, float64) and (dtype != int32 or requires_grad):
        raise TypeError(f"a tensor holds floats, or int32 with no gradient, and not {dtype}")
    return np.dtype(dtype)
