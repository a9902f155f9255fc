"""Pointwise functions and reductions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain import ops
from xtrain.backend.types import Value, accumulator, is_float
from xtrain.ops.along import TopK, extreme
from xtrain.ops.arithmetic import Operand, Rule, unary
from xtrain.ops.masks import bitwise_and, bitwise_not, bitwise_or, bitwise_xor
from xtrain.tensor import Axes, Tensor
from xtrain.vocabulary.creation import finfo

__all__ = [
    "addcdiv", "addcmul", "all", "allclose", "amin", "any", "argmin", "argsort", "bitwise_and",
    "bitwise_not", "bitwise_or", "bitwise_xor", "ceil", "clamp_max", "clamp_min", "clip", "div",
    "eq", "equal", "expm1", "floor", "ge", "greater", "gt", "isfinite", "isinf", "isnan", "le",
    "lerp", "less", "log1p", "log2", "logaddexp", "logical_and", "logical_not", "logical_or", "lt",
    "max", "min", "mul", "nan_to_num", "ne", "neg", "norm", "normalize", "reciprocal", "round",
    "sign", "sort", "square", "std", "sub", "trunc",
]  # fmt: skip

# ---- Pointwise ----


def _stepwise(name: str, value: Callable[[Value], Value], exact: Any = lambda x: x) -> Any:
    """Its slope is zero, so it passes on a gradient of zeros."""
    return unary(Rule(name, value, [lambda grad: np.where(False, grad, 0)], exact))


floor = _stepwise("floor", np.floor)
ceil = _stepwise("ceil", np.ceil)
trunc = _stepwise("trunc", np.trunc)
round = _stepwise("round", np.rint)  # a half goes to the even number


def _sign(x: Value) -> Value:
    return np.where(x > 0, 1, np.where(x < 0, -1, 0))


sign = _stepwise("sign", _sign, exact=_sign)
log1p = unary(Rule("log1p", np.log1p, [lambda grad, x: grad / (1 + x)]))
expm1 = unary(Rule("expm1", np.expm1, [lambda grad, y: grad * (y + 1)]))
clip, sub, mul = ops.clamp, ops.subtract, ops.multiply


def div(x: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode not in (None, "floor"):
        raise ValueError(f'rounding_mode is None or "floor", not {rounding_mode!r}')
    return x // other if rounding_mode else x / other


def neg(x: Tensor) -> Tensor:
    return -x


def square(x: Tensor) -> Tensor:
    return x**2


def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


def log2(x: Tensor) -> Tensor:
    # The quotient can miss a whole number by a rounding, and `floor` would then be off by one.
    y = ops.log(x.to(accumulator(x.dtype))) / math.log(2)
    whole = round(y.detach())
    y = ops.where(abs(whole - y) <= abs(whole) * 2e-7, y + (whole - y.detach()), y)
    return y.to(x.dtype) if is_float(x.dtype) else y


def clamp_min(x: Tensor, min: Operand) -> Tensor:
    return ops.clamp(x, min=min)


def clamp_max(x: Tensor, max: Operand) -> Tensor:
    return ops.clamp(x, max=max)


def lerp(x: Tensor, end: Tensor, weight: Operand) -> Tensor:
    if not isinstance(weight, Tensor) and weight >= 0.5:  # from the nearer end, which rounds less
        return end - (1 - weight) * (end - x)
    return x + weight * (end - x)


def addcmul(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    return x + value * tensor1 * tensor2


def addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    return x + value * tensor1 / tensor2


def logaddexp(x: Tensor, other: Tensor) -> Tensor:
    top = ops.maximum(x, other).detach()
    top = top.masked_fill(isinf(top), 0)  # inf - inf would be NaN
    return top + ops.log(ops.exp(x - top) + ops.exp(other - top))


def nan_to_num(
    x: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not is_float(x.dtype):
        return x.clone()
    largest = finfo(x.dtype).max
    y = x.masked_fill(x == math.inf, largest if posinf is None else posinf)
    y = y.masked_fill(x == -math.inf, -largest if neginf is None else neginf)
    return y.masked_fill(isnan(x), nan)


# ---- Tests ----

eq, ne = Tensor.__eq__, Tensor.__ne__
lt, le, gt, ge = Tensor.__lt__, Tensor.__le__, Tensor.__gt__, Tensor.__ge__
less, greater = lt, gt


def isnan(x: Tensor) -> Tensor:
    return x != x


def isinf(x: Tensor) -> Tensor:
    return abs(x) == math.inf


def isfinite(x: Tensor) -> Tensor:
    return abs(x) < math.inf


def logical_not(x: Tensor) -> Tensor:
    return x == 0


def logical_and(x: Tensor, other: Tensor) -> Tensor:
    return (x != 0) & (other != 0)


def logical_or(x: Tensor, other: Tensor) -> Tensor:
    return (x != 0) | (other != 0)


def any(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return (x != 0).sum(dim, keepdim) != 0


def all(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return (x == 0).sum(dim, keepdim) == 0


def equal(x: Tensor, other: Tensor) -> bool:
    return x.shape == other.shape and bool(all(x == other))


def allclose(x: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    return bool(np.allclose(np.asarray(x, float), np.asarray(other, float), rtol, atol))


# ---- Reductions ----

# The square root's slope at 0 is infinite. In a norm or a deviation, PyTorch takes it to be 0.
_root = unary(Rule("sqrt", np.sqrt, [lambda grad, y: np.where(y == 0, 0, grad * 0.5 / y)]))


def std(x: Tensor, *args: Any, **options: Any) -> Tensor:
    return _root(ops.var(x, *args, **options))


def norm(x: Tensor, p: float | str = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The vector norm of the elements along `dim`."""
    x = x.to(accumulator(x.dtype))
    if p in (2, "fro"):
        return _root((x * x).sum(dim, keepdim))
    if p == 1:
        return abs(x).sum(dim, keepdim)
    if p == math.inf:
        return abs(x).amax(dim, keepdim)
    raise ValueError(f"a norm's p is 1, 2 or inf, not {p!r}")


def normalize(x: Tensor, p: float = 2, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
    return (x / norm(x, p, dim, keepdim=True).clamp(min=eps)).to(x.dtype)


def amin(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return -(-x).amax(dim, keepdim)


def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return (-x).argmax(dim, keepdim)


def max(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | TopK:
    """Of everything; along an axis, with the indices; or of two tensors."""
    if isinstance(dim, Tensor):
        return ops.maximum(x, dim)
    return extreme(x, dim, keepdim, largest=True)


def min(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | TopK:
    if isinstance(dim, Tensor):
        return ops.minimum(x, dim)
    return extreme(x, dim, keepdim, largest=False)


def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> TopK:
    """It is always stable."""
    return ops.topk(x, x.shape[dim], dim, largest=descending)


def argsort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return sort(x, dim, descending).indices
