"""`x[key]`, by PyTorch's rules.

Integers, slices, None and "..." give a view. Arrays of integers, which broadcast together, pick
elements, and give a copy. A mask of bools stands for the indices of its true elements. How many
those are decides the result's shape, so the host has to read the mask.
"""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.aliases import read_only
from xtrain.autograd import Op
from xtrain.backend.types import Array, Destination, Shape, bool_, int64, is_float
from xtrain.ops import views
from xtrain.ops.arithmetic import where
from xtrain.tensor import Tensor, tensor

Indices = Sequence[Tensor | None]  # for the axes from the first on. None takes a whole axis


def index(x: Tensor, key: Any) -> Tensor:
    view, indices = split_key(x, key)
    if not indices:
        return view
    rows = _Rows(view.shape, _without_masks(view, indices))
    picked = rows.restore(views.embedding(rows.ids, rows.matrix(view)))
    if not rows.ids.shape:
        return read_only(picked, "it is a copy, since its index was a tensor and not an int")
    return picked


def split_key(x: Tensor, key: Any) -> tuple[Tensor, Indices]:
    """The view that the key's integers and slices give, and the key's arrays for that view."""
    given = key if isinstance(key, tuple) else (key,)
    if all(map(_is_basic, given)):
        return views.basic_index(x, given), ()
    items = [item if _is_basic(item) else _as_array(item) for item in given]
    unnamed = x.ndim - sum(map(_axes_taken, items))
    if unnamed < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f'too many indices, or more than one "...", for shape {x.shape}')
    basic: list[Any] = []
    indices: list[Tensor | None] = []
    for item in items:
        if isinstance(item, Tensor) and not _axes_taken(item):  # one bool masks a new axis of one
            basic.append(None)
            indices.append(item.reshape(1))
        elif isinstance(item, Tensor):
            basic += [slice(None)] * _axes_taken(item)
            indices.append(item)
        elif item is ...:
            basic += [slice(None)] * unnamed
            indices += [None] * unnamed
        else:
            basic.append(item)
            if item is None or isinstance(item, slice):  # an integer leaves no axis
                indices.append(None)
    is_whole = all(item == slice(None) for item in basic)
    return x if is_whole else views.basic_index(x, tuple(basic)), indices


def _is_basic(item: object) -> bool:
    is_number = isinstance(item, int | np.integer) and not isinstance(item, bool)
    return is_number or isinstance(item, slice | EllipsisType | None)


def _as_array(item: Any) -> Tensor:
    if not isinstance(item, Tensor):
        item = tensor(item, int64 if np.size(item) == 0 else None)
    if is_float(item.dtype):
        raise IndexError(f"an index cannot be {item.dtype}: make ids with `.long()`, or a mask")
    return item


def _axes_taken(item: object) -> int:
    if isinstance(item, Tensor) and item.dtype == bool_:
        return item.ndim
    return 0 if item is None or item is ... else 1


def _without_masks(x: Tensor, indices: Indices) -> list[Tensor | None]:
    """One item for each axis of x."""
    found: list[Tensor | None] = []
    for item in indices:
        if item is not None and item.dtype == bool_:
            _check_mask(item, x.shape[len(found) :])
            found += map(tensor, np.nonzero(item.numpy()))
        else:
            found.append(item)
    return found + [None] * (x.ndim - len(found))


