"""Optimizers, and the learning-rate schedule.

All parameters lie side by side in one flat buffer, and so do their gradients, their bf16 copies and
each kind of optimizer state. An update is then one formula over one array, whatever the model.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.backend.types import Array, Destination, bfloat16
from xtrain.config import OptimConfig
from xtrain.errors import XtrainError
from xtrain.nn import Module, Parameter, check_shapes
from xtrain.tensor import Tensor

__all__ = ["AdamW", "Muon", "Optimizer", "learning_rate"]

_ALIGNMENT = 128  # elements, so that even a bf16 copy starts on the 256 bytes that cuBLAS likes


def learning_rate(config: OptimConfig, step: int) -> float:
    """For the update that follows `step` earlier ones: a warm-up, then a decay to `min_lr`."""
    if step < config.warmup:
        return config.lr * (step + 1) / (config.warmup + 1)
    start = max(config.warmup, config.hold * config.decay_steps * (config.schedule == "linear"))
    length = max(config.decay_steps - start, 1)
    done = min(max(step - start, 0) / length, 1) if config.decay_steps else 0
    left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.final_lr + left * (config.lr - config.final_lr)


class Optimizer:
    """Owns the flat buffers, clips, and refuses to update once anything is not finite.

    A subclass makes its state with `new_state` and writes `update`.
    """

    def __init__(self, model: Module, config: OptimConfig | None = None) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"an optimizer takes the model itself, not a {type(model).__name__}")
        self.config = config or OptimConfig()
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        self.parameters = dict(sorted(trained, key=lambda item: self.group(*item)))
        sizes = [-(-p.data.size // _ALIGNMENT) * _ALIGNMENT for p in self.parameters.values()]
        edges = list(itertools.accumulate(sizes, initial=0))
        self.spans = {name: slice(*edges[i : i + 2]) for i, name in enumerate(self.parameters)}
        self.weights, self.grads = backend.full((edges[-1],), 0), backend.full((edges[-1],), 0)
        self.state: dict[str, tuple[Array, list[str]]] = {}
        for name, p in self.parameters.items():
            p.data = backend.deposit(p.data, Destination(self.view(self.weights, name)))
            p.grad, p._grad_storage, p._bf16 = None, self.view(self.grads, name), None
        self._homes = {name: p.data for name, p in self.parameters.items()}
        self.bf16 = None
        if backend.current().dtype == bfloat16:
            self.bf16 = backend.cast(self.weights, bfloat16)
            for name, p in self.parameters.items():
                p._bf16 = self.view(self.bf16, name)
        backend.trim()  # the parameters' first homes

        # What changes from step to step lives on the device, where a replayed graph finds it.
        self._clock = backend.array(np.array([self.config.lr, 0], np.float32))
        self.lr, self.step_number = self._clock[0, ...], self._clock[1, ...]
        self.grad_norm, self.failed_at = backend.full((), 0), backend.full((), 0)

    def group(self, name: str, parameter: Parameter) -> Any:
        """Parameters are laid out in this key's order: matrices, which decay, then the rest."""
        return parameter.ndim < 2

    def view(self, flat: Array, name: str) -> Array:
        """One parameter's part of a flat buffer, in its shape."""
        parameter = self.parameters[name]
        return flat[self.spans[name]][: parameter.data.size].reshape(parameter.shape)

    def span(self, names: list[str]) -> slice:
        """The part of a flat buffer that covers these neighbours."""
        return slice(self.spans[names[0]].start, self.spans[names[-1]].stop) if names else slice(0)

    def new_state(self, kind: str, names: list[str] | None = None, flat: Array = None) -> Array:
        """A flat buffer of zeros, whose parts for `names` (default: all) go into checkpoints."""
        flat = backend.full(self.weights.shape, 0) if flat is None else flat
        self.state[kind] = flat, list(self.parameters) if names is None else names
        return flat

    def zero_grad(self) -> None:
        """No memory is touched: the next gradient overwrites instead of adding."""
        for parameter in self.parameters.values():
            parameter.grad = None

    def flat_grads(self) -> Array:
        """The gradient buffer, with zeros for the parameters that backward did not reach."""
        for name, p in self.parameters.items():
            if p.data is not self._homes[name]:
                raise XtrainError(
                    f"{name} has left this optimizer: another optimizer was made for it, or its "
                    "`data` was replaced. Keep to one optimizer, and change values with `assign`"
                )
            if not p.requires_grad:
                raise XtrainError(f"{name} was frozen too late: do that before making an optimizer")
            if p.grad is None:
                p.grad = Tensor(backend.elementwise(lambda: 0, out=p._grad_storage))
            elif p.grad.data is not p._grad_storage:  # it was set by hand
                p.grad = Tensor(backend.deposit(p.grad.data, Destination(p._grad_storage)))
        return self.grads

    def set_clock(self, steps: int, lr: float) -> None:
        """Before a step: how many came before it, and its learning rate."""
        backend.write(self._clock, [lr, steps])

    def step(self, loss: Array = 0.0) -> None:
        """Clip and update. After a loss or a gradient that is not finite, `failed_at` holds that
        step's number and no update happens again; the host can look whenever it likes."""
        clip, scale = self.config.clip or math.inf, backend.empty((), np.float32)

        def judge(squares: Any, loss: Any, failed_at: Any, number: Any) -> Any:
            norm = np.sqrt(squares)
            failed_at = np.where((failed_at != 0) | np.isfinite(norm + loss), failed_at, number)
            return norm, failed_at, np.minimum(clip / (norm + 1e-6), 1)

        backend.elementwise(lambda number: number + 1, self.step_number, out=self.step_number)
        squares = backend.reduce("squares", self.flat_grads(), (0,))
        verdict = self.grad_norm, self.failed_at, scale
        backend.elementwise(judge, squares, loss, self.failed_at, self.step_number, out=verdict)
        self.update(scale)

    def update(self, scale: Array) -> None:
        """Change the weights, by `apply`. To clip, use `scale` times the gradient."""
        raise NotImplementedError

    def apply(
        self, formula: Any, state: list[Array], *scalars: Any, part: slice = slice(None)
    ) -> None:
        """(weights, *state) = formula(weights, grads, *state, *scalars), in one pass over `part`
        of the buffers, which also writes the bf16 copy."""
        copies = [] if self.bf16 is None else [self.bf16]
        targets = [x[part] for x in (self.weights, *state, *copies)]

        def with_copy(*args: Any) -> Any:
            results = formula(*args)
            results = results if isinstance(results, tuple) else (results,)
            return results if self.bf16 is None else (*results, results[0])

        inputs = targets[0], self.grads[part], *targets[1 : 1 + len(state)], *scalars
        backend.elementwise(with_copy, *inputs, out=tuple(targets), unless=self.failed_at)

    def _state_views(self) -> dict[str, Array]:
        return {
            f"{kind}.{name}": self.view(flat, name)
            for kind, (flat, names) in self.state.items()
            for name in names
        }

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: backend.to_numpy(x) for name, x in self._state_views().items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """The count of steps is not part of the state: give it to `set_clock`."""
        check_shapes(state, views := self._state_views(), "the optimizer's values")
        for name, x in views.items():
            backend.write(x, state[name])


