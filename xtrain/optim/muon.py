"""Muon (Jordan et al., 2024), and the iteration that makes its updates orthogonal."""

import itertools
import math
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.backend.types import Array, Value, bfloat16, float16, float32
from xtrain.config import OptimConfig
from xtrain.nn import Module, Parameter
from xtrain.optim.adamw import AdamW
from xtrain.optim.flat import ALIGNMENT


class Muon(AdamW):
    """For the hidden matrices: step along the momentum with all its singular values set near 1,
    so that rare directions move as far as common ones. AdamW takes the other parameters."""

    def __init__(self, model: Module, config: OptimConfig | None = None) -> None:
        super().__init__(model, config)
        self.matrices = [name for name in self.parameters if name not in self.names]
        # It lies in the parts of AdamW's first moment that AdamW does not use.
        self.momentum = self.new_state("momentum", self.matrices, self.mean)

    def takes(self, name: str, parameter: Parameter) -> bool:
        return parameter.ndim < 2 or any(word in name for word in ("embedding", "head", "router"))

    def order(self, name: str, parameter: Parameter) -> Any:
        """Muon's matrices come first, by shape, so that one batched matmul serves a whole stack."""
        if self.takes(name, parameter):
            return 1, super().order(name, parameter)
        return 0, parameter.shape

    def usual_rates(self, name: str) -> tuple[float, float]:
        """Muon's matrices follow the same schedule, up to a peak of their own."""
        multiple, weight_decay = super().usual_rates(name)
        if not self.takes(name, self.parameters[name]):
            multiple = self.config.muon_lr / (self.config.lr or 1)
        return multiple, weight_decay

    def update(self, scale: Array) -> None:
        super().update(scale)
        for _, stack in itertools.groupby(self.matrices, self._stack_key):
            self._update_stack(list(stack), scale)

    def _stack_key(self, name: str) -> Any:
        """Neighbours with equal keys form one array (count, rows, columns) in the flat buffers."""
        parameter = self.parameters[name]
        is_padded = parameter.numel() % ALIGNMENT != 0  # the gap after it would break the stack
        return self.rates(name), name if is_padded else parameter.shape

    def _update_stack(self, names: list[str], scale: Array) -> None:
        rows, columns = self.parameters[names[0]].shape[-2:]
        start = self.flat.spans[names[0]].start
        part = slice(start, start + sum(self.parameters[name].numel() for name in names))
        beta, (multiple, weight_decay) = self.config.momentum, self.rates(names[0])
        stretch = math.sqrt(max(1, rows / columns))  # a tall matrix would otherwise move less

        def nesterov(g: Value, momentum: Value, scale: Value) -> tuple[Value, Value]:
            momentum = beta * momentum + (1 - beta) * scale * g
            return momentum, beta * momentum + (1 - beta) * scale * g

        def descend(w: Value, _: Value, direction: Value, lr: Value) -> Value:
            lr = lr * multiple
            return w * (1 - lr * weight_decay) - lr * stretch * direction

        grads, momentum, dtype = self.grads[part], self.momentum[part], backend.current().dtype
        x = backend.empty(grads.shape, bfloat16 if dtype == bfloat16 else float32)
        out = momentum, x
        backend.elementwise(nesterov, grads, momentum, scale, out=out, unless=self.blocked)
        x = x.reshape(-1, rows, columns)
        if dtype == float16:  # which can hold so small a gradient only once it is scaled up
            x = _of_norm_one(x, float16)
        self.apply(descend, [], orthogonalize(x).reshape(-1), self.lr, part=part)


def _of_norm_one(x: Array, dtype: np.dtype) -> Array:
    """Each matrix of a stack, divided by its Frobenius norm."""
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
