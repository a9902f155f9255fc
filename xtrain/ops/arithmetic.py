"""Pointwise ops. Operands broadcast as in NumPy, and any may be a plain number."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xtrain import backend
from xtrain.autograd import Op, fusable
from xtrain.backend.types import Array, Value, bool_, float32, int64, is_float
from xtrain.tensor import Tensor

Operand = Tensor | float
Formula = Callable[..., Value]


class Rule(NamedTuple):
    """An op as formulas: its value, and for each operand its gradient, or None if it has none.

    The names of a gradient's arguments say what must be saved for it. After `grad` may come the
    operands `a`, `b` and `c` (or `x`, if there is just one), and the result `y`. So
    `lambda grad, b:` saves only the second operand, and `lambda grad, y:` only the result.

    `exact` is the formula for operands that are all integers or bools. Without one, they give
    float32.
    """

    name: str
    value: Formula
    gradients: Sequence[Formula | None]
    exact: Formula | None = None


def same(grad: Value) -> Value:
    """The gradient of an operand whose slope is 1."""
    return grad


def _positive_part(x: Value) -> Value:
    return np.maximum(x, 0)


ADD = Rule("add", np.add, [same, same], np.add)
SUBTRACT = Rule("subtract", np.subtract, [same, lambda grad: -grad], np.subtract)
MULTIPLY = Rule(
    "multiply", np.multiply, [lambda grad, b: grad * b, lambda grad, a: grad * a], np.multiply
)
DIVIDE = Rule("divide", np.divide, [lambda grad, b: grad / b, lambda grad, b, y: -grad / b * y])
EXP = Rule("exp", np.exp, [lambda grad, y: grad * y])
LOG = Rule("log", np.log, [lambda grad, x: grad / x])
SQRT = Rule("sqrt", np.sqrt, [lambda grad, y: grad * 0.5 / y])
TANH = Rule("tanh", np.tanh, [lambda grad, y: grad * (1 - y * y)])
RELU = Rule("relu", _positive_part, [lambda grad, x: np.where(x <= 0, 0, grad)], _positive_part)
SIGMOID = Rule("sigmoid", lambda x: 1 / (1 + np.exp(-x)), [lambda grad, y: grad * y * (1 - y)])
WHERE = Rule(
    "where",
    lambda a, b, c: np.where(a != 0, b, c),
    [None, lambda grad, a: np.where(a != 0, grad, 0), lambda grad, a: np.where(a != 0, 0, grad)],
    lambda a, b, c: np.where(a, b, c),
)

_INDEX_OF = {"x": 0, "a": 0, "b": 1, "c": 2, "y": -1}


def reads(gradient: Formula) -> list[int]:
    """Where in `[*operands, result]` a gradient's arguments after `grad` are found.

    It goes by the names of the lambda's parameters: (grad, b, y) gives [1, -1].
    """
    code = gradient.__code__
    return [_INDEX_OF[name] for name in code.co_varnames[1 : code.co_argcount]]


class Pointwise(Op):
    """Applies a rule."""

    asynchronous = True

    def forward(self, *operands: Array | float, rule: Rule, dtype: np.dtype) -> Array:
        formula = rule.value if is_float(dtype) else rule.exact or rule.value
        y = backend.elementwise(formula, *operands, dtype=dtype)
        values = [*operands, y]
        self.rule, self.saved = rule, {}
        for index, gradient in enumerate(rule.gradients):
            if gradient and self.needs_grad(index):
                self.saved[index] = [values[i] for i in reads(gradient)]
        return y

    def backward(self, grad: Array) -> list[Array]:
        grads: list[Array] = []
        for index, gradient in enumerate(self.rule.gradients):
            if gradient is None or index not in self.saved:
                grads.append(None)
            elif gradient is same:  # no pass over memory is needed
                grads.append(grad)
            else:
                grads.append(backend.elementwise(gradient, grad, *self.saved[index]))
        return grads


def result_type(operands: Sequence[Operand]) -> np.dtype:
    """PyTorch's type promotion: a float wins over an integer, and an integer over a bool.

    Only int32 differs. It gives int64, so that arithmetic on a batch's ids does not overflow.
    """
    if {x.dtype for x in operands if hasattr(x, "dtype")} == {float32}:  # the usual case, quickly
        return float32
    dtypes = [type_of(x) for x in operands]
    if any(map(is_float, dtypes)):
        return backend.result_type([x for x in operands if hasattr(x, "shape")])
    return bool_ if all(dtype == bool_ for dtype in dtypes) else int64


def type_of(x: Operand) -> np.dtype:
    return x.dtype if hasattr(x, "dtype") else np.dtype(type(x))


def type_given_by(rule: Rule, operands: Sequence[Operand]) -> np.dtype:
    dtype = result_type(operands)
    return dtype if rule.exact or is_float(dtype) else float32


def _as_int64(number: int) -> int:
    """As in PyTorch, 64 bits without a sign wrap, so a hash's constants can be written as usual."""
    if not -(2**63) <= number < 2**64:
        raise OverflowError(f"{number} does not fit in 64 bits")
    return number - 2**64 if number >= 2**63 else number


@fusable
def pointwise(rule: Rule, *operands: Operand, dtype: np.dtype | None = None) -> Tensor:
    dtype = dtype or type_given_by(rule, operands)
    if not is_float(dtype) and not is_float(result_type(operands)):
        operands = tuple(_as_int64(int(x)) if _is_whole_number(x) else x for x in operands)
    inputs = []
    for x, gradient in zip(operands, rule.gradients, strict=True):
        inputs.append(x.detach() if gradient is None and isinstance(x, Tensor) else x)
    return Pointwise.apply(*inputs, rule=rule, dtype=dtype)


def _is_whole_number(x: Operand) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def add(a: Operand, b: Operand, *, alpha: Operand | None = None) -> Tensor:
    return pointwise(ADD, a, b if alpha is None else multiply(b, alpha))


def subtract(a: Operand, b: Operand, *, alpha: Operand | None = None) -> Tensor:
    if type_of(a) == bool_ and type_of(b) == bool_:
        raise TypeError("bools cannot be subtracted; use `^`, or `.long()` to count with them")
    return pointwise(SUBTRACT, a, b if alpha is None else multiply(b, alpha))


def negative(x: Tensor) -> Tensor:
    if x.dtype == bool_:
        raise TypeError("a bool has no negative; use `~`, or `.long()` to count with it")
    return x * -1


def multiply(a: Operand, b: Operand) -> Tensor:
    return pointwise(MULTIPLY, a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    return pointwise(DIVIDE, a, b)


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    """`yes` where the condition holds, or is not zero, and `no` elsewhere."""
    dtype = result_type([yes, no])
    if not is_float(dtype) and is_float(type_of(condition)):
        condition = condition != 0  # one float operand would take the integers through float32
    return pointwise(WHERE, condition, yes, no, dtype=dtype)


def unary(rule: Rule) -> Callable[[Tensor], Tensor]:
    return lambda x: pointwise(rule, x)


exp = unary(EXP)
log = unary(LOG)
sqrt = unary(SQRT)
tanh = unary(TANH)
relu = unary(RELU)
sigmoid = unary(SIGMOID)


def as_float(x: Array) -> Array:
    """For the primitives whose result has the type of their input."""
    return x if is_float(x.dtype) else backend.cast(x, float32)
