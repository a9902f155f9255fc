"""LayerNorm and RMSNorm, fused with the residual addition and the dropout that come before them.

A block holds a whole row in its registers, so each array crosses the memory bus once. Operands
that a variant lacks are None, and the code for them is not compiled.
"""

import functools
from typing import Any

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.dropout import drop, row_keys
from xtrain_kernels.registers import inline, join, when
from xtrain_kernels.vectors import (
    across_block,
    block_reduction_bytes,
    count_from,
    full,
    load,
    own,
    pair,
    part,
    sqrt,
    store,
    where,
)

RESIDENT_THREADS = 512  # per multiprocessor, in backward, which leaves each 128 registers


def threads_for(width: int) -> int:
    """The fewest warps, a power of two, that leave a thread at most 12 elements of the row."""
    return next((n for n in (32, 64, 128, 256) if width <= 12 * n), 512)


def _pieces(width: int) -> list[tuple[Any, int, Any]]:
    """This thread's runs of a row: the first column, the length, and whether it is in the row."""
    vector = 4 if width % 4 == 0 else 1
    step = threads_for(width) * vector
    starts = [(ptx.thread() * vector + at, at + step <= width) for at in range(0, width, step)]
    return [(column, vector, whole or column < width) for column, whole in starts]


@inline
def _columns(width: int) -> Any:
    return join(count_from(column, vector) for column, vector, _ in _pieces(width))


@inline
def _zeros(width: int) -> Any:
    return full(len(_columns(width)), 0.0)


@inline
def _inside(x: Any, width: int) -> Any:
    """Zero the elements that lie past the end of the row."""
    pieces = enumerate(_pieces(width))
    return join(where(valid, x[i * n : (i + 1) * n], 0.0) for i, (_, n, valid) in pieces)


@inline
def _load_row(x: Any, row: Any, width: int) -> Any:
    start = x + row * width
    runs = [load(start, where(valid, column, 0), n) for column, n, valid in _pieces(width)]
    return _inside(join(runs), width)


@inline
def _store_row(y: Any, row: Any, width: int, values: Any) -> None:
    for i, (column, n, valid) in enumerate(_pieces(width)):
        with when(valid):
            store(y + row * width, column, values[i * n : (i + 1) * n])


@functools.cache
def norm(width: int, centre: bool) -> Kernel:
    """total = x + dropout(branch), and y = normal(total) * weight + bias. A block per row."""
    threads = threads_for(width)

    @kernel(threads, block_reduction_bytes(threads, 1))
    def run(
        x: Any,
        branch: Any,
        mask: Any,
        weight: Any,
        bias: Any,
        total: Any,
        y: Any,
        normal: Any,
        scales: Any,
        eps: float,
    ) -> None:
        row = cuda.blockIdx.x
        value = _load_row(x, row, width)
        if branch is not None:
            value += drop(_load_row(branch, row, width), mask, row_keys(mask, row), _columns(width))
            _store_row(total, row, width, value)

        if centre:
            value = _inside(value - across_block("sum", own("sum", value), threads) / width, width)
        scale = 1.0 / sqrt(across_block("sum", own("sum", value * value), threads) / width + eps)
        value *= scale
        _store_row(normal, row, width, value)

        result = value * _load_row(weight, 0, width)
        if bias is not None:
            result += _load_row(bias, 0, width)
        _store_row(y, row, width, result)
        if cuda.threadIdx.x == 0:
            store(scales, row, scale)

    return run


@functools.cache
def norm_backward(width: int, centre: bool) -> Kernel:
    """Each block walks many rows, and leaves a row of partial sums for the weight and the bias."""
    threads = threads_for(width)

    @kernel(threads, block_reduction_bytes(threads, 2), resident=RESIDENT_THREADS // threads)
    def run(
        dy: Any,
        dtotal: Any,
        normals: Any,
        scales: Any,
        weight: Any,
        mask: Any,
        dx: Any,
        dbranch: Any,
        dweight: Any,
        dbias: Any,
        rows: int,
    ) -> None:
        gain = _load_row(weight, 0, width)
        weight_sum = bias_sum = _zeros(width)

        for row in range(cuda.blockIdx.x, rows, cuda.gridDim.x):
            # Every load comes before the first barrier, so that they are all in flight together.
            grad, normal = _load_row(dy, row, width), _load_row(normals, row, width)
            result = _zeros(width)
            if dtotal is not None:
                result = _load_row(dtotal, row, width)
            scale = load(scales, row, 1)

            weight_sum += grad * normal
            bias_sum += grad
            grad *= gain
            sums = pair(own("sum", grad), own("sum", grad * normal))
            means = across_block("sum", sums, threads) * (1.0 / width)
            if centre:
                grad -= part(means, 0)
            result += (grad - normal * part(means, 1)) * scale

            _store_row(dx, row, width, result)
            if dbranch is not None:
                _store_row(
                    dbranch, row, width, drop(result, mask, row_keys(mask, row), _columns(width))
                )

        _store_row(dweight, cuda.blockIdx.x, width, weight_sum)
        if dbias is not None:
            _store_row(dbias, cuda.blockIdx.x, width, bias_sum)

    return run
