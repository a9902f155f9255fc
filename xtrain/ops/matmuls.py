"""Matrix multiplication. For y = a @ b, the gradients are dy @ b.T and a.T @ dy: two more matmuls.

In mixed precision the operands are first rounded to 16 bits. In a linear layer, the gradient of a
float32 input, such as a master weight, still comes out of the matmul in float32.
"""

import math
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.autograd import Op, fusable
from xtrain.backend import as_rows
from xtrain.backend.types import HALVES, Array, Shape, float32, float64, is_integer
from xtrain.ops import fp8
from xtrain.tensor import Tensor


class Linear(Op):
    asynchronous = True

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        self.x, self.weight = as_rows(x), weight  # (N, in), (out, in)
        y = backend.matmul(self.x, weight.T, bias=bias)  # (N, out)
        return y.reshape(*x.shape[:-1], weight.shape[0])

    def backward(self, grad: Array) -> tuple[Array, Array, Array]:
        """dweight = dy.T @ x, dbias = dy.sum(0), and dx = dy @ weight."""
        dy = as_rows(grad)  # (N, out)
        dweight = self.destination(1) if self.needs_grad(1) else None
        dbias = self.destination(2) if self.needs_grad(2) else None
        backend.weight_gradients(dy, self.x, dweight, dbias)
        del self.x  # freed now, so that dx can reuse its memory
        dx = self.input_gradient(dy) if self.needs_grad(0) else None
        return dx, dweight.array if dweight else None, dbias.array if dbias else None

    def input_gradient(self, dy: Array) -> Array:
        into = self.destination(0)
        beta = 1 if into.add else 0  # 1 adds the result to what is there
        backend.matmul(dy, self.weight, as_rows(into.array), beta=beta)  # (N, out) @ (out, in)
        return into.array


@fusable
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x (..., in) @ weight (out, in).T + bias (out,)."""
    op = fp8.Fp8Linear if fp8.takes(weight) else Linear
    return op.apply(*autocast(x, weight, bias))


class MatMul(Op):
    """Two matrices, or two stacks of as many matrices, in one batched call."""

    def forward(self, a: Array, b: Array, dtype: np.dtype | None = None) -> Array:
        self.a, self.b = a, b
        return backend.matmul(a, b, backend.empty((*a.shape[:-1], b.shape[-1]), dtype or a.dtype))

    def backward(self, grad: Array) -> tuple[Array, Array]:
        a, b, grad = self.a, self.b, backend.cast(grad, self.a.dtype)
        da = _matmul_like(a, grad, b.swapaxes(-1, -2)) if self.needs_grad(0) else None
        db = _matmul_like(b, a.swapaxes(-1, -2), grad) if self.needs_grad(1) else None
        return da, db


def _matmul_like(operand: Array, left: Array, right: Array) -> Array:
    """left @ right, laid out as `operand` is. If that was a transposed view, undoing the view in
    backward then gives a plain array, and nobody has to make a transposing copy."""
    if operand.strides[-1] > operand.strides[-2]:
        return backend.matmul(right.swapaxes(-1, -2), left.swapaxes(-1, -2)).swapaxes(-1, -2)
    return backend.matmul(left, right)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b as in NumPy: leading axes broadcast, and a vector is a row or a column as needed."""
    summed_axis = -2 if b.ndim > 1 else -1  # of b
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[summed_axis]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if is_integer(a.dtype) and is_integer(b.dtype):  # BLAS has only floats, which would round them
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    a, b = autocast(a, b)
    if b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return MatMul.apply(rows, b).reshape(*a.shape[:-1], b.shape[1])
    if a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0]:
        return MatMul.apply(a, b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = MatMul.apply(_as_stack(a, batch), _as_stack(b, batch))
    return y.reshape(*batch, *y.shape[1:])


def _as_stack(x: Tensor, batch: Shape) -> Tensor:
    if x.shape[:-2] != batch:
        x = x.expand(*batch, *x.shape[-2:])
    return x.reshape(math.prod(batch), *x.shape[-2:])


# ---- Mixed precision ----


def matmul_type(*tensors: Tensor | None) -> np.dtype:
    """The type that a matmul of these tensors works in."""
    if backend.current().dtype in HALVES:
        return backend.current().dtype
    dtypes = {x.dtype for x in tensors if x is not None}
    if len(dtypes) == 1 and dtypes.issubset(HALVES):  # the caller has rounded them all
        return dtypes.pop()
    return float64 if float64 in dtypes else float32


def autocast(*tensors: Tensor | None) -> list[Any]:
    """The tensors in the type of their matmul. A None stays None."""
    dtype = matmul_type(*tensors)
    return [x if x is None or x.dtype == dtype else x.to(dtype) for x in tensors]
