"""The methods of a Tensor that a plain step does not call. Most are ops under the same name."""

import math
from typing import Any

import numpy as np

from xtrain.backend.types import float32, int32
from xtrain.ops import activations, along, arithmetic, everyday, masks, matmuls, shapes, views
from xtrain.tensor import Tensor


def _length(x: Tensor) -> int:
    if not x.ndim:
        raise TypeError("a scalar tensor has no len()")
    return x.shape[0]


def _describe(x: Tensor) -> str:
    values = x.array if isinstance(x.array, np.ndarray) else f"on the GPU, shape={x.shape}"
    return f"Tensor({values}, dtype={x.dtype}{', requires_grad=True' * x.requires_grad})"


def _in_place(x: Tensor, other: Any) -> Any:
    """Nothing changes in place: Python goes on to make `x += y` mean `x = x + y`."""
    if x.requires_grad and x._edge is None:
        raise RuntimeError(
            "`p -= x` would make a new tensor, and leave the trained one as it was; "
            "change a parameter with `p.assign(p - x)`, or with an optimizer"
        )
    return NotImplemented


def _set_item(x: Tensor, key: Any, value: Any) -> None:
    raise TypeError("`x[i] = y` is not supported: make a new tensor with `ops.where` or `ops.cat`")


def _in_numpy(x: Tensor, function: Any, types: Any, args: Any, options: Any) -> Any:
    """`np.var(x)` works on a host copy. Left alone, it would call `x.var` with NumPy's options."""
    if args and args[0] is x and function not in (np.shape, np.ndim):
        args = x.numpy(), *args[1:]
    return np.empty(0).__array_function__(function, (), args, options)


OPS = {
    activations: "gelu softmax",
    along: "argmax cumsum gather topk",
    arithmetic: "add divide exp log multiply relu sigmoid sqrt subtract tanh",
    everyday: "abs clamp cos log_softmax logsumexp maximum minimum rsqrt silu sin softplus var",
    masks: "masked_fill tril triu",
    matmuls: "matmul",
    shapes: "chunk expand flatten squeeze unsqueeze",
    views: "split",
}
METHODS = {name: getattr(file, name) for file, names in OPS.items() for name in names.split()} | {
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "div": arithmetic.divide,
    "pow": everyday.power,
    "where": lambda x, condition, other: arithmetic.where(condition, x, other),
    "float": lambda x: x.to(float32),
    "long": lambda x: x.to(int32),
    "bool": lambda x: x != 0,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
    "numel": lambda x: math.prod(x.shape),
    "type_as": lambda x, other: x.to(other.dtype),
    "clone": lambda x: shapes.Expand.apply(x, x.shape),  # to its own shape: a copy
    "max": lambda x, dim=None, keepdim=False: along.extreme(x, dim, keepdim, largest=True),
    "min": lambda x, dim=None, keepdim=False: along.extreme(x, dim, keepdim, largest=False),
    "view": Tensor.reshape,
    "contiguous": lambda x: x,  # every op takes any strides
    "tolist": lambda x: x.numpy().tolist(),
    "__abs__": everyday.abs,
    "__rpow__": lambda x, base: everyday.power(base, x),
    "__invert__": lambda x: masks.just_one(x, True),
    **dict.fromkeys(["__and__", "__rand__"], masks.both),
    **dict.fromkeys(["__or__", "__ror__"], masks.either),
    **dict.fromkeys(["__xor__", "__rxor__"], masks.just_one),
    **dict.fromkeys(["__iadd__", "__isub__", "__imul__", "__itruediv__"], _in_place),
    "__setitem__": _set_item,
    "__format__": lambda x, spec: format(x.item(), spec) if spec else str(x),
    "__len__": _length,
    "__float__": lambda x: float(x.item()),
    "__int__": lambda x: int(x.item()),
    "__repr__": _describe,
    "__array_function__": _in_numpy,
}
for name, method in METHODS.items():
    setattr(Tensor, name, method)
