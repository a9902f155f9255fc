"""The pieces of your own trainer are solved in ../trainer.py."""

# ruff: noqa: F401

import numpy as np

from lessons.trainer import (
    AdamW,
    Tokenizer,
    adamw,
    clip,
    epoch,
    evaluate,
    main,
    rows_at,
    sample,
    schedule,
    train,
    train_step,
)


def batch(ids, size, context, rng):
    starts = rng.integers(len(ids) - context, size=size)
    rows = np.stack([ids[start : start + context + 1] for start in starts])
    return rows[:, :-1], rows[:, 1:]


def merge(tokens, pair):
    merged, i = [], 0
    while i < len(tokens):
        taken = 2 if tuple(tokens[i : i + 2]) == pair else 1
        merged.append("".join(tokens[i : i + taken]))
        i += taken
    return merged
