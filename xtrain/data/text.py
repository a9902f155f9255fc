"""`Reader` with the interface that evaluate.py and tasks.py call."""

from collections.abc import Iterator
from pathlib import Path

from xtrain.data.reader import Reader
from xtrain.data.records import Conversation, Pair, Record


class Text(Reader):
    @property
    def kinds(self) -> dict[Path, str]:
        return self.file_formats

    @property
    def has_examples(self) -> bool:
        return self.shape.kind is Pair

    @property
    def has_conversations(self) -> bool:
        return self.shape.kind is Conversation

    def conversations(self) -> Iterator:
        return self.records()

    def pieces(self) -> Iterator[str | None]:
        previous: Record | None = None
        for record in self.records():
            if previous and previous.where != record.where:
                yield None
            previous = record
            if isinstance(record, Pair):
                yield from (record.prompt, None, record.completion)
            else:
                yield from record.texts
        if previous:
            yield None
