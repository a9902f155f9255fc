"""The `[compute]` switches that are in use, and the backend that they select."""

import contextlib
import dataclasses
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from xtrain.backend.types import HALVES, bfloat16, float16, float32
from xtrain.context import Variable

_MATMUL_TYPES = {"bf16": bfloat16, "fp8": bfloat16, "fp16": float16}


@dataclasses.dataclass(frozen=True)
class Settings:
    """`choose` makes these. The defaults are the NumPy backend in fp32."""

    device: str = "cpu"
    precision: str = "fp32"
    gemm: str | Callable[..., None] = "numpy"
    our_epilogues: bool = False  # whether "cublas" leaves a matmul with an epilogue to our kernel
    attention: str = "auto"  # it stays "auto" here, since the choice depends on the model too
    fused: bool = True
    graph: bool | str = False  # "auto": replay whatever can be captured
    tuning: str = ""
    capability: tuple[int, int] = (0, 0)  # the GPU's compute capability
    remarks: tuple[str, ...] = ()  # why an "auto" settled for less
    profiler: Any = None  # a `tracing.Observer`, while a step is being examined
    cpu: str = "numpy"  # or "numba", whose primitives are in `backend/compiled`

    @property
    def dtype(self) -> np.dtype:
        """What matmuls take and give. Master weights and sums stay float32."""
        return _MATMUL_TYPES.get(self.precision, float32)

    @property
    def epilogues(self) -> bool:
        """Whether a matmul may end with a formula. Its approximations are good for only 16 bits."""
        return self.fused and self.gemm in ("cublas", "tensor_core") and self.dtype in HALVES


in_use = Variable("settings", Settings())
current = in_use.get

# There is one memory pool and one queue of kernels, so threads take turns. This is held around
# each primitive, each op and each replayed call.
lock = threading.RLock()


@functools.cache
def package(name: str) -> ModuleType:
    """A backend is imported when it is first used, so the CPU needs no CUDA package."""
    return importlib.import_module(f"xtrain.backend.{name}")


def primitives(part: str = "") -> Any:
    """The backend in use: `cpu`, `compiled` or `cuda`. With a `part`, a module in it."""
    settings = current()
    backend = package("compiled" if settings.cpu == "numba" else settings.device + part)
    return settings.profiler.timing(backend) if settings.profiler else backend


def sync() -> None:
    """Wait until Python may read and write arrays directly. See `cpu.sync`."""
    with lock:
        primitives().sync()


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    """Switch this thread to `settings` for a `with` block. Unlike `use`, it affects no other."""
    sync()  # the next backend knows nothing of the kernels that this one has queued
    with in_use.using(settings):
        try:
            yield
        finally:
            sync()
