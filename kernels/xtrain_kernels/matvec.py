"""A matrix times a vector, where the vector is the result of a formula: a norm, say, or a gate.

Such a matmul takes about as long as launching it, so a launch for the formula would double the
cost. Instead every block computes the formula for itself. That leaves each thread with some
columns of the vector in its registers. It multiplies them by the same columns of a few rows of the
matrix, and the block adds up what its threads have.
"""

import functools
from typing import Any

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.elementwise import Program, evaluate
from xtrain_kernels.registers import I64, Index, Vector, convert, inline, join, when
from xtrain_kernels.rowwise import Layout, Share, Values
from xtrain_kernels.vectors import (
    across_block,
    block_reduction_bytes,
    load,
    store,
    where,
    within_thread,
)


def results_for_row(
    program: Program, widths: tuple[int, ...], share: Share, operands: Any, row: tuple[Index, ...]
) -> list[Vector]:
    """Each input is a pointer, and a stride for each index of `row`."""
    inputs, constants = operands

    def read(n: int) -> Vector:
        pointer, strides = inputs[n]
        return share.load(
            pointer + sum(i * s for i, s in zip(row, strides, strict=True)), widths[n]
        )

    values = Values(program, share, read, constants)
    for n in range(program.inputs):  # all the loads first, so that they are in flight at once
        values[n]
    return [values[n] for n in program.results]


def dot(share: Share, a: Vector, b: Vector) -> Vector:
    """This thread's part of it."""
    pairs = zip(share.vectors(a), share.vectors(b), share.runs * len(a), strict=False)
    terms = [where(inside, within_thread("sum", x * y), 0.0) for x, y, (_, inside) in pairs]
    return within_thread("sum", join(terms))


@functools.cache
def matvec(
    program: Program, widths: tuple[int, ...], layout: Layout, at_once: int, rounds: bool
) -> Kernel:
    """The program's first result is the vector. Its others are stored, such as the residual stream.

    `widths` are those of its inputs and its results. A block makes `at_once` elements of the
    result, and the grid is (vectors, blocks for each). If it `rounds`, the matrix is float32, and
    counts as its bfloat16 copy would.
    """
    width, *stored_widths = widths[program.inputs :]

    @inline
    def apply(row: Index, block: Index, operands: Any, stored: Any, layer: Any) -> None:
        weight, bias, out, count = layer
        share = Share(layout, 0)
        first = block * at_once
        # The matrix comes from furthest away, so it is asked for before the formula starts.
        rows = [where(first + i < count, first + i, first) for i in range(at_once)]
        weights = [share.load(weight + i * width, width) for i in rows]
        weights = [evaluate("round_to_bf16", [w], False) if rounds else w for w in weights]
        own = first + convert(ptx.thread(), I64)
        writes = (ptx.thread() < at_once) & (own < count)
        shift = 0.0 if bias is None else load(bias, where(writes, own, first), 1)

        x, *others = results_for_row(program, widths, share, operands, (row,))
        x = share.spread(x, width)
        with when(block == 0):
            for y, its_width, values in zip(stored, stored_widths, others, strict=True):
                share.store(y + row * its_width, its_width, values)

        sums = across_block("sum", join(dot(share, x, w) for w in weights), layout.threads)
        result = sums[0]
        for i in range(1, at_once):
            result = where(ptx.thread() == i, sums[i], result)
        with when(writes):
            store(out, row * count + own, result + shift)

    @kernel(layout.threads, block_reduction_bytes(layout.threads, max(at_once, 2)))
    def run(operands: Any, stored: Any, layer: Any) -> None:
        apply(cuda.blockIdx.x, cuda.blockIdx.y, operands, stored, layer)

    return run
