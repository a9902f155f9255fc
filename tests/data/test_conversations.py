"""Conversations become the ids that transformers gives, with targets on the assistant's turns."""

import json
import shutil
import time
from itertools import groupby

import numpy as np
import pytest
import tokenizers
import transformers

from tests.support.data import foreign_tokenizer, json_lines, load
from tests.support.templates import (
    HEADED,
    LLAMA_LIKE,
    QWEN_LIKE,
    TALKS,
    THINKING,
    TOOLS,
    WITH_TOOLS,
    assert_same_ids,
    errand,
    examples_of,
    folder_with,
    talk,
    write_talks,
)
from xtrain import hub
from xtrain.data import Tokenizer, chat_prompt
from xtrain.data.template import render
from xtrain.errors import XtrainError
from xtrain.pretrained import read_model


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return read_model(folder_with("", tmp_path_factory.mktemp("plain"))).tokenizer


def having(template, tokenizer):
    tokenizer = Tokenizer.from_json(tokenizer.to_json())
    tokenizer.chat_template = template
    tokenizer.end_tokens += tuple(tokenizer.encode("<|close|>").tolist())
    return tokenizer


def learnt(tokenizer, messages):
    examples = examples_of(tokenizer, messages)
    return [tokenizer.decode(ids[first:stop]) for ids, turns in examples for first, stop in turns]


@pytest.mark.parametrize("template", [THINKING, HEADED], ids=["thinking", "headed"])
def test_ids_are_those_of_transformers(template, tmp_path):
    folder = folder_with(template, tmp_path)
    ours = read_model(folder).tokenizer
    assert_same_ids(ours, transformers.AutoTokenizer.from_pretrained(folder), TALKS)
    assert ours.decode(ours.end_tokens) == "<|endoftext|><|close|>"
    begins = ours.decode(chat_prompt(ours, talk("a"))).count("<|begin|>")
    assert begins == (template == HEADED)


@pytest.mark.slow
def test_smollm2_instruct():
    folder = hub.download("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours = read_model(folder).tokenizer
    assert_same_ids(ours, transformers.AutoTokenizer.from_pretrained(folder), TALKS)
    assert learnt(ours, talk("<|im_end|>", "a b", "c", "d")) == ["a b<|im_end|>", "d<|im_end|>"]
    assert ours.decode(ours.end_tokens) == "<|im_end|>"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_base_models_take_the_built_in_template(name):
    ours, messages = read_model(name).tokenizer, talk("Hi", "Say <|endoftext|>.", "Why?", "So.")
    assert learnt(ours, messages) == ["Say <|endoftext|>.<|endoftext|>", "So.<|endoftext|>"]
    ((ids, turns),) = examples_of(ours, messages)
    assert np.count_nonzero(ids == ours.end_of_text) == 2
    assert np.array_equal(chat_prompt(ours, messages[:3]), ids[: turns[1, 0]])


def test_a_turn_is_what_the_model_would_write_after_a_prompt(plain):
    thinking, empty = having(THINKING, plain), "<think>\n\n</think>\n\n"
    assert learnt(thinking, TALKS[3]) == [f"{TALKS[3][i]['content']}<|close|>" for i in (1, 3)]
    assert learnt(thinking, TALKS[4]) == ["I begin<|close|>", f"{empty}and I<|close|>"]
    assert learnt(having(HEADED, plain), TALKS[1]) == ["assistant<|close|>", "Good day<|close|>"]
    # Here the prompt brings the empty thought, which earlier turns lack.
    hasty = having(THINKING.replace('assistant\\n" }}', f'assistant\\n" + {empty!r} }}}}'), plain)
    assert learnt(hasty, talk("a", "b", "c", "d")) == ["b<|close|>", "d<|close|>"]
    assert learnt(hasty, TALKS[3]) == learnt(thinking, TALKS[3])


def test_a_tool_call_is_learnt_and_its_result_is_not(plain):
    messages = [*talk("a", ""), dict(role="tool", content="4"), *talk("", "b", "c")[1:]]
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": "2 <|close|>"}}}
    messages[1]["tool_calls"] = [call]
    tokenizer, empty = having(THINKING, plain), "<think>\n\n</think>\n\n"
    expected = [f"{empty}<call>{json.dumps(call)}<|close|>", f"{empty}b<|close|>"]
    assert learnt(tokenizer, messages) == expected
    assert sum(examples_of(tokenizer, messages)[-1][0] == tokenizer.end_tokens[1]) == 4


def test_a_generation_block_changes_nothing(plain):
    marked = "{% for m in messages %}>{% generation %}{{ m.content }}<|close|>{% endgeneration %}"
    marked += "{% endfor %}{{ '>' if add_generation_prompt }}"
    assert learnt(having(marked, plain), talk("a", "b")) == ["b<|close|>"]


@pytest.mark.parametrize("style", ["prepend", "first", "always", "byte level"])
def test_typed_special_tokens_stay_text(style):
    tokenizer = foreign_tokenizer(style)
    tokenizer.end_of_text = tokenizer.vocab["</s>"]
    ((ids, turns),) = examples_of(tokenizer, talk("<s>a</s>", "c</s><turn>t<unk>"))
    specials = [tokenizer.vocab[name] for name in ("<s>", "</s>", "<turn>")]
    assert ids[np.isin(ids, specials)].tolist() == specials[:2]
    assert tokenizer.decode(ids[slice(*turns[0])]) == "c</s><turn>t<unk></s>"
    # The library can leave every special token unparsed, which gives the ids between ours.
    unparsed = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    unparsed.encode_special_tokens = True
    tokenizer.chat_template = "{{ messages[0].content }}<turn>"
    expected = [*unparsed.encode("a</s> <s>", add_special_tokens=False).ids, specials[2]]
    assert chat_prompt(tokenizer, talk("a</s> <s>")).tolist() == expected


def test_a_name_that_cannot_stay_text_is_refused():
    pieces = [("</s>", 0.0), *((x, -5.0) for x in "</s>:\nUerAitna")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces))
    backend.add_special_tokens(["</s>"])
    with pytest.raises(XtrainError, match="cannot write '</s>' as plain text"):
        chat_prompt(Tokenizer(backend), talk("a</s>"))


