"""Fitting a run into memory, by trying it under a limit. docs/runs.md describes how."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from xtrain import backend, nn
from xtrain.activation_checkpointing import blocks_of, recompute
from xtrain.backend.cpu.measuring import Usage
from xtrain.backend.types import HALVES, ceil_div
from xtrain.config import Config, ModelConfig
from xtrain.errors import XtrainError
from xtrain.models import build_model
from xtrain.models.sizes import weight_count
from xtrain.optim import Optimizer
from xtrain.tensor import tensor

T = TypeVar("T")
GIB = 2**30
HEADROOM = 0.9  # of the free memory; the rest is for libraries, and for later steps that differ
MANY_TOKENS = 1 << 17  # in one micro-batch. So many are more often a slip than a plan


class DoesNotFit(XtrainError):
    """The one refusal for lack of memory, whether the need was estimated or measured."""

    def __init__(self, needed: float, free: int, remedy: str) -> None:
        where = "GPU" if backend.current().device == "cuda" else "machine"
        super().__init__(
            f"this needs more than {max(needed, free) / GIB:,.1f} GiB of memory, "
            f"and the {where} has {free / GIB:,.1f} GiB free for it. {remedy}"
        )


def require(needed: float, free: int, remedy: str) -> None:
    """Refuse work whose need is known beforehand."""
    if needed > HEADROOM * free:
        raise DoesNotFit(needed, free, remedy)


@contextlib.contextmanager
def refusing(free: int, remedy: str) -> Iterator[Usage]:
    """Measure a `with` block, and refuse it before it takes all of `free`."""
    try:
        with _measuring(HEADROOM * free) as usage:
            yield usage
    except MemoryError:
        raise DoesNotFit(usage.peak, free, remedy) from None


@contextlib.contextmanager
def _measuring(limit: float) -> Iterator[Usage]:
    """The count and the limit are the whole process's, so other threads wait meanwhile."""
    with backend.lock, backend.measure_memory(limit) as usage:
        yield usage


