"""One set of records gives the same shards in every container, and a broken one is located."""

import bz2
import gzip
import io
import json
import lzma
import sys
import tracemalloc
from pathlib import Path

import pytest

from tests.support.data import json_lines, load, prose
from tests.support.tasks import Bigram, questions
from xtrain.data import Tokenizer, formats
from xtrain.errors import XtrainError
from xtrain.evaluate import evaluate
from xtrain.tasks import read_task

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def parquet(records, schema=None):
    pyarrow = pytest.importorskip("pyarrow")
    file = io.BytesIO()
    table = pyarrow.Table.from_pylist(records, schema)
    pytest.importorskip("pyarrow.parquet").write_table(table, file, row_group_size=7)
    return file.getvalue()


COMPRESSIONS = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}
CONTAINERS = {
    "array.json": json.dumps,
    "indented.json": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "objects.jsonl": lambda records: "\r\n".join(json.dumps(x, indent=1) for x in records),
    "wrapped.json": lambda records: json.dumps({"version": "1", "data": records}),
    "rows.parquet": parquet,
}
TEXTS = [prose(12, seed) + ' "}], [{' for seed in range(20)]
KINDS = {
    "documents": [{"text": text, "score": float("nan")} for text in TEXTS],
    "pairs": [{"prompt": text, "completion": text[::-1]} for text in TEXTS],
    "conversations": [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}]}
        for text in TEXTS
    ],
}


def fields_in(path):
    file_format = formats.format_of(path, "utf-8", "text")
    return (fields for _, fields in formats.records(path, "utf-8", file_format))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_shards(name, kind, write):
    expected = load(write("lines.jsonl", json_lines(KINDS[kind])))
    assert load(write(name, CONTAINERS[name](KINDS[kind]))).fingerprint == expected.fingerprint


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_compressed_files_are_read_whole_or_refused(suffix, write):
    compress = COMPRESSIONS[suffix].compress
    table = b"text\n" + b"".join(b"row %d\n" % number for number in range(200))
    joined = compress(table[:500]) + compress(b"") + compress(table[500:])
    expected = load(write("a.csv", table)).fingerprint
    assert load(write(f"a.csv.{suffix}", joined)).fingerprint == expected
    for damaged in (joined[:-9], joined[:20] + bytes(20) + joined[40:]):
        with pytest.raises(XtrainError, match=rf"cannot read .*b\.csv\.{suffix}"):
            load(write(f"b.csv.{suffix}", damaged))


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_text_and_a_task_score_the_same_in_every_container(name, write):
    model, tokenizer = Bigram(257).eval(), Tokenizer.from_bytes()
    for records in (KINDS["documents"][:3], questions(4)):
        paths = write("lines.jsonl", json_lines(records)), write(name, CONTAINERS[name](records))
        expected, found = (evaluate(model, tokenizer, path, context=200) for path in paths)
        assert found == expected


def test_an_array_is_streamed_wherever_its_blocks_end(write):
    records = [{"text": "é\\" * (number % 999), "more": [None, 1.5]} for number in range(3000)]
    records[7]["text"] *= 9000  # several blocks
    path = write("a.json", json.dumps(records, indent=1))
    tracemalloc.start()
    assert all(found == record for found, record in zip(fields_in(path), records, strict=True))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n\n{"text" "b"}]', r"record 2 \(line 4\): .*Expecting ':'.*\"b\""),
        ('{\n"text": "a"\n}\n{\n"text": "b', r"record 2 \(line 4\): .*Unterminated"),
        ('[{"text": "a"}, {"story": "b"}]', r"record 2 \(line 1\) has no 'text'"),
        ('[{"text": "a\\ud83d b"}]', "record 1 .* half a character"),
        ('{\n"data": [{"text": "a"}, {"story": "b"}]}', "a.json, record 2 has no 'text'"),
        ('[[{"text": "a"}]]', "record 1 .* found an array"),
        ('[{"text": "a"},\n', "line 2: the file ends before its array does"),
        (b"PAR1 and nothing more", "from row 1 on"),
    ],
)
def test_a_broken_record_is_located(content, message, write):
    with pytest.raises(XtrainError, match=message):
        load(write("a.json", content))


@pytest.mark.parametrize("records", [[{"text": "a", "data": [{}]}], [{"data": [{}]}] * 2])
def test_a_record_with_a_data_field_is_no_wrapper(records, write):
    assert list(fields_in(write("a.json", json_lines(records)))) == records


def test_a_task_with_a_value_that_json_lacks_is_refused(write):
    path = write("a.parquet", parquet([{"prompt": b"a", "choices": ["b", "c"], "answer": 0}]))
    with pytest.raises(XtrainError, match="row 1: 'prompt' is .*, expected a string"):
        read_task([Path(path)], Tokenizer.from_bytes(), context=8)


def test_parquet_gives_the_objects_that_were_stored(write):
    pyarrow = pytest.importorskip("pyarrow")
    records = [{"calls": [{"x": 1}, {"y": {"z": "a"}}]}, {"calls": []}]
    assert list(fields_in(write("a.parquet", parquet(records)))) == records
    schema = pyarrow.schema({"a": pyarrow.json_(), "b": pyarrow.map_("string", "int64")})
    stored = parquet([{"a": '{"x": null}', "b": {"y": 2}}], schema)
    assert list(fields_in(write("b.parquet", stored))) == [{"a": {"x": None}, "b": {"y": 2}}]
    with pytest.raises(XtrainError, match="c.parquet, row 9.* 'text'"):
        load(write("c.parquet", parquet([{"text": "a"}] * 8 + [{"text": None}])))


def test_parquet_names_its_extra(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(XtrainError, match=r"\.\[parquet\]"):
        load(write("a.parquet", b"PAR1"))
