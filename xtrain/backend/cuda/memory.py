"""A pool of device memory, and the staging area for copies to and from the host.

Asking the driver for memory is slow, and giving it back waits for the GPU. A training step asks for
the same sizes every time, so freed blocks are kept by size and handed out again. A block may be
reused the moment Python drops it, even if kernels that read it are still queued: there is one
stream, so whatever writes it next comes after them. `launcher.overlap` is the exception.

Dropping a block makes no call to the driver, so any thread may do it, even during a capture.

A graph's temporaries are idle between replays, and other work may borrow them. If it keeps one, the
graph has to be captured again. Most arrays that are kept are small, such as the ids of a prompt. So
a small block that a graph has used is handed out only to other captures, which costs few bytes.
"""

import collections
import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from xtrain.backend.cpu.measuring import Usage
from xtrain.backend.cuda import driver
from xtrain.backend.types import round_up

SMALL_BLOCK = 1 << 16  # bytes


class Pool:
    def __init__(self) -> None:
        self.idle: dict[int, list[int]] = collections.defaultdict(list)  # size -> addresses
        self.for_graphs: set[int] = set()  # the small blocks that a capture has used
        self.live: set[int] = set()
        self.reserved = self.peak = 0  # bytes taken from the driver
        self.generation = 0  # rises when addresses go back to the driver, which outdates graphs
        self.taken: set[int] | None = None  # during a capture, every address handed out
        self.before_growing: Callable[[int], None] | None = None  # for `measure_memory`

    def take(self, size: int) -> int:
        address = self._reuse(size) or self._grow(size)
        self.live.add(address)
        if self.taken is not None:
            self.taken.add(address)
            if size <= SMALL_BLOCK:
                self.for_graphs.add(address)
        return address

    def _reuse(self, size: int) -> int | None:
        """The idle block that was freed last, of those that the caller may have."""
        idle, capturing = self.idle[size], self.taken is not None
        for i in reversed(range(len(idle))):
            if (idle[i] in self.for_graphs) == capturing:
                return idle.pop(i)
        return idle.pop() if capturing and idle else None

    def give_back(self, address: int, size: int) -> None:
        self.live.remove(address)
        self.idle[size].append(address)

    def _grow(self, size: int) -> int:
        if self.before_growing:
            self.before_growing(size)
        try:
            address = driver.allocate(size)
        except MemoryError:
            if not self.trim():
                free = driver.free_bytes() / 2**30
                raise MemoryError(
                    f"{size / 2**30:.2f} GiB more are needed, and the GPU has {free:.2f} GiB free"
                ) from None
            return self._grow(size)
        self.reserved += size
        self.peak = max(self.peak, self.reserved)
        return address

    def trim(self) -> bool:
        """Return idle blocks to the driver, except those that a capture under way has used."""
        reserved_before = self.reserved
        keep = self.taken or set()
        if not driver.capturing:
            driver.synchronize()
        for size, addresses in list(self.idle.items()):
            for address in [address for address in addresses if address not in keep]:
                addresses.remove(address)
                self.for_graphs.discard(address)
                driver.release(address)
                self.reserved -= size
        released = self.reserved < reserved_before
        if released:
            self.generation += 1
        return released


pool = Pool()


class Block:
    """One allocation. Every view of it holds this object, and the last to go returns it."""

    address = 0
    captured: "weakref.WeakSet[Block]" = weakref.WeakSet()  # those made during a capture
    held: "list[Block] | None" = None  # while it is a list, new blocks stay alive in it

    def __init__(self, nbytes: int) -> None:
        self.pool = pool
        self.size = round_up(max(nbytes, 1), 512)
        self.address = pool.take(self.size)
        if pool.taken is not None:
            Block.captured.add(self)
        if Block.held is not None:
            Block.held.append(self)

    def __del__(self) -> None:
        if self.address:
            self.pool.give_back(self.address, self.size)


def _idle_bytes() -> int:
    return sum(size * len(idle) for size, idle in pool.idle.items())


def free_memory() -> int:
    return driver.free_bytes() + _idle_bytes()


@contextlib.contextmanager
def measure_memory(limit: float) -> Iterator[Usage]:
    """Blocks that fall idle count towards the peak, since a graph of this work would hold them."""
    pool.trim()
    usage = Usage(limit)
    start = pool.reserved
    pool.before_growing = lambda size: usage.reach(pool.reserved - start + size)
    try:
        yield usage
    finally:
        pool.before_growing = None
        usage.kept = pool.reserved - _idle_bytes() - start


def trim() -> None:
    pool.trim()


# ---- Copies that the host does not wait for ----

_STAGED_BYTES = 1 << 22  # larger uploads are rare, and simply wait
_MOST_IN_FLIGHT = 128  # of one size; it keeps the host from running ahead without end
# Oldest first: pinned buffers of one size, each with the event that follows its last copy.
Staged = collections.deque[tuple[int, driver.Event]]
staging: dict[int, Staged] = collections.defaultdict(collections.deque)


def upload(address: int, values: np.ndarray) -> None:
    """Copy by way of pinned memory that is not touched again until the copy has happened."""
    if values.nbytes > _STAGED_BYTES:
        driver.upload(address, values.ctypes.data, values.nbytes)
        driver.synchronize()
        return
    buffer, queue = _pinned_buffer(values.nbytes)
    ctypes.memmove(buffer, values.ctypes.data, values.nbytes)
    driver.upload(address, buffer, values.nbytes)
    queue.append((buffer, driver.Event()))


def download_later(address: int, nbytes: int) -> Callable[[], bytes]:
    """Queue a copy. The result waits for that copy alone, and not for work that is queued later."""
    buffer, queue = _pinned_buffer(nbytes)
    driver.start_download(buffer, address, nbytes)
    copied = driver.Event()

    def read() -> bytes:
        copied.wait()
        return ctypes.string_at(buffer, nbytes)

    weakref.finalize(read, queue.append, (buffer, copied))
    return read


def _pinned_buffer(nbytes: int) -> tuple[int, Staged]:
    """One that no copy is using, and the queue to which it must return."""
    size = max(4096, 1 << (nbytes - 1).bit_length())  # a power of two
    queue = staging[size]
    if queue and (len(queue) >= _MOST_IN_FLIGHT or queue[0][1].is_done()):
        buffer, copied = queue.popleft()
        copied.wait()
        return buffer, queue
    return driver.allocate_pinned(size), queue
