"""Whole models and optimizers against PyTorch, and the promises about bits."""

import numpy as np
import pytest
import torch

import xtrain
from tests.support.helpers import assert_close, assert_same_bits, toy_config, toy_corpus
from tests.support.training import (
    MODELS,
    check_gradients,
    reference_of,
    state_after,
    step_both,
    toy_trainer,
)
from xtrain import backend, optim
from xtrain.config import OptimConfig
from xtrain.errors import XtrainError
from xtrain.fusion import head
from xtrain.models import build_model
from xtrain.trainer import Trainer


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_match_pytorch(device, name):
    check_gradients(
        toy_trainer(device, model=MODELS[name], optim=dict(clip=0), train=dict(accumulate=2)), 2e-5
    )


@pytest.mark.parametrize("name", ["gpt2", "gpt2-odd", "llama-top2"])
def test_gradients_of_a_head_that_takes_a_few_rows_at_a_time(device, name, monkeypatch):
    sections = dict(model=MODELS[name], optim=dict(clip=0), train=dict(accumulate=2))
    whole = toy_trainer(device, **sections).evaluate()
    monkeypatch.setattr(head, "MOST_LOGITS", 600)  # 4 or 8 rows, of a micro-batch's 16 or 14
    monkeypatch.setattr(head, "CrossEntropy", None)
    trainer = toy_trainer(device, **sections)
    assert trainer.evaluate() == pytest.approx(whole, rel=1e-6)
    check_gradients(trainer, 2e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_unfused_gradients_match_pytorch(device, name):
    check_gradients(
        toy_trainer(
            device,
            model=MODELS[name],
            optim=dict(clip=0),
            compute=dict(fused=False, attention="loop"),
        ),
        2e-5,
    )


@pytest.mark.slow_to_emulate
def test_experts_train_in_bf16(device):
    """With every expert chosen, rounding cannot change the routing."""
    model = dict(width=32, experts=2, active_experts=2, balance=0.5)
    trainer = toy_trainer(device, model=model, optim=dict(clip=0), compute=dict(precision="bf16"))
    check_gradients(trainer, 4 * 2.0**-8)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_fast_path_in_bf16_matches_pytorch(device, family):
    """A gradient has passed through about sixteen roundings to 8 bits, which add up as √16."""
    model = dict(
        family=family, width=128, context=16, bias=family == "gpt2", kv_heads=int(family == "llama")
    )
    trainer = toy_trainer(device, model=model, optim=dict(clip=0), compute=dict(precision="bf16"))
    check_gradients(trainer, 4 * 2.0**-8)
    assert all(p.dtype == p.grad.dtype == xtrain.float32 for p in trainer.model.parameters())
    for p in trainer.model.parameters():
        assert (
            p.to(xtrain.bfloat16).numpy().tobytes() == p.numpy().astype(xtrain.bfloat16).tobytes()
        )


def test_the_whole_model_trains_on_the_tiled_gemm(cuda):
    check_gradients(
        toy_trainer(cuda, model=MODELS["gpt2"], optim=dict(clip=0), compute=dict(gemm="tiled")),
        2e-5,
    )


def test_a_gemm_of_your_own_sees_every_matmul():
    calls = []

    def mine(a, b, out):
        calls.append(out.shape)
        out[...] = np.einsum("zij,zjk->zik", a, b)

    check_gradients(
        Trainer(toy_config("cpu", optim=dict(clip=0)), corpus=toy_corpus(), gemm=mine), 2e-5
    )
    assert len(calls) == 3 * 7  # four linear layers, two matmuls in attention, and the head


@pytest.mark.parametrize("fused", [True, False])
def test_twenty_adamw_steps_match_pytorch(device, fused):
    trainer = toy_trainer(device, optim=dict(clip=0.5, eps=1e-6), compute=dict(fused=fused))
    reference, before = reference_of(trainer), trainer.evaluate()["val_loss"]
    for _ in range(20):
        metrics, loss = step_both(trainer, reference)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert trainer.evaluate()["val_loss"] < before - 0.1
    for name, weights in reference.model.state_dict().items():
        assert_close(trainer.model.state_dict()[name], weights, 1e-4, name)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_muon_steps_match_pytorch(device, precision):
    """PyTorch orthogonalises in bf16. Each Newton-Schulz step can triple an error in a small
    singular value, so its own updates are a few percent from exact, and nobody can come closer."""
    rng, shapes = np.random.default_rng(0), [(32, 16), (32, 16), (16, 48), (9, 5)]
    with xtrain.use(device=device, precision=precision):
        model = xtrain.nn.Module()
        model.layers = [xtrain.nn.Parameter(rng.standard_normal(shape)) for shape in shapes]
        start = [p.numpy() for p in model.layers]
        theirs = [torch.tensor(x, requires_grad=True) for x in start]
        ours = optim.Muon(model, OptimConfig(name="muon", clip=0, weight_decay=0.1))
        muon = torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1, momentum=0.95)
        for _ in range(3):
            ours.zero_grad()
            for p, reference in zip(model.layers, theirs, strict=True):
                reference.grad = torch.tensor(rng.standard_normal(p.shape, np.float32))
                p.backward(xtrain.tensor(reference.grad.numpy()))
            ours.step()
            muon.step()
        for p, reference, before in zip(model.layers, theirs, start, strict=True):
            moved = reference.detach().numpy() - before
            assert np.linalg.norm(p.numpy() - before - moved) < 0.04 * np.linalg.norm(moved)


