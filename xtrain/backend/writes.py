"""Why overwriting an array cannot change a result that depends on its old values.

Take `y = x * w; w.assign(0); y.backward()`. The op saved w, and the gradient of x needs its old
values. So each write is announced first, and whoever is going to read that memory takes a copy.
Under fusion there is a second kind of reader: a lazy op, which has been called but has not run yet.
"""

import itertools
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
# While this is a set, announced memory is added to it. That tells a graph what it overwrites.
written: Variable[weakref.WeakSet | None] = Variable("written", None)

# Readers are held weakly. Most are gone before the next write, so only the survivors are indexed.
Readers = weakref.WeakValueDictionary[int, Any]
_new_readers: Readers = Readers()
_lazy_readers: Readers = Readers()
_readers_of: dict[int, Readers] = {}  # by the memory's id
_serial = itertools.count()

# Two kinds of memory can change with no announcement. Each of these tables is a weak set, by id.
MemorySet = weakref.WeakValueDictionary[int, Memory]
handed_out: MemorySet = MemorySet()  # the user has its array, from a tensor's `data`
gradients: MemorySet = MemorySet()  # it holds a leaf's gradient, which backward adds to in place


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
    return trees.map_leaves(lambda x: x.copy() if is_inside(x) else x, tree)


def watch(reader: Reader) -> None:
    """Tell this reader of later writes, for as long as it lives."""
    _new_readers[next(_serial)] = reader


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
        sync()  # a kernel that is still queued is a reader too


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
    for serial, reader in list(_new_readers.items()):
        del _new_readers[serial]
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
    table[id(memory_of(x))] = memory_of(x)


# ---- Lazy ops, which only fusion makes ----


class LazyReader(Reader, Protocol):
    def flush(self) -> None:
        """Do now whatever was put off."""


def watch_lazy(reader: LazyReader) -> None:
    serial = next(_serial)
    _new_readers[serial] = _lazy_readers[serial] = reader


def resolved(placeholder: Memory) -> None:
    """A lazy op stands for its result's memory until it runs. Then its readers are indexed anew."""
    if readers := _readers_of.get(id(placeholder)):
        for reader in list(readers.values()):
            watch(reader)


def flush() -> None:
    """Run every lazy op whose result somebody holds. The last goes first, and fuses the others."""
    with lock:
        while _lazy_readers:
            _lazy_readers.popitem()[1].flush()
