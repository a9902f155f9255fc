"""Lazy evaluation: an op is put off until it is known what becomes of its result.

Its caller gets a `LazyTensor`, which knows its shape and type, and turns into a plain tensor when
its array is asked for. The work itself is a `LazyOp`. Later lazy ops hold that, and not the tensor,
so a lazy op can tell whether the model may still want its value.

A consumer that takes over a lazy op's work leaves the op lazy for any other consumer, which does
the work again. Their gradients add up at the inputs, as they would have at the shared value.
"""

import copy
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from xtrain import autograd, backend
from xtrain.backend import writes
from xtrain.backend.fp8 import Scaled
from xtrain.backend.program import Operation
from xtrain.backend.types import Mask, Shape
from xtrain.context import Variable
from xtrain.nn.parameter import copy_of
from xtrain.tensor import Tensor

LONGEST = 24  # lazy ops behind one tensor. It bounds a kernel's size, and the depth of recursion

# For the profiler: while a lazy op is being evaluated, the line of the model that called it.
source_line: Variable[str | None] = Variable("source_line", None)
_numbers = itertools.count()

Input = Any  # of a lazy op: another lazy op, a tensor, a dropout mask, a number or None


class LazyOp:
    """What `reference(*inputs)` will give, under the settings and the `no_grad` of this moment.

    With an `operation`, it can also be a step of a fused program.
    """

    is_view = False  # whether the result shares its first input's memory

    def __init__(
        self,
        reference: Callable[..., Tensor] | None,
        inputs: Sequence[Input],
        shape: Shape,
        dtype: np.dtype,
        operation: Operation | None = None,
    ) -> None:
        self.reference = reference
        self.inputs = list(map(_snapshot, inputs))
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.operation = operation
        self.settings = backend.current()
        self.grad_enabled = autograd.grad_enabled.get()
        self.requires_grad = self.grad_enabled and self._has_input_to_train()
        self.source = self.settings.profiler.source() if self.settings.profiler else None
        self.result: Tensor | None = None
        self.held: Callable[[], Tensor | None] = _nobody  # a weak reference to the caller's tensor
        self.behind = self._ops_behind() | {next(_numbers)}
        writes.watch_lazy(self)

    def _has_input_to_train(self) -> bool:
        for index, x in enumerate(self.inputs):
            has_gradient = self.operation is None or self.operation.gradients[index]
            if has_gradient and getattr(x, "requires_grad", False):
                return True
        return False

    def _ops_behind(self) -> frozenset[int]:
        """The numbers of the lazy ops that running this one would run. Too many are run now."""
        earlier = [x for x in self.inputs if isinstance(x, LazyOp) and x.result is None]
        if not earlier:
            return frozenset()
        behind = earlier[0].behind
        for x in earlier[1:]:  # with an operation, all of them might become one kernel
            behind = behind | x.behind if self.operation else max(behind, x.behind, key=len)
        if len(behind) < LONGEST:
            return behind
        for x in earlier:
            x.run()
        return frozenset()

    def with_inputs(self, inputs: Sequence[Input], shape: Shape) -> Self:
        op = copy.copy(self)
        LazyOp.__init__(op, self.reference, inputs, shape, self.dtype, self.operation)
        return op

    def tensor(self) -> Tensor:
        """The tensor for the caller. No op stays lazy on an array that may change unannounced."""
        for x in [resolved(x) for x in self.inputs]:
            if isinstance(x, Tensor) and writes.changes_unannounced(x.array):
                self.before_write(writes.memory_of(x.array))
        return LazyTensor(self) if self.result is None else _snapshot(self.result)

    def is_in_context(self) -> bool:
        """Whether the settings and `no_grad` are still those of its call."""
        settings = backend.current()
        same_settings = settings is self.settings or settings == self.settings
        return same_settings and self.grad_enabled == autograd.grad_enabled.get()

    def run(self) -> Tensor:
        with backend.lock:
            if self.result is not None:
                return self.result
            if self.source is None and self.is_in_context():
                self.compute()
            else:
                self._compute_in_own_context()
        assert self.result is not None
        return self.result

    def _compute_in_own_context(self) -> None:
        with (
            backend.using(self.settings),
            autograd.grad_enabled.using(self.grad_enabled),
            source_line.using(self.source),
        ):
            self.compute()

    def compute(self) -> None:
        self.set_result(self.apply_reference(self.inputs))

    def apply_reference(self, inputs: Sequence[Input]) -> Tensor:
        assert self.reference is not None
        return self.reference(*map(evaluate, inputs))

    def set_result(self, result: Tensor) -> None:
        self.result = _snapshot(result)
        self.inputs = []
        writes.resolved(self)
        if (tensor := self.held()) is not None:  # from here on, it is a plain tensor
            object.__setattr__(tensor, "__class__", Tensor)
            tensor.__dict__ = dict(vars(result))

    # What `backend/writes.py` asks of a reader.

    def flush(self) -> None:
        if self.held() is not None:
            self.run()

    def watched_memory(self) -> list[writes.Memory]:
        """An input that has not run yet stands for the memory that its result will have."""
        inputs = [resolved(x) for x in self.inputs]
        arrays = [x.array if isinstance(x, Tensor) else x for x in inputs]
        return [*writes.memory_in(arrays), *(x for x in inputs if isinstance(x, LazyOp))]

    def before_write(self, memory: writes.Memory) -> None:
        """Run now. But a result that is larger than the input, as logits are beside the head's
        weight, may never be needed, so then it is cheaper to copy the input."""
        for i, x in enumerate([resolved(x) for x in self.inputs]):
            if isinstance(x, Mask):
                self.inputs[i] = writes.with_copies(x, memory)
            elif isinstance(x, Tensor) and writes.memory_of(x.array) is memory:
                if self.is_view or x.numel() >= math.prod(self.shape):  # a view must show the write
                    self.run()
                    return
                self.inputs[i] = Tensor(copy_of(x), edge=x.edge)


