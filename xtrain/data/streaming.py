"""Tokenize documents of any length in bounded memory, on every core.

A long document is cut into chunks. Tokens next to a cut may differ from those of the uncut text,
so neighbouring chunks overlap, and each gives up the half of the overlap that is nearer its edge:

    chunk 1   kept kept kept kept | dropped
    chunk 2               skipped | kept kept kept kept
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from xtrain.data.tokenizer import Tokenizer

CHUNK = 1 << 16  # characters, like the two below
OVERLAP = 1 << 11
BATCH = 1 << 20  # the library needs some hundred bytes of memory for each
_WORD_END = re.compile(r"(?<=\w)\W")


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
    """A place about OVERLAP before the end, where a token starts."""
    place = len(text) - OVERLAP
    if word_end := _WORD_END.search(text, place - OVERLAP // 8, place):
        return word_end.start()
    if tokenizer._kind != "other":
        return place
    # In a long run such as "aaaa", where a token starts depends on where the run did.
    offsets = tokenizer._backend.encode(text, add_special_tokens=False).offsets
    starts = (start for (_, end), (start, _) in pairwise(offsets) if end <= start)
    return max((start for start in starts if place - OVERLAP < start <= place), default=place)


def _batches(chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk.text) + 16  # even an empty one takes memory
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    yield batch
