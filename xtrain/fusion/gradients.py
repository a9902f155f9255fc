"""Gradients written straight to where they are going.

On the plain tape, the gradient of each part of a split is copied into that of the whole. A fused op
asks `gradient_buffer` for an array to write to, and is given that very part of the whole.
"""

import functools
import itertools
import weakref
from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from xtrain import autograd, backend
from xtrain.autograd import Op, is_finished, take_gradient_so_far
from xtrain.backend import writes
from xtrain.backend.types import Array, Value
from xtrain.ops.views import Reshape, Slice
from xtrain.tensor import Edge, Tensor

MOST_OVERLAPPING = 8  # slices whose gradients wait for each other, and so take memory together

Span = tuple[int, int]  # a start and a stop


class Slices(Op):
    """All the slices that have been taken from one value along one axis, however they were taken.
    It gains an output with each. Backward makes the value's gradient from theirs in one pass."""

    asynchronous = True

    def forward(self, x: Array, axis: int) -> Array:
        self.axis = axis
        self.spans: list[Span] = []  # of each output
        self.handed_out: dict[int, Span] = {}  # by output, the parts of `whole` that ops were given
        self.whole: Array = None  # the gradient of x
        return x[...]

    def can_take(self, start: int, stop: int) -> bool:
        return not is_finished(self) and _overlaps(self.spans, start, stop) < MOST_OVERLAPPING

    def take(self, x: Tensor, start: int, stop: int) -> Tensor:
        view = x.array[_key(self.axis, start, stop)]
        output = len(self.spans)
        self.spans.append((start, stop))
        if output:
            self._grads.append(None)
        return Tensor(view, edge=Edge(self, output, view.shape, view.dtype))

    def hand_out(self, output: int) -> Array:
        """The part of `whole` for an output's gradient, or None if some of it is taken."""
        span = self.spans[output]
        if _overlaps(self.handed_out.values(), *span):
            return None
        self.handed_out[output] = span
        return self._part(*span)

    def _part(self, start: int, stop: int) -> Array:
        if self.whole is None:
            self.whole = gradient_buffer(self.input_edge(0))
        return self.whole[_key(self.axis, start, stop)]

    def backward(self, *grads: Array) -> Array:
        edge = self.input_edge(0)
        everything = 0, edge.shape[self.axis]
        if self.whole is None:
            self.whole = unshared_gradient(edge)
        # What the value's other uses have sent back is one more term.
        terms = [*zip(self.spans, grads, strict=True), (everything, take_gradient_so_far(edge))]
        terms = [(span, grad) for span, grad in terms if grad is not None]

        # Cut the axis wherever a term starts or stops, and add up the terms of each stretch.
        cuts = sorted({*everything, *(cut for span, _ in terms for cut in span)})
        stretches = list(itertools.pairwise(cuts))
        addends: dict[Span, list[Array]] = {stretch: [] for stretch in stretches}
        for (start, stop), grad in terms:
            for a, b in stretches[bisect_left(cuts, start) : bisect_left(cuts, stop)]:
                addends[a, b].append(grad[_key(self.axis, a - start, b - start)])
        for stretch, arrays in addends.items():
            part = self._part(*stretch)
            is_there = len(arrays) == 1 and writes.memory_of(arrays[0]) is writes.memory_of(part)
            if not is_there:
                backend.elementwise(_total, *arrays, out=part)
        return self.whole


def _overlaps(spans: Iterable[Span], start: int, stop: int) -> int:
    return sum(start < b and a < stop for a, b in spans)


def _total(*terms: Value) -> Value:
    return functools.reduce(np.add, terms) if terms else 0.0


# By the id of the op that made the value, which of its outputs that is, and the axis.
_latest_slices: weakref.WeakValueDictionary[tuple[int, int, int], Slices]
_latest_slices = weakref.WeakValueDictionary()


def take_slice(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    edge = autograd.edge_of(x)
    if edge is None or not isinstance(edge.node, Op) or is_finished(edge.node):
        return Slice.apply(x, _key(axis, start, stop))
    key = id(edge.node), edge.output, axis
    op = _latest_slices.get(key)
    if op is None or not op.can_take(start, stop):
        op = _latest_slices[key] = Slices.apply(x, axis).edge.node
    return op.take(x, start, stop)


def _key(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, stop),)


class PassesGradient(Op):
    """An op that may send its gradient on unchanged, as an addition does."""

    def sole_taker(self) -> Edge | None:
        """The input that gets the very array that backward is given, if there is just one."""
        raise NotImplementedError


def gradient_buffer(edge: Edge) -> Array:
    """An array to write a gradient to: if it can be, the very part of a larger one that it is."""
    op = edge.node
    if isinstance(op, PassesGradient) and not is_finished(op):
        taker = op.sole_taker()
        fits = taker and (taker.shape, taker.dtype) == (edge.shape, edge.dtype)
        if taker and fits and isinstance(taker.node, Slices):
            return gradient_buffer(taker)
    if isinstance(op, Slices | Reshape) and not is_finished(op):
        before = op.input_edge(0)
        if before.dtype == edge.dtype:
            if isinstance(op, Slices) and (part := op.hand_out(edge.output)) is not None:
                return part
            if isinstance(op, Reshape) and before.shape[-1:] > (1,):  # or its rows might have gaps
                return gradient_buffer(before).reshape(edge.shape)
    return backend.empty(edge.shape, edge.dtype)


# The gradients that a matmul wrote, and that nothing but the tape has seen. The key is the id of
# the op that is to get one, and which of that op's outputs it belongs to.
_unshared: weakref.WeakValueDictionary[tuple[int, int], Array] = weakref.WeakValueDictionary()


def note_unshared(edge: Edge, grad: Array) -> Array:
    _unshared[id(edge.node), edge.output] = grad
    return grad


def unshared_gradient(edge: Edge) -> Array:
    """The gradient that has reached an edge so far, if more may be added to it in place."""
    earlier = autograd.gradient_so_far(edge)
    return earlier if _unshared.get((id(edge.node), edge.output)) is earlier else None
