"""Tokens that a folder names beside its tokenizer.json. transformers adds them as it loads."""

from typing import Any

import tokenizers
from tokenizers import AddedToken

from xtrain.data import Tokenizer
from xtrain.errors import XtrainError

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def with_added_tokens(tokenizer: Tokenizer, settings: dict[str, Any], rows: int) -> Tokenizer:
    """`settings` are those of tokenizer_config.json. A token that comes after the embedding's
    `rows`, as a pad token may, is one that the model cannot take, so it stays plain text."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    before, special = backend.to_str(), _special(settings)
    numbered = {int(i): entry for i, entry in (settings.get("added_tokens_decoder") or {}).items()}
    for index, entry in sorted(numbered.items()):
        bare = len(entry) == 1 and index in backend.get_added_tokens_decoder()  # no flags to set
        if index < rows and not bare:
            token = _token(entry, entry["content"] in special)
            backend.add_tokens([token])
            if (found := backend.token_to_id(token.content)) != index:
                raise XtrainError(
                    f"it gives {token.content!r} the id {index}, and the tokenizer {found}"
                )
    for name, entry in special.items():
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        fits = backend.token_to_id(name) is not None or backend.get_vocab_size() < rows
        if fits and name not in added:
            backend.add_tokens([_token(entry, special=True)])
    return tokenizer if backend.to_str() == before else Tokenizer(backend)


def roles(tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    """What a chat template means by `bos_token` and its kin, as far as the vocabulary has them."""
    entries = {role: settings.get(role) for role in _ROLES}
    names = {role: x["content"] if isinstance(x, dict) else x for role, x in entries.items()}
    return {role: x for role, x in names.items() if isinstance(x, str) and x in tokenizer.vocab}


def _special(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, in the order in which they get their ids. Each is a string, or has flags too."""
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    entries = [settings.get(key) for key in [*_ROLES, *settings] if key.endswith("_token")]
    entries += more.values() if isinstance(more, dict) else more
    entries = [{"content": entry} if isinstance(entry, str) else entry for entry in entries]
    return {entry["content"]: entry for entry in entries if isinstance(entry, dict)}


def _token(entry: dict[str, Any], special: bool) -> AddedToken:
    flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags | ({"special": True} if special else {}))
