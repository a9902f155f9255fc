"""Ops along one axis that pointwise rules and sums cannot spell: picking, ranking, running sums.

Their primitives work along the last axis, so another axis changes places with that one and back.
"""

import operator
from typing import NamedTuple

from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.types import Array, accumulator, is_float, is_integer
from xtrain.ops.shapes import flatten, squeeze
from xtrain.tensor import Tensor


def _swapped(x: Tensor, dim: int) -> Tensor:
    """With axis `dim` last. A scalar counts as one row of one."""
    x = x if x.ndim else x.reshape(1)
    return x if normalize_axis_index(dim, x.ndim) == x.ndim - 1 else x.transpose(dim, -1)


def _restored(y: Tensor, dim: int, like: Tensor) -> Tensor:
    return _swapped(y, dim) if like.ndim else squeeze(y)


class Gather(Op):
    def forward(self, x: Array, ids: Array) -> Array:
        self.shape, self.ids = x.shape, ids
        return backend.take_along(x, ids)

    def backward(self, grad: Array) -> Array:
        may_repeat = self.ids.shape[-1] > 1  # then there are sums, and those are not kept in bf16
        whole = backend.full(self.shape, 0, accumulator(grad.dtype) if may_repeat else grad.dtype)
        backend.add_along(grad, self.ids, whole)
        return whole


class RunningSums(Op):
    def forward(self, x: Array) -> Array:
        return backend.running_sums(x, False)

    def backward(self, grad: Array) -> Array:
        return backend.running_sums(grad, True)


class TopColumns(Op):
    def forward(self, x: Array, count: int, largest: bool) -> Array:
        return backend.top_columns(x, count, largest)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """For matrices and dim 1, result[i, j] = x[i, index[i, j]]; and so for any axis."""
    if not is_integer(index.dtype):
        raise TypeError(f"gather takes an index of integers, not {index.dtype}; use `.long()`")
    fits = (x.ndim or 1) == (index.ndim or 1)
    if fits:
        rows, ids = _swapped(x, dim), _swapped(index, dim)
        fits = all(n <= m for n, m in zip(ids.shape[:-1], rows.shape, strict=False))
    if not fits:
        raise ValueError(f"an index of shape {index.shape} does not fit {x.shape} along axis {dim}")
    if ids.shape[:-1] != rows.shape[:-1]:
        rows = rows[tuple(map(slice, ids.shape[:-1]))]
    return _restored(Gather.apply(rows, ids), dim, index)


def cumsum(x: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    if dtype is not None:
        return cumsum(x.to(dtype), dim).to(dtype)
    return _restored(RunningSums.apply(_swapped(x, dim)), dim, x)


def _top(x: Tensor, count: int, dim: int, largest: bool) -> Tensor:
    rows = _swapped(x.detach(), dim)
    if not 0 <= count <= rows.shape[-1]:
        raise ValueError(f"cannot take the best {count} along axis {dim} of shape {x.shape}")
    return _restored(TopColumns.apply(rows, int(count), bool(largest)), dim, x)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The best come first, whatever `sorted` is, and of equal values the earlier one."""
    indices = _top(x, k, dim, largest)
    return TopK(gather(x, dim, indices), indices)


def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first maximum. Without `dim`, its index in the flattened tensor."""
    if dim is None:
        return _top(flatten(x), 1, 0, True).reshape([1] * x.ndim if keepdim else [])
    indices = _top(x, 1, dim, True)
    return indices if keepdim else squeeze(indices, dim)


def extreme(x: Tensor, dim: int | None, keepdim: bool, largest: bool) -> Tensor | TopK:
    """`x.max` and `x.min`: of everything, or along an axis and with the indices."""
    # The smallest is the largest in the reversed order. So a NaN wins both times, as in PyTorch.
    reverse = operator.neg if is_float(x.dtype) else operator.invert  # -(-2**63) would wrap
    if dim is None:  # equal elements share the gradient, as in PyTorch
        return (x.amax() if largest else reverse(reverse(x).amax())).to(x.dtype)
    indices = _top(x if largest else reverse(x), 1, dim, True)
    best = TopK(gather(x, dim, indices), indices)
    return best if keepdim else TopK(*(squeeze(part, dim) for part in best))
