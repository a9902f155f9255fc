"""Text to token ids and back. Every kind is a `tokenizers` JSON, which transformers can load."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import decoders, models, pre_tokenizers, trainers

from xtrain.config import MAX_VOCABULARY
from xtrain.data.spelling import DecodeStream, Spelling, as_the_model_sees, byte_letters
from xtrain.errors import XtrainError

END_OF_TEXT = "<|endoftext|>"
MAX_JSON_BYTES = 64 << 20
# Our keys in a tokenizer.json. They go under "model", where the library ignores unknown keys.
_ENDS_KEY = "xtrain_end_tokens"
_CHAT_KEY = "xtrain_chat"
_HUB_KEY = "xtrain_hub"
_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_NO_TOKEN = -2  # equals no id, nor the -1 of an ignored target
# For each step that treats the start of a text specially, the settings that turn that off.
_NOT_AT_THE_START: dict[str, dict] = {
    "Prepend": {"prepend": ""},
    "Strip": {"strip_left": False},
    "Metaspace": {"prepend_scheme": "never"},
    "ByteLevel": {"add_prefix_space": False},
}


def shared_length(*sequences: Sequence[object]) -> int:
    """How many characters or ids at their start are the same in all of them."""
    for i, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return i
    return min(map(len, sequences))


class Tokenizer:
    """Turns text into token ids and back.

    Make one with `from_bytes`, `from_characters`, `train_bpe`, `from_file` or `from_json`. Its
    attributes are `vocab_size`; `begin_tokens`, which go before every text; `end_tokens`, any of
    which ends a text, and of which `end_of_text` is the first; a `fingerprint`; and a model's
    `chat_template`, `named_templates` and `generation_config`.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # Settings meant for classifiers would cut text short, pad it, or encode it at random.
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, models.BPE):
            backend.model.dropout = None
        self.backend = backend
        self.vocab: dict[str, int] = backend.get_vocab()
        self.vocab_size: int = max(self.vocab.values(), default=-1) + 1
        if not 1 <= self.vocab_size <= MAX_VOCABULARY:
            raise XtrainError(f"{self.vocab_size:,} tokens: expected 1 to {MAX_VOCABULARY:,}")

        added = {token.content: i for i, token in backend.get_added_tokens_decoder().items()}
        self._default_ends = tuple(added[name] for name in _END_NAMES if name in added)[:1]
        self.end_tokens: tuple[int, ...] = self._default_ends  # any of them ends a text
        self.begin_tokens: tuple[int, ...] = _begin_tokens(backend)  # these go before every text
        if any(index >= self.vocab_size for index in self.begin_tokens):
            raise XtrainError("its post_processor adds a token that is not in the vocabulary")

        self.chat_template = ""  # in Jinja
        self.named_templates: dict[str, str] = {}  # its others, such as "tool_use"
        self.template_tokens: dict[str, str] = {}  # what the template means by bos_token, ...
        self.generation_config: dict[str, Any] = {}  # for transformers. An export passes it on
        self.hub_settings: dict[str, dict[str, Any]] = {}  # and these too: see hub/settings.py
        self._checked_characters: set[str] = set()

    @property
    def end_of_text(self) -> int | None:
        """The end token that is written after a document."""
        return self.end_tokens[0] if self.end_tokens else None

    @end_of_text.setter
    def end_of_text(self, index: int | None) -> None:
        self.end_tokens = () if index is None else (index,)

    # ---- Making and storing one ----

    @classmethod
    def from_bytes(cls) -> "Tokenizer":
        """Ids 0 to 255 are the bytes of UTF-8, and 256 is the end of text."""
        backend = _byte_level(models.BPE(byte_letters() | {END_OF_TEXT: 256}, []))
        backend.add_special_tokens([END_OF_TEXT])
        return cls(backend)

    @classmethod
    def from_characters(cls, characters: Iterable[str], end_of_text: bool = False) -> "Tokenizer":
        """One token for each different character, in code point order."""
        special = [END_OF_TEXT] if end_of_text else []
        vocab = {token: index for index, token in enumerate(sorted(set(characters)) + special)}
        backend = tokenizers.Tokenizer(models.BPE(vocab, []))  # no merges, so characters stay apart
        backend.decoder = decoders.Fuse()
        backend.add_special_tokens(special)
        return cls(backend)

    @classmethod
    def train_bpe(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """Start from bytes, and merge the commonest pair until there are `vocab_size` tokens."""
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
        return cls(backend)

    @classmethod
    def from_json(cls, text: str) -> "Tokenizer":
        """Read the text of a tokenizer.json."""
        with library_errors("not a usable tokenizer.json"):
            tokenizer = cls(tokenizers.Tokenizer.from_str(text))
            if '"xtrain_' in text:  # parsing a large file a second time is slow
                tokenizer._restore_our_keys(json.loads(text)["model"])
            return tokenizer

    @classmethod
    def from_file(cls, path: str | Path) -> "Tokenizer":
        """Read a tokenizer.json, or the one in a folder."""
        path = Path(path, "tokenizer.json") if os.path.isdir(path) else Path(path)
        try:
            if not path.is_file() or path.stat().st_size > MAX_JSON_BYTES:
                raise XtrainError(f"expected a tokenizer.json of up to {MAX_JSON_BYTES >> 20} MiB")
            return cls.from_json(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, XtrainError) as error:
            raise XtrainError(f"{path}: {error}") from None

    def to_json(self, chat: bool = True) -> str:
        """The text of a tokenizer.json. `chat=False` leaves out templates and hub settings."""
        our_keys: dict[str, object] = {}
        chat_settings = self.chat_template, self.template_tokens, self.generation_config
        if chat and any(chat_settings):
            # As one string, since the library's parser is stricter than the one that read these.
            our_keys[_CHAT_KEY] = json.dumps(chat_settings)
        if chat and (self.named_templates or self.hub_settings):
            our_keys[_HUB_KEY] = json.dumps(
                [self.named_templates, self.hub_settings], sort_keys=True
            )
        if self.end_tokens != self._default_ends:
            our_keys[_ENDS_KEY] = self.end_tokens
        if not our_keys:
            return self.backend.to_str()
        spec = json.loads(self.backend.to_str())
        spec["model"] |= our_keys
        return json.dumps(spec, ensure_ascii=False)

    def _restore_our_keys(self, stored: dict[str, Any]) -> None:
        if (ends := stored.get(_ENDS_KEY)) is not None:
            if not all(type(end) is int and 0 <= end < self.vocab_size for end in ends):
                raise ValueError(f"{_ENDS_KEY} must list ids of the vocabulary")
            self.end_tokens = tuple(ends)
        if _CHAT_KEY in stored:
            types = tuple[str, dict[str, str], dict[str, Any]]
            chat_settings = msgspec.convert(json.loads(stored[_CHAT_KEY]), types)
            self.chat_template, self.template_tokens, self.generation_config = chat_settings
        if _HUB_KEY in stored:
            hub_types = tuple[dict[str, str], dict[str, dict[str, Any]]]
            from_hub = msgspec.convert(json.loads(stored[_HUB_KEY]), hub_types)
            self.named_templates, self.hub_settings = from_hub

    @cached_property
    def fingerprint(self) -> str:
        """A hash of how text becomes ids. The end tokens and the template are no part of it."""
        return hashlib.sha256(self.backend.to_str().encode()).hexdigest()

    def special_token_roles(self) -> dict[str, str]:
        """The special tokens by the names that transformers and chat templates have for them."""
        roles = {}
        if self.begin_tokens:
            roles["bos_token"] = self.decode(self.begin_tokens[:1])
        if self.end_tokens:
            roles["eos_token"] = self.decode(self.end_tokens[:1])
        return roles | self.template_tokens

    # ---- Text to ids ----

    def encode(self, text: str) -> np.ndarray:
        """The int32 ids, with no token added. A special token's name becomes that token."""
        ids = self.encode_unchecked([text])[0]
        self.refuse_unknown(text, ids)
        return ids

    def encode_prompt(self, text: str) -> np.ndarray:
        """The ids of a text from its very start, as in training: after `begin_tokens`."""
        return self.with_begin_tokens(self.encode(text))

    def with_begin_tokens(self, ids: np.ndarray) -> np.ndarray:
        if tuple(ids[: len(self.begin_tokens)]) == self.begin_tokens:
            return ids
        return np.concatenate([self.begin_tokens, ids], dtype=np.int32)

    @cached_property
    def continuing(self) -> "Tokenizer":
        """For text that goes on from other text: it puts no space first, and strips none."""
        if self.kind != "other":
            return self
        spec = json.loads(self.backend.to_str())
        normalizers = _steps(spec["normalizer"])
        splitters = _steps(spec["pre_tokenizer"])
        # After a split that removes the spaces, the added space is all that parts the words.
        spaces_removed = any(step["type"] == "WhitespaceSplit" for step in splitters)
        steps = normalizers if spaces_removed else normalizers + splitters
        before = json.dumps(steps)
        for step in steps:
            step.update(_NOT_AT_THE_START.get(step["type"], {}))  # this changes `spec`
        if json.dumps(steps) == before:
            return self
        kept = [step for step in normalizers if step["type"] != "Prepend"]
        spec["normalizer"] = {"type": "Sequence", "normalizers": kept}
        return Tokenizer.from_json(json.dumps(spec))

    def encode_unchecked(self, texts: list[str]) -> list[np.ndarray]:
        """Several texts at once, on every core. It is for the caller to `refuse_unknown`."""
        with library_errors("cannot tokenize the text"):
            if self.kind != "other":
                return [self._encode_with_numpy(text) for text in texts]
            for text in texts:
                text.encode()  # names a lone surrogate, where the library would not
                self.refuse_dropped(text)
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.int32) for encoding in encodings]

    @cached_property
    def kind(self) -> Literal["byte", "char", "other"]:
        """NumPy encodes the first two kinds far faster. They are recognised by making them anew."""
        if any(len(token) != 1 and token != END_OF_TEXT for token in self.vocab):
            return "other"
        if self.fingerprint == Tokenizer.from_bytes().fingerprint:
            return "byte"
        characters = self.vocab.keys() - {END_OF_TEXT}
        anew = Tokenizer.from_characters(characters, bool(self._default_ends))
        return "char" if self.fingerprint == anew.fingerprint else "other"

    def _encode_with_numpy(self, text: str) -> np.ndarray:
        documents = text.split(END_OF_TEXT) if self._default_ends else [text]
        parts: list[ArrayLike] = []
        for document in documents:
            if self.kind == "byte":
                ids = np.frombuffer(document.encode(), np.uint8)
            else:
                ids = self._id_of_code_point[np.frombuffer(document.encode("utf-32-le"), "<u4")]
                if (ids < 0).any():
                    raise _not_in_vocabulary(document[ids.argmin()])
            parts += [ids, self._default_ends]
        return np.concatenate(parts[:-1], dtype=np.int32)

    @cached_property
    def _id_of_code_point(self) -> np.ndarray:
        table = np.full(sys.maxunicode + 1, -1, np.int32)
        for token, index in self.vocab.items():
            if len(token) == 1:
                table[ord(token)] = index
        return table

    # ---- Refusing text that would be lost ----

    @cached_property
    def unknown_token(self) -> int | None:
        """The token, such as <unk>, that takes the place of text which has no token."""
        model = self.backend.model
        if isinstance(model, models.Unigram):
            return json.loads(self.backend.to_str())["model"]["unk_id"]
        return self.vocab.get(model.unk_token)

    def refuse_unknown(self, text: str, ids: np.ndarray, skip: int = 0) -> None:
        """`ids` are those of the text, from its token `skip` on. The text itself may say <unk>."""
        if self.unknown_token is None or self.unknown_token not in ids:
            return
        offsets = self.backend.encode(text, add_special_tokens=False).offsets
        for place in np.flatnonzero(ids == self.unknown_token):
            start, stop = offsets[place + skip]
            if text[start:stop].strip() != self.backend.id_to_token(self.unknown_token):
                raise _not_in_vocabulary(text[start:stop])

    def refuse_dropped(self, text: str) -> None:
        for character in sorted(set(text) - self._checked_characters, reverse=True):
            if not self._drops(character):
                self._checked_characters.add(character)
                continue
            # The character may still be part of an added token's name.
            names = [token.content for token in self.backend.get_added_tokens_decoder().values()]
            if character in re.sub("|".join(map(re.escape, names)), "", text):
                raise _not_in_vocabulary(character)

    def _drops(self, character: str) -> bool:
        letters = as_the_model_sees(self.backend, character)
        if not letters:
            return character.isalnum()  # a normalizer may well remove a space or an accent
        # A BPE with no unknown token passes over a letter that it lacks, and says nothing.
        model = self.backend.model
        if isinstance(model, models.BPE) and self.unknown_token is None:
            return not all(map(model.tokenize, letters))
        return False

    # ---- Ids to text ----

    def decode(self, ids: ArrayLike) -> str:
        """The text of these ids, including any special tokens."""
        return self.backend.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False)

    def stream(self, after: Sequence[int] | np.ndarray = ()) -> DecodeStream:
        """A decoder whose `step(id)` and `flush()` return text, and never half a character.

        `after` is the prompt's ids, which can decide whether the text starts with a space.
        """
        prompt = tuple(map(int, after))
        return DecodeStream(self._spelling, () if prompt == self.begin_tokens else prompt)

    def count_bytes(self, ids: ArrayLike, after: ArrayLike | None = None) -> int:
        """The UTF-8 bytes that these tokens stand for. Special tokens and -1 stand for none.

        `after` holds the token before each one. Without it, `ids` are a text from its start.
        """
        flat = np.asarray(ids, np.int64).ravel()
        before_text = self.end_tokens[0] if self.end_tokens else _NO_TOKEN
        if self.begin_tokens:
            before_text = self.begin_tokens[-1]
        previous = np.append(before_text, flat)[:-1] if after is None else np.ravel(after)
        opens_a_text = previous == before_text
        counted = flat >= 0
        opening_bytes = self._spelling.count(flat[counted & opens_a_text], opening=True)
        return opening_bytes + self._spelling.count(flat[counted & ~opens_a_text])

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self.backend)


def _not_in_vocabulary(text: str) -> XtrainError:
    code = f" (U+{ord(text):04X})" if len(text) == 1 else ""
    return XtrainError(f"{text[:40]!r}{code} is not in the vocabulary, and would be lost")


@contextmanager
def library_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a Rust panic is not even an Exception
        raise XtrainError(f"{what}: {str(error)[:300]}") from None


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _begin_tokens(backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    """What the post-processor puts before a text, found by letting it process one."""
    if backend.post_processor is None:
        return ()
    trial = tokenizers.Tokenizer(models.BPE({"a": 0}, []))
    trial.post_processor = backend.post_processor
    encoding = trial.encode("a")
    return tuple(encoding.ids[: encoding.special_tokens_mask.index(0)])


def _steps(stage: dict | None) -> list[dict]:
    """A normalizer or pre-tokenizer in JSON, as a flat list."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    children = stage.get("normalizers") or stage.get("pretokenizers", [])
    return [step for child in children for step in _steps(child)]
