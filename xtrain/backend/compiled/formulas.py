"""A NumPy formula as one kernel, as on a GPU. What a kernel cannot do is left to NumPy."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xtrain.backend.compiled import limits, reference
from xtrain.backend.compiled.pool import Kernel
from xtrain.backend.compiled.source import Source, can_render
from xtrain.backend.cpu.dropout import row_keys
from xtrain.backend.program import Formula, Program, Segments, is_exact, merge_axes, trace
from xtrain.backend.types import (
    HALVES, Array, Destination, Mask, Shape, bool_, ceil_div, float32, float64,
)  # fmt: skip

MOST_SEGMENTS = 32  # the source has a line for each step and each segment
MOST_SUMS = 32  # tasks, where each keeps a sum of its own rows. Those are then added in order
_ADD_UP = Kernel("layout.add_up", 2, "i")


class Launch(NamedTuple):
    kernel: Kernel
    tasks: int
    layout: np.ndarray  # see `kernels/layout.py`


class Strided(NamedTuple):
    """All that a launch depends on of a float32 array."""

    shape: Shape
    strides: Shape


def apply_formula(
    formula: Formula, args: Sequence[Any], outs: Sequence[Array], unless: Array
) -> None:
    worth_a_kernel = limits.is_large(outs[0]) and (unless is None or unless == 0)
    in_floats = worth_a_kernel and not is_exact(formula, args, outs)
    if not (in_floats and _try_kernel(formula, (), args, outs, ())):
        reference.apply_formula(formula, args, outs, unless)


def rowwise(
    formula: Formula,
    rows: Shape,
    args: Sequence[Any],
    outs: Sequence[Array],
    sums: Sequence[Destination],
) -> None:
    if outs:
        is_large = limits.is_large(outs[0])
    else:
        is_large = sums[0].array.size * math.prod(rows) >= limits.ELEMENTS
    if not (is_large and _try_kernel(formula, rows, args, outs, sums)):
        reference.rowwise(formula, rows, args, outs, sums)


def _try_kernel(
    formula: Formula,
    rows: Shape,
    args: Sequence[Any],
    outs: Sequence[Array],
    sums: Sequence[Destination],
) -> bool:
    """False, with nothing written, if no kernel can do it. Without `rows` it is elementwise."""
    if not all(y.dtype in (float32, *HALVES, bool_) and y.flags.writeable for y in outs):
        return False
    try:
        program, arrays, numbers = trace(formula, args, np.ndarray)
    except Exception:  # on arrays a formula may do anything, and NumPy will report a real mistake
        return False

    inputs: list[Array] = []
    masks: list[int] = []
    may_overlap = not getattr(formula, "takes_out", False)
    for x in arrays:
        if isinstance(x, Mask):
            masks.append(len(inputs))
            numbers += x.threshold, x.scale
            inputs.append(row_keys(x, range(math.prod(rows))).view(float32).reshape(*rows, 1))
        elif x.dtype == float64:
            return False
        elif may_overlap and _overwritten_early(x, outs):
            inputs.append(limits.copy(x))
        else:
            inputs.append(limits.rows(x))
    results = [limits.rows(y) for y in outs]
    sum_widths = tuple([into.array.size for into in sums])
    layouts = tuple([(x.shape, x.strides) for x in inputs + results])
    launch = _prepare(program, rows, layouts, len(inputs), tuple(masks), sum_widths)
    if launch is None:
        return False

    partial_sums = [np.empty((launch.tasks, width), float32) for width in sum_widths]
    launch.kernel(launch.tasks, (launch.layout, *inputs, *results, *partial_sums), *numbers)
    for out, result in zip(outs, results, strict=True):
        if result is not out:
            reference.apply_formula(lambda x: x, [result], [out], None)
    for into, partial in zip(sums, partial_sums, strict=True):
        if into.array.dtype == float32 and into.array.flags.c_contiguous:
            _ADD_UP(1, (partial, into.array), into.add)
        else:
            reference.reduce("sum", partial, (0,), into)
    return True


def _overwritten_early(x: Array, outs: Sequence[Array]) -> bool:
    """An element may be replaced by its own result, but not by another's, as in `x -= x[0]`."""
    sharing = [y for y in outs if y is not x and np.may_share_memory(x, y)]
    return any(x.__array_interface__ != y.__array_interface__ for y in sharing)


@functools.lru_cache(1024)
def _prepare(
    program: Program,
    rows: Shape,
    layouts: tuple[tuple[Shape, Shape], ...],
    inputs: int,
    masks: tuple[int, ...],
    sum_widths: Shape,
) -> Launch | None:
    """`layouts` has the shape and strides of so many `inputs`, and then of the outputs."""
    arrays = [Strided(*layout) for layout in layouts]
    shape = rows or arrays[inputs].shape
    results = len(arrays) - inputs + len(sum_widths)
    if results != len(program.results) or 0 in shape or not can_render(program):
        return None
    if rows:
        widths = [x.shape[-1] if x.shape else 1 for x in arrays] + list(sum_widths)
        sizes, strides = merge_axes(rows, [Strided(x.shape[:-1], x.strides[:-1]) for x in arrays])
    else:  # the last axis that is left after merging serves as the row
        (*sizes, width), strides = merge_axes(shape, arrays)
        has_gaps = any(s[-1] not in (0, 4) for s in strides)
        if has_gaps or program.along_rows or any(y.shape != shape for y in arrays[inputs:]):
            return None
        widths = [width if s[-1] else 1 for s in strides]
        strides = [s[:-1] for s in strides]
    segments = Segments.of(program.steps, widths)
    if len(sizes) > 3 or segments.width == 1 or segments.most > MOST_SEGMENTS:
        return None

    row_count = math.prod(sizes)
    task_columns = segments.width if rows else min(segments.width, limits.TASK)
    task_rows = max(limits.TASK // max(widths), ceil_div(row_count, MOST_SUMS) if sum_widths else 1)
    tasks = ceil_div(row_count, task_rows) * ceil_div(segments.width, task_columns)
    missing = 3 - len(sizes)
    layout = [task_rows, task_columns, segments.width, *[1] * missing, *sizes]
    layout += [stride // 4 for s in strides for stride in [0] * missing + s]
    source = Source(program, widths, masks, len(sum_widths), segments.width)
    kernel = Kernel(source.text(), 1 + len(widths), source.number_kinds())
    return Launch(kernel, tasks, np.array(layout, np.int64))
