"""Optimizers written as rules, parameter groups, schedules, and which parameters are updated."""

import gc

import numpy as np
import pytest
import torch

import xtrain
from tests.support.helpers import assert_close, assert_same_bits, toy_config, toy_corpus
from tests.support.runs import bits, succeeds
from tests.support.training import set_scale, state_after, toy_trainer
from xtrain import backend, nn, ops, optim
from xtrain.config import Config, OptimConfig, apply_overrides
from xtrain.errors import XtrainError
from xtrain.optim import buckets
from xtrain.optim.roles import hidden_matrices
from xtrain.train import train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_plot")
POLAR_EXPRESS = [(8.157, -22.48, 15.88), (4.043, -2.809, 0.5), (3.892, -2.772, 0.506)]


# ---- Rules that a user might write. The same text runs on PyTorch's tensors ----


def normuon(weight, grad, state, hyper):
    """Nesterov momentum, Polar Express, a factored second moment, and cautious weight decay."""
    state["momentum"] = hyper.momentum * state["momentum"] + (1 - hyper.momentum) * grad
    x = hyper.momentum * state["momentum"] + (1 - hyper.momentum) * grad
    x = x / ((x * x).sum((1, 2), keepdim=True).sqrt() * 1.02 + 1e-6)
    for a, b, c in POLAR_EXPRESS:
        gram = x @ x.transpose(1, 2)
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    power, beta = (x * x).mean(2, keepdim=True), hyper.betas[1]
    state["power"] = beta * state["power"] + (1 - beta) * power
    factor = state["power"].clamp(min=1e-10).rsqrt()
    norms = [p.sum((1, 2), keepdim=True).sqrt() for p in (power, power * factor * factor)]
    x = x * (factor * (norms[0] / norms[1].clamp(min=1e-10)))
    return weight - hyper.lr * (x + hyper.weight_decay * weight * (x * weight >= 0))


def adafactor(weight, grad, state, hyper):
    beta, square = 1 - hyper.step**-0.8, grad * grad + 1e-12
    if weight.ndim < 2:
        second = state["all"] = beta * state["all"] + (1 - beta) * square
    else:
        rows = state["rows"] = beta * state["rows"] + (1 - beta) * square.mean(1, keepdim=True)
        state["columns"] = beta * state["columns"] + (1 - beta) * square.mean(0)
        second = rows * state["columns"] / rows.mean()
    update = grad * second.rsqrt()
    return weight - hyper.lr * update / (update * update).mean().sqrt().clamp(min=1)


class NorMuon(optim.Muon):
    rule = staticmethod(normuon)

    def init_state(self, weight):
        return {"momentum": ops.zeros(weight.shape), "power": ops.zeros(*weight.shape[:2], 1)}


class Adafactor(optim.Optimizer):
    rule = staticmethod(adafactor)

    def init_state(self, weight):
        if weight.ndim < 2:
            return {"all": ops.zeros(weight.shape)}
        return {"rows": ops.zeros(len(weight), 1), "columns": ops.zeros(weight.shape[1])}


class Descent(optim.Optimizer):
    """It has an `update` of its own, and no rule."""

    def __init__(self, model, config):
        super().__init__(model, config)
        self.age = self.new_state("age")

    def update(self, scale):
        self.apply(lambda w, g, age, lr: (w * 0.9 - lr * g, age + 1), [self.age], self.lr)


class InPlaceRule(optim.AdamW):
    """As PyTorch writes it."""

    def rule(self, weight, grad, state, hyper):
        (beta1, beta2), mean, square = hyper.betas, state["mean"], state["square"]
        weight.mul_(1 - hyper.lr * hyper.weight_decay)
        mean.lerp_(grad, 1 - beta1)
        square *= beta2
        square.add_(grad.mul_(grad), alpha=1 - beta2)
        rms = (square / (1 - beta2**hyper.step)).sqrt().add_(hyper.eps)
        weight -= hyper.lr / (1 - beta1**hyper.step) * mean / rms


