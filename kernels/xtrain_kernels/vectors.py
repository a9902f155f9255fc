"""What kernels do with Vecs besides arithmetic: make them, load and store them, reduce them.

Arrays reach our kernels as flat pointers to float32, float16, bfloat16 (which travels as uint16),
integers or bools. `load` makes float32 of any of them and `store` rounds back, so one kernel serves
every precision. `load_exactly` is for a kernel that must not round integers.
"""

import functools
import operator
from collections.abc import Callable

from llvmlite import ir
from numba.cuda import types

from xtrain_kernels import ptx
from xtrain_kernels.registers import (
    BOOL,
    F32,
    I64,
    U32,
    Condition,
    Index,
    Pointer,
    SharedAddress,
    Vec,
    Vector,
    builder,
    convert,
    each,
    inline,
    join,
    unify,
    when,
)

INFINITY, NAN = float("inf"), float("nan")
LOG2_E = 1.4426950408889634


@inline
def full(count: int, value: Vector) -> Vector:
    return join([convert(value, F32)] * count)


@inline
def count_from(start: Index, count: int) -> Vector:
    """start, start + 1, ... as uint32."""
    return join(convert(start, U32) + i for i in range(count))


@inline
def where(condition: Condition, yes: Vector, no: Vector) -> Vector:
    return each(builder().select, convert(condition, BOOL), *unify(yes, no))


@inline
def part(x: Vector, index: int) -> Vector:
    return x[index]


@inline
def pair(first: Vector, second: Vector) -> Vector:
    return join([first, second])


