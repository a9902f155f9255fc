"""From the [data] section of a config to a checked corpus."""

import copy
import os
from collections.abc import Iterator
from dataclasses import replace

from xtrain.config import DataConfig
from xtrain.data.corpus import Corpus
from xtrain.data.examples import Conversations, Examples
from xtrain.data.from_shards import corpus_from_shards
from xtrain.data.from_text import NoText, corpus_from_text
from xtrain.data.messages import BUILT_IN
from xtrain.data.selection import Selection, are_shards, train_and_val
from xtrain.data.sources import BUILTIN, download, is_url
from xtrain.data.splits import Split
from xtrain.data.text_splits import TextSplits
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError


def prepare(data: DataConfig, context: int, tokenizer: Tokenizer | None = None) -> Corpus:
    """Find, tokenize and open a corpus. A given `tokenizer` takes the place of data.tokenizer."""
    tokenizer_given = tokenizer is not None
    try:
        if not tokenizer_given and data.tokenizer not in ("byte", "char", "bpe"):
            tokenizer = _load_tokenizer(data.tokenizer)
        train, val = train_and_val(data)
        corpus = _open(data, train, val, tokenizer)
    except NoText:
        raise _too_short(data.path, 0, context) from None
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


def _open(
    data: DataConfig, train: Selection, val: Selection, tokenizer: Tokenizer | None
) -> Corpus:
    if are_shards(train.files + val.files):
        return corpus_from_shards(data, train.files, val.files, tokenizer)
    for files in (train.files, val.files):
        if files and are_shards(files):
            raise XtrainError(f"{files[0]} is a token shard, which cannot be mixed with text files")
    return corpus_from_text(TextSplits(data, train, val), tokenizer)


def _check_size(split: Split, context: int, name: str, advice: str = "") -> None:
    if isinstance(split, Examples):
        if len(split.rows(context)) == 0:
            raise XtrainError(f"{name} has no completion to predict. Add examples{advice}")
    elif len(split) <= context:
        raise _too_short(name, len(split), context, advice)


def _too_short(name: str, tokens: int, context: int, advice: str = "") -> XtrainError:
    return XtrainError(
        f"{name} has {tokens:,} tokens and needs at least {context + 1:,}. "
        f"Add text, or lower model.context{advice}"
    )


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
