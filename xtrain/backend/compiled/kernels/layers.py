"""Softmax, the loss, and the gradient of an embedding."""

import math

from numba import float32

from xtrain.backend.compiled.kernels.vectors import (
    Array, Pointer, bits_of, data, exp, first, function, largest, load, size, spread, store, stride,
    total, where,
)  # fmt: skip
from xtrain.backend.compiled.native import LANES

ZERO, ONE = float32(0), float32(1)


@function
def softmax_row(
    x: Pointer, y: Pointer, seen: int, width: int, scale: float, weight: float
) -> tuple[float, float]:
    """y = weight * softmax(scale * x[:seen]), then 0 up to `width`. Gives the top and the sum."""
    tops, sums = spread(-math.inf), spread(0.0)
    for j in range(0, seen, LANES):
        scores = first(seen - j, load(x + j, seen - j) * scale, -math.inf)
        tops = where(scores > tops, scores, tops)
    top = largest(tops)
    for j in range(0, seen, LANES):
        powers = first(seen - j, exp(load(x + j, width - j) * scale - top), 0.0)
        sums += powers
        store(y + j, powers, width - j)
    factor = weight / total(sums)
    for j in range(0, width, LANES):
        store(y + j, load(y + j, width - j) * factor if j < seen else spread(0.0), width - j)
    return top, total(sums)


@function
def softmax(
    task: int, scratch: Pointer, x: Array, y: Array, scale: float, causal: int, rows: int
) -> None:
    width = size(x, 1)
    for i in range(task * rows, min(task * rows + rows, size(x, 0))):
        seen = i % width + 1 if causal else width
        softmax_row(data(x) + i * stride(x, 0), data(y) + i * width, seen, width, scale, ONE)


@function
def cross_entropy(
    task: int, scratch: Pointer, logits: Array, targets: Array, grad: Array, results: Array,
    weight: float, vocab: int, rows: int,
) -> None:  # fmt: skip
    """`results` (2, N): each row's sum of exponentials, and its top minus its target's logit."""
    count = size(logits, 0)
    for i in range(task * rows, min(task * rows + rows, count)):
        x, target = data(logits) + i * stride(logits, 0), bits_of(data(targets)[i])
        y, chosen = data(grad) + i * stride(grad, 0) if grad else scratch, x[max(target, 0)]
        share = weight if target >= 0 else ZERO
        top, sums = softmax_row(x, y, vocab, size(logits, 1), ONE, share)
        y[max(target, 0)] -= share
        data(results)[i], data(results)[count + i] = sums, top - chosen


@function
def add_rows(task: int, scratch: Pointer, rows: Array, ids: Array, table: Array, add: int) -> None:
    width = size(rows, 1)
    count = 0 if add else size(table, 0) * width
    for j in range(0, count, LANES):
        store(data(table) + j, 0.0, min(count - j, LANES))
    for i in range(size(rows, 0)):
        x, y = data(rows) + i * stride(rows, 0), data(table) + bits_of(data(ids)[i]) * width
        for j in range(0, width, LANES):
            store(y + j, load(y + j, width - j) + load(x + j, width - j), width - j)
