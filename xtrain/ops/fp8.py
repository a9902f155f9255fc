"""Linear layers whose three matmuls take 8-bit floats. `backend/fp8.py` has the rounding."""

import math

from xtrain import autograd, backend
from xtrain.backend import as_rows, fp8
from xtrain.backend.fp8 import E4M3, E5M2, Scaled
from xtrain.backend.types import Array, Destination, Shape
from xtrain.tensor import Tensor

# A row costs in * out multiplications, which get cheaper, and in + out roundings, which are new.
# The two break even where their ratio is about this.
BREAK_EVEN = 360


def takes(weight: Tensor) -> bool:
    """Without a gradient nothing is rounded to 8 bits, since a scale for the whole batch would
    make a score depend on its neighbours."""
    return backend.current().precision == "fp8" and autograd.grad_enabled.get() and gains(weight)


def gains(weight: Tensor) -> bool:
    return weight.ndim == 2 and math.prod(weight.shape) > BREAK_EVEN * sum(weight.shape)


def layer_of(weight: Array) -> int | None:
    """A GPU remembers each matrix's scale. The weight's address names a layer from step to step."""
    return getattr(weight, "ptr", None)


def buffer_for(role: str, layer: int | None, shape: Shape, transposed: bool) -> Scaled:
    """An empty 8-bit matrix for the "input", the "weight" or the "gradient" of a layer."""
    return fp8.empty(shape, E5M2 if role == "gradient" else E4M3, (layer, role), transposed)


def quantize_weight(weight: Array, transposed: bool) -> Scaled:
    return fp8.quantize(weight, buffer_for("weight", layer_of(weight), weight.shape, transposed))


def forward_matmul(x: Scaled, weight: Scaled, bias: Array) -> Array:
    y = backend.empty((*x.shape[:-1], weight.shape[0]), x.dtype)
    fp8.matmul(x, weight, Destination(as_rows(y)), bias)  # (N, in) @ (in, out)
    return y


def backward_matmuls(
    dy: Scaled, x_t: Scaled, weight_t: Scaled, dx: Destination | None, dweight: Destination | None
) -> None:
    """These take the transposed copies of x and of the weight."""
    if dweight:
        fp8.matmul(dy.T, x_t, dweight)  # (out, N) @ (N, in)
    if dx:
        fp8.matmul(dy, weight_t, dx._replace(array=as_rows(dx.array)))  # (N, out) @ (out, in)


class Fp8Linear(autograd.Op):
    """What it saves for backward is the 8-bit copies, which take half the memory of bf16."""

    def forward(self, x: Array | Scaled, weight: Array, bias: Array) -> Array:
        self.layer = layer_of(weight)
        if not isinstance(x, Scaled):
            x = fp8.quantize(x, buffer_for("input", self.layer, x.shape, self.needs_grad(1)))
        rounded = quantize_weight(weight, self.needs_grad(0))
        self.x_t = x.T._replace(transposed=None)
        self.weight_t = rounded.T._replace(transposed=None)
        return forward_matmul(x, rounded, bias)

    def gradient_buffer(self, shape: Shape) -> Scaled:
        return buffer_for("gradient", self.layer, shape, self.needs_grad(1))

    def backward(self, grad: Array) -> list[Array]:
        dbias = [self.destination(2)] if self.needs_grad(2) else []
        dy = fp8.quantize(grad, self.gradient_buffer(grad.shape), dbias)
        return [*self.matmuls(dy), dbias[0].array if dbias else None]

    def matmuls(self, dy: Scaled) -> list[Array]:
        """The gradients of x and of the weight."""
        dx = self.destination(0) if self.needs_grad(0) else None
        dweight = self.destination(1) if self.needs_grad(1) else None
        backward_matmuls(dy, self.x_t, self.weight_t, dx, dweight)
        return [dx.array if dx else None, dweight.array if dweight else None]
