"""The records that a corpus is a stream of, and how the fields of a line become one.

Every record has `where`, the words that locate it in a message, and `texts`, which is what a new
tokenizer learns from.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from xtrain.data.formats import Fields
from xtrain.data.messages import Messages, as_text, checked
from xtrain.errors import XtrainError


class Passage(NamedTuple):
    """Running text. A document may be larger than memory, so it comes as one passage or as
    several in a row, which have the same `where`."""

    where: str
    text: str

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.text,)


class Pair(NamedTuple):
    where: str
    prompt: str
    completion: str

    @property
    def texts(self) -> tuple[str, ...]:
        return self.prompt, self.completion


class Conversation(NamedTuple):
    where: str
    messages: Messages

    @property
    def texts(self) -> tuple[str, ...]:
        return (as_text(self.messages),)


Record = Passage | Pair | Conversation


class Shape(NamedTuple):
    """One way in which a file lays a record out in fields."""

    kind: type[Record]
    description: str
    parse: Callable[[str, Fields], Record]  # takes `where`, and the fields


def shape_of(fields: Fields, text_field: str) -> Shape:
    """The shape of all the records, from the fields of the first.

    A record that has `messages` beside its text or its completion is read for the latter, unless
    `text_field` asks for the messages.
    """
    conversations = Shape(Conversation, "conversations", _conversation)
    if text_field == "messages" and isinstance(fields.get("messages"), list):
        return conversations
    if text_field == "text":
        if "prompt" in fields and "completion" in fields:
            return Shape(Pair, "prompts and completions", _pair)
        if "messages" in fields and "text" not in fields:
            return conversations
    return Shape(Passage, f"field {text_field!r}", partial(_passage, text_field))


def _passage(text_field: str, where: str, fields: Fields) -> Passage:
    return Passage(where, _string(where, fields, text_field))


def _pair(where: str, fields: Fields) -> Pair:
    return Pair(where, _string(where, fields, "prompt"), _string(where, fields, "completion"))


def _conversation(where: str, fields: Fields) -> Conversation:
    if "messages" not in fields:
        raise XtrainError(_missing(where, fields, "messages"))
    try:
        messages = checked(fields["messages"])
    except XtrainError as error:
        raise XtrainError(f"{where}: {error}") from None
    if not any(message["role"] == "assistant" for message in messages):
        raise XtrainError(f"{where} has no assistant turn, so there is nothing to learn from it")
    return Conversation(where, messages)


def _string(where: str, fields: Fields, key: str) -> str:
    if key not in fields:
        raise XtrainError(
            f"{_missing(where, fields, key)}. Every record needs the field that data.text_field "
            "names, or every record 'prompt' and 'completion', or every record 'messages'"
        )
    text = fields[key]
    if not isinstance(text, str):
        raise XtrainError(f"{where}: {key!r} is {json.dumps(text)[:40]}, expected a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise XtrainError(f"{where} holds half a character, {text[error.start]!a}") from None
    return text


def _missing(where: str, fields: Fields, key: str) -> str:
    return f"{where} has no {key!r}, only {str(list(fields))[:200]}"
