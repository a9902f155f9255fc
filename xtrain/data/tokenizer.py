"""Text to token ids and back. Every kind is a `tokenizers` JSON, which transformers can load."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import decoders, models, pre_tokenizers, trainers

from xtrain.config import MAX_VOCABULARY
from xtrain.errors import XtrainError

END_OF_TEXT = "<|endoftext|>"
MAX_JSON_BYTES = 64 << 20
_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer:
    """Make one with `from_bytes`, `from_characters`, `train_bpe`, `from_file` or `from_json`."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # Settings meant for classifiers would cut text short, pad it, or encode it at random.
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, models.BPE):
            backend.model.dropout = None
        self._backend = backend
        self._vocab: dict[str, int] = backend.get_vocab()
        self.vocab_size: int = max(self._vocab.values(), default=-1) + 1
        if not 1 <= self.vocab_size <= MAX_VOCABULARY:
            raise XtrainError(f"{self.vocab_size:,} tokens: expected 1 to {MAX_VOCABULARY:,}")
        added = {token.content: i for i, token in backend.get_added_tokens_decoder().items()}
        self.end_of_text: int | None = next((added[n] for n in _END_NAMES if n in added), None)

    @classmethod
    def from_bytes(cls) -> "Tokenizer":
        """Ids 0 to 255 are the bytes of UTF-8, and 256 is the end of text."""
        return cls(_byte_backend())

    @classmethod
    def from_characters(cls, characters: Iterable[str], end_of_text: bool = False) -> "Tokenizer":
        """One token for each different character, in code point order."""
        return cls(_char_backend(sorted(set(characters)), end_of_text))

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
        with _library_errors("not a usable tokenizer.json"):
            return cls(tokenizers.Tokenizer.from_str(text))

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

    def to_json(self) -> str:
        return self._backend.to_str()

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def encode(self, text: str) -> np.ndarray:
        """int32 ids. No token is added; a special token's name in the text becomes that token."""
        return self._encode_batch([text])[0]

    def decode(self, ids: ArrayLike) -> str:
        return self._backend.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False)

    def stream(self, after: Sequence[int] | np.ndarray = ()) -> "DecodeStream":
        """Decode one token at a time. `after` is the prompt: it can decide a leading space."""
        return DecodeStream(self, list(after[-8:]))

    def count_bytes(self, ids: ArrayLike) -> int:
        """The UTF-8 bytes that these tokens stand for. Special tokens and -1 stand for none."""
        flat = np.asarray(ids, np.int64).ravel()
        flat = flat[flat >= 0]
        if isinstance(self._backend.decoder, decoders.ByteLevel):
            return int(self._byte_lengths[flat].sum())  # exact even for half a character
        return len(self._backend.decode(flat.tolist(), skip_special_tokens=True).encode())

    @cached_property
    def _byte_lengths(self) -> np.ndarray:
        lengths = np.zeros(self.vocab_size, np.int32)
        lengths[list(self._vocab.values())] = [len(token) for token in self._vocab]
        for index, token in self._backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if token.special else len(token.content.encode())
        return lengths

    @cached_property
    def _kind(self) -> str:
        """The two kinds that NumPy can encode are recognised by making them again."""
        if all(len(token) == 1 or token == END_OF_TEXT for token in self._vocab):
            if self.to_json() == _byte_backend().to_str():
                return "byte"
            characters = sorted(self._vocab.keys() - {END_OF_TEXT})
            if self.to_json() == _char_backend(characters, self.end_of_text is not None).to_str():
                return "char"
        return "other"

    @cached_property
    def _id_of_code_point(self) -> np.ndarray:
        table = np.full(0x110000, -1, np.int32)
        for token, index in self._vocab.items():
            if len(token) == 1:
                table[ord(token)] = index
        return table

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        with _library_errors("cannot tokenize the text"):
            if self._kind != "other":
                return [self._encode_directly(text) for text in texts]
            for text in texts:
                text.encode()  # names a lone surrogate, where the library would not
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _encode_directly(self, text: str) -> np.ndarray:
        parts: list = []
        for part in [text] if self.end_of_text is None else text.split(END_OF_TEXT):
            if self._kind == "byte":
                ids = np.frombuffer(part.encode(), np.uint8)
            else:
                ids = self._id_of_code_point[np.frombuffer(part.encode("utf-32-le"), "<u4")]
                if (ids < 0).any():
                    missing = part[ids.argmin()]
                    raise XtrainError(
                        f"{missing!r} (U+{ord(missing):04X}) is not in the vocabulary"
                    )
            parts += [ids, [self.end_of_text]]
        return np.concatenate(parts[:-1], dtype=np.int32)


class DecodeStream:
    """A token can end in the middle of a character, so text is held back until it is whole."""

    def __init__(self, tokenizer: Tokenizer, shown: list[int]) -> None:
        self._decode = tokenizer.decode
        self._shown = shown
        self._held: list[int] = []

    def step(self, token: int) -> str:
        self._held.append(token)
        return "" if self._decode(self._shown + self._held).endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        text = self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
        self._shown, self._held = self._held or self._shown, []
        return text


@contextmanager
def _library_errors(what: str) -> Iterator[None]:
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


def _byte_backend() -> tokenizers.Tokenizer:
    # The JSON spells a printable byte as its Latin-1 character, and the rest from U+0100 up.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = _byte_level(models.BPE(vocab | {END_OF_TEXT: 256}, []))
    backend.add_special_tokens([END_OF_TEXT])
    return backend


def _char_backend(characters: list[str], end_of_text: bool) -> tokenizers.Tokenizer:
    special = [END_OF_TEXT] if end_of_text else []
    vocab = {token: index for index, token in enumerate(characters + special)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, []))  # with no merges, characters stay apart
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(special)
    return backend
