"""GELU in its tanh form, as formulas for `elementwise`.

    gelu(x) = x * gate,  where gate = (1 + tanh(u)) / 2  and  u = √(2/π) (x + 0.044715 x³)
    gelu'(x) = gate + x * gate',  where gate' = 2 gate (1 - gate) u'

The functions update their temporaries in place, which on the CPU saves an allocation per operation.
"""

import math

import numpy as np

from xtrain.backend.types import Value

# u = _LINEAR * x + _CUBIC * x³
_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _gate(x: Value, square: Value) -> Value:
    """Computed as 1 / (1 + exp(-2u)), since NumPy's exp is several times faster than its tanh."""
    exponent = square * (-2 * _CUBIC)
    exponent -= 2 * _LINEAR
    exponent *= x
    denominator = np.exp(exponent)
    denominator += 1
    return 1 / denominator


def gelu(x: Value) -> Value:
    y = _gate(x, x * x)
    y *= x
    return y


def gelu_and_slope(x: Value) -> tuple[Value, Value]:
    square = x * x
    gate = _gate(x, square)
    y = x * gate
    slope = square  # its memory is reused
    slope *= 6 * _CUBIC
    slope += 2 * _LINEAR  # 2 u'
    slope *= y
    slope *= 1 - gate  # x * gate'
    slope += gate
    return y, slope


def gelu_backward(grad: Value, x: Value) -> Value:
    return grad * gelu_and_slope(x)[1]


def gelu_by_tanh(x: Value) -> Value:
    half = 0.5 * x
    return half * np.tanh(x * (x * x * _CUBIC + _LINEAR)) + half


def gelu_backward_by_tanh(grad: Value, x: Value) -> Value:
    square = x * x
    t = np.tanh(x * (square * _CUBIC + _LINEAR))
    inner = x * (square * (1.5 * _CUBIC) + 0.5 * _LINEAR)
    return grad * (inner * (1 - t * t) + (0.5 * t + 0.5))
