"""A loss, a schedule, a callback, groups and frozen parameters, against PyTorch in float64."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import xtrain
from tests.support.helpers import assert_close, assert_same_bits, toy_config, toy_corpus
from tests.support.runs import bits, lines, refusal
from xtrain import XtrainError, checkpoint, nn, ops, optim
from xtrain.config import Config, OptimConfig, apply_overrides
from xtrain.export import export
from xtrain.pretrained import load_model
from xtrain.run.folder import Line
from xtrain.train import train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_plot")
GROUPS = [
    {"params": "head.bias", "lr": 0.05, "weight_decay": 0.3},
    {"params": ["head", "gain"], "lr": 0.002},
]


class Small(nn.Module):
    def __init__(self, config):
        self.table, self.hidden = nn.Embedding(65, 8, 1.0), nn.Linear(8, 8, std=0.5)
        self.gain, self.head = nn.Parameter(np.ones(8)), nn.Linear(8, config.vocab_size, std=0.5)
        self.passes = 0

    def forward(self, ids):
        self.passes += 1
        return self.head(self.hidden(self.table(ids)) * self.gain)


class Plain(optim.Optimizer):
    """It knows nothing of groups."""

    def update(self, scale):
        self.apply(lambda w, g, scale, lr: w - lr * scale * g, [], scale, self.lr)


def schedule(step):
    return 0.01 / (1 + step)


def penalised(logits, targets):
    return ops.cross_entropy(logits, targets) + 0.1 * (logits * logits).mean()


def make(device="cpu", sections=None, **parts):
    config = toy_config(device, **sections or {})
    return Trainer(config, corpus=toy_corpus(), **{"model": Small} | parts)


@pytest.mark.parametrize("name", ["adamw", "sgd", "plain"])
def test_everything_at_once_follows_pytorch_under_replay(name, device):
    plain, seen = name == "plain", []
    keys = dict(name="sgd" if plain else name, lr=0.01, clip=0, momentum=0.9, eps=1e-4)
    sections = dict(optim=keys, model=dict(freeze=["table"]), train=dict(accumulate=3))
    trainer = make(
        device,
        sections | dict(compute=dict(graph=device == "cuda")),
        loss=penalised,
        schedule=schedule,
        callback=lambda t: seen.append(t.steps) or {"gain": t.model.gain.detach().sum()},
        groups=[{"params": "head.bias", "lr": 0.05}, GROUPS[1]] if plain else GROUPS,
        optimizer=Plain if plain else None,
    )
    w = {
        k: torch.tensor(x).double().requires_grad_() for k, x in trainer.model.state_dict().items()
    }
    peaks = {"hidden.weight": (0.01, 0.1), "hidden.bias": (0.01, 0), "gain": (0.002, 0)}
    peaks |= {"head.weight": (0.002, 0.1), "head.bias": (0.05, 0.3)}
    groups = [
        dict(params=[w[k]], lr=lr, weight_decay=d * (not plain)) for k, (lr, d) in peaks.items()
    ]
    reference = torch.optim.SGD(groups, momentum=0 if plain else 0.9)
    if name == "adamw":
        reference = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-4)
    rates = torch.optim.lr_scheduler.LambdaLR(reference, lambda step: schedule(step) / 0.01)
    for step in range(4):
        inputs, targets = (
            torch.tensor(x).long() for x in trainer.corpus.train.batch(0, step, 4, 8)
        )
        x = (w["table.weight"][inputs] @ w["hidden.weight"].T + w["hidden.bias"]) * w["gain"]
        logits = (x @ w["head.weight"].T + w["head.bias"])[..., :65]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.ravel())
        reference.zero_grad()
        (loss := loss + 0.1 * logits.square().mean()).backward()
        reference.step()
        rates.step()
        trainer.step()
        line = trainer.metrics()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5) and line["lr"] == schedule(step)
        assert line["gain"] == pytest.approx(w["gain"].sum().item(), rel=1e-6)
    for key, x in trainer.model.state_dict().items():
        assert_close(x, w[key].detach(), 1e-5, key)
    assert seen == [1, 2, 3, 4] and trainer.model.passes == 3 * (2 if device == "cuda" else 4)
    assert trainer.model.table.weight.grad is None
    assert not any("table" in key for key in trainer.optimizer.state_dict())


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_alone_is_pytorchs_with_clipping(momentum):
    layer, x = nn.Linear(3, 2, bias=False, std=1), np.arange(12.0).reshape(4, 3)
    w = torch.tensor(layer.weight.numpy()).double().requires_grad_()
    keys = dict(lr=0.1, momentum=momentum, weight_decay=0.01)
    ours, theirs = optim.SGD(layer, OptimConfig(**keys)), torch.optim.SGD([w], **keys)
    for _ in range(5):
        ours.zero_grad()
        theirs.zero_grad()
        (layer(xtrain.tensor(x)) ** 2).mean().backward()
        (torch.tensor(x) @ w.T).square().mean().backward()
        torch.nn.utils.clip_grad_norm_([w], 1)
        ours.step()
        theirs.step()
    assert_close(layer.weight.numpy(), w.detach(), 1e-5)


def test_muon_gives_each_matrix_of_a_stack_its_groups_rates(device):
    def updated(groups=(), **keys):
        xtrain.manual_seed(0)
        model = nn.Module()
        model.layers = [nn.Linear(16, 8, std=1) for _ in range(2)]
        optimizer = optim.Muon(model, OptimConfig(**keys))
        optim.set_groups(optimizer, groups)
        for parameter in model.parameters():
            parameter.grad = xtrain.tensor(nn.normal(parameter.shape, 1))
        optimizer.step()
        return model.state_dict()

    grouped = updated([{"params": "layers.1", "lr": 0.3, "weight_decay": 0.5}])
    usual, all_changed = updated(), updated(lr=0.3, muon_lr=0.3, weight_decay=0.5)
    for name, x in grouped.items():
        assert_close(x, (all_changed if "1" in name else usual)[name], 1e-6, name)


@pytest.mark.parametrize("form", ["mean", "each"])
def test_micro_batches_are_weighed_by_their_targets(form, monkeypatch):
    def each(logits, targets):
        chosen = (logits * (targets[:, :, None] == xtrain.tensor(np.arange(65)))).sum(-1)
        return ops.log(ops.exp(logits).sum(-1)) - chosen

    ours = make()
    theirs = make(
        "cpu", dict(train=dict(accumulate=4)), loss=each if form == "each" else ops.cross_entropy
    )
    inputs, targets = (np.array(x) for x in ours.corpus.train.batch(0, 0, 4, 8))
    targets[0], targets[1, 2:] = -1, -1
    monkeypatch.setattr(type(ours.corpus.train), "batch", lambda *_: (inputs, targets))
    ours.step()
    theirs.step()
    assert theirs.metrics() == pytest.approx(ours.metrics(), rel=1e-5)
    assert_close(theirs.optimizer.grads, ours.optimizer.grads, 1e-5)


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
def test_a_run_that_a_callback_stopped_continues_with_the_same_bits(name, on_cpu):
    def watch(trainer, stop_at=None):
        trainer.stopped = trainer.steps == stop_at
        return {"twice": 2 * trainer.steps, "odd": np.nan} if trainer.steps % 2 else None

    keys = "tiny.toml", f"optim.name={name}", "model.freeze=*embedding,*.qkv", "train.steps=6"
    keys += ("train.log_every=0", "train.eval_every=0")
    parts = dict(loss=penalised, schedule=schedule, groups=[{"params": "*.mlp", "lr": 0.1}])
    start = Trainer(xtrain.load_config(keys[0], keys[1:])).model.state_dict()
    train(*keys, "run.dir=whole", **parts, callback=watch)
    assert train(*keys, "run.dir=run", **parts, callback=lambda t: watch(t, 2)).steps == 2
    assert lines("run")[-1]["step"] == 2 and "val_loss" in lines("run")[-1]
    for part in parts:
        with pytest.raises(XtrainError, match=f"custom {part}"):
            train("run", **parts | {part: None})
    assert "model.freeze cannot change" in refusal("run", "model.freeze=")
    train("run", **parts, callback=watch)
    assert bits("run") == bits("whole")
    assert [line for line in lines("run") if line["step"] != 2] == lines("whole")
    assert [line.get("twice") for line in lines("whole")] == [2, 6, 10, None]
    assert lines("whole")[0]["odd"] is None

    for key, x in load_model("whole")[0].state_dict().items():
        frozen = "embedding" in key or "qkv" in key
        assert np.array_equal(x, start[key]) == frozen
        assert any(s.startswith("optim.") and s.endswith(key) for s in bits("whole")) != frozen
    export("whole", "out")
    assert Path("out/model.safetensors").exists()


def test_a_run_continues_on_a_gpu_under_replay(on_cpu, cuda):
    keys = "tiny.toml", "compute.device=cuda", "compute.graph=true", "model.freeze=table"
    keys += ("optim.name=sgd", "train.eval_tokens=16", "train.batch=1")
    parts = dict(model=Small, loss=penalised, schedule=schedule, groups=GROUPS)
    train(*keys, "run.dir=whole", "train.steps=4", **parts)
    train(*keys, "run.dir=run", "train.steps=1", **parts)
    train("run", "train.steps=4", **parts)
    assert bits("run") == bits("whole")


def test_frozen_weights_in_bf16_are_those_that_were_loaded():
    sections = dict(model=dict(freeze=["hidden"]), compute=dict(precision="bf16"))
    first, second = (make("cpu", sections | dict(train=dict(seed=seed))) for seed in (0, 1))
    second.model.load_state_dict(first.model.state_dict())
    assert_same_bits(first.model.state_dict(), second.model.state_dict())
    assert first.evaluate() == second.evaluate()


@pytest.mark.parametrize(
    "typed", ["a.*,b.[0,1].c", "a.* b.[0,1].c", '["a.*", "b.[0,1].c"]', "[a.*,b.[0,1].c]"]
)
def test_the_spellings_of_freeze(typed):
    assert apply_overrides(Config(), [f"model.freeze={typed}"]).model.freeze == ("a.*", "b.[0,1].c")


@pytest.mark.parametrize(
    "parts, message",
    [
        (
            dict(sections=dict(model=dict(freeze="tabel"))),
            "'tabel' in model.freeze .* table.weight",
        ),
        (dict(sections=dict(model=dict(freeze="*"))), "leaves no parameter"),
        (dict(groups=[{"params": "tabel", "lr": 1}]), "'tabel' in groups matches no"),
        (dict(groups=[{"params": "table", "rate": 1}]), "expected a list such as"),
        (dict(groups={"table": {"lr": 1}}), "expected a list such as"),
        (dict(groups=[{"params": "table", "lr": -1}]), "groups: lr = -1"),
        (dict(groups=GROUPS, optimizer=Plain), "Plain.update cannot give a group its weight_decay"),
        (dict(loss=lambda logits, targets: logits), r"loss returned shape \(4, 8, 65\)"),
        (dict(loss=lambda logits, targets: 1.0), "loss returned float"),
        (dict(schedule=lambda step: np.nan), r"schedule\(0\) returned nan"),
        (dict(schedule="cosine"), "expected a function"),
        (dict(callback=lambda trainer: True), "trainer.stopped = True"),
        (dict(callback=lambda trainer: {"loss": 1}), "cannot log 'loss'"),
        (dict(callback=lambda trainer: {"all": trainer.model.gain}), "expected one number"),
    ],
)
def test_mistakes_are_named(parts, message):
    with pytest.raises(XtrainError, match=message):
        make(**parts).step()


def test_a_metric_cannot_take_a_name_that_compare_reads():
    free = {"task_accuracy", "task_accuracy_norm"}  # released programs may log these themselves
    trainer = make(callback=lambda _: dict.fromkeys(free, 0.5))
    trainer.step()
    assert [trainer.metrics()[name] for name in free] == [0.5, 0.5]
    for name in set(Line.__struct_fields__) - free:
        with pytest.raises(XtrainError, match="another name"):
            make(callback=lambda _, name=name: {name: 1}).step()


SPARSE = "tiny.toml", "train.steps=6", "train.log_every=0", "train.eval_every=0"


@pytest.mark.parametrize("log_every", [0, 1])
@pytest.mark.parametrize(
    "broken, error",
    [
        (dict(callback=lambda t: 1 / (4 - t.steps) and None), ZeroDivisionError),
        (dict(schedule=lambda step: schedule(step) if step < 4 else -1), XtrainError),
        (dict(callback=lambda t: setattr(t.config.train, "batch", 4 + t.steps // 4)), XtrainError),
    ],
)
def test_a_run_is_saved_before_a_hooks_error_is_raised(broken, error, log_every, on_cpu):
    keys = *SPARSE, f"train.log_every={log_every}"
    train(*keys, "run.dir=whole", schedule=schedule)
    with pytest.raises(error):
        train(*keys, "run.dir=run", **dict(schedule=schedule) | broken)
    assert checkpoint.load(Path("run", checkpoint.LAST)).step == 4
    assert [line["step"] for line in lines("run")] == ([1, 2, 3, 4] if log_every else [4])
    train("run", schedule=schedule)
    assert bits("run") == bits("whole")


def test_a_second_ctrl_c_quits_at_once_and_saves_nothing(on_cpu):
    def press_twice(trainer):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        pytest.fail("the step went on")

    with pytest.raises(KeyboardInterrupt):
        train(*SPARSE, "run.dir=run", callback=press_twice)
    assert not Path("run", checkpoint.LAST).exists()


def test_a_callback_may_return_an_evaluation(on_cpu):
    train(*SPARSE, "run.dir=keys", "train.eval_every=2")
    train(*SPARSE, "run.dir=run", callback=lambda t: t.evaluate() if t.steps % 2 == 0 else None)
    assert lines("run") == lines("keys")
    assert bits("run", checkpoint.BEST) == bits("keys", checkpoint.BEST)


def test_what_a_callback_changes_in_the_config_lasts(on_cpu):
    def change(trainer):
        if trainer.steps == 2:
            trainer.config.train.steps, trainer.config.train.log_every = 4, 1
            trainer.config.optim.weight_decay = 3

    keys = "train.steps=4", "train.log_every=1", "optim.weight_decay=3"
    train(*SPARSE, "run.dir=continued", "train.steps=2")
    expected = train("continued", *keys).config
    train(*SPARSE, "run.dir=run", callback=change)
    assert bits("run") == bits("continued") and [x["step"] for x in lines("run")] == [2, 3, 4]
    saved = checkpoint.load(Path("run", checkpoint.LAST)).config
    for config in saved, xtrain.load_config("run/config.toml"):
        assert (config.train, config.optim) == (expected.train, expected.optim)


def test_other_groups_are_shown_when_a_run_continues(on_cpu, capsys):
    train(*SPARSE, "run.dir=run", "train.steps=1", groups=[{"params": "*.qkv", "lr": 0.1}])
    train("run", "train.steps=2", groups=[{"params": "blocks.0.attention.qkv", "lr": 0.1}])
    assert "groups have changed" not in capsys.readouterr().out
    train("run", "train.steps=3", groups=[{"params": "*.qkv", "lr": 0.2}])
    assert "qkv.weight was (0.1, None), and is now (0.2, None)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "sections", [{}, dict(model=dict(lora=2)), dict(compute=dict(recompute=True))]
)
def test_a_misspelt_option_is_refused_though_a_block_stores_the_options(sections):
    class Block(nn.Module):
        def __init__(self, config):
            self.options, self.linear = config.options, nn.Linear(8, 8)

        def forward(self, x):
            return self.linear(x) * self.options.get("gain", 1)

    def model(config):
        return nn.Sequential(nn.Embedding(65, 8), Block(config), nn.Linear(8, config.vocab_size))

    def step(**options):
        keys = sections.get("model", {}) | dict(options=options)
        make("cpu", sections | dict(model=keys), model=model).step()

    step(gain=2)
    with pytest.raises(XtrainError, match="nothing reads model.options.gian"):
        step(gian=2)