class InPlaceUpdate(optim.Optimizer):
    """Plain SGD, as a loop over the parameters."""

    def update(self, scale):
        for p in self.parameters.values():
            p -= xtrain.Tensor(self.lr) * xtrain.Tensor(scale) * p.grad


class Small(nn.Module):
    def __init__(self, config=None):
        self.wte = nn.Embedding(65, 8, 1.0)
        self.up, self.again = nn.Linear(8, 16, std=0.5), nn.Linear(8, 16, False, 0.5)
        self.out = nn.Linear(16, 65, False, 0.5)

    def forward(self, ids):
        return self.out(self.up(self.wte(ids)) * ops.tanh(self.again(self.wte(ids))))


def make(device="cpu", keys=(), compute=(), accumulate=1, **parts):
    compute = dict(compute, graph=device == "cuda")
    config = toy_config(device, optim=dict(keys), compute=compute, train={"accumulate": accumulate})
    return Trainer(config, corpus=toy_corpus(), **{"model": Small} | parts)


def in_pytorch(trainer):
    return {k: torch.tensor(x).double() for k, x in trainer.model.state_dict().items()}


def give_grads(trainer, weights):
    for name, p in trainer.model.named_parameters():
        weights[name].grad = None if p.grad is None else torch.tensor(p.grad.numpy()).double()


def assert_same_weights(model, weights, tolerance=1e-5):
    for name, x in model.state_dict().items():
        assert_close(x, weights[name].detach(), tolerance, name)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("fused", [True, False])
def test_a_users_rules_follow_pytorch_under_replay(device, fused):
    keys = dict(lr=0.01, min_lr=0.01, warmup=0, clip=0, momentum_warmup=2, decay_steps=4)
    keys |= dict(weight_decay=0.5, weight_decay_schedule="linear")
    groups = [{"params": ["wte", "out", "*.bias"], "optimizer": Adafactor}]
    trainer = make(device, keys, dict(fused=fused), optimizer=NorMuon, groups=groups)
    weights = in_pytorch(trainer)
    states = {
        name: dict.fromkeys(["momentum", "power", "all", "rows", "columns"], 0) for name in weights
    }
    for step, momentum in enumerate([0.85, 0.9, 0.95, 0.95]):
        trainer.step()
        hyper = optim.Hyper(0.02, 0.5 * (1 - step / 4), momentum, step + 1, (0.9, 0.99), 0)
        for name, p in trainer.model.named_parameters():
            w, g = weights[name], torch.tensor(p.grad.numpy()).double()
            if name in ("up.weight", "again.weight"):
                weights[name] = normuon(w[None], g[None], states[name], hyper)[0]
            else:
                weights[name] = adafactor(w, g, states[name], hyper._replace(lr=0.01))
    assert_same_weights(trainer.model, weights, 1e-4)
    assert trainer.replay.captured == (device == "cuda")
    assert trainer.optimizer.state_dict()["power.up.weight"].shape == (16, 1)


class ManyTypes(optim.Optimizer):
    def init_state(self, weight):
        zeros = ops.zeros(weight.shape)
        kinds = {"half": zeros.to(xtrain.bfloat16), "wide": zeros.to(xtrain.float64)}
        count = xtrain.tensor(2**40 + 1)
        return kinds | {"a": zeros, "b": zeros, "before": weight, "up": zeros > 0, "count": count}

    def rule(self, weight, grad, state, hyper):
        state["a"], state["b"] = state["b"] + grad, state["a"]
        state["half"], state["wide"] = state["half"] + grad, state["wide"] / 3 + grad
        new = weight - hyper.lr * (state["half"] + state["up"] * state["b"] + state["wide"].float())
        state["before"], state["up"], state["count"] = weight, grad > 0, state["count"] + 1
        return new


@pytest.mark.parametrize("kind", [NorMuon, Adafactor, ManyTypes])
def test_a_users_rule_continues_to_the_same_bits(kind, on_cpu):
    keys = "tiny.toml", "optim.decay_steps=4", "optim.momentum_warmup=3", "train.eval_every=0"
    train(*keys, "run.dir=whole", "train.steps=4", optimizer=kind)
    train(*keys, "run.dir=run", "train.steps=2", optimizer=kind)
    train("run", "train.steps=4", optimizer=kind)
    assert bits("run") == bits("whole")


