"""The bytes that each token stands for. A token may hold half a character, so text will not do."""

import codecs
import re
from collections.abc import Sequence

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers


def byte_letters() -> dict[str, int]:
    """Byte-level JSON spells a printable byte as its Latin-1 character, the rest from U+0100 up."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    return {letter: byte for byte, letter in enumerate(letters)}


def as_the_model_sees(backend: tokenizers.Tokenizer, text: str) -> str:
    """After the normalizer and the pre-tokenizer."""
    if backend.normalizer is not None:
        text = backend.normalizer.normalize_str(text)
    if backend.pre_tokenizer is not None:
        text = "".join(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
    return text


class Spelling(dict[int, bytes]):
    """From an id to its bytes in the middle of a text, worked out when first asked for."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._letters = byte_letters()
        self._added = backend.get_added_tokens_decoder()
        self._join = backend.decoder.decode if backend.decoder else " ".join
        # What the decoder makes of these two samples shows how it spells a byte.
        self._byte_level = self._join(["Ã©"]) == "é"
        self._byte_fallback = self._join(["<0x41>"]) == "A"
        # SentencePiece puts a space before a text, so that the first word looks like any other.
        self.adds_space = self._spell(as_the_model_sees(backend, "a")).startswith(b" ")

    def __missing__(self, index: int) -> bytes:
        token = self._backend.id_to_token(index) or ""
        if self._byte_level and index in self._added:  # an added token is stored as plain text
            self[index] = token.encode()
        else:
            self[index] = self._spell(token)
        return self[index]

    def _spell(self, token: str) -> bytes:
        if self._byte_level and set(token) <= self._letters.keys():
            return bytes(self._letters[letter] for letter in token)
        if self._byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        # A decoder treats the ends of a text specially, so the token goes between two others.
        after = len(self._join(["a", "a"])) - 1
        return self._join(["a", token, "a"])[1:-after].encode()

    def opening(self, index: int) -> bytes:
        """As the first token of a text."""
        return self[index].removeprefix(b" ") if self.adds_space else self[index]

    def count(self, ids: np.ndarray, opening: bool = False) -> int:
        """The bytes of all these ids together. A special token has none."""
        spell = self.opening if opening else self.__getitem__
        different, counts = np.unique(ids, return_counts=True)
        return sum(
            len(spell(index)) * count
            for index, count in zip(different.tolist(), counts.tolist(), strict=True)
            if not (index in self._added and self._added[index].special)
        )


class DecodeStream:
    """A token can end in the middle of a character, so text is held back until it is whole."""

    def __init__(self, spelling: Spelling, prompt: Sequence[int]) -> None:
        self._spelling = spelling
        self._opening = not prompt
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # The prompt may end inside a character, which has at most four bytes.
        self._utf8.decode(b"".join(spelling[token] for token in prompt[-4:]))

    def step(self, token: int) -> str:
        spelt = self._spelling.opening(token) if self._opening else self._spelling[token]
        self._opening = False
        return self._utf8.decode(spelt)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
