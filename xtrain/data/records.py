"""Some files as one stream of records, with advice when one of them cannot be read."""

import codecs
import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from xtrain.data import formats, messages
from xtrain.data.formats import BINARY, PLAIN, Fields, Undecodable
from xtrain.data.messages import Conversation, Messages, lacks, present, string
from xtrain.data.sources import named, root_of
from xtrain.errors import XtrainError

# The kinds of record. All the records of a split are of one kind.
DOCUMENTS = "documents"
PAIRS = "prompts and completions"
CONVERSATIONS = "conversations"

_CHAT_OR_TASK = re.compile(r'\ufeff?\s*\{.*"(messages|conversations|choices)"\s*:\s*\[')


class Record(NamedTuple):
    """A document may be larger than memory, so it comes as a run of records with one `where`."""

    where: str  # the words that locate it in an error message
    texts: tuple[str, ...]  # (text,), or (prompt, completion), or a conversation `as_text`
    conversation: Conversation = Conversation([])


@dataclass
class Reader:
    """A plain file is one document. Each line of JSON Lines, or row of a table, is one record."""

    files: list[Path]
    encoding: str
    text_field: str
    source: str = ""  # the folder or glob that the files came from
    other_files: Sequence[Path] = ()  # those of the other split, which share the encoding

    def records(self) -> Iterator[Record]:
        """Empty documents are skipped."""
        kind = self.kind
        for path, file_format in self.file_formats.items():
            with self._advice(path):
                if file_format == PLAIN:
                    for text in filter(None, formats.read(path, self.encoding)):
                        if kind != DOCUMENTS:
                            raise XtrainError(f"{path} is plain text among {kind}")
                        yield Record(str(path), (text,))
                else:
                    for where, fields in formats.records(path, self.encoding, file_format):
                        record = _parse(where, fields, kind, self.text_field)
                        if record.texts != ("",):
                            yield record

    @cached_property
    def file_formats(self) -> dict[Path, str]:
        found = {f: formats.format_of(f, self.encoding, self.text_field) for f in self.files}
        if binary := [file for file in found if found[file] == BINARY]:
            raise XtrainError(
                f"not text, JSON, CSV or Parquet: {named(binary, 20)}. {self._how_to_skip(binary)}"
            )
        all_plain = set(found.values()) == {PLAIN}
        if self.text_field != "text" and all_plain and not any(map(formats.suffix_of, found)):
            raise XtrainError(
                f"data.text_field is set, but {self.files[0]} is not JSON Lines. "
                "If it is a table, save it under a name that ends in .csv or .tsv"
            )
        return found

    @cached_property
    def kind(self) -> str:
        """The first record that has fields decides."""
        for path, file_format in self.file_formats.items():
            if file_format != PLAIN:
                with self._advice(path):
                    for _, fields in formats.records(path, self.encoding, file_format):
                        return _kind_of(present(fields), self.text_field)
        return DOCUMENTS

    def describe(self) -> str:
        """Which files are read, and how."""
        content = f"field {self.text_field!r}" if self.kind == DOCUMENTS else self.kind
        clauses = []
        for file_format in dict.fromkeys(self.file_formats.values()):
            clause = f"{named(self._files_in(file_format))} as {file_format}"
            clauses.append(clause if file_format == PLAIN else f"{clause}, {content}")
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

    @contextmanager
    def _advice(self, path: Path) -> Iterator[None]:
        """Add the remedy to an error in reading `path`. It depends on the other files."""
        try:
            yield
        except Undecodable as error:
            # Another data.encoding is the remedy only if no file is right as it is.
            files = [*self.files, *self.other_files]
            wrong = [file for file in files if not formats.decodes(file, self.encoding)]
            if len(wrong) == len(files):
                raise XtrainError(str(error)) from None
            raise XtrainError(
                f"not {self.encoding} text, as the other files are: {named(wrong, 20)}. Convert "
                f"each to {self.encoding}: open {wrong[0]} in an editor, and choose that under "
                "Save As"
            ) from None
        except XtrainError as error:
            alike = self._files_in(self.file_formats[path])
            if alike == self.files:
                raise
            raise XtrainError(f"{error}. {self._how_to_skip(alike)}") from None

    def _how_to_skip(self, unwanted: list[Path]) -> str:
        """Advice on how to read the other files alone."""
        suffixes = {file.suffix for file in set(self.files) - set(unwanted)}
        if not suffixes:
            return "Convert to one of those"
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


# ---- From the fields of a line to a record ----


def _kind_of(fields: Fields, text_field: str) -> str:
    """A text or a completion is read rather than a conversation, unless `text_field` names that."""
    if text_field == "text":
        if "prompt" in fields and "completion" in fields:
            return CONVERSATIONS if isinstance(fields["prompt"], list) else PAIRS
        if "text" not in fields and messages.shape_of(fields):
            return CONVERSATIONS
    names_messages = text_field in ("messages", "conversations", "conversation")
    if names_messages and messages.shape_of(fields) and not isinstance(fields.get(text_field), str):
        return CONVERSATIONS
    return DOCUMENTS


def _parse(where: str, fields: Fields, kind: str, text_field: str) -> Record:
    try:
        if kind == DOCUMENTS:
            return Record(where, (_text(fields, text_field),))
        given = present(fields)
        messages.refuse_other_meanings(given)
        if kind == CONVERSATIONS:
            conversation = messages.conversation_in(given)
            return Record(where, (as_text(conversation.messages),), conversation)
        for key in messages.NEED_A_TEMPLATE:
            if given.get(key):
                raise XtrainError(f"{key!r} needs a chat template: write the record as 'messages'")
        return Record(where, (_text(fields, "prompt"), _text(fields, "completion")))
    except (XtrainError, RecursionError) as error:
        raise messages.located(where, error) from None


def _text(fields: Fields, key: str) -> str:
    if key not in fields:
        messages.refuse_preferences(fields)
        raise XtrainError(
            f"it {lacks(fields, key)}. Every record needs the field that data.text_field names, "
            "or every record 'prompt' and 'completion', or every record a conversation: "
            "'messages', 'conversations', or 'instruction' and 'output'"
        )
    text = string(fields, key)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise XtrainError(f"it holds half a character, {text[error.start]!a}") from None
    return text


def as_text(turns: Messages) -> str:
    """As the built-in template writes them, less special tokens: a new tokenizer learns from it."""
    return "".join(f"{turn['role'].capitalize()}:\n{turn['content']}\n\n" for turn in turns)