def test_orthogonalize_applies_its_polynomial_to_the_singular_values(device):
    x = np.random.default_rng(0).standard_normal((2, 24, 8))
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    s /= np.linalg.norm(s, axis=1, keepdims=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    got = backend.to_numpy(optim.orthogonalize(xtrain.tensor(x).data))
    assert_close(got, u * s[:, None] @ vt, 2e-5)


def test_a_muon_run_follows_pytorch(device):
    trainer = toy_trainer(
        device, model=MODELS["llama"], optim=dict(name="muon", schedule="linear", hold=0.5)
    )
    reference = reference_of(trainer)
    for _ in range(6):
        metrics, loss = step_both(trainer, reference)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-3)


def test_schedules():
    cosine = OptimConfig(lr=1.0, min_lr=0.1, warmup=9, decay_steps=109)
    rates = [optim.learning_rate(cosine, step) for step in (0, 4, 9, 59, 109, 500)]
    assert rates == pytest.approx([0.1, 0.5, 1, 0.55, 0.1, 0.1])
    linear = OptimConfig(lr=1.0, min_lr=0.0, warmup=9, decay_steps=100, schedule="linear", hold=0.6)
    rates = [optim.learning_rate(linear, step) for step in (0, 9, 60, 70, 100, 500)]
    assert rates == pytest.approx([0.1, 1, 1, 0.75, 0, 0])


FAST = dict(model=dict(width=128, context=16, dropout=0.1, bias=True), train=dict(accumulate=2))


@pytest.mark.parametrize("precision, name", [("fp32", "muon"), ("bf16", "adamw")])
def test_graph_replay_gives_the_bits_of_eager(cuda, precision, name):
    states = []
    for graph in (False, True):
        trainer = toy_trainer(
            cuda, **FAST, optim=dict(name=name), compute=dict(precision=precision, graph=graph)
        )
        state_after(trainer, 2)
        trainer.evaluate()  # borrows the graph's temporaries, and must leave no trace
        states.append(state_after(trainer, 2))
    assert trainer.replay.captured
    assert_same_bits(*states)


def test_one_seed_gives_the_same_bits_and_another_does_not(real_device):
    def run(seed):
        return state_after(
            toy_trainer(
                real_device,
                model=FAST["model"],
                train=dict(seed=seed),
                compute=dict(precision="bf16"),
            ),
            5,
        )

    assert_same_bits(run(1), run(1))
    assert not np.array_equal(run(1)["final_norm.weight"], run(2)["final_norm.weight"])


def test_dropout_masks_depend_on_neither_the_device_nor_the_micro_batches(cuda):
    def first_step(device, accumulate):
        trainer = toy_trainer(device, model=dict(dropout=0.3), train=dict(accumulate=accumulate))
        trainer.step()
        return trainer.metrics()

    assert first_step(cuda, 4) == pytest.approx(first_step("cpu", 1), rel=1e-5)


def test_experts_report_their_load(device):
    trainer = toy_trainer(device, model=MODELS["llama-top2"] | dict(layers=2))
    trainer.step()
    load = np.array(trainer.metrics()["expert_load"])
    assert load.shape == (2, 4)
    assert load.sum(1) == pytest.approx(1, abs=1e-3)
    assert not trainer.settings.graph


