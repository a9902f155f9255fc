"""LayerNorm and RMSNorm, from basic ops."""

from xtrain.autograd import fusable
from xtrain.backend.types import accumulator
from xtrain.ops.arithmetic import sqrt
from xtrain.ops.matmuls import product_type
from xtrain.tensor import Tensor

Vector = Tensor | None  # as long as a row, or left out


@fusable
def standardize(x: Tensor, eps: float, centre: bool) -> Tensor:
    x = x.to(accumulator(x.dtype))
    if centre:
        x = x - x.mean(-1, keepdim=True)
    return x / sqrt((x * x).mean(-1, keepdim=True) + eps)


def layer_norm(x: Tensor, weight: Vector = None, bias: Vector = None, eps: float = 1e-5) -> Tensor:
    """Each row less its mean, over its standard deviation, times `weight`, plus `bias`."""
    return _norm(x, weight, bias, eps, centre=True)


def rms_norm(x: Tensor, weight: Vector = None, eps: float = 1e-5) -> Tensor:
    """Each row over its root mean square, times `weight`."""
    return _norm(x, weight, None, eps, centre=False)


def _norm(x: Tensor, weight: Vector, bias: Vector, eps: float, centre: bool) -> Tensor:
    for name, vector in ("weight", weight), ("bias", bias):
        if vector is not None and getattr(vector, "shape", None) != x.shape[-1:]:
            found = f"has shape {vector.shape}" if isinstance(vector, Tensor) else f"is {vector}"
            raise ValueError(f"the norm's {name} {found}, not a tensor of shape {x.shape[-1:]}")
    y = standardize(x, eps, centre)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return y.to(product_type(x))  # a matrix product comes next
