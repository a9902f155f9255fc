"""Launchers for 8-bit matrices: the kernel that makes them, and cuBLASLt's matmul."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from xtrain.backend.cuda import memory
from xtrain.backend.cuda.arrays import empty, packed
from xtrain.backend.cuda.formulas import apply_formula
from xtrain.backend.cuda.launcher import run
from xtrain.backend.cuda.matmuls import plan_for
from xtrain.backend.cuda.reductions import reduce
from xtrain.backend.cuda.rowwise import MOST_BLOCKS, Operands, add_up, blocks_to_fill_gpu
from xtrain.backend.fp8 import LEAST, STEP, Scaled
from xtrain.backend.program import Formula
from xtrain.backend.types import Array, Destination, Shape, ceil_div, float32
from xtrain.errors import XtrainError
from xtrain_kernels import quantize as kernels
from xtrain_kernels.rowwise import Layout

SITES = 4096  # more than these share their guesses, which costs only time
WORDS_IN_FLIGHT = 40  # that a thread loads before it uses the first


class Guesses:
    """What each matrix keeps from step to step."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.table = empty((SITES, kernels.KEPT_WORDS), float32)
        apply_formula(lambda: 0.0, [], [self.table], None)

    def of(self, site: Hashable) -> Array:
        return self.table[self.numbers.setdefault(site, len(self.numbers)) % SITES]


@functools.cache
def _guesses(pool: memory.Pool) -> Guesses:
    return Guesses()


def quantize(x: Array, into: Scaled, sums: Sequence[Destination]) -> None:
    if x.shape != into.values.shape:
        for total in sums:
            reduce("sum", x, (0,), total)
        padded, sums = empty(into.values.shape, x.dtype), ()
        apply_formula(lambda: 0.0, [], [padded], None)
        apply_formula(lambda x: x, [x], [padded[: x.shape[0], : x.shape[1]]], None)
        x = padded
    whole = into._replace(shape=x.shape)
    rowwise(lambda x: (x,) * (1 + len(sums)), x.shape[:1], [packed(x)], [whole], sums)


def rowwise(
    formula: Formula,
    rows: Shape,
    args: Sequence[Any],
    outs: Sequence[Array | Scaled],
    sums: Sequence[Destination],
) -> bool:
    """False, with nothing done, if the results need padding or the operands are not aligned. And
    for a norm: its block holds too few rows to fill a sector of the transposed copy, and is slower
    than a second pass."""
    given = Operands(formula, rows, args, outs, sums)
    count = math.prod(rows)
    layout = given.layout(sums_over_rows=True)._replace(lanes=8)  # so that a warp has 32 rows
    padded = any(y.values.shape != (count, y.shape[-1]) for y in outs if isinstance(y, Scaled))
    if padded or layout.vector < 4 or given.sums_along_rows:
        return False

    kinds = tuple(_format(y.values.dtype) if isinstance(y, Scaled) else None for y in outs)
    ahead = _rows_ahead(given.streamed, layout)
    kernel = kernels.quantize(given.program, given.widths, kinds, layout, ahead)
    outputs = tuple(_with_guess(y) if isinstance(y, Scaled) else y for y in given.outputs)
    tiles = ceil_div(layout.segment, layout.tile)
    blocks = min(ceil_div(count, layout.rows * kernels.ROWS), MOST_BLOCKS)
    partials = tuple(empty((blocks, into.array.size), float32) for into in sums)
    arguments = count, given.shape, (given.inputs, outputs, given.constants), partials
    run(kernel, (tiles, blocks), *arguments, 0)
    run(kernel, (tiles, min(blocks, blocks_to_fill_gpu(layout))), *arguments, 1)  # checks the guess
    add_up(partials, sums)
    return True


def _with_guess(y: Scaled) -> tuple[Array, ...]:
    return y.values, y.transposed, y.scale, _guesses(memory.pool).of(y.site)


def _rows_ahead(inputs: list[Array], layout: Layout) -> int:
    words = sum(layout.registers(x.shape[-1]) * x.dtype.itemsize / 4 for x in inputs)
    return next((rows for rows in (8, 4, 2) if rows * words <= WORDS_IN_FLIGHT), 1)


def _format(dtype: np.dtype) -> kernels.Format:
    name = dtype.name.removeprefix("float8_")[:4]
    return kernels.Format(name, float(ml_dtypes.finfo(dtype).max), STEP[dtype], LEAST)


def gemm_scaled(
    a: Array, b: Array, into: Destination, bias: Array, scale_a: Array, scale_b: Array
) -> None:
    out = into.array
    if out.shape != (a.shape[0], b.shape[1]) or out.ptr % 16:  # the operands are padded
        sums = empty((a.shape[0], b.shape[1]), float32)
        gemm_scaled(a, b, Destination(sums), None, scale_a, scale_b)
        terms = sums[: out.shape[0], : out.shape[1]], 0.0 if bias is None else bias
        apply_formula(lambda x, y, z: x + y + z, [*terms, out if into.add else 0.0], [out], None)
    elif plan := plan_for(a, b, out, None if bias is None else "bias"):
        plan.execute(a, b, out, 1, into.add, bias=packed(bias), scale_a=scale_a, scale_b=scale_b)
    else:
        raise XtrainError(f'cuBLASLt has no FP8 matmul of {a.shape} and {b.shape}. Use "bf16"')
