"""Inline PTX, each line under a name, so that kernels read as their algorithms.

Shared memory is addressed in bytes, from `shared_base()`. A kernel says how much it needs with
`@kernel(shared_bytes=...)`.

Compute capability 7.5, which is Turing, lacks a few of the instructions. There the same names
stand for what it has instead.
"""

from typing import TypeAlias

from llvmlite import ir

from xtrain_kernels.compiler import compiling_for
from xtrain_kernels.registers import (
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
    inline,
    join,
)

Half: TypeAlias = str  # a type of 16 bits, as PTX names it: "bf16" or "f16"

WORD_BYTES = 4  # a register holds one word: a float32, a uint32 or two numbers of 16 bits
_TYPES = {"f": F32, "r": U32, "l": I64}
_LETTERS = {kind: letter for letter, kind in _TYPES.items()}


def asm(
    text: str, outputs: str, *inputs: Vector | Pointer, ordered: bool = False, tied: Vector = None
) -> Vector:
    """Emit PTX whose operands $0, $1, ... are the outputs and then the inputs.

    `ordered` pins it in place among memory accesses. `tied` gives the outputs' starting values.
    """
    b = builder()
    values: list[ir.Value] = []
    for x in inputs:
        values += [b.ptrtoint(x.value, I64)] if isinstance(x, Pointer) else x.values
    constraints = [f"={letter}" for letter in outputs] + [_LETTERS[v.type] for v in values]
    if tied is not None:
        values += tied.values
        constraints += map(str, range(len(outputs)))
    kinds = [_TYPES[letter] for letter in outputs]
    if ordered:
        constraints.append("~{memory}")
    signature = ir.FunctionType(_result_type(kinds), [value.type for value in values])
    code = ir.InlineAsm(signature, text, ",".join(constraints), ordered)
    call = b.call(code, values, attrs=("convergent",) if ordered else ())
    if len(kinds) > 1:
        return Vec([b.extract_value(call, i) for i in range(len(kinds))])
    return Vec([call]) if kinds else None


def _result_type(kinds: list[ir.Type]) -> ir.Type:
    if len(kinds) > 1:
        return ir.LiteralStructType(kinds)
    return kinds[0] if kinds else ir.VoidType()


def operand_list(first: int, count: int) -> str:
    """A vector operand, such as {$4, $5, $6, $7}."""
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def _is_turing() -> bool:
    return compiling_for.get() < (8, 0)


def _call(name: str, result: ir.Type) -> ir.Value:
    module = builder().module
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, []), name)
    return builder().call(function, [])


@inline
def thread() -> Index:
    """threadIdx.x as a uint32 Vec, which keeps the arithmetic on it in 32 bits."""
    return Vec([_call("llvm.nvvm.read.ptx.sreg.tid.x", U32)])


@inline
def barrier() -> None:
    _call("llvm.nvvm.barrier0", ir.VoidType())


# ---- Numbers ----


@inline
def reinterpret(x: Vector) -> Vector:
    """float32 bits as uint32, or the other way."""
    return Vec([builder().bitcast(value, U32 if x.kind == F32 else F32) for value in x.values])


@inline
def pack(x: Vector, half: Half) -> Vector:
    """Round to 16 bits, two to a word, the first in the low half. Turing has no bfloat16."""
    text = f"cvt.rn.{half}x2.f32 $0, $2, $1;"
    if _is_turing():
        each = f"cvt.rn.{half}.f32 low, $1; cvt.rn.{half}.f32 high, $2;"
        text = f"{{ .reg .b16 low, high; {each} mov.b32 $0, {{low, high}}; }}"
    return join(asm(text, "r", x[i : i + 2]) for i in range(0, len(x), 2))


@inline
def unpack(words: Vector, half: Half) -> Vector:
    if half == "bf16":
        return unpack_bf16(words)
    each = "cvt.f32.f16 $0, low; cvt.f32.f16 $1, high;"
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {each} }}"
    return join(asm(text, "ff", word) for word in words)


@inline
def pack_bf16(x: Vector) -> Vector:
    return pack(x, "bf16")


@inline
def unpack_bf16(words: Vector) -> Vector:
    """A bfloat16 is the top half of a float32, so widening is a shift or a mask."""
    return reinterpret(join(half for word in words for half in (word << 16, word & 0xFFFF0000)))


@inline
def exp2(x: Vector) -> Vector:
    """One instruction, good to two units in the last place."""
    return join(asm("ex2.approx.ftz.f32 $0, $1;", "f", value) for value in x)


@inline
def fast_tanh(x: Vector) -> Vector:
    """One instruction, good to 11 bits: no worse than rounding the result to either half."""
    return join(asm("tanh.approx.f32 $0, $1;", "f", value) for value in x)


@inline
def fast_divide(a: Vector, b: Vector) -> Vector:
    return a * join(asm("rcp.approx.ftz.f32 $0, $1;", "f", value) for value in convert(b, F32))


@inline
def fast_sqrt(x: Vector) -> Vector:
    return join(asm("sqrt.approx.ftz.f32 $0, $1;", "f", value) for value in convert(x, F32))


# ---- Between the threads of a warp ----