def test_after_a_gradient_that_is_not_finite_nothing_moves_again(device):
    layer = xtrain.nn.Linear(4, 4)
    optimizer = optim.AdamW(layer)

    def step(value):
        optimizer.zero_grad()
        layer(xtrain.tensor(np.full((2, 4), value, np.float32))).sum().backward()
        optimizer.step()

    step(1)
    before = layer.state_dict() | optimizer.state_dict()
    step(np.inf)
    with pytest.raises(XtrainError, match="diverged at step 2:"):
        for _ in range(1 if backend.current().device == "cpu" else 16):
            step(1)
    assert_same_bits(before, layer.state_dict() | optimizer.state_dict())
    assert backend.to_numpy(optimizer.failed_at) == 2


def test_a_model_of_your_own_may_need_its_logits_in_backward():
    class Tempered(xtrain.nn.Module):
        def __init__(self, config):
            self.table, self.heat = xtrain.nn.Embedding(65, 65, 1.0), xtrain.nn.Parameter(2)

        def forward(self, ids):
            return self.table(ids) / self.heat  # a quotient keeps its result

    trainer = Trainer(toy_config("cpu"), corpus=toy_corpus(), model=Tempered)
    table, heat = (torch.tensor(p.numpy(), requires_grad=True) for p in trainer.model.parameters())
    batch = trainer.corpus.train.batch(trainer.config.train.seed, 0, 4, 8)
    inputs, targets = (torch.tensor(x).long().ravel() for x in batch)
    torch.nn.functional.cross_entropy(table[inputs] / heat, targets).backward()
    trainer.step()
    assert trainer.model.heat.grad.item() == pytest.approx(heat.grad.item(), rel=1e-4)


def test_a_gradient_set_by_hand_is_the_one_that_is_used():
    layer = xtrain.nn.LayerNorm(2)
    optimizer = optim.AdamW(layer, OptimConfig(lr=0.5))
    layer.weight.sum().backward()
    layer.weight.grad *= -1
    layer.bias.grad = xtrain.tensor([1.0, -1])
    optimizer.step()
    assert_close([p.numpy() for p in layer.parameters()], [[1.5, 1.5], [-0.5, 0.5]], 1e-5)


@pytest.mark.parametrize(
    "change, message",
    [
        (optim.AdamW, "another optimizer"),
        (lambda layer: setattr(layer.weight, "data", layer.weight.data * 2), "assign"),
        (lambda layer: setattr(layer.weight, "requires_grad", False), "frozen"),
    ],
)
def test_an_optimizer_says_when_it_has_lost_a_parameter(change, message):
    optimizer = optim.AdamW(layer := xtrain.nn.Linear(2, 2))
    change(layer)
    with pytest.raises(xtrain.XtrainError, match=message):
        optimizer.step()


def test_an_optimizer_says_what_it_takes():
    with pytest.raises(TypeError, match="the model"):
        optim.AdamW(xtrain.nn.Linear(2, 2).parameters())


def test_frozen_parameters_stay_and_the_others_get_their_gradients():
    def frozen(config):
        model = build_model(config)
        for name, parameter in model.named_parameters():
            parameter.requires_grad = "norm" not in name and "up" not in name
        return model

    config = toy_config("cpu", model=dict(bias=True))
    whole, part = (Trainer(config, corpus=toy_corpus(), model=m) for m in (None, frozen))
    before = part.model.state_dict()
    whole.step()
    part.step()
    for (name, p), reference in zip(
        part.model.named_parameters(), whole.model.parameters(), strict=True
    ):
        if p.requires_grad:
            assert_close(p.grad.numpy(), reference.grad.numpy(), 1e-5, name)
        else:
            assert p.grad is None and np.array_equal(p.numpy(), before[name])


class Rescaled(xtrain.nn.Module):
    def __init__(self, linear):
        self.base, self.gain = linear.weight, xtrain.nn.Parameter([1.5])

    def forward(self, x):
        return xtrain.ops.linear(x, self.base * self.gain)


@pytest.mark.parametrize("change", ["head", "forward", "extra_loss", "extra_number"])
def test_a_changed_model_learns_the_same_however_many_logits_there_are(change, monkeypatch):
    def build(config):
        model = build_model(config)
        if change == "head":
            model.head = Rescaled(model.head)
        elif change == "forward":
            model.forward = lambda ids, plain=model.forward: plain(ids) * 3
        else:
            model.extra_loss = 0.5 if change == "extra_number" else xtrain.tensor([0.5])
        return model

    def gradients():
        trainer = Trainer(
            toy_config("cpu", model=dict(tied=False)), corpus=toy_corpus(), model=build
        )
        trainer.step()
        return trainer.optimizer.grads

    whole = gradients()
    monkeypatch.setattr(head, "MOST_LOGITS", 600)
    assert_close(gradients(), whole, 1e-5)
