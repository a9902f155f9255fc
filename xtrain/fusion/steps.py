"""The patterns of the ops that wait to become a step of a formula."""

import math
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.backend.types import (
    HALVES,
    Mask,
    accumulator,
    bfloat16,
    float16,
    float32,
    float64,
    int32,
)
from xtrain.fusion import rules
from xtrain.fusion.chain import Link, Norm
from xtrain.fusion.formula import RowRule
from xtrain.fusion.fused import WIDEST
from xtrain.fusion.nodes import Reshaped, View
from xtrain.fusion.pending import Pending, waiting
from xtrain.ops import activations, arithmetic, reductions, views
from xtrain.ops.arithmetic import Rule
from xtrain.tensor import Axes, Tensor


def _link(twin: Any, rule: Rule, inputs: Any, shape: Any, dtype: Any) -> Tensor | None:
    return Link(twin, inputs, shape, dtype, rule).pending() if math.prod(shape) else None


def pointwise(rule: Rule, *operands: Any, dtype: Any = None) -> Tensor | None:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors or not all(isinstance(x, Tensor | int | float | np.number) for x in operands):
        return None
    shapes = {x.shape for x in tensors}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    inputs = [x if isinstance(x, Tensor) else float(x) for x in operands]

    def twin(*inputs: Any) -> Tensor:
        return arithmetic.pointwise.__wrapped__(rule, *inputs, dtype=dtype)  # type: ignore[attr-defined]

    return _link(twin, rule, inputs, shape, dtype or backend.result_type(tensors))


def gelu(x: Tensor) -> Tensor | None:
    if x.dtype == int32:
        return None
    return _link(activations.Gelu.apply, rules.GELU, [x], x.shape, x.dtype)


def drop(x: Tensor, mask: Mask) -> Tensor | None:
    if not x.ndim:
        return None
    dtype = backend.result_type([x])
    return _link(activations.Dropout.apply, rules.DROPOUT, [x, mask], x.shape, dtype)


def standardize(x: Tensor, eps: float, centre: bool) -> Tensor | None:
    if not (x.ndim and 1 < x.shape[-1] <= WIDEST and math.prod(x.shape)):
        return None
    rule = RowRule(
        "norm", standardize, [standardize, None, None]
    )  # `rules.standardize` has its steps
    return Norm(None, [x, eps, centre], x.shape, accumulator(x.dtype), rule).pending()


def row_sum(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor | None:
    along_rows = keepdim and dim in (-1, x.ndim - 1) and x.ndim
    if not (along_rows and 1 < x.shape[-1] <= WIDEST):
        return None

    def twin(x: Tensor) -> Tensor:
        return reductions.Sum.apply(x, (x.ndim - 1,), True)

    return _link(twin, rules.row_sum(x.shape[-1]), [x], (*x.shape[:-1], 1), accumulator(x.dtype))


def cast(x: Tensor, dtype: np.dtype) -> Tensor | None:
    """A rounding that was asked for happens, also in the middle of a formula."""
    if dtype == x.dtype:
        return x if waiting(x) else None
    if dtype not in (float32, *HALVES) or x.dtype == float64:
        return None
    if not isinstance(x, Pending) and x.half_copy is not None:
        return None
    if (view := waiting(x, Reshaped)) and (link := waiting(view.inputs[0], Link)):
        return (
            Link(_cast_to(dtype), [link], link.shape, dtype, _rule_to(dtype))
            .pending()
            .reshape(x.shape)
        )
    return _link(_cast_to(dtype), _rule_to(dtype), [x], x.shape, dtype)


def _cast_to(dtype: np.dtype) -> Any:
    return lambda x: views.cast.__wrapped__(x, dtype)  # type: ignore[attr-defined]


def _rule_to(dtype: np.dtype) -> Rule:
    return {bfloat16: rules.ROUND, float16: rules.ROUND_TO_FP16}.get(dtype, rules.WIDEN)


def detach(x: Tensor) -> Tensor | None:
    if not waiting(x):
        return None
    return View(lambda x: Tensor(x.array), [x], x.shape, x.dtype, rules.DETACH).pending()
