"""Which files are read, as what, and what the corpus says of it."""

import glob
import gzip
import os
import random
import re
import string

import pytest

from tests.support.data import json_lines, load, prose, text_of
from xtrain.data import Tokenizer, from_text
from xtrain.errors import XtrainError

END = "<|endoftext|>"
A, B, C = "a" * 20, "b" * 20, "c" * 20
RECORDS = json_lines({"text": text} for text in (A, B))


def both(found):
    return text_of(found), text_of(found, "val")


@pytest.mark.parametrize("source", ["", "*.txt"])
@pytest.mark.parametrize("val", ["n/b.txt", "n/../n/b.txt", "copy.txt", "hard.txt"])
def test_validation_files_are_not_trained_on(source, val, write, tmp_path):
    write("n/a.txt", A), write("copy.txt", B)
    os.link(write("n/b.txt", B), tmp_path / "hard.txt")
    found = load(tmp_path / "n" / source, val_path=tmp_path / val)
    assert both(found) == (A, B)
    assert re.fullmatch("left out, as .*validation files.*: b.txt", *found.notes)


@pytest.mark.parametrize("name", ["n/a.txt", "n/a.bin"])
def test_holding_out_everything_is_refused(name, write):
    path = write(name, "a\0" * 20 if name.endswith("bin") else A)
    for val in (path, path.parent / "*"):
        with pytest.raises(XtrainError, match="holds out all of data.path"):
            load(path, val_path=val)


@pytest.mark.parametrize(
    "names",
    [
        "train.txt val.txt test.txt",
        "wiki.train.raw wiki.valid.raw wiki.test.raw",
        "en.train en.dev en.test",
        "Train/x.txt Validation/y.txt Test/z.txt",
        "train-000-of-002.txt validation-000-of-001.txt test-000-of-001.txt",
        "input.txt val.txt test.txt",
    ],
)
def test_files_named_for_their_split(names, write, tmp_path):
    for name, text in zip([*names.split(), "README.md"], (A, B, C, "about"), strict=True):
        write(f"set [1]/{name}", text)
    folder = tmp_path / "set [1]"
    for source in (folder, glob.escape(str(folder)) + "/**"):
        assert both(load(source)) == both(load(source, val_path=source)) == (A, B)
    assert "data.val_fraction" in load(folder).unused
    assert text_of(load(folder, val_fraction=0)) == A
    assert text_of(load(folder, val_path=write("other.txt", "d" * 20))) == A


def test_notes_about_trains_and_tests_are_all_read(write):
    write("n/blood test.txt", A)
    assert text_of(load(write("n/train trip.txt", B).parent, val_fraction=0)) == A + END + B


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*"])
def test_each_text_is_read_once(pattern, write):
    path = write("n/a.txt", A)
    for name in ["a.txt~", "a.txt.bak", "a.ORIG", "#a.txt#", "~$a.txt", "x.old/a.txt"]:
        write(f"n/{name}", B)
    write("n/run/config.toml", C), write("n/run/metrics.jsonl", C)
    os.link(path, path.with_name("hard.txt"))
    path.with_name("0.txt").symlink_to(path)
    for name, target in [("loop", "."), ("again", "."), ("up", "..")]:
        path.with_name(name).symlink_to(target)
    found = load(path.parent / pattern, val_fraction=0)
    assert text_of(found) == A
    assert found.sources == ("train on a.txt as plain text", "validate on nothing")
    assert text_of(load(path.parent / "*.bak", val_fraction=0)) == B


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("train.json", RECORDS, "JSON Lines"),
        ("a.json.gz", gzip.compress(RECORDS.encode()), "JSON Lines"),
        ("rows", RECORDS, "JSON Lines"),
        ("rows", gzip.compress(RECORDS.encode()), "JSON Lines"),
        ("rows.txt", "\ufeff\n" + RECORDS, "JSON Lines"),
        ("a.CSV", f'\ufeffid, text\r\n"1,\n2",{A}\r\n,\r\n3,"{B}"', "CSV"),
        ("a.tsv", f"text\tid\n{A}\t1,2\ntext\tid\n{B}\t3\n", "TSV"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_records_are_read_as_records(name, content, kind, write):
    path = write(f"n/{name}", content)
    assert text_of(load(path, val_fraction=0)) == A + END + B
    write("n/z.md", C)
    found = load(path.parent, val_fraction=0)
    assert text_of(found) == END.join([A, B, C])
    assert found.sources[0] == f"train on {name} as {kind}, field 'text'; z.md as plain text"


def test_pairs_in_a_table_beside_its_licence(write):
    write("n/LICENSE", C)
    found = load(write("n/a.csv", 'prompt,completion\nab," c,\nd"\n').parent, val_fraction=0)
    assert found.tokenizer.decode(found.train.windows(8)[0][0, :7]) == "ab c,\nd"
    assert found.notes == ("left out, as no part of the data set: LICENSE",)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n {"text": "a"}\n', "ends before its array"),
        ("rows", '[{"text": "a"}, 1]', "expected a JSON object"),
        ("rows", '{"story": "a"}', "no 'text'"),
        ("a.csv", "id;text\n1;a", r"no 'text', only \['id;text'\]"),
        ("a.csv", "text\na, b", "line 2: 2 fields"),
        ("a.csv", 'text\n"a\nb', "unexpected end"),
        ("a.csv", "text,text\na,b", "two columns"),
    ],
)
def test_syntax_is_never_taken_for_prose(name, content, message, write):
    write("n/z.md", C)
    with pytest.raises(XtrainError, match=rf"{message}.*\*\.md"):
        load(write(f"n/{name}", content).parent)


