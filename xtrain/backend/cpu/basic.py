"""Formulas, reductions, matmuls and row lookups in NumPy.

16-bit floats are emulated as on a GPU: widened, worked on in float32, and rounded once.
On a first reading, take `apply_formula` for `outs[...] = formula(*args)`, and go on at `reduce`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from xtrain.backend.program import is_exact
from xtrain.backend.types import (
    Array,
    Destination,
    Value,
    accumulator,
    float32,
    float64,
    int64,
    is_float,
)  # fmt: skip

BLOCK = 1 << 16  # elements: a formula's temporaries of this size stay in the cache


def widen(x: Value) -> Value:
    """An array in the float type that it is computed in. A plain number stays as it is."""
    return x.astype(accumulator(x.dtype), copy=False) if isinstance(x, np.ndarray) else x


def widen_exactly(x: Array) -> Array:
    """Like `widen`, but integers and bools become int64."""
    return widen(x) if is_float(x.dtype) else x.astype(int64, copy=False)


def put(values: np.ndarray, into: Destination) -> None:
    values = values.reshape(into.array.shape)
    into.array[...] = widen_exactly(into.array) + values if into.add else values


@np.errstate(all="ignore")  # overflow gives inf, as on a GPU, and the trainer looks for that
def apply_formula(
    formula: Callable[..., Value], args: Sequence[Value], outs: Sequence[Array], unless: Array
) -> None:
    """outs = formula(*args), except that nothing is done if the scalar array `unless` is not zero.

    Cutting the arrays into blocks only keeps a formula's temporaries in the cache.
    """
    if unless is not None and unless != 0:
        return
    if is_exact(formula, args, outs):
        for inputs, outputs in _blocks(args, outs):
            _apply_exactly(formula, inputs, outputs)
        return
    if isinstance(formula, np.ufunc) and outs[0].dtype == float32:  # it needs no temporary
        formula(*map(widen, args), out=outs[0])
        return
    for inputs, outputs in _blocks(args, outs):
        store(evaluate(formula, inputs, outputs), inputs, outputs)


def _apply_exactly(
    formula: Callable[..., Value], args: Sequence[Value], outs: Sequence[Array]
) -> None:
    inputs = [np.asarray(x) for x in args]
    inputs = [x if x.dtype == bool else widen_exactly(x) for x in inputs]
    with np.errstate(divide="call", call=_divided_by_zero):
        results = formula(*inputs)
    store(results if isinstance(results, tuple) else (results,), inputs, outs)


def _divided_by_zero(*details: object) -> None:
    raise ZeroDivisionError("integers were divided by zero")


def evaluate(
    formula: Callable[..., Value], inputs: Sequence[Value], outputs: Sequence[Array]
) -> tuple[Value, ...]:
    # A fused formula can compute its results right in their arrays.
    options = {"out": outputs} if getattr(formula, "takes_out", False) else {}
    if outputs and outputs[0].dtype == float64:  # then integers do not pass through float32
        inputs = [np.asarray(x, float64) if isinstance(x, np.ndarray) else x for x in inputs]
    results = formula(*map(widen, inputs), **options)
    return results if isinstance(results, tuple) else (results,)


def store(results: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Array]) -> None:
    # A result may be one of the inputs, which an earlier output can overwrite, so it is copied.
    later = [np.array(y) if any(y is x for x in inputs) else y for y in results[1:]]
    for out, result in zip(outputs, [*results[:1], *later], strict=True):
        if result is not out:
            out[...] = result


def _blocks(args: Sequence[Value], outs: Sequence[Array]) -> list[tuple[Value, Value]]:
    """Cut large operands along their first axis, except where they are broadcast along it."""
    shape = outs[0].shape
    if math.prod(shape) <= 2 * BLOCK:
        return [(args, outs)]
    rows = max(1, BLOCK // math.prod(shape[1:]))
    is_cut = [np.ndim(x) == len(shape) and len(x) > 1 for x in args]
    blocks = []
    for start in range(0, shape[0], rows):
        block = slice(start, start + rows)
        inputs = [x[block] if cut else x for x, cut in zip(args, is_cut, strict=True)]
        blocks.append((inputs, [y[block] for y in outs]))
    return blocks


@np.errstate(all="ignore")
def reduce(kind: str, x: Array, axes: tuple[int, ...], into: Destination | None = None) -> Array:
    """The "sum", the "max" or the sum of "squares" over `axes`, which are dropped."""
    if kind == "squares" or is_float(x.dtype):
        x = widen(x)
    if kind == "squares" and x.ndim == len(axes) == 1:
        # One dot product per block: no temporary, and no long chain of roundings.
        result = np.sum(
            [x[at : at + BLOCK] @ x[at : at + BLOCK] for at in range(0, len(x), BLOCK)],
            dtype=x.dtype,
        )
    elif kind == "squares":
        result = (x * x).sum(axes)
    else:
        result = x.max(axes) if kind == "max" else x.sum(axes)
    if into is None:
        return np.asarray(result)
    put(np.asarray(result), into)
    return into.array


@np.errstate(all="ignore")
def gemm(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    """out = alpha * a @ b + beta * out + bias."""
    a, b = widen(a), widen(b)
    if b.ndim > 2 and b.strides[-1] > b.strides[-2] and a.shape[-2] >= b.shape[-2]:
        b = b.copy()  # OpenBLAS is slow on small matrices when the right one is transposed
    direct = not beta and out.dtype == a.dtype
    result = np.matmul(a, b, out=out if direct else None)
    if alpha != 1:
        result *= alpha
    if bias is not None:
        result += widen(bias)
    if not direct:
        out[...] = result + beta * widen(out) if beta else result


def take_rows(table: Array, ids: Array) -> Array:
    """table[ids], for a matrix and integer ids of any shape."""
    if ids.size and ids.min() < 0:
        raise IndexError(f"id {ids.min()} is negative")
    return table[ids]


@np.errstate(all="ignore")
def add_rows(rows: Array, ids: Array, into: Destination) -> None:
    """The gradient of `take_rows`: each id's row of the table receives the sum of its rows."""
    if not into.add:
        into.array[...] = 0
    # This is np.add.at(into.array, ids, rows), but several times faster.
    order = np.argsort(ids, axis=None, kind="stable")
    present, starts = np.unique(ids.ravel()[order], return_index=True)
    sums = np.add.reduceat(widen_exactly(rows).reshape(ids.size, rows.shape[-1])[order], starts)
    into.array[present] = widen_exactly(into.array[present]) + sums