class AdamW(Optimizer):
    """Step along the gradient's running mean, over its running root mean square."""

    def __init__(self, model: Module, config: OptimConfig | None = None) -> None:
        super().__init__(model, config)
        self.names = [name for name, p in self.parameters.items() if self.takes(name, p)]
        self.mean = self.new_state("mean", self.names)
        self.square = self.new_state("square", self.names)

    def takes(self, name: str, parameter: Parameter) -> bool:
        return True

    def update(self, scale: Array) -> None:
        (beta1, beta2), eps = self.config.betas, self.config.eps

        def adamw(
            w: Any, g: Any, mean: Any, square: Any, scale: Any, rate: Any, boost: Any, keep: Any
        ) -> Any:
            g = g * scale
            mean = beta1 * mean + (1 - beta1) * g
            square = beta2 * square + (1 - beta2) * g * g
            return w * keep - rate * mean / (np.sqrt(square) * boost + eps), mean, square

        def scalars(lr: Any, t: Any) -> Any:
            # Both averages start at zero, and after t steps hold 1 - beta**t of what they should.
            return lr / (1 - beta1**t), 1 / np.sqrt(1 - beta2**t), 1 - lr * self.config.weight_decay

        rate, boost, keep = (backend.empty((), np.float32) for _ in range(3))
        backend.elementwise(scalars, self.lr, self.step_number, out=(rate, boost, keep))
        # Matrices decay and the rest do not, so a fused update is two passes over the buffers.
        state = [self.mean, self.square]
        for decays, run in itertools.groupby(self.names, lambda n: self.parameters[n].ndim > 1):
            names, kept = list(run), keep if decays else 1.0
            for some in [names] if backend.current().fused else [[name] for name in names]:
                self.apply(adamw, state, scale, rate, boost, kept, part=self.span(some))