class Budget:
    """A rank's `free` bytes, and the number of micro-batches in which its `rows` fit them."""

    def __init__(self, config: Config, rows: int, free: int, is_stock: bool, shards: int) -> None:
        self.rows, self.free = rows, free
        self.limit = HEADROOM * free
        self.held = 0  # bytes between steps
        self.peak = 0
        self.recomputed = 0  # blocks under activation checkpointing
        self._recompute = config.compute.recompute
        self._shards = shards  # of the optimizer's state
        # For a weight a rank keeps its value, its gradient, and a share of two numbers of state.
        # On the CPU a save copies three numbers: the value, and the state of all the ranks.
        self._while_saving = 1 + 3 / (2 + 2 / shards) if backend.current().device == "cpu" else 1
        # The counts that are not yet ruled out. Equal micro-batches use the same blocks of the
        # pool, where two sizes would need two sets.
        if config.train.accumulate == "auto":
            self._counts = [n for n in range(1, rows + 1) if rows % n == 0]
        else:
            self._counts = [min(config.train.accumulate, rows)]

        self._remedy_for_weights = "Make the model smaller"
        self._remedy_for_activations = "Lower model.context, or make the model smaller"
        if self._counts[-1] < rows:
            self._remedy_for_activations = 'Raise train.accumulate, or set it to "auto"'
            if self._recompute == "auto":
                self._recompute = False  # smaller micro-batches are the cheaper remedy
        elif self._recompute is False:
            self._remedy_for_activations += ', or set compute.recompute to "auto"'
        if is_stock:
            self._remedy_for_weights = "Lower model.width or model.layers"
            self._check_stock_model(config)
        if config.model.lora:  # the check above counts only the frozen weights
            self._remedy_for_weights = "Lower model.lora, or start from a smaller model"
        # Inputs and targets in int32, and the copies that drawing them makes.
        require(4 * 2 * 4 * config.train.batch * config.model.context, free, "Lower train.batch")

    @property
    def accumulate(self) -> int:
        """The number of micro-batches."""
        return self._counts[0]

    @property
    def micro_batch_size(self) -> int:
        """The rows of the largest."""
        return ceil_div(self.rows, self.accumulate)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Measure the making of the model and its optimizer."""
        with refusing(self.free, self._remedy_for_weights) as usage:
            yield
        self.held, self.peak = usage.kept, int(usage.kept * self._while_saving)
        require(self.peak, self.free, self._remedy_for_weights)

    def fit(self, work: Callable[[], T], model: nn.Module, optimizer: Optimizer) -> T:
        """Do `work`. While it runs out of memory, undo it and do it again in more micro-batches,
        and at last with activation checkpointing.

        Ranks need not agree on theirs: one that tries again is merely late for the all-reduce.
        """
        if self._recompute is True and not self._start_recomputing(model):
            raise XtrainError(
                "compute.recompute = true, but the model keeps no blocks in a list. "
                "Choose the modules in its source, with xtrain.recompute(module)"
            )
        updates = optimizer.steps_begun
        while True:
            before = [(module, dict(vars(module))) for module in model.modules()]
            with contextlib.suppress(MemoryError), _measuring(self.limit - self.held) as usage:
                result = work()
                break
            needed = self.held + usage.peak
            if optimizer.steps_begun > updates:  # an update that has begun cannot be undone
                raise DoesNotFit(needed, self.free, self._remedy_for_weights)
            for module, attributes in before:  # this also frees any activations that it kept
                module.__dict__ = attributes
            gc.collect()
            if len(self._counts) > 1:
                del self._counts[0]
            elif not (self._recompute and self._start_recomputing(model)):
                raise DoesNotFit(needed, self.free, self._remedy_for_activations)
        self.peak = max(self.peak, self.held + usage.peak)
        return result

    def _start_recomputing(self, model: nn.Module) -> bool:
        """Returns whether the model has any blocks."""
        for block in blocks_of(model):
            recompute(block)
            self.recomputed += 1
        self._recompute = False  # there is no more to be gained from it
        return self.recomputed > 0

    def _check_stock_model(self, config: Config) -> None:
        """Our own families can be judged before a long tokenization."""
        model, settings = config.model, backend.current()
        is_frozen = bool(model.freeze or model.lora)
        if is_frozen:
            per_weight: float = 2 if settings.device == "cuda" and settings.dtype in HALVES else 4
        else:  # the weight, its gradient, and the optimizer's state
            numbers = 2 + (1 if config.optim.name == "sgd" else 2) / self._shards
            per_weight = 4 * numbers * self._while_saving
        needed = per_weight * weight_count(model)
        without_positions = per_weight * weight_count(replace(model, context=1))
        if without_positions > self.limit:
            raise DoesNotFit(needed, self.free, self._remedy_for_weights)
        require(needed, self.free, "Lower model.context")
        rows = ceil_div(self.rows, self._counts[-1])
        if rows * model.context >= MANY_TOKENS and not is_frozen:
            try:
                at_once = replace(model, layers=1) if self._recompute else model
                needed += rows * _saved_for_backward(at_once, self.limit)
            except MemoryError:  # even a short sequence is too much
                raise DoesNotFit(needed, self.free, self._remedy_for_weights) from None
            require(needed, self.free, self._remedy_for_activations)


def _saved_for_backward(config: ModelConfig, limit: float) -> float:
    """For one sequence. It is at most quadratic in the length, so three short ones tell."""
    lengths, sizes = (128, 256, 384), {}
    with nn.blank_weights():
        model = build_model(replace(config, context=max(lengths), vocab_size=64))
    for length in lengths * 2:  # the first round also fills caches
        with _measuring(limit) as usage:
            logits = model(tensor(np.zeros((1, length), np.int32)))
        sizes[length] = usage.kept
        del logits  # and with them the tape
    square, linear, _ = np.polyfit(lengths, list(sizes.values()), 2)
    return square * config.context**2 + linear * config.context
