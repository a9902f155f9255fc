import json
import random

import numpy as np
import pytest
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support.data import prose
from xtrain.data import Tokenizer, streaming
from xtrain.errors import XtrainError

END = "<|endoftext|>"
RUNS = ["a" * 3000, "=" * 2777, " " * 2500, "1234567" * 400, "织" * 1500, "\n" * 1300, END * 99]
TEXT = prose(3000) + "".join(RUNS) + "".join(map(chr, range(1, 400)))


def foreign(model, trainer, **parts):
    backend = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(backend, name, part)
    backend.train_from_iterator([TEXT[i : i + 99] for i in range(0, len(TEXT), 99)], trainer)
    return Tokenizer.from_json(backend.to_str())


def make(kind):
    quiet = {"vocab_size": 600, "show_progress": False}
    if kind == "byte":
        return Tokenizer.from_bytes()
    if kind == "char":
        return Tokenizer.from_characters(TEXT, end_of_text=True)
    if kind == "bpe":
        return Tokenizer.train_bpe([TEXT], 400)
    if kind == "digit groups":
        split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+"), "isolated")
        steps = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        trainer = trainers.BpeTrainer(**quiet)
        return foreign(models.BPE(), trainer, pre_tokenizer=steps, decoder=decoders.ByteLevel())
    return foreign(  # like SentencePiece: no words, and a space put before the text
        models.BPE(),
        trainers.BpeTrainer(special_tokens=["</s>"], **quiet),
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        decoder=decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
        ),
    )


@pytest.fixture(scope="module", params=["byte", "char", "bpe", "digit groups", "leading space"])
def tokenizer(request):
    return make(request.param)


def test_ids_are_the_librarys_and_decode_to_the_text(tokenizer):
    ids = tokenizer.encode(TEXT)
    assert ids.dtype == np.int32
    assert ids.tolist() == tokenizers.Tokenizer.from_str(tokenizer.to_json()).encode(TEXT).ids
    assert tokenizer.decode(ids) == TEXT
    assert tokenizer.encode("").shape == (0,)


def test_json_round_trip(tokenizer, write):
    pretty = json.dumps(json.loads(tokenizer.to_json()), indent=2)
    again = Tokenizer.from_file(write("tokenizer.json", "\ufeff" + pretty).parent)
    assert (again.fingerprint, again.kind) == (tokenizer.fingerprint, tokenizer.kind)


def test_stream_never_shows_half_a_character(tokenizer):
    text = "the loom " + "".join(map(chr, range(160, 400))) + prose(200)
    ids = tokenizer.encode(text).tolist()
    stream = tokenizer.stream(after=ids[:1])
    shown = "".join(map(stream.step, ids[1:]))
    assert tokenizer.decode(ids[:1]) + shown == text
    assert stream.flush() == ""


def test_stream_flushes_a_broken_character():
    stream = Tokenizer.from_bytes().stream()
    assert [stream.step(97), stream.step(0xE7), stream.flush()] == ["a", "", "\ufffd"]


def test_count_bytes(tokenizer):
    text = "the " + prose(300)
    ids = [*tokenizer.encode(text), -1]
    ids += [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]
    assert tokenizer.count_bytes(ids) == len(text.encode())


@pytest.mark.parametrize("seed", range(3))
def test_chunk_edges_change_no_token(tokenizer, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(streaming, "CHUNK", 2500)
    parts = ["_-" * 3000, prose(1500, seed), "".join(rng.choices("thelom", k=9000)), *RUNS]
    rng.shuffle(parts)
    text = "".join(parts)
    cuts = [0, *sorted(rng.sample(range(len(text)), 30)), len(text)]
    parts = [text[a:b] for a, b in zip(cuts, cuts[1:], strict=False)]
    texts = [list(chunks) for chunks in streaming.encode_stream([(tokenizer, parts)])]
    assert len(texts) == 1
    assert len(texts[0]) > 10
    assert np.concatenate(texts[0]).tolist() == tokenizer.encode(text).tolist()


def test_bytes_are_their_own_ids_and_the_marker_is_a_token():
    tokenizer = Tokenizer.from_bytes()
    assert (tokenizer.kind, make("char").kind) == ("byte", "char")
    assert tokenizer.encode("é\n" + END).tolist() == [0xC3, 0xA9, 10, 256]


def test_bpe_is_deterministic():
    assert make("bpe").vocab_size == 400
    assert make("bpe").to_json() == make("bpe").to_json()


def test_unknown_character_is_named():
    with pytest.raises(XtrainError, match=r"'é' \(U\+00E9\)"):
        Tokenizer.from_characters("abc").encode("abé")


def test_half_a_character_is_refused(tokenizer):
    with pytest.raises(XtrainError, match="surrogate"):
        tokenizer.encode("a\udc80")


def test_stored_truncation_and_padding_are_ignored():
    backend = tokenizers.Tokenizer.from_str(make("bpe").to_json())
    backend.enable_truncation(4)
    backend.enable_padding(length=9999)
    assert Tokenizer.from_json(backend.to_str()).fingerprint == make("bpe").fingerprint


@pytest.mark.parametrize("vocab", [{}, {"a": 4_000_000_000}, {"a": -1}, "a"])
def test_bad_json_is_refused(vocab):
    spec = json.loads(Tokenizer.from_characters("a").to_json())
    spec["model"]["vocab"] = vocab
    with pytest.raises(XtrainError, match="tokenizer.json"):
        Tokenizer.from_json(json.dumps(spec))
