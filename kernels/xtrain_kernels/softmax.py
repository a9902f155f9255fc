"""Softmax along rows, and the cross-entropy that never stores its probabilities."""

import functools
from typing import Any

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.elementwise import Program, results_of
from xtrain_kernels.registers import I64, Index, Pointer, Vector, convert, inline, join, when
from xtrain_kernels.vectors import (
    INFINITY,
    NAN,
    across_block,
    across_warp,
    block_reduction_bytes,
    count_from,
    exp,
    full,
    load,
    load_exactly,
    log,
    maximum,
    quotient,
    store,
    where,
    within_thread,
)

LOWEST = -3e38  # a finite start for a running maximum: -inf minus -inf would be NaN
ROWS_PER_BLOCK = 4  # one warp each


@functools.cache
def softmax(vector: int) -> Kernel:
    @kernel(threads=32 * ROWS_PER_BLOCK)
    def run(x: Pointer, y: Pointer, rows: int, length: int, scale: float, causal: bool) -> None:
        row = cuda.blockIdx.x * ROWS_PER_BLOCK + cuda.threadIdx.x // 32
        if row >= rows:
            return
        first, start = cuda.threadIdx.x % 32 * vector, row * length
        visible = row - quotient(row, length) * length + 1 if causal else length

        top, total = full(1, LOWEST), full(1, 0.0)
        for column in range(first, visible, 32 * vector):
            value = load(x, start + column, vector) * scale
            value = where(count_from(column, vector) < visible, value, -INFINITY)
            new_top = maximum(top, within_thread("max", value))
            total = total * exp(top - new_top) + within_thread("sum", exp(value - new_top))
            top = new_top
        row_top = across_warp("max", top)
        share = 1.0 / across_warp("sum", total * exp(top - row_top))

        for column in range(first, length, 32 * vector):  # the row is still in the cache
            result = full(vector, 0.0)
            if column < visible:
                result = exp(load(x, start + column, vector) * scale - row_top) * share
            store(y, start + column, where(count_from(column, vector) < visible, result, 0.0))

    return run


@functools.cache
def softmax_backward(vector: int) -> Kernel:
    @kernel(threads=32 * ROWS_PER_BLOCK)
    def run(dy: Pointer, y: Pointer, dx: Pointer, rows: int, length: int, scale: float) -> None:
        row = cuda.blockIdx.x * ROWS_PER_BLOCK + cuda.threadIdx.x // 32
        if row >= rows:
            return
        first, end = row * length + cuda.threadIdx.x % 32 * vector, (row + 1) * length

        total = full(1, 0.0)
        for at in range(first, end, 32 * vector):
            total += within_thread("sum", load(dy, at, vector) * load(y, at, vector))
        total = across_warp("sum", total)
        for at in range(first, end, 32 * vector):
            store(dx, at, load(y, at, vector) * (load(dy, at, vector) - total) * scale)

    return run


@functools.cache
def cross_entropy(vector: int, threads: int, resident: int, program: Program) -> Kernel:
    """A block per row. `grad` may be `logits` itself, or None when only the losses are wanted.

    The logits first go through a program, which gives a value and, unless that is 1, its slope.
    """

    @inline
    def value_of(x: Vector, constants: tuple[Vector, ...]) -> Vector:
        return results_of(program, [x, *constants])[0]

    @inline
    def times_slope(grad: Vector, x: Vector, constants: tuple[Vector, ...]) -> Vector:
        return grad * results_of(program, [x, *constants])[1] if program.results[1:] else grad

    @kernel(threads, block_reduction_bytes(threads, 1), resident)
    def run(
        logits: Pointer,
        targets: Pointer,
        count: Pointer,
        losses: Pointer,
        grad: Pointer | None,
        width: int,
        vocab: int,
        constants: tuple[Vector, ...],
    ) -> None:
        row, first, stride = cuda.blockIdx.x, cuda.threadIdx.x * vector, threads * vector
        start, target = row * width, targets[row]
        chosen = full(1, NAN)  # a target outside the vocabulary gives NaN
        if 0 <= target < vocab:
            chosen = value_of(load(logits, start + target, 1), constants)

        # One pass finds both the maximum and the sum: when the maximum rises, the sum shrinks.
        top, total = full(1, LOWEST), full(1, 0.0)
        for column in range(first, vocab, stride):
            value = value_of(load(logits, start + column, vector), constants)
            if column + vector > vocab:
                value = where(count_from(column, vector) < vocab, value, -INFINITY)
            new_top = maximum(top, within_thread("max", value))
            total = total * exp(top - new_top) + within_thread("sum", exp(value - new_top))
            top = new_top
        row_top = across_block("max", top, threads)
        total = across_block("sum", total * exp(top - row_top), threads)
        weight = where(target == -1, 0.0, 1.0 / load(count, 0, 1))
        if cuda.threadIdx.x == 0:
            store(losses, row, where(target == -1, 0.0, (row_top - chosen + log(total)) * weight))

        if grad is not None:
            share = weight / total
            # Backwards, because the end of the row is the likeliest to be in the cache still.
            for column in range(first + quotient(width - 1, stride) * stride, -1, -stride):
                if column < width:
                    x = load(logits, start + column, vector)
                    result = exp(value_of(x, constants) - row_top) * share
                    if column <= target < column + vector:
                        result -= where(count_from(column, vector) == target, weight, 0.0)
                    result = times_slope(result, x, constants)
                    if column + vector > vocab:
                        result = where(count_from(column, vector) < vocab, result, 0.0)
                    store(grad, start + column, result)

    return run