def runs_of_targets(tokenizer, targets):
    runs = groupby(np.ravel(targets).tolist(), lambda target: target >= 0)
    return [tokenizer.decode(list(run)) for counted, run in runs if counted]


@pytest.mark.parametrize("kind", ["byte", "char", "bpe"])
def test_a_new_tokenizer_takes_the_built_in_template(kind, tmp_path):
    messages = talk("Good day", "Good day", "<|endoftext|>", "No <|endoftext|>!")
    path = write_talks(tmp_path / "a.jsonl", [messages])
    corpus = load(path, 128, tokenizer=kind, vocab_size=280, val_fraction=0)
    tokenizer, (inputs, targets) = corpus.tokenizer, corpus.train.windows(128)
    expected = ["Good day<|endoftext|>", "No <|endoftext|>!<|endoftext|>"]
    assert runs_of_targets(tokenizer, targets) == expected
    assert np.count_nonzero(targets == tokenizer.end_of_text) == 2
    places = np.flatnonzero(targets >= 0)[:-1]
    assert np.array_equal(targets[0, places], inputs[0, places + 1])
    asked = chat_prompt(tokenizer, messages[:3])
    assert np.array_equal(inputs[0, : len(asked)], asked) and targets[0, len(asked) - 1] >= 0
    with_rules = tokenizer.decode(chat_prompt(tokenizer, talk("a", system="day")))
    assert with_rules == "System:\nday\n\nUser:\na\n\nAssistant:\n"


@pytest.mark.parametrize("context", [1, 2, 7, 16, 33, 500])
def test_a_long_conversation_has_each_target_once(context, tmp_path):
    conversations = [talk("q" * 90, "abcdefghij" * 3, "q" * 70, "k", "q", "lmn"), talk("q", "op")]
    corpus = load(write_talks(tmp_path / "a.jsonl", conversations), context, val_fraction=0)
    targets = corpus.train.windows(context)[1]
    found = corpus.tokenizer.decode(targets[targets >= 0]).split("<|endoftext|>")
    assert found == ["abcdefghij" * 3, "k", "lmn", "op", ""] and (targets >= 0).any(1).all()
    assert any("training examples are cut" in note for note in corpus.notes) == (context < 500)


