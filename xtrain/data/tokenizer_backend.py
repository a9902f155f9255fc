"""Building and inspecting the `tokenizers` library's object, which a `Tokenizer` wraps."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from xtrain.data.spelling import byte_letters
from xtrain.errors import XtrainError

END_OF_TEXT = "<|endoftext|>"
# For each step that treats the start of a text specially, the settings that turn that off.
_NOT_AT_THE_START: dict[str, dict] = {
    "Prepend": {"prepend": ""},
    "Strip": {"strip_left": False},
    "Metaspace": {"prepend_scheme": "never"},
    "ByteLevel": {"add_prefix_space": False},
}


@contextmanager
def library_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a Rust panic is not even an Exception
        raise XtrainError(f"{what}: {str(error)[:300]}") from None


def byte_backend() -> tokenizers.Tokenizer:
    backend = _byte_level(models.BPE(byte_letters() | {END_OF_TEXT: 256}, []))
    backend.add_special_tokens([END_OF_TEXT])
    return backend


def char_backend(characters: list[str], end_of_text: bool) -> tokenizers.Tokenizer:
    special = [END_OF_TEXT] if end_of_text else []
    vocab = {token: index for index, token in enumerate(characters + special)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, []))  # with no merges, characters stay apart
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(special)
    return backend


def bpe_backend(texts: Iterable[str], vocab_size: int) -> tokenizers.Tokenizer:
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    # The trainer rewrites a whole word at each merge, so text with no spaces is cut up.
    texts = (re.sub(r"\w{64}", rf"\g<0>{END_OF_TEXT}", text) for text in texts)
    parts = (part for text in texts for part in text.split(END_OF_TEXT))
    backend.train_from_iterator(parts, trainer)
    return backend


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def begin_tokens_of(backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    """What the post-processor puts before a text, found by letting it process one."""
    if backend.post_processor is None:
        return ()
    trial = tokenizers.Tokenizer(models.BPE({"a": 0}, []))
    trial.post_processor = backend.post_processor
    encoding = trial.encode("a")
    return tuple(encoding.ids[: encoding.special_tokens_mask.index(0)])


def continuing_json(backend: tokenizers.Tokenizer) -> str | None:
    """The JSON of a backend that treats the start of a text as its middle, or None if this does."""
    spec = json.loads(backend.to_str())
    normalizers = _steps(spec["normalizer"])
    splitters = _steps(spec["pre_tokenizer"])
    # After a split that removes the spaces, the added space is all that parts the words.
    spaces_removed = any(step["type"] == "WhitespaceSplit" for step in splitters)
    steps = normalizers if spaces_removed else normalizers + splitters
    before = json.dumps(steps)
    for step in steps:
        step.update(_NOT_AT_THE_START.get(step["type"], {}))  # this changes `spec`
    if json.dumps(steps) == before:
        return None
    kept = [step for step in normalizers if step["type"] != "Prepend"]
    spec["normalizer"] = {"type": "Sequence", "normalizers": kept}
    return json.dumps(spec)


def _steps(stage: dict | None) -> list[dict]:
    """A normalizer or pre-tokenizer in JSON, as a flat list."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    children = stage.get("normalizers") or stage.get("pretokenizers", [])
    return [step for child in children for step in _steps(child)]
