"""Picking, ranking and running sums along the last axis, in NumPy. Integers stay exact."""

import numpy as np

from xtrain.backend.cpu.basic import widen_exactly
from xtrain.backend.types import Array, accumulator, float64, int64, is_float


def take_along(x: Array, ids: Array) -> Array:
    """x[..., ids[..., j]] for each j. The two differ only in their last axis."""
    if ids.size and ids.min() < 0:
        raise IndexError(f"index {ids.min()} is negative")
    return np.take_along_axis(x, ids, -1)


def add_along(x: Array, ids: Array, out: Array) -> None:
    """The gradient of `take_along`: add x[..., j] to out[..., ids[..., j]]. `out` is contiguous."""
    np.add.at(out, (*np.indices(ids.shape, sparse=True)[:-1], ids), x.astype(out.dtype))


def top_columns(x: Array, count: int, largest: bool) -> Array:
    """Each row's best columns, best first. NaN is the largest, and of equals the first wins."""
    x = widen_exactly(x)
    if not largest:
        order = np.argsort(x, kind="stable")
    elif count == 1:
        order = x.argmax(-1, keepdims=True)
    else:  # sorted from the far end, so that reversing it puts the first of equals first
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    return order[..., :count].astype(int64)


@np.errstate(all="ignore")
def running_sums(x: Array, backwards: bool) -> Array:
    """Each element plus those before it, or after it, in the type that `reduce` gives a sum."""
    way = -1 if backwards else 1
    wide, dtype = (float64, accumulator(x.dtype)) if is_float(x.dtype) else (int64, int64)
    return np.cumsum(x[..., ::way], -1, wide)[..., ::way].astype(dtype, order="C")
