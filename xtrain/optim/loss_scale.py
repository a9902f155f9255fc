"""Dynamic loss scaling, for fp16, whose smallest numbers are too large for many a gradient.

The loss is multiplied by a power of two, and so is every gradient on the way back. The best scale
is the largest at which none overflows. So it is halved whenever one does, and doubled now and then.
All of it is formulas over arrays: the host never has to look.
"""

from typing import Any

import numpy as np

from xtrain import backend, parallel
from xtrain.backend.types import Array, Destination, float32
from xtrain.optim.optimizer import Optimizer
from xtrain.tensor import Tensor

FIRST, MOST = 2.0**16, 2.0**32
PATIENCE = 1000  # steps without an overflow, before the scale is doubled


class LossScale:
    """Takes the optimizer's place at the end of a step. `all_reduce` is how ranks add up."""

    def __init__(self, optimizer: Optimizer, all_reduce: str = "") -> None:
        self.optimizer, self.all_reduce = optimizer, all_reduce
        self.state = backend.array(np.array([FIRST, 0, 0], float32))
        self.scale, self.calm_steps, self.overflows = (self.state[i, ...] for i in range(3))

    def scaled(self, *divisors: Any) -> list[Tensor]:
        """A loss is a sum over a count, so a smaller count scales it with no pass of its own."""
        return [x / Tensor(self.scale) for x in divisors]

    def step(self, loss: Array) -> None:
        """Undo the scale in `loss` and the gradients, and update unless one of those overflowed."""
        optimizer, grads = self.optimizer, self.optimizer.flat_grads()
        backend.elementwise(np.divide, loss, self.scale, out=loss)
        total = backend.deposit(loss, Destination(backend.empty((1,), float32)))
        if self.all_reduce:  # the gradients are sums already, so now all ranks decide alike
            parallel.world().all_reduce(total, self.all_reduce)
        skip, blocked = backend.empty((), float32), backend.empty((), float32)
        found = backend.reduce("squares", grads, (0,)), total[0, ...], optimizer.failed_at
        backend.elementwise(_verdict, *found, self.scale, out=(skip, blocked))
        backend.elementwise(_unscaled, grads, self.scale, skip, out=grads)
        try:
            optimizer._blocked = blocked
            optimizer.step(total[0, ...])
        finally:
            optimizer._blocked = optimizer.failed_at
        state = self.scale, self.calm_steps, self.overflows
        backend.elementwise(_adjusted, skip, *state, out=state)

    def saved(self) -> tuple[float, float, float]:
        return tuple(backend.to_numpy(self.state).tolist())

    def figures(self) -> dict[str, float]:
        scale, _, overflows = self.saved()
        return {"loss_scale": scale, "overflows": int(overflows)}


def _verdict(squares: Any, loss: Any, failed_at: Any, scale: Any) -> Any:
    """Whether to try a smaller scale, and whether the weights must stay. No scale mends a loss that
    is not finite, or a gradient that overflows at a scale of 1: the optimizer then stops."""
    skip = ~np.isfinite(squares) & np.isfinite(loss) & (scale > 1)
    return skip, ~np.isfinite(squares + loss) | (failed_at != 0)


def _unscaled(grad: Any, scale: Any, skip: Any) -> Any:
    return np.where(skip != 0, 0, grad / scale)


def _adjusted(skip: Any, scale: Any, calm_steps: Any, overflows: Any) -> Any:
    calm_steps = np.where(skip != 0, 0, calm_steps + 1)
    grow = calm_steps >= PATIENCE
    scale = np.where(skip != 0, scale / 2, np.where(grow, np.minimum(2 * scale, MOST), scale))
    return scale, np.where(grow, 0, calm_steps), overflows + skip
