"""`model.options`: settings that only a model of your own knows, of any type that TOML has."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from xtrain.errors import XtrainError


class MissingOption(XtrainError, KeyError):
    __str__ = Exception.__str__  # a KeyError would put the message in quotes


def _noting(method: Callable[..., Any], by_name: bool) -> Any:
    def noted(self: "Options", *args: Any) -> Any:
        self.read.update(args[:1] if by_name else dict.keys(self))
        return method(self, *args)

    return noted


class Options(dict[str, Any]):
    """A dict that notes what is read from it, so that a misspelt name can be refused."""

    def __init__(self, values: Any = (), read: set[str] | None = None) -> None:
        super().__init__(dict.items(values) if isinstance(values, dict) else values)
        self.read = set() if read is None else read

    __getitem__, __contains__, get, pop, setdefault = (
        _noting(method, by_name=True)
        for method in (dict.__getitem__, dict.__contains__, dict.get, dict.pop, dict.setdefault)
    )
    items, values = (_noting(method, by_name=False) for method in (dict.items, dict.values))

    def __iter__(self) -> Iterator[str]:  # with this, `**options` and copies read by name too
        return super().__iter__()

    def __missing__(self, name: str) -> Any:
        given = f". The config has {', '.join(self)}" if self else ""
        raise MissingOption(f"the model reads model.options.{name}, which is not set{given}")

    def refuse_unread(self) -> None:
        if unread := [f"model.options.{name}" for name in self if name not in self.read]:
            known = ", ".join(sorted(map(str, self.read))) or "no options"
            raise XtrainError(f"nothing reads {', '.join(unread)}: the model asks for {known}")


def storable(options: Any) -> Any:
    """As they come back from config.toml and from a checkpoint, where a date is text."""
    import tomli_w

    try:
        plain = json.loads(json.dumps(msgspec.to_builtins(options)))
        tomli_w.dumps({"options": plain}).encode()
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None
    return plain


def typed(text: str) -> Any:
    """No key says what an option's type is, so its spelling does: TOML's, and else it is text."""
    word = text.strip()
    with suppress(ValueError, RecursionError):
        (value,) = tomllib.loads(f"value = {word}").values()
        return value
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if re.fullmatch(r"[+-]?(\.\d+|\d+\.)([eE][+-]?\d+)?", word):
        return float(word)
    if word.startswith(("[", "{")):
        raise XtrainError(
            f'{word[:200]!r} is not a TOML value. Write 0.5 for .5 and "word" for a word, '
            "and in a shell put the whole override in single quotes"
        )
    return text
