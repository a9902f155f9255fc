"""Notes each primitive that a step calls: what it moved, which op asked, and from which line.

While `Settings.profiler` is a `Recorder`, the backend hands out its primitives through it.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from xtrain import backend, tracing
from xtrain.backend import cpu, writes
from xtrain.backend.types import Array
from xtrain.fusion import lazy

_NOT_WORK = {"array", "empty", "write", "to_numpy", "mark", "seconds_between", "replayable"}
_NOT_WORK |= {"free_memory", "measure_memory", "trim", "sync"}
_WORDS = {"apply_formula": "elementwise", "gemm": "matmul", "gemm_groups": "matmul_groups"}
_WORDS |= {"forward": "flash_attention", "backward": "flash_attention_backward"}
_WORDS |= {"gemm_scaled": "matmul_fp8"}


class Span(NamedTuple):
    name: str
    source: str  # "file:line" of the model, or "" for the loss and the optimizer
    fused: str  # the ops that ran as one, or ""
    bytes: int
    flops: float
    end: Any  # a mark


class Recorder(tracing.Observer):
    def __init__(self) -> None:
        self.spans: list[Span] = []

    def start(self) -> None:
        self.spans = [Span("", "", "", 0, 0, backend.mark())]

    def timing(self, package: Any) -> Any:
        return _Timed(package, self)

    def call(self, name: str, primitive: Any, *args: Any, **options: Any) -> Any:
        result = primitive(*args, **options)
        name = _WORDS.get(name, name)
        if result is False or (name == "dropout" and result is args[0]):  # it did nothing
            return result
        if running := writes.running_op.get():
            op = running.op
            title, source = f"{tracing.name_of(op)}.{running.direction}: {name}", op._source
            fused = ", ".join(getattr(op, "names", ()))
        else:
            title, source, fused = f"{_calling_function()}: {name}", self.source(), ""
        if name == "matmul":
            title += " " + "x".join(map(str, (*args[2].shape, args[0].shape[-1])))
        work = _bytes(name, args, result), _flops(name, args)
        self.spans.append(Span(title, source, fused, *work, backend.mark()))
        return result

    def source(self) -> str:
        """The line outside the engine that is running, or that made the lazy op which is."""
        if (line := lazy.source_line.get()) is not None:
            return line
        return super().source()


class _Timed:
    def __init__(self, package: Any, recorder: Recorder) -> None:
        self.package, self.recorder = package, recorder

    def __getattr__(self, name: str) -> Any:
        primitive = cpu.overlap if name == "overlap" else getattr(self.package, name)
        if name == "overlap" or name in _NOT_WORK:
            return primitive
        return functools.partial(self.recorder.call, name, primitive)


def _calling_function() -> str:
    """A title for work that no op does, such as the optimizer's."""
    for frame in tracing.frames():
        path = Path(frame.f_code.co_filename)
        if path != Path(__file__) and not path.is_relative_to(tracing.PACKAGE / "backend"):
            return frame.f_code.co_qualname.partition(".<")[0]
    return ""


def _arrays(value: object) -> list[Array]:
    if isinstance(value, tuple | list):
        return [x for item in value for x in _arrays(item)]
    return [value] if hasattr(value, "nbytes") else []


def _bytes(name: str, args: Any, result: Any) -> int:
    if name in ("take_rows", "add_rows"):  # most of the table is not touched
        return 2 * (result if name == "take_rows" else args[0]).nbytes
    if name == "flash_attention":  # what it saves is what it was given
        result = result[0]
    return sum(x.nbytes for x in _arrays([args, result]))


def _flops(name: str, args: Any) -> float:
    if name.startswith(("matmul", "gemm")):
        pairs = zip(_arrays(args[0]), _arrays(args[1]), strict=True)
        return sum(2 * a.size * b.shape[-1] for a, b in pairs)
    if name.startswith("flash_attention"):  # half of two full matmuls, or of five in backward
        return (5 if name.endswith("backward") else 2) * args[0].size * args[0].shape[1]
    return 0
