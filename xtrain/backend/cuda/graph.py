"""Capturing a function's kernels as a CUDA graph, for `backend/replay.py`.

Launching a kernel from Python costs tens of microseconds, and a step has hundreds. A CUDA graph
holds the launches with their arguments, addresses included, and replays them in one call.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable

from xtrain.backend import writes
from xtrain.backend.cuda import driver, memory
from xtrain.backend.settings import current
from xtrain.backend.types import CaptureError


class CapturedCall:
    """The first call runs eagerly, which loads kernels and fills the pool. The second is captured.

    There is no separate warm-up that could change any state: each call does the work exactly once.
    Only a `repeatable` function, which may be begun twice, is captured in its first call.
    """

    def __init__(self, function: Callable[[], None], optional: bool, repeatable: bool) -> None:
        self.function, self.optional, self.repeatable = function, optional, repeatable
        self.required = current().graph is True and not optional
        self.warm, self.capturable = False, True
        self.graph: driver.Graph | None = None
        self.written: weakref.WeakSet[memory.Block] = weakref.WeakSet()  # by the function

    def __call__(self) -> None:
        writes.flush()  # a lazy op from outside must not become a part of the graph
        writes.before_write(list(self.written))  # a replay announces nothing itself
        if self.warm and self.capturable and not self._is_current():
            self._capture()
        elif self.repeatable and not self.warm:
            self._capture_first_call()
        if self.graph is None:
            self._run()
        else:
            self.graph.launch()
        self.warm = True

    def _run(self) -> None:
        with writes.written.using(self.written):
            self.function()
        writes.flush()  # a tensor that the step keeps must be made by the graph too

    def _is_current(self) -> bool:
        """The graph's temporaries lie in idle blocks of the pool, which others may borrow between
        replays. If someone has kept one, a replay would overwrite it, so we capture again."""
        if self.graph is None or self.generation != memory.pool.generation:
            return False
        return self.scratch.isdisjoint(memory.pool.live)

    def _capture(self) -> None:
        try:
            self._record(self._run)
        except CaptureError as error:
            if self.required:
                raise CaptureError(f"compute.graph = true, but {error}") from None
            self.capturable = False
            if not self.optional:
                warnings.warn(f"running without graph replay: {error}", stacklevel=1)

    def _capture_first_call(self) -> None:
        """A first call may need the host, say to make a constant. Then this leaves no graph."""
        errors: list[BaseException] = []

        def as_far_as_it_goes() -> None:
            try:
                self._run()
            except BaseException as error:
                errors.append(error)

        with contextlib.suppress(CaptureError):
            graph = self._record(as_far_as_it_goes)
            if errors:
                self.graph = None
                graph.launch()  # the function may have kept tensors that these kernels fill
                raise errors.pop()

    def _record(self, function: Callable[[], None]) -> driver.Graph:
        pool = memory.pool
        self.graph, pool.taken = None, set()
        try:
            self.graph = driver.Graph(function)
            self.scratch: set[int] = pool.taken - pool.live
            # What the step kept, say on a module, is written by every replay, so it must not move.
            self.kept = list(memory.Block.captured)
            self.generation: int = pool.generation
            return self.graph
        finally:
            pool.taken = None
            memory.Block.captured.clear()


def replayable(
    function: Callable[[], None], optional: bool, repeatable: bool
) -> Callable[[], None]:
    return CapturedCall(function, optional, repeatable) if current().graph else function
