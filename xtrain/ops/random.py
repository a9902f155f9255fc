"""Random tensors, made on the device by a counter-based generator.

An element is a hash of the pass's key, the call's place in the pass, and the element's own number.
No state advances on the device, so a replayed step draws afresh once it is given a new key, and a
recomputed or resumed one draws the same again. The hash is in integers, so all devices agree.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from xtrain import backend, forward_pass
from xtrain.backend.types import Array, Shape, Value, ceil_div, float32, int32, int64, is_float
from xtrain.ops.arithmetic import where
from xtrain.ops.shapes import Sizes, checked_shape
from xtrain.tensor import Tensor, check_device, checked_type

ROW = 4096  # elements are numbered by row and column, so that no long `arange` has to be kept


def _top_bits(x: Value, count: int) -> Value:
    return (x >> (64 - count)) & (2**count - 1)  # the mask clears the copies of the sign bit


def _mix(x: Value) -> Value:
    """SplitMix64's hash: flipping any bit of x flips each bit of the result half of the time."""
    x = (x ^ _top_bits(x, 34)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _top_bits(x, 37)) * (0x94D049BB133111EB - 2**64)
    return x ^ _top_bits(x, 33)


def _random_bits(shape: Shape, bits: int) -> Array:
    """Integers from 0 to 2**bits - 1, in int64."""
    key, site, first = forward_pass.current().random.next_draw(shape)
    count = math.prod(shape)

    def hashed(key: Value, row: Value, column: Value) -> Value:
        element = first + row * ROW + column
        stream = _mix((key << 32) + site)
        return _top_bits(_mix(stream + element * (0x9E3779B97F4A7C15 - 2**64)), bits)

    rows = backend.arange(ceil_div(count, ROW), int32)[:, None]
    columns = backend.arange(min(count, ROW), int32)
    table = backend.elementwise(hashed, key, rows, columns, dtype=int64)
    return table.reshape(-1)[:count].reshape(shape)


def _float_type(dtype: DTypeLike | None, requires_grad: bool) -> np.dtype:
    dtype = checked_type(dtype or float32, requires_grad)
    if not is_float(dtype):
        raise TypeError(f"`rand` and `randn` give floats, not {dtype}; use `randint`")
    return dtype


def rand(
    *size: Sizes,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform from 0 to below 1."""
    check_device(device)
    dtype = _float_type(dtype, requires_grad)
    bits = ml_dtypes.finfo(dtype).nmant + 1  # any more would be rounded, and sometimes up to 1
    whole = _random_bits(checked_shape(size), bits)
    return Tensor(backend.elementwise(np.multiply, whole, 2.0**-bits, dtype=dtype), requires_grad)


def _box_muller(a: Value, b: Value) -> Value:
    """From two integers of 32 bits, one coordinate of a normally distributed point in the plane."""
    radius = np.sqrt(-2 * np.log((a + 0.5) * 2.0**-32))
    return radius * np.cos(b * (2 * math.pi * 2.0**-32))


def randn(
    *size: Sizes,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    check_device(device)
    shape, dtype = checked_shape(size), _float_type(dtype, requires_grad)
    a, b = _random_bits(shape, 32), _random_bits(shape, 32)
    return Tensor(backend.elementwise(_box_muller, a, b, dtype=dtype), requires_grad)


def randint(
    low: int = 0,
    high: int | Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`: uniform from `low` to below `high`."""
    check_device(device)
    if size is None and isinstance(high, Sequence):
        return randint(0, low, high, dtype=dtype)
    if size is None or isinstance(high, Sequence):
        raise TypeError("randint takes (high, size) or (low, high, size), with a tuple as size")
    if high is None:
        return randint(0, low, size, dtype=dtype)
    low, high = operator.index(low), operator.index(high)
    shape, span = checked_shape([size]), high - low
    dtype = checked_type(dtype or int64, False)
    if not 0 < span < 2**63 or not _holds(dtype, low, high - 1):
        raise ValueError(f"cannot draw {dtype} from {low} to below {high}")
    values = Tensor(_random_bits(shape, 63)) % span  # this favours small ones by span / 2**63
    if span > 2**40:  # where that could show, take the last of many tries that was in range
        for _ in range(24):
            tried = Tensor(_random_bits(shape, span.bit_length()))
            values = where(tried < span, tried, values)
    return (values + low if low else values).to(dtype)


def _holds(dtype: np.dtype, least: int, most: int) -> bool:
    """Whether a type has all the integers between these two."""
    if is_float(dtype):
        return max(-least, most) <= 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest <= least and most <= highest


def rand_like(x: Tensor, *, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    return rand(x.shape, dtype=dtype or x.dtype, **options)


def randn_like(x: Tensor, *, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    return randn(x.shape, dtype=dtype or x.dtype, **options)


def randint_like(x: Tensor, *bounds: Any, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    return randint(*bounds, size=x.shape, dtype=dtype or x.dtype, **options)  # type: ignore[misc]


def bernoulli(p: Tensor) -> Tensor:
    """1 with probability p, and otherwise 0, in the type of p."""
    return (rand(p.shape) < p).to(p.dtype)
