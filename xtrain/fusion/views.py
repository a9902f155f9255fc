"""Lazy views and concatenations, and how a consumer looks through them."""

import functools
import weakref

import numpy as np

from xtrain import backend
from xtrain.backend.types import is_integer
from xtrain.fusion import rules
from xtrain.fusion.gradients import take_slice
from xtrain.fusion.lazy import Input, LazyOp, evaluate, lazy_op, resolved
from xtrain.ops.joins import Concatenate
from xtrain.ops.views import Embedding
from xtrain.tensor import Tensor


class LazyView(LazyOp):
    is_view = True


class LazyReshape(LazyView):
    pass


class LazySlice(LazyView):
    """A range of its input along one axis. Along the last axis it can be a step of a program."""

    def __init__(self, x: Input, axis: int, start: int, stop: int) -> None:
        self.axis, self.start, self.stop = axis, start, stop
        shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
        operation = rules.sliced(start, stop, x.shape[-1]) if axis == len(shape) - 1 else None
        super().__init__(lambda x: take_slice(x, axis, start, stop), [x], shape, x.dtype, operation)
        if isinstance(self.inputs[0], LazyOp):
            _sliced.setdefault(self.inputs[0], set()).add((axis, start, stop))

    def is_one_of_overlapping(self) -> bool:
        """Whether the slices of its lazy input are more than that input, as shifted ones are."""
        spans = _sliced.get(self.inputs[0], ())
        taken = sum(stop - start for axis, start, stop in spans if axis == self.axis)
        return taken > self.inputs[0].shape[self.axis]


# The axis, start and stop of the slices that have been taken from each lazy op.
_sliced: weakref.WeakKeyDictionary[LazyOp, set[tuple[int, int, int]]] = weakref.WeakKeyDictionary()


class LazyConcat(LazyOp):
    """Its inputs side by side along an axis that is not the last."""

    def __init__(self, parts: list[Input], axis: int) -> None:
        self.axis = axis
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        reference = functools.partial(Concatenate.apply, axis=axis)
        super().__init__(reference, parts, tuple(shape), parts[0].dtype)


class LazyRows(LazyOp):
    """Rows of a weight. If they are cast to 16 bits, they can come from the weight's own copy."""

    def cast(self, dtype: np.dtype) -> Tensor | None:
        table, ids = self.inputs
        if table.half_copy is None or table.half_copy.dtype != dtype:
            return None
        return Embedding.apply(table.to(dtype), ids)


def embedding(ids: Tensor, table: Tensor) -> Tensor | None:
    if backend.current().device == "cpu":  # there a bad id is an error, which must not come late
        return None
    if lazy_op(table) or table.half_copy is None or table.ndim != 2 or not is_integer(ids.dtype):
        return None
    shape = (*ids.shape, table.shape[1])
    return LazyRows(Embedding.apply, [table, ids], shape, table.dtype).tensor()


def slice_of(x: Input, axis: int, start: int, stop: int) -> Input:
    """A slice of a lazy op or a tensor. It is lazy if a consumer could gain from that."""
    if not is_integer(x.dtype) and (axis == len(x.shape) - 1 or lazy_op(x)):
        return LazySlice(x, axis, start, stop)
    return take_slice(evaluate(x), axis, start, stop)


class SlicePushdown:
    """Moves slices towards the inputs, so that what they leave out is never computed.

    A slice of a concatenation is some of its parts. A slice of the rows of a pointwise op or a norm
    is that op on slices. The answers are remembered, so that what was shared stays shared.
    """

    def __init__(self) -> None:
        self.answers: dict[object, Input] = {}

    def simplify(self, x: Input) -> Input:
        """The same values as x, by a shorter way if there is one."""
        if not lazy_op(x, LazySlice) or not lazy_op(x.inputs[0]):
            return resolved(x)
        if x.is_one_of_overlapping():  # each would compute nearly the whole again
            return x
        if x not in self.answers:
            self.answers[x] = self._push_into(self.simplify(x.inputs[0]), x)
        return resolved(self.answers[x])

    def _push_into(self, whole: Input, x: LazySlice) -> Input:
        if lazy_op(whole, LazyConcat) and whole.axis == x.axis:
            return self._parts_of(whole, x)
        by_rows = lazy_op(whole) and whole.operation and x.axis < len(x.shape) - 1
        if by_rows and whole.operation is not rules.DROPOUT:  # a mask goes by the row's number
            operands = [self._sliced_operand(y, whole, x) for y in whole.inputs]
            return whole.with_inputs(operands, x.shape)
        return x if whole is x.inputs[0] else slice_of(whole, x.axis, x.start, x.stop)

    def _parts_of(self, whole: LazyConcat, x: LazySlice) -> Input:
        parts = []
        offset = 0
        for part in whole.inputs:
            size = part.shape[x.axis]
            start, stop = max(x.start - offset, 0), min(x.stop - offset, size)
            if stop - start == size:
                parts.append(self.simplify(part))
            elif start < stop:
                parts.append(self.simplify(slice_of(part, x.axis, start, stop)))
            offset += size
        return parts[0] if len(parts) == 1 else LazyConcat(parts, x.axis)

    def _sliced_operand(self, operand: Input, whole: LazyOp, x: LazySlice) -> Input:
        axis = x.axis - len(whole.shape) + len(getattr(operand, "shape", ()))
        if axis < 0 or operand.shape[axis] == 1:  # it is broadcast along that axis
            return operand
        if not isinstance(operand, LazyOp):
            return slice_of(operand, axis, x.start, x.stop)
        key = operand, axis, x.start, x.stop
        if key not in self.answers:
            self.answers[key] = slice_of(*key)
        return self.answers[key]
