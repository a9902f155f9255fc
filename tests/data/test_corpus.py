import gzip
import hashlib
import http.server
import os
import subprocess
import sys
import threading
import tracemalloc

import pytest

from tests.support.data import json_lines, load, prose, text_of
from xtrain.data import Tokenizer, from_text, read_text, streaming
from xtrain.errors import XtrainError
from xtrain.files import replace_atomically

END = "<|endoftext|>"
TEXT = "Un café,\nune crème.\n\nVoilà: 3 €\n" * 20
SAVED = {
    "bom": (TEXT.encode("utf-8-sig"), "utf-8"),
    "crlf": (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
    "mixed": (TEXT.replace(",\n", ",\r").replace("€\n", "€\r\n").encode(), "utf-8"),
    "cp1252": (TEXT.encode("cp1252"), "cp1252"),
    "utf-16": (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
    "utf-16-le": (TEXT.encode("utf-16"), "utf-16-le"),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_as_saved(form, write):
    content, encoding = SAVED[form]
    path = write("saved [1].txt", content)
    assert read_text(path, encoding) == TEXT
    assert load(path, encoding=encoding).fingerprint == load(write("a.txt", TEXT)).fingerprint


@pytest.mark.parametrize(
    "content", [TEXT.encode("cp1252"), TEXT.encode("utf-16"), "plain".encode("utf-16-le")]
)
def test_other_encodings_are_refused(content, write):
    with pytest.raises(XtrainError, match=r"odd\.txt.*data\.encoding"):
        load(write("odd.txt", content))


@pytest.mark.parametrize("kind", ["byte", "char", "bpe"])
def test_validation_takes_the_tail(kind, write):
    text = prose(30_000)
    found = load(write("a.txt", text), tokenizer=kind, vocab_size=300, val_fraction=0.25)
    cut = len(text) * 3 // 4
    assert (text_of(found), text_of(found, "val")) == (text[:cut], text[cut:])
    assert found.tokenizer.vocab_size == {"byte": 257, "char": len(set(text)), "bpe": 300}[kind]


def test_bpe_learns_from_all_over_the_training_split_and_nothing_else(write, monkeypatch):
    monkeypatch.setattr(from_text, "BPE_SAMPLE_BYTES", 20_000)
    path = write("a.txt", " head" * 9000 + " body" * 9000 + " quiz" * 2000)
    tokenizer = load(path, tokenizer="bpe").tokenizer
    assert [len(tokenizer.encode(word)) for word in (" head", " body", " quiz")] == [1, 1, 5]
    assert sum(map(len, from_text.sample_evenly(["x" * 409_600], 0.25))) == 102_400


@pytest.mark.parametrize("kind", ["byte", "char"])
def test_folder_glob_and_json_lines_agree(kind, write, tmp_path):
    documents = ["first one\n", "sécond\u2028one", "third"]
    for name, text in zip(["a.txt", "b/c.txt", "d.txt"], documents, strict=True):
        write(f"texts/{name}", text)
    for litter in [".git/x", ".DS_Store", "Thumbs.db", "__pycache__/a.pyc"]:
        write(f"texts/{litter}", b"\0\xff")
    write("texts/b/empty.txt", "\ufeff")
    lines = json_lines({"body": text, "id": 1} for text in ["", *documents])
    sources = [
        tmp_path / "texts",
        tmp_path / "texts/**/*.txt",
        write("a.JSONL", "\ufeff" + lines.replace("\n", "\r\n\r\n")),
        write("a.json", lines.strip()),
        write("a.jsonl.gz", gzip.compress(lines.encode())),
    ]
    for source in sources:
        found = load(source, tokenizer=kind, val_fraction=0, text_field="body")
        assert text_of(found) == END.join(documents)
        assert found.tokenizer.count_bytes(found.train.windows(9)[1]) == 28 - 1
        assert found.val is None


def test_a_cut_between_documents_adds_no_separator(write):
    path = write("a.jsonl", json_lines({"text": letter * 10} for letter in "abcd"))
    found = load(path, val_fraction=0.5)
    assert text_of(found) == "a" * 10 + END + "b" * 10
    assert text_of(found, "val") == "c" * 10 + END + "d" * 10


def test_val_path(write):
    found = load(write("a.txt", "ab" * 9), val_path=write("b.txt", "cd" * 9), tokenizer="char")
    assert (text_of(found), text_of(found, "val")) == ("ab" * 9, "cd" * 9)


def test_builtin_corpus_ignores_the_encoding():
    found = load("builtin:python", encoding="utf-16", val_fraction=0)
    assert read_text(os.__file__).encode() in found.train.windows(1)[1].astype("u1").tobytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "0 tokens and needs at least 9"),
        ("a.txt", "abcdefghi", "training split .* 8 tokens and needs at least 9"),
        ("a.txt", "abcd" * 20, "validation split .* 8 tokens and needs at least 9.*val_fraction"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: expected one JSON object"),
        ("a.json", '["a"]', r"record 1 \(line 1\): expected a JSON object"),
        ("a.jsonl", '{"a":' + "[" * 100_000, "line 1: expected one JSON object"),
        ("a.jsonl", '{"story": "a"}', r"line 1 has no 'text', only \['story'\].*data.text_field"),
        ("a.jsonl", '{"text": null}', "line 1: 'text' is null"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1 holds half a character"),
        ("a.jsonl", '{"prompt": "a", "completion": "b"}\n{"text": "c"}', "line 2 has no 'prompt'"),
        ("a.jsonl", '{"prompt": "a", "completion": "b"}', "no completion to predict"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "cannot read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_corpus(name, content, message, write):
    with pytest.raises(XtrainError, match=message):
        load(write(name, content), tokenizer="char")


def test_bad_names(write, tmp_path, monkeypatch):
    with pytest.raises(XtrainError, match="data.path: found no file"):
        load(tmp_path / "nothing")
    with pytest.raises(XtrainError, match="data.tokenizer = 'bytes'"):
        load(write("a.txt", TEXT), tokenizer="bytes")
    monkeypatch.setenv("XTRAIN_CACHE", str(tmp_path / "a.txt"))
    with pytest.raises(XtrainError, match="XTRAIN_CACHE"):
        load(tmp_path / "a.txt")


def test_cache_is_reused_until_the_file_changes(write, monkeypatch):
    path = write("a.txt", TEXT)
    first = load(path, tokenizer="bpe")
    with monkeypatch.context() as patch:
        patch.delattr("xtrain.data.formats.read")
        assert load(path, tokenizer="bpe").fingerprint == first.fingerprint
        resumed = load(path, given=Tokenizer.from_json(first.tokenizer.to_json()))
        assert resumed.folder == first.folder
    before = path.stat()
    write("a.txt", TEXT.replace("Un", "Le"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(load(path, given=first.tokenizer)).startswith("Le")


def test_memory_does_not_grow_with_a_corpus_that_has_no_newline(write, monkeypatch):
    monkeypatch.setattr("xtrain.data.shards.SCAN_BYTES", 1 << 16)
    load(write("warm.txt", TEXT))
    peaks = []
    for size in (2 * streaming.BATCH, 20 * streaming.BATCH):
        path = write(f"{size}.txt", "a" * size)
        tracemalloc.start()
        assert len(load(path, val_fraction=0).train) == size
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


SCRIPT = """
import os, sys
from xtrain.config import DataConfig
from xtrain.data import prepare, shards
if sys.argv[2] == "die":
    shards.write_manifest = lambda *_: os._exit(9)
print(prepare(DataConfig(path=sys.argv[1], tokenizer="byte"), 8).fingerprint)
"""


def test_killed_and_then_racing_under_an_ascii_locale(write, cache):
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", SCRIPT, write("a.txt", TEXT * 999)]
    assert subprocess.run([*command, "die"], env=env).returncode == 9
    assert list(cache.glob("shards/*.partial"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([*command, "live"], env=env, **pipes) for _ in range(3)]
    outputs = {racer.communicate() for racer in racers}
    assert outputs == {(load(write("b.txt", TEXT * 999)).fingerprint + "\n", "")}
    assert not list(cache.glob("*/*.partial"))


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = server.replies.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_a_whole_download_is_kept(server, cache):
    body = json_lines([{"text": TEXT}]).encode()
    size, sha256 = len(body), hashlib.sha256(body).hexdigest()
    server.replies = [(404, b"", 0), (200, body[:99], size), (200, b"x", 1), (200, body, size)]
    url = f"http://127.0.0.1:{server.server_port}/a%20b.jsonl?download=true"
    for message, expected in [("404", ""), ("cannot download", ""), ("data.sha256", sha256)]:
        with pytest.raises(XtrainError, match=message):
            load(url, sha256=expected)
        assert not list(cache.glob("downloads/*/*"))
    for _ in range(2):  # the server has no reply left for a second request
        assert text_of(load(url, sha256=sha256.upper(), val_fraction=0)) == TEXT


def test_replace_atomically(write):
    path = write("folder/a.txt", "old")
    with pytest.raises(OSError, match="full"), replace_atomically(path) as temporary:
        temporary.write_text("half")
        raise OSError("full")
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]
    with replace_atomically(path) as temporary:
        temporary.write_text("new")
    assert [file.read_text() for file in path.parent.iterdir()] == ["new"]
