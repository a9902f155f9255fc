"""Stochastic gradient descent, with momentum."""

import itertools

from xtrain.backend.types import Array, Value
from xtrain.config import OptimConfig
from xtrain.nn import Module
from xtrain.optim.optimizer import Optimizer


class SGD(Optimizer):
    """Step along a running sum of the gradients. As in PyTorch, the decay is a part of each."""

    def __init__(self, model: Module, config: OptimConfig | None = None) -> None:
        super().__init__(model, config)
        self.momentum = self.new_state("momentum")

    def update(self, scale: Array) -> None:
        def sgd(w: Value, g: Value, momentum: Value, *numbers: Value) -> Value:
            scale, lr, multiple, weight_decay = numbers
            momentum = self.config.momentum * momentum + (scale * g + weight_decay * w)
            return w - lr * multiple * momentum, momentum

        for rates, names in itertools.groupby(self.parameters, self.rates):
            part = self.span(list(names))
            self.apply(sgd, [self.momentum], scale, self.lr, *rates, part=part)
