"""`Vec`, a few numbers held in one thread's registers, and `@inline`, which builds helpers on it.

A fast kernel works on several numbers per thread, and they stay in registers only if every index
into them is known at compile time. So a `Vec` is a compile-time list: `a * b + 1.0` on two Vecs of
eight emits eight multiply-adds. Plain numbers adopt the Vec's type, so a Python float cannot turn
the arithmetic into float64, which would be several times slower.

An `@inline` function is ordinary Python that runs *while a kernel compiles*. Its loops unroll, its
`if`s choose what code to emit, and its Vec arithmetic becomes instructions of the calling kernel.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import lower_constant
from numba.cuda.datamodel.models import OpaqueModel
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import lower_builtin, models, register_model, typeof_impl
from numba.cuda.target import CUDATargetContext
from numba.cuda.typing.templates import AbstractTemplate, Signature, infer_global

BOOL, U32, I64, F32 = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType()
_RANK = [BOOL, I64, U32, F32]  # mixed operands take the later type
_builders: list[ir.IRBuilder] = []


def builder() -> ir.IRBuilder:
    """Where the kernel being compiled receives its next instruction."""
    return _builders[-1]


class Vec:
    """Registers of one type: float32, uint32 (wrapping), bool, or int64 for array offsets."""

    def __init__(self, values: Sequence[ir.Value]) -> None:
        self.values = list(values)
        self.kind = self.values[0].type

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int | slice) -> Vec:
        return Vec(self.values[index] if isinstance(index, slice) else [self.values[index]])

    def __iter__(self) -> Iterator[Vec]:
        return (Vec([value]) for value in self.values)


class Pointer:
    """An address in global memory. Adding to it moves by elements, as in C."""

    def __init__(self, value: ir.Value, dtype: types.Type = None) -> None:
        self.value, self.dtype = value, dtype  # numba's, since to LLVM all 16 bits are alike

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(builder().gep(self.value, convert(offset, I64).values), self.dtype)

    if TYPE_CHECKING:  # in a kernel's own body, numba also lets a pointer be indexed

        def __getitem__(self, index: Index) -> Any: ...
        def __setitem__(self, index: Index, value: Any) -> None: ...


# Names for signatures. A type checker cannot follow a Vec's operators, which are attached below.
Vector: TypeAlias = Any  # a Vec; as an operand, often also a Python number
Index: TypeAlias = Any  # a position or a size, in elements: an integer, or a Vec of them
Condition: TypeAlias = Any  # a bool, or a Vec of them
SharedAddress: TypeAlias = Any  # a place in shared memory, in bytes: a Vec of one uint32


def join(parts: Iterable[Vector]) -> Vector:
    return Vec([value for part in parts for value in part.values])


def convert(x: Vector, kind: ir.Type) -> Vector:
    """A Vec or a Python number, as a Vec of the given type."""
    if not isinstance(x, Vec):
        return Vec([ir.Constant(kind, float(x) if kind == F32 else int(x))])
    b = builder()
    if x.kind == kind:
        return x
    if kind == BOOL:
        return x != 0
    if kind == F32:
        change = b.sitofp if x.kind == I64 else b.uitofp
    else:
        change = b.trunc if x.kind == I64 else b.zext
    return Vec([change(value, kind) for value in x.values])


def each(emit: Callable[..., ir.Value], *operands: Vec) -> Vector:
    """Emit one instruction per element. A Vec of one stands for every element."""
    count = max(map(len, operands))
    columns = [x.values * count if len(x) == 1 else x.values for x in operands]
    return Vec([emit(*row) for row in zip(*columns, strict=True)])


def _kind_of(x: Vector) -> ir.Type:
    if isinstance(x, Vec):
        return x.kind
    return F32 if type(x) is float else I64


def unify(*operands: Vector) -> list[Vec]:
    """The operands, all converted to the type that ranks highest among them."""
    kind = max(map(_kind_of, operands), key=_RANK.index)
    return [convert(x, kind) for x in operands]


@contextlib.contextmanager
def when(condition: Condition) -> Iterator[None]:
    """Inside `@inline`, a branch taken at run time. Vecs made in it do not outlive it."""
    with contextlib.nullcontext() if condition is True else builder().if_then(condition.values[0]):
        yield


# ---- Crossing between numba's typed values and the wrappers above ----


class _VecType(types.Type):
    def __init__(self, kind: ir.Type, count: int) -> None:
        self.layout = ir.ArrayType(kind, count)
        super().__init__(name=f"Vec({kind}, {count})")


@register_model(_VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vec_type: _VecType) -> None:
        super().__init__(manager, vec_type, vec_type.layout)


class Fixed:
    """The base of Python objects that a kernel may hand to `@inline` helpers, like numbers."""


class _FixedType(types.Dummy):
    def __init__(self, value: Fixed) -> None:
        self.value = value
        super().__init__(name=repr(value))


register_model(_FixedType)(OpaqueModel)
typeof_impl.register(Fixed)(lambda value, context: _FixedType(value))
lower_constant(_FixedType)(lambda context, *_: context.get_dummy_value())


def _wrap(context: CUDATargetContext, numba_type: types.Type, value: ir.Value) -> Any:
    b = builder()
    if isinstance(numba_type, _FixedType):
        return numba_type.value
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    if isinstance(numba_type, types.NoneType):
        return None
    if isinstance(numba_type, types.CPointer):
        return Pointer(value, numba_type.dtype)
    if isinstance(numba_type, _VecType):
        return Vec(cgutils.unpack_tuple(b, value))
    if isinstance(numba_type, types.BaseTuple):
        parts = cgutils.unpack_tuple(b, value, len(numba_type))
        return tuple(_wrap(context, *pair) for pair in zip(numba_type, parts, strict=True))
    if isinstance(numba_type, types.Boolean):
        return Vec([value])
    wanted = types.float32 if isinstance(numba_type, types.Float) else types.int64
    return Vec([context.cast(b, value, numba_type, wanted)])


def _type_of(result: Vec | Pointer | None) -> types.Type:
    if result is None:
        return types.none
    if isinstance(result, Pointer):
        return types.CPointer(result.dtype)
    if len(result) == 1 and result.kind in (BOOL, I64):  # plain, so `if` and `range` accept them
        return types.boolean if result.kind == BOOL else types.int64
    return _VecType(result.kind, len(result))


def _emit(
    function: Callable[..., Any],
    context: CUDATargetContext,
    into: ir.IRBuilder,
    arg_types: Sequence[types.Type],
    args: Sequence[ir.Value],
) -> Any:
    _builders.append(into)
    try:
        return function(*[_wrap(context, *pair) for pair in zip(arg_types, args, strict=True)])
    finally:
        _builders.pop()


def _teach_numba(
    name: Callable[..., Any],
    function: Callable[..., Any],
    accepts: Callable[..., bool],
    *patterns: Sequence[object],
) -> None:
    """Make calls of `name` in a kernel emit `function`."""

    @functools.cache
    def result_type(arg_types: tuple[types.Type, ...]) -> types.Type:
        # numba wants the type before the code, so emit once into a function that is thrown away.
        context = cuda_target.target_context
        layouts = [context.get_value_type(t) for t in arg_types]
        draft = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), layouts), "draft")
        into = ir.IRBuilder(draft.append_basic_block())
        return _type_of(_emit(function, context, into, arg_types, draft.args))

    class Template(AbstractTemplate):
        key = name
        prefer_literal = True

        def generic(self, args: Sequence[types.Type], keywords: dict) -> Signature | None:
            return result_type(tuple(args))(*args) if accepts(*args) and not keywords else None

    def lower(
        context: CUDATargetContext,
        into: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        result = _emit(function, context, into, signature.args, args)
        if isinstance(signature.return_type, _VecType):
            return cgutils.pack_array(into, result.values)
        if isinstance(result, Pointer):
            return result.value
        return context.get_dummy_value() if result is None else result.values[0]

    infer_global(name, types.Function(Template))
    for pattern in patterns:
        lower_builtin(name, *pattern)(lower)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `function`, with positional arguments. Constants arrive as Python values."""
    _teach_numba(function, function, lambda *args: True, [types.VarArg(types.Any)])
    return function


