"""Text from a model: get the logits of the next token, sample it, and go on.

The loop is here. `decoder.py` gives it logits, `sampling.py` tokens, and `text.py` text.
"""

import contextlib
import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from xtrain import backend, nn
from xtrain.autograd import no_grad
from xtrain.backend.types import round_up
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError
from xtrain.generate import sampling
from xtrain.generate.decoder import (
    CachedDecoder,
    Decoder,
    KeptCache,
    WindowDecoder,
    last_call,
    without_padding,
)
from xtrain.generate.text import Text, prompt_ids
from xtrain.user_model import interface, probe

__all__ = ["Completion", "KeptCache", "generate", "generate_batch", "generate_ids"]

BATCH_SLOTS = 1 << 14  # of all the rows of a batch, unless its size is given
UNCACHED_SLOTS = 1 << 11  # of one pass with no cache, which may make logits for every slot
FEWEST_SLOTS = 256  # of a single text's cache, where its graphs are kept

Prompt = str | Sequence[int]
Steps = Generator[None, None, None]  # between two yields, some rows gain a token


@dataclasses.dataclass
class Options(sampling.Sampling):
    """The keywords that `generate`, `generate_ids` and `generate_batch` take as `options`."""

    tokens: int = 200  # The most tokens to generate. The default is 200.
    # The most tokens that the model sees at once. By default that is as many as it accepts, so
    # only a model that was made by hand, without a config, needs this option.
    context: int = 0
    # Whether to use a KV cache, as is the default. A `KeptCache` also lasts between calls.
    cache: bool | KeptCache = True

    # These two are not options. `_probe` sets them.
    trusted = False  # the model has only our code
    pads = False  # a single prompt is padded, so that it can reuse a graph

    def fitted_to(self, model: nn.Module) -> "Options":
        if not self.tokens >= 0:
            raise XtrainError(f"tokens is {self.tokens}: expected 0 or more")
        context, vocab = self.context, self.vocab
        if config := interface.config_of(model):
            context = min(context or config.longest, config.longest)
            vocab = vocab or config.vocab_size
        if context < 1:
            expected = "the most tokens that the model accepts"
            raise XtrainError(f"context is {context}: expected {expected}")
        can_cache = interface.takes_cache(model) and interface.is_causal(model)
        cache = self.cache if can_cache else False
        return dataclasses.replace(self, context=context, vocab=vocab, cache=cache)


class Row:
    """One prompt, and the tokens that have been sampled after it."""

    def __init__(
        self, prompt: Sequence[int], how: Options, rng: np.random.Generator, text: Text | None
    ) -> None:
        if not len(prompt):
            raise XtrainError(f"prompt is {prompt}: expected at least one token")
        lowest, highest = min(prompt), max(prompt)
        if lowest < 0 or highest >= (how.vocab or math.inf):
            raise XtrainError(f"the prompt's ids, {lowest} to {highest}, are not all tokens")
        self.ids = list(map(int, prompt))
        self.start, self.limit = len(prompt), len(prompt) + how.tokens
        self.rng, self.text = rng, text
        self.logprobs: list[float] = []
        self.ended = False  # by an end token or a stop string

    def goes_on(self, slots: float = math.inf) -> bool:
        """Whether it wants another token, and its text still fits so many slots."""
        return not self.ended and len(self.ids) < self.limit and len(self.ids) <= slots

    def add(self, token: int) -> None:
        self.ids.append(token)
        if self.text:
            self.text.add(token)
            self.ended = self.text.ended


# ---- What a user calls ----


def generate(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompt: Prompt = "",
    *,
    stop: Sequence[str] = (),
    **options: Any,
) -> Iterator[str]:
    """Continue a prompt, which is text or ids, and yield the new text in chunks as it is made.

    The text ends at an end token, just before any string in `stop`, or after `tokens` tokens.
    `options` are `seed` and the fields of `Options`.
    """
    ids, context = prompt_ids(tokenizer, prompt)
    sampled = generate_ids(model, ids, vocab=tokenizer.vocab_size, **options)
    return Text(tokenizer, context, stop).chunks(sampled)


