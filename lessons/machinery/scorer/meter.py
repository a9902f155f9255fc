"""Count the FLOPs of every primitive that an entry calls.

Fusion, flash attention and 16-bit matmuls differ between backends. Without them the ops call the
same primitives on the same shapes everywhere, and so the count is the same too.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

from lessons.scorer import Refused
from xtrain import Tensor, backend, tracing
from xtrain.autograd import Op
from xtrain.backend.program import INPUT, Formula, trace
from xtrain.backend.types import Array

# The keys under which the count holds. A replayed graph would run no Python, and so not count.
METERED_KEYS = [
    "compute.fused=false", "compute.attention=batched", "compute.precision=fp32",
    "compute.graph=false", "compute.recompute=false", "train.accumulate=1",
]  # fmt: skip
UNCOUNTED = "where its work cannot be counted. Write it with tensor ops"


def _matmul(a: Array, b: Array, *_: object) -> int:
    return 2 * a.size * b.shape[-1]


def _formula(formula: Formula, args: Sequence[Any], outs: Sequence[Array], unless: Array) -> int:
    """One for each operation and element. So a copy is free, and GELU costs more than ReLU."""
    steps = trace(formula, args, type(outs[0])).program.steps
    return outs[0].size * sum(step.operation is not INPUT for step in steps)


# From a primitive's arguments to its FLOPs. xtrain/backend/cpu/ says what each one does.
PRICES: dict[str, Callable[..., int]] = {
    "gemm": _matmul,
    "gemm_groups": lambda a, b, *_: sum(map(_matmul, a, b)),
    "apply_formula": _formula,
    "reduce": lambda kind, x, *_: 2 * x.size if kind == "squares" else x.size,
    "softmax": lambda x, *_, **__: 5 * x.size,
    "softmax_backward": lambda dy, *_: 5 * dy.size,
    "dropout": lambda x, mask: 2 * x.size if mask else 0,
    "top_columns": lambda x, *_: x.size * x.shape[-1].bit_length(),  # as a sort
    "sorted_places": lambda ids, *_: ids.size,
    "running_sums": lambda x, *_, **__: x.size,
    "add_rows": lambda rows, *_: rows.size,
    "add_along": lambda x, *_: x.size,
    "sum_rows": lambda rows, *_: 2 * rows.size,
    "sum_rows_backward": lambda grad, rows, *_: 3 * rows.size,
}
# These move numbers or manage the device, and compute nothing.
FREE = {"array", "empty", "write", "take_rows", "take_along", "put_rows", "spread_rows"}
FREE |= {"sync", "overlap", "replayable", "mark", "seconds_between"}
FREE |= {"free_memory", "measure_memory", "trim"}


class Meter(tracing.Observer):
    """It takes the profiler's place, so the backend hands out its primitives through it."""

    def __init__(self) -> None:
        self.flops = 0
        self.matmul_flops = 0  # a part of those
        self._is_inside = False  # a backend may build one primitive out of others

    def attached(self, settings: backend.Settings) -> backend.Settings:
        return dataclasses.replace(settings, profiler=self)

    def timing(self, package: ModuleType) -> "_Metered":
        return _Metered(package, self)

    def source(self) -> str:
        return ""  # finding each op's line would take time, and only the profiler shows it

    def call(self, name: str, primitive: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._is_inside:
            return primitive(*args, **options)
        if name == "to_numpy":
            _refuse_host_copy(args[0])
        elif name in PRICES:
            flops = PRICES[name](*args, **options)
            self.flops += flops
            if name.startswith("gemm"):
                self.matmul_flops += flops
        else:
            raise Refused(f"it calls the backend's {name}, {UNCOUNTED}")
        self._is_inside = True
        try:
            return primitive(*args, **options)
        finally:
            self._is_inside = False

    def saw_forward(self, op: Op, operands: Sequence[Any], results: Sequence[Array]) -> None:
        if not type(op).__module__.startswith("xtrain."):
            raise Refused(f"its op {type(op).__name__} computes on bare arrays, {UNCOUNTED}")


class _Metered:
    def __init__(self, package: ModuleType, meter: Meter) -> None:
        self.package, self.meter = package, meter

    def __getattr__(self, name: str) -> Callable[..., Any]:
        primitive = getattr(self.package, name)
        return primitive if name in FREE else functools.partial(self.meter.call, name, primitive)


def _refuse_host_copy(x: Array) -> None:
    """An entry may read one number, as `.item()` does. The engine's own ops may read more."""
    if x.size <= 1:
        return
    between = (__name__, "xtrain.backend.", "xtrain.tensor", "xtrain.nn.module")
    modules = (frame.f_globals.get("__name__", "") for frame in tracing.frames())
    next(modules)  # that of `frames` itself
    caller = next(module for module in modules if not module.startswith(between))
    if not caller.startswith("xtrain."):
        raise Refused(f"it copies a tensor of shape {x.shape} to NumPy, {UNCOUNTED}")


@contextlib.contextmanager
def data_withheld() -> Iterator[None]:
    """On the CPU, a tensor's `.data` is a NumPy array, which no primitive has to hand over."""

    def refuse(*_: object) -> None:
        raise Refused(f"it takes a tensor's .data to NumPy, {UNCOUNTED}, such as .detach()")

    with mock.patch.object(Tensor, "data", property(refuse, refuse)):
        yield
