"""The shapes in which people store conversations, each mapped onto what a chat template reads.

A field that changes what a record means is either honoured or refused. Others are passed over.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from xtrain.data.formats import Fields
from xtrain.errors import XtrainError

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]]

# Each role, with the names that data sets have for it.
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
REASONING = ("reasoning_content", "thinking", "reasoning")  # one field, which templates read by any
_OF_A_REPLY = (*REASONING, "tool_calls", "function_call")
NEED_A_TEMPLATE = ("system", "system_prompt", "tools", "functions", "history", *_OF_A_REPLY)
MAX_BYTES = 1 << 20  # in a message. The tokenizer needs some hundred times as much memory
BREAK = "\ufdd0"  # Unicode keeps this for a program's own use, and `template.py` uses it
_NOT_A_CHARACTER = re.compile(f"[{BREAK}\ud800-\udfff]")  # that, and lone surrogates
_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
_WEIGHTS = ("weight", "loss_weight", "loss", "train", "training")  # 0 or false: only context
_PREFERENCES = ("chosen", "rejected", "preferred_output", "non_preferred_output")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_UNSUPPORTED = (*_MEDIA, "chat_template_kwargs", "train_detail", "loss_mask", "loss_scale")
_SEE_DPO = "Only good replies can be imitated: experiments/dpo.py learns from preferences"


class Conversation(NamedTuple):
    """A reply that is only context has a "weight" of 0."""

    messages: Messages
    tools: Tools = []


# ---- Records ----


def _listed(fields: Fields, key: str) -> list:
    value = _parsed(fields[key])
    if not isinstance(value, list) or not value:
        raise XtrainError(f"{key!r} is {show(value)}, expected a list of messages")
    return value


def _from_alpaca(fields: Fields, reply_key: str) -> list:
    """`history` holds earlier pairs of a question and its answer."""
    history = _parsed(fields.get("history") or [])
    if not isinstance(history, list) or not all(type(x) is list and len(x) == 2 for x in history):
        raise XtrainError(f"'history' is {show(history)}, expected pairs of strings")
    keys = [key for key in ("instruction", "input", "context") if fields.get(key, "") != ""]
    question = "\n\n".join(string(fields, key) for key in keys)
    messages = []
    for asked, answered in [*history, (question, string(fields, reply_key))]:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    messages[-1] |= {key: fields[key] for key in _OF_A_REPLY if key in fields}
    return messages


def _from_prompt(fields: Fields, reply_key: str) -> list:
    """Replies within the prompt are only context."""
    prompt = [x | {"weight": 0} if isinstance(x, dict) else x for x in _listed(fields, "prompt")]
    return prompt + _listed(fields, reply_key)


# The fields by which a shape is known, and what finds its messages, given the last of those fields.
SHAPES: dict[tuple[str, ...], Callable[[Fields, str], list]] = {
    ("messages",): _listed,  # OpenAI's
    ("conversations",): _listed,  # ShareGPT's
    ("conversation",): _listed,
    ("instruction", "output"): _from_alpaca,
    ("instruction", "response"): _from_alpaca,  # Dolly's
    ("prompt", "completion"): _from_prompt,  # TRL's, in which both are lists of messages
}


def shape_of(fields: Fields) -> tuple[str, ...] | None:
    return next((keys for keys in SHAPES if all(key in fields for key in keys)), None)


def conversation_in(fields: Fields) -> Conversation:
    shape = shape_of(fields)
    if shape is None:
        raise XtrainError(
            f"it {lacks(fields, 'messages')}. A conversation needs 'messages', 'conversations', "
            "or 'instruction' and 'output'"
        )
    messages = checked(SHAPES[shape](fields, shape[-1]))
    for key in ("system", "system_prompt"):
        if fields.get(key):
            system = {"role": "system", "content": string(fields, key)}
            if messages[0]["role"] != "system":
                messages = checked([system]) + messages
            elif messages[0] != system:
                raise XtrainError(f"{key!r} differs from the system message: keep one of them")
    if not any(map(is_trained, messages)):
        raise XtrainError("it has no assistant turn to learn from")
    return Conversation(messages, checked_tools(fields.get("tools") or fields.get("functions")))


def refuse_preferences(fields: Fields) -> None:
    if len(found := [key for key in _PREFERENCES if key in fields]) > 1:
        raise XtrainError(f"{found[0]!r} and {found[1]!r} are preference data. {_SEE_DPO}")


def refuse_other_meanings(fields: Fields) -> None:
    """Some fields say that an example is not simply one to imitate."""
    refuse_preferences(fields)
    for key in ("label", "kto_tag"):
        if str(fields.get(key)).lower() == "false":
            raise XtrainError(f"{key!r} is false, which marks a rejected reply. {_SEE_DPO}")
    if fields.get("weight", 1) not in (1, "1", "1.0", ""):  # a table's values are strings
        weight = show(fields["weight"])
        raise XtrainError(f"'weight' is {weight}, but all records count alike: remove that field")
    _refuse_unsupported(fields)


def _refuse_unsupported(fields: Fields) -> None:
    for key in _UNSUPPORTED:
        if fields.get(key):
            raise XtrainError(f"{key!r} is not supported, and would be lost")


# ---- Messages ----


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def checked(messages: object) -> Messages:
    """Valid messages, in the one form that templates read."""
    if not isinstance(messages, list) or not messages:
        raise XtrainError(f"'messages' is {show(messages)}, expected a list of messages")
    result = []
    for number, message in enumerate(messages, 1):
        try:
            result.append(_message(message))
        except XtrainError as error:
            raise located(f"message {number}", error) from None
    return result


def _message(given: object) -> Message:
    if not isinstance(given, dict):
        raise XtrainError(f"it is {show(given)}, expected an object with 'role' and 'content'")
    message = present(given)  # a template would take a null field for one that is there
    _refuse_unsupported(message)
    _rename(message, "role", ("from",))
    _rename(message, "content", ("value", "refusal"))
    _rename(message, "reasoning_content", REASONING)
    _rename(message, "tool_calls", ("function_call",))
    _rename(message, "weight", _WEIGHTS)

    name = string(message, "role").strip().lower()
    if name not in _ROLE_OF:
        expected = ", ".join(ROLES)
        raise XtrainError(f"it has the unknown role {show(name)}, expected one of {expected}")
    message["role"] = _ROLE_OF[name]
    if isinstance(message.get("content"), list):
        _join_parts(message)
    if name in ("function_call", "tool_call"):  # ShareGPT's call is a turn's whole text
        message["tool_calls"] = message.pop("content", "")
    elif not message.get("tool_calls"):
        message.pop("tool_calls", None)
    if "tool_calls" in message:
        message["tool_calls"] = _tool_calls(message["tool_calls"])
        message.setdefault("content", "")
    if "content" not in message:
        raise XtrainError(f"it {lacks(present(given), 'content')}")
    string(message, "content")
    if message.get("reasoning_content"):
        message |= dict.fromkeys(REASONING, string(message, "reasoning_content"))
    _settle_weight(message)
    _check_characters(message)
    return message


def _rename(message: Message, key: str, other_names: tuple[str, ...]) -> None:
    for name in other_names:
        if name in message and name != key:
            value = message.pop(name)
            if message.get(key, "") == "":
                message[key] = value
            elif value not in ("", message[key]):
                raise XtrainError(f"{name!r} differs from {key!r}: keep one of them")


def _join_parts(message: Message) -> None:
    """Content may be a list of parts, each with a type."""
    parts = message["content"]
    message["content"] = ""
    for part in parts:
        part = present(part) if isinstance(part, dict) else {"text": part}
        kind = part.get("type", "text")
        _rename(part, "text", ("value", "content", "thinking"))
        if any(key in part for key in _WEIGHTS):
            raise XtrainError("a part of its 'content' has a weight, which only a message can have")
        if kind in ("text", "input_text", "output_text"):
            message["content"] += string(part, "text")
        elif kind in REASONING:
            earlier = message.get("reasoning_content", "")
            message["reasoning_content"] = f"{earlier}{string(part, 'text')}"
        elif kind == "tool_call":
            earlier = _tool_calls(message.get("tool_calls", []))
            message["tool_calls"] = earlier + _tool_calls(string(part, "text"))
        else:
            raise XtrainError(f"its 'content' has a part of type {show(kind)}, expected text")


def _settle_weight(message: Message) -> None:
    """Only a reply's 0 is kept, since the rest says what would be done anyway."""
    weight = message.pop("weight", None)
    if message["role"] != "assistant":
        if weight:
            raise XtrainError(f"its weight is {show(weight)}, but only replies are trained")
    elif weight == 0:
        message["weight"] = 0
    elif weight not in (None, 1):
        raise XtrainError(f"its weight is {show(weight)}, expected 0 or 1")


