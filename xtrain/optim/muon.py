"""Muon (Jordan et al., 2024), and the iteration that makes its updates orthogonal."""

import math
from collections.abc import Sequence

import numpy as np

from xtrain import backend, ops
from xtrain.backend.types import Array, bfloat16, float32
from xtrain.optim.adamw import AdamW
from xtrain.optim.buckets import State
from xtrain.optim.optimizer import Hyper, Optimizer
from xtrain.tensor import Tensor

Coefficients = Sequence[tuple[float, float, float]]  # a, b and c of each step of `orthogonalize`
NEWTON_SCHULZ: Coefficients = 5 * [(3.4445, -4.7750, 2.0315)]


class Muon(Optimizer):
    """For the hidden matrices: step along the momentum with all its singular values set near 1,
    so that rare directions move as far as common ones. AdamW takes the other parameters."""

    layout = "stacked"
    for_the_rest = AdamW

    def peak_lr(self) -> float:
        return self.config.muon_lr

    def init_state(self, weight: Tensor) -> dict[str, Tensor]:
        return {"momentum": ops.zeros(weight.shape)}

    def rule(self, weight: Tensor, grad: Tensor, state: State, hyper: Hyper) -> Tensor:
        nesterov = nesterov_momentum(grad, state, hyper)
        direction = Tensor(orthogonalize(nesterov.array)).to(float32)
        _, rows, columns = weight.shape
        stretch = math.sqrt(max(1, rows / columns))  # a tall matrix would otherwise move less
        return weight - hyper.lr * (stretch * direction + hyper.weight_decay * weight)


def nesterov_momentum(grad: Tensor, state: State, hyper: Hyper) -> Tensor:
    """Update the running mean of the gradients, and look one step ahead of it."""
    momentum = state["momentum"] = grad + hyper.momentum * (state["momentum"] - grad)
    nesterov = grad + hyper.momentum * (momentum - grad)
    if backend.current().dtype == bfloat16:  # unlike fp16, it holds the smallest gradients
        nesterov = nesterov.to(bfloat16)
    return state.write_with(nesterov)  # for speed only


def orthogonalize(x: Array, steps: Coefficients = NEWTON_SCHULZ) -> Array:
    """Five Newton-Schulz steps on a stack of matrices: x = a x + (b G + c G²) x, with G = x x.T.

    Each maps a singular value s to a s + b s³ + c s⁵. Together they carry any s between about
    0.002 and 1 to between 0.7 and 1.2.

    Like an op's forward it works on arrays, which spares a CPU the bookkeeping of forty small ops.
    """
    x = _of_norm_one(x, backend.current().dtype)
    index = backend.arange(min(x.shape[1:]))
    for a, b, c in steps:
        x = _iterate(x, a, b, c, index)
    return x


def _iterate(x: Array, a: float, b: float, c: float, index: Array) -> Array:
    wide = x.shape[1] <= x.shape[2]  # work with the smaller of the two Gram matrices
    gram = backend.matmul(x, x.swapaxes(1, 2)) if wide else backend.matmul(x.swapaxes(1, 2), x)
    factor = backend.elementwise(  # b G + a I. The next matmul adds c G²
        lambda g, i, j: b * g + a * (i == j), gram, index[:, None], index, dtype=x.dtype
    )
    backend.matmul(gram, gram, factor, alpha=c, beta=1)
    return backend.matmul(factor, x) if wide else backend.matmul(x, factor)


def _of_norm_one(x: Array, dtype: np.dtype) -> Array:
    """Each matrix of a stack, divided by its Frobenius norm."""
    squares = backend.reduce("squares", x, (1, 2))[:, None, None]
    return backend.elementwise(
        lambda x, squares: x / np.maximum(np.sqrt(squares), 1e-7), x, squares, dtype=dtype
    )
