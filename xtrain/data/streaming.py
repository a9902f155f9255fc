"""Tokenize documents of any length in bounded memory, on every core.

A long document is cut into chunks. Tokens next to a cut may differ from those of the uncut text,
so neighbouring chunks overlap, and each gives up the half of the overlap that is nearer its edge:

    chunk 1   kept kept kept kept | dropped
    chunk 2               skipped | kept kept kept kept
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from xtrain.data.tokenizer import Tokenizer

CHUNK = 1 << 16  # characters, like the two below
OVERLAP = 1 << 11
BATCH = 1 << 20  # the library needs some hundred bytes of memory for each
_WORD_END = re.compile(r"[^\W_]\W")


class _Chunk(NamedTuple):
    text: str
    skip: int
    drop: int
    last: bool


def encode_documents(
    tokenizer: Tokenizer, pieces: Iterable[str | None]
) -> Iterator[tuple[np.ndarray, bool]]:
    """Pieces of text, with None after each document, to (ids, whether they end a document)."""
    for batch in _batches(_chunks(tokenizer, pieces)):
        encoded = tokenizer._encode_batch([chunk.text for chunk in batch])
        for chunk, ids in zip(batch, encoded, strict=True):
            yield ids[chunk.skip : len(ids) - chunk.drop], chunk.last


def _chunks(tokenizer: Tokenizer, pieces: Iterable[str | None]) -> Iterator[_Chunk]:
    text, skip = "", 0
    for piece in pieces:
        if piece is None:
            yield _Chunk(text, skip, 0, last=True)
            text, skip = "", 0
            continue
        for start in range(0, len(piece), CHUNK):
            if len(text) >= CHUNK:
                overlap = text[_overlap_start(tokenizer, text) :]
                shared = len(tokenizer.encode(overlap))
                yield _Chunk(text, skip, shared - shared // 2, last=False)
                text, skip = overlap, shared // 2
            text += piece[start : start + CHUNK]


def _overlap_start(tokenizer: Tokenizer, text: str) -> int:
    """A place about OVERLAP before the end, from which a fresh start soon gives the same tokens."""
    places = range(len(text) - OVERLAP - OVERLAP // 8, len(text) - OVERLAP)
    word_end = _WORD_END.search(text, places.start, places.stop)
    repeats = text.count(text[places.stop :][:64], places.start) > 1
    if word_end and not repeats:
        return word_end.start()
    # In a long number, or a run such as "abab", a start inside a token would stay out of step.
    expected = tokenizer.encode(text)
    for place in places:
        ids = tokenizer.encode(text[place:])
        if np.array_equal(ids[len(ids) // 2 :], expected[len(expected) - (len(ids) + 1) // 2 :]):
            break
    return place


def _batches(chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk.text) + 16  # even an empty one takes memory
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    yield batch
