"""What one file is, and the characters or the fields in it."""

import codecs
import csv
import gzip
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from xtrain.errors import XtrainError

Fields = dict[str, Any]  # a JSON object, or a table's row by its column names

PLAIN = "plain text"
JSON_LINES = "JSON Lines"
JSON = "JSON"  # an array of objects, or indented objects one after another
PARQUET = "Parquet"
CSV = "CSV"
TSV = "TSV"
BINARY = "binary"
SUFFIXES = {
    ".jsonl": JSON_LINES,
    ".ndjson": JSON_LINES,
    ".jsonlines": JSON_LINES,
    ".json": JSON_LINES,
    ".parquet": PARQUET,
    ".csv": CSV,
    ".tsv": TSV,
    ".bin": BINARY,
}
MAX_LINE = 1 << 26  # characters in one record; plain text has no such limit
_BLOCK = 1 << 16
_BYTE_ORDER_MARK = "\ufeff"
_PARQUET_ROWS = 256  # read at a time
_PARQUET_SIGNATURE = b"PAR1"
# How PDF, RTF, zip, JPEG, PNG and GIF files start.
_BINARY_SIGNATURE = re.compile(rb"%PDF-|\{\\rtf|PK\x03\x04|\xff\xd8\xff|\x89PNG|GIF8[79]a")
_JSON_OPENING = re.compile(r'\ufeff?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# An array opens, or an object that goes on after its first line.
_NOT_A_LINE_OF_JSON = re.compile(r"\ufeff?\s*(\[|\{([^\r\n]*[^}\s])?[ \t]*[\r\n])")
_BETWEEN_OBJECTS = re.compile(r"[\s\ufeff,\[\]]*")
_RECORD_FIELDS = {"text", "prompt", "messages", "conversations", "conversation", "instruction"}


class Undecodable(XtrainError):
    """`cause` is the message without its advice, for a file that data.encoding does not govern."""

    def __init__(self, cause: str) -> None:
        advice = 'Set data.encoding to the one it was saved in, such as "cp1252" or "utf-16"'
        super().__init__(f"{cause}. {advice}")
        self.cause = cause


def uncompressed_name(name: str) -> str:
    """In lower case, and without the suffix of a compression."""
    return re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name.lower())


def suffix_of(path: Path) -> str:
    return Path(uncompressed_name(path.name)).suffix


def head_of(path: Path) -> bytes:
    with _opened(path, "rb") as file:
        return file.read(_BLOCK)


def format_of(path: Path, encoding: str, text_field: str) -> str:
    """The suffix says, except that Parquet, a binary file and JSON are known by how they start."""
    head = head_of(path)
    suffix = suffix_of(path)
    if head.startswith(_PARQUET_SIGNATURE):
        return PARQUET
    if _is_binary(head, encoding):
        return BINARY
    start = head.decode(encoding, "ignore")
    json_format = JSON if _NOT_A_LINE_OF_JSON.match(start) else JSON_LINES
    if suffix in SUFFIXES:
        return json_format if SUFFIXES[suffix] == JSON_LINES else SUFFIXES[suffix]
    if not _JSON_OPENING.match(start):
        return PLAIN
    # A .txt may hold JSON that is itself to be learnt, so it must show one of our fields too.
    if suffix == ".txt" and not re.search(rf'"({re.escape(text_field)}|completion)"\s*:', start):
        return PLAIN
    return json_format


def _is_binary(head: bytes, encoding: str) -> bool:
    if _BINARY_SIGNATURE.match(head):
        return True
    # Runs of zero bytes are usual in UTF-16 and UTF-32, and in no other text.
    wide_encoding = len("aa".encode(encoding)) > 5
    wide_mark = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF32_BE))
    return b"\0\0\0" in head and not (wide_encoding or wide_mark)


def looks_like_utf8(path: Path) -> bool:
    """Whether the file starts with valid UTF-8 that goes beyond ASCII."""
    try:
        start, _ = codecs.utf_8_decode(head_of(path))  # allows half a character at the end
    except UnicodeError:
        return False
    return not start.isascii()


