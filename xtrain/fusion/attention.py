"""Attention as one op, on inputs that stay where the projection or a fused op left them."""

import numpy as np

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend import writes
from xtrain.backend.types import Array, Destination, Shape, accumulator, float16, float64
from xtrain.fusion.gradients import gradient_buffer
from xtrain.fusion.lazy import LazyOp, LazyTensor, lazy_op
from xtrain.fusion.views import SlicePushdown
from xtrain.ops.attention import (
    FlashAttention,
    Options,
    additive_mask,
    implementation_for,
    is_plain_causal,
    is_regular,
)
from xtrain.ops.matmuls import autocast, matmul_type
from xtrain.tensor import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor | None:
    name, bias = implementation_for(q, k, v, options), options.bias
    plain = is_plain_causal(q, k, options)
    if name in ("flash", "cudnn"):
        q, k, v = _in_place(q, k, v)
        return FlashInPlace.apply(q, k, v, options, name, copy_values=_would_pin(v, q, k))
    if _has_cpu_kernel(q, k, v) and not (bias is not None and bias.requires_grad):
        if bias is None and not is_regular(q, k, options):
            bias = Tensor(additive_mask(q.shape[1], k.shape[1], options))
        return HeadByHead.apply(*_in_place(q, k, v), bias, options)
    if name == "recomputed" or (name == "batched" and plain):
        how = dict(options=options, plain=plain, recompute=name == "recomputed")
        return BatchedAttention.apply(*_in_place(q, k, v), bias, **how)
    return None


def _has_cpu_kernel(*inputs: Tensor) -> bool:
    now = backend.current()
    compiled = (now.cpu, now.gemm, now.attention) == ("numba", "numpy", "auto")
    return compiled and matmul_type(*inputs) != float64


def _in_place(*inputs: Tensor) -> list[Tensor]:
    """In the matmul's type. What was joined only to be split again is taken from its parts."""
    pushdown = SlicePushdown()
    return autocast(*[_as_tensor(pushdown.simplify(lazy_op(x) or x)) for x in inputs])


def _as_tensor(x: LazyOp | Tensor) -> Tensor:
    if not isinstance(x, LazyOp):
        return x
    held = x.held()
    return LazyTensor(x) if held is None else held


def _would_pin(v: Tensor, *others: Tensor) -> bool:
    """Whether v is a view that alone would keep a larger array alive until backward."""
    if not v.edge or v.array.is_contiguous():
        return False
    saved = [getattr(x.edge.node, "saved", None) for x in others if x.edge]
    kept = writes.memory_in([[x.array for x in others], saved])
    return all(memory is not writes.memory_of(v.array) for memory in kept)


def _empty_result(q: Array, v: Array) -> Array:
    return backend.empty((*q.shape[:3], v.shape[3]), q.dtype)


class FlashInPlace(FlashAttention):
    names = ("attention",)

    def forward(  # type: ignore[override]
        self, q: Array, k: Array, v: Array, options: Options, library: str, copy_values: bool
    ) -> Array:
        return super().forward(q, k, v.copy() if copy_values else v, options, library)

    def gradient_array(self, index: int, shape: Shape, dtype: np.dtype) -> Array:
        if self.needs_grad(index) and self.input_edge(index).dtype == dtype:
            return gradient_buffer(self.input_edge(index))
        return backend.empty(shape, dtype)


class HeadByHead(Op):
    """The compiled CPU's: a few rows of weights at a time, in the cache, and again in backward."""

    names = ("attention",)
    asynchronous = True

    def forward(self, q: Array, k: Array, v: Array, bias: Array, options: Options) -> Array:
        self.inputs: tuple[Array, ...] = q, k, v, bias, options.for_kernel(), options.dropout
        y = _empty_result(q, v)
        backend.primitives().attention(*self.inputs, y)
        return y

    def backward(self, grad: Array) -> list[Array]:
        grads = [
            gradient_buffer(self.input_edge(i))
            if self.needs_grad(i)
            else backend.empty(x.shape, x.dtype)
            for i, x in enumerate(self.inputs[:3])
        ]
        backend.primitives().attention(*self.inputs, grad, *grads)
        return grads


