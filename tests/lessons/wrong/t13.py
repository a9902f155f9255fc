import numpy as np

from lessons.solutions import t13
from xtrain import backend


def adds_the_times(kernels, flop_rate, bandwidth):
    return sum(flops / flop_rate + moved / bandwidth for flops, moved in kernels)


def compares_the_totals(kernels, flop_rate, bandwidth):
    flops, moved = np.sum(kernels, 0)
    return max(flops / flop_rate, moved / bandwidth)


class TwoLaunches(t13.BiasBend):
    def forward(self, x, bias):
        self.positive = backend.elementwise(lambda x, bias: np.maximum(x + bias, 0), x, bias)
        return backend.elementwise(np.square, self.positive)


class AddsOutside(t13.BiasBend):
    def forward(self, x, bias):
        return backend.elementwise(lambda x: np.maximum(x, 0) ** 2, x + bias)


class Remembers(t13.BiasBend):
    def forward(self, x, bias):
        self.shifted = x + bias
        return super().forward(x, bias)


class ForgetsTheFlatPart(t13.BiasBend):
    def backward(self, grad):
        dx = backend.elementwise(lambda g, x, b: g * 2 * (x + b), grad, self.x, self.bias)
        return dx, dx


class ForgetsGrad(t13.BiasBend):
    def backward(self, grad):
        return super().backward(np.ones_like(grad))


WRONG = [
    ("least_seconds", adds_the_times, "computes and fetches at once"),
    ("least_seconds", compares_the_totals, "the totals were compared"),
    ("BiasBend", TwoLaunches, "2 launches and not 1"),
    ("BiasBend", AddsOutside, "outside its launch"),
    ("BiasBend", Remembers, "Recompute it"),
    ("BiasBend", ForgetsTheFlatPart, "the slope is 0"),
    ("BiasBend", ForgetsGrad, "not multiplied by `grad`"),
]
