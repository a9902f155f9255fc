"""The batches that the release drew, so that its losses can check the rest of today's trainer."""

import numpy as np

from xtrain.data import Split, examples


def feed(monkeypatch):
    monkeypatch.setattr(Split, "batch", rows_from_random_places)
    monkeypatch.setattr(examples, "shuffled_rows", rows_by_a_table)


def rows_from_random_places(split, seed, step, batch, context):
    starts = np.random.PCG64([seed, step]).random_raw(batch) % np.uint64(len(split) - context)
    rows = np.array([split.read(start, start + context + 1) for start in starts.tolist()], np.int32)
    return rows[:, :-1], rows[:, 1:]


def rows_by_a_table(seed, step, batch, count):
    visits = [divmod(visit, count) for visit in range(step * batch, (step + 1) * batch)]
    return [np.random.PCG64([seed, epoch]).random_raw(count).argsort()[i] for epoch, i in visits]