def decodes(path: Path, encoding: str) -> bool:
    if head_of(path).startswith(_PARQUET_SIGNATURE):  # its text is always UTF-8
        return True
    try:
        for _ in read(path, encoding):
            pass
    except Undecodable:
        return False
    return True


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """A whole file, read as a corpus is: no byte order mark, and every line end a newline."""
    return "".join(read(Path(path), encoding))


def read(path: Path, encoding: str, lines: bool = False) -> Iterator[str]:
    """The file's text, a block or a line at a time."""
    try:
        with _opened(path, "rt", encoding) as file:
            mark = _BYTE_ORDER_MARK
            while text := file.readline(MAX_LINE + 1) if lines else file.read(_BLOCK):
                if "\0" in text:  # UTF-16 without its mark is valid UTF-8, full of these
                    raise UnicodeError("it holds a NUL character")
                yield text.removeprefix(mark)
                mark = ""
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise Undecodable(f"{path} is not {encoding} text ({reason})") from None


@contextmanager
def _opened(path: Path, mode: str, encoding: str | None = None) -> Iterator[IO]:
    damaged: type[Exception] = OSError
    try:
        with open(path, "rb") as file:
            opener, damaged = _decompressor(file.read(8))
        with opener(path, mode, encoding=encoding) as opened:
            yield opened
    except (OSError, EOFError, LookupError, damaged) as error:
        reason = getattr(error, "strerror", None) or error
        raise XtrainError(f"cannot read {path}: {reason}") from None


