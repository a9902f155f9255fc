"""From the [data] section of a config to what a run trains on: a tokenizer and two splits."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from xtrain.config import DataConfig
from xtrain.data import shards
from xtrain.data.cache import digest
from xtrain.data.examples import Conversations, Examples, Packed, PackedText, lengths
from xtrain.data.from_text import TextSplits
from xtrain.data.sources import (
    BUILTIN,
    are_shards,
    describe_splits,
    download,
    is_url,
    named,
    train_and_val,
)
from xtrain.data.splits import Split, too_short
from xtrain.data.template import BUILT_IN
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: Split
    val: Split | None
    fingerprint: str  # of the tokens, wherever they lie
    folder: Path  # holds the training shards
    sources: tuple[str, ...] = ()  # a line for each split: which files were read, and how
    notes: tuple[str, ...] = ()  # what was left out, cut or changed
    unused: dict[str, str] = field(default_factory=dict, compare=False)  # keys with no effect: why

    def passes(self, steps: int, batch: int, context: int) -> float:
        """The number of epochs: how many times so many steps go over the training split."""
        return self.train.epochs(steps * batch, context)

    def packed(self, context: int) -> "Corpus":
        """The same examples, several to a sequence. Its batches have four arrays: see `Packed`."""
        if not isinstance(self.train, Examples):
            raise XtrainError("only prompts and completions, or conversations, can be packed")
        val = self.val
        if isinstance(val, Examples):
            val = Packed(val, context)
        elif val is not None:
            val = PackedText(*val.parts)
        return replace(self, train=Packed(self.train, context), val=val)

    def describe_rows(self, context: int) -> list[str]:
        """A line on how full the training sequences are. Running text fills them, and has none."""
        if isinstance(self.train, Packed):
            examples = self.train.examples
            how = "packed into"
            sequences = len(self.train.sequences)
        elif isinstance(self.train, Examples):
            examples = self.train
            how = "padded to"
            sequences = len(examples.rows(context))
        else:
            return []
        cut = examples.count_cut_examples(context)
        full = lengths(examples.rows(context)).sum() / (sequences * context)
        return [
            f"{len(examples.index):,} examples, {cut:,} of them cut, "
            f"{how} {sequences:,} sequences, {full:.0%} full"
        ]


def prepare(data: DataConfig, context: int, tokenizer: Tokenizer | None = None) -> Corpus:
    """Find, tokenize and open a corpus. A given `tokenizer` takes the place of data.tokenizer."""
    tokenizer_given = tokenizer is not None
    try:
        if not tokenizer_given and data.tokenizer not in ("byte", "char", "bpe"):
            tokenizer = _load_tokenizer(data.tokenizer)
        train, val = train_and_val(data)
        if are_shards(train.files + val.files):
            corpus = _from_shards(data, train.files, val.files, tokenizer)
        else:
            corpus = _from_text(TextSplits(data, train, val, context), tokenizer)
    except OSError as error:
        raise XtrainError(f"cannot read {error.filename or data.path}: {error.strerror}") from None

    _check_size(corpus.train, context, f"the training split of {data.path}")
    if corpus.val is not None:
        name = data.val_path or f"the validation split of {data.path}"
        advice = "" if val.files else ", or raise data.val_fraction (0 turns validation off)"
        _check_size(corpus.val, context, name, advice)
    if isinstance(corpus.train, Conversations) or isinstance(corpus.val, Conversations):
        corpus = _with_template(corpus)
    notes = (*train.notes, *val.notes, *corpus.notes, *_notes_on_examples(corpus, context))
    unused = _unused_keys(data, tokenizer_given, bool(val.files)) | corpus.unused
    return replace(corpus, notes=tuple(dict.fromkeys(notes)), unused=unused)


def _load_tokenizer(source: str) -> Tokenizer:
    path = download(source) if is_url(source) else os.path.expanduser(source)
    if not os.path.exists(path):
        raise XtrainError(
            f'data.tokenizer = {source!r}: expected "byte", "char", "bpe", '
            "or the path or URL of a tokenizer.json"
        )
    return Tokenizer.from_file(path)


def _from_text(text: TextSplits, tokenizer: Tokenizer | None) -> Corpus:
    for files in (text.train.files, text.val.files):
        if files and are_shards(files):
            raise XtrainError(f"{files[0]} is a token shard, which cannot be mixed with text files")
    tokenizer = tokenizer or text.tokenizer()
    files = text.shard_files(tokenizer)
    try:
        corpus = _open(tokenizer, files[:1], files[1:], val_fraction=0)
    except (XtrainError, FileNotFoundError) as error:
        raise XtrainError(f"{error}. Delete {files[0].parent} to have it made again") from None
    sources, notes, unused = text.account(tokenizer)
    return replace(corpus, sources=sources, notes=notes, unused=unused)


def _from_shards(
    data: DataConfig, train_files: list[Path], val_files: list[Path], tokenizer: Tokenizer | None
) -> Corpus:
    tokenizer = _choose_tokenizer(data, train_files + val_files, tokenizer)
    corpus = _open(tokenizer, train_files, val_files, data.val_fraction)
    notes = []
    if isinstance(corpus.train, Conversations):
        tokenizer = _with_recorded_template(tokenizer, corpus.folder)
    elif tuple(corpus.train.read(0, len(tokenizer.begin_tokens))) != tokenizer.begin_tokens:
        notes.append("the shards lack the token that their tokenizer puts before a text")

    keys = ["data.encoding", "data.text_field", "data.vocab_size"]
    if data.tokenizer in ("char", "bpe"):
        keys.append("data.tokenizer")
    unused = dict.fromkeys(keys, "the data is token shards")
    train_source = f"{named(train_files)} as token shards"
    val_source = f"{named(val_files)} as token shards" if val_files else ""
    sources = describe_splits(train_source, val_source, data.val_fraction)
    return replace(corpus, tokenizer=tokenizer, sources=sources, notes=tuple(notes), unused=unused)


def _open(
    tokenizer: Tokenizer, train_files: list[Path], val_files: list[Path], val_fraction: float
) -> Corpus:
    train, train_hash = shards.open_shards(train_files, tokenizer)
    val = None
    val_hash = ""
    if val_files:
        val, val_hash = shards.open_shards(val_files, tokenizer)
    elif val_fraction:
        train, val = train.split_for_validation(val_fraction)
    fingerprint = digest(train_hash, val_hash, len(train))
    return Corpus(tokenizer, train, val, fingerprint, train_files[0].parent)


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


def _check_size(split: Split, context: int, name: str, advice: str = "") -> None:
    if isinstance(split, Examples):
        if len(split.rows(context)) == 0:
            raise XtrainError(f"{name} has no completion to predict. Add examples{advice}")
    elif len(split) <= context:
        raise too_short(name, len(split), context, advice)


def _with_template(corpus: Corpus) -> Corpus:
    """The tokenizer keeps the template that wrote the conversations, for checkpoints to store."""
    tokenizer = copy.copy(corpus.tokenizer)  # the one that was given stays as it is
    tokenizer.chat_template = tokenizer.chat_template or BUILT_IN
    whose = "the built-in" if tokenizer.chat_template == BUILT_IN else "the model's own"
    sources = (*corpus.sources, f"write conversations by {whose} chat template")
    return replace(corpus, tokenizer=tokenizer, sources=sources)


def _notes_on_examples(corpus: Corpus, context: int) -> Iterator[str]:
    for name, split in (("training", corpus.train), ("validation", corpus.val)):
        if not isinstance(split, Examples):
            continue
        if cut := split.count_cut_examples(context):
            prompts = split.count_cut_prompts(context)
            how_many = f"{prompts:,}" if prompts else "none"
            yield (
                f"{cut:,} of {len(split.index):,} {name} examples are cut to fit "
                f"model.context = {context}, and {how_many} of their prompts lose their start"
            )
        if not corpus.tokenizer.end_tokens:
            yield "the tokenizer has no end token, so the model cannot learn to stop"


def _unused_keys(data: DataConfig, tokenizer_given: bool, has_val_files: bool) -> dict[str, str]:
    """The keys that have no effect, each with the reason."""
    unused = {}
    if tokenizer_given:
        unused["data.tokenizer"] = unused["data.vocab_size"] = "the model brings its tokenizer"
    elif data.tokenizer != "bpe":
        unused["data.vocab_size"] = 'data.tokenizer is not "bpe"'
    if has_val_files:
        unused["data.val_fraction"] = "whole files are held out"
    if not is_url(data.path):
        unused["data.sha256"] = "data.path is not a URL"
    if data.path == BUILTIN and data.val_path in ("", BUILTIN):
        unused["data.encoding"] = f"{BUILTIN} is UTF-8"
    return unused
