"""Frozen weights: what a GPU holds of them, and the file that they are written to once."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import xtrain
from tests.support.helpers import assert_same_bits, toy_config, toy_corpus
from tests.support.runs import bits, contents, refusal
from xtrain import XtrainError, backend, checkpoint, optim
from xtrain.checkpoint import BASE, BEST, LAST
from xtrain.export import export
from xtrain.models import build_model
from xtrain.pretrained import load_model, read_model
from xtrain.train import train
from xtrain.trainer import Trainer
from xtrain.tuning.freeze import building_on_host, freeze

pytestmark = pytest.mark.usefixtures("on_cpu", "no_plot")
KEYS = "tiny.toml", "model.lora=2", "train.steps=4", "train.eval_every=2", "train.save_every=2"


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.parametrize("keys", [dict(lora=1), dict(freeze=["blocks", "*embedding"])])
def test_a_gpu_holds_two_bytes_for_each_even_while_building(keys, cuda):
    sizes = dict(family="llama", layers=2, width=256, vocab_size=1024) | keys
    config = toy_config(cuda, model=sizes, compute=dict(precision="bf16"))
    trainer = Trainer(config, corpus=toy_corpus())
    weights = sum(p.array.size for p in trainer.model.parameters() if not p.requires_grad)
    assert 2 * weights < trainer.memory.held < 2.1 * weights
    with xtrain.use(trainer.settings), backend.measure_memory(2.1 * weights) as usage:
        with building_on_host(True):
            model = build_model(trainer.config.model)
        freeze(model, trainer.config.model)
        optim.AdamW(model)
        assert model.token_embedding(xtrain.tensor([[1]])).dtype == xtrain.float32
    assert usage.peak > 2 * weights


def test_a_model_may_work_on_its_weights_as_it_is_built(cuda):
    def halving(config):
        model = build_model(config)
        out, up = model.blocks[0].attention.out.weight, model.blocks[0].mlp.up.weight
        out.assign((out * 0.5).numpy())
        up.assign(up.numpy() * 0.5)
        return model

    states = []
    for device in "cpu", cuda:
        config = toy_config(device, model=dict(lora=1), compute=dict(precision="bf16"))
        trainer = Trainer(config, corpus=toy_corpus(), model=halving)
        with xtrain.use(trainer.settings):
            states.append(trainer.model.state_dict())
    assert_same_bits(*states)
    with xtrain.use(trainer.settings):
        table = trainer.model.token_embedding.weight
        backend.write(table.data[0], 7)
        assert (table.numpy()[0] == 7).all()
        assert np.array_equal(table.numpy()[1:], states[0]["token_embedding.weight"][1:])


@pytest.mark.slow
def test_the_base_stays_exact_through_bf16_and_other_precisions(cuda):
    train("tiny.toml", "run.dir=start", "train.steps=1")
    keys = "tiny.toml", "model.init=start", "model.lora=1", "train.batch=1", "train.eval_tokens=16"
    keys += ("compute.device=cuda", "compute.precision=bf16", "train.sample_tokens=2")
    train(*keys, "run.dir=whole", "train.steps=2")
    train(*keys, "run.dir=run", "train.steps=1")
    train("run", "train.steps=2")
    assert bits("run") == bits("whole")
    start = read_model("start").weights
    assert bits("run", BASE) == {f"base.{name}": x.tobytes() for name, x in start.items()}
    trainer = train("run", "train.steps=3", "compute.device=cpu", "compute.precision=fp32")
    with xtrain.use(device="cpu"):
        assert_same_bits(start, {k: x for k, x in trainer.model.state_dict().items() if k in start})
    assert all("lora" in name for name in bits("run"))


@pytest.mark.parametrize("key", ["model.lora=2", "model.freeze=*embedding"])
def test_the_base_is_written_once(key, monkeypatch):
    written, save_base = [], checkpoint.save_base
    monkeypatch.setattr(checkpoint, "save_base", lambda *a: written.append(a) or save_base(*a))
    train(*KEYS[:1], *KEYS[2:], key, "run.dir=run")
    shutil.move("run", "moved")
    trainer = train("moved", "train.steps=8")
    assert len(written) == 1
    state, trained = trainer.model.state_dict(), trainer.optimizer.parameters
    assert bits("moved", BEST).keys() == {f"model.{name}" for name in trained}
    assert bits("moved", BASE).keys() == {f"base.{name}" for name in state if name not in trained}
    assert_same_bits(checkpoint.load(Path("moved", LAST)).weights, state)
    last = metadata(f"moved/{LAST}")
    assert (last["format_version"], last["base"]) == ("2", metadata(f"moved/{BASE}")["crc32"])


def test_without_either_key_a_run_has_format_1_and_no_base():
    def freezing(config):
        (model := build_model(config)).token_embedding.weight.requires_grad = False
        return model

    train("tiny.toml", "run.dir=run", "train.steps=1", model=freezing)
    found = metadata(f"run/{LAST}")
    assert found["format_version"] == "1" and "base" not in found
    assert not Path("run", BASE).exists() and "model.token_embedding.weight" in bits("run")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def replace_by_another(path):
    train(*KEYS, "run.dir=other", "train.seed=9")
    shutil.copy(Path("other", BASE), path)


@pytest.mark.parametrize(
    "harm, message",
    [
        (Path.unlink, "is missing"),
        (flip_a_bit, "is damaged .its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "is damaged"),
        (replace_by_another, "is another run's"),
    ],
)
def test_a_base_that_is_not_the_checkpoints_is_named(harm, message):
    train(*KEYS, "run.dir=run")
    harm(Path("run", BASE))
    before = contents("run")
    for use in lambda: train("run"), lambda: load_model("run"), lambda: export("run", "out"):
        with pytest.raises(XtrainError, match=f"{BASE}, which {message}"):
            use()
    assert contents("run") == before


def test_the_base_is_no_model_and_no_file_is_overwritten_for_it():
    train(*KEYS, "run.dir=run")
    with pytest.raises(XtrainError, match="only a run's frozen weights"):
        load_model(f"run/{BASE}")
    Path("mine").mkdir()
    Path("mine", BASE).write_text("mine")
    assert f"already holds {BASE}" in refusal(*KEYS, "run.dir=mine")


@pytest.mark.parametrize("cut_short", [BASE, BEST, LAST])
def test_a_run_that_ends_during_its_first_saves_starts_again(cut_short, monkeypatch):
    replace = Path.replace

    def dying(new, old):
        if old.name == cut_short:
            raise KeyboardInterrupt
        return replace(new, old)

    train(*KEYS, "run.dir=whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        train(*KEYS, "run.dir=run")
    train("run")
    assert all(bits("run", name) == bits("whole", name) for name in (BASE, BEST, LAST))


@pytest.mark.parametrize("how", ["assign", "data", "deleted"])
def test_what_happens_to_the_base_during_a_run_is_not_lost(how):
    def meddle(trainer):
        weight = trainer.model.final_norm.weight
        if trainer.steps == 3 and how == "assign":
            weight.assign(np.full(16, 2))
        elif trainer.steps == 3 and how == "data":
            weight.data[...] = 2
        elif trainer.steps == 3:
            Path("run", BASE).unlink()

    train(*KEYS, "run.dir=run", callback=meddle)
    trainer = train("run", "train.steps=6")
    assert (trainer.model.final_norm.weight.numpy() == (1 if how == "deleted" else 2)).all()
    assert_same_bits(checkpoint.load(Path("run", LAST)).weights, trainer.model.state_dict())
    checkpoint.load(Path("run", BEST))
