"""Several corpora in one run, each giving its share of the sequences.

The sequences of a run are numbered from its first step on. How many of the first n come from each
corpus follows from n alone. So there is no state, the shares are exact, and each corpus goes
through epochs of its own.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from xtrain.data.splits import Batch, Split


class Mixture(Split):
    def __init__(self, splits: Sequence[Split], weights: Sequence[float]) -> None:
        super().__init__(*(part for split in splits for part in split.parts))
        self.splits = splits
        self.weights = weights
        self.shares = [weight / sum(weights) for weight in weights]
        # Fractions, since rounding must never make a count go down as n goes up.
        exact = [Fraction(weight) for weight in weights]
        self._shares_of_the_rest = [x / sum(exact[i:]) for i, x in enumerate(exact)]

    def counts(self, sequences: int) -> list[int]:
        """How many of the first so many sequences each corpus gives."""
        counts = []
        for share in self._shares_of_the_rest:
            counts.append(round(sequences * share))
            sequences -= counts[-1]
        return counts

    def batch(self, seed: int, step: int, batch: int, context: int) -> Batch:
        before = self.counts(step * batch)
        after = self.counts((step + 1) * batch)
        rows = []
        for index, split in enumerate(self.splits):
            own_seed = seed + (index << 32)  # above any train.seed, so no two corpora share one
            for number in range(before[index], after[index]):
                rows.append(split.batch(own_seed, step=number, batch=1, context=context))
        return _joined(rows)

    def windows(self, context: int, limit: int = 0) -> Batch:
        """Each corpus's, up to its share of `limit` tokens."""
        limits = [max(1, round(limit * share)) if limit else 0 for share in self.shares]
        pairs = zip(self.splits, limits, strict=True)
        return _joined([split.windows(context, own_limit) for split, own_limit in pairs])

    def epochs(self, rows: int, context: int) -> float:
        """Those of the corpus that is repeated most."""
        return max(self.epochs_of_each(rows, context))

    def epochs_of_each(self, rows: int, context: int) -> list[float]:
        pairs = zip(self.splits, self.counts(rows), strict=True)
        return [split.epochs(count, context) for split, count in pairs]


def members(split: Split | None) -> Sequence[Split]:
    """The splits that a mixture is made of. Any other split is its own only member."""
    if isinstance(split, Mixture):
        return split.splits
    return [] if split is None else [split]


def _joined(batches: list[Batch]) -> Batch:
    return tuple(np.concatenate(arrays) for arrays in zip(*batches, strict=True))
