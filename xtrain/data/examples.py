"""Batches for supervised fine-tuning (SFT): prompts and completions, and conversations.

A row is described by three positions among the split's tokens:

    start         first         stop
      │ only inputs │  targets  │
"""

import numpy as np

from xtrain.backend.types import ceil_div
from xtrain.data.splits import IGNORED, Batch, Split, padding, shuffled_rows, training_size


class Examples(Split):
    """Prompts and completions: one example to a row, with targets on the completion alone.

    An example that does not fit takes several rows, which overlap. The first holds the whole
    prompt if it can. Any other has targets in its second half only, so that each target comes
    after at least half a context of text.
    """

    def __init__(self, tokens: np.ndarray, index: np.ndarray) -> None:
        super().__init__(tokens)
        self.index = index  # (examples, 2): where each prompt ends, and where its completion does
        self._rows_by_context: dict[int, np.ndarray] = {}

    def batch(self, seed: int, step: int, batch: int, context: int) -> Batch:
        rows = self.rows(context)
        return self._padded(rows[shuffled_rows(seed, step, batch, len(rows))], context)

    def windows(self, context: int, limit: int = 0) -> Batch:
        return self._padded(self.rows(context, limit), context)

    def epochs(self, rows: int, context: int) -> float:
        return rows / len(self.rows(context))

    def hold_out(self, fraction: float) -> tuple[Split, Split]:
        count = training_size(len(self.index), fraction)
        cut = int(self.index[count - 1, 1]) if count else 0
        train = Examples(self.read(0, cut), self.index[:count])
        val = Examples(self.read(cut, len(self)), self.index[count:] - cut)
        return train, val

    def first_prompt(self) -> np.ndarray:
        return self.read(0, int(self.index[0, 0]))

    def count_cut_examples(self, context: int) -> int:
        """How many examples are longer than a row."""
        return int(np.sum(self.index[:, 1] - self._example_starts() > context + 1))

    def count_cut_prompts(self, context: int) -> int:
        """How many prompts are so long that their start is in no row."""
        return int(np.sum(self.index[:, 0] - self._example_starts() > context))

    def rows(self, context: int, limit: int = 0) -> np.ndarray:
        """(rows, 3): each row's start, first and stop. With `limit`, about so many tokens' rows."""
        if context not in self._rows_by_context:
            self._rows_by_context[context] = self._find_rows(context)
        rows = self._rows_by_context[context]
        return rows[: ceil_div(limit, context)] if limit else rows

    def write_row(self, inputs: np.ndarray, targets: np.ndarray, row: list[int]) -> int:
        """Write a row at the start of these two arrays, and return its length."""
        start, first, stop = row
        length = stop - start - 1
        inputs[:length] = self.read(start, stop - 1)
        targets[first - start - 1 : length] = self._targets(first, stop)
        return length

    def _example_starts(self) -> np.ndarray:
        return np.concatenate([[0], self.index[:, 1]])[:-1]

    def _find_rows(self, context: int) -> np.ndarray:
        half = ceil_div(context, 2)

        # These have an entry for each example.
        starts = self._example_starts()
        prompt_ends, ends = self.index.T
        firsts = np.maximum(prompt_ends, starts + 1)  # the very first token is never a target
        prompt_fits = firsts - starts <= context
        first_stops = np.where(prompt_fits, starts + context + 1, firsts + half)
        later_rows = (ends - first_stops + half - 1).clip(min=0) // half
        row_counts = np.where(firsts < ends, 1 + later_rows, 0)
        first_rows = np.cumsum(row_counts) - row_counts

        # These have an entry for each row. An example's rows move on by half a context.
        example = np.repeat(np.arange(len(ends)), row_counts)
        rows_before = np.arange(len(example)) - first_rows[example]
        stop = first_stops[example] + rows_before * half
        first = np.where(rows_before > 0, stop - half, firsts[example])
        stop = np.minimum(stop, ends[example])
        start = np.maximum(stop - context - 1, starts[example])
        return np.stack([start, first, stop], axis=1)

    def _padded(self, rows: np.ndarray, context: int) -> Batch:
        inputs, targets = padding(len(rows), context)
        for i, row in enumerate(rows.tolist()):
            self.write_row(inputs[i], targets[i], row)
        return inputs, targets

    def _targets(self, first: int, stop: int) -> np.ndarray:
        return self.read(first, stop)


class Conversations(Examples):
    """Examples whose completion runs from the assistant's first turn to its last.

    What the others say between those turns is input, but not a target.
    """

    def __init__(self, tokens: np.ndarray, turns: np.ndarray) -> None:
        # (turns, 3): where each turn's conversation starts, and where the turn starts and stops
        self._turns = turns
        conversation, self._turn_starts, self._turn_stops = turns.T.copy()
        first_turns = np.flatnonzero(np.diff(conversation, prepend=-1))
        last_turns = np.flatnonzero(np.diff(conversation, append=-1))
        index = np.stack([self._turn_starts[first_turns], self._turn_stops[last_turns]], axis=1)
        super().__init__(tokens, index)

    def hold_out(self, fraction: float) -> tuple[Split, Split]:
        cut = len(super().hold_out(fraction)[0])
        early = self._turns[:, 0] < cut
        train = Conversations(self.read(0, cut), self._turns[early])
        val = Conversations(self.read(cut, len(self)), self._turns[~early] - cut)
        return train, val

    def _find_rows(self, context: int) -> np.ndarray:
        """Each row ends with a target. One that would hold only the user's words is left out."""
        start, first, stop = super()._find_rows(context).T
        last_turn = np.searchsorted(self._turn_starts, stop) - 1
        stop = np.minimum(stop, self._turn_stops[last_turn])
        return np.stack([start, first, stop], axis=1)[first < stop]

    def _targets(self, first: int, stop: int) -> np.ndarray:
        places = np.arange(first, stop)
        latest_turn = np.searchsorted(self._turn_starts, places, side="right") - 1
        in_a_turn = places < self._turn_stops[latest_turn]
        return np.where(in_a_turn, self.read(first, stop).astype(np.int32), IGNORED)


def lengths(rows: np.ndarray) -> np.ndarray:
    """The positions that each row takes. Its last token is only a target, and takes none."""
    return rows[:, 2] - rows[:, 0] - 1
