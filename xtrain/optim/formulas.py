"""For a subclass that overrides `update` and not `rule`, which the stock optimizers do not.

It makes state with `new_state`, and writes it and the weights with `apply`, as formulas over the
flat arrays. Afterwards the engine restores the parameters that had no gradient, undoes a blocked
step, and applies the groups' learning rates.
"""

import itertools
from collections.abc import Callable

from xtrain import backend
from xtrain.backend.types import Array, Destination, Value
from xtrain.config import OptimConfig
from xtrain.errors import XtrainError
from xtrain.nn import Parameter
from xtrain.nn.parameter import copy_of
from xtrain.optim.assign import Undo
from xtrain.optim.base import BaseOptimizer
from xtrain.optim.groups import Group
from xtrain.optim.stored import Part
from xtrain.tensor import Tensor


class FormulaOptimizer(BaseOptimizer):
    def __init__(self, parameters: dict[str, Parameter], config: OptimConfig) -> None:
        super().__init__(parameters, config)
        self.state: dict[str, tuple[Array, list[str]]] = {}  # by kind: the array, and whose it is
        self.groups: dict[str, Group] = {}  # by parameter
        self.undo = Undo([], self.blocked)  # of the `update` that is running
        self._update_asks_for_rates = False

    def new_state(self, kind: str, names: list[str] | None = None, flat: Array = None) -> Array:
        """A flat array of zeros, whose parts for `names` (default: all) go into checkpoints.

        Two kinds of state for different parameters can share one array, given as `flat`.
        """
        if flat is None:
            flat = backend.full(self.weights.shape, 0)
        self.state[kind] = flat, list(self.parameters) if names is None else names
        return flat

    def state_parts(self) -> dict[str, Part]:
        return {
            f"{kind}.{name}": Part(self.flat.view(flat, name), self.parameters[name].shape)
            for kind, (flat, names) in self.state.items()
            for name in names
        }

    def update(self, scale: Array) -> None:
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

        inputs, out = (weights, self.grads[part], *state, *scalars), (weights, *state, *copies)
        with self.undo.paused():
            backend.elementwise(with_copy, *inputs, out=out, unless=self.blocked)

    def span(self, names: list[str]) -> slice:
        """The part of a flat array that covers these neighbouring parameters."""
        return self.flat.span(names)

    def rates(self, name: str) -> tuple[float, float]:
        """A parameter's multiple of `self.lr`, and its weight decay."""
        self._update_asks_for_rates = True
        group = self.groups.get(name, Group())
        multiple = 1.0 if group.lr is None else self.multiple_of(group.lr)
        if group.weight_decay is not None:
            return multiple, group.weight_decay
        return multiple, self.config.weight_decay if self.parameters[name].ndim > 1 else 0.0

    def multiple_of(self, lr: float) -> float:
        return lr / (self.config.lr or 1)

    def needs_rule(self, to_do: str) -> XtrainError:
        name = type(self).__name__
        return XtrainError(f"{name} cannot {to_do}: write a `rule` in the place of its `update`")

    # ---- Around a subclass's own `update` ----

    def run_own_update(self, scale: Array, has_rule: bool) -> None:
        """With `has_rule` it adds to an update by rules, which looks after the groups."""
        arrays = [self.weights, *(flat for flat, _ in self.state.values())]
        half = self.flat.half_weights
        spans = [self.span(names) for names in self.flat.unreached()]
        unreached = [x[span] for x in [*arrays, half] if x is not None for span in spans]
        old_values = [copy_of(Tensor(x)) for x in unreached]
        self.undo = Undo(arrays, self.blocked)
        with self.undo:
            if self.groups and not has_rule:
                self._update_groups(scale)
            else:
                self.update(scale)
        if half is not None and self.undo.has_saved(self.weights):  # by an in-place operation
            backend.deposit(self.weights, Destination(half))
        self.undo = Undo([], self.blocked)
        for x, old in zip(unreached, old_values, strict=True):
            backend.deposit(old, Destination(x))

    def _update_groups(self, scale: Array) -> None:
        """An `update` may use `self.lr` for all. Its step is in proportion to that, so a group
        gets its own learning rate if we keep its old weights, and rescale the step afterwards."""
        for key in ("optimizer", "betas", "momentum", "eps"):
            if any(getattr(group, key) is not None for group in self.groups.values()):
                raise self.needs_rule(f"give a group its {key}")
        before = []
        if not self._update_asks_for_rates:
            for group, names in itertools.groupby(self.parameters, self.groups.get):
                if group and group.lr is not None:
                    part = self.span(list(names))
                    old = copy_of(Tensor(self.weights[part]))
                    before.append((part, old, self.multiple_of(group.lr)))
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