def test_all_values_are_read_before_any_is_written():
    fused, plain = (make(compute=dict(fused=x), optimizer=ManyTypes) for x in (True, False))
    before, after = state_after(fused, 2), state_after(fused, 1)
    for name, x in state_after(plain, 3).items():
        assert_close(after[name].astype(float), x.astype(float), 1e-2, name)
    assert np.array_equal(after["before.up.weight"], before["up.weight"])
    assert np.array_equal(after["b.up.weight"], before["a.up.weight"])
    assert after["count.up.weight"] == 2**40 + 4


def test_a_value_that_a_rule_keeps_is_not_spoilt_by_the_write():
    class Keeper(optim.SGD):
        def rule(self, weight, grad, state, hyper):
            old, state["momentum"] = state["momentum"], state["momentum"] + grad
            change = state["momentum"] - old
            state.write_with(grad * 2)
            self.kept = [(new := weight - change) - weight, new * 2]
            return new

    layer = nn.Linear(2, 1, bias=False)
    optimizer, start = Keeper(layer, OptimConfig(clip=0)), layer.weight.numpy()[0]
    for _ in range(2):
        layer.weight.grad = xtrain.tensor([[1.0, 2.0]])
        optimizer.step()
    assert_close(optimizer.kept[0].numpy()[:2], [-1, -2], 1e-6)
    assert_close(optimizer.kept[1].numpy()[:2], 2 * (start - [2, 4]), 1e-6)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("kind, name", [(InPlaceRule, "adamw"), (InPlaceUpdate, "sgd")])
def test_in_place_operations_are_right_and_heed_an_overflow(kind, name, device):
    keys = dict(name=name, momentum=0, weight_decay=0.1 if name == "adamw" else 0, eps=1e-3)
    ours, theirs = (make(device, keys, dict(precision="fp16"), optimizer=x) for x in (None, kind))
    for scale in 256, 256, 2**32, 256:
        before = state_after(theirs, 0)
        for trainer in ours, theirs:
            set_scale(trainer, scale)
            trainer.step()
        if scale > 256:
            assert_same_bits(state_after(theirs, 0), before)
        with xtrain.use(theirs.settings):
            for p in theirs.model.parameters():
                assert np.array_equal(p.to(xtrain.float16), p.numpy().astype(np.float16))
    assert_same_weights(theirs.model, in_pytorch(ours), 1e-4)
    assert theirs.metrics()["overflows"] == 1 and theirs.replay.captured == (device == "cuda")


def test_an_unfused_update_follows_pytorch_and_takes_little_memory(monkeypatch):
    monkeypatch.setattr(buckets, "SHORTEST_SLICE", 1)  # so that a small model is sliced
    with xtrain.use(device="cpu", cpu="numpy", fused=False):
        model = nn.Linear(1001, 999, bias=False)
        theirs = torch.tensor(model.weight.numpy(), requires_grad=True)
        keys = dict(lr=0.01, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
        optimizer = optim.AdamW(model, OptimConfig(clip=0, **keys))
        reference = torch.optim.AdamW([theirs], **keys)
        for _ in range(2):
            for weight, each in (model.weight, optimizer), (theirs, reference):
                each.zero_grad()
                (weight * weight).sum().backward()
            reference.step()
            with backend.measure_memory(2**30) as usage:
                optimizer.step()
            assert usage.peak < 1.5 * theirs.nbytes  # in one slice, it takes 8 times the weights
        assert_close(model.weight.numpy(), theirs.detach().numpy(), 1e-6)


@pytest.mark.slow_to_emulate
def test_slicing_an_unfused_update_changes_no_bit(device, monkeypatch):
    compute = dict(precision="bf16", fused=False)
    whole = state_after(make(device, compute=compute), 3)
    monkeypatch.setattr(buckets, "SHORTEST_SLICE", 1)
    assert_same_bits(state_after(make(device, compute=compute), 3), whole)


@pytest.mark.parametrize("kind, most", [(optim.Muon, 55), (optim.AdamW, 7), (optim.SGD, 5)])
def test_an_update_takes_no_more_launches_than_in_the_last_release(kind, most):
    pytest.importorskip("numba_cuda")
    from tests.emulator.driver import emulated_gpu

    with emulated_gpu() as gpu, xtrain.use(device="cuda", precision="bf16"):
        model = nn.Module()
        model.embedding = nn.Embedding(24, 16)
        model.blocks = [nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16)) for _ in range(2)]
        optimizer = kind(model)
        sum((p * p).sum() for p in model.parameters()).backward()
        gc.collect()
        before = gpu.launches
        optimizer.step()
        assert 0 < gpu.launches - before <= most


