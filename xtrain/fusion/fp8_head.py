"""The head's products in FP8, for `head.HeadLoss`."""

import functools
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.backend import fp8
from xtrain.backend.fp8 import Scaled
from xtrain.backend.types import Array, Destination, float32, int32
from xtrain.ops.fp8 import name_of, room


class Fp8Head:
    """Like `head.Head`."""

    def __init__(self, x: Scaled, weight: Array, bias: Array, score: Any, dx: Array) -> None:
        self.x, self.weight, self.bias, self.score, self.dx = x, weight, bias, score, dx
        into = room(weight.shape, "weight", name_of(weight), dx is not None)
        self.rounded = fp8.quantize(weight, into)

    def __call__(self, rows: slice, targets: Array, into: list[Any]) -> Array:
        x, score, (dweight, dbias, *sums) = self.x.rows(rows), self.score, into
        logits = backend.empty((targets.shape[0], self.weight.shape[0]), x.dtype)  # (step, V)
        fp8.product(x, self.rounded, Destination(logits), self.bias)
        dy = room(logits.shape, "gradient", name_of(self.weight), bool(dweight))
        if score.operands:
            losses = score(logits, targets, sums)
            fp8.quantize(logits, dy, [dbias] if dbias else [])
        else:
            losses = _losses_and_gradient(logits, targets, score, dy, dbias)
        del logits
        if dweight:
            fp8.product(dy.T, x.T, dweight)
        if self.dx is not None:
            fp8.product(dy, self.rounded.T, Destination(self.dx[rows]))
        return losses


def _losses_and_gradient(
    logits: Array, targets: Array, score: Any, dy: Scaled, dbias: Any
) -> Array:
    """The gradient is a pointwise formula, once each row's log of the sum of exponentials is known.
    And a row's loss is that, less the target's logit."""
    after = score.with_slope or (lambda x: (x, None))
    losses = backend.cross_entropy(
        logits, targets, score.count, score.vocab, None, score.with_slope
    )
    targets, (rows, width) = targets[:, None], logits.shape
    ids = backend.elementwise(lambda target: np.maximum(target, 0), targets, dtype=int32)
    log_sums, weights = (backend.empty((rows, 1), float32) for _ in range(2))

    def of_rows(loss: Any, chosen: Any, target: Any, count: Any) -> Any:
        log_sum = loss * count + after(chosen)[0]
        return np.where(target < 0, np.inf, log_sum), np.where(target < 0, 0, 1 / count)

    chosen = backend.take_along(logits, ids)
    backend.elementwise(
        of_rows, losses[:, None], chosen, targets, score.count, out=(log_sums, weights)
    )
    formula = functools.partial(_gradient, after, score.vocab, 2 if dbias else 1)
    args = [logits, log_sums, weights, targets, backend.arange(width)]
    fp8.rowwise(formula, (rows,), args, [dy], [dbias] if dbias else [])
    return losses


def _gradient(after: Any, vocab: int, copies: int, *args: Any) -> Any:
    logit, log_sum, weight, target, column = args
    value, slope = after(logit)
    p = np.exp(value - log_sum)
    grad = np.where(column == target, p - 1, p) * weight
    return (np.where(column < vocab, grad if slope is None else grad * slope, 0),) * copies
