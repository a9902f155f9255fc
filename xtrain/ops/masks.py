"""Comparisons, which give masks of bools, and the bit operations, which also combine masks.

Their formulas end in `* _ONE`, since a fused program computes in floats: it holds a mask as 1 or 0.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.backend.types import Value, bool_, float64, int64, is_float, is_integer
from xtrain.ops.arithmetic import WHERE, Operand, Rule, pointwise, result_type, type_of, where
from xtrain.tensor import Tensor, tensor

_ONE = np.float32(1)


def compare(test: np.ufunc, a: Operand, b: Any) -> Tensor:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and {a.dtype, b.dtype} == {int64, float64}:
        a, b = a.to(float64), b.to(float64)  # or the integers would pass through float32
    return pointwise(_comparison(test), a, b, dtype=bool_)


@functools.cache
def _comparison(test: np.ufunc) -> Rule:
    return Rule(test.__name__, lambda a, b: test(a, b) * _ONE, [None, None])


def _bitwise(
    on_bits: np.ufunc, on_masks: Callable[[Value, Value], Value] | None = None
) -> Callable[[Operand, Operand], Tensor]:
    """An op on the bits of integers, and perhaps on masks. A float can only be meant as a mask."""
    name = on_bits.__name__
    for_integers = Rule(name, on_bits, [None, None], on_bits)
    for_masks = None
    if on_masks:
        for_masks = Rule(name, lambda a, b: on_masks(a != 0, b != 0) * _ONE, [None, None])

    def apply(a: Operand, b: Operand) -> Tensor:
        a, b = (tensor(x) if isinstance(x, np.ndarray) else x for x in (a, b))
        if is_integer(result_type([a, b])):
            return pointwise(for_integers, a, b)
        if not for_masks or is_integer(type_of(a)) or is_integer(type_of(b)):
            raise TypeError(f"{name} is not defined for {type_of(a)} and {type_of(b)}")
        return pointwise(for_masks, a, b, dtype=bool_)

    return apply


bitwise_and = _bitwise(np.bitwise_and, operator.and_)
bitwise_or = _bitwise(np.bitwise_or, operator.or_)
bitwise_xor = _bitwise(np.bitwise_xor, operator.ne)
bitwise_left_shift = _bitwise(np.left_shift)
bitwise_right_shift = _bitwise(np.right_shift)


def bitwise_not(x: Tensor) -> Tensor:
    return bitwise_xor(x, -1 if is_integer(x.dtype) else True)


def masked_fill(x: Tensor, mask: Tensor | np.ndarray, value: Operand) -> Tensor:
    """The value takes the type of x."""
    mask = mask if isinstance(mask, Tensor) else tensor(mask)
    if is_float(x.dtype):
        return pointwise(WHERE, mask, value, x, dtype=x.dtype)
    if isinstance(value, Tensor):
        return where(mask, value.to(result_type([x])), x)
    return where(mask, int(value) if is_integer(x.dtype) else bool(value), x)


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
