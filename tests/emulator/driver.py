"""An emulated GPU for the CUDA backend: host memory, interpreted PTX, and SciPy for cuBLAS."""

import collections
import contextlib
import ctypes
import functools
import struct
import time

import numpy as np
import pytest

from tests.emulator import cublas
from tests.emulator.ptx import Kernel
from xtrain import blas
from xtrain.backend import dispatch, hardware
from xtrain.backend.cuda import driver, launcher, matmuls, memory
from xtrain.backend.settings import package

# The interpreter has no wgmma, which only compute capability 9.0 would use.
PROPERTIES = hardware.GPU("Emulated GPU", (8, 0), (13, 0), 1)
CAPACITY = 1 << 30
parsed = functools.cache(Kernel)


class EmulatedGPU:
    def __init__(self):
        self.blocks, self.pinned, self.recording, self.waits = {}, [], None, 0
        self.launches = 0  # of kernels and cuBLAS routines

    def queue(self, work):
        work() if self.recording is None else self.recording.append(work)

    def allocate(self, nbytes):
        if nbytes > self.free_bytes():
            raise MemoryError
        block = np.full(nbytes + 256, 0xFF, np.uint8)  # NaN in every float type
        address = block.ctypes.data + -block.ctypes.data % 256
        self.blocks[address] = block, nbytes
        return address

    def allocate_pinned(self, nbytes):
        self.pinned.append(np.empty(nbytes, np.uint8))
        return self.pinned[-1].ctypes.data

    def release(self, address):
        del self.blocks[address]

    def free_bytes(self):
        return CAPACITY - sum(nbytes for _, nbytes in self.blocks.values())

    def synchronize(self):
        assert self.recording is None
        self.waits += 1

    def upload(self, address, host, nbytes):
        ctypes.memmove(address, host, nbytes)

    def download(self, host, address, nbytes):
        self.synchronize()
        self.start_download(host, address, nbytes)

    def start_download(self, host, address, nbytes):
        ctypes.memmove(host, address, nbytes)

    def load(self, cubin, ptx, shared_bytes):
        return parsed(ptx)

    def start(self, kernel, grid, block, shared_bytes, values, maps):
        packed = struct.pack("".join("f" if type(v) is float else "q" for v in values), *values)

        def run():
            allowed = [(address, nbytes) for address, (_, nbytes) in self.blocks.items()]
            kernel.run(grid, block, shared_bytes, packed, allowed)

        self.launches += 1
        self.queue(run)

    def stream(self):
        return 7

    def side_stream(self):
        return 8

    def signal(self, queue):
        pass  # all work runs in the order in which it was given

    def await_signal(self, queue):
        pass

    def sm_count(self):
        return 1


def bare(value):
    """A graph records addresses, and keeps no array alive."""
    if isinstance(value, blas.View):
        return blas.View(value.ptr, value.shape, value.strides, value.dtype, stream=value.stream)
    return [bare(item) for item in value] if isinstance(value, list) else value


gpu = EmulatedGPU()
pool = memory.Pool()
kernels = functools.cache(launcher.load.__wrapped__)


class Event:
    def __init__(self):
        gpu.queue(lambda: setattr(self, "time", time.perf_counter()))

    def is_done(self):
        return True

    def wait(self):
        pass


class Graph:
    def __init__(self, function):
        self.work = gpu.recording = []
        driver.capturing = True
        try:
            function()
        finally:
            gpu.recording, driver.capturing = None, False

    def launch(self):
        for work in self.work:
            work()


def queued(function):
    def call(*args, **options):
        options = {name: bare(value) for name, value in options.items()}
        gpu.launches += 1
        gpu.queue(functools.partial(function, *map(bare, args), **options))

    return call


@contextlib.contextmanager
def emulated_gpu():
    """Within this, device "cuda" is the emulated GPU."""
    with pytest.MonkeyPatch.context() as patch:
        cublas.install(patch)
        for name in vars(EmulatedGPU):
            if hasattr(driver, name) and not name.startswith("_"):
                patch.setattr(driver, name, getattr(gpu, name))
        patch.setattr(driver, "Event", Event)
        patch.setattr(driver, "Graph", Graph)
        patch.setattr(package("cuda"), "seconds_between", lambda a, b: b.time - a.time)
        patch.setattr(memory, "pool", pool)
        patch.setattr(memory, "staging", collections.defaultdict(collections.deque))
        patch.setattr(launcher, "load", kernels)
        patch.setattr(matmuls, "plans", {})
        patch.setattr(blas.MatmulPlan, "execute", queued(blas.MatmulPlan.execute))
        for name in ("gemm", "gemm_strided_batched", "gemm_grouped"):
            patch.setattr(blas, name, queued(getattr(blas, name)))
        patch.setattr(dispatch, "constants", {})
        patch.setattr(hardware, "find_gpu", lambda: (PROPERTIES, ""))
        yield gpu