@pytest.mark.parametrize(
    "methods, message",
    [
        (dict(rule=lambda *_: None), "must return the new weight"),
        (dict(rule=lambda self, w, *_: w.sum()), r"gave shape \(\) for its weight"),
        (dict(rule=lambda self, w, g, state, _: state.update(new=g) or w), "init_state made"),
        (dict(layout="flat", init_state=lambda *_: {"t": ops.zeros(())}), "hyper.step"),
        (dict(init_state=lambda *_: {"t": 0}), "expected a tensor"),
        (dict(rule=lambda self, w, g, state, hyper: hyper.lr.mul_(2)), "share this hyperparameter"),
        (dict(layout="stack"), "layout = 'stack'"),
    ],
)
def test_mistakes_in_a_rule_are_named(methods, message):
    with pytest.raises((XtrainError, RuntimeError), match=message):
        make(optimizer=type("Mine", (optim.Optimizer,), methods)).step()


# ---- Groups and schedules ----

GROUPS = """
[[optim.groups]]
params = "*_embedding"
lr = 0.05
betas = [0.5, 0.75]
[[optim.groups]]
params = ["*.mlp"]
optimizer = "muon"
momentum = 0.5
"""


@pytest.mark.slow_to_emulate
def test_each_group_follows_its_own_optimizer_in_pytorch(device):
    groups = [
        dict(params="wte", optimizer="adamw", lr=0.05, betas=[0.5, 0.75], eps=1e-3),
        dict(params="up", momentum=0.5, weight_decay=0.3),
    ]

    def schedule(step):
        return {"lr": 0.1, "momentum": 0.9 - step / 10, "weight_decay": step / 10}

    trainer = make(device, dict(name="sgd", lr=0.1, clip=0.1, groups=groups), schedule=schedule)
    w = in_pytorch(trainer)
    adamw = torch.optim.AdamW([w["wte.weight"]], 0.05, (0.5, 0.75), 1e-3)
    own = torch.optim.SGD([w["up.weight"], w["up.bias"]], 0.1, 0.5, weight_decay=0.3)
    usual = torch.optim.SGD([w["again.weight"], w["out.weight"]], 0.1)
    for step in range(4):
        trainer.step()
        give_grads(trainer, w)
        torch.nn.utils.clip_grad_norm_(w.values(), 0.1)
        usual.param_groups[0].update(schedule(step))
        adamw.param_groups[0]["weight_decay"] = step / 10
        for optimizer in adamw, own, usual:
            optimizer.step()
    assert_same_weights(trainer.model, w)
    assert trainer.replay.captured == (device == "cuda")


