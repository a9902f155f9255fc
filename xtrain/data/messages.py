"""What a conversation is, and the template for a tokenizer that has none."""

import json
import re
from typing import Any

from xtrain.errors import XtrainError

Messages = list[dict[str, Any]]
ROLES = ("system", "user", "assistant", "tool")
# Unicode keeps these two for a program's own use, and `chat.py` uses them.
BREAK = "\ufdd0"
MARK = "\ufdd1"
_NOT_A_CHARACTER = re.compile(f"[{BREAK}{MARK}\ud800-\udfff]")  # those, and lone surrogates

# Plain words and the end-of-text token, so that no vocabulary has to grow.
BUILT_IN = """\
{{- bos_token -}}
{%- for message in messages -%}
    {%- if message.tool_calls -%}
        {{- raise_exception("this template cannot write tool_calls") -}}
    {%- endif -%}
    {{- message.role | capitalize ~ ":\\n" ~ message.content -}}
    {{- eos_token if message.role == "assistant" -}}
    {{- "\\n\\n" -}}
{%- endfor -%}
{{- "Assistant:\\n" if add_generation_prompt -}}
"""


def as_text(messages: Messages) -> str:
    """As BUILT_IN writes them, less the special tokens: for a new tokenizer to learn from."""
    return "".join(f"{each['role'].capitalize()}:\n{each['content']}\n\n" for each in messages)


def checked(messages: object) -> Messages:
    """Valid messages, less their null fields, which a template would take for present."""
    if not isinstance(messages, list) or not messages:
        raise XtrainError(f"'messages' is {_show(messages)}, expected a list of messages")
    for number, message in enumerate(messages, 1):
        if problem := _problem(message):
            raise XtrainError(f"message {number} {problem}")
    return [{key: x for key, x in message.items() if x is not None} for message in messages]


def _problem(message: object) -> str:
    """What is wrong with a message, or "" if nothing is."""
    if not isinstance(message, dict):
        return f"is {_show(message)}, expected an object with 'role' and 'content'"
    for key in ("role", "content"):
        if key not in message:
            return f"has no {key!r}, only {str(list(message))[:200]}"
    if message["role"] not in ROLES:
        return f"has the unknown role {_show(message['role'])}, expected one of {', '.join(ROLES)}"
    if not isinstance(message["content"], str):
        return f"has the 'content' {_show(message['content'])}, expected a string"
    text = json.dumps(message, ensure_ascii=False)
    if found := _NOT_A_CHARACTER.search(text):
        return f"holds {found[0]!a}, which is not a character"
    return ""


def _show(value: object) -> str:
    return json.dumps(value, default=repr)[:40]
