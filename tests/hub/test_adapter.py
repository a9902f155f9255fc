"""What an export keeps of the model that was tuned, and an adapter alone as PEFT loads it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from tests.support.folders import (
    IDS,
    TEXT,
    edit_config,
    open_theirs,
    their_logits,
    their_model,
    tune,
)
from tests.support.templates import HEADED, folder_with, talk, write_talks
from xtrain.data import chat_prompt
from xtrain.errors import XtrainError
from xtrain.export import export, main
from xtrain.pretrained import read_model
from xtrain.train import train

pytestmark = pytest.mark.usefixtures("on_cpu", "no_plot")
ONE_STEP = "data.val_fraction=0", "train.steps=1"
TALK = talk("Hello there", "Good day")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_transformers_sees(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = open_theirs(folder)
    return dict(
        roles=tokenizer.special_tokens_map,
        special=sorted(tokenizer.all_special_tokens),
        sides=(tokenizer.padding_side, tokenizer.truncation_side),
        length=tokenizer.model_max_length,
        templates=tokenizer.chat_template,
        ids=[getattr(model.config, f"{role}_token_id") for role in ("bos", "eos", "pad")],
        generation=model.generation_config.to_diff_dict() | {"_from_model_config": None},
    )


@pytest.mark.parametrize("in_files", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_tunings_later_the_export_has_the_settings_of_the_original(in_files):
    named = [dict(name="default", template=HEADED), dict(name="tool_use", template="Tools")]
    base = folder_with(named, Path("base"))
    begin, opener, body, close = range(*np.add(read_model(base).tokenizer.vocab_size, (-6, -2)))
    edit_config(base, bos_token_id=opener, pad_token_id=body)
    generation = dict(do_sample=True, top_k=7, eos_token_id=[close, 0], pad_token_id=begin)
    (base / "generation_config.json").write_text(json.dumps(generation))
    settings = dict(pad_token="<|body|>", eos_token="<|close|>", extra_special_tokens=["<|open|>"])
    settings |= dict(padding_side="left", truncation_side="left", model_max_length=99)
    edit(base / "tokenizer_config.json", **settings)
    if in_files:
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(base)
        assert (base / "additional_chat_templates/tool_use.jinja").exists()
    expected = as_transformers_sees(base)
    tune(base, write_talks(Path("a.jsonl"), [TALK]), "first", *ONE_STEP, "model.lora=2")
    shutil.rmtree("base")
    tune("first", "text.txt", "second", *ONE_STEP)
    export("second", "out")
    assert as_transformers_sees("out") == expected


def test_a_token_that_only_the_class_names_is_kept_and_stays_out_of_the_built_in_template():
    their_model(Path("base"), "gpt2")
    trainer = tune("base", write_talks(Path("a.jsonl"), [TALK]), "run", *ONE_STEP)
    export("run", "out")
    before, after = map(transformers.AutoTokenizer.from_pretrained, ["base", "out"])
    assert after.special_tokens_map == before.special_tokens_map and after.bos_token
    asked = after.apply_chat_template(TALK[:1], add_generation_prompt=True)["input_ids"]
    assert asked == chat_prompt(trainer.corpus.tokenizer, TALK[:1]).tolist()


SLOW = ["llama-tied", "gpt2-untied", "qwen3", "mistral", "mixtral"]


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|Qwen2)")
@pytest.mark.parametrize(
    ("kind", "frozen"),
    [
        ("llama", ""),
        ("gpt2", "blocks.0.mlp"),
        pytest.param("qwen2", "*.attention", marks=pytest.mark.slow),
        *(pytest.param(kind, "", marks=pytest.mark.slow) for kind in SLOW),
    ],
)
def test_peft_gives_the_logits_of_the_merged_export(kind, frozen):
    peft = pytest.importorskip("peft")
    base = their_model(Path("base"), kind)
    base.resize_token_embeddings(270, mean_resizing=False)  # rows that no token uses
    base.save_pretrained("base")
    original = their_logits(base, IDS)[:, :257]
    Path("a.txt").write_text(TEXT, "utf-8")
    keys = "model.lora=3", "model.lora_scale=0.7", "optim.lr=3e-2", f"model.freeze={frozen}"
    tune("base", "a.txt", "run", "data.val_fraction=0", "train.steps=3", *keys)
    export("run", "merged")
    Path("adapter").mkdir()
    main(["run", "adapter", "--adapter"])

    assert all(".lora_" in name for name in load_file("adapter/adapter_model.safetensors"))
    assert not Path("adapter/model.safetensors").exists()
    config = peft.PeftConfig.from_pretrained("adapter")
    adapted = peft.PeftModel.from_pretrained(open_theirs(config.base_model_name_or_path), "adapter")
    merged = their_logits(open_theirs("merged"), IDS)
    assert np.abs(merged - original).max() > 0.1
    assert np.abs(their_logits(adapted, IDS)[:, :257] - merged).max() < 1e-3


def test_what_an_adapter_cannot_express_is_refused():
    their_model(Path("base"))
    with pytest.raises(XtrainError, match="has no adapter"):
        export("base", "out", adapter=True)
    tune("", "text.txt", "new", *ONE_STEP, "model.lora=2", "model.layers=1", "data.tokenizer=byte")
    with pytest.raises(XtrainError, match="no model.init"):
        export("new", "out", adapter=True)
    tune("base", "text.txt", "run", *ONE_STEP, "model.lora=2")
    train("run", "train.steps=2", callback=lambda t: t.model.final_norm.weight.assign(2))
    with pytest.raises(XtrainError, match="also trained final_norm.weight"):
        export("run", "out", adapter=True)
    assert not Path("out").exists()


def test_a_run_that_could_never_learn_to_stop_is_refused():
    base = folder_with(HEADED, Path("base"))
    weights = load_file(base / "model.safetensors")
    rows = weights["model.embed_tokens.weight"]
    close = read_model(base).tokenizer.vocab["<|close|>"]
    rows[close] = rows[close + 1] + 0.01 * rows[0]
    save_file(weights, base / "model.safetensors")
    talks = write_talks(Path("a.jsonl"), [TALK])
    for key in ("model.lora=2", "model.freeze=token_embedding"):
        with pytest.raises(XtrainError, match=r"never learn to write <\|close\|>"):
            tune(base, talks, "run", *ONE_STEP, key)
    tune(base, talks, "run", *ONE_STEP, "model.freeze=blocks.0")
