"""One kernel for any elementwise formula, over operands with any strides.

The formula arrives as steps, each a NumPy function's name and the numbers of its arguments. Values
are numbered in order: the inputs, the constants, then the result of each step. However long the
formula, every input is read once and every output written once.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import BOOL, F32, Index, Vector, convert, inline, join
from xtrain_kernels.vectors import (
    exp,
    library,
    load,
    log,
    maximum_or_nan,
    quotient,
    sqrt,
    store,
    tanh,
    where,
)


class Program(NamedTuple):
    """A program as the engine renders it for a kernel. Its text names the kernel in the cache."""

    inputs: int  # how many arrays. The constants follow them
    steps: tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...]  # name, arguments, sizes
    results: tuple[int, ...]
    rough: bool  # whether the hardware's approximations will do


def _rounded(x: Vector, half: ptx.Half) -> Vector:
    return ptx.unpack(ptx.pack(join([x, x[:1]] if len(x) % 2 else [x]), half), half)[: len(x)]


def _logical(combine: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: combine(convert(a, BOOL), convert(b, BOOL))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": lambda x: x * -1.0,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "sign": lambda x: where(x > 0, 1.0, where(x < 0, -1.0, x)),
    "maximum": maximum_or_nan,  # NaN wins, as in NumPy
    "minimum": lambda a, b: where((a < b) | (a != a), a, b),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "isfinite": lambda x: x - x == 0,
    "bitwise_and": _logical(operator.and_),
    "bitwise_or": _logical(operator.or_),
    "invert": lambda x: x == 0,
    "where": where,
    "sqrt": sqrt,
    "log": log,
    "tanh": tanh,
    "power": library("powf"),
    "absolute": library("fabsf"),
    **{name: library(name + "f") for name in ["exp", "expm1", "log1p", "sin", "cos", "floor"]},
}
# Where every result is rounded to 16 bits, the hardware's approximations cost no accuracy.
ROUGH = FUNCTIONS | {"tanh": ptx.fast_tanh, "exp": exp, "divide": ptx.fast_divide}
ROUNDINGS = {"round_to_bf16": "bf16", "round_to_fp16": "f16"}


def evaluate(name: str, operands: list[Vector], rough: bool) -> Vector:
    if name in ROUNDINGS:
        return _rounded(operands[0], ROUNDINGS[name])
    return convert((ROUGH if rough else FUNCTIONS)[name](*operands), F32)


def results_of(program: Program, values: list[Vector]) -> list[Vector]:
    """`values` are the inputs and the constants."""
    for name, arguments, _ in program.steps:
        values = [*values, evaluate(name, [values[n] for n in arguments], program.rough)]
    return [values[n] for n in program.results]


def position_of(i: Index, shape: tuple[Index, ...]) -> list[Vector]:
    """The index along each axis of element number `i`."""
    position = []
    for size in shape[:0:-1]:
        above = quotient(i, size)
        position.append(i - above * size)
        i = above
    return [i, *position[::-1]]


def offset_of(position: list[Index], strides: tuple[Index, ...]) -> Index:
    return sum(index * stride for index, stride in zip(position, strides, strict=True))


@functools.cache
def elementwise(program: Program, widths: tuple[int, ...], vector: int) -> Kernel:
    """A thread makes `vector` neighbours. An input's width is that, or 1 if it is broadcast."""

    @inline
    def apply(i: Any, shape: Any, inputs: Any, outputs: Any, constants: Any) -> None:
        position, sources = position_of(i, shape), zip(inputs, widths, strict=True)
        values = [load(x, offset_of(position, strides), width) for (x, strides), width in sources]
        results = results_of(program, [*values, *constants])
        for (y, strides), result in zip(outputs, results, strict=True):
            store(y, offset_of(position, strides), join([result] * (vector // len(result))))

    @kernel(threads=256)
    def run(count: int, shape: Any, inputs: Any, outputs: Any, constants: Any, unless: Any) -> None:
        i = cuda.blockIdx.x * 256 + cuda.threadIdx.x
        if i < count and _is_clear(unless):
            apply(i, shape, inputs, outputs, constants)

    return run


@inline
def _is_clear(flag: Any) -> Any:
    return convert(True, BOOL) if flag is None else load(flag, 0, 1) == 0
