"""Talk to a model: a turn for each line of standard input, and its replies on standard output."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from xtrain import cli, nn
from xtrain.data import Tokenizer, chat_prompt
from xtrain.errors import XtrainError
from xtrain.generate import KeptCache, Options, generate_ids
from xtrain.generate.text import Text
from xtrain.pretrained import load_model
from xtrain.sample import add_sampling_options
from xtrain.user_model.interface import max_context

__all__ = ["Chat"]


class Chat:
    """A conversation. Only what a turn adds is read. `options` are those of `generate`."""

    def __init__(
        self, model: nn.Module, tokenizer: Tokenizer, system: str | None = None, **options: Any
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.turns = 0
        self.system = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[dict[str, str]] = []  # the user's and the assistant's, in turn
        self.finished = True  # whether the last reply came to an end of its own
        self.stop, self.seed = options.pop("stop", ()), options.pop("seed", None)
        self.options = options
        self.tokens = options.get("tokens", Options.tokens)
        options.setdefault("cache", KeptCache())
        self.context = options.get("context") or max_context(model)
        # Nothing is sampled yet, but a bad option or template shows before anybody has typed.
        self._sample(self._ids([{"role": "user", "content": " "}]))

    def reply(self, message: str) -> Iterator[str]:
        """In chunks as they come. However much of it is taken becomes the assistant's turn."""
        ids = self._fit_context({"role": "user", "content": message})
        text, sampled = self._sample(ids)
        turn = {"role": "assistant", "content": ""}
        self.messages += {"role": "user", "content": message}, turn
        self.turns += 1
        for chunk in text.chunks(sampled):
            turn["content"] += chunk
            yield chunk
        self.finished = text.ended

    def _ids(self, messages: list[dict[str, str]]) -> list[int]:
        return chat_prompt(self.tokenizer, self.system + messages).tolist()

    def _sample(self, ids: list[int]) -> tuple[Text, Iterator[int]]:
        seed = None if self.seed is None else self.seed + self.turns  # or turns would sample alike
        sampled = generate_ids(
            self.model, ids, seed=seed, vocab=self.tokenizer.vocab_size, **self.options
        )
        return Text(self.tokenizer, ids, self.stop), sampled

    def _fit_context(self, message: dict[str, str]) -> list[int]:
        """Drop the oldest turns, until a fair part of a reply fits after the prompt."""
        longest = self.context - min(self.tokens, self.context // 4)
        dropped = 0
        while len(ids := self._ids([*self.messages, message])) > longest and self.messages:
            del self.messages[:2]
            dropped += 2
        if dropped:
            _note(f"the context is full: dropped the {dropped} oldest turns")
        if len(ids) > self.context:
            _note(f"the model sees only the last {self.context:,} of {len(ids):,} tokens")
        return ids


def _note(words: str) -> None:
    print(f"xtrain: {words}", file=sys.stderr, flush=True)


def _answer(chat: Chat, line: str) -> None:
    for chunk in chat.reply(line):
        print(chunk, end="", flush=True)
    print(flush=True)
    if not chat.finished:
        _note("the reply was cut short. --tokens allows a longer one")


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
    parser.add_argument("--system", metavar="TEXT", help="a system prompt, which is never dropped")
    add_sampling_options(parser)
    cli.add_compute_keys(parser)
    options = vars(parser.parse_intermixed_args(argv))
    advice = 'Give a system prompt as --system "two words", and turns on standard input'
    overrides = cli.use_compute_keys(options.pop("compute"), advice)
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
