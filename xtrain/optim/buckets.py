"""A bucket is some neighbouring parameters that one call of a rule updates, and their state."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

from xtrain import backend
from xtrain.autograd import no_grad
from xtrain.backend import writes
from xtrain.backend.types import Array, Shape
from xtrain.errors import XtrainError
from xtrain.nn.parameter import copy_of
from xtrain.optim.assign import Undo, assign
from xtrain.optim.flat import ALIGNMENT, FlatParameters
from xtrain.tensor import Tensor

RuleLayout = Literal["each", "flat", "stacked"]


def what_must_match(layout: RuleLayout, parameter: Tensor) -> Hashable:
    """Neighbours can share a bucket if this is equal for them."""
    if layout not in ("each", "flat", "stacked"):
        raise XtrainError(f'layout = {layout!r}: expected "each", "flat" or "stacked"')
    if layout == "flat":
        return None
    is_padded = parameter.numel() % ALIGNMENT != 0  # the gap after it would break a stack
    return id(parameter) if layout == "each" or is_padded else _matrix_shape(parameter)


def _matrix_shape(parameter: Tensor) -> Shape:
    """In a stack, a vector is a matrix of one row."""
    return (1, 1, *parameter.shape)[-2:]


class State(dict[str, Tensor]):
    """A rule's state, by kind. What it holds when the rule returns is stored."""

    def __init__(self, arrays: dict[str, Array], blocked: Array, undo: Undo) -> None:
        super().__init__({kind: Tensor(x) for kind, x in arrays.items()})
        self._arrays, self._blocked, self._undo = arrays, blocked, undo

    def write_with(self, x: Tensor) -> Tensor:
        """Compute x and store the state in one pass over memory, and return x's values.

        Only the speed changes: the state would otherwise be stored when the rule returns.
        """
        result = backend.empty(x.shape, x.dtype)
        self.write([(result, x)])
        return Tensor(result)

    def write(self, more: list[tuple[Array, Tensor]]) -> None:
        if self.keys() != self._arrays.keys():
            raise XtrainError(
                f"the rule left the state {list(self)}, and init_state made {list(self._arrays)}"
            )
        pairs = [*more, *((x, _checked(kind, self[kind], x)) for kind, x in self._arrays.items())]
        with self._undo.paused():
            assign(pairs, self._blocked)
        self.update({kind: Tensor(x) for kind, x in self._arrays.items()})


def _checked(what: str, value: object, array: Array) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != array.shape:
        found = f"shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
        raise XtrainError(
            f"the rule gave {found} for its {what}: expected a tensor of shape {array.shape}"
        )
    return value


class Bucket:
    def __init__(
        self,
        flat: FlatParameters,
        names: list[str],
        layout: RuleLayout,
        init_state: Callable[[Tensor], dict[str, Tensor]],
    ) -> None:
        self.flat, self.names, self.layout = flat, names, layout
        # Where each parameter starts and stops along the first axis of a vector or a stack.
        sizes = [self._view(flat.weights, [name]).shape[:1] or (1,) for name in names]
        bounds = itertools.pairwise(itertools.accumulate((n for (n,) in sizes), initial=0))
        self.bounds = dict(zip(names, bounds, strict=True))

        weight = Tensor(self._view(flat.weights, names))
        with no_grad():
            state = init_state(weight)
        self.state: dict[str, Array] = {}
        for kind, x in state.items():
            self._check_state(kind, x, weight.shape)
            self.state[kind] = _on_its_own(x, [flat.weights, *self.state.values()])

    def update(
        self, names: list[str], rule: Callable[..., Any], scale: Array, hyper: Any, blocked: Array
    ) -> None:
        """Apply the rule to these neighbours, which are usually the whole bucket."""
        flat, weights = self.flat, self._view(self.flat.weights, names)
        arrays = {kind: self._part(x, names) for kind, x in self.state.items()}
        with Undo([weights, *arrays.values()], blocked) as undo:  # for a rule that works in place
            weight, state = Tensor(weights), State(arrays, blocked, undo)
            new = rule(weight, Tensor(self._view(flat.grads, names)) * Tensor(scale), state, hyper)
        if new is None and not undo.has_saved(weights):
            raise XtrainError("the rule must return the new weight, or change `weight` in place")
        new = _checked("weight", weight if new is None else new, weights)
        # In mixed precision the same pass writes the weights' 16-bit copy.
        copies = [] if flat.half_weights is None else [self._view(flat.half_weights, names)]
        state.write([(x, new) for x in (weights, *copies)])

    def state_views(self) -> dict[str, Array]:
        """Each parameter's own part of the state, so that a checkpoint suits any buckets."""
        views = {}
        for (kind, x), name in itertools.product(self.state.items(), self.names):
            part, p = self._part(x, [name]), self.flat.parameters[name]
            if self.layout == "flat":
                part = part[: p.numel()].reshape(p.shape)
            elif self.layout == "stacked":
                is_like_weight = x.shape[1:] == _matrix_shape(p)
                part = part.reshape(p.shape if is_like_weight else (*p.shape[:-2], *x.shape[1:]))
            views[f"{kind}.{name}"] = part
        return views

    def _view(self, array: Array, names: Sequence[str]) -> Array:
        """These parameters' part of a flat array, as the rule sees it."""
        if self.layout == "each":
            return self.flat.view(array, names[0])
        part = array[self.flat.span(names)]
        if self.layout == "flat":
            return part
        matrix = _matrix_shape(self.flat.parameters[names[0]])
        count = sum(math.prod(self.flat.parameters[name].shape[:-2]) for name in names)
        return part[: count * math.prod(matrix)].reshape(count, *matrix)

    def _part(self, state: Array, names: Sequence[str]) -> Array:
        if self.layout == "each":
            return state
        return state[self.bounds[names[0]][0] : self.bounds[names[-1]][1]]

    def _check_state(self, kind: str, x: object, shape: Shape) -> None:
        """It must be clear which part of the state is which parameter's."""
        if not isinstance(x, Tensor):
            raise XtrainError(f"init_state gave {type(x).__name__} for {kind}: expected a tensor")
        fits = {"each": True, "flat": x.shape == shape, "stacked": x.shape[:1] == shape[:1]}
        if not fits[self.layout]:
            raise XtrainError(
                f"init_state gave shape {x.shape} for {kind}, and the weight has {shape}. With "
                f'layout = "{self.layout}" they must have the same first axis, and "flat" allows '
                'no other. Use layout = "each", or hyper.step for a count of steps'
            )


def _on_its_own(x: Tensor, others: list[Array]) -> Array:
    """A contiguous array with the values of x, which shares no element with itself or another."""
    vector = backend.reshape(x.array, (x.numel(),))
    is_shared = any(writes.memory_of(vector) is writes.memory_of(y) for y in others)
    if is_shared or vector.strides != backend.empty((2,), x.dtype).strides:
        vector = copy_of(Tensor(vector))
    return vector.reshape(x.shape)
