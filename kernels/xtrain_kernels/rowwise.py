"""One kernel for any formula along rows: a norm with all that surrounds it, a rotation, a gate.

It is `elementwise` with three more abilities. A formula may sum a row, it may cut rows and join
them, and a result may be summed over all the rows, as the gradient of a weight is.

A row lies in the registers of `lanes` threads, so each array crosses the memory bus once. Rows are
cut only at multiples of a *segment*, and a thread holds the same columns of every segment. So to
cut or to join is only to give registers new names.
"""

import functools
from typing import Any, NamedTuple

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.dropout import Mask, drop, row_keys
from xtrain_kernels.elementwise import Program, evaluate, offset_of, position_of
from xtrain_kernels.registers import I64, Index, Pointer, Vector, convert, inline, join, when
from xtrain_kernels.vectors import (
    across_block,
    across_warp,
    block_reduction_bytes,
    count_from,
    full,
    load,
    store,
    where,
    within_thread,
)


class Layout(NamedTuple):
    """Which thread holds what. The grid is (tiles of a segment, blocks that share out the rows)."""

    segment: int  # columns
    vector: int  # neighbours that a thread loads at once
    runs: int  # how many such vectors it has in each segment
    lanes: int  # threads to a row
    threads: int  # to a block
    resident: int  # blocks to an SM

    @property
    def tile(self) -> int:
        return self.lanes * self.runs * self.vector

    @property
    def rows(self) -> int:
        """Of a block, at a time."""
        return self.threads // self.lanes

    def registers(self, width: int) -> int:
        """A value of width 1, such as a row's mean, takes one in every thread."""
        return 1 if width == 1 else width // self.segment * self.runs * self.vector


