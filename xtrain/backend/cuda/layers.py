"""Launchers for the kernels that work along rows."""

from typing import Any

from xtrain.backend.cuda.arrays import empty, packed
from xtrain.backend.cuda.basic import vector_for
from xtrain.backend.cuda.formulas import Trace, apply_formula
from xtrain.backend.cuda.launcher import run
from xtrain.backend.types import HALVES, Array, Mask, ceil_div, float32
from xtrain_kernels import dropout as dropout_kernels
from xtrain_kernels import softmax as softmax_kernels


def _rows(x: Array) -> tuple[int, int]:
    return x.size // max(x.shape[-1], 1), x.shape[-1]


def dropout(x: Array, mask: Mask | None) -> Array:
    if mask is None:
        return x
    x, y = packed(x), empty(x.shape, x.dtype)
    vector = vector_for(x.shape[-1], x)
    kernel, count = dropout_kernels.dropout(vector), x.size // vector
    run(kernel, ceil_div(count, kernel.threads), x, y, mask, count, x.shape[-1] // vector)
    return y


def softmax(x: Array, scale: float, causal: bool) -> Array:
    x, y, (rows, length) = packed(x), empty(x.shape, x.dtype), _rows(x)
    kernel = softmax_kernels.softmax(vector_for(length, x))
    run(
        kernel,
        ceil_div(rows, softmax_kernels.ROWS_PER_BLOCK),
        x,
        y,
        rows,
        length,
        float(scale),
        causal,
    )
    return y


def softmax_backward(dy: Array, y: Array, scale: float) -> Array:
    dy, dx, (rows, length) = packed(dy), empty(y.shape, y.dtype), _rows(y)
    kernel = softmax_kernels.softmax_backward(vector_for(length, dy, y))
    run(
        kernel,
        ceil_div(rows, softmax_kernels.ROWS_PER_BLOCK),
        dy,
        y,
        dx,
        rows,
        length,
        float(scale),
    )
    return dx


def loss_blocks(threads: int, formula: bool) -> tuple[int, int]:
    """Two blocks to a multiprocessor, so that one reads while the other writes. A formula needs
    more than the 32 registers that two of the largest blocks would leave a thread."""
    return min(threads, 512 if formula else 1024), 2


def cross_entropy(
    logits: Array, targets: Array, count: Array, vocab: int, grad: Array, formula: Any = None
) -> Array:
    (rows, width), source = logits.shape, packed(logits)
    target = grad if grad is None or (grad.is_contiguous() and grad.ptr % 16 == 0) else source
    losses, vector = empty((rows,), float32), vector_for(width, source)
    # Wide blocks on long rows mean few rows under way, so the second pass finds its row in L2.
    threads = 32 if width <= 1024 else 256 if width <= 16384 else 1024
    trace = Trace(formula or (lambda x: x), [source])
    threads, resident = loss_blocks(threads, bool(formula))
    program = trace.program(rough=source.dtype in HALVES)
    kernel = softmax_kernels.cross_entropy(vector, threads, resident, program)
    run(
        kernel,
        rows,
        source,
        packed(targets),
        count,
        losses,
        target,
        width,
        vocab,
        tuple(trace.constants),
    )
    if target is not grad:
        apply_formula(lambda x: x, [target], [grad], None)
    return losses
