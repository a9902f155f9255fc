"""Gradients written straight to where they are going.

On the plain tape, the gradient of each part of a split is copied into that of the whole. A fused op
asks `gradient_buffer` for an array to write to, and is given that very part of the whole.
"""

import weakref

from xtrain import autograd, backend
from xtrain.autograd import Op, is_finished
from xtrain.backend import writes
from xtrain.backend.types import Array, Destination
from xtrain.ops.views import Reshape, Slice
from xtrain.tensor import Edge, Tensor


class Slices(Op):
    """All the slices that have been taken from one value along one axis, however they were taken.
    It gains an output with each. They do not overlap, so they can share one gradient array."""

    asynchronous = True

    def forward(self, x: Array, axis: int) -> Array:
        self.axis = axis
        self.spans: list[tuple[int, int]] = []  # of each output
        self.handed_out: set[int] = set()  # the outputs whose part of `whole` was given to an op
        self.whole: Array = None  # the gradient of x
        return x[...]

    def can_take(self, start: int, stop: int) -> bool:
        return not is_finished(self) and all(stop <= a or b <= start for a, b in self.spans)

    def take(self, x: Tensor, start: int, stop: int) -> Tensor:
        view = x.array[_key(self.axis, start, stop)]
        output = len(self.spans)
        self.spans.append((start, stop))
        if output:
            self._grads.append(None)
        return Tensor(view, edge=Edge(self, output, view.shape, view.dtype))

    def part(self, start: int, stop: int) -> Array:
        if self.whole is None:
            self.whole = gradient_buffer(self.input_edge(0))
        return self.whole[_key(self.axis, start, stop)]

    def backward(self, *grads: Array) -> Array:
        done = 0
        for output, (start, stop) in sorted(enumerate(self.spans), key=lambda item: item[1]):
            if (grad := grads[output]) is None:
                continue
            self._zero(done, start)
            part = self.part(start, stop)
            same_memory = writes.memory_of(grad) is writes.memory_of(part)
            if not (output in self.handed_out and same_memory):
                backend.deposit(grad, Destination(part))
            done = stop
        self._zero(done, self.input_edge(0).shape[self.axis])
        return self.whole

    def _zero(self, start: int, stop: int) -> None:
        if start < stop:
            backend.deposit(0.0, Destination(self.part(start, stop)))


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


def gradient_buffer(edge: Edge) -> Array:
    """An array to write a gradient to: if it can be, the very part of a larger one that it is."""
    op = edge.node
    if isinstance(op, Slices | Reshape) and not is_finished(op):
        before = op.input_edge(0)
        if before.dtype == edge.dtype:
            if isinstance(op, Slices) and edge.output not in op.handed_out:
                op.handed_out.add(edge.output)
                return op.part(*op.spans[edge.output])
            if isinstance(op, Reshape) and before.shape[-1:] > (1,):  # or its rows might have gaps
                return gradient_buffer(before).reshape(edge.shape)
    return backend.empty(edge.shape, edge.dtype)
