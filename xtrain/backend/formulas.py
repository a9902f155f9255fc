"""GELU in its tanh form, as formulas for `elementwise`.

They update their temporaries in place, which on the CPU saves an allocation per operation.
"""

import math
from typing import Any

import numpy as np

_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _gate(x: Any, square: Any) -> Any:
    """How much of x gets through: (1 + tanh(u)) / 2, with u = √(2/π) (x + 0.044715 x³).

    That equals 1 / (1 + exp(-2u)), and NumPy's exp is several times faster than its tanh.
    """
    gate = square * (-2 * _CUBIC)
    gate -= 2 * _LINEAR
    gate *= x
    gate = np.exp(gate)
    gate += 1
    return 1 / gate


def gelu(x: Any) -> Any:
    y = _gate(x, x * x)
    y *= x
    return y


def gelu_and_slope(x: Any) -> tuple[Any, Any]:
    """The slope is gate + x * gate', where gate' = 2 gate (1 - gate) times the slope of u."""
    slope = x * x
    gate = _gate(x, slope)
    y = x * gate
    slope *= 6 * _CUBIC
    slope += 2 * _LINEAR
    slope *= y
    slope *= 1 - gate
    slope += gate
    return y, slope


def gelu_backward(grad: Any, x: Any) -> Any:
    return grad * gelu_and_slope(x)[1]
