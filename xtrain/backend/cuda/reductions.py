"""Launchers for sums, maxima, running sums and top-k."""

import math

from xtrain.backend.cuda.arrays import empty, packed, vector_for
from xtrain.backend.cuda.launcher import run, run_warps
from xtrain.backend.types import Array, Destination, ceil_div, float32, int32
from xtrain_kernels import along
from xtrain_kernels.reduce import THREADS, reduce_columns

FULL_GRID = 512  # blocks that fill any GPU. A constant, so the order of a sum is the same on all
CACHED_ELEMENTS = 1 << 21  # an input no larger than this is taken to be in the L2 cache


def reduce(kind: str, x: Array, axes: tuple[int, ...], into: Destination | None = None) -> Array:
    """Every reduction is one over the middle axis of (outer, rows, columns)."""
    axes = tuple(sorted(axes))
    kept = tuple(axis for axis in range(x.ndim) if axis not in axes)
    if into is None:
        into = Destination(empty(tuple(x.shape[axis] for axis in kept), float32))
    rows = math.prod(x.shape[axis] for axis in axes)
    if kind == "max" and rows == 0:
        raise ValueError(f"shape {x.shape} has no maximum along an empty axis")

    if axes and axes[-1] - axes[0] < len(axes):  # the axes are neighbours
        outer, columns = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    else:
        x = x.transpose(axes + kept)
        outer, columns = 1, into.array.size
    x = packed(x).reshape(outer, rows, columns)

    if columns == 1 and rows > 4096 and rows % 128 == 0:  # fold a long row, for wide loads
        x = reduce(kind, x.reshape(outer, rows // 128, 128), (1,)).reshape(outer, 128, 1)
        kind = _second_pass(kind)
    if into.array.size:
        _reduce_columns(kind, x, into)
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
    out = empty(x.shape, int32 if x.dtype == int32 else float32)
    run_warps(along.running_sums(), rows, packed(x), out, rows, width, backwards)
    return out


def top_columns(x: Array, count: int, largest: bool) -> Array:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    out = empty((*x.shape[:-1], count), int32)
    run_warps(along.top_columns(), rows, packed(x), out, rows, width, count, largest)
    return out
