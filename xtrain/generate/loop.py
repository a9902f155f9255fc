"""The loop: logits for each row, a token drawn from them, and again."""

import contextlib
import functools
import math
import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from xtrain import backend, nn
from xtrain.autograd import no_grad
from xtrain.backend.types import round_up
from xtrain.errors import XtrainError
from xtrain.generate.drawing import NOT_FINITE, log_probabilities, pick_rows
from xtrain.generate.kept import KeptCache, about, passes_trial
from xtrain.generate.steps import Cached, uncached
from xtrain.generate.text import Text
from xtrain.models import Transformer
from xtrain.nn import Evaluating
from xtrain.user_model import own

BATCH_SLOTS = 1 << 14  # of all the rows of a batch, unless its size is given
WINDOW_SLOTS = 1 << 11  # of one pass with no cache, which makes logits for every slot


@dataclass
class Options:
    tokens: int = 200
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    vocab: int | None = None  # only ids below it are drawn
    context: int = 0  # the model sees this many tokens. Only one made by hand needs it given
    cache: bool | KeptCache = True

    def __post_init__(self) -> None:
        finite = 0 <= self.temperature < math.inf
        for name, value, fine, expected in [
            ("tokens", self.tokens, self.tokens >= 0, "0 or more"),
            ("temperature", self.temperature, finite, "a finite number, 0 or more"),
            ("top-k", self.top_k, self.top_k >= 0, "0 (no limit) or more"),
            ("top-p", self.top_p, 0 < self.top_p <= 1, "above 0 and at most 1"),
        ]:
            if not fine:
                raise XtrainError(f"{name} is {value}: expected {expected}")

    def fitted_to(self, model: nn.Module) -> "Options":
        context, vocab = self.context or own.longest_of(model), self.vocab
        if isinstance(model, Transformer):
            context, vocab = min(context, model.config.longest), vocab or model.config.vocab_size
        if context < 1:
            raise XtrainError(
                f"context is {context}: expected the most tokens that the model accepts"
            )
        cache = own.takes_cache(model) and self.cache
        return replace(self, context=context, vocab=vocab, cache=cache)

    def checked(self, prompt: Sequence[int]) -> list[int]:
        if not len(prompt):
            raise XtrainError(f"prompt is {prompt}: expected at least one token")
        if min(prompt) < 0 or max(prompt) >= (self.vocab or math.inf):
            raise XtrainError(
                f"the prompt's ids, {min(prompt)} to {max(prompt)}, are not all tokens"
            )
        return list(map(int, prompt))


@dataclass
class Row:
    ids: list[int]  # the prompt's, and then those that were drawn
    rng: np.random.Generator
    text: Text | None = None
    logprobs: list[float] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return bool(self.text and self.text.ended)

    def add(self, token: int) -> None:
        self.ids.append(token)
        if self.text:
            self.text.add(token)


