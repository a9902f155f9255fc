"""Some files as one stream of records, with advice when one of them cannot be read."""

import codecs
import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from xtrain.data import formats
from xtrain.data.formats import BINARY, PLAIN, Fields, Undecodable
from xtrain.data.records import Passage, Record, Shape, shape_of
from xtrain.data.selection import named
from xtrain.data.sources import root_of
from xtrain.errors import XtrainError

_CHAT_OR_TASK = re.compile(r'\ufeff?\s*\{.*"(messages|choices)"\s*:\s*\[')


@dataclass
class Reader:
    """A plain file is one document. Each line of JSON Lines, or row of a table, is one record."""

    files: list[Path]
    encoding: str
    text_field: str
    source: str = ""  # the folder or glob that the files came from
    other_files: Sequence[Path] = ()  # those of the other split, which share the encoding

    def records(self) -> Iterator[Record]:
        """All are of the kind `shape.kind`. Empty documents are skipped."""
        parse = self.shape.parse
        for path, file_format in self.file_formats.items():
            if file_format == PLAIN:
                yield from self._passages(path)
                continue
            try:
                for where, fields in formats.records(path, self.encoding, file_format):
                    record = parse(where, fields)
                    if not isinstance(record, Passage) or record.text:
                        yield record
            except XtrainError as error:
                raise self._with_advice(error, path) from None

    @cached_property
    def file_formats(self) -> dict[Path, str]:
        found = {f: formats.format_of(f, self.encoding, self.text_field) for f in self.files}
        if binary := [file for file in found if found[file] == BINARY]:
            raise XtrainError(
                f"not text, JSON Lines or CSV: {named(binary, 20)}. {self._how_to_skip(binary)}"
            )
        all_plain = set(found.values()) == {PLAIN}
        if self.text_field != "text" and all_plain and not any(map(formats.suffix_of, found)):
            raise XtrainError(
                f"data.text_field is set, but {self.files[0]} is not JSON Lines. "
                "If it is a table, save it under a name that ends in .csv or .tsv"
            )
        return found

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self._first_fields(), self.text_field)

    def describe(self) -> str:
        """Which files are read, and how."""
        clauses = []
        for file_format in dict.fromkeys(self.file_formats.values()):
            clause = f"{named(self._files_in(file_format))} as {file_format}"
            if file_format != PLAIN:
                clause += f", {self.shape.description}"
            clauses.append(clause)
        return "; ".join(clauses)

    def misnamed(self) -> list[str]:
        """A note, if there is a file such as Notepad's talks.jsonl.txt."""
        files = [
            file
            for file in self._files_in(PLAIN)
            if _CHAT_OR_TASK.match(formats.head_of(file).decode(self.encoding, "ignore"))
        ]
        if not files:
            return []
        return [f"read as plain text: {named(files)}. Conversations or a task need a .jsonl name"]

    def garbled(self) -> list[Path]:
        """The files that start as UTF-8 beyond ASCII, but are read as something else."""
        if codecs.lookup(self.encoding).name.startswith("utf-8"):
            return []
        return [file for file in self.files if formats.looks_like_utf8(file)]

    def _files_in(self, file_format: str) -> list[Path]:
        return [file for file in self.files if self.file_formats[file] == file_format]

    def _first_fields(self) -> Fields:
        for path, file_format in self.file_formats.items():
            if file_format == PLAIN:
                continue
            try:
                for _, fields in formats.records(path, self.encoding, file_format):
                    return fields
            except XtrainError as error:
                raise self._with_advice(error, path) from None
        return {}

    def _passages(self, path: Path) -> Iterator[Passage]:
        try:
            for text in filter(None, formats.read(path, self.encoding)):
                if self.shape.kind is not Passage:
                    advice = self._how_to_skip(self._files_in(PLAIN))
                    raise XtrainError(
                        f"{path} is plain text among {self.shape.description}. {advice}"
                    )
                yield Passage(str(path), text)
        except Undecodable as error:
            raise self._encoding_advice(error) from None

    def _with_advice(self, error: XtrainError, path: Path) -> XtrainError:
        if isinstance(error, Undecodable):
            return self._encoding_advice(error)
        alike = self._files_in(self.file_formats[path])
        if alike == self.files:
            return error
        return XtrainError(f"{error}. {self._how_to_skip(alike)}")

    def _how_to_skip(self, unwanted: list[Path]) -> str:
        """Advice on how to read the other files alone."""
        suffixes = {file.suffix for file in set(self.files) - set(unwanted)}
        if not suffixes:
            return "Convert to one of those; data/README.md shows how for Parquet"
        suffix_tells = suffixes.isdisjoint(["", *(file.suffix for file in unwanted)])
        if not (self.source and suffix_tells):
            return "Move such files out of the folder"
        choices = ",".join(sorted(suffix[1:] for suffix in suffixes))
        name = f"*.{{{choices}}}" if len(suffixes) > 1 else f"*.{choices}"
        root = root_of(self.source)
        folder = Path(glob.escape(str(root)))
        if any(file.parent != root for file in self.files):
            folder /= "**"
        return f'To leave such files out, name the others as "{folder / name}"'

    def _encoding_advice(self, error: Undecodable) -> XtrainError:
        """Another data.encoding is the remedy only if no file is right as it is."""
        files = [*self.files, *self.other_files]
        wrong = [file for file in files if not formats.decodes(file, self.encoding)]
        if len(wrong) == len(files):
            return XtrainError(str(error))
        return XtrainError(
            f"not {self.encoding} text, as the other files are: {named(wrong, 20)}. Convert each "
            f"to {self.encoding}: open {wrong[0]} in an editor, and choose that under Save As"
        )
