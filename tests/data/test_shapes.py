"""A conversation means the same in every shape, and no field that matters is passed over."""

import csv
import json

import pytest

from tests.support.data import json_lines, load, text_of, write_pairs, write_records
from tests.support.tasks import Bigram
from tests.support.templates import QWEN_LIKE, TOOLS, talk
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError
from xtrain.evaluate import evaluate

END = "<|endoftext|>"
TOKENIZER = Tokenizer.from_bytes()
TOKENIZER.chat_template = QWEN_LIKE.replace("<|close|>", END)
PLAIN = talk("Hi", "Hello", "Shorten\n\nA long tale", "A tale", system="Be brief.")
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[x["role"]], "value": x["content"]} for x in PLAIN]
ALPACA = {"instruction": "Shorten", "input": "A long tale", "output": "A tale"}
EARLIER = {"system": "Be brief.", "history": [["Hi", "Hello"]]}
CALL = {"name": "add", "arguments": {"a": 2, "b": None}}
QUOTED = {"name": "add", "arguments": json.dumps(CALL["arguments"])}


def in_parts(message, key):
    text = message["content"]
    return message | {"content": [{"type": "text", key: part} for part in (text[:1], text[1:])]}


def calling(reply, result="tool", **fields):
    messages = [*talk("2?"), {"role": "assistant"} | reply, {"role": result, "content": "2"}]
    return {"messages": [*messages, {"role": "assistant", "content": "Two."}]} | fields


def reply_with(**fields):
    return {"messages": [*talk("a"), {"role": "assistant", "content": "b"} | fields]}


def retry(**weight):
    messages = talk("a", "wrong", "b", "right")
    messages[1] |= weight
    return {"messages": messages}


