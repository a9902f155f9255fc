"""From text files to a tokenizer and shards. Each is made once, and then found in the cache.

Text is split before it is tokenized, so that every tokenizer is judged on the same text.
"""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xtrain.config import DataConfig
from xtrain.data import shards
from xtrain.data.cache import cached, identify
from xtrain.data.formats import PLAIN
from xtrain.data.messages import ROLES
from xtrain.data.records import CONVERSATIONS, DOCUMENTS, PAIRS, Reader, Record, as_text
from xtrain.data.sources import BUILTIN, Selection, describe_splits, named
from xtrain.data.splits import random_uint64, too_short, training_size
from xtrain.data.template import BUILT_IN
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError

READING = 3  # raise it when the same files would give other tokens: the cache then starts afresh
BPE_SAMPLE_BYTES = 8 << 20
BPE_WORD_BYTES = 1 << 20  # of different words. The trainer needs a hundred bytes for each
_ONLY_REPEATS = "only repeats"
_EXCERPT = 4096  # characters
_WORD = re.compile(r"[^\W\d_]+|\d+|\s+|(?:[^\w\s]|_)+")  # letters, digits, spaces or punctuation


@dataclass
class Survey:
    """What one quick read finds. It also meets any bad file before the slow work starts."""

    documents: int = 0  # or examples
    characters: int = 0
    bytes: int = 0
    alphabet: set[str] = field(default_factory=set)