@inline
def shuffle_xor(x: Vector, distance: int) -> Vector:
    """Each lane receives the float32 values of lane `its own ^ distance`."""
    text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    return join(asm(text, "f", value, ordered=True) for value in x)


@inline
def ballot(condition: Condition) -> Index:
    """An integer whose bit i is lane i's condition."""
    text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    return convert(asm(text, "r", convert(condition, U32), ordered=True), I64)


@inline
def count_bits(bits: Index) -> Index:
    return convert(asm("popc.b32 $0, $1;", "r", convert(bits, U32)), I64)


# ---- Global memory ----


@inline
def load_or_zeros(pointer: Pointer, offset: Index, valid: Condition) -> Vector:
    """Four aligned float32, or zeros where not `valid`. The L2 cache fetches their whole line."""
    zeros = " ".join(f"mov.b32 ${i}, 0;" for i in range(4))
    load = f"@p ld.global.L2::128B.v4.f32 {operand_list(0, 4)}, [$4];"
    text = f"{{ .reg .pred p; setp.ne.u32 p, $5, 0; {zeros} {load} }}"
    return asm(text, "ffff", pointer + offset, convert(valid, U32), ordered=True)


@inline
def take_ticket(count: Index) -> Index:
    """0, 1, 2, ... across the grid. Take exactly `count`, and the next launch starts from 0 too."""
    module = builder().module
    if (counter := module.globals.get("tickets")) is None:
        counter = ir.GlobalVariable(module, U32, "tickets", 1)
        counter.initializer = U32(0)
    text, last = "atom.global.inc.u32 $0, [$1], $2;", convert(count - 1, U32)
    return convert(asm(text, "r", Pointer(counter), last, ordered=True), I64)


# ---- Shared memory ----


@inline
def shared_base() -> SharedAddress:
    module = builder().module
    if (memory := module.globals.get("shared_memory")) is None:
        memory = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), "shared_memory", 3)
        memory.linkage, memory.align = "external", 1024
    return Vec([builder().ptrtoint(memory, U32)])


@inline
def load_shared(address: SharedAddress, letter: str, count: int) -> Vector:
    """`count` words, as float32 ("f") or uint32 ("r"), up to 16 aligned bytes at a time."""
    size = min(count, 4)
    shape, targets = (f".v{size}", operand_list(0, size)) if size > 1 else ("", "$0")
    text = f"ld.shared{shape}.b32 {targets}, [${size}];"
    steps = range(0, count, size)
    return join(asm(text, letter * size, address + WORD_BYTES * i, ordered=True) for i in steps)


@inline
def store_shared(address: SharedAddress, x: Vector) -> None:
    size = min(len(x), 4)
    shape, sources = (f".v{size}", operand_list(1, size)) if size > 1 else ("", "$1")
    text = f"st.shared{shape}.b32 [$0], {sources};"
    for i in range(0, len(x), size):
        asm(text, "", address + WORD_BYTES * i, x[i : i + size], ordered=True)


@inline
def copy_async(address: SharedAddress, pointer: Pointer, offset: Index, valid: Condition) -> None:
    """Start copying 16 bytes to shared memory, past the registers; zeros where not `valid`.

    Turing copies through the registers, and so has nothing to wait for afterwards.
    """
    if _is_turing():
        store_shared(address, load_or_zeros(pointer, offset, valid))
        return
    text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
    asm(text, "", address, pointer + offset, convert(valid, U32) * 16, ordered=True)


@inline
def commit_copies() -> None:
    if not _is_turing():
        asm("cp.async.commit_group;", "", ordered=True)


@inline
def await_copies(pending: int) -> None:
    """Wait until at most `pending` of this thread's committed groups are still under way."""
    if not _is_turing():
        asm(f"cp.async.wait_group {pending};", "", ordered=True)


# ---- Tensor cores, one warp at a time ----


@inline
def load_matrices(address: SharedAddress, transpose: bool) -> Vector:
    """Four 8 x 8 16-bit matrices, laid out for `mma`. Lane i gives the address of row i of 32."""
    suffix = ".trans" if transpose else ""
    text = f"ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 {operand_list(0, 4)}, [$4];"
    return asm(text, "rrrr", address, ordered=True)


@inline
def mma(c: Vector, a: Vector, b: Vector, half: Half = "bf16") -> Vector:
    """c (16 x 8, float32) + a (16 x 16) @ b (16 x 8), each spread over the warp's registers."""
    if _is_turing() and len(b) == 2:  # it takes 8 of the depth at a time
        return mma(mma(c, a[:2], b[0], half), a[2:], b[1], half)
    left, right = operand_list(4, len(a)), operand_list(4 + len(a), len(b))
    operands = f"{operand_list(0, 4)}, {left}, {right}, {operand_list(4 + len(a) + len(b), 4)}"
    text = f"mma.sync.aligned.m16n8k{8 * len(b)}.row.col.f32.{half}.{half}.f32 {operands};"
    return asm(text, "ffff", a, b, c, ordered=True)


# ---- Hopper. `ptx_hopper.py` has the rest ----


def publish_to_tensor_cores() -> None:
    """They and TMA read shared memory by a path that no barrier orders."""
    asm("fence.proxy.async.shared::cta;", "", ordered=True)
