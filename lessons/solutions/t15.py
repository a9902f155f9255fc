import numpy as np

from xtrain import tensor


def line_up(chosen, experts):
    order = np.argsort(chosen, kind="stable")
    return order, np.bincount(chosen, minlength=experts), np.argsort(order)


def imbalance(probabilities, counts):
    load = tensor(counts / counts.sum())
    return len(counts) * (load * probabilities.mean(0)).sum()
