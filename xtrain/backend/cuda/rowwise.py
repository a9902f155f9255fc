"""The launcher of formulas along rows. It chooses how the threads share out a row."""

import math
from collections.abc import Sequence
from typing import Any

from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import empty
from xtrain.backend.cuda.formulas import render
from xtrain.backend.cuda.launcher import next_power_of_two, overlap, run
from xtrain.backend.cuda.reductions import reduce
from xtrain.backend.program import Formula, Segments, merge_axes, row_sum, trace
from xtrain.backend.types import HALVES, Array, Destination, Mask, Shape, ceil_div, float32
from xtrain.blas import View
from xtrain_kernels import rowwise as kernels

MOST_BLOCKS = 65535  # along a grid's second axis
RESIDENT_THREADS = 512  # where sums over the rows are kept in registers. It leaves each thread 128
RESIDENT_LIGHT_THREADS = 768  # and this leaves each 80


class Operands:
    """A formula and its arrays, as a kernel takes them. Dropout masks and FP8 outputs are not laid
    out in strided rows, and pass as they are."""

    def __init__(
        self,
        formula: Formula,
        rows: Shape,
        args: Sequence[Any],
        outs: Sequence[Any],
        sums: Sequence[Destination],
    ) -> None:
        traced = trace(formula, args, View)
        inputs = [x if isinstance(x, Mask) else with_packed_rows(x) for x in traced.arrays]
        self.arrays: list[Array] = [x for x in [*inputs, *outs] if isinstance(x, View)]
        shape, strides = merge_axes(rows, [x[..., 0] for x in self.arrays])
        strided = {id(x): (x, tuple(s)) for x, s in zip(self.arrays, strides, strict=True)}
        self.shape = tuple(shape)
        self.inputs = tuple(strided.get(id(x), x) for x in inputs)
        self.outputs = tuple(strided.get(id(y), y) for y in outs)
        self.constants = traced.constants

        # The other arrays are the same for every row, and stay in the cache.
        self.streamed = [x for x, s in zip(self.arrays, strides, strict=True) if any(s)]
        streamed_ids = {id(x) for x in self.streamed}
        self.streamed_inputs = tuple(n for n, x in enumerate(inputs) if id(x) in streamed_ids)

        widths = [1 if isinstance(x, Mask) else x.shape[-1] for x in [*inputs, *outs]]
        self.widths = (*widths, *[into.array.size for into in sums])
        self.segments = Segments.of(traced.program.steps, self.widths)
        self.sums_along_rows = traced.program.uses(row_sum)
        rough = bool(outs) and all(y.dtype in HALVES for y in outs if y.shape[-1] > 1)
        self.program = render(traced, rough)

    def layout(self, sums_over_rows: bool) -> kernels.Layout:
        # A value for each row, or a table that is broadcast, is little of the traffic.
        most_rows = max([math.prod(x.shape[:-1]) for x in self.streamed], default=0)
        bulk = [x for x in self.streamed if x.shape[-1] > 1 and x.size == most_rows * x.shape[-1]]
        itemsize = 2 if all(x.dtype in HALVES for x in bulk) else 4
        vector = vector_for_rows(self.segments, itemsize, self.arrays)

        vectors = self.segments.width // vector
        if self.sums_along_rows:  # one block must hold the whole row
            elements_per_thread = 16 if vector == 8 else 12
            most_runs = max(1, elements_per_thread // (self.segments.most * vector))
            lanes = min(512, next_power_of_two(ceil_div(vectors, most_runs)))
            runs = ceil_div(vectors, lanes)
        else:
            lanes = min(32, next_power_of_two(vectors))
            runs = 1
        threads = lanes if lanes > 32 else 128
        resident = RESIDENT_THREADS // threads if sums_over_rows else 1
        return kernels.Layout(self.segments.width, vector, runs, lanes, threads, resident)


def rowwise(
    formula: Formula,
    rows: Shape,
    args: Sequence[Any],
    outs: Sequence[Array],
    sums: Sequence[Destination],
) -> None:
    given = Operands(formula, rows, args, outs, sums)
    layout = given.layout(sums_over_rows=bool(sums))
    held = layout.registers(max(given.widths)) * len(given.widths)  # by a thread, at most
    if sums and given.sums_along_rows and held <= 64:  # then more rows can be under way
        layout = layout._replace(resident=RESIDENT_LIGHT_THREADS // layout.threads)
    tiles = ceil_div(layout.segment, layout.tile)
    most_blocks = blocks_to_fill_gpu(layout) if sums else MOST_BLOCKS
    blocks = min(ceil_div(math.prod(rows), layout.rows), most_blocks)
    partials = tuple(empty((blocks, into.array.size), float32) for into in sums)
    kernel = kernels.rowwise(given.program, given.widths, given.streamed_inputs, layout)
    arrays = given.inputs, given.outputs, given.constants
    run(kernel, (tiles, blocks), math.prod(rows), given.shape, arrays, partials)
    add_up(partials, sums)


def add_up(partials: Sequence[Array], sums: Sequence[Destination]) -> None:
    """No such sum fills the GPU, so two run at a time, unless one array is to get several."""
    if not sums:
        return
    independent = len({into.array.ptr for into in sums}) == len(sums)
    with overlap() as alongside:
        for number, (partial, into) in enumerate(zip(partials, sums, strict=True)):
            if independent and number % 2:
                alongside(reduce, "sum", partial, (0,), into)
            else:
                reduce("sum", partial, (0,), into)


def blocks_to_fill_gpu(layout: kernels.Layout) -> int:
    """For each tile of columns."""
    return ceil_div(driver.sm_count() * layout.resident, ceil_div(layout.segment, layout.tile))


def with_packed_rows(x: Array) -> Array:
    """With the elements of each row side by side."""
    if not x.ndim:
        return x.reshape(1)
    return x if x.shape[-1] == 1 or x.strides[-1] == 1 else x.copy()


def vector_for_rows(segments: Segments, itemsize: int, arrays: Sequence[Array]) -> int:
    """How many neighbours a thread loads at once: 16 bytes' worth, or fewer if alignment or the
    number of registers demands it."""
    for vector in (8, 4, 2):
        fits = vector * itemsize <= 16 and vector * segments.most <= 16
        if fits and segments.width % vector == 0 and all(_is_aligned(x, vector) for x in arrays):
            return vector
    return 1


def _is_aligned(x: Array, vector: int) -> bool:
    if x.shape[-1] == 1:
        return True
    strides = [stride for n, stride in zip(x.shape[:-1], x.strides, strict=False) if n > 1]
    starts_aligned = x.ptr % min(16, vector * x.dtype.itemsize) == 0
    return starts_aligned and all(stride % vector == 0 for stride in strides)
