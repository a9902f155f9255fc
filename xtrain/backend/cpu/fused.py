"""The primitives that only fusion uses, in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xtrain.backend.cpu.basic import BLOCK, evaluate, put, store, widen
from xtrain.backend.cpu.dropout import kept
from xtrain.backend.types import Array, Destination, Mask, Shape, float32


class MaskRows(NamedTuple):
    """What a formula is given for a dropout mask: the mask of the rows that it is working on."""

    mask: Mask
    rows: range
    rows_shape: Shape

    def factors(self, width: int) -> np.ndarray:
        is_kept = kept(self.mask, self.rows, width).reshape(*self.rows_shape, width)
        return is_kept * float32.type(self.mask.scale)


@np.errstate(all="ignore")
def rowwise(
    formula: Callable[..., Any],
    rows: Shape,
    args: Sequence[Any],
    outs: Sequence[Array],
    sums: Sequence[Destination],
) -> None:
    """Apply a formula that may also work along each row, with the primitives in `program.py`.

    `rows` is the shape of every array except for its last axis, which may differ. `args` broadcast
    to it, and may include dropout masks. The formula's first results go to `outs`. Each of the
    others is summed over all the rows, into one of `sums`.
    """
    inner = math.prod(rows[1:])
    widest = max(x.shape[-1] for x in [*args, *outs] if getattr(x, "shape", ()))
    step = max(1, 2 * BLOCK // (inner * widest))

    def block(x: Any, at: range) -> Any:
        if isinstance(x, Mask):
            return MaskRows(x, range(at.start * inner, at.stop * inner), (len(at), *rows[1:]))
        return x[at.start : at.stop] if x.ndim > len(rows) and len(x) > 1 else x

    for start in range(0, rows[0], step):
        at = range(start, min(start + step, rows[0]))
        inputs = [block(x, at) for x in args]
        outputs = [y[at.start : at.stop] for y in outs]
        results = evaluate(formula, inputs, outputs)
        for into, result in zip(sums, results[len(outs) :], strict=True):
            table = result.reshape(-1, result.shape[-1])
            put(np.ones(len(table), table.dtype) @ table, into._replace(add=into.add or start > 0))
        store(results[: len(outs)], inputs, outputs)


@np.errstate(all="ignore")
def cross_entropy(
    logits: Array, targets: Array, count: Array, vocab: int, grad: Array, formula: Any = None
) -> Array:
    """Each row's loss over `count`. Their sum's gradient goes to `grad`, which may be `logits`.

    The logits first go through `formula`, if there is one, which gives a value and its slope.
    """
    if targets.size and not -1 <= targets.min() <= targets.max() < vocab:
        raise IndexError(f"targets must be from -1 to {vocab - 1}")
    rows = np.arange(len(logits))
    x = widen(logits[:, :vocab])
    x, slope = formula(x) if formula else (x, None)
    weights = np.where(targets == -1, 0, 1 / count).astype(x.dtype)
    x = x - x.max(-1, keepdims=True)
    chosen = x[rows, targets]
    totals = np.exp(x, out=x).sum(-1)
    if grad is not None:
        x *= (weights / totals)[:, None]
        x[rows, targets] -= weights
        grad[:, :vocab] = x * slope if formula else x
        grad[:, vocab:] = 0
    return np.where(targets == -1, 0, (np.log(totals) - chosen) * weights)
