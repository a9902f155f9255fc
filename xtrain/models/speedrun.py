"""The model of the GPT-2 speedruns: modded-nanogpt's, as nanochat and autoresearch simplified it.

Unlike in Llama, the norms have no weights, and the tokens reach every depth directly: each block
mixes their embeddings into the stream again, and every second one adds others to its values.
"""

import math

import numpy as np
from msgspec.structs import replace

from xtrain import forward_pass, nn, ops
from xtrain.backend.types import ceil_div, float16
from xtrain.config import ModelConfig
from xtrain.models.cache import KVCache
from xtrain.models.gpt2 import hidden_width
from xtrain.models.llama import rotary_tables
from xtrain.models.transformer import ACTIVATIONS, positions_of, require_vocabulary
from xtrain.nn.initial import uniform
from xtrain.tensor import Tensor, tensor

Angles = tuple[Tensor, Tensor]  # the cosines and sines of rotary positions
GATE_INPUTS = 32  # a gate reads only the first so many elements of the stream
SOFTCAP = 15.0


def with_window(config: ModelConfig) -> ModelConfig:
    """The window is half the context. It is written down, so that it stays if the context grows."""
    return replace(config, window=config.window or ceil_div(config.context, 2))


def layers_with_value_embeddings(config: ModelConfig) -> range:
    """Every second one, counting back from the last."""
    return range(config.layers - 1, -1, -2)


def fill_uniformly(layer: nn.Linear | nn.Embedding, width: int) -> None:
    """Uniform weights with a std of 1 / √width, which keeps the size of a normalised input."""
    bound = math.sqrt(3 / width)
    layer.weight.assign(uniform(layer.weight.shape, -bound, bound))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        self.heads, self.kv_heads = config.heads, config.kv_heads or config.heads
        self.size, self.dropout = config.head_width, config.dropout
        is_full = layer % 4 == 3 or layer == config.layers - 1
        self.window = 0 if is_full else config.window
        self.norm = nn.RMSNorm(self.size, config.norm_eps, elementwise_affine=False)
        inner, kv_inner = self.heads * self.size, self.kv_heads * self.size
        self.value_embedding: nn.Embedding | None = None
        with nn.blank_weights():  # `out` and `gate` start as zeros
            self.qkv = nn.Linear(config.width, inner + 2 * kv_inner, bias=False)
            self.out = nn.Linear(inner, config.width, bias=False)
            if layer in layers_with_value_embeddings(config):
                self.value_embedding = nn.Embedding(config.vocab_size, kv_inner)
                self.gate = nn.Linear(min(GATE_INPUTS, config.width), self.kv_heads, bias=False)
        fill_uniformly(self.qkv, config.width)
        if self.value_embedding:
            fill_uniformly(self.value_embedding, config.width)

    def forward(self, x: Tensor, ids: Tensor, angles: Angles, cache: KVCache | None) -> Tensor:
        B, T, _ = x.shape
        qkv = self.qkv(x).reshape(B, T, -1, self.size)
        q, k, v = ops.split(qkv, [self.heads, self.kv_heads, self.kv_heads], 2)
        q, k = ops.rotate(self.norm(q), *angles), ops.rotate(self.norm(k), *angles)
        if self.value_embedding:
            gate = 2 * ops.sigmoid(self.gate(x[..., :GATE_INPUTS]))  # (B, T, kv_heads), at first 1
            embedded = self.value_embedding(ids).to(v.dtype)
            v = v + gate[..., None] * embedded.reshape(v.shape)  # (B, T, kv_heads, size)
        if cache:
            k, v = cache.extend(self, k, v)
        p = self.dropout if self.training else 0.0
        at = cache.positions if cache else None
        documents = forward_pass.current().documents  # None, unless sequences are packed
        y = ops.attention(q, k, v, p, window=self.window, positions=at, documents=documents)
        return self.out(y.reshape(B, T, -1))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        with nn.blank_weights():  # `down` starts as zeros
            self.up = nn.Linear(config.width, hidden_width(config), bias=False)
            self.down = nn.Linear(hidden_width(config), config.width, bias=False)
        fill_uniformly(self.up, config.width)
        self.activation = "relu2" if config.activation == "auto" else config.activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        self.a, self.b = nn.Parameter(1.0), nn.Parameter(0.1)
        self.norm = nn.RMSNorm(config.width, config.norm_eps, elementwise_affine=False)
        self.attention, self.mlp = Attention(config, layer), MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, x0: Tensor, ids: Tensor, angles: Angles, cache: KVCache | None
    ) -> Tensor:
        x = self.a * x + self.b * x0  # a scalar does not widen x's type
        x = x + self.dropout(self.attention(self.norm(x), ids, angles, cache))
        x = x + self.dropout(self.mlp(self.norm(x)))
        return x


class Speedrun(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        require_vocabulary(config)
        self.config = config = with_window(config)
        self.positions = tensor(np.arange(config.longest))
        self.cos, self.sin = rotary_tables(config)
        self.token_embedding = nn.Embedding(config.vocab_size, config.width, std=1.0)
        self.norm = nn.RMSNorm(config.width, config.norm_eps, elementwise_affine=False)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = [Block(config, layer) for layer in range(config.layers)]
        self.head = nn.Linear(config.width, config.vocab_size, bias=False, std=0.001)

    def forward(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """Logits (B, T, V). With a KV cache, `ids` are the new tokens, and the result (B, 1, V)."""
        positions = positions_of(ids, cache, self.positions)
        angles = ops.embedding(positions, self.cos), ops.embedding(positions, self.sin)
        # In mixed precision a norm gives 16 bits, and so the residual stream has 16 bits too.
        x = x0 = self.dropout(self.norm(self.token_embedding(ids)))  # (B, T, C)
        if x.dtype == float16:  # unlike bf16, it has too little range for a sum of many branches
            x = x.float()
        for block in self.blocks:
            x = block(x, x0, ids, angles, cache)
        logits = self.head(self.norm(x[:, -1:] if cache else x))
        cap = self.config.softcap or SOFTCAP
        return cap * ops.tanh(logits / cap)
