"""Linear layers. A layer is lazy, in case it is the head, or an activation follows."""

import math

import numpy as np

from xtrain import autograd
from xtrain.backend import writes
from xtrain.backend.fp8 import quantize
from xtrain.backend.types import bfloat16, float32, is_integer
from xtrain.fusion import rules
from xtrain.fusion.chain import ChainedOp
from xtrain.fusion.epilogue import AddingLinear, evaluate_as_epilogue, plain_linear
from xtrain.fusion.fused import TwoOutputFp8Linear
from xtrain.fusion.lazy import LazyLinear, LazyTensor, evaluate, lazy_op
from xtrain.fusion.views import LazyReshape
from xtrain.ops import fp8
from xtrain.ops.matmuls import matmul_type
from xtrain.ops.views import embedding
from xtrain.tensor import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not shapes_fit(x, weight, bias):
        return None  # the reference implementation then reports the mistake where it is made
    in_fp8 = fp8.takes(weight)
    if in_fp8 and (x.dtype not in (float32, bfloat16) or x.ndim < 2):
        return None
    dtype = matmul_type(x, weight, bias)
    shape = (*x.shape[:-1], weight.shape[0])
    # Evaluated first and then rounded, a weight gets its gradient in float32.
    weight = evaluate(evaluate(weight).to(dtype))
    if bias is not None:
        bias = evaluate(evaluate(bias).to(dtype))

    if in_fp8:
        inputs = [_quantized(x, weight), weight, bias]
        return LazyLinear(TwoOutputFp8Linear.first_output, inputs, shape, dtype).tensor()
    evaluate_as_epilogue(x)
    return LazyLinear(AddingLinear.apply, [_rounded(x, dtype), weight, bias], shape, dtype).tensor()


def shapes_fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether these are the operands of a linear layer, and x is not empty."""
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    return weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and 0 not in x.shape


def chosen_rows(ids: Tensor, x: Tensor) -> Tensor | None:
    """Rows of a layer's result are that layer on those rows, so scoring computes no idle logits."""
    reshape = lazy_op(x, LazyReshape)
    layer = plain_linear(reshape.inputs[0] if reshape else x)
    if layer is None or layer.requires_grad or not is_integer(ids.dtype):
        return None
    if x.shape[1:] != layer.shape[-1:] or not 0 < math.prod(ids.shape) < x.shape[0]:
        return None
    rows, weight, bias = layer.inputs
    return linear(embedding(ids, rows.reshape(-1, rows.shape[-1])), weight, bias)


# ---- A layer's input. Layers that read the same activation share one rounding of it ----


def _rounded(x: Tensor, dtype: np.dtype) -> Tensor:
    if x.dtype == dtype:
        return evaluate(x)
    earlier = Rounding.find(x, "rounded")
    if earlier is not None and earlier.dtype == dtype:
        return earlier
    return Rounding.keep(x, "rounded", evaluate(x.to(dtype)))


def _quantized(x: Tensor, weight: Tensor) -> Tensor:
    """A tensor whose array is `Scaled`. The weight's gradient needs its transposed copy."""
    earlier = Rounding.find(x, "quantized")
    if earlier is not None and (earlier.array.transposed is not None or not weight.requires_grad):
        return earlier
    into = fp8.buffer_for("input", fp8.layer_of(weight.array), x.shape, weight.requires_grad)
    if lazy_op(x, ChainedOp):
        rounding = rules.CAST[float32 if x.dtype == bfloat16 else bfloat16]
        last_step = ChainedOp(None, [x], x.shape, bfloat16, rounding)
        last_step.compute(into)
        result = evaluate(last_step)
    else:
        half = evaluate(x if x.dtype == bfloat16 else x.to(bfloat16))
        result = Tensor(quantize(half.array, into), edge=half.edge)
    return Rounding.keep(x, "quantized", result)


class Rounding:
    """A rounded copy that a tensor keeps as an attribute, good until the tensor is overwritten.
    A lazy tensor loses its attributes, and so this one, when it is evaluated."""

    def __init__(self, x: Tensor, result: Tensor) -> None:
        self.source = vars(x).get("array")
        self.result = result
        self.grad_enabled = autograd.grad_enabled.get()
        self.stale = False
        writes.watch_lazy(self)

    @classmethod
    def keep(cls, x: Tensor, name: str, result: Tensor) -> Tensor:
        if isinstance(x, LazyTensor) or x.origin:  # a leaf has its own way to keep one: `half_copy`
            vars(x)[f"_{name}"] = cls(x, result)
        return result

    @staticmethod
    def find(x: Tensor, name: str) -> Tensor | None:
        kept = vars(x).get(f"_{name}")
        if kept is None or kept.stale or kept.grad_enabled != autograd.grad_enabled.get():
            return None
        if kept.source is not vars(x).get("array") or writes.changes_unannounced(kept.source):
            return None
        return kept.result

    def watched_memory(self) -> list[writes.Memory]:
        return writes.memory_in(self.source)

    def before_write(self, memory: writes.Memory) -> None:
        self.stale = True

    def flush(self) -> None:
        self.stale = True
