import numpy as np

from lessons.solutions import t11
from xtrain import backend


class LeavesItOnTheShelf(t11.Pool):
    def take(self, size):
        return self.idle[size][-1] if self.idle.get(size) else self.allocate(size)


class OneToAShelf(t11.Pool):
    def give_back(self, address, size):
        self.idle[size] = [address]


def counts_in_python(weights, grads, lr, count):
    count += 1
    rate = float(lr) / np.sqrt(float(count))
    backend.elementwise(lambda w, g: w - rate * g, weights, grads, out=weights)


WRONG = [
    ("Pool", LeavesItOnTheShelf, "still in use"),
    ("Pool", OneToAShelf, "A shelf can hold several"),
    ("descend", counts_in_python, "changed during capture"),
    ("descend", lambda w, g, lr, count: t11.descend(w, g, float(lr), count), "lr was read"),
]
