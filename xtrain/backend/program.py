"""A formula as data: a `Program` is a list of steps, each an operation on earlier steps' values.

Fusion builds programs out of whole ops, such as GELU, and adds the steps of their gradients.
`trace` makes one out of any NumPy formula, by calling it on symbols. A program is itself such a
formula, so tracing it *lowers* it: each op is replaced by the NumPy functions that it calls.

NumPy runs a program by calling it. `compiled/source.py` and `cuda/formulas.py` render a lowered
one as a kernel. Programs are hashable, so whatever is derived from one is derived only once.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xtrain.backend import formulas
from xtrain.backend.types import (
    Array,
    Mask,
    Shape,
    Value,
    bfloat16,
    float16,
    float32,
    float64,
    is_float,
)  # fmt: skip

Formula = Callable[..., Value]
_GELU = (formulas.gelu, formulas.gelu_and_slope, formulas.gelu_backward)


class Operation(NamedTuple):
    name: str
    function: Formula
    gradients: tuple[Formula | None, ...] = ()  # for each operand, as in `ops.arithmetic.Rule`
    along_rows: bool = False  # whether it reads other columns than the one that it computes
    sizes: Shape = ()  # column numbers or widths, which `function` takes by this keyword


INPUT = Operation("input", lambda: None)  # its value is an argument of the program


class Step(NamedTuple):
    operation: Operation
    operands: tuple[int, ...] = ()  # the numbers of earlier steps
    width: int = 1  # of the value's last axis. Only differentiation needs it, so `trace` omits it


class Steps(list[Step]):
    """A program that is being built."""

    def add(self, operation: Operation, operands: Iterable[int] = (), width: int = 1) -> int:
        """Append a step, and return its number."""
        self.append(Step(operation, tuple(operands), width))
        return len(self) - 1


class Program:
    """With `takes_out`, the caller promises that its results' arrays are none of its inputs'."""

    def __init__(self, steps: Iterable[Step], results: Iterable[int], takes_out: bool = False):
        self.steps = tuple(steps)
        self.results = tuple(results)
        self.takes_out = takes_out
        self._hash = hash((self.steps, self.results))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program) or self.takes_out != other.takes_out:
            return False
        return self.steps == other.steps and self.results == other.results

    @functools.cached_property
    def inputs(self) -> list[int]:
        """The steps that take the arguments, in order."""
        return [n for n, step in enumerate(self.steps) if step.operation is INPUT]

    @functools.cached_property
    def along_rows(self) -> bool:
        return any(step.operation.along_rows for step in self.steps)

    def uses(self, function: Formula) -> bool:
        return any(step.operation.function is function for step in self.steps)

    def __call__(self, *args: Value, out: Sequence[np.ndarray] = ()) -> tuple[Value, ...]:
        """The interpreter. It may compute a result right in its array of `out`, to save a copy."""
        values = dict(zip(self.inputs, args, strict=True))
        targets = {n: y for n, y in zip(self.results, out, strict=False) if y.dtype == float32}
        value_of = values.__getitem__
        for n, function, operands, dead in self._schedule:
            if n in targets and isinstance(function, np.ufunc):
                values[n] = function(*map(value_of, operands), out=targets[n])
            else:
                values[n] = function(*map(value_of, operands))
            for m in dead:  # a temporary that is freed at once leaves the next one a warm cache
                del values[m]
        return tuple(map(value_of, self.results))

    @functools.cached_property
    def _schedule(self) -> list[tuple[int, Formula, tuple[int, ...], set[int]]]:
        """Each step's number, function and operands, and the values that nothing reads after it."""
        last_reader = {m: n for n, step in enumerate(self.steps) for m in step.operands}
        schedule = []
        for n, (operation, operands, _) in enumerate(self.steps):
            if operation is not INPUT:
                function = operation.function
                if operation.sizes:
                    function = functools.partial(function, sizes=operation.sizes)
                dead = {m for m in operands if last_reader[m] == n and m not in self.results}
                schedule.append((n, function, operands, dead))
        return schedule


@functools.lru_cache(1024)
def prune(
    program: Program, results: tuple[int, ...], known: frozenset[int], takes_out: bool = False
) -> tuple[Program, list[int]]:
    """The shortest program that computes these steps' values, given those of the `known` steps.

    Also returns which of the known steps it takes as its inputs.
    """
    needed = set(results)
    for n in reversed(range(len(program.steps))):
        if n in needed and n not in known:
            needed.update(program.steps[n].operands)
    steps = Steps()
    renumbered: dict[int, int] = {}
    for n in sorted(needed):
        operation, operands, width = program.steps[n]
        if n in known:
            operation, operands = INPUT, ()
        renumbered[n] = steps.add(operation, [renumbered[m] for m in operands], width)
    return Program(steps, [renumbered[n] for n in results], takes_out), sorted(needed & known)


