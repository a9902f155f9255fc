"""A corpus of the user's own examples, such as preference pairs, for an objective of their own."""

import hashlib
import math
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from xtrain.backend.types import ceil_div
from xtrain.data.cache import digest
from xtrain.data.corpus import Corpus
from xtrain.data.splits import IGNORED, Batch, Split, shuffled_rows
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError


class Arrays(Split):
    """Inputs and targets, (examples, ..., T). A batch takes whole examples."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        super().__init__(inputs.reshape(-1))
        self.inputs, self.targets = inputs, targets

    def batch(self, seed: int, step: int, batch: int, context: int) -> Batch:
        rows = shuffled_rows(seed, step, batch, len(self.inputs))
        return self.inputs[rows], self.targets[rows]

    def windows(self, context: int, limit: int = 0) -> Batch:
        stop = ceil_div(limit, math.prod(self.inputs.shape[1:])) if limit else None
        return self.inputs[:stop], self.targets[:stop]

    def check_fit(self, context: int, has_objective: bool) -> None:
        shape = self.inputs.shape
        if shape[-1] > context:
            raise XtrainError(f"model.context = {context}, but the examples have shape {shape}")
        if len(shape) > 2 and not has_objective:
            raise XtrainError(
                f"examples of shape {shape} need an objective: expected (examples, T)"
            )

    def epochs(self, rows: int, context: int) -> float:
        return rows / len(self.inputs)


def from_arrays(
    tokenizer: Tokenizer,
    train: tuple[ArrayLike, ArrayLike],
    val: tuple[ArrayLike, ArrayLike] | None = None,
) -> Corpus:
    """A corpus of your own examples. Each split is a pair `(inputs, targets)`.

    Both are ids of the shape `(examples, ..., T)`, and the target -1 is ignored.
    """
    training = _split("train", train, tokenizer.vocab_size)
    validation = None if val is None else _split("val", val, tokenizer.vocab_size)
    arrays = [x for split in (training, validation) if split for x in (split.inputs, split.targets)]
    fingerprint = digest([(x.shape, hashlib.sha256(x.data).hexdigest()) for x in arrays])
    sources = (f"{len(training.inputs):,} examples of shape {training.inputs.shape[1:]}",)
    return Corpus(tokenizer, training, validation, fingerprint, Path(), sources)


def _split(name: str, arrays: tuple[ArrayLike, ArrayLike], vocab: int) -> Arrays:
    try:
        inputs, targets = map(np.asarray, arrays)
    except (TypeError, ValueError):
        raise XtrainError(f"{name}: expected (inputs, targets), padded to one length") from None
    if inputs.shape != targets.shape or inputs.ndim < 2 or inputs.size == 0:
        raise XtrainError(
            f"{name} has inputs {inputs.shape} and targets {targets.shape}: "
            "expected one shape, (examples, ..., T), that is not empty"
        )
    for what, ids, lowest in ("inputs", inputs, 0), ("targets", targets, IGNORED):
        if ids.dtype.kind not in "iu" or ids.min() < lowest or ids.max() >= vocab:
            raise XtrainError(f"{name}'s {what}: expected integers from {lowest} to {vocab - 1}")
    return Arrays(inputs.astype(np.int32, order="C"), targets.astype(np.int32, order="C"))
