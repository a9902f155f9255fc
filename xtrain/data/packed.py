"""Sequence packing: several examples in one sequence, so that little of a batch is padding."""

from bisect import bisect_left, insort

import numpy as np

from xtrain.data.examples import Examples, lengths
from xtrain.data.splits import Batch, Split, padding, random_uint64, shuffled_rows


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
    """Running text as the validation split of a run that packs. Each window is one document."""

    def windows(self, context: int, limit: int = 0) -> Batch:
        inputs, targets = super().windows(context, limit)
        positions = np.tile(np.arange(context, dtype=np.int32), (len(inputs), 1))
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
