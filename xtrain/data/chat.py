"""From a conversation to training examples, by one rule: each reply is trained after exactly the
prompt that `xtrain chat` would give the model at that turn.

So the template writes the conversation once up to a reply, as a prompt, and once with that reply.
The difference is trained, as far as its end token:

    prompt   <|user|>Hello<|end|><|assistant|>
    whole    <|user|>Hello<|end|><|assistant|>Good day<|end|>
                                              └── trained ──┘

The next prompt usually starts with all of that, and so the same example goes on. If the template
writes an earlier turn differently by then, as Qwen3's drops a thought, a new example starts.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from xtrain.data.messages import (
    BREAK,
    MAX_BYTES,
    Conversation,
    Message,
    Messages,
    Tools,
    checked,
    checked_tools,
    is_trained,
)
from xtrain.data.template import any_of, encode, escaped, render, special_tokens
from xtrain.data.tokenizer import Tokenizer, shared_length
from xtrain.errors import XtrainError

Example = tuple[np.ndarray, np.ndarray]  # ids, and (spans, 2): each run of targets' start and stop
RECENT = 8  # messages, which are enough to see how a template writes the next one
_QUESTION = {"role": "user", "content": "Hello"}
_BLANK = {"role": "assistant", "content": BREAK}  # no template writes this character by itself
_EMPTY_THOUGHT = re.compile(r"[<\[](\w+)[>\]]\s*[<\[]/\1[>\]]\s*$")
_WORD_OR_SIGN = re.compile(r"\w+|[^\w\s]")


def chat_prompt(tokenizer: Tokenizer, messages: Messages, tools: Tools | None = None) -> np.ndarray:
    """The int32 ids after which the assistant's next turn comes. One of `end_tokens` ends that."""
    writer = Writer(tokenizer, Conversation(checked(messages), checked_tools(tools)))
    return np.array(encode(tokenizer, writer.prompt(0, len(messages))), np.int32)


