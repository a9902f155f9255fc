"""An op that waits, to see what becomes of its result.

Its caller gets a `Pending`: a tensor that knows its shape and type, and turns into a plain one when
its array is asked for. The work itself is a `Node`. Other nodes hold that, and not the tensor, so a
node can tell whether anybody outside may still want its value.

A consumer that takes over a node's work leaves the node waiting for any other, which does the work
again. Their gradients add up at the inputs, as they would have at the shared value.
"""

import copy
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xtrain import autograd, backend
from xtrain.backend import writes
from xtrain.backend.types import Mask, Shape
from xtrain.nn.parameter import copy_of
from xtrain.ops.arithmetic import Rule
from xtrain.tensor import Tensor

LONGEST = 24  # nodes that may wait behind one tensor. It bounds a kernel's size, and recursion


_numbers = itertools.count()


def _context() -> tuple[backend.Settings, bool]:
    return backend.current(), autograd.grad_enabled.get()


class Node:
    """What `twin(*inputs)` will give, under the settings and the `no_grad` of this moment.

    `inputs` are nodes, tensors and constants. A node with a `rule` can be a step of a formula.
    """

    is_view = False  # whether the result shares its first input's memory

    def __init__(
        self, twin: Any, inputs: Sequence[Any], shape: Shape, dtype: Any, rule: Rule | None = None
    ) -> None:
        self.twin, self.shape, self.dtype, self.rule = twin, shape, np.dtype(dtype), rule
        self.inputs = [_as_it_is_now(x) for x in inputs]
        self.context = settings, recording = _context()
        self.source = settings.profiler and settings.profiler.source()
        self.value: Tensor | None = None
        self.tensor: Callable[[], Any] = lambda: None  # the caller's, for as long as it is held

        backs = rule.gradients if rule else [True] * len(inputs)
        wanted = (x for x, back in zip(self.inputs, backs, strict=True) if back)
        self.requires_grad = recording and any(getattr(x, "requires_grad", False) for x in wanted)
        self.number = next(_numbers)
        self.behind = self._count_behind()
        writes.watch_lazy(self)

    def _count_behind(self) -> frozenset[int]:
        earlier = [x for x in self.inputs if isinstance(x, Node) and x.value is None]
        if self.rule:  # all that is behind them would be one kernel
            behind = frozenset().union(*(x.behind for x in earlier))
        else:
            behind = max((x.behind for x in earlier), key=len, default=frozenset())
        if len(behind) >= LONGEST:
            behind = frozenset()
            for x in earlier:
                x.run()
        return behind | {self.number}

    def like(self, inputs: Sequence[Any], shape: Shape) -> "Node":
        """The same op on other inputs."""
        node = copy.copy(self)
        Node.__init__(node, self.twin, inputs, shape, self.dtype, self.rule)
        return node

    def pending(self) -> Tensor:
        """The tensor for the caller. No op stays lazy on an array that may change unannounced."""
        for x in [ready(x) for x in self.inputs]:
            if isinstance(x, Tensor) and writes.changes_unannounced(x.array):
                self.before_write(writes.memory_of(x.array))
        return Pending(self) if self.value is None else _as_it_is_now(self.value)

    def run(self) -> Tensor:
        with backend.lock:
            if self.value is None and self.context == _context():
                self.compute()
            elif self.value is None:
                settings, grad_enabled = self.context
                with backend.using(settings), autograd.grad_enabled.using(grad_enabled):
                    self.compute()
        return self.value  # type: ignore[return-value]

    def compute(self) -> None:
        self.become(self.twin(*map(value_of, self.inputs)))

    def become(self, result: Tensor) -> None:
        self.value, self.inputs = _as_it_is_now(result), []
        writes.resolved(self)
        if (tensor := self.tensor()) is not None:
            object.__setattr__(tensor, "__class__", Tensor)
            tensor.__dict__ = dict(vars(result))

    def flush(self) -> None:
        if self.tensor() is not None:
            self.run()

    def watched_memory(self) -> list[writes.Memory]:
        """An input that has not run yet stands for the memory that its result will have."""
        inputs = [ready(x) for x in self.inputs]
        arrays = [x.array if isinstance(x, Tensor) else x for x in inputs]
        return [*writes.memory_in(arrays), *(x for x in inputs if isinstance(x, Node))]

    def before_write(self, memory: writes.Memory) -> None:
        """Run now. But a result that is larger than the input, as logits are beside the head's
        weight, may never be needed, so then it is cheaper to copy the input."""
        for i, x in enumerate([ready(x) for x in self.inputs]):
            if isinstance(x, Mask):
                self.inputs[i] = writes.with_copies(x, memory)
            elif isinstance(x, Tensor) and writes.memory_of(x.array) is memory:
                if self.is_view or x.numel() >= math.prod(self.shape):  # a view must show the write
                    self.run()
                    return
                self.inputs[i] = Tensor(copy_of(x), edge=x.edge)


class Pending(Tensor):
    """Reading or setting anything that it does not know makes it run."""

    node: Node
    shape = property(lambda self: self.node.shape)
    dtype = property(lambda self: self.node.dtype)
    requires_grad = property(lambda self: self.node.requires_grad)

    def __init__(self, node: Node) -> None:
        vars(self)["node"], node.tensor = node, weakref.ref(self)

    def __getattr__(self, name: str) -> Any:
        if name not in ("array", "grad", "origin", "half_copy", "grad_buffer"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self.node.run()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.node.run()
        setattr(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.node.run()
        return self.__reduce_ex__(protocol)

    def _in_place(self, other: Any) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _in_place


def _as_it_is_now(x: Any) -> Any:
    """Whoever holds a tensor may give it other `data`, or freeze it, before the op runs."""
    if isinstance(x, Pending):
        return x.node
    if not isinstance(x, Tensor):
        return x
    twin = Tensor(backend.on_device(x.array), edge=x.edge)
    twin.half_copy = x.half_copy
    return twin


def ready(x: Any) -> Any:
    """A node's value if it has run, and anything else as it is."""
    return x.value if isinstance(x, Node) and x.value is not None else x


def value_of(x: Any) -> Any:
    return x.run() if isinstance(x, Node) else x


def waiting(x: Any, kind: type = Node) -> Any:
    """The node of this kind behind `x`, if the op at hand may take over its work; else None."""
    node = x.node if isinstance(x, Pending) else x
    fits = isinstance(node, kind) and node.value is None  # type: ignore[attr-defined]
    return node if fits and node.context == _context() else None