def test_groups_in_toml_are_shown_and_stored_and_continue(on_cpu, capsys):
    with open("groups.toml", "w") as file, open("tiny.toml") as tiny:
        file.write(tiny.read() + GROUPS)
    keys = "optim.name=adamw", "optim.decay_steps=4", "train.eval_every=0"
    train("groups.toml", *keys, "run.dir=run", "train.steps=2")
    header = capsys.readouterr().out
    assert "optim    adamw, lr 0.05, betas (0.5, 0.75): " in header
    assert "optim    muon, momentum 0.5: blocks.*.mlp." in header
    train("run", "train.steps=4")
    typed = 'optim.groups=[{params="*_embedding", lr=0.05, betas=[0.5, 0.75]}, '
    typed += '{params="*.mlp", optimizer="muon", momentum=0.5}]'
    whole = train("tiny.toml", *keys, typed, "run.dir=whole", "train.steps=4")
    assert bits("run") == bits("whole") and "optim.momentum.blocks.0.mlp.up.weight" in bits("run")
    assert xtrain.load_config("run/config.toml").optim == whole.config.optim


def test_groups_that_change_keep_the_state():
    plain, regrouped = make(), make()
    state_after(plain, 2), state_after(regrouped, 2)
    regrouped.config.optim.groups = [{"params": "up.weight", "eps": 1e-8}]
    assert_same_bits(state_after(regrouped, 2), state_after(plain, 2))
    assert regrouped.optimizer.groups.keys() == {"up.weight"}


@pytest.mark.parametrize(
    "groups, message",
    [
        ('[{params="a", optimizer="lion"}]', "optim.groups: optimizer = 'lion': expected"),
        ('[{params="a", betas=[2, 0]}]', "optim.groups: betas = "),
        ("[{params=a}]", "expected a list such as"),
        ("[{lr=1}]", "expected a list such as"),
    ],
)
def test_mistakes_in_groups_are_named(groups, message):
    with pytest.raises(XtrainError, match=message):
        apply_overrides(Config(), [f"optim.groups={groups}"])


@pytest.mark.parametrize(
    "parts, message",
    [
        (dict(groups=[dict(params="*.bias", optimizer="muon")]), "only matrices"),
        (dict(groups=[dict(params="up", optimizer=Descent)]), "cannot be a group's optimizer"),
        (dict(groups=[dict(params="up", eps=0.1)], optimizer=Descent), "give a group its eps"),
        (dict(keys=dict(momentum_warmup=5), optimizer=Descent), "cannot follow a schedule"),
        (dict(schedule=lambda step: {"lr": 1, "momentum": 1}), "below 1"),
    ],
)
def test_what_cannot_take_effect_is_refused(parts, message):
    with pytest.raises(XtrainError, match=message):
        make(**parts).step()


def test_a_weight_decay_may_follow_the_learning_rate():
    layer = nn.Linear(1, 1, bias=False, std=1)
    keys = dict(lr=0.5, momentum=0, weight_decay=0.4, weight_decay_schedule="lr")
    optimizer, before = optim.SGD(layer, OptimConfig(**keys)), layer.weight.item()
    layer.weight.grad = ops.zeros(1, 1)
    optimizer.set_clock(0, 0.25)
    optimizer.step()
    assert layer.weight.item() == pytest.approx(before * (1 - 0.25 * 0.2))


# ---- Parameters that backward does not reach ----


class WithSpare(Small):
    def __init__(self, config=None):
        self.spare = nn.Linear(8, 16, std=1)  # it lies in one stack with two that are used
        super().__init__()


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Muon, Adafactor, Descent])
def test_an_unreached_parameter_is_left_alone(kind, device):
    trainer = make(device, {}, dict(precision="bf16"), 2, model=WithSpare, optimizer=kind)
    before, after = state_after(trainer, 0), state_after(trainer, 3)
    for name, x in before.items():
        assert np.array_equal(x, after[name]) == ("spare" in name), name
    spare = trainer.model.spare.weight
    with xtrain.use(trainer.settings):
        assert np.array_equal(spare.to(xtrain.bfloat16), spare.numpy().astype(xtrain.bfloat16))
    assert spare.grad is None and trainer.replay.captured == (device == "cuda")


def test_a_kept_gradient_outlasts_a_step_that_misses_its_parameter():
    layer = nn.Linear(1, 1)
    optimizer = optim.SGD(layer)
    layer(xtrain.tensor([3.0])).sum().backward()
    kept = layer.weight.grad
    optimizer.zero_grad()
    layer.bias.sum().backward()
    optimizer.step()
    assert kept.item() == 3 and backend.to_numpy(optimizer.grad_norm) == 1


