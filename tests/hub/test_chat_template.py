"""A template and generation settings come in with a model, stay with its run, and go out again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.data import foreign_tokenizer
from tests.support.folders import TOKENIZERS, edit_config
from tests.support.templates import (
    HEADED,
    QWEN_LIKE,
    TALKS,
    THINKING,
    TOOLS,
    assert_same_ids,
    errand,
    folder_with,
    talk,
    write_talks,
)
from xtrain.data import Tokenizer, chat_prompt
from xtrain.evaluate import evaluate
from xtrain.export import export
from xtrain.generate import generate_ids
from xtrain.pretrained import load_model, read_model
from xtrain.train import train

pytestmark = pytest.mark.usefixtures("on_cpu", "no_plot")


def test_the_template_and_settings_pass_through_a_run_that_is_continued():
    settings = dict(do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.1)
    base = folder_with(HEADED, Path("base"), generation_config=settings)
    before = read_model(base).tokenizer
    write_talks(Path("a.jsonl"), TALKS)
    keys = "data.path=a.jsonl data.val_fraction=0 model.context=128 run.dir=run train.steps=1"
    train("tiny.toml", f"model.init={base}", *keys.split())
    shutil.rmtree("base")
    train("run", "train.steps=2")
    Path("out").mkdir()
    export("run", "out")

    assert_same_ids(before, transformers.AutoTokenizer.from_pretrained("out"), TALKS)
    theirs = transformers.GenerationConfig.from_pretrained("out")
    assert {key: getattr(theirs, key) for key in settings} == settings
    assert tuple(theirs.eos_token_id) == before.end_tokens
    assert read_model("out").tokenizer.to_json() == before.to_json()


def test_where_a_folder_keeps_its_template():
    named = [dict(name="tool_use", template="other"), dict(name="default", template=HEADED)]
    folder = folder_with(named, Path("base"))
    assert read_model(folder).tokenizer.chat_template == HEADED
    (folder / "chat_template.jinja").write_text(THINKING, "utf-8-sig", newline="\r\n")
    ours = read_model(folder).tokenizer
    assert (
        ours.decode(chat_prompt(ours, talk("a"))) == "<|open|>user\na<|close|>\n<|open|>assistant\n"
    )
    (folder / "chat_template.jinja").write_text("{% broken")
    assert len(read_model(folder).tokenizer.end_tokens) == 1  # and it can still be sampled


def test_a_template_gets_the_tokens_that_its_folder_names():
    folder = folder_with("{{ bos_token }}{{ eos_token }}{{ pad_token }}", Path("base"))
    path = folder / "tokenizer_config.json"
    names = dict(bos_token="<|open|>", eos_token="<|close|>", pad_token="<|body|>")
    path.write_text(json.dumps(json.loads(path.read_text()) | names))
    export(folder, "out")
    theirs = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(talk("a"))
    ours = read_model(folder).tokenizer
    assert chat_prompt(ours, talk("a")).tolist() == theirs["input_ids"]
    assert ours.decode(theirs["input_ids"]) == "".join(names.values())


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_template_and_settings_leave_a_fingerprint_alone(kind):
    plain, tokenizer = TOKENIZERS[kind](), TOKENIZERS[kind]()
    tokenizer.chat_template, tokenizer.generation_config = THINKING, {"top_k": 5}
    again = Tokenizer.from_json(tokenizer.to_json())
    assert (again.chat_template, again.generation_config) == (THINKING, {"top_k": 5})
    assert again.fingerprint == plain.fingerprint and "xtrain" not in plain.to_json()


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_a_run_with_the_built_in_template_answers_and_stops_in_transformers(kind, capsys):
    taught = [talk("cat?", "Meow"), talk("dog?", "Woof woof")]
    write_talks(Path("a.jsonl"), taught)
    keys = "data.path=a.jsonl data.val_fraction=0 data.vocab_size=280 model.context=64 run.dir=run"
    keys += " model.width=32 model.dropout=0 train.batch=1 train.steps=100 optim.decay_steps=100"
    train("tiny.toml", f"data.tokenizer={kind}", *keys.split())
    said = capsys.readouterr().out
    assert "2 examples, 0 of them cut, packed into 1 sequences" in said and "100.00 epochs" in said
    export("run", "out")

    model, tokenizer = load_model("run")
    pipeline = transformers.pipeline("text-generation", "out", device="cpu")
    assert_same_ids(tokenizer, pipeline.tokenizer, taught)
    for question, answer in taught:
        reply = pipeline([question], max_new_tokens=20, do_sample=False)[0]["generated_text"][-1]
        assert reply == answer
        expected = [*tokenizer.encode(answer["content"]), tokenizer.end_of_text]
        prompt = chat_prompt(tokenizer, [question])
        assert list(generate_ids(model, prompt, tokens=len(expected), temperature=0)) == expected


def test_evaluate_scores_the_assistants_turns_as_transformers_does():
    marking = "{% for m in messages %}<|open|>{{ m.role }}<|body|>{% if m.role == 'assistant' %}"
    marking += "{% generation %}{{ m.content }}<|close|>{% endgeneration %}"
    marking += "{% else %}{{ m.content }}<|close|>{% endif %}{% endfor %}"
    marking += "{{ '<|open|>assistant<|body|>' if add_generation_prompt }}"
    folder, nats, count = folder_with(marking, Path("base")), 0.0, 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for messages in TALKS:
        made = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
        ids, mask = torch.tensor([made["input_ids"]]), torch.tensor([made["assistant_masks"]]) > 0
        nats += theirs(ids, labels=ids.where(mask, -100)).loss.item() * mask.sum().item()
        count += mask.sum().item()
    found = evaluate(*load_model(folder), write_talks(Path("a.jsonl"), TALKS))
    assert found["tokens"] == count
    np.testing.assert_allclose(found["loss"], nats / count, rtol=1e-5)


def test_an_end_token_need_not_be_flagged_special():
    folder = folder_with("", Path("base"))
    end = read_model(folder).tokenizer.vocab["</think>"]
    edit_config(folder, eos_token_id=end)
    assert end in read_model(folder).tokenizer.end_tokens


@pytest.mark.parametrize("style", ["prepend", "always"])
@pytest.mark.parametrize("legacy", [{"legacy": False}, {"legacy": True}, {}])
def test_a_space_follows_a_special_token_only_in_a_legacy_llama(style, legacy):
    folder = folder_with("", Path("base"))
    (folder / "tokenizer.json").write_text(foreign_tokenizer(style).to_json(), "utf-8")
    settings = {"tokenizer_class": "LlamaTokenizer"} | legacy
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs("cat</s>cat cat", add_special_tokens=False)["input_ids"]
    assert read_model(folder).tokenizer.encode("cat</s>cat cat").tolist() == expected


def test_tools_choose_the_template_that_is_named_for_them():
    named = [dict(name="tool_use", template=QWEN_LIKE), dict(name="default", template=HEADED)]
    folder = folder_with(named, Path("base"))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert_same_ids(read_model(folder).tokenizer, theirs, [errand()], TOOLS)
