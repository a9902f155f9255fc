"""What kernels need and numba lacks: vectors, pointers and atomics, each a few LLVM instructions.

A vector is `LANES` floats. LLVM maps it to the registers of any processor, so one source serves
AVX-512, AVX2 and Arm. A number may stand wherever a vector does. A comparison gives 1 or 0.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.cgutils import get_or_insert_function
from numba.core.typing.templates import ConcreteTemplate, Signature, infer_global
from numba.extending import lower_builtin, models, register_model

from xtrain.backend.compiled.native import LANES, TRIPLE

Array = Any  # a NumPy array's id, or 0 for None
Pointer = Any
Vector = Any
Emitter = Callable[..., Any]  # takes an IR builder and LLVM values, and emits instructions
F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_LANE_NUMBERS = INTS([I32(lane) for lane in range(LANES)])

function = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)


class VectorType(types.Type):
    pass


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


vector, number, integer, void = VectorType("vector"), types.float32, types.int64, types.void
pointer, words = types.CPointer(number), types.CPointer(integer)


def instruction(
    result: types.Type, *kinds: types.Type, spelled: Sequence[Callable] = ()
) -> Callable[..., Any]:
    """Make `emit(builder, *values)` callable in kernels without its builder, or as operators."""
    cases = list(itertools.product(*[[x, number] if x is vector else [x] for x in kinds]))
    if spelled and vector in kinds:
        cases.pop()  # an operator on numbers alone keeps its usual meaning

    def define(emit: Emitter) -> Emitter:
        def lower(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            pairs = zip(values, kinds, strict=True)
            value = emit(builder, *[_spread(builder, x) if k is vector else x for x, k in pairs])
            return context.get_dummy_value() if result is void else value

        for key in spelled or [emit]:
            rules = {"key": staticmethod(key), "cases": [result(*case) for case in cases]}
            infer_global(key, types.Function(type("Typing", (ConcreteTemplate,), rules)))
            for case in cases:
                lower_builtin(key, *case)(lower)
        return emit

    return define


def _spread(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """A scalar in every lane."""
    if isinstance(x.type, ir.VectorType):
        return x
    one = b.insert_element(ir.VectorType(x.type, LANES)(None), x, I32(0))
    return b.shuffle_vector(one, one, INTS(None))


def _call(b: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [x.type for x in values])
    return b.call(get_or_insert_function(b.module, kind, f"llvm.{name}"), values)


def _first(b: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """True in the first `count` lanes."""
    return b.icmp_signed("<", _LANE_NUMBERS, _spread(b, b.trunc(count, I32)))


# ---- Arithmetic ----


def _operator(name: str, emit: Emitter) -> None:
    spelled = [getattr(operator, x) for x in (name, f"i{name}") if hasattr(operator, x)]
    instruction(vector, vector, vector, spelled=spelled)(emit)


def _comparison(sign: str) -> Emitter:
    compare = ir.IRBuilder.fcmp_unordered if sign == "!=" else ir.IRBuilder.fcmp_ordered
    return lambda b, x, y: b.select(compare(b, sign, x, y), _spread(b, F32(1)), FLOATS(None))


def _on_floats(name: str, operands: int) -> Emitter:
    define = instruction(vector, *[vector] * operands)
    return define(lambda b, *values: _call(b, f"{name}.v{LANES}f32", FLOATS, *values))


for _name, _code in dict(add="fadd", sub="fsub", mul="fmul", truediv="fdiv").items():
    _operator(_name, getattr(ir.IRBuilder, _code))
for _name, _sign in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():
    _operator(_name, _comparison(_sign))
sqrt = _on_floats("sqrt", 1)
absolute = _on_floats("fabs", 1)
floor, ceil, rint, trunc = (_on_floats(name, 1) for name in ["floor", "ceil", "rint", "trunc"])
multiply_add = _on_floats("fmuladd", 3)
spread = instruction(vector, vector)(lambda b, x: x)
where = instruction(vector, vector, vector, vector)(
    lambda b, test, x, y: b.select(b.fcmp_unordered("!=", test, FLOATS(None)), x, y)
)
first = instruction(vector, integer, vector, vector)(  # x in the first lanes, and y in the others
    lambda b, count, x, y: b.select(_first(b, count), x, y)
)
exponent_from = instruction(vector, vector)(  # the lowest bits, moved to where the exponent is
    lambda b, x: b.bitcast(b.shl(b.bitcast(x, INTS), _spread(b, I32(23))), FLOATS)
)


def _across_lanes(combine: Emitter) -> Emitter:
    def emit(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        for distance in [LANES >> n for n in range(1, LANES.bit_length())]:
            partners = INTS([I32(lane ^ distance) for lane in range(LANES)])
            x = combine(b, x, b.shuffle_vector(x, x, partners))
        return b.extract_element(x, I32(0))

    return instruction(number, vector)(emit)


total = _across_lanes(ir.IRBuilder.fadd)
largest = _across_lanes(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


def _without_last(places: int) -> Emitter:
    """Rounds so many bits away, with ties to even."""

    @instruction(vector, vector)
    def rounded(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        one, shift, half = (_spread(b, I32(n)) for n in (1, places, 2 ** (places - 1) - 1))
        bits = b.bitcast(x, INTS)
        bits = b.add(b.add(bits, half), b.and_(b.lshr(bits, shift), one))
        return b.bitcast(b.shl(b.lshr(bits, shift), shift), FLOATS)

    return rounded


_as_bf16, _as_fp16 = _without_last(16), _without_last(13)


@inline
def round_to_bf16(x: Vector) -> Vector:
    return where(x == x, _as_bf16(x), x)


@inline
def round_to_fp16(x: Vector) -> Vector:
    """Its small numbers are 2⁻²⁴ apart, as those of float32 are near 0.75. It ends at 65,504."""
    y = where(absolute(x) < 2.0**-14, (x + 0.75) - 0.75, _as_fp16(x))
    return where(absolute(x) < 65520.0, y, x * math.inf)


@inline
def exp(x: Vector) -> Vector:
    """2ⁿ exp(r), for a whole n and |r| < 0.35, where a short series will do. Below -87 it is 0."""
    x = where(x < -87.5, -87.5, where(x > 89.0, 89.0, x))
    shifted = multiply_add(x, 1.442695041, 12583038.0)  # adding 1.5 * 2²³ + 126 rounds it
    n = shifted - 12583038.0
    r = multiply_add(n, 2.12194440e-4, multiply_add(n, -0.693359375, x))  # x - n ln 2, in two parts
    y = multiply_add(multiply_add(r, 2 / 5040, 2 / 720), r, 2 / 120)
    y = multiply_add(multiply_add(multiply_add(y, r, 2 / 24), r, 2 / 6), r, 1.0)
    return multiply_add(multiply_add(y, r, 2.0), r, 2.0) * exponent_from(shifted)  # 2exp(r) 2ⁿ⁻¹


@inline
def tanh(x: Vector) -> Vector:
    """Near zero the difference would lose its digits, and the series takes over."""
    s = x * x
    series = multiply_add(multiply_add(multiply_add(s, 62 / 2835, -17 / 315), s, 2 / 15), s, -1 / 3)
    return where(s < 0.09, multiply_add(series * s, x, x), 1.0 - 2.0 / (exp(x + x) + 1.0))


@inline
def expm1(x: Vector) -> Vector:
    """Near zero, exp(x) - 1 would lose its digits."""
    t = tanh(x * 0.5)
    return where(absolute(x) < 0.5, (t + t) / (1.0 - t), exp(x) - 1.0)


@instruction(vector, vector, integer, integer, integer)
def kept(b: ir.IRBuilder, keys: ir.Value, *numbers: ir.Value) -> ir.Value:
    """1 where dropout keeps an element. Lane i has a row's key, and the column `start + i * step`.
    `cpu/dropout.py` explains the hash."""
    start, step, threshold = (_spread(b, b.trunc(x, I32)) for x in numbers)
    places = b.mul(b.add(start, b.mul(step, _LANE_NUMBERS)), _spread(b, I32(0x9E3779B1)))
    x = b.xor(b.bitcast(keys, INTS), places)
    quadratic, linear = _spread(b, I32(0xC2B2AE36)), _spread(b, I32(0x85EBCA6B))
    x = b.mul(x, b.add(b.mul(x, quadratic), linear))
    return b.select(b.icmp_unsigned(">=", x, threshold), _spread(b, F32(1)), FLOATS(None))


# ---- Memory ----

instruction(pointer, pointer, integer, spelled=[operator.add])(lambda b, at, n: b.gep(at, [n]))
floats_at = instruction(pointer, integer)(lambda b, at: b.inttoptr(at, F32.as_pointer()))
words_at = instruction(words, integer)(lambda b, at: b.inttoptr(at, I64.as_pointer()))
address_of = instruction(integer, pointer)(lambda b, at: b.ptrtoint(at, I64))
bits_of = instruction(integer, number)(lambda b, x: b.sext(b.bitcast(x, I32), I64))
float_of = instruction(number, integer)(
    lambda b, word: b.fptrunc(b.bitcast(word, ir.DoubleType()), F32)
)


@instruction(vector, pointer, integer)
def load(b: ir.IRBuilder, at: ir.Value, count: ir.Value) -> ir.Value:
    """Up to `count` floats, and then zeros. Nothing beyond them is touched."""
    at, ends = b.bitcast(at, FLOATS.as_pointer()), []
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            ends.append((b.load(at, align=4), b.block))
        with part:
            operands = at, I32(4), _first(b, count), FLOATS(None)
            ends.append((_call(b, f"masked.load.v{LANES}f32.p0", FLOATS, *operands), b.block))
    result = b.phi(FLOATS)
    for end in ends:
        result.add_incoming(*end)
    return result


@instruction(void, pointer, vector, integer)
def store(b: ir.IRBuilder, at: ir.Value, x: ir.Value, count: ir.Value) -> None:
    at = b.bitcast(at, FLOATS.as_pointer())
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(x, at, align=4)
        with part:
            _call(b, f"masked.store.v{LANES}f32.p0", ir.VoidType(), x, at, I32(4), _first(b, count))


@instruction(void, pointer)
def prefetch(b: ir.IRBuilder, at: ir.Value) -> None:
    """Ask for a vector that will be needed soon. Any address will do."""
    for line in range(0, LANES, 16):
        _call(b, "prefetch.p0", ir.VoidType(), b.gep(at, [I64(line)]), I32(0), I32(3), I32(1))


@instruction(void, pointer, integer, pointer, integer)
def transpose_8x8(
    b: ir.IRBuilder,
    source: ir.Value,
    source_stride: ir.Value,
    target: ir.Value,
    target_stride: ir.Value,
) -> None:
    """Swap the two blocks off the diagonal, and then likewise within each block."""

    def row(at: ir.Value, stride: ir.Value, i: int) -> ir.Value:
        return b.bitcast(b.gep(at, [b.mul(stride, I64(i))]), ir.VectorType(F32, 8).as_pointer())

    rows = [b.load(row(source, source_stride, i), align=4) for i in range(8)]
    for size in 4, 2, 1:
        for i in [i for i in range(8) if not i & size]:
            pair = rows[i], rows[i + size]
            upper = [8 + n - size if n & size else n for n in range(8)]
            for at, lanes in (i, upper), (i + size, [n + size for n in upper]):
                rows[at] = b.shuffle_vector(*pair, ir.VectorType(I32, 8)(lanes))
    for i in range(8):
        b.store(rows[i], row(target, target_stride, i), align=4)


def _word(b: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    return b.load(b.gep(b.inttoptr(address, I64.as_pointer()), [index]))


# In NumPy's C interface, an array is a Python object and then its data, rank, shape and strides.
_DATA, _RANK, _SHAPE, _STRIDES = (I64(object.__basicsize__ // 8 + n) for n in range(4))
rank = instruction(integer, integer)(lambda b, x: b.and_(_word(b, x, _RANK), I64(0xFF)))
data = instruction(pointer, integer)(lambda b, x: b.inttoptr(_word(b, x, _DATA), F32.as_pointer()))
integers = instruction(words, integer)(
    lambda b, x: b.inttoptr(_word(b, x, _DATA), I64.as_pointer())
)
size = instruction(integer, integer, integer)(
    lambda b, x, axis: _word(b, _word(b, x, _SHAPE), axis)
)
stride = instruction(integer, integer, integer)(  # in floats
    lambda b, x, axis: b.ashr(_word(b, _word(b, x, _STRIDES), axis), I64(2))
)


# ---- Threads ----

atomic_read = instruction(integer, words, integer)(
    lambda b, at, n: b.load_atomic(b.gep(at, [n]), "acquire", 8)
)
atomic_write = instruction(void, words, integer, integer)(
    lambda b, at, n, x: b.store_atomic(x, b.gep(at, [n]), "release", 8)
)
atomic_add = instruction(integer, words, integer, integer)(  # gives the value before
    lambda b, at, n, x: b.atomic_rmw("add", b.gep(at, [n]), x, "acq_rel")
)


@instruction(void, integer, integer, integer, integer)
def call(b: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
    b.call(b.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), arguments)


@instruction(void)
def pause(b: ir.IRBuilder) -> None:
    """Tell the core that this is a wait, so that a thread which shares it may go faster."""
    if TRIPLE.startswith("x86"):
        _call(b, "x86.sse2.pause", ir.VoidType())
    elif TRIPLE.startswith(("aarch64", "arm64")):
        _call(b, "aarch64.hint", ir.VoidType(), I32(1))
