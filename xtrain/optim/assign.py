"""How an update reaches memory: all at once, and not at all while it is blocked.

The flag `blocked` is on the device. It is set after a divergence, and for a step that overflowed in
fp16. The host does not wait to read it. So the update always runs, and only its writes heed it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Self

from xtrain import backend
from xtrain.autograd import fusable
from xtrain.backend import writes
from xtrain.backend.types import Array
from xtrain.nn.parameter import copy_of
from xtrain.tensor import Tensor

Pairs = Sequence[tuple[Array, Tensor]]


@fusable
def assign(pairs: Pairs, blocked: Array) -> None:
    """Copy each tensor into its array, unless the scalar `blocked` is not zero.

    As in Python's `a, b = b, a`, all the values are read before any is written. Afterwards a
    tensor may be a view of its array.
    """
    for target, values in read(pairs, [target for target, _ in pairs]):
        backend.elementwise(lambda x: x, values, out=target, unless=blocked)


def read(pairs: Pairs, targets: list[Array]) -> list[tuple[Array, Array]]:
    """The pairs that change something, with values that no write to `targets` can spoil."""
    return [(y, apart_from(x, targets)) for y, x in pairs if x.array is not y]


def apart_from(x: Tensor, targets: list[Array]) -> Array:
    memory = writes.memory_of(x.array)
    return copy_of(x) if any(writes.memory_of(y) is memory for y in targets) else x.array


class Undo:
    """In-place operations know nothing of `blocked`. But they announce their writes, so inside this
    `with` an array's old values can be saved just in time, and put back if the step is blocked."""

    def __init__(self, arrays: list[Array], blocked: Array) -> None:
        self.arrays, self.blocked = arrays, blocked
        self.saved: dict[int, Array] = {}  # by the array's id
        self.is_active = False

    def __enter__(self) -> Self:
        self.is_active = True
        writes.watch(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.is_active = False
        for x in filter(self.has_saved, self.arrays):
            is_allowed = backend.elementwise(lambda blocked: blocked == 0, self.blocked)
            backend.elementwise(lambda old: old, self.saved[id(x)], out=x, unless=is_allowed)

    def has_saved(self, x: Array) -> bool:
        return id(x) in self.saved

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For writes that heed `blocked` themselves."""
        was_active, self.is_active = self.is_active, False
        try:
            yield
        finally:
            if was_active:
                self.__enter__()

    # What `backend/writes.py` asks of a reader.

    def watched_memory(self) -> list[writes.Memory]:
        return writes.memory_in(self.arrays) if self.is_active else []

    def before_write(self, memory: writes.Memory) -> None:
        for x in self.arrays:
            if self.is_active and writes.memory_of(x) is memory and not self.has_saved(x):
                self.saved[id(x)] = copy_of(Tensor(x))
