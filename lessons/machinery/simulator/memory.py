"""Arrays that count each access as a GPU would serve it, and that notice races."""

import collections
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from lessons.simulator.threads import Fault, Line, Thread, current, quoted

SECTOR, BANKS = 8, 32  # in words of 4 bytes, which is what every element is taken to be


@dataclasses.dataclass
class Counts:
    """What a launch did."""

    loads: int = 0  # numbers read from global memory
    loads_from: dict[int, int] = dataclasses.field(default_factory=dict)  # by argument's position
    stores: int = 0  # numbers written to it
    requests: int = 0  # a warp's instructions that did so
    transactions: int = 0  # the 32-byte sectors that each request touched, added up
    shared_loads: int = 0  # numbers read from shared memory
    conflicts: int = 0  # extra turns that warps took because lanes wanted the same bank
    shuffles: int = 0  # a warp's instructions, like the next
    mmas: int = 0
    # The rest are those of the block, or the thread, that had most.
    shared_bytes: int = 0
    barriers: int = 0
    stalls: int = 0  # rounds in which it shared what it had just fetched, with no sums in between
    work: int = 0  # the numbers that it read or wrote, in global and shared memory
    held: int = 0  # the numbers that it, and its block's shared memory, held at the end
    whole_rows: str = ""  # a line that computed with a whole row, which a GPU cannot


@dataclasses.dataclass(slots=True)
class Access:
    thread: Thread
    line: Line
    step: int  # of the thread's work
    barriers: int  # that it had passed
    warp_barriers: int

    def is_before(self, now: "Access") -> bool:
        """On every GPU and in every run, and not only in the order that we happen to take."""
        if self.thread is now.thread:
            return True
        if self.thread.block is not now.thread.block:
            return False
        same_warp = self.thread.warp == now.thread.warp
        return self.barriers < now.barriers or same_warp and self.warp_barriers < now.warp_barriers


class Memory:
    """The history of one array, which its views share."""

    def __init__(self, shared: bool) -> None:
        self.shared, self.loaded, self.stored = shared, 0, 0
        self.writes: dict[int, list[Access]] = {}  # who gave each word its present value
        self.reads: dict[int, dict[Thread, Access]] = collections.defaultdict(dict)  # since then
        self.requests: dict[Any, set[int]] = collections.defaultdict(set)

    def _access(self, kind: str, words: list[int]) -> Access:
        thread = current()
        line, request = thread.note(
            kind, self, len(words), sys._getframe(3)
        )  # whoever used the Array
        self.requests[request].update(words)
        if kind == "load":
            thread.fetching = not self.shared
        elif self.shared and thread.fetching:
            thread.stalls.add(thread.barriers)
        return Access(thread, line, thread.work, thread.barriers, thread.warp_barriers)

    def load(self, words: list[int]) -> None:
        now = self._access("load", words)
        self.loaded += len(words)
        for word in words:
            writes = self.writes.get(word)
            if writes and not (writes[0].is_before(now) or any(w.is_before(now) for w in writes)):
                raise self._race(writes[0], now)
            self.reads[word][now.thread] = now

    def store(self, words: list[int], unchanged: list[bool]) -> None:
        now = self._access("store", words)
        self.stored += len(words)
        for word, same in zip(words, unchanged, strict=True):
            if same and word in self.writes:  # threads that store one value cannot spoil it
                self.writes[word].append(now)
                continue
            for read in self.reads.pop(word, {}).values():
                if not read.is_before(now):
                    raise self._race(now, read)
            for write in self.writes.get(word, []):
                if not write.is_before(now):
                    raise Fault(
                        f"there is a race: {write.thread} and {now.thread} store different numbers "
                        f"in one place, at {quoted(now.line)}.\nLikely cause: an index that should "
                        "differ from thread to thread, or a store that only one should make."
                    )
            self.writes[word] = [now]

    def _race(self, write: Access, read: Access) -> Fault:
        if not self.shared:
            cause = "threads share an element of global memory. Give each result to one thread"
        elif write.line == read.line:
            cause = (
                "the loop needs a barrier in each turn, and within a turn no thread may write what "
                "another reads"
            )
        elif write.thread.first_steps.get((read.line, "load"), write.step) < write.step:
            cause = (
                "a missing cuda.syncthreads() after the reading. A quick thread overwrites what a "
                "slow one still needs"
            )
        else:
            cause = (
                "a missing or misplaced cuda.syncthreads(). One must come after the writing and "
                "before the reading"
            )
        return Fault(
            f"there is a race: {read.thread} reads at {quoted(read.line)} what {write.thread} "
            f"writes at {quoted(write.line)}, with no barrier between.\nLikely cause: {cause}."
        )

    def add_to(self, counts: Counts) -> None:
        if self.shared:
            counts.shared_loads += self.loaded
            for words in self.requests.values():
                banks = collections.Counter(word % BANKS for word in words)
                counts.conflicts += max(banks.values(), default=1) - 1
        else:
            counts.loads += self.loaded
            counts.stores += self.stored
            counts.requests += len(self.requests)
            for words in self.requests.values():
                counts.transactions += len({word // SECTOR for word in words})


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """What a kernel sees of a NumPy array. `words` says where each element lies."""

    def __init__(self, values: np.ndarray, memory: Memory, words: Any = None) -> None:
        if words is None:
            strides = np.array(values.strides) // values.itemsize
            words = np.tensordot(strides, np.indices(values.shape), 1).astype(object)
        self.values, self.memory, self.words = values, memory, words
        self.shape, self.size, self.ndim = values.shape, values.size, values.ndim
        self.dtype = values.dtype

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        word = self.words[index]
        if not isinstance(word, int):  # a view, which reads nothing yet
            return Array(self.values[index], self.memory, word)
        self.memory.load([word])
        return self.values[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        words, value = self.words[index], np.asarray(value, self.dtype)
        same = self.values[index] == value
        if value.ndim:
            current().note_whole_row()
        if isinstance(words, int):
            self.memory.store([words], [same])
        else:
            self.memory.store(words.ravel().tolist(), same.ravel().tolist())
        self.values[index] = value

    # A GPU has no arithmetic on whole rows. Here it works, and every element counts.

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        current().note_whole_row()
        self.memory.load(self.words.ravel().tolist())
        return np.array(self.values, dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        args = [np.asarray(x) if isinstance(x, Array) else x for x in args]  # np.dot would, twice
        return np.ndarray.__array_function__(self.values, function, [], tuple(args), options)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = (), **more: Any):
        result = getattr(ufunc, method)(*map(np.asarray, inputs), **more)
        for target in out:
            target[...] = result
        return out[0] if out else result

    def __getattr__(self, name: str) -> Any:
        if name not in ("sum", "max", "min", "dot", "copy", "astype"):
            raise AttributeError(f"a kernel's arrays have no {name!r}")
        return getattr(np.asarray(self), name)


class Local(np.ndarray):
    """A thread's own array, whose accesses cost nothing."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = (), **more: Any):
        current().note_whole_row()
        more |= {"out": tuple(map(np.asarray, out))} if out else {}
        return getattr(ufunc, method)(*map(np.asarray, inputs), **more)


def numbers_in(x: Any) -> int:
    """How many numbers a variable holds. An array's zeros and NaNs are only room for them."""
    if isinstance(x, list | tuple | set | dict | collections.deque):
        return sum(map(numbers_in, x.values() if isinstance(x, dict) else x))
    if isinstance(x, np.ndarray):
        x = np.asarray(x)
        return int(np.count_nonzero(np.isfinite(x) & (x != 0)))
    return int(isinstance(x, int | float | np.number))
