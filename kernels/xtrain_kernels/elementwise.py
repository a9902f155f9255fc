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
from numba.cuda import types

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import (
    BOOL,
    F32,
    I64,
    Index,
    Pointer,
    Vector,
    builder,
    convert,
    each,
    inline,
    join,
)  # fmt: skip
from xtrain_kernels.vectors import (
    exp,
    library,
    load,
    load_exactly,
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
    exact: bool = False  # whether integers and bools keep their types, or become float32


def _rounded(x: Vector, half: ptx.Half) -> Vector:
    return ptx.unpack(ptx.pack(join([x, x[:1]] if len(x) % 2 else [x]), half), half)[: len(x)]


def _logical(combine: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: combine(convert(a, BOOL), convert(b, BOOL))


def _floored(remainder: Vector, b: Vector) -> tuple[Vector, Vector]:
    """The hardware rounds a quotient towards zero, and Python down. From the former's remainder:
    whether the quotient is one too large, and Python's remainder."""
    too_large = (remainder != 0) & ((remainder < 0) ^ (b < 0))
    return too_large, where(too_large, remainder + b, remainder)


def _floor_divide(a: Vector, b: Vector) -> Vector:
    """floor(a / b) would be wrong where the division rounds up to a whole number."""
    remainder = library("fmodf")(a, b)
    whole = library("rintf")((a - remainder) / b)
    return where(b == 0, a / b, whole - convert(_floored(remainder, b)[0], F32))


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
    "isinf": lambda x: library("fabsf")(x) == float("inf"),
    "isnan": lambda x: x != x,
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: _floored(library("fmodf")(a, b), b)[1],
    "bitwise_and": _logical(operator.and_),
    "bitwise_or": _logical(operator.or_),
    "invert": lambda x: x == 0,
    "where": where,
    "sqrt": sqrt,
    "log": log,
    "tanh": tanh,
    "power": library("powf"),
    "absolute": library("fabsf"),
    **{name: library(name + "f") for name in ["exp", "expm1", "log1p", "sin", "cos"]},
    **{name: library(name + "f") for name in ["floor", "ceil", "rint", "trunc"]},
}
# Where every result is rounded to 16 bits, the hardware's approximations cost no accuracy.
ROUGH = FUNCTIONS | {"tanh": ptx.fast_tanh, "exp": exp, "divide": ptx.fast_divide}
ROUGH |= {"sqrt": ptx.fast_sqrt}
ROUNDINGS = {"round_to_bf16": "bf16", "round_to_fp16": "f16"}


def evaluate(name: str, operands: list[Vector], rough: bool) -> Vector:
    if name in ROUNDINGS:
        return _rounded(operands[0], ROUNDINGS[name])
    return convert((ROUGH if rough else FUNCTIONS)[name](*operands), F32)


# ---- The same functions in int64, with NumPy's results where the hardware's are undefined ----


def _divide_integers(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """A division by 0 gives 0, and the lowest integer over -1 wraps."""
    safe = where((b == 0) | (b == -1), 1, b)
    whole = each(builder().sdiv, a, safe)
    too_large, remainder = _floored(a - whole * safe, safe)
    return where(safe == b, whole - too_large, a * b), remainder


def _integer_power(base: Vector, exponent: Vector) -> Vector:
    """By repeated squaring, once for each bit of the exponent."""
    result = convert(1, I64)
    for bit in range(63):
        result = result * where(exponent >> bit & 1, base, 1)
        base = base * base
    return result


def _shift_right(a: Vector, b: Vector) -> Vector:
    return each(builder().ashr, a, where((b >= 0) & (b < 64), b, 63))


_ANY_TYPE = "add subtract multiply square maximum minimum where"
_COMPARISONS = "less less_equal greater greater_equal equal not_equal"
EXACT: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[name] for name in f"{_ANY_TYPE} {_COMPARISONS}".split()},
    "negative": lambda x: 0 - x,
    "absolute": lambda x: where(x < 0, 0 - x, x),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "floor_divide": lambda a, b: _divide_integers(a, b)[0],
    "remainder": lambda a, b: _divide_integers(a, b)[1],
    "power": _integer_power,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": lambda x: x ^ -1,
    "left_shift": lambda a, b: where((b >= 0) & (b < 64), a << (b & 63), 0),
    "right_shift": _shift_right,
}


def evaluate_exactly(name: str, operands: list[Vector]) -> Vector:
    """As in NumPy, the operands' types decide a step's: float if any is, and bool if all are."""
    kinds = {x.kind for x in (operands[1:] if name == "where" else operands)}
    if name == "invert" and kinds == {BOOL}:
        return operands[0] == 0
    if F32 in kinds or name not in EXACT:
        return FUNCTIONS[name](*[convert(x, F32) for x in operands])
    result = EXACT[name](*[x if x.kind == F32 else convert(x, I64) for x in operands])
    return convert(result, BOOL) if kinds == {BOOL} else result


# ---- The kernel ----


def _load(program: Program, x: Pointer, offset: Index, count: int) -> Vector:
    if not program.exact:
        return load(x, offset, count)
    return convert(load_exactly(x, offset, count), BOOL if x.dtype == types.boolean else I64)


def results_of(program: Program, values: list[Vector]) -> list[Vector]:
    """`values` are the inputs and the constants."""
    for name, arguments, _ in program.steps:
        operands = [values[n] for n in arguments]
        if program.exact:
            values = [*values, evaluate_exactly(name, operands)]
        else:
            values = [*values, evaluate(name, operands, program.rough)]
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
        values = [_load(program, x, offset_of(position, s), width) for (x, s), width in sources]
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