class BatchedAttention(Op):
    """`ops.attention.batched` as one op. The tape's work on twenty small ones shows on a CPU.

    With `recompute`, the (T, S) weights are computed again in backward, so that only one layer's
    exist at a time.
    """

    names = ("attention",)

    def forward(
        self, q: Array, k: Array, v: Array, bias: Array, *, options: Options, plain: bool,
        recompute: bool,
    ) -> Array:  # fmt: skip
        (batch, length, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
        # cuBLAS takes a stack of matrices along one axis. NumPy takes two, and so needs no copy.
        self.stack = (batch, kv_heads) if backend.current().gemm == "numpy" else (batch * kv_heads,)
        self.q, self.k, self.v = (self._by_head(x) for x in (q, k, v))
        self.scores_shape, self.bias, self.plain = (batch, heads, length, keys), bias, plain
        self.options = options._replace(bias=None, positions=None)
        if bias is None and options.positions is not None:
            self.bias = additive_mask(length, keys, options)
        weights, kept = self._weights()
        self.stored = None if recompute else (weights, kept)
        return self._matmul(kept, self.v, _empty_result(q, v))

    def backward(self, grad: Array) -> tuple[Array, ...]:
        weights, kept = self.stored or self._weights()
        dy = self._by_head(grad)
        dq, dk, dv = [
            gradient_buffer(self.input_edge(i)) if self.needs_grad(i) else None for i in range(3)
        ]
        self._matmul(kept.swapaxes(-1, -2), dy, dv)
        del kept
        # One name for the (T, S) gradient all the way back to the scores, so each stage is freed.
        ds = backend.matmul(dy, self.v.swapaxes(-1, -2)).reshape(self.scores_shape)
        ds = backend.dropout(ds, self.options.dropout)
        alpha, rest = self._scales()
        ds = backend.softmax_backward(ds, weights, rest)  # also the bias's gradient
        self._matmul(self._stacked(ds), self.k, dq, alpha)
        self._matmul(self._stacked(ds).swapaxes(-1, -2), self.q, dk, alpha)
        return dq, dk, dv, ds

    def _weights(self) -> tuple[Array, Array]:
        """The attention weights (B, heads, T, S), and as a stack, what dropout leaves of them."""
        dtype, options, bias = self.q.dtype, self.options, self.bias
        alpha, rest = self._scales()
        if bias is None and not self.plain:
            bias = additive_mask(*self.scores_shape[2:], options)
        wide = dtype if bias is None else accumulator(dtype)  # a bias may dwarf the scores
        scores = backend.empty(self.scores_shape, wide)
        backend.matmul(self.q, self.k.swapaxes(-1, -2), self._stacked(scores), alpha)
        if bias is not None:
            backend.elementwise(np.add, scores, bias, out=scores)
        weights = backend.cast(backend.softmax(scores, rest, bias is None), dtype)
        del scores
        return weights, self._stacked(backend.dropout(weights, options.dropout))

    def _scales(self) -> tuple[float, float]:
        """The matmul's factor and the softmax's. NumPy applies the second at no cost. But a bias is
        added to scores that are scaled already, and unscaled ones may overflow fp16."""
        if self.plain and self.q.dtype != float16:
            return 1.0, self.options.scale
        return self.options.scale, 1.0

    def _by_head(self, x: Array) -> Array:
        """(B, T, heads, size) as a stack. Heads that share keys lie one above the other."""
        return self._stacked(x.swapaxes(1, 2))

    def _stacked(self, x: Array) -> Array:
        return x.reshape(*self.stack, -1, x.shape[3])

    def _matmul(self, a: Array, b: Array, out: Array, alpha: float = 1) -> Array:
        """Write a stack of results to (B, T, heads, size), if it is wanted."""
        if out is not None:
            by_head = out.swapaxes(1, 2)
            if by_head.shape[:2] == self.stack:
                backend.matmul(a, b, by_head, alpha)
            else:
                result = backend.matmul(a, b, alpha=alpha)
                backend.deposit(result.reshape(by_head.shape), Destination(by_head))
        return out
