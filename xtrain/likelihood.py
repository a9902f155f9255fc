"""The log-probability that a model gives to the end of each of many sequences."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from xtrain import backend, memory, nn, ops
from xtrain.autograd import no_grad
from xtrain.backend.types import Destination, float32, int32, round_up
from xtrain.errors import XtrainError
from xtrain.nn import Evaluating
from xtrain.tensor import Tensor
from xtrain.user_model import own

TOKENS_AT_ONCE = 2048  # or one sequence, if that is longer


class Ending(NamedTuple):
    """The last `len(targets)` positions of `inputs` predict `targets`."""

    inputs: tuple[int, ...]
    targets: tuple[int, ...]


class Likelihood:
    """Scores endings in batches of like length. Columns from `vocab` on have no probability."""

    def __init__(
        self, model: nn.Module, vocab: int, tokens: int = TOKENS_AT_ONCE, greedy: bool = False
    ) -> None:
        self.model, self.vocab, self.tokens, self.greedy = model, vocab, tokens, greedy
        self._passes: dict[tuple[int, int, int], _Pass] = {}

    def __call__(self, endings: Sequence[Ending], bar: bool = True) -> list[tuple[float, bool]]:
        """For each: its summed log-probability and, if `greedy` was asked for, whether every
        target is the likeliest token."""
        sharing: dict[tuple[int, ...], list[Ending]] = {}  # choices of one token share a row
        for ending in dict.fromkeys(endings):
            sharing.setdefault(ending.inputs, []).append(ending)
        found: dict[Ending, tuple[float, bool]] = {}
        shown = dict(unit=" tokens", unit_scale=True, disable=None if bar else True, leave=False)
        with tqdm(total=sum(map(len, sharing)), delay=1, **shown) as progress:
            for shape, rows in self._batches(sorted(sharing, key=len, reverse=True)):
                found |= self._score(shape, [sharing[row] for row in rows])
                progress.update(sum(map(len, rows)))
        return [found[ending] for ending in endings]

    def _batches(self, rows: list[tuple[int, ...]]) -> Iterator[tuple[tuple[int, int], list]]:
        """Each batch's shape and rows, of `rows` that come longest first."""
        at = 0
        while at < len(rows):
            length = len(rows[at])
            if backend.current().graph:  # it is replayed only in its own shape, so keep those few
                length = min(round_up(length, 16), len(rows[0]))
                count = min(max(1, self.tokens // length), len(rows))
            else:  # padding costs as much as text, so a batch ends early where its rows get short
                some = rows[at : at + max(1, self.tokens // length)]
                count = sum(len(x) > 0.9 * length or n * length < 256 for n, x in enumerate(some))
            yield (count, length), rows[at : at + count]
            at += count

    def _score(
        self, shape: tuple[int, int], rows: list[list[Ending]]
    ) -> dict[Ending, tuple[float, bool]]:
        ids, places, targets, spans = np.zeros(shape, int32), list[int](), list[int](), {}
        for row, endings in enumerate(rows):
            inputs = endings[0].inputs
            ids[row, : len(inputs)] = inputs  # the padding comes after, where none of them looks
            end = row * shape[1] + len(inputs)
            for ending in endings:
                spans[ending] = slice(len(targets), len(targets) + len(ending.targets))
                places += range(end - len(ending.targets), end)
                targets += ending.targets
        losses, likeliest = self._run(ids, np.array([places, targets], int32))
        if np.isnan(losses).any():
            raise XtrainError("the model's logits are not finite: its weights are damaged")
        return {
            ending: (-float(losses[at].sum()), tuple(likeliest[at]) == ending.targets)
            for ending, at in spans.items()
        }

    def _run(self, ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        count = wanted.shape[1]
        padded = round_up(count, max(1, ids.size // 4)) if backend.current().graph else count
        with contextlib.ExitStack() as stack:
            if not self._passes:  # the first batch has the longest rows
                remedy = f"Score sequences shorter than {ids.shape[1]:,} tokens"
                stack.enter_context(memory.refusing(backend.free_memory(), remedy))
            if (key := (len(ids), ids.shape[1], padded)) not in self._passes:
                self._passes[key] = _Pass(self, *key)
            return self._passes[key](ids, np.pad(wanted, [(0, 0), (0, padded - count)]))[:, :count]


class _Pass:
    """The model on ids (B, T), read at N places. Its arrays stay where they are, for a replay."""

    def __init__(self, owner: Likelihood, rows: int, length: int, places: int) -> None:
        self.model, self.vocab, self.greedy = owner.model, owner.vocab, owner.greedy
        self.ids = backend.empty((rows, length), int32)
        self.wanted = backend.empty((2, places), int32)  # places among the B * T, and targets
        self.found = backend.full((2, places), -1, float32)  # losses, and the likeliest tokens
        self.replay = backend.replayable(self._forward)

    def __call__(self, ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        backend.write(self.ids, ids)
        backend.write(self.wanted, wanted)
        self.replay()
        return backend.to_numpy(self.found).astype(np.float64)

    @no_grad()
    def _forward(self) -> None:
        places, targets = Tensor(self.wanted[0]), Tensor(self.wanted[1])
        with Evaluating(self.model):
            logits = own.checked(self.model(Tensor(self.ids)), self.ids.shape, self.vocab)
        logits = logits.reshape(-1, logits.shape[-1])[places]  # (N, V)
        losses = ops.cross_entropy(logits, targets, vocab=self.vocab, reduction="none")
        backend.deposit(losses.array, Destination(self.found[0]))
        if self.greedy:
            likeliest = ops.argmax(logits[:, : self.vocab], -1)
            backend.deposit(likeliest.array, Destination(self.found[1]))
