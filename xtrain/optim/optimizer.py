"""What every optimizer does: clip the gradient, update the weights, and stop if training diverges.

Every number that changes from step to step is an array on the device, even the learning rate. The
host then never has to wait for a GPU, and a replayed step sees the new values.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from xtrain import backend
from xtrain.backend.choices import is_turing
from xtrain.backend.types import EXACT, Array, CaptureError, Value, float32
from xtrain.config import OptimConfig
from xtrain.errors import Diverged, XtrainError
from xtrain.nn import Module, Parameter
from xtrain.nn.module import check_shapes
from xtrain.optim.flat import FlatParameters


class Group(NamedTuple):
    """What a parameter group has of its own. None means the optimizer's usual value."""

    lr: float | None = None
    weight_decay: float | None = None


class Optimizer:
    """A subclass makes its state with `new_state`, and writes `update`."""

    def __init__(self, model: Module, config: OptimConfig | None = None) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"an optimizer takes the model itself, not a {type(model).__name__}")
        self.config = config or OptimConfig()
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        self.parameters = dict(sorted(trained, key=lambda item: self.order(*item)))
        self.flat = FlatParameters(self.parameters)
        self.weights, self.grads = self.flat.weights, self.flat.grads
        self.state: dict[str, tuple[Array, list[str]]] = {}  # by kind: the array, and whose it is
        self.grad_norm = backend.full((), 0)  # before clipping

        # The clock.
        self._clock = backend.array(np.array([self.config.lr, 0], float32))
        self.lr = self._clock[0, ...]  # "..." makes it a view, and not a copy
        self.step_number = self._clock[1, ...]  # `step` adds 1 before each update
        self.steps_begun = 0  # the same count on the host
        self._config_lr = self.config.lr  # to notice if somebody changes it

        # Divergence.
        self.failed_at = backend.full((), 0)  # the number of the step that diverged, or 0
        self._steps_since_failure = backend.full((), 0)
        self.blocked = self.failed_at  # while this is not 0, `apply` writes nothing

        # Parameter groups, by parameter name. `set_groups`, in `groups.py`, fills this in.
        self.groups: dict[str, Group] = {}
        self._update_asks_for_rates = False  # see `_update_groups`

    def order(self, name: str, parameter: Parameter) -> Any:
        """Parameters are laid out in this key's order: matrices, which decay, then the rest."""
        return parameter.ndim < 2

    def span(self, names: list[str]) -> slice:
        """The part of a flat array that covers these neighbouring parameters."""
        if not names:
            return slice(0)
        return slice(self.flat.spans[names[0]].start, self.flat.spans[names[-1]].stop)

    # ---- A step ----

    def zero_grad(self) -> None:
        """No memory is touched: the next gradient overwrites instead of adding."""
        for parameter in self.parameters.values():
            parameter.grad = None

    def flat_grads(self) -> Array:
        """All the gradients in one array, with zeros for parameters that backward did not reach."""
        return self.flat.gather_grads()

    def set_clock(self, steps: int, lr: float) -> None:
        """Before a step: how many came before it, and its learning rate."""
        backend.write(self._clock, [lr, steps])
        self.steps_begun, self._config_lr = steps, self.config.lr

    def step(self, loss: Array = 0.0, unless: Array = None) -> None:
        """Clip and update. Once the loss or a gradient has not been finite, nothing changes again.

        The fp16 loss scaler passes the flag `unless` to skip a step whose gradients overflowed.
        """
        self.raise_if_diverged(every=16)
        if self.config.lr != self._config_lr:
            self._config_lr = self.config.lr
            backend.write(self.lr, self.config.lr)
        self.steps_begun += 1
        backend.elementwise(lambda number: number + 1, self.step_number, out=self.step_number)
        scale = self._clipping_scale(loss)
        self.blocked = self.failed_at if unless is None else unless
        if self.groups:
            self._update_groups(scale)
        else:
            self.update(scale)

    def _clipping_scale(self, loss: Array) -> Array:
        """min(1, clip / norm): times this, the gradient's norm is at most `config.clip`.

        To save a launch, the same kernel notes the first step whose loss or gradient is not finite.
        """
        clip = self.config.clip or math.inf

        def formula(
            squares: Value, loss: Value, number: Value, failed_at: Value, since: Value
        ) -> tuple[Value, ...]:
            norm = np.sqrt(squares)
            scale = np.minimum(clip / (norm + 1e-6), 1)
            is_first_failure = (failed_at == 0) & ~np.isfinite(norm + loss)
            failed_at = np.where(is_first_failure, number, failed_at)
            return norm, scale, failed_at, since + (failed_at != 0)

        squares = backend.reduce("squares", self.flat_grads(), (0,))
        scale = backend.empty((), float32)
        failure = self.failed_at, self._steps_since_failure
        out = self.grad_norm, scale, *failure
        backend.elementwise(formula, squares, loss, self.step_number, *failure, out=out)
        return scale

    def update(self, scale: Array) -> None:
        """Change the weights, by `apply`. To clip, use `scale` times the gradient."""
        raise NotImplementedError

    def apply(
        self,
        formula: Callable[..., Value],
        state: list[Array],
        *scalars: Array | float,
        part: slice = slice(None),
    ) -> None:
        """(weights, *state) = formula(weights, grads, *state, *scalars), in one pass over `part`
        of the flat arrays. In mixed precision the same pass writes the weights' 16-bit copy."""
        half = self.flat.half_weights
        weights, state = self.weights[part], [x[part] for x in state]
        copies = [] if half is None else [half[part]]

        def with_copy(*args: Value) -> tuple[Value, ...]:
            results = formula(*args)
            if not isinstance(results, tuple):
                results = (results,)
            return (*results, results[0]) if copies else results

        inputs = weights, self.grads[part], *state, *scalars
        backend.elementwise(with_copy, *inputs, out=(weights, *state, *copies), unless=self.blocked)

    # ---- Each parameter's learning rate and weight decay ----

    def rates(self, name: str) -> tuple[float, float]:
        """A parameter's multiple of `self.lr`, and its weight decay."""
        self._update_asks_for_rates = True
        multiple, weight_decay = self.usual_rates(name)
        group = self.groups.get(name, Group())
        if group.lr is not None:
            multiple = self._multiple_of(group.lr)
        if group.weight_decay is not None:
            weight_decay = group.weight_decay
        return multiple, weight_decay

    def usual_rates(self, name: str) -> tuple[float, float]:
        """Without a group. Only matrices decay: not biases, nor the gains of norms."""
        is_matrix = self.parameters[name].ndim > 1
        return 1.0, self.config.weight_decay if is_matrix else 0.0

    def _multiple_of(self, lr: float) -> float:
        return lr / (self.config.lr or 1)

    # ---- State, for checkpoints ----

    def new_state(self, kind: str, names: list[str] | None = None, flat: Array = None) -> Array:
        """A flat array of zeros, whose parts for `names` (default: all) go into checkpoints.

        Two kinds of state for different parameters can share one array, given as `flat`.
        """
        if flat is None:
            flat = backend.full(self.weights.shape, 0)
        self.state[kind] = flat, list(self.parameters) if names is None else names
        return flat

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: backend.to_numpy(x) for name, x in self._state_views().items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """The count of steps is not part of the state: give it to `set_clock`."""
        views = self._state_views()
        check_shapes(state, views, "the optimizer's values")
        for name, x in views.items():
            backend.write(x, state[name])

    def _state_views(self) -> dict[str, Array]:
        return {
            f"{kind}.{name}": self.flat.view(flat, name)
            for kind, (flat, names) in self.state.items()
            for name in names
        }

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

    # ---- Groups, for an optimizer that knows nothing of them. A first reading can skip this ----

    def _update_groups(self, scale: Array) -> None:
        """Our own optimizers take each parameter's learning rate from `rates`, and need no more.

        A user's `update` may use `self.lr` for all. Its step is in proportion to that, so a group
        gets its own learning rate if we keep its old weights, and rescale the step afterwards.
        """
        before = []
        if not self._update_asks_for_rates:
            for group, names in itertools.groupby(self.parameters, self.groups.get):
                if group and group.lr is not None:
                    part = self.span(list(names))
                    old = backend.elementwise(lambda w: w, self.weights[part])
                    before.append((part, old, self._multiple_of(group.lr)))
        self.update(scale)
        if self._update_asks_for_rates:
            return
        if any(group.weight_decay is not None for group in self.groups.values()):
            raise XtrainError(
                f"{type(self).__name__}.update cannot give a group its weight_decay, "
                "unless it takes each parameter's from self.rates(name)"
            )
        for part, old, multiple in before:
            self.apply(lambda new, _, old, m: old + m * (new - old), [], old, multiple, part=part)


def diverged(config: OptimConfig, step: int, what: str) -> Diverged:
    key = "optim.lr or optim.muon_lr" if config.name == "muon" else "optim.lr"
    advice = f"Try a lower {key}"
    if backend.current().precision == "fp16":
        wider = "fp32" if is_turing(backend.current()) else "bf16"
        advice += f'. If the model\'s activations pass 65,504, use compute.precision = "{wider}"'
    return Diverged(step, f"{what} is not finite", advice)
