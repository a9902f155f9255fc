"""Text from a model, one token at a time.

`loop.py` has the loop. It gets logits from `steps.py`, and tokens from `drawing.py`, or on a
GPU from `ahead.py`.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from xtrain import nn
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError
from xtrain.generate.drawing import pick
from xtrain.generate.kept import KeptCache
from xtrain.generate.loop import Options, Row, extend, in_batches
from xtrain.generate.steps import Cached
from xtrain.generate.text import Text, prompt_ids

__all__ = ["Completion", "KeptCache", "generate", "generate_batch", "generate_ids", "pick"]

Prompt = str | Sequence[int]


def generate(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompt: Prompt = "",
    *,
    stop: Sequence[str] = (),
    **options: Any,
) -> Iterator[str]:
    """The continuation, in pieces as they come. It ends at any end token, or just before
    any string in `stop`. `options` are those of `generate_ids`."""
    ids, context = prompt_ids(tokenizer, prompt)
    drawn = generate_ids(model, ids, vocab=tokenizer.vocab_size, **options)
    return Text(tokenizer, context, stop).pieces(drawn)


def generate_ids(
    model: nn.Module, prompt: Sequence[int], *, seed: int | None = None, **options: Any
) -> Iterator[int]:
    """New token ids, as they come. `options` are the fields of `Options`."""
    how = Options(**options).fitted_to(model)
    row = Row(how.checked(prompt), _random(seed, 0))

    def drawn() -> Iterator[int]:
        with contextlib.closing(extend(model, [row], how)) as steps:  # which hands a cache back
            for _ in steps:
                yield row.ids[-1]

    return drawn()


@dataclass
class Completion:
    prompt: list[int]
    ids: list[int]  # all that were drawn, with the one that ended it
    text: str  # as `generate` gives it: without an end token or a stop string
    ended: bool  # by one of those, and not by running out of `tokens`
    logprobs: list[float] | None  # of `ids`, at the temperature and before top-k and top-p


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
    """A completion for each prompt, `batch` of them at a time. `stop` and `seed` may be given for
    each prompt. With no tokenizer, prompts are ids, and nothing ends early."""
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

    rows, copies = [], Counter[Any]()
    for prompt, its_stop, its_seed in zip(prompts, stops, seeds, strict=True):
        ids, context = prompt_ids(tokenizer, prompt) if tokenizer else (list(map(int, prompt)), [])
        ids = how.checked(ids)
        text = Text(tokenizer, context, its_stop) if tokenizer else None
        rows.append(Row(ids, _random(its_seed, copies[its_seed, *ids]), text))
        copies[its_seed, *ids] += 1
    starts = [len(row.ids) for row in rows]
    for some in in_batches(model, rows, how, batch):
        for _ in extend(model, some, how, logprobs):
            pass
    return [
        Completion(
            row.ids[:start],
            row.ids[start:],
            row.text.whole() if row.text else "",
            row.ended,
            row.logprobs if logprobs else None,
        )
        for row, start in zip(rows, starts, strict=True)
    ]


def _for_each(prompts: Sequence[Prompt], name: str, value: Any, is_list: bool) -> Sequence[Any]:
    if is_list and len(value) != len(prompts):
        raise XtrainError(f"{name} has {len(value)} entries for {len(prompts)} prompts")
    return value if is_list else [value] * len(prompts)


def _random(seed: int | None, copy: int) -> np.random.Generator:
    """A stream for each copy of a prompt, so that its draws owe nothing to its neighbours."""
    if seed is not None and seed < 0:
        raise XtrainError(f"seed is {seed}: expected 0 or more")
    return np.random.default_rng([seed, copy] if copy and seed is not None else seed)


def _with_cache(model: nn.Module, slots: int) -> Callable[[list[int]], np.ndarray]:
    """The logits after one text, which grows by a token between calls."""
    step = Cached(model, 1, slots)

    def predict(ids: list[int], alive: nn.Module = model) -> np.ndarray:
        return (step.advance if step.read else step.start)([ids])[0]

    return predict
