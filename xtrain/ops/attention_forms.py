"""Attention's other forms: a loop over the heads, two that store no weights, and packed inputs."""

import math
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.matmuls import flash_attention
from xtrain.backend.types import Array, Attending, Mask, Shape, accumulator
from xtrain.ops.activations import drop, softmax
from xtrain.ops.joins import cat
from xtrain.ops.matmuls import autocast
from xtrain.ops.views import split
from xtrain.tensor import Tensor


def unpack(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """q, k and v from (B, T, heads + 2 * kv_heads, size), as one projection wrote them."""
    kv_heads = (qkv.shape[2] - heads) // 2 if qkv.ndim == 4 else 0
    if kv_heads < 1 or heads % kv_heads or heads + 2 * kv_heads != qkv.shape[2]:
        raise ValueError(
            f"qkv of shape {qkv.shape} does not hold {heads} query heads and their keys and values"
        )
    return split(qkv, [heads, kv_heads, kv_heads], 2)


def hiding(options: Attending, positions: Array, keys: int) -> Array:
    """(T, S), or (B, 1, T, S) if the rows differ: 0 where query i sees key j, else -inf."""
    behind = options.window or math.inf
    ahead = 1 if options.causal else behind

    def hide(i: Any, j: Any, first: Any = 0, second: Any = 0) -> Any:
        return np.where((i - j < behind) & (j - i < ahead) & (first == second), 0, -np.inf)

    ids = options.documents
    pairs = () if ids is None else (ids[:, None, :, None], ids[:, None, None, :])
    queries = positions[:, None] if positions.ndim == 1 else positions[:, None, :, None]
    return backend.elementwise(hide, queries, backend.arange(keys), *pairs)


def attend_by(
    kind: str, q: Tensor, k: Tensor, v: Tensor, options: Attending, bias: Any, mask: Mask | None
) -> Tensor:
    if kind == "loop":
        return one_head_at_a_time(q, k, v, options.scale, mask)
    if kind == "recomputed":
        return RecomputedAttention.apply(*autocast(q, k, v), bias, options, mask)
    return FlashAttention.apply(*autocast(q, k, v), kind, options, mask)


def one_head_at_a_time(q: Tensor, k: Tensor, v: Tensor, scale: Any, mask: Mask | None) -> Tensor:
    """The definition: two small products for each head of each sequence."""
    batch, length, heads, size = q.shape
    sharing, results = heads // k.shape[2], []
    qs, ks, vs = (_unstack(x.transpose(1, 2).reshape(-1, length, size)) for x in (q, k, v))
    for i, queries in enumerate(qs):  # (T, size)
        weights = softmax(queries @ ks[i // sharing].T, scale=scale, causal=True)  # (T, T)
        if mask:
            weights = drop(weights, mask._replace(first_row=mask.first_row + i * length))
        results.append(weights @ vs[i // sharing])
    return cat(results).reshape(batch, heads, length, size).transpose(1, 2)


def _unstack(x: Tensor) -> list[Tensor]:
    return [matrix.reshape(x.shape[1:]) for matrix in split(x, [1] * x.shape[0])]


class FlashAttention(Op):
    """One kernel, which never stores the (T, T) scores."""

    def forward(
        self, q: Array, k: Array, v: Array, kind: str, options: Attending, mask: Mask | None
    ) -> Array:
        self.kind, self.shapes = kind, (q.shape, k.shape, v.shape)
        out, self.saved = flash_attention(kind).forward(q, k, v, mask, options)
        return out

    def backward(self, grad: Array) -> Any:
        grads = [self.gradient_array(i, shape, grad.dtype) for i, shape in enumerate(self.shapes)]
        flash_attention(self.kind).backward(grad, self.saved, *grads)
        return grads

    def gradient_array(self, index: int, shape: Any, dtype: Any) -> Array:
        return backend.empty(shape, dtype)


class RecomputedAttention(Op):
    """Batched products, whose (T, T) weights are worked out again in backward. So only one layer's
    exist at a time. A `bias` takes the place of what `options` hide."""

    names = ("attention",)

    def forward(
        self, q: Array, k: Array, v: Array, bias: Array, options: Attending, mask: Mask | None
    ) -> Array:
        self.shapes, self.groups = (q.shape, k.shape, v.shape), k.shape[0] * k.shape[2]
        self.q, self.k, self.v = map(self._stacked, (q, k, v))
        self.bias, self.options, self.mask = bias, options, mask
        kept = backend.dropout(self._weights(), mask)
        return _unstacked(backend.matmul(self._stacked_scores(kept), self.v), q.shape)

    def backward(self, grad: Array) -> Any:
        dy, weights, scale = self._stacked(grad), self._weights(), self.options.scale
        kept = self._stacked_scores(backend.dropout(weights, self.mask))
        dv = backend.matmul(kept.swapaxes(1, 2), dy)
        del kept
        # One name for the (T, T) gradient all the way back to the scores, so each stage is freed.
        ds = backend.matmul(dy, self.v.swapaxes(1, 2)).reshape(weights.shape)
        ds = backend.dropout(ds, self.mask)
        ds = backend.softmax_backward(ds, weights, 1.0)  # which is also the bias's gradient
        dq = backend.matmul(self._stacked_scores(ds), self.k, alpha=scale)
        dk = backend.matmul(self._stacked_scores(ds).swapaxes(1, 2), self.q, alpha=scale)
        return *map(_unstacked, (dq, dk, dv), self.shapes), ds

    def _weights(self) -> Array:
        """(B, heads, T, S)"""
        (batch, length, heads, _), keys = self.shapes[0], self.k.shape[1]
        bias, options, dtype = self.bias, self.options, self.q.dtype
        if bias is None and (options.window or options.documents is not None or not options.causal):
            bias = hiding(options, backend.arange(length), keys)
        wide = dtype if bias is None else accumulator(dtype)  # a bias may dwarf the scores
        scores = backend.empty((batch, heads, length, keys), wide)
        backend.matmul(self.q, self.k.swapaxes(1, 2), self._stacked_scores(scores), options.scale)
        if bias is not None:
            backend.elementwise(np.add, scores, bias, out=scores)
        return backend.cast(backend.softmax(scores, 1.0, bias is None), dtype)

    def _stacked(self, x: Array) -> Array:
        """(B, T, heads, size) as a stack. Heads that share keys lie one above the other."""
        return x.swapaxes(1, 2).reshape(self.groups, -1, x.shape[3])

    def _stacked_scores(self, x: Array) -> Array:
        return x.reshape(self.groups, -1, x.shape[3])


def _unstacked(x: Array, shape: Shape) -> Array:
    batch, length, heads, size = shape
    return x.reshape(batch, heads, length, size).swapaxes(1, 2)
