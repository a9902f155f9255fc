"""From the [data] section of a config to what a run trains on: a tokenizer and two splits."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xtrain.config import DataConfig
from xtrain.data import shards
from xtrain.data.cache import digest
from xtrain.data.examples import Conversations, Examples, Packed, PackedText, lengths
from xtrain.data.from_text import TextSplits
from xtrain.data.mixture import Mixture, members
from xtrain.data.sources import (
    BUILTIN,
    Selection,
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
    """A tokenizer, and the training and validation splits that it has tokenized."""

    tokenizer: Tokenizer
    train: Split
    val: Split | None
    fingerprint: str  # a hash of the tokens, which does not depend on where they are stored
    folder: Path  # the folder that holds the training shards
    sources: tuple[str, ...] = ()  # a line for each split: which files were read, and how
    notes: tuple[str, ...] = ()  # what was left out, cut or changed
    # the keys that had no effect, each with the reason
    unused: dict[str, str] = field(default_factory=dict, compare=False)
    mixed: tuple[tuple[str, "Corpus"], ...] = ()  # with data.mix: each path, and its corpus

    def passes(self, steps: int, batch: int, context: int) -> float:
        """The number of epochs: how many times these steps go over the training split."""
        return self.train.epochs(steps * batch, context)

    def trains_on(self, kind: type[Split]) -> bool:
        """Whether the training split, or one of those mixed in it, is of this kind."""
        return any(isinstance(split, kind) for split in members(self.train))

    def added_targets(self, context: int) -> list[int]:
        """The added tokens, such as the end of a turn, that the first examples teach."""
        added = set(self.tokenizer.backend.get_added_tokens_decoder())
        targets: set[int] = set()
        for split in members(self.train):
            if isinstance(split, Examples):
                targets.update(np.unique(split.windows(context, limit=1 << 20)[1]).tolist())
        return sorted(added & targets)

    def packed(self, context: int) -> "Corpus":
        """The same examples, packed several to a sequence. `Packed` describes its batches."""
        if not self.trains_on(Examples):
            raise XtrainError("only prompts and completions, or conversations, can be packed")
        val = None if self.val is None else _packed(self.val, context)
        return replace(self, train=_packed(self.train, context), val=val)

    def describe(self, steps: int, batch: int, context: int) -> list[str]:
        """The header's lines on the data. Those of a mixture give each share, and its epochs."""
        seen = f"{len(self.train):,} tokens; {steps:,} steps see {steps * batch * context:,}"
        if not isinstance(self.train, Mixture):
            first = f"{seen}, which is {self.passes(steps, batch, context):.2f} epochs"
            return [first, *self.sources, *self.describe_rows(context)]
        lines = [f"{seen}, from {len(self.mixed)} corpora"]
        epochs = self.train.epochs_of_each(steps * batch, context)
        for i, (path, corpus) in enumerate(self.mixed):
            split = self.train.splits[i]
            share = f"{100 * self.train.shares[i]:.3g}%"
            lines.append(f"{share} from {path}: {len(split):,} tokens, {epochs[i]:.2f} epochs")
            lines += [f"  {line}" for line in [*corpus.sources, *_describe_rows(split, context)]]
        return lines

    def describe_rows(self, context: int) -> list[str]:
        """The header's line on how full the training sequences are. Running text has no line."""
        return [line for split in members(self.train) for line in _describe_rows(split, context)]


def _packed(split: Split, context: int) -> Split:
    if isinstance(split, Mixture):
        return Mixture([_packed(member, context) for member in split.splits], split.weights)
    return Packed(split, context) if isinstance(split, Examples) else PackedText(*split.parts)


def _describe_rows(split: Split, context: int) -> list[str]:
    if isinstance(split, Packed):
        examples = split.examples
        how = "packed into"
        sequences = len(split.sequences)
    elif isinstance(split, Examples):
        examples = split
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


class _Source(NamedTuple):
    """One corpus, before it is tokenized."""

    data: DataConfig
    train: Selection
    val: Selection
    text: TextSplits | None  # None for token shards


def prepare(data: DataConfig, context: int, tokenizer: Tokenizer | None = None) -> Corpus:
    """Find, tokenize and open a corpus. A given `tokenizer` takes the place of data.tokenizer."""
    tokenizer_given = tokenizer is not None
    try:
        if not tokenizer_given and data.tokenizer not in ("byte", "char", "bpe"):
            tokenizer = _load_tokenizer(data.tokenizer)
        key = "a path in data.mix" if data.mix else "data.path"
        sources = [_find(each, key, context) for each in data.corpora()]
        tokenizer = _shared_tokenizer(sources, tokenizer)
        corpora = [_corpus_of(source, tokenizer, tokenizer_given, context) for source in sources]
    except OSError as error:
        raise XtrainError(f"cannot read {error.filename or 'the data'}: {error.strerror}") from None
    return _mixed(data, corpora) if data.mix else corpora[0]


