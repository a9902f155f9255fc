"""A stream of records to a stream of token ids, for training and for evaluation alike."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from xtrain.data.chat import encode_conversation
from xtrain.data.records import Conversation, Pair, Record
from xtrain.data.streaming import encode_stream
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError


class Example(NamedTuple):
    ids: np.ndarray
    spans: np.ndarray  # (spans, 2): where each run of targets starts and stops


def encode_documents(
    tokenizer: Tokenizer, passages: Iterable[Record]
) -> Iterator[Iterator[np.ndarray]]:
    """Each document's ids, after the begin tokens, in one array or more."""
    documents = groupby(passages, key=attrgetter("where"))
    texts = ((tokenizer, map(attrgetter("text"), document)) for _, document in documents)
    for chunks in encode_stream(texts):
        yield chain([tokenizer.with_begin_tokens(next(chunks))], chunks)


def encode_examples(tokenizer: Tokenizer, records: Iterable[Record]) -> Iterator[Example]:
    """A pair's one span is its completion. A conversation has one for each assistant turn."""
    for kind, group in groupby(records, key=type):
        yield from _ENCODERS[kind](tokenizer, group)


def _encode_pairs(tokenizer: Tokenizer, pairs: Iterable[Pair]) -> Iterator[Example]:
    def texts() -> Iterator[tuple[Tokenizer, list[str]]]:
        for pair in pairs:
            yield tokenizer, [pair.prompt]
            yield tokenizer.continuing if pair.prompt else tokenizer, [pair.completion]

    encoded = encode_stream(texts())
    for prompt_chunks in encoded:
        prompt = tokenizer.with_begin_tokens(np.concatenate(list(prompt_chunks)))
        completion_chunks = next(encoded)
        ids = np.concatenate([prompt, *completion_chunks])
        yield Example(ids, np.array([[len(prompt), len(ids)]]))


def _encode_conversations(
    tokenizer: Tokenizer, conversations: Iterable[Conversation]
) -> Iterator[Example]:
    for where, messages in conversations:
        try:
            yield Example(*encode_conversation(tokenizer, messages))
        except (XtrainError, RecursionError) as error:
            raise XtrainError(f"{where}: {error}") from None


_ENCODERS: dict[type, Callable[..., Iterator[Example]]] = {
    Pair: _encode_pairs,
    Conversation: _encode_conversations,
}
