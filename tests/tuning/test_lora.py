"""Adapters: their gradients, the models that take them, and merging."""

import functools
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

import xtrain
from experiments import peer
from tests.support.folders import open_theirs, their_logits
from tests.support.helpers import assert_close, assert_same_bits, toy_config, toy_corpus
from tests.support.runs import bits, refusal, succeeds
from xtrain import XtrainError, backend, nn, ops, optim
from xtrain.export import export
from xtrain.models import build_model
from xtrain.pretrained import load_model
from xtrain.train import train
from xtrain.trainer import Trainer
from xtrain.tuning import lora

pytestmark = pytest.mark.usefixtures("no_plot")
IDS = [3, 1, 4, 1, 5, 9, 2, 6]
LLAMA = dict(family="llama", heads=4, kv_heads=2)
LORA = "model.lora=2", "model.lora_scale=3.5"


def adapted(device="cpu", compute=(), parts=(), **keys):
    config = toy_config(device, model=dict(lora=2, lora_scale=3.5) | keys, compute=dict(compute))
    return Trainer(config, corpus=toy_corpus(), **dict(parts))


def logits(model):
    with xtrain.no_grad():
        return model.eval()(xtrain.tensor([IDS])).numpy()[0]


def trained(trainer):
    return set(trainer.optimizer.parameters)


def adapters(*layers):
    return {f"{layer}.lora_{half}" for layer in layers for half in "ab"}


def stir(model):
    """Adapters that have been trained: while B is zero, A has no gradient."""
    rng = np.random.default_rng(0)
    for name, p in model.named_parameters():
        if name.endswith("lora_b"):
            p.assign(0.05 * rng.standard_normal(p.shape))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("keys", [dict(bias=True, tied=False), LLAMA], ids=["gpt2", "llama"])
def test_gradients_are_pytorchs(keys, fused, real_device):
    check_gradients(keys, fused, real_device)


@pytest.mark.slow
def test_the_kernels_gradients_are_pytorchs(cuda):
    check_gradients(LLAMA, True, cuda)


def check_gradients(keys, fused, device):
    trainer = adapted(device, dict(fused=fused), **keys)
    inputs, targets = trainer.corpus.train.batch(0, 0, 2, 8)
    with xtrain.use(trainer.settings):
        stir(model := trainer.model)
        loss = ops.cross_entropy(model(xtrain.tensor(inputs)), xtrain.tensor(targets), vocab=65)
        loss.backward()
        state = model.state_dict()
        grads = {k: p.grad.numpy() for k, p in model.named_parameters() if p.grad is not None}
        value = loss.item()

    leaves = {k: torch.tensor(x, dtype=torch.float64, requires_grad=True) for k, x in state.items()}
    weights = {k: x for k, x in leaves.items() if "lora" not in k}
    for layer in [k.removesuffix("lora_a") for k in leaves if k.endswith("lora_a")]:
        change = leaves[f"{layer}lora_b"] @ leaves[f"{layer}lora_a"]
        weights[f"{layer}weight"] = weights[f"{layer}weight"] + 3.5 * change
    batch = tuple(torch.tensor(x).long() for x in (inputs, targets))
    theirs = peer.Model(trainer.config.model, 65).double()
    expected = torch.func.functional_call(theirs, weights, batch)
    expected.backward()
    assert value == pytest.approx(expected.item(), rel=1e-6)
    assert grads.keys() == trained(trainer) == {k for k in state if "lora" in k}
    assert len(grads) == 8 + 2 * (keys is not LLAMA)
    for name, grad in grads.items():
        assert_close(grad, leaves[name].grad, 1e-5, name)


@pytest.mark.parametrize("fused", [False, True])
def test_no_matmul_is_spent_on_a_frozen_weight_or_below_the_lowest_adapter(fused, monkeypatch):
    trainer = adapted(compute=dict(fused=fused), layers=2, freeze=["blocks.0"], hidden=40)
    assert all(name.startswith("blocks.1.") for name in trained(trainer))
    made, matmul = [], backend.cpu.gemm

    def counting(a, b, *args, **options):
        made.append((a.shape[-2], a.shape[-1], b.shape[-1]))
        return matmul(a, b, *args, **options)

    monkeypatch.setattr(backend.cpu, "gemm", counting)
    trainer.step()
    rows = 4 * 8
    gradients = [(m, n) for m, depth, n in made if depth == rows]
    assert len(gradients) == 8 and all(2 in shape for shape in gradients)
    # Each block's two MLP layers forward, and only the second block's back.
    assert made.count((rows, 16, 40)) == made.count((rows, 40, 16)) == 3
    assert (rows, 48, 16) not in made  # the gradient of qkv's input


