"""The keys and values of the text so far, so that a new token costs one position's work."""

from collections import Counter
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.autograd import fusable
from xtrain.backend import writes
from xtrain.backend.types import Array, Destination, int32
from xtrain.tensor import Tensor


class FromTheStart(Tensor):
    """Positions that are 0, 1, 2, ..., so that the host knows as much without reading them."""


class KVCache:
    """For B sequences. Every step attends over all the slots, and the positions hide the unwritten
    ones: the shapes never change and the position is on the device, so the step can be replayed."""

    def __init__(self, slots: int, positions: Tensor) -> None:
        self.slots = slots
        # Where the tokens of the next call belong: (T,), or (B, T) if each row has its own.
        self.positions = positions
        self.tables: dict[Any, Array] = {}  # each (B * slots, kv_heads * size)
        self._uses: Counter[Any] | None = None
        self._latest: tuple[Tensor, ...] = ()

    def begin_pass(self) -> None:
        """Then a layer that one `forward` calls several times gets other slots for each call."""
        self._uses = Counter()

    def finish_writing(self) -> None:
        """With `compute.fused`, a write waits for the attention after it, and none may come."""
        for stored in self._latest:
            stored.array  # noqa: B018
        self._latest = ()

    def extend(self, layer: Any, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values (B, T, kv_heads, size), and return all its slots."""
        if self._uses is not None:
            layer = hash(layer)  # a cache that is kept must not keep the model alive
            self._uses[layer] += 1
            layer = layer, self._uses[layer]
        self.finish_writing()
        keys = self._store((layer, "keys"), k, self.positions)
        values = self._store((layer, "values"), v, self.positions)
        self._latest = keys, values
        return keys, values

    @fusable
    def _store(self, name: Any, new: Tensor, positions: Tensor) -> Tensor:
        batch, length = new.shape[:2]
        rows, places = new.array.reshape(batch * length, -1), positions.array
        if batch > 1:
            places = _places(backend.arange(batch), self.slots, places)
        if name not in self.tables:
            self.tables[name] = backend.full((batch * self.slots, rows.shape[1]), 0, new.dtype)
        writes.announce(self.tables[name])
        backend.put_rows(self.tables[name], places, rows)
        return Tensor(self.tables[name].reshape(batch, self.slots, *new.shape[2:]))

    def clear(self) -> None:
        """A hidden slot is multiplied by 0, which would not hide an earlier text's NaN."""
        self.finish_writing()
        for table in self.tables.values():
            backend.deposit(0.0, Destination(table))

    def copy_rows(self, other: "KVCache", sources: Array) -> None:
        """Row b becomes the other's row `sources[b]`, whose last slot fills any further ones."""
        slots = backend.elementwise(np.minimum, backend.arange(self.slots), other.slots - 1)
        places = _places(sources, other.slots, slots)
        for name, table in other.tables.items():
            copied = backend.take_rows(table, places)
            if self.tables.setdefault(name, copied) is not copied:  # a replay needs the same array
                backend.deposit(copied, Destination(self.tables[name]))


def _places(sequences: Array, slots: int, positions: Array) -> Array:
    """A table's rows for these sequences (B,) at these positions (T,) or (B, T)."""
    places = backend.elementwise(_place, sequences[:, None], slots, positions, dtype=int32)
    return places.reshape(-1)


def _place(row: Any, slots: Any, position: Any) -> Any:
    return row * slots + position