def _check_characters(value: Message | Tools) -> None:
    if isinstance(value, dict):  # its reasoning counts once
        value = {key: x for key, x in value.items() if key not in REASONING[1:]}
    text = json.dumps(value, ensure_ascii=False, default=_not_json)
    if found := _NOT_A_CHARACTER.search(text):
        raise XtrainError(f"it holds {found[0]!a}, which is not a character")
    if (size := len(text.encode())) > MAX_BYTES:
        raise XtrainError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")


def _not_json(value: object) -> None:
    raise XtrainError(f"it holds {show(value)}, which is not JSON")


# ---- Tools, and calls of them ----


def checked_tools(tools: object) -> Tools:
    try:
        result = _functions(tools or [])
        _check_characters(result)
    except XtrainError as error:
        raise located("'tools'", error) from None
    return result


def _tool_calls(given: object) -> Tools:
    """Chat APIs store the arguments as a string of JSON, which a template would quote again."""
    try:
        calls = _functions(given)
        for call in calls:
            function = call["function"]
            _rename(function, "arguments", ("parameters",))
            arguments = function["arguments"] = _parsed(function.get("arguments") or {})
            if not isinstance(arguments, dict):
                raise XtrainError(f"'arguments' is {show(arguments)}, expected a JSON object")
            if "id" in function:
                call["id"] = function.pop("id")
    except XtrainError as error:
        raise located("'tool_calls'", error) from None
    return calls


