"""A bucket is some neighbouring parameters that one call of a rule updates, and their state."""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, Literal

from xtrain import backend
from xtrain.autograd import no_grad
from xtrain.backend import writes
from xtrain.backend.types import Array, Shape, round_up
from xtrain.errors import XtrainError
from xtrain.nn.parameter import copy_of
from xtrain.optim.assign import Undo, assign
from xtrain.optim.flat import ALIGNMENT, FlatParameters
from xtrain.optim.stored import Part
from xtrain.tensor import Tensor

RuleLayout = Literal["each", "flat", "stacked"]
MOST_SLICES, SHORTEST_SLICE = 16, 1 << 21  # of an unfused update, whose launches take time too


def what_must_match(layout: RuleLayout, parameter: Tensor) -> Hashable:
    """Neighbours can share a bucket if this is equal for them."""
    if layout not in ("each", "flat", "stacked"):
        raise XtrainError(f'layout = {layout!r}: expected "each", "flat" or "stacked"')
    if layout == "flat":
        return None
    is_padded = parameter.numel() % ALIGNMENT != 0
    if layout == "each" or (is_padded and parameter.ndim > 2):  # a stack's gaps must all be equal
        return id(parameter)
    return _matrix_shape(parameter), is_padded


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
    """It is a sequence of rows: the elements of a vector, the matrices of a stack, or with the
    layout "each" a single row, which is the parameter."""

    def __init__(self, flat: FlatParameters, names: list[str], layout: RuleLayout) -> None:
        self.flat, self.names, self.layout = flat, names, layout
        parameters = [flat.parameters[name] for name in names]
        self.row_shape: Shape
        if layout == "flat":
            self.row_shape, counts = (), [round_up(p.numel(), ALIGNMENT) for p in parameters]
        elif layout == "stacked":
            self.row_shape = _matrix_shape(parameters[0])
            counts = [math.prod(p.shape[:-2]) for p in parameters]
        else:
            self.row_shape, counts = parameters[0].shape, [1]
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        self.rows_of = {name: range(*pair) for name, pair in zip(names, bounds, strict=True)}
        self.rows = range(sum(counts))
        self.row_stride = math.prod(self.row_shape)  # in a flat array
        if layout == "stacked" and parameters[0].ndim <= 2:  # each row has its own padding
            self.row_stride = round_up(self.row_stride, ALIGNMENT)
        self.own_rows = self.rows  # those that this rank updates: all, unless it is sharded
        self.state: dict[str, Array] = {}  # by kind, for `own_rows`

    def make_state(self, init_state: Callable[[Tensor], dict[str, Tensor]]) -> None:
        if not self.own_rows:
            return
        weight = Tensor(self._view(self.flat.weights, self.own_rows))
        with no_grad():
            state = init_state(weight)
        for kind, x in state.items():
            self._check_state(kind, x, weight.shape)
            self.state[kind] = _on_its_own(x, [self.flat.weights, *self.state.values()])

    def update(
        self, names: list[str], rule: Callable[..., Any], scale: Array, hyper: Any, blocked: Array
    ) -> None:
        """Apply the rule to these neighbours, which are usually the whole bucket."""
        rows = self._own(range(self.rows_of[names[0]].start, self.rows_of[names[-1]].stop))
        for part in self._slices(rows):
            self._update_rows(part, rule, scale, hyper, blocked)

    def _slices(self, rows: range) -> list[range]:
        """Without fusion, each of a rule's ops stores a result as large as its operands. Over a
        whole model, those would take twice the memory of the weights, gradients and state."""
        length = max(len(rows), 1)
        if self.layout == "flat" and not backend.current().fused:
            length = round_up(max(SHORTEST_SLICE, length // MOST_SLICES + 1), ALIGNMENT)
        return [rows[start : start + length] for start in range(0, len(rows), length)]

    def _update_rows(
        self, rows: range, rule: Callable[..., Any], scale: Array, hyper: Any, blocked: Array
    ) -> None:
        flat, weights = self.flat, self._view(self.flat.weights, rows)
        arrays = {kind: self._part(x, rows) for kind, x in self.state.items()}
        with Undo([weights, *arrays.values()], blocked) as undo:  # for a rule that works in place
            weight, state = Tensor(weights), State(arrays, blocked, undo)
            new = rule(weight, Tensor(self._view(flat.grads, rows)) * Tensor(scale), state, hyper)
        if new is None and not undo.has_saved(weights):
            raise XtrainError("the rule must return the new weight, or change `weight` in place")
        new = _checked("weight", weight if new is None else new, weights)
        # In mixed precision the same pass writes the weights' 16-bit copy.
        copies = [] if flat.half_weights is None else [self._view(flat.half_weights, rows)]
        state.write([(x, new) for x in (weights, *copies)])

    def state_parts(self) -> dict[str, Part]:
        """Each parameter's own part of the state, so that a checkpoint suits any buckets."""
        parts = {}
        for (kind, x), name in itertools.product(self.state.items(), self.names):
            rows, p = self.rows_of[name], self.flat.parameters[name]
            if self.layout == "flat":
                rows, shape = rows[: p.numel()], p.shape  # without the padding
            elif self.layout == "stacked":
                is_like_weight = x.shape[1:] == self.row_shape
                shape = p.shape if is_like_weight else (*p.shape[:-2], *x.shape[1:])
            else:
                shape = x.shape
            own = self._own(rows)
            if own or not rows:  # a parameter may be empty
                start = (own.start - rows.start) * math.prod(x.shape[1:])
                parts[f"{kind}.{name}"] = Part(self._part(x, own), shape, start)
        return parts

    def span(self, rows: range) -> slice:
        """Where these rows lie in a flat array. The padding after the last row counts with it."""
        whole = self.flat.span(self.names)
        start, stop = (
            whole.stop if row == self.rows.stop else whole.start + row * self.row_stride
            for row in (rows.start, rows.stop)
        )
        return slice(start, stop)

    def _own(self, rows: range) -> range:
        start, stop = max(rows.start, self.own_rows.start), min(rows.stop, self.own_rows.stop)
        return range(start, max(start, stop))

    def _view(self, array: Array, rows: range) -> Array:
        """These rows of a flat array, as the rule sees them."""
        shape = self.row_shape if self.layout == "each" else (len(rows), *self.row_shape)
        padded = array[self.span(rows)][: len(rows) * self.row_stride]
        padded = padded.reshape(len(rows), self.row_stride)
        return padded[:, : math.prod(self.row_shape)].reshape(shape)

    def _part(self, state: Array, rows: range) -> Array:
        if self.layout == "each":
            return state
        return state[rows.start - self.own_rows.start : rows.stop - self.own_rows.start]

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
