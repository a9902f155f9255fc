"""Reading a trainer's figures from the device, and from every rank."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from xtrain import backend, optim
from xtrain.models.experts import Experts
from xtrain.optim.optimizer import diverged
from xtrain.scoring import Score
from xtrain.tensor import Tensor

if TYPE_CHECKING:
    from xtrain.trainer import Trainer


def of_last_step(trainer: "Trainer") -> dict[str, Any]:
    with backend.use(trainer.settings):
        scalars = trainer._loss, trainer.optimizer.grad_norm, trainer.optimizer.failed_at
        loss, grad_norm, failed_at = (Tensor(x).item() for x in scalars)
        if failed_at or not math.isfinite(loss):
            raise trainer.optimizer.divergence(trainer.steps)
        scaling = trainer._loss_scale.metrics() if trainer._loss_scale else {}
    schedule = trainer.hooks.schedule or optim.learning_rate
    lr = schedule(trainer.config.optim, max(trainer.steps - 1, 0))
    line = {"step": trainer.steps, "loss": loss, "lr": lr, "grad_norm": grad_norm}
    return line | scaling | _expert_load(trainer) | trainer.hooks.figures


def of_validation(trainer: "Trainer", mine: Score) -> dict[str, float]:
    parts = trainer.world.gather(mine)
    score = sum(parts[1:], parts[0])
    if not math.isfinite(score.loss):
        with backend.use(trainer.settings):
            raise diverged(trainer.config.optim, trainer.steps, "the validation loss")
    return {"val_loss": score.loss, "val_bits_per_byte": score.bits_per_byte}


def _expert_load(trainer: "Trainer") -> dict[str, Any]:
    """Each layer's shares of the tokens since the last look."""
    shares = []
    for module in trainer.model.modules():
        if isinstance(module, Experts):
            with backend.use(trainer.settings):
                mine = module.load.numpy().astype(float)
                module.load.assign(0)
            load = np.sum(trainer.world.gather(mine), axis=0)
            shares += [(load / load.sum()).round(4).tolist()] if load.any() else []
    return {"expert_load": shares} if shares else {}
