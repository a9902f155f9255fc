"""Elementwise ops. Operands broadcast as in NumPy, and either may be a plain number."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.types import Array, float32, int32
from xtrain.tensor import Tensor

Operand = Tensor | float


def as_float(x: Array) -> Array:
    """For the primitives whose result has the type of their input."""
    return backend.cast(x, float32) if x.dtype == int32 else x


class Add(Op):
    def forward(self, a: Array, b: Array) -> Array:
        return backend.elementwise(np.add, a, b)

    def backward(self, grad: Array) -> Any:
        return grad, grad


class Subtract(Op):
    def forward(self, a: Array, b: Array) -> Array:
        return backend.elementwise(np.subtract, a, b)

    def backward(self, grad: Array) -> Any:
        return grad, backend.elementwise(np.negative, grad) if self.needs_grad(1) else None


class Multiply(Op):
    def forward(self, a: Array, b: Array) -> Array:
        self.others = b if self.needs_grad(0) else None, a if self.needs_grad(1) else None
        return backend.elementwise(np.multiply, a, b)

    def backward(self, grad: Array) -> Any:
        return [x if x is None else backend.elementwise(np.multiply, grad, x) for x in self.others]


class Divide(Op):
    def forward(self, a: Array, b: Array) -> Array:
        self.b, self.y = b, backend.elementwise(np.divide, a, b)
        return self.y

    def backward(self, grad: Array) -> Any:
        da = backend.elementwise(np.divide, grad, self.b)
        db = backend.elementwise(lambda da, y: -da * y, da, self.y) if self.needs_grad(1) else None
        return da, db


class Where(Op):
    def forward(self, condition: Array, yes: Array, no: Array) -> Array:
        self.condition = condition
        return backend.elementwise(lambda c, yes, no: np.where(c != 0, yes, no), condition, yes, no)

    def backward(self, grad: Array) -> Any:
        yes = backend.elementwise(lambda c, g: np.where(c != 0, g, 0), self.condition, grad)
        no = backend.elementwise(np.subtract, grad, yes) if self.needs_grad(2) else None
        return None, yes, no


class Pointwise(Op):
    """y = value(x), whose derivative is slope(x)."""

    def forward(self, x: Array, value: Callable[[Any], Any], slope: Callable[[Any], Any]) -> Array:
        self.x, self.slope = x, slope
        return backend.elementwise(value, x)

    def backward(self, grad: Array) -> Array:
        return backend.elementwise(lambda grad, x: grad * self.slope(x), grad, self.x)


def add(a: Operand, b: Operand) -> Tensor:
    return Add.apply(a, b)


def subtract(a: Operand, b: Operand) -> Tensor:
    return Subtract.apply(a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    return Multiply.apply(a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    return Divide.apply(a, b)


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    """`yes` where the condition is not zero, and `no` elsewhere."""
    return Where.apply(condition, yes, no)


def power(x: Tensor, exponent: float) -> Tensor:
    def slope(x: Any) -> Any:
        return exponent * x ** (exponent - 1) if exponent else 0

    return Pointwise.apply(x, lambda x: x**exponent, slope)


def exp(x: Tensor) -> Tensor:
    return Pointwise.apply(x, np.exp, np.exp)


def log(x: Tensor) -> Tensor:
    return Pointwise.apply(x, np.log, lambda x: 1 / x)


def sqrt(x: Tensor) -> Tensor:
    return Pointwise.apply(x, np.sqrt, lambda x: 0.5 / np.sqrt(x))


def tanh(x: Tensor) -> Tensor:
    return Pointwise.apply(x, np.tanh, lambda x: 1 - np.tanh(x) ** 2)


def relu(x: Tensor) -> Tensor:
    return Pointwise.apply(x, lambda x: np.maximum(x, 0), lambda x: x > 0)


def logistic(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def sigmoid(x: Tensor) -> Tensor:
    return Pointwise.apply(x, logistic, lambda x: logistic(x) * logistic(-x))
