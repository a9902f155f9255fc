"""Batches that predict every target of some files once. They are streamed, and need no shards."""

from collections.abc import Iterable, Iterator

import numpy as np

from xtrain.backend.types import round_up
from xtrain.data.examples import Conversations
from xtrain.data.reader import Reader
from xtrain.data.records import Passage
from xtrain.data.splits import Batch, windows
from xtrain.data.tokenizer import Tokenizer
from xtrain.data.tokenizing import Example, encode_documents, encode_examples


def evaluation_batches(
    tokenizer: Tokenizer, reader: Reader, rows: int, context: int
) -> Iterator[Batch]:
    """Batches of at most (rows, context), each from a single document or example."""
    if reader.shape.kind is Passage:
        for chunks in encode_documents(tokenizer, reader.records()):
            yield from _document_batches(chunks, rows, context)
    else:
        for example in encode_examples(tokenizer, reader.records()):
            yield from _example_batches(example, rows, context)


def _document_batches(chunks: Iterable[np.ndarray], rows: int, context: int) -> Iterator[Batch]:
    """Consecutive windows. The last token of one batch is the first of the next."""
    batch_tokens = rows * context
    pending = np.zeros(0, np.int32)
    for ids in chunks:
        pending = np.concatenate([pending, ids])
        while len(pending) > batch_tokens:
            yield windows(pending[: batch_tokens + 1], context)
            pending = pending[batch_tokens:]
    if len(pending) > 1:
        yield windows(pending, _width(len(pending), context))


def _example_batches(example: Example, rows: int, context: int) -> Iterator[Batch]:
    """The rows that training uses. A pair is laid out as a conversation of one turn would be."""
    turns = np.insert(example.spans, 0, 0, axis=1)  # the conversation starts at position 0
    inputs, targets = Conversations(example.ids, turns).windows(_width(len(example.ids), context))
    for at in range(0, len(inputs), rows):
        yield inputs[at : at + rows], targets[at : at + rows]


def _width(tokens: int, context: int) -> int:
    """A short text gets a short window. Rounding keeps the shapes few, so that they replay."""
    return min(context, round_up(max(tokens - 1, 1), 64))
