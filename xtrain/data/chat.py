"""From messages to ids, by a chat template, and which of those ids the assistant wrote.

A template does not say where a turn lies. Nor can turns be rendered one by one, since how one is
written may depend on those after it. So the conversation is rendered whole, and then once more
with a mark at the end of each reply and of the message before it:

    <|user|>Hello◆<|end|><|assistant|>Good day◆<|end|>
                  └── the prompt's ──┘└── the turn ──┘

A turn starts after what a prompt would add to that message, and stops after the next end token.
"""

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
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from xtrain.data.records import BREAK, MARK, Messages, checked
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
_one_at_a_time = threading.Lock()
_MARKED = re.compile(f"{MARK}([0-9]{{1,9}}){MARK}")  # around a message's index


class _Reply(NamedTuple):
    """Where an assistant's turn lies in the rendered text, in characters."""

    start: int
    content_end: int
    next_mark: int  # or the end of the text. The turn's end token must come before this


class _SpecialTokens(NamedTuple):
    ids: list[int]
    names: re.Pattern[str]  # finds any of them in a text


def chat_prompt(tokenizer: Tokenizer, messages: Messages) -> np.ndarray:
    """The int32 ids after which the assistant's next turn comes. One of `end_tokens` ends that."""
    text = _render(tokenizer, _escaped(tokenizer, checked(messages)), prompt=True)
    ids, _ = _encode(tokenizer, text)
    return ids


def encode_conversation(tokenizer: Tokenizer, messages: Messages) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and (turns, 2): where among them each of the assistant's turns starts and stops."""
    messages = _escaped(tokenizer, messages)
    text = _render(tokenizer, messages)
    ids, offsets = _encode(tokenizer, text)
    token_starts, token_stops = offsets.T
    end_tokens = np.flatnonzero(np.isin(ids, tokenizer.end_tokens))
    turns = []
    for reply in _replies(tokenizer, messages, text):
        # The tokens that hold these characters. One may lie across the start of the turn.
        first, after = np.searchsorted(token_stops, [reply.start, reply.content_end], side="right")
        later_ends = end_tokens[np.searchsorted(end_tokens, after) :]
        if len(later_ends) == 0 or token_starts[later_ends[0]] >= reply.next_mark:
            raise XtrainError(
                "the chat template puts none of the model's end tokens after the assistant's "
                "turn, so the model could not learn to stop"
            )
        turns.append((first, later_ends[0] + 1))
    return ids, np.array(turns)


