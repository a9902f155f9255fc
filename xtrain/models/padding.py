"""Which positions of a training batch hold text, for a loss that a module adds."""

import numpy as np

from xtrain import backend, forward_pass
from xtrain.backend.types import Array
from xtrain.tensor import Tensor


def token_weights(sequences: int, length: int) -> Tensor:
    """(sequences, length) weights for a mean over each sequence's text, a prompt included.

    What follows the last target is padding, and weighs 0. Outside a trainer's step, or if the
    batch has another shape, every position counts.
    """
    this = forward_pass.current()
    if this.batch is None or this.batch.targets.shape != (sequences, length):
        return Tensor(backend.full((sequences, length), 1 / length))
    if this.token_weights is None:  # once for all the layers
        this.token_weights = Tensor(_weights(this.batch.targets.array))
    return this.token_weights


def _weights(targets: Array) -> Array:
    positions = backend.arange(targets.shape[1])
    ends = backend.elementwise(lambda t, i: np.where(t >= 0, i + 1, 0), targets, positions)
    lengths = backend.reduce("max", ends, (1,))[:, None]
    return backend.elementwise(lambda i, n: np.where(i < n, 1 / n, 0), positions, lengths)
