"""Launchers for sums, maxima, running sums and top-k."""

import math

import numpy as np

from xtrain.backend.cuda.arrays import empty, packed, vector_for
from xtrain.backend.cuda.formulas import apply_formula
from xtrain.backend.cuda.launcher import run, run_threads, run_warps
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

    if axes and axes[-1] - axes[0] < len(axes):  # the axes are neighbours
        outer, columns = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    else:
        x = x.transpose(axes + kept)
        outer, columns = 1, math.prod(shape)
    x = packed(x).reshape(outer, rows, columns)

    if kind != "squares" and not is_float(x.dtype):
        return _reduce_integers(kind, x, shape, into)
    into = into or Destination(empty(shape, float32))
    if columns == 1 and rows > 4096 and rows % 128 == 0:  # fold a long row, for wide loads
        x = reduce(kind, x.reshape(outer, rows // 128, 128), (1,)).reshape(outer, 128, 1)
        kind = _second_pass(kind)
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
    """A block takes `lanes` vectors of columns, and one of `shares` parts of the rows."""
    outer, rows, columns = x.shape
    vector = vector_for(columns, x) if into.array.ptr % 16 == 0 else 1
    cached = x.size <= CACHED_ELEMENTS
    if columns == vector:
        lanes = 1
    elif cached and rows > 128:
        lanes = 2  # narrow blocks spread a small input over the GPU without a second launch
    else:
        lanes = 16
    groups = ceil_div(columns, vector * lanes)
    rows_at_once = THREADS // lanes
    shares = 1 if cached else max(1, min(FULL_GRID // (outer * groups), rows // (4 * rows_at_once)))
    target = into if shares == 1 else Destination(empty((outer, shares, columns), float32))

    combine = "max_or_nan" if kind == "max" else "sum"
    kernel = reduce_columns(combine, kind == "squares", vector, lanes)
    run(kernel, (outer * groups, shares), x, target.array, rows, columns, groups, target.add)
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