@pytest.mark.parametrize("keys", ["tied=false bias=true", "family=llama heads=4 kv_heads=2"])
def test_merged_equals_unmerged_here_and_in_transformers(keys, on_cpu, capsys):
    keys = [f"model.{key}" for key in keys.split()]
    start = train("tiny.toml", "run.dir=start", "train.steps=2", *keys).model
    trainer = train("tiny.toml", "run.dir=run", "model.init=start", "train.eval_every=0", *LORA)
    said = capsys.readouterr().out
    count = sum(p.array.size for p in trainer.optimizer.parameters.values())
    assert f"frozen and {count:,} trained" in said and "without model.init" not in said

    vocab, unmerged = trainer.corpus.tokenizer.vocab_size, logits(trainer.model)
    assert np.abs(unmerged - logits(start)).max() > 0.05 * np.abs(unmerged).max()
    merged = load_model("run")[0]
    assert list(map(type, merged.modules())) == list(map(type, start.modules()))
    assert_close(logits(merged), unmerged, 1e-5)
    export("run", "out")
    assert_close(their_logits(open_theirs("out"), IDS), unmerged[:, :vocab], 1e-5)

    for more in [], ["model.lora=3"]:  # a run that starts from this one
        config = xtrain.load_config("tiny.toml", ["model.init=run", *more])
        again = Trainer(config)
        assert_close(logits(again.model), unmerged, 1e-5)
        assert all(("lora" in name) == bool(more) for name in trained(again))


class Squashed(nn.Linear):
    def forward(self, x):
        return ops.tanh(super().forward(x))


class Normalised(nn.Linear):
    def forward(self, x):
        return ops.linear(x, ops.rms_norm(self.weight) * 0.2, self.bias)


class Unusual(nn.Module):
    def __init__(self, config):
        self.table = nn.Embedding(config.vocab_size, 8, 1.0)
        self.own = nn.Sequential(Squashed(8, 8, std=0.3), Normalised(8, 8, std=0.3))
        self.twice = [nn.Linear(8, 8, std=0.3)] * 2
        self.tied = {"a": nn.Linear(8, 8, std=0.3), "b": nn.Linear(8, 8)}
        self.tied["b"].weight = self.tied["a"].weight
        self.read, self.both = nn.Linear(8, 8, std=0.3), nn.Linear(8, 8, std=0.3)
        self.fixed, self.mix = nn.Linear(8, 8, std=0.3), nn.Parameter(np.eye(8))
        self.fixed.weight.requires_grad = False
        self.head = nn.Linear(8, config.vocab_size)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.own(self.table(ids))
        for layer in *self.twice, *self.tied.values(), self.both, self.fixed:
            x = x + layer(x)
        return self.head((x @ self.read.weight.T + x @ self.both.weight) @ self.mix * 0.1)


def test_whatever_a_model_does_with_its_layers_merging_changes_nothing(on_cpu, capsys):
    family = "model.family=tests.tuning.test_lora:Unusual"
    trainer = train("tiny.toml", "run.dir=run", "train.eval_every=0", family, *LORA)
    said = capsys.readouterr().out
    assert "model.lora without model.init" in said and "stay as they are: mix\n" in said
    assert "reads them: model.layers, model.heads, model.width, model.dropout\n" in said
    assert trained(trainer) == adapters("own.0", "own.1", "twice.0", "tied.a", "read", "both")
    assert all(p.numpy().any() for p in trainer.optimizer.parameters.values())
    assert isinstance(trainer.model.own[0], Squashed)
    assert_close(logits(load_model("run")[0]), logits(trainer.model), 1e-5)


def test_a_stock_model_from_python_is_still_stock(on_cpu):
    trainer = train("tiny.toml", "run.dir=run", "train.steps=2", *LORA, model=build_model)
    assert_close(logits(load_model("run")[0]), logits(trainer.model), 1e-5)


def test_experts_stay_as_they_are():
    trainer = adapted(experts=2)
    assert trained(trainer) == adapters("blocks.0.attention.qkv", "blocks.0.attention.out")
    assert "blocks.0.mlp.router, blocks.0.mlp.up, blocks.0.mlp.down" in trainer.remarks[0]
    trainer.step()
    assert trainer.metrics()["grad_norm"] > 0


@pytest.mark.slow
def test_a_gpu_keeps_the_router_of_frozen_experts_in_float32(cuda):
    trainer, on_cpu = adapted(cuda, dict(precision="bf16"), experts=2), adapted(experts=2)
    experts = trainer.model.blocks[0].mlp
    assert (experts.router.dtype, experts.up.dtype) == (xtrain.float32, xtrain.bfloat16)
    trainer.step()
    on_cpu.step()
    assert trainer.metrics()["grad_norm"] == pytest.approx(on_cpu.metrics()["grad_norm"], rel=0.02)


def test_freeze_chooses_among_the_adapters():
    trainer = adapted(freeze=["*.attention", "*.up.lora_a"])
    assert trained(trainer) == adapters("blocks.0.mlp.down") | {"blocks.0.mlp.up.lora_b"}
    assert type(trainer.model.blocks[0].attention.qkv) is nn.Linear


