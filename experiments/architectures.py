"""Four models that xtrain does not ship, written from basic ops as a user would write them.

The benchmark races each against its double in `peer_architectures.py`. Give one to a trainer as
`Trainer(config, model=Gemma3)`. Each is built from `config.model`'s sizes.
"""

import numpy as np

from xtrain import nn, ops, tensor


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def angles(config):
    """(context, size / 2): how far each pair of a head's elements turns at each position."""
    size = config.width // config.heads
    return np.outer(np.arange(config.context), 10000.0 ** -(np.arange(0, size, 2) / size))


# ---- The block of the GPT-2 speedruns: QK-norm, ReLU squared, and a soft cap on the logits ----


class SpeedrunBlock(nn.Module):
    def __init__(self, config):
        self.heads, width, size = config.heads, config.width, config.width // config.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q_norm, self.k_norm = nn.RMSNorm(size), nn.RMSNorm(size)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, config.hidden), linear(config.hidden, width)

    def forward(self, x, cos, sin):
        B, T, C = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape(B, T, 3 * self.heads, -1)
        q, k, v = ops.split(qkv, [self.heads] * 3, 2)
        q, k = ops.rotate(self.q_norm(q), cos, sin), ops.rotate(self.k_norm(k), cos, sin)
        x = x + self.out(ops.attention(q, k, v).reshape(B, T, C))
        return x + self.down(ops.relu(self.up(self.mlp_norm(x))) ** 2)


class Speedrun(nn.Module):
    def __init__(self, config):
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.blocks = [SpeedrunBlock(config) for _ in range(config.layers)]
        self.norm, self.head = nn.RMSNorm(config.width), linear(config.width, config.vocab_size)
        self.cos, self.sin = tensor(np.cos(angles(config))), tensor(np.sin(angles(config)))

    def forward(self, ids):
        x, T = self.embedding(ids), ids.shape[1]
        for block in self.blocks:
            x = block(x, self.cos[:T], self.sin[:T])
        return 15 * ops.tanh(self.head(self.norm(x)) / 15)


# ---- What the next two share. They spell out their rotation and their gate. ----


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + ops.cat([-x[..., half:], x[..., :half]], -1) * sin


class GatedMLP(nn.Module):
    def __init__(self, config, activation):
        self.gate, self.up = (linear(config.width, config.hidden) for _ in range(2))
        self.down, self.activation = linear(config.hidden, config.width), activation

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    """`norm(width)` makes a norm: for each head if `by_head`, and else across all of them."""

    def __init__(self, config, norm, by_head):
        self.size, self.by_head, width = config.width // config.heads, by_head, config.width
        kv_width = (config.kv_heads or config.heads) * self.size
        self.q, self.k, self.v = (linear(width, n) for n in (width, kv_width, kv_width))
        self.q_norm, self.k_norm = (norm(self.size if by_head else n) for n in (width, kv_width))
        self.out = linear(width, width)

    def forward(self, x, cos, sin):
        B, T, C = x.shape
        q, k, v = self.q(x), self.k(x), self.v(x)
        if not self.by_head:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (y.reshape(B, T, -1, self.size) for y in (q, k, v))
        if self.by_head:
            q, k = self.q_norm(q), self.k_norm(k)
        y = ops.attention(rotate(q, cos, sin), rotate(k, cos, sin), v)
        return self.out(y.reshape(B, T, C))


def rotary_tables(config):
    both_halves = np.tile(angles(config), 2)[:, None]  # (context, 1, size)
    return tensor(np.cos(both_halves)), tensor(np.sin(both_halves))


# ---- Gemma 3 (Gemma Team, 2025): a norm before each branch and one after it, and GeGLU ----


class GemmaNorm(nn.Module):
    def __init__(self, width):
        self.weight = nn.Parameter(np.zeros(width))

    def forward(self, x):
        return x * ((x * x).mean(-1, keepdim=True) + 1e-6) ** -0.5 * (1 + self.weight)


