"""Arrays and time on the CPU, where there is little to do."""

import contextlib
import ctypes
import operator
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from xtrain.backend.types import Array, Shape

if platform.libc_ver()[0] == "glibc":
    # Left alone, malloc hands a step's freed activations back to the system, and the next step
    # pays a page fault for every 4 KB of them. This is the CPU's memory pool.
    _TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 1 << 29)
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 25)


def empty(shape: Shape, dtype: Any) -> Array:
    return np.empty(shape, dtype)


def array(values: np.ndarray) -> Array:
    """A copy of host values, on the device."""
    return np.array(values, order="C")


def write(x: Array, values: Any) -> None:
    """Copy host values into a contiguous array, without waiting for the device."""
    x[...] = values


def to_numpy(x: Array) -> np.ndarray:
    """A copy on the host, once the work that makes `x` is done."""
    return np.array(x, order="C")


def free_memory() -> int:
    """The machine's, or less under `ulimit -v` or a container's limit."""
    import psutil

    free, process = psutil.virtual_memory().available, psutil.Process()
    used = process.memory_info()
    if hasattr(psutil, "RLIMIT_AS") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, cap - used.vms)
    with contextlib.suppress(OSError, ValueError):  # with no limit, the file says "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - used.rss)
    return max(free, 0)


def trim() -> None:
    """Give unused memory back to the system. Here malloc decides that."""


def replayable(function: Callable[[], None]) -> Callable[[], None]:
    """A faster way to call `function` many times, if `compute.graph` allows one.

    It must do the same work each time, and leave its results in arrays made beforehand.
    """
    return function


def overlap() -> contextlib.AbstractContextManager[Callable[..., Any]]:
    """Gives `alongside(primitive, *args)`, a call that may run at the same time as the rest of the
    `with` block. Neither may write what the other uses, and the call is no matrix product."""
    return contextlib.nullcontext(operator.call)


def mark() -> Any:
    """The moment at which the device finishes the work that it has been given so far."""
    return time.perf_counter()


def seconds_between(start: Any, end: Any) -> float:
    return end - start
