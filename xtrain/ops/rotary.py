"""Rotary position embeddings (RoPE)."""

from xtrain.ops.joins import cat
from xtrain.ops.views import split
from xtrain.tensor import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn elements i and i + size / 2 of each head of x (B, T, heads, size), as a 2D point.

    The angles are (T, size / 2), or (B, T, size / 2) if the sequences' positions differ.
    """
    if x.shape[3] % 2:
        raise ValueError(f"rotary positions need heads of an even size, not {x.shape[3]}")
    a, b = split(x, [x.shape[3] // 2] * 2, 3)
    cos, sin = cos[..., None, :], sin[..., None, :]  # every head turns alike
    return cat([a * cos - b * sin, b * cos + a * sin], 3).to(x.dtype)
