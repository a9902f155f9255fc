"""Launchers for our own bfloat16 matmul. `matmuls.py` has the same functions on cuBLAS."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from xtrain.backend import formulas
from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import copy_into, empty, fill, packed
from xtrain.backend.cuda.formulas import apply_formula, render
from xtrain.backend.cuda.launcher import is_hopper, run, run_warps
from xtrain.backend.program import Formula, Program, Steps, Trace, trace
from xtrain.backend.settings import current
from xtrain.backend.types import Array, Destination, Shape, Value, ceil_div, float32, round_up
from xtrain.blas import View
from xtrain_kernels.gemm import ampere, hopper
from xtrain_kernels.gemm.jobs import BY_DEPTH, BY_ROWS, DEPTH, HEIGHT, LONG, UNGROUPED, Variant
from xtrain_kernels.gemm.loss import Loss, finish_loss

# The widths of Hopper's tiles, and their speeds. A narrow one loads more for the same work.
SPEEDS = {256: 1.0, 192: 0.97, 128: 0.91}
CACHED_BYTES = 1 << 23  # of an operand that stays in the L2 cache while results stream through it


def gemm(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    if bias is not None and (bias.dtype != a.dtype or alpha != 1):
        gemm(a, b, out, alpha, beta, None)
        return apply_formula(np.add, [out, bias], [out], None)
    # The kernel can add to a float32 result in place. A bfloat16 one is an input of the epilogue.
    add = out.dtype == float32 and beta != 0
    if add and beta != 1:
        apply_formula(lambda x: beta * x, [out], [out], None)
    extras = [out] if beta != 0 and not add else []

    def epilogue(y: Array, *others: Array) -> Array:
        if alpha != 1:
            y = alpha * y
        if extras:
            y = y + beta * others[0]
        return y

    _multiply(a, b, [out], epilogue, bias, extras, add)


def gemm_with_epilogue(
    a: Array,
    b: Array,
    bias: Array,
    formula: Program,
    position: int,
    extras: list[Array],
    outs: list[Array],
) -> None:
    """outs = formula(*extras), with a @ b + bias put among the arguments at `position`."""

    def epilogue(y: Value, *others: Value) -> tuple[Value, ...]:
        return _with_tanh(formula)(*others[:position], y, *others[position:])

    _multiply(a, b, outs, epilogue, bias, extras)


@functools.lru_cache(1024)
def _with_tanh(formula: Program) -> Program:
    """The tensor cores wait during an epilogue, and tanh takes the GPU half as long as an
    exponential and a division do."""
    faster: dict[Formula, Formula] = {
        formulas.gelu: formulas.gelu_by_tanh,
        formulas.gelu_backward: formulas.gelu_backward_by_tanh,
    }
    steps = Steps(formula.steps)
    for n, step in enumerate(steps):
        if function := faster.get(step.operation.function):
            steps[n] = step._replace(operation=step.operation._replace(function=function))
    return Program(steps, formula.results)


def gemm_with_loss(
    a: Array, b: Array, targets: Array, count: Array, vocab: int
) -> tuple[Array, Array, Array]:
    """`matmuls.with_loss` says what this returns. Only Hopper's kernel has this epilogue."""
    m, n = a.shape[0], b.shape[1]
    width, _ = _tiling(a, b, 1, UNGROUPED, may_split=False, extras=0)
    unscaled, scales, losses = empty((m, n), a.dtype), empty((m, 1), float32), empty((m,), float32)
    loss = packed(targets), empty((m,), float32), empty((m, ceil_div(n, width), 2), float32), vocab
    _multiply(a, b, [unscaled], lambda y: y, loss=loss, tiling=(width, 1))
    run_warps(finish_loss(width), m, unscaled, loss, count, losses, scales, (m, n))
    return losses, unscaled, scales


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
    extras: Sequence[Array] = (),
    add: bool = False,
    grouping: int = UNGROUPED,
    sizes: Array = None,
    loss: Loss | None = None,
    tiling: tuple[int, int] | None = None,
) -> None:
    """outs = epilogue(a @ b + bias, *extras), where the bias may be None.

    A caller that depends on the `tiling` gives it. `choose_tiling` says what that is.
    """
    m, k = a.shape[-2:]
    n = b.shape[-1]
    if max(m, n, k) >= LONG:
        raise ValueError(f'"tensor_core" takes sides below 2**30, not {a.shape} @ {b.shape}')
    matrices = max(_matrix_count(b), _matrix_count(outs[0]))
    traced = trace(epilogue, [outs[0], *extras], View)
    program = render(traced, rough=outs[0].dtype != float32)
    is_plain = bias is None and len(outs) == 1 and not program.steps
    may_split = matrices == 1 and grouping == UNGROUPED and is_plain
    width, parts = tiling or _tiling(a, b, matrices, grouping, may_split, len(extras))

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
        *[_stack(target, grouped=by_rows) for target in targets],
        *[_stack(_padded(extra), grouped=False) for extra in extras],
    ]

    variant = Variant(
        width=width,
        grouping=grouping,
        a_transposed=a_transposed,
        b_transposed=b_transposed,
        wide=targets[0].dtype == float32,
        add=add and parts == 1,
        epilogue=program,
        extras=len(extras),
    )
    problem = Problem(m, n, k, matrices, parts, a if sizes is None else sizes, band_height(n, k))
    bias = None if bias is None else _padded(bias[None])
    _launch(variant, problem, bias, traced, stacks, loss)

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
    band: int


