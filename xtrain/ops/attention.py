"""Attention: softmax(q @ k.T / √size) @ v, for each head of each sequence.

q is (B, T, heads, size). k and v are (B, S, kv_heads, size), where S is T unless they come from a
cache. With fewer key-value heads than query heads, neighbouring query heads share one.
"""

from typing import Any

from xtrain import backend
from xtrain.autograd import fusable
from xtrain.backend.types import Attending, Mask, accumulator
from xtrain.ops import attention_forms as forms
from xtrain.ops import attention_variants as variants
from xtrain.ops.activations import drop, softmax
from xtrain.ops.matmuls import MatMul, autocast
from xtrain.ops.randomness import next_mask
from xtrain.tensor import Tensor

USUAL = [("window", 0), ("positions", None), ("documents", None)]  # what a stock model passes


def attention(*args: Any, **options: Any) -> Tensor:
    """`attention(q, k, v, ...)` as in `attend`, or `attention(qkv, heads, ...)` for all three in
    one tensor, (B, T, heads + 2 * kv_heads, size)."""
    apart = isinstance(args[1] if len(args) > 1 else options.get("k"), Tensor)
    return (attend if apart else variants.attend_packed)(*args, **options)


def attend(q: Tensor, k: Tensor, v: Tensor, p: float = 0.0, **options: Any) -> Tensor:
    """Returns (B, T, heads, size). A query sees the keys up to its own position, unless the options
    of `attention_variants.attend` say otherwise. `p` is the dropout on the attention weights."""
    fits = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    if not (fits and k.shape[2] and q.shape[2] % k.shape[2] == 0):
        raise ValueError(f"queries {q.shape} do not fit keys {k.shape} and values {v.shape}")
    _, length, heads, size = q.shape
    kind, dropout_mask = backend.current().attention_for(size, p > 0), next_mask(p, heads * length)
    usual = all((name, value) in USUAL for name, value in options.items())
    if not usual or length != k.shape[1] or 0 in q.shape:
        return variants.attend(kind, q, k, v, dropout_mask, **options)
    return attend_by(kind, q, k, v, Attending(size**-0.5), None, dropout_mask)


@fusable
def attend_by(
    kind: str, q: Tensor, k: Tensor, v: Tensor, options: Attending, bias: Any, mask: Mask | None
) -> Tensor:
    if kind == "recomputed" or (kind != "batched" and bias is None):
        return forms.attend_by(kind, q, k, v, options, bias, mask)
    # Two strided-batched products serve all the heads. Those that share keys stack their queries.
    (batch, length, heads, size), groups = q.shape, k.shape[0] * k.shape[2]
    q, k, v = (x.transpose(1, 2).reshape(groups, -1, size) for x in autocast(q, k, v))
    wide = None if bias is None else accumulator(q.dtype)  # a bias may dwarf the scores
    scores = MatMul.apply(q, k.transpose(1, 2), wide).reshape(batch, heads, length, -1)
    if bias is None:
        weights = softmax(scores, scale=options.scale, causal=True)
    else:
        weights = softmax(scores * options.scale + bias)
    weights = weights if mask is None else drop(weights, mask)
    y = weights.reshape(groups, -1, k.shape[1]).to(v.dtype) @ v
    return y.reshape(batch, heads, length, size).transpose(1, 2)
