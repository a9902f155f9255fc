"""Fitting a run into memory, by trying it under a limit. docs/runs.md describes how."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from xtrain import backend, nn
from xtrain.activation_checkpointing import blocks_of, recompute
from xtrain.backend.types import HALVES, ceil_div
from xtrain.config import Config, ModelConfig
from xtrain.errors import XtrainError
from xtrain.models import build_model
from xtrain.models.sizes import weight_count
from xtrain.tensor import tensor

if TYPE_CHECKING:
    from xtrain.trainer import Trainer

GIB = 2**30
HEADROOM = 0.9  # of the free memory; the rest is for libraries, and for later steps that differ
MANY_TOKENS = 1 << 17  # in one piece. So many are more often a slip than a plan


class DoesNotFit(XtrainError):
    def __init__(self, needed: float, free: int, remedy: str) -> None:
        where = "GPU" if backend.current().device == "cuda" else "machine"
        super().__init__(
            f"this run needs more than {max(needed, free) / GIB:,.1f} GiB of memory, "
            f"and the {where} has {free / GIB:,.1f} GiB free for it. {remedy}"
        )


class Budget:
    """A rank's `free` bytes, and the pieces into which it cuts its `rows` of each batch."""

    def __init__(self, config: Config, rows: int, free: int, own_model: bool) -> None:
        self.rows, self.free, self.room = rows, free, HEADROOM * free
        self.held = self.peak = 0  # between steps, and at the most
        # On the CPU a save copies three of a weight's four numbers: all but its gradient.
        self._while_saving = 7 / 4 if backend.current().device == "cpu" else 1
        # Equal pieces use the same blocks of the pool, where two sizes would need two sets.
        divisors, asked = [n for n in range(1, rows + 1) if rows % n == 0], config.train.accumulate
        self._counts = divisors if asked == "auto" else [min(asked, rows)]  # not yet ruled out
        self._for_pieces = "Lower model.context, or make the model smaller"
        self.recomputed, self._recompute = 0, config.compute.recompute  # blocks, and the key
        if self._recompute is False:
            self._for_pieces += ', or set compute.recompute to "auto"'
        elif self._recompute == "auto" and self._counts[-1] < rows:
            self._recompute = False  # smaller pieces are the cheaper remedy
        if self._counts[-1] < rows:
            self._for_pieces = 'Raise train.accumulate, or set it to "auto"'
        self._for_weights = "Make the model smaller"
        if not own_model:
            self._for_weights = "Lower model.width or model.layers"
            self._check_stock_model(config)
        # Inputs and targets in int32, and the copies that drawing them makes.
        self._require(4 * 2 * 4 * config.train.batch * config.model.context, "Lower train.batch")

    def pieces(self) -> list[slice]:
        edges = [self.rows * i // self._counts[0] for i in range(self._counts[0] + 1)]
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Measure the making of the model and its optimizer."""
        with refusing(self.free, self._for_weights) as usage:
            yield
        self.held, self.peak = usage.kept, int(usage.kept * self._while_saving)
        self._require(self.peak, self._for_weights)

    def fit(self, trainer: "Trainer", work: Callable[[], Any]) -> Any:
        """Do `work`. While it runs out of memory, undo it and do it again in more pieces, and
        at last with its blocks recomputed.

        Ranks need not agree on theirs: one that tries again is merely late for the all-reduce.
        """
        if self._recompute is True and not self._start_recomputing(trainer.model):
            raise XtrainError(
                "compute.recompute = true, but the model keeps no blocks in a list. "
                "Choose the modules in its source, with xtrain.recompute(module)"
            )
        while True:
            before = [(module, dict(vars(module))) for module in trainer.model.modules()]
            room = self.room - self.held
            with contextlib.suppress(MemoryError), backend.measure_memory(room) as usage:
                result = work()
                break
            if trainer.optimizer.steps_begun > trainer.steps:  # in the update
                raise DoesNotFit(self.held + usage.peak, self.free, self._for_weights)
            for module, attributes in before:  # this also frees any activations that it kept
                module.__dict__ = attributes
            gc.collect()
            if len(self._counts) > 1:
                del self._counts[0]
                trainer._cut_batch()
            elif not (self._recompute and self._start_recomputing(trainer.model)):
                raise DoesNotFit(self.held + usage.peak, self.free, self._for_pieces)
        self.peak = max(self.peak, self.held + usage.peak)
        return result

    def _start_recomputing(self, model: nn.Module) -> int:
        self.recomputed, self._recompute = len([*map(recompute, blocks_of(model))]), False
        return self.recomputed

    def _check_stock_model(self, config: Config) -> None:
        """Our own families can be judged before a long tokenization."""
        model, numbers = config.model, 3 if config.optim.name == "sgd" else 4
        settings, frozen = backend.current(), model.freeze or model.lora
        if_frozen = 2 if settings.device == "cuda" and settings.dtype in HALVES else 4
        per_weight = if_frozen if frozen else 4 * numbers * self._while_saving  # at the least
        needed = per_weight * weight_count(model)
        without_positions = per_weight * weight_count(replace(model, context=1))
        remedy = self._for_weights if without_positions > self.room else "Lower model.context"
        self._require(needed, remedy)
        rows = ceil_div(self.rows, self._counts[-1])
        if rows * model.context >= MANY_TOKENS and not frozen:
            try:
                at_once = replace(model, layers=1) if self._recompute else model
                needed += rows * _saved_for_backward(at_once, self.room)
            except MemoryError:  # even a short sequence is too much
                raise DoesNotFit(needed, self.free, self._for_weights) from None
            self._require(needed, self._for_pieces)

    def _require(self, needed: float, remedy: str) -> None:
        if needed > self.room:
            raise DoesNotFit(needed, self.free, remedy)


@contextlib.contextmanager
def refusing(free: int, remedy: str) -> Iterator[Any]:
    """Measure a `with` block, and refuse it before it takes all of `free`."""
    try:
        with backend.measure_memory(HEADROOM * free) as usage:
            yield usage
    except MemoryError:
        raise DoesNotFit(usage.peak, free, remedy) from None


def _saved_for_backward(config: ModelConfig, room: float) -> float:
    """For one sequence. It is at most quadratic in the length, so three short ones tell."""
    lengths, sizes = (128, 256, 384), {}
    with nn.blank_weights():
        model = build_model(replace(config, context=max(lengths), vocab_size=64))
    for length in lengths * 2:  # the first round also fills caches
        with backend.measure_memory(room) as usage:
            logits = model(tensor(np.zeros((1, length), np.int32)))
        sizes[length] = usage.kept
        del logits  # and with them the tape
    square, linear, _ = np.polyfit(lengths, list(sizes.values()), 2)
    return square * config.context**2 + linear * config.context
