"""The scaling rule of the `speedrun` preset: from a model's depth to its other keys.

The constants are fitted to runs on English novels. docs/speed.md#the-scaling-rule has the method.
"""

import math
from collections.abc import Mapping
from typing import Any

DEFAULT_LAYERS = 4
HEAD_SIZE = 64
KEYS = (
    *("model.layers", "model.width", "model.heads", "model.context", "model.window"),
    *("optim.lr", "optim.embedding_lr", "optim.muon_lr"),
    *("train.batch", "train.steps", "train.eval_every", "train.save_every"),
)


def width_for(layers: int) -> int:
    return HEAD_SIZE * layers


def tokens_for(layers: float) -> float:
    """The length of the run for which this depth is the best."""
    return 2e5 * layers**3


def keys_for(given: Mapping[str, Any], tokens: float = 0) -> dict[str, Any]:
    """A value for each of KEYS, for a run on so many tokens. What is `given` stays as it is, and
    the rest follows from it."""
    keys = dict(given)
    layers = keys.setdefault("model.layers", DEFAULT_LAYERS)
    width = keys.setdefault("model.width", width_for(layers))
    keys.setdefault("model.heads", width // math.gcd(width, HEAD_SIZE))
    tokens = tokens or tokens_for(layers)

    # A longer run can average more tokens in each step, and still have enough steps.
    step_tokens = 3 * math.sqrt(tokens)
    context = keys.setdefault("model.context", 1024 if step_tokens > 6000 else 256)
    keys.setdefault("model.window", max(context // 4, 1))
    batch = keys.setdefault("train.batch", _round(step_tokens / context))
    steps = keys.setdefault("train.steps", max(round(tokens / (batch * context)), 1))
    keys.setdefault("train.eval_every", max(steps // 5, 250))
    keys.setdefault("train.save_every", keys["train.eval_every"])

    keys.setdefault("optim.muon_lr", 0.04)
    keys.setdefault("optim.lr", round(0.004 * math.sqrt(768 / width), 5))
    keys.setdefault("optim.embedding_lr", round(0.6 * math.sqrt(768 / width), 3))
    return keys


def _round(rows: float) -> int:
    """To 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., which divide well among ranks and micro-batches."""
    unit = 2 ** max(math.floor(math.log2(rows)) - 1, 0)
    return max(round(rows / unit), 1) * unit
