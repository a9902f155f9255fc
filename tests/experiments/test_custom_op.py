"""The example of an op with its own kernels, through capture and resume."""

import pytest
import torch

from tests.support.helpers import assert_same_bits, check, toy_config, toy_corpus
from xtrain.train import train

custom_op = pytest.importorskip("experiments.custom_op")


def test_value_and_gradient(device):
    check([(3, 50)], custom_op.SquaredRelu.apply, lambda x: torch.relu(x) ** 2)


def test_a_replayed_and_continued_run_has_the_bits_of_an_eager_one(device, tmp_path):
    config = toy_config(
        device, model=dict(width=4, dropout=0.1), optim=dict(decay_steps=6), train=dict(steps=6)
    )
    parts = dict(model=custom_op.Bigram, corpus=toy_corpus())
    eager = train(config, f"run.dir={tmp_path / 'a'}", "compute.graph=false", **parts)
    train(config, f"run.dir={tmp_path / 'b'}", "train.steps=3", **parts)
    continued = train(tmp_path / "b", "train.steps=6", **parts)
    assert_same_bits(eager.model.state_dict(), continued.model.state_dict())
    if device == "cuda":
        assert continued.replay.captured
