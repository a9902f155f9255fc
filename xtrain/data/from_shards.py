"""A corpus from token shards, with the tokenizer that they were made by."""

from dataclasses import replace
from pathlib import Path

from xtrain.config import DataConfig
from xtrain.data import shards
from xtrain.data.cache import digest
from xtrain.data.corpus import Corpus
from xtrain.data.examples import Conversations
from xtrain.data.messages import BUILT_IN
from xtrain.data.selection import describe_splits, named
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError


def corpus_from_shards(
    data: DataConfig, train_files: list[Path], val_files: list[Path], tokenizer: Tokenizer | None
) -> Corpus:
    tokenizer = _choose_tokenizer(data, train_files + val_files, tokenizer)
    corpus = open_corpus(tokenizer, train_files, val_files, data.val_fraction)
    notes = []
    if isinstance(corpus.train, Conversations):
        tokenizer = _with_recorded_template(tokenizer, corpus.folder)
    elif tuple(corpus.train.read(0, len(tokenizer.begin_tokens))) != tokenizer.begin_tokens:
        notes.append("the shards lack the token that their tokenizer puts before a text")

    keys = ["data.encoding", "data.text_field", "data.vocab_size"]
    if data.tokenizer in ("char", "bpe"):
        keys.append("data.tokenizer")
    return replace(
        corpus,
        tokenizer=tokenizer,
        sources=describe_splits(_describe(train_files), _describe(val_files), data.val_fraction),
        notes=tuple(notes),
        unused=dict.fromkeys(keys, "the data is token shards"),
    )


def open_corpus(
    tokenizer: Tokenizer, train_files: list[Path], val_files: list[Path], val_fraction: float
) -> Corpus:
    train, train_hash = shards.open_shards(train_files, tokenizer)
    val = None
    val_hash = ""
    if val_files:
        val, val_hash = shards.open_shards(val_files, tokenizer)
    elif val_fraction:
        train, val = train.hold_out(val_fraction)
    fingerprint = digest(train_hash, val_hash, len(train))
    return Corpus(tokenizer, train, val, fingerprint, train_files[0].parent)


def _describe(files: list[Path]) -> str:
    return f"{named(files)} as token shards" if files else ""


def _choose_tokenizer(
    data: DataConfig, files: list[Path], tokenizer: Tokenizer | None
) -> Tokenizer:
    """The run's own, or else the one that the shards record. All that there are must agree."""
    if tokenizer is None and data.tokenizer == "byte":
        tokenizer = Tokenizer.from_bytes()
    for folder in dict.fromkeys(file.parent for file in files):
        recorded = shards.recorded_tokenizer(folder)
        if tokenizer is None:
            tokenizer = recorded
        elif recorded is not None and recorded.fingerprint != tokenizer.fingerprint:
            raise XtrainError(
                f"the shards in {folder} were made with another tokenizer ({recorded.vocab_size:,} "
                f"tokens) than this run's ({tokenizer.vocab_size:,}). Set data.path to the text"
            )
    if tokenizer is None:
        raise XtrainError(
            f"the shards at {data.path} do not record their tokenizer. Set data.tokenizer to its "
            "tokenizer.json: nanoGPT and llm.c mostly use GPT-2's"
        )
    return tokenizer


def _with_recorded_template(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """Conversations that are already tokens were written by a template, which must stay."""
    recorded = shards.recorded_tokenizer(folder) or tokenizer
    if not tokenizer.chat_template:
        return recorded if recorded.chat_template else tokenizer
    if tokenizer.chat_template != (recorded.chat_template or BUILT_IN):
        raise XtrainError(
            f"the shards in {folder} were made with another chat template than this run's. "
            "Set data.path to the conversations"
        )
    return tokenizer
