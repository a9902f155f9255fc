import numpy as np

from xtrain import backend


class Pool:
    def __init__(self, allocate):
        self.allocate = allocate
        self.idle = {}  # size -> a list of addresses

    def take(self, size):
        if self.idle.get(size):
            return self.idle[size].pop()
        return self.allocate(size)

    def give_back(self, address, size):
        self.idle.setdefault(size, []).append(address)


def descend(weights, grads, lr, count):
    def formula(w, g, lr, count):
        return w - lr / np.sqrt(count) * g

    backend.elementwise(lambda count: count + 1, count, out=count)
    backend.elementwise(formula, weights, grads, lr, count, out=weights)
