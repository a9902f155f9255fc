"""Talk to a model. Each line of standard input is a turn, and replies go to standard output."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from xtrain import cli, nn
from xtrain.data import Tokenizer, Undecodable, read_text
from xtrain.data.chat import Writer, longest_prompt, since
from xtrain.data.messages import Conversation, Message, Messages, Tools, checked, checked_tools
from xtrain.data.replies import ReplyParser
from xtrain.data.template import special_tokens
from xtrain.errors import XtrainError
from xtrain.generate import KeptCache, Options, generate_ids
from xtrain.generate.text import Text
from xtrain.pretrained import load_model
from xtrain.sample import add_sampling_options
from xtrain.user_model.interface import max_context

__all__ = ["Chat"]


class Chat:
    """A conversation with a model, which keeps its KV cache from turn to turn.

    `options` are those of `generate`, and `messages` is the history.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        system: str | None = None,
        tools: Tools | None = None,
        **options: Any,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.turns = 0
        self.system = [] if system is None else [{"role": "system", "content": system}]
        self.tools = checked_tools(tools)
        self.messages: Messages = []  # all that the model sees, except the system prompt
        self.finished = True  # whether the last reply came to an end of its own
        self.stop, self.seed = options.pop("stop", ()), options.pop("seed", None)
        self.options = options
        self.tokens = options.get("tokens", Options.tokens)
        options.setdefault("cache", KeptCache())
        self.context = options.get("context") or max_context(model)
        self.parser = ReplyParser(tokenizer, self.tools)
        # Nothing is sampled yet, but a bad option or template shows before anybody has typed.
        writer = self._writer([{"role": "user", "content": " "}])
        count = len(writer.messages)
        _, prompt, ids = writer.fitting_prompt(0, count, self.context)
        writer.refuse_lost_in_prompt(0, count, prompt)
        self._sample(ids)

    @property
    def open_calls(self) -> Tools:
        """The tool calls of the last reply that have no result yet."""
        for results, message in enumerate(reversed(self.messages)):
            if message["role"] != "tool":
                calls = message.get("tool_calls") or message.get("calls_in_content") or []
                return calls[results:]
        return []

    def reply(self, message: str, role: str | None = None) -> Iterator[str]:
        """Yield the model's answer in chunks. As much of it as you read is added to the history.

        Unless `role` says otherwise, the message is the result of the first of `open_calls`, or the
        user's if there is none. The model replies once every call has its result.
        """
        calls = self.open_calls
        new: Message = {"role": role or ("tool" if calls else "user"), "content": message}
        if calls and new["role"] == "tool":
            new["name"] = calls[0]["function"]["name"]
            if "id" in calls[0]:
                new["tool_call_id"] = calls[0]["id"]
            if len(calls) > 1:
                self.messages += checked([new])
                return
        ids = self._add(new)
        text, sampled = self._sample(ids)
        turn = {"role": "assistant", "content": ""}
        self.messages.append(turn)
        self.turns += 1
        written: list[int] = []
        for chunk in text.chunks(_recorded(sampled, written)):
            turn["content"] += chunk
            yield chunk
        self.finished = text.ended
        special = special_tokens(self.tokenizer).ids - set(self.tokenizer.end_tokens)
        turn |= self.parser.parse(turn["content"], not special.isdisjoint(written))

    def _writer(self, messages: Messages) -> Writer:
        return Writer(self.tokenizer, Conversation(checked(self.system + messages), self.tools))

    def _sample(self, ids: list[int]) -> tuple[Text, Iterator[int]]:
        seed = None if self.seed is None else self.seed + self.turns  # or turns would sample alike
        sampled = generate_ids(
            self.model, ids, seed=seed, vocab=self.tokenizer.vocab_size, **self.options
        )
        return Text(self.tokenizer, ids, self.stop), sampled

    def _add(self, message: Message) -> list[int]:
        """The next prompt. The oldest turns go, until a fair part of a reply fits after it."""
        messages = [*self.system, *self.messages, message]
        writer = self._writer([*self.messages, message])
        longest = longest_prompt(self.context, self.tokens)
        start, _, ids = writer.fitting_prompt(0, len(messages), longest)
        kept = since(messages, start, len(messages))
        self.messages = kept[len(self.system) :]
        if dropped := len(messages) - len(kept):
            _note(f"the context is full: dropped the {dropped} oldest turns")
        if len(ids) > self.context:
            _note(f"the model sees only the last {self.context:,} of {len(ids):,} tokens")
        return ids


def _recorded(tokens: Iterator[int], record: list[int]) -> Iterator[int]:
    for token in tokens:
        record.append(token)
        yield token


def _note(words: str) -> None:
    print(f"xtrain: {words}", file=sys.stderr, flush=True)


def _answer(chat: Chat, line: str) -> None:
    turns = chat.turns
    for chunk in chat.reply(line):
        print(chunk, end="", flush=True)
    if chat.turns > turns:
        print(flush=True)
        if not chat.finished:
            _note("the reply was cut short. --tokens allows a longer one")
    if chat.open_calls:
        _note(f"the next line is the result of {chat.open_calls[0]['function']['name']}")


def _read_tools(path: str) -> Tools:
    try:
        return checked_tools(json.loads(read_text(path)))
    except Undecodable as error:
        raise XtrainError(f"--tools: {error.cause}") from None
    except (ValueError, RecursionError, XtrainError) as error:
        raise XtrainError(f"--tools {path}: {error}") from None


def _at_a_terminal(chat: Chat) -> None:
    """Neither a mistake nor Ctrl-C in a reply costs the conversation."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - `input` then has a line editor
    prompt = "> " if sys.stdout.isatty() else ""
    with contextlib.suppress(EOFError):
        while True:
            line = input(prompt)
            if not line.strip():
                continue
            try:
                _answer(chat, line)
            except XtrainError as error:
                _note(str(error))
            except KeyboardInterrupt:
                print()
    print(file=sys.stderr)  # Ctrl-D leaves the cursor after the prompt


def _from_a_pipe(chat: Chat) -> None:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            if b"\0" in line:  # UTF-16 without its mark is valid UTF-8, full of these
                raise UnicodeError
            if (text := line.decode("utf-8-sig").rstrip("\r\n")).strip():
                _answer(chat, text)
        except UnicodeError:
            raise XtrainError(f"line {number} of the input is not UTF-8 text") from None
        except XtrainError as error:
            raise XtrainError(f"line {number} of the input: {error}") from None


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("xtrain chat", description=__doc__)
    cli.add_model(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--tools", metavar="FILE", help="a JSON list of the tools that the model may call"
    )
    add_sampling_options(parser)
    cli.add_compute_keys(parser)
    options = vars(cli.parse_with_keys(parser, argv))
    advice = 'Give a system prompt as --system "two words", and turns on standard input'
    overrides = cli.use_compute_keys(options.pop("overrides"), advice)
    if options["tools"] is not None:
        options["tools"] = _read_tools(options["tools"])
    model, tokenizer = load_model(options.pop("model"), *overrides)
    if not tokenizer.chat_template:
        _note("this model has no chat template, so it may never have seen a conversation")
    chat = Chat(model, tokenizer, **options)
    if sys.stdin.isatty():
        _at_a_terminal(chat)
    else:
        _from_a_pipe(chat)


if __name__ == "__main__":
    main()
