"""Which keys a query sees, and so which tiles of scores flash attention has to compute.

A `rule` is (behind, ahead, documents). Query i sees key j if i - behind <= j <= i + ahead, and
both are in the same document. None in a place gives plain causal attention's choice: no limit
behind, nothing ahead, one document. That is known at compile time, so what is not used is free.

A block works out a `span` for its own tile: it visits the other side's tiles from `begin` to `end`,
and sees all of those from `whole_begin` to `whole_end`. Only the rest are masked element by
element. `transposed` says that the block owns keys, for which behind and ahead change places.
"""

import functools
from typing import TypeAlias

from numba import cuda

from xtrain_kernels import ptx, tiles
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import F32, I64, U32, Pointer, convert, inline, join, when
from xtrain_kernels.tiles import SIZE, Head, Vector, by_row
from xtrain_kernels.vectors import (
    INFINITY,
    across_block,
    block_reduction_bytes,
    full,
    load,
    load_words,
    maximum,
    store,
    store_words,
    where,
)

Documents: TypeAlias = tuple[Pointer, Pointer]  # int32 ids (B, tiles, 64) and spans (B, tiles, 4)
Rule: TypeAlias = tuple[int | None, int | None, Documents | None]
Span: TypeAlias = Vector  # begin, end, whole_begin, whole_end; the ends are not included


def _least(a: Vector, b: Vector) -> Vector:
    return where(a < b, a, b)


def _greatest(a: Vector, b: Vector) -> Vector:
    return where(a > b, a, b)


def _reach(rule: Rule, transposed: bool) -> tuple[Vector, Vector]:
    """How many positions before and after itself a row of scores sees. None is all of them."""
    behind, ahead, _ = rule
    ahead = 0 if ahead is None else ahead
    return (ahead, behind) if transposed else (behind, ahead)


def _overlap(a: Span, b: Span) -> Span:
    return join(
        [_greatest(a[0], b[0]), _least(a[1], b[1]), _greatest(a[2], b[2]), _least(a[3], b[3])]
    )


def covering(a: Span, b: Span) -> Span:
    """Just a begin and an end."""
    return join([_least(a[0], b[0]), _greatest(a[1], b[1])])


# ---- Whole tiles ----


@inline
def span_of(rule: Rule, head: Head, tile: int, transposed: bool) -> Span:
    (sequence, _, _, length), (_, ahead, documents) = head, rule
    before, after = _reach(rule, transposed)
    begin = whole_begin = convert(0, I64)
    end = whole_end = count = tiles.count(length)
    if before is not None:
        begin = _greatest(tile - tiles.count(before), 0)
        whole_begin = tile + 1 - (before + 1) // SIZE
    if after is not None:
        end = _least(tile + 1 + tiles.count(after), count)
        whole_end = tile + (after + 1) // SIZE
    if ahead is not None:  # looking ahead, a row could see the zeros that pad the last tile
        whole_end = _least(whole_end, length // SIZE)
    span = join([begin, end, whole_begin, whole_end])
    if documents is None:
        return span
    _, spans = documents
    return _overlap(span, convert(load_words(spans, (sequence * count + tile) * 4, 4), I64))


@inline
def first_tile(span: Span) -> int:
    return span[0]


@inline
def end_tile(span: Span) -> int:
    return span[1]


@inline
def is_partly_hidden(span: Span, other: int) -> bool:
    """One comparison of 32 bits serves for both ends: below the first, the difference wraps."""
    return convert(other - span[2], U32) >= convert(_greatest(span[3] - span[2], 0), U32)


# ---- Element by element ----


@inline
def hide(scores: Vector, rule: Rule, head: Head, tile: int, other: int, transposed: bool) -> Vector:
    """The scores of our `tile` against the `other`, with -inf for each pair that is hidden."""
    (_, _, _, length), (_, ahead, documents) = head, rule
    before, after = _reach(rule, transposed)
    rows, columns = by_row(tiles.own_rows() + tile * SIZE, SIZE), tiles.own_columns(other * SIZE)
    conditions = []
    if before is not None:
        conditions.append(rows <= columns + before)
    if after is not None:
        conditions.append(columns <= rows + after)
    if ahead is not None:
        conditions.append(columns < length)
    if documents is not None:
        conditions.append(_same_document(documents, head, tile, other))
    return where(functools.reduce(lambda a, b: a & b, conditions), scores, -INFINITY)


def _same_document(documents: Documents, head: Head, tile: int, other: int) -> Vector:
    """Straight from global memory: few tiles need it."""
    (ids, _), (sequence, _, _, length) = documents, head
    ours, theirs = (ids + (sequence * tiles.count(length) + at) * SIZE for at in (tile, other))
    row_ids = join(load_words(ours, row, 1) for row in tiles.own_rows())
    pairs = tiles.own_columns(0)[::4]  # the first of each two neighbouring columns
    column_ids = join(load_words(theirs, column, 2) for column in pairs for _ in range(2))
    return by_row(row_ids, SIZE) == column_ids


# ---- The spans that documents allow, found once for all heads ----

SURVEYORS = 256


@functools.cache
def survey_documents() -> Kernel:
    """A block reads a row of `given` (B, T) for one tile. It also copies that tile's ids, padded.

    The tile visits from the first to the last position whose id lies between its own least and
    greatest. That is right for any ids, and wastes nothing on sorted ones. The ids are rounded to
    float32 for this, which keeps their order, so it can only add tiles.
    """

    @kernel(SURVEYORS, block_reduction_bytes(SURVEYORS, 4))
    def run(given: Pointer, documents: Documents, length: int) -> None:
        tile, sequence = cuda.blockIdx.x, cuda.blockIdx.y
        row, place = sequence * length, sequence * cuda.gridDim.x + tile
        mine = row + min(tile * SIZE + cuda.threadIdx.x % SIZE, length - 1)
        limits = across_block("max", _both_signs(load(given, mine, 1)), SURVEYORS)
        leader = load_words(given, row + tile * SIZE, 1)

        span = full(4, -INFINITY)
        for position in range(cuda.threadIdx.x, length, SURVEYORS):
            claims = _claims(given, row + position, position // SIZE, tile, limits, leader)
            span = maximum(span, claims)
        span = across_block("max", span, SURVEYORS)
        _record(documents, place, load_words(given, mine, 1), span, cuda.gridDim.x)

    return run


@inline
def _both_signs(x: Vector) -> Vector:
    """A minimum is the maximum of the negatives, so one reduction finds both."""
    return join([0.0 - x, x])


@inline
def _claims(
    given: Pointer, at: int, other: int, tile: int, limits: Vector, leader: Vector
) -> Vector:
    """What an id in tile `other` demands of -begin, end, whole_begin and -whole_end, at least."""
    within = _both_signs(load(given, at, 1)) <= limits
    related, foreign = within[0] & within[1], load_words(given, at, 1) != leader
    applies = join([related, related, foreign & (other <= tile), foreign & (other >= tile)])
    return where(
        applies, convert(join([0 - other, other + 1, other + 1, 0 - other]), F32), -INFINITY
    )


@inline
def _record(documents: Documents, place: int, own_id: Vector, claims: Vector, count: int) -> None:
    ids, spans = documents
    with when(ptx.thread() < SIZE):
        store_words(ids + place * SIZE, ptx.thread(), own_id)
    whole_begin, whole_end = maximum(claims[2], 0.0), 0.0 - maximum(claims[3], 0 - count)
    with when(ptx.thread() == 0):
        store(spans, place * 4, join([0.0 - claims[0], claims[1], whole_begin, whole_end]))
