"""Gradients written straight to where they are going.

On the plain tape, the gradient of each part of a split is copied into that of the whole, and those
from two uses of one value are added in a pass of their own. A fused op avoids both.
"""

import weakref
from typing import Any

from xtrain import autograd, backend
from xtrain.autograd import Op
from xtrain.backend import writes
from xtrain.backend.types import Array, Destination
from xtrain.ops.views import Reshape, Slice
from xtrain.tensor import Edge, Tensor

_open: weakref.WeakValueDictionary[Any, "Sections"] = weakref.WeakValueDictionary()


class Sections(Op):
    """All the sections that have been taken from one value along one axis, however they were taken.
    It gains an output with each. They do not overlap, so they can share one gradient array."""

    asynchronous = True

    def forward(self, x: Array, axis: int) -> Any:
        self.axis, self.spans, self.handed_out = axis, [], set()  # type: ignore[var-annotated]
        self.whole: Array = None
        return x[...]

    def take(self, x: Tensor, start: int, stop: int) -> Tensor:
        view = x.array[self._key(start, stop)]
        self.spans.append((start, stop))
        self._grads += [None] * (len(self.spans) - len(self._grads))
        return Tensor(view, edge=Edge(self, len(self.spans) - 1, view.shape, view.dtype))

    def has_room(self, start: int, stop: int) -> bool:
        return bool(vars(self)) and all(stop <= a or b <= start for a, b in self.spans)

    def _key(self, start: int, stop: int) -> tuple[slice, ...]:
        return (slice(None),) * self.axis + (slice(start, stop),)

    def part(self, start: int, stop: int) -> Array:
        if self.whole is None:
            self.whole = place_for(self._edges[0])  # type: ignore[arg-type]
        return self.whole[self._key(start, stop)]

    def backward(self, *grads: Array) -> Array:
        done = 0
        for output in sorted(range(len(grads)), key=self.spans.__getitem__):
            (start, stop), grad = self.spans[output], grads[output]
            if grad is None:
                continue
            self._clear(done, start)
            part, done = self.part(start, stop), stop
            if output not in self.handed_out or writes.memory_of(grad) is not writes.memory_of(
                part
            ):
                backend.deposit(grad, Destination(part))
        self._clear(done, self._edges[0].shape[self.axis])  # type: ignore[union-attr]
        return self.whole

    def _clear(self, start: int, stop: int) -> None:
        if start < stop:
            backend.deposit(0.0, Destination(self.part(start, stop)))


def section(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    edge = x.edge if autograd.grad_enabled.get() else None
    if edge is None or not isinstance(edge.node, Op) or not vars(edge.node):
        return Slice.apply(x, (slice(None),) * axis + (slice(start, stop),))
    key = edge.node._number, edge.output, axis
    if (op := _open.get(key)) is None or not op.has_room(start, stop):
        op = _open[key] = Sections.apply(x, axis).edge.node
    return op.take(x, start, stop)


def place_for(edge: Edge) -> Array:
    """An array to write a gradient to: if it can be, the very part of a larger one that it is."""
    op = edge.node
    if isinstance(op, Sections) and vars(op) and edge.output not in op.handed_out:
        if op._edges[0].dtype == edge.dtype:  # type: ignore[union-attr]
            op.handed_out.add(edge.output)
            return op.part(*op.spans[edge.output])
    elif isinstance(op, Reshape) and vars(op):
        before: Any = op._edges[0]
        if before.dtype == edge.dtype and before.shape[-1:] > (1,):  # or its rows might have gaps
            return place_for(before).reshape(edge.shape)
    return backend.empty(edge.shape, edge.dtype)


def so_far(edge: Edge) -> Array:
    """What other uses of this value have sent back already, or None."""
    return edge.node._grads[edge.output] if isinstance(edge.node, Op) and vars(edge.node) else None


def take_back(edge: Edge) -> Array:
    """The same, taken off the tape by an op that will add it to its own gradient as it writes."""
    if (earlier := so_far(edge)) is not None:
        edge.node._grads[edge.output] = None
    return earlier
