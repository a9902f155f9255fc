"""Tokens to batches. A row's targets are its inputs moved one place left; -1 is ignored."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets: int32, (rows, context)


def windows(ids: ArrayLike, context: int) -> Batch:
    """Consecutive rows that predict every token but the first once. The last row is padded."""
    ids = np.asarray(ids)
    count = max(len(ids) - 1, 0)
    inputs, targets = _padding(-(-count // context), context)
    inputs.reshape(-1)[:count] = ids[:-1]
    targets.reshape(-1)[:count] = ids[1:]
    return inputs, targets


class Split:
    """One long run of tokens, which may lie in several memory-mapped files."""

    def __init__(self, *parts: np.ndarray) -> None:
        self._parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def batch(self, seed: int, step: int, batch: int, context: int) -> Batch:
        """Rows from random places. There is no state, so a continued run sees the same ones."""
        rows = np.empty((batch, context + 1), np.int32)
        starts = _random(seed, step, batch) % np.uint64(len(self) - context)
        for row, start in enumerate(starts.tolist()):
            rows[row] = self._read(start, start + context + 1)
        return rows[:, :-1].copy(), rows[:, 1:].copy()

    def windows(self, context: int, limit: int = 0) -> Batch:
        """The whole split as rows, or enough rows from its start to hold `limit` tokens."""
        stop = -(-limit // context) * context + 1 if limit else len(self)
        return windows(self._read(0, stop), context)

    def _read(self, start: int, stop: int) -> np.ndarray:
        index = bisect_right(self._starts, start, hi=len(self._parts)) - 1
        if stop <= self._starts[index + 1]:
            return self._parts[index][start - self._starts[index] : stop - self._starts[index]]
        return np.concatenate(self._slices(start, stop))

    def _slices(self, start: int, stop: int) -> list[np.ndarray]:
        placed = zip(self._parts, self._starts, strict=False)
        return [part[max(start - at, 0) : max(stop - at, 0)] for part, at in placed]

    def _cut(self, fraction: float) -> tuple["Split", "Split"]:
        cut = head_size(len(self), fraction)
        return Split(*self._slices(0, cut)), Split(*self._slices(cut, len(self)))


class Examples(Split):
    """Prompts and completions: one example a row, with targets on the completion alone.

    A prompt that does not fit loses its start. A completion that does not fit takes several rows.
    """

    def __init__(self, tokens: np.ndarray, index: np.ndarray) -> None:
        super().__init__(tokens)
        self._index = index  # (examples, 2): where each prompt ends, and where its completion does
        self._rows_by_context: dict[int, np.ndarray] = {}

    def batch(self, seed: int, step: int, batch: int, context: int) -> Batch:
        """The next rows of a shuffle. Examples are few, so each pass shows every one once."""
        rows = self._rows(context)
        places = (divmod(step * batch + row, len(rows)) for row in range(batch))
        chosen = [_shuffle(seed, epoch, len(rows))[place] for epoch, place in places]
        return self._fill(rows[chosen], context)

    def windows(self, context: int, limit: int = 0) -> Batch:
        return self._fill(self._rows(context)[: -(-limit // context) or None], context)

    def _rows(self, context: int) -> np.ndarray:
        """(rows, 3): where each row starts, has its first target, and stops."""
        if context not in self._rows_by_context:
            prompt_ends, ends = self._index.T
            starts = np.concatenate([[0], ends])[:-1]
            firsts = np.maximum(prompt_ends, starts + 1)  # the very first token is never a target
            counts = -((firsts - ends) // context).clip(max=0)  # rows for each example
            example = np.repeat(np.arange(len(ends)), counts)
            rows_before = np.arange(len(example)) - (np.cumsum(counts) - counts)[example]
            first = firsts[example] + rows_before * context
            stop = np.minimum(first + context, ends[example])
            start = np.maximum(stop - context - 1, starts[example])
            self._rows_by_context[context] = np.stack([start, first, stop], axis=1)
        return self._rows_by_context[context]

    def _fill(self, rows: np.ndarray, context: int) -> Batch:
        inputs, targets = _padding(len(rows), context)
        for row, (start, first, stop) in enumerate(rows.tolist()):
            inputs[row, : stop - start - 1] = self._read(start, stop - 1)
            targets[row, first - start - 1 : stop - start - 1] = self._read(first, stop)
        return inputs, targets

    def _cut(self, fraction: float) -> tuple[Split, Split]:
        count = head_size(len(self._index), fraction)
        cut = int(self._index[count - 1, 1]) if count else 0
        head = Examples(self._read(0, cut), self._index[:count])
        return head, Examples(self._read(cut, len(self)), self._index[count:] - cut)


def head_size(total: int, tail_fraction: float) -> int:
    return int(total * (1 - tail_fraction))


def _padding(rows: int, context: int) -> Batch:
    return np.zeros((rows, context), np.int32), np.full((rows, context), -1, np.int32)


def _random(seed: int, counter: int, count: int) -> np.ndarray:
    # NumPy promises that a bit generator's raw output never changes; `integers` may.
    return np.random.PCG64([seed, counter]).random_raw(count)


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    return _random(seed, epoch, count).argsort(kind="stable")