def is_exact(formula: Formula, args: Sequence[Any], outs: Sequence[Array]) -> bool:
    """Whether a formula is computed in int64 and bool, since no operand and no result is a float.

    Fusion's programs hold only ops on floats, whatever their inputs were cast from.
    """
    if is_float(outs[0].dtype) or isinstance(formula, Program):
        return False
    dtypes = [x.dtype if hasattr(x, "dtype") else np.dtype(type(x)) for x in [*args, *outs]]
    return not any(map(is_float, dtypes))


# ---- Tracing ----


class Trace(NamedTuple):
    """A lowered program, whose inputs are `arrays` and then `constants`. Since the constants are
    inputs, one kernel serves whatever values they have."""

    program: Program
    arrays: list[Array]  # or dropout masks
    constants: tuple[float, ...]


def trace(formula: Formula, args: Sequence[Any], array_type: type, exact: bool = False) -> Trace:
    """Record what a formula does with its arrays and dropout masks. Other `args` are numbers.

    The constants become floats, except that the integers of an `exact` formula stay as they are.
    """
    is_symbolic = tuple([isinstance(x, (array_type, Mask)) for x in args])
    arrays = [x for x, symbolic in zip(args, is_symbolic, strict=True) if symbolic]
    if all(is_symbolic) and _is_pure(formula):
        program, constants = _record_once(formula, len(args))
    else:
        program, constants = _Recorder(exact).record(formula, args, is_symbolic)
    return Trace(program, arrays, constants)


def _is_pure(formula: Formula) -> bool:
    """Any other function may read a number that has changed since it was last traced."""
    return isinstance(formula, (Program, np.ufunc)) or formula in _GELU


@functools.lru_cache(1024)
def _record_once(formula: Formula, count: int) -> tuple[Program, tuple[float, ...]]:
    return _Recorder().record(formula, [None] * count, [True] * count)


class _Recorder:
    def __init__(self, exact: bool = False) -> None:
        self.exact = exact
        self.steps = Steps()
        self.constants: list[float] = []

    def record(
        self, formula: Formula, args: Sequence[Any], is_symbolic: Sequence[bool]
    ) -> tuple[Program, tuple[float, ...]]:
        pairs = zip(args, is_symbolic, strict=True)
        symbols = [Symbol(self, self.steps.add(INPUT)) if symbolic else x for x, symbolic in pairs]
        returned = formula(*symbols)
        if not isinstance(returned, tuple):
            returned = (returned,)
        results = [self.number_of(x) for x in returned]
        return Program(self.steps, results), tuple(self.constants)

    def number_of(self, value: Value) -> int:
        if isinstance(value, Symbol):
            return value.number
        if not isinstance(value, float) and np.ndim(value):
            raise TypeError("a formula on the GPU was given an array that is on the CPU")
        stays_whole = self.exact and not is_float(np.asarray(value).dtype)
        self.constants.append(int(value) if stays_whole else float(value))
        return self.steps.add(INPUT)

    def call(self, function: Formula, operands: Sequence[Value], sizes: Shape = ()) -> "Symbol":
        if function is np.power and isinstance(operands[1], int | float) and operands[1] == 2:
            function, operands = np.square, operands[:1]
        numbers = [self.number_of(x) for x in operands]
        return Symbol(self, self.steps.add(primitive(function, sizes), numbers))


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array. NumPy hands every operator and function on it to these two methods."""

    def __init__(self, recorder: _Recorder, number: int) -> None:
        self.recorder = recorder
        self.number = number

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Value, out: Any = ()) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        result = self.recorder.call(function, operands)
        for target in out:  # as in `x += y`
            target.number = result.number
        return result

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return self.recorder.call(function, operands)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on an array's values; use np.where")


@functools.lru_cache(1024)
def primitive(function: Formula, sizes: Shape = ()) -> Operation:
    """An operation that is not lowered any further. The backends know it by its name."""
    along_rows = function in (row_sum, columns, join, dropout_factors)
    return Operation(function.__name__, function, (), along_rows, sizes)


# ---- The primitives that NumPy lacks. Those along rows need `backend.rowwise` ----


def _traceable(function: Formula) -> Formula:
    """On symbols the function records a step, as NumPy's own do."""

    @functools.wraps(function)
    def call(*operands: Value, **sizes: Shape) -> Value:
        for x in operands:
            if isinstance(x, Symbol):
                return x.recorder.call(call, operands, **sizes)
        return function(*operands, **sizes)

    return call


