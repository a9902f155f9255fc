"""The part of cuda.bindings.driver that xtrain.blas uses, and what the fake libraries share."""

import ctypes
import enum
import functools
import inspect
import itertools
import threading
import time
from types import SimpleNamespace

import ml_dtypes
import numpy as np

TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
TYPES |= {28: ml_dtypes.float8_e4m3fn, 29: ml_dtypes.float8_e5m2}
INVALID_VALUE, NOT_SUPPORTED = 7, 15
identifiers = itertools.count(1000)


class StatusError(Exception):
    def __init__(self, status):
        super().__init__({INVALID_VALUE: "INVALID_VALUE", NOT_SUPPORTED: "NOT_SUPPORTED"}[status])
        self.status = status


def require(condition, status=INVALID_VALUE):
    if not condition:
        raise StatusError(status)


def binding(cls):
    """Log each public method's calls, and hold it to the bindings' rule: integers only."""

    def checked(name, method):
        names = list(inspect.signature(method).parameters)[1:]

        @functools.wraps(method)
        def call(self, *args):
            for parameter, value in zip(names, args, strict=True):
                many = parameter.endswith("_array") or parameter == "group_size"
                for item in value if many and isinstance(value, list | tuple) else [value]:
                    assert isinstance(item, int | np.integer), f"{name}: {parameter}={value!r}"
            self._calls.append((name, args))
            return method(self, *args)

        return call

    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, checked(name, method))
    return cls


def memory(ptr, dtype, shape=(1,), strides=(1,)):
    """The array at an address; strides in elements."""
    if 0 in shape:
        return np.empty(shape, dtype)
    size = np.dtype(dtype).itemsize
    require(ptr and ptr % size == 0)
    span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    buffer = (ctypes.c_char * (span * size)).from_address(ptr)
    return np.ndarray(shape, dtype, buffer, strides=[step * size for step in strides])


def matrix(ptr, dtype, rows, cols, ld, transposed=False):
    """A column-major matrix as stored, given the shape that it has after its flag is applied."""
    require(transposed in (0, 1))
    rows, cols = (cols, rows) if transposed else (rows, cols)
    require(min(rows, cols) >= 0 and max(1, rows) <= ld < 2**31)
    return memory(ptr, dtype, (rows, cols), (1, ld))


class Status(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_INVALID_DEVICE = 101
    CUDA_ERROR_NOT_READY = 600


OK = Status.CUDA_SUCCESS


class Contexts(threading.local):
    def __init__(self):
        self.stack = [0]


@binding
class Driver:
    """Two devices. Work runs at once, but tests can claim that a stream is busy or capturing."""

    CUpointer_attribute = SimpleNamespace(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL=9)
    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=2)

    def __init__(self, calls):
        self._calls = calls
        self.contexts = Contexts()  # device d's primary context is d + 1
        self.device_memory, self.pinned_memory, self.events = {}, {}, {}
        self.capturing, self.busy = set(), False

    def _allocate(self, blocks, nbytes):
        assert self.contexts.stack[-1], "no context"
        block = np.empty(nbytes + 256, np.uint8)
        ptr = block.ctypes.data + -block.ctypes.data % 256
        blocks[ptr] = block
        return OK, ptr

    def _within(self, blocks, ptr, nbytes):
        return any(at <= ptr <= at + len(block) - 256 - nbytes for at, block in blocks.items())

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGet(self, ordinal):
        return (OK, ordinal) if ordinal in (0, 1) else (Status.CUDA_ERROR_INVALID_DEVICE, None)

    def cuDevicePrimaryCtxRetain(self, dev):
        return OK, dev + 1

    def cuCtxGetCurrent(self):
        return OK, self.contexts.stack[-1]

    def cuCtxGetDevice(self):
        return OK, self.contexts.stack[-1] - 1

    def cuCtxSetCurrent(self, ctx):
        self.contexts.stack[-1] = ctx
        return (OK,)

    def cuCtxPushCurrent(self, ctx):
        self.contexts.stack.append(ctx)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.stack.pop()

    def cuCtxSynchronize(self):
        return (OK,)

    def cuPointerGetAttribute(self, attribute, ptr):
        return (OK, 0) if ptr > 4096 else (Status.CUDA_ERROR_INVALID_VALUE, None)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return OK, 0

    def cuStreamIsCapturing(self, stream):
        return OK, int(stream in self.capturing)

    def cuMemAlloc(self, nbytes):
        return self._allocate(self.device_memory, nbytes)

    def cuMemHostAlloc(self, nbytes, flags):
        return self._allocate(self.pinned_memory, nbytes)

    def cuMemFree(self, ptr):
        del self.device_memory[ptr]
        return (OK,)

    def cuMemFreeHost(self, ptr):
        del self.pinned_memory[ptr]
        return (OK,)

    def cuMemcpyHtoDAsync(self, destination, source, nbytes, stream):
        assert self._within(self.device_memory, destination, nbytes)
        assert self._within(self.pinned_memory, source, nbytes)
        ctypes.memmove(destination, source, nbytes)
        return (OK,)

    def cuMemsetD8Async(self, ptr, byte, nbytes, stream):
        ctypes.memset(ptr, byte, nbytes)
        return (OK,)

    def cuEventCreate(self, flags):
        return OK, next(identifiers)

    def cuEventRecord(self, event, stream):
        self.events[event] = time.perf_counter()
        return (OK,)

    def cuEventQuery(self, event):
        return (Status.CUDA_ERROR_NOT_READY if self.busy else OK,)

    def cuEventSynchronize(self, event):
        return (OK,)

    def cuEventElapsedTime(self, start, end):
        return OK, 1000 * (self.events[end] - self.events[start])

    def cuEventDestroy(self, event):
        del self.events[event]
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        return (OK,)
