"""Dynamic loss scaling, for fp16, which would round many small gradients to zero.

The loss is multiplied by a power of two, and so is every gradient on the way back. The best scale
is the largest at which none overflows. So it is halved whenever one does, and doubled now and then.
All of it is formulas over arrays: the host never has to look.
"""

import numpy as np

from xtrain import backend
from xtrain.backend.types import Value, float32
from xtrain.forward_pass import Batch
from xtrain.optim.optimizer import Optimizer
from xtrain.tensor import Tensor

FIRST, MOST = 2.0**16, 2.0**32
GROWTH_INTERVAL = 1000  # steps without an overflow, before the scale is doubled


class LossScaler:
    def __init__(self) -> None:
        self.state = backend.array(np.array([FIRST, 0, 0], float32))
        self.factor, self.calm_steps, self.overflows = (self.state[i, ...] for i in range(3))

    def scale(self, batch: Batch) -> Batch:
        """A loss is a sum divided by a total, so smaller totals scale it with no extra pass."""
        batch, factor = batch.with_totals(), Tensor(self.factor)
        assert batch.total_targets is not None and batch.total_sequences is not None
        return batch._replace(
            total_targets=batch.total_targets / factor,
            total_sequences=batch.total_sequences / factor,
        )

    def step(self, optimizer: Optimizer, scaled_loss: Tensor) -> Tensor:
        """Undo the scale, update unless a gradient overflowed, and return the true loss."""
        grads = optimizer.flat_grads()
        loss = backend.elementwise(np.divide, scaled_loss.array, self.factor)
        squares = optimizer.shards.sum_of_squares()
        skip, blocked = backend.empty((), float32), backend.empty((), float32)
        backend.elementwise(
            _verdict, squares, loss, optimizer.failed_at, self.factor, out=(skip, blocked)
        )
        backend.elementwise(_unscaled, grads, self.factor, skip, out=grads)
        optimizer.step(loss, unless=blocked, skipped=self.overflows)
        state = self.factor, self.calm_steps, self.overflows
        backend.elementwise(_adjusted, skip, *state, out=state)
        return Tensor(loss)

    def saved(self) -> tuple[float, float, float]:
        return tuple(backend.to_numpy(self.state).tolist())

    def metrics(self) -> dict[str, float]:
        scale, _, overflows = self.saved()
        return {"loss_scale": scale, "overflows": int(overflows)}


def _verdict(squares: Value, loss: Value, failed_at: Value, scale: Value) -> tuple[Value, Value]:
    """Whether to try a smaller scale, and whether the weights must stay. No scale mends a loss that
    is not finite, or a gradient that overflows at a scale of 1: the optimizer then stops."""
    skip = ~np.isfinite(squares) & np.isfinite(loss) & (scale > 1)
    return skip, ~np.isfinite(squares + loss) | (failed_at != 0)


def _unscaled(grad: Value, scale: Value, skip: Value) -> Value:
    return np.where(skip != 0, 0, grad / scale)


def _adjusted(skip: Value, scale: Value, calm_steps: Value, overflows: Value) -> tuple[Value, ...]:
    calm_steps = np.where(skip != 0, 0, calm_steps + 1)
    grow = calm_steps >= GROWTH_INTERVAL
    scale = np.where(skip != 0, scale / 2, np.where(grow, np.minimum(2 * scale, MOST), scale))
    return scale, np.where(grow, 0, calm_steps), overflows + skip