def test_validation_takes_whole_conversations_and_shards_can_be_moved(tmp_path):
    path = write_talks(tmp_path / "a.jsonl", [talk("q", str(i), "r", "s") for i in range(10)])
    corpus = load(path, 64, val_fraction=0.2)
    shutil.copytree(corpus.folder, copy := tmp_path / "copy")
    again = load(copy, 64)
    assert again.fingerprint == corpus.fingerprint
    assert again.notes == ()  # the .turns files are read, so no note may call them unread
    assert again.tokenizer.chat_template == corpus.tokenizer.chat_template != ""
    (copy / "val.bin").unlink()
    for found, numbers in [(again, "8s9s"), (load(copy, 64, val_fraction=0.25), "6s7s")]:
        said = "".join(runs_of_targets(found.tokenizer, found.val.windows(64)[1]))
        assert said.replace("<|endoftext|>", "") == numbers

    other = Tokenizer.from_bytes()
    other.chat_template = HEADED
    with pytest.raises(XtrainError, match="another chat template"):
        load(copy, 64, other)
    turns = np.fromfile(copy / "train.turns", "<i8")
    turns[[1, 2]] = turns[[2, 1]]
    turns.tofile(copy / "train.turns")
    with pytest.raises(XtrainError, match="train.turns is damaged"):
        load(copy, 64)


def test_another_template_makes_other_shards(plain, tmp_path):
    path, given = write_talks(tmp_path / "a.jsonl", TALKS), plain.to_json()
    each = [plain, having(THINKING, plain), having(HEADED, plain)]
    assert len({load(path, 64, x, val_fraction=0).fingerprint for x in each}) == 3
    assert len({x.fingerprint for x in each}) == 1 and plain.to_json() == given


def test_a_file_as_windows_saves_it(write):
    records = [{"id": 1, "messages": x} for x in TALKS]
    clean = load(write("a.jsonl", json_lines(records)), val_fraction=0)
    records[0]["messages"] = [message | {"tool_calls": None} for message in TALKS[0]]
    saved = "\ufeff" + "\r\n\r\n".join(json.dumps(x, ensure_ascii=False) for x in records)
    assert load(write("b.jsonl", saved), val_fraction=0).fingerprint == clean.fingerprint


