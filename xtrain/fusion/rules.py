"""The rules of the steps that are not ops in `ops/arithmetic.py`.

Equal arguments give the very same functions, by which `formula.py` knows a formula again.
"""

import functools
import itertools
from typing import Any

import numpy as np

from xtrain.backend import formulas, rows
from xtrain.fusion.formula import Formula, RowRule
from xtrain.ops.arithmetic import MULTIPLY, Rule, same

GELU = Rule("gelu", formulas.gelu, [formulas.gelu_backward])
DROPOUT = MULTIPLY._replace(name="dropout")  # its second operand is what the mask multiplies by
ROUND = Rule("cast", rows.round_to_bf16, [same])
ROUND_TO_FP16 = Rule("cast", rows.round_to_fp16, [same])
WIDEN = Rule("cast", lambda x: x, [same])  # a formula works in float32 anyway
DETACH = Rule("detach", lambda x: x, [None])
CENTRE = Rule("centre", np.subtract, [same, None])


@functools.lru_cache(1024)
def constant(text: str) -> Any:
    """By its text, since 0.0 equals -0.0."""
    return functools.partial(float, text)


@functools.lru_cache(1024)
def row_sum(width: int) -> RowRule:
    return RowRule("sum", rows.row_sum, [lambda grad: rows.join(grad, widths=(width,))])


@functools.lru_cache(1024)
def columns(start: int, stop: int, width: int) -> RowRule:
    def gradient(grad: Any) -> Any:
        parts = [(0.0, start), (grad, stop - start), (0.0, width - stop)]
        values, widths = zip(*[part for part in parts if part[1]], strict=True)
        return rows.join(*values, widths=widths)

    return RowRule("split", lambda x: rows.columns(x, between=(start, stop)), [gradient])


@functools.lru_cache(1024)
def join(widths: tuple[int, ...]) -> RowRule:
    def gradient(between: tuple[int, int]) -> Any:
        return lambda grad: rows.columns(grad, between=between)

    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return RowRule("cat", lambda *parts: rows.join(*parts, widths=widths), [*map(gradient, edges)])


def standardize(formula: Formula, x: int, eps: float, centre: bool) -> int:
    """Add a norm's steps."""
    width = formula.steps[x].width
    mean_of, scale_of, rule = _norm(width, eps, centre)
    if centre:
        x = formula.apply(CENTRE, [x, formula.add(mean_of, [x], 1, along_rows=True)], width)
    return formula.apply(rule, [x, formula.add(scale_of, [x], 1, along_rows=True)], width)


@functools.lru_cache(1024)
def _norm(width: int, eps: float, centre: bool) -> tuple[Any, Any, RowRule]:
    """Its gradient is stated whole: that needs only the result and the scale, and its two sums can
    be taken together."""

    def gradient(grad: Any, b: Any, y: Any) -> Any:
        dx = y * (rows.row_sum(grad, y) * (-1 / width))
        if centre:
            dx -= rows.row_sum(grad) * (1 / width)
        dx += grad
        dx *= b
        return dx

    def scale_of(x: Any) -> Any:
        return 1 / np.sqrt(rows.row_sum(x, x) * (1 / width) + eps)

    def mean_of(x: Any) -> Any:
        return rows.row_sum(x) * (1 / width)

    return mean_of, scale_of, RowRule("norm", np.multiply, [gradient, None])
