"""Arrays on the CPU, where there is little to do."""

import contextlib
import ctypes
import math
import operator
import platform
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain.backend.types import Array, Shape

if platform.libc_ver()[0] == "glibc":
    # Left alone, malloc hands a step's freed activations back to the system, and the next step
    # pays a page fault for every 4 KB of them. This is the CPU's memory pool.
    _TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 1 << 29)
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 25)

before_allocating: Callable[[int], None] | None = None  # `measure_memory` counts bytes here


def empty(shape: Shape, dtype: Any) -> Array:
    if before_allocating:
        before_allocating(math.prod(shape) * np.dtype(dtype).itemsize)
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


def sync() -> None:
    """Wait until Python may read and write arrays directly, and not only through primitives.

    NumPy computes at once, and Python cannot touch a GPU's arrays at all. So only the compiled
    backend, which queues kernels on NumPy's arrays, has anything to wait for.
    """


def replayable(
    function: Callable[[], None], optional: bool, repeatable: bool
) -> Callable[[], None]:
    """A faster way to call `function` many times, if there is one. `replay.py` has the rules."""
    return function


def overlap() -> contextlib.AbstractContextManager[Callable[..., Any]]:
    """Gives `alongside(primitive, *args)`, a call that may run at the same time as the rest of the
    `with` block. Neither may write what the other uses, and the call is no matmul."""
    return contextlib.nullcontext(operator.call)
