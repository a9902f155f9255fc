"""The keys and values of the text so far, so that a new token costs one position's work."""

from typing import Any

import numpy as np

from xtrain import backend
from xtrain.backend.types import Array
from xtrain.tensor import Tensor


class KVCache:
    """For one sequence. Every step attends over all the slots and masks the unwritten ones: the
    shapes never change and the position is on the device, so the step can be replayed."""

    def __init__(self, slots: int, positions: Tensor) -> None:
        self.slots = slots
        self.positions = positions  # (T,): where the tokens of the next call belong
        self.layers: dict[Any, Array] = {}

    def attend(self, layer: Any, qkv: Tensor, heads: int) -> Tensor:
        _, T, all_heads, size = qkv.shape
        kv_heads = (all_heads - heads) // 2
        if layer not in self.layers:
            self.layers[layer] = backend.full((self.slots, 2 * kv_heads * size), 0, qkv.dtype)
        stored, new = self.layers[layer], qkv.data[0, :, heads:].reshape(T, -1)
        backend.put_rows(stored, self.positions.data, new)
        k, v = (stored.reshape(self.slots, 2, kv_heads, size)[:, i] for i in (0, 1))

        # Heads that share keys stack their queries: (kv_heads, sharing * T, size).
        q = qkv.data[0, :, :heads].swapaxes(0, 1).reshape(kv_heads, -1, size)
        scores = backend.empty((kv_heads, q.shape[1], self.slots), np.float32)
        backend.matmul(q, k.transpose((1, 2, 0)), scores, alpha=size**-0.5)
        scores = backend.elementwise(
            lambda score, slot, position: np.where(slot <= position, score, -np.inf),
            scores.reshape(heads, T, self.slots),
            backend.arange(self.slots),
            self.positions.data[:, None],
        )
        weights = backend.cast(backend.softmax(scores, 1.0, False), qkv.dtype)
        y = backend.matmul(weights.reshape(kv_heads, -1, self.slots), v.swapaxes(0, 1))
        return Tensor(y.reshape(1, heads, T, size).swapaxes(1, 2))
