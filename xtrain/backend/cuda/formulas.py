"""The GPU's renderer of programs, and the launcher of elementwise formulas."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xtrain.backend.cuda.launcher import run_threads
from xtrain.backend.program import Formula, Program, Trace, is_exact, merge_axes, trace
from xtrain.backend.types import HALVES, Array, Shape
from xtrain.blas import View
from xtrain_kernels import elementwise as kernels


def render(traced: Trace, rough: bool, exact: bool = False) -> kernels.Program:
    """The program as plain names and numbers, which a kernel unrolls as it is compiled."""
    return _render(traced.program, len(traced.arrays), rough, exact)


@functools.lru_cache(1024)
def _render(program: Program, arrays: int, rough: bool, exact: bool) -> kernels.Program:
    functions = kernels.FUNCTIONS | (kernels.EXACT if exact else {})
    renumbered = {n: index for index, n in enumerate(program.inputs)}  # a kernel has them first
    steps = []
    for n, (operation, operands, _) in enumerate(program.steps):
        if n in renumbered:
            continue
        name = operation.name
        if not (operation.along_rows or name in functions or name in kernels.ROUNDINGS):
            known = ", ".join(functions)
            raise TypeError(f"a formula on the GPU cannot use {name}, only {known}")
        steps.append((name, tuple(renumbered[m] for m in operands), operation.sizes))
        renumbered[n] = len(renumbered)
    results = tuple(renumbered[n] for n in program.results)
    return kernels.Program(arrays, tuple(steps), results, rough, exact)


def apply_formula(
    formula: Formula, args: Sequence[Any], outs: Sequence[Array], unless: Array
) -> None:
    exact = is_exact(formula, args, outs)
    traced = trace(formula, args, View, exact)
    program = render(traced, rough=all(out.dtype in HALVES for out in outs), exact=exact)
    if len(program.results) != len(outs):
        raise ValueError(f"the formula has {len(program.results)} results, and `out` {len(outs)}")
    arrays = [*traced.arrays, *outs]
    layouts = tuple([Strided(x.shape, x.strides, x.dtype, x.ptr % 16) for x in arrays])
    vector, sizes, strides = _traversal(outs[0].shape, layouts)
    widths = tuple([vector if s[-1] else 1 for s in strides[: program.inputs]])
    strided = tuple(zip(arrays, strides, strict=True))
    inputs, outputs = strided[: program.inputs], strided[program.inputs :]
    count = math.prod(sizes)
    kernel = kernels.elementwise(program, widths, vector)
    run_threads(kernel, count, count, sizes, inputs, outputs, traced.constants, unless)


class Strided(NamedTuple):
    """All that a launch depends on of an array."""

    shape: Shape
    strides: Shape
    dtype: np.dtype
    misalignment: int  # its address, modulo 16


@functools.lru_cache(1024)
def _traversal(shape: Shape, arrays: tuple[Strided, ...]) -> tuple[int, Shape, list[Shape]]:
    """How many neighbours a thread takes, and the sizes and strides, in steps of one thread."""
    sizes, strides = merge_axes(shape, arrays)
    vector = _vector(sizes, arrays, strides)
    sizes[-1] //= vector
    if math.prod(sizes) >= 2**32 and len(sizes) > 1:
        raise ValueError(f"shape {shape} is too large to broadcast or stride over")
    return vector, tuple(sizes), [(*s[:-1], s[-1] * vector) for s in strides]


def _vector(sizes: list[int], arrays: Sequence[Strided], strides: list[list[int]]) -> int:
    """16 bytes' worth, if every array's layout allows."""
    moving = [(x, s) for x, s in zip(arrays, strides, strict=True) if s[-1]]
    vector = 8 if all(x.dtype in HALVES or 0 in s for x, s in moving) else 4
    for x, (*outer, inner) in moving:
        aligned = x.misalignment % min(16, vector * x.dtype.itemsize) == 0
        if inner != 1 or not aligned or any(stride % vector for stride in outer):
            return 1
    return 1 if sizes[-1] % vector else vector
