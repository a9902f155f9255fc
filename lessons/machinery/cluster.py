"""For lesson 25: ranks that count the bytes they send, and a pipeline that counts its idle time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lessons.ranks import Stranded, together

Job = tuple[str, int]  # "F" for forward or "B" for backward, and a micro-batch's number
TICKS = {"F": 1, "B": 2}


class Group:
    """One rank's view of all the ranks. Its collectives are made of the two that it is given."""

    def __init__(
        self, rank: int, size: int, exchange: Callable, scatter: Callable, gather: Callable
    ) -> None:
        self.rank, self.size, self.sent = rank, size, 0
        self._exchange, self._scatter, self._gather = exchange, scatter, gather

    def exchange(self, x: Any) -> np.ndarray:
        self.sent += np.asarray(x).nbytes
        return self._exchange(x)

    def own(self, x: np.ndarray) -> np.ndarray:
        return np.array_split(x, self.size)[self.rank]

    def reduce_scatter(self, x: np.ndarray) -> np.ndarray:
        return self._scatter(np.array_split(np.array(x), self.size), self.rank, self.exchange)

    def all_gather(self, piece: np.ndarray) -> np.ndarray:
        pieces = self._gather(np.atleast_1d(piece), self.rank, self.size, self.exchange)
        return np.concatenate(pieces)

    def all_reduce(self, x: Any) -> np.ndarray:
        return self.all_gather(self.reduce_scatter(np.ravel(x))).reshape(np.shape(x))


def on_ranks(
    size: int, work: Callable[[Group], Any], reduce_scatter: Callable, all_gather: Callable
) -> tuple[list[Any], int]:
    """Run `work(group)` on each rank. Returns their results, and the most bytes that one sent."""

    def run(rank: int, exchange: Callable) -> tuple[Any, int]:
        group = Group(rank, size, exchange, reduce_scatter, all_gather)
        return work(group), group.sent

    results, sent = zip(*together(size, run), strict=True)
    return list(results), max(sent)


class Timeline(NamedTuple):
    starts: list[dict[Job, int]]  # for each stage, the tick at which each job began
    ticks: int
    idle: float  # the share of all the stages' time
    held: list[int]  # for each stage, the most micro-batches whose activations it kept at once
    messages: list[int]  # that each stage sent


def pipeline(schedule: Callable[..., Sequence[Job]], stages: int, count: int) -> Timeline:
    """Each stage does its jobs in order, each as soon as its input is there. Sending is free."""
    jobs = [[tuple(job) for job in schedule(stage, stages, count)] for stage in range(stages)]
    waiting = [list(mine) for mine in jobs]
    starts: list[dict[Job, int]] = [{} for _ in range(stages)]
    free, messages = [0] * stages, [0] * stages

    def start_next(stage: int) -> bool:
        kind, number = waiting[stage][0]
        source, needed = _input_of(kind, stage, stages)
        ready = 0
        if source >= 0:
            if (needed, number) not in starts[source]:
                return False
            ready = starts[source][needed, number] + TICKS[needed]
            messages[source] += source != stage
        starts[stage][waiting[stage].pop(0)] = start = max(ready, free[stage])
        free[stage] = start + TICKS[kind]
        return True

    while busy := [stage for stage in range(stages) if waiting[stage]]:
        if not any(map(start_next, busy)):
            stuck = [f"stage {stage} waits to do {waiting[stage][0]}" for stage in busy]
            raise Stranded(", ".join(stuck))
    work = sum(TICKS[kind] for mine in jobs for kind, _ in mine)
    held = [int(np.cumsum([1 if kind == "F" else -1 for kind, _ in mine]).max()) for mine in jobs]
    return Timeline(starts, max(free), 1 - work / (stages * max(free)), held, messages)


def _input_of(kind: str, stage: int, stages: int) -> tuple[int, str]:
    """The stage whose job must be done first, and that job's kind. Stage -1 is the data."""
    if kind == "F":
        return stage - 1, "F"
    if stage == stages - 1:
        return stage, "F"
    return stage + 1, "B"