def test_a_table_with_no_suffix_is_refused_and_json_can_be_learnt(write):
    with pytest.raises(XtrainError, match=r"\.csv"):
        load(write("rows", "id,body\n1,a"), text_field="body")
    assert text_of(load(write("a.txt", '{"size": 12}'), val_fraction=0)) == '{"size": 12}'


def test_what_shards_hide_is_said(write):
    write("n/a.txt", A), write("n/test.bin", b"c\0" * 20)
    folder = write("n/train.bin", b"b\0" * 20).parent
    found = load(folder, val_fraction=0)
    assert found.notes == ("not read, since the folder holds token shards: a.txt, test.bin",)
    assert text_of(found) == text_of(load(folder / "*.bin", val_fraction=0)) == B


def test_files_in_another_encoding_are_to_be_converted(write):
    good = write("n/a.txt", "é" * 20)
    odd = [write("n/b.txt", "é".encode("cp1252")), write("n/c.txt", "é".encode("utf-16"))]
    with pytest.raises(XtrainError, match=r"b\.txt, c\.txt\. Convert") as refusal:
        load(good.parent)
    assert "data.encoding" not in str(refusal.value)
    with pytest.raises(XtrainError, match="Convert"):
        load(good, val_path=odd[0])
    assert "garbles their UTF-8: a.txt" in load(good, encoding="cp1252", val_fraction=0).notes[0]


def test_binary_files_are_named_together_with_a_glob_that_works(write, tmp_path):
    write("n [1]/a.txt", A), write("n [1]/deep/b.md", B)
    binary = {"c.pdf": b"%PDF-1.4\n", "d.jpg": b"\xff\xd8\xff\xe0", "e.png": b"\x89PNG"}
    for name, content in (binary | {"f.zip": b"PK\3\4", "g.db": b"x\0\0\0", "h.bin": b"x"}).items():
        write(f"n [1]/{name}", content)
    with pytest.raises(XtrainError, match="c.pdf, d.jpg, e.png, f.zip, g.db, h.bin") as refusal:
        load(tmp_path / "n [1]")
    assert text_of(load(str(refusal.value).split('"')[1], val_fraction=0)) == A + END + B


def test_keys_with_no_effect_are_named(write):
    path = write("a.txt", prose(300))
    assert set(load(path, tokenizer="bpe").unused) == {"data.sha256", "data.text_field"}
    assert {"data.tokenizer", "data.vocab_size"} < set(
        load(path, given=Tokenizer.from_bytes()).unused
    )
    assert "data.encoding" in load(load(path).folder).unused
    assert "data.text_field" not in load(write("a.jsonl", RECORDS), val_fraction=0).unused


def test_another_way_of_reading_finds_nothing_in_the_cache(write, monkeypatch):
    path = write("a.txt", A * 9)
    first = load(path)
    monkeypatch.setattr(from_text, "READING", from_text.READING + 1)
    assert load(path).folder != first.folder


def test_bpe_is_given_few_different_words_from_all_over(monkeypatch):
    monkeypatch.setattr(from_text, "BPE_WORD_BYTES", 5000)
    rng = random.Random(0)
    passages = ["".join(rng.choices(string.ascii_letters, k=100)) for _ in range(1000)]
    places = [passages.index(passage) for passage in from_text.limit_different_words(passages)]
    assert len(places) == 50 and min(places) < 100 and max(places) > 900
    passages = [prose(50, seed) for seed in range(1000)]
    assert sorted(from_text.limit_different_words(passages)) == sorted(passages)


def test_conversations_that_are_named_as_plain_text_get_a_note(write):
    line = '{"id": 1, "messages": [{"role": "assistant", "content": "Hello"}]}\n'
    found = load(write("talks.jsonl.txt", "\ufeff" + line), val_fraction=0)
    assert text_of(found) == line and "read as plain text: talks.jsonl.txt" in found.notes[0]
