"""Attention: softmax(q @ k.T / √size) @ v, for each head of each sequence.

B counts sequences, T queries and S keys, and `size` is the head dimension.
q is (B, T, heads, size). k and v are (B, S, kv_heads, size), where S is T unless they come from a
KV cache. With fewer key-value heads than query heads, neighbouring query heads share one, which is
called grouped-query attention. The values may have a size of their own, which the result shares.

Read `one_head_at_a_time` first, which is plain causal attention, and then `batched`, which defines
the options. The rest chooses among the implementations and checks the arguments.
"""

import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xtrain import backend, forward_pass
from xtrain.autograd import Op, fusable
from xtrain.backend.choices import without_flash
from xtrain.backend.types import (
    Array,
    AttentionParams,
    Mask,
    Shape,
    Value,
    accumulator,
    bool_,
    int32,
    int64,
)
from xtrain.ops.activations import drop, softmax
from xtrain.ops.arithmetic import where
from xtrain.ops.joins import cat
from xtrain.ops.matmuls import MatMul, autocast, matmul_type
from xtrain.ops.views import split
from xtrain.tensor import Tensor

CUDNN_FROM = 64  # positions. It refuses some shorter sequences


class Options(NamedTuple):
    """All that an implementation is given besides q, k and v."""

    scale: float  # multiplies the scores
    causal: bool = True  # query i sees key j only if j <= i
    window: int = 0  # unless 0, i sees j only if |i - j| < window
    documents: Array = None  # ids (B, T): i sees j only if theirs are equal
    positions: Tensor | None = None  # (T,) or (B, T): query t has i = positions[t], and not t
    # Added to the scores. If set, it already includes the causal, window and document masks.
    bias: Tensor | None = None
    dropout: Mask | None = None  # on the attention weights

    def for_kernel(self) -> AttentionParams:
        return AttentionParams(self.scale, self.causal, self.window, self.documents)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: float = 0.0,  # the dropout rate of the attention weights
    *,
    scale: float | None = None,  # multiplies the scores; by default 1 / √size
    causal: bool = True,  # a query sees no later key
    window: int | None = 0,  # unless 0, a query sees only keys less than this far away
    documents: Tensor | None = None,  # ids (B, T): a query sees only keys with its own id
    mask: Tensor | None = None,  # broadcast to (B, heads, T, S): it sees only where this is true
    bias: Tensor | None = None,  # broadcast likewise, and added to the scaled scores
    positions: Tensor | None = None,  # (T,) or (B, T): where the queries stand among the keys
) -> Tensor:
    """Attention, which gives (B, T, heads, size). docs/api.md#attention explains the options."""
    _check_inputs(q, k, v)
    (batch, length, heads, size), key_length = q.shape, k.shape[1]
    if scale is None:
        scale = max(size, 1) ** -0.5
    window = window or 0
    _check_numbers(scale, window)
    _check_tensors((batch, heads, length, key_length), documents, mask, bias, positions)
    if length != key_length and positions is None and (causal or window):
        raise ValueError(
            f"{length} queries and {key_length} keys need `positions`, or causal=False"
        )

    dropout = forward_pass.current().random.next_mask(p, rows=(batch, heads, length))
    if 0 in q.shape[:3] or 0 in v.shape:  # zeros, through which every input gets its gradient
        zero = ((q * 0).sum() + (k * 0).sum() + (v * 0).sum()).to(matmul_type(q, k, v))
        return zero + Tensor(backend.full((batch, length, heads, v.shape[3]), 0, zero.dtype))
    ids = None if documents is None else _in_32_bits(documents.array)
    options = Options(float(scale), bool(causal), int(window), ids, positions, dropout=dropout)
    if mask is None and bias is None:
        return attend(q, k, v, options)
    return _attend_with_bias(q, k, v, options, mask, bias)


def _in_32_bits(documents: Array) -> Array:
    """The kernels compare 32 bits. Any higher ones, as in a hash, are mixed into those."""
    if documents.dtype != int64:
        return backend.cast(documents, int32)
    return backend.elementwise(lambda x: x + (x >> 32) * 0x9E3779B2, documents, dtype=int32)


@fusable
def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    return IMPLEMENTATIONS[implementation_for(q, k, v, options)](q, k, v, options)


# ---- The implementations ----


