"""`save_model`: a model in memory becomes a MODEL."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xtrain
from tests.support.helpers import assert_close
from tests.support.runs import contents
from xtrain import XtrainError, chat, evaluate, nn, sample
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.export import export
from xtrain.models import Llama
from xtrain.pretrained import load_model, save_model
from xtrain.trainer import Trainer

CONFIG = ModelConfig(layers=1, heads=2, width=16, context=16, vocab_size=320)
TOKENIZER = Tokenizer.from_bytes()
SOURCE = """
from xtrain import nn

class Bigram(nn.Module):
    def __init__(self, config):
        self.table = nn.Embedding(config.vocab_size, config.vocab_size, 1.0)

    def forward(self, ids):
        return self.table(ids)
"""


def logits(model):
    with xtrain.no_grad():
        return model.eval()(xtrain.tensor([[1, 5, 2, 7]])).numpy()


def trained(*keys, **parts):
    trainer = Trainer(xtrain.load_config("tiny.toml", keys), **parts)
    for _ in range(2):
        trainer.step()
    return trainer


def test_an_average_of_weights_opens_with_every_command(on_cpu, capsys, monkeypatch):
    trainer = trained("data.tokenizer=byte")
    model, before = trainer.model, trainer.model.state_dict()
    trainer.step()
    model.load_state_dict({k: (x + before[k]) / 2 for k, x in model.state_dict().items()})
    save_model(model, trainer.corpus.tokenizer, "models/average")
    assert_close(logits(load_model("models/average")[0]), logits(model), 1e-6)
    tuned = Trainer(xtrain.load_config("tiny.toml", ["model.init=models/average"]))
    assert_close(logits(tuned.model), logits(model), 1e-6)
    sample.main(["models/average", "--tokens", "2", "compute.device=cpu"])
    evaluate.main(["models/average", "text.txt", "compute.device=cpu"])
    assert "bits" in capsys.readouterr().out
    assert chat.Chat(*load_model("models/average"))
    monkeypatch.setattr("xtrain.export.compare_with_transformers", lambda *_: None)  # it is slow
    export("models/average", "out")
    assert_close(logits(load_model("out")[0])[..., :256], logits(model)[..., :256], 1e-6)


@pytest.mark.parametrize("key", ["model.lora=2", "model.experts=2", "compute.recompute=true"])
def test_a_trainers_model_is_saved_from_outside_its_device(key, on_each):
    trainer = trained(key, "optim.lr=0.1")
    save_model(trainer.model, trainer.corpus.tokenizer, "saved")
    opened = load_model("saved")[0]
    assert not any("lora" in name for name in opened.state_dict())
    with xtrain.use(trainer.settings):
        expected = logits(trainer.model)
    assert_close(logits(opened), expected, 1e-4)


def test_a_class_that_a_key_named_opens_from_anywhere(on_cpu, monkeypatch, tmp_path):
    Path("bigram.py").write_text(SOURCE)
    trainer = trained("model.family=bigram.py:Bigram")
    save_model(trainer.model, trainer.corpus.tokenizer, tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    assert_close(logits(load_model("saved")[0]), logits(trainer.model), 0)


class Doubled(Llama):
    def forward(self, ids, cache=None):
        return 2 * super().forward(ids, cache)


@pytest.mark.parametrize("kind", [Llama, Doubled])
def test_a_model_that_was_made_by_hand(kind, on_cpu):
    save_model(model := kind(CONFIG), TOKENIZER, "saved")
    opened = load_model("saved")[0]
    assert type(opened) is kind
    assert_close(logits(opened), logits(model), 1e-6)


def test_a_class_that_cannot_be_imported_must_be_named(on_cpu):
    Path("bigram.py").write_text(SOURCE)
    exec(SOURCE, notebook := {"__name__": "notebook"})
    model = notebook["Bigram"](CONFIG)
    with pytest.raises(XtrainError, match="config="):
        save_model(model, TOKENIZER, "saved")
    with pytest.warns(UserWarning, match="model.family=file.py:Class"):
        save_model(model, TOKENIZER, "saved", CONFIG)
    assert_close(logits(load_model("saved", "model.family=bigram.py:Bigram")[0]), logits(model), 0)


@pytest.mark.slow
def test_a_scripts_own_class(on_cpu):
    main = """
if __name__ == "__main__":
    from xtrain import config, data, pretrained
    sizes = config.ModelConfig(vocab_size=320)
    pretrained.save_model(Bigram(sizes), data.Tokenizer.from_bytes(), "saved", sizes)
"""
    Path("script.py").write_text(SOURCE + main)
    subprocess.run([sys.executable, "-W", "error::UserWarning", "script.py"], check=True)
    assert type(load_model("saved")[0]).__name__ == "Bigram"


def test_nothing_is_written_over_and_no_change_is_lost(on_cpu):
    model, before = Llama(CONFIG), contents(".")
    for place in ".", "text.txt":
        with pytest.raises(XtrainError, match="not an empty folder"):
            save_model(model, TOKENIZER, place)
    model.final_norm.eps = 1.0
    with pytest.raises(XtrainError, match="other logits"):
        save_model(model, TOKENIZER, "saved")
    model.gain = nn.Parameter(np.ones(3))
    with pytest.raises(XtrainError, match="for gain they have"):
        save_model(model, TOKENIZER, "saved")
    assert contents(".") == before and not Path("saved").exists()
