"""What the families share: attention, the block, and the way from embeddings to logits.

In the shapes, B counts sequences, T positions, C the model's width and V its vocabulary.
"""

import math
from collections.abc import Callable

import numpy as np

from xtrain import forward_pass, nn, ops
from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.models.cache import KVCache
from xtrain.tensor import Tensor, tensor

Angles = tuple[Tensor, Tensor] | None  # the cosines and sines of rotary positions
Factory = Callable[[], nn.Module]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": ops.gelu,
    "silu": ops.silu,
    "relu": ops.relu,
    "relu2": lambda x: ops.relu(x) ** 2,
}


def residual_std(config: ModelConfig) -> float:
    """Every block adds two branches to the stream; start them smaller, so that it does not grow."""
    return 0.02 / math.sqrt(2 * config.layers)


def require_vocabulary(config: ModelConfig) -> None:
    if not config.vocab_size:
        raise XtrainError("model.vocab_size must be set to build a model without a tokenizer")


def positions_of(ids: Tensor, cache: KVCache | None, all_positions: Tensor) -> Tensor:
    """Where each of the tokens stands in its text: (T,), or (B, T) if the sequences differ."""
    longest = all_positions.shape[0]
    if ids.ndim != 2 or ids.shape[1] > longest:
        raise ValueError(f"ids have shape {ids.shape}, not (B, T) with T up to {longest}")
    positions = forward_pass.current().positions  # None, unless sequences are packed
    if positions is None:
        positions = cache.positions if cache else all_positions[: ids.shape[1]]
    return positions


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.heads, self.kv_heads = config.heads, config.kv_heads or config.heads
        self.size, self.window, self.dropout = config.head_width, config.window, config.dropout
        qkv_bias = config.bias if config.qkv_bias == "auto" else config.qkv_bias
        inner = self.heads * self.size  # the width, unless `head_size` is set
        self.qkv = nn.Linear(config.width, inner + 2 * self.kv_heads * self.size, qkv_bias)
        self.q_norm = nn.RMSNorm(self.size, config.norm_eps) if config.qk_norm else None
        self.k_norm = nn.RMSNorm(self.size, config.norm_eps) if config.qk_norm else None
        self.out = nn.Linear(inner, config.width, config.bias, residual_std(config))

    def forward(self, x: Tensor, angles: Angles, cache: KVCache | None) -> Tensor:
        B, T, _ = x.shape
        qkv = self.qkv(x).reshape(B, T, -1, self.size)
        q, k, v = ops.split(qkv, [self.heads, self.kv_heads, self.kv_heads], 2)
        # q is (B, T, heads, size), and k and v are (B, T, kv_heads, size). Training GPT-2 takes
        # none of the next three branches: QK-norm, rotary positions, and sampling's KV cache.
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if angles:
            q, k = ops.rotate(q, *angles), ops.rotate(k, *angles)
        if cache:
            k, v = cache.extend(self, k, v)
        p = self.dropout if self.training else 0.0
        at = cache.positions if cache else None
        documents = forward_pass.current().documents  # None, unless sequences are packed
        y = ops.attention(q, k, v, p, window=self.window, positions=at, documents=documents)
        return self.out(y.reshape(B, T, -1))  # from (B, T, heads, size)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, norm: Factory, mlp: nn.Module) -> None:
        self.attention_norm, self.attention = norm(), Attention(config)
        self.mlp_norm, self.mlp = norm(), mlp
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, angles: Angles, cache: KVCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), angles, cache))
        x = x + self.dropout(self.mlp(self.mlp_norm(x)))
        return x


class Transformer(nn.Module):
    """A family supplies the norm, the MLP, and in `embed`, how positions come in."""

    def __init__(self, config: ModelConfig, norm: Factory, mlp: Factory) -> None:
        require_vocabulary(config)
        self.config = config
        self.positions = tensor(np.arange(config.longest))  # usually, that is `config.context`
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = [Block(config, norm, mlp()) for _ in range(config.layers)]
        for block in self.blocks[: config.full_layers]:  # these have no sliding window
            block.attention.window = 0
        self.final_norm = norm()
        # A tied head has no weights of its own: it uses the table of token embeddings.
        self.head = None if config.tied else nn.Linear(config.width, config.vocab_size, bias=False)

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Angles]:
        raise NotImplementedError

    def forward(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """Logits (B, T, V). With a KV cache, `ids` are the new tokens, and the result (B, 1, V)."""
        positions = positions_of(ids, cache, self.positions)
        x, angles = self.embed(ids, positions)
        x = self.dropout(x)  # (B, T, C)
        for block in self.blocks:
            x = block(x, angles, cache)
        x = self.final_norm(x[:, -1:] if cache else x)
        logits = self.head(x) if self.head else ops.linear(x, self.token_embedding.weight)
        cap = self.config.softcap  # if set, it squashes the logits into (-cap, cap)
        return cap * ops.tanh(logits / cap) if cap else logits
