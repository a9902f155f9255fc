import numpy as np

from xtrain import Op, backend


def least_seconds(kernels, flop_rate, bandwidth):
    return sum(max(flops / flop_rate, moved / bandwidth) for flops, moved in kernels)


class BiasBend(Op):
    def forward(self, x, bias):
        self.x, self.bias = x, bias
        return backend.elementwise(lambda x, bias: np.maximum(x + bias, 0) ** 2, x, bias)

    def backward(self, grad):
        def formula(grad, x, bias):
            return grad * 2 * np.maximum(x + bias, 0)

        dx = backend.elementwise(formula, grad, self.x, self.bias)
        return dx, dx
