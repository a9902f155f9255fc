"""What one file is, and the characters or the fields in it."""

import codecs
import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xtrain.errors import XtrainError

Fields = dict[str, Any]  # a JSON object, or a table's row by its column names

PLAIN = "plain text"
JSON_LINES = "JSON Lines"
CSV = "CSV"
TSV = "TSV"
BINARY = "binary"
SUFFIXES = {
    ".jsonl": JSON_LINES,
    ".ndjson": JSON_LINES,
    ".jsonlines": JSON_LINES,
    ".json": JSON_LINES,
    ".csv": CSV,
    ".tsv": TSV,
    ".bin": BINARY,
}
MAX_LINE = 1 << 26  # characters in one record; plain text has no such limit
_BLOCK = 1 << 16
_BYTE_ORDER_MARK = "\ufeff"
_GZIP_SIGNATURE = b"\x1f\x8b"
# How PDF, RTF, zip, Parquet, JPEG, PNG, GIF, bzip2, xz and zstd files start.
_BINARY_SIGNATURE = re.compile(
    rb"%PDF-|\{\\rtf|PK\x03\x04|PAR1|\xff\xd8\xff|\x89PNG|GIF8[79]a|BZh\d1AY|\xfd7zXZ|\(\xb5/\xfd"
)
_JSON_OPENING = re.compile(r'\ufeff?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class Undecodable(XtrainError):
    """`cause` is the message without its advice, for a file that data.encoding does not govern."""

    def __init__(self, cause: str) -> None:
        advice = 'Set data.encoding to the one it was saved in, such as "cp1252" or "utf-16"'
        super().__init__(f"{cause}. {advice}")
        self.cause = cause


def uncompressed_name(name: str) -> str:
    """In lower case, and without the suffix of a compression."""
    return name.lower().removesuffix(".gz")


def suffix_of(path: Path) -> str:
    return Path(uncompressed_name(path.name)).suffix


def head_of(path: Path) -> bytes:
    with _opened(path, "rb") as file:
        return file.read(_BLOCK)


def format_of(path: Path, encoding: str, text_field: str) -> str:
    """The suffix says, except that a binary file and JSON are known by how they start."""
    head = head_of(path)
    suffix = suffix_of(path)
    if _is_binary(head, encoding):
        return BINARY
    if suffix in SUFFIXES:
        return SUFFIXES[suffix]
    start = head.decode(encoding, "ignore")
    if not _JSON_OPENING.match(start):
        return PLAIN
    # A .txt may hold JSON that is itself to be learnt, so it must show one of our fields too.
    if suffix == ".txt" and not re.search(rf'"({re.escape(text_field)}|completion)"\s*:', start):
        return PLAIN
    return JSON_LINES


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
    try:
        with open(path, "rb") as file:
            opener = gzip.open if file.read(2) == _GZIP_SIGNATURE else open
        with opener(path, mode, encoding=encoding) as opened:
            yield opened  # type: ignore[misc]
    except (OSError, EOFError, zlib.error, LookupError) as error:
        reason = getattr(error, "strerror", None) or error
        raise XtrainError(f"cannot read {path}: {reason}") from None


def records(path: Path, encoding: str, file_format: str) -> Iterator[tuple[str, Fields]]:
    """For each record: the words that say where it is, and its fields."""
    lines = read(path, encoding, lines=True)
    if file_format == JSON_LINES:
        return _json_objects(path, lines)
    return _table_rows(path, lines, file_format)


def _json_objects(path: Path, lines: Iterator[str]) -> Iterator[tuple[str, Fields]]:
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
