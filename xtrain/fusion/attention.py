"""Attention, on inputs that stay where the projection or their own last pass left them."""

from typing import Any

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend import writes
from xtrain.backend.settings import primitives
from xtrain.backend.types import Array, Attending, Destination, Mask, float64
from xtrain.fusion.gradients import place_for
from xtrain.fusion.nodes import Lens
from xtrain.fusion.pending import Node, Pending, waiting
from xtrain.ops.attention_forms import FlashAttention
from xtrain.ops.matmuls import autocast, product_type
from xtrain.tensor import Tensor


def attend_by(
    kind: str, q: Tensor, k: Tensor, v: Tensor, options: Attending, bias: Any, mask: Mask | None
) -> Tensor | None:
    by_head = _by_head(q, k, v) and not (bias is not None and bias.requires_grad)
    if kind in ("loop", "recomputed") or (bias is not None and not by_head):
        return None
    lens = Lens()
    q, k, v = autocast(*[_as_tensor(lens(waiting(x) or x)) for x in (q, k, v)])
    if by_head:
        return HeadByHead.apply(q, k, v, bias, options, mask)
    if kind == "batched":
        return BatchedAttention.apply(q, k, v, options, mask)
    return FlashInPlace.apply(q, k, v, kind, options, mask, copy_values=_would_pin(v, q, k))


def attend_within(
    kind: str, q: Tensor, k: Tensor, v: Tensor, options: Attending, mask: Mask | None
) -> Tensor | None:
    return attend_by(kind, q, k, v, options, None, mask) if _by_head(q, k, v) else None


def _by_head(*inputs: Tensor) -> bool:
    now = backend.current()
    compiled = (now.cpu, now.gemm, now.attention) == ("numba", "numpy", "auto")
    return compiled and product_type(*inputs) != float64


def _as_tensor(x: Any) -> Tensor:
    return (x.tensor() if x.tensor() is not None else Pending(x)) if isinstance(x, Node) else x


def _would_pin(v: Tensor, *others: Tensor) -> bool:
    """Whether v is a view that alone would keep a larger array alive until backward."""
    memory, ops = writes.memory_of(v.array), [x.edge.node for x in others if x.edge]
    kept = [x.array for x in others] + [x for op in ops for x in getattr(op, "saved", None) or []]
    return (
        bool(v.edge)
        and not v.array.is_contiguous()
        and all(writes.memory_of(x) is not memory for x in kept)
    )


class FlashInPlace(FlashAttention):
    names = ("attention",)

    def forward(self, q: Array, k: Array, v: Array, *more: Any, copy_values: bool) -> Array:  # type: ignore[override]
        return super().forward(q, k, v.copy() if copy_values else v, *more)

    def gradient_array(self, index: int, shape: Any, dtype: Any) -> Array:
        edge = self._edges[index]
        return place_for(edge) if edge and edge.dtype == dtype else backend.empty(shape, dtype)


class HeadByHead(Op):
    """The compiled CPU's: a few rows of weights at a time, in the cache, and again in backward."""

    names = ("attention",)

    def forward(self, q: Array, *others: Any) -> Array:
        self.inputs, y = (q, *others), backend.empty(q.shape, q.dtype)
        primitives().attention(*self.inputs, y)
        return y

    def backward(self, grad: Array) -> Any:
        pairs = zip(self._edges[:3], self.inputs, strict=False)
        grads = [place_for(edge) if edge else backend.empty(x.shape, x.dtype) for edge, x in pairs]
        primitives().attention(*self.inputs, grad, *grads)
        return grads


class BatchedAttention(Op):
    """The twin as one op. On the CPU, the tape's work on twenty small ones shows in a step."""

    names = ("attention",)

    def forward(self, q: Array, k: Array, v: Array, options: Attending, mask: Mask | None) -> Array:
        (batch, length), kv_heads = q.shape[:2], k.shape[2]
        # cuBLAS takes a stack of matrices along one axis. NumPy takes two, and so needs no copy.
        self.stack = (batch, kv_heads) if backend.current().gemm == "numpy" else (batch * kv_heads,)
        self.q, self.k, self.v = (self._by_head(x) for x in (q, k, v))
        self.scale, self.mask = options.scale, mask
        scores = backend.matmul(self.q, self.k.swapaxes(-1, -2)).reshape(-1, length, length)
        self.weights = backend.softmax(scores, self.scale, True)
        del scores
        self.kept = backend.dropout(self.weights, mask).reshape(*self.stack, -1, length)
        return self._product(self.kept, self.v, backend.empty(q.shape, q.dtype))

    def backward(self, grad: Array) -> Any:
        dy, (dq, dk, dv) = self._by_head(grad), [e and place_for(e) for e in self._edges[:3]]
        self._product(self.kept.swapaxes(-1, -2), dy, dv)
        # One name for the (T, T) gradient all the way back to the scores, so each stage is freed.
        ds = backend.matmul(dy, self.v.swapaxes(-1, -2)).reshape(self.weights.shape)
        ds = backend.dropout(ds, self.mask)
        ds = backend.softmax_backward(ds, self.weights, self.scale).reshape(self.kept.shape)
        return self._product(ds, self.k, dq), self._product(ds.swapaxes(-1, -2), self.q, dk), dv

    def _by_head(self, x: Array) -> Array:
        """(B, T, heads, size) as a stack. Heads that share keys lie one above the other."""
        return x.swapaxes(1, 2).reshape(*self.stack, -1, x.shape[3])

    def _product(self, a: Array, b: Array, out: Array) -> Array:
        """Write a stack of products to (B, T, heads, size), if it is wanted."""
        if out is not None:
            by_head = out.swapaxes(1, 2)
            if by_head.shape[:2] == self.stack:
                backend.matmul(a, b, by_head)
            else:
                backend.deposit(backend.matmul(a, b).reshape(by_head.shape), Destination(by_head))
        return out
