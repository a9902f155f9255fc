"""Reverse-mode automatic differentiation.

Each op that runs gets a number, and keeps an edge to each of its inputs. That record is the tape.
Backward visits the ops from the highest number down. An op's inputs were all made before it, so by
the time backward reaches an op, every use of its outputs has been visited, and their gradients are
complete.
"""

import contextlib
import functools
import heapq
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from xtrain import backend
from xtrain.aliases import Family, kinship_of
from xtrain.backend import writes
from xtrain.backend.types import Array, Destination
from xtrain.context import Variable
from xtrain.tensor import Edge, Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

grad_enabled = Variable("grad_enabled", True)
# While this is a list, each op that joins the tape is added. Activation checkpointing uses it.
new_ops: Variable[list[weakref.ref["Op"]] | None] = Variable("new_ops", None)
_op_numbers = itertools.count()


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Record nothing, so that no activation is kept. Also works as `@no_grad()`."""
    with grad_enabled.using(False):
        yield


def edge_of(x: object) -> Edge | None:
    """Where the gradient of an op's input goes, or None if there will be none."""
    return x.edge if isinstance(x, Tensor) and grad_enabled.get() else None


class Op:
    """A differentiable function of arrays. Subclass it and write both methods:

        class Square(Op):
            def forward(self, x):
                self.x = x
                return x * x

            def backward(self, grad):
                return grad * 2 * self.x

    `Square.apply(x)` is then a function of tensors.
    """

    # True promises that both methods compute only through the backend's primitives, and never look
    # at an array's values. They may then return while their kernels are still queued.
    asynchronous = False

    # The tape's own attributes. The underscores keep them apart from those of a subclass.
    _edges: list[Edge | None]  # one for each input
    _grads: list[Array]  # for each output, the gradient that has reached it so far
    _number: int
    _source: str  # the line that called it, for the profiler

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Return an array or a tuple of them. Keep on `self` what backward will need."""
        raise NotImplementedError

    def backward(self, *grads: Array) -> Any:
        """Take a gradient for each output (None if it was unused), and return one for each input.

        An input that needs none may get None, or be left out if it comes last. The tape sums a
        gradient over the axes along which its input was broadcast.
        """
        raise NotImplementedError

    @classmethod
    def apply(cls, *inputs: Any, **options: Any) -> Any:
        """Run `forward` on the inputs' arrays. Other values, and `options`, pass as they are."""
        op = cls()
        op._edges = [edge_of(x) for x in inputs]
        profiler = backend.current().profiler
        op._source = profiler.source() if profiler else ""
        operands = [backend.on_device(x.array) if isinstance(x, Tensor) else x for x in inputs]
        with backend.lock, _running(op, "forward"):
            result = op.forward(*operands, **options)
            arrays = result if isinstance(result, tuple) else (result,)
            if profiler:
                profiler.saw_forward(op, operands, arrays)
            if any(op._edges):
                outputs = _record(op, operands, arrays)
            else:
                outputs = tuple(map(Tensor, arrays))
        return outputs if isinstance(result, tuple) else outputs[0]

    def needs_grad(self, index: int) -> bool:
        return self._edges[index] is not None

    def input_edge(self, index: int) -> Edge:
        edge = self._edges[index]
        assert edge is not None, "this input needs no gradient"
        return edge

    def destination(self, index: int) -> Destination:
        """An optional shortcut for backward: the array in which an input's gradient will end up.

        Writing there saves a pass to copy, zero or add a parameter's gradient. Having asked for it,
        backward must fill that array (or add to it, if `.add`), and return that very object.
        """
        edge = self.input_edge(index)
        if isinstance(edge.node, Tensor):
            return _leaf_destination(edge.node)
        return Destination(backend.empty(edge.shape, edge.dtype))

    # If an array that the op saved is about to be overwritten, it takes a copy. See `writes.py`.

    def watched_memory(self) -> list[writes.Memory]:
        return writes.memory_in(vars(self))

    def before_write(self, memory: writes.Memory) -> None:
        for name, saved in vars(self).items():
            vars(self)[name] = writes.with_copies(saved, memory)


def _record(op: Op, operands: list[Any], arrays: tuple[Array, ...]) -> tuple[Tensor, ...]:
    """Put an op on the tape, and give its results edges that lead back to it."""
    op._number = next(_op_numbers)
    op._grads = [None] * len(arrays)
    writes.watch_op(op, operands)
    if (listed := new_ops.get()) is not None:
        listed.append(weakref.ref(op))
    return tuple([Tensor(y, edge=Edge(op, i, y.shape, y.dtype)) for i, y in enumerate(arrays)])


def _running(op: Op, direction: str) -> contextlib.AbstractContextManager[None]:
    """Tell the backend which op is at work."""
    is_outermost = writes.running_op.get() is None
    asynchronous = op.asynchronous and is_outermost
    if not asynchronous:
        backend.sync()
    return writes.running_op.using(writes.RunningOp(op, direction, asynchronous))


# ---- Backward ----


def backward(root: Tensor, grad: Tensor | None) -> None:
    """Send `grad`, by default 1, from `root` back to the leaves."""
    if root.edge is None:
        raise RuntimeError("this tensor has no gradient: nothing that it came from requires one")
    queue = _Queue()
    with backend.lock:
        _send(root.edge, _first_gradient(root, grad), queue)
        while op := queue.pop():
            with _running(op, "backward"):
                _visit(op, queue)
        backend.sync()


