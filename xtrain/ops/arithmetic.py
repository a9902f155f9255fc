"""Pointwise ops. Operands broadcast as in NumPy, and any may be a plain number."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xtrain import backend
from xtrain.autograd import Op, fusable
from xtrain.backend.types import Array, Value, float32, int32
from xtrain.tensor import Tensor

Operand = Tensor | float
Formula = Callable[..., Value]


class Rule(NamedTuple):
    """An op as formulas: its value, and for each operand its gradient, or None if it has none.

    The names of a gradient's arguments say what must be saved for it. After `grad` may come the
    operands `a`, `b` and `c` (or `x`, if there is just one), and the result `y`. So
    `lambda grad, b:` saves only the second operand, and `lambda grad, y:` only the result.
    """

    name: str
    value: Formula
    gradients: Sequence[Formula | None]


def same(grad: Value) -> Value:
    """The gradient of an operand whose slope is 1."""
    return grad


ADD = Rule("add", np.add, [same, same])
SUBTRACT = Rule("subtract", np.subtract, [same, lambda grad: -grad])
MULTIPLY = Rule("multiply", np.multiply, [lambda grad, b: grad * b, lambda grad, a: grad * a])
DIVIDE = Rule("divide", np.divide, [lambda grad, b: grad / b, lambda grad, b, y: -grad / b * y])
EXP = Rule("exp", np.exp, [lambda grad, y: grad * y])
LOG = Rule("log", np.log, [lambda grad, x: grad / x])
SQRT = Rule("sqrt", np.sqrt, [lambda grad, y: grad * 0.5 / y])
TANH = Rule("tanh", np.tanh, [lambda grad, y: grad * (1 - y * y)])
RELU = Rule("relu", lambda x: np.maximum(x, 0), [lambda grad, x: np.where(x <= 0, 0, grad)])
SIGMOID = Rule("sigmoid", lambda x: 1 / (1 + np.exp(-x)), [lambda grad, y: grad * y * (1 - y)])
WHERE = Rule(
    "where",
    lambda a, b, c: np.where(a != 0, b, c),
    [None, lambda grad, a: np.where(a != 0, grad, 0), lambda grad, a: np.where(a != 0, 0, grad)],
)

_INDEX_OF = {"x": 0, "a": 0, "b": 1, "c": 2, "y": -1}


def reads(gradient: Formula) -> list[int]:
    """Where in `[*operands, result]` a gradient's arguments after `grad` are found."""
    code = gradient.__code__
    return [_INDEX_OF[name] for name in code.co_varnames[1 : code.co_argcount]]


class Pointwise(Op):
    """Applies a rule."""

    asynchronous = True

    def forward(self, *operands: Array | float, rule: Rule, dtype: np.dtype | None) -> Array:
        y = backend.elementwise(rule.value, *operands, dtype=dtype)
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


@fusable
def pointwise(rule: Rule, *operands: Operand, dtype: np.dtype | None = None) -> Tensor:
    inputs = []
    for x, gradient in zip(operands, rule.gradients, strict=True):
        inputs.append(x.detach() if gradient is None and isinstance(x, Tensor) else x)
    return Pointwise.apply(*inputs, rule=rule, dtype=dtype)


def add(a: Operand, b: Operand) -> Tensor:
    return pointwise(ADD, a, b)


def subtract(a: Operand, b: Operand) -> Tensor:
    return pointwise(SUBTRACT, a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    return pointwise(MULTIPLY, a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    return pointwise(DIVIDE, a, b)


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    """`yes` where the condition is not zero, and `no` elsewhere."""
    return pointwise(WHERE, condition, yes, no)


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
    return backend.cast(x, float32) if x.dtype == int32 else x