def in_batches(model: nn.Module, rows: list[Row], how: Options, size: int) -> list[list[Row]]:
    """Sorted by length, so that there is little padding, and copies of a prompt stay together."""
    rows, batches = sorted(rows, key=lambda row: (-len(row.ids), row.ids)), []
    if how.cache and size != 1 and len(rows) > 1 and not _passes_trial(model, rows, how):
        size = 1
    while rows:
        count = size or max(1, BATCH_SLOTS // _slots(rows[:1], how))
        batches.append(rows[:count])
        rows = rows[count:]
    return batches


def extend(
    model: nn.Module, rows: list[Row], how: Options, logprobs: bool = False
) -> Generator[None, None, None]:
    """Between two yields, each row that has not ended gains a token."""
    slots = _slots(rows, how)
    window = functools.cache(lambda count: uncached(model, count, slots))
    evaluating = Evaluating(model)  # not across a `yield`, where the caller may train
    with _cached_step(model, rows, how, slots) as step:
        ahead = 0  # tokens that a GPU draws by itself: all, until some window slides
        # Its steps switch the mode themselves, and a graph must not hold what a `train` does.
        if (
            step
            and step.draws
            and all(type(m).train is nn.Module.train for m in evaluating.modules)
        ):
            ahead = max(0, min(how.tokens, slots + 1 - max(len(row.ids) for row in rows)))
        if step and ahead:
            _read_prompts(step, model, rows, how)
            yield from _follow_device(step, rows, how, ahead)
        for number in range(ahead, how.tokens):
            if not (going := [i for i, row in enumerate(rows) if not row.ended]):
                return
            # Once a window slides, every position changes, and so does every cached key.
            sliding = [i for i in going if not step or len(rows[i].ids) > slots]
            texts, logits = [row.ids for row in rows], None
            with no_grad(), evaluating:
                if step and len(sliding) < len(going):
                    if not number:
                        _read_prompts(step, model, rows, how)
                    logits = step.advance(texts) if number else step.logits.numpy()
                for at in range(0, len(sliding), count := max(1, WINDOW_SLOTS // slots)):
                    some = sliding[at : at + count]
                    part = window(len(some))([texts[i] for i in some])
                    if logits is None:
                        logits = np.empty((len(rows), part.shape[1]), part.dtype)
                    logits[some] = part
            assert logits is not None
            logits = logits if len(going) == len(rows) else logits[going]
            _draw([rows[i] for i in going], logits[:, : how.vocab], how, logprobs)
            yield


def _follow_device(step: Cached, rows: list[Row], how: Options, count: int) -> Iterator[None]:
    """The device runs ahead. What it draws for a row that a stop string has ended is dropped."""
    assert step.draws
    ends = rows[0].text.end_tokens if rows[0].text else ()
    drawn = step.draws.run(step, [row.rng for row in rows], how, ends, count)
    for number, (tokens, logprobs) in enumerate(drawn):
        if number and len(rows) == 1:
            step.read.append(rows[0].ids[-1])
        for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
            if not row.ended:
                if math.isnan(logprob):
                    raise XtrainError(NOT_FINITE)
                row.add(token)
                row.logprobs.append(logprob)
        yield
        if all(row.ended for row in rows):
            return


def _draw(rows: list[Row], logits: np.ndarray, how: Options, logprobs: bool) -> None:
    tokens = pick_rows(logits, how.temperature, how.top_k, how.top_p, [row.rng for row in rows])
    for row, token in zip(rows, tokens.tolist(), strict=True):
        row.add(token)
    if logprobs:
        values = log_probabilities(logits, how.temperature, tokens).tolist()
        for row, value in zip(rows, values, strict=True):
            row.logprobs.append(value)


def _slots(rows: list[Row], how: Options) -> int:
    """Rounded up, so that the next call can have the same step."""
    needed = max(len(row.ids) for row in rows) + how.tokens
    if isinstance(how.cache, KeptCache):  # it doubles, so a growing text is seldom read again
        needed = max(1 << (needed - 1).bit_length(), how.cache.step.slots if how.cache.step else 0)
    return min(how.context, round_up(needed, 64 if len(rows) == 1 else 16))


def _cached_step(
    model: nn.Module, rows: list[Row], how: Options, slots: int
) -> contextlib.AbstractContextManager[Cached | None]:
    if isinstance(how.cache, KeptCache):
        return how.cache.borrow(model, about(model), len(rows), slots)
    if how.cache and backend.current().graph:  # otherwise a new step costs nothing
        now = about(model)
        return now.last_call.borrow(model, now, len(rows), slots)
    return contextlib.nullcontext(Cached(model, len(rows), slots) if how.cache else None)


def _read_prompts(step: Cached, model: nn.Module, rows: list[Row], how: Options) -> None:
    known = 0
    if isinstance(how.cache, KeptCache):  # the last token is read in any case, for its logits
        known = len(os.path.commonprefix([step.read, rows[0].ids[:-1]]))
    if known and not _passes_trial(model, rows, how):
        known = 0
    step.read_prompts([row.ids for row in rows], known)


def _passes_trial(model: nn.Module, rows: list[Row], how: Options) -> bool:
    vocab = how.vocab or 1 + max(1, *(max(row.ids) for row in rows))
    with no_grad(), Evaluating(model):
        return passes_trial(model, vocab, how.context)
