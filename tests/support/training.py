"""Toy trainers, and the same step in PyTorch as their reference."""

import pytest

from experiments import peer
from tests.support.helpers import assert_close, toy_config, toy_corpus
from xtrain import backend
from xtrain.trainer import Trainer

MODELS = {
    "gpt2": dict(bias=True, layers=2),
    "gpt2-odd": dict(width=33, heads=3, context=7, vocab_size=65, tied=False),
    "llama": dict(family="llama", heads=4, kv_heads=2, hidden=24, tied=False),
    "gpt2-top1": dict(experts=3, active_experts=1, balance=0.5),
    "llama-top2": dict(family="llama", hidden=24, experts=4, balance=0.5),
}


def toy_trainer(device, **sections):
    return Trainer(toy_config(device, **sections), corpus=toy_corpus())


def reference_of(trainer):
    reference = peer.Trainer(trainer.config, "cpu", vocab=65)
    reference.load(trainer.model.state_dict())
    reference.bf16 = False
    reference.model.double()
    return reference


def step_both(trainer, reference):
    train = trainer.config.train
    loss = reference.step(
        *trainer.corpus.train.batch(
            train.seed, trainer.steps, train.batch, trainer.config.model.context
        )
    )
    trainer.step()
    return trainer.metrics(), loss.item()


def state_after(trainer, steps):
    for _ in range(steps):
        trainer.step()
    return trainer.model.state_dict() | trainer.optimizer.state_dict()


def check_gradients(trainer, tolerance):
    reference = reference_of(trainer)
    metrics, loss = step_both(trainer, reference)
    assert metrics["loss"] == pytest.approx(loss, rel=tolerance / 10)
    assert metrics["grad_norm"] == pytest.approx(reference.grad_norm.item(), rel=tolerance)
    theirs = dict(reference.model.named_parameters())
    for name, parameter in trainer.model.named_parameters():
        assert_close(parameter.grad.numpy(), theirs[name].grad, tolerance, name)


def set_scale(trainer, scale):
    with backend.use(trainer.settings):
        backend.write(trainer.loss_scaler.factor, scale)
