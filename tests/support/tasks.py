"""Multiple-choice questions, a model to ask, and the reference score of an answer."""

import numpy as np
import scipy.special
import scipy.stats

import xtrain
from tests.support.runs import TEXT
from xtrain import nn
from xtrain.data import Tokenizer

BYTES = Tokenizer.from_bytes()


def questions(count, longest=12):
    """Prompts from the fixture's text, each with its own continuation among those of others."""
    rng, words, rows = np.random.default_rng(0), TEXT.split(), []
    for _ in range(count):
        starts = rng.integers(longest, len(words) - 3, rng.integers(2, 5))
        choices = [" " + " ".join(words[at : at + rng.integers(1, 3)])[:14] for at in starts]
        end = starts[answer := int(rng.integers(len(starts)))]
        prompt = " ".join(words[end - rng.integers(1, longest) : end])
        rows.append({"prompt": prompt, "choices": choices, "answer": answer})
    return rows


def one_by_one(model, ending, vocab):
    """An ending's log-probability and whether it is greedy: alone, unpadded, and in float64."""
    with xtrain.no_grad():
        logits = model(xtrain.tensor([ending.inputs])).numpy()[0, -len(ending.targets) :, :vocab]
    logs = scipy.special.log_softmax(logits.astype(np.float64), -1)
    return logs[range(len(logs)), ending.targets].sum(), tuple(logs.argmax(-1)) == ending.targets


class Bigram(nn.Module):
    """It has no config and no cache, and the columns that only pad have the largest logits."""

    def __init__(self, vocab):
        table = np.random.default_rng(0).standard_normal((vocab, vocab + 7), np.float32)
        table[:, vocab:] = 30
        self.table, self.dropout = xtrain.tensor(table), nn.Dropout(0.5)

    def forward(self, ids):
        return self.dropout(self.table[ids])
