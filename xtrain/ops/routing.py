"""Sending each of N tokens to K experts and back, without the host. docs/api.md has an example.

The N * K rows are sorted by expert, so that each expert's share is one matrix for `grouped_linear`.
"""

from typing import NamedTuple

import numpy as np

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.types import Array, accumulator, is_integer
from xtrain.ops.arithmetic import as_float
from xtrain.ops.matmuls import matmul_type
from xtrain.tensor import Tensor


class Routes(NamedTuple):
    places: Tensor  # (N, K): the rows that are each token's
    counts: Tensor  # (experts,): how many rows each expert has


class Route(Op):
    def forward(self, chosen: Array, experts: int) -> tuple[Array, Array]:
        return backend.sorted_places(chosen, experts)


class CountChoices(Op):
    def forward(self, chosen: Array, experts: int) -> Array:
        counts = backend.full((*chosen.shape[:-1], experts), 0)
        backend.add_along(backend.full(chosen.shape, 1), chosen, counts)
        return counts


class Dispatch(Op):
    def forward(self, x: Array, places: Array, dtype: np.dtype) -> Array:
        self.places, self.dtype = places, x.dtype
        return backend.spread_rows(as_float(x), places, dtype)

    def backward(self, grad: Array) -> Array:
        return backend.sum_rows(grad, self.places, None, self.dtype)


class Combine(Op):
    def forward(self, rows: Array, gates: Array, places: Array) -> Array:
        self.saved = as_float(rows), places, gates
        return backend.sum_rows(*self.saved, max(accumulator(x.dtype) for x in (rows, gates)))

    def backward(self, grad: Array) -> tuple[Array, Array]:
        return backend.sum_rows_backward(grad, *self.saved)


def _check_choices(chosen: Tensor, experts: int) -> None:
    if not is_integer(chosen.dtype):
        raise TypeError(f"experts are chosen by integer ids, not {chosen.dtype}; use `.long()`")
    if chosen.ndim != 2 or min(experts, chosen.shape[1]) < 1:
        raise ValueError(
            f"expected choices of shape (tokens, 1 or more) among 1 or more experts, "
            f"not {chosen.shape} among {experts}"
        )


def route(chosen: Tensor, experts: int) -> Routes:
    """Sort the choices (N, K) by expert. Each expert's rows keep the order of their tokens."""
    _check_choices(chosen, experts)
    return Routes(*Route.apply(chosen, int(experts)))


def count_choices(chosen: Tensor, experts: int) -> Tensor:
    """(N, experts) in float32: how often each token chose each expert."""
    _check_choices(chosen, experts)
    return CountChoices.apply(chosen, int(experts))


def dispatch(x: Tensor, routes: Routes) -> Tensor:
    """x (N, C) as (N * K, C), in the type that matmuls take."""
    if x.ndim != 2 or x.shape[0] != routes.places.shape[0]:
        raise ValueError(f"routes of shape {routes.places.shape} do not fit tokens of {x.shape}")
    return Dispatch.apply(x, routes.places, matmul_type(x))


def combine(rows: Tensor, routes: Routes, gates: Tensor) -> Tensor:
    """(N, C) in float32: the sum of each token's K `rows`, weighted by its `gates` (N, K)."""
    N, K = routes.places.shape
    if rows.ndim != 2 or rows.shape[0] != N * K or gates.shape != (N, K):
        raise ValueError(
            f"routes of shape {(N, K)} do not fit rows of {rows.shape} and gates of {gates.shape}"
        )
    return Combine.apply(rows, gates, routes.places)