class TextSplits:
    """The validation split is `val`'s files, or else the last `val_fraction` of `train`'s.

    No copy of a validation record is trained on, nor of one that `also_held_out` validates on.
    """

    def __init__(self, data: DataConfig, train: Selection, val: Selection, context: int) -> None:
        self.data = data
        self.context = context
        self.train = _reader(data, train, val)
        self.val = _reader(data, val, train)
        self._asked_fraction = 0.0 if val.files else data.val_fraction
        self.also_held_out: list[TextSplits] = []  # the other corpora of a mixture
        files = identify(train.files), identify(val.files)
        self.files_key = (READING, *files, data.encoding, data.text_field, self._asked_fraction)

    @property
    def val_fraction(self) -> float:
        """A corpus that only repeats a few records has none to spare."""
        return 0.0 if _ONLY_REPEATS in self._facts else self._asked_fraction

    @property
    def names(self) -> list[str]:
        return ["train", "val"] if self.val.files or self.val_fraction else ["train"]

    @property
    def _key(self) -> tuple:
        """Everything that the records depend on."""
        return tuple(text.files_key for text in (self, *self.also_held_out))

    def tokenizer(self) -> Tokenizer:
        """It is cached apart from the shards, which a continued run finds by its own tokenizer."""
        if self.data.tokenizer == "byte":
            return Tokenizer.from_bytes()
        make = self._character_tokenizer if self.data.tokenizer == "char" else self._bpe_tokenizer
        key = (shards.FORMAT, self._key, self.data.tokenizer, self.data.vocab_size)
        folder = cached("tokenizers", key, lambda new: shards.write_tokenizer(new, make()))
        return Tokenizer.from_file(folder)

    def shard_files(self, tokenizer: Tokenizer) -> list[Path]:
        """train.bin, and val.bin if there is a validation split."""
        key = self._key_with(tokenizer)
        folder = cached("shards", key, lambda new: self._write_shards(new, tokenizer))
        return [folder / f"{name}.bin" for name in self.names]

    def account(self, tokenizer: Tokenizer) -> tuple[tuple[str, ...], tuple[str, ...], dict]:
        """A corpus's `sources`, `notes` and `unused`, cached so that a later run reads no text.

        They lie apart from the shards, which may go to people who should not see the files' names.
        """
        key = self._key_with(tokenizer)
        folder = cached("accounts", key, lambda new: self._write_account(new, tokenizer))
        try:
            sources, notes, unused = json.loads((folder / "account.json").read_bytes())
        except (ValueError, FileNotFoundError):
            raise XtrainError(f"{folder} is damaged. Delete it to have it made again") from None
        return tuple(sources), tuple(notes), unused

    def _key_with(self, tokenizer: Tokenizer) -> tuple:
        key: tuple = (shards.FORMAT, self._key, tokenizer.fingerprint, tokenizer.end_tokens)
        if tokenizer.chat_template not in ("", BUILT_IN):
            key += (tokenizer.chat_template, tokenizer.special_token_roles())
        if CONVERSATIONS in self._facts:
            # The context decides how many earlier turns a prompt holds.
            key += (self.context, tokenizer.named_templates.get("tool_use"))
        return key

    @cached_property
    def _facts(self) -> set[str]:
        """What the other keys depend on. It too is cached, so that a later run reads no text."""

        def write(folder: Path) -> None:
            if CONVERSATIONS in (self.train.kind, self.val.kind):
                (folder / CONVERSATIONS).touch()
            if self._asked_fraction and self._cut:
                compared = self._compared(self._own_hashes, self._cut)
                if all(is_copy for _, is_copy in compared):
                    (folder / _ONLY_REPEATS).touch()

        return {path.name for path in cached("facts", self.files_key, write).iterdir()}

    @cached_property
    def _surveys(self) -> tuple[Survey, Survey]:
        """Of the training files and of the validation files."""
        with_alphabet = self.data.tokenizer == "char"  # it is slow, and no other tokenizer needs it
        train = _survey(self.train, with_alphabet)
        if not train.characters:
            raise too_short(self.data.path, 0, self.context)
        return train, _survey(self.val, with_alphabet)

    def _records(self, name: str) -> tuple[str, Iterator[Record]]:
        """The kind and the records of the split "train" or "val"."""
        reader = self.val if name == "val" and not self.val_fraction else self.train
        records = reader.records()
        if self.val_fraction:
            start, stop = (0, self._cut) if name == "train" else (self._cut, sys.maxsize)
            between = _between if reader.kind == DOCUMENTS else islice
            records = between(records, start, stop)
        if name == "train":
            records = (record for record in records if record.where not in self._copies)
        return reader.kind, records

    @cached_property
    def _cut(self) -> int:
        """Running text is cut at a character, while an example stays whole."""
        survey, _ = self._surveys
        total = survey.characters if self.train.kind == DOCUMENTS else survey.documents
        return training_size(total, self._asked_fraction)

    @cached_property
    def _own_hashes(self) -> np.ndarray:
        reader, cut = (self.train, self._cut) if self._asked_fraction else (self.val, 0)
        return np.fromiter((x.hash for x in _hashed(reader) if x.stop > cut), np.uint64)

    def validation_hashes(self) -> np.ndarray:
        """Of each example that is for validation, and of each document that is, even in part."""
        return self._own_hashes if "val" in self.names else np.zeros(0, np.uint64)

    @cached_property
    def _copies(self) -> set[str]:
        """The `where` of each training record that equals a validation record."""
        texts = (self, *self.also_held_out)
        held_out = np.concatenate([text.validation_hashes() for text in texts])
        if len(held_out) == 0:
            return set()
        cut = self._cut if self.val_fraction else sys.maxsize
        copies = {where for where, is_copy in self._compared(held_out, cut) if is_copy}
        if copies and all(is_copy for _, is_copy in self._compared(held_out, cut)):
            raise XtrainError(
                f"every record of {self.data.path} is also a validation record, so none is left "
                'to train on. Validate on other text, or set data.val_path="" data.val_fraction=0'
            )
        return copies

    def _compared(self, held_out: np.ndarray, cut: int) -> Iterator[tuple[str, bool]]:
        """For each record before the cut: its `where`, and whether its hash is held out."""
        held_out = np.sort(held_out)
        for where, start, stop, value in _hashed(self.train):
            if start >= cut:
                return
            yield where, stop <= cut and _is_among(value, held_out)  # one that is cut is no copy

    def _character_tokenizer(self) -> Tokenizer:
        corpora = [self, *self.also_held_out]
        surveys = [survey for text in corpora for survey in text._surveys]
        kinds = {reader.kind for text in corpora for reader in (text.train, text.val)}
        alphabet = set().union(*(survey.alphabet for survey in surveys))
        if CONVERSATIONS in kinds:  # a chat may use a role that the corpus does not
            alphabet.update(as_text([{"role": role, "content": ""} for role in ROLES]))
        has_examples = kinds != {DOCUMENTS}
        several_documents = max(survey.documents for survey in surveys) > 1
        return Tokenizer.from_characters(alphabet, end_of_text=has_examples or several_documents)

    def _bpe_tokenizer(self) -> Tokenizer:
        """Each corpus of a mixture may fill an equal part of the sample."""
        corpora = [self, *self.also_held_out]
        excerpts: list[str] = []
        for corpus in corpora:
            survey, _ = corpus._surveys
            training_bytes = survey.bytes * (1 - corpus.val_fraction)
            _, records = corpus._records("train")
            texts = (text for record in records for text in record.texts)
            excerpts += sample_evenly(texts, BPE_SAMPLE_BYTES / len(corpora) / training_bytes)
        return Tokenizer.train_bpe(limit_different_words(excerpts), self.data.vocab_size)

    def _write_shards(self, folder: Path, tokenizer: Tokenizer) -> None:
        from tqdm import tqdm  # slow to import, and a cached corpus does without it

        def with_progress(records: Iterator[Record]) -> Iterator[Record]:
            for record in records:
                yield record
                bar.update(sum(map(len, record.texts)))

        entries = {}
        total = sum(survey.characters for survey in self._surveys)
        bar = tqdm(total=total, desc="tokenizing", unit="char", unit_scale=True, disable=None)
        with bar:
            for name in self.names:
                kind, records = self._records(name)
                path = folder / f"{name}.bin"
                records = with_progress(records)
                if kind == DOCUMENTS:
                    entry = shards.write_documents(path, tokenizer, records)
                elif kind == PAIRS:
                    entry = shards.write_pairs(path, tokenizer, records)
                else:
                    entry = shards.write_conversations(path, tokenizer, records, self.context)
                entries[path.name] = entry
        shards.write_manifest(folder, tokenizer, entries)

    def _write_account(self, folder: Path, tokenizer: Tokenizer) -> None:
        train, val = self.train, self.val
        sources = describe_splits(train.describe(), val.describe(), self.val_fraction)
        notes = train.misnamed() + val.misnamed()
        if garbled := train.garbled() + val.garbled():
            encoding = self.data.encoding
            notes.append(f"read as {encoding}, which garbles their UTF-8: {named(garbled)}")
        if _ONLY_REPEATS in self._facts:
            notes.append("no validation split, since the last records repeat all the others")
        if self._copies:
            notes.append(f"left out, as copies of validation records: {len(self._copies):,}")
        notes += _note_on_changes(tokenizer, _first_text(train))
        unused = {}
        if {*train.file_formats.values(), *val.file_formats.values()} == {PLAIN}:
            unused["data.text_field"] = "the files are plain text"
        (folder / "account.json").write_text(json.dumps([sources, notes, unused]), "ascii")


