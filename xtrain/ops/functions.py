"""More of PyTorch's mathematics. Each is a pointwise rule or a short composition, so all fuse.

Where a slope is a matter of convention, as at a bound or a tie, it is PyTorch's.
"""

import functools
import math

import numpy as np
from numpy.typing import DTypeLike

from xtrain.backend.types import Value, accumulator, bool_, int64, is_float
from xtrain.ops.arithmetic import (
    Operand,
    Rule,
    exp,
    log,
    pointwise,
    result_type,
    same,
    sigmoid,
    unary,
    where,
)  # fmt: skip
from xtrain.ops.reductions import axes_of
from xtrain.tensor import Axes, Tensor


def _share(grad: Value, loses: Value, ties: Value) -> Value:
    """The winner of a comparison gets the gradient, and in a tie each side gets half."""
    return np.where(loses, 0, np.where(ties, grad * 0.5, grad))


def _for_the_exponent(grad: Value, a: Value, b: Value, y: Value) -> Value:
    with np.errstate(all="ignore"):  # the base may be a plain 0, whose log the host takes
        return np.where((a == 0) & (b >= 0), 0, grad * y * np.log(a))


def _integer_power(a: Value, b: Value) -> Value:
    """A negative power is cut to 0, unless the base is 1 or -1."""
    power = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, power)


def _clamped(a: Value, b: Value, c: Value) -> Value:
    return np.minimum(np.maximum(a, b), c)


