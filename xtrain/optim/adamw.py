"""AdamW (Loshchilov and Hutter, 2019)."""

import itertools

import numpy as np

from xtrain import backend
from xtrain.backend.types import Array, Value, float32
from xtrain.config import OptimConfig
from xtrain.nn import Module, Parameter
from xtrain.optim.optimizer import Optimizer


class AdamW(Optimizer):
    """Step along the gradient's running mean, divided by its running root mean square.

    mean = beta1 * mean + (1 - beta1) * g
    square = beta2 * square + (1 - beta2) * g²
    w -= lr * (weight_decay * w + (mean / (1 - beta1^t)) / (√(square / (1 - beta2^t)) + eps))
    """

    def __init__(self, model: Module, config: OptimConfig | None = None) -> None:
        super().__init__(model, config)
        self.names = [name for name, p in self.parameters.items() if self.takes(name, p)]
        self.mean = self.new_state("mean", self.names)  # the paper's first moment, m
        self.square = self.new_state("square", self.names)  # and its second, v

    def takes(self, name: str, parameter: Parameter) -> bool:
        """Whether AdamW updates this parameter. Muon, a subclass, keeps some for itself."""
        return True

    def update(self, scale: Array) -> None:
        (beta1, beta2), eps = self.config.betas, self.config.eps

        def scalars(lr: Value, t: Value, multiple: float, weight_decay: float) -> tuple[Value, ...]:
            """What is the same for every weight, and so is computed only once."""
            lr = lr * multiple
            # Both averages start at zero, and after t steps hold 1 - beta**t of what they should.
            step_size = lr / (1 - beta1**t)
            rms_correction = 1 / np.sqrt(1 - beta2**t)
            kept = 1 - lr * weight_decay  # the share of a weight that the decay leaves
            return step_size, rms_correction, kept

        def adamw(w: Value, g: Value, mean: Value, square: Value, *numbers: Value) -> Value:
            scale, step_size, rms_correction, kept = numbers
            g = g * scale
            mean = beta1 * mean + (1 - beta1) * g
            square = beta2 * square + (1 - beta2) * g * g
            step = step_size * mean / (np.sqrt(square) * rms_correction + eps)
            return w * kept - step, mean, square

        # Neighbours with equal rates take one pass. Usually that is the matrices, then the vectors.
        for rates, neighbours in itertools.groupby(self.names, self.rates):
            numbers = tuple(backend.empty((), float32) for _ in range(3))
            backend.elementwise(scalars, self.lr, self.step_number, *rates, out=numbers)
            for part in self._parts(list(neighbours)):
                self.apply(adamw, [self.mean, self.square], scale, *numbers, part=part)

    def _parts(self, names: list[str]) -> list[slice]:
        """Without fusion each parameter has a pass of its own, which shows what fusing saves."""
        if backend.current().fused:
            return [self.span(names)]
        return [self.span([name]) for name in names]
