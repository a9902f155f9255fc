"""A NumPy formula as one kernel. `backend/tracing.py` finds the steps that it takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xtrain.backend import tracing
from xtrain.backend.cuda.launcher import run
from xtrain.backend.tracing import merge_axes
from xtrain.backend.types import HALVES, Array, ceil_div
from xtrain.blas import View
from xtrain_kernels import elementwise as kernels


class Trace(tracing.Trace):
    def __init__(self, formula: Callable[..., Any], args: Sequence[Any]) -> None:
        super().__init__(formula, args, View, kernels.FUNCTIONS)

    def program(self, rough: bool) -> kernels.Program:
        return kernels.Program(len(self.inputs), self.steps, self.results, rough)


def _vector(sizes: list[int], operands: list[View], strides: list[list[int]]) -> int:
    """How many neighbours a thread takes: 16 bytes' worth, if every operand's layout allows."""
    moving = [(x, s) for x, s in zip(operands, strides, strict=True) if s[-1]]
    vector = 8 if all(x.dtype in HALVES or 0 in s for x, s in moving) else 4
    for x, (*outer, inner) in moving:
        aligned = x.ptr % min(16, vector * x.dtype.itemsize) == 0
        if inner != 1 or not aligned or any(stride % vector for stride in outer):
            return 1
    return 1 if sizes[-1] % vector else vector


def apply_formula(
    formula: Callable[..., Any], args: Sequence[Any], outs: Sequence[Array], unless: Array
) -> None:
    trace = Trace(formula, args)
    if len(trace.results) != len(outs):
        raise ValueError(f"the formula has {len(trace.results)} results, and `out` {len(outs)}")
    operands, split = [*trace.inputs, *outs], len(trace.inputs)
    sizes, strides = merge_axes(outs[0].shape, operands)
    vector = _vector(sizes, operands, strides)
    sizes[-1] //= vector
    if (count := math.prod(sizes)) >= 2**32 and len(sizes) > 1:
        raise ValueError(f"shape {outs[0].shape} is too large to broadcast or stride over")

    widths = tuple(vector if s[-1] else 1 for s in strides[:split])
    placed = tuple((x, (*s[:-1], s[-1] * vector)) for x, s in zip(operands, strides, strict=True))
    rough = all(out.dtype in HALVES for out in outs)
    kernel = kernels.elementwise(trace.program(rough), widths, vector)
    arguments = count, tuple(sizes), placed[:split], placed[split:], tuple(trace.constants), unless
    run(kernel, ceil_div(count, kernel.threads), *arguments)