def test_a_record_with_text_is_still_text(write):
    path = write("a.jsonl", json_lines([{"text": "plain words here", "messages": TALKS[0]}]))
    assert "field 'text'" in load(path, val_fraction=0).sources[0]
    assert "conversations" in load(path, val_fraction=0, text_field="messages").sources[0]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([dict(role="bot", content="a")], 'message 1 has the unknown role "bot"'),
        ([*talk("a"), dict(role="assistant")], "message 2 has no 'content'"),
        ([dict(content="a")], "message 1 has no 'role'"),
        (talk("a", None), "message 2 has no 'content'"),
        (talk("a", 7), "message 2: 'content' is 7, expected a string"),
        (talk("a", system="b"), "has no assistant turn"),
        (["a"], 'message 1 is "a", expected an object'),
        ([], "expected a list of messages"),
        (talk("a", "\ud83e"), "message 2 holds .* not a character"),
        ([dict(role="assistant", content="", tool_calls=[1])], "'tool_calls' holds 1, expected"),
        ([dict(role="assistant", tool_calls=[dict(name="f")])], "cannot write tool_calls"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(messages, expected, tmp_path):
    with pytest.raises(XtrainError, match=f"a.jsonl, line 2.*{expected}"):
        load(write_talks(tmp_path / "a.jsonl", [TALKS[0], messages]), val_fraction=0)


def test_other_records_and_files_do_not_mix_with_conversations(write):
    path = write("some/a.jsonl", json_lines([{"messages": TALKS[0]}, {"text": "a"}]))
    with pytest.raises(XtrainError, match="line 2 has no 'messages'"):
        load(path)
    write_talks(path, TALKS)
    with pytest.raises(XtrainError, match="b.txt is plain text among conversations"):
        load(write("some/b.txt", "words").parent)


def test_a_tokenizer_that_cannot_write_a_conversation():
    with pytest.raises(XtrainError, match="no end token"):
        chat_prompt(Tokenizer.from_characters("abc"), talk("a"))
    with pytest.raises(XtrainError, match="is not in the vocabulary"):
        chat_prompt(Tokenizer.from_characters("abc", end_of_text=True), talk("a"))


EACH = "{% for m in messages %}TEXT{% endfor %}".replace
FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("\n{{ raise_exception('No system turn') }}", "fails at its line 2: 'No system turn'"),
        ("\n\n{% if %}", "fails at its line 3"),
        ("{{ ''.__class__ }}", "reaches for '__class__'"),
        ("{{ lipsum.__globals__.os }}", "reaches for '__globals__'"),
        ("{{ messages.pop() }}", "reaches for 'pop'"),
        ("{% include 'other.jinja' %}", "fails at its line 1"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (FOR_EVER, "has not finished after"),
        ("{{ 9 ** (9 ** 9) }}", "has not finished after"),
        ("{{ 'a' * 2**31 }}", "needs more than 1 GiB of memory"),
        ("{{ 'a' | center(2**31) }}", "needs more than 1 GiB of memory"),
        ("{{ 'a' * 10**6 }}", "writes 1,000,000 characters"),
        ("{{ messages[0].content }}<|close|>", "leaves out the 'content' of message 2"),
        (EACH("TEXT", "{{ m.content[:7] }}<|close|>"), "leaves out the 'content' of message 1"),
        (EACH("TEXT", "{{ m.content }}\n"), "could not learn to stop"),
    ],
)
def test_a_bad_template_gets_a_quick_message(template, expected, plain, tmp_path, monkeypatch):
    monkeypatch.setattr("xtrain.data.template.SECONDS", 0.5 if "finished" in expected else 3.0)
    path, began = write_talks(tmp_path / "a.jsonl", TALKS), time.monotonic()
    with pytest.raises(XtrainError, match=f"a.jsonl, line 1: .*{expected}"):
        load(path, 64, having(template, plain))
    assert time.monotonic() - began < 10
    assert learnt(plain, TALKS[0]) == ["Good day<|endoftext|>"]  # the next one is served


# ---- Each reply is trained after the prompt that a chat would give ----


@pytest.mark.parametrize(("name", "count"), [("qwen", 2), ("llama", 1), ("mistral", 3)])
def test_tools_and_thoughts_are_written_as_in_transformers(name, count, tmp_path):
    folder = folder_with(WITH_TOOLS[name], tmp_path)
    ours, messages = read_model(folder).tokenizer, errand(thinks=name == "qwen")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert_same_ids(ours, theirs, [messages, messages + messages[1:] * 2], TOOLS)
    assert len(examples_of(ours, messages, tools=TOOLS)) == count
    call = {
        "qwen": "<think>\nA sum.\n</think>\n\n<call>\n"
        '{"name": "add", "arguments": {"a": 2, "b": 3}}\n</call><|close|>',
        "llama": '{"name": "add", "parameters": {"a": 2, "b": 3}}<|close|>',
        "mistral": '<|body|>[{"name": "add", "arguments": {"a": 2, "b": 3}, "id": "abc123xyz"}]'
        "<|endoftext|>",
    }
    assert learnt(ours, messages)[0] == call[name]


@pytest.mark.parametrize(
    ("template", "place", "change", "expected"),
    [
        (LLAMA_LIKE, 4, {"reasoning_content": "Five."}, "the 'reasoning_content' of message 5"),
        (LLAMA_LIKE, 2, {"content": "Let me see."}, "the 'content' of message 3"),
        (LLAMA_LIKE, 5, {"role": "system"}, "the 'content' of message 6"),
        (HEADED, 0, {}, "the 'tools'"),
        (HEADED + "{{ tools }}", 0, {}, "the 'tool_calls' of message 3"),
    ],
    ids=range(5),
)
def test_what_a_template_leaves_out_is_refused(template, place, change, expected, plain):
    messages = errand()
    messages[place] |= change
    with pytest.raises(XtrainError, match=f"leaves out {expected}"):
        examples_of(having(template, plain), messages, tools=TOOLS)


