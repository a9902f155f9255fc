"""Models written from basic ops: the gradients of PyTorch, in few passes over memory."""

import collections

import numpy as np
import pytest

from experiments import architectures, peer, peer_architectures
from tests.support.helpers import assert_close, toy_config, toy_corpus
from tests.support.training import step_both
from xtrain.diagnostics.profiler import profile, profile_table
from xtrain.fusion import head
from xtrain.trainer import Trainer

NAMES = ["Speedrun", "Gemma3", "Olmo2", "Latent"]


def make(device, name, precision="fp32", **model):
    sizes = dict(family="llama", kv_heads=1 if name == "Gemma3" else 0, hidden=24) | model
    config = toy_config(device, model=sizes, optim=dict(clip=0), compute=dict(precision=precision))
    return Trainer(config, corpus=toy_corpus(), model=getattr(architectures, name))


def check(trainer, name, tolerance):
    rng = np.random.default_rng(0)
    for p in trainer.model.parameters():
        p.assign(p.numpy() + rng.normal(0, 0.1, p.shape) * (p.ndim == 1))
    reference = peer.Trainer(
        trainer.config, "cpu", vocab=65, model=getattr(peer_architectures, name)
    )
    reference.load(trainer.model.state_dict())
    reference.bf16, theirs = False, dict(reference.model.double().named_parameters())
    metrics, loss = step_both(trainer, reference)
    assert metrics["loss"] == pytest.approx(loss, rel=tolerance / 10)
    for key, parameter in trainer.model.named_parameters():
        assert_close(parameter.grad.numpy(), theirs[key].grad, tolerance, key)


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_pytorch(device, name, monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 1100)
    check(make(device, name, layers=2), name, 2e-5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_to_emulate
def test_in_bf16_with_flash_attention(device, name):
    """A gradient has passed through about three dozen roundings to 8 bits, which add up as √36."""
    check(make(device, name, "bf16", width=128, context=16), name, 6 * 2.0**-8)


def passes(name, layers):
    """Those over a whole activation, besides matmuls, attention and the optimizer."""
    trainer = make("cpu", name, "bf16", layers=layers, width=32, hidden=64, context=32)
    found = collections.Counter()
    for entry in profile(trainer, repeats=1):
        large = entry.bytes / entry.calls >= 4 * 32 * 16 * 2
        if entry.source and large and not entry.flops and entry.fused != "attention":
            found[bool(entry.fused)] += entry.calls
    return found


@pytest.mark.parametrize("name, each_way", [("Speedrun", 5), ("Gemma3", 5), ("Olmo2", 7)])
def test_a_layer_makes_few_passes_and_all_are_fused(name, each_way):
    """Two for the stream, one for the activation, and one each for the queries and the keys. A norm
    across all the heads has other rows than the rotation, and so a pass of its own."""
    assert passes(name, 3) - passes(name, 2) == {True: 2 * each_way}


def test_the_profiler_says_what_was_fused_and_where_the_slowest_pass_was_not():
    class Reversing(architectures.Speedrun):
        def forward(self, ids):
            x = self.embedding(ids)[:, :, None] * np.ones((512, 1), np.float32)
            return self.head(self.norm(x.amax(2)) + self.blocks[0](x[:, :, 0], self.cos, self.sin))

    config = toy_config("cpu", model=dict(hidden=8))
    table = profile_table(Trainer(config, corpus=toy_corpus(), model=Reversing))
    fused, unfused = table.split("fused, forward and backward:")[1].split("the costliest pass")
    assert (
        "relu, power" in fused and "norm, multiply, split" in fused and "architectures.py:" in fused
    )
    assert f"{__file__}:" in unfused and ("x.amax(2)" in unfused or "np.ones((512" in unfused)
