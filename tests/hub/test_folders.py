"""Hugging Face folders in and out, and `evaluate`, against transformers."""

import json
import math
import os
import shutil
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.folders import (
    CONTEXT,
    IDS,
    KINDS,
    TEXT,
    TOKENIZERS,
    edit_config,
    name_another_end,
    open_theirs,
    our_logits,
    our_run,
    scores,
    their_greedy,
    their_logits,
    their_model,
    their_nats,
)
from tests.support.helpers import assert_close, assert_same_bits
from xtrain import XtrainError, checkpoint, evaluate, export
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.generate import generate_ids
from xtrain.hub import write_folder
from xtrain.models import build_model
from xtrain.pretrained import load_model, read_model
from xtrain.scoring import Score

transformers.logging.disable_progress_bar()


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = change({name: x.copy() for name, x in tensors.items()})
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    models = {kind: their_model(root / kind, kind) for kind in KINDS}
    return root, models | {"sharded": their_model(root / "sharded", max_shard_size="30KB")}


@pytest.fixture
def fresh(originals, tmp_path):
    """A copy of a model's folder, to do harm to, and the model as transformers has it."""
    root, models = originals
    return lambda kind="llama": (shutil.copytree(root / kind, tmp_path / kind), models[kind])


@pytest.mark.parametrize("kind", [*KINDS, "sharded"])
def test_logits_and_greedy_tokens_are_those_of_transformers(real_device, fresh, kind):
    folder, theirs = fresh(kind)
    assert (kind == "sharded") == (len(list(folder.glob("*.safetensors"))) > 1)
    assert_close(our_logits(folder, IDS), their_logits(theirs, IDS), 2e-5)
    ours = generate_ids(load_model(folder)[0], IDS[:8], tokens=64, temperature=0)
    assert list(ours) == their_greedy(theirs, IDS[:8], 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_half_precision_weights(tmp_path, kind, dtype):
    theirs = their_model(tmp_path, kind, dtype)
    assert_close(our_logits(tmp_path, IDS), their_logits(theirs, IDS), 2e-5)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_parameters": None, "rope_theta": 50, "rope_scaling": None, "head_dim": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "rope_theta": 7},
        {"is_llama_config": True, "rope_interleaved": False},
    ],
)
def test_old_and_new_spellings(fresh, spelling):
    folder, theirs = fresh()
    edit_config(folder, **spelling)
    path = folder / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())  # as Notepad saves it
    assert_close(our_logits(folder, IDS), their_logits(theirs, IDS), 2e-5)


QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "layer_types": None}


@pytest.mark.parametrize(
    "kind, fields, window",
    [
        ("mistral", {"sliding_window": None}, 0),
        ("mixtral", {"sliding_window": 5}, 5),
        ("qwen2", QWEN_WINDOW | {"use_sliding_window": False, "max_window_layers": 0}, 0),
        ("qwen2", QWEN_WINDOW | {"max_window_layers": 0}, 5),
        ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}, 5),
        ("qwen2", QWEN_WINDOW | {"max_window_layers": 2}, 0),
        ("qwen3", QWEN_WINDOW | {"layer_types": ["sliding_attention"] * 2}, 5),
    ],
)
def test_the_ways_to_ask_for_a_window(fresh, kind, fields, window):
    folder, _ = fresh(kind)
    edit_config(folder, **fields)
    assert read_model(folder).config.window == window
    assert_close(our_logits(folder, IDS), their_logits(open_theirs(folder), IDS), 2e-5)


def test_a_bias_on_the_output_of_qwen3s_attention_is_refused(tmp_path):
    keys, name = dict(family="llama", qk_norm=True, qkv_bias=True), "layers.1.self_attn.o_proj.bias"
    export.export(our_run(tmp_path / "run", Tokenizer.from_bytes(), **keys), tmp_path / "out")
    edit_tensors(tmp_path / "out", lambda tensors: tensors | {f"model.{name}": np.ones(32, "f")})
    with pytest.raises(XtrainError, match=f"{name} has no place"):
        load_model(tmp_path / "out")


