"""Instructions that compute a register from registers.

Approximate instructions are computed to full precision, and `.ftz` flushes results only.
"""

import functools

import ml_dtypes
import numpy as np

from tests.emulator.ptx_machine import reader, writer
from tests.emulator.ptx_parser import SPECIAL, TYPES, Register

U32, U64, F32, F64, PRED = (TYPES[name] for name in ("u32", "u64", "f32", "f64", "pred"))
CARRY = Register(SPECIAL.index("%carry"), 4)
TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
FP8_PAIRS = {"e4m3x2": ml_dtypes.float8_e4m3fn, "e5m2x2": ml_dtypes.float8_e5m2}
DIRECTED = ("rz", "rm", "rp")
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
COMPARE = {
    **dict.fromkeys(["lt", "lo"], np.less),
    **dict.fromkeys(["le", "ls"], np.less_equal),
    **dict.fromkeys(["gt", "hi"], np.greater),
    **dict.fromkeys(["ge", "hs"], np.greater_equal),
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
}
# An unordered comparison is also true for NaN: it is the negation of the opposite one.
OPPOSITE = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}
OPPOSITE["nan"] = "num"


def fused_multiply_add(a, b, c):
    if a.dtype != F64:
        return (a.astype(F64) * b + c).astype(a.dtype)
    # No wider type holds the product, so recover both rounding errors (Dekker, Knuth).
    a1, b1 = ((x.view(U64) + (1 << 26) >> 27 << 27).view(F64) for x in (a, b))
    a0, b0, product = a - a1, b - b1, a * b
    total = product + c
    part = total - product
    error = a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0
    error = error + ((product - (total - part)) + (c - part))
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def rounded(exact, dtype, mode):
    """Round toward zero (rz), down (rm) or up (rp)."""
    near = exact.astype(dtype)
    wrong = {"rz": abs(near) > abs(exact), "rm": near > exact, "rp": near < exact}[mode]
    toward = dtype.type({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode])
    return np.where(wrong, np.nextafter(near, toward), near)


def widen(x):
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def multiply_high(a, b):
    if a.itemsize < 8:
        return (widen(a) * widen(b) >> 8 * a.itemsize).astype(a.dtype)
    (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    middle = a1 * b0 + ((a0 * b0).view(U64) >> 32).view(a.dtype)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)


def amount(shift, like):
    """NumPy, like PTX, shifts everything out when the amount is at least the width."""
    return np.minimum(shift, 64).astype(like.dtype)


def extract_field(a, position, length):
    spare = np.maximum(8 * a.itemsize, length & 255) - (length & 255)
    field = a >> amount(position & 255, a) << amount(spare, a) >> amount(spare, a)
    return np.where(length & 255, field, 0)


def insert_field(field, base, position, length):
    mask = (1 << amount(length & 255, base)) - 1 << amount(position & 255, base)
    return base & ~mask | field << amount(position & 255, base) & mask


def permute_bytes(a, b, selector):
    pair, result = widen(b) << 32 | a, 0
    for i in range(4):
        nibble = selector >> 4 * i
        byte = pair >> 8 * (nibble & 7) & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * i
    return result.astype(U32)


def look_up(a, b, c, table):
    rows = [(a, ~a)[~i >> 2 & 1] & (b, ~b)[~i >> 1 & 1] & (c, ~c)[~i & 1] for i in range(8)]
    return functools.reduce(np.bitwise_or, [row * (table >> i & 1) for i, row in enumerate(rows)])


def bit_length(a):
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(U32)


def reverse_bits(a):
    return np.packbits(np.unpackbits(a.byteswap().view("u1")), bitorder="little").view(a.dtype)


