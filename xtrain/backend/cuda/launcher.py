"""Launching a kernel: compile it for the types of its arguments, cache it, and queue it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from xtrain.backend import kernel_cache
from xtrain.backend.cuda import driver
from xtrain.backend.cuda.memory import Block
from xtrain.backend.settings import current
from xtrain.backend.types import ceil_div
from xtrain.blas import View
from xtrain.errors import XtrainError
from xtrain_kernels import compiler
from xtrain_kernels.compiler import Capability, Compilable, Kernel, Kind

Dimensions: TypeAlias = (
    int | tuple[int, ...] | list[int]
)  # of a grid or a block, along up to three axes

WARP_SIZE = 32
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def run(kernel: Kernel, grid: Dimensions, *args: object, tensor_maps: bytes = b"") -> None:
    """Launch one of our kernels, which take arrays as flat pointers."""
    start(kernel, grid, kernel.threads, kernel.shared_bytes, args, tensor_maps)


def run_threads(kernel: Kernel, count: int, *args: object) -> None:
    """Launch enough blocks to give each of `count` items a thread."""
    run(kernel, ceil_div(count, kernel.threads), *args)


def run_warps(kernel: Kernel, count: int, *args: object) -> None:
    """Launch enough blocks to give each of `count` items, such as rows, a warp."""
    run_threads(kernel, count * WARP_SIZE, *args)


def next_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def launch(kernel: Callable[..., None], grid: Dimensions, block: Dimensions, *args: object) -> None:
    """Launch a plain numba kernel, which takes arrays with their shapes and strides."""
    start(getattr(kernel, "py_func", kernel), grid, block, 0, args)


def is_hopper() -> bool:
    """Whether the GPU has `wgmma`, which older and newer ones both lack."""
    return current().capability == (9, 0)


@contextlib.contextmanager
def overlap() -> Iterator[Callable[..., Any]]:
    """The side stream starts from where the main one is now, and joins it again at the end."""
    forked = False

    def alongside(primitive: Callable[..., Any], *args: object) -> Any:
        nonlocal forked
        driver.await_signal(driver.side_stream())
        forked = True
        driver.on_the_side = True
        try:
            return primitive(*args)
        finally:
            driver.on_the_side = False

    driver.signal(driver.stream())
    Block.held = []  # or one stream could be handed a temporary that the other is still using
    try:
        yield alongside
    finally:
        if forked:
            driver.signal(driver.side_stream())
            driver.await_signal(driver.stream())
        Block.held = None


# ---- From Python's arguments to the driver's ----


def start(
    kernel: Compilable,
    grid: Dimensions,
    block: Dimensions,
    shared_bytes: int,
    args: tuple[object, ...],
    maps: bytes = b"",
) -> None:
    """Every launch comes through here. An empty grid launches nothing."""
    values: list[int | float] = []
    kinds = flatten(args, isinstance(kernel, Kernel), values)
    grid = _three_axes(grid)
    if 0 not in grid:
        function = load(kernel, kinds, current().capability, shared_bytes)
        driver.start(function, grid, _three_axes(block), shared_bytes, values, maps)


def _three_axes(sizes: Dimensions) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3] if isinstance(sizes, tuple | list) else (sizes, 1, 1)


def flatten(arg: object, as_pointers: bool, values: list[int | float]) -> Kind:
    """Append an argument's machine words to `values`, and return its kind for the compiler."""
    if isinstance(arg, View):
        if as_pointers:
            values.append(arg.ptr)
            return "*" + _name_of(arg.dtype)
        # numba's array: two unused pointers, the size, the item size, the data, shape and strides.
        itemsize = arg.dtype.itemsize
        values += [0, 0, math.prod(arg.shape), itemsize, arg.ptr, *arg.shape]
        values += [stride * itemsize for stride in arg.strides]
        return f"{_name_of(arg.dtype)}[{len(arg.shape)}]"
    if isinstance(arg, tuple):
        return tuple([flatten(item, as_pointers, values) for item in arg])
    if isinstance(arg, float | np.floating):
        number = float(arg)
        if abs(number) > _LARGEST_FLOAT32:  # `struct` would refuse to pack it
            number = math.copysign(math.inf, number)
        values.append(number)
        return "float32"
    if isinstance(arg, int | np.integer):
        values.append(int(arg))
        return "int64"
    if arg is None:
        values.append(0)  # numba keeps a parameter for it
        return None
    raise TypeError(f"a kernel takes GPU arrays and numbers, not {type(arg).__name__}")


@functools.cache
def _name_of(dtype: np.dtype) -> str:
    """Cached, because NumPy works the name out afresh each time."""
    return dtype.name


# ---- From a Python function to machine code ----


@functools.cache
def load(
    kernel: Compilable, kinds: tuple[Kind, ...], capability: Capability, shared_bytes: int
) -> driver.Function:
    """The kernel on the GPU, from the cache on the disk if it is there.

    An entry is the PTX, a zero byte and the cubin. The two must come from the same process: the
    PTX names the cubin's function, and numba numbers its functions as it meets them.
    """
    name = compiler.fingerprint(kernel, kinds, capability)
    if name and (entry := kernel_cache.read(name)):
        stored_ptx, _, cubin = entry.partition(b"\0")
        with contextlib.suppress(XtrainError):  # what the driver refuses is compiled again
            return driver.load(cubin, stored_ptx.decode(), shared_bytes)
    cubin, ptx = compile_kernel(kernel, kinds, capability)
    if name:
        kernel_cache.write(name, ptx.encode() + b"\0" + cubin)
    return driver.load(cubin, ptx, shared_bytes)


def compile_kernel(
    kernel: Compilable, kinds: tuple[Kind, ...], capability: Capability
) -> tuple[bytes, str]:
    """The machine code, and the PTX that it was made from."""
    ptx = compiler.to_ptx(kernel, kinds, capability)
    try:
        return compiler.to_cubin(ptx, capability), ptx
    except compiler.UnknownGPU as error:
        raise XtrainError(
            f"{error}, so this GPU is newer than the installed CUDA packages. In a new virtual "
            'environment without PyTorch, run pip install ".[cu13]", which takes the latest. '
            "Until they support it, set compute.device=cpu"
        ) from None
    except compiler.LinkError as error:
        if "Unsupported .version" not in str(error):
            raise XtrainError(str(error)) from None
        raise XtrainError(
            f"{error}. It is older than the compiler, as happens when PyTorch is installed last. "
            "Install xtrain's CUDA extra again"
        ) from None
