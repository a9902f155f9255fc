"""Notes each primitive that a step calls: what it moved, which op asked, and from which line.

While `Settings.profiler` is a `Recorder`, the backend hands out its primitives through it.
"""

import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend import cpu

_PACKAGE = Path(__file__).parents[1]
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


class Recorder:
    def __init__(self) -> None:
        self.spans: list[Span] = []

    def start(self) -> None:
        self.spans = [Span("", "", "", 0, 0, backend.mark())]

    def timing(self, package: Any) -> Any:
        return _Timed(package, self)

    def call(self, name: str, primitive: Any, *args: Any, **options: Any) -> Any:
        result, name = primitive(*args, **options), _WORDS.get(name, name)
        if result is False or (name == "dropout" and result is args[0]):  # it did nothing
            return result
        who, op = _caller()
        sizes = (
            " " + "x".join(map(str, (*args[2].shape, args[0].shape[-1])))
            if name == "matmul"
            else ""
        )
        source, fused = op._source if op else self.source(), ", ".join(getattr(op, "names", ()))
        work = _bytes(name, args, result), _flops(name, args)
        self.spans.append(Span(f"{who}: {name}{sizes}", source, fused, *work, backend.mark()))
        return result

    def source(self) -> str:
        """The line outside the engine that is running, or that made the waiting op which is."""
        for frame in _frames():
            path, function = Path(frame.f_code.co_filename), frame.f_code.co_qualname
            if function == "Node.run":
                return frame.f_locals["self"].source
            if function == "Trainer._learn":
                break
            if not path.is_relative_to(_PACKAGE) or path.parent.name == "models":
                return f"{path}:{frame.f_lineno}"
        return ""


class _Timed:
    def __init__(self, package: Any, recorder: Recorder) -> None:
        self.package, self.recorder = package, recorder

    def __getattr__(self, name: str) -> Any:
        primitive = cpu.overlap if name == "overlap" else getattr(self.package, name)
        if name == "overlap" or name in _NOT_WORK:
            return primitive
        return functools.partial(self.recorder.call, name, primitive)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _caller() -> tuple[str, Any]:
    """The op that called a primitive, in words and itself. Or, failing that, the function."""
    functions = []
    for frame in _frames():
        code, folder = frame.f_code, Path(frame.f_code.co_filename).parent
        if code.co_name in ("forward", "backward") and code.co_varnames[:1] == ("self",):
            if isinstance(op := frame.f_locals["self"], Op):
                return f"{getattr(op, 'rule', [type(op).__name__])[0]}.{code.co_name}", op
        elif code.co_qualname == "backward.<locals>.send":  # adding up two gradients of one value
            node = frame.f_locals["edge"].node
            return "backward", _Unnamed(node._source if isinstance(node, Op) else "")
        if not folder.is_relative_to(_PACKAGE / "backend") and code.co_filename != __file__:
            functions.append(code.co_qualname.partition(".<")[0])
    return functions[0], None


class _Unnamed:
    def __init__(self, source: str) -> None:
        self._source = source


def _arrays(value: Any) -> list[Any]:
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
    if name.startswith("flash_attention"):  # half of two full products, or of five in backward
        return (5 if name.endswith("backward") else 2) * args[0].size * args[0].shape[1]
    return 0
