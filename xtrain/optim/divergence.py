"""Whether an optimizer has stopped, and what to say then."""

from contextlib import suppress
from typing import TYPE_CHECKING

from xtrain import backend
from xtrain.backend.choices import is_turing
from xtrain.backend.types import CaptureError
from xtrain.config import OptimConfig
from xtrain.errors import XtrainError

if TYPE_CHECKING:
    from xtrain.optim.optimizer import Optimizer


def check(optimizer: "Optimizer") -> None:
    with suppress(CaptureError):  # a step that is being captured cannot look
        if backend.to_numpy(optimizer.failed_at):
            raise of_optimizer(optimizer, optimizer._steps)


def of_optimizer(optimizer: "Optimizer", steps: int) -> XtrainError:
    """After `steps` steps. Past 2**24, float32 rounds `failed_at`, so we count back from here."""
    step, skipped = (int(backend.to_numpy(x)) for x in (optimizer.failed_at, optimizer._skipped))
    step = steps + 1 - skipped if step >= 2**24 else step or steps
    return error(optimizer.config, step, "the loss or its gradient")


def error(config: OptimConfig, step: int, what: str) -> XtrainError:
    key = "optim.lr or optim.muon_lr" if config.name == "muon" else "optim.lr"
    problem = f"training diverged at step {step}: {what} is not finite. Try a lower {key}"
    if (settings := backend.current()).precision == "fp16":
        wider = "fp32" if is_turing(settings) else "bf16"
        problem += f'. If the model\'s activations pass 65,504, use compute.precision = "{wider}"'
    return XtrainError(problem)
