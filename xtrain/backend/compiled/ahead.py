"""In a step, Python runs ahead of the kernels, as it does on a GPU.

Much of a small model's step is Python. So a kernel is only queued, and the worker threads go
through the queue while Python prepares the next ones. But these arrays are NumPy's, which anybody
may read without asking. So only an op that is marked `asynchronous` leaves work in the queue, and
everything else calls `sync` first.
"""

from collections.abc import Callable

from xtrain.backend import writes
from xtrain.backend.compiled.pool import pool
from xtrain.backend.cpu import memory
from xtrain.backend.settings import current


def sync() -> None:
    if pool.cache_info().currsize:  # a pool is not made, and compiled, only to find it idle
        pool().finish()


def replayable(
    function: Callable[[], None], optional: bool, repeatable: bool
) -> Callable[[], None]:
    def run() -> None:
        measuring = memory.before_allocating is not None  # the queue keeps arrays a little longer
        if measuring or pool().may_queue:
            return function()
        pool().may_queue = may_queue
        try:
            function()
        finally:
            pool().may_queue = None
            sync()

    return run


def may_queue() -> bool:
    running, settings = writes.running_op.get(), current()
    if not (running.asynchronous if running else writes.asynchronous.get()):
        return False
    # A tensor's `data`, a user's own GEMM and the profiler all look at arrays without a `sync`.
    return not writes.handed_out and settings.gemm == "numpy" and not settings.profiler
