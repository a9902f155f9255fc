"""Watching the ops of a step: which line of the model called each, and which one made a NaN.

Not every value that is not finite is a fault. A mask is full of -inf, and `where` may discard the
logarithm of a negative number. So each such array gets a note of the op where it began, the ops
that read it hand the note on, and only a note that reaches the loss or a weight's gradient counts.
"""

import dataclasses
import inspect
import linecache
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xtrain import backend, trees
from xtrain.autograd import Op
from xtrain.backend import writes
from xtrain.backend.types import Array, Value, float32, is_array
from xtrain.errors import Diverged
from xtrain.tensor import Edge, Tensor

PACKAGE = Path(__file__).parent
LARGE = 1e4  # a healthy model's values are below this, so an op that failed on less is at fault


class Observer:
    """While `Settings.profiler` is one of these, the backend and the tape report to it."""

    def timing(self, package: Any) -> Any:
        """What to call in the place of a backend's primitives."""
        return package

    def source(self) -> str:
        """The "file:line" outside the engine that is running, or ""."""
        for frame in frames():
            path = Path(frame.f_code.co_filename)
            if path == PACKAGE / "trainer.py":  # its callers are no part of the step
                break
            if not path.is_relative_to(PACKAGE) or path.parent.name == "models":
                return f"{path}:{frame.f_lineno}"
        return ""

    def saw_forward(self, op: Op, operands: Sequence[Any], results: Sequence[Array]) -> None:
        pass

    def saw_backward(self, op: Op, edges: Sequence[Edge | None], grads: Sequence[Array]) -> None:
        pass


def frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def name_of(op: Op) -> str:
    return op.rule[0] if hasattr(op, "rule") else type(op).__name__


# ---- Tracing a NaN ----


def explained(error: Diverged, losses: Iterator[Tensor]) -> Diverged:
    """The error with its source, if that is found. As it is read, `losses` does the failed step's
    forward and backward passes again. They run unfused, so that each op shows its own result."""
    tracer = _Tracer()
    settings = dataclasses.replace(backend.current(), fused=False, graph=False, profiler=tracer)
    origin = None
    try:
        with backend.using(settings), np.errstate(all="ignore"):
            for loss in losses:
                if origin := tracer.origin_of(loss.array) or tracer.of_a_gradient:
                    break
    except Exception:  # such as a lack of memory, which must not hide that training diverged
        return error
    if origin is None:
        return error
    advice = str(origin)
    if origin.overflowed and (error.step > 1 or settings.precision == "fp16"):
        advice += f". {error.advice}"
    return Diverged(error.step, error.problem, advice)


class _Origin(NamedTuple):
    """Where values that are not finite began."""

    op: str
    source: str
    value: float  # nan, inf or -inf
    direction: str = "forward"
    was_given: bool = False  # by a constant, such as a mask, or by a buffer
    overflowed: bool = False  # as happens when the learning rate is too high

    def __str__(self) -> str:
        place = "in the loss"
        if self.source:
            file, _, number = self.source.rpartition(":")
            code = linecache.getline(file, int(number)).strip()
            place = f"at {self.source}: `{code}`" if code else f"at {self.source}"
        verb = "was given to" if self.was_given else "came from"
        return f"The first {self.value} {verb} {self.op}, in the {self.direction} pass, {place}"


