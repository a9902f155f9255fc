"""What a layer may need to know about the forward pass that it is a part of.

Random ops need a key, and attention needs to know where the documents of a packed sequence
begin. Handing those from layer to layer would clutter every model, so the training step leaves them
here, and a layer asks `current()`.
"""

import copy
import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from xtrain import backend
from xtrain.backend.types import Array, Mask, Shape, int32
from xtrain.context import Variable
from xtrain.tensor import Tensor


class Batch(NamedTuple):
    """B sequences of T tokens: a whole batch, or a micro-batch that was split from one."""

    inputs: Tensor  # (B, T) ids
    targets: Tensor  # (B, T): the id that follows each input, or -1 where nothing is to be learnt
    # If several examples are packed into one sequence:
    positions: Tensor | None = None  # (B, T), from 0 in each example
    documents: Tensor | None = None  # (B, T), equal within an example
    # A micro-batch divides its losses by the whole batch's counts, so that gradients just add up.
    total_targets: Tensor | None = None  # those that are not -1. None: count them here
    total_sequences: Tensor | int | None = None  # None: B
    # With a key, random numbers depend on these two alone, and not on how the batch is split.
    dropout_key: Array = None  # from `dropout_key`. None: follow `manual_seed`
    first_sequence: int = 0  # the index of row 0 in the whole batch

    def with_totals(self) -> "Batch":
        """With both totals filled in."""
        targets, sequences = self.total_targets, self.total_sequences
        if targets is None:
            targets = (self.targets >= 0).sum().clamp(min=1)
        if sequences is None:
            sequences = len(self.inputs)
        return self._replace(total_targets=targets, total_sequences=sequences)

    def split(self, parts: int) -> list["Batch"]:
        """Micro-batches for gradient accumulation, whose sizes differ by one at most."""
        whole, size = self.with_totals(), len(self.inputs)
        if not 1 <= parts <= size:
            raise ValueError(f"cannot split {size} sequences into {parts} micro-batches")
        return [whole._rows(size * i // parts, size * (i + 1) // parts) for i in range(parts)]

    def _rows(self, start: int, stop: int) -> "Batch":
        return self._replace(
            inputs=self.inputs[start:stop],
            targets=self.targets[start:stop],
            positions=None if self.positions is None else self.positions[start:stop],
            documents=None if self.documents is None else self.documents[start:stop],
            first_sequence=self.first_sequence + start,
        )


def check_totals(micro_batches: Sequence[Batch]) -> None:
    """Micro-batches that each divided by their own counts would add up to too large a loss."""
    lacking = [x.total_targets is None or x.total_sequences is None for x in micro_batches]
    if len(micro_batches) > 1 and any(lacking):
        raise ValueError("several micro-batches need the whole batch's totals: use `batch.split`")


@dataclasses.dataclass
class Generator:
    """Random numbers that depend on the seed alone: not on the device, the threads or the ranks.

    A first reading needs only this: `next_mask` gives each dropout a mask of its own. The
    arithmetic keeps the masks the same however the batch is split.
    """

    seeds: np.random.SeedSequence  # for initial weights
    key: Array = None  # for dropout and `ops/random.py`, or None to take one from `seeds`
    first_sequence: int = 0
    batch_shape: Shape = (0,)  # of the micro-batch's inputs, if there is one
    dropouts: int = 0  # so far. Each gets another mask
    draws: int = 0  # likewise, of random tensors

    def next_mask(self, p: float, rows: Shape) -> Mask | None:
        """The mask of a dropout with rate `p`, or None if that drops nothing.

        `rows` is the shape except for its last axis. Its axis 0 has one entry for each sequence,
        or the same number for each.
        """
        if not 0 <= p < 1:
            raise ValueError(f"a dropout rate is from 0 to below 1, not {p}")
        if p == 0:
            return None
        self.dropouts += 1
        rows_per_sequence = math.prod(rows[1:])
        sequences = self.batch_shape[0]
        if rows and sequences and rows[0] % sequences == 0:
            rows_per_sequence *= rows[0] // sequences
        first_row = self.first_sequence * rows_per_sequence
        return Mask(self._key(), self.dropouts, first_row, int(p * 2**32), scale=1 / (1 - p))

    def next_draw(self, shape: Shape) -> tuple[Array, int, int]:
        """For a random tensor: the key, the draw's number, and that of its first element.

        If axis 0 counts the micro-batch's sequences or its tokens, the elements are numbered as in
        the whole batch. Any other draw is the same for every micro-batch.
        """
        self.draws += 1
        first = 0
        counts = itertools.accumulate(self.batch_shape, operator.mul)  # B, then B * T
        if shape and shape[0] in counts:
            first = self.first_sequence * math.prod(shape) // max(self.batch_shape[0], 1)
        return self._key(), self.draws, first

    def _key(self) -> Array:
        if self.key is not None:
            return self.key
        return backend.array(self.seeds.generate_state(1).view(int32))


class ForwardPass:
    """Call a model inside `with ForwardPass(batch, model.modules()):`.

    A module adds to the loss by leaving a sum over its sequences in its attribute `extra_loss`, as
    a mixture of experts does for its balance loss. The pass collects those of `modules`.
    """

    def __init__(
        self,
        batch: Batch | None = None,
        modules: Iterable[object] = (),
        random: Generator | None = None,
    ) -> None:
        self.batch = batch
        self.positions = batch.positions if batch else None
        self.documents = batch.documents if batch else None
        self.token_weights: Tensor | None = None  # `models/padding.py` keeps its result here
        self.random: Generator = random or current().random
        if batch and batch.dropout_key is not None:
            self.random = Generator(
                self.random.seeds, batch.dropout_key, batch.first_sequence, batch.inputs.shape
            )
        # Modules never clear their `extra_loss`, so we note what was there before this pass.
        self._before = [(module, vars(module).get("extra_loss")) for module in modules]

    def __enter__(self) -> Self:
        self._entered = _current.using(self)
        self._entered.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.__exit__(None, None, None)
        del self._entered

    def with_extra_losses(self, loss: Tensor) -> Tensor:
        """`loss` plus the modules' terms, each divided by the whole batch's number of sequences."""
        assert self.batch is not None
        sequences = self.batch.total_sequences
        if sequences is None:
            sequences = len(self.batch.inputs)
        for term in self.declared_losses():
            if term is not None:
                loss = loss + (term.reshape(()) if isinstance(term, Tensor) else term) / sequences
        return loss

    def declared_losses(self) -> list[Tensor | float | None]:
        """For each module that has an `extra_loss`, that term, or None if this pass has none."""
        terms = []
        for module, before in self._before:
            if hasattr(module, "extra_loss"):
                term = module.extra_loss
                # If it is still the tensor that an earlier pass computed, the module did not renew
                # it. A number or a leaf tensor counts in every pass.
                is_stale = term is before and isinstance(term, Tensor) and term.origin is not None
                terms.append(None if is_stale else term)
        return terms

    def snapshot(self) -> "ForwardPass":
        """A pass that will draw the random numbers that this one is about to draw."""
        again = copy.copy(self)
        again.random = dataclasses.replace(self.random, seeds=copy.copy(self.random.seeds))
        return again


def seeded(seed: int) -> ForwardPass:
    """A pass with no batch, which is what a model is in outside any other."""
    return ForwardPass(random=Generator(np.random.SeedSequence(seed)))


_current = Variable("forward_pass", seeded(0))
current = _current.get


def manual_seed(seed: int) -> None:
    """Seed initial weights, and any dropout or random tensor outside a trainer."""
    _current.set(seeded(seed))


def dropout_key(seed: int, step: int) -> np.ndarray:
    """One int32 for `Batch.dropout_key`, so that a resumed run draws the same numbers."""
    return np.random.SeedSequence([seed, step, 1]).generate_state(1).view(int32)
