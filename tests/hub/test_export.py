"""An export is the same model, or it is refused."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import transformers

from tests.support.folders import (
    IDS,
    TEXT,
    TOKENIZERS,
    open_theirs,
    our_logits,
    our_run,
    their_logits,
)
from tests.support.helpers import assert_close, toy_config, toy_corpus
from xtrain import XtrainError, checkpoint, nn, ops, tensor
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.export import export
from xtrain.hub import families, write_folder
from xtrain.models import Transformer, build_model, transformer
from xtrain.trainer import Trainer

BYTES = Tokenizer.from_bytes()


def barely_trained(folder, **keys):
    trainer = Trainer(toy_config("cpu", model=keys), corpus=toy_corpus())
    trainer.step()
    return saved_in(folder, trainer)


def saved_in(folder, trainer):
    folder.mkdir()
    weights, tokenizer = trainer.model.state_dict(), trainer.corpus.tokenizer
    saved = checkpoint.Checkpoint(trainer.config, tokenizer, 1, weights, {})
    checkpoint.save(folder / "checkpoint.safetensors", saved)
    return folder


@pytest.mark.parametrize(
    "keys, kind",
    [({}, "llama"), ({"window": 7}, "mistral"), ({"qk_norm": True}, "qwen3")],
    ids=str,
)
def test_the_type_follows_the_keys_and_keeps_the_tokenizer(tmp_path, keys, kind, recwarn):
    ours = TOKENIZERS["char"]()
    export(our_run(tmp_path / "run", ours, family="llama", **keys), tmp_path / "out")
    assert not [warning for warning in recwarn if "xtrain" in warning.filename]
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == kind
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs(TEXT).input_ids == ours.encode(TEXT).tolist()


def test_a_qwen2_export_says_how_to_load_its_tokenizer(tmp_path):
    ours = TOKENIZERS["char"]()
    with pytest.warns(UserWarning, match="PreTrainedTokenizerFast"):
        export(our_run(tmp_path / "run", ours, family="llama", qkv_bias=True), tmp_path / "out")
    assert open_theirs(tmp_path / "out").config.model_type == "qwen2"
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")
    assert theirs(TEXT).input_ids == ours.encode(TEXT).tolist()


@pytest.mark.parametrize(
    "keys, named",
    [
        ({"qk_norm": True}, "model.qk_norm = true"),
        ({"head_size": 4, "window": 7}, "model.head_size = 4, model.window = 7"),
        ({"softcap": 30.0}, "model.softcap = 30.0"),
        ({"family": "llama", "softcap": 30.0}, "model.softcap = 30.0"),
        ({"family": "llama", "experts": 2, "qk_norm": True}, "model.qk_norm = true"),
        ({"family": "llama", "experts": 2, "qkv_bias": True}, "model.qkv_bias = true"),
        ({"family": "llama", "window": 7, "full_layers": 1}, "model.full_layers = 1"),
        ({"window": 7, "full_layers": 1}, "model.window = 7, model.full_layers = 1"),
    ],
    ids=str,
)
def test_a_key_that_transformers_lacks_is_refused_by_name(tmp_path, keys, named):
    with pytest.raises(XtrainError, match=f"^{named} cannot be exported"):
        export(our_run(tmp_path / "run", BYTES, **keys), tmp_path / "out")
    assert os.listdir(tmp_path) == ["run"]


def test_a_run_with_frozen_layers_exports_them_too(tmp_path):
    def freezing(config):
        model = build_model(config)
        for parameter in model.blocks[0].parameters():
            parameter.requires_grad = False
        return model

    trainer = Trainer(toy_config("cpu"), corpus=toy_corpus(), model=freezing)
    trainer.step()
    export(saved_in(tmp_path / "run", trainer), tmp_path / "out")
    ids = [3, 1, 4, 1, 5]
    expected = trainer.model.eval()(tensor([ids])).numpy()[0, :, :65]
    assert_close(their_logits(open_theirs(tmp_path / "out"), ids), expected, 2e-5)


def test_a_family_of_your_own_is_refused():
    config = ModelConfig()
    config.family = "mine.py:Model"
    with pytest.raises(XtrainError, match='"mine.py:Model" cannot be exported'):
        families.model_type(config)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_weights_that_have_no_place_are_refused_by_name(tmp_path, monkeypatch, family):
    plain = transformer.Attention.__init__

    def with_norms(self, config):
        plain(self, config)
        self.q_norm, self.k_norm = nn.RMSNorm(self.size), nn.RMSNorm(self.size)

    monkeypatch.setattr(transformer.Attention, "__init__", with_norms)
    with pytest.raises(XtrainError, match="blocks.0.attention.k_norm.weight.*no place"):
        export(our_run(tmp_path / "run", BYTES, family=family), tmp_path / "out")
    assert os.listdir(tmp_path) == ["run"]


def test_a_weight_is_never_made_up_or_reshaped(tmp_path):
    config = ModelConfig(layers=1, width=16, context=8, vocab_size=320)
    weights = build_model(config).state_dict()
    table = weights.pop("position_embedding.weight")
    for given, message in [({}, "is missing"), ({"position_embedding.weight": table[1:]}, "has")]:
        with pytest.raises(XtrainError, match=f"position_embedding.weight {message}"):
            write_folder(tmp_path, config, weights | given, BYTES)


def another_activation(patch):
    table = transformer.ACTIVATIONS
    gelu, silu = table["gelu"], table["silu"]
    patch.setitem(table, "gelu", silu)
    patch.setitem(table, "silu", gelu)


def a_soft_cap(patch):
    plain = Transformer.forward
    patch.setattr(Transformer, "forward", lambda *args: 100 * ops.tanh(plain(*args) / 100))


def another_scale(patch):
    plain = ops.attention
    patch.setattr(ops, "attention", lambda q, *args, **options: plain(q * 1.1, *args, **options))


@pytest.mark.parametrize("edit", [another_activation, a_soft_cap, another_scale])
@pytest.mark.parametrize("keys", [{}, {"family": "llama"}, {"family": "llama", "experts": 3}])
def test_an_edit_to_the_source_is_refused(tmp_path, monkeypatch, keys, edit):
    with monkeypatch.context() as patch:
        edit(patch)
        run = barely_trained(tmp_path / "run", **keys)
        with pytest.raises(XtrainError, match="would be a different model"):
            export(run, tmp_path / "out")
    assert os.listdir(tmp_path) == ["run"]
    export(run, tmp_path / "out")


def test_the_weights_themselves_are_compared_too(tmp_path, monkeypatch):
    plain, run = Transformer.__init__, our_run(tmp_path / "run", BYTES, layers=3)

    def last_two_swapped(self, *args):
        plain(self, *args)
        if len(self.blocks) == 3:
            second, third = self.blocks[1:]
            second.forward, third.forward = third.forward, second.forward

    monkeypatch.setattr(Transformer, "__init__", last_two_swapped)
    with pytest.raises(XtrainError, match="would be a different model"):
        export(run, tmp_path / "out")


@pytest.mark.parametrize("missing", ["torch", "transformers"])
def test_without_a_judge_it_says_that_nothing_was_compared(tmp_path, monkeypatch, missing):
    run, out = our_run(tmp_path / "run", BYTES), tmp_path / "out"
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="not compared"):
        patch.setitem(sys.modules, missing, None)
        export(run, out)
    assert_close(their_logits(open_theirs(out), IDS), our_logits(run, IDS), 2e-5)


FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_that_was_killed_can_be_run_again(tmp_path, monkeypatch, exists):
    """A kill leaves the disk as it is, so the disk is copied before each step that changes it."""
    run, home, kills = our_run(tmp_path / "run", BYTES, layers=1), tmp_path / "home", []
    (home / "out" if exists else home).mkdir(parents=True)
    (home / "notes.txt").write_text("mine")
    monkeypatch.setattr("xtrain.export.compare_with_transformers", lambda *args: None)  # for speed
    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):

            def step(*args, plain=getattr(Path, name)):  # noqa: B008
                kills.append(shutil.copytree(home, tmp_path / str(len(kills))))
                return plain(*args)

            patch.setattr(Path, name, step)
        export(run, home / "out")
    assert len(kills) >= 5
    for left in kills:
        assert not (left / "out" / "config.json").exists()
        export(run, left / "out")
        assert sorted(os.listdir(left)) == ["notes.txt", "out"]
        assert sorted(os.listdir(left / "out")) == FILES
        assert all(
            (left / "out" / x).read_bytes() == (home / "out" / x).read_bytes() for x in FILES
        )


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_that_comes_during_an_export_is_kept(tmp_path, monkeypatch, exists):
    run, out = our_run(tmp_path / "run", BYTES), tmp_path / "out"

    def meanwhile(*args):
        out.mkdir(exist_ok=True)
        (out / "config.json").write_text("mine")

    if exists:
        out.mkdir()
    monkeypatch.setattr("xtrain.export.compare_with_transformers", meanwhile)
    with pytest.raises(XtrainError, match="not an empty folder"):
        export(run, out)
    assert [file.read_text() for file in out.iterdir()] == ["mine"]
    assert sorted(os.listdir(tmp_path)) == ["out", "run"]


def test_the_working_directory_can_be_the_folder(tmp_path, monkeypatch):
    run = our_run(tmp_path / "run", BYTES)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    export(run, ".")
    assert sorted(os.listdir()) == FILES


def test_gpt2_has_the_context_under_the_name_that_llama_cpp_reads():
    assert families.to_theirs(ModelConfig(context=8, positions=24), None)["n_ctx"] == 24
