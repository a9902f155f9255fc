"""The CUDA driver, as the few calls that the engine makes.

Work goes on one stream. Only `launcher.overlap` lets a few kernels take a second, the side stream.
The device and its streams are `cuda.core`'s. Each later section says why its calls are not.

CUDA calls act on the calling thread's current context, and a new thread has none. So every way to
the GPU passes through `enter_context`.
"""

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cuda.bindings import driver as cu
from cuda.core import Device, Stream

from xtrain.backend import hardware
from xtrain.backend.types import CaptureError
from xtrain.errors import XtrainError

Function: TypeAlias = cu.CUfunction  # a kernel that has been loaded

capturing = False
on_the_side = False  # whether kernels start on the side stream
_streams: dict[int, Stream] = {}  # by handle, which is what cuBLAS, cuDNN and NCCL take
_this_thread = threading.local()


def _error(name: str, cause: str) -> Exception:
    if cause == "CUDA_ERROR_OUT_OF_MEMORY":
        return MemoryError()
    if cause.startswith("CUDA_ERROR_STREAM_CAPTURE"):
        return CaptureError(f"{name} failed during capture: {cause}")
    return XtrainError(f"the GPU failed in {name}: {cause}")


def _call(name: str, *args: object) -> Any:
    enter_context()
    return _call_in_any_context(name, *args)


def _call_in_any_context(name: str, *args: object) -> Any:
    status, *results = getattr(cu, name)(*args)
    if status:
        raise _error(name, status.name)
    return results[0] if len(results) == 1 else results


def _core(method: Callable[..., Any], *args: object) -> Any:
    try:
        return method(*args)
    except Exception as error:  # the class varies with the version; the text starts with the status
        raise _error(method.__qualname__, str(error).partition(":")[0]) from None


# ---- The device, its context and its streams ----


@functools.cache
def _open_gpu() -> tuple[Device, cu.CUcontext]:
    """The GPU and its primary context, which all libraries share."""
    device = _core(Device, hardware.ordinal)
    # `set_current` alone may hide that the GPU is full, and lets go of the context at exit.
    context = _call_in_any_context("cuDevicePrimaryCtxRetain", hardware.ordinal)
    _core(device.set_current)
    return device, context


def enter_context() -> None:
    """Make the GPU's context current in this thread. After the first time, it is one look-up."""
    if not hasattr(_this_thread, "has_context"):
        _, context = _open_gpu()
        _call_in_any_context("cuCtxSetCurrent", context)
        _this_thread.has_context = True


def _device() -> Device:
    enter_context()
    device, _ = _open_gpu()
    return device


def _destroy(destroy: Callable[[object], object], handle: object) -> None:
    """The garbage collector may call this in any thread, which keeps the context that it had."""
    _, context = _open_gpu()
    cu.cuCtxPushCurrent(context)
    destroy(handle)
    cu.cuCtxPopCurrent()


@functools.cache
def _named_stream(name: str) -> int:
    new = _core(_device().create_stream)
    _streams[int(new.handle)] = new
    return int(new.handle)


def stream() -> int:
    """The main stream. Whoever asks for it may hand it to cuDNN or NCCL, which need the context."""
    enter_context()
    return _named_stream("main")


def side_stream() -> int:
    return _named_stream("side")


def sm_count() -> int:
    """How many streaming multiprocessors (SMs) the GPU has."""
    return _device().properties.multiprocessor_count


def synchronize() -> None:
    _core(_streams[stream()].sync)


@functools.cache
def _signal() -> object:
    return _core(_device().create_event)


def signal(queue: int) -> None:
    """Note how much work this stream has been given, for `await_signal`."""
    _core(_streams[queue].record, _signal())


def await_signal(queue: int) -> None:
    """Hold this stream's later work until the work last noted is done. The host does not wait."""
    _core(_streams[queue].wait, _signal())


# ---- Memory. A `cuda.core` buffer made during capture would belong to the graph, not the pool ----


def allocate(nbytes: int) -> int:
    return int(_call("cuMemAlloc", nbytes))


def release(address: int) -> None:
    _call("cuMemFree", address)


def allocate_pinned(nbytes: int) -> int:
    """Host memory that the GPU can read by itself, while the host goes on."""
    return int(_call("cuMemHostAlloc", nbytes, 0))


