"""The primitives that ops are made of, on whichever device is in use.

`backend.softmax` is `cpu.softmax` or `cuda.softmax`: the two packages export the same names, with
the same arguments. Read `cpu` for what a primitive means. What the two have in common is here.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from xtrain.backend import writes
from xtrain.backend.choices import choose
from xtrain.backend.matmuls import chosen_gemm
from xtrain.backend.settings import Settings, _package, current, primitives, use
from xtrain.backend.types import Array, Destination, Shape, bfloat16, float16, float32, float64

if TYPE_CHECKING:
    from xtrain.backend.cpu import *  # noqa: F403

__all__ = ["Settings", "choose", "current", "use"]


def __getattr__(name: str) -> Any:
    if name not in _package("cpu").__all__:
        raise AttributeError(f"xtrain.backend has no primitive {name!r}")
    return getattr(primitives(), name)


def on_device(x: Array) -> Array:
    if isinstance(x, np.ndarray) and current().device != "cpu":
        raise TypeError("this tensor is on the CPU; call `xtrain.use` before making it")
    return x


def empty(shape: Shape, dtype: Any) -> Array:  # type: ignore[no-redef]
    return primitives().empty(shape, dtype)  # called too often for the slow way above


def write(x: Array, values: Any) -> None:  # type: ignore[no-redef]
    writes.announce(x)
    primitives().write(x, values)


def launch(kernel: Any, grid: Any, block: Any, *args: Any) -> None:  # type: ignore[no-redef]
    writes.announce(*args)
    primitives().launch(kernel, grid, block, *args)


def elementwise(
    formula: Callable[..., Any],
    *args: Any,
    out: Any = None,
    dtype: Any = None,
    unless: Array = None,
) -> Any:
    """Apply a formula, written for NumPy, to arrays and numbers that broadcast together.

    It is computed in float32 (float64 if given that) and rounded once. On a GPU it becomes one
    kernel. A formula with several results needs a tuple as `out`. Nothing is written if the
    scalar array `unless` is not zero.
    """
    if out is None:
        arrays = [x for x in args if hasattr(x, "shape")]
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        out = primitives().empty(shape, dtype or result_type(arrays))
    else:
        writes.announce(*out if isinstance(out, tuple) else [out])
    primitives().apply_formula(formula, args, out if isinstance(out, tuple) else (out,), unless)
    return out


def result_type(arrays: list[Array]) -> np.dtype:
    """The widest float type; as in PyTorch, a scalar does not widen an array."""
    arrays = [x for x in arrays if not isinstance(x, np.generic)] or arrays  # mere numbers
    dtypes = {x.dtype for x in arrays if x.shape} or {x.dtype for x in arrays}
    return next((x for x in (float64, float32, bfloat16, float16) if x in dtypes), float32)


def full(shape: Shape, value: float, dtype: Any = float32) -> Array:
    return elementwise(lambda: value, out=primitives().empty(shape, dtype))


def cast(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else elementwise(lambda x: x, x, dtype=dtype)


def deposit(x: Array, into: Destination) -> Array:
    if into.add:
        return elementwise(np.add, into.array, x, out=into.array)
    return elementwise(lambda x: x, x, out=into.array)


def reduce(kind: str, x: Array, axes: Any, into: Destination | None = None) -> Array:  # type: ignore[no-redef]
    if kind not in ("sum", "max", "squares"):
        raise ValueError(f'a reduction is "sum", "max" or "squares", not {kind!r}')
    writes.announce(into and into.array)
    return primitives().reduce(kind, x, normalize_axis_tuple(axes, x.ndim), into)


def matmul(
    a: Array, b: Array, out: Array = None, alpha: float = 1, beta: float = 0, bias: Array = None
) -> Array:
    """out = alpha * a @ b + beta * out + bias, for two matrices or two equal stacks of them.

    Transposed views cost nothing. bfloat16 operands are summed in float32, and `out` may be either.
    """
    shape = (*a.shape[:-1], b.shape[-1])
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    writes.announce(out)
    out = primitives().empty(shape, a.dtype) if out is None else out
    usual = current().gemm in ("cublas", "numpy", "tensor_core") or 0 in (*shape, a.shape[-1])
    (primitives().gemm if usual else chosen_gemm)(a, b, out, alpha, beta, bias)
    return out


def weight_gradients(dy: Array, x: Array, dweight: Any, dbias: Any) -> None:
    """dy.T @ x, and the sum of dy's rows, each into its Destination if it has one."""
    with primitives().overlap() as alongside:  # the product leaves a part of a GPU idle
        if dweight:
            matmul(dy.T, x, dweight.array, beta=dweight.add)  # (out, N) @ (N, in)
        if dbias:
            alongside(reduce, "sum", dy, (0,), dbias)


def arange(count: int) -> Array:
    """0, 1, 2, ... in float32. Made once and shared, so never write to it."""
    return _arange(current().device, 1 << max(count - 1, 1).bit_length())[:count]


@functools.cache
def _arange(device: str, count: int) -> Array:
    return _package(device).array(np.arange(count, dtype=float32))


def one() -> Array:
    """The gradient that backward starts from. An op that is given it need not multiply by it."""
    return _one(current().device)


@functools.cache
def _one(device: str) -> Array:
    return _package(device).array(np.ones((), float32))