ANY_TYPE = LOGIC | {"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs}
ANY_TYPE |= {"min": np.fmin, "max": np.fmax, "not": np.invert}
FLOAT = ANY_TYPE | {
    "mul": np.multiply,
    "div": np.divide,
    "fma": fused_multiply_add,
    "mad": fused_multiply_add,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "copysign": lambda sign, a: np.copysign(a, sign),
}
INTEGER = ANY_TYPE | {
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "shl": lambda a, shift: a << amount(shift, a),
    "shr": lambda a, shift: a >> amount(shift, a),
    "bfe": extract_field,
    "bfi": insert_field,
    "prmt": permute_bytes,
    "lop3": look_up,
    "popc": lambda a: np.bitwise_count(a).astype(U32),
    "clz": lambda a: 8 * a.itemsize - bit_length(a),
    "brev": reverse_bits,
}
PRODUCT = {"lo": np.multiply, "hi": multiply_high, "wide": lambda a, b: widen(a) * widen(b)}
FIRST_COUNT = {"shl": 1, "shr": 1, "bfe": 1, "bfi": 2}  # from this source on, they are u32


def apply(op, function, types):
    """The step `destination = function(*sources)`, with the sources read as `types`."""
    write = writer(op.operands[0])
    sources = [reader(x, dtype) for x, dtype in zip(op.operands[1:], types, strict=False)]
    if len(sources) == 2:
        a, b = sources
        return lambda m: write(m, function(a(m), b(m)))
    return lambda m: write(m, function(*[source(m) for source in sources]))


def finished(op, function, dtype):
    """`function`, followed by the instruction's .sat or .ftz."""
    if "sat" in op.modifiers:
        return lambda *xs: np.fmin(np.fmax(function(*xs), 0), 1)
    if "ftz" in op.modifiers and dtype == F32:
        return lambda *xs: (x := function(*xs)) * ~(abs(x) < 2.0**-126)
    return function


def floating(op, dtype):
    function = plain = FLOAT[op.name]
    if "NaN" in op.modifiers:
        function = {"min": np.minimum, "max": np.maximum}[op.name]
    if mode := op.choice(DIRECTED):
        exact = (lambda a, b, c: a * b + c) if plain is fused_multiply_add else plain
        wide = np.longdouble if dtype == F64 else F64

        def function(*xs):
            return rounded(exact(*[x.astype(wide) for x in xs]), dtype, mode)

    return apply(op, finished(op, function, dtype), [dtype] * 3)


def with_carry(op, dtype):
    """add.cc, addc, sub.cc, subc, mad.cc and madc."""
    sources = [reader(x, dtype) for x in op.operands[1:]]
    write, read_carry, write_carry = writer(op.operands[0]), reader(CARRY, U32), writer(CARRY)
    product, bits = PRODUCT[op.choice(PRODUCT, "lo")], f"u{dtype.itemsize}"

    def step(m):
        *a, b = [source(m) for source in sources]
        a, b = (product(*a) if len(a) == 2 else a[0]).view(bits), b.view(bits)
        carry = read_carry(m) if op.name.endswith("c") else 0
        if op.name.startswith("sub"):
            result, carry = a - b - carry, (a < b) | (a - b < carry)
        else:
            result, carry = a + b + carry, (a + b < a) | (a + b + carry < a + b)
        write(m, result)
        if "cc" in op.modifiers:
            write_carry(m, carry)

    return step


def convert_to_fp8(op, dtype):
    """Two at a time. What is too large becomes the largest number, and a NaN stays one."""
    largest = float(ml_dtypes.finfo(dtype).max)

    def bits(x):
        return np.clip(x, -largest, largest).astype(dtype).view("u1").astype("u2")

    return apply(op, lambda high, low: bits(high) << 8 | bits(low), [F32, F32])


def convert(op):
    if pair := op.choice(FP8_PAIRS):
        return convert_to_fp8(op, FP8_PAIRS[pair])
    if "bf16x2" in op.modifiers or "f16x2" in op.modifiers:
        half = TYPES[op.choice(("bf16x2", "f16x2"))[:-2]]
        if "rn" not in op.modifiers:
            raise KeyError(op.modifiers)

        def pack(high, low):
            return widen(high.astype(half).view("u2")) << 16 | low.astype(half).view("u2")

        return apply(op, pack, [F32, F32])
    target, source = op.types
    whole, mode = TO_INTEGER.get(op.choice(TO_INTEGER)), op.choice(DIRECTED)
    saturates = target.kind in "iu" and (whole or "sat" in op.modifiers)

    def function(x):
        x = whole(x) if whole else x
        if saturates:
            x, limits = x.astype(np.longdouble), np.iinfo(target)
            return np.where(x == x, np.clip(x, limits.min, limits.max), 0).astype(target)
        return rounded(x.astype(np.longdouble), target, mode) if mode else x.astype(target)

    return apply(op, function if saturates else finished(op, function, target), [source])


def compare(op, dtype):
    word, combine = op.modifiers[0], LOGIC.get(op.choice(LOGIC))
    test = COMPARE[OPPOSITE.get(word, word)]
    function = (lambda a, b: ~test(a, b)) if word in OPPOSITE else test
    if combine:
        return apply(op, lambda a, b, c: combine(function(a, b), c), [dtype, dtype, PRED])
    return apply(op, function, [dtype, dtype])


def move(op, dtype):
    target, source = op.operands
    if not isinstance(target, list) and not isinstance(source, list):
        return apply(op, lambda a: a, [dtype])
    parts = target if isinstance(target, list) else source
    bits = 8 * dtype.itemsize // len(parts)
    part = TYPES[f"u{bits}"]
    if parts is source:
        write, reads = writer(target), [reader(x, part) for x in parts]
        return lambda m: write(m, sum(r(m).astype(dtype) << bits * i for i, r in enumerate(reads)))
    read, writes = reader(source, dtype), [writer(x) for x in parts]
    return lambda m: [w(m, (read(m) >> bits * i).astype(part)) for i, w in enumerate(writes)]


def funnel_shift(op, low, high, shift):
    shift = np.minimum(shift, 32) if "clamp" in op.modifiers else shift & 31
    return ((widen(high) << 32 | low) >> (32 - shift if "l" in op.modifiers else shift)).astype(U32)


def decode_arithmetic(op):
    """The instruction as a function of the machine. Raises LookupError if it is unknown."""
    if op.name == "cvt":
        return convert(op)
    name, dtype = op.name, op.types[0]
    if name in ("mov", "setp"):
        return (move if name == "mov" else compare)(op, dtype)
    if name == "selp":
        return apply(op, lambda a, b, choose: np.where(choose, a, b), [dtype, dtype, PRED])
    if op.choice(("bf16x2", "f16x2")) or (dtype.kind in "iu" and "sat" in op.modifiers):
        raise KeyError(op.modifiers)
    if dtype.kind not in "iub":
        return floating(op, dtype)
    if "cc" in op.modifiers or name in ("addc", "subc", "madc"):
        return with_carry(op, dtype)
    if name in ("mul", "mad"):
        product = PRODUCT[op.choice(PRODUCT)]
        result = np.dtype(f"{dtype.kind}{dtype.itemsize * (2 if 'wide' in op.modifiers else 1)}")
        function = product if name == "mul" else lambda a, b, c: product(a, b) + c
        return apply(op, function, [dtype, dtype, result])
    if name == "shf":
        return apply(op, functools.partial(funnel_shift, op), [U32] * 3)
    return apply(op, INTEGER[name], [dtype] * FIRST_COUNT.get(name, 4) + [U32, U32])
