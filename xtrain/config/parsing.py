"""From what people type to checked values: the machinery behind `xtrain.config`."""

import difflib
import functools
import json
import numbers
import os
import re
import reprlib
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from xtrain.config import options
from xtrain.errors import XtrainError

MAX_CONFIG_BYTES = 1 << 20
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_BRACKETS = {"[": "]", "{": "}", '"""': '"""', "'''": "'''"}  # of values that can span lines

_short = reprlib.Repr()
_short.maxstring = 200
show = _short.repr


class Section(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """One [section] of a config. However it is built, each value is brought to its key's type."""

    def __post_init__(self) -> None:
        for key in types_of(type(self)):
            setattr(self, key, self.typed(key, getattr(self, key)))

    @classmethod
    def typed(cls, key: str, value: object) -> Any:
        kind = types_of(cls)[key]
        try:
            return msgspec.convert(_respell(value, kind), kind)
        except (ValueError, OverflowError, msgspec.ValidationError):
            raise cls._refusal(key, value, describe(kind)) from None

    def _require(self, condition: object, key: str, expected: str) -> None:
        if not condition:
            raise self._refusal(key, getattr(self, key), expected)

    @classmethod
    def _refusal(cls, key: str, value: object, expected: str) -> XtrainError:
        section = cls.__name__.removesuffix("Config").lower()
        return XtrainError(f"{section}.{key} = {show(value)}: expected {expected}")


@functools.cache
def types_of(struct: type) -> dict[str, Any]:
    hints = get_type_hints(struct, include_extras=True)
    return {key: kind for key, kind in hints.items() if not key.startswith("_")}


def _respell(value: Any, kind: Any) -> Any:
    """`value` as the type `kind`, where it is an ordinary way to write one; otherwise unchanged."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _respell(value, parts[0])
    if origin is Union:  # always `Literal["auto"] | something`
        word = _respell(value, parts[0])
        return word if word == "auto" else _respell(value, parts[1])
    if origin is Literal:
        return value.strip().lower() if isinstance(value, str) else value
    if origin is dict:
        return options.storable(value)
    if origin is tuple:
        if isinstance(value, str) and parts[0] is str:
            value = _globs(value)
        elif isinstance(value, str):
            value = value.strip("[]() ").replace(",", " ").split()
        return [_respell(x, parts[0]) for x in value] if isinstance(value, list | tuple) else value
    if kind is bool:
        return _TRUTH.get(str(value).strip().lower(), value)
    if isinstance(value, bool):
        return value  # Python counts True as a number, but `steps = true` is a mistake
    if kind is str and isinstance(value, str | os.PathLike | int | date):
        return str(value).encode().decode()  # fails on what no file can hold: lone surrogates
    if kind is int and isinstance(value, str | numbers.Integral):
        with suppress(ValueError):
            return int(value)
    if kind in (int, float) and isinstance(value, str | numbers.Real):
        number = float(value)
        return int(number) if kind is int and number.is_integer() else number
    return value


def _globs(text: str) -> list[str]:
    """`a, b` or `["a", "b"]`, whether or not a shell took the quotes. `[0,1]` in a glob stays."""
    text = text.strip()
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return re.findall(r"""(?:\[[^][]*\]|[^\s,"'])+""", inner)


def as_override(tables: Iterable[dict[str, Any]]) -> str:
    """Tables of text and numbers, as one line of TOML."""

    def inline(table: dict[str, Any]) -> str:
        pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in table.items())
        return "{" + ",".join(pairs) + "}"

    return f"[{','.join(map(inline, tables))}]"


def describe(kind: Any) -> str:
    """What a key of this type accepts, in words."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        edges = [(word, getattr(parts[1], name)) for name, word in _BOUNDS.items()]
        limits = " and ".join(f"{word} {edge:,}" for word, edge in edges if edge is not None)
        return parts[1].description or f"{describe(parts[0])}, {limits}"
    if origin is Union:
        return " or ".join(map(describe, parts))
    if origin is Literal:
        return " or ".join(f'"{word}"' for word in parts)
    if origin is tuple:
        return f"two values, each {describe(parts[0])}"
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[kind]


def unknown(what: str, name: str, known: Iterable[str]) -> XtrainError:
    """The error for a misspelt name, or for a key that is right but in the wrong section."""
    known, key = list(known), name.rpartition(".")[2].lower()
    close = [other for other in known if other.rpartition(".")[2] == key]
    close = close or difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.7)
    siblings = [other for other in known if other.partition(".")[0] == name.partition(".")[0]]
    if close:
        return XtrainError(f"unknown {what} {show(name)}: did you mean {' or '.join(close)}?")
    return XtrainError(
        f"unknown {what} {show(name)}: expected one of {', '.join(siblings or known)}"
    )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise XtrainError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise XtrainError(f"{path} is not UTF-8 text: save the config as UTF-8") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise XtrainError(f"{path} is too large for a config (over 1 MiB). Text goes in data.path")
    try:
        # Floats stay as typed until the key's type is known: `dir = 1.10` is not "1.1".
        found = tomllib.loads(_with_bare_values(text, "'{}'".format), parse_float=str)
        if isinstance(model := found.get("model"), dict) and "options" in model:  # these have none
            by_spelling = tomllib.loads(_with_bare_values(text, _as_option))
            model["options"] = by_spelling["model"]["options"]
        return found
    except (ValueError, RecursionError) as error:
        raise _invalid(path, text, str(error)) from None


def _is_toml(text: str) -> bool:
    try:
        tomllib.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _as_option(bare: str) -> str:
    return json.dumps(options.typed(bare), ensure_ascii=False)


def _with_bare_values(text: str, spell: Callable[[str], str]) -> str:
    """TOML refuses `False`, `.5` and `cpu`. Respelt, they mean what they do in an override."""
    if _is_toml(text):
        return text
    statements, lines = [], iter(text.split("\n"))
    for line in lines:
        statement = line if _is_toml(line) else _respell_line(line, spell)
        if any(opener in line.partition("=")[2] for opener in _BRACKETS):
            statement = _read_to_end(statement, lines)
        statements.append(statement)
    return "\n".join(statements)


def _read_to_end(statement: str, lines: Iterator[str]) -> str:
    """A string, array or table may go on. Its later lines are not settings, whatever they hold."""
    if not _is_toml(statement):
        for line in lines:
            statement += "\n" + line
            if any(closer in line for closer in _BRACKETS.values()) and _is_toml(statement):
                break
    return statement


def _respell_line(line: str, spell: Callable[[str], str]) -> str:
    """For `key = value  # why`. Any other line is left for TOML to judge."""
    key, _, rest = line.partition("=")
    value, comment, _ = rest.partition("#")
    bare = value.strip()
    if not bare or bare[0] in '[{"“”‘’' or "'" in key + bare or '"' in key:
        return line
    if comment and not value[-1].isspace():  # `a#b` may be one word, or a word and a comment
        return line
    return f"{key}= {spell(bare)}"


def _invalid(path: Path, text: str, problem: str) -> XtrainError:
    """tomllib's message ends "(at line 3, column 9)" or "(at end of document)". Show that line."""
    number = problem.rpartition("(at line ")[2].partition(",")[0]
    line = text.split("\n")[int(number) - 1 if number.isdigit() else -1]
    hint = ". Put a path with backslashes in 'single quotes'" if "\\" in line else ""
    hint = hint if ".toml" in path.suffixes else hint + ". Text to train on goes in data.path"
    return XtrainError(f"{path} is not valid TOML: {problem}: {show(line)}{hint}")