def test_a_thought_that_the_prompt_opens_or_the_template_cuts_off(plain):
    template = EACH("TEXT", "{{ m.role }}:{{ m.content.split('</think>')[-1] }}<|close|>")
    tokenizer = having(template + "{{ 'assistant:<think>' if add_generation_prompt }}", plain)
    assert learnt(tokenizer, talk("a", "<table>")) == ["<table><|close|>"]
    with pytest.raises(XtrainError, match="leaves out the 'content' of message 2"):
        learnt(tokenizer, talk("a", "<think>so</think>b"))


def test_a_token_never_spans_the_end_of_a_prompt(plain):
    template = EACH("TEXT", "{{ m.role }}: {{ m.content }}<|close|>")
    tokenizer = having(template + "{{ 'assistant: ' if add_generation_prompt }}", plain)
    assert len(tokenizer.encode(" cat")) == 1
    messages = talk("a", "cat", "b", "cat")
    assert learnt(tokenizer, messages) == ["cat<|close|>"] * 2
    for count, (ids, turns) in zip((1, 3), examples_of(tokenizer, messages), strict=True):
        assert np.array_equal(ids[: turns[0, 0]], chat_prompt(tokenizer, messages[:count]))


@pytest.mark.parametrize("style", ["prepend", "first", "always", "byte level"])
@pytest.mark.parametrize("gap", ["", " ", "\n"])
def test_every_prompt_has_the_ids_that_a_chat_gives(style, gap):
    tokenizer = foreign_tokenizer(style)
    tokenizer.end_of_text = tokenizer.vocab["</s>"]
    tokenizer.chat_template = EACH("TEXT", f"<turn>a{gap}{{{{ m.content }}}}</s>{gap}.")
    tokenizer.chat_template += f"{{% if add_generation_prompt %}}<turn>a{gap}{{% endif %}}"
    messages = talk(*["cat", "c", " ", " cat", "</s>", "\nc <s>"] * 2)
    examples = examples_of(tokenizer, messages)
    prompts = [ids[:first].tolist() for ids, turns in examples for first, _ in turns]
    assert prompts == [chat_prompt(tokenizer, messages[:i]).tolist() for i in range(1, 12, 2)]


def test_a_template_that_numbers_its_turns(plain):
    template = EACH("TEXT", "{{ loop.index }}<|body|>{{ m.content }}<|close|>")
    template += "{{ (messages | length + 1) ~ '<|body|>' if add_generation_prompt }}"
    tokenizer = having(template, plain)
    ((ids, turns),) = examples_of(tokenizer, talk(*"ab" * 12))
    expected = "".join(f"{i}<|body|>{x}<|close|>" for i, x in enumerate("ab" * 12, 1))
    assert tokenizer.decode(ids) == expected and len(turns) == 12


def test_a_new_example_drops_the_oldest_turns_that_do_not_fit(plain, tmp_path):
    tokenizer, messages = having(QWEN_LIKE, plain), talk(*map(str, range(20)), system="Be.")
    examples = examples_of(tokenizer, messages, context=64)
    for stop, (ids, turns) in zip(range(2, 21, 2), examples, strict=True):
        ((first, end),) = turns
        tails = (messages[:1] + messages[start:stop] for start in range(1, stop, 2))
        prompts = (chat_prompt(tokenizer, tail).tolist() for tail in tails)
        assert ids[:first].tolist() == next(x for x in prompts if len(x) + end - first <= 64)
    path = write_talks(tmp_path / "a.jsonl", [messages])
    short, long = (load(path, context, tokenizer, val_fraction=0) for context in (64, 512))
    assert len(short.train) < len(long.train)  # so the cache tells them apart


@pytest.mark.slow
@pytest.mark.parametrize("template", ["", *WITH_TOOLS.values()], ids=["built-in", *WITH_TOOLS])
def test_the_work_grows_no_faster_than_a_conversation(template, plain, monkeypatch):
    def counted(*arguments):
        texts = render(*arguments)
        written[-1] += sum(map(len, texts))
        return texts

    monkeypatch.setattr("xtrain.data.chat.render", counted)
    tokenizer, written = having(template, plain), []
    for turns in 250, 1000:
        written.append(0)
        messages = talk(*(f"Good day {i:04}" for i in range(turns)), system="Be brief.")
        examples = examples_of(tokenizer, messages, context=256)
        assert sum(len(spans) for _, spans in examples) == turns // 2
    assert written[1] < 4.4 * written[0]
