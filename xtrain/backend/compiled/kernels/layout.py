"""Where a formula's kernel finds its rows. `formulas.py` writes the layout, an array of int64:
the rows and columns of a task, the width of a segment, three sizes, and each array's three strides.
"""

from xtrain.backend.compiled.kernels.vectors import (
    LANES, Array, Pointer, data, inline, integers, load, size, store,
)  # fmt: skip


@inline
def share_of(layout: Array, task: int) -> tuple[int, int, int, int, int]:
    """A task's rows, its columns of each segment, and the width of a segment."""
    at = integers(layout)
    across = (at[2] + at[1] - 1) // at[1]
    row, column = task // across * at[0], task % across * at[1]
    return row, min(row + at[0], at[3] * at[4] * at[5]), column, min(column + at[1], at[2]), at[2]


@inline
def place_of(layout: Array, row: int) -> tuple[int, int, int]:
    at = integers(layout)
    if row < at[5]:  # most often there is one axis of rows, and a division is slow
        return 0, 0, row
    above = row // at[5]
    return above // at[4], above % at[4], row - above * at[5]


@inline
def offset(layout: Array, operand: int, place: tuple[int, int, int]) -> int:
    at, n = integers(layout), 6 + 3 * operand
    return place[0] * at[n] + place[1] * at[n + 1] + place[2] * at[n + 2]


@inline
def add_up(task: int, scratch: Pointer, parts: Array, out: Array, add: int) -> None:
    """The sum of every task's own sum over its rows."""
    width = size(parts, 1)
    for j in range(0, width, LANES):
        sums = load(data(out) + j, (width - j) * add)
        for i in range(size(parts, 0)):
            sums += load(data(parts) + (i * width + j), width - j)
        store(data(out) + j, sums, width - j)
