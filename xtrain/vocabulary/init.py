"""`nn.init`: each function overwrites a tensor, and returns it. `manual_seed` seeds them."""

import functools
import math
import statistics
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from xtrain import forward_pass, nn
from xtrain.autograd import Function, no_grad
from xtrain.nn.initial import blank, uniform
from xtrain.tensor import Tensor
from xtrain.tensor import tensor as from_host


def _set(tensor: Tensor, values: ArrayLike) -> Tensor:
    values = np.broadcast_to(values, tensor.shape)
    if isinstance(tensor, nn.Parameter):
        tensor.assign(values)
    else:
        with no_grad():
            tensor.copy_(from_host(values, tensor.dtype))
    return tensor


def _generator() -> np.random.Generator:
    return np.random.default_rng(forward_pass.current().random.seeds.spawn(1)[0])


def _unless_blank(function: Function) -> Function:
    """Inside `nn.blank_weights()` nobody wants the values, and they take seconds to draw."""

    @functools.wraps(function)
    def call(tensor: Tensor, *args: Any, **options: Any) -> Tensor:
        return tensor if blank.get() else function(tensor, *args, **options)

    return call  # type: ignore[return-value]


def constant_(tensor: Tensor, val: float) -> Tensor:
    return _set(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    return _set(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return _set(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    rows, columns = tensor.shape
    return _set(tensor, np.eye(rows, columns))


@_unless_blank
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return _set(tensor, mean + nn.normal(tensor.shape, std))


@_unless_blank
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    return _set(tensor, uniform(tensor.shape, a, b))


@_unless_blank
def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """Values outside [a, b] are drawn again."""
    normal = statistics.NormalDist(mean, std)
    if normal.cdf(b) - normal.cdf(a) < 1e-3:
        raise ValueError(f"almost no value with mean {mean} and std {std} lies in [{a}, {b}]")
    generator, values = _generator(), np.empty(tensor.numel())
    outside = np.arange(len(values))
    while len(outside):
        values[outside] = drawn = generator.normal(mean, std, len(outside))
        outside = outside[(drawn < a) | (drawn > b)]
    return _set(tensor, values.reshape(tensor.shape))


@_unless_blank
def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    rows, columns = len(tensor), tensor.numel() // len(tensor)
    q, r = np.linalg.qr(_generator().standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diagonal(r))  # so that every orthogonal matrix is equally likely
    return _set(tensor, gain * (q if rows >= columns else q.T).reshape(tensor.shape))


# ---- Scaled by the numbers of inputs and outputs. Uniform on [-b, b] has a std of b / √3 ----


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        return math.sqrt(2 / (1 + slope**2))
    gains = {"linear": 1, "conv1d": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": math.sqrt(2)}
    if nonlinearity not in gains:
        raise ValueError(f"the gain of {nonlinearity!r} is not known")
    return gains[nonlinearity]


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ValueError(f"a weight of shape {tensor.shape} has no inputs and outputs to count")
    taps = math.prod(tensor.shape[2:])
    return {"fan_in": tensor.shape[1] * taps, "fan_out": tensor.shape[0] * taps}


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, std=gain * math.sqrt(2 / sum(_fans(tensor).values())))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return normal_(tensor, std=calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode]))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    bound = calculate_gain(nonlinearity, a) * math.sqrt(3 / _fans(tensor)[mode])
    return uniform_(tensor, -bound, bound)
