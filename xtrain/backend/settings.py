"""The `[compute]` switches: those in use. `choices.py` settles them."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import xtrain
from xtrain.backend import writes
from xtrain.backend.types import HALVES, bfloat16, float16, float32


@dataclasses.dataclass(frozen=True)
class Settings:
    """Made by `choose`. `attention` may still be "auto": that depends on the model too."""

    device: str = "cpu"
    precision: str = "fp32"
    gemm: str | Callable[..., None] = "numpy"
    attention: str = "auto"
    fused: bool = True
    graph: bool | str = False  # "auto": replay whatever can be captured
    tuning: str = ""
    capability: tuple[int, int] = (0, 0)
    remarks: tuple[str, ...] = ()  # why an "auto" settled for less
    profiler: Any = None  # while a step is being profiled
    cpu: str = "numpy"  # or "numba", whose primitives are in `backend/compiled`

    @property
    def dtype(self) -> np.dtype:
        """What matrix products take and give. Master weights and sums stay float32."""
        return {"bf16": bfloat16, "fp8": bfloat16, "fp16": float16}.get(self.precision, float32)

    @property
    def epilogues(self) -> bool:
        """Whether GELU rides on the end of a product, whose tanh is only good for 16 bits."""
        return self.fused and self.gemm in ("cublas", "tensor_core") and self.dtype in HALVES

    def attention_for(self, head_size: int, dropout: bool) -> str:
        if (self.attention, self.device) == ("auto", "cpu"):
            return "batched"
        return xtrain.backend.choices.attention_for(self, head_size, dropout)


_current = Settings()


def current() -> Settings:
    """The settings in use. Until `use` is called, they are the CPU and fp32."""
    return _current


def primitives(part: str = "") -> Any:
    """The package of the device in use, or a module in it."""
    package = _package("compiled" if _current.cpu == "numba" else _current.device + part)
    return _current.profiler.timing(package) if _current.profiler else package


@functools.cache
def _package(name: str) -> Any:
    return importlib.import_module(f"xtrain.backend.{name}")


def use(settings: Settings | None = None, **keys: Any) -> contextlib.ExitStack:
    """Switch to `settings`, or to `choose(**keys)`. In a `with`, switch back at its end."""
    global _current
    writes.wait()
    previous, _current = _current, settings or xtrain.backend.choose(**keys)
    undo = contextlib.ExitStack()
    undo.callback(use, previous)
    return undo
