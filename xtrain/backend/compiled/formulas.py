"""A NumPy formula as one kernel, as on a GPU. What a kernel cannot do is left to NumPy."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xtrain.backend import formulas
from xtrain.backend.compiled import limits
from xtrain.backend.compiled import reference
from xtrain.backend.compiled.pool import Kernel
from xtrain.backend.compiled.source import FUNCTIONS, Source, piece_width
from xtrain.backend.cpu.dropout import row_keys
from xtrain.backend.tracing import Trace, merge_axes
from xtrain.backend.types import HALVES, Array, Destination, Shape, ceil_div, float32, float64

MOST_SUMS = 32  # tasks, where each keeps a sum of its own rows. Those are then added in order
_ADD_UP = Kernel("layout.add_up", 2, "i")


class Launch(NamedTuple):
    kernel: Kernel
    tasks: int
    layout: np.ndarray


def apply_formula(
    formula: Callable[..., Any], args: Sequence[Any], outs: Sequence[Array], unless: Array
) -> None:
    large = outs[0].size >= limits.ELEMENTS and (unless is None or unless == 0)
    if not (large and _ran(formula, None, args, outs, ())):
        reference.apply_formula(formula, args, outs, unless)


def rowwise(
    formula: Callable[..., Any],
    rows: Shape,
    args: Sequence[Any],
    outs: Sequence[Array],
    sums: Sequence[Destination],
) -> None:
    large = (outs[0] if outs else sums[0].array).size * (1 if outs else math.prod(rows))
    if not (large >= limits.ELEMENTS and _ran(formula, rows, args, outs, sums)):
        reference.rowwise(formula, rows, args, outs, sums)


def _ran(formula: Any, rows: Any, args: Sequence[Any], outs: Sequence[Array], sums: Any) -> bool:
    inputs: list[Array] = []
    masks: list[tuple[int, int]] = []  # the place among the inputs, and the width
    noise: list[float] = []
    apart = getattr(formula, "takes_out", False)
    for x in args:
        if isinstance(x, tuple):
            masks.append((len(inputs), x[1]))
            noise += x[0].threshold, x[0].scale
            inputs.append(row_keys(x[0], range(math.prod(rows))).view(float32).reshape(*rows, 1))
        elif isinstance(x, np.ndarray):
            if x.dtype == float64:
                return False
            shared = not apart and _overwritten_early(x, outs)
            inputs.append(limits.copy(x) if shared else limits.rows(x))
    fits = all(y.dtype in (float32, *HALVES) and y.flags.writeable for y in outs)
    if not (fits and (trace := _trace(formula, args, len(inputs) == len(args)))):
        return False
    results, widths = list(map(limits.rows, outs)), tuple(into.array.size for into in sums)
    placed = tuple((x.shape, x.strides) for x in inputs + results)
    launch = _prepare(trace, rows, placed, tuple(masks), widths)
    if launch is None:
        return False
    partial = [np.empty((launch.tasks, width), float32) for width in widths]
    arrays = launch.layout, *inputs, *results, *partial
    launch.kernel(launch.tasks, arrays, *trace.constants, *noise)
    for out, result in zip(outs, results, strict=True):
        if result is not out:
            reference.apply_formula(lambda x: x, [result], [out], None)
    for into, parts in zip(sums, partial, strict=True):
        if into.array.dtype == float32 and into.array.flags.c_contiguous:
            _ADD_UP(1, (parts, into.array), into.add)
        else:
            reference.reduce("sum", parts, (0,), into)
    return True


def _overwritten_early(x: Array, outs: Sequence[Array]) -> bool:
    """An element may be replaced by its own result, but not by another's, as in `x -= x[0]`."""
    sharing = [y for y in outs if y is not x and np.may_share_memory(x, y)]
    return any(x.__array_interface__ != y.__array_interface__ for y in sharing)


def _trace(formula: Any, args: Sequence[Any], all_arrays: bool) -> Trace | None:
    """A plan of the fusing engine keeps its trace, and so does GELU. Any other formula may read a
    number that has changed meanwhile."""
    if all_arrays and (trace := getattr(formula, "trace", None)):
        return trace
    try:
        trace = Trace(formula, args, np.ndarray, FUNCTIONS)
    except Exception:  # on arrays a formula may do anything, and NumPy will report a real mistake
        return None
    trace.inputs = [None] * len(trace.inputs)  # the arrays are not to be kept alive
    ours = getattr(formula, "__module__", None) == formulas.__name__
    if all_arrays and (ours or hasattr(formula, "trace")):
        formula.trace = trace
    return trace


class _Placed(NamedTuple):
    shape: Shape
    strides: Shape


@functools.lru_cache(1024)
def _prepare(trace: Trace, rows: Any, placed: Any, masks: Any, sums: Shape) -> Launch | None:
    """`placed` has the shape and strides of each input and output. Traces compare by steps."""
    pointwise, operands = rows is None, [_Placed(*x) for x in placed]
    shape = operands[len(trace.inputs)].shape if pointwise else rows
    if len(trace.inputs) + len(trace.results) != len(operands) + len(sums) or 0 in shape:
        return None
    if pointwise:
        if any(name not in FUNCTIONS for name, _, _ in trace.steps):
            return None
        (*sizes, width), strides = merge_axes(shape, operands)
        if any(s[-1] not in (0, 4) for s in strides) or any(
            x.shape != shape for x in operands[len(trace.inputs) :]
        ):
            return None
        widths, strides = [width if s[-1] else 1 for s in strides], [s[:-1] for s in strides]
    else:
        widths = [x.shape[-1] if x.shape else 1 for x in operands] + list(sums)
        sizes, strides = merge_axes(rows, [_Placed(x.shape[:-1], x.strides[:-1]) for x in operands])
        for n, width in masks:
            widths[n] = width
    if len(sizes) > 3 or not (piece := piece_width(trace.steps, widths)):
        return None
    source = Source(trace, widths, [n for n, _ in masks], len(sums), piece)
    columns, count = min(piece, limits.TASK) if pointwise else piece, math.prod(sizes)
    height = max(limits.TASK // max(widths), ceil_div(count, MOST_SUMS) if sums else 1)
    missing = 3 - len(sizes)
    layout = [height, columns, piece, *[1] * missing, *sizes]
    layout += [stride // 4 for s in strides for stride in [0] * missing + s]
    tasks = ceil_div(count, height) * ceil_div(piece, columns)
    return Launch(
        Kernel(source.text, 1 + len(widths), source.numbers), tasks, np.array(layout, np.int64)
    )
