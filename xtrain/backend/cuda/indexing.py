"""Launchers for the kernels that move data by ids: gathers, scatters, and routing to experts."""

import math

from numpy.typing import DTypeLike

from xtrain.backend.cuda.arrays import copy_into, empty, fill, packed, vector_for
from xtrain.backend.cuda.launcher import WARP_SIZE, run, run_threads, run_warps
from xtrain.backend.types import Array, Destination, ceil_div, float32, int32, is_float
from xtrain_kernels import along, routing
from xtrain_kernels import rows as row_kernels

BUSY_THREADS = 1 << 16  # about as many as a GPU runs at once
MANY_WARPS = 1 << 15  # enough to even out warps whose work differs


# ---- Whole rows of a table, as in an embedding ----


def take_rows(table: Array, ids: Array) -> Array:
    rows = empty((*ids.shape, table.shape[1]), table.dtype)
    _move_rows(packed(table), ids, rows, gather=True)
    return rows


def put_rows(table: Array, ids: Array, rows: Array) -> None:
    _move_rows(table, ids, packed(rows), gather=False)


def _move_rows(table: Array, ids: Array, rows: Array, gather: bool) -> None:
    entries, width = table.shape
    vector = vector_for(width, table, rows)
    count = rows.size // vector
    kernel = row_kernels.move_rows(vector, gather)
    run_threads(kernel, count, table, packed(ids), rows, count, width // vector, entries)


def add_rows(rows: Array, ids: Array, into: Destination) -> None:
    """Two passes and no atomics, as `xtrain_kernels/rows.py` explains."""
    entries, width = into.array.shape
    if not is_float(into.array.dtype):
        return _add_integer_rows(rows, ids, into)
    chunks = ceil_div(ids.size, row_kernels.CHUNK)
    rows = packed(rows)
    sums = empty((ids.size, width), float32)
    leaders = empty((entries, chunks), int32)
    fill(leaders, -1)
    vector = 8 if width % 8 == 0 and into.array.ptr % 16 == 0 else 1
    column_groups = ceil_div(width, WARP_SIZE * vector)

    kernel = row_kernels.sum_within_chunks(vector)
    grid = chunks * WARP_SIZE // row_kernels.WARPS, column_groups
    run(kernel, grid, rows, packed(ids), sums, leaders, ids.size, width, entries)

    kernel = row_kernels.sum_across_chunks(vector)
    shares = min(column_groups, ceil_div(MANY_WARPS, max(entries, 1)))  # of an entry's columns
    grid = ceil_div(entries, row_kernels.WARPS), shares
    run(kernel, grid, rows, sums, leaders, into.array, (ids.size, width, entries), into.add)


def _add_integer_rows(rows: Array, ids: Array, into: Destination) -> None:
    """With the table transposed, this is `add_along`, which is exact."""
    columns = into.array.T.copy()  # (width, entries)
    if not into.add:
        fill(columns, 0)
    repeated = empty((columns.shape[0], ids.size), ids.dtype)
    copy_into(repeated, ids.reshape(-1))
    add_along(rows.reshape(repeated.shape[::-1]).T, repeated, columns)
    copy_into(into.array, columns.T)


# ---- Single elements, along the last axis ----


def take_along(x: Array, ids: Array) -> Array:
    out = empty(ids.shape, x.dtype)
    picks, width = ids.shape[-1], x.shape[-1]
    run_threads(along.take_along(), ids.size, packed(x), packed(ids), out, ids.size, picks, width)
    return out


def add_along(x: Array, ids: Array, out: Array) -> None:
    rows, picks = math.prod(ids.shape[:-1]), ids.shape[-1]
    useful_threads = min(picks, BUSY_THREADS // max(rows, 1))
    per_row = 1 << (useful_threads // 2).bit_length()  # rounded down to a power of two
    sizes = rows, picks, out.shape[-1], per_row
    run_threads(along.add_along(), rows * per_row, packed(x), packed(ids), out, *sizes)


# ---- Sorting tokens by expert, and moving their rows there and back ----


def sorted_places(ids: Array, groups: int) -> tuple[Array, Array]:
    ids = packed(ids)
    chunks = max(1, ceil_div(ids.size, routing.CHUNK))
    below = empty((groups + 1, chunks), int32)
    places, counts = empty(ids.shape, int32), empty((groups,), int32)
    sizes = ids.size, groups, chunks
    run_warps(routing.count_below(), below.size, ids, below, *sizes)
    run_warps(routing.give_places(), groups * chunks, ids, below, places, counts, *sizes)
    return places, counts


def spread_rows(x: Array, places: Array, dtype: DTypeLike) -> Array:
    tokens, picks = places.shape
    width = x.shape[1]
    rows = empty((tokens * picks, width), dtype)
    vector = vector_for(width, rows)  # the rows are most of the traffic, so they decide
    kernel = routing.spread_rows(vector)
    run_threads(kernel, x.size // vector, packed(x), packed(places), rows, tokens, picks, width)
    return rows


def sum_rows(rows: Array, places: Array, gates: Array, dtype: DTypeLike) -> Array:
    tokens, picks = places.shape
    width = rows.shape[1]
    rows = packed(rows)
    out = empty((tokens, width), dtype)
    vector = vector_for(width, rows)
    kernel = routing.sum_rows(vector, picks)
    run_threads(kernel, out.size // vector, rows, packed(places), packed(gates), out, tokens, width)
    return out


def sum_rows_backward(grad: Array, rows: Array, places: Array, gates: Array) -> tuple[Array, Array]:
    picks, width = places.shape[1], rows.shape[1]
    drows, dgates = empty(rows.shape, rows.dtype), empty(gates.shape, float32)
    kernel = routing.sum_rows_backward(vector_for(width, drows))
    inputs = [packed(x) for x in (grad, rows, places, gates)]
    run_warps(kernel, places.size, *inputs, drows, dgates, (places.size, picks, width))
    return drows, dgates
