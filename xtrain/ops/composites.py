"""Ops that are a line or two of other ops. Written out in a model, they run just as fast."""

from xtrain.ops.activations import dropout, gelu
from xtrain.ops.arithmetic import sigmoid
from xtrain.ops.attention_forms import unpack
from xtrain.ops.joins import cat
from xtrain.ops.matmuls import linear
from xtrain.ops.norm import _norm
from xtrain.ops.views import split
from xtrain.tensor import Tensor


def swiglu(x: Tensor) -> Tensor:
    """(..., 2H) to (..., H): the first half, through SiLU, gates the second."""
    gate, up = split(x, [x.shape[-1] // 2] * 2, -1)
    return gate * sigmoid(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions for (B, T, heads, size): turn elements i and i + size / 2 of each head by
    the angles (T, size / 2), or (B, T, size / 2) if the sequences' positions differ."""
    if x.shape[3] % 2:
        raise ValueError(f"rotary positions need heads of an even size, not {x.shape[3]}")
    (a, b), cos, sin = split(x, [x.shape[3] // 2] * 2, 3), cos[..., None, :], sin[..., None, :]
    return cat([a * cos - b * sin, b * cos + a * sin], 3).to(x.dtype)


def rope(qkv: Tensor, heads: int, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the queries and keys in (B, T, heads + 2 * kv_heads, size)."""
    q, k, v = unpack(qkv, heads)
    return cat([rotate(q, cos, sin), rotate(k, cos, sin), v], 2)


def bias_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return gelu(x if bias is None else x + bias.to(x.dtype))


def gelu_mlp(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None
) -> Tensor:
    return linear(gelu(linear(x, up, up_bias)), down, down_bias)


def add_norm(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float = 0.0,
    eps: float = 1e-5,
    centre: bool = True,
) -> tuple[Tensor, Tensor]:
    """x + dropout(branch, p), and the LayerNorm of that (or, if not `centre`, its RMSNorm)."""
    if branch is not None and branch.shape != x.shape:
        raise ValueError(f"the norm's branch has shape {branch.shape}, not {x.shape}")
    total = x if branch is None else (x + dropout(branch, p)).to(x.dtype)
    return total, _norm(total, weight, bias, eps, centre)
