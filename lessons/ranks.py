"""For lesson 8: several ranks in one process, so that nothing has to be installed or started."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain import backend


class Stranded(Exception):
    """Real ranks would hang here."""


def together(size: int, work: Callable[..., Any]) -> list[Any]:
    """Run `work(rank, exchange)` for each rank, and return what each returns.

    `exchange(x)` sends a copy of x to the next rank, and returns what the one before has sent.
    """
    inboxes: list[queue.SimpleQueue] = [queue.SimpleQueue() for _ in range(size)]
    results, errors = [None] * size, []
    turn = threading.Lock()  # the engine has global state, so one rank runs at a time

    def run(rank: int) -> None:
        following = inboxes[(rank + 1) % size]

        def exchange(x: Any) -> np.ndarray:
            following.put(np.array(x))
            turn.release()
            received = inboxes[rank].get()
            turn.acquire()
            if received is None:
                raise Stranded(f"rank {rank} waits for rank {(rank - 1) % size}, which has ended")
            return received

        with turn:
            try:
                results[rank] = work(rank, exchange)
            except BaseException as error:
                errors.append(error)
            following.put(None)

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    with backend.use(device="cpu"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]  # the cause: any others were stranded by it
    return results
