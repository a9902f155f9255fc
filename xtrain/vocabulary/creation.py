"""New tensors, and PyTorch's names for types and devices.

The `options` of these functions are `dtype`, `device` and `requires_grad`. All of them fill their
result on the device, so a step that calls them can be replayed.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from xtrain import backend, ops
from xtrain.backend.types import accumulator, bool_, float32, int64
from xtrain.tensor import Device, Tensor, checked_type, requested_type, tensor

__all__ = [
    "as_tensor", "device", "empty", "empty_like", "eye", "finfo", "from_numpy", "full", "full_like",
    "is_tensor", "linspace", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros",
    "ones_like", "zeros_like",
]  # fmt: skip

device = Device
empty = ops.zeros  # so that a value which is never written is at least the same in every run


def _leaf(
    x: Tensor, dtype: DTypeLike | None = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    dtype = checked_type(requested_type(device, dtype) or float32, requires_grad)
    return Tensor(x.to(dtype).array, requires_grad)


def full(
    size: Sequence[int], fill_value: float, *, dtype: DTypeLike | None = None, **options: Any
) -> Tensor:
    if isinstance(fill_value, Tensor):
        fill_value = fill_value.item()
    if dtype is None and isinstance(fill_value, numbers.Integral):
        dtype = bool_ if isinstance(fill_value, bool) else int64
    dtype = checked_type(dtype or float32, False)
    fill_value = np.asarray(fill_value).astype(dtype).item()
    return _leaf(Tensor(backend.full(tuple(size), fill_value, dtype)), dtype, **options)


def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    return _leaf(ops.arange(n)[:, None] == ops.arange(n if m is None else m), **options)


def linspace(
    start: float, end: float, steps: int, *, dtype: DTypeLike | None = None, **options: Any
) -> Tensor:
    i = ops.arange(steps, dtype=accumulator(np.dtype(dtype or float32)))
    step = (end - start) / max(steps - 1, 1)
    # Each half counts from its own end, so that both ends are exact.
    values = ops.where(i < max(steps // 2, 1), start + i * step, end - (steps - 1 - i) * step)
    return _leaf(values, dtype, **options)


def from_numpy(array: np.ndarray) -> Tensor:
    """A copy, where PyTorch shares the memory."""
    return tensor(array, array.dtype)


def as_tensor(values: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
    if isinstance(values, Tensor):
        return values.to(device, dtype)
    return tensor(values, dtype, device=device)


def is_tensor(x: object) -> bool:
    return isinstance(x, Tensor)


# ---- Like another tensor ----


def _of_its_type(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def new(x: Tensor, *args: Any, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
        return make(*args, dtype=dtype or x.dtype, **options)

    return new


def _of_its_shape(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args, **options: _of_its_type(make)(x, x.shape, *args, **options)


new_empty = new_zeros = _of_its_type(ops.zeros)
new_ones = _of_its_type(ops.ones)
new_full = _of_its_type(full)
new_tensor = _of_its_type(tensor)
empty_like = zeros_like = _of_its_shape(ops.zeros)
ones_like = _of_its_shape(ops.ones)
full_like = _of_its_shape(full)


class FloatLimits(NamedTuple):
    min: float
    max: float
    eps: float
    tiny: float


def finfo(dtype: DTypeLike = float32) -> FloatLimits:
    """The limits of a float type, as Python numbers, so that they never promote a tensor."""
    limits = ml_dtypes.finfo(dtype)
    return FloatLimits(*map(float, (limits.min, limits.max, limits.eps, limits.tiny)))
