"""Softmax along rows, in NumPy. It reuses its temporaries where it can."""

import functools

import numpy as np

from xtrain.backend.cpu.basic import widen
from xtrain.backend.types import Array


@functools.lru_cache(maxsize=4)
def _future(length: int) -> np.ndarray:
    return np.triu(np.full((length, length), -np.inf, np.float32), 1)


@np.errstate(all="ignore")
def softmax(x: Array, scale: float, causal: bool) -> Array:
    """exp(y) / sum(exp(y)) along the last axis, for y = scale * x.

    If causal, row i of a matrix sees only columns 0 to i.
    """
    y = widen(x) * scale
    # Subtracting a row's maximum changes no result, and keeps exp from overflowing. On short rows
    # it is half of all the work, so it is left out where float32 holds every exp and their sum.
    in_range = y.min(initial=0) > -60 and y.max(initial=0) < 60
    if causal:
        y += _future(x.shape[-1])
    if not in_range:
        y -= y.max(-1, keepdims=True)
    np.exp(y, out=y)
    y /= np.einsum("...i->...", y)[..., None]  # y.sum(-1), but faster on short rows
    return y.astype(x.dtype, copy=False)


@np.errstate(all="ignore")
def softmax_backward(dy: Array, y: Array, scale: float) -> Array:
    """dx = scale * y * (dy - sum(dy * y)), with the sum along each row."""
    grad, weights = widen(dy), widen(y)
    dx = grad - np.vecdot(grad, weights)[..., None]
    dx *= weights
    dx *= scale
    return dx.astype(y.dtype, copy=False)