def _find(data: DataConfig, key: str, context: int) -> _Source:
    train, val = train_and_val(data, key)
    if are_shards(train.files + val.files):
        return _Source(data, train, val, None)
    for files in (train.files, val.files):
        if files and are_shards(files):
            raise XtrainError(f"{files[0]} is a token shard, which cannot be mixed with text files")
    return _Source(data, train, val, TextSplits(data, train, val, context))


def _shared_tokenizer(sources: list[_Source], tokenizer: Tokenizer | None) -> Tokenizer:
    """Shards decide it, since they cannot be made again. Otherwise it is made from all the text."""
    texts = [source.text for source in sources if source.text]
    for text in texts:
        text.also_held_out = [other for other in texts if other is not text]
    for data, train, val, _ in (source for source in sources if not source.text):
        tokenizer = _choose_tokenizer(data, train.files + val.files, tokenizer)
    return tokenizer or texts[0].tokenizer()


def _corpus_of(source: _Source, tokenizer: Tokenizer, is_given: bool, context: int) -> Corpus:
    data, train, val, text = source
    if text:
        corpus = _from_text(text, tokenizer)
    else:
        corpus = _from_shards(data, train.files, val.files, tokenizer)
    _check_size(corpus.train, context, f"the training split of {data.path}")
    if corpus.val is not None:
        name = data.val_path or f"the validation split of {data.path}"
        advice = "" if val.files else ", or raise data.val_fraction (0 turns validation off)"
        _check_size(corpus.val, context, name, advice)
    if isinstance(corpus.train, Conversations) or isinstance(corpus.val, Conversations):
        corpus = _with_template(corpus)
    notes = (*train.notes, *val.notes, *corpus.notes, *_notes_on_examples(corpus, context))
    unused = _unused_keys(data, is_given, bool(val.files)) | corpus.unused
    return replace(corpus, notes=tuple(dict.fromkeys(notes)), unused=unused)


def _mixed(data: DataConfig, corpora: list[Corpus]) -> Corpus:
    weights = [entry["weight"] for entry in data.mix]
    mixed = tuple(zip([entry["path"] for entry in data.mix], corpora, strict=True))
    train = Mixture([corpus.train for corpus in corpora], weights)

    # Corpora that have one val_path have one validation split, which counts once.
    val_splits: dict[object, Split] = {}
    val_weights: dict[object, float] = {}
    for index, (each, corpus) in enumerate(zip(data.corpora(), corpora, strict=True)):
        if corpus.val is not None:
            key = each.val_path or index
            val_splits.setdefault(key, corpus.val)
            val_weights[key] = val_weights.get(key, 0) + weights[index]
    val = Mixture([*val_splits.values()], [*val_weights.values()]) if val_splits else None

    templates = {corpus.tokenizer.chat_template: corpus.tokenizer for corpus in corpora}
    if len(templates.keys() - {""}) > 1:
        raise XtrainError("data.mix has shards that were made with different chat templates")
    first = corpora[0]
    unused = {
        key: why for key, why in first.unused.items() if all(key in x.unused for x in corpora)
    }
    return Corpus(
        tokenizer=templates[max(templates)],  # the one with a template, if there is one
        train=train,
        val=val,
        fingerprint=digest([corpus.fingerprint for corpus in corpora], train.shares),
        folder=first.folder,
        sources=tuple(line for corpus in corpora for line in corpus.sources),
        notes=tuple(f"{path}: {note}" for path, corpus in mixed for note in corpus.notes),
        unused=unused | dict.fromkeys(["data.path", "data.sha256"], "data.mix names the corpora"),
        mixed=mixed,
    )


def _load_tokenizer(source: str) -> Tokenizer:
    path = download(source) if is_url(source) else os.path.expanduser(source)
    if not os.path.exists(path):
        raise XtrainError(
            f'data.tokenizer = {source!r}: expected "byte", "char", "bpe", '
            "or the path or URL of a tokenizer.json"
        )
    return Tokenizer.from_file(path)


def _from_text(text: TextSplits, tokenizer: Tokenizer) -> Corpus:
    files = text.shard_files(tokenizer)
    try:
        corpus = _open(tokenizer, files[:1], files[1:], val_fraction=0)
    except (XtrainError, FileNotFoundError) as error:
        raise XtrainError(f"{error}. Delete {files[0].parent} to have it made again") from None
    sources, notes, unused = text.account(tokenizer)
    return replace(corpus, sources=sources, notes=notes, unused=unused)


def _from_shards(
    data: DataConfig, train_files: list[Path], val_files: list[Path], tokenizer: Tokenizer
) -> Corpus:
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
    sources = (*corpus.sources, f"format conversations with {whose} chat template")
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
        unused["data.val_fraction"] = "whole files are the validation split"
    if not is_url(data.path):
        unused["data.sha256"] = "data.path is not a URL"
    if data.path == BUILTIN and data.val_path in ("", BUILTIN):
        unused["data.encoding"] = f"{BUILTIN} is UTF-8"
    return unused
