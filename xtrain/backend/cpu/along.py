"""Picking, ranking and running sums along the last axis, in NumPy. int32 values stay exact."""

import numpy as np

from xtrain.backend.cpu.basic import widen
from xtrain.backend.types import Array, accumulator, float64, int32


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
    x = x if x.dtype == int32 else widen(x)
    if not largest:
        order = np.argsort(x, kind="stable")
    elif count == 1:
        order = x.argmax(-1, keepdims=True)
    else:  # sorted from the far end, so that reversing it puts the first of equals first
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    return order[..., :count].astype(int32)


@np.errstate(all="ignore")
def running_sums(x: Array, backwards: bool) -> Array:
    """Each element plus those before it, or after it. In float32, except for int32 and float64."""
    way = -1 if backwards else 1
    dtype = int32 if x.dtype == int32 else accumulator(x.dtype)
    return np.cumsum(x[..., ::way], -1, float64)[..., ::way].astype(dtype, order="C")