@functools.cache
def cross_entropy_in_registers(
    vector: int, threads: int, runs: int, full_runs: int, program: Program
) -> Kernel:
    """The same for a row that fits in a block's registers, as `runs` vectors in each thread. Then
    the program and the exponential are computed only once. The first `full_runs` hold no padding.
    """

    def value_and_slope(x: Vector, constants: tuple[Vector, ...]) -> list[Vector]:
        return [*results_of(program, [x, *constants]), 1.0][:2]

    @inline
    def apply(
        row: Index, arrays: Any, width: Index, vocab: Index, constants: tuple[Vector, ...]
    ) -> None:
        logits, targets, count, losses, grad = arrays
        start, target = row * width, load_exactly(targets, row, 1)
        columns = [convert(ptx.thread() + run * threads, I64) * vector for run in range(runs)]
        is_valid = (target >= 0) & (target < vocab)
        chosen = load(logits, start + where(is_valid, target, 0), 1)
        loaded = [load(logits, start + where(at < vocab, at, 0), vector) for at in columns]

        # Each vector's exponentials are relative to its own maximum, until the row's is known.
        tops, totals, terms = [], [], []
        for run, (column, x) in enumerate(zip(columns, loaded, strict=True)):
            value, slope = value_and_slope(x, constants)
            is_real = run < full_runs or count_from(column, vector) < vocab
            value = where(is_real, value, -INFINITY)
            tops.append(maximum(within_thread("max", value), LOWEST))
            powers = exp(value - tops[-1])
            totals.append(within_thread("sum", powers))
            terms.append(where(is_real, powers * slope, 0.0))
        row_top = across_block("max", within_thread("max", join(tops)), threads)
        factors = exp(join(tops) - row_top)
        total = across_block("sum", within_thread("sum", join(totals) * factors), threads)

        weight = where(target == -1, 0.0, 1.0 / load(count, 0, 1))
        share = weight / total
        if grad is not None:
            for column, term, factor in zip(columns, terms, factors, strict=True):
                with when(column < width):
                    store(grad, start + column, term * (factor * share))
        # The thread that wrote the target's gradient corrects it, so the two writes are in order.
        with when(ptx.thread() == where(is_valid, target, 0) // vector % threads):
            value, slope = value_and_slope(chosen, constants)
            loss = where(is_valid, (row_top - value + log(total)) * weight, NAN)
            store(losses, row, where(target == -1, 0.0, loss))
            if grad is not None:
                with when(is_valid):
                    store(grad, start + target, (exp(value - row_top) * share - weight) * slope)

    @kernel(threads, block_reduction_bytes(threads, 1), resident=1024 // threads)
    def run(
        logits: Pointer,
        targets: Pointer,
        count: Pointer,
        losses: Pointer,
        grad: Pointer | None,
        width: int,
        vocab: int,
        constants: tuple[Vector, ...],
    ) -> None:
        apply(cuda.blockIdx.x, (logits, targets, count, losses, grad), width, vocab, constants)

    return run
