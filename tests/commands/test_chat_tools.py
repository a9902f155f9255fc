"""A model that is tuned on tool calls and on reasoning writes them back."""

import io
import json
import sys
from pathlib import Path

import pytest
import transformers

from tests.support.data import write_records
from tests.support.templates import HEADED, TOOLS, WITH_TOOLS, errand, examples_of, folder_with
from xtrain import chat
from xtrain.data import chat_prompt
from xtrain.errors import XtrainError
from xtrain.export import export
from xtrain.pretrained import load_model
from xtrain.train import train

pytestmark = pytest.mark.usefixtures("on_cpu", "no_plot")
SIZES = {"context": 320, "width": 64, "layers": 2}


def prompts_and_replies(tokenizer, messages):
    examples = examples_of(tokenizer, messages, tools=TOOLS)
    return [(ids[:a].tolist(), ids[a:b].tolist()) for ids, spans in examples for a, b in spans]


def scripted(monkeypatch, replies):
    """The model gives these replies. Returns the prompts that it was given."""
    prompts, replies = [], iter(replies)

    def generate_ids(model, ids, **options):
        prompts.append(ids)
        yield from next(replies)

    monkeypatch.setattr(chat, "generate_ids", generate_ids)
    return prompts


@pytest.mark.parametrize(
    ("name", "calls"), [("qwen", 1), ("qwen", 2), ("llama", 1), ("mistral", 1), ("mistral", 2)]
)
def test_a_chat_gives_the_prompts_that_were_trained(name, calls, monkeypatch):
    model, tokenizer = load_model(folder_with(WITH_TOOLS[name], Path("base"), {"context": 640}))
    messages = errand(thinks=name == "qwen")
    if calls == 2:
        function = {"name": "add", "arguments": {"a": {"b": "}"}}}
        messages[2]["tool_calls"].append({"function": function, "id": "second123"})
        messages.insert(4, messages[3] | {"content": "6", "tool_call_id": "second123"})
    if name == "qwen":
        messages[2]["content"] = "One moment."
    prompts, replies = zip(*prompts_and_replies(tokenizer, messages), strict=True)
    given = scripted(monkeypatch, replies)
    conversation = chat.Chat(model, tokenizer, "Be brief.", TOOLS)
    for message in messages[1:]:
        if message["role"] != "assistant":
            "".join(conversation.reply(message["content"]))
    assert given == list(prompts)
    for key in "role", "content", "reasoning_content":
        assert [x.get(key) for x in conversation.messages] == [x.get(key) for x in messages[1:]]


def test_a_call_that_cannot_be_read_stays_as_it_was_written(monkeypatch):
    model, tokenizer = load_model(folder_with(WITH_TOOLS["mistral"], Path("base")))
    texts = ['<|body|>[{"name": "add", "arguments": {', '<|body|>[{"name":"add","arguments": {}}]']
    scripted(monkeypatch, (tokenizer.encode(text + "<|endoftext|>").tolist() for text in texts))
    conversation = chat.Chat(model, tokenizer)
    assert "".join(conversation.reply("a")) == texts[0] and not conversation.open_calls
    assert tokenizer.vocab["<|body|>"] in chat_prompt(tokenizer, conversation.messages)
    "".join(conversation.reply("b"))
    assert len(conversation.open_calls[0]["id"]) == 9  # which this template insists on


def test_a_call_that_is_not_json_still_gets_its_result(monkeypatch):
    in_tags = '"<f=" + call.function.name + ">" ~ call.function.arguments | dictsort'
    template = WITH_TOOLS["qwen"].replace("call.function | tojson", in_tags)
    model, tokenizer = load_model(folder_with(template, Path("base"), SIZES))
    prompts, replies = zip(*prompts_and_replies(tokenizer, errand(True)), strict=True)
    given = scripted(monkeypatch, replies)
    conversation = chat.Chat(model, tokenizer, "Be brief.", TOOLS)
    for line in "2+3?", "5", "Thanks":
        "".join(conversation.reply(line))
    assert given == list(prompts)


def test_tools_that_are_broken_or_have_no_place_are_refused():
    folder = folder_with(HEADED, Path("base"))
    with pytest.raises(XtrainError, match="leaves out the 'tools'"):
        chat.Chat(*load_model(folder), tools=TOOLS)
    Path("tools.json").write_text("[{")
    with pytest.raises(SystemExit, match="--tools tools.json: .*line 1"):
        chat.main([str(folder), "--tools=tools.json"])


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_tuned_model_writes_them_back_here_and_in_transformers(name, monkeypatch, capsys):
    base, messages = folder_with(WITH_TOOLS[name], Path("base"), SIZES), errand(name == "qwen")
    write_records("a.jsonl", [{"messages": messages, "tools": TOOLS}])
    keys = "data.path=a.jsonl data.val_fraction=0 model.context=320 run.dir=run train.steps=150"
    keys += " train.batch=2 train.sample_tokens=0 optim.name=adamw optim.lr=5e-3 optim.warmup=5"
    train(
        "tiny.toml", f"model.init={base}", *keys.split(), "model.dropout=0", "optim.decay_steps=150"
    )
    tokenizer = load_model("run")[1]
    taught = [tokenizer.decode(ids[:-1]) for _, ids in prompts_and_replies(tokenizer, messages)]
    assert '"add"' in taught[0] and ("A sum." in taught[0]) == (name == "qwen")

    Path("tools.json").write_text(json.dumps(TOOLS))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"2+3?\n5\nThanks\n")))
    capsys.readouterr()
    chat.main(["run", "--temperature=0", "--tokens=80", "--system=Be brief.", "--tools=tools.json"])
    out, err = capsys.readouterr()
    assert out == "\n".join(taught) + "\n"
    assert err == "xtrain: the next line is the result of add\n"

    export("run", "out")
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    for count, expected in zip((2, 4, 6), taught, strict=True):
        options = dict(tools=TOOLS, add_generation_prompt=True, return_tensors="pt")
        prompt = theirs.apply_chat_template(messages[:count], **options)["input_ids"]
        ids = model.generate(prompt, max_new_tokens=99, do_sample=False)[0, prompt.shape[1] :]
        assert theirs.decode(ids[:-1]) == expected