@pytest.mark.parametrize("head", ["beside", "instead"])
def test_gpt2_with_short_names_masks_and_a_stored_tied_head(fresh, head):
    def change(tensors):
        tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
        tied = tensors["wte.weight"].copy() if head == "beside" else tensors.pop("wte.weight")
        return tensors | {"lm_head.weight": tied, "h.0.attn.bias": np.tri(CONTEXT, dtype=bool)}

    folder, theirs = fresh("gpt2")
    edit_tensors(folder, change)
    assert_close(our_logits(folder, IDS), their_logits(theirs, IDS), 2e-5)


@pytest.mark.parametrize(
    "kind, field, value",
    [
        ("gpt2", "activation_function", "gelu"),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "n_head", 5),
        ("gpt2", "num_attention_heads", 4),
        ("gpt2", "n_layer", 10**12),
        ("llama", "model_type", "gemma"),
        ("llama", "hidden_act", "gelu"),
        ("llama", "attention_bias", True),
        ("gpt2", "head_dim", 8),
        ("llama", "head_dim", 7),
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 8}),
        ("llama", "rope_parameters", {"rope_type": "yarn", "rope_theta": 50}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "quantization_config", {"bits": 4}),
        ("llama", "auto_map", {"AutoModel": "mine.Model"}),
        ("llama", "num_key_value_heads", 3),
        ("llama", "rms_norm_eps", math.nan),
        ("llama", "vocab_size", 100),
        ("llama", "tie_word_embeddings", True),
        ("llama", "sliding_window", 16),
        ("mistral", "layer_types", ["sliding_attention", "full_attention"]),
        ("mistral", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen2", "layer_types", ["sliding_attention", "full_attention"]),
        ("qwen3", "layer_types", ["full_attention", "linear_attention"]),
        ("qwen3", "layer_types", ["full_attention"]),
        ("qwen2", "rope_scaling", {"type": "yarn", "factor": 4.0}),
        ("llama", "rope_scaling", {"type": "linear", "factor": 2.0}),
        ("llama", "rope_scaling", {"rope_type": "dynamic", "factor": 2.0}),
        ("qwen3", "rope_parameters", {"full_attention": {"rope_type": "default"}}),
        ("mixtral", "num_experts_per_tok", 1),
    ],
)
def test_a_field_that_cannot_be_mapped_is_refused_by_name(fresh, kind, field, value):
    folder, _ = fresh(kind)
    edit_config(folder, **{field: value})
    with pytest.raises(XtrainError, match=f"{field} (=|is|in|.5)"):
        load_model(folder)


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("model.norm.weight", None, "is missing"),
        ("model.norm.weight", np.ones(31, "f"), "has shape"),
        ("model.norm.weight", np.ones(32, np.int8), "is I8"),
        ("model.layers.0.self_attn.q_norm.weight", np.ones(8, "f"), "has no place"),
        ("norm.weight", np.ones(32, "f"), "is stored twice"),
    ],
)
def test_a_tensor_that_cannot_be_mapped_is_refused_by_name(fresh, name, value, message):
    folder, _ = fresh()
    edit_tensors(folder, lambda t: {k: x for k, x in (t | {name: value}).items() if x is not None})
    with pytest.raises(XtrainError, match=f"{name} {message}"):
        load_model(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_files_that_are_cut_short_missing_or_elsewhere(fresh, tmp_path, name):
    folder, _ = fresh()
    outside = (folder / name).rename(tmp_path / name)
    with pytest.raises(XtrainError, match=name):
        load_model(folder)
    (folder / name).write_bytes(outside.read_bytes()[:-9])
    with pytest.raises(XtrainError, match=name):
        load_model(folder)
    (folder / name).unlink()
    (folder / name).symlink_to(outside)
    with pytest.raises(XtrainError, match=f"{name} is a link that leads out"):
        load_model(folder)


def test_an_index_names_only_files_of_its_folder(fresh):
    (folder, _), (other, _) = fresh("sharded"), fresh("llama")
    for name in ["../llama/model.safetensors", str(other / "model.safetensors"), "a.bin", 3]:
        index = {"weight_map": {"lm_head.weight": name}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(XtrainError, match="in the same folder"):
            load_model(folder)


def test_a_run_folder_is_held_to_the_same_rules(tmp_path):
    path = our_run(tmp_path / "a", Tokenizer.from_bytes()) / "checkpoint.safetensors"
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / path.name).symlink_to(path)
    with pytest.raises(XtrainError, match="leads out"):
        load_model(tmp_path / "b")
    saved = checkpoint.load(path)
    saved.config.model = replace(saved.config.model, width=1 << 20)
    checkpoint.save(path, saved)
    with pytest.raises(XtrainError, match="it describes"):
        load_model(path)


def test_absurd_sizes_take_no_memory(fresh):
    folder, _ = fresh("mixtral")
    edit_config(folder, num_hidden_layers=1024, num_local_experts=1024, intermediate_size=1 << 20)
    tracemalloc.start()
    with pytest.raises(XtrainError, match="config.json implies"):
        load_model(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


def test_a_model_or_a_window_larger_than_memory(fresh, tmp_path, monkeypatch):
    folder, _ = fresh()
    edit_config(folder, max_position_embeddings=1 << 20)
    (tmp_path / "a.txt").write_text("a" * 50_000)
    model, tokenizer = load_model(folder)
    for free, call, message in [
        (1000, lambda: load_model(folder), "its weights take"),
        (10**7, lambda: load_model(folder), "1,048,576 positions"),
        (10**9, lambda: evaluate.evaluate(model, tokenizer, tmp_path / "a.txt"), "Lower --context"),
    ]:
        monkeypatch.setattr("xtrain.backend.cpu.free_memory", lambda free=free: free)
        with pytest.raises(XtrainError, match=message):
            call()


def test_any_config_gives_a_model_or_our_own_error(fresh):
    folder, _ = fresh("mixtral")
    fields = json.loads((folder / "config.json").read_text())
    atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
    keys = st.sampled_from(["rope_theta", "rope_type"])

    @settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(sorted(fields)), atoms | st.lists(atoms) | st.dictionaries(keys, atoms))
    def attempt(name, value):
        (folder / "config.json").write_text(json.dumps(fields | {name: value}))
        try:
            assert read_model(folder).config.width == 32
        except XtrainError as error:
            assert str(folder) in str(error)

    attempt()


@pytest.mark.parametrize(
    "named, expected", [(255, 255), ([255, 256], 256), (2, 256), (50256, 256), (None, 256)]
)
def test_the_end_of_text_is_the_special_token_that_the_config_names(fresh, named, expected):
    folder, _ = fresh()
    name_another_end(folder, named)
    assert load_model(folder)[1].end_of_text == expected


TOOL = {"content": "<tool>", "special": False, "normalized": False, "lstrip": True}
SETTINGS = "tokenizer_config.json"


def with_spare_rows(tmp_path, files):
    """A folder whose embedding has three rows more than tokenizer.json has tokens."""
    config = ModelConfig(layers=1, width=16, context=CONTEXT, vocab_size=260)
    wider = tokenizers.Tokenizer.from_str(Tokenizer.from_bytes().to_json())
    wider.add_tokens(["<1>", "<2>", "<3>"])
    write_folder(tmp_path, config, build_model(config).state_dict(), Tokenizer(wider))
    (tmp_path / "tokenizer.json").write_text(Tokenizer.from_bytes().to_json(), "utf-8")
    for name, fields in files.items():
        old = json.loads((tmp_path / name).read_text()) if name == SETTINGS else {}
        (tmp_path / name).write_text(json.dumps(old | fields))
    return tmp_path


@pytest.mark.parametrize(
    "files",
    [
        {SETTINGS: {"added_tokens_decoder": {"258": TOOL, "257": {"content": "<pad>"}}}},
        {SETTINGS: {"additional_special_tokens": ["<tool>"], "pad_token": "<pad>"}},
        {SETTINGS: {"extra_special_tokens": {"tool_token": "<tool>"}, "add_bos_token": False}},
        {"added_tokens.json": {"<tool>": 257}},
        {"special_tokens_map.json": {"sep_token": TOOL}},
    ],
    ids=lambda files: str(files)[:50],
)
def test_tokens_that_are_added_outside_tokenizer_json(tmp_path, files):
    folder, text = with_spare_rows(tmp_path / "in", files), "a <tool>b<pad><|endoftext|>"
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert max(ids) > 256
    assert load_model(folder)[1].encode(text).tolist() == ids
    export.export(folder, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text).input_ids == ids


def test_the_generation_config_adds_end_tokens(fresh):
    folder, _ = fresh()
    name_another_end(folder, 256)
    (folder / "generation_config.json").write_text('{"eos_token_id": [255, 256, 65]}')
    assert load_model(folder)[1].end_tokens == (256, 255)


@pytest.mark.parametrize("add", [True, False])
@pytest.mark.parametrize("in_json", [True, False])
def test_the_begin_token_is_that_of_transformers(fresh, add, in_json):
    folder, _ = fresh()
    if in_json:
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)]
        )
        backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|endoftext|>"}
    (folder / SETTINGS).write_text(json.dumps(settings | {"add_bos_token": add}))
    ids = transformers.AutoTokenizer.from_pretrained(folder)("tide").input_ids
    assert load_model(folder)[1].encode_prompt("tide").tolist() == ids


