"""Which tile a block computes next. The grid is persistent: it has a block for each SM, and
they take the jobs in turn, so one tile's loads can overlap the stores of the one before.

Every operand is a stack of matrices, and anything outside a matrix counts as zero. Groups of rows
use that too. Their stack has a matrix for each row of the array, which *ends* at that row and is
`LONG` rows high. So a group is the tail of one of them, and reading past it gives zeros. Such a
matrix begins before the array, and a fourth coordinate says by how many rows.
"""

import dataclasses
from typing import NamedTuple, TypeAlias

from xtrain_kernels.elementwise import Program
from xtrain_kernels.registers import (
    U32,
    Fixed,
    Index,
    Pointer,
    Vector,
    convert,
    device_function,
    inline,
    join,
)
from xtrain_kernels.vectors import quotient

HEIGHT, DEPTH = 128, 64  # of a tile, and of one step along k
LONG = 1 << 30

# What the sizes in device memory cut up: nothing; the rows of a and of the result; or the sum.
UNGROUPED, BY_ROWS, BY_DEPTH = range(3)

# m, n, k, matrices, parts, sizes, and the rows of tiles in a band, which are finished together.
Problem: TypeAlias = tuple[int, int, int, int, int, Pointer, int]


@dataclasses.dataclass(frozen=True)
class Variant(Fixed):
    """What is fixed when a kernel is compiled."""

    width: int  # of a tile
    grouping: int
    a_transposed: bool  # stored as (k, m)
    b_transposed: bool  # stored as (k, n)
    wide: bool  # whether the result is float32
    add: bool  # to a float32 result that is there
    # A formula of a @ b + bias, and of the same element of each of the `extras`.
    epilogue: Program
    extras: int


class Group(NamedTuple):
    """A matrix of the stack, a part of a long sum, or a group of rows."""

    number: int
    first_job: int
    start: int
    size: int


class Job(NamedTuple):
    top: int
    left: int
    first: int  # along k
    steps: int
    # For each operand: what to add to a row's number, which matrix, and the fourth coordinate.
    a: tuple[int, int, int]
    b: tuple[int, int, int]
    out: tuple[int, int, int]


@device_function
def _tiles(size: int, tile: int) -> int:
    return quotient(size + tile - 1, tile)


@device_function
def _group(problem: Problem, grouping: int, number: int, first_job: int, start: int) -> Group:
    m, _, k, matrices, _, sizes, _ = problem
    size = 0
    if grouping != UNGROUPED and number < matrices:  # wrong sizes must not lead outside the arrays
        size = max(0, min(sizes[number], (m if grouping == BY_ROWS else k) - start))
    return Group(number, first_job, start, size)


@device_function
def first_group(problem: Problem, grouping: int) -> Group:
    return _group(problem, grouping, 0, 0, 0)


@device_function
def group_of(job: int, group: Group, problem: Problem, shape: tuple[int, int]) -> Group:
    """Walk on from `group` to the one that holds this job. Past the last, see `exists`."""
    (m, n, _, matrices, _, _, _), (grouping, width) = problem, shape
    across = _tiles(n, width)
    if grouping == UNGROUPED:
        number = quotient(job, _tiles(m, HEIGHT) * across)
        return Group(number, number * _tiles(m, HEIGHT) * across, 0, 0)
    while group.number < matrices:
        end = group.first_job + _tiles(group.size if grouping == BY_ROWS else m, HEIGHT) * across
        if job < end:
            break
        group = _group(problem, grouping, group.number + 1, end, group.start + group.size)
    return group


@device_function
def exists(group: Group, problem: Problem) -> bool:
    return group.number < problem[3] * problem[4]


@device_function
def job_in(group: Group, job: int, problem: Problem, shape: tuple[int, int]) -> Job:
    (m, n, k, _, parts, _, tall), (grouping, width) = problem, shape
    down, across = _tiles(group.size if grouping == BY_ROWS else m, HEIGHT), _tiles(n, width)
    band = quotient(job - group.first_job, tall * across)
    within, rows = job - group.first_job - band * tall * across, min(tall, down - band * tall)
    column = quotient(within, rows)
    top, left = (band * tall + within - column * rows) * HEIGHT, column * width

    own, tail = (0, group.number, 0), (LONG - group.size, group.start + group.size, LONG)
    if grouping == BY_ROWS:
        return Job(top, left, 0, _tiles(k, DEPTH), tail, own, tail)
    if grouping == BY_DEPTH:  # an empty group takes a step over zeros
        return Job(top, left, 0, max(1, _tiles(group.size, DEPTH)), tail, tail, own)
    steps, matrix = _tiles(_tiles(k, DEPTH), parts), quotient(group.number, parts)
    first, whole = (group.number - matrix * parts) * steps * DEPTH, (0, matrix, 0)
    return Job(top, left, first, steps, whole, whole, own)


@inline
def corner(place: tuple[Index, ...], along: Index, deep: Index, transposed: bool) -> Vector:
    """The four coordinates of an operand's element: `along` m or n, and `deep` along k."""
    column, row = (along, deep) if transposed else (deep, along)
    return join(convert(x, U32) for x in (column, row + place[0], *place[1:]))
