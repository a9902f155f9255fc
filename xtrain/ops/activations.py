"""What sits between the matmuls: activation functions, softmax and dropout."""

import math

import numpy as np
from numpy.typing import DTypeLike

from xtrain import backend, forward_pass
from xtrain.autograd import Op, fusable
from xtrain.backend import formulas, program
from xtrain.backend.types import Array, Mask
from xtrain.ops.arithmetic import Rule, as_float, sigmoid, unary
from xtrain.ops.views import split
from xtrain.tensor import Tensor

ERF = Rule("erf", program.erf, [lambda grad, x: grad * (2 / math.sqrt(math.pi)) * np.exp(-x * x)])
erf = unary(ERF)


class Gelu(Op):
    """It saves the derivative instead of x, so that backward is one multiplication."""

    asynchronous = True

    def forward(self, x: Array) -> Array:
        if not self.needs_grad(0):
            return backend.elementwise(formulas.gelu, x)
        y, self.slope = backend.empty(x.shape, x.dtype), backend.empty(x.shape, x.dtype)
        backend.elementwise(formulas.gelu_and_slope, x, out=(y, self.slope))
        return y

    def backward(self, grad: Array) -> Array:
        return backend.elementwise(np.multiply, grad, self.slope, out=self.slope)


class Softmax(Op):
    def forward(self, x: Array, scale: float, causal: bool) -> Array:
        self.scale = scale
        self.y = backend.softmax(as_float(x), scale, causal)
        return self.y

    def backward(self, grad: Array) -> Array:
        return backend.softmax_backward(grad, self.y, self.scale)


class Dropout(Op):
    def forward(self, x: Array, mask: Mask) -> Array:
        self.mask = mask
        return backend.dropout(as_float(x), mask)

    def backward(self, grad: Array) -> Array:
        return backend.dropout(grad, self.mask)


def gelu(x: Tensor, approximate: str = "tanh") -> Tensor:
    """x times the chance that a normal variable is below x: by GPT-2's formula, or exactly."""
    if approximate == "tanh":
        return tanh_gelu(x)
    if approximate != "none":
        raise ValueError(f'approximate is "tanh" or "none", not {approximate!r}')
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


@fusable
def tanh_gelu(x: Tensor) -> Tensor:
    return Gelu.apply(x)


def swiglu(x: Tensor) -> Tensor:
    """(..., 2H) to (..., H): the first half, through SiLU, gates the second."""
    gate, up = split(x, [x.shape[-1] // 2] * 2, -1)
    return gate * sigmoid(gate) * up


def softmax(
    x: Tensor,
    dim: int = -1,
    scale: float = 1.0,
    causal: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """softmax(scale * x). If causal, x is (..., T, T), and row i sees only columns 0 to i."""
    if dtype is not None:
        x = x.to(dtype)
    if causal and (x.ndim < 2 or x.shape[-1] != x.shape[-2]):
        raise ValueError(f"a causal softmax needs square matrices, not shape {x.shape}")
    if causal and dim not in (-1, x.ndim - 1):
        raise ValueError(f"a causal softmax works along the last axis, not axis {dim}")
    if not x.ndim:
        return softmax(x.reshape(1), dim, scale).reshape(())
    if dim in (-1, x.ndim - 1):
        return Softmax.apply(x, scale, causal)
    return Softmax.apply(x.transpose(dim, -1), scale, causal).transpose(dim, -1)


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability p, and scale up the others to keep the mean.

    Axis 0 must count sequences, so that a trainer's masks do not depend on how it splits a batch.
    """
    if not training:
        return x
    mask = forward_pass.current().random.next_mask(p, x.shape[:-1])
    return x if mask is None else drop(x, mask)


@fusable
def drop(x: Tensor, mask: Mask) -> Tensor:
    """Dropout with a given mask."""
    return Dropout.apply(x, mask)