def generate_ids(
    model: nn.Module, prompt: Sequence[int], *, seed: int | None = None, **options: Any
) -> Iterator[int]:
    """Continue a prompt of ids, and yield each new id as it is sampled.

    There is no tokenizer, so an end token does not stop it. The same `seed` gives the same ids on
    the same device, and without one each call differs. `options` are the fields of `Options`.
    """
    how = Options(**options).fitted_to(model)
    row = Row(prompt, how, _random(seed, 0), None)
    _probe(model, [row], how)
    return _newest_ids(row, _extend(model, [row], how, logprobs=False))


def _newest_ids(row: Row, steps: Steps) -> Iterator[int]:
    with contextlib.closing(steps):  # so that closing this hands a kept cache back at once
        for _ in steps:
            yield row.ids[-1]


@dataclasses.dataclass
class Completion:
    """What `generate_batch` returns for one prompt."""

    prompt: list[int]  # The ids of the prompt.
    ids: list[int]  # Every id that was sampled, including the one that ended the text.
    text: str  # The new text, without the end token or the stop string.
    ended: bool  # True if an end token or a stop string ended it, and False if `tokens` ran out.
    # The log-probability of each of `ids`, at the sampling temperature and before top-k and top-p.
    # It is None unless you pass `logprobs=True`.
    logprobs: list[float] | None


def generate_batch(
    model: nn.Module,
    tokenizer: Tokenizer | None,
    prompts: Sequence[Prompt],
    *,
    stop: Sequence[str] | Sequence[Sequence[str]] = (),
    seed: int | Sequence[int] | None = None,
    logprobs: bool = False,
    batch: int = 0,
    **options: Any,
) -> list[Completion]:
    """Continue many prompts at once, and return a `Completion` for each, in the same order.

    `batch` is how many prompts run together, and by default it is chosen from their lengths.
    `stop` and `seed` apply to every prompt, or may be lists with a list of stop strings or a seed
    for each one. If `tokenizer` is None, the prompts must be ids, and every completion has
    `tokens` ids and no text. `options` are the fields of `Options`.
    """
    if isinstance(prompts, str) or any(isinstance(x, int | np.integer) for x in prompts):
        raise XtrainError("prompts is one prompt: expected a list of them")
    if batch < 0:
        raise XtrainError(f"batch is {batch}: expected 0 (as many as suit their length) or more")
    options.setdefault("vocab", tokenizer.vocab_size if tokenizer else None)
    how = Options(**options).fitted_to(model)
    stops = _for_each(prompts, "stop", stop, any(not isinstance(x, str) for x in stop))
    seeds = _for_each(prompts, "seed", seed, isinstance(seed, Sized))
    if tokenizer is None and (any(stops) or any(isinstance(x, str) for x in prompts)):
        raise XtrainError("a prompt that is text, or a stop string, needs a tokenizer")

    rows = []
    copies: Counter[tuple] = Counter()  # of each seed and prompt
    for prompt, its_stop, its_seed in zip(prompts, stops, seeds, strict=True):
        ids, context = prompt_ids(tokenizer, prompt) if tokenizer else (list(map(int, prompt)), [])
        text = Text(tokenizer, context, its_stop) if tokenizer else None
        rows.append(Row(ids, how, _random(its_seed, copies[its_seed, *ids]), text))
        copies[its_seed, *ids] += 1
    _probe(model, rows, how)
    for some in _batches(model, rows, how, batch):
        for _ in _extend(model, some, how, logprobs):
            pass
    return [
        Completion(
            row.ids[: row.start],
            row.ids[row.start :],
            row.text.whole() if row.text else "",
            row.ended,
            row.logprobs if logprobs else None,
        )
        for row in rows
    ]


def _for_each(prompts: Sequence[Prompt], name: str, value: Any, is_list: bool) -> Sequence[Any]:
    if is_list and len(value) != len(prompts):
        raise XtrainError(f"{name} has {len(value)} entries for {len(prompts)} prompts")
    return value if is_list else [value] * len(prompts)


