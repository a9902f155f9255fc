"""Activation checkpointing gives the gradients of an ordinary pass, in less memory."""

import copy
import gc

import numpy as np
import pytest

import xtrain
from tests.support.helpers import assert_close, toy_config, toy_corpus
from xtrain import backend, nn, ops, tensor
from xtrain.activation_checkpointing import blocks_of
from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.models import build_model
from xtrain.trainer import Trainer

MODELS = {
    "dropout": dict(bias=True, dropout=0.2),
    "llama": dict(family="llama", kv_heads=1, qk_norm=True, window=3),
    "experts": dict(family="llama", experts=3, balance=0.5, dropout=0.1),
    "frozen": dict(freeze=["token_embedding", "position_embedding", "blocks.0.attention"]),
}


def trained(device, model, steps=3, **compute):
    config = toy_config(device, model=model | dict(layers=2), train=dict(accumulate=2))
    config = xtrain.config.apply_overrides(config, [f"compute.{k}={v}" for k, v in compute.items()])
    trainer, lines = Trainer(config, corpus=toy_corpus()), []
    for _ in range(steps):
        trainer.step()
        lines.append(trainer.metrics())
    return trainer, lines


def assert_same_training(device, model, tolerance, **compute):
    (plain, expected), (ours, lines) = (
        trained(device, model, recompute=choice, **compute) for choice in ("false", "true")
    )
    assert (plain.memory.recomputed, ours.memory.recomputed) == (0, 2)
    for line, wanted in zip(lines, expected, strict=True):
        assert line.keys() == wanted.keys()
        for key in line:  # the experts' load among them
            assert_close(line[key], wanted[key], tolerance)


@pytest.mark.parametrize("compute", [dict(fused=False), {}, dict(cpu="numba")], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_losses_are_the_same(name, compute):
    assert_same_training("cpu", MODELS[name], 1e-5, **compute)


@pytest.mark.slow_to_emulate
def test_a_recomputed_step_is_replayed(cuda):
    assert_same_training(cuda, MODELS["dropout"], 1e-5, graph=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dropout", "experts"])
def test_in_bf16_too(device, name):
    assert_same_training(device, MODELS[name], 2**-7, precision="bf16")


class Busy(nn.Module):
    """It does all that a second pass could get wrong."""

    def __init__(self):
        self.layer, self.calls, self.log = nn.Linear(8, 8, std=0.5), 0, []
        self.register_buffer("mean", np.ones(8))

    def forward(self, x, shared):
        first, second = ops.split(x, [4, 4], 1)
        y = ops.dropout(ops.tanh(self.layer(ops.cat([second, first], 1)) * self.mean), 0.3)
        y = y * shared.get("gate", 1.0) + tensor(nn.normal((8,), 0.1))
        self.mean.mul_(0.5).add_(y.detach().mean(0))
        self.calls += 1
        self.log.append(self.calls)
        self.aside, shared["gate"] = (y**2).sum(), ops.sigmoid(y)
        return y * self.calls


@pytest.mark.parametrize("fused", [False, True])
def test_side_effects_happen_once_and_side_results_have_gradients(fused):
    def results(wrap):
        xtrain.manual_seed(0)
        module, shared = wrap(Busy()), {}
        leaf = tensor(np.random.default_rng(0).normal(size=(3, 8)), requires_grad=True)
        x = ops.tanh(leaf)
        outside = x[:, :4].sum()
        y = module(module(x, shared), shared)
        loss = (y * y).sum() + module.aside + shared["gate"].sum() + outside
        loss.item()
        module.layer.weight.assign(np.zeros((8, 8)))  # too late to count
        loss.backward()
        assert (module.calls, module.log) == (2, [1, 2])
        return leaf.grad, module.layer.weight.grad, module.mean, ops.dropout(leaf, 0.5)

    with xtrain.use(device="cpu", fused=fused):
        for ours, plain in zip(results(xtrain.recompute), results(lambda x: x), strict=True):
            assert_close(ours.numpy(), plain.numpy(), 1e-5)


def test_a_module_with_random_numbers_of_its_own_is_refused():
    class Noisy(nn.Module):
        rng = np.random.default_rng(0)

        def forward(self, x):
            return x * tensor(self.rng.normal(size=3))

    y = xtrain.recompute(Noisy())(tensor(np.ones(3), requires_grad=True))
    with pytest.raises(XtrainError, match="Noisy cannot be recomputed"):
        y.sum().backward()


def test_nested_modules_and_copies_keep_their_own_weights():
    inner = xtrain.recompute(nn.Linear(2, 2, bias=False))
    original = xtrain.recompute(nn.Sequential(inner, ops.tanh))
    copied = copy.deepcopy(original)
    copied.parameters()[0].assign(np.zeros((2, 2)))
    copied(tensor([[1.0, 2.0]])).sum().backward()
    assert inner.weight.grad is None
    assert_close(copied.parameters()[0].grad.numpy(), [[1, 2], [1, 2]], 1e-6)


def test_blocks_are_the_outermost_modules_in_a_list_or_a_sequence():
    class Model(nn.Module):
        def __init__(self):
            self.head = nn.Linear(2, 2)
            self.blocks = [nn.Sequential(nn.Linear(2, 2)) for _ in range(2)]
            self.tail = nn.Sequential(last := nn.Linear(2, 2), ops.tanh)
            self.expected = lambda: [*self.blocks, last]

    assert blocks_of(model := Model()) == model.expected()
    flat = Trainer(
        toy_config("cpu", compute=dict(recompute=True)),
        corpus=toy_corpus(),
        model=lambda config: nn.Embedding(config.vocab_size, config.vocab_size),
    )
    with pytest.raises(XtrainError, match="keeps no blocks"):
        flat.step()


DEEP = dict(layers=16, heads=2, width=32, context=128)


def test_activations_take_less_than_half_at_16_layers(real_device):
    model, peaks = build_model(ModelConfig(**DEEP, vocab_size=64)), []
    ids = tensor(np.zeros((4, 128), int))
    gc.disable()  # nothing may wait for the collector
    try:
        for _ in range(3):  # the first makes the gradients' arrays
            with backend.measure_memory(1e10) as usage:
                ops.cross_entropy(model(ids), ids).backward()
            peaks.append(usage.peak)
            if len(peaks) == 2:
                list(map(xtrain.recompute, model.blocks))
    finally:
        gc.enable()
    assert peaks[2] < peaks[1] / 4


def test_auto_recomputes_only_if_one_sequence_does_not_fit():
    def first_step(free_bytes, **compute):
        config = toy_config("cpu", model=DEEP, train=dict(batch=2), compute=compute)
        trainer = Trainer(config, corpus=toy_corpus())
        trainer.memory.limit = trainer.memory.held + free_bytes
        trainer.step()
        return trainer, trainer.memory.peak - trainer.memory.held

    whole, both = first_step(1e10)
    halves, one = first_step(0.75 * both)
    least, _ = first_step(0.6 * one)
    plans = [(len(x.micro_batches), x.memory.recomputed) for x in (whole, halves, least)]
    assert plans == [(1, 0), (2, 0), (2, 16)]
    assert least.metrics()["loss"] == pytest.approx(whole.metrics()["loss"], rel=1e-6)
    with pytest.raises(XtrainError, match="compute.recompute"):
        first_step(0.6 * one, recompute=False)
