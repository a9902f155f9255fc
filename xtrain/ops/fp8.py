"""Linear layers whose three products take 8-bit floats. `backend/fp8.py` has the rounding."""

import math
from typing import Any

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


def name_of(weight: Array) -> Any:
    """On a card, its address stands for a layer from step to step."""
    return getattr(weight, "ptr", None)


def room(shape: Shape, role: str, layer: Any, transposed: bool) -> Scaled:
    """For the "input", the "weight" or the "gradient" of the layer with this name."""
    return fp8.empty(shape, E5M2 if role == "gradient" else E4M3, (layer, role), transposed)


class Fp8Linear(autograd.Op):
    """What it saves for backward is the 8-bit copies, which take half the room of bf16."""

    def forward(self, x: Array | Scaled, weight: Array, bias: Array) -> Array:
        self.layer = layer = name_of(weight)
        if not isinstance(x, Scaled):
            x = fp8.quantize(x, room(x.shape, "input", layer, self.needs_grad(1)))
        rounded = fp8.quantize(weight, room(weight.shape, "weight", layer, self.needs_grad(0)))
        y = backend.empty((*x.shape[:-1], weight.shape[0]), x.dtype)
        fp8.product(x, rounded, Destination(as_rows(y)), bias)
        self.x, self.rounded = (z.T._replace(transposed=None) for z in (x, rounded))
        return y

    def room_for_gradient(self, shape: Shape) -> Scaled:
        return room(shape, "gradient", self.layer, self.needs_grad(1))

    def backward(self, grad: Array) -> Any:
        dbias = [self.destination(2)] if self.needs_grad(2) else []
        dy = fp8.quantize(grad, self.room_for_gradient(grad.shape), dbias)
        return *self.products(dy), *(into.array for into in dbias)

    def products(self, dy: Scaled) -> list[Array]:
        dx, dweight = (self.destination(i) if self.needs_grad(i) else None for i in range(2))
        if dweight:
            fp8.product(dy.T, self.x, dweight)  # (out, N) @ (N, in)
        if dx:
            fp8.product(dy, self.rounded, dx._replace(array=as_rows(dx.array)))
        return [into and into.array for into in (dx, dweight)]
