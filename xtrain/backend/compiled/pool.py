"""The one pool of threads, which runs matmuls and everything else.

Two pools would each spin on the cores that the other needs. So nothing large goes to BLAS, whose
threads then sleep. `kernels/threads.py` is the other half of this file.
"""

import ctypes
import functools
import math
import os
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain.backend import cpu
from xtrain.backend.compiled import limits, native
from xtrain.backend.cpu.measuring import usable_cores
from xtrain.backend.types import Array, Shape

LONGEST = 128  # jobs in the queue
# Queued jobs keep their arrays alive. That costs at most what has been allocated since the oldest.
MOST_BYTES = 1 << 25
_allocated = 0  # bytes, ever
# Places on the board: the system's yield, each job with its tasks, and each thread's memory.
GIVE_WAY, QUEUE, SCRATCH = 24, 32, 32 + 2 * LONGEST
_KERNELS = "xtrain.backend.compiled.kernels"


class Kernel:
    """It takes so many `arrays`, and then `numbers`: "f" for each float and "i" for each integer.

    `source` names a function in `kernels/`, or is the text of one that is called `kernel`.
    """

    def __init__(self, source: str, arrays: int, numbers: str) -> None:
        if "\n" not in source:
            module, name = source.split(".")
            source = f"from {_KERNELS}.{module} import {name} as kernel"
        forms = {"a": "at[{0}] * (at[{0}] != at[0])", "f": "float_of(at[{0}])", "i": "at[{0}]"}
        words = [forms[kind].format(i) for i, kind in enumerate("a" * arrays + numbers, 1)]
        self.source = (
            f"{source}\ndef entry(arguments, task, scratch):\n    at = words_at(arguments)\n"
            f"    kernel(task, floats_at(scratch), {', '.join(words)})"
        )
        layout = "q" * (2 + arrays) + numbers.replace("f", "d").replace("i", "q")
        self.pack = struct.Struct(layout).pack

    def __call__(self, tasks: int, arrays: Any, *numbers: Any, scratch: int = 0) -> None:
        """Each task may use `scratch` floats, and sees an array that is None as 0."""
        job = self.pack(native.address(self.source), id(None), *map(id, arrays), *numbers)
        pool().run(job, arrays, tasks, scratch)


class Pool:
    def __init__(self, threads: int) -> None:
        self.threads, self.floats, self.busy = threads, 0, threading.RLock()
        self.board = _aligned((SCRATCH + threads,), np.int64)
        self.board[:], self.address = 0, self.board.ctypes.data
        windows = sys.platform == "win32"
        give_way = (
            ctypes.CDLL("kernel32").SwitchToThread if windows else ctypes.CDLL(None).sched_yield
        )
        self.board[GIVE_WAY] = ctypes.cast(give_way, ctypes.c_void_p).value
        self.post, self.work = _load("post", ctypes.c_char_p), _load("work", ctypes.c_int64)
        self.queue: list[Any] = []  # each job, its arrays, which must outlive it, and `_allocated`
        # Whether a job may stay in the queue after `run` returns. `ahead.py` sets this in a step.
        self.may_queue: Callable[[], bool] | None = None
        self.asleep: list[threading.Lock] = []  # each sleeping helper's alarm
        for thread in range(1, threads):
            threading.Thread(target=self._help, args=[thread], daemon=True).start()

    def _help(self, thread: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self.asleep.append(alarm)
            alarm.acquire()
            self.work(self.address, thread, 0)  # ctypes lets go of the GIL meanwhile

    def run(self, job: bytes, arrays: Any, tasks: int, scratch: int) -> None:
        with self.busy:
            if scratch > self.floats:
                self.finish()
                self.scratch = [_aligned((scratch,), np.float32) for _ in range(self.threads)]
                self.floats = scratch
                self.board[SCRATCH:] = [x.ctypes.data for x in self.scratch]
            while self.asleep and tasks > 1:
                self.asleep.pop().release()
            if tasks:
                self.queue.append((job, arrays, _allocated))
                self.post(self.address, job, tasks)
            if not (self.may_queue and self.may_queue()):
                self.finish()
            # Half of a full queue is left, so that the helpers have work while Python goes on.
            while self._is_full():
                self.finish(jobs_left=len(self.queue) // 2)

    def _is_full(self) -> bool:
        if not self.queue:
            return False
        _, _, allocated_before = self.queue[0]
        return len(self.queue) >= LONGEST or _allocated - allocated_before >= MOST_BYTES

    def finish(self, jobs_left: int = 0) -> None:
        """Join the helpers, until only so many jobs are in the queue."""
        if self.queue:
            with self.busy:
                self.work(self.address, 0, jobs_left)
                del self.queue[: len(self.queue) - jobs_left]


@functools.cache
def pool() -> Pool:
    return Pool(usable_cores())


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=pool.cache_clear)


def _load(name: str, second: Any) -> Any:
    source = f"from {_KERNELS}.threads import {name}\ndef entry(a, b, c): {name}(a, b, c)"
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, second, ctypes.c_int64)(native.address(source))


def empty(shape: Shape, dtype: Any) -> Array:
    return _aligned(shape, dtype) if math.prod(shape) >= limits.TASK else cpu.empty(shape, dtype)


def _aligned(shape: Shape, dtype: Any) -> Array:
    """A vector that straddles two cache lines takes twice as long to load."""
    global _allocated
    memory = cpu.empty((math.prod(shape) * np.dtype(dtype).itemsize + 64,), np.uint8)
    _allocated += len(memory)
    return np.ndarray(
        shape, dtype, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % 64
    )
