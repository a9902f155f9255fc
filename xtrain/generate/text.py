"""From a prompt to ids, and from sampled ids to text that ends where it should."""

from collections.abc import Iterator, Sequence

from xtrain.data import Tokenizer
from xtrain.errors import XtrainError


def prompt_ids(tokenizer: Tokenizer, prompt: str | Sequence[int]) -> tuple[list[int], list[int]]:
    """What the model reads, and what the new text follows. They differ if the prompt is empty."""
    ids = tokenizer.encode_prompt(prompt).tolist() if isinstance(prompt, str) else list(prompt)
    return ids or [_opening(tokenizer)], ids


def _opening(tokenizer: Tokenizer) -> int:
    """With no prompt, start as a document does, or else as a line does."""
    if tokenizer.end_of_text is not None:
        return tokenizer.end_of_text
    try:
        return int(tokenizer.encode("\n")[-1])
    except (XtrainError, IndexError):
        return 0


class Text:
    """A continuation, which ends at an end token, or just before a string in `stop`."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: Sequence[str]) -> None:
        self.stop = [stop] if isinstance(stop, str) else list(stop)
        if "" in self.stop:
            raise XtrainError("a stop string cannot be empty")
        self.end_tokens, self.decoder = tokenizer.end_tokens, tokenizer.stream(prompt)
        self.held = ""  # what has not been given out
        self.ended = self.stopped = False  # `stopped` by a string
        self.reserve = max(map(len, self.stop), default=1) - 1

    def add(self, token: int) -> None:
        self.ended = token in self.end_tokens
        if not self.ended:
            self._append(self.decoder.step(token))

    def _append(self, chunk: str) -> None:
        self.held += chunk
        if found := [self.held.index(text) for text in self.stop if text in self.held]:
            self.held, self.ended, self.stopped = self.held[: min(found)], True, True

    def whole(self) -> str:
        """Once no more tokens will come: all that `chunks` has not given out."""
        if not self.stopped:
            self._append(self.decoder.flush())
        return self.held

    def chunks(self, sampled: Iterator[int]) -> Iterator[str]:
        """Hold back as much as could still turn out to be the start of a stop string."""
        for token in sampled:
            self.add(token)
            if self.ended:
                break
            cut = max(0, len(self.held) - self.reserve)
            chunk, self.held = self.held[:cut], self.held[cut:]
            yield chunk
        yield self.whole()
