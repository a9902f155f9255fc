"""Where a user's code meets the training loop, and what keeps the loop right whatever it does.

A schedule and a callback return values, which are checked. Any code may change the config.
And a signal's handler may raise at any moment. docs/change-the-training.md has the rules.
"""

import contextlib
import copy
import math
import numbers
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from msgspec.structs import asdict

from xtrain import nn, optim
from xtrain.config import Config, OptimConfig
from xtrain.config.parsing import Section
from xtrain.errors import XtrainError

# ---- What the hooks return ----

OUR_METRICS = {"step", "loss", "lr", "grad_norm", "tokens_per_s", "seconds", "expert_load"}
OUR_METRICS |= {"val_loss", "val_bits_per_byte", "batch", "mfu"}


def require_functions(**hooks: object) -> None:
    for name, hook in hooks.items():
        if hook is not None and not callable(hook):
            raise XtrainError(f"{name} = {hook!r}: expected a function")


def checked_schedule(returned: object, step: int) -> dict[str, float]:
    """A schedule gives a learning rate, or a dict with that and more."""
    given: Mapping[str, Any] = returned if isinstance(returned, Mapping) else {"lr": returned}
    limits = {"lr": 1e30, "weight_decay": 1e30, "momentum": 1}

    def is_valid(key: str, value: object) -> bool:
        return key in limits and isinstance(value, numbers.Real) and 0 <= float(value) < limits[key]

    if "lr" not in given or not all(is_valid(*item) for item in given.items()):
        raise XtrainError(
            f"schedule({step}) returned {returned!r}: expected a learning rate, 0 or more, or a "
            'dict with "lr" and perhaps "weight_decay" and "momentum", which is below 1'
        )
    return {key: float(value) for key, value in given.items()}


def checked_metrics(
    returned: object, validation: dict[str, float], terms: Iterable[str]
) -> dict[str, float | None]:
    """What a callback returned, for the log. It may pass on this step's `validation`, but no other
    number under those names, since `val_loss` decides which weights are kept as the best."""
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        raise XtrainError(
            f"the callback returned {returned!r}: expected a dict of metrics, or None. "
            "To end the run, set trainer.stopped = True"
        )
    metrics: dict[str, float | None] = {}
    taken = {*OUR_METRICS, *terms, *validation} - {"extra_loss"}  # released programs may log that
    for name, value in returned.items():
        if hasattr(value, "item") and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            kind = type(value).__name__
            raise XtrainError(f"the callback's {name} is a {kind}: expected one number")
        if value == validation.get(name):
            metrics |= validation
        elif not isinstance(name, str) or name in taken:
            raise XtrainError(f"the callback cannot log {name!r}: give the metric another name")
        else:  # JSON has no NaN, and a metric that is not finite is no reason to end a run
            metrics[name] = float(value) if math.isfinite(value) else None
    return metrics


# ---- Changes to the config ----

# The host reads these keys anew for each step.
_LOOP_KEYS = {"steps", "log_every", "eval_every", "eval_tokens", "save_every", "sample_every"}
_LOOP_KEYS |= {"sample_tokens", "prompt"}
_SCHEDULE_KEYS = {"lr", "min_lr", "warmup", "decay_steps", "schedule", "hold"}
# These are constants in the optimizer's kernels.
_UPDATE_KEYS = set(OptimConfig.__struct_fields__) - _SCHEDULE_KEYS - {"name"}


def copy_config(config: Config) -> Config:
    return Config(**{name: _checked_copy(section) for name, section in asdict(config).items()})


def _checked_copy(section: Any) -> Any:
    section = copy.copy(section)
    section.__post_init__()  # which also copies `model.options`
    return section


