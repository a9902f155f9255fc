"""The primitives that work along rows, in NumPy. Each reuses its temporaries where it can."""

import functools
from typing import Any

import numpy as np

from xtrain.backend.cpu.basic import apply_formula, put, widen
from xtrain.backend.formulas import gelu_backward
from xtrain.backend.types import Array, Destination, Mask


def _row_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.vecdot(a, b)[..., None]


def _row_sums(x: np.ndarray) -> np.ndarray:
    return np.einsum("...i->...", x)[..., None]  # several times faster than sum() on short rows


def _row_maxima(x: np.ndarray) -> np.ndarray:
    starts = np.arange(0, x.size, x.shape[-1])
    return np.maximum.reduceat(x.ravel(), starts).reshape(*x.shape[:-1], 1)  # likewise


def _column_sums(x: np.ndarray) -> np.ndarray:
    rows = x.reshape(-1, x.shape[-1])
    return np.ones(len(rows), x.dtype) @ rows


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def dropout(x: Array, mask: Mask | None) -> Array:
    """Zero the elements whose hash falls below the threshold, and scale up the others."""
    if mask is None:
        return x
    rows = np.arange(x.size // x.shape[-1], dtype=np.uint32) + np.uint32(mask.first_row % 2**32)
    keys = _mix(_mix(mask.key.view(np.uint32) + np.uint32(mask.site)) + rows)
    hashes = keys[:, None] ^ (np.arange(x.shape[-1], dtype=np.uint32) * np.uint32(0x9E3779B1))
    hashes *= np.uint32(0x85EBCA6B)
    result = widen(x) * mask.scale
    result *= (hashes >= mask.threshold).reshape(x.shape)
    return result.astype(x.dtype, copy=False)


@functools.lru_cache(maxsize=4)
def _future(length: int) -> np.ndarray:
    return np.triu(np.full((length, length), -np.inf, np.float32), 1)


@np.errstate(all="ignore")
def softmax(x: Array, scale: float, causal: bool) -> Array:
    """softmax(scale * x) along the last axis. If causal, row i of a matrix sees columns 0 to i."""
    y = widen(x) * scale
    if causal:
        y += _future(x.shape[-1])
    y -= _row_maxima(y)
    np.exp(y, out=y)
    y *= 1 / _row_sums(y)
    return y.astype(x.dtype, copy=False)


@np.errstate(all="ignore")
def softmax_backward(dy: Array, y: Array, scale: float) -> Array:
    grad, weights = widen(dy), widen(y)
    dx = grad - _row_dots(grad, weights)
    dx *= weights
    dx *= scale
    return dx.astype(y.dtype, copy=False)


@np.errstate(all="ignore")
def cross_entropy(logits: Array, targets: Array, count: Array, vocab: int, grad: Array) -> Array:
    """Each row's loss over `count`. Their sum's gradient goes to `grad`, which may be `logits`."""
    if targets.size and not -1 <= targets.min() <= targets.max() < vocab:
        raise IndexError(f"targets must be from -1 to {vocab - 1}")
    rows, x = np.arange(len(logits)), widen(logits[:, :vocab])
    weights = np.where(targets == -1, 0, 1 / count).astype(x.dtype)
    x = x - x.max(-1, keepdims=True)
    chosen = x[rows, targets]
    totals = np.exp(x, out=x).sum(-1)
    if grad is not None:
        x *= (weights / totals)[:, None]
        x[rows, targets] -= weights
        grad[:, :vocab], grad[:, vocab:] = x, 0
    return np.where(targets == -1, 0, (np.log(totals) - chosen) * weights)


@np.errstate(all="ignore")
def norm(
    x: Array,
    branch: Array,
    mask: Mask | None,
    weight: Array,
    bias: Array,
    eps: float,
    centre: bool,
    dtype: Any,
) -> tuple[Array, Array, Any]:
    """total = x + dropout(branch); its rows normalised, as `dtype`; and notes for backward.

    The notes hold the normalised rows as `dtype`, which in bf16 is half the size of `total`.
    """
    total = widen(x) if branch is None else widen(x) + dropout(widen(branch), mask)
    width = x.shape[-1]
    normal = total - _row_sums(total) / width if centre else total
    scale = 1 / np.sqrt(_row_dots(normal, normal) / width + eps)
    normal = np.multiply(normal, scale, out=normal if centre else None)
    y = normal * weight
    if bias is not None:
        y += bias
    notes = normal.astype(dtype, copy=False), scale
    return total.astype(x.dtype, copy=False), y.astype(dtype, copy=False), notes


@np.errstate(all="ignore")
def norm_backward(
    dy: Array,
    dtotal: Array,
    notes: Any,
    weight: Array,
    mask: Mask | None,
    centre: bool,
    branch_dtype: Any,
    dweight: Destination,
    dbias: Destination | None,
) -> tuple[Array, Array]:
    """The gradients of x and, if `branch_dtype` is given, of the branch."""
    (normal, scale), grad, width = map(widen, notes), widen(dy), dy.shape[-1]
    put(np.einsum("ij,ij->j", grad.reshape(-1, width), normal.reshape(-1, width)), dweight)
    if dbias is not None:
        put(_column_sums(grad), dbias)

    dx = grad * weight
    along = _row_dots(dx, normal) / width
    if centre:
        dx -= _row_sums(dx) / width
    dx -= normal * along
    dx *= scale
    if dtotal is not None:
        dx += widen(dtotal)
    return dx, None if branch_dtype is None else dropout(dx, mask).astype(branch_dtype, copy=False)


def bias_gelu_backward(dy: Array, x: Array, bias: Array, dbias: Destination) -> Array:
    """The gradient of gelu(x + bias) for x. The bias's goes to `dbias`."""
    dx = np.empty_like(widen(x))
    apply_formula(lambda dy, x, bias: gelu_backward(dy, x + bias), (dy, x, bias), (dx,), None)
    put(_column_sums(dx), dbias)
    return dx.astype(x.dtype, copy=False)