def _random(seed: int | None, copy: int) -> np.random.Generator:
    """A stream for each copy of a prompt, so that its tokens owe nothing to its neighbours."""
    if seed is not None and seed < 0:
        raise XtrainError(f"seed is {seed}: expected 0 or more")
    return np.random.default_rng([seed, copy] if copy and seed is not None else seed)


def _batches(model: nn.Module, rows: list[Row], how: Options, size: int) -> Iterator[list[Row]]:
    """Sorted by length, so that there is little padding, and copies of a prompt stay together."""
    rows = sorted(rows, key=lambda row: (-len(row.ids), row.ids))
    if how.cache and size != 1 and len(rows) > 1 and not _shares_cache(model, rows, how):
        size = 1
    while rows:
        count = size or max(1, BATCH_SLOTS // min(how.context, round_up(rows[0].limit, 64)))
        yield rows[:count]
        rows = rows[count:]


# ---- The loop ----


def _extend(model: nn.Module, rows: list[Row], how: Options, logprobs: bool) -> Steps:
    """Each step has the lock, eval mode and `no_grad` to itself. None of them is held across a
    `yield`, where the caller, or another thread, may train this very model."""
    with backend.lock:  # another thread may be setting the attributes that this walks over
        evaluating = nn.Evaluating(model)
    with contextlib.closing(_steps(model, rows, how, logprobs)) as steps:
        while True:
            with backend.lock, no_grad(), evaluating:
                try:
                    next(steps)
                except StopIteration:
                    return
            yield


def _steps(model: nn.Module, rows: list[Row], how: Options, logprobs: bool) -> Steps:
    slots = _slots(rows, how)
    fitting = [row for row in rows if row.goes_on(slots)]
    if how.cache and fitting:
        with _with_cache(model, fitting, how, slots) as decoder:
            yield from _decode(decoder, fitting, how, logprobs)

    # Once a text outgrows the context, its window slides. Every position changes with each token,
    # and so would every cached key.
    while going := [row for row in rows if row.goes_on()]:
        if interface.is_causal(model):
            some = going[: max(1, UNCACHED_SLOTS // slots)]
            yield from _slide(model, some, how, slots, logprobs)
        else:
            _sample(going[:1], without_padding(model, going[0].ids[-slots:]), how, logprobs)
            yield


def _slide(model: nn.Module, rows: list[Row], how: Options, slots: int, logprobs: bool) -> Steps:
    kept = last_call(model, "window") if how.cache else None
    with _prefilled(kept, WindowDecoder, model, rows, slots) as decoder:
        for _ in _decode(decoder, rows, how, logprobs):
            yield
            if backend.current().device == "cpu" and not all(row.goes_on() for row in rows):
                return  # a new decoder costs nothing there, and leaves out the rows that are done


def _decode(decoder: Decoder, rows: list[Row], how: Options, logprobs: bool) -> Steps:
    """After the prefill, and until no row both wants a token and has a slot for it."""
    if backend.current().device == "cuda":
        yield from _follow_the_gpu(decoder, rows, how)
    else:
        _sample(rows, decoder.host_logits(), how, logprobs)
        yield
    while going := [i for i, row in enumerate(rows) if row.goes_on(decoder.longest)]:
        decoder.decode([row.ids for row in rows])
        _sample([rows[i] for i in going], decoder.host_logits()[going], how, logprobs)
        yield


def _sample(rows: list[Row], logits: np.ndarray, how: Options, logprobs: bool) -> None:
    logits = logits[:, : how.vocab]
    tokens = sampling.sample_tokens(logits, how, [row.rng for row in rows])
    for row, token in zip(rows, tokens.tolist(), strict=True):
        row.add(token)
    if logprobs:
        values = sampling.log_probabilities(logits, how.temperature, tokens).tolist()
        for row, value in zip(rows, values, strict=True):
            row.logprobs.append(value)


def _follow_the_gpu(decoder: Decoder, rows: list[Row], how: Options) -> Steps:
    """It runs ahead until the longest row is full. What it samples after a stop is dropped."""
    wanted = max(row.limit - len(row.ids) for row in rows)
    count = int(min(wanted, decoder.longest + 1 - max(len(row.ids) for row in rows)))
    end_tokens = rows[0].text.end_tokens if rows[0].text else ()
    rngs = [row.rng for row in rows]
    for tokens, logprobs in sampling.sample_on_gpu(decoder, how, rngs, end_tokens, count):
        for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
            if not row.goes_on():
                continue
            if math.isnan(logprob):
                raise XtrainError(sampling.NOT_FINITE)
            row.add(int(token))
            row.logprobs.append(logprob)
        yield
        if not any(row.goes_on() for row in rows):
            return


def _slots(rows: list[Row], how: Options) -> int:
    """Rounded up, so that the next call can have the same decoder."""
    needed = max(row.limit for row in rows)
    if isinstance(how.cache, KeptCache):  # it doubles, so a growing text is seldom read again
        kept = how.cache.decoder
        needed = max(1 << (needed - 1).bit_length(), kept.slots if kept else 0)
    if how.cache and len(rows) == 1 and backend.current().graph:  # a GPU skips the empty slots
        needed = max(1 << (needed - 1).bit_length(), FEWEST_SLOTS)
    return min(how.context, round_up(needed, 64 if len(rows) == 1 else 16))


def _with_cache(
    model: nn.Module, rows: list[Row], how: Options, slots: int
) -> contextlib.AbstractContextManager[Decoder]:
    is_single = len(rows) == 1
    if isinstance(how.cache, KeptCache):
        texts, reuse = [row.ids for row in rows], is_single and _shares_cache(model, rows, how)
        return how.cache.prefilled(CachedDecoder, model, texts, slots, reuse, pads=how.pads)
    # Single texts' caches double in size, so together they take less than twice the largest.
    kept = last_call(model, (slots - 1).bit_length() if is_single else "batch")
    return _prefilled(kept, CachedDecoder, model, rows, slots, pads=how.pads)


def _prefilled(
    kept: KeptCache | None,
    kind: type[Decoder],
    model: nn.Module,
    rows: list[Row],
    slots: int,
    **options: bool,
) -> contextlib.AbstractContextManager[Decoder]:
    texts = [row.ids for row in rows]
    if kept and backend.current().graph:  # with no graphs, a new decoder costs nothing
        return kept.prefilled(kind, model, texts, slots, **options)
    decoder = kind(model, len(rows), slots, **options)
    decoder.prefill(texts)
    return contextlib.nullcontext(decoder)


# ---- What a user's model can do with a KV cache ----


def _probe(model: nn.Module, rows: list[Row], how: Options) -> None:
    """Settle `how` by what the model is seen to do."""
    with backend.lock:  # another thread may be setting the attributes that this walks over
        how.trusted = bool(how.cache) and interface.has_only_our_code(model)
    otherwise = "sampling without a KV cache, which is slower"
    if how.cache and rows and not _passes(probe.decoding_obstacle, model, rows, how, otherwise):
        how.cache = False
    if how.cache and rows and backend.current().graph:
        how.pads = not _obstacle(probe.cache_obstacle, model, rows, how)


def _shares_cache(model: nn.Module, rows: list[Row], how: Options) -> bool:
    """Whether one cache can serve several prompts, together or one after another."""
    otherwise = "prompts are read one at a time, and from their start"
    return _passes(probe.cache_obstacle, model, rows, how, otherwise)


def _passes(
    question: Callable[..., str], model: nn.Module, rows: list[Row], how: Options, otherwise: str
) -> bool:
    if obstacle := _obstacle(question, model, rows, how):
        warnings.warn(f"{otherwise}: {obstacle}", stacklevel=1)
    return not obstacle


def _obstacle(question: Callable[..., str], model: nn.Module, rows: list[Row], how: Options) -> str:
    if how.trusted:
        return ""
    vocab = how.vocab or 1 + max(1, *(max(row.ids) for row in rows))
    with backend.lock:
        return question(model, vocab, how.context)