class GemmaBlock(nn.Module):
    def __init__(self, config):
        self.attention = Attention(config, GemmaNorm, by_head=True)
        self.mlp = GatedMLP(config, ops.gelu)
        self.norms = [GemmaNorm(config.width) for _ in range(4)]

    def forward(self, x, cos, sin):
        x = x + self.norms[1](self.attention(self.norms[0](x), cos, sin))
        return x + self.norms[3](self.mlp(self.norms[2](x)))


class Gemma3(nn.Module):
    """Its sliding window is 1,024 tokens, so at that context every layer sees the whole text."""

    def __init__(self, config):
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.blocks = [GemmaBlock(config) for _ in range(config.layers)]
        self.norm, (self.cos, self.sin) = GemmaNorm(config.width), rotary_tables(config)

    def forward(self, ids):
        x, T = self.embedding(ids), ids.shape[1]
        x = x * x.shape[-1] ** 0.5
        for block in self.blocks:
            x = block(x, self.cos[:T], self.sin[:T])
        return ops.linear(self.norm(x), self.embedding.weight)


# ---- OLMo 2 (Team OLMo, 2024): norms only after the branches, and QK-norm across the heads ----


class OlmoBlock(nn.Module):
    def __init__(self, config):
        self.attention = Attention(config, nn.RMSNorm, by_head=False)
        self.mlp = GatedMLP(config, lambda x: x * ops.sigmoid(x))
        self.attention_norm, self.mlp_norm = nn.RMSNorm(config.width), nn.RMSNorm(config.width)

    def forward(self, x, cos, sin):
        x = x + self.attention_norm(self.attention(x, cos, sin))
        return x + self.mlp_norm(self.mlp(x))


class Olmo2(nn.Module):
    def __init__(self, config):
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.blocks = [OlmoBlock(config) for _ in range(config.layers)]
        self.norm, self.head = nn.RMSNorm(config.width), linear(config.width, config.vocab_size)
        self.cos, self.sin = rotary_tables(config)

    def forward(self, ids):
        x, T = self.embedding(ids), ids.shape[1]
        for block in self.blocks:
            x = block(x, self.cos[:T], self.sin[:T])
        return self.head(self.norm(x))


# ---- Multi-head latent attention (DeepSeek-AI, 2024): keys and values from one short vector ----


class LatentAttention(nn.Module):
    """Queries and keys have a further half that is rotated. All heads share that of the keys."""

    def __init__(self, config):
        self.heads, self.size, width = config.heads, config.width // config.heads, config.width
        self.parts = [width // 3, self.size // 2]  # the latent vector, and the rotated key
        self.q = linear(width, self.heads * (self.size + self.size // 2))
        self.down, self.norm = linear(width, sum(self.parts)), nn.RMSNorm(width // 3)
        self.up, self.out = linear(width // 3, 2 * width), linear(width, width)

    def forward(self, x, cos, sin):
        B, T, C = x.shape
        q, q_turned = ops.split(self.q(x).reshape(B, T, self.heads, -1), self.size, -1)
        latent, k_turned = ops.split(self.down(x), self.parts, -1)
        k, v = self.up(self.norm(latent)).reshape(B, T, self.heads, -1).chunk(2, -1)
        q = ops.cat([q, ops.rotate(q_turned, cos, sin)], -1)
        k_turned = ops.rotate(k_turned[:, :, None], cos, sin).expand(B, T, self.heads, -1)
        return self.out(ops.attention(q, ops.cat([k, k_turned], -1), v).reshape(B, T, C))


class LatentBlock(nn.Module):
    def __init__(self, config):
        self.attention, self.mlp = LatentAttention(config), GatedMLP(config, ops.silu)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(config.width), nn.RMSNorm(config.width)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Latent(nn.Module):
    def __init__(self, config):
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.blocks = [LatentBlock(config) for _ in range(config.layers)]
        self.norm, self.head = nn.RMSNorm(config.width), linear(config.width, config.vocab_size)
        turns = angles(config)[:, ::2]  # those of a head half as wide
        self.cos, self.sin = tensor(np.cos(turns)), tensor(np.sin(turns))

    def forward(self, ids):
        x, T = self.embedding(ids), ids.shape[1]
        for block in self.blocks:
            x = block(x, self.cos[:T], self.sin[:T])
        return self.head(self.norm(x))
