"""A module's `extra_loss` counts on the steps that set it, and on no others."""

import warnings

import pytest
import torch

from tests.support.helpers import assert_close, toy_config, toy_corpus
from xtrain import XtrainError, nn
from xtrain.trainer import Trainer


class Penalised(nn.Module):
    def __init__(self, passes, otherwise):
        self.table = nn.Embedding(65, 65, 1.0)
        self.passes, self.otherwise, self.done = passes, otherwise, 0

    def forward(self, ids):
        if self.done in self.passes:
            self.extra_loss = (self.table.weight * self.table.weight).mean()
        elif self.otherwise == "none":
            self.extra_loss = None
        self.done += 1
        return self.table(ids)


def make(device, build, graph="auto"):
    return Trainer(toy_config(device, compute=dict(graph=graph)), corpus=toy_corpus(), model=build)


def check_step(trainer, penalised):
    """The gradient holds the penalty, and the loss that is reported does not."""
    table = torch.tensor(trainer.model.table.weight.numpy(), dtype=torch.float64).requires_grad_()
    batch = trainer.corpus.train.batch(trainer.config.train.seed, trainer.steps, 4, 8)
    inputs, targets = (torch.tensor(x).long().ravel() for x in batch)
    loss = torch.nn.functional.cross_entropy(table[inputs], targets)
    (loss + penalised * table.square().mean() / 4).backward()
    trainer.step()
    assert_close(trainer.model.table.weight.grad.numpy(), table.grad, 1e-5)
    assert trainer.metrics()["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("otherwise", ["none", "stale"])
@pytest.mark.parametrize("passes", [(0, 2, 3), (1, 4)])
def test_a_loss_that_is_set_on_some_steps_counts_on_those(passes, otherwise, device):
    trainer = make(device, lambda config: Penalised(passes, otherwise))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(5):
            check_step(trainer, step in passes)
    assert trainer.model.done == 5 and not trainer.settings.graph
    said = [str(w.message) for w in caught if "without graph replay" in str(w.message)]
    assert len(said) == (device == "cuda") and all("extra_loss" in text for text in said)


def test_a_loss_that_is_always_set_is_replayed_and_can_be_read(device):
    trainer = make(device, lambda config: Penalised(range(9), "stale"))
    for _ in range(4):
        expected = (trainer.model.table.weight.numpy() ** 2).mean()
        check_step(trainer, True)
        assert trainer.model.extra_loss.item() == pytest.approx(expected, rel=1e-5)
    assert trainer.model.done == (2 if device == "cuda" else 4)


def test_a_leaf_that_is_set_once_counts_on_every_step(device):
    def build(config):
        model = Penalised((), "stale")
        model.extra_loss = nn.Parameter([0.5])
        return model

    trainer = make(device, build)
    for _ in range(3):
        check_step(trainer, False)
        assert trainer.model.extra_loss.grad.item() == 1 / 4
    assert bool(trainer.settings.graph) == (device == "cuda")


def test_a_graph_that_was_asked_for_is_refused(cuda):
    trainer = make(cuda, lambda config: Penalised((0,), "stale"), graph=True)
    trainer.step()
    with pytest.raises(XtrainError, match=r"compute\.graph = true, but .* extra_loss"):
        trainer.step()
