"""Making a tensor, and PyTorch's other ways to give one a new shape."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from xtrain import backend
from xtrain.aliases import expanded, kinship_of
from xtrain.autograd import Op
from xtrain.backend.strides import Layout
from xtrain.backend.types import (
    EXACT,
    Array,
    Destination,
    Shape,
    accumulator,
    ceil_div,
    float32,
    int32,
    int64,
    is_integer,
)
from xtrain.ops import joins, views
from xtrain.ops.reductions import axes_of
from xtrain.tensor import Axes, Tensor, as_shape, check_device, checked_type, tensor

Sizes = int | Sequence[int]  # an argument of either `f(2, 3)` or `f((2, 3))`


def checked_shape(sizes: Sequence[Sizes]) -> Shape:
    shape = tuple(map(operator.index, as_shape(sizes)))
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {shape} has a negative size")
    return shape


def _filled(
    sizes: Sequence[Sizes],
    value: float,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    check_device(device)
    shape = checked_shape(sizes)
    dtype = checked_type(dtype or float32, requires_grad)
    return Tensor(backend.full(shape, value, dtype), requires_grad)


def zeros(*size: Sizes, **options: Any) -> Tensor:
    return _filled(size, 0, **options)


def ones(*size: Sizes, **options: Any) -> Tensor:
    return _filled(size, 1, **options)


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """int64 if the arguments are integers. The device makes it, so a step can be replayed."""
    check_device(device)
    if end is None:
        start, end = 0, start
    start, end, step = (x.item() if isinstance(x, Tensor) else x for x in (start, end, step))
    if not step or (end - start) / step < 0:
        raise ValueError(f"steps of {step} do not lead from {start} to {end}")
    whole = all(isinstance(x, int | np.integer) for x in (start, end, step))
    dtype = checked_type(dtype or (int64 if whole else float32), False)
    count = len(range(*map(int, (start, end, step)))) if whole else math.ceil((end - start) / step)
    if whole and is_integer(dtype) and count <= EXACT:
        places = backend.arange(count, int32)
        return Tensor(backend.elementwise(lambda i: start + i * step, places, dtype=dtype))
    if max(count, abs(start), abs(end), abs(end - start)) > EXACT:
        return tensor(start + np.arange(count) * step, dtype)
    places = backend.cast(backend.arange(count), accumulator(dtype))
    return Tensor(backend.elementwise(lambda i: start + i * step, places, dtype=dtype))


def squeeze(x: Tensor, dim: Axes = None) -> Tensor:
    axes = axes_of(x, dim)
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = normalize_axis_index(dim, x.ndim + 1)
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, last = (normalize_axis_index(dim, x.ndim or 1) for dim in (start_dim, end_dim))
    if first > last:
        raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


class Expand(Op):
    def forward(self, x: Array, shape: Shape) -> Array:
        return backend.deposit(x, Destination(backend.empty(shape, x.dtype)))

    def backward(self, grad: Array) -> Array:
        return grad  # the tape sums over the copies


def expand(x: Tensor, *sizes: Sizes) -> Tensor:
    """Repeat along axes of size 1, and along new ones in front. -1 keeps a size."""
    asked = as_shape(sizes)
    current = (-1,) * (len(asked) - x.ndim) + x.shape  # -1 for the new axes
    pairs = list(zip(asked, current, strict=False))
    shape = tuple(old if new == -1 else new for new, old in pairs)
    fits = all(new in (-1, old) or old in (-1, 1) for new, old in pairs)
    if not fits or len(asked) < x.ndim or min(shape, default=0) < 0:
        raise ValueError(f"cannot expand shape {x.shape} to {asked}")
    return x if shape == x.shape else expanded(x, Expand.apply(x, shape))


def clone(x: Tensor) -> Tensor:
    return Expand.apply(x, x.shape)  # which copies


def contiguous(x: Tensor) -> Tensor:
    """Every op takes any strides. This copies where PyTorch does, for the sake of later writes."""
    if x.kinship is None:  # it is no view
        return x
    has_gaps = not Layout.of(x.array).is_contiguous()
    return clone(x) if has_gaps or kinship_of(x).family.read_only else x


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    shapes = {x.shape for x in tensors}
    if len(shapes) != 1:
        raise ValueError(f"stack takes tensors of one shape, not {sorted(shapes)}")
    return joins.cat([unsqueeze(x, dim) for x in tensors], dim)


def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` parts, all of one size except the last."""
    if chunks < 1:
        raise ValueError(f"chunks must be at least 1, not {chunks}")
    if x.shape[dim] == 0:
        return views.split(x, [0] * chunks, dim)
    return views.split(x, ceil_div(x.shape[dim], chunks), dim)