def band_height(n: int, k: int) -> int:
    """The rows of tiles that are finished together. Their part of a stays in the L2 cache, while
    all of b streams past it. A b that is too large to stay there is read again for each band."""
    if 2 * n * k <= CACHED_BYTES:
        return 8
    return max(8, CACHED_BYTES // (2 * HEIGHT * k))


def _launch(
    variant: Variant,
    problem: Problem,
    bias: Array,
    traced: Trace,
    stacks: list["Stack"],
    loss: Loss | None,
) -> None:
    tiles_down = ceil_div(problem.m, HEIGHT)
    if variant.grouping == BY_ROWS:
        tiles_down += problem.matrices  # at most: each group may end in a part of a tile
    else:
        tiles_down *= problem.matrices * problem.parts
    blocks = min(tiles_down * ceil_div(problem.n, variant.width), _resident_blocks())
    arguments = problem, bias, traced.constants
    if is_hopper():
        # Operands come in panels, and each warp has its own 16 rows of the results and the extras.
        box_rows = [64, 64] + [16] * len(stacks[2:])
        maps = b"".join(x.tensor_map(rows) for x, rows in zip(stacks, box_rows, strict=True))
        run(hopper.gemm_hopper(variant), blocks, *arguments, loss, tensor_maps=maps)
    else:
        a, b, *others = [x[:5] for x in stacks]
        kernel = ampere.gemm_ampere(variant, *ampere.stages_and_blocks(current().capability))
        run(kernel, blocks, *arguments, a, b, tuple(others))


def _resident_blocks() -> int:
    """How many run at once."""
    _, per_sm = ampere.stages_and_blocks(current().capability)
    return driver.sm_count() * (1 if is_hopper() else per_sm)


def tile_widths(extras: int) -> tuple[int, ...]:
    if not is_hopper():
        return (ampere.WIDTH,)
    # Two extras would leave the widest tile too little shared memory for its stages.
    return tuple(width for width in SPEEDS if width < 256 or extras < 2)


def _tiling(
    a: Array, b: Array, matrices: int, grouping: int, may_split: bool, extras: int
) -> tuple[int, int]:
    (m, k), n = a.shape[-2:], b.shape[-1]
    widths, blocks = tile_widths(extras), _resident_blocks()
    return choose_tiling(m, n, k, matrices, grouping, may_split, widths, blocks)


@functools.cache
def choose_tiling(
    m: int,
    n: int,
    k: int,
    matrices: int,
    grouping: int,
    may_split: bool,
    widths: tuple[int, ...],
    blocks: int,
) -> tuple[int, int]:
    """The tile's width, and the parts into which to cut the sum, that a model of the time prefers.

    A weight's gradient has few tiles and a long sum: whole, it would leave most of the GPU idle.
    Nothing is timed, so the choice, and with it the bits, are the same in every run.
    """
    # The host does not know the groups' sizes, and plans for even ones.
    m = ceil_div(m, matrices) if grouping == BY_ROWS else m
    k = ceil_div(k, matrices) if grouping == BY_DEPTH else k

    def cycles(choice: tuple[int, int]) -> float:
        width, parts = choice
        jobs = ceil_div(m, HEIGHT) * ceil_div(n, width) * matrices * parts
        waves = jobs / blocks
        # A GPU at its power limit runs faster while part of it is idle, if that part is small.
        waves = max(math.ceil(waves) * 0.8, (waves + math.ceil(waves)) / 2)
        steps = ceil_div(ceil_div(k, DEPTH), parts) + 1  # the epilogue takes about as long as one
        adding_up = 5000 + parts * m * n / 150 if parts > 1 else 0
        speed = SPEEDS[width] if len(widths) > 1 else 0.25  # `mma.sync`, which has one tile
        return waves * steps * HEIGHT * width * DEPTH / 2048 / speed + adding_up

    splits = range(1, min(16, ceil_div(k, 4 * DEPTH)) + 1) if may_split else [1]
    return min(((width, parts) for width in widths for parts in splits), key=cycles)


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
