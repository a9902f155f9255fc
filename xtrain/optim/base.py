"""What every step does around the update: count, clip the gradient, and stop if training diverges.

Every number that changes from step to step is an array on the device, even the learning rate. The
host then never has to wait for a GPU, and a replayed step sees the new values.
"""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from xtrain import backend
from xtrain.autograd import no_grad
from xtrain.backend.choices import is_turing
from xtrain.backend.types import EXACT, Array, CaptureError, Value, float32
from xtrain.config import OptimConfig
from xtrain.errors import Diverged, XtrainError
from xtrain.nn import Parameter
from xtrain.optim.flat import FlatParameters
from xtrain.optim.shards import new_shards


class BaseOptimizer:
    def __init__(self, parameters: dict[str, Parameter], config: OptimConfig) -> None:
        self.parameters, self.config = parameters, config
        self.flat = FlatParameters(parameters)
        self.weights, self.grads = self.flat.weights, self.flat.grads
        self.grad_norm = backend.full((), 0)  # before clipping
        self.shards = new_shards.get()(self.flat)  # in one process, the one shard is everything

        # The clock.
        self._clock = backend.array(np.array([config.lr, 0], float32))
        self.lr = self._clock[0, ...]  # "..." makes it a view, and not a copy
        self.step_number = self._clock[1, ...]  # `step` adds 1 before each update
        self.steps_begun = 0  # the same count on the host
        self.update_number = backend.full((), 0)  # the same, less the steps that fp16 skipped

        # Divergence.
        self.failed_at = backend.full((), 0)  # the number of the step that diverged, or 0
        self._steps_since_failure = backend.full((), 0)
        self.blocked = self.failed_at  # while this is not 0, an update writes nothing

    def zero_grad(self) -> None:
        """No memory is touched: the next gradient overwrites instead of adding."""
        for parameter in self.parameters.values():
            parameter.grad = None

    def flat_grads(self) -> Array:
        """All the gradients in one array, with zeros for parameters that backward did not reach."""
        if all(p.grad is None for p in self.parameters.values()):
            # No backward has run, so the caller means to fill the array. Zero it, and count every
            # parameter as having a gradient.
            self.flat.gather_grads()
            self.flat.count_as_reached(self.parameters)
        return self.flat.gather_grads()

    def sum_over_ranks(self, all_reduce: Callable[[Array], None]) -> None:
        self.flat.sum_over_ranks(all_reduce)

    def set_clock(self, steps: int, lr: float) -> None:
        """Before a step: how many came before it, and its learning rate."""
        backend.write(self._clock, [lr, steps])
        self.steps_begun = steps

    def step(self, loss: Array = 0.0, unless: Array = None, skipped: Array = 0.0) -> None:
        """Clip and update. Once the loss or a gradient has not been finite, nothing changes again.

        The fp16 loss scaler passes the flag `unless` to skip a step whose gradients overflowed,
        and the number of steps that it has `skipped` before.
        """
        self.raise_if_diverged(every=16)
        self.follow_config()
        scale = self._count_and_clip(loss, skipped)
        self.steps_begun += 1
        self.blocked = self.failed_at if unless is None else unless
        with no_grad(), self.flat.steady():  # `steady` matters only to fusion
            self.run_update(scale)
        self.shards.gather_weights()

    def follow_config(self) -> None:
        """Let a change to `config` take effect."""
        raise NotImplementedError

    def run_update(self, scale: Array) -> None:
        raise NotImplementedError

    def _count_and_clip(self, loss: Array, skipped: Array) -> Array:
        """Returns min(1, clip / norm): times this, the gradient's norm is at most `config.clip`.

        The same kernel counts the step, and notes the first whose loss or gradient is not finite.
        """
        clip = self.config.clip or math.inf

        def formula(squares: Value, loss: Value, skipped: Value, *counters: Value) -> Value:
            earlier_steps, failed_at, since = counters
            number = earlier_steps + 1
            norm = np.sqrt(squares)
            scale = np.minimum(clip / (norm + 1e-6), 1)
            is_first_failure = (failed_at == 0) & ~np.isfinite(norm + loss)
            failed_at = np.where(is_first_failure, number, failed_at)
            return norm, scale, number - skipped, number, failed_at, since + (failed_at != 0)

        self.flat.gather_grads()
        squares = self.shards.sum_of_squares()
        scale = backend.empty((), float32)
        counters = self.step_number, self.failed_at, self._steps_since_failure
        out = self.grad_norm, scale, self.update_number, *counters
        backend.elementwise(formula, squares, loss, skipped, *counters, out=out)
        return scale

    # ---- Divergence ----

    def raise_if_diverged(self, every: int = 1) -> None:
        """To look at `failed_at` is to wait for a GPU, so there it is only done every so often."""
        if backend.current().device == "cuda" and self.steps_begun % every != 0:
            return
        with contextlib.suppress(CaptureError):  # a step that is being captured cannot look
            if backend.to_numpy(self.failed_at):
                raise self.divergence(self.steps_begun)

    def divergence(self, steps: int) -> XtrainError:
        """The error to raise after `steps` steps."""
        step = int(backend.to_numpy(self.failed_at)) or steps
        if step >= EXACT:  # float32 may have rounded it, so count back from the present
            step = steps + 1 - int(backend.to_numpy(self._steps_since_failure))
        return diverged(self.config, step, "the loss or its gradient")


def diverged(config: OptimConfig, step: int, what: str) -> Diverged:
    key = "optim.lr or optim.muon_lr" if "muon" in config.name else "optim.lr"
    advice = f"Try a lower {key}"
    if backend.current().precision == "fp16":
        wider = "fp32" if is_turing(backend.current()) else "bf16"
        advice += f'. If the model\'s activations pass 65,504, use compute.precision = "{wider}"'
    return Diverged(step, f"{what} is not finite", advice)