# In each list, every record means the same as the first.
ALIKE = {
    "plain": [
        {"messages": PLAIN},
        {"messages": PLAIN[1:], "system": "Be brief.", "tools": None, "label": True, "id": 7},
        {"messages": [PLAIN[0] | {"role": "developer"}, *PLAIN[1:]]},
        {"messages": [in_parts(x, "text") for x in PLAIN]},
        {"messages": [in_parts(x, "value") for x in PLAIN]},
        {"messages": [*PLAIN[:-1], PLAIN[-1] | {"content": f"A tale{END}\n", "weight": 1}]},
        {"conversations": SHAREGPT},
        {"conversations": SHAREGPT[1:], "system": "Be brief.", "tools": ""},
        {"conversation": PLAIN},
        ALPACA | EARLIER,
        {"instruction": "Shorten", "context": "A long tale", "response": "A tale"} | EARLIER,
    ],
    "calls": [
        calling({"content": "", "tool_calls": [{"function": CALL}]}, tools=TOOLS),
        calling({"content": None, "tool_calls": [{"function": QUOTED}]}, tools=TOOLS),
        calling({"tool_calls": [CALL]}, tools=json.dumps(TOOLS)),
        calling({"function_call": QUOTED}, "function", functions=[TOOLS[0]["function"]]),
        {
            "conversations": [
                {"from": "human", "value": "2?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "2"},
                {"from": "gpt", "value": "Two."},
            ],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
    ],
    "reasoning": [
        *(reply_with(**{key: "so"}) for key in ("reasoning_content", "thinking", "reasoning")),
        {"instruction": "a", "output": "b", "reasoning": "so"},
        reply_with(content=[{"type": "thinking", "thinking": "so"}, {"type": "text", "text": "b"}]),
    ],
    "context": [
        *(retry(**x) for x in ({"weight": 0}, {"train": False}, {"loss_weight": 0.0})),
        {"prompt": talk("a", "wrong", "b"), "completion": talk("b", "right")[1:]},
    ],
}
EMPTY = "<think>\n\n</think>\n\n"
LEARNT = {
    "plain": f"{EMPTY}Hello{END}{EMPTY}A tale{END}",
    "calls": f"{EMPTY}<call>\n{json.dumps(CALL)}\n</call>{END}{EMPTY}Two.{END}",
    "reasoning": f"<think>\nso\n</think>\n\nb{END}",
    "context": f"{EMPTY}right{END}",
}


def prepared(path):
    return load(path, 256, TOKENIZER, val_fraction=0)


@pytest.mark.parametrize("name", ALIKE)
def test_every_shape_gives_the_same_tokens_and_loss(name, tmp_path):
    paths = [write_records(tmp_path / f"{i}.jsonl", [x]) for i, x in enumerate(ALIKE[name])]
    targets = prepared(paths[0]).train.windows(256)[1]
    assert TOKENIZER.decode(targets[targets >= 0]) == LEARNT[name]
    assert len({prepared(path).fingerprint for path in paths}) == 1
    model = Bigram(257)
    assert len({evaluate(model, TOKENIZER, path, context=256)["loss"] for path in paths}) == 1


def test_shapes_may_mix_and_stand_in_a_table(tmp_path):
    same = write_records(tmp_path / "a.jsonl", [{"messages": PLAIN}] * 2)
    mixed = write_records(tmp_path / "b.jsonl", [{"conversations": SHAREGPT}, ALPACA | EARLIER])
    row = ALPACA | EARLIER | {"history": json.dumps(EARLIER["history"])}
    with (table := tmp_path / "c.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values(), row.values()])
    assert prepared(same).fingerprint == prepared(mixed).fingerprint == prepared(table).fingerprint


def test_the_calls_of_an_alpaca_record_are_trained(write):
    record = {"instruction": "2?", "output": "", "tool_calls": [CALL]}
    targets = prepared(write("a.jsonl", json_lines([record]))).train.windows(256)[1]
    expected = f"{EMPTY}<call>\n{json.dumps(CALL)}\n</call>{END}"
    assert TOKENIZER.decode(targets[targets >= 0]) == expected


@pytest.mark.parametrize("record", [ALPACA, {"prompt": "a", "completion": "b"}])
def test_nan_is_a_missing_value(record, write):
    missing = dict.fromkeys(["system", "history", "tools", "weight"], float("nan"))
    with_nan = prepared(write("a.jsonl", json_lines([missing | record])))
    assert with_nan.fingerprint == prepared(write("b.jsonl", json_lines([record]))).fingerprint


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data.*experiments/dpo.py"),
        (reply_with() | {"chosen": [], "rejected": []}, "preference data.*experiments/dpo.py"),
        (reply_with() | {"label": False}, "'label' is false.*experiments/dpo.py"),
        ({"prompt": "a", "completion": "b", "label": False}, "'label' is false"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "'system' needs a chat template"),
        ({"prompt": "a", "completion": "b", "history": [["c", "d"]]}, "'history' needs a chat"),
        ({"prompt": "a", "completion": "b", "reasoning": "c"}, "'reasoning' needs a chat"),
        (reply_with() | {"weight": 0}, "'weight' is 0"),
        (reply_with() | {"images": ["a.png"]}, "'images' is not supported"),
        (reply_with() | {"tools": "add"}, "'tools' holds \"add\""),
        ({"messages": PLAIN, "system": "Other."}, "'system' differs"),
        (reply_with(weight=0.5), "message 2: its weight is 0.5"),
        (reply_with(weight=0), "has no assistant turn"),
        (reply_with(role="user", train=True), "message 2: .*only replies are trained"),
        (reply_with(thinking="a", reasoning="b"), "message 2: 'reasoning' differs"),
        (reply_with(content=[{"type": "image_url"}]), 'message 2: .* of type "image_url"'),
        (reply_with(tool_calls=[CALL | {"arguments": "{a"}]), "message 2: .*'arguments' is"),
        (reply_with(content="a b " * 5_000_000), "message 2 has 20,000,036 bytes"),
        (reply_with(tool_calls=[CALL | {"name": ""}]), "message 2: .*'name' is empty"),
        (ALPACA | {"history": ["Hi"]}, "'history' is"),
        (ALPACA | {"output": 4}, "'output' is 4"),
        ({"question": "a"}, "has no 'text'.*'conversations', or 'instruction' and 'output'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_place(record, expected, write):
    with pytest.raises(XtrainError, match=f"a.jsonl, line 2.*{expected}"):
        prepared(write("a.jsonl", "\n" + json_lines([record])))


# ---- Validation records are never trained on ----


def test_a_validation_record_is_left_out_whichever_file_or_shape_holds_it(write):
    write("set/train.jsonl", json_lines([reply_with(content="kitten")]))
    write("set/valid.jsonl", json_lines([{"messages": PLAIN}]))
    copies = [{"conversations": SHAREGPT}, reply_with(content="puppy"), ALPACA | EARLIER]
    corpus = load(write("set/all.jsonl", json_lines(copies)).parent, 256)
    targets = corpus.train.windows(256)[1]
    assert corpus.tokenizer.decode(targets[targets >= 0]) == f"puppy{END}kitten{END}"
    assert corpus.notes == ("left out, as copies of validation records: 2",)


def test_copies_of_the_last_records_and_of_documents_are_left_out(write, tmp_path):
    pairs = [("a", "1"), ("c", "3"), ("c3", ""), ("c", "3")]
    corpus = load(write_pairs(tmp_path / "a.jsonl", pairs), val_fraction=0.25)
    assert corpus.tokenizer.decode(corpus.train.read(0, 99)) == f"a1{END}c3{END}"
    long = "held out " * 10_000  # a plain file of this size comes in several parts
    documents = write("b.jsonl", json_lines([{"text": long}, {"text": "trained on"}]))
    assert text_of(load(documents, val_path=write("c.txt", long))) == "trained on"


def test_a_copy_of_the_document_that_is_cut_is_left_out(write):
    text = "0123456789" * 4 + "abcdefghij"
    write("set/a.txt", text)
    corpus = load(write("set/b.txt", text).parent)
    assert (text_of(corpus), text_of(corpus, "val")) == (text[:40], text[40:])


def test_copies_alone_are_never_both_trained_and_validated_on(tmp_path):
    pairs = [("a", "1"), ("b", "2")]
    val = write_pairs(tmp_path / "b.jsonl", pairs[::-1])
    with pytest.raises(XtrainError, match="every record of .* is also a validation record"):
        load(write_pairs(tmp_path / "a.jsonl", pairs), val_path=val)
    repeats = load(write_pairs(tmp_path / "c.jsonl", pairs * 10))
    assert repeats.val is None and len(repeats.train.index) == 20
    assert "no validation split" in repeats.notes[0]
