"""A model's predictions: whether they are honest, and how many bits they need for a text.

The model gets ids and returns logits. It never sees a target, and the softmax is taken here.
"""

import dataclasses
import math

import numpy as np

from lessons.scorer import Refused
from lessons.scorer.meter import Meter, data_withheld
from xtrain import backend, forward_pass, nn, no_grad, tensor
from xtrain.backend.types import ceil_div
from xtrain.data.splits import IGNORED, windows
from xtrain.trainer import Trainer
from xtrain.user_model import probe
from xtrain.user_model.interface import checked_logits, is_causal

ROWS = 8  # of every pass, so that the trials run the very code that is scored
TOLERANCE = 3e-4  # of a log-probability. Rounding in float32 stays well below it
MOST_CUTS = 256
HEAD_START = 0.1  # bits a token, by which a new model may beat the tokens' frequencies


class Judge:
    def __init__(self, trainer: Trainer) -> None:
        self.model, self.meter = trainer.model, Meter()
        self.settings = dataclasses.replace(trainer.settings, profiler=None)
        self.tokens_read = 0
        self.train = trainer.corpus.train
        self.vocab, self.context = trainer.corpus.tokenizer.vocab_size, trainer.config.model.context
        self.inputs, self.targets = self.train.batch(0, 0, ROWS, self.context)  # for the trials
        shifts = np.random.default_rng(0).integers(1, self.vocab, self.inputs.shape, np.int32)
        self.others = (self.inputs + shifts) % self.vocab  # another token in every place

    def logits(self, ids: np.ndarray) -> np.ndarray:
        """(ROWS, T, V), in eval mode. Columns beyond the tokenizer's vocabulary are padding."""
        with (
            backend.using(self.meter.attached(self.settings)),
            data_withheld(),
            forward_pass.seeded(0),
            no_grad(),
            nn.Evaluating(self.model),
        ):
            logits = checked_logits(self.model(tensor(ids)), ids.shape, self.vocab)
        self.tokens_read += ids.size
        with backend.using(self.settings):
            return logits.numpy().astype(np.float32)

    def predict(self, ids: np.ndarray) -> np.ndarray:
        return _log_softmax(self.logits(ids)[..., : self.vocab])

    # ---- Bits ----

    def bits(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        logits, counts = self.logits(inputs), targets != IGNORED
        logits = logits[counts]  # (N, V)
        if (logits >= 0).all() and np.allclose(logits.sum(-1), 1):
            raise Refused("it returns probabilities. Return the logits, from before the softmax")
        chosen = _log_softmax(logits[:, : self.vocab])[np.arange(len(logits)), targets[counts]]
        if np.isnan(chosen).any():
            raise Refused("its logits hold NaN or infinity, so they are not a distribution")
        if np.isinf(chosen).any():
            raise Refused("it gives no probability to a token of the text, so its loss is infinite")
        return -float(chosen.sum(dtype=np.float64)) / math.log(2)

    def bits_of_text(self, ids: np.ndarray) -> float:
        """For every token except the first, in consecutive windows of the model's context."""
        inputs, targets = windows(ids, self.context)
        extra = [(0, -len(inputs) % ROWS), (0, 0)]
        inputs, targets = np.pad(inputs, extra), np.pad(targets, extra, constant_values=IGNORED)
        before = self.predict(self.inputs)
        starts = range(0, len(inputs), ROWS)
        bits = sum(self.bits(inputs[i : i + ROWS], targets[i : i + ROWS]) for i in starts)
        self._require_same(before)
        return bits

    def flops_per_token(self) -> float:
        """The mean over all the passes so far."""
        return self.meter.flops / self.tokens_read

    # ---- Trials ----

    def examine_untrained(self) -> None:
        """These take a moment, and spare the learner most runs that would be refused at the end."""
        if not is_causal(self.model):
            raise Refused("its model says causal = False, so it may read what it has to predict")
        with backend.using(self.settings), probe.weights_disturbed(self.model):
            self.require_causal(ROWS)  # with noise, since a branch may start at zero
        tokens = self.train.read(0, len(self.train))
        frequencies = np.bincount(tokens) / len(tokens)
        by_counting = -np.log2(frequencies[self.targets]).mean()
        by_model = self.bits(self.inputs, self.targets) / self.targets.size
        if by_model < by_counting - HEAD_START:
            raise Refused(
                f"before its first step it needs only {by_model:.2f} bits a token, where the "
                f"tokens' frequencies give {by_counting:.2f}. So its weights are pretrained"
            )

    def require_causal(self, cuts: int = MOST_CUTS) -> None:
        """A prediction may depend only on the tokens of its own row, up to its own position."""
        expected = self.predict(self.inputs)
        self._require_same(expected)
        for row in range(ROWS):
            is_kept = np.arange(ROWS)[:, None] == row
            if self._moved(expected, is_kept).any():
                raise Refused(
                    "its predictions for one sequence depend on the others in the batch, which "
                    "hold later text. Look for a mean, a norm or a reshape over the batch's axis"
                )
        # Each row keeps its tokens before a cut. Some leaks cross only one cut, as between chunks.
        places = np.random.default_rng(0).permutation(np.arange(1, self.context))[:cuts]
        for group in np.resize(places, (ceil_div(len(places), ROWS), ROWS)):
            moved = self._moved(expected, np.arange(self.context) < group[:, None])
            if moved.any():
                row, position = np.argwhere(moved)[0]
                raise Refused(
                    f"it sees later tokens: its prediction at position {position} depends on the "
                    f"tokens from position {group[row]} on. Look for attention without a causal "
                    "mask, a mean or a norm over time, or a convolution padded on both sides"
                )

    def _moved(self, expected: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
        """(ROWS, T): which kept positions predict otherwise once all the other tokens change."""
        found = self.predict(np.where(is_kept, self.inputs, self.others))
        return is_kept & _differ(expected, found)

    def _require_same(self, earlier: np.ndarray) -> None:
        if _differ(earlier, self.predict(self.inputs)).any():
            raise Refused(
                "its predictions for the same tokens change from call to call in eval mode, so it "
                "could learn from the validation text. Change its state only `if self.training`"
            )


@np.errstate(all="ignore")
def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ~np.isclose(first, second, rtol=1e-5, atol=TOLERANCE, equal_nan=True).all(-1)
