"""The pieces of your own trainer are solved in ../trainer.py."""

# ruff: noqa: F401

from lessons.trainer import (
    AdamW,
    Tokenizer,
    adamw,
    batch,
    clip,
    epoch,
    evaluate,
    main,
    sample,
    schedule,
    train,
    train_step,
)


def merge(tokens, pair):
    merged, i = [], 0
    while i < len(tokens):
        taken = 2 if tuple(tokens[i : i + 2]) == pair else 1
        merged.append("".join(tokens[i : i + taken]))
        i += taken
    return merged
