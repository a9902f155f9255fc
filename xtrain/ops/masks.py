"""Masks. A mask is a float32 tensor of ones and zeros, as a comparison gives."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.types import Array, Value, float32, int32
from xtrain.ops.arithmetic import WHERE, Operand, Rule, pointwise
from xtrain.tensor import Tensor, tensor


def compare(test: np.ufunc, a: Operand, b: Any) -> Tensor:
    """1 where the test holds, and 0 elsewhere."""
    return pointwise(_comparison(test), a, b, dtype=float32)


@functools.cache
def _comparison(test: np.ufunc) -> Rule:
    return Rule(test.__name__, lambda a, b: test(a, b) * np.float32(1), [None, None])


def _logical(combine: Callable[[Value, Value], Value]) -> Callable[[Tensor, Any], Tensor]:
    rule = Rule(combine.__name__, lambda a, b: combine(a != 0, b != 0) * np.float32(1), [None] * 2)

    def apply(a: Tensor, b: Any) -> Tensor:
        if isinstance(b, np.ndarray | np.bool_):
            b = tensor(b)
        if any(isinstance(x, Tensor) and x.dtype == int32 for x in (a, b)):
            raise TypeError("~, &, | and ^ work on masks, not on the bits of int32; use `x != 0`")
        return pointwise(rule, a, b, dtype=float32)

    return apply


logical_and = _logical(operator.and_)
logical_or = _logical(operator.or_)
logical_xor = _logical(operator.ne)


def masked_fill(x: Tensor, mask: Tensor | np.ndarray, value: Operand) -> Tensor:
    mask = mask if isinstance(mask, Tensor) else tensor(mask)
    if x.dtype == int32:
        value = value.to(int32) if isinstance(value, Tensor) else int(value)
    return pointwise(WHERE, mask, value, x, dtype=x.dtype)


def _diagonals(x: Tensor) -> Tensor:
    """For each place in x's matrices, how far it lies to the right of the main diagonal."""
    if x.ndim < 2:
        raise ValueError(f"a triangle is part of a matrix, and the shape is {x.shape}")
    rows, columns = (backend.arange(size) for size in x.shape[-2:])
    return Tensor(columns) - Tensor(rows[:, None])


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return masked_fill(x, _diagonals(x) > diagonal, 0)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return masked_fill(x, _diagonals(x) < diagonal, 0)


class SelectRows(Op):
    """Rows of a matrix, none of them twice. So the gradient has nothing to add up."""

    def forward(self, x: Array, ids: Array) -> Array:
        self.shape, self.ids = x.shape, ids
        return backend.take_rows(x, ids)

    def backward(self, grad: Array) -> Array:
        whole = backend.full(self.shape, 0, grad.dtype)
        backend.put_rows(whole, self.ids, grad)
        return whole


def select(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """x[key], where one item is a mask. The result's shape depends on it, so the host reads it."""
    arrays = [i for i, item in enumerate(key) if isinstance(item, Tensor | np.ndarray | list)]
    mask = _on_host(key[arrays[0]]) if len(arrays) == 1 else None
    if mask is None:
        raise IndexError("an index is integers and slices, with at most one mask; or ids alone")
    before, after = key[: arrays[0]], key[arrays[0] + 1 :]
    x = x[(*before, *[slice(None)] * mask.ndim, *after)]
    # The first axis that the mask covers. After a "..." it has to be counted from the end.
    axis = x.ndim - mask.ndim - _axes_left_by(after) if ... in before else _axes_left_by(before)
    end = axis + mask.ndim
    front, covered, back = x.shape[:axis], x.shape[axis:end], x.shape[end:]
    if covered != mask.shape:
        raise IndexError(f"a mask of shape {mask.shape} does not fit axes of shape {covered}")
    chosen = np.flatnonzero(mask)
    ids = np.arange(math.prod(front))[:, None] * mask.size + chosen
    rows = x.reshape(math.prod(front) * mask.size, math.prod(back))
    return SelectRows.apply(rows, tensor(ids.ravel())).reshape(*front, len(chosen), *back)


def _axes_left_by(items: tuple[Any, ...]) -> int:
    return sum(item is None or isinstance(item, slice) for item in items)


def _on_host(item: Any) -> np.ndarray | None:
    """The item as booleans, or None if it is no mask."""
    values = np.asarray(item)
    if not isinstance(item, Tensor) or item.dtype == int32:
        return values if values.dtype == bool else None
    if not ((values == 0) | (values == 1)).all():
        raise TypeError("an index in floats is a mask of 0 and 1; make ids with `.to(int32)`")
    return values != 0
