"""From a stream of records to a stream of token ids, in bounded memory and on every core.

A long text is cut into chunks. Tokens next to a cut may differ from those of the uncut text,
so neighbouring chunks overlap, and each gives up the half of the overlap that is nearer its edge:

    chunk 1   kept kept kept kept | dropped
    chunk 2               skipped | kept kept kept kept
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from xtrain.backend.types import round_up
from xtrain.data.chat import Example, encode_conversation
from xtrain.data.examples import Conversations
from xtrain.data.records import DOCUMENTS, PAIRS, Reader, Record
from xtrain.data.splits import Batch, windows
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError

CHUNK = 1 << 16  # characters, like the two below
OVERLAP = 1 << 11
BATCH = 1 << 20  # the library needs some hundred bytes of memory for each
_WORD_END = re.compile(r"[^\W_]\W")


def encode_documents(
    tokenizer: Tokenizer, records: Iterable[Record]
) -> Iterator[Iterator[np.ndarray]]:
    """Each document's ids, after the begin tokens, in one array or more."""
    documents = groupby(records, key=attrgetter("where"))
    texts = ((tokenizer, (part.texts[0] for part in parts)) for _, parts in documents)
    for chunks in encode_stream(texts):
        yield chain([tokenizer.with_begin_tokens(next(chunks))], chunks)


def encode_pairs(tokenizer: Tokenizer, records: Iterable[Record]) -> Iterator[Example]:
    """A pair's one span is its completion."""

    def texts() -> Iterator[tuple[Tokenizer, list[str]]]:
        for record in records:
            prompt, completion = record.texts
            yield tokenizer, [prompt]
            yield tokenizer.continuing if prompt else tokenizer, [completion]

    encoded = encode_stream(texts())
    for prompt_chunks in encoded:
        prompt = tokenizer.with_begin_tokens(np.concatenate(list(prompt_chunks)))
        ids = np.concatenate([prompt, *next(encoded)])
        yield ids, np.array([[len(prompt), len(ids)]])


def encode_conversations(
    tokenizer: Tokenizer, records: Iterable[Record], context: int
) -> Iterator[Example]:
    """A conversation is one example or several, with a span for each reply."""
    for record in records:
        try:
            yield from encode_conversation(tokenizer, record.conversation, context)
        except (XtrainError, RecursionError) as error:
            raise XtrainError(f"{record.where}: {error}") from None


# ---- Texts of any length, in chunks ----


class _Chunk(NamedTuple):
    text_number: int
    tokenizer: Tokenizer
    text: str
    skip: int  # tokens at its start
    drop: int  # tokens at its end


def encode_stream(
    texts: Iterable[tuple[Tokenizer, Iterable[str]]],
) -> Iterator[Iterator[np.ndarray]]:
    """For each text, which comes in parts after its tokenizer: its ids, in one array or more.

    As with `itertools.groupby`, a text's ids must be read before the next text is asked for.
    """
    chunks = (
        chunk
        for number, (tokenizer, parts) in enumerate(texts)
        for chunk in _chunks(number, tokenizer, parts)
    )
    numbered_ids = (each for batch in _batches(chunks) for each in _encode_batch(batch))
    for _, group in groupby(numbered_ids, key=itemgetter(0)):
        yield (ids for _, ids in group)


def _chunks(number: int, tokenizer: Tokenizer, parts: Iterable[str]) -> Iterator[_Chunk]:
    text = ""
    skip = 0
    for part in parts:
        for start in range(0, len(part), CHUNK):
            if len(text) >= CHUNK:
                overlap = text[_overlap_start(tokenizer, text) :]
                shared = len(_encode(tokenizer, overlap))
                yield _Chunk(number, tokenizer, text, skip, drop=shared - shared // 2)
                text = overlap
                skip = shared // 2
            text += part[start : start + CHUNK]
    yield _Chunk(number, tokenizer, text, skip, drop=0)


def _overlap_start(tokenizer: Tokenizer, text: str) -> int:
    """A place about OVERLAP before the end, from which a fresh start soon gives the same tokens."""
    places = range(len(text) - OVERLAP - OVERLAP // 8, len(text) - OVERLAP)
    word_end = _WORD_END.search(text, places.start, places.stop)
    repeats = text.count(text[places.stop :][:64], places.start) > 1
    if word_end and not repeats:
        return word_end.start()
    # In a long number, or a run such as "abab", a start inside a token would stay out of step.
    expected = _encode(tokenizer, text)
    for place in places:
        ids = _encode(tokenizer, text[place:])
        second_half = ids[len(ids) // 2 :]
        if np.array_equal(second_half, expected[len(expected) - len(second_half) :]):
            break
    return place


def _encode(tokenizer: Tokenizer, text: str) -> np.ndarray:
    return tokenizer.encode_unchecked([text])[0]  # half a word at an edge may well be unknown


def _batches(chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
    batch = []
    size = 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk.text) + 16  # even an empty one takes memory
        if size >= BATCH:
            yield batch
            batch = []
            size = 0
    yield batch


def _encode_batch(batch: list[_Chunk]) -> Iterator[tuple[int, np.ndarray]]:
    """Each tokenizer gets all of its chunks in one call, which it spreads over the cores."""
    encoded = {}
    for tokenizer in dict.fromkeys(chunk.tokenizer for chunk in batch):
        texts = [chunk.text for chunk in batch if chunk.tokenizer is tokenizer]
        encoded[tokenizer] = iter(tokenizer.encode_unchecked(texts))
    for chunk in batch:
        ids = next(encoded[chunk.tokenizer])
        ids = ids[chunk.skip : len(ids) - chunk.drop]
        chunk.tokenizer.refuse_unknown(chunk.text, ids, chunk.skip)
        yield chunk.text_number, ids


# ---- Batches straight from the stream, for an evaluation that needs no shards ----


def evaluation_batches(
    tokenizer: Tokenizer, reader: Reader, rows: int, context: int
) -> Iterator[Batch]:
    """Batches of at most (rows, context), each from a single document or example."""
    if reader.kind == DOCUMENTS:
        for chunks in encode_documents(tokenizer, reader.records()):
            yield from _document_batches(chunks, rows, context)
        return
    if reader.kind == PAIRS:
        examples = encode_pairs(tokenizer, reader.records())
    else:
        examples = encode_conversations(tokenizer, reader.records(), context)
    for ids, spans in examples:
        # These are the rows that training uses. A pair is laid out as a conversation of one turn.
        turns = np.insert(spans, 0, 0, axis=1)  # the conversation starts at position 0
        inputs, targets = Conversations(ids, turns).windows(_width(len(ids), context))
        for at in range(0, len(inputs), rows):
            yield inputs[at : at + rows], targets[at : at + rows]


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


def _width(tokens: int, context: int) -> int:
    """A short text gets a short window. Rounding keeps the shapes few, so that they replay."""
    return min(context, round_up(max(tokens - 1, 1), 64))