def _functions(given: object) -> Tools:
    """Tools and calls are both written as {"type": "function", "function": {"name": ...}}."""
    given = _parsed(given)
    entries = []
    for entry in given if isinstance(given, list) else [given]:
        if isinstance(entry, dict) and "function" not in entry:
            bare = {key: x for key, x in entry.items() if key != "type"}
            entry = {"type": "function", "function": bare}
        if not isinstance(entry, dict) or not isinstance(entry["function"], dict):
            raise XtrainError(f"it holds {show(entry)}, expected a JSON object with a 'name'")
        if not string(entry["function"], "name"):
            raise XtrainError("a 'name' is empty")
        entries.append(present(entry) | {"function": present(entry["function"])})
    return entries


# ---- Fields ----


def present(fields: Fields) -> Fields:
    """pandas marks a missing value with NaN, where others write null."""
    return {
        key: value
        for key, value in fields.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def _parsed(value: Any) -> Any:
    """A list or an object may be stored as a string of JSON, and in a table it has to be."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        return value


def string(fields: Fields, key: str) -> str:
    if key not in fields:
        raise XtrainError(f"it {lacks(fields, key)}")
    if not isinstance(fields[key], str):
        raise XtrainError(f"{key!r} is {show(fields[key])}, expected a string")
    return fields[key]


def located(where: str, error: Exception) -> XtrainError:
    """The error, with its place in front. That place is what a leading "it" stands for."""
    words = str(error)
    if words.startswith("it "):
        return XtrainError(where + words.removeprefix("it"))
    return XtrainError(f"{where}: {words}")


def lacks(fields: Fields, key: str) -> str:
    return f"has no {key!r}, only {str(list(fields))[:200]}"


def show(value: object) -> str:
    return json.dumps(value, default=repr)[:40]
