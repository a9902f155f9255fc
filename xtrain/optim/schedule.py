"""The learning rate of each step. A trainer gives it to `optimizer.set_clock` before the step."""

import math

from xtrain.config import OptimConfig


def learning_rate(config: OptimConfig, step: int) -> float:
    """For the update that follows `step` earlier ones: a warm-up, then a decay to `final_lr`."""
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