def _decompressor(start: bytes) -> tuple[Callable[..., Any], type[Exception]]:
    """What opens a file that starts so, and the error that it raises for a damaged one."""
    if start.startswith(b"\x1f\x8b"):
        return gzip.open, zlib.error
    if re.match(rb"BZh\d(1AY|\x17rE)", start):
        import bz2  # Python can be built without these, so each is imported only when it is needed

        return bz2.open, OSError
    if start.startswith(b"\xfd7zXZ"):
        import lzma

        return lzma.open, lzma.LZMAError
    if re.match(rb"\(\xb5/\xfd|[P-_]\*M\x18", start):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        any_window = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long` needs
        return partial(zstd.open, options=any_window), zstd.ZstdError
    return open, OSError


def records(path: Path, encoding: str, file_format: str) -> Iterator[tuple[str, Fields]]:
    """For each record: the words that say where it is, and its fields."""
    if file_format == PARQUET:
        return _parquet_rows(path)
    if file_format == JSON:
        return _unwrapped(path, _json_objects(path, read(path, encoding)))
    lines = read(path, encoding, lines=True)
    if file_format == JSON_LINES:
        return _unwrapped(path, _json_lines(path, lines))
    return _table_rows(path, lines, file_format)


def _unwrapped(path: Path, found: Iterator[tuple[str, Fields]]) -> Iterator[tuple[str, Fields]]:
    """A file may be a single object, which is no record itself but lists them under "data"."""
    start = list(islice(found, 2))
    outer = start[0][1] if len(start) == 1 else {}
    listed = outer.get("data") if _RECORD_FIELDS.isdisjoint(outer) else None
    if isinstance(listed, list) and listed and all(isinstance(x, dict) for x in listed):
        start = [(f"{path}, record {number}", fields) for number, fields in enumerate(listed, 1)]
    yield from chain(start, found)


def _json_lines(path: Path, lines: Iterator[str]) -> Iterator[tuple[str, Fields]]:
    decoder = json.JSONDecoder(strict=False)  # json.loads would make one for every line
    for number, line in enumerate(lines, 1):
        where = f"{path}, line {number}"
        if len(line) > MAX_LINE:
            raise XtrainError(f"{where} is longer than the limit of {MAX_LINE:,} characters")
        line = line.lstrip(_BYTE_ORDER_MARK).strip()  # joined files keep their marks
        if not line:
            continue
        try:
            fields = decoder.decode(line)
            if not isinstance(fields, dict):
                raise ValueError("Not an object")
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", error)
            raise XtrainError(
                f"{where}: expected one JSON object a line. {problem}: {line[:60]!r}"
            ) from None
        yield where, fields


def _json_objects(path: Path, blocks: Iterator[str]) -> Iterator[tuple[str, Fields]]:
    """One object at a time, so that an array may be larger than memory.

    The parser is that of JSON Lines, so a record has the same values in both. ijson, the usual
    library for this, changes text that holds half a character, and says nothing.
    """
    decoder = json.JSONDecoder(strict=False)
    text = ""
    at = 0  # in `text`
    line = 1  # that `at` is on
    depth = 0  # of arrays
    number = 1
    has_more = True
    while has_more:
        # The text doubles while an object is incomplete, so that a long one takes linear time.
        more = "".join(islice(blocks, 1 + (len(text) - at) // _BLOCK))
        has_more = bool(more)
        text = text[at:] + more
        at = 0
        while True:
            gap = _BETWEEN_OBJECTS.match(text, at)[0]  # type: ignore[index]
            depth += gap.count("[") - gap.count("]")
            line += gap.count("\n")
            at += len(gap)
            if at == len(text):
                break
            where = f"{path}, record {number} (line {line})"
            if depth not in (0, 1) or text[at] != "{":
                found = "an array" if depth > 1 else repr(text[at : at + 60])
                raise XtrainError(f"{where}: expected a JSON object, and found {found}")
            try:
                fields, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                if has_more and len(text) - at <= MAX_LINE:
                    break
                raise _broken_object(where, error, text, at, has_more) from None
            yield where, fields
            line += text.count("\n", at, end)
            number += 1
            at = end
    if depth:
        raise XtrainError(f"{path}, line {line}: the file ends before its array does")


def _broken_object(where: str, error: Exception, text: str, at: int, is_cut: bool) -> XtrainError:
    at = getattr(error, "pos", at)
    problem = getattr(error, "msg", error)
    limit = f" of up to {MAX_LINE:,} characters" if is_cut else ""
    return XtrainError(f"{where}: expected a JSON object{limit}. {problem}: {text[at : at + 60]!r}")


def _parquet_rows(path: Path) -> Iterator[tuple[str, Fields]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise XtrainError(
            f"{path} is Parquet, which needs pyarrow. "
            'In xtrain\'s folder, run: pip install ".[parquet]"'
        ) from None
    number = 1
    with _opened(path, "rb") as file:
        try:
            # Without these options, a whole row group is held in memory.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            row_type = pyarrow.struct(table.schema_arrow)
            for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False):
                for row in batch.to_pylist():
                    yield f"{path}, row {number}", _as_in_json(row, row_type)
                    number += 1
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise XtrainError(f"cannot read {path} from row {number} on: {error}") from None


def _as_in_json(value: Any, arrow_type: Any) -> Any:
    """Parquet gives each object the fields of all the others, as nulls, and those are dropped."""
    if extension := getattr(arrow_type, "extension_name", ""):
        # `datasets` stores objects that are not all alike as the text of their JSON.
        return json.loads(value) if value and extension == "arrow.json" else value
    if isinstance(value, dict):
        present = (field for field in arrow_type if value[field.name] is not None)
        return {field.name: _as_in_json(value[field.name], field.type) for field in present}
    if isinstance(value, list) and hasattr(arrow_type, "item_type"):  # a map, as a list of pairs
        return {key: _as_in_json(item, arrow_type.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_in_json(item, arrow_type.value_type) for item in value]
    return value


def _table_rows(path: Path, lines: Iterator[str], file_format: str) -> Iterator[tuple[str, Fields]]:
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    delimiter = "," if file_format == CSV else "\t"
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = next(rows, [])
        names = [name.strip() for name in header]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise csv.Error(f"two columns are named {repeated[0]!r}")
        for row in rows:
            if len(row) != len(names):
                raise csv.Error(f"{len(row)} fields, under the header {str(names)[:200]}")
            if row != header:  # joined files keep their headers
                yield f"{path}, line {reader.line_num}", dict(zip(names, row, strict=True))
    except csv.Error as error:
        raise XtrainError(
            f"{path}, line {reader.line_num}: {error}. Expected {file_format}: a header, then "
            f"rows with {delimiter!r} between fields, and quotes around a field that holds one"
        ) from None