def test_added_tokens_that_do_not_fit(fresh, tmp_path):
    folder, _ = fresh()
    (folder / SETTINGS).write_text(
        json.dumps({"pad_token": "<pad>"})
    )  # the model has no row for it
    assert load_model(folder)[1].fingerprint == Tokenizer.from_bytes().fingerprint
    for tokens, message in [({"259": TOOL}, "'<tool>' the id 259"), ({"257": 3}, "not as")]:
        folder = with_spare_rows(tmp_path / "a", {SETTINGS: {"added_tokens_decoder": tokens}})
        with pytest.raises(XtrainError, match=f"{SETTINGS}: .*{message}"):
            load_model(folder)


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """Stands in for huggingface_hub, with a cache laid out as the real one is."""
    asked, repository = [], tmp_path / "hub" / "models--someone--tiny"
    snapshot = repository / "snapshots" / "abc"
    snapshot.mkdir(parents=True)

    def publish(folder):
        for file in folder.rename(repository / "blobs").iterdir():
            (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")

    def hf_hub_download(name, file):
        asked.append(file)
        if name != "someone/tiny":
            raise RuntimeError("404 Client Error.\n\nRepository Not Found")
        return str(snapshot / file)

    def snapshot_download(name, revision, allow_patterns):
        asked.extend(allow_patterns)
        return str(repository / "snapshots" / revision)

    client = SimpleNamespace(hf_hub_download=hf_hub_download, snapshot_download=snapshot_download)
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "huggingface_hub", client)
        yield SimpleNamespace(asked=asked, publish=publish)


