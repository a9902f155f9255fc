"""The only door to NVIDIA's libraries: their bindings, and every CUDA driver call we make."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ._errors import BlasError

F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
FP8 = E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
# cudaDataType_t
CUDA_TYPE: dict[np.dtype, int] = {F32: 0, F64: 1, F16: 2, BF16: 14, E4M3: 28, E5M2: 29}
_NOT_READY = 600

# Classes of the driver's binding, which is not imported until it is used.
Context: TypeAlias = Any
Event: TypeAlias = Any


class Libraries:
    """Each binding is imported on first use, so importing this package needs no CUDA."""

    cuda = cached_property(lambda _: importlib.import_module("cuda.bindings.driver"))
    cublas = cached_property(lambda _: importlib.import_module("nvmath.bindings.cublas"))
    lt = cached_property(lambda _: importlib.import_module("nvmath.bindings.cublasLt"))


lib: Any = Libraries()


def cublas(routine: str, *args: object) -> Any:
    try:
        return getattr(lib.cublas, routine)(*args)
    except lib.cublas.cuBLASError as error:
        raise BlasError(f"cuBLAS {routine}", int(error.status), str(error)) from None


def lt(routine: str, *args: object) -> Any:
    try:
        return getattr(lib.lt, routine)(*args)
    except lib.lt.cuBLASLtError as error:
        raise BlasError(f"cuBLASLt {routine}", int(error.status), str(error)) from None


def _driver(routine: str, *args: object) -> Any:
    result = getattr(lib.cuda, routine)(*args)  # (status,) or (status, value)
    if int(result[0]):
        raise BlasError(routine, int(result[0]), result[0].name)
    return result[-1]


def primary_context(device: int) -> Context:
    """The context that PyTorch, CuPy and numba use too."""
    _driver("cuInit", 0)
    return _driver("cuDevicePrimaryCtxRetain", _driver("cuDeviceGet", device))


def enter_context(context: Context) -> bool:
    """Make `context` current. True if that displaced another, which `leave_context` restores."""
    current = int(_driver("cuCtxGetCurrent"))
    if current == int(context):
        return False
    _driver("cuCtxPushCurrent" if current else "cuCtxSetCurrent", context)
    return bool(current)


def leave_context() -> None:
    _driver("cuCtxPopCurrent")


def current_device() -> int:
    _driver("cuInit", 0)
    return int(_driver("cuCtxGetDevice")) if int(_driver("cuCtxGetCurrent")) else 0


def device_of(ptr: int) -> int | None:
    """The device that owns an address, or None if CUDA does not know it."""
    attribute = lib.cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, device = lib.cuda.cuPointerGetAttribute(attribute, ptr)
    return None if int(status) else int(device)


@contextlib.contextmanager
def _beside_capture() -> Iterator[None]:
    """Allow calls that touch no captured stream, but that a capture forbids by default."""
    relaxed = lib.cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = _driver("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _driver("cuThreadExchangeStreamCaptureMode", before)


def is_capturing(stream: int) -> bool:
    return bool(int(_driver("cuStreamIsCapturing", stream)))


def malloc(nbytes: int) -> int:
    with _beside_capture():
        return int(_driver("cuMemAlloc", nbytes))


def malloc_pinned(nbytes: int) -> int:
    with _beside_capture():
        return int(_driver("cuMemHostAlloc", nbytes, 0))


def free(ptr: int) -> None:
    _driver("cuMemFree", ptr)


def free_pinned(ptr: int) -> None:
    _driver("cuMemFreeHost", ptr)


def upload(device_ptr: int, pinned_ptr: int, nbytes: int, stream: int) -> None:
    _driver("cuMemcpyHtoDAsync", device_ptr, pinned_ptr, nbytes, stream)


def fill(ptr: int, byte: int, nbytes: int, stream: int) -> None:
    _driver("cuMemsetD8Async", ptr, byte, nbytes, stream)


def synchronize() -> None:
    _driver("cuCtxSynchronize")


def record(stream: int) -> Event:
    """A new event that fires when the work queued on `stream` so far is done."""
    event = _driver("cuEventCreate", 0)
    _driver("cuEventRecord", event, stream)
    return event


def has_fired(event: Event) -> bool:
    with _beside_capture():
        return int(lib.cuda.cuEventQuery(event)[0]) != _NOT_READY


def destroy_event(event: Event) -> None:
    _driver("cuEventDestroy", event)


def order(first: int, then: int) -> None:
    """Make stream `then` wait for what is queued on stream `first`. The host does not wait."""
    event = record(first)
    _driver("cuStreamWaitEvent", then, event, 0)
    destroy_event(event)


def milliseconds(work: Callable[[], object], stream: int) -> float:
    start = record(stream)
    work()
    end = record(stream)
    _driver("cuEventSynchronize", end)
    elapsed = float(_driver("cuEventElapsedTime", start, end))
    destroy_event(start)
    destroy_event(end)
    return elapsed
