"""Tokenizers that add a space or a token, fall back on bytes, or lose text."""

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from tests.support.data import foreign_tokenizer, json_lines, load, tokens
from xtrain.data import Tokenizer, streaming
from xtrain.errors import XtrainError


@pytest.fixture(scope="module", params=["prepend", "first", "always", "byte level"])
def tokenizer(request):
    return foreign_tokenizer(request.param)


def theirs(tokenizer, text):
    return tokenizers.Tokenizer.from_str(tokenizer.to_json()).encode(text).ids


def pair(write, tokenizer, prompt, completion):
    path = write("a.jsonl", json_lines([{"prompt": prompt, "completion": completion}]))
    return load(path, 32, tokenizer, val_fraction=0).train


@pytest.mark.parametrize(
    ("prompt", "completion"), [("the pet:", " cat"), ("the ca", "t"), ("", "cat"), ("潮", "の")]
)
def test_a_pair_is_the_text_as_written(tokenizer, prompt, completion, write):
    split = pair(write, tokenizer, prompt, completion)
    ids = split.read(0, len(split)).tolist()
    assert ids == [*theirs(tokenizer, prompt + completion), tokenizer.end_of_text]
    inputs, targets = split.windows(32)
    assert tokenizer.count_bytes(targets, inputs) == len(completion.encode())
    asked = tokenizer.encode_prompt(prompt)
    assert asked.tolist() == ids[: len(asked)] == theirs(tokenizer, prompt)
    assert "".join(map(tokenizer.stream(asked).step, ids[len(asked) : -1])) == completion


def test_each_document_begins_once_as_the_library_has_it(tokenizer, write):
    path = write("a.jsonl", json_lines({"text": text} for text in ["a cat", "<s>tac"]))
    expected = [
        *theirs(tokenizer, "a cat"),
        tokenizer.end_of_text,
        *theirs(tokenizer, "<s>tac")[1:],
    ]
    assert tokens(load(path, 4, tokenizer, val_fraction=0).train) == expected


def test_bytes_are_counted_wherever_a_text_is_cut(tokenizer):
    text = "cat 潮の満ち引き cat cat"
    ids = tokenizer.encode_prompt(text)
    for cut in range(1, len(ids)):
        halves = ids[: cut + 1], ids[cut:]
        assert sum(tokenizer.count_bytes(x[1:], x[:-1]) for x in halves) == len(text.encode())


@pytest.mark.parametrize("prompt", ["潮の満ち引き", "a潮の満", "cat ", "\ufffd", "a<turn>"])
def test_streaming_after_any_prompt(tokenizer, prompt):
    text = "潮 cat\ufffd🧵"
    stream = tokenizer.stream(tokenizer.encode_prompt(prompt))
    assert "".join(map(stream.step, tokenizer.continuing.encode(text).tolist())) == text


def test_several_end_tokens_are_kept_and_none_is_doubled(write):
    tokenizer = foreign_tokenizer("prepend")
    usual, turn = tokenizer.end_of_text, tokenizer.vocab["<turn>"]
    assert tokens(pair(write, tokenizer, "a", "t</s>")).count(usual) == 1
    path = write("b.jsonl", json_lines([{"prompt": "a", "completion": "t<turn>"}]))
    assert tokens(load(path, 8, tokenizer, val_fraction=0).train)[-2:] == [turn, usual]
    tokenizer.end_tokens = (turn, usual)
    again = Tokenizer.from_json(tokenizer.to_json())
    assert (again.end_tokens, again.end_of_text) == ((turn, usual), turn)
    assert again.fingerprint == foreign_tokenizer("prepend").fingerprint
    assert theirs(again, "cat") == theirs(foreign_tokenizer("prepend"), "cat")
    assert tokens(load(path, 8, again, val_fraction=0).train)[-2:] == [again.vocab["t"], turn]
    path = write("c.jsonl", json_lines({"text": text} for text in ["cat</s>", "cat"]))
    assert tokens(load(path, 4, again, val_fraction=0).train).count(turn) == 0
    with pytest.raises(XtrainError, match="ids of the vocabulary"):
        Tokenizer.from_json(tokenizer.to_json().replace(f"[{turn}, {usual}]", "[9999]"))


LETTERS = {letter: index for index, letter in enumerate(["<unk>", *"tide "])}


@pytest.mark.parametrize(
    "model",
    [
        models.BPE(LETTERS, []),
        models.BPE(LETTERS, [], byte_fallback=True),
        models.BPE(LETTERS, [], unk_token="<unk>"),
        models.Unigram([(letter, -1.0) for letter in LETTERS], 0),
    ],
)
@pytest.mark.parametrize("lost", "П\n")
def test_a_character_that_would_be_lost_is_named(model, lost, write):
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(["<unk>"])
    tokenizer = Tokenizer.from_json(backend.to_str())
    assert tokenizer.encode("t<unk>").tolist() == [1, 0]
    with pytest.raises(XtrainError, match=f"{ord(lost):04X}.* not in the vocabulary"):
        load(write("a.txt", "tide " * 20 + lost), given=tokenizer)
    with pytest.raises(XtrainError, match="not in the vocabulary"):
        tokenizer.encode("t" + lost)


def test_whole_words_survive_chunks_and_a_change_is_noted(write, monkeypatch):
    backend = tokenizers.Tokenizer(models.WordLevel({"?": 0, "tide": 1, "turns": 2}, "?"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer = Tokenizer.from_json(backend.to_str())
    monkeypatch.setattr(streaming, "CHUNK", 2500)
    found = load(write("a.txt", "Tide turns " * 900), given=tokenizer, val_fraction=0)
    assert np.array_equal(tokens(found.train), [1, 2] * 900)
    assert found.notes == ("the tokenizer changes the text: 'Tide' becomes 'tide'",)
    with pytest.raises(XtrainError, match="'ebb' is not in the vocabulary"):
        tokenizer.encode("tide ebb")
