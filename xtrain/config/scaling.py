"""The scaling rule of the `speedrun` preset: from a model's depth to its other keys.

The constants are fitted to runs on English novels. docs/speed.md#the-scaling-rule has the method.
"""

import math
from collections.abc import Mapping
from typing import Any

DEFAULT_LAYERS = 4
VOCABULARY = 8192  # the preset's
SHORTEST_CONTEXT, LONGEST_CONTEXT = 64, 1024
FEW_EPOCHS = 2  # in so many, a model learns little by heart
WEIGHT_DECAY = 0.08
NUMBERS = (
    *("model.layers", "model.width", "model.heads", "model.context", "model.window"),
    *("optim.lr", "optim.embedding_lr", "optim.muon_lr", "optim.warmup", "optim.weight_decay"),
    *("train.batch", "train.steps", "train.eval_every", "train.save_every"),
)
KEYS = (*NUMBERS, "optim.groups")


def width_for(layers: int) -> int:
    """64 for each layer. Beyond the small models it is rounded up, to hold heads of 128."""
    return 64 * layers if layers <= 4 else 128 * math.ceil(layers / 2)


def weights_for(layers: int, vocabulary: int = VOCABULARY) -> int:
    """Those that a token is multiplied by: twelve squares in each block, and the head."""
    width = width_for(layers)
    return width * (12 * layers * width + vocabulary)


def tokens_for(layers: int) -> float:
    """The run for which this depth is the best, in tokens that are seen once. That is 5 for each
    of a million weights, and 12 for each of a hundred million."""
    weights = weights_for(layers)
    return 5 * weights * (weights / 1e6) ** 0.19


def keys_for(given: Mapping[str, Any], tokens: float, epochs: float) -> dict[str, Any]:
    """A value for each of KEYS, for a run on so many tokens, or with 0, on what suits the depth.
    Those of NUMBERS that are `given` stay as they are, and the rest follow from them."""
    keys = dict(given)
    layers = keys.setdefault("model.layers", DEFAULT_LAYERS)
    width = keys.setdefault("model.width", width_for(layers))
    keys.setdefault("model.heads", width // math.gcd(width, 128 if width > 256 else 64))

    # A longer run can average more tokens in each step, and still have enough steps.
    tokens = tokens or tokens_for(layers)
    step_tokens = 4096 * (tokens / 2e6) ** (2 / 3)
    length = min(max(step_tokens / 14, SHORTEST_CONTEXT), LONGEST_CONTEXT)  # 14 sequences or more
    context = keys.setdefault("model.context", 2 ** math.floor(math.log2(length)))
    keys.setdefault("model.window", max(context // 8, 64))
    batch = keys.setdefault("train.batch", _round(step_tokens / context))
    steps = keys.setdefault("train.steps", max(round(tokens / (batch * context)), 1))
    keys.setdefault("train.eval_every", max(steps // 5, 250))
    keys.setdefault("train.save_every", keys["train.eval_every"])

    # Muon's learning rate suits every width. AdamW's must fall as the model gets wider.
    keys.setdefault("optim.muon_lr", 0.03)
    keys.setdefault("optim.lr", round(0.004 * math.sqrt(768 / width), 5))
    keys.setdefault("optim.embedding_lr", round(0.5 * math.sqrt(768 / width), 3))
    keys.setdefault("optim.warmup", min(20, steps // 10))
    if epochs <= FEW_EPOCHS:
        return {"optim.weight_decay": WEIGHT_DECAY, "optim.groups": ()} | keys
    return _against_memorising(keys, steps / epochs) | keys


def _against_memorising(keys: Mapping[str, Any], epoch_steps: float) -> dict[str, Any]:
    """Decay the weights so fast that they forget a passage before they meet it again. Above all
    the embeddings, which hold most of them."""

    def decay(rate_in_an_epoch: float, lr: float) -> float:
        return round(min(rate_in_an_epoch / epoch_steps, 0.1) / lr, 4) if lr else 0.0

    lr = keys["optim.embedding_lr"] or keys["optim.lr"]
    groups = (
        {"params": "*_embedding", "lr": lr, "weight_decay": decay(5, lr)},
        {"params": "head", "weight_decay": decay(1, keys["optim.lr"])},
    )
    of_matrices = max(decay(2.5, keys["optim.muon_lr"]), WEIGHT_DECAY)
    return {"optim.weight_decay": of_matrices, "optim.groups": groups}


def _round(rows: float) -> int:
    """To 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., which divide well among ranks and micro-batches."""
    unit = 2 ** max(math.floor(math.log2(rows)) - 1, 0)
    return max(round(rows / unit), 1) * unit
