"""Softmax, the loss, an embedding's gradient and attention, on the thread pool."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xtrain.backend.compiled import limits
from xtrain.backend.compiled import reference
from xtrain.backend.compiled.formulas import apply_formula, rowwise
from xtrain.backend.compiled.native import LANES
from xtrain.backend.compiled.pool import Kernel, empty
from xtrain.backend.compiled.matmuls import PACKED
from xtrain.backend.cpu.dropout import row_keys
from xtrain.backend.dispatch import reshape
from xtrain.backend.program import dropout_factors, row_sum
from xtrain.backend.settings import sync
from xtrain.backend.types import (
    Array, AttentionParams, Destination, Mask, ceil_div, float32, float64, int32, is_float,
)  # fmt: skip

_SOFTMAX = Kernel("layers.softmax", 2, "fii")
_CROSS_ENTROPY = Kernel("layers.cross_entropy", 4, "fii")
_ADD_ROWS = Kernel("layers.add_rows", 3, "i")
_ATTENTION = Kernel("attention.attention", 10, "fiiiif")
_ONE_QUERY = Kernel("attention.one_query", 7, "fi")


def _for_numpy(x: Array) -> bool:
    """Whether an array is too small to be worth a kernel, or of a type that the kernels lack."""
    is_small = x.size < limits.ELEMENTS or x.size == 0 or x.ndim == 0
    return is_small or x.dtype == float64 or not is_float(x.dtype)


def _by_rows(
    kernel: Kernel, x: Array, others: Sequence[Array], *numbers: float, scratch: int = 0
) -> None:
    rows_per_task = ceil_div(limits.TASK, x.shape[1])
    tasks = ceil_div(len(x), rows_per_task)
    kernel(tasks, (limits.rows(x), *others), *numbers, rows_per_task, scratch=scratch)


def softmax(x: Array, scale: float, causal: bool) -> Array:
    square = x.ndim >= 2 and x.shape[-2] == x.shape[-1]
    if _for_numpy(x) or (causal and not square):
        return reference.softmax(x, scale, causal)
    y = empty(x.shape, float32)
    _by_rows(_SOFTMAX, x.reshape(-1, x.shape[-1]), [y], scale, bool(causal))
    return y.astype(x.dtype, copy=False)


def softmax_backward(dy: Array, y: Array, scale: float) -> Array:
    if _for_numpy(y) or y.ndim < 2:
        return reference.softmax_backward(dy, y, scale)
    dx = empty(y.shape, y.dtype)
    rowwise(lambda dy, y: (dy - row_sum(dy, y)) * y * scale, y.shape[:-1], [dy, y], [dx], [])
    return dx


def dropout(x: Array, mask: Mask | None) -> Array:
    if mask is None or _for_numpy(x) or x.ndim < 2:
        return reference.dropout(x, mask)
    y = empty(x.shape, x.dtype)
    rows, width = x.shape[:-1], x.shape[-1:]
    rowwise(lambda x, mask: x * dropout_factors(mask, sizes=width), rows, [x, mask], [y], [])
    return y


def reduce(kind: str, x: Array, axes: tuple[int, ...], into: Destination | None = None) -> Array:
    """Only a sum over the first axis, as for a bias or a table of positions, is worth a kernel."""
    is_matrix = x.ndim == 2 or (x.ndim > 2 and x.flags.c_contiguous)
    if _for_numpy(x) or (kind, axes) != ("sum", (0,)) or not is_matrix:
        return reference.reduce(kind, x, axes, into)
    into = into or Destination(empty(x.shape[1:], float32))
    rowwise(lambda x: x, x.shape[:1], [x.reshape(len(x), -1)], [], [into])
    return into.array


def add_rows(rows: Array, ids: Array, into: Destination) -> None:
    table = into.array
    plain = table.dtype == float32 and table.flags.c_contiguous
    if _for_numpy(rows) or not (plain and 0 <= ids.min() <= ids.max() < len(table)):
        return reference.add_rows(rows, ids, into)
    arrays = limits.rows(reshape(rows, (ids.size, -1))), np.ascontiguousarray(ids, int32), table
    _ADD_ROWS(1, arrays, into.add)


@np.errstate(all="ignore")
def cross_entropy(
    logits: Array,
    targets: Array,
    count: Array,
    vocab: int,
    grad: Array,
    formula: Callable[..., Any] | None = None,
) -> Array:
    sync()  # a kernel may be writing `count`
    fits = targets.shape == logits.shape[:1] and vocab <= logits.shape[1]
    if _for_numpy(logits) or not (fits and -1 <= targets.min() <= targets.max() < vocab):
        return reference.cross_entropy(logits, targets, count, vocab, grad, formula)
    if formula:
        y, slope = (empty(logits.shape, float32) for _ in range(2))
        apply_formula(formula, [logits], (y, slope), None)
        losses = cross_entropy(y, targets, count, vocab, None if grad is None else y)
        if grad is not None:
            slope[:, vocab:] = 0
            apply_formula(lambda y, slope: y * slope, [y, slope], (grad,), None)
        return losses
    wide = None if grad is None else limits.rows(grad)
    weight = float(1 / count)
    ids = np.ascontiguousarray(targets, int32)
    results = np.empty((2, len(logits)), float32)
    _by_rows(_CROSS_ENTROPY, logits, [ids, wide, results], weight, vocab, scratch=logits.shape[1])
    sync()
    if wide is not grad:
        grad[...] = wide
    exponential_sums, top_minus_target = results
    return np.where(targets == -1, 0, (np.log(exponential_sums) + top_minus_target) * weight)


def attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array,
    options: AttentionParams,
    mask: Mask | None,
    y: Array,
    *grads: Array,
) -> None:
    """Write y. Or, given its gradient as `y`, write the `grads` of q, k and v.

    A query sees what `options` say, or else a `bias`, which broadcasts to (B, heads, T, S).
    """
    batch, length, heads, _ = q.shape
    _, keys, kv_heads, _ = k.shape
    if bias is not None:
        bias = limits.rows(np.broadcast_to(bias, (*bias.shape[:-1], keys)))
        bias = np.broadcast_to(bias, (batch, heads, length, keys)).swapaxes(1, 2)
    seeds, threshold, keep_scale = None, 0, 1.0
    if mask is not None:
        seeds = row_keys(mask, range(batch * heads * length))
        threshold, keep_scale = mask.threshold, mask.scale
    documents = None
    if options.documents is not None:  # numbered afresh, since float32 would round large ids
        sync()
        _, numbers_from_0 = np.unique(options.documents, return_inverse=True)
        documents = limits.rows(numbers_from_0.reshape(batch, length))
    behind = min(options.window or keys, keys)
    ahead = 1 if options.causal else behind
    block = LANES if length <= 256 else 96  # of queries. A short one skips more of what is hidden

    # The kernel works on float32 rows, which may be copies.
    q, k, v, wide_y = map(limits.rows, (q, k, v, y))
    wide_grads = [limits.rows(grad) for grad in grads]
    arrays = q, k, v, bias, documents, seeds, wide_y, *(wide_grads or [None, None, None])
    numbers = options.scale, block, behind, ahead, threshold, keep_scale
    _ATTENTION(batch * kv_heads, arrays, *numbers, scratch=PACKED + (2 * block + LANES) * keys)
    for out, result in zip(grads or [y], wide_grads or [wide_y], strict=True):
        if result is not out:
            reference.write(out, result)


def one_query(
    q: Array,
    new: Sequence[Array],
    cache: Sequence[Array],
    positions: Array,
    options: AttentionParams,
    y: Array,
) -> None:
    """Store the `new` key and value (B, 1, kv_heads, size) in a float32 `cache` at `positions`,
    (B,) or (1,). Then q attends to the slots up to there."""
    batch, slots, kv_heads, _ = cache[0].shape
    if not all(0 <= at < slots for at in positions.tolist()):  # the kernel checks nothing
        raise IndexError(f"the positions {positions} do not all lie in a cache of {slots} slots")
    places = np.full(batch, positions, int32)
    arrays = *map(limits.rows, (q, *new)), *cache, places, y
    _ONE_QUERY(batch * kv_heads, arrays, options.scale, options.window or slots, scratch=slots)
