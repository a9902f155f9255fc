"""The KV cache: the keys and values of the text so far, so that a new token needs only its own."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from xtrain import backend
from xtrain.autograd import fusable
from xtrain.backend import writes
from xtrain.backend.types import Array, Destination, Value, int32
from xtrain.tensor import Tensor


class FromTheStart(Tensor):
    """Positions that are 0, 1, 2, ..., so that the host knows as much without reading them."""


class KVCache:
    """For each layer, two tables with a slot for every position of each of B sequences.

    Attention is always given all the slots, and `positions` hides those that are not written yet.
    So no shape changes as the text grows, and the step for one token can be replayed.
    """

    def __init__(self, slots: int, positions: Tensor) -> None:
        self.slots = slots
        # Where the tokens of the next call belong: (T,), or (B, T) if each row has its own.
        self.positions = positions
        self.tables: dict[Hashable, Array] = {}  # each (B * slots, kv_heads * size)
        self._uses: Counter[int] | None = None  # of each layer, since `begin_pass`
        self._latest: tuple[Tensor, ...] = ()  # what `extend` returned last

    def extend(self, layer: Hashable, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values (B, T, kv_heads, size), and return all its slots."""
        if self._uses is not None:
            number = hash(layer)  # not the layer itself, which a kept cache would keep alive
            self._uses[number] += 1
            layer = number, self._uses[number]
        self.finish_writing()
        keys = self.store((layer, "keys"), k, self.positions)
        values = self.store((layer, "values"), v, self.positions)
        self._latest = keys, values
        return keys, values

    @fusable
    def store(self, name: Hashable, new: Tensor, positions: Tensor) -> Tensor:
        """Write `new` to a table, and return the table as (B, slots, kv_heads, size)."""
        B, T = new.shape[:2]
        rows = backend.reshape(new.array, (B * T, -1))
        if name not in self.tables:
            self.tables[name] = backend.full((B * self.slots, rows.shape[1]), 0, new.dtype)
        table, indices = self.tables[name], positions.array
        if B > 1:
            indices = _table_indices(backend.arange(B, int32), self.slots, indices)
        writes.announce(table)
        backend.put_rows(table, indices, rows)
        return Tensor(table.reshape(B, self.slots, *new.shape[2:]))

    # ---- For the sampler. A model does not call these ----

    def begin_pass(self) -> None:
        """Then a layer that one `forward` calls several times gets other slots for each call."""
        self._uses = Counter()

    def finish_writing(self) -> None:
        """With `compute.fused`, `store` is lazy, and no attention may come to run it."""
        for stored in self._latest:
            stored.array  # noqa: B018 - reading a lazy tensor's array runs its op
        self._latest = ()

    def clear(self) -> None:
        """A hidden slot is multiplied by 0, which would not hide an earlier text's NaN."""
        self.finish_writing()
        for table in self.tables.values():
            backend.deposit(0.0, Destination(table))

    def copy_rows(self, other: "KVCache", sources: Array) -> None:
        """Sequence b becomes the other's `sources[b]`, whose last slot fills any further ones."""
        slots = backend.arange(self.slots, int32)
        positions = backend.elementwise(np.minimum, slots, other.slots - 1, dtype=int32)
        indices = _table_indices(sources, other.slots, positions)
        for name, table in other.tables.items():
            copied = backend.take_rows(table, indices)
            if name in self.tables:  # a replay needs the table to stay where it is
                backend.deposit(copied, Destination(self.tables[name]))
            else:
                self.tables[name] = copied


def _table_indices(sequences: Array, slots: int, positions: Array) -> Array:
    """A table's rows for these sequences (B,) at these positions (T,) or (B, T)."""
    indices = backend.elementwise(_table_index, sequences[:, None], slots, positions, dtype=int32)
    return indices.reshape(-1)


def _table_index(sequence: Value, slots: Value, position: Value) -> Value:
    return sequence * slots + position