def test_reach_that_varies_follows_pytorch_also_across_a_resume(device):
    model, rng = nn.Module(), np.random.default_rng(0)
    model.w = [nn.Parameter(rng.normal(size=(2, 3))) for _ in range(3)]
    theirs = {f"w.{i}": torch.tensor(p.numpy()).double() for i, p in enumerate(model.w)}
    reference = torch.optim.AdamW(theirs.values(), 0.1, (0.9, 0.99), weight_decay=0.1)
    config = OptimConfig(lr=0.1, clip=0)
    optimizer = optim.AdamW(model, config)
    for step, reached in enumerate([(0, 1), (0,), (0, 1, 2), (2, 1), (0, 1, 2)]):
        if step == 3:
            state, optimizer = optimizer.state_dict(), optim.AdamW(model, config)
            optimizer.load_state_dict(state)
            optimizer.set_clock(step, 0.1)
        optimizer.zero_grad()
        reference.zero_grad()
        for i in reached:
            theirs[f"w.{i}"].grad = torch.tensor(grad := rng.normal(size=(2, 3)))
            model.w[i].backward(xtrain.tensor(grad))
        optimizer.step()
        reference.step()
    assert_same_weights(model, theirs)


@pytest.mark.slow_to_emulate
def test_reach_that_changes_stops_the_capture(cuda):
    class Late(WithSpare):
        late = False

        def forward(self, ids):
            return super().forward(ids) + (self.spare.bias.sum() if self.late else 0)

    trainer = make(cuda, model=Late)
    trainer.step()
    trainer.model.late = True
    with pytest.raises(XtrainError, match="only on some steps"):
        trainer.step()


@pytest.mark.slow
def test_ranks_update_whatever_any_of_them_reaches(on_cpu, ranks):
    source = """
from xtrain import backend, nn, parallel
class Mine(nn.Module):
    def __init__(self, config):
        self.table = nn.Embedding(config.vocab_size, config.vocab_size)
        self.one, self.none = (nn.Parameter([[1.0, 1], [1, 1]]) for _ in range(2))
    def forward(self, ids):
        if self.training:
            print(f"\\nsees {self.one.sum().item():.6f} {self.none.sum().item()}\\n", flush=True)
        if self.training and parallel.world().rank == 1:
            return self.table(ids) + 0 * self.one.sum()
        return self.table(ids)
"""
    with open("mine.py", "w") as file:
        file.write(source)
    keys = "model.family=mine.py:Mine", "optim.name=adamw", "optim.lr=0.1", "optim.warmup=0"
    out = succeeds("tiny.toml", *keys, "train.steps=2", "run.dir=two", **ranks(2))
    assert out.count("sees 3.960000 4.0") == 2


# ---- Steps that overflow ----


def test_an_overflow_does_not_count_in_the_bias_correction():
    keys = dict(lr=1e-3, min_lr=1e-3, warmup=0, weight_decay=0)
    trainer = make(keys=keys, compute=dict(precision="fp16"))
    set_scale(trainer, 2**32)
    before = state_after(trainer, 5)["up.weight"]
    assert trainer.metrics()["overflows"] == 5
    set_scale(trainer, 256)
    # Adam's first update is the learning rate times the gradient's sign.
    moved = state_after(trainer, 1)["up.weight"] - before
    assert np.median(abs(moved)) == pytest.approx(1e-3, rel=1e-3)


def test_overflows_are_remembered_when_a_run_continues(on_cpu):
    def overflow(trainer):
        set_scale(trainer, 2**32 if trainer.steps == 1 else 256)

    keys = "tiny.toml", "compute.precision=fp16", "optim.decay_steps=4", "train.eval_every=0"
    whole = train(*keys, "run.dir=whole", "train.steps=4", callback=overflow)
    train(*keys, "run.dir=run", "train.steps=3", callback=overflow)
    train("run", "train.steps=4")
    assert bits("run") == bits("whole") and whole.metrics()["overflows"] == 1


