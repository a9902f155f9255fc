"""GPT-2's MLP. Its hidden layer is four times as wide as the model, so a pass over it is dear.

cuBLASLt can finish a product with a GELU, or with GELU's slope. Forward does the first at the end
of the first product, and backward does the second at the end of the second product's gradient.
"""

from typing import Any

from xtrain import backend
from xtrain.backend.types import Array
from xtrain.ops.activations import bias_gelu
from xtrain.ops.products import Linear, as_rows, autocast, linear
from xtrain.tensor import Tensor


class LinearThenGelu(Linear):
    """Gives the hidden layer before its GELU and after it. The gradient comes back to the first."""

    def forward(self, x: Array, weight: Array, bias: Array) -> Any:
        self.x, self.weight = as_rows(x), weight
        return backend.matmul_gelu(self.x, weight.T, bias)

    def backward(self, grad: Array, unused: None = None) -> Any:
        return super().backward(grad)


class GeluThenLinear(Linear):
    """linear(gelu(before)), given that GELU ready made."""

    def forward(self, before: Array, weight: Array, bias: Array, after: Array = None) -> Array:
        self.before = before
        return super().forward(after, weight, bias)

    def input_gradient(self, dy: Array) -> Array:
        return backend.matmul_gelu_backward(dy, self.weight, self.before)


def gelu_mlp(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None
) -> Tensor:
    """linear(gelu(linear(x, up, up_bias)), down, down_bias)."""
    if not backend.current().epilogues:
        return linear(bias_gelu(linear(x, up), up_bias), down, down_bias)
    before, after = LinearThenGelu.apply(*autocast(x, up, up_bias))
    y = GeluThenLinear.apply(*autocast(before, down, down_bias), after=after.data)
    return y.reshape(*x.shape[:-1], down.shape[0])
