"""What the families share: attention, the block, and the way from embeddings to logits.

In the shapes, B counts sequences, T positions, C the model's width and V its vocabulary.
"""

import math
from collections.abc import Callable

from xtrain import nn, ops
from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.models.cache import KVCache
from xtrain.tensor import Tensor

Angles = tuple[Tensor, Tensor] | None  # the cosines and sines of rotary positions


def residual_std(config: ModelConfig) -> float:
    """Every block adds two branches to the stream; start them smaller, so that it does not grow."""
    return 0.02 / math.sqrt(2 * config.layers)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.heads, self.size = config.heads, config.width // config.heads
        all_heads = config.heads + 2 * (config.kv_heads or config.heads)
        self.qkv = nn.Linear(config.width, all_heads * self.size, config.bias)
        self.out = nn.Linear(config.width, config.width, config.bias, residual_std(config))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, angles: Angles, cache: KVCache | None) -> Tensor:
        B, T, C = x.shape
        qkv = self.qkv(x).reshape(B, T, -1, self.size)  # (B, T, heads + 2 * kv_heads, size)
        if angles:
            qkv = ops.rope(qkv, self.heads, *angles)
        if cache:
            y = cache.attend(self, qkv, self.heads)
        else:
            y = ops.attention(qkv, self.heads, self.dropout.rate)  # (B, T, heads, size)
        return self.out(y.reshape(B, T, C))


class Block(nn.Module):
    """x += attention(norm(x)), then x += mlp(norm(x)).

    Each addition is left to the norm that follows it, so that one kernel can do both. A block
    therefore receives the branch that the block before it has not yet added, and passes on its own.
    """

    def __init__(
        self, config: ModelConfig, norm: Callable[[], nn.LayerNorm], mlp: nn.Module
    ) -> None:
        self.attention_norm, self.attention = norm(), Attention(config)
        self.mlp_norm, self.mlp = norm(), mlp
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, branch: Tensor | None, angles: Angles, cache: KVCache | None
    ) -> tuple[Tensor, Tensor]:
        x, normed = self.attention_norm.after_adding(x, branch, self.dropout.rate)
        branch = self.attention(normed, angles, cache)
        x, normed = self.mlp_norm.after_adding(x, branch, self.dropout.rate)
        return x, self.mlp(normed)


class Transformer(nn.Module):
    """A family supplies the norm, the MLP, and in `embed`, how positions come in."""

    def __init__(
        self, config: ModelConfig, norm: Callable[[], nn.LayerNorm], mlp: Callable[[], nn.Module]
    ) -> None:
        if not config.vocab_size:
            raise XtrainError("model.vocab_size must be set to build a model without a tokenizer")
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = [Block(config, norm, mlp()) for _ in range(config.layers)]
        self.final_norm = norm()
        self.head = None if config.tied else nn.Linear(config.width, config.vocab_size, bias=False)

    def embed(self, ids: Tensor, positions: Tensor | slice) -> tuple[Tensor, Angles]:
        raise NotImplementedError

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.token_embedding).weight

    def forward(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """With a cache, `ids` continue what it holds, and only the last logits return."""
        x = self.features(ids, cache)
        return ops.linear(x[:, -1:] if cache else x, self.head_weight)  # (B, T, V)

    def features(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        if ids.ndim != 2 or ids.shape[1] > self.config.longest:
            raise ValueError(
                f"ids have shape {ids.shape}, not (B, T) with T up to {self.config.longest}"
            )
        x, angles = self.embed(ids, cache.positions if cache else slice(ids.shape[1]))
        x, branch = self.dropout(x), None  # (B, T, C)
        for block in self.blocks:
            x, branch = block(x, branch, angles, cache)
        return self.final_norm.after_adding(x, branch, self.dropout.rate)[1]