def _check_mask(mask: Tensor, axes: Shape) -> None:
    if mask.shape != axes[: mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not fit axes of shape {axes}")


class _Rows:
    """Any such index picks rows of a matrix. The indexed axes count its rows, and the others its
    columns.

    For x of shape (A, B, C) and `x[:, ids]`, the matrix is (B, A * C), and the result is
    (A, *ids.shape, C).
    """

    def __init__(self, shape: Shape, indices: Indices) -> None:
        given = {axis: ids for axis, ids in enumerate(indices) if ids is not None}
        others = [axis for axis in range(len(shape)) if axis not in given]
        self.order = [*given, *others]
        self.indexed_shape = tuple(shape[axis] for axis in given)
        self.row_shape = tuple(shape[axis] for axis in others)
        self.ids = _row_numbers(list(given.values()), self.indexed_shape)
        # NumPy's rule: if the indexed axes are adjacent, the indices' axes take their place, and
        # otherwise they go first. `before` has the number of unindexed axes ahead of each.
        before = {sum(other < axis for other in others) for axis in given if given[axis].ndim}
        self.place = before.pop() if len(before) == 1 else 0

    def matrix(self, x: Tensor) -> Tensor:
        sizes = math.prod(self.indexed_shape), math.prod(self.row_shape)
        x = _permuted(x, self.order)
        return x if x.shape == sizes else x.reshape(sizes)

    def unflatten(self, matrix: Tensor) -> Tensor:
        """The opposite of `matrix`."""
        x = matrix.reshape(self.indexed_shape + self.row_shape)
        return _permuted(x, np.argsort(self.order).tolist())

    def restore(self, rows: Tensor) -> Tensor:
        """From the picked rows to the shape of `x[key]`."""
        return _permuted(rows.reshape(self.ids.shape + self.row_shape), self._result_order())

    def as_rows(self, values: Tensor) -> Tensor:
        """The opposite of `restore`, for values that broadcast to the shape of `x[key]`."""
        order, sizes = self._result_order(), self.ids.shape + self.row_shape
        values = values.expand([sizes[axis] for axis in order])
        values = _permuted(values, np.argsort(order).tolist())
        return values.reshape(self.ids.numel(), math.prod(self.row_shape))

    def _result_order(self) -> list[int]:
        count = self.ids.ndim
        of_a_row = list(range(count, count + len(self.row_shape)))
        return [*of_a_row[: self.place], *range(count), *of_a_row[self.place :]]


def _permuted(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else x.permute(order)


def _row_numbers(indices: list[Tensor], sizes: Shape) -> Tensor:
    """A negative index counts from the end. One out of range gives the row after the last, which
    is then the index that the error names."""

    def formula(*ids: Any) -> Any:
        row, fits = 0, True
        for i, size in zip(ids, sizes, strict=True):
            row = row * size + np.where(i < 0, i + size, i)
            fits = (i >= -size) & (i < size) & fits
        return np.where(fits, row, math.prod(sizes))

    try:
        np.broadcast_shapes(*(ids.shape for ids in indices))
    except ValueError:
        shapes = [ids.shape for ids in indices]
        raise IndexError(f"indices of shapes {shapes} do not broadcast together") from None
    arrays = [backend.on_device(ids.array) for ids in indices]
    return Tensor(backend.elementwise(formula, *arrays, dtype=int64))


# ---- Writing ----


class PutRows(Op):
    def forward(self, table: Array, rows: Array, ids: Array, accumulate: bool) -> Array:
        self.ids, self.accumulate = ids, accumulate
        result = backend.clone(table)
        if accumulate:
            backend.add_rows(rows, ids, Destination(result, add=True))
        else:
            backend.put_rows(result, ids, rows)
        return result

    def backward(self, grad: Array) -> tuple[Array, Array]:
        drows = backend.take_rows(grad, self.ids)
        if not self.accumulate:  # what was overwritten has no part in the result
            grad = backend.clone(grad)
            backend.put_rows(grad, self.ids, backend.full(drows.shape, 0, grad.dtype))
        return grad, drows


def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of x in which `x[indices]` is `values`, or with `accumulate` has them added.

    Without `accumulate`, an element that is named twice gets either of its values.
    """
    indices = [item if item is None else _as_array(item) for item in indices]
    values = values.to(x.dtype)
    given = [(axis, item) for axis, item in enumerate(indices) if item is not None]
    (axis, mask), *others = given
    if mask.dtype == bool_ and not others and values.numel() == 1 and not accumulate:
        # One value for every true element needs no count of them, and so not the host.
        _check_mask(mask, x.shape[axis:])
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - axis - mask.ndim))
        return where(mask, values.reshape(()), x).to(x.dtype)
    rows = _Rows(x.shape, _without_masks(x, indices))
    table = PutRows.apply(rows.matrix(x), rows.as_rows(values), rows.ids.reshape(-1), accumulate)
    return rows.unflatten(table)