def _reader(data: DataConfig, selection: Selection, other: Selection) -> Reader:
    encoding = "utf-8" if selection.source == BUILTIN else data.encoding
    return Reader(selection.files, encoding, data.text_field, selection.source, other.files)


def _survey(reader: Reader, with_alphabet: bool) -> Survey:
    survey = Survey()
    for _, records in groupby(reader.records(), key=attrgetter("where")):
        survey.documents += 1
        for record in records:
            for text in record.texts:
                survey.characters += len(text)
                survey.bytes += len(text.encode())
                if with_alphabet:
                    survey.alphabet.update(text)
    return survey


class _Hashed(NamedTuple):
    """A whole document or example. `start` and `stop` count characters, or examples."""

    where: str
    start: int
    stop: int
    hash: np.uint64  # of what it says, in whichever shape


def _hashed(reader: Reader) -> Iterator[_Hashed]:
    stop = 0
    for where, parts in groupby(reader.records(), key=attrgetter("where")):
        start = stop
        content = hashlib.blake2b(digest_size=8)
        for _, texts, conversation in parts:
            stop += len(texts[0]) if reader.kind == DOCUMENTS else 1
            if conversation.messages:
                content.update(json.dumps(conversation, sort_keys=True).encode())
            else:
                content.update("\0".join(texts).encode())
        yield _Hashed(where, start, stop, np.uint64(int.from_bytes(content.digest())))


def _is_among(value: np.uint64, ascending: np.ndarray) -> bool:
    place = ascending.searchsorted(value)
    return bool(place < len(ascending) and ascending[place] == value)


def _between(records: Iterable[Record], start: int, stop: int) -> Iterator[Record]:
    """Running text, from one character of the corpus to another."""
    at = 0
    for where, (text,), _ in records:
        if kept := text[max(start - at, 0) : stop - at]:
            yield Record(where, (kept,))
        at += len(text)
        if at >= stop:
            return


def sample_evenly(texts: Iterable[str], share: float) -> Iterator[str]:
    """Short excerpts, evenly spread, that add up to `share` of the texts."""
    bytes_owed = 0.0
    for text in texts:
        for start in range(0, len(text), _EXCERPT):
            excerpt = text[start : start + _EXCERPT]
            size = len(excerpt.encode())
            bytes_owed += size * share
            if bytes_owed > 0:
                bytes_owed -= size
                yield excerpt


def limit_different_words(excerpts: list[str]) -> Iterator[str]:
    """The excerpts in a fixed shuffle, until their different words fill BPE_WORD_BYTES.

    The trainer holds each different word. Prose repeats its words; text with no spaces does not.
    """
    seen: set[str] = set()
    size = 0
    for index in random_uint64(0, 0, len(excerpts)).argsort(kind="stable"):
        new_words = set(_WORD.findall(excerpts[index])) - seen
        seen |= new_words
        size += len("".join(new_words).encode())
        if size > BPE_WORD_BYTES:
            return
        yield excerpts[index]


def _first_text(reader: Reader) -> str:
    for record in reader.records():
        # A conversation's `texts` have the built-in template's words, which may go unused.
        if record.conversation.messages:
            return record.conversation.messages[0]["content"]
        for text in filter(None, record.texts):
            return text
    return ""


def _note_on_changes(tokenizer: Tokenizer, text: str) -> list[str]:
    """A note on the first word that decodes to something else, such as its lower case."""
    words = re.findall(r"\s*\S+", text[:2000].lstrip())[:-1]  # the last one may be cut short
    ids = tokenizer.encode("".join(words)).tolist()
    decoded = "".join(map(tokenizer.stream().step, ids))
    at = 0
    for word in words:
        found = decoded[at : at + len(word)]
        if found != word:
            return [f"the tokenizer changes the text: {word[:40]!r} becomes {found[:40]!r}"]
        at += len(word)
    return []