# For a helper that must loop or branch at run time, which an `@inline` function cannot.
device_function = cuda.jit(device=True, forceinline=True)


def _operator(name: str, floats: str | None, integers: str | None) -> None:
    def apply(left: Vector, right: Vector) -> Vec:
        b, (x, y) = builder(), unify(left, right)
        how = floats if x.kind == F32 else integers
        if how is None:
            raise TypeError(f"a Vec of {x.kind} has no operator {name}")
        if how.isidentifier():
            return each(getattr(b, how), x, y)
        if x.kind == F32:  # NaN is unequal to everything, and neither smaller nor larger
            compare = b.fcmp_unordered if how == "!=" else b.fcmp_ordered
        else:
            compare = b.icmp_signed if x.kind == I64 else b.icmp_unsigned
        return each(functools.partial(compare, how), x, y)

    def accepts(*args: types.Type) -> bool:
        return any(isinstance(arg, _VecType) for arg in args)

    setattr(Vec, f"__{name}__", apply)
    setattr(Vec, f"__r{name}__", lambda right, left: apply(left, right))
    for spelling in (f"__{name}__", f"__i{name}__"):
        if hasattr(operator, spelling):
            patterns = [_VecType, _VecType], [_VecType, types.Any], [types.Any, _VecType]
            _teach_numba(getattr(operator, spelling), apply, accepts, *patterns)


for _row in [
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", None),
    ("floordiv", None, "udiv"),
    ("mod", None, "urem"),
    ("and", None, "and_"),
    ("or", None, "or_"),
    ("xor", None, "xor"),
    ("lshift", None, "shl"),
    ("rshift", None, "lshr"),
]:
    _operator(*_row)
for _name, _sign in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():
    _operator(_name, _sign, _sign)
