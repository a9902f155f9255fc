"""Batches for supervised fine-tuning (SFT): prompts and completions, and conversations.

A row is described by three positions among the split's tokens:

    start         first         stop
      │ only inputs │  targets  │
"""

from bisect import bisect_left, insort

import numpy as np

from xtrain.backend.types import ceil_div
from xtrain.data.splits import (
    IGNORED,
    Batch,
    Split,
    padding,
    random_uint64,
    shuffled_rows,
    training_size,
)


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

    def split_for_validation(self, fraction: float) -> tuple[Split, Split]:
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

    def split_for_validation(self, fraction: float) -> tuple[Split, Split]:
        cut = len(super().split_for_validation(fraction)[0])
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


# ---- Sequence packing: several examples in one sequence, so that little of a batch is padding ----


class Packed(Split):
    """The rows of `examples`, side by side. A batch has two more arrays than theirs has:

    inputs      a  b  c  x  y  0
    targets    -1  c  d  y  z -1
    positions   0  1  2  0  1  0
    documents   0  0  0  1  1  2     padding is a document of its own
    """

    def __init__(self, examples: Examples, context: int) -> None:
        super().__init__(*examples.parts)
        self.examples = examples
        self._packed_rows, self.sequences = pack(examples.rows(context), context)

    def batch(self, seed: int, step: int, batch: int, context: int) -> Batch:
        chosen = shuffled_rows(seed, step, batch, len(self.sequences))
        return self._join(self._packed_rows, self.sequences[chosen], context)

    def windows(self, context: int, limit: int = 0) -> Batch:
        """The same examples as without packing, so that the two give the same loss."""
        rows, sequences = pack(self.examples.rows(context, limit), context)
        return self._join(rows, sequences, context)

    def epochs(self, rows: int, context: int) -> float:
        return rows / len(self.sequences)

    def _join(self, rows: np.ndarray, sequences: np.ndarray, context: int) -> Batch:
        inputs, targets = padding(len(sequences), context)
        positions, documents = np.zeros_like(inputs), np.zeros_like(inputs)
        for i, (begin, end) in enumerate(sequences.tolist()):
            at = 0
            for row in rows[begin:end].tolist():
                length = self.examples.write_row(inputs[i, at:], targets[i, at:], row)
                positions[i, at : at + length] = np.arange(length)
                at += length
                documents[i, at:] += 1
        return inputs, targets, positions, documents


class PackedText(Split):
    """Running text in a run that packs. Each sequence is one document."""

    def batch(self, seed: int, step: int, batch: int, context: int) -> Batch:
        return _one_document_each(*super().batch(seed, step, batch, context))

    def windows(self, context: int, limit: int = 0) -> Batch:
        return _one_document_each(*super().windows(context, limit))


def _one_document_each(inputs: np.ndarray, targets: np.ndarray) -> Batch:
    rows, context = inputs.shape
    positions = np.tile(np.arange(context, dtype=np.int32), (rows, 1))
    return inputs, targets, positions, np.zeros_like(inputs)


def pack(rows: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Best-fit decreasing: the longest row first, each into the fullest sequence that can take it.

    Returns the rows, sorted by sequence, and (sequences, 2): the range of those that each holds.
    """
    sizes = lengths(rows)
    # Ties are broken at random, because neighbours in a file tend to be alike.
    order = np.lexsort((random_uint64(0, 0, len(rows)), -sizes))
    sequence_of = _best_fit(sizes[order].tolist(), context)
    counts = np.bincount(sequence_of)
    ends = np.cumsum(counts)
    return rows[order[sequence_of.argsort(kind="stable")]], np.stack([ends - counts, ends], axis=1)


def _best_fit(sizes: list[int], capacity: int) -> np.ndarray:
    """The number of the sequence that each size goes into."""
    chosen = []
    sequence_count = 0
    sequences_with: dict[int, list[int]] = {}  # by their free space
    free_spaces: list[int] = []  # the keys of that dict, sorted for a binary search
    for size in sizes:
        at = bisect_left(free_spaces, size)
        if at == len(free_spaces):  # it fits in none, so it opens a new one
            free = capacity
            sequence = sequence_count
            sequence_count += 1
        else:
            free = free_spaces[at]
            sequence = sequences_with[free].pop()
            if not sequences_with[free]:
                del sequences_with[free], free_spaces[at]
        free -= size
        if free not in sequences_with:
            sequences_with[free] = []
            insort(free_spaces, free)
        sequences_with[free].append(sequence)
        chosen.append(sequence)
    return np.array(chosen, np.intp)
