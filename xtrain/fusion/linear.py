"""Linear layers. One waits, in case it is the head, or an activation follows.

GPT-2's hidden layer is four times as wide as the model, so a pass over it is dear. cuBLASLt can
finish a product with a GELU, or with GELU's slope. Forward does the first at the end of the first
product, and backward does the second at the end of the second product's gradient.
"""

import math
import weakref
from typing import Any

import xtrain
from xtrain import autograd, backend
from xtrain.backend import as_rows, matmuls, writes
from xtrain.backend.types import Array, int32
from xtrain.fusion import rules
from xtrain.fusion.gradients import so_far
from xtrain.fusion.nodes import Product, Reshaped
from xtrain.fusion.pending import Pending, value_of, waiting
from xtrain.ops import fp8
from xtrain.ops.matmuls import Linear, matmul_type
from xtrain.tensor import Tensor

# By (op, output): a gradient that a product wrote, and that nothing but the tape has seen.
_unshared: weakref.WeakValueDictionary[tuple[int, int], Array] = weakref.WeakValueDictionary()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and 0 not in x.shape
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        return None  # the twin then reports a mistake where it is made
    if fp8.takes(weight):
        return xtrain.fusion.fp8.linear(x, weight, bias)
    dtype, shape = matmul_type(x, weight, bias), (*x.shape[:-1], weight.shape[0])
    # Made first and then rounded, a weight gets its gradient in float32.
    weights = [y if y is None else made(made(y).to(dtype)) for y in (weight, bias)]
    gelu = waiting(x) if backend.current().epilogues else None
    if gelu and gelu.rule is rules.GELU and _is_usual_product(hidden := gelu.inputs[0]):
        before, after = LinearThenGelu.apply(*map(value_of, hidden.inputs))
        hidden.become(before)
        return Product(
            GeluThenLinear.apply, [before, *weights, after.array], shape, dtype
        ).pending()
    return Product(AddingLinear.apply, [_rounded(x, dtype), *weights], shape, dtype).pending()


def is_plain_product(x: Any) -> bool:
    return bool(waiting(x, Product)) and len(x.inputs) == 3


def _is_usual_product(x: Any) -> bool:
    """Not one in FP8."""
    return is_plain_product(x) and type(x) is Product


def rows_of_product(x: Tensor, ids: Tensor) -> Tensor | None:
    """Rows of a product are the product of those rows, so a score makes no idle logits."""
    product = waiting(view.inputs[0] if (view := waiting(x, Reshaped)) else x)
    if not _is_usual_product(product) or product.requires_grad or ids.dtype != int32:
        return None
    if x.shape[1:] != product.shape[-1:] or not 0 < math.prod(ids.shape) < x.shape[0]:
        return None
    rows, weight, bias = map(value_of, product.inputs)
    return linear(rows.reshape(-1, rows.shape[-1])[ids], weight, bias)


def made(x: Tensor) -> Tensor:
    if isinstance(x, Pending):
        x.node.run()
    return x


def _rounded(x: Tensor, dtype: Any) -> Tensor:
    """x in the product's type. Layers that read the same activation share one rounding of it."""
    if x.dtype == dtype:
        return made(x)
    if (earlier := vars(x).get("_rounding")) and earlier.is_of(x, dtype):
        return earlier.result
    result = made(x.to(dtype))
    if isinstance(x, Pending) or x.origin:  # a leaf has its own way to keep one: `half_copy`
        vars(x)["_rounding"] = Rounding(x, result)
    return result


class Rounding:
    """Good until its source is overwritten. One of a pending tensor is dropped when that runs."""

    def __init__(self, x: Tensor, result: Tensor) -> None:
        self.source, self.result, self.stale = vars(x).get("array"), result, False
        self.recording = autograd.grad_enabled.get()
        writes.watch_lazy(self)

    def is_of(self, x: Tensor, dtype: Any) -> bool:
        unguarded = writes.changes_unannounced(self.source)
        fresh = self.source is vars(x).get("array") and not (self.stale or unguarded)
        return fresh and (self.result.dtype, self.recording) == (dtype, autograd.grad_enabled.get())

    def watched_memory(self) -> list[writes.Memory]:
        return writes.memory_in(self.source)

    def before_write(self, memory: writes.Memory) -> None:
        self.stale = True

    def flush(self) -> None:
        self.stale = True


class AddingLinear(Linear):
    """Where several layers read one input, the later gradients are added by their products."""

    def input_gradient(self, dy: Array) -> Array:
        edge: Any = self._edges[0]
        key, earlier = (getattr(edge.node, "_number", -1), edge.output), so_far(edge)
        if earlier is not None and _unshared.get(key) is earlier:
            backend.matmul(dy, self.weight, as_rows(earlier), beta=1)
            return None
        dx = _unshared[key] = super().input_gradient(dy)
        return dx


class LinearThenGelu(AddingLinear):
    """Gives the hidden layer before its GELU and after it. The gradient comes back to the first."""

    names = ("linear", "gelu")

    def forward(self, x: Array, weight: Array, bias: Array) -> Any:
        self.x, self.weight = as_rows(x), weight
        before, after = matmuls.matmul_gelu(self.x, weight.T, bias)
        return before.reshape(*x.shape[:-1], -1), after.reshape(*x.shape[:-1], -1)

    def backward(self, grad: Array, unused: None = None) -> Any:
        return super().backward(grad)


class GeluThenLinear(Linear):
    """linear(gelu(before)), given that GELU ready made."""

    names = ("gelu", "linear")

    def forward(self, before: Array, weight: Array, bias: Array, after: Array = None) -> Array:
        self.before = before
        return super().forward(after, weight, bias)

    def input_gradient(self, dy: Array) -> Array:
        dx = matmuls.matmul_gelu_backward(dy, self.weight, as_rows(self.before))
        return dx.reshape(self.before.shape)