def one_head_at_a_time(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """The definition of causal attention: two small matmuls for each head of each sequence."""
    batch, length, heads, _ = q.shape
    queries, keys, values = _each_head(q), _each_head(k), _each_head(v)
    heads_per_kv_head = heads // k.shape[2]
    results: list[Tensor] = []
    for b in range(batch):
        for h in range(heads):
            kv = h // heads_per_kv_head
            scores = queries[b][h] @ keys[b][kv].T  # (T, T)
            weights = softmax(scores, scale=options.scale, causal=True)
            if mask := options.dropout:  # its rows count on from head to head
                first_row = mask.first_row + len(results) * length
                weights = drop(weights, mask._replace(first_row=first_row))
            results.append(weights @ values[b][kv])  # (T, size)
    return cat(results).reshape(batch, heads, length, -1).transpose(1, 2)


def _each_head(x: Tensor) -> list[tuple[Tensor, ...]]:
    """From (B, T, heads, size), so that `[b][h]` is the matrix (T, size) of one head."""
    batch, length, heads, size = x.shape
    matrices = split(x.transpose(1, 2).reshape(-1, size), length)
    return [matrices[b * heads : (b + 1) * heads] for b in range(batch)]


def batched(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Two batched matmuls serve all the heads. This one takes every option."""
    (batch, length, heads, _), key_length = q.shape, k.shape[1]
    bias = score_bias(q, k, options)
    # Heads that share their keys stack their queries into one taller matrix. So q becomes
    # (B * kv_heads, T * heads / kv_heads, size), and k and v become (B * kv_heads, S, size).
    groups = batch * k.shape[2]
    q, k, v = (x.transpose(1, 2).reshape(groups, -1, x.shape[3]) for x in autocast(q, k, v))
    dtype = q.dtype if bias is None else accumulator(q.dtype)  # a bias may dwarf the scores
    scores = MatMul.apply(q, k.transpose(1, 2), dtype).reshape(batch, heads, length, key_length)
    if bias is None:
        weights = softmax(scores, scale=options.scale, causal=True)
    else:
        weights = softmax(scores * options.scale + bias)
    if options.dropout:
        weights = drop(weights, options.dropout)
    y = weights.reshape(groups, -1, key_length).to(v.dtype) @ v
    return y.reshape(batch, heads, length, -1).transpose(1, 2)


class FlashAttention(Op):
    """A GPU kernel that never stores the (T, S) scores: ours, "flash", or that of "cudnn"."""

    def forward(self, q: Array, k: Array, v: Array, options: Options, library: str) -> Array:
        self.library, self.shapes = library, (q.shape, k.shape, v.shape)
        kernels = backend.primitives(f".{library}")
        y, self.saved = kernels.forward(q, k, v, options.dropout, options.for_kernel())
        return y

    def backward(self, grad: Array) -> list[Array]:
        grads = [self.gradient_array(i, shape, grad.dtype) for i, shape in enumerate(self.shapes)]
        backend.primitives(f".{self.library}").backward(grad, self.saved, *grads)
        return grads

    def gradient_array(self, index: int, shape: Shape, dtype: np.dtype) -> Array:
        return backend.empty(shape, dtype)


def flash(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    return FlashAttention.apply(*autocast(q, k, v), options, "flash")


def cudnn(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    return FlashAttention.apply(*autocast(q, k, v), options, "cudnn")


IMPLEMENTATIONS: dict[str, Callable[[Tensor, Tensor, Tensor, Options], Tensor]] = {
    "loop": one_head_at_a_time,
    "batched": batched,
    "recomputed": batched,  # the same, but fusion keeps no attention weights for backward
    "flash": flash,
    "cudnn": cudnn,
}


def implementation_for(q: Tensor, k: Tensor, v: Tensor, options: Options) -> str:
    """The one that `compute.attention` asks for if it takes these options, or a general one."""
    settings = backend.current()
    unrestricted = not options.window and options.documents is None
    suits_cudnn = unrestricted and q.shape[1] >= CUDNN_FROM
    # If cuDNN was asked for by name, it gets the call, and refuses what it lacks.
    name = backend.attention_for(
        settings, q.shape[3], options.dropout is not None, v.shape[3], suits_cudnn
    )
    if name in ("flash", "cudnn") and not is_regular(q, k, options):
        return without_flash(settings)
    if name == "loop" and not is_plain_causal(q, k, options):
        return "batched"
    return name


def is_regular(q: Tensor, k: Tensor, options: Options) -> bool:
    """Whether a few numbers say what each query sees, so that a kernel can skip hidden tiles."""
    is_square = options.positions is None and q.shape[1] == k.shape[1]
    return is_square and options.bias is None and options.scale > 0


def is_plain_causal(q: Tensor, k: Tensor, options: Options) -> bool:
    unrestricted = not options.window and options.documents is None
    return is_regular(q, k, options) and options.causal and unrestricted


# ---- Every option comes down to a bias on the scores, which is -inf where a key is hidden ----


def score_bias(q: Tensor, k: Tensor, options: Options) -> Tensor | None:
    """None where a causal softmax is enough."""
    if options.bias is not None or is_plain_causal(q, k, options):
        return options.bias
    return Tensor(additive_mask(q.shape[1], k.shape[1], options))


def additive_mask(length: int, key_length: int, options: Options) -> Array:
    """(T, S), or (B, 1, T, S) if the sequences differ: 0 where query i sees key j, else -inf."""
    # These bounds are exclusive, so `j - i < 1` means `j <= i`.
    behind = options.window or math.inf
    ahead = 1 if options.causal else behind

    def hide(i: Value, j: Value, same_document: Value = 1) -> Value:
        sees = (i - j < behind) & (j - i < ahead) & (same_document != 0)
        return np.where(sees, 0, -np.inf)

    i = backend.arange(length) if options.positions is None else options.positions.array
    i = i[:, None] if i.ndim == 1 else i[:, None, :, None]
    operands = [i, backend.arange(key_length)]
    if (ids := options.documents) is not None:  # compared apart, since float32 would round them
        pairs = ids[:, None, :, None], ids[:, None, None, :]
        operands.append(backend.elementwise(np.equal, *pairs, dtype=bool_))
    return backend.elementwise(hide, *operands)


def _attend_with_bias(
    q: Tensor, k: Tensor, v: Tensor, options: Options, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    total = Tensor(additive_mask(q.shape[1], k.shape[1], options))
    if bias is not None:
        total = total + bias.to(accumulator(bias.dtype))
    if mask is not None:
        total = where(mask, total, -math.inf)
    total = total.reshape((1,) * (4 - total.ndim) + total.shape)
    # A query that sees no key gives zeros, as in PyTorch. Its softmax would be 0 / 0.
    sees_any = total.detach().amax(-1, keepdim=True) != -math.inf  # (B, heads, T, 1)
    y = attend(q, k, v, options._replace(bias=where(sees_any, total, 0)))
    return where(sees_any.transpose(1, 2), y, 0).to(y.dtype)


# ---- Checks ----


def _check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not all(isinstance(x, Tensor) for x in (q, k, v)):
        raise TypeError("attention takes three tensors, q, k and v, each (B, T, heads, size)")
    if q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]:
        (batch, _, heads, size), (k_batch, _, kv_heads, k_size) = q.shape, k.shape
        has_scores = size > 0 or v.shape[3] == 0
        shares_evenly = kv_heads > 0 and heads % kv_heads == 0
        if (batch, size) == (k_batch, k_size) and has_scores and shares_evenly:
            return
    raise ValueError(f"queries {q.shape} do not fit keys {k.shape} and values {v.shape}")


def _check_numbers(scale: object, window: object) -> None:
    if not isinstance(scale, numbers.Real) or not math.isfinite(scale):
        raise ValueError(f"attention's scale is a number, not {scale!r}. Multiply q by a tensor")
    if not isinstance(window, numbers.Integral) or window < 0:
        raise ValueError(f"a window is a number of positions, or 0 for none, not {window!r}")


def _check_tensors(
    scores: Shape,
    documents: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    positions: Tensor | None,
) -> None:
    batch, _, length, key_length = scores
    given = {"documents": documents, "mask": mask, "bias": bias, "positions": positions}
    for name, x in given.items():
        if x is not None and not isinstance(x, Tensor):
            raise TypeError(f"attention takes a tensor as `{name}`, not a {type(x).__name__}")
    # Floats could be ones and zeros, or zeros and -inf. A replayed step cannot look which.
    if mask is not None and mask.dtype.kind not in "biu":
        raise TypeError(
            "attention's `mask` is bool: use `mask.bool()`. Pass 0 and -inf as `bias`, to be added"
        )
    if bias is not None and bias.dtype.kind == "b":
        raise TypeError("attention's `bias` is added to the scores. Pass a bool tensor as `mask`")
    for name, x in ("mask", mask), ("bias", bias):
        if x is not None and not _broadcasts_to(x.shape, scores):
            raise ValueError(f"attention's {name} has shape {x.shape}, and its scores {scores}")
    if documents is not None and not documents.shape == (batch, length) == (batch, key_length):
        raise ValueError(f"document ids {documents.shape} do not fit the scores {scores}")
    if positions is not None and positions.shape not in [(length,), (batch, length)]:
        raise ValueError(
            f"positions have shape {positions.shape}, not {(length,)} or {batch, length}"
        )


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
