"""The launcher of formulas along rows. It chooses how the threads share out a row."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import empty
from xtrain.backend.cuda.formulas import Trace, merge_axes
from xtrain.backend.cuda.launcher import overlap, run
from xtrain.backend.cuda.reductions import reduce
from xtrain.backend.types import HALVES, Array, Destination, Shape, ceil_div, float32
from xtrain_kernels import rowwise as kernels

MOST_BLOCKS = 65535  # along a grid's second axis
RESIDENT_THREADS = 512  # where sums over the rows wait in registers. It leaves each thread 128


class Operands:
    """A formula and its arrays, as a kernel takes them. A tuple among them, such as dropout's, is
    not laid out in rows."""

    def __init__(
        self, formula: Any, rows: Shape, args: Sequence[Any], outs: Sequence[Any], sums: Any
    ) -> None:
        self.trace = Trace(formula, args)
        inputs = [x if isinstance(x, tuple) else _as_rows(x) for x in self.trace.inputs]
        self.arrays = arrays = [x for x in [*inputs, *outs] if not isinstance(x, tuple)]
        shape, strides = merge_axes(rows, [x[..., 0] for x in arrays])
        placed = {id(x): (x, tuple(steps)) for x, steps in zip(arrays, strides, strict=True)}
        self.shape, self.streamed = tuple(shape), [x for x in arrays if any(placed[id(x)][1])]
        self.early = tuple(n for n, x in enumerate(inputs) if any(x is y for y in self.streamed))
        self.sources = tuple(x[0] if isinstance(x, tuple) else placed[id(x)] for x in inputs)
        self.targets = tuple(placed.get(id(y)) for y in outs)
        widths = [x[1] if isinstance(x, tuple) else x.shape[-1] for x in inputs]
        self.widths = (*widths, *[y.shape[-1] for y in outs], *[into.array.size for into in sums])
        rough = all(y.dtype in HALVES for y in outs if y.shape[-1] > 1) and bool(outs)
        self.program, self.constants = self.trace.program(rough), tuple(self.trace.constants)

    def layout(self, resident: bool) -> kernels.Layout:
        return _layout(self.trace, list(self.widths), self.arrays, self.streamed, resident)


def rowwise(
    formula: Callable[..., Any],
    rows: Shape,
    args: Sequence[Any],
    outs: Sequence[Array],
    sums: Sequence[Destination],
) -> None:
    given = Operands(formula, rows, args, outs, sums)
    layout = given.layout(bool(sums))
    tiles, blocks = ceil_div(layout.piece, layout.tile), ceil_div(math.prod(rows), layout.rows)
    full_card = ceil_div(driver.sm_count() * layout.resident, tiles)
    blocks = min(blocks, full_card if sums else MOST_BLOCKS)
    partials = tuple(empty((blocks, into.array.size), float32) for into in sums)
    kernel = kernels.rowwise(given.program, given.widths, given.early, layout)
    arrays = given.sources, given.targets, given.constants
    run(kernel, (tiles, blocks), math.prod(rows), given.shape, arrays, partials)
    add_up(partials, sums)


def _as_rows(x: Array) -> Array:
    if not x.ndim:
        return x.reshape(1)
    return x if x.shape[-1] == 1 or x.strides[-1] == 1 else x.copy()


def _layout(
    trace: Trace, widths: list[int], arrays: list[Array], streamed: list[Array], sums: bool
) -> kernels.Layout:
    cuts = [size for _, _, sizes in trace.steps for size in sizes]
    joined = [sum(sizes) for name, _, sizes in trace.steps if name == "join"]
    piece = math.gcd(*[size for size in widths + cuts if size > 1]) or 1
    pieces = max(widths + joined) // piece

    # 16 bytes at a time, but fewer where alignment or the room in the registers demands it.
    vector = 8 if all(x.dtype in HALVES for x in streamed if _is_whole(x, streamed)) else 4
    while vector > 1 and (piece % vector or pieces * vector > 16 or not _aligned(arrays, vector)):
        vector //= 2
    vectors, most = piece // vector, max(1, (16 if vector == 8 else 12) // (pieces * vector))
    if any(name == "row_sum" for name, _, _ in trace.steps):  # one block must hold the whole row
        lanes = min(512, _power_of_two(ceil_div(vectors, most)))
        runs = ceil_div(vectors, lanes)
    else:
        lanes, runs = min(32, _power_of_two(vectors)), 1
    threads = lanes if lanes > 32 else 128
    resident = RESIDENT_THREADS // threads if sums else 1
    return kernels.Layout(piece, vector, runs, lanes, threads, resident)


def _is_whole(x: Array, arrays: list[Array]) -> bool:
    """Not a value for each row, nor a table that is broadcast: these are little of the traffic."""
    return x.shape[-1] > 1 and math.prod(x.shape[:-1]) == max(
        math.prod(y.shape[:-1]) for y in arrays
    )


def _aligned(arrays: list[Array], vector: int) -> bool:
    return all(
        x.ptr % min(16, vector * x.dtype.itemsize) == 0
        and all(
            n == 1 or step % vector == 0 for n, step in zip(x.shape[:-1], x.strides, strict=False)
        )
        for x in arrays
        if x.shape[-1] > 1
    )


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def add_up(partials: Sequence[Array], sums: Sequence[Destination]) -> None:
    """None of these fills the card, so two run at a time, unless one array is to get several."""
    jobs = [("sum", partial, (0,), into) for partial, into in zip(partials, sums, strict=True)]
    apart = len({into.array.ptr for into in sums}) == len(sums)
    if jobs:
        with overlap() as alongside:
            for number, job in enumerate(jobs):
                alongside(reduce, *job) if number % 2 and apart else reduce(*job)