@inline
def quotient(a: Index, b: Index) -> Index:
    """a // b below 2**32. A GPU has no divider, and 64 bits take five times the instructions."""
    return convert(convert(a, U32) // b, I64)


# ---- Memory. One thread moves up to 16 bytes per instruction, and needs to, to fill the bus. ----


def _accesses(pointer: Pointer, element: ir.Type, count: int) -> list[tuple[ir.Value, int]]:
    """The aligned accesses that cover `count` 4-byte elements: (address, elements) of each."""
    size = min(count, 4)
    start = builder().bitcast(pointer.value, ir.VectorType(element, size).as_pointer())
    return [(builder().gep(start, [U32(i)]), size) for i in range(count // size)]


def _read(pointer: Pointer, element: ir.Type, count: int) -> Vector:
    b, values = builder(), []
    for address, size in _accesses(pointer, element, count):
        chunk = b.load(address, align=ptx.WORD_BYTES * size)
        values += [b.extract_element(chunk, U32(i)) for i in range(size)]
    return Vec(values)


def _write(pointer: Pointer, x: Vector) -> None:
    b, values = builder(), iter(x.values)
    for address, size in _accesses(pointer, x.kind, len(x)):
        chunk = ir.Constant(ir.VectorType(x.kind, size), ir.Undefined)
        for i in range(size):
            chunk = b.insert_element(chunk, next(values), U32(i))
        b.store(chunk, address, align=ptx.WORD_BYTES * size)


@inline
def load_words(pointer: Pointer, offset: Index, count: int) -> Vector:
    """`count` 4-byte words as they are, without conversion."""
    return _read(pointer + offset, U32, count)


@inline
def store_words(pointer: Pointer, offset: Index, words: Vector) -> None:
    _write(pointer + offset, words)


def _half_of(pointer: Pointer) -> ptx.Half:
    return "f16" if pointer.dtype == types.float16 else "bf16"


def holds_floats(pointer: Pointer) -> bool:
    return pointer.dtype not in (types.int32, types.int64, types.boolean)


@inline
def load_exactly(pointer: Pointer, offset: Index, count: int) -> Vector:
    """As `load`, except that integers and bools come as int64."""
    if holds_floats(pointer):
        return load(pointer, offset, count)
    b, at = builder(), pointer + offset
    return Vec([b.sext(b.load((at + i).value), I64) for i in range(count)])


def _store_integers(at: Pointer, x: Vector) -> None:
    """A float is cut towards zero, and an integer wraps. A bool is whether x is not zero."""
    b, element = builder(), at.value.type.pointee
    if at.dtype == types.boolean:
        x = convert(x, BOOL)
    narrow = b.fptosi if x.kind == F32 else b.trunc
    for i, value in enumerate((x if x.kind == F32 else convert(x, I64)).values):
        b.store(narrow(value, element), (at + i).value)


@inline
def store_invalid(pointer: Pointer, offset: Index, count: int) -> None:
    """What a bad id finds: NaN, or an integer that is a bad id in its turn."""
    invalid = convert(NAN, F32) if holds_floats(pointer) else convert(-(1 << 31), I64)
    store(pointer, offset, join([invalid] * count))


@inline
def load(pointer: Pointer, offset: Index, count: int) -> Vector:
    """`count` neighbours as float32. The address must be a multiple of their size (up to 16)."""
    b, at, element = builder(), pointer + offset, pointer.value.type.pointee
    if element == F32:
        return _read(at, F32, count)
    if element == U32:
        return each(lambda value: b.sitofp(value, F32), _read(at, U32, count))
    if not holds_floats(pointer):
        return convert(load_exactly(pointer, offset, count), F32)
    if count == 1:
        return ptx.unpack(Vec([b.zext(b.load(at.value), U32)]), _half_of(at))[0]
    return ptx.unpack(_read(at, U32, count // 2), _half_of(at))


@inline
def store(pointer: Pointer, offset: Index, x: Vector) -> None:
    b, at, element = builder(), pointer + offset, pointer.value.type.pointee
    if not holds_floats(pointer):
        _store_integers(at, *unify(x))
        return
    x = convert(x, F32)
    if element == F32:
        _write(at, x)
    elif len(x) == 1:
        b.store(b.trunc(ptx.pack(join([x, x]), _half_of(at)).values[0], element), at.value)
    else:
        _write(at, ptx.pack(x, _half_of(at)))


# ---- Mathematics ----


def library(name: str) -> Callable[..., Vector]:
    """A correctly ranged float32 function from CUDA's libdevice, such as `tanhf`."""

    def call(*operands: Vector) -> Vector:
        b, signature = builder(), ir.FunctionType(F32, [F32] * len(operands))
        symbol = f"__nv_{name}"
        function = b.module.globals.get(symbol) or ir.Function(b.module, signature, symbol)
        return each(lambda *row: b.call(function, row), *[convert(x, F32) for x in operands])

    return inline(call)


log, sqrt, tanh, maximum = map(library, ["logf", "sqrtf", "tanhf", "fmaxf"])


def maximum_or_nan(a: Vector, b: Vector) -> Vector:
    return where((a > b) | (a != a), a, b)


@inline
def exp(x: Vector) -> Vector:
    return ptx.exp2(x * LOG2_E)


# ---- Reductions. The order of the additions is fixed, so a run repeats bit for bit. ----


def _combiner(kind: str) -> Callable[[Vector, Vector], Vector]:
    """Plain "max" is one instruction, which passes over a NaN. "max_or_nan" keeps it."""
    return {"sum": operator.add, "max": maximum, "max_or_nan": maximum_or_nan}[kind]


@inline
def combine(kind: str, a: Vector, b: Vector) -> Vector:
    return _combiner(kind)(a, b)


@inline
def within_thread(kind: str, x: Vector) -> Vector:
    """The "sum" or "max" of one thread's elements, as a tree, whose branches run side by side."""
    if len(x) == 1:
        return x
    half = len(x) // 2
    return combine(kind, within_thread(kind, x[:half]), within_thread(kind, x[half:]))


@inline
def across_warp(kind: str, x: Vector, nearest: int = 1, span: int = 32) -> Vector:
    """Reduce over lanes that are a multiple of `nearest` apart, in each group of `span` lanes."""
    while nearest < span:
        x = combine(kind, x, ptx.shuffle_xor(x, nearest))
        nearest *= 2
    return x


@inline
def across_block(kind: str, x: Vector, threads: int, nearest: int = 1) -> Vector:
    """The same over a whole block. Needs `block_reduction_bytes` of shared memory."""
    x, warps, lane = across_warp(kind, x, nearest), threads // 32, ptx.thread() & 31
    if warps == 1:
        return x

    def slot(warp: Index) -> SharedAddress:
        return ptx.shared_base() + (warp * nearest + lane % nearest) * (ptx.WORD_BYTES * len(x))

    ptx.barrier()  # the last reduction's readers are done with the slots
    with when(lane < nearest):
        ptx.store_shared(slot(ptx.thread() >> 5), x)
    ptx.barrier()
    if nearest == 1 and warps > 4:
        return across_warp(kind, ptx.load_shared(slot(lane % warps), "f", len(x)), 1, warps)
    shares = [ptx.load_shared(slot(warp), "f", len(x)) for warp in range(warps)]
    return functools.reduce(_combiner(kind), shares)


def block_reduction_bytes(threads: int, values: int, nearest: int = 1) -> int:
    return threads // 32 * nearest * values * ptx.WORD_BYTES
