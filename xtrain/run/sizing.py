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
MOST_REPORTS = 20


class Sized(NamedTuple):
    config: Config
    costs: Costs | None  # if it has a budget that is still to be turned into steps
    why: str


def choose(config: Config, parts: Mapping[str, Any], place: Path) -> Sized:
    """`parts` are the trainer's, and `place` is the run's folder."""
    if config.model.init or config.train.profile:  # there is no model to choose
        return Sized(apply_overrides(config, ["train.auto="]), None, "")
    is_open = "model.context" in config.train.auto
    context = scaling.SHORTEST_CONTEXT if is_open else config.model.context
    corpus = parts.get("corpus") or parallel.world().in_turn(
        lambda: prepare(config.data, context, parts.get("tokenizer"))
    )
    if config.train.minutes:
        sized = _for_minutes(config, corpus, parts, place)
    else:
        sized = _for_depth(config, corpus)
    return sized._replace(why=f"chose {_choices(config, sized.config)}: {sized.why}")


def _for_depth(config: Config, corpus: Corpus) -> Sized:
    layers = config.model.layers
    tokens = scaling.tokens_for(layers)
    why = f"a model of {layers} layers is best for a run on {tokens:,.0f} tokens"
    if "train.steps" not in config.train.auto:
        tokens = config.train.steps * _tokens_in_a_step(config)
        why = "these follow from the depth and the steps"
    elif tokens > _most_tokens(corpus):
        tokens, why = _most_tokens(corpus), _too_small(corpus)
    return Sized(scaled(config, layers, tokens, len(corpus.train)), None, why)


def _for_minutes(config: Config, corpus: Corpus, parts: Mapping[str, Any], place: Path) -> Sized:
    seconds, vocab = 60 * config.train.minutes, corpus.tokenizer.vocab_size
    better = _for_flops(config, corpus, seconds * _guess_of_flops_per_s(config))
    for _ in range(TRIES):
        sized = better
        costs = budget.measure(sized, parts, place, share=budget.TIMED_SHARE / 2)
        speed = _tokens_in_a_step(sized) / costs.step  # in tokens a second
        flops = seconds * speed * flops_per_token(sized.model.layers, vocab)
        better = _for_flops(config, corpus, flops)
        if _is_near(sized, better):
            break

    period = math.ceil((costs.evaluation + costs.save) / (REPORTS_SHARE * costs.step))
    period = min(max(period, round(seconds / costs.step / MOST_REPORTS)), 10**9)
    periods = [key for key in ("train.eval_every", "train.save_every") if key in config.train.auto]
    sized = apply_overrides(sized, [f"{key}={period}" for key in periods])

    most_steps = math.ceil(_most_tokens(corpus) / _tokens_in_a_step(sized))
    minutes = costs.of_run(sized.train, 0, most_steps) / 60
    if minutes < config.train.minutes and "train.steps" in config.train.auto:
        why = f"{_too_small(corpus)}. This run needs only about {minutes:.2g} minutes"
        return Sized(apply_overrides(sized, [f"train.steps={most_steps}"]), None, why)
    why = f"this machine trains it on {speed:,.0f} tokens a second"
    if "model.layers" in config.train.auto:
        why += f", and that depth suits a run on about {seconds * speed:,.0f} tokens"
    return Sized(sized, costs, why)


def _for_flops(config: Config, corpus: Corpus, flops: float) -> Config:
    """The depth whose best run is nearest to the run that it can afford."""

    def tokens(layers: int) -> float:
        affordable = flops / flops_per_token(layers, corpus.tokenizer.vocab_size)
        return min(affordable, _most_tokens(corpus))

    def misfit(layers: int) -> float:
        # Tokens that were seen before teach less, which favours the larger model.
        epochs = tokens(layers) / len(corpus.train)
        return abs(math.log(tokens(layers) * (1 + epochs / 2) / scaling.tokens_for(layers)))

    layers = config.model.layers
    if "model.layers" in config.train.auto:
        layers = min(range(1, MOST_LAYERS + 1), key=misfit)
    return scaled(config, layers, tokens(layers), len(corpus.train))


def flops_per_token(layers: int, vocab: int) -> float:
    """Roughly. Only the ratio of two depths matters, once one of them has been timed."""
    return 7 * scaling.weights_for(layers, vocab)  # six for each weight, and attention's


def _guess_of_flops_per_s(config: Config) -> float:
    """It decides which depth is timed first, and a good guess saves timing a second one."""
    world = parallel.world()

    def guess() -> float:
        if backend.choose(device=config.compute.device).device == "cpu":
            return 50e9 * min(os.cpu_count() or 1, 8)
        gpu = hardware.find_gpu()[0]
        peak = mfu.PEAKS.get(gpu.name if gpu else "", {}).get("fp16", 100)
        return 0.33 * 1e12 * peak * world.size

    return world.first(guess)


def _is_near(timed: Config, better: Config) -> bool:
    """A batch that is a little off costs less than timing another."""
    ratio = timed.train.batch / better.train.batch
    return timed.model == better.model and 0.6 < ratio < 1.6


def _tokens_in_a_step(config: Config) -> int:
    return config.train.batch * config.model.context


def _most_tokens(corpus: Corpus) -> int:
    return MOST_EPOCHS * len(corpus.train)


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
    return " ".join(chosen) or "the learning rates"
