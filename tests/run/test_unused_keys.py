"""Every key that is given is used or named, and a schedule that was not meant is pointed out."""

import shutil
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.runs import lines, refusal
from xtrain import backend, optim, sample
from xtrain.config import load_config
from xtrain.data import prepare
from xtrain.run.report import describe
from xtrain.train import train

pytestmark = pytest.mark.usefixtures("on_cpu", "no_plot")
BIGRAM = """
from xtrain import nn

class Bigram(nn.Embedding):
    def __init__(self, config):
        super().__init__(config.vocab_size, config.vocab_size)
"""


@pytest.fixture
def named(capsys):
    def named(source, keys="", **parts):
        capsys.readouterr()
        train(source, "train.steps=1", *keys.split(), **parts)
        notes = [line for line in capsys.readouterr().out.splitlines() if "not used, since" in line]
        return sorted(key for note in notes for key in note.rpartition(": ")[2].split(", "))

    return named


@pytest.mark.parametrize(
    "used, unused",
    [
        ("", "optim.muon_lr=0.02 optim.momentum=0.5 optim.hold=0.5 model.rope_base=100"),
        ("", "model.active_experts=2 model.balance=1 model.window=16 model.positions=8"),
        ("", "train.prompt=The train.sample_every=5 data.vocab_size=2048 data.text_field=body"),
        ("", "compute.tuning=t.json compute.all_reduce=mpi"),
        ("optim.name=sgd optim.momentum=0.5", "optim.betas=0.5,0.5 optim.eps=0.1 optim.muon_lr=1"),
        ("optim.name=muon optim.muon_lr=0.01 optim.momentum=0.5 optim.eps=0.1", ""),
        ("optim.schedule=linear optim.hold=0.5 model.window=8 compute.all_reduce=auto", ""),
        ("model.family=llama model.rope_base=100 model.experts=2 model.balance=1", ""),
        ("", "model.rope_factor=8 model.rope_turns=1,2 model.rope_context=8 model.full_layers=1"),
        ("model.family=llama", "model.rope_turns=1,2 model.rope_context=8"),
        ("model.family=llama model.rope_factor=8 model.rope_turns=1,2 model.rope_context=8", ""),
        ("model.layers=2 model.window=8 model.full_layers=1", ""),
        ("model.full_layers=1", "model.window=8"),
        ("model.family=speedrun", "model.tied=true model.qk_norm=false model.window=4"),
        ("model.family=speedrun model.layers=2 model.window=16", "model.full_layers=1"),
        ("data.val_fraction=0", "train.eval_every=5 train.eval_tokens=9"),
    ],
)
def test_a_key_is_named_only_if_it_has_no_effect(used, unused, named):
    assert named("tiny.toml", f"{used} {unused}") == sorted(
        key.partition("=")[0] for key in unused.split()
    )


def test_a_key_counts_wherever_it_was_given(named):
    assert named("tiny.toml", "run.dir=first") == []
    text = runs.CONFIG.format(device="cpu").replace('"char"', '"bpe"')
    Path("tune.toml").write_text(text.replace("layers = 1", "layers = 4"))  # both are defaults
    assert named("tune.toml", "model.init=first") == ["data.tokenizer", "model.layers"]
    assert named(load_config("tiny.toml", ["optim.hold=0.5"])) == ["optim.hold"]
    assert named(shutil.copy("first/config.toml", "copy.toml"), "run.dir=second") == []

    assert named("first", "optim.hold=0.5") == ["optim.hold"]
    assert named("second") == []
    path = Path("second/config.toml")
    path.write_text(path.read_text().replace("momentum = 0.95", "momentum = 0.5"))
    assert named("second") == ["optim.momentum"]


def test_a_part_from_python_takes_the_place_of_its_keys(named):
    schedule = ["optim.decay_steps", "optim.lr", "optim.warmup"]
    assert named("tiny.toml", schedule=lambda step: 0.1) == schedule
    keys = "optim.name=sgd optim.muon_lr=0.1"
    assert named("tiny.toml", keys, optimizer=optim.Muon) == ["optim.name"]
    corpus = prepare(load_config("tiny.toml").data, 16)
    assert named("tiny.toml", corpus=corpus) == ["data.path", "data.tokenizer"]


def test_sampling_names_its_unused_keys():
    train("tiny.toml", "run.dir=run", "train.steps=1")
    with backend.use(device="cpu"), pytest.warns(UserWarning, match="one process: compute.all_"):
        sample.main(["run", "--tokens=1", "compute.device=cpu", "compute.all_reduce=mpi"])


def test_the_heads_in_the_config_are_not_those_of_a_users_class(capsys, monkeypatch):
    pytest.importorskip("numba_cuda")
    Path("mine.py").write_text(BIGRAM)
    trainer = train("tiny.toml", "model.family=mine.py:Bigram", "train.steps=1")
    assert "only if your class reads them: model.layers, model.heads" in capsys.readouterr().out
    trainer.settings = backend.Settings(device="cuda", precision="bf16", gemm="cublas")
    assert "attention auto" in "".join(describe(trainer))

    flash = backend.Settings(device="cuda", precision="bf16", attention="flash")
    monkeypatch.setattr(backend, "choose", lambda **keys: flash)
    monkeypatch.setattr(backend, "free_memory", lambda: 1 << 30)
    for key in ("model.family=mine.py:Bigram", "model.head_size=64"):
        assert "found no file" in refusal("tiny.toml", key, "data.path=nowhere")  # the next check
    assert "not 8" in refusal("tiny.toml")


def test_a_reused_config_says_that_its_decay_has_another_length(capsys):
    train("tiny.toml", "run.dir=first", "optim.decay_steps=0", "train.steps=4")
    assert "note" not in capsys.readouterr().out
    train("first/config.toml", "run.dir=longer", "train.steps=6")
    assert "stays at 0.0001 from step 4 on: optim.decay_steps = 4" in capsys.readouterr().out
    train("first/config.toml", "run.dir=shorter", "train.steps=3")
    assert "ends before its decay does, at optim.decay_steps = 4" in capsys.readouterr().out


def test_the_learning_rate_that_is_advised_for_tuning_decays(capsys):
    advice = "optim.lr=1e-4 optim.min_lr=1e-5"
    for page in ("fine-tuning.md", "your-own-text.md"):
        assert advice in (runs.ROOT / "docs" / page).read_text("utf-8")
    train("tiny.toml", "run.dir=run", *advice.split())
    assert lines("run")[-1]["lr"] < 2e-5 and "note" not in capsys.readouterr().out
    train("tiny.toml", "optim.lr=1e-4", "train.steps=1")
    assert "does not decay: optim.min_lr = 0.0001" in capsys.readouterr().out
