"""Tokens to batches. A row's targets are its inputs moved one place to the left.

Training goes through the rows in epochs, each of which visits every row once, in an order of its
own. Which rows a step takes follows from the seed and the step, so there is no state to keep.
"""

import math
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from xtrain.backend.types import ceil_div, round_up
from xtrain.errors import XtrainError

# Inputs and targets, each int32 and (rows, context). A packed batch has two more such arrays.
Batch = tuple[np.ndarray, ...]
IGNORED = -1  # a target that takes no part in the loss
_FEISTEL_ROUNDS = 6  # with fewer than four, neighbouring places would give related rows


def windows(ids: ArrayLike, context: int) -> Batch:
    """Consecutive rows that predict every token except the first once. The last row is padded."""
    ids = np.asarray(ids)
    count = max(len(ids) - 1, 0)
    inputs, targets = padding(ceil_div(count, context), context)
    inputs.reshape(-1)[:count] = ids[:-1]
    targets.reshape(-1)[:count] = ids[1:]
    return inputs, targets


class Split:
    """Running text: one long run of tokens, which may lie in several memory-mapped files."""

    def __init__(self, *parts: np.ndarray) -> None:
        self.parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def batch(self, seed: int, step: int, batch: int, context: int) -> Batch:
        """An epoch cuts the text into consecutive rows, so that every token is a target.

        Each epoch shifts the cuts by another amount, or it would repeat the rows of the last.
        A row that would stick out at an end of the text is moved inside.
        """
        last_start = len(self) - context - 1
        if last_start < 0:
            raise too_short("the text", len(self), context)
        count = ceil_div(len(self) - 1 + context - 1, context)  # enough for the largest shift
        visits = range(step * batch, (step + 1) * batch)
        epochs = {visit // count for visit in visits}
        shifts = {epoch: shuffled(seed, epoch, context) for epoch in epochs}
        rows = np.empty((batch, context + 1), np.int32)
        for i, visit in enumerate(visits):
            start = shuffled(seed, visit, count) * context - shifts[visit // count]
            start = min(max(start, 0), last_start)
            rows[i] = self.read(start, start + context + 1)
        return rows[:, :-1].copy(), rows[:, 1:].copy()

    def windows(self, context: int, limit: int = 0) -> Batch:
        """The whole split as rows, or enough rows from its start to hold `limit` tokens."""
        stop = round_up(limit, context) + 1 if limit else len(self)
        return windows(self.read(0, stop), context)

    def epochs(self, rows: int, context: int) -> float:
        """How many times so many rows go over the split."""
        return rows * context / len(self)

    def read(self, start: int, stop: int) -> np.ndarray:
        """The tokens between two positions. They are copied only if they span several parts."""
        index = bisect_right(self._starts, start, hi=len(self.parts)) - 1
        if stop > self._starts[index + 1]:
            return np.concatenate(self._slices(start, stop))
        offset = self._starts[index]
        return self.parts[index][start - offset : stop - offset]

    def split_for_validation(self, fraction: float) -> tuple["Split", "Split"]:
        """A training split, and a validation split of the last `fraction`."""
        cut = training_size(len(self), fraction)
        return Split(*self._slices(0, cut)), Split(*self._slices(cut, len(self)))

    def _slices(self, start: int, stop: int) -> list[np.ndarray]:
        return [
            part[max(start - offset, 0) : max(stop - offset, 0)]
            for part, offset in zip(self.parts, self._starts, strict=False)
        ]


def training_size(total: int, val_fraction: float) -> int:
    return int(total * (1 - val_fraction))


def too_short(name: str, tokens: int, context: int, advice: str = "") -> XtrainError:
    return XtrainError(
        f"{name} has {tokens:,} tokens and needs at least {context + 1:,}. "
        f"Add text, or lower model.context{advice}"
    )


def padding(rows: int, context: int) -> Batch:
    """A batch with nothing to predict yet."""
    return np.zeros((rows, context), np.int32), np.full((rows, context), IGNORED, np.int32)


def shuffled_rows(seed: int, step: int, batch: int, count: int) -> list[int]:
    """Which of `count` rows a step takes."""
    return [shuffled(seed, visit, count) for visit in range(step * batch, (step + 1) * batch)]


def shuffled(seed: int, visit: int, count: int) -> int:
    """One entry of an endless list, in which each epoch is range(count) in a new random order.

    A large corpus has too many rows to store their order, so a Feistel network computes it. That
    writes a number as two digits, and adds a random function of each digit to the other in turn.
    Every such round can be undone, so no two numbers give the same result.
    """
    epoch, number = divmod(visit, count)
    base, tables = _feistel_network(seed, epoch, count)
    while True:
        high, low = divmod(number, base)
        for table in tables:
            high, low = low, (high + table[low]) % base
        number = high * base + low
        if number < count:  # two digits can hold a few more numbers, which go through again
            return number


@lru_cache(maxsize=128)  # each corpus of a mixture is in an epoch of its own
def _feistel_network(seed: int, epoch: int, count: int) -> tuple[int, list[list[int]]]:
    """The base in which two digits can hold any row's number, and each round's random function."""
    base = math.isqrt(count - 1) + 1
    tables = random_uint64(seed, epoch, _FEISTEL_ROUNDS * base) % np.uint64(base)
    return base, tables.reshape(_FEISTEL_ROUNDS, base).tolist()


def random_uint64(seed: int, counter: int, count: int) -> np.ndarray:
    # NumPy promises that a bit generator's raw output never changes. That of `integers` may.
    return np.random.PCG64([seed, counter]).random_raw(count)
