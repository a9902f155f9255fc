"""The cross-entropy as the epilogue of the head's matmul, so that no pass reads the logits again.

A tile sees only some of a row's logits, and cannot normalise them. So it stores the numerators of
the softmax, exp(logit - shift), and notes its shift and their sum. A small kernel then adds up each
row's sums. The division by that total is left to the caller, who applies it to far smaller arrays.

All tiles of a row must end up with one shift. Each takes its maximum, rounded to a multiple of
`STEP`, and so they nearly always agree. The numerators of a tile that does not are scaled later.
"""

import functools
from typing import TypeAlias

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import I64, U32, Index, Pointer, Vector, convert, inline, join, when
from xtrain_kernels.softmax import LOWEST, ROWS_PER_BLOCK
from xtrain_kernels.vectors import (
    INFINITY,
    NAN,
    across_warp,
    exp,
    full,
    library,
    load,
    load_exactly,
    log,
    maximum,
    pair,
    part,
    quotient,
    store,
    where,
    within_thread,
)

STEP = 64.0  # bfloat16 has the range of float32, in which exp(32) and exp(-32) leave ample room
# The targets and their logits (rows,), the tiles' shifts and sums (rows, tiles, 2), and the vocab.
Loss: TypeAlias = tuple[Pointer, Pointer, Pointer, int]
TARGETS, VOCAB = 0, 3


# ---- In the matmul. Of each 16 x 8 results, lane 4g + q has columns 2q and 2q + 1 of rows g and
# g + 8. `top` is the first of the warp's 16 rows, and `left` the tile's first column. ----


def _rows(top: Index) -> list[Index]:
    return [top + convert((ptx.thread() & 31) >> 2, I64) + down for down in (0, 8)]


def _column(n: int) -> int:
    """Of a lane's n-th number, counted from that of its first."""
    return n // 4 * 8 + n % 2


def _first_column(left: Index) -> Index:
    return left + convert(ptx.thread() & 3, I64) * 2


@inline
def fetch_targets(loss: Loss, top: Index, rows: Index) -> Vector:
    """Early, so that they have come when the logits are done."""
    found = [load_exactly(loss[TARGETS], where(row < rows, row, 0), 1) for row in _rows(top)]
    return convert(join(found), U32)


@inline
def hide_padding(logits: Vector, left: Index, vocab: Index) -> Vector:
    real = convert(where(vocab > _first_column(left), vocab - _first_column(left), 0), U32)
    return join(where(real > _column(n), x, -INFINITY) for n, x in enumerate(logits))


@inline
def exponentiate(
    logits: Vector, targets: Vector, loss: Loss, top: Index, left: Index, shape: tuple[Index, Index]
) -> Vector:
    """The numerators of a lane's logits. `shape` is that of all the logits."""
    (_, chosen, notes, _), (rows, columns), width = loss, shape, 2 * len(logits)
    tile, tiles = quotient(left, width), quotient(columns + (width - 1), width)
    numerators = list(logits)
    for half, (row, target) in enumerate(zip(_rows(top), targets, strict=True)):
        own = [n for n in range(len(logits)) if n // 2 % 2 == half]
        place = target - _first_column(left)  # unsigned, so one that lies before is large
        with when((row < rows) & (place < width) & (place & 6 == 0)):
            store(chosen, row, sum(where(place == _column(n), logits[n], 0.0) for n in own))

        highest = across_warp("max", within_thread("max", join(logits[n] for n in own)), 1, 4)
        shift = library("rintf")(maximum(highest, LOWEST) * (1 / STEP)) * STEP
        for n in own:
            numerators[n] = exp(logits[n] - shift)
        total = across_warp("sum", within_thread("sum", join(numerators[n] for n in own)), 1, 4)
        with when((row < rows) & (ptx.thread() & 3 == 0)):
            store(notes, (row * tiles + tile) * 2, pair(shift, total))
    return join(numerators)


# ---- After the matmul ----


@functools.cache
def finish_loss(width: int) -> Kernel:
    """A warp for each row of tiles that are `width` wide. The row's numerators, times its entry of
    `scales`, are then the gradient: (softmax - one_hot) / count."""

    @kernel(threads=32 * ROWS_PER_BLOCK)
    def run(
        numerators: Pointer,
        loss: Loss,
        count: Pointer,
        losses: Pointer,
        scales: Pointer,
        shape: tuple[int, int],
    ) -> None:
        (targets, chosen, notes, vocab), (rows, columns) = loss, shape
        row, lane = cuda.blockIdx.x * ROWS_PER_BLOCK + cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
        if row >= rows:
            return
        tiles = quotient(columns + width - 1, width)

        top, lowest, total = full(1, LOWEST), full(1, INFINITY), full(1, 0.0)
        for tile in range(lane, tiles, 32):
            note = load(notes, (row * tiles + tile) * 2, 2)
            shift, new_top = part(note, 0), maximum(top, part(note, 0))
            total = total * exp(top - new_top) + part(note, 1) * exp(shift - new_top)
            top, lowest = new_top, where(shift < lowest, shift, lowest)
        row_shift = across_warp("max", top)
        total = across_warp("sum", total * exp(top - row_shift))

        if across_warp("max", row_shift - lowest) > 0:
            for tile in range(tiles):
                shift = load(notes, (row * tiles + tile) * 2, 1)
                column = tile * width + lane * 8
                if shift < row_shift and lane * 8 < width and column < columns:
                    at = row * columns + column
                    store(numerators, at, load(numerators, at, 8) * exp(shift - row_shift))

        # The lane that may have scaled the target's numerator replaces it, so the two are in order.
        target = targets[row]
        is_valid = 0 <= target < vocab
        if lane == (target % width // 8 if is_valid else 0):
            weight = where(target == -1, 0.0, 1.0 / load(count, 0, 1))
            result = where(target == -1, 0.0, NAN)  # a target outside the vocabulary gives NaN
            if is_valid:
                shifted = load(chosen, row, 1) - row_shift
                result = log(total) - shifted
                result = where(result < 0, 0.0, result)  # by rounding, if the target is certain
                store(numerators, row * columns + target, exp(shifted) - total)
            store(losses, row, result * weight)
            store(scales, row, weight / total)

    return run