def free_bytes() -> int:
    return _call("cuMemGetInfo")[0]


def upload(address: int, host: int, nbytes: int) -> None:
    _call("cuMemcpyHtoDAsync", address, host, nbytes, stream())


def start_download(host: int, address: int, nbytes: int) -> None:
    _call("cuMemcpyDtoHAsync", host, address, nbytes, stream())


def download(host: int, address: int, nbytes: int) -> None:
    start_download(host, address, nbytes)
    synchronize()


# ---- Kernels. `cuda.core` cannot allow more shared memory, and passes a float as a double ----

_SLOTS = 512  # a kernel's parameters take at most 4 KB
_parameters = (ctypes.c_uint64 * _SLOTS)()
# The driver takes a table with the address of each parameter.
_table = (ctypes.c_uint64 * _SLOTS)(*(ctypes.addressof(_parameters) + 8 * i for i in range(_SLOTS)))


def load(cubin: bytes, ptx: str, shared_bytes: int) -> Function:
    name = ptx.partition(".entry ")[2].partition("(")[0].strip()
    function = _call("cuModuleGetFunction", _call("cuModuleLoadData", cubin), name.encode())
    if shared_bytes > 48 << 10:  # more than that must be asked for
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", function, attribute, shared_bytes)
    return function


def start(
    function: Function,
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int,
    values: list[int | float],
    maps: bytes,
) -> None:
    """Launch with int64 and float32 parameters. The driver copies them before it returns."""
    layout = "".join("f4x" if type(value) is float else "q" for value in values)
    struct.pack_into(layout, _parameters, 0, *values)
    queue = side_stream() if on_the_side else stream()
    table = _table
    if maps:  # the tensor maps come first, as one parameter
        first = ctypes.cast(ctypes.c_char_p(maps), ctypes.c_void_p).value or 0
        table = (ctypes.c_uint64 * _SLOTS)(first, *_table[: len(values)])
    _call(
        "cuLaunchKernel", function, *grid, *block, shared_bytes, queue, ctypes.addressof(table), 0
    )


def tensor_map(
    address: int, dtype: str, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """An array, described for TMA. Axes count from the fastest, which is given no stride."""
    encoded = _call(
        "cuTensorMapEncodeTiled",
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype.upper()}"),
        len(sizes),
        address,
        [cu.cuuint64_t(size) for size in sizes],
        [cu.cuuint64_t(stride) for stride in strides],
        [cu.cuuint32_t(size) for size in box],
        [cu.cuuint32_t(1)] * len(sizes),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), 128)


# ---- Events. `cuda.core` cannot record one as external, which timing inside a graph needs ----


class Event:
    """A point in the stream. One made during capture is recorded again by every replay."""

    def __init__(self) -> None:
        queue = stream()
        self.handle = _call("cuEventCreate", 0)
        weakref.finalize(self, _destroy, cu.cuEventDestroy, self.handle)
        _call("cuEventRecordWithFlags", self.handle, queue, int(capturing))

    def is_done(self) -> bool:
        enter_context()
        return not cu.cuEventQuery(self.handle)[0]

    def wait(self) -> None:
        _call("cuEventSynchronize", self.handle)


def mark() -> Event:
    return Event()


def seconds_between(start: Event, end: Event) -> float:
    end.wait()
    return _call("cuEventElapsedTime", start.handle, end.handle) / 1000


# ---- Graphs. Before 1.3, `cuda.core` lets a failed capture's builder end a later capture ----


class Graph:
    """Everything that `function` queues, recorded and not run."""

    def __init__(self, function: Callable[[], None]) -> None:
        global capturing
        # Relaxed: the pool may allocate, and a kernel may be loaded, in the middle of a capture.
        # Other threads are not restricted either, whatever their garbage collector destroys.
        _call(
            "cuStreamBeginCapture", stream(), cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        capturing = True
        try:
            function()
        finally:
            capturing = False
            recording = _call("cuStreamEndCapture", stream())
        self.handle = _call("cuGraphInstantiate", recording, 0)
        weakref.finalize(self, _destroy, cu.cuGraphExecDestroy, self.handle)
        _call("cuGraphDestroy", recording)

    def launch(self) -> None:
        _call("cuGraphLaunch", self.handle, stream())
