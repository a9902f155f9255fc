"""The operations of fused programs that are not in `ops/arithmetic.py`, and differentiation.

Every training step builds the same programs again. Equal arguments give the very same functions
here, so that those programs are equal, and what was derived from them is found in a cache.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xtrain.backend import formulas
from xtrain.backend.program import (
    INPUT,
    Formula,
    Operation,
    Program,
    Step,
    Steps,
    columns,
    join,
    primitive,
    round_to_bf16,
    round_to_fp16,
    row_sum,
)  # fmt: skip
from xtrain.backend.types import Shape, Value, bfloat16, float16, float32
from xtrain.ops.arithmetic import MULTIPLY, reads, same

WIDEST = 1 << 14  # a row that is summed must fit in the registers of one block

GELU = Operation("gelu", formulas.gelu, (formulas.gelu_backward,))
# Its second operand is the mask's `dropout_factors`.
DROPOUT = Operation("dropout", np.multiply, tuple(MULTIPLY.gradients))
DETACH = Operation("detach", lambda x: x, (None,))
CAST = {
    bfloat16: Operation("cast", round_to_bf16, (same,)),
    float16: Operation("cast", round_to_fp16, (same,)),
    float32: Operation("cast", lambda x: x, (same,)),  # a program computes in float32 anyway
}


@functools.lru_cache(1024)
def constant(text: str) -> Operation:
    """A number is known by its text, since 0.0 equals -0.0."""
    return Operation("constant", functools.partial(float, text))


@functools.lru_cache(1024)
def summed(width: int) -> Operation:
    return Operation("sum", row_sum, (lambda grad: join(grad, sizes=(width,)),), along_rows=True)


@functools.lru_cache(1024)
def sliced(start: int, stop: int, width: int) -> Operation:
    def gradient(grad: Value) -> Value:
        parts = [(0.0, start), (grad, stop - start), (0.0, width - stop)]
        values, sizes = zip(*[(x, size) for x, size in parts if size], strict=True)
        return join(*values, sizes=sizes)

    return Operation("split", columns, (gradient,), along_rows=True, sizes=(start, stop))


@functools.lru_cache(1024)
def joined(widths: Shape) -> Operation:
    def gradient_of(span: Shape) -> Formula:
        return lambda grad: columns(grad, sizes=span)

    spans = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return Operation("cat", join, tuple(map(gradient_of, spans)), along_rows=True, sizes=widths)


# ---- Norms ----

# A norm takes several steps, so that backward can be given the mean and the scale. This operation
# only marks its lazy op, whose inputs are x, eps and whether to centre.
NORM = Operation("norm", lambda x, eps, centre: None, (lambda grad: None, None, None), True)
_CENTRE = Operation("centre", np.subtract, (same, None))


def add_norm(steps: Steps, x: int, eps: float, centre: bool) -> int:
    width = steps[x].width
    mean, scale, normalize = _norm_operations(width, eps, centre)
    if centre:
        x = steps.add(_CENTRE, [x, steps.add(mean, [x])], width)
    return steps.add(normalize, [x, steps.add(scale, [x])], width)


def is_rounded_norm(steps: Sequence[Step], n: int, dtype: np.dtype) -> bool:
    """Whether step n casts a norm's rows to this type, with no weight in between."""
    operation, operands, _ = steps[n]
    return operation is CAST.get(dtype) and steps[operands[0]].operation.name == "norm"


@functools.lru_cache(1024)
def _norm_operations(width: int, eps: float, centre: bool) -> tuple[Operation, ...]:
    def mean(x: Value) -> Value:
        return row_sum(x) * (1 / width)

    def scale(x: Value) -> Value:
        return 1 / np.sqrt(row_sum(x, x) * (1 / width) + eps)

    def gradient(grad: Value, b: Value, y: Value) -> Value:
        """Of the whole norm. It needs only the scale `b` and the result, and its two sums can be
        taken together."""
        dx = y * (row_sum(grad, y) * (-1 / width))
        if centre:
            dx -= row_sum(grad) * (1 / width)
        dx += grad
        dx *= b
        return dx

    return (
        Operation("mean", mean, along_rows=True),
        Operation("scale", scale, along_rows=True),
        Operation("norm", np.multiply, (gradient, None), along_rows=True),
    )


# ---- Differentiation: the tape again, but over numbers in registers ----


class Gradient(NamedTuple):
    program: Program  # the forward steps, with their numbers unchanged, and then the backward ones
    seeds: list[int]  # the new inputs, which take the results' gradients
    of: dict[int, int]  # for each wanted step that a gradient reaches, the step that computes it


@functools.lru_cache(1024)
def differentiate(
    program: Program, results: tuple[int, ...], wanted: frozenset[int], sum_rows: bool = True
) -> Gradient:
    """Add the steps that compute the `wanted` steps' gradients from those of `results`.

    A value of width 1 was broadcast along the row, so its gradient is a sum along the row. Without
    `sum_rows`, or if a row is too wide for that, the gradient stays wide and the caller sums it.
    """
    sum_rows = sum_rows and all(step.width <= WIDEST for step in program.steps)
    on_path = set(wanted)  # the steps through which a gradient can reach a wanted one
    for n, step in enumerate(program.steps):
        if any(m in on_path for m, _ in _differentiable_operands(step)):
            on_path.add(n)

    steps = Steps(program.steps)
    seeds = [steps.add(INPUT, (), steps[n].width) for n in results]
    grads = dict(zip(results, seeds, strict=True))
    for n, step in reversed(list(enumerate(program.steps))):
        for m, gradient in _differentiable_operands(step):
            if n not in grads or m not in on_path:
                continue
            term = grads[n]
            if gradient is not same:
                values = [*step.operands, n]
                along_rows = step.operation.along_rows
                term = steps.add(
                    Operation("gradient", gradient, along_rows=along_rows),
                    [term, *[values[i] for i in reads(gradient)]],
                    steps[m].width if along_rows else step.width,
                )
            if sum_rows and steps[m].width < steps[term].width:
                term = steps.add(primitive(row_sum), [term])
            if m in grads:
                term = steps.add(primitive(np.add), [grads[m], term], steps[term].width)
            grads[m] = term
    return Gradient(Program(steps, ()), seeds, {m: grads[m] for m in wanted if m in grads})


def _differentiable_operands(step: Step) -> list[tuple[int, Formula]]:
    pairs = zip(step.operands, step.operation.gradients, strict=False)
    return [(m, gradient) for m, gradient in pairs if gradient]


@functools.lru_cache(1024)
def plus_new_input(program: Program, n: int) -> tuple[Program, int, int]:
    """Add an input, and its sum with step n. Also returns the numbers of those two steps."""
    steps = Steps(program.steps)
    addend = steps.add(INPUT, (), steps[n].width)
    total = steps.add(primitive(np.add), [n, addend], steps[n].width)
    return Program(steps, ()), addend, total
