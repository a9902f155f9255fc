"""The learning rate, momentum and weight decay of each step.

`train_step` alone keeps `config.lr`. To follow the schedule, call
`optimizer.set_clock(step, learning_rate(config, step))` before each step, as the trainer does. That
works out the other two.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from xtrain import backend
from xtrain.backend.types import Array
from xtrain.config import OptimConfig


def learning_rate(config: OptimConfig, step: int) -> float:
    """The learning rate after `step` updates: a linear warm-up, and then a decay."""
    if step < config.warmup:
        return config.lr * (step + 1) / (config.warmup + 1)
    if not config.decay_steps:
        return config.lr
    start: float = config.warmup
    if config.schedule == "linear":  # which first holds the peak for a share of the run
        start = max(start, config.hold * config.decay_steps)
    done = (step - start) / max(config.decay_steps - start, 1)
    done = min(max(done, 0), 1)
    left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.final_lr + left * (config.lr - config.final_lr)


class Scheduled(NamedTuple):
    """What `set_clock` was told. None leaves a number to the config."""

    step: int
    lr: float
    momentum: float | None = None
    weight_decay: float | None = None


def momentum(config: OptimConfig, now: Scheduled, of_group: float | None) -> float:
    """It rises in a straight line from `momentum_start`, during `momentum_warmup` steps."""
    if of_group is None and now.momentum is not None:
        return now.momentum
    final = config.momentum if of_group is None else of_group
    if now.step >= config.momentum_warmup:
        return final
    start = min(config.momentum_start, final)
    return start + (final - start) * now.step / config.momentum_warmup


def weight_decay(config: OptimConfig, now: Scheduled, of_group: float | None) -> float:
    if of_group is None and now.weight_decay is not None:
        return now.weight_decay
    peak = config.weight_decay if of_group is None else of_group
    if config.weight_decay_schedule == "linear" and config.decay_steps:
        return peak * max(1 - now.step / config.decay_steps, 0)
    if config.weight_decay_schedule == "lr" and config.lr:
        return peak * now.lr / config.lr
    return peak


def changes_more_than_lr(config: OptimConfig, now: Scheduled) -> bool:
    by_config = config.momentum_warmup > 0 or config.weight_decay_schedule != "constant"
    return by_config or now.momentum is not None or now.weight_decay is not None


class Table:
    """Three numbers for each key, on the device, where a replayed step finds the latest."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self.rows = {key: i for i, key in enumerate(dict.fromkeys(keys))}
        self.array = backend.full((len(self.rows), 3), 0)
        self.values: list[tuple[float, ...]] = []

    def write(self, numbers_for: Callable[[Any], tuple[float, ...]]) -> None:
        values = [numbers_for(key) for key in self.rows]
        if values != self.values:  # a step that is being captured must not write from the host
            backend.write(self.array, values)
            self.values = values

    def row(self, key: Hashable) -> list[Array]:
        return [self.array[self.rows[key], column, ...] for column in range(3)]
