"""Launchers for our own bfloat16 matmul. `matmuls.py` has the same functions on cuBLAS."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import copy_into, empty, fill
from xtrain.backend.cuda.formulas import apply_formula, render
from xtrain.backend.cuda.launcher import is_hopper, run
from xtrain.backend.program import Trace, trace
from xtrain.backend.types import Array, Destination, Shape, ceil_div, float32, round_up
from xtrain.blas import View
from xtrain_kernels.gemm import ampere, hopper
from xtrain_kernels.gemm.jobs import BY_DEPTH, BY_ROWS, DEPTH, HEIGHT, LONG, UNGROUPED, Variant

# The widths of Hopper's tiles, and their speeds. A narrow one loads more for the same work.
SPEEDS = {256: 1.0, 192: 0.97, 128: 0.91}


def gemm(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    if bias is not None and bias.dtype != a.dtype:
        gemm(a, b, out, alpha, beta, None)
        return apply_formula(np.add, [out, bias], [out], None)
    # The kernel can add to a float32 result in place. A bfloat16 one is an input of the epilogue.
    add = out.dtype == float32 and beta != 0
    if add and beta != 1:
        apply_formula(lambda x: beta * x, [out], [out], None)
    extra = out if beta != 0 and not add else None

    def epilogue(y: Array, *others: Array) -> Array:
        if alpha != 1:
            y = alpha * y
        if bias is not None:
            y = y + others[0]
        if extra is not None:
            y = y + beta * others[-1]
        return y

    _multiply(a, b, [out], epilogue, bias, extra, add)


# GELU with tanh, which the GPU has an instruction for. The tensor cores wait while this is done.
_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def gemm_gelu(a: Array, b: Array, bias: Array, before: Array, out: Array) -> None:
    def epilogue(x: Array, *biases: Array) -> tuple[Array, Array]:
        x = sum(biases, x)
        half = 0.5 * x
        return x, half * np.tanh(x * (x * x * _CUBIC + _LINEAR)) + half

    _multiply(a, b, [before, out], epilogue, bias)


def gemm_gelu_backward(a: Array, b: Array, before: Array, out: Array) -> None:
    def epilogue(grad: Array, x: Array) -> Array:
        square = x * x
        t = np.tanh(x * (square * _CUBIC + _LINEAR))
        inner = x * (square * (1.5 * _CUBIC) + 0.5 * _LINEAR)
        return grad * (inner * (1 - t * t) + (0.5 * t + 0.5))

    _multiply(a, b, [out], epilogue, extra=before)


def gemm_by_rows(a: Array, b: Array, out: Array, sizes: Array) -> None:
    """The first sizes[0] rows of a (m, k) times b[0] (k, n), the next times b[1], and so on."""
    _multiply(a, b, [out], lambda y: y, grouping=BY_ROWS, sizes=sizes)


def gemm_by_depth(a: Array, b: Array, into: Destination, sizes: Array) -> None:
    """float32 into[g] (m, n) = a (m, k) @ b (k, n), summed over the g-th group of the k alone."""
    _multiply(a, b, [into.array], lambda y: y, add=into.add, grouping=BY_DEPTH, sizes=sizes)


def _multiply(
    a: Array,
    b: Array,
    outs: list[Array],
    epilogue: Callable[..., Any],
    bias: Array = None,
    extra: Array = None,
    add: bool = False,
    grouping: int = UNGROUPED,
    sizes: Array = None,
) -> None:
    """outs = epilogue(a @ b, bias, extra), where a bias or an extra that is None is left out."""
    m, k = a.shape[-2:]
    n = b.shape[-1]
    if max(m, n, k) >= LONG:
        raise ValueError(f'"tensor_core" takes sides below 2**30, not {a.shape} @ {b.shape}')
    matrices = max(_matrix_count(b), _matrix_count(outs[0]))
    traced = trace(epilogue, [x for x in (outs[0], bias, extra) if x is not None], View)
    program = render(traced, rough=outs[0].dtype != float32)
    width, parts = choose_tiling(m, n, k, matrices, grouping, len(program.steps), is_hopper())

    # The axis that is cut into groups must be stored as rows. Any other operand stays as it lies.
    by_rows, by_depth = grouping == BY_ROWS, grouping == BY_DEPTH
    b = b.swapaxes(-1, -2)  # (..., n, k)
    a_transposed = _is_transposed(a) if grouping == UNGROUPED else by_depth
    b_transposed = by_depth or _is_transposed(b)
    a = _padded(a.swapaxes(-1, -2) if a_transposed else a)
    b = _padded(b.swapaxes(-1, -2) if b_transposed else b)
    if parts == 1:
        targets = [_padded(out, keep_values=add) for out in outs]
    else:  # each part of the sum gets a result of its own
        targets = [_empty_padded((parts, m, n), float32)]
    stacks = [
        _stack(a, grouped=by_rows or by_depth),
        _stack(b, grouped=by_depth),
        _stack(targets[0], grouped=by_rows),
        _stack(targets[-1] if extra is None else _padded(extra), grouped=False),
    ]

    variant = Variant(
        width=width,
        grouping=grouping,
        a_transposed=a_transposed,
        b_transposed=b_transposed,
        wide=targets[0].dtype == float32,
        add=add and parts == 1,
        epilogue=program,
        extra=extra is not None,
    )
    problem = Problem(m, n, k, matrices, parts, a if sizes is None else sizes)
    _launch(variant, problem, None if bias is None else _padded(bias[None]), traced, stacks)

    if parts > 1:
        terms = [targets[0][i] for i in range(parts)]
        if add:
            terms += outs
        return apply_formula(lambda first, *rest: sum(rest, first), terms, outs, None)
    for out, target in zip(outs, targets, strict=True):
        if target is not out:
            copy_into(out, target)


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    matrices: int  # in the stack, or the number of groups
    parts: int  # into which the sum is cut (split-k)
    sizes: Array  # of the groups. Without groups it is never read, and any array will do


def _launch(
    variant: Variant, problem: Problem, bias: Array, traced: Trace, stacks: list["Stack"]
) -> None:
    tiles_down = ceil_div(problem.m, HEIGHT)
    if variant.grouping == BY_ROWS:
        tiles_down += problem.matrices  # at most: each group may end in a part of a tile
    else:
        tiles_down *= problem.matrices * problem.parts
    blocks = min(tiles_down * ceil_div(problem.n, variant.width), _resident_blocks(is_hopper()))
    arguments = problem, bias, traced.constants
    if is_hopper():
        box_rows = 64, 64, 16, 16  # operands come in panels, and each warp stores its own 16 rows
        maps = b"".join(x.tensor_map(rows) for x, rows in zip(stacks, box_rows, strict=True))
        run(hopper.gemm_hopper(variant), blocks, *arguments, tensor_maps=maps)
    else:
        run(ampere.gemm_ampere(variant), blocks, *arguments, *[x[:5] for x in stacks])


def _resident_blocks(on_hopper: bool) -> int:
    """How many run at once."""
    return driver.sm_count() * (1 if on_hopper else 2)


@functools.cache
def choose_tiling(
    m: int, n: int, k: int, matrices: int, grouping: int, epilogue_steps: int, on_hopper: bool
) -> tuple[int, int]:
    """The tile's width, and the parts into which to cut the sum, that a model of the time prefers.

    A weight's gradient has few tiles and a long sum: whole, it would leave most of the GPU idle.
    Nothing is timed, so the choice, and with it the bits, are the same in every run.
    """
    speeds = SPEEDS if on_hopper else {ampere.WIDTH: 0.25}
    if on_hopper and epilogue_steps > 4:  # a long epilogue wants the registers
        speeds = SPEEDS | {256: 0.9}
    # The host does not know the groups' sizes, and plans for even ones.
    m = ceil_div(m, matrices) if grouping == BY_ROWS else m
    k = ceil_div(k, matrices) if grouping == BY_DEPTH else k

    def cycles(choice: tuple[int, int]) -> float:
        width, parts = choice
        jobs = ceil_div(m, HEIGHT) * ceil_div(n, width) * matrices * parts
        waves = jobs / _resident_blocks(on_hopper)
        # A GPU at its power limit runs faster while part of it is idle, if that part is small.
        waves = max(math.ceil(waves) * 0.8, (waves + math.ceil(waves)) / 2)
        steps = ceil_div(ceil_div(k, DEPTH), parts) + 1  # the epilogue takes about as long as one
        adding_up = 5000 + parts * m * n / 150 if parts > 1 else 0
        return waves * steps * HEIGHT * width * DEPTH / 2048 / speeds[width] + adding_up

    may_split = matrices == 1 and grouping == UNGROUPED and epilogue_steps == 0
    splits = range(1, min(16, ceil_div(k, 4 * DEPTH)) + 1) if may_split else [1]
    return min(((width, parts) for width in speeds for parts in splits), key=cycles)


# ---- Layouts. Both kernels move 16 aligned bytes at a time ----


class Stack(NamedTuple):
    start: Array
    columns: int
    rows: int
    row_stride: int
    matrix_stride: int
    matrices: int

    def tensor_map(self, box_rows: int) -> bytes:
        size = self.start.dtype.itemsize
        # The fourth coordinate is 0 or `LONG`. No stride may be negative, but addresses wrap
        # around at 2**64, and so `LONG` times this one goes back by `LONG` rows.
        back = 2**64 // LONG - self.row_stride * size
        return driver.tensor_map(
            self.start.ptr,
            self.start.dtype.name,
            (self.columns, self.rows, self.matrices, LONG + 1 if self.rows == LONG else 1),
            (self.row_stride * size, self.matrix_stride * size, back),
            (128 // size, box_rows, 1, 1),
        )


def _matrix_count(x: Array) -> int:
    return x.shape[0] if x.ndim == 3 else 1


def _stack(x: Array, grouped: bool) -> Stack:
    """`jobs.py` explains the stack of an array whose rows are in groups."""
    rows, columns = x.shape[-2:]
    stride = x.strides[-2] if rows > 1 else round_up(columns, 8)
    if grouped:
        return Stack(x, columns, LONG, stride, stride, rows + 1)
    matrices = _matrix_count(x)
    return Stack(x, columns, rows, stride, x.strides[0] if matrices > 1 else stride, matrices)


def _is_usable(x: Array) -> bool:
    outer = zip(x.shape[:-1], x.strides, strict=False)
    aligned = x.ptr % 16 == 0 and all(n == 1 or (step > 0 and step % 8 == 0) for n, step in outer)
    return aligned and x.strides[-1] == 1 and x.shape[-1] % 8 == 0


def _is_transposed(x: Array) -> bool:
    return x.strides[-1] != 1 and x.strides[-2] == 1


def _empty_padded(shape: Shape, dtype: DTypeLike) -> Array:
    return empty((*shape[:-1], round_up(shape[-1], 8)), dtype)[..., : shape[-1]]


def _padded(x: Array, keep_values: bool = True) -> Array:
    """`x`, or an array like it whose rows are filled up with zeros to whole chunks."""
    if _is_usable(x):
        return x
    whole = empty((*x.shape[:-1], round_up(x.shape[-1], 8)), x.dtype)
    used = whole[..., : x.shape[-1]]
    if keep_values:
        fill(whole[..., -8:], 0)
        copy_into(used, x)
    return used
