"""Reading text files and JSON Lines, a piece at a time."""

import gzip
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from xtrain.errors import XtrainError

MAX_LINE = 1 << 26  # characters in one line of JSON Lines; plain text has no such limit
_PIECE = 1 << 16
_EXAMPLE = ("prompt", "completion")


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """A whole file, read as a corpus is: no byte order mark, and every line end a newline."""
    return "".join(_read(Path(path), encoding))


def _read(path: Path, encoding: str, lines: bool = False) -> Iterator[str]:
    try:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding=encoding) as file:
            mark = "\ufeff"
            while piece := file.readline(MAX_LINE + 1) if lines else file.read(_PIECE):
                if "\0" in piece:  # UTF-16 without its mark is valid UTF-8, full of these
                    raise UnicodeError("it holds a NUL character")
                yield piece.removeprefix(mark)
                mark = ""
    except UnicodeError as error:
        raise XtrainError(
            f"{path} is not {encoding} text ({getattr(error, 'reason', error)}). Set data.encoding "
            'to the one it was saved in, such as "cp1252" or "utf-16", or leave the file out'
        ) from None
    except (OSError, EOFError, zlib.error, LookupError) as error:
        reason = getattr(error, "strerror", None) or error
        raise XtrainError(f"cannot read {path}: {reason}") from None


@dataclass
class Survey:
    documents: int = 0
    characters: int = 0
    bytes: int = 0
    alphabet: set[str] = field(default_factory=set)


@dataclass
class Text:
    """The documents in some files. A plain file is one, and so is each line of JSON Lines."""

    files: list[Path]
    encoding: str
    text_field: str
    collect_alphabet: bool = False

    def pieces(self) -> Iterator[str | None]:
        """Text, with None after each document. A prompt and its completion are two documents."""
        for path in self.files:
            if self._is_json_lines(path):
                yield from self._json_pieces(path)
                continue
            empty = True
            for piece in filter(None, _read(path, self.encoding)):
                if self.has_examples:
                    raise XtrainError(f"{path} is plain text among prompts and completions")
                empty = False
                yield piece
            if not empty:
                yield None

    @cached_property
    def has_examples(self) -> bool:
        """Whether these are prompts and completions. The first record decides."""
        for path in filter(self._is_json_lines, self.files):
            for _, record in self._records(path):
                return self.text_field == "text" and all(key in record for key in _EXAMPLE)
        return False

    @cached_property
    def survey(self) -> Survey:
        """One quick pass, which also meets any bad file before the slow work starts."""
        survey = Survey()
        for piece in self.pieces():
            if piece is None:
                survey.documents += 1
                continue
            survey.characters += len(piece)
            survey.bytes += len(piece.encode())
            if self.collect_alphabet:
                survey.alphabet.update(piece)
        return survey

    @cached_property
    def _json_suffixes(self) -> tuple[str, ...]:
        # Data sets are often JSON Lines named .json. Among other files, a .json is just text.
        only_json = all(file.name.lower().endswith((".json", ".json.gz")) for file in self.files)
        return (".json",) if only_json else (".jsonl", ".ndjson", ".jsonlines")

    def _is_json_lines(self, path: Path) -> bool:
        return path.name.lower().removesuffix(".gz").endswith(self._json_suffixes)

    def _json_pieces(self, path: Path) -> Iterator[str | None]:
        for where, record in self._records(path):
            for key in _EXAMPLE if self.has_examples else (self.text_field,):
                text = _field(record, key, where)
                if text or self.has_examples:
                    yield text
                    yield None

    def _records(self, path: Path) -> Iterator[tuple[str, dict]]:
        for number, line in enumerate(_read(path, self.encoding, lines=True), 1):
            where = f"{path}, line {number}"
            if len(line) > MAX_LINE:
                raise XtrainError(f"{where} is longer than the limit of {MAX_LINE:,} characters")
            if not (line := line.lstrip("\ufeff").strip()):  # joined files keep their marks
                continue
            try:
                record = json.loads(line, strict=False)
                problem = "" if isinstance(record, dict) else "Not an object"
            except (ValueError, RecursionError) as error:
                problem = str(getattr(error, "msg", error))
            if problem:
                raise XtrainError(
                    f"{where}: expected one JSON object a line. {problem}: {line[:60]!r}"
                )
            yield where, record


def _field(record: dict, key: str, where: str) -> str:
    if key not in record:
        raise XtrainError(
            f"{where} has no {key!r}, only {str(list(record))[:200]}. Every line needs "
            "the field that data.text_field names, or every line 'prompt' and 'completion'"
        )
    if not isinstance(text := record[key], str):
        raise XtrainError(f"{where}: {key!r} is {json.dumps(text)[:40]}, expected a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise XtrainError(f"{where} holds half a character, {text[error.start]!a}") from None
    return text