def test_a_hub_name_fetches_only_json_and_safetensors(fresh, fake_hub):
    folder, theirs = fresh("sharded")
    fake_hub.publish(folder)
    assert_close(our_logits("someone/tiny", IDS), their_logits(theirs, IDS), 2e-5)
    assert all(name.endswith((".json", ".jinja", ".safetensors")) for name in fake_hub.asked)
    assert SETTINGS in fake_hub.asked


def test_no_weights_are_fetched_for_a_model_that_cannot_be_mapped(fresh, fake_hub):
    folder, _ = fresh()
    edit_config(folder, model_type="bert")
    fake_hub.publish(folder)
    with pytest.raises(XtrainError, match="bert"):
        load_model("someone/tiny")
    assert fake_hub.asked == ["config.json"]


def test_a_mistyped_path_is_called_a_missing_folder(fake_hub, tmp_path):
    for source in ["", "myrun", "runs/typo", "hub/typo", "./a/b", "a/b/c", tmp_path / "x"]:
        with pytest.raises(XtrainError, match="there is no folder"):
            load_model(source)
    assert not fake_hub.asked
    with pytest.raises(XtrainError, match="there is no folder out/typo.*Not Found"):
        load_model("out/typo")
    sys.modules["huggingface_hub"] = None
    with pytest.raises(XtrainError, match="there is no folder.*pip install huggingface_hub"):
        load_model("out/typo")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_an_exported_tokenizer_is_the_same_in_transformers(tmp_path, kind, family):
    ours = TOKENIZERS[kind]()
    export.export(our_run(tmp_path / "run", ours, family=family), tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model, ids = open_theirs(tmp_path / "out"), ours.encode(TEXT).tolist()
    assert theirs(TEXT).input_ids == ids
    assert theirs.decode(ids) == ours.decode(ids)
    assert len(theirs) == model.config.vocab_size == ours.vocab_size
    assert theirs.eos_token_id == model.generation_config.eos_token_id == ours.end_of_text
    assert model.generate(**theirs("The", return_tensors="pt"), max_new_tokens=2).shape[0] == 1
    assert load_model(tmp_path / "out")[1].fingerprint == ours.fingerprint


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {
            "bias": True,
            "tied": False,
            "hidden": 24,
            "dropout": 0.5,
            "context": 8,
            "positions": CONTEXT,
        },
        {"family": "llama", "kv_heads": 2, "rope_base": 50, "norm_eps": 0.01},
        {"family": "llama", "tied": False},
        {"family": "llama", "experts": 4, "active_experts": 3, "hidden": 24},
        {"activation": "relu2", "qkv_bias": True, "head_size": 8, "window": CONTEXT},
        {"family": "llama", "activation": "gelu", "head_size": 6},
        {"family": "llama", "heads": 3, "head_size": 6},
        {"family": "llama", "window": 7, "activation": "relu"},
        {"family": "llama", "window": 7, "qkv_bias": True, "head_size": 6, "kv_heads": 2},
        {"family": "llama", "window": 7, "qkv_bias": True, "qk_norm": True},
        {"family": "llama", "window": 7, "experts": 3, "head_size": 6, "activation": "relu2"},
    ],
    ids=str,
)
def test_an_export_gives_the_same_logits_there_and_back(real_device, tmp_path, keys):
    run, out = our_run(tmp_path / "run", Tokenizer.from_bytes(), **keys), tmp_path / "a b" / "é"
    export.main([str(run), str(out)])
    logits = our_logits(run, IDS)
    assert_close(logits, their_logits(open_theirs(out), IDS), 2e-5)
    assert_close(our_logits(out, IDS), logits, 2e-5)
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_import_then_export_changes_no_bit(fresh, tmp_path, kind):
    folder, _ = fresh(kind)
    export.export(folder, tmp_path / "out")
    files = (path / "model.safetensors" for path in (folder, tmp_path / "out"))
    assert_same_bits(*map(safetensors.numpy.load_file, files))


