"""From the text that a model wrote back to a message, with its reasoning and its tool calls.

A template can only write. So it is made to write sample replies, which show what stands around
each field, and the model's text is searched for the same.
"""

import json
import re

from xtrain.data.chat import written_reply
from xtrain.data.messages import Message, Tools
from xtrain.data.template import Verbatim
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError

# The fields of the samples. Mistral's template insists on an id of nine letters or digits.
_CONTENT = "SampleContent"
_THOUGHT = "SampleThought"
_NAME = "SampleName"
_ID = "SampleId1"
_ARGUMENTS = {"sample": 1}
_ANY_NAME = r"(?P<name>[\w.-]+)"


class ReplyParser:
    """Whatever it does not recognise stays in the content, which a template writes as it is."""

    def __init__(self, tokenizer: Tokenizer, tools: Tools) -> None:
        self.tokenizer = tokenizer
        self.tools = tools
        sample = self._sample(content=_CONTENT, reasoning_content=_THOUGHT)
        self.thought = None
        if found := re.match(f"(.*){_THOUGHT}(.*\\S.*){_CONTENT}", sample, re.DOTALL):
            pattern = rf"\s*{_loose(found[1])}(.*?){_loose(found[2])}"
            self.thought = re.compile(pattern, re.DOTALL)
        _, sample = self._split_off_thought(self._sample(content=_CONTENT))
        self.before_content, _, self.after_content = sample.partition(_CONTENT)

        self.first_call = None  # matches as far as the name
        self.json_call = None  # matches from the name up to the arguments, if those are JSON
        call = {"id": _ID, "function": {"name": _NAME, "arguments": _ARGUMENTS}}
        _, sample = self._split_off_thought(self._sample(tool_calls=[call]))
        opening, has_name, rest = sample.partition(_NAME)
        if has_name:
            self.first_call = re.compile(_loose(opening) + _ANY_NAME + _loose(rest[:1]))
        middle, has_json, closing = rest.partition(json.dumps(_ARGUMENTS))
        if has_json:
            self.json_call = re.compile(rf"{_ANY_NAME}{_loose(middle)}(?=\{{)")
        self.call_id = re.compile(_loose("".join(closing.partition(_ID)[:2])))
        self.needs_id = not self._sample(tool_calls=[{"function": call["function"]}])

    def parse(self, text: str, has_special_tokens: bool) -> Message:
        thought, text = self._split_off_thought(text)
        message: Message = {"role": "assistant"}
        if thought.strip():
            message["reasoning_content"] = thought
        if self.first_call and not self.json_call:  # the names can be read, and so be answered
            names = [found["name"] for found in self.first_call.finditer(text)]
            message["calls_in_content"] = [{"function": {"name": name}} for name in names]
        elif self.first_call and (first := self.first_call.search(text)):
            calls = self._calls(text, first.start("name"))
            if calls and self._sample(tool_calls=calls):  # Llama's template takes only one
                message["tool_calls"] = calls
                text = text[: first.start()].rstrip()
        text = text.removeprefix(self.before_content).removesuffix(self.after_content)
        return message | {"content": Verbatim(text) if has_special_tokens else text}

    def _sample(self, **fields: object) -> str:
        try:
            return written_reply(self.tokenizer, self.tools, fields)
        except XtrainError:  # the template has no place for these
            return ""

    def _split_off_thought(self, text: str) -> tuple[str, str]:
        found = self.thought.match(text) if self.thought else None
        return (found[1], text[found.end() :]) if found else ("", text)

    def _calls(self, text: str, at: int) -> Tools:
        assert self.json_call
        calls: Tools = []
        while found := self.json_call.search(text, at):
            try:
                arguments, at = json.JSONDecoder().raw_decode(text, found.end())
            except (ValueError, RecursionError):
                return []
            call = {"type": "function", "function": {"name": found["name"], "arguments": arguments}}
            after = self.call_id.match(text, at)
            ids = found.groupdict() | (after.groupdict() if after else {})
            if "id" in ids:
                call["id"] = ids["id"]
            elif self.needs_id:
                call["id"] = f"call{len(calls):05}"
            calls.append(call)
        return calls


def _loose(sample: str) -> str:
    """A pattern for this part of a sample, with any id, and any white space where it has some."""
    pattern = r"\s*".join(map(re.escape, re.split(r"\s+", sample)))
    return pattern.replace(_ID, r"(?P<id>[\w-]+)", 1)