ABS = Rule("abs", np.abs, [lambda grad, x: grad * np.sign(x)], np.abs)
SIN = Rule("sin", np.sin, [lambda grad, x: grad * np.cos(x)])
COS = Rule("cos", np.cos, [lambda grad, x: -grad * np.sin(x)])
RSQRT = Rule("rsqrt", lambda x: 1 / np.sqrt(x), [lambda grad, y: grad * -0.5 * y * y * y])
MAXIMUM = Rule(
    "maximum",
    lambda a, b: np.maximum(a, b),
    [
        lambda grad, a, b: _share(grad, a < b, a == b),
        lambda grad, a, b: _share(grad, a > b, a == b),
    ],
    np.maximum,
)
MINIMUM = Rule("minimum", lambda a, b: np.minimum(a, b), MAXIMUM.gradients[::-1], np.minimum)
CLAMP = Rule(
    "clamp",
    _clamped,
    [
        lambda grad, a, b, c: np.where((a >= b) & (a <= c), grad, 0),
        lambda grad, a, b, c: np.where((a < b) & (b < c), grad, 0),
        lambda grad, a, b, c: np.where((a > c) | (c < b), grad, 0),
    ],
    _clamped,
)
POWER = Rule(
    "power",
    np.power,
    [lambda grad, a, b: np.where(b == 0, 0, grad * b * np.power(a, b - 1)), _for_the_exponent],
    _integer_power,
)
FLOOR_DIVIDE = Rule("floor_divide", np.floor_divide, [None, None], np.floor_divide)
REMAINDER = Rule(
    "remainder", np.remainder, [same, lambda grad, a, b: -grad * (a // b)], np.remainder
)

sin = unary(SIN)
cos = unary(COS)
rsqrt = unary(RSQRT)


def abs(x: Tensor) -> Tensor:
    return pointwise(ABS, x)


def maximum(x: Operand, other: Operand) -> Tensor:
    return pointwise(MAXIMUM, x, other)


def minimum(x: Operand, other: Operand) -> Tensor:
    return pointwise(MINIMUM, x, other)


def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise ValueError("clamp needs `min`, `max` or both")
    dtype = result_type([x, *bounds])
    lowest, highest = (-math.inf, math.inf) if is_float(dtype) else (-(2**63), 2**63 - 1)
    low = lowest if min is None else min
    high = highest if max is None else max
    return pointwise(CLAMP, x, low, high, dtype=dtype)


def floor_divide(x: Operand, other: Operand) -> Tensor:
    return pointwise(FLOOR_DIVIDE, x, _divisor(x, other))


def remainder(x: Operand, other: Operand) -> Tensor:
    """It has the divisor's sign, as in Python."""
    return pointwise(REMAINDER, x, _divisor(x, other))


def _divisor(x: Operand, other: Operand) -> Operand:
    """A GPU cannot raise an error, so the host checks what it can see."""
    dtype = result_type([x, other])
    if dtype == bool_:
        raise TypeError("bools cannot be divided; use `.long()` to count with them")
    if dtype == int64 and np.isscalar(other) and other == 0:
        raise ZeroDivisionError("integers were divided by zero")
    return other


def power(x: Operand, exponent: Operand) -> Tensor:
    if isinstance(x, Tensor) and not isinstance(exponent, Tensor):
        if is_float(result_type([x, exponent])):
            return pointwise(_constant_power(float(exponent)), x)
        if exponent < 0:
            raise ValueError("integers have no negative powers; use `.float()` first")
    return pointwise(POWER, x, exponent)


@functools.lru_cache(maxsize=64)
def _constant_power(n: float) -> Rule:
    def gradient(grad: Value, x: Value) -> Value:
        if n == 0:
            return np.where(False, grad, 0)  # zeros, even where `grad * 0` would be NaN
        return grad * n * _raised(x, n - 1)

    return Rule("power", lambda x: _raised(x, n), [gradient])


def _raised(x: Value, n: float) -> Value:
    """Multiplications and square roots cost a tenth of what a general power does."""
    if n in (1, 2, 3, 4):
        return functools.reduce(np.multiply, [x] * int(n))
    if n == 0.5:
        return np.sqrt(x)
    if n in (-0.5, -1, -2):
        return 1 / _raised(x, -n)
    return x**n


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x is above the threshold."""

    def value(x: Value) -> Value:
        z = x * beta
        return np.where(z > threshold, x, (np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))) / beta)

    def gradient(grad: Value, x: Value) -> Value:
        return np.where(x * beta > threshold, grad, grad / (1 + np.exp(x * -beta)))

    return pointwise(Rule("softplus", value, [gradient]), x)


def _largest(x: Tensor, dim: Axes) -> Tensor:
    """Subtracted from the exponents, it keeps their powers finite."""
    if x.numel() == 0:  # which has no maximum
        return x.detach().sum(dim, keepdim=True)
    return x.detach().amax(dim, keepdim=True)


def _dropping(axes: tuple[int, ...], y: Tensor) -> Tensor:
    """A sum fuses only while it keeps its axis, so the axis is dropped last."""
    return y.reshape([size for axis, size in enumerate(y.shape) if axis not in axes])


def log_softmax(x: Tensor, dim: int = -1, *, dtype: DTypeLike | None = None) -> Tensor:
    x = x.to(accumulator(np.dtype(dtype or x.dtype)))
    x = x - _largest(x, dim)
    return x - log(exp(x).sum(dim, keepdim=True))


def logsumexp(x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    x = x.to(accumulator(x.dtype))
    top = _largest(x, dim)
    top = where(abs(top) == math.inf, 0, top)  # inf - inf would be NaN
    y = log(exp(x - top).sum(dim, keepdim=True)) + top
    return y if keepdim else _dropping(axes_of(x, dim), y)


def var(
    x: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The summed squared deviations, over their number less `correction`: 1 if unbiased."""
    if isinstance(dim, bool):  # PyTorch's var(unbiased)
        return var(x, None, dim, keepdim, correction=correction)
    x, axes = x.to(accumulator(x.dtype)), axes_of(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    if correction is None:
        correction = 1 if unbiased else 0
    freedom = max(0, count - correction)
    y = ((x - x.mean(dim, keepdim=True)) ** 2).sum(dim, keepdim=True) / freedom
    return y if keepdim else _dropping(axes, y)
