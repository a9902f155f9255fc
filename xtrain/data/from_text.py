"""A corpus from text files. Its tokenizer and its shards are made once, and then cached."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from xtrain.data import shards, vocabulary
from xtrain.data.cache import cached
from xtrain.data.corpus import Corpus
from xtrain.data.formats import PLAIN
from xtrain.data.from_shards import open_corpus
from xtrain.data.messages import BUILT_IN
from xtrain.data.reader import Reader
from xtrain.data.records import Conversation, Pair, Passage, Record
from xtrain.data.selection import describe_splits, named
from xtrain.data.text_splits import TextSplits
from xtrain.data.tokenizer import Tokenizer
from xtrain.data.tokenizing import encode_documents, encode_examples
from xtrain.errors import XtrainError

_ACCOUNT = "account.json"


class NoText(XtrainError):
    """The training files are empty."""


def corpus_from_text(splits: TextSplits, tokenizer: Tokenizer | None) -> Corpus:
    if tokenizer is None:
        tokenizer = _make_tokenizer(splits)
    key: tuple = (shards.FORMAT, splits.cache_key, tokenizer.fingerprint, tokenizer.end_tokens)
    if tokenizer.chat_template not in ("", BUILT_IN):
        key += (tokenizer.chat_template, tokenizer.special_token_roles())
    folder = cached("shards", key, lambda new: _write_shards(new, splits, tokenizer))
    # This lies apart from the shards, which may go to people who should not see the files' names.
    account = cached("accounts", key, lambda new: _write_account(new, splits, tokenizer))

    files = [folder / f"{name}.bin" for name in splits.names]
    try:
        corpus = open_corpus(tokenizer, files[:1], files[1:], val_fraction=0)
    except (XtrainError, FileNotFoundError) as error:
        raise XtrainError(f"{error}. Delete {folder} to have it made again") from None
    try:
        sources, notes, unused = json.loads((account / _ACCOUNT).read_bytes())
    except (ValueError, FileNotFoundError):
        raise XtrainError(f"{account} is damaged. Delete it to have it made again") from None
    return replace(corpus, sources=tuple(sources), notes=tuple(notes), unused=unused)


def _make_tokenizer(splits: TextSplits) -> Tokenizer:
    """It is cached apart from the shards, which a continued run finds by its own tokenizer."""
    data = splits.data
    if data.tokenizer == "byte":
        return Tokenizer.from_bytes()

    def write(folder: Path) -> None:
        _count_characters(splits)  # a bad or empty file should be refused before the training
        if data.tokenizer == "char":
            tokenizer = vocabulary.character_tokenizer(splits)
        else:
            tokenizer = vocabulary.bpe_tokenizer(splits)
        (folder / "tokenizer.json").write_bytes(tokenizer.to_json().encode())

    key = (shards.FORMAT, splits.cache_key, data.tokenizer, data.vocab_size)
    return Tokenizer.from_file(cached("tokenizers", key, write))


def _count_characters(splits: TextSplits) -> int:
    if not splits.train_survey.characters:
        raise NoText(f"{splits.data.path} has 0 tokens")
    return splits.train_survey.characters + splits.val_survey.characters


def _write_shards(folder: Path, splits: TextSplits, tokenizer: Tokenizer) -> None:
    from tqdm import tqdm  # slow to import, and a cached corpus does without it

    total = _count_characters(splits)
    bar = tqdm(total=total, desc="tokenizing", unit="char", unit_scale=True, disable=None)

    def with_progress(records: Iterator[Record]) -> Iterator[Record]:
        for record in records:
            yield record
            bar.update(sum(map(len, record.texts)))

    entries = {}
    with bar:
        for name in splits.names:
            path = folder / f"{name}.bin"
            kind = splits.reader(name).shape.kind
            records = with_progress(splits.records(name))
            if kind is Passage:
                documents = encode_documents(tokenizer, records)
                entries[path.name] = shards.write_documents(path, tokenizer, documents)
            else:
                write = shards.write_pairs if kind is Pair else shards.write_conversations
                entries[path.name] = write(path, tokenizer, encode_examples(tokenizer, records))
    shards.write_manifest(folder, tokenizer, entries)


def _write_account(folder: Path, splits: TextSplits, tokenizer: Tokenizer) -> None:
    """Store how the corpus was read, so that a later run can say it without reading any text."""
    train, val = splits.train_reader, splits.val_reader
    sources = describe_splits(train.describe(), val.describe(), splits.val_fraction)
    notes = train.misnamed() + val.misnamed()
    if garbled := train.garbled() + val.garbled():
        notes.append(f"read as {splits.data.encoding}, which garbles their UTF-8: {named(garbled)}")
    notes += _note_on_changes(tokenizer, _first_text(train))
    unused = {}
    if {*train.file_formats.values(), *val.file_formats.values()} == {PLAIN}:
        unused["data.text_field"] = "the files are plain text"
    (folder / _ACCOUNT).write_text(json.dumps([sources, notes, unused]), "ascii")


def _first_text(reader: Reader) -> str:
    for record in reader.records():
        # A conversation's `texts` have the built-in template's words, which may go unused.
        if isinstance(record, Conversation):
            return record.messages[0]["content"]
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