@pytest.mark.parametrize("keys", [{}, {"family": "llama", "active_experts": 1}])
def test_experts_that_transformers_lacks_are_refused(tmp_path, keys):
    run = our_run(tmp_path / "run", Tokenizer.from_bytes(), experts=2, **keys)
    with pytest.raises(SystemExit, match="model.experts = 2 cannot be exported"):
        export.main([str(run), str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_export_replaces_nothing_and_leaves_no_half(tmp_path, monkeypatch):
    run, out = our_run(tmp_path / "run", Tokenizer.from_bytes()), tmp_path / "out"
    for taken in (run, run / "checkpoint.safetensors"):
        with pytest.raises(XtrainError, match="not an empty folder"):
            export.export(run, taken)
    assert os.listdir(run) == ["checkpoint.safetensors"]

    def full_disk(*args):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(XtrainError, match="No space"):
        patch.setattr("pathlib.Path.write_text", full_disk)
        export.export(run, out)
    assert os.listdir(tmp_path) == ["run"]
    export.export(run, out)


def test_a_run_means_its_best_weights_and_its_checkpoint_the_last(tmp_path):
    last = our_run(tmp_path, Tokenizer.from_bytes(), layers=1) / "checkpoint.safetensors"
    last.rename(tmp_path / "best.safetensors")
    our_run(tmp_path, Tokenizer.from_bytes(), layers=2)
    assert [read_model(source).config.layers for source in (tmp_path, last)] == [1, 2]


@pytest.mark.parametrize(
    "kind, length", [("gpt2", 2), ("gpt2", 81), ("gpt2", 82), ("llama", 6100), ("mixtral", 200)]
)
def test_evaluate_gives_the_loss_of_transformers(
    real_device, fresh, tmp_path, capsys, kind, length
):
    folder, theirs = fresh(kind)
    ids = np.random.default_rng(0).integers(32, 127, length)
    (tmp_path / "a.txt").write_bytes(bytes(ids.tolist()))
    loss = their_nats(theirs, ids, CONTEXT).mean().item()
    expected = {
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_byte": loss / math.log(2),
        "tokens": length - 1,
    }
    assert scores(capsys, folder, tmp_path / "a.txt", device=real_device) == pytest.approx(
        expected, rel=2e-5
    )


def test_evaluate_scores_documents_apart_and_completions_alone(fresh, tmp_path, capsys):
    (folder, theirs), path = fresh(), tmp_path / "a.jsonl"
    pairs = [("2 + 2 =", " 4"), ("Say more." * 10, " More.")]
    nats = [their_nats(theirs, list("".join(pair).encode()), CONTEXT) for pair in pairs]
    fitting = their_nats(theirs, list("".join(pairs[1]).encode())[-CONTEXT - 1 :], CONTEXT)
    for records, wanted in [
        ([{"text": p + c} for p, c in pairs], nats),
        ([{"prompt": p, "completion": c} for p, c in pairs], [nats[0][-2:], fitting[-6:]]),
    ]:
        path.write_text("\n".join(map(json.dumps, records)))
        found, wanted = scores(capsys, folder, path), torch.cat(wanted).numpy()
        assert (found["tokens"], found["loss"]) == pytest.approx((len(wanted), wanted.mean()), 1e-5)


def test_evaluate_reads_text_as_it_was_saved(fresh, tmp_path, capsys):
    (folder, _), path = fresh(), tmp_path / "a.txt"
    path.write_bytes(TEXT.encode())
    clean = scores(capsys, folder, path)
    path.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert scores(capsys, folder, path) == clean
    path.write_bytes(TEXT.encode("utf-16"))
    assert scores(capsys, folder, path, "--encoding", "utf-16") == clean
    (lines := tmp_path / "a.jsonl").write_text(json.dumps({"story": TEXT}))
    assert scores(capsys, folder, lines, "--text-field", "story") == clean
    (tmp_path / "one.txt").write_text("a")
    (tmp_path / "val.bin").write_bytes(b"a\0b\0")
    for argv, message in [
        ([path], "a.txt is not utf-8.*--encoding"),
        ([path, "--encoding", "klingon"], "--encoding = 'klingon'"),
        ([path, "--context", "81"], "--context is 81"),
        ([tmp_path / "one.txt"], "at least 2 tokens"),
        ([tmp_path / "none.txt"], "found no file"),
        ([lines], "has no 'text'.*--text-field"),
        ([path, lines], "a.jsonl.*quote a glob"),
        ([tmp_path / "val.bin"], "val.bin is a token shard"),
    ]:
        with pytest.raises(SystemExit, match=message):
            scores(capsys, folder, *argv)


def test_the_memory_of_evaluate_follows_neither_the_context_nor_the_text(
    fresh, tmp_path, monkeypatch
):
    folder, _ = fresh()
    edit_config(folder, max_position_embeddings=1 << 16)
    model, tokenizer = load_model(folder)

    def peak(length, context):
        (tmp_path / "a.txt").write_text("ab c" * (length // 4))
        tracemalloc.start()
        found = evaluate.evaluate(model, tokenizer, tmp_path / "a.txt", context=context)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert found["tokens"] == length - 1
        return most

    assert peak(100, 0) < 4 << 20

    def only_count(self, inputs, targets, rows):  # for speed
        return Score(0.0, int((targets != -1).sum()), 1)

    monkeypatch.setattr("xtrain.scoring.Scorer.windows", only_count)
    monkeypatch.setattr("xtrain.data.streaming.BATCH", 1 << 17)
    assert peak(3_000_000, 64) < 1.5 * peak(300_000, 64)
