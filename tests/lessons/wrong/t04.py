from lessons.solutions import t04 as right


def leading_axes_only(grad, shape):
    return grad.sum(tuple(range(grad.ndim - len(shape))))


def mean(grad, shape):
    total = right.unbroadcast(grad, shape)
    return total * total.size / grad.size


class NoChainRule(right.Gate):
    def backward(self, grad):
        return super().backward(1)


class NoFactor(right.Gate):
    def backward(self, grad):
        return grad * self.tanh, grad * (1 - self.tanh**2)


WRONG = [
    ("unbroadcast", leading_axes_only, "not summed over a broadcast axis"),
    ("unbroadcast", mean, "should be their sum"),
    ("matmul_backward", lambda a, b, dc: (dc @ b, a @ dc), "a transpose is missing"),
    ("matmul_backward", lambda a, b, dc: (dc @ b.T, dc.T @ a), "the result is transposed"),
    ("Gate", NoChainRule, "multiplies it by `grad`"),
    ("Gate", NoFactor, "the factor a is missing"),
]
