"""The real trainer, at a size that a learner's own parts can drive in a second."""

import contextlib
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from xtrain import XtrainError
from xtrain.config import apply_overrides, config_from_dict
from xtrain.data import Corpus, Split, Tokenizer
from xtrain.trainer import Trainer

_TINY = {
    "data": {"path": "builtin:python", "tokenizer": "byte"},
    "model": {"layers": 1, "heads": 2, "width": 32, "context": 16},
    "optim": {"lr": 0.01, "min_lr": 0.001, "warmup": 5},
    "train": {"steps": 100, "batch": 8, "accumulate": 1, "seed": 0, "eval_tokens": 2048},
    "compute": {"device": "cpu"},
}


def tiny_trainer(*overrides: str, text: str = "", **parts: Any) -> Trainer:
    """A `Trainer` on the CPU, for a one-layer model that reads Python's own source byte by byte.

    `overrides` are as on the command line: "model.width=8". With `text`, it reads that instead, one
    character a token. `parts` are the Trainer's own `model=`, `optimizer=` and `gemm=`.
    """
    config = config_from_dict(_TINY)
    if text:
        tokenizer = Tokenizer.from_characters(text)
        config = apply_overrides(config, [f"model.vocab_size={tokenizer.vocab_size}"])
        parts["corpus"] = Corpus(
            tokenizer, Split(np.array(tokenizer.encode(text))), None, "", Path()
        )
    return Trainer(apply_overrides(config, overrides), **parts)


def losses(trainer: Trainer, steps: int) -> list[float]:
    """Take `steps` steps, and return the loss of each."""
    found = []
    for _ in range(steps):
        trainer.step()
        found.append(trainer.metrics()["loss"])
    return found


def copy_weights(engines: Any, model: Any) -> None:
    """Give a GPT of the learner's trainer the weights of xtrain's GPT-2 of the same sizes."""
    vocab = model.tokens.weight.shape[0]  # xtrain may pad its own with rows that no token has
    pairs = [
        (model.tokens.weight, engines.token_embedding.weight.numpy()[:vocab]),
        (model.positions, engines.position_embedding.weight.numpy()),
        (model.final_norm.weight, engines.final_norm.weight.numpy()),
    ]
    for block, theirs in zip(model.blocks, engines.blocks, strict=True):
        pairs += paired_weights(theirs, block)
    for weight, values in pairs:
        weight.data[:] = values


def paired_weights(engines: Any, part: Any) -> list[tuple[Any, np.ndarray]]:
    """For a block or a part of one: each of the learner's weights, and xtrain's values for it."""
    pairs = []
    for name, values in engines.named_parameters():
        names = [name.replace("qkv", x) for x in "qkv"] if "qkv" in name else [name]
        for name, rows in zip(names, np.split(values.numpy(), len(names)), strict=True):
            pairs.append((attrgetter(name)(part), rows))
    return pairs


@contextlib.contextmanager
def swap(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Put `function` in the place of `owner.name` for a `with` block, which must call it.

    Otherwise a curve that is labelled "yours" could be the engine's own, and would look right.
    """
    called = False

    def noting(*args: Any, **options: Any) -> Any:
        nonlocal called
        called = True
        return function(*args, **options)

    with mock.patch.object(owner, name, noting):
        yield
    if not called:
        raise XtrainError(f"{name} was swapped for another function, but nothing called it")
