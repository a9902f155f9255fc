"""Matrix products. For y = a @ b, the gradients are dy @ b.T and a.T @ dy: two more products.

In 16-bit precision the operands are rounded first. In a linear layer the gradient of a float32
input, such as a master weight, still comes out of the product in float32.
"""

import math
from typing import Any

import numpy as np

import xtrain
from xtrain import backend
from xtrain.autograd import Op, fusable
from xtrain.backend.types import HALVES, Array, accumulator, float32
from xtrain.tensor import Tensor


def product_type(*tensors: Any) -> np.dtype:
    chosen = backend.current().dtype
    dtypes = {x.dtype for x in tensors if x is not None} if chosen == float32 else {chosen}
    return dtypes.pop() if dtypes < {*HALVES} else max(map(accumulator, dtypes))


def autocast(*tensors: Any) -> list[Any]:
    """The tensors in the one type that their product works in."""
    dtype = product_type(*tensors)
    return [x if x is None or x.dtype == dtype else x.to(dtype) for x in tensors]


class Linear(Op):
    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        self.x, self.weight = as_rows(x), weight  # (N, in), (out, in)
        return backend.matmul(self.x, weight.T, bias=bias).reshape(*x.shape[:-1], weight.shape[0])

    def backward(self, grad: Array) -> Any:
        dy = as_rows(grad)  # (N, out)
        into = [self.destination(i) if self.needs_grad(i) else None for i in (1, 2)]
        backend.weight_gradients(dy, self.x, *into)
        del self.x  # its gradient is as large, and can have its memory
        dx = self.input_gradient(dy) if self.needs_grad(0) else None
        return dx, *(place and place.array for place in into)

    def input_gradient(self, dy: Array) -> Array:
        dx, add = self.destination(0)
        backend.matmul(dy, self.weight, as_rows(dx), beta=add)  # (N, out) @ (out, in)
        return dx


def as_rows(x: Any) -> Any:
    """(..., C) as (N, C)."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _product_like(operand: Array, left: Array, right: Array) -> Array:
    """left @ right, laid out as `operand` is. If that was a transposed view, undoing the view in
    backward then gives a plain array, and nobody has to make a transposing copy."""
    if operand.strides[-1] > operand.strides[-2]:
        return backend.matmul(right.swapaxes(-1, -2), left.swapaxes(-1, -2)).swapaxes(-1, -2)
    return backend.matmul(left, right)


class MatMul(Op):
    """Two matrices, or two stacks of as many matrices, in one strided-batched call."""

    def forward(self, a: Array, b: Array, dtype: Any = None) -> Array:
        self.a, self.b = a, b
        return backend.matmul(a, b, backend.empty((*a.shape[:-1], b.shape[-1]), dtype or a.dtype))

    def backward(self, grad: Array) -> Any:
        a, b, grad = self.a, self.b, backend.cast(grad, self.a.dtype)
        da = _product_like(a, grad, b.swapaxes(-1, -2)) if self.needs_grad(0) else None
        db = _product_like(b, a.swapaxes(-1, -2), grad) if self.needs_grad(1) else None
        return da, db


@fusable
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x (..., in) @ weight (out, in).T + bias (out,)."""
    eight_bits = backend.current().precision == "fp8" and xtrain.ops.fp8.takes(weight)
    return (xtrain.ops.fp8.Fp8Linear if eight_bits else Linear).apply(*autocast(x, weight, bias))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b as in NumPy: leading axes broadcast, and a vector is a row or a column as needed."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    a, b = autocast(a, b)
    if b.ndim == 2:
        return MatMul.apply(as_rows(a), b).reshape(*a.shape[:-1], b.shape[1])
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = MatMul.apply(_as_stack(a, batch), _as_stack(b, batch))
    return y.reshape(*batch, *y.shape[1:])


def _as_stack(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    if x.shape[:-2] != batch:
        x = x + Tensor(backend.full((*batch, 1, 1), 0, x.dtype))
    return x.reshape(math.prod(batch), *x.shape[-2:])
