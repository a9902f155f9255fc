"""Where a step calls the user's code: a loss, a schedule and a callback. docs/api.md has them."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from xtrain import backend, ops
from xtrain.backend.types import float32
from xtrain.config import OptimConfig
from xtrain.errors import XtrainError
from xtrain.tensor import Tensor
from xtrain.user_model import own

if TYPE_CHECKING:
    from xtrain.trainer import Trainer

_OURS = {"step", "loss", "lr", "grad_norm", "tokens_per_s", "seconds", "expert_load"}
_OURS |= {"val_loss", "val_bits_per_byte", "batch"}


class Hooks:
    """`loss` and `schedule` are called as ours are. Each is None where ours will do."""

    def __init__(self, trainer: "Trainer", loss: Any, schedule: Any, callback: Any) -> None:
        for name, given in {"loss": loss, "schedule": schedule, "callback": callback}.items():
            if given is not None and not callable(given):
                raise XtrainError(f"{name} = {given!r}: expected a function")
        self.trainer, self._own_loss, self._own_schedule = trainer, loss, schedule
        self.loss: Callable[..., Tensor] | None = self._loss if loss or trainer.own_model else None
        self.schedule: Callable[..., float] | None = self._rate if schedule else None
        self.callback = callback
        self.figures: dict[str, float | None] = {}  # what the callback gave for the last step
        self._last_rate = -1, 0.0

    def _loss(self, logits: Any, targets: Tensor, count: Tensor, vocab: int, final: bool) -> Tensor:
        """A piece's share of the batch's loss, once the model is seen to be in order."""
        own.checked(logits, targets.shape, vocab)
        if self.trainer.steps == 0:  # by now `forward` has had its chance to read them too
            options: Any = self.trainer.config.model.options
            options.refuse_unread()
        if not self._own_loss:
            return ops.cross_entropy(logits, targets, count, vocab, final=final)
        loss = self._own_loss(logits[:, :, :vocab] if logits.shape[2] > vocab else logits, targets)
        if not isinstance(loss, Tensor) or loss.shape not in ((), (1,), targets.shape):
            found = f"shape {loss.shape}" if isinstance(loss, Tensor) else type(loss).__name__
            raise XtrainError(
                f"the loss returned {found}: expected a tensor, either the mean over the targets "
                f"or a loss for each, {targets.shape}"
            )
        counted = targets >= 0
        if loss.shape == targets.shape:
            return ops.where(counted, loss.to(float32), 0).sum() / count
        return loss.to(float32).reshape(()) * counted.to(float32).sum() / count

    def _rate(self, config: OptimConfig, step: int) -> float:
        """The schedule is asked once for each step, though the metrics want its answer too."""
        if step != self._last_rate[0]:
            lr = self._own_schedule(step)
            if not (isinstance(lr, numbers.Real) and 0 <= float(lr) <= 1e30):
                raise XtrainError(f"schedule({step}) returned {lr!r}: expected a rate, 0 or more")
            self._last_rate = step, float(lr)
        return self._last_rate[1]

    def after_step(self) -> None:
        self.figures = {}
        with backend.use(self.trainer.settings):
            figures = self.callback(self.trainer)
            if figures is not None and not isinstance(figures, Mapping):
                raise XtrainError(
                    f"the callback returned {figures!r}: expected a dict of figures, or None. "
                    "To end the run, set trainer.stopped = True"
                )
            self.figures = {name: _figure(name, x) for name, x in (figures or {}).items()}


def _figure(name: Any, value: Any) -> float | None:
    """JSON has no NaN, and a figure that is not finite is no reason to end a run."""
    if not isinstance(name, str) or name in _OURS:
        raise XtrainError(f"the callback cannot log {name!r}: give the figure another name")
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise XtrainError(f"the callback's {name} is a {type(value).__name__}: expected one number")
    return float(value) if math.isfinite(value) else None
