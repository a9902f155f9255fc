"""How well a model predicts a text: the loss over many windows, or the likelihood of endings."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from xtrain import backend, nn, ops
from xtrain.autograd import no_grad
from xtrain.backend.types import Array, Shape, int32, round_up
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError
from xtrain.forward_pass import Batch, ForwardPass
from xtrain.ops.loss import IGNORED
from xtrain.tensor import Tensor
from xtrain.user_model.interface import checked_logits

TOKENS_AT_ONCE = 2048  # or one sequence, if that is longer
FEW_TOKENS = 256  # a pass over fewer costs about as much, whatever padding it has

Ids = tuple[int, ...]
Guard = Callable[[str], contextlib.AbstractContextManager]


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


class Ending(NamedTuple):
    """The last `len(targets)` positions of `inputs` predict `targets`."""

    inputs: Ids
    targets: Ids


class Scorer:
    """Runs a model in eval mode, on batches of few shapes so that a GPU can replay them.

    Logits beyond the tokenizer's vocabulary are padding, and have no probability. A batch whose
    rows are the longest so far runs inside `guard(remedy)`, which may refuse it for lack of memory.
    """

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, guard: Guard | None = None) -> None:
        self.model, self.tokenizer, self.vocab = model, tokenizer, tokenizer.vocab_size
        self._guard = guard or contextlib.nullcontext
        self._longest = 0  # of the sequences that have passed the guard
        self._summed_loss = backend.replay(self._compute_summed_loss)
        self._token_losses = backend.replay(self._compute_token_losses)

    @property
    def captured(self) -> bool:
        return self._summed_loss.captured or self._token_losses.captured

    def clear(self) -> None:
        """Forget the graphs, for when the model is going to do other work."""
        self._summed_loss.clear()
        self._token_losses.clear()

    def _logits(self, ids: Tensor) -> Tensor:
        with nn.Evaluating(self.model):
            return checked_logits(self.model(ids), ids.shape, self.vocab)

    @contextlib.contextmanager
    def _guarded(self, length: int, remedy: str) -> Iterator[None]:
        with self._guard(remedy) if length > self._longest else contextlib.nullcontext():
            yield
        self._longest = max(self._longest, length)

    # ---- The loss of a text ----

    def windows(
        self, inputs: np.ndarray, targets: np.ndarray, *layout: np.ndarray, rows: int
    ) -> Score:
        """Score windows (N, T), `rows` at a time. Packed ones also have positions and documents."""
        length, nats = inputs.shape[1], 0.0
        for start in range(0, len(inputs), rows):
            batch = np.zeros((2 + len(layout), rows, length), int32)
            batch[1] = IGNORED  # the last batch is filled up with rows that add nothing
            for part, values in zip(batch, (inputs, targets, *layout), strict=True):
                part[: len(values) - start] = values[start : start + rows]
            with self._guarded(length, f"Lower --context from {length:,}"):
                nats += backend.to_numpy(self._summed_loss(batch)).item()
        tokens = int(np.count_nonzero(targets != IGNORED))
        return Score(nats, tokens, self.tokenizer.count_bytes(targets, inputs))

    @no_grad()
    def _compute_summed_loss(self, parts: Array) -> Array:
        """Asked only for the sum, fusion never holds all the logits at once."""
        inputs, targets, *layout = (Tensor(parts[i]) for i in range(parts.shape[0]))
        positions, documents = layout or (None, None)
        with ForwardPass(Batch(inputs, targets, positions, documents)):
            logits = self._logits(inputs)
        count = Tensor(backend.one())
        return ops.cross_entropy(logits, targets, count, self.vocab, final=True).array

    # ---- The likelihood of endings ----

    def endings(
        self,
        endings: Sequence[Ending],
        tokens: int = TOKENS_AT_ONCE,
        greedy: bool = False,
        bar: bool = True,
    ) -> list[tuple[float, bool]]:
        """For each, its summed log-probability and, if `greedy` is asked for, whether every target
        is the likeliest token. A batch has about `tokens` tokens."""
        by_inputs: dict[Ids, list[Ending]] = {}  # choices of one token share a row
        for ending in dict.fromkeys(endings):
            by_inputs.setdefault(ending.inputs, []).append(ending)
        found: dict[Ending, tuple[float, bool]] = {}
        with progress_bar(sum(map(len, by_inputs)), bar) as progress:
            for shape, rows in _batches(list(by_inputs), tokens):
                found |= self._score_rows(shape, [by_inputs[row] for row in rows], greedy)
                progress.update(sum(map(len, rows)))
        return [found[ending] for ending in endings]

    def _score_rows(
        self, shape: Shape, rows: list[list[Ending]], greedy: bool
    ) -> dict[Ending, tuple[float, bool]]:
        ids, length = np.zeros(shape, int32), shape[1]
        indices: list[int] = []  # of the positions that predict a target, among all B * T
        targets: list[int] = []
        spans: dict[Ending, slice] = {}  # each ending's part of those two lists
        for row, endings in enumerate(rows):
            inputs = endings[0].inputs
            ids[row, : len(inputs)] = inputs  # the padding comes after, where none of them looks
            end = row * length + len(inputs)
            for ending in endings:
                spans[ending] = slice(len(targets), len(targets) + len(ending.targets))
                indices += range(end - len(ending.targets), end)
                targets += ending.targets

        wanted = np.array([indices, targets], int32)
        if backend.current().graph:  # each length of `wanted` needs a graph, so keep those few
            padding = -len(targets) % max(1, ids.size // 4)
            wanted = np.pad(wanted, [(0, 0), (0, padding)])
        with self._guarded(length, f"Score sequences shorter than {length:,} tokens"):
            losses, *likeliest = map(backend.to_numpy, self._token_losses(ids, wanted, greedy))
        if np.isnan(losses[: len(targets)]).any():
            raise XtrainError("the model's logits are not finite: its weights are damaged")
        scores = {}
        for ending, span in spans.items():
            is_greedy = greedy and tuple(likeliest[0][span]) == ending.targets
            scores[ending] = -float(losses[span].sum(dtype=np.float64)), is_greedy
        return scores

    @no_grad()
    def _compute_token_losses(self, ids: Array, wanted: Array, greedy: bool) -> tuple[Array, ...]:
        """Each target's loss (N,) and, with `greedy`, the likeliest token in its place."""
        indices, targets = Tensor(wanted[0]), Tensor(wanted[1])
        logits = self._logits(Tensor(ids))
        logits = logits.reshape(-1, logits.shape[-1])[indices]  # (N, V). Fusion makes only these
        losses = ops.cross_entropy(logits, targets, vocab=self.vocab, reduction="none")
        if greedy:
            return losses.array, ops.argmax(logits[:, : self.vocab], -1).array
        return (losses.array,)


def _batches(rows: list[Ids], tokens: int) -> Iterator[tuple[Shape, list[Ids]]]:
    """Rows of like length go together, the longest first. Each batch comes with its shape."""
    rows, start = sorted(rows, key=len, reverse=True), 0
    while start < len(rows):
        length = len(rows[start])
        if backend.current().graph:  # each shape needs a graph, so keep those few
            length = min(round_up(length, 16), len(rows[0]))
            count = min(max(1, tokens // length), len(rows))
        else:  # padding costs as much as text, so a batch ends early where its rows get short
            candidates = enumerate(rows[start : start + max(1, tokens // length)])
            count = sum(len(x) > 0.9 * length or n * length < FEW_TOKENS for n, x in candidates)
        yield (count, length), rows[start : start + count]
        start += count


def progress_bar(total: int | None = None, shown: bool = True) -> tqdm:
    """Counts tokens, if standard error is a terminal and the work takes more than a second."""
    disable = None if shown else True
    return tqdm(total=total, unit=" tokens", unit_scale=True, disable=disable, leave=False, delay=1)
