"""The records of the training split and of the validation split.

Text is split before it is tokenized, so that every tokenizer is judged on the same text.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from xtrain.config import DataConfig
from xtrain.data.cache import identify
from xtrain.data.reader import Reader
from xtrain.data.records import Passage, Record
from xtrain.data.selection import Selection
from xtrain.data.sources import BUILTIN
from xtrain.data.splits import training_size

READING = 2  # raise it when the same files would give other tokens: the cache then starts afresh


@dataclass
class Survey:
    """What one quick read finds. It also meets any bad file before the slow work starts."""

    documents: int = 0  # or examples
    characters: int = 0
    bytes: int = 0
    alphabet: set[str] = field(default_factory=set)


class TextSplits:
    """The validation split is `val`'s files, or else the last `val_fraction` of `train`'s."""

    def __init__(self, data: DataConfig, train: Selection, val: Selection) -> None:
        self.data = data
        self.train_reader = _reader(data, train, val)
        self.val_reader = _reader(data, val, train)
        self.val_fraction = 0.0 if val.files else data.val_fraction
        self.names = ["train", "val"] if val.files or self.val_fraction else ["train"]
        # Everything that the records depend on.
        self.cache_key = (
            READING,
            identify(train.files),
            identify(val.files),
            data.encoding,
            data.text_field,
            self.val_fraction,
        )

    @cached_property
    def train_survey(self) -> Survey:
        return self._survey(self.train_reader)

    @cached_property
    def val_survey(self) -> Survey:
        return self._survey(self.val_reader)

    def reader(self, name: str) -> Reader:
        """The reader of the files that hold the split "train" or "val"."""
        if name == "val" and self.val_reader.files:
            return self.val_reader
        return self.train_reader

    def records(self, name: str) -> Iterator[Record]:
        reader = self.reader(name)
        if not self.val_fraction:
            return reader.records()
        # Running text is cut at a character, while an example stays whole.
        if reader.shape.kind is Passage:
            return _between(reader.records(), *self._range(name, self.train_survey.characters))
        return islice(reader.records(), *self._range(name, self.train_survey.documents))

    def _range(self, name: str, total: int) -> tuple[int, int]:
        cut = training_size(total, self.val_fraction)
        return (0, cut) if name == "train" else (cut, total)

    def _survey(self, reader: Reader) -> Survey:
        survey = Survey()
        previous = None
        for record in reader.records():
            if record.where != previous:
                survey.documents += 1
                previous = record.where
            for text in record.texts:
                survey.characters += len(text)
                survey.bytes += len(text.encode())
                if self.data.tokenizer == "char":  # this is slow, and no other tokenizer needs it
                    survey.alphabet.update(text)
        return survey


def _reader(data: DataConfig, selection: Selection, other: Selection) -> Reader:
    encoding = "utf-8" if selection.source == BUILTIN else data.encoding
    return Reader(selection.files, encoding, data.text_field, selection.source, other.files)


def _between(passages: Iterable[Record], start: int, stop: int) -> Iterator[Passage]:
    """The text from one character of the corpus to another."""
    at = 0
    for passage in passages:
        (text,) = passage.texts
        if kept := text[max(start - at, 0) : stop - at]:
            yield Passage(passage.where, kept)
        at += len(text)
        if at >= stop:
            return