def longest_prompt(context: int, reply_tokens: int) -> int:
    """A prompt leaves space for its reply, or at least for a fair part of it."""
    return context - min(reply_tokens, context // 4)


def since(messages: Messages, start: int, stop: int) -> Messages:
    """Those from the reply at `start` on, after the system prompt and the question before it."""
    system = 0
    while system < start and messages[system]["role"] == "system":
        system += 1
    last = start
    while last > system and messages[last - 1]["role"] != "user":
        last -= 1
    first = last
    while first > system and messages[first - 1]["role"] == "user":
        first -= 1
    return messages[:system] + messages[first:last] + messages[start:stop]


class Writer:
    """One conversation, as the template writes it. `start` is 0, or the oldest reply to keep."""

    def __init__(self, tokenizer: Tokenizer, conversation: Conversation) -> None:
        self.tokenizer = tokenizer
        self.end_names = any_of(tokenizer.decode([token]) for token in tokenizer.end_tokens)
        self.messages = escaped(tokenizer, [self._without_end(x) for x in conversation.messages])
        self.tools = escaped(tokenizer, conversation.tools)

    def prompt(self, start: int, stop: int) -> str:
        if stop == 0:
            return self.prompt_and_reply(0, 0)[0]
        messages = since(self.messages, start, stop)
        return render(self.tokenizer, Conversation(messages, self.tools), (len(messages), True))[0]

    def fitting_prompt(self, start: int, stop: int, longest: int) -> tuple[int, str, list[int]]:
        """The earliest start whose prompt has at most `longest` tokens, its text, and its ids."""
        replies = [i for i in range(start, stop) if self.messages[i]["role"] == "assistant"]
        if replies and self.messages[stop - 1]["role"] == "user":  # a tool's result needs its call
            replies.append(stop)
        starts = [start, *replies[1:]]
        text = cache(lambda start: self.prompt(start, stop))
        ids = cache(lambda start: encode(self.tokenizer, text(start)))

        def fits(start: int) -> bool:
            size = len(text(start).encode(errors="replace"))
            return size <= MAX_BYTES and len(ids(start)) <= longest

        reach = 1  # it doubles, because usually few turns have to go
        while reach < len(starts) and not fits(starts[reach - 1]):
            reach *= 2
        start = starts[bisect_left(starts, True, reach // 2, min(reach, len(starts)) - 1, key=fits)]
        return start, text(start), ids(start)

    def prompt_and_reply(self, start: int, index: int) -> tuple[str, str]:
        """For the reply at `index`, whose text stops with the first end token, if there is one."""
        messages = since(self.messages, start, index + 1)
        prompt, reply = _split_off_reply(self.tokenizer, Conversation(messages, self.tools))
        end = self.end_names.search(reply)
        return prompt, reply[: end.end()] if end else reply

    def refuse_lost_in_prompt(self, start: int, stop: int, text: str) -> None:
        """`text` must hold these messages. The tools go with the first of all."""
        fields = [x for place in range(start, stop) for x in _fields(self.messages, place)]
        if start == 0:
            fields += [("the 'tools'", tool["function"]["name"]) for tool in self.tools]
        _refuse_lost(fields, text)

    def _without_end(self, message: Message) -> Message:
        """Some files end a reply with the end token, which the template adds anyway."""
        if message["role"] != "assistant":
            return message
        content = message["content"]
        for end in reversed(list(self.end_names.finditer(content))):
            if not content[end.end() :].strip():
                content = content[: end.start()]
        return message | {"content": content}


def _split_off_reply(tokenizer: Tokenizer, conversation: Conversation) -> tuple[str, str]:
    """The prompt for the last message, and all that the template writes for that message."""

    def whole(*messages: Message) -> str:
        return render(tokenizer, Conversation(list(messages)), (len(messages), False))[0]

    *earlier, reply = conversation.messages
    if not earlier:  # the assistant speaks first, and a template needs a message to prompt after
        (text,) = render(tokenizer, conversation, (1, False))
        (blank,) = render(tokenizer, conversation._replace(messages=[_BLANK]), (1, False))
        prompt = text[: shared_length(text, blank.partition(BREAK)[0])].rstrip(" ")
        return prompt, text.removeprefix(prompt)
    prompt, text = render(tokenizer, conversation, (len(earlier), True), (len(earlier) + 1, False))
    if text.startswith(prompt):
        return prompt, text.removeprefix(prompt)

    # A prompt may hold more than that. Mistral's has the system message in the last question, and
    # others open a thought, or end in an empty one. After a bare question, only their ends differ.
    bare, text = render(tokenizer, Conversation([_QUESTION, reply]), (1, True), (2, False))
    if not text.startswith(bare):
        bare = text[: shared_length(_EMPTY_THOUGHT.sub("", bare), text, whole(_QUESTION, _BLANK))]
    return prompt, text.removeprefix(bare)


def written_reply(tokenizer: Tokenizer, tools: Tools, fields: Message) -> str:
    """What a model would write for a reply with these fields, before its end token."""
    messages = checked([_QUESTION, {"role": "assistant"} | fields])
    writer = Writer(tokenizer, Conversation(messages, tools))
    return writer.end_names.sub("", writer.prompt_and_reply(0, 1)[1])


def ends_of_turns(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that its template puts after a reply. A config may not list them."""
    # The last reply may end otherwise than an earlier one does.
    trial = Conversation([_QUESTION, _BLANK, _QUESTION, _BLANK])
    try:
        (text,) = render(tokenizer, trial, (4, False))
    except XtrainError:  # a bad template matters only once it is used
        return []
    ends = []
    for after in text.split(BREAK)[1:]:
        name = special_tokens(tokenizer).names.search(after.partition(_QUESTION["content"])[0])
        if name is None:
            return []
        ends.append(tokenizer.vocab[name[0]])
    return ends


# ---- Examples ----


class _Turn(NamedTuple):
    place: int  # of the reply among the messages
    added: str | None  # what its prompt adds to the last prompt and reply, if it starts with those
    reply: str


@dataclass
class _Draft:
    """An example that may still grow."""

    start: int  # as for `Writer`
    last: int = 0  # the place of its last reply
    texts: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)


def encode_conversation(
    tokenizer: Tokenizer, conversation: Conversation, context: int
) -> list[Example]:
    """To write every prompt in full would take quadratic time. So each turn is written after a few
    recent messages, and one more look at each example confirms that the older ones did not matter.
    """
    writer = Writer(tokenizer, conversation)
    count = len(writer.messages)
    examples = []
    for draft in _drafts(writer, context, RECENT):
        if draft.last > RECENT and not _is_as_written(writer, draft):  # it may number the turns
            return [_finished(draft) for draft in _drafts(writer, context, count)]
        examples.append(_finished(draft))
    return examples


def _is_as_written(writer: Writer, draft: _Draft) -> bool:
    return "".join(draft.texts) == "".join(writer.prompt_and_reply(draft.start, draft.last))


def _finished(draft: _Draft) -> Example:
    return np.array(draft.ids, np.int32), np.array(draft.spans)


def _drafts(writer: Writer, context: int, recent: int) -> Iterator[_Draft]:
    tokenizer = writer.tokenizer
    draft = _Draft(start=0)
    can_go_on = False
    for place, added, reply in _turns(writer, recent):
        if added is not None and (can_go_on or _is_first_reply(writer, place)):
            # No token reaches across an end token, so the text before that need not be read again.
            end = tokenizer.decode(draft.ids[-1:])
            before = end + added
            asked = encode(tokenizer, before)
            skip = len(draft.ids[-1:])
        else:
            if draft.ids:
                yield draft
            longest = longest_prompt(context, len(encode(tokenizer, reply, continuing=True)))
            start, added, asked = writer.fitting_prompt(draft.start, place, longest)
            draft = _Draft(start)
            before = added
            skip = 0

        # A token may span the end of the prompt. A model could not write that one, so the reply is
        # then tokenized by itself, and the next prompt, which has that token, starts a new example.
        together = encode(tokenizer, before + reply)
        can_go_on = together[: len(asked)] == asked
        answered = together[len(asked) :] if can_go_on else encode(tokenizer, reply, True)
        if not answered or answered[-1] not in tokenizer.end_tokens:
            raise XtrainError(
                "the chat template puts none of the model's end tokens after the assistant's "
                "turn, so the model could not learn to stop"
            )
        draft.ids += asked[skip:]
        draft.spans.append((len(draft.ids), len(draft.ids) + len(answered)))
        draft.ids += answered
        draft.texts += [added, reply]
        draft.last = place
    yield draft


def _is_first_reply(writer: Writer, place: int) -> bool:
    """Its prompt has no earlier turns to drop."""
    return all(writer.messages[i]["role"] != "assistant" for i in reversed(range(place)))


def _turns(writer: Writer, recent: int) -> Iterator[_Turn]:
    """Each reply that is trained, once it is sure that nothing of the turn is lost."""
    start = 0
    previous = -1
    so_far = ""
    for place, message in enumerate(writer.messages):
        if not is_trained(message):
            continue
        if previous > start and place - start > recent:
            start = previous
            so_far = "".join(writer.prompt_and_reply(start, previous))
        prompt, reply = writer.prompt_and_reply(start, place)
        added = prompt.removeprefix(so_far) if prompt.startswith(so_far) else None

        writer.refuse_lost_in_prompt(previous + 1, place, prompt if added is None else added)
        _refuse_lost(list(_fields(writer.messages, place)), reply)
        yield _Turn(place, added, reply)
        previous = place
        so_far = prompt + reply


# ---- Refusing what a template cannot carry ----


def _fields(messages: Messages, place: int) -> Iterator[tuple[str, str]]:
    """The texts in a message that must reach the model, each after the words that name it."""
    message = messages[place]
    keys = ["content", "reasoning_content", "tool_calls"]
    if message.get("weight") == 0:  # a template may well drop an earlier reply's thought
        keys = ["tool_calls"]
    for key in keys:
        value = message.get(key, [])
        if key == "tool_calls":
            value = [[call["function"]["name"], call["function"]["arguments"]] for call in value]
        for text in _strings(value):
            yield f"the {key!r} of message {place + 1}", text.strip()


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _refuse_lost(fields: list[tuple[str, str]], written: str) -> None:
    """A template may trim a text, quote it or take it apart, but it has to keep every word."""
    for name, text in sorted(fields, key=lambda field: -len(field[1])):
        if text in written:
            written = written.replace(text, "", 1)  # a shorter text must have a place of its own
            continue
        words = set(_WORD_OR_SIGN.findall(written))  # far quicker to search than the text
        for word in dict.fromkeys(_WORD_OR_SIGN.findall(text)):
            if word.isprintable() and word not in words and word not in written:
                raise XtrainError(
                    f"the chat template leaves out {name}, or a part of it ({word[:40]!r}). "
                    "Do without that, or take a model whose template has a place for it"
                )
