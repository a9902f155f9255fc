"""Muon, and the iteration that makes its updates orthogonal."""

import itertools
import math
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.backend.types import Array, bfloat16, float16, float32
from xtrain.config import OptimConfig
from xtrain.nn import Module, Parameter
from xtrain.optim.adamw import AdamW
from xtrain.optim.buffers import ALIGNMENT


class Muon(AdamW):
    """For the hidden matrices: step along the momentum with all its singular values set near 1,
    so that rare directions move as far as common ones. AdamW takes the other parameters."""

    def __init__(self, model: Module, config: OptimConfig | None = None) -> None:
        super().__init__(model, config)
        self.matrices = [name for name in self.parameters if name not in self.names]
        self.momentum = self.new_state("momentum", self.matrices, self.mean)  # AdamW skips these

    def takes(self, name: str, parameter: Parameter) -> bool:
        return parameter.ndim < 2 or any(word in name for word in ("embedding", "head", "router"))

    def group(self, name: str, parameter: Parameter) -> Any:
        """Matrices of one shape lie together, so that one batched product serves them all."""
        ours = not self.takes(name, parameter)
        return not ours, parameter.ndim < 2, parameter.shape if ours else ()

    def rates(self, name: str) -> tuple[float, float]:
        """The matrices follow the schedule at Muon's own height."""
        (multiple, weight_decay), config = super().rates(name), self.config
        ours = not self.takes(name, self.parameters[name])
        return config.muon_lr / (config.lr or 1) if ours else multiple, weight_decay

    def _stack_key(self, name: str) -> Any:
        parameter = self.parameters[name]
        gap = parameter.array.size % ALIGNMENT  # which breaks a stack
        return self.rates(name), name if gap else parameter.shape

    def update(self, scale: Array) -> None:
        super().update(scale)
        beta = self.config.momentum

        def nesterov(g: Any, momentum: Any, scale: Any) -> Any:
            momentum = beta * momentum + (1 - beta) * scale * g
            return momentum, beta * momentum + (1 - beta) * scale * g

        def descend(w: Any, _: Any, direction: Any, lr: Any, *numbers: float) -> Any:
            stretch, multiple, weight_decay = numbers
            lr = lr * multiple
            return w * (1 - lr * weight_decay) - lr * stretch * direction

        for (rates, _), stack in itertools.groupby(self.matrices, self._stack_key):
            names = list(stack)
            rows, columns = self.parameters[names[0]].shape[-2:]
            start = self.spans[names[0]].start
            part = slice(start, start + sum(self.parameters[name].array.size for name in names))
            grads, momentum = self.grads[part], self.momentum[part]
            dtype = backend.current().dtype  # fp16 holds a small gradient only once it is scaled up
            x = backend.empty(grads.shape, bfloat16 if dtype == bfloat16 else float32)
            out = momentum, x
            backend.elementwise(nesterov, grads, momentum, scale, out=out, unless=self._blocked)
            x = x.reshape(-1, rows, columns)
            direction = orthogonalize(_of_norm_one(x, dtype) if dtype == float16 else x).reshape(-1)
            stretch = math.sqrt(max(1, rows / columns))
            self.apply(descend, [], direction, self.lr, stretch, *rates, part=part)


def _of_norm_one(x: Array, dtype: Any) -> Array:
    """Each matrix of a stack, over the root of the sum of its squares."""
    squares = backend.reduce("squares", x, (1, 2))[:, None, None]
    return backend.elementwise(
        lambda x, squares: x / np.maximum(np.sqrt(squares), 1e-7), x, squares, dtype=dtype
    )


def orthogonalize(x: Array) -> Array:
    """Five Newton-Schulz steps on a stack of matrices: x = a x + (b G + c G²) x, with G = x x.T.

    Each maps a singular value s to a s + b s³ + c s⁵, which carries (0, 1] to about 0.7 to 1.2.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    x = _of_norm_one(x, x.dtype)
    wide = x.shape[1] <= x.shape[2]  # work with the smaller of the two Gram matrices
    index = backend.arange(min(x.shape[1:]))
    for _ in range(5):
        gram = backend.matmul(x, x.swapaxes(1, 2)) if wide else backend.matmul(x.swapaxes(1, 2), x)
        factor = backend.elementwise(
            lambda g, i, j: b * g + a * (i == j), gram, index[:, None], index, dtype=x.dtype
        )
        backend.matmul(gram, gram, factor, alpha=c, beta=1)
        x = backend.matmul(factor, x) if wide else backend.matmul(x, factor)
    return x