class Closure(nn.Module):
    def __init__(self, config):
        self.table, self.head = nn.Embedding(65, 8), nn.Linear(8, config.vocab_size)
        self.again = functools.partial(ops.linear, weight=self.head.weight)

    def forward(self, ids):
        return self.head(self.table(ids)) + self.again(self.table(ids))


class Indirect(nn.Module):
    """Reaches its layers in every way except as plain attributes."""

    def __init__(self, config):
        layers = [nn.Linear(8, 8, std=0.3) for _ in range(5)]
        self.table = nn.Embedding(config.vocab_size, 8, 1.0)
        self.pair, self.ordered = (layers[0], [layers[1]]), OrderedDict(a=layers[2])
        self.rest = nn.Sequential(layers[3], xtrain.recompute(layers[4]))
        self.calls = [lambda x: layers[0](x), layers[1].forward]

    def forward(self, ids):
        x = self.table(ids)
        for call in *self.calls, self.ordered["a"], self.rest:
            x = x + call(x)
        return ops.linear(x * 0.1, self.table.weight)


def test_however_a_model_holds_its_layers_they_get_their_adapters():
    trainer = adapted(parts=dict(model=Indirect))
    assert trained(trainer) == adapters("pair.0", "pair.1.0", "ordered.a", "rest.0", "rest.1")
    trainer.step()
    assert all(p.numpy().any() for p in trainer.optimizer.parameters.values())
    with xtrain.use(trainer.settings):
        stir(trainer.model)
        plain = Indirect(trainer.config.model)
        plain.load_state_dict(lora.merged(trainer.model.state_dict(), 3.5))
        assert_close(logits(trainer.model), logits(plain), 1e-5)


class ByHand(Closure):
    lora_scale = 1


@pytest.mark.parametrize(
    "keys, message",
    [
        (dict(parts=dict(model=Closure)), "took before model.lora"),
        (dict(parts=dict(model=ByHand)), "needs the name lora_scale"),
        (dict(parts=dict(model=lambda c: nn.Embedding(65, 128))), "no nn.Linear that can take"),
        (dict(freeze=["*.lora_b"]), "leaves no parameter to train"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(XtrainError, match=message):
        adapted(**keys).step()


@pytest.mark.parametrize("name", ["adamw", "muon", "normuon", "sgd"])
def test_a_run_learns_and_continues_with_the_same_bits(name, on_cpu):
    train("tiny.toml", "run.dir=start", "train.steps=2")
    keys = "tiny.toml", "model.init=start", f"optim.name={name}", "train.accumulate=2", *LORA
    before = Trainer(xtrain.load_config(keys[0], keys[1:])).evaluate()["val_loss"]
    assert train(*keys, "run.dir=whole", "train.sample_tokens=3").evaluate()["val_loss"] < before
    train(*keys, "run.dir=run", "train.steps=5")
    Path("start").rename("gone")
    assert "model.lora_scale cannot change" in refusal("run", "model.lora_scale=1")
    train("run", "train.steps=20")
    for file in "checkpoint.safetensors", "best.safetensors", "base.safetensors":
        assert bits("run", file) == bits("whole", file)


def test_two_ranks_follow_one(on_cpu, ranks):
    keys = "tiny.toml", "train.steps=6", *LORA
    train(*keys, "run.dir=one")
    train(*keys, "run.dir=two", "train.steps=2")
    succeeds("two", "train.steps=6", **ranks(2))
    assert_close(logits(load_model("two")[0]), logits(load_model("one")[0]), 1e-4)


def test_replay_in_bf16_gives_the_bits_of_eager_steps(cuda):
    eager, replayed = (
        adapted(cuda, dict(precision="bf16", graph=graph), **LLAMA) for graph in (False, True)
    )
    on_cpu, states = adapted(**LLAMA), []
    for trainer in eager, replayed, on_cpu:
        for _ in range(3):
            trainer.step()
        with xtrain.use(trainer.settings):
            states.append(trainer.model.state_dict())
    assert_same_bits(*states[:2])
    assert replayed.metrics()["grad_norm"] == pytest.approx(on_cpu.metrics()["grad_norm"], rel=0.02)


def test_an_optimizer_from_python_may_train_a_frozen_weight_after_all(cuda):
    def with_table(model, config):
        model.token_embedding.weight.requires_grad = True
        return optim.SGD(model, config)

    with xtrain.use(device="cpu"):
        exact = adapted().model.token_embedding.weight.numpy()
    trainer = adapted(cuda, dict(precision="bf16"), dict(optimizer=with_table))
    with xtrain.use(trainer.settings):
        before = (table := trainer.model.token_embedding.weight).numpy()
        assert np.array_equal(before, exact)
        trainer.step()
        assert (table.numpy() != before).any()
