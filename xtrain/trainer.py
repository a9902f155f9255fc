"""One training step, and one evaluation. `train.py` is the loop around them."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from xtrain import backend, footprint, nn, ops, optim, randomness
from xtrain.backend.types import Destination, int32
from xtrain.config import Config, ModelConfig, OptimConfig, config_to_dict
from xtrain.data import Corpus, Tokenizer, prepare
from xtrain.errors import XtrainError
from xtrain.models import build_model
from xtrain.models.experts import Experts
from xtrain.scoring import Scorer
from xtrain.tensor import Tensor

__all__ = ["Trainer"]


class Trainer:
    """A model, its optimizer and its data, on the device that `config.compute` names.

    `model`, `optimizer` and `gemm` put your own in the place of ours. `config` is what was given,
    with the vocabulary's size and the schedule's length filled in.
    """

    def __init__(
        self,
        config: Config,
        *,
        corpus: Corpus | None = None,
        model: Callable[[ModelConfig], nn.Module] | None = None,
        optimizer: Callable[[nn.Module, OptimConfig], optim.Optimizer] | None = None,
        gemm: Callable[..., None] | None = None,
    ) -> None:
        self.settings = backend.choose(
            **config_to_dict(config)["compute"] | ({"gemm": gemm} if gemm else {})
        )
        self.corpus = corpus or prepare(config.data, config.model.context)
        self.config = config = _filled_in(config, self.corpus.tokenizer)
        if config.model.experts and self.settings.graph:
            if self.settings.graph is True:
                raise XtrainError(
                    "compute.graph = true, but a model with experts changes shapes every step"
                )
            self.settings = dataclasses.replace(self.settings, graph=False)
        self.steps = 0  # updates done

        with backend.use(self.settings):
            batch = config.train.batch
            count = footprint.pieces_that_fit(config, batch)
            edges = [batch * i // count for i in range(count + 1)]
            self.pieces = list(itertools.starmap(slice, itertools.pairwise(edges)))

            randomness.manual_seed(config.train.seed)
            self.model = (model or build_model)(config.model)
            kind = optimizer or {"adamw": optim.AdamW, "muon": optim.Muon}[config.optim.name]
            self.optimizer = kind(self.model, config.optim)

            # A replayed step reads and writes fixed addresses, so its inputs and outputs live here.
            self._tokens = backend.empty((2, batch, config.model.context), int32)  # inputs, targets
            self._key = backend.empty((1,), int32)
            self._count, self._loss = backend.full((), 1), backend.full((), 0)
            self._update = backend.replayable(self._learn)
            rows = -(-batch // count)
            self._scorer = Scorer(self.model, self.corpus.tokenizer, rows, config.model.context)

    def step(self) -> None:
        """Queue one update. On a GPU this returns long before the update is done."""
        train = self.config.train
        inputs, targets = self.corpus.train.batch(
            train.seed, self.steps, train.batch, self.config.model.context
        )
        with backend.use(self.settings):
            backend.write(self._tokens, np.stack([inputs, targets]))
            backend.write(self._count, max(1, np.count_nonzero(targets != -1)))
            backend.write(self._key, randomness.dropout_key(train.seed, self.steps))
            self.optimizer.set_clock(self.steps, optim.learning_rate(self.config.optim, self.steps))
            self._update()
        self.steps += 1

    def _learn(self) -> None:
        """The whole step. With `compute.graph`, Python runs this twice, and then never again."""
        self.model.train()
        self.optimizer.zero_grad()
        for piece in self.pieces:
            inputs, targets = Tensor(self._tokens[0, piece]), Tensor(self._tokens[1, piece])
            with randomness.dropout_noise(self._key, piece.start):
                # Each piece divides by the whole batch's count, so the gradients simply add up.
                loss = ops.cross_entropy(
                    self.model(inputs),
                    targets,
                    Tensor(self._count),
                    self.corpus.tokenizer.vocab_size,
                    overwrite=True,
                )
            backend.deposit(loss.data, Destination(self._loss, add=piece.start > 0))
            for module in self.model.modules():
                if (extra := getattr(module, "extra_loss", None)) is not None:
                    loss = loss + extra / self.config.train.batch
            loss.backward()
        self.optimizer.step(self._loss)

    def metrics(self) -> dict[str, Any]:
        """The last step's figures. This waits for the device, and raises if training diverged."""
        with backend.use(self.settings):
            scalars = self._loss, self.optimizer.grad_norm, self.optimizer.failed_at
            loss, grad_norm, failed_at = (Tensor(x).item() for x in scalars)
        if failed_at or not math.isfinite(loss):
            raise XtrainError(
                f"training diverged at step {int(failed_at) or self.steps}: the loss or its gradient is not finite. Try a lower optim.lr"
            )
        lr = optim.learning_rate(self.config.optim, max(self.steps - 1, 0))
        return {
            "step": self.steps,
            "loss": loss,
            "lr": lr,
            "grad_norm": grad_norm,
        } | self._expert_load()

    def _expert_load(self) -> dict[str, Any]:
        """Each layer's shares of the tokens since the last look."""
        shares = []
        for module in self.model.modules():
            if isinstance(module, Experts) and module.load.any():
                shares.append((module.load / module.load.sum()).round(4).tolist())
                module.load[:] = 0
        return {"expert_load": shares} if shares else {}

    def evaluate(self) -> dict[str, float]:
        """`val_loss` and `val_bits_per_byte`, or nothing if no text is held out."""
        if self.corpus.val is None:
            return {}
        with backend.use(self.settings):
            score = self._scorer(
                *self.corpus.val.windows(self.config.model.context, self.config.train.eval_tokens)
            )
        return {"val_loss": score.loss, "val_bits_per_byte": score.bits_per_byte}


def _filled_in(config: Config, tokenizer: Tokenizer) -> Config:
    # Tensor cores want sizes that divide by 64, so the vocabulary gets rows that no token uses.
    rows = config.model.vocab_size or -(-tokenizer.vocab_size // 64) * 64
    if rows < tokenizer.vocab_size:
        raise XtrainError(
            f"model.vocab_size = {rows}: expected at least the tokenizer's {tokenizer.vocab_size}, or 0"
        )
    decay_steps = config.optim.decay_steps or config.train.steps
    return replace(
        config,
        model=replace(config.model, vocab_size=rows),
        optim=replace(config.optim, decay_steps=decay_steps),
    )