@_traceable
def round_to_bf16(x: Value) -> Value:
    return x.astype(bfloat16).astype(float32)


@_traceable
def round_to_fp16(x: Value) -> Value:
    return x.astype(float16).astype(float32)


# artanh(erf(x)) / x is nearly a polynomial in x². These are its coefficients, highest power first,
# fitted for the least relative error of erf, which is 1e-7. From 4 on, erf is 1 in float32.
_ERF = (
    1.418962795e-07, -5.669065717e-06, 8.764004812e-05, -6.197898948e-04, -1.918267564e-04,
    0.1027690548, 1.128379274,
)  # fmt: skip


def erf(x: Value) -> Value:
    """The error function. It is made of other primitives, so every backend has it."""
    if getattr(x, "dtype", float32) == float64:
        return np.vectorize(math.erf, otypes=[float64])(x)
    x = np.minimum(np.maximum(x, -4.0), 4.0)
    square = x * x
    return np.tanh(x * functools.reduce(lambda total, c: total * square + c, _ERF))


@_traceable
def row_sum(x: Value, factors: Value = None) -> Value:
    """The sum of each row of x, or of x * factors, as a row of width 1."""
    if factors is None:
        return np.einsum("...i->...", x)[..., None]  # on short rows, much faster than sum()
    return np.vecdot(x, factors)[..., None]


@_traceable
def columns(x: Value, *, sizes: Shape) -> Value:
    start, stop = sizes
    return x[..., start:stop]


@_traceable
def join(*parts: Value, sizes: Shape) -> Value:
    """The parts side by side, each broadcast to its width in `sizes`."""
    rows = np.broadcast_shapes(*(np.shape(x)[:-1] for x in parts))
    dtype = np.result_type(*parts)
    widened = [
        np.broadcast_to(np.asarray(x, dtype), (*rows, width))
        for x, width in zip(parts, sizes, strict=True)
    ]
    return widened[0] if len(widened) == 1 else np.concatenate(widened, -1)


@_traceable
def dropout_factors(mask: Value, *, sizes: Shape) -> Value:
    """What dropout multiplies rows of this width by: 0, or the mask's scale."""
    (width,) = sizes
    return mask.factors(width)


# ---- How a kernel goes through its arrays ----


class Segments(NamedTuple):
    """A kernel cuts rows into segments of one width, and works on the same columns of them all at
    once. So to split a row or to join rows is only to give segments new names."""

    width: int
    most: int  # how many of them the widest row has

    @classmethod
    def of(cls, steps: Iterable[Step], widths: Iterable[int]) -> "Segments":
        """The widest segments that no step cuts through, given the widths of the arrays."""
        widths = list(widths)
        cuts: list[int] = []
        for step in steps:
            if sizes := step.operation.sizes:
                if step.operation.function is not dropout_factors:
                    cuts += sizes
                if step.operation.function is not columns:
                    widths.append(sum(sizes))
        # A value of width 1, such as a row's mean, is broadcast, and so is never cut.
        width = math.gcd(*cuts, *[n for n in widths if n > 1]) or 1
        return cls(width, max(widths) // width)


def merge_axes(shape: Shape, operands: Sequence[Array]) -> tuple[list[int], list[list[int]]]:
    """Join the axes that every operand walks as one, since each axis costs a kernel a division.

    Returns the sizes of the axes that are left, and each operand's strides along them.
    """
    sizes: list[int] = []
    by_axis: list[list[int]] = []  # every operand's stride
    broadcast = [_broadcast_strides(x, shape) for x in operands]
    for size, *strides in zip(shape, *broadcast, strict=True):
        if sizes and by_axis[-1] == [stride * size for stride in strides]:
            sizes[-1] *= size
            by_axis[-1] = strides
        elif size != 1:
            sizes.append(size)
            by_axis.append(strides)
    if not sizes:
        return [1], [[0] for _ in operands]
    return sizes, [list(strides) for strides in zip(*by_axis, strict=True)]


def _broadcast_strides(x: Array, shape: Shape) -> list[int]:
    missing = len(shape) - len(x.shape)
    if missing < 0 or any(n not in (1, m) for n, m in zip(x.shape, shape[missing:], strict=True)):
        raise ValueError(f"cannot broadcast shape {x.shape} to {shape}")
    return [0] * missing + [0 if n == 1 else s for n, s in zip(x.shape, x.strides, strict=True)]
