"""The primitives that ops are made of, on whichever backend is in use.

`backend.softmax` calls `cpu.softmax`, `compiled.softmax` or `cuda.softmax`. The three take the same
arguments, and `cpu` is the reference implementation: read it for what a primitive means.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from xtrain.backend import cpu, writes
from xtrain.backend.choices import choose
from xtrain.backend.settings import current, lock, package, primitives, using
from xtrain.backend.types import (
    Array,
    Destination,
    Shape,
    Value,
    bfloat16,
    float16,
    float32,
    float64,
    is_float,
)

Function = TypeVar("Function", bound=Callable[..., Any])


def dispatched(reference: Function) -> Function:
    """A function that calls the primitive of the same name in the backend in use."""
    name = reference.__name__

    @functools.wraps(reference)
    def call(*args: Any, **options: Any) -> Any:
        with lock:
            return getattr(primitives(), name)(*args, **options)

    return call  # type: ignore[return-value]


# A first reading needs only the arrays, softmax, dropout, `take_rows` and `add_rows`.
# Arrays
empty = dispatched(cpu.empty)
array = dispatched(cpu.array)
# Layers
softmax = dispatched(cpu.softmax)
softmax_backward = dispatched(cpu.softmax_backward)
dropout = dispatched(cpu.dropout)
cross_entropy = dispatched(cpu.cross_entropy)
rowwise = dispatched(cpu.rowwise)
# Indexing
take_rows = dispatched(cpu.take_rows)
add_rows = dispatched(cpu.add_rows)
put_rows = dispatched(cpu.put_rows)
take_along = dispatched(cpu.take_along)
add_along = dispatched(cpu.add_along)
top_columns = dispatched(cpu.top_columns)
running_sums = dispatched(cpu.running_sums)
# Routing tokens to experts
sorted_places = dispatched(cpu.sorted_places)
spread_rows = dispatched(cpu.spread_rows)
sum_rows = dispatched(cpu.sum_rows)
sum_rows_backward = dispatched(cpu.sum_rows_backward)
# Memory and time
free_memory = dispatched(cpu.free_memory)
measure_memory = dispatched(cpu.measure_memory)
overlap = dispatched(cpu.overlap)
trim = dispatched(cpu.trim)
mark = dispatched(cpu.mark)
seconds_between = dispatched(cpu.seconds_between)


def elementwise(
    formula: Callable[..., Value],
    *args: Array | float,
    out: Array | tuple[Array, ...] = None,
    dtype: DTypeLike | None = None,
    unless: Array = None,
) -> Array:
    """Apply a formula, written for NumPy, to arrays and numbers that broadcast together.

    It is computed in float32 (float64 if given that), and is rounded once. But if every operand and
    result is an integer or a bool, it is computed exactly, in int64. On a GPU it becomes one
    kernel. A formula with several results needs a tuple as `out`.

    Nothing is written if the scalar array `unless` is not zero. That lets an optimizer skip an
    update without the host having to read a flag.
    """
    with lock:
        if out is None:
            arrays: list[Array] = [x for x in args if hasattr(x, "shape")]
            shape = np.broadcast_shapes(*(x.shape for x in arrays))
            out = primitives().empty(shape, dtype or result_type(arrays))
        else:
            writes.announce(out)
        outs = out if isinstance(out, tuple) else (out,)
        primitives().apply_formula(formula, args, outs, unless)
    return out


def reduce(
    kind: str, x: Array, axes: int | Sequence[int], into: Destination | None = None
) -> Array:
    """The "sum", the "max" or the sum of "squares" over `axes`, which are dropped.

    Floats give float32, and float64 stays float64. The sum of integers or bools is int64, and their
    maximum has their type.
    """
    if kind not in ("sum", "max", "squares"):
        raise ValueError(f'a reduction is "sum", "max" or "squares", not {kind!r}')
    with lock:
        writes.announce(into)
        return primitives().reduce(kind, x, normalize_axis_tuple(axes, x.ndim), into)


def to_numpy(x: Array) -> np.ndarray:
    """A copy on the host. A GPU's array can be read even while the CPU is in use."""
    if current().device == "cpu" and hasattr(x, "__cuda_array_interface__"):
        with using(choose(device="cuda")):
            return to_numpy(x)
    with lock:
        return primitives().to_numpy(x)


def write(x: Array, values: ArrayLike) -> None:
    """Copy host values into a contiguous array."""
    with lock:
        writes.announce(x)
        primitives().write(x, values)


def launch(kernel: Callable[..., None], grid: int | Shape, block: int | Shape, *args: Any) -> None:
    """Start a numba CUDA kernel of your own."""
    with lock:
        writes.announce(*args)
        primitives().launch(kernel, grid, block, *args)


# ---- Shorthands ----


def full(shape: Shape, value: float, dtype: DTypeLike = float32) -> Array:
    with lock:
        x = primitives().empty(shape, dtype)
        primitives().apply_formula(lambda: value, (), (x,), None)
    return x


def cast(x: Array, dtype: DTypeLike) -> Array:
    return x if x.dtype == dtype else elementwise(lambda x: x, x, dtype=dtype)


def deposit(x: Array | float, into: Destination) -> Array:
    """Copy x to a destination, or add it there."""
    if into.add:
        return elementwise(np.add, into.array, x, out=into.array)
    return elementwise(lambda x: x, x, out=into.array)


def clone(x: Array) -> Array:
    """A contiguous copy."""
    with lock:
        primitives().sync()
        return x.copy()


def reshape(x: Array, shape: Sequence[int]) -> Array:
    """`x.reshape(shape)`. Where NumPy has to copy, the kernel that writes x must be done."""
    if isinstance(x, np.ndarray) and not x.flags.c_contiguous:
        primitives().sync()
    return x.reshape(shape)


def result_type(arrays: Sequence[Array]) -> np.dtype:
    """The widest float type among them, or float32. As in PyTorch, a scalar widens no array."""
    floats = [x for x in arrays if is_float(x.dtype) and not isinstance(x, np.generic)]
    with_axes = [x for x in floats if x.shape]
    deciding = with_axes or floats
    dtypes = {x.dtype for x in deciding}
    for dtype in (float64, float32, bfloat16, float16):
        if dtype in dtypes:
            return dtype
    return float32


def on_device(x: Array) -> Array:
    """x itself, once it is known not to be a host array while a GPU is in use."""
    if isinstance(x, np.ndarray) and current().device != "cpu":
        raise TypeError("this tensor is on the CPU; call `xtrain.use` before making it")
    return x


# ---- Constants. Each is made once for a device and then shared, so never write to one ----

constants: dict[tuple[str, str], Array] = {}  # by device and name


def arange(count: int, dtype: np.dtype = float32) -> Array:
    """0, 1, 2, ..."""
    capacity = 1 << max(count - 1, 4095).bit_length()  # a power of two, so that few are ever made
    whole = _constant(f"arange {capacity} {dtype.char}", lambda: np.arange(capacity, dtype=dtype))
    return whole[:count]


def one() -> Array:
    """The gradient that backward starts from. An op that is given it need not multiply by it."""
    return _constant("one", lambda: np.ones((), float32))


def _constant(name: str, values: Callable[[], np.ndarray]) -> Array:
    device = current().device
    with lock:
        if (device, name) not in constants:
            constants[device, name] = package(device).array(values())
    return constants[device, name]
