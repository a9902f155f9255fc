"""How well a model predicts held-out text."""

import dataclasses
import math

import numpy as np

from xtrain import backend, nn, ops
from xtrain.autograd import no_grad
from xtrain.backend.types import Array, int32
from xtrain.data import Tokenizer
from xtrain.nn import Evaluating
from xtrain.tensor import Tensor
from xtrain.user_model import own, packing


@dataclasses.dataclass(frozen=True)
class Score:
    nats: float  # the summed loss
    tokens: int
    text_bytes: int

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.nats + other.nats, self.tokens + other.tokens, self.text_bytes + other.text_bytes
        )

    @property
    def loss(self) -> float:
        return self.nats / max(self.tokens, 1)

    @property
    def bits_per_byte(self) -> float:
        """Unlike the loss, this can be compared between tokenizers."""
        return self.nats / math.log(2) / max(self.text_bytes, 1)


class Scorer:
    """Scores any number of windows, `rows` at a time, always in one shape so that it can replay.

    A window has 2 `planes`, inputs and targets. A packed one also has positions and documents.
    """

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, rows: int, context: int) -> None:
        self.model, self.tokenizer, self.rows = model, tokenizer, rows
        self._forward = backend.replay(self._score_rows)

    def __call__(self, inputs: np.ndarray, targets: np.ndarray, *layout: np.ndarray) -> Score:
        rows, nats = self.rows, 0.0
        for at in range(0, len(inputs), rows):
            padding = (0, max(0, at + rows - len(inputs))), (0, 0)
            some = (
                np.pad(inputs[at : at + rows], padding),
                np.pad(targets[at : at + rows], padding, constant_values=-1),
                *(np.pad(plane[at : at + rows], padding) for plane in layout),
            )
            nats += Tensor(self._forward(np.stack(some).astype(int32))).item()
        return Score(
            nats, int(np.count_nonzero(targets != -1)), self.tokenizer.count_bytes(targets, inputs)
        )

    @no_grad()
    def _score_rows(self, tokens: Array) -> Array:
        inputs, targets, *layout = (Tensor(tokens[i]) for i in range(tokens.shape[0]))
        vocab = self.tokenizer.vocab_size
        model = packing.with_layout(self.model, *layout) if layout else self.model
        with Evaluating(self.model):
            logits = own.checked(model(inputs), inputs.shape, vocab)
        nats = ops.cross_entropy(logits, targets, Tensor(backend.one()), vocab, final=True)
        return nats.array