def ends_of_turns(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that its template puts after a reply. A config may not list them."""
    trial = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 2]
    try:
        text = _render(tokenizer, trial)
        replies = list(_replies(tokenizer, trial, text))
    except XtrainError:  # a bad template matters only once it is used
        return []
    ends = []
    for reply in replies:
        name = _special_tokens(tokenizer).names.search(text, reply.content_end, reply.next_mark)
        if name is None:
            return []
        ends.append(tokenizer.vocab[name[0]])
    return ends


# ---- Rendering, which a process of its own does: see sandbox.py ----


def _render(tokenizer: Tokenizer, messages: Messages, prompt: bool = False) -> str:
    if not (tokenizer.end_tokens or tokenizer.chat_template):
        raise XtrainError("the tokenizer has no end token, which a conversation's turns need")
    variables = dict(messages=messages, add_generation_prompt=prompt, tools=None, documents=None)
    template = tokenizer.chat_template or BUILT_IN
    request = json.dumps([template, tokenizer.special_token_roles() | variables, SECONDS]) + "\n"
    with _one_at_a_time:
        began = time.monotonic()
        reply = _ask_sandbox(request)
    if not reply:
        if time.monotonic() - began < SECONDS:
            raise XtrainError("the process that renders the chat template has crashed")
        raise XtrainError(f"the chat template has not finished after {SECONDS:g} s")
    result = json.loads(reply)
    if "error" in result:
        raise XtrainError(f"the chat template {result['error']}")
    return result["text"]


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


# ---- Finding the assistant's turns ----


def _replies(tokenizer: Tokenizer, messages: Messages, text: str) -> Iterator[_Reply]:
    """`text` is the messages as they are rendered without marks."""
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    to_mark = sorted({*replies, *(i - 1 for i in replies if i > 0)})
    marked = list(messages)
    for i in to_mark:
        marked[i] = _with_mark(messages[i], i)
    parts = _MARKED.split(_render(tokenizer, marked))  # text, index, text, ..., text
    segments, indices = parts[::2], parts[1::2]
    if list(map(int, indices)) != to_mark or "".join(segments) != text:
        raise XtrainError(
            "cannot tell which part is the assistant's: the chat template drops, repeats or "
            "rewrites a reply, or the message before one"
        )

    marks = np.cumsum([len(segment) for segment in segments]).tolist()
    openings: dict[str, str] = {}  # what a prompt adds to a message, by that message's role
    for n, i in enumerate(to_mark):
        if messages[i]["role"] != "assistant":
            continue
        opening = None
        if i > 0:
            role = messages[i - 1]["role"]
            if role not in openings:
                openings[role] = _MARKED.split(_render(tokenizer, marked[:i], prompt=True))[-1]
            opening = openings[role]
        written = _assistants_part(segments[n], opening, messages[i]["content"])
        yield _Reply(marks[n] - len(written), marks[n], marks[n + 1])


def _with_mark(message: dict[str, Any], index: int) -> dict[str, Any]:
    content = message["content"]
    end = len(content.rstrip())  # the mark must not keep the template from trimming
    return message | {"content": f"{content[:end]}{MARK}{index}{MARK}{content[end:]}"}


def _assistants_part(segment: str, opening: str | None, content: str) -> str:
    """`segment` runs from the end of the previous message's content to the end of the reply's."""
    if opening is not None and segment.startswith(opening):
        return segment.removeprefix(opening)
    # The reply opens the conversation, or a prompt has more, such as an empty thought.
    common_end = os.path.commonprefix([segment[::-1], content.rstrip()[::-1]])[::-1]
    return common_end.lstrip()


# ---- Keeping a special token's name in a message as plain text ----


@functools.lru_cache(maxsize=2)
def _special_tokens(tokenizer: Tokenizer) -> _SpecialTokens:
    added = tokenizer.backend.get_added_tokens_decoder()
    names = {i: x.content for i, x in added.items() if x.special or i in tokenizer.end_tokens}
    longest_first = sorted(names.values(), key=len, reverse=True)
    pattern = "|".join(map(re.escape, longest_first)) or "(?!)"  # the latter matches nothing
    return _SpecialTokens(list(names), re.compile(pattern))


def _escaped(tokenizer: Tokenizer, value: Any) -> Any:
    """Any JSON, with BREAKs inside each special token's name, so that it is not that token."""
    if isinstance(value, dict):
        return {_escaped(tokenizer, key): _escaped(tokenizer, x) for key, x in value.items()}
    if isinstance(value, list):
        return [_escaped(tokenizer, x) for x in value]
    if isinstance(value, str):
        return _special_tokens(tokenizer).names.sub(lambda name: BREAK.join(name[0]), value)
    return value


@functools.lru_cache(maxsize=2)
def _unescaping_backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A backend that takes each BREAK out again, once it has looked for special tokens."""
    spec = json.loads(tokenizer.backend.to_str())
    steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}]
    if spec["normalizer"]:
        steps.append(spec["normalizer"])
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in spec["added_tokens"]:
        if token["id"] in _special_tokens(tokenizer).ids:
            token["normalized"] = False  # it is looked for before the normalizer runs
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _encode(tokenizer: Tokenizer, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and (ids, 2): each one's characters. The template alone says how a text begins."""
    with library_errors("cannot tokenize the conversation"):
        for part in text.split(BREAK):
            tokenizer.refuse_dropped(part)
        backend = _unescaping_backend(tokenizer) if BREAK in text else tokenizer.backend
        encoding = backend.encode(text, add_special_tokens=False)
    ids = np.array(encoding.ids, np.int32)
    offsets = np.array(encoding.offsets).reshape(-1, 2)

    # A Unigram vocabulary holds those names as ordinary tokens too, and <unk> stands for anything.
    special = _special_tokens(tokenizer)
    unknown = [] if tokenizer.unknown_token is None else [tokenizer.unknown_token]
    for start, stop in offsets[np.isin(ids, special.ids + unknown)]:
        if not special.names.search(text, start, stop):
            lost = text[start:stop].replace(BREAK, "")
            raise XtrainError(f"the tokenizer cannot write {lost[:40]!r} as plain text")
    return ids, offsets
