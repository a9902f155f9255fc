"""Running a chat template, and tokenizing what it writes."""

import atexit
import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from xtrain.data.messages import BREAK, MAX_BYTES, Conversation
from xtrain.data.tokenizer import Tokenizer, library_errors
from xtrain.errors import XtrainError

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
SECONDS = 3.0  # to render one conversation. A real template needs a thousandth of that
MAX_TURN_BYTES = 2 * MAX_BYTES  # of a reply and the messages that lead up to it
_one_at_a_time = threading.Lock()


# ---- Rendering, which a process of its own does: see sandbox.py ----


def render(tokenizer: Tokenizer, conversation: Conversation, *parts: tuple[int, bool]) -> list[str]:
    """A text for each part: a number of messages, and whether to prompt for a reply to those."""
    if not (tokenizer.end_tokens or tokenizer.chat_template):
        raise XtrainError("the tokenizer has no end token, which a conversation's turns need")
    messages, tools = conversation
    template = tokenizer.chat_template or BUILT_IN
    if tools:  # as transformers chooses
        template = tokenizer.named_templates.get("tool_use", template)
    variables = dict(messages=messages, tools=tools or None, documents=None)
    request = json.dumps([template, tokenizer.special_token_roles() | variables, parts, SECONDS])
    with _one_at_a_time:
        began = time.monotonic()
        reply = _ask_sandbox(request + "\n")
    if not reply:
        if time.monotonic() - began < SECONDS:
            raise XtrainError("the process that renders the chat template has crashed")
        raise XtrainError(f"the chat template has not finished after {SECONDS:g} s")
    result = json.loads(reply)
    if "error" in result:
        raise XtrainError(f"the chat template {result['error']}")
    return result["texts"]


def _ask_sandbox(request: str) -> str:
    """The line that it replies with, or "" if it has ended."""
    sandbox = _sandbox(os.getpid())
    assert sandbox.stdin and sandbox.stdout
    reply = ""
    try:
        with contextlib.suppress(BrokenPipeError):
            sandbox.stdin.write(request)
            sandbox.stdin.flush()
            reply = sandbox.stdout.readline()
    finally:
        if not reply:  # also after Ctrl-C, or the next request would get this one's reply
            _sandbox.cache_clear()
            _stop(sandbox)
    return reply


@functools.cache
def _sandbox(parent: int) -> subprocess.Popen[str]:
    """One for each `parent`, so that a fork does not share the pipes."""
    process = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("sandbox.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="ascii",
        start_new_session=True,  # Ctrl-C is not meant for it. It ends when its input does
    )
    atexit.register(_stop, process)
    return process


def _stop(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


# ---- Keeping a special token's name in a message as plain text ----


class Verbatim(str):
    """Text that the model wrote itself, so a special token's name in it is that token."""


class _SpecialTokens(NamedTuple):
    ids: frozenset[int]
    names: re.Pattern[str]  # finds any of them in a text


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # that matches nothing


@functools.lru_cache(maxsize=2)
def special_tokens(tokenizer: Tokenizer) -> _SpecialTokens:
    added = tokenizer.backend.get_added_tokens_decoder()
    names = {i: x.content for i, x in added.items() if x.special or i in tokenizer.end_tokens}
    return _SpecialTokens(frozenset(names), any_of(names.values()))


def escaped(tokenizer: Tokenizer, value: Any) -> Any:
    """Any JSON, with BREAKs inside each special token's name, so that it is not that token."""
    if isinstance(value, dict):
        return {escaped(tokenizer, key): escaped(tokenizer, x) for key, x in value.items()}
    if isinstance(value, list):
        return [escaped(tokenizer, x) for x in value]
    if isinstance(value, str) and not isinstance(value, Verbatim):
        return special_tokens(tokenizer).names.sub(lambda name: BREAK.join(name[0]), value)
    return value


@functools.lru_cache(maxsize=2)
def _unescaping(backend: tokenizers.Tokenizer, special: frozenset[int]) -> tokenizers.Tokenizer:
    """A backend that takes each BREAK out again, once it has looked for special tokens."""
    spec = json.loads(backend.to_str())
    steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}]
    if spec["normalizer"]:
        steps.append(spec["normalizer"])
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in spec["added_tokens"]:
        if token["id"] in special:
            token["normalized"] = False  # it is looked for before the normalizer runs
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def encode(tokenizer: Tokenizer, text: str, continuing: bool = False) -> list[int]:
    """The template alone says how a text begins. With `continuing`, it goes on from other text."""
    if (size := len(text.encode(errors="replace"))) > MAX_TURN_BYTES:
        raise XtrainError(f"a turn has {size:,} bytes, and the limit is {MAX_TURN_BYTES:,}")
    special = special_tokens(tokenizer)
    backend = tokenizer.continuing.backend if continuing else tokenizer.backend
    with library_errors("cannot tokenize the conversation"):
        tokenizer.refuse_dropped(text.replace(BREAK, ""))
        if BREAK in text:
            backend = _unescaping(backend, special.ids)
        encoding = backend.encode(text, add_special_tokens=False)

    # A Unigram vocabulary holds those names as ordinary tokens too, and <unk> stands for anything.
    ids = encoding.ids
    for place, token in enumerate(ids):
        if token in special.ids or token == tokenizer.unknown_token:
            start, stop = encoding.token_to_chars(place) or (0, 0)
            if not special.names.search(text, start, stop):
                lost = text[start:stop].replace(BREAK, "")
                raise XtrainError(f"the tokenizer cannot write {lost[:40]!r} as plain text")
    return ids
