"""The `speedrun` preset, on a machine whose speed the tests decide."""

from pathlib import Path

import pytest

from tests.support.runs import bits, refusal
from xtrain.config import apply_overrides, config_to_toml, load_config, scaling
from xtrain.config.loading import PRESETS
from xtrain.errors import XtrainError
from xtrain.run import budget, sizing
from xtrain.train import train

pytestmark = pytest.mark.usefixtures("on_cpu", "no_plot")
SMALL = "data.path=text.txt", "data.tokenizer=char", "model.context=16", "train.sample_tokens=0"


@pytest.fixture(autouse=True)
def text(on_cpu):
    Path("text.txt").write_text("one two three four five " * 40)


class Tokens:
    """Stands in for a corpus that is too large to make."""

    def __init__(self, count):
        self.train, self.tokenizer, self.vocab_size = range(int(count)), self, 8192


def chosen(monkeypatch, flops_per_s, corpus_tokens, *keys):
    def measure(config, parts, place, share):
        tokens = config.train.batch * config.model.context
        step = tokens * sizing.flops_per_token(config.model.layers, 8192) / flops_per_s
        return budget.Costs(step, evaluation=step, sample=0, save=step)

    monkeypatch.setattr(budget, "measure", measure)
    config = load_config("speedrun", ["compute.device=cpu", *keys])
    return sizing.choose(config, {"corpus": Tokens(corpus_tokens)}, Path())


def test_the_other_keys_follow_the_depth():
    shallow, deep = (load_config("speedrun", [f"model.layers={n}"]) for n in (4, 12))
    assert (shallow.model.width, deep.model.width) == (256, 768)
    assert deep.train.batch > shallow.train.batch and deep.train.steps > shallow.train.steps
    assert deep.optim.lr < shallow.optim.lr
    assert apply_overrides(shallow, ["model.layers=12"]) == deep
    assert set(load_config("speedrun").train.auto) == set(scaling.KEYS)


def test_a_key_that_is_given_stays_and_the_rest_follow_it():
    usual = load_config("speedrun", ["model.layers=6"])
    config = load_config("speedrun", ["model.layers=6", "model.width=96", "train.batch=2"])
    assert (config.model.width, config.train.batch) == (96, 2)
    assert config.train.steps == pytest.approx(usual.train.steps * usual.train.batch / 2, rel=0.01)
    assert apply_overrides(config, ["model.layers=8"]).model.width == 96

    Path("own.toml").write_text(PRESETS["speedrun"].read_text() + "batch = 5\n")
    assert load_config("own.toml").train.batch == 5
    usual.optim.muon_lr = 0.5  # from Python
    assert apply_overrides(usual, ["model.layers=8"]).optim.muon_lr == 0.5
    Path("whole.toml").write_text(config_to_toml(config))
    assert load_config("whole.toml", ["model.layers=2"]).train.steps == config.train.steps


@pytest.mark.parametrize("key", ["model.layers=deep", "train.batch=0", "train.auto=optim.eps"])
def test_a_bad_value_is_named(key):
    with pytest.raises(XtrainError, match=key.partition("=")[0]):
        load_config("speedrun", [key])


def test_the_depth_grows_with_the_work_that_fits_in_the_budget(monkeypatch):
    def depth(flops_per_s, minutes):
        return chosen(
            monkeypatch, flops_per_s, 1e12, f"train.minutes={minutes}"
        ).config.model.layers

    assert depth(1e11, 1) < depth(1e11, 600) < depth(3e14, 10) < depth(3e14, 600)
    assert depth(3e14, 1) == depth(3e12, 100)


def test_a_given_depth_only_has_its_batch_fitted(monkeypatch):
    short, long = (
        chosen(monkeypatch, 3e14, 1e12, "model.layers=3", f"train.minutes={n}").config
        for n in (0.1, 10)
    )
    assert short.model.layers == long.model.layers == 3
    assert short.train.batch < long.train.batch


def test_a_small_corpus_gets_a_small_model_and_an_early_end(monkeypatch):
    large, small = (chosen(monkeypatch, 3e14, n, "train.minutes=10") for n in (1e12, 3e5))
    train = small.config.train
    assert small.config.model.layers < large.config.model.layers and not train.minutes
    epochs = train.steps * train.batch * small.config.model.context / 3e5
    assert epochs == pytest.approx(sizing.MOST_EPOCHS, rel=0.01)
    assert small.config.optim.weight_decay > large.config.optim.weight_decay
    assert small.config.optim.groups and not large.config.optim.groups
    assert "only 300,000 tokens" in small.why and "only" not in large.why


def test_a_run_says_what_it_chose_and_repeats_from_its_config(capsys):
    train("speedrun", *SMALL, "train.minutes=0.5", "run.dir=run")
    assert "chose model.layers=1 model.width=64" in capsys.readouterr().out
    written = load_config("run/config.toml").train
    assert not written.auto and not written.minutes
    train("run/config.toml", "run.dir=again")
    assert bits("run") == bits("again")
    assert "too short for one step" in refusal("speedrun", *SMALL, "train.minutes=1e-6")


def test_it_tunes_the_model_that_it_is_given():
    train("speedrun", *SMALL, "model.layers=1", "train.steps=2", "run.dir=base")
    keys = "model.init=base", "train.steps=2", "train.batch=2", "run.dir=tuned"
    assert train("speedrun", *SMALL, *keys).config.model.layers == 1
