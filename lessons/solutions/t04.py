import numpy as np

import xtrain


def unbroadcast(grad, shape):
    grad = grad.sum(tuple(range(grad.ndim - len(shape))))  # the axes that were missing
    return grad.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def matmul_backward(a, b, dc):
    return dc @ b.T, a.T @ dc


class Gate(xtrain.Op):
    def forward(self, a, b):
        self.a, self.tanh = a, np.tanh(b)
        return a * self.tanh

    def backward(self, grad):
        return grad * self.tanh, grad * self.a * (1 - self.tanh**2)