# ---- What Muon takes ----


def module(**attributes):
    made = nn.Module()
    vars(made).update(attributes)
    return made


def bare(*shape):
    return nn.Parameter(np.ones(shape))


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8))


def test_muon_goes_by_what_a_layer_is_and_not_by_its_name():
    block = module(
        per_head=nn.Linear(8, 32),  # as many outputs as the vocabulary has tokens
        embedding_mixer=bare(8, 8),
        values=nn.Embedding(32, 8),
        listed=module(gate=nn.Linear(8, 3), experts=[mlp() for _ in range(3)]),
        stacked=module(w=bare(4, 8), up=bare(4, 16, 8)),
        taps=bare(8, 1, 4),
    )
    model = module(out=nn.Linear(8, 32), wte=nn.Embedding(32, 8), wpe=bare(16, 8), h=[block])
    experts = {f"h.0.listed.experts.{e}.{i}.weight" for e in range(3) for i in range(2)}
    inside = {"h.0.per_head.weight", "h.0.embedding_mixer", "h.0.stacked.up", *experts}

    assert hidden_matrices(model) == inside
    assert hidden_matrices(Small()) == {"up.weight", "again.weight"}
    assert hidden_matrices(module(e=bare(32, 8), h=[mlp()], o=bare(32, 8))) == {
        "h.0.0.weight",
        "h.0.1.weight",
    }


@pytest.mark.parametrize("keys", [dict(tied=False), dict(experts=2), dict(tied=False, lora=2)])
def test_muon_takes_the_stock_blocks_matrices(keys):
    optimizer = toy_trainer("cpu", model=keys, optim=dict(name="muon")).optimizer
    for name, p in optimizer.parameters.items():
        is_hidden = name.startswith("blocks") and p.ndim > 1 and "router" not in name
        assert (f"momentum.{name}" in optimizer.state_dict()) == is_hidden, name


@pytest.mark.slow_to_emulate
def test_a_trainer_sees_what_bare_matrices_are_for(device):
    class Bare(nn.Module):
        def __init__(self, config):
            shapes = dict(a=(65, 8), b=(8, 8), c=(8, 16), d=(8, 16), e=(65, 8))
            vars(self).update({k: nn.Parameter(nn.normal(x, 0.1)) for k, x in shapes.items()})

        def forward(self, ids):
            x = self.a[ids] + self.b[: ids.shape[1]]
            return ops.linear(ops.relu(x @ self.c), self.d) @ self.e.T

    state = make(device, dict(name="muon"), model=Bare).optimizer.state_dict()
    assert {key for key in state if "momentum" in key} == {"momentum.c", "momentum.d"}


def test_a_stored_run_keeps_its_own_choice():
    """A release that went by names gave `wte` to Muon, and might have given `up` to AdamW."""
    groups = [dict(params="wte", optimizer="muon"), dict(params="up", optimizer="adamw")]
    stored, continued = (make(keys=dict(name="muon"), groups=x) for x in (groups, None))
    state_after(stored, 2)
    continued.model.load_state_dict(stored.model.state_dict())
    continued.optimizer.load_state_dict(stored.optimizer.state_dict())
    continued.steps = 2
    assert_same_bits(state_after(continued, 2), state_after(stored, 2))


def test_matrices_with_padding_between_them_share_a_stack(device):
    def trained(starts):
        model = nn.Module()
        model.matrices = [nn.Parameter(x) for x in starts]
        groups = [{"params": "*", "optimizer": "muon"}]
        optimizer = optim.Muon(model, OptimConfig(clip=0, groups=groups))
        for parameter in model.matrices:
            parameter.grad = parameter.detach().cos()
        optimizer.step()
        return len(optimizer.buckets), [parameter.numpy() for parameter in model.matrices]

    starts = np.random.default_rng(0).normal(0, 1, (3, 3, 5))
    buckets, together = trained(starts)
    assert buckets == 1
    assert_close(together, [trained([x])[1][0] for x in starts], 1e-6)
