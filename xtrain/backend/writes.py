"""Why overwriting an array cannot change a result that depends on its old values.

Take `y = x * w; w.assign(0); y.backward()`. The op saved w, and the gradient of x needs its old
values. So each write is announced first, and whoever is going to read that memory takes a copy.
Under fusion there is a second kind of reader: a lazy op, which has been called but has not run yet.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from xtrain import trees
from xtrain.backend.settings import lock, sync
from xtrain.backend.types import Array, is_array
from xtrain.context import Variable

Memory = object  # an allocation: what an array and all its views have in common


class Reader(Protocol):
    def watched_memory(self) -> Iterable[Memory]:
        """What it is going to read."""

    def before_write(self, memory: Memory) -> None:
        """Stop depending on this memory."""


class RunningOp(NamedTuple):
    op: Any
    direction: str  # "forward" or "backward"
    asynchronous: bool  # whether it may end while its kernels are still queued


running_op: Variable[RunningOp | None] = Variable("running_op", None)
# Outside an op, this promises what `Op.asynchronous` does, and that a `sync` will follow.
asynchronous = Variable("asynchronous", False)
# While this is a set, announced memory is added to it. That tells a graph what it overwrites.
written: Variable[weakref.WeakSet | None] = Variable("written", None)


class WeakList(list[weakref.ref]):
    """Objects that are held weakly. Every op joins one, so that must cost next to nothing."""

    _prune_at = 1024

    def add(self, item: object) -> None:
        self.append(weakref.ref(item))
        if len(self) >= self._prune_at:
            self[:] = [reference for reference in self if reference() is not None]
            self._prune_at = 2 * len(self) + 1024

    def take_all(self) -> list[Any]:
        alive = [item for reference in self if (item := reference()) is not None]
        self.clear()
        return alive


# Most readers are gone before the next write, so only the survivors are indexed.
Readers = weakref.WeakValueDictionary[int, Any]
_new_readers = WeakList()
_lazy_readers = WeakList()
_readers_of: dict[int, Readers] = {}  # by the memory's id

# Two kinds of memory can change with no announcement. Each of these tables is a weak set, by id.
MemorySet = dict[int, weakref.ref]
handed_out: MemorySet = {}  # the user has its array, from a tensor's `data`
gradients: MemorySet = {}  # it holds a leaf's gradient, which backward adds to in place


def memory_of(x: Array) -> Memory:
    if not isinstance(x, np.ndarray):
        return getattr(x, "block", x)
    while isinstance(base := x.base, np.ndarray):
        x = base
    return x


def memory_in(tree: object) -> list[Memory]:
    return [memory_of(x) for x in trees.leaves(tree) if is_array(x)]


def with_copies(tree: Any, memory: Memory) -> Any:
    """The tree, with a copy in the place of each array that lies in `memory`."""

    def is_inside(x: Array) -> bool:
        return is_array(x) and memory_of(x) is memory

    if not any(map(is_inside, trees.leaves(tree))):
        return tree
    sync()  # the kernel that writes it may still be queued
    return trees.map_leaves(lambda x: x.copy() if is_inside(x) else x, tree)


def watch(reader: Reader) -> None:
    """Tell this reader of later writes, for as long as it lives."""
    _new_readers.add(reader)


def watch_op(op: Reader, operands: Iterable[object]) -> None:
    watch(op)
    for x in operands:
        if changes_unannounced(x):  # so the copy has to be taken now
            op.before_write(memory_of(x))


def announce(*arrays: Array) -> None:
    """Call this before overwriting arrays. An op need not: it writes only to new arrays, and to
    gradients, which `watch_op` takes care of."""
    if running_op.get() is None:
        before_write(memory_in(arrays))


def before_write(memories: list[Memory]) -> None:
    with lock:
        if (noted := written.get()) is not None:
            noted.update(memories)
        _index_new_readers()
        for memory in memories:
            while id(memory) in _readers_of and (readers := _take_readers_of(memory)):
                for reader in readers:
                    reader.before_write(memory)
                _index_new_readers()  # a lazy op that ran may have left an op with the same array


def _take_readers_of(memory: Memory) -> list[Reader]:
    readers = _readers_of[id(memory)]
    if not readers:
        return []
    found = list(readers.values())
    readers.clear()
    return found


def _index_new_readers() -> None:
    if not _new_readers:
        return
    for reader in _new_readers.take_all():
        for memory in reader.watched_memory():
            if id(memory) not in _readers_of:
                _readers_of[id(memory)] = Readers()
                # The entry goes when the memory is freed, since its id will be used again.
                cleanup = weakref.finalize(memory, _readers_of.pop, id(memory))
                cleanup.atexit = False
            _readers_of[id(memory)][id(reader)] = reader


def changes_unannounced(x: Array) -> bool:
    key = id(memory_of(x))
    return key in handed_out or key in gradients


def is_gradient(x: object) -> bool:
    return id(memory_of(x)) in gradients


def note(x: Array, table: MemorySet) -> None:
    """Add an array's memory to `handed_out` or to `gradients`."""
    memory = memory_of(x)
    if (key := id(memory)) not in table:
        table[key] = weakref.ref(memory, lambda _: table.pop(key, None))


# ---- Lazy ops, which only fusion makes ----


class LazyReader(Reader, Protocol):
    def flush(self) -> None:
        """Do now whatever was put off."""


def watch_lazy(reader: LazyReader) -> None:
    _new_readers.add(reader)
    _lazy_readers.add(reader)


def resolved(placeholder: Memory) -> None:
    """A lazy op stands for its result's memory until it runs. Then its readers are indexed anew."""
    if readers := _readers_of.get(id(placeholder)):
        for reader in list(readers.values()):
            watch(reader)


def flush() -> None:
    """Run every lazy op whose result somebody holds. The last goes first, and fuses the others."""
    with lock:
        while _lazy_readers:
            if (reader := _lazy_readers.pop()()) is not None:
                reader.flush()
