"""The patterns, each under its reference implementation: the function that says what is computed.

A call of that function comes here first. Its pattern may make the op lazy, may take over the work
of inputs that are lazy, or may return None. Then the reference implementation runs, and it is also
left to report whatever is wrong with the arguments.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.aliases import kinship_of
from xtrain.backend import writes
from xtrain.backend.program import Operation
from xtrain.backend.types import Mask, Shape, accumulator, float32, float64, is_float, is_integer
from xtrain.fusion import assign, attention, decode, head, linear, rules
from xtrain.fusion.chain import MOST_SEGMENTS, ChainedOp
from xtrain.fusion.lazy import Input, LazyOp, LazyTensor, lazy_op
from xtrain.fusion.views import LazyConcat, LazyReshape, LazyRows, LazyView, embedding, slice_of
from xtrain.models.cache import KVCache
from xtrain.ops import (
    activations,
    arithmetic,
    in_place,
    joins,
    loss,
    matmuls,
    norms,
    reductions,
    views,
)
from xtrain.ops.attention import attend
from xtrain.optim import assign as updates
from xtrain.tensor import Axes, Tensor

Pattern = Callable[..., Any]

# These two reference implementations, without the hook that would lead back here.
_plain_pointwise = inspect.unwrap(arithmetic.pointwise)
_plain_cast = inspect.unwrap(views.cast)
_NO_BYTES = np.dtype([])  # an array of this type takes no memory, whatever its shape


# ---- Ops that become steps of a program ----


def _chained(
    reference: Callable[..., Tensor] | None,
    operation: Operation,
    inputs: Sequence[Input],
    shape: Shape,
    dtype: np.dtype,
) -> Tensor | None:
    return None if 0 in shape else ChainedOp(reference, inputs, shape, dtype, operation).tensor()


def pointwise(rule: arithmetic.Rule, *operands: Any, dtype: Any = None) -> Tensor | None:
    inputs: list[Input] = []
    shapes, dtypes = set(), set()
    for x in operands:
        if isinstance(x, Tensor):
            inputs.append(x)
            shapes.add(x.shape)
            dtypes.add(x.dtype)
        elif isinstance(x, (int, float, np.number)):
            inputs.append(float(x))
    if not shapes or not len(inputs) == len(operands) == len(rule.gradients):
        return None
    if dtype is None and dtypes == {float32}:  # the usual case, and much quicker to settle
        dtype = float32
    elif dtype is None:
        dtype = arithmetic.type_given_by(rule, operands)
    # A program computes in floats. That is right for a test of floats or masks, not of integers.
    if not is_float(dtype) and (rule.exact or any(map(is_integer, [dtype, *dtypes]))):
        return None
    reference = functools.partial(_plain_pointwise, rule, dtype=dtype)
    operation = Operation(rule.name, rule.value, tuple(rule.gradients))
    return _chained(reference, operation, inputs, _broadcast(frozenset(shapes)), dtype)


@functools.lru_cache(1024)
def _broadcast(shapes: frozenset[Shape]) -> Shape:
    return np.broadcast_shapes(*shapes)


def gelu(x: Tensor) -> Tensor | None:
    if not is_float(x.dtype):
        return None
    return _chained(activations.Gelu.apply, rules.GELU, [x], x.shape, x.dtype)


def drop(x: Tensor, mask: Mask) -> Tensor | None:
    if not x.ndim:
        return None
    dtype = backend.result_type([x])
    return _chained(activations.Dropout.apply, rules.DROPOUT, [x, mask], x.shape, dtype)


def _has_summable_rows(x: Tensor) -> bool:
    return x.ndim > 0 and 1 < x.shape[-1] <= rules.WIDEST


def standardize(x: Tensor, eps: float, centre: bool) -> Tensor | None:
    if not _has_summable_rows(x):
        return None
    return _chained(None, rules.NORM, [x, eps, centre], x.shape, accumulator(x.dtype))


def row_sum(
    x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor | None:
    if dtype is not None:
        return None
    if not (keepdim and dim in (-1, x.ndim - 1) and _has_summable_rows(x) and is_float(x.dtype)):
        return None
    reference = functools.partial(reductions.Sum.apply, axes=(x.ndim - 1,), keepdim=True)
    shape = (*x.shape[:-1], 1)
    return _chained(reference, rules.summed(x.shape[-1]), [x], shape, accumulator(x.dtype))


def cast(x: Tensor, dtype: np.dtype) -> Tensor | None:
    """A rounding that was asked for happens, also in the middle of a program."""
    if dtype == x.dtype:
        return x
    if dtype not in rules.CAST or x.dtype == float64:
        return None
    if not isinstance(x, LazyTensor) and x.half_copy is not None:
        return None

    def rounded(x: Input) -> Any:
        if (rows := lazy_op(x, LazyRows)) and (halves := rows.cast(dtype)) is not None:
            return halves
        return _chained(lambda x: _plain_cast(x, dtype), rules.CAST[dtype], [x], x.shape, dtype)

    reshaped = lazy_op(x, LazyReshape)
    whole = lazy_op(reshaped.inputs[0]) if reshaped else None
    if isinstance(whole, ChainedOp | LazyRows):  # the reshape would keep the cast away from it
        return rounded(whole).reshape(x.shape)
    return rounded(x)


def detach(x: Tensor) -> Tensor | None:
    if not lazy_op(x):
        return None
    return LazyView(lambda x: Tensor(x.array), [x], x.shape, x.dtype, rules.DETACH).tensor()


# ---- Reshapes, slices and concatenations ----


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor | None:
    if not lazy_op(x):
        return None
    new = np.empty(x.shape, _NO_BYTES).reshape(tuple(shape)).shape
    return LazyReshape(lambda x: views.Reshape.apply(x, new), [x], new, x.dtype).tensor()


def _slice(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if lazy_op(x) and stop - start == x.shape[axis]:
        return x
    part = slice_of(x, axis, start, stop)
    return part.tensor() if isinstance(part, LazyOp) else part


def split(x: Tensor, sizes: Sequence[int] | int, dim: int = 0) -> tuple[Tensor, ...] | None:
    if isinstance(sizes, int | np.integer) or not -x.ndim <= dim < x.ndim:
        return None
    if sum(sizes) != x.shape[dim] or min(sizes, default=0) < 1:
        return None
    spans = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return tuple(_slice(x, dim % x.ndim, start, stop) for start, stop in spans)


def index(x: Tensor, key: Any) -> Tensor | None:
    """For a key that picks a range or one position along a single axis."""
    key = list(key)
    if not all(type(item) in (int, slice) or item is ... for item in key):
        return None
    if ... in key:
        at = key.index(...)
        key[at : at + 1] = [slice(None)] * (x.ndim - len(key) + 1)
    picked = [(axis, item) for axis, item in enumerate(key) if item != slice(None)]
    if len(picked) != 1 or len(key) > x.ndim or ... in key:
        return None
    [(axis, item)] = picked
    if isinstance(item, slice):
        start, stop, step = item.indices(x.shape[axis])
        return _slice(x, axis, start, stop) if step == 1 and start < stop else None
    if not -x.shape[axis] <= item < x.shape[axis] or x.ndim == 1:
        return None
    start = item % x.shape[axis]
    return _slice(x, axis, start, start + 1).reshape(*x.shape[:axis], *x.shape[axis + 1 :])


def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    parts = list(parts)
    if not 0 < len(parts) <= MOST_SEGMENTS:
        return None
    first = parts[0]
    if not -first.ndim <= dim < first.ndim or is_integer(first.dtype):
        return None
    axis = dim % first.ndim
    kinds = {(x.shape[:axis], x.shape[axis + 1 :], x.ndim, x.dtype) for x in parts}
    if len(kinds) > 1 or any(0 in x.shape for x in parts):
        return None
    if axis < first.ndim - 1:
        return LazyConcat(parts, axis).tensor()
    widths = tuple(x.shape[-1] for x in parts)
    reference = functools.partial(joins.Concatenate.apply, axis=axis)
    shape = (*first.shape[:-1], sum(widths))
    return _chained(reference, rules.joined(widths), parts, shape, first.dtype)


def update(x: Tensor, result: Tensor) -> Tensor | None:
    """Make x stand for the lazy result. A tensor that may outlive a step must keep its memory,
    where a replay finds it. So x must have none yet, or be an activation on the tape."""
    op, own = lazy_op(result), lazy_op(x)
    if not op or (result.shape, result.dtype) != (x.shape, x.dtype):
        return None
    family = kinship_of(x).family
    if len(family.alive()) > 1 or family.read_only or family.is_expanded():
        return None
    if own:
        fits = not own.is_view
    else:
        is_activation = type(x) is Tensor and x.origin is not None and result.requires_grad
        fits = is_activation and not writes.changes_unannounced(x.array)
    return LazyTensor.in_place_of(x, op) if fits else None


# ---- The table ----


def _first_of(special: Pattern, usual: Pattern) -> Pattern:
    def pattern(*args: Any, **options: Any) -> Any:
        result = special(*args, **options)
        return usual(*args, **options) if result is None else result

    return pattern


PATTERNS: dict[Callable[..., Any], Pattern] = {
    # These are lazy, and a chain of them runs as one program: one pass forward, and one back. So a
    # norm takes the residual addition and the dropout before it, a gate takes its activation, and a
    # head's norm, rotation and cast are one pass. A chain also sums the gradient of a bias.
    arithmetic.pointwise: pointwise,
    activations.tanh_gelu: gelu,
    activations.drop: drop,
    norms.standardize: standardize,
    reductions.sum: row_sum,
    views.cast: cast,
    views.without_edge: detach,
    # These are lazy so that their consumer can look through them. What is split is not copied, nor
    # is its gradient, and what is joined only to be split again is never joined. Of a linear
    # layer's result, only the rows that ids pick are computed, and rows of a weight that are cast
    # to 16 bits are read from its 16-bit copy.
    views.reshape: reshape,
    views.basic_index: index,
    views.embedding: _first_of(linear.chosen_rows, embedding),
    views.split: split,
    joins.cat: cat,
    # `x += y` writes nothing if no view would see it, and so fuses as `x = x + y` does.
    in_place.update: update,
    # A linear layer takes the activation before it, and the layer before that, as epilogues.
    # One of a few rows, with no gradient, takes whatever chain comes before it.
    matmuls.linear: _first_of(decode.linear, linear.linear),
    # Attention takes its inputs where they lie, and writes their gradients where those belong.
    # In a decode step it takes the rotations and the writes to the KV cache, and reads only the
    # slots that are filled. A long prefill gets flash attention.
    attend: _first_of(decode.attend, attention.attend),
    KVCache.store: decode.store,
    # The loss takes the head, and whatever pointwise ops follow it, a few thousand rows at a time.
    loss.mean_loss: head.mean_loss,
    # A loss for each token needs all the logits, but is still one pass each way.
    loss.token_losses: head.token_losses,
    # An optimizer's new weights and state, and the weights' 16-bit copy, are written in one pass.
    updates.assign: assign.assign,
}
