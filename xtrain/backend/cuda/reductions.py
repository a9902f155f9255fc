"""Launchers for sums, maxima, running sums and top-k."""

import math

import numpy as np

from xtrain.backend.cuda.arrays import empty, packed, vector_for
from xtrain.backend.cuda.formulas import apply_formula
from xtrain.backend.cuda.launcher import WARP_SIZE, next_power_of_two, run, run_threads, run_warps
from xtrain.backend.types import Array, Destination, Shape, ceil_div, float32, int64, is_float
from xtrain_kernels import along
from xtrain_kernels.reduce import THREADS, reduce_columns, reduce_integers

FULL_GRID = 512  # blocks that fill any GPU. A constant, so the order of a sum is the same on all
CACHED_ELEMENTS = 1 << 21  # an input no larger than this is taken to be in the L2 cache


def reduce(kind: str, x: Array, axes: tuple[int, ...], into: Destination | None = None) -> Array:
    """Every reduction is one over the middle axis of (outer, rows, columns)."""
    axes = tuple(sorted(axes))
    kept = tuple(axis for axis in range(x.ndim) if axis not in axes)
    shape = tuple(x.shape[axis] for axis in kept)
    rows = math.prod(x.shape[axis] for axis in axes)
    if kind == "max" and rows == 0:
        raise ValueError(f"shape {x.shape} has no maximum along an empty axis")

    first, stop = (axes[0], axes[-1] + 1) if axes else (0, 0)
    if between := [axis for axis in kept if first < axis < stop]:  # the last neighbours go first
        later = tuple(axis for axis in axes if axis > between[-1])
        return reduce(_second_pass(kind), reduce(kind, x, later), axes[: -len(later)], into)
    x = packed(x).reshape(math.prod(x.shape[:first]), rows, math.prod(x.shape[stop:]))

    if kind != "squares" and not is_float(x.dtype):
        return _reduce_integers(kind, x, shape, into)
    into = into or Destination(empty(shape, float32))
    if into.array.size:
        _reduce_columns(kind, x, into)
    return into.array


def _reduce_integers(kind: str, x: Array, shape: Shape, into: Destination | None) -> Array:
    """Each launch leaves one row for every 128."""
    outer, rows, columns = x.shape
    shares = max(1, ceil_div(rows, 128))
    y = empty((outer, shares, columns), int64 if kind == "sum" else x.dtype)
    run_threads(reduce_integers(kind == "sum"), y.size, x, y, y.size, rows, columns, shares)
    if shares > 1:
        return _reduce_integers(kind, y, shape, into)
    if into is None:
        return y.reshape(shape)
    old = into.array if into.add else 0
    apply_formula(np.add, [old, y.reshape(into.array.shape)], [into.array], None)
    return into.array


def _second_pass(kind: str) -> str:
    """How partial results combine. Sums of squares are added, and not squared again."""
    return "max" if kind == "max" else "sum"


def _reduce_columns(kind: str, x: Array, into: Destination) -> None:
    """A team takes `lanes` vectors of columns, and one of `shares` parts of the rows."""
    outer, rows, columns = x.shape
    fold = columns == 1
    if fold:  # so that a thread loads several neighbours of the one column at once
        vector = vector_for(rows, x)
        x = x.reshape(outer, rows // vector, vector)
    else:
        vector = vector_for(columns, x) if into.array.ptr % 16 == 0 else 1
    rows, vectors = x.shape[1], x.shape[2] // vector
    lanes = min(16, next_power_of_two(vectors))
    is_many = outer * ceil_div(vectors, lanes) >= 4 * FULL_GRID
    cached = x.size <= CACHED_ELEMENTS
    if is_many and rows * lanes < 4 * THREADS:  # too short to give a block's threads 4 loads each
        depth = min(WARP_SIZE // lanes, next_power_of_two(ceil_div(max(rows, 1), 4)))
    else:
        if cached and rows > 128:  # narrow teams spread it over the GPU without a second launch
            lanes = min(lanes, 2)
        depth = THREADS // lanes
    groups = ceil_div(vectors, lanes)
    shares = max(1, min(FULL_GRID // (outer * groups), rows // (4 * depth)))
    if cached and rows <= 32 * depth:
        shares = 1
    target = into if shares == 1 else Destination(empty((outer, shares, columns), float32))

    combine = "max_or_nan" if kind == "max" else "sum"
    kernel = reduce_columns(combine, kind == "squares", vector, lanes, depth, fold)
    grid = ceil_div(outer * groups * lanes * depth, THREADS), shares
    run(kernel, grid, x, target.array, x.shape, groups, target.add)
    if shares > 1:
        _reduce_columns(_second_pass(kind), target.array, into)


def running_sums(x: Array, backwards: bool) -> Array:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    out = empty(x.shape, float32 if is_float(x.dtype) else int64)
    run_warps(along.running_sums(), rows, packed(x), out, rows, width, backwards)
    return out


def top_columns(x: Array, count: int, largest: bool) -> Array:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    out = empty((*x.shape[:-1], count), int64)
    kernel = along.top_columns() if is_float(x.dtype) else along.top_integer_columns()
    run_warps(kernel, rows, packed(x), out, rows, width, count, largest)
    return out
