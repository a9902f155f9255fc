"""For lesson 8: several ranks in one process, so that nothing has to be installed or started."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from lessons._stopping import stop
from xtrain import backend


class Stranded(Exception):
    """Real ranks would hang here."""


def together(size: int, work: Callable[..., Any]) -> list[Any]:
    """Run `work(rank, exchange)` for each rank, and return what each returns.

    `exchange(x)` sends a copy of x to the next rank, and returns what the one before has sent.
    """
    inboxes: list[deque] = [deque() for _ in range(size)]
    results, errors = [None] * size, []
    # One rank runs at a time, so that what a lesson swaps or prints is not mixed with another's.
    turn = threading.Lock()
    # A trainer holds the engine's lock for a whole step, including its all-reduce. Waiting on this
    # condition lets go of that lock, without which the other ranks could never catch up.
    changed = threading.Condition(backend.lock)

    def take_turn(is_ready: Callable[[], object]) -> None:
        with changed:
            changed.wait_for(lambda: is_ready() and turn.acquire(blocking=False))

    def end_turn(rank: int, message: np.ndarray | None) -> None:
        with changed:
            inboxes[(rank + 1) % size].append(message)
            turn.release()
            changed.notify_all()

    def run(rank: int) -> None:
        def exchange(x: Any) -> np.ndarray:
            end_turn(rank, np.array(x))
            take_turn(lambda: inboxes[rank])
            received = inboxes[rank].popleft()
            if received is None:
                raise Stranded(f"rank {rank} waits for rank {(rank - 1) % size}, which has ended")
            return received

        take_turn(lambda: True)
        try:
            results[rank] = work(rank, exchange)
        except BaseException as error:
            errors.append(error)
        end_turn(rank, None)

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    with backend.use(device="cpu"):
        for thread in threads:
            thread.start()
        try:
            for thread in threads:
                thread.join()
        except KeyboardInterrupt:
            for thread in threads:
                stop(thread)
            raise
    if errors:
        raise errors[0]  # the cause: any others were stranded by it
    return results
