"""`xtrain.ops` under the name that it has in PyTorch, and with PyTorch's defaults."""

from numpy.typing import DTypeLike

from xtrain import ops
from xtrain.on_demand import on_demand
from xtrain.tensor import Tensor


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate)


# Given no `dim`, PyTorch guesses an axis, which is not always the last. So these two require it.


def softmax(x: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    return ops.softmax(x, dim, dtype=dtype)


def log_softmax(x: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    return ops.log_softmax(x, dim, dtype=dtype)


__getattr__, __dir__ = on_demand(__name__, "xtrain.ops", "xtrain.vocabulary")
