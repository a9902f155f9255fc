"""Launchers for dropout, softmax and cross-entropy."""

from xtrain.backend.cuda.arrays import copy_into, empty, is_packed, packed, vector_for
from xtrain.backend.cuda.formulas import render
from xtrain.backend.cuda.launcher import WARP_SIZE, next_power_of_two, run, run_threads, run_warps
from xtrain.backend.program import Formula, trace
from xtrain.backend.types import HALVES, Array, Mask, ceil_div, float32
from xtrain.blas import View
from xtrain_kernels import dropout as dropout_kernels
from xtrain_kernels import softmax as softmax_kernels
from xtrain_kernels.compiler import Kernel
from xtrain_kernels.elementwise import Program

LOSS_BLOCKS_PER_SM = 2  # so that one reads while the other writes
LOSS_RUNS = 4  # the vectors of a row that fit in a thread's registers


def dropout(x: Array, mask: Mask | None) -> Array:
    if mask is None:
        return x
    x = packed(x)
    y = empty(x.shape, x.dtype)
    vector = vector_for(x.shape[-1], x)
    count, per_row = x.size // vector, x.shape[-1] // vector
    run_threads(dropout_kernels.dropout(vector), count, x, y, mask, count, per_row)
    return y


def _rows_and_width(x: Array) -> tuple[int, int]:
    return x.size // max(x.shape[-1], 1), x.shape[-1]


def softmax(x: Array, scale: float, causal: bool) -> Array:
    rows, width = _rows_and_width(x)
    x = packed(x)
    y = empty(x.shape, x.dtype)
    kernel = softmax_kernels.softmax(vector_for(width, x))
    run_warps(kernel, rows, x, y, rows, width, float(scale), causal)
    return y


def softmax_backward(dy: Array, y: Array, scale: float) -> Array:
    rows, width = _rows_and_width(y)
    dy = packed(dy)
    dx = empty(y.shape, y.dtype)
    kernel = softmax_kernels.softmax_backward(vector_for(width, dy, y))
    run_warps(kernel, rows, dy, y, dx, rows, width, float(scale))
    return dx


def _loss_kernel(width: int, vocab: int, vector: int, program: Program) -> Kernel:
    vectors = width // vector
    threads = max(WARP_SIZE, next_power_of_two(ceil_div(vectors, LOSS_RUNS)))
    # Only one block of 1,024 fits on an SM. That pays if it saves computing a formula twice.
    if threads <= (1024 if program.steps else 512):
        runs, full_runs = ceil_div(vectors, threads), vocab // (threads * vector)
        return softmax_kernels.cross_entropy_in_registers(vector, threads, runs, full_runs, program)
    # Wide blocks on long rows mean few rows under way, so the second pass finds its row in L2.
    # A formula needs more than the 32 registers that two of the largest blocks leave a thread.
    widest = 512 if program.steps else 1024
    threads = 256 if width <= 16384 else widest
    return softmax_kernels.cross_entropy(vector, threads, LOSS_BLOCKS_PER_SM, program)


def cross_entropy(
    logits: Array,
    targets: Array,
    count: Array,
    vocab: int,
    grad: Array,
    formula: Formula | None = None,
) -> Array:
    rows, width = logits.shape
    logits = packed(logits)
    written = grad if grad is None or is_packed(grad) else logits
    losses = empty((rows,), float32)
    traced = trace(formula or (lambda x: x), [logits], View)
    program = render(traced, rough=logits.dtype in HALVES)
    kernel = _loss_kernel(width, vocab, vector_for(width, logits), program)
    arrays = logits, packed(targets), count, losses, written
    run(kernel, rows, *arrays, width, vocab, traced.constants)
    if written is not grad:
        copy_into(grad, written)
    return losses
