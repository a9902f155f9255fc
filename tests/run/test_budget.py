"""`train.minutes`, by a clock that only steps and evaluations move."""

import math
from pathlib import Path

import numpy as np
import pytest

from tests.support.runs import NO_PLOT, bits, contents, lines, refusal, succeeds
from xtrain import nn
from xtrain.config import load_config
from xtrain.errors import XtrainError
from xtrain.run.budget import Costs
from xtrain.train import train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("on_cpu", "no_plot")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A step takes 10 s. One that compiles or is captured takes an hour."""
    now, step = [0.0], Trainer.step

    def timed_step(trainer):
        now[0] += 3600 if trainer.steps < (2 if trainer.settings.graph else 1) else 10
        step(trainer)

    monkeypatch.setattr(Trainer, "step", timed_step)
    monkeypatch.setattr("xtrain.run.budget.perf_counter", lambda: now[0])
    return now


def settled(run):
    config = load_config(f"{run}/config.toml")
    return config.train.minutes, config.train.steps, config.optim.decay_steps, config.optim.warmup


@pytest.mark.slow_to_emulate
def test_a_budget_gives_the_bits_of_a_plain_run_under_replay(device):
    keys = [f"compute.device={device}", "model.context=4", "train.batch=2", "train.eval_tokens=8"]
    keys += ["train.sample_tokens=2", "optim.decay_steps=0"]
    trainer = train("tiny.toml", *keys, "train.minutes=0.7", "run.dir=timed")
    assert settled("timed") == (0, 4, 4, 2)
    assert trainer.replay.captured == (device == "cuda")
    train("tiny.toml", *keys, "train.steps=4", "run.dir=plain")
    assert bits("timed") == bits("plain") and lines("timed") == lines("plain")


def test_it_repeats_and_continues(capsys):
    def stop(trainer):
        trainer.stopped = trainer.steps == 2

    train("tiny.toml", "train.minutes=1", "run.dir=run", callback=stop)
    assert "gives train.steps=6 optim.decay_steps=6: a step takes 10 s" in capsys.readouterr().out
    train("run/config.toml", "run.dir=again")
    assert train("run").steps == 6 and bits("run") == bits("again")
    before = contents("run")
    assert "too short for one step" in refusal("run", "train.minutes=0.1")
    assert contents("run") == before
    train("run", "train.minutes=0.5")
    train("again", "train.steps=9", "optim.decay_steps=9")
    assert settled("run") == (0, 9, 9, 2) and bits("run") == bits("again")


def test_evaluations_samples_and_saves_are_counted(clock, monkeypatch):
    def evaluate(trainer):
        clock[0] += len(trainer.data.val.windows(16, trainer.config.train.eval_tokens)[0])
        return {}

    monkeypatch.setattr(Trainer, "evaluate", evaluate)
    # Each evaluation is 8 rows, so 10 steps and two evaluations take 116 s.
    assert train("tiny.toml", "train.minutes=2", "train.eval_tokens=128").steps == 10
    config = load_config("tiny.toml", ["train.sample_every=4", "train.save_every=0"])
    assert Costs(1, 10, 100, 1000).of_run(config.train, 4, 12) == 8 + 30 + 200 + 1000


def test_the_keys_beside_it(capsys):
    Path("timed.toml").write_text(
        Path("tiny.toml").read_text().replace("steps = 20\nb", "minutes = 0.5\nb")
    )
    train("timed.toml", "run.dir=a")
    train("timed.toml", "run.dir=b", "optim.warmup=2", "optim.decay_steps=0")
    train("timed.toml", "run.dir=c", "train.steps=1")
    assert list(map(settled, "abc")) == [(0, 3, 20, 1), (0, 3, 3, 2), (0, 1, 20, 2)]
    assert "only one of them" in refusal("tiny.toml", "train.steps=1", "train.minutes=1")
    assert "too short" in refusal("tiny.toml", "train.minutes=0.1", "run.dir=d")
    assert not Path("d").exists() and "by heart" not in capsys.readouterr().out
    with pytest.raises(XtrainError, match="no loop"):
        Trainer(load_config("timed.toml"))
    Path("text.txt").write_text("abcd" * 10)
    train("timed.toml", "data.val_fraction=0")
    assert "this budget is 4.8 epochs" in capsys.readouterr().out


class Counting(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(128, 128)
        self.table.weight.assign(np.eye(128))
        self.register_buffer("calls", np.zeros(()))

    def forward(self, ids):
        if self.training:
            self.calls = self.calls + 1
        return self.table(ids) * (1 + 0.01 * self.calls)


def test_a_users_model_and_hooks_see_no_measuring():
    def run(name, *keys):
        model, seen = Counting(), []
        parts = dict(
            model=lambda config: model, callback=lambda trainer: seen.append(trainer.steps)
        )
        parts["schedule"] = lambda step: seen.append(step) or 0.1 * math.exp(-step)
        train("tiny.toml", f"run.dir={name}", "model.vocab_size=128", *keys, **parts)
        return seen, bits(name)

    assert run("timed", "train.minutes=0.5") == run("plain", "train.steps=3")


@pytest.mark.slow
def test_ranks_with_different_clocks_agree(ranks):
    clock = (
        "import itertools, xtrain.parallel, xtrain.run.budget\n"
        "ticks = itertools.count(step=1 + xtrain.parallel.world().rank)\n"
        "xtrain.run.budget.perf_counter = lambda: next(ticks)"
    )
    keys = "tiny.toml", "train.minutes=0.5", "train.eval_tokens=64", "train.sample_tokens=2"
    succeeds(*keys, "run.dir=timed", **ranks(2, f"{NO_PLOT}\n{clock}"))
    succeeds("timed/config.toml", "run.dir=plain", **ranks(2))
    assert settled("timed")[1] > 1 and bits("timed") == bits("plain")