class _Tracer(Observer):
    def __init__(self) -> None:
        self.of_a_gradient: _Origin | None = None  # of the first that spoilt a weight's gradient
        # By the id of an array's memory, which its views share. A reference tells if that is gone.
        self._of_memory: dict[int, tuple[weakref.ref, _Origin]] = {}
        self._of_incoming = weakref.WeakKeyDictionary[Op, _Origin]()  # of the gradient at an op
        self._calls = weakref.WeakKeyDictionary[Op, _Origin]()  # each op, should its backward fail

    def origin_of(self, x: Array) -> _Origin | None:
        if _worst(x) is None:
            return None
        memory, origin = self._of_memory.get(id(writes.memory_of(x)), (None, None))
        return None if memory is None or memory() is None else origin

    def saw_forward(self, op: Op, operands: Sequence[Any], results: Sequence[Array]) -> None:
        inputs = [x for x in trees.leaves(list(operands)) if is_array(x) or isinstance(x, float)]
        call = self._call(name_of(op), inputs)
        # A NaN that only an `extra_loss` sees first shows in this op's backward.
        self._calls[op] = self._note(call, inputs, results) or call._replace(direction="backward")

    def timing(self, package: Any) -> Any:
        """A cast is not an op, and nor is a copy: each is a formula of one array."""

        def apply_formula(formula: Any, args: Sequence[Any], outs: Any, unless: Array) -> None:
            package.apply_formula(formula, args, outs, unless)
            if len(args) == 1 and writes.running_op.get() is None:
                self._note(self._call("a cast", args), args, outs)

        return types.SimpleNamespace(**vars(package) | {"apply_formula": apply_formula})

    def _call(self, name: str, inputs: Sequence[Array]) -> _Origin:
        overflowed = name == "exp" or any(map(_is_large, inputs))
        return _Origin(name, self.source(), np.nan, overflowed=overflowed)

    def _note(
        self, call: _Origin, inputs: Sequence[Array], results: Sequence[Array]
    ) -> _Origin | None:
        """Give the results their notes. Returns one that is not of a mask, if there is any."""
        fault = None
        for result in results:
            if (value := _worst(result)) is not None:
                origin = self._blame(call._replace(value=value), inputs)
                memory = writes.memory_of(result)
                self._of_memory[id(memory)] = weakref.ref(memory), origin
                if not origin.was_given:
                    fault = origin
        return fault

    def _blame(self, call: _Origin, inputs: Sequence[Array]) -> _Origin:
        """The origin of an op's result, which is not finite."""
        origins = [
            self.origin_of(x) or call._replace(value=value, was_given=True)
            for x in inputs
            if (value := _worst(x)) is not None
        ]
        if np.isnan(call.value):  # a mask's -inf is meant, and whatever makes a NaN of it is not
            origins = [x for x in origins if np.isnan(x.value) or not x.was_given]
        return min(origins, key=lambda x: (x.was_given, np.isinf(x.value)), default=call)

    def saw_backward(self, op: Op, edges: Sequence[Edge | None], grads: Sequence[Array]) -> None:
        for edge, grad in zip(edges, grads, strict=False):
            if edge is None or grad is None or (value := _worst(grad)) is None:
                continue
            origin = self._of_incoming.get(op) or self._calls[op]
            if origin.direction == "backward" and op not in self._of_incoming:
                origin = origin._replace(value=value)
            if isinstance(edge.node, Op):
                self._of_incoming.setdefault(edge.node, origin)
            elif self.of_a_gradient is None:
                self.of_a_gradient = origin


def _peak(x: Array, formula: Callable[[Value], Value]) -> float:
    """The formula's largest value, for an array or a number. Only that leaves the device."""
    if not is_array(x):
        return float(formula(x))
    if x.size == 0 or x.dtype.kind in "iub":
        return 0
    with backend.using(dataclasses.replace(backend.current(), profiler=None)):
        values = backend.elementwise(formula, x, dtype=float32).reshape(-1)
        return float(backend.to_numpy(backend.reduce("max", values, (0,))))


def _worst(x: Array | float) -> float | None:
    """A NaN that it holds, or else an infinity, or else None."""

    def rank(x: Value) -> Value:
        return np.where(np.isfinite(x), 0, np.where(x < 0, 1, np.where(x > 0, 2, 3)))

    return (None, -np.inf, np.inf, np.nan)[int(_peak(x, rank))]


def _is_large(x: Array | float) -> bool:
    return is_array(x) and _peak(x, lambda x: np.where(np.isfinite(x), np.abs(x), 0)) > LARGE
