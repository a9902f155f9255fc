"""`train.auto`: the size of a run, chosen for its corpus and for the minutes that it has.

A larger model learns more from each token, but sees fewer in the same time. `config/scaling.py`
says for how many tokens each depth is the best, and this machine's speed decides the rest.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from xtrain import backend, parallel
from xtrain.backend import hardware
from xtrain.config import Config, apply_overrides, scaling
from xtrain.config.loading import scaled
from xtrain.data import Corpus, prepare
from xtrain.run import budget, mfu
from xtrain.run.budget import Costs

MOST_EPOCHS = 8  # more would teach a model little but the corpus by heart
MOST_LAYERS = 48
TRIES = 3  # of timing a model, and choosing again by what that showed
REPORTS_SHARE = 0.03  # of the time, for the evaluations and saves on the way


class Sized(NamedTuple):
    config: Config
    costs: Costs | None  # if it has a budget that is still to be turned into steps
    tokens: float  # that it was sized for
    notes: list[str]


def choose(config: Config, parts: Mapping[str, Any], place: Path) -> Sized:
    """`parts` are the trainer's, and `place` is the run's folder."""
    if config.model.init or config.train.profile:  # there is no model to choose
        return Sized(apply_overrides(config, ["train.auto="]), None, 0, [])
    corpus = parts.get("corpus") or parallel.world().in_turn(
        lambda: prepare(config.data, 1, parts.get("tokenizer"))
    )
    if config.train.minutes:
        return _for_minutes(config, corpus, parts, place)

    tokens = scaling.tokens_for(config.model.layers)
    why = f"a model of {config.model.layers} layers is best for a run on {tokens:,.0f} tokens"
    if "train.steps" not in config.train.auto:
        tokens, why = _tokens_of(config), "these follow from the depth and the steps"
    elif tokens > MOST_EPOCHS * len(corpus.train):
        tokens, why = MOST_EPOCHS * len(corpus.train), _too_small(corpus)
    sized = scaled(config, config.model.layers, tokens, len(corpus.train))
    return Sized(sized, None, tokens, [f"{_choices(config, sized)}: {why}"])


def _for_minutes(config: Config, corpus: Corpus, parts: Mapping[str, Any], place: Path) -> Sized:
    seconds, vocab = 60 * config.train.minutes, corpus.tokenizer.vocab_size
    most_tokens = MOST_EPOCHS * len(corpus.train)

    def best_for(flops: float) -> tuple[Config, float]:
        def tokens(layers: int) -> float:
            return min(flops / flops_per_token(layers, vocab), most_tokens)

        def misfit(layers: int) -> float:
            # Tokens that were seen before teach less, which favours the larger model.
            epochs = tokens(layers) / len(corpus.train)
            return abs(math.log(tokens(layers) * (1 + epochs / 2) / scaling.tokens_for(layers)))

        layers = config.model.layers
        if "model.layers" in config.train.auto:
            layers = min(range(1, MOST_LAYERS + 1), key=misfit)
        return scaled(config, layers, tokens(layers), len(corpus.train)), tokens(layers)

    better, tokens = best_for(seconds * _guess_of_flops_per_s(config))
    for _ in range(TRIES):
        sized = better
        costs = budget.measure(sized, parts, place, share=budget.TIMED_SHARE / 2)
        speed = sized.train.batch * sized.model.context / costs.step  # in tokens a second
        better, tokens = best_for(seconds * speed * flops_per_token(sized.model.layers, vocab))
        if _is_near(sized, better):
            break

    period = math.ceil((costs.evaluation + costs.save) / (REPORTS_SHARE * costs.step))
    period = max(period, round(seconds / costs.step / 20))
    periods = [key for key in ("train.eval_every", "train.save_every") if key in config.train.auto]
    sized = apply_overrides(sized, [f"{key}={min(period, 10**9)}" for key in periods])
    why = f"this machine trains it on {speed:,.0f} tokens a second, so on {tokens:,.0f} in all"
    if "model.layers" in config.train.auto:
        why += ", and no other depth is better for so many"
    if "train.steps" in config.train.auto and seconds * speed > most_tokens:
        steps = max(round(most_tokens / (sized.train.batch * sized.model.context)), 1)
        minutes = costs.of_run(sized.train, 0, steps) / 60
        if minutes < config.train.minutes:
            sized = apply_overrides(sized, [f"train.steps={steps}"])
            why = f"{_too_small(corpus)}. This takes about {minutes:.2g} of the minutes"
            return Sized(sized, None, tokens, [f"{_choices(config, sized)}: {why}"])
    return Sized(sized, costs, tokens, [f"{_choices(config, sized)}: {why}"])


def flops_per_token(layers: int, vocab: int) -> float:
    """Roughly. Only the ratio of two depths matters, once one of them has been timed."""
    return 7 * scaling.weights_for(layers, vocab)  # six for each weight, and attention's


def _guess_of_flops_per_s(config: Config) -> float:
    """It decides which depth is timed first, and a good guess saves timing a second one."""
    world = parallel.world()

    def guess() -> float:
        if backend.choose(device=config.compute.device).device == "cpu":
            return 50e9 * (os.cpu_count() or 1)
        gpu = hardware.find_gpu()[0]
        peak = mfu.PEAKS.get(gpu.name if gpu else "", {}).get("fp16", 100)
        return 0.33 * 1e12 * peak * world.size

    return world.first(guess)


def _is_near(timed: Config, better: Config) -> bool:
    """A batch that is a little off costs less than timing another."""
    ratio = timed.train.batch / better.train.batch
    return timed.model == better.model and 0.6 < ratio < 1.6


def _tokens_of(config: Config) -> int:
    return config.train.steps * config.train.batch * config.model.context


def _too_small(corpus: Corpus) -> str:
    return (
        f"the corpus has only {len(corpus.train):,} tokens, and after {MOST_EPOCHS} epochs a model "
        "would learn it by heart. More text would give a better model"
    )


def _choices(asked: Config, sized: Config) -> str:
    """The keys that matter most, as they would be typed."""
    values = {
        "model.layers": sized.model.layers,
        "model.width": sized.model.width,
        "model.context": sized.model.context,
        "train.batch": sized.train.batch,
    }
    chosen = [f"{key}={value}" for key, value in values.items() if key in asked.train.auto]
    return f"chose {' '.join(chosen) or 'the learning rates'}"