class Muon(AdamW):
    """For the hidden matrices: step along the momentum with all its singular values set near 1,
    so that rare directions move as far as common ones. AdamW takes the other parameters."""

    def __init__(self, model: Module, config: OptimConfig | None = None) -> None:
        super().__init__(model, config)
        matrices = [name for name in self.parameters if name not in self.names]
        self.momentum = self.new_state("momentum", matrices, self.mean)  # a part that AdamW skips
        self.stacks = [list(names) for _, names in itertools.groupby(matrices, self._stack_key)]

    def takes(self, name: str, parameter: Parameter) -> bool:
        return parameter.ndim < 2 or any(word in name for word in ("embedding", "head", "router"))

    def group(self, name: str, parameter: Parameter) -> Any:
        """Matrices of one shape lie together, so that one batched product serves them all."""
        ours = not self.takes(name, parameter)
        return not ours, parameter.ndim < 2, parameter.shape if ours else ()

    def _stack_key(self, name: str) -> Any:
        parameter = self.parameters[name]
        return name if parameter.data.size % _ALIGNMENT else parameter.shape  # a gap breaks a stack

    def update(self, scale: Array) -> None:
        super().update(scale)
        beta, config = self.config.momentum, self.config

        def nesterov(g: Any, momentum: Any, scale: Any) -> Any:
            momentum = beta * momentum + (1 - beta) * scale * g
            return momentum, beta * momentum + (1 - beta) * scale * g

        def descend(w: Any, _: Any, direction: Any, lr: Any, stretch: float) -> Any:
            lr = lr * (config.muon_lr / (config.lr or 1))  # the schedule, at Muon's own height
            return w * (1 - lr * config.weight_decay) - lr * stretch * direction

        for names in self.stacks:
            rows, columns = self.parameters[names[0]].shape[-2:]
            start = self.spans[names[0]].start
            part = slice(start, start + sum(self.parameters[name].data.size for name in names))
            grads, momentum = self.grads[part], self.momentum[part]
            x = backend.empty(grads.shape, backend.current().dtype)
            out = momentum, x
            backend.elementwise(nesterov, grads, momentum, scale, out=out, unless=self.failed_at)
            direction = orthogonalize(x.reshape(-1, rows, columns)).reshape(-1)
            stretch = math.sqrt(max(1, rows / columns))
            self.apply(descend, [], direction, self.lr, stretch, part=part)


def orthogonalize(x: Array) -> Array:
    """Five Newton-Schulz steps on a stack of matrices: x = a x + (b G + c G²) x, with G = x x.T.

    Each maps a singular value s to a s + b s³ + c s⁵, which carries (0, 1] to about 0.7 to 1.2.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    squares = backend.reduce("squares", x, (1, 2))[:, None, None]
    x = backend.elementwise(
        lambda x, squares: x / np.maximum(np.sqrt(squares), 1e-7), x, squares, dtype=x.dtype
    )
    wide = x.shape[1] <= x.shape[2]  # work with the smaller of the two Gram matrices
    index = backend.arange(min(x.shape[1:]))
    for _ in range(5):
        gram = backend.matmul(x, x.swapaxes(1, 2)) if wide else backend.matmul(x.swapaxes(1, 2), x)
        factor = backend.elementwise(
            lambda g, i, j: b * g + a * (i == j), gram, index[:, None], index, dtype=x.dtype
        )
        backend.matmul(gram, gram, factor, alpha=c, beta=1)
        x = backend.matmul(factor, x) if wide else backend.matmul(x, factor)
    return x
