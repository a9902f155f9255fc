"""LayerNorm and RMSNorm, from basic ops.

Read `standardize` and `_norm`. The rest accepts two orders of arguments, ours and PyTorch's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xtrain.autograd import fusable
from xtrain.backend.types import accumulator
from xtrain.ops.arithmetic import sqrt
from xtrain.ops.matmuls import matmul_type
from xtrain.tensor import Tensor

Vector = Tensor | None  # as long as a row, or left out


@fusable
def standardize(x: Tensor, eps: float, centre: bool) -> Tensor:
    """Each row scaled to a mean square of 1. With `centre`, its mean is subtracted first."""
    x = x.to(accumulator(x.dtype))
    if centre:
        x = x - x.mean(-1, keepdim=True)
    return x / sqrt((x * x).mean(-1, keepdim=True) + eps)


def _layer_norm(x: Tensor, weight: Vector = None, bias: Vector = None, eps: float = 1e-5) -> Tensor:
    return _norm(x, weight, bias, eps, centre=True)


def _rms_norm(x: Tensor, weight: Vector = None, eps: float | None = 1e-5) -> Tensor:
    if eps is None:
        eps = float(np.finfo(accumulator(x.dtype)).eps)
    return _norm(x, weight, None, eps, centre=False)


def _norm(x: Tensor, weight: Vector, bias: Vector, eps: float, centre: bool) -> Tensor:
    for name, vector in ("weight", weight), ("bias", bias):
        if vector is not None and getattr(vector, "shape", None) != x.shape[-1:]:
            found = f"has shape {vector.shape}" if isinstance(vector, Tensor) else f"is {vector}"
            raise ValueError(f"the norm's {name} {found}, not a tensor of shape {x.shape[-1:]}")
    y = standardize(x, eps, centre)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    # A matmul usually follows, so mixed precision rounds to 16 bits here. In fp32 nothing changes.
    return y.to(matmul_type(x))


# ---- As in PyTorch, the shape of a row may be given after x ----


def layer_norm(x: Tensor, *args: Any, normalized_shape: Any = None, **options: Any) -> Tensor:
    """`(x, weight, bias, eps)`: (x - mean) / standard deviation * weight + bias, for each row."""
    if args and isinstance(args[0], Sequence):
        normalized_shape, args = args[0], args[1:]
    _check_row(x, normalized_shape)
    return _layer_norm(x, *args, **options)


def rms_norm(x: Tensor, *args: Any, normalized_shape: Any = None, **options: Any) -> Tensor:
    """`(x, weight, eps)`: x / root mean square * weight, for each row."""
    if args and isinstance(args[0], Sequence):
        normalized_shape, args = args[0], args[1:]
    _check_row(x, normalized_shape)
    if normalized_shape is not None and len(args) < 2:
        options.setdefault("eps", None)  # PyTorch's form has PyTorch's default
    return _rms_norm(x, *args, **options)


def _check_row(x: Tensor, shape: Sequence[int] | None) -> None:
    if shape is not None and tuple(shape) != x.shape[-1:]:
        raise ValueError(f"a norm works along the last axis of {x.shape} alone, not over {shape}")
