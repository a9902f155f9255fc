"""Ops that move numbers without changing them. The gradient moves back the way they came."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from xtrain import backend
from xtrain.aliases import link, read_only
from xtrain.autograd import Function, Op, edge_of, fusable, grad_enabled
from xtrain.backend import writes
from xtrain.backend.types import Array, Destination, is_integer
from xtrain.tensor import Tensor


class Reshape(Op):
    asynchronous = True

    def forward(self, x: Array, shape: tuple[int, ...]) -> Array:
        self.shape = x.shape
        return backend.reshape(x, shape)

    def backward(self, grad: Array) -> Array:
        return backend.reshape(grad, self.shape)


class Permute(Op):
    asynchronous = True

    def forward(self, x: Array, axes: tuple[int, ...]) -> Array:
        self.inverse = [axes.index(axis) for axis in range(x.ndim)]
        return x.transpose(axes)

    def backward(self, grad: Array) -> Array:
        return grad.transpose(self.inverse)


class Slice(Op):
    asynchronous = True

    def forward(self, x: Array, key: tuple[Any, ...]) -> Array:
        self.key = key if ... in key else (*key, ...)  # with "...", even one element is a view
        return x[self.key]

    def backward(self, grad: Array) -> Array:
        """The elements that were left out get zero."""
        into = self.destination(0)
        if not into.add and grad.size < into.array.size:
            backend.deposit(0.0, into)
        backend.deposit(grad, Destination(into.array[self.key], into.add))
        return into.array


def sections(sizes: Sequence[int], axis: int) -> list[tuple[slice, ...]]:
    """The index of each of the consecutive parts of these sizes along an axis."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [(slice(None),) * axis + (slice(start, stop),) for start, stop in bounds]


class Split(Op):
    asynchronous = True

    def forward(self, x: Array, sizes: Sequence[int], axis: int) -> tuple[Array, ...]:
        self.keys = sections(sizes, axis)
        return tuple(x[key] for key in self.keys)

    def backward(self, *grads: Array) -> Array:
        into = self.destination(0)
        for key, grad in zip(self.keys, grads, strict=True):
            backend.deposit(0.0 if grad is None else grad, Destination(into.array[key], into.add))
        return into.array


class Embedding(Op):
    asynchronous = True

    def forward(self, table: Array, ids: Array) -> Array:
        self.ids = ids
        return backend.take_rows(table, ids)

    def backward(self, grad: Array) -> Array:
        into = self.destination(0)
        backend.add_rows(grad, self.ids, into)
        return into.array


def gives_views(op: Function) -> Function:
    """For an op whose result, or each of whose results, is a view of its first argument."""

    @functools.wraps(op)
    def call(x: Tensor, *args: Any, **options: Any) -> Any:
        result = op(x, *args, **options)
        # Under `no_grad`, a view of a tensor that has a gradient is as good as detached.
        passes_gradient = grad_enabled.get() or not x.requires_grad
        for view in result if isinstance(result, tuple) else [result]:
            link(x, view, passes_gradient)
        return result

    return call  # type: ignore[return-value]


def detach(x: Tensor) -> Tensor:
    return link(x, without_edge(x), passes_gradient=False)


@fusable
def without_edge(x: Tensor) -> Tensor:
    return Tensor(x.array)


@fusable
def cast(x: Tensor, dtype: np.dtype) -> Tensor:
    """This adds nothing to the tape: the result shares the edge of x, so its gradient goes to x.

    A weight may have a 16-bit copy ready.
    """
    if dtype == x.dtype:
        return x
    has_copy = x.half_copy is not None and x.half_copy.dtype == dtype
    if has_copy and not writes.changes_unannounced(x.array):  # or the copy may be out of date
        return read_only(Tensor(x.half_copy, edge=edge_of(x)), "it is a weight's own 16-bit copy")
    return Tensor(backend.cast(x.array, dtype), edge=edge_of(x))


@gives_views
@fusable
def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return Reshape.apply(x, tuple(shape))


@gives_views
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    if len(dims) != x.ndim:
        raise ValueError(f"{tuple(dims)} is no order of the axes of {x.shape}")
    return Permute.apply(x, normalize_axis_tuple(dims, x.ndim))


def transpose(x: Tensor, first: int, second: int) -> Tensor:
    """Swap two axes."""
    first, second = normalize_axis_index(first, x.ndim), normalize_axis_index(second, x.ndim)
    dims = list(range(x.ndim))
    dims[first], dims[second] = second, first
    return permute(x, dims)


@gives_views
@fusable
def split(x: Tensor, sizes: Sequence[int] | int, dim: int = 0) -> tuple[Tensor, ...]:
    if isinstance(sizes, int | np.integer):  # the size of every part but the last
        starts = range(0, x.shape[dim], sizes)
        return split(x, [min(sizes, x.shape[dim] - start) for start in starts] or [0], dim)
    if sum(sizes) != x.shape[dim]:
        raise ValueError(f"sizes {list(sizes)} do not add up to {x.shape[dim]}")
    return Split.apply(x, sizes, normalize_axis_index(dim, x.ndim))


@fusable
def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """Rows of a (V, C) table, for ids of any shape: (..., C)."""
    if not is_integer(ids.dtype) or table.ndim != 2:
        raise TypeError(
            f"embedding takes integer ids and a matrix, not {ids.dtype} and {table.shape}"
        )
    return Embedding.apply(table, ids)


@gives_views
@fusable
def basic_index(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """x[key] for integers, slices, None and "...". `indexing.py` has the other kinds of index."""
    return Slice.apply(x, key)
