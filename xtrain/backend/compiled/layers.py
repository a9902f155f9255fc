"""Softmax, the loss, an embedding's gradient and attention, on the pool."""

from typing import Any

import numpy as np

from xtrain.backend.compiled import limits, twin
from xtrain.backend.compiled.formulas import apply_formula, rowwise
from xtrain.backend.compiled.native import LANES
from xtrain.backend.compiled.pool import Kernel, empty
from xtrain.backend.compiled.matmuls import PACKED
from xtrain.backend.cpu.dropout import row_keys
from xtrain.backend.rows import row_sum
from xtrain.backend.types import (
    Array, Attending, Destination, Mask, ceil_div, float32, float64, int32,
)  # fmt: skip

_SOFTMAX = Kernel("layers.softmax", 2, "fii")
_CROSS_ENTROPY = Kernel("layers.cross_entropy", 4, "fii")
_ADD_ROWS = Kernel("layers.add_rows", 3, "")
_ATTENTION = Kernel("attention.attention", 10, "fiiiif")


def _for_numpy(x: Array) -> bool:
    return x.size < limits.ELEMENTS or not x.size or not x.ndim or x.dtype in (float64, int32)


def _by_rows(kernel: Kernel, x: Array, others: Any, *numbers: Any, scratch: int = 0) -> None:
    rows = ceil_div(limits.TASK, x.shape[1])
    kernel(ceil_div(len(x), rows), (limits.rows(x), *others), *numbers, rows, scratch=scratch)


def softmax(x: Array, scale: float, causal: bool) -> Array:
    if _for_numpy(x) or (causal and x.shape[-2:] != x.shape[-1:] * 2):
        return twin.softmax(x, scale, causal)
    y = empty(x.shape, float32)
    _by_rows(_SOFTMAX, x.reshape(-1, x.shape[-1]), [y], scale, bool(causal))
    return y.astype(x.dtype, copy=False)


def softmax_backward(dy: Array, y: Array, scale: float) -> Array:
    if _for_numpy(y) or y.ndim < 2:
        return twin.softmax_backward(dy, y, scale)
    dx = empty(y.shape, y.dtype)
    rowwise(lambda dy, y: (dy - row_sum(dy, y)) * y * scale, y.shape[:-1], [dy, y], [dx], [])
    return dx


def dropout(x: Array, mask: Mask | None) -> Array:
    if mask is None or _for_numpy(x) or x.ndim < 2:
        return twin.dropout(x, mask)
    y = empty(x.shape, x.dtype)
    rowwise(np.multiply, x.shape[:-1], [x, (mask, x.shape[-1])], [y], [])
    return y


def reduce(kind: str, x: Array, axes: tuple[int, ...], into: Destination | None = None) -> Array:
    """Only a sum over the rows, as for a bias, is worth a kernel."""
    if _for_numpy(x) or (kind, axes, x.ndim) != ("sum", (0,), 2):
        return twin.reduce(kind, x, axes, into)
    into = into or Destination(empty(x.shape[1:], float32))
    rowwise(lambda x: x, x.shape[:1], [x], [], [into])
    return into.array


def add_rows(rows: Array, ids: Array, into: Destination) -> None:
    table = into.array
    plain = table.dtype == float32 and table.flags.c_contiguous
    if _for_numpy(rows) or not (plain and 0 <= ids.min() <= ids.max() < len(table)):
        return twin.add_rows(rows, ids, into)
    if not into.add:
        table[...] = 0
    arrays = limits.rows(rows.reshape(ids.size, -1)), np.ascontiguousarray(ids, int32), table
    _ADD_ROWS(1, arrays)


@np.errstate(all="ignore")
def cross_entropy(
    logits: Array, targets: Array, count: Array, vocab: int, grad: Array, formula: Any = None
) -> Array:
    fits = targets.shape == logits.shape[:1] and vocab <= logits.shape[1]
    if _for_numpy(logits) or not (fits and -1 <= targets.min() <= targets.max() < vocab):
        return twin.cross_entropy(logits, targets, count, vocab, grad, formula)
    if formula:
        y, slope = (empty(logits.shape, float32) for _ in range(2))
        apply_formula(formula, [logits], (y, slope), None)
        losses = cross_entropy(y, targets, count, vocab, None if grad is None else y)
        if grad is not None:
            slope[:, vocab:] = 0
            apply_formula(lambda y, slope: y * slope, [y, slope], (grad,), None)
        return losses
    wide, weight = grad if grad is None else limits.rows(grad), float(1 / count)
    results, ids = np.empty((2, len(logits)), float32), np.ascontiguousarray(targets, int32)
    _by_rows(_CROSS_ENTROPY, logits, [ids, wide, results], weight, vocab, scratch=logits.shape[1])
    if wide is not grad:
        grad[...] = wide
    return np.where(targets == -1, 0, (np.log(results[0]) + results[1]) * weight)


def attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array,
    options: Attending,
    mask: Mask | None,
    y: Array,
    *grads: Array,
) -> None:
    """Write y. Or, given its gradient as `y`, write the `grads` of q, k and v.

    A query sees what `options` say, or else a `bias`, which broadcasts to (B, heads, T, S).
    """
    (batch, length, heads, _), keys = q.shape, k.shape[1]
    if bias is not None:
        bias = limits.rows(np.broadcast_to(bias, (*bias.shape[:-1], keys)))
        bias = np.broadcast_to(bias, (batch, heads, length, keys)).swapaxes(1, 2)
    seeds = mask and row_keys(mask, range(batch * heads * length))
    noise = (mask.threshold, mask.scale) if mask else (0, 1)
    block = LANES if length <= 256 else 96  # a short one skips more of what is hidden
    documents = None if options.documents is None else limits.rows(options.documents)
    behind = min(options.window or keys, keys)
    q, k, v, *wide = map(limits.rows, (q, k, v, y, *grads))
    arrays = q, k, v, bias, documents, seeds, *wide, *[None] * (3 - len(grads))
    numbers = options.scale, block, behind, 1 if options.causal else behind, *noise
    _ATTENTION(batch * k.shape[2], arrays, *numbers, scratch=PACKED + (2 * block + LANES) * keys)
    for out, result in zip(grads or [y], wide[bool(grads) :], strict=True):
        if result is not out:
            twin.write(out, result)
