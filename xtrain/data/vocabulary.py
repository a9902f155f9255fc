"""Making a tokenizer for a corpus: its characters, or a BPE that is trained on a sample of it."""

import re
from collections.abc import Iterable, Iterator

from xtrain.data.messages import ROLES, as_text
from xtrain.data.records import Conversation, Passage
from xtrain.data.splits import random_uint64
from xtrain.data.text_splits import TextSplits
from xtrain.data.tokenizer import Tokenizer

BPE_SAMPLE_BYTES = 8 << 20
BPE_WORD_BYTES = 1 << 20  # of different words. The trainer needs a hundred bytes for each
_EXCERPT = 4096  # characters
_WORD = re.compile(r"[^\W\d_]+|\d+|\s+|(?:[^\w\s]|_)+")  # letters, digits, spaces or punctuation


def character_tokenizer(splits: TextSplits) -> Tokenizer:
    train, val = splits.train_survey, splits.val_survey
    kinds = {splits.train_reader.shape.kind, splits.val_reader.shape.kind}
    alphabet = train.alphabet | val.alphabet
    if Conversation in kinds:  # a chat may use a role that the corpus does not
        alphabet.update(as_text([{"role": role, "content": ""} for role in ROLES]))
    has_examples = kinds != {Passage}
    several_documents = max(train.documents, val.documents) > 1
    return Tokenizer.from_characters(alphabet, end_of_text=has_examples or several_documents)


def bpe_tokenizer(splits: TextSplits) -> Tokenizer:
    training_bytes = splits.train_survey.bytes * (1 - splits.val_fraction)
    texts = (text for record in splits.records("train") for text in record.texts)
    excerpts = list(sample_evenly(texts, BPE_SAMPLE_BYTES / training_bytes))
    return Tokenizer.train_bpe(limit_different_words(excerpts), splits.data.vocab_size)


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