class ConfigWatch:
    """Notices when a trainer's config, or its optimizer's, is changed."""

    def __init__(self, config: Config, optimizer: optim.Optimizer) -> None:
        self.accept(config, optimizer)

    def accept(self, config: Config, optimizer: optim.Optimizer) -> None:
        """Take the present values as those in force."""
        self._known = {name: _checked_copy(x) for name, x in _sections(config, optimizer).items()}

    def check(self, config: Config, optimizer: optim.Optimizer, own_schedule: bool) -> bool:
        """Returns whether the optimizer's kernels have changed. If a change is not valid or cannot
        take effect, this undoes them all and raises, so that no checkpoint records them."""
        sections = _sections(config, optimizer)
        changes = {
            name: _changed_keys(self._known[name], section)
            for name, section in sections.items()
            if section != self._known[name]
        }
        try:
            for name, keys in changes.items():
                free = _free_keys(name, optimizer.config is config.optim, own_schedule)
                if fixed := sorted(keys - free):
                    raise XtrainError(
                        f"{name}.{fixed[0]} cannot change in this trainer: it was "
                        f"{getattr(self._known[name], fixed[0])!r}, and was set to "
                        f"{getattr(sections[name], fixed[0])!r}"
                    )
                sections[name].__post_init__()  # which checks types and ranges
        except XtrainError:
            for name, keys in changes.items():
                known = _checked_copy(self._known[name])
                for key in keys:
                    setattr(sections[name], key, getattr(known, key))
            raise
        self._known |= {name: _checked_copy(sections[name]) for name in changes}

        keys = changes.get("optim", set())
        # In an `update` without a rule, a group's learning rate is a constant multiple of `lr`.
        return bool(keys & _UPDATE_KEYS) or ("lr" in keys and not optimizer.has_rule)


def _sections(config: Config, optimizer: optim.Optimizer) -> dict[str, Section]:
    return asdict(config) | {"optimizer.config": optimizer.config}


def _changed_keys(old: Section, new: Section) -> set[str]:
    """By their text, since an option may be NaN, which is not equal to itself."""
    return {key for key, value in asdict(new).items() if repr(value) != repr(getattr(old, key))}


def _free_keys(section: str, is_shared: bool, own_schedule: bool) -> set[str]:
    """`is_shared` says whether the optimizer's config is the trainer's own [optim] section."""
    schedule_keys = set() if own_schedule else _SCHEDULE_KEYS
    if section == "train":
        return _LOOP_KEYS
    if section in ("optim", "optimizer.config") and is_shared:
        return schedule_keys | _UPDATE_KEYS
    return schedule_keys if section == "optim" else set()


# ---- Training mode and eval mode ----


class Modes:
    """Which modules are in eval mode while the model trains, as a frozen teacher is.

    A model that is in eval mode as a whole, say to sample from, tells nothing about that. It trains
    in the modes that it had before.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.modules = model, model.modules()
        self.in_eval: list[nn.Module] = []
        self._has_trained = False  # a model's own `train` must be called at least once
        self.have_changed()

    def have_changed(self) -> bool:
        before = self.in_eval
        if self.model.training:
            self.in_eval = [module for module in self.modules if not module.training]
        return self.in_eval != before

    def train(self) -> None:
        in_eval = [module for module in self.modules if not module.training]
        if self._has_trained and in_eval == self.in_eval:  # as in most steps
            return
        self._has_trained = True
        self.model.train()
        for module in self.in_eval:
            module.training = False
        self.modules = self.model.modules()


# ---- Signals ----

_SIGNALS: Iterable[int] = signal.valid_signals()


class QuitNow(KeyboardInterrupt):
    """An interrupt that does not wait for the step to end."""


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """What a signal's handler raises during the block is raised once the block has ended.

    Python runs a handler between any two lines of the main thread, and an exception in the middle
    of an update would leave only some weights changed. A second Ctrl-C does not wait.
    """
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    deferred: list[BaseException] = []
    is_deferring = True

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            is_second = bool(deferred) and isinstance(error, KeyboardInterrupt)
            if is_second or isinstance(error, QuitNow) or not is_deferring:
                deferred.clear()
                raise
            deferred.append(error)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, handle)
        yield
    finally:
        is_deferring = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is handle:  # or the block has installed one of its own
                signal.signal(number, handler)
        if deferred:
            raise deferred[0]
