"""Qwen2, Qwen3, Llama 3.2 and Mistral: in, tuned and out again, against transformers."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import xtrain
from tests.support.decoding import cached_logits
from tests.support.folders import (
    TEXT,
    edit_config,
    open_theirs,
    our_logits,
    our_run,
    their_logits,
    tune,
)
from tests.support.helpers import assert_close
from xtrain import XtrainError
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.export import export
from xtrain.hub import families
from xtrain.models import Llama
from xtrain.pretrained import load_model, read_model

pytestmark = pytest.mark.filterwarnings("ignore:for a Qwen2 model")
BYTES, VOCAB = Tokenizer.from_bytes(), 257
IDS = np.random.default_rng(0).integers(0, VOCAB, 300).tolist()
SIZES = {
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 32,
    "intermediate_size": 40,
    "vocab_size": 300,  # more than the tokenizer has
    "max_position_embeddings": 512,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "torch_dtype": "bfloat16",
}
SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
OTHER_SCALING = SCALING | {"factor": 5, "low_freq_factor": 0.5, "high_freq_factor": 3}
OTHER_SCALING |= {"original_max_position_embeddings": 64}
QWEN = {"rope_theta": 1e6, "rope_scaling": None, "use_sliding_window": False}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
# In the spelling of transformers 4, in which the hub's models were published.
MODELS = {
    "llama-3.2": {
        "model_type": "llama",
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": SCALING,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "mlp_bias": False,
        "pretraining_tp": 1,
    },
    "llama-untied": {"model_type": "llama", "head_dim": 12, "rope_scaling": OTHER_SCALING},
    "qwen2.5": QWEN
    | {"model_type": "qwen2", "tie_word_embeddings": True, "use_mrope": False}
    | {"sliding_window": 9, "max_window_layers": 1},  # both without effect
    "qwen2-sliding": QWEN | SLIDING | {"model_type": "qwen2", "max_window_layers": 2},
    "qwen3": QWEN
    | {"model_type": "qwen3", "tie_word_embeddings": True, "head_dim": 16, "attention_bias": False}
    | {"sliding_window": None, "max_window_layers": 3},
    "qwen3-sliding": QWEN
    | SLIDING
    | {"model_type": "qwen3", "head_dim": 6, "max_window_layers": 1},
    "mistral": {"model_type": "mistral", "head_dim": 12, "sliding_window": 9},
}


def publish(folder, name, old_spelling=True):
    """Random bf16 weights, in which no bias is 0 and no gain is 1."""
    torch.manual_seed(0)
    text = json.dumps(SIZES | MODELS[name])
    config = transformers.AutoConfig.for_model(**json.loads(text))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(BYTES.to_json(), "utf-8")
    assert "rope_parameters" in written(folder)
    if old_spelling:
        (folder / "config.json").write_text(text)
    return folder


def written(folder):
    return json.loads((folder / "config.json").read_text())


def expected_of(folder, ids=IDS):
    return their_logits(open_theirs(folder), ids)[:, :VOCAB]


def assert_same_logits(got, expected):
    assert_close(got, expected, 2e-5)
    assert np.abs(got - expected).max() < 1e-3


def decoded_logits(folder, ids, prompt):
    with xtrain.no_grad():
        predict = cached_logits(load_model(folder)[0], len(ids))
        return np.array([predict(ids[:end])[:VOCAB].copy() for end in range(prompt, len(ids) + 1)])


@pytest.mark.parametrize("old_spelling", [True, False], ids=["4", "5"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_going_in(real_device, tmp_path, name, old_spelling):
    expected = expected_of(publish(tmp_path, name, old_spelling))
    assert_same_logits(our_logits(tmp_path, IDS), expected)
    assert_same_logits(decoded_logits(tmp_path, IDS, 288), expected[287:])


@pytest.mark.parametrize("name", ["llama-untied", "qwen2-sliding", "qwen3-sliding"])
def test_logits_on_the_cuda_backend(cuda, tmp_path, name):
    expected = expected_of(publish(tmp_path, name), IDS[:12])
    assert_same_logits(decoded_logits(tmp_path, IDS[:12], 11), expected[10:])


@pytest.mark.parametrize(
    "name, change",
    [
        ("llama-3.2", {"rope_factor": 1.0}),
        ("llama-3.2", {"rope_factor": 8.0}),
        ("llama-untied", {"rope_turns": (1.0, 4.0)}),
        ("qwen2.5", {"window": 9, "full_layers": 1}),
        ("qwen2-sliding", {"window": 10}),
        ("qwen3-sliding", {"full_layers": 2}),
    ],
    ids=str,
)
def test_these_sequences_are_long_enough_to_show_a_wrong_key(tmp_path, name, change):
    found = read_model(publish(tmp_path, name))
    found.config = replace(found.config, **change)
    with xtrain.no_grad():
        wrong = found.build()(xtrain.tensor([IDS])).numpy()[0, :, :VOCAB]
    assert np.abs(wrong - expected_of(tmp_path)).max() > 0.01


@pytest.mark.parametrize("name", MODELS)
def test_a_tuned_model_comes_out_as_what_it_was(real_device, tmp_path, monkeypatch, name):
    monkeypatch.setattr("xtrain.run.report.plot", lambda run: None)  # slower than the run
    start, run, out = publish(tmp_path / "start", name), tmp_path / "run", tmp_path / "out"
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    tune(start, tmp_path / "a.txt", run, "train.steps=2", "optim.lr=3e-3", device=real_device)
    export(run, out)
    logits = our_logits(run, IDS)
    assert np.abs(logits - expected_of(start)).max() > 0.1
    assert_same_logits(logits, expected_of(out))
    assert written(out)["model_type"] == MODELS[name]["model_type"]
    assert read_model(out).config == replace(read_model(start).config, vocab_size=VOCAB)
    before, after = (transformers.AutoConfig.from_pretrained(x) for x in (start, out))
    for field in ("rope_parameters", "layer_types", "sliding_window", "max_position_embeddings"):
        assert getattr(after, field, None) == getattr(before, field, None)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("llama-untied", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        ("llama-untied", {"original_max_position_embeddings": 128}),
        ("llama-untied", {"rope_scaling": OTHER_SCALING | {"type": "yarn"}}),
        ("qwen3-sliding", {"layer_types": ["full_attention"] * 2 + ["sliding_attention"]}),
        ("qwen3-sliding", {"layer_types": ["full_attention"] * 3}),
        ("qwen3-sliding", {"sliding_window": None}),
    ],
    ids=lambda x: str(x)[:40],
)
def test_of_two_fields_that_disagree_the_same_one_wins(tmp_path, name, changes):
    edit_config(publish(tmp_path, name), **changes)
    assert_same_logits(our_logits(tmp_path, IDS), expected_of(tmp_path))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"factor": 0.5}, "factor = 0.5: expected a number, at least 1"),
        ({"high_freq_factor": 1.0}, "high_freq_factor.*: expected the lower first"),
        ({"original_max_position_embeddings": None}, "original_max_position_embeddings = "),
        ({"attention_factor": 2}, "rope_scaling = .*attention_factor"),
        ({"rope_type": "yarn"}, "rope_scaling = .*yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
    ],
    ids=str,
)
def test_a_scaling_that_is_not_llama_3s_is_refused_by_name(changes, message):
    with pytest.raises(XtrainError, match=message):
        families.from_theirs(SIZES | MODELS["llama-3.2"] | {"rope_scaling": SCALING | changes})


def test_any_rotation_or_window_gives_a_config_or_our_own_error():
    atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
    values = atoms | st.lists(atoms, max_size=3) | st.dictionaries(st.text(max_size=3), atoms)
    names = [*SCALING, *QWEN, *SLIDING, "max_window_layers", "layer_types", "model_type"]

    @settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(names), values)
    def attempt(name, value):
        change = {"rope_scaling": SCALING | {name: value}} if name in SCALING else {name: value}
        try:
            assert families.from_theirs(SIZES | MODELS["qwen3-sliding"] | change).qk_norm
        except XtrainError as error:
            assert name in str(error)

    attempt()


SCALED = {"rope_factor": 4.0, "rope_turns": (0.5, 2.0), "rope_context": 32}


@pytest.mark.parametrize(
    "keys, kind",
    [
        (SCALED | {"rope_turns": (0.0, 2.0)}, "llama"),
        (SCALED | {"window": 7}, "mistral"),
        (SCALED | {"experts": 3}, "mixtral"),
        (SCALED | {"window": 7, "full_layers": 1, "qkv_bias": True}, "qwen2"),
        (SCALED | {"window": 7, "full_layers": 1, "qkv_bias": True, "qk_norm": True}, "qwen3"),
        ({"window": 7, "full_layers": 2}, "llama"),
        ({"window": 7, "full_layers": 2, "experts": 3}, "mixtral"),
        (SCALED | {"family": "gpt2", "full_layers": 1}, "gpt2"),
    ],
    ids=str,
)
def test_a_run_goes_to_the_family_that_has_a_place_for_it(tmp_path, keys, kind):
    run, out = our_run(tmp_path / "run", BYTES, **{"family": "llama"} | keys), tmp_path / "out"
    export(run, out)
    assert written(out)["model_type"] == kind
    logits = our_logits(run, IDS[:80])
    assert_same_logits(logits, expected_of(out, IDS[:80]))
    assert_same_logits(logits, our_logits(out, IDS[:80]))


def test_no_mixture_of_keys_is_dropped_on_the_way_out():
    choices = dict(qk_norm=True, qkv_bias=True, head_size=6, window=7, full_layers=1, experts=3)
    choices |= dict(softcap=30.0, rope_factor=4.0)
    for chosen in itertools.product([False, True], repeat=len(choices)):
        keys = dict(itertools.compress(choices.items(), chosen))
        config = ModelConfig(family="llama", kv_heads=2, hidden=24, vocab_size=VOCAB, **keys)
        try:
            back = families.from_theirs(families.to_theirs(config, None))
        except XtrainError as error:
            assert str(error).split()[0].removeprefix("model.") in keys
            assert keys.keys() & {"softcap", "experts", "full_layers"}
            continue
        idle = set() if "window" in keys else {"full_layers"}
        assert all(getattr(back, key) == keys[key] for key in keys.keys() - idle)


def test_an_export_would_notice_a_lost_scaling(tmp_path, monkeypatch):
    """Though it compares far fewer positions than Llama 3's first context."""
    start, plain = publish(tmp_path / "start", "llama-3.2"), Llama.__init__
    monkeypatch.setattr(Llama, "__init__", lambda self, x: plain(self, replace(x, rope_factor=1)))
    with pytest.raises(XtrainError, match="would be a different model"):
        export(start, tmp_path / "out")
