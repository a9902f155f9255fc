"""Time and memory on the CPU: how much there is, and how much some work takes."""

import contextlib
import dataclasses
import os
import threading
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from xtrain.backend.cpu import memory

_CGROUP = Path("/sys/fs/cgroup")
_CORE_BYTES = 1 << 27  # what libraries reserve for each core and hardly touch: BLAS buffers
local_ranks = 1  # the processes of this run that share the machine. `parallel.py` sets it


@dataclasses.dataclass
class Usage:
    """In bytes, beyond what was held when the measuring began."""

    limit: float
    peak: int = 0
    kept: int = 0  # at the end

    def reach(self, total: int) -> None:
        self.peak = max(self.peak, total)
        if total > self.limit:
            raise MemoryError(f"{total:,} bytes are needed, and {self.limit:,.0f} are allowed")


@contextlib.contextmanager
def measure_memory(limit: float) -> Iterator[Usage]:
    """Measure a `with` block. In it, an array that would pass `limit` raises MemoryError."""
    usage, ours = Usage(limit), not tracemalloc.is_tracing()
    if ours:
        tracemalloc.start()  # NumPy reports its arrays to it
    start, earlier_peak = tracemalloc.get_traced_memory()
    memory.before_allocating = lambda n: usage.reach(tracemalloc.get_traced_memory()[0] - start + n)
    try:
        with _process_limit(1.05 * limit):  # a little later, so that BLAS is not the one refused
            yield usage
    finally:
        memory.before_allocating = None
        end, peak = tracemalloc.get_traced_memory()
        usage.kept = end - start
        if peak > earlier_peak:  # or it is the peak of someone else, who was tracing already
            usage.peak = max(usage.peak, peak - start)
        if ours:
            tracemalloc.stop()


@contextlib.contextmanager
def _process_limit(more: float) -> Iterator[None]:
    """NumPy makes its temporaries without `empty`. Linux would grant them, and then kill us."""
    with contextlib.ExitStack() as undo:
        if psutil.LINUX:
            process = psutil.Process()
            soft, hard = process.rlimit(psutil.RLIMIT_DATA)
            cap = int(process.memory_info().data + more + (os.cpu_count() or 1) * _CORE_BYTES)
            process.rlimit(psutil.RLIMIT_DATA, (min(cap, soft) if soft > 0 else cap, hard))
            undo.callback(process.rlimit, psutil.RLIMIT_DATA, (soft, hard))
            # A stack counts in full, and numba's simulator starts hundreds of threads.
            undo.callback(threading.stack_size, threading.stack_size(1 << 20))
        yield


def free_memory() -> int:
    """The machine's, or less under `ulimit -v` or a container's limit."""
    free, process = psutil.virtual_memory().available, psutil.Process()
    used = process.memory_info()
    if hasattr(psutil, "RLIMIT_AS") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, cap - used.vms)
    with contextlib.suppress(OSError, ValueError):  # with no limit, the file says "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - used.rss)
    return max(free, 0)


def usable_cores() -> int:
    """`OMP_NUM_THREADS`, or else this rank's share of the machine. Never more than the process's
    affinity and its container's quota allow. Two threads of one core would share its arithmetic."""
    allowed = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    machine = psutil.cpu_count(logical=False) or allowed
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with contextlib.suppress(OSError, ValueError):  # with no quota, it says "max" or -1
            quota, period = map(int, " ".join((_CGROUP / x).read_text() for x in files).split())
            if quota > 0:
                allowed, machine = (min(n, quota // period) for n in (allowed, machine))
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    share = int(asked) if asked.isdecimal() else machine // local_ranks
    return max(1, min(allowed, share))


def trim() -> None:
    """Give unused memory back to the system. Here malloc decides that."""


def mark() -> Any:
    """The moment at which the device finishes the work that it has been given so far."""
    return time.perf_counter()


def seconds_between(start: Any, end: Any) -> float:
    return end - start