class _Queue:
    """The ops that have received a gradient. The one that ran last comes out first."""

    def __init__(self) -> None:
        self.heap: list[int] = []  # negated numbers, since a heap gives its smallest item
        self.ops: dict[int, Op] = {}

    def add(self, op: Op) -> None:
        if op._number not in self.ops:
            self.ops[op._number] = op
            heapq.heappush(self.heap, -op._number)

    def pop(self) -> Op | None:
        return self.ops.pop(-heapq.heappop(self.heap)) if self.heap else None


def _visit(op: Op, queue: _Queue) -> None:
    """Turn the gradients of an op's outputs into those of its inputs, and send them on."""
    grads = op.backward(*op._grads)
    if not isinstance(grads, tuple | list):
        grads = [grads]
    if profiler := backend.current().profiler:
        profiler.saw_backward(op, op._edges, grads)
    if any(op._edges[len(grads) :]):
        raise RuntimeError(f"{type(op).__name__}.backward must return a gradient for each input")
    for edge, grad in zip(op._edges, grads, strict=False):
        if edge is not None and grad is not None:
            _send(edge, grad, queue)
    vars(op).clear()  # its saved activations are freed here, not when backward ends


def is_finished(op: Op) -> bool:
    """Whether backward has been through this op, and so has emptied it."""
    return not vars(op)


def _send(edge: Edge, grad: Array, queue: _Queue) -> None:
    """Add a gradient to a leaf's `grad`, or to what has reached an op's output so far."""
    if isinstance(edge.node, Tensor):
        leaf = edge.node
        wrote_it_there = leaf.grad is not None and grad is leaf.grad.array  # see `Op.destination`
        if not wrote_it_there:
            backend.deposit(_unbroadcast(grad, edge), _leaf_destination(leaf))
        return
    op = edge.node
    if is_finished(op):
        raise RuntimeError(
            "backward() has been here already, and has freed what it needs; "
            "run the forward pass again"
        )
    queue.add(op)
    grad, earlier = _unbroadcast(grad, edge), op._grads[edge.output]
    if earlier is not None:  # never in place: two edges may have been sent the same array
        grad = backend.elementwise(np.add, earlier, grad, dtype=edge.dtype)
    op._grads[edge.output] = backend.cast(grad, edge.dtype)


def _first_gradient(root: Tensor, grad: Tensor | None) -> Array:
    if grad is None:
        if math.prod(root.shape) != 1:
            raise RuntimeError(
                f"backward() needs a scalar or a gradient, and the shape is {root.shape}"
            )
        return backend.one().reshape(root.shape) if root.ndim else backend.one()
    # In effect this is `grad.array`. It is copied if backward may add to it, as in
    # `x.backward(p.grad)`. Otherwise it is a new view, since `_send` compares by identity.
    return backend.clone(grad.array) if writes.is_gradient(grad.array) else grad.array[...]


def _leaf_destination(leaf: Tensor) -> Destination:
    """A leaf's first gradient overwrites its buffer, and later ones are added."""
    if leaf.grad is not None:
        return Destination(leaf.grad.array, add=True)
    return Destination(start_gradient(leaf))


# By the id of a leaf's `grad_buffer`: the `grad` that was last made on it, and its views.
_gradient_families: weakref.WeakValueDictionary[int, Family] = weakref.WeakValueDictionary()


def start_gradient(leaf: Tensor) -> Array:
    """Give a leaf a new `grad`, and return its array, which is still to be filled.

    A first reading needs no more than that, and can go on at `_unbroadcast`.
    """
    leaf.grad, buffer = None, leaf.grad_buffer
    if buffer is None:
        buffer = backend.empty(leaf.shape, leaf.dtype)
    elif family := _gradient_families.get(id(buffer)):
        for kept in family.alive():  # whoever still holds the last gradient gets a copy of it
            kept.array = backend.clone(kept.array)
    writes.note(buffer, writes.gradients)
    leaf.grad = Tensor(buffer)
    if leaf.grad_buffer is not None:
        _gradient_families[id(buffer)] = kinship_of(leaf.grad).family
    return buffer


def _unbroadcast(grad: Array, edge: Edge) -> Array:
    """An input that was broadcast was used many times, and its gradient is the sum of them all."""
    if grad.shape == edge.shape:
        return grad
    padded = (1,) * (grad.ndim - len(edge.shape)) + edge.shape  # as broadcasting pads it
    axes = tuple(axis for axis, size in enumerate(grad.shape) if size != padded[axis])
    if len(padded) != grad.ndim or any(padded[axis] != 1 for axis in axes):
        raise RuntimeError(f"a gradient has shape {grad.shape}, and its input {edge.shape}")
    return backend.reduce("sum", grad, axes).reshape(edge.shape)


# ---- What the core offers to fusion ----

# For each `@fusable` function, its pattern: a function with the same arguments that recognises the
# cases that it can do faster. `xtrain.fusion` fills this in.
patterns: dict[Callable[..., Any], Callable[..., Any]] = {}


def fusable(definition: Function) -> Function:
    """The function says what is computed. With `compute.fused`, its pattern gets the call first,
    and returns None if it knows no faster way."""

    @functools.wraps(definition)
    def call(*args: Any, **options: Any) -> Any:
        if backend.current().fused and definition in patterns:
            with backend.lock:
                result = patterns[definition](*args, **options)
            if result is not None:
                return result
        return definition(*args, **options)

    return call  # type: ignore[return-value]


def gradient_so_far(edge: Edge) -> Array:
    """What the other uses of a value have sent back already, or None."""
    op = edge.node
    return op._grads[edge.output] if isinstance(op, Op) and not is_finished(op) else None


def take_gradient_so_far(edge: Edge) -> Array:
    """The same, taken off the tape by a fused op that adds it to its own gradient as it writes."""
    earlier = gradient_so_far(edge)
    if earlier is not None:
        edge.node._grads[edge.output] = None
    return earlier