class LazyLinear(LazyOp):
    """A linear layer. Its inputs have been evaluated: x, the weight and the bias."""

    @property
    def in_fp8(self) -> bool:
        return isinstance(self.inputs[0].array, Scaled)


class LazyTensor(Tensor):
    """Reading or setting anything that it does not know makes its op run."""

    op: LazyOp
    shape = property(operator.attrgetter("op.shape"))
    dtype = property(operator.attrgetter("op.dtype"))
    requires_grad = property(operator.attrgetter("op.requires_grad"))

    def __init__(self, op: LazyOp) -> None:
        object.__setattr__(self, "kinship", None)
        vars(self)["op"] = op
        op.held = weakref.ref(self)

    def __getattr__(self, name: str) -> Any:
        if name not in ("array", "grad", "origin", "half_copy", "grad_buffer"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self.op.run()
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self.op.run()
        setattr(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.op.run()
        return self.__reduce_ex__(protocol)

    @classmethod
    def in_place_of(cls, x: Tensor, op: LazyOp) -> Tensor:
        """Turn x, the very object, into the tensor of this op."""
        if isinstance(x, LazyTensor):
            x.op.held = _nobody
        object.__setattr__(x, "__class__", cls)
        object.__setattr__(x, "__dict__", {})
        cls.__init__(x, op)  # type: ignore[arg-type]
        return x


def _nobody() -> None:
    return None


def _snapshot(x: Input) -> Input:
    """Whoever holds a tensor may give it other `data`, or freeze it, before the op runs."""
    if isinstance(x, LazyTensor):
        return x.op
    if not isinstance(x, Tensor):
        return x
    snapshot = Tensor(backend.on_device(x.array), edge=autograd.edge_of(x))
    snapshot.half_copy = x.half_copy
    return snapshot


def resolved(x: Input) -> Input:
    """A lazy op's result if it has run, and anything else as it is."""
    return x.result if isinstance(x, LazyOp) and x.result is not None else x


def evaluate(x: Input) -> Input:
    """A lazy op's result, a lazy tensor once it has become plain, and anything else as it is."""
    if isinstance(x, LazyOp):
        return x.run()
    if isinstance(x, LazyTensor):
        x.op.run()
    return x


Kind = TypeVar("Kind", bound=LazyOp)


def lazy_op(x: Input, kind: type[Kind] = LazyOp) -> Kind | None:  # type: ignore[assignment]
    """The lazy op of this kind that x is or comes from, if its work may be taken over now."""
    op = x.op if isinstance(x, LazyTensor) else x
    if isinstance(op, kind) and op.result is None and op.is_in_context():
        return op
    return None