class Share:
    """This thread's share of a row of any width."""

    def __init__(self, layout: Layout, tile: Index) -> None:
        self.layout = layout
        self.lane = ptx.thread() % layout.lanes
        first = tile * layout.tile + self.lane * layout.vector
        self.runs = []  # as `places` gives them, for one segment
        for at in range(0, layout.tile, layout.lanes * layout.vector):
            whole = layout.segment % layout.tile == 0 or (
                at + layout.lanes * layout.vector <= layout.segment < layout.tile
            )
            self.runs.append((first + at, whole or first + at < layout.segment))
        self.leads = first == 0

    def places(self, width: int) -> list[tuple[Vector, Any]]:
        """For each of its vectors, the first column, and whether that is inside the segment."""
        segments = range(0, width, self.layout.segment)
        return [(column + start, inside) for start in segments for column, inside in self.runs]

    def vectors(self, x: Vector) -> list[Vector]:
        return [x[i : i + self.layout.vector] for i in range(0, len(x), self.layout.vector)]

    def spread(self, x: Vector, width: int) -> Vector:
        return join([x] * (self.layout.registers(width) // len(x)))

    def load(self, row: Pointer, width: int) -> Vector:
        if width == 1:
            return load(row, 0, 1)
        columns = [where(inside, column, 0) for column, inside in self.places(width)]
        return join(load(row, column, self.layout.vector) for column in columns)

    def store(self, row: Pointer, width: int, x: Vector) -> None:
        places = [(0, self.leads)] if width == 1 else self.places(width)
        for (column, inside), part in zip(places, self.vectors(self.spread(x, width)), strict=True):
            with when(inside):
                store(row, column, part)

    def dropout_factors(self, mask: Mask, key: Vector, width: int) -> Vector:
        vectors = [count_from(column, self.layout.vector) for column, _ in self.places(width)]
        columns = count_from(0, 1) if width == 1 else join(vectors)
        return drop(full(len(columns), 1.0), mask, key, columns)

    def row_sums(self, terms: list[Vector]) -> Vector:
        """Several at once, since each trip through shared memory waits for the whole block."""
        totals, lanes = [], self.layout.lanes
        for x in terms:
            parts = zip(self.vectors(x), self.runs * len(x), strict=False)
            totals.append(
                within_thread("sum", join(where(inside, part, 0.0) for part, (_, inside) in parts))
            )
        if lanes > 32:
            return across_block("sum", join(totals), lanes)
        return across_warp("sum", join(totals), 1, lanes)

    def over_rows(self, x: Vector) -> Vector:
        """The sum of what the block's threads hold of the same columns."""
        if self.layout.rows == 1:
            return x
        threads, lanes = self.layout.threads, self.layout.lanes
        return join(across_block("sum", part, threads, lanes) for part in self.vectors(x))


def reader(share: Share, inputs: Any, widths: Any, row: Index, position: Any) -> Any:
    """A function that fetches this row of input n, which is (array, strides) or a dropout mask.
    Of a mask it gives the mask and the row's key."""

    def read(n: int) -> Any:
        if len(inputs[n]) > 2:
            return inputs[n], row_keys(inputs[n], row)
        return share.load(inputs[n][0] + offset_of(position, inputs[n][1]), widths[n])

    return read


class Values(dict):
    """The formula's values for one row. Each is loaded or computed when it is first wanted."""

    def __init__(self, program: Program, share: Share, read: Any, constants: Any) -> None:
        super().__init__(enumerate(constants, program.inputs))
        self.program, self.share, self.read = program, share, read
        self.steps = dict(enumerate(program.steps, program.inputs + len(constants)))

    def __missing__(self, n: int) -> Vector:
        self[n] = self.read(n) if n < self.program.inputs else self._compute(n)
        return self[n]

    def _compute(self, n: int) -> Vector:
        name, arguments, sizes = self.steps[n]
        share = self.share
        operands = [self[m] for m in arguments]
        if name == "dropout_factors":
            return share.dropout_factors(*operands[0], *sizes)
        if name == "columns":
            start, stop = (share.layout.registers(column) for column in sizes)
            return operands[0][start:stop]
        if name == "join":
            return join(share.spread(x, width) for x, width in zip(operands, sizes, strict=True))
        if name != "row_sum":
            return evaluate(name, operands, self.program.rough)
        # Another sum whose terms are at hand is taken along, which saves a trip across the block.
        ready = [m for m, step in self.steps.items() if step[0] == name and self._is_ready(m)]
        batch = [n, *[m for m in ready if m != n][:1]]
        factors = [[self[a] for a in self.steps[m][1]] for m in batch]
        terms = [x[0] * x[1] if x[1:] else x[0] for x in factors]
        self.update(zip(batch, share.row_sums(terms), strict=True))
        return self[n]

    def _is_ready(self, n: int) -> bool:
        return n not in self and all(m in self for m in self.steps[n][1])


@functools.cache
def rowwise(
    program: Program, widths: tuple[int, ...], streamed: tuple[int, ...], layout: Layout
) -> Kernel:
    """`widths` are those of the inputs, the outputs and the sums. Inputs that are not `streamed`
    are the same for every row, and stay in the cache. Each block leaves one row of each sum."""
    rows_at_once, result_widths = layout.rows, widths[program.inputs :]

    @inline
    def no_totals(partials: Any) -> Vector:
        summed = result_widths[len(result_widths) - len(partials) :]
        return full(1 + sum(map(layout.registers, summed)), 0.0)  # a Vector cannot be empty

    @inline
    def apply(
        first: Index, tile: Index, rows: Index, shape: Any, arrays: Any, totals: Vector
    ) -> Vector:
        inputs, outputs, constants = arrays
        share = Share(layout, tile)
        row = first + convert(ptx.thread() // layout.lanes, I64) if rows_at_once > 1 else first
        inside = rows_at_once == 1 or row < rows
        row = where(inside, row, first)  # spare threads must still take part in the sums
        position = position_of(row, shape)
        values = Values(program, share, reader(share, inputs, widths, row, position), constants)
        for n in [*streamed, *values.steps]:  # those loads first, so that all are in flight at once
            values[n]
        results = list(zip([values[n] for n in program.results], result_widths, strict=True))
        with when(inside):
            for (y, strides), (x, width) in zip(outputs, results, strict=False):
                share.store(y + offset_of(position, strides), width, x)
        terms = [share.spread(x, width) for x, width in results[len(outputs) :]]
        return totals + where(inside, join([*terms, full(1, 0.0)]), 0.0)

    @inline
    def store_partial_sums(partials: Any, block: Index, tile: Index, totals: Vector) -> None:
        share = Share(layout, tile)
        for y, width in zip(partials, result_widths[-len(partials) :], strict=False):
            x, totals = totals[: layout.registers(width)], totals[layout.registers(width) :]
            x = share.over_rows(x)
            with when(ptx.thread() < layout.lanes):
                share.store(y + block * width, width, x)

    shared = block_reduction_bytes(layout.threads, max(layout.vector, 2), min(layout.lanes, 32))

    @kernel(layout.threads, shared, layout.resident)
    def run(rows: int, shape: Any, arrays: Any, partials: Any) -> None:
        totals, first = no_totals(partials), cuda.blockIdx.y * rows_at_once
        while first < rows:
            totals = apply(first, cuda.blockIdx.x, rows, shape, arrays, totals)
            first += cuda.gridDim.y * rows_at_once
        store_partial_sums(partials, cuda.blockIdx.y, cuda.blockIdx.x, totals)

    return run
