"""The models of `architectures.py` in plain PyTorch, with the same names for their parameters."""

import torch
import torch.nn.functional as F
from torch import nn

from experiments import peer
from experiments.architectures import angles


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rms_norm(width):
    return nn.RMSNorm(width, 1e-5)


def attend(q, k, v):
    """Each is (B, T, its heads, size), and the result (B, T, C)."""
    q, k, v = (x.transpose(1, 2).type_as(v) for x in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)
    return y.transpose(1, 2).flatten(2)


class Model(nn.Module):
    """A subclass makes the layers and writes `logits`. The loss is inside, to be compiled too."""

    def __init__(self, config, vocab, block, norm):
        super().__init__()
        self.vocab, self.norm = vocab or config.vocab_size, norm(config.width)
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(block(config) for _ in range(config.layers))
        turns = torch.tensor(angles(config))[:, None]  # (context, 1, size / 2)
        self.register_buffer("cos", turns.cos().float(), persistent=False)
        self.register_buffer("sin", turns.sin().float(), persistent=False)

    def through_blocks(self, x):
        for block in self.blocks:
            x = block(x, self.cos[: x.shape[1]], self.sin[: x.shape[1]])
        return self.norm(x)

    def forward(self, ids, targets):
        logits = self.logits(ids).flatten(0, 1)[:, : self.vocab]
        return F.cross_entropy(logits, targets.flatten(), ignore_index=-1)


class SpeedrunBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads, width, size = config.heads, config.width, config.width // config.heads
        self.attention_norm, self.mlp_norm = rms_norm(width), rms_norm(width)
        self.q_norm, self.k_norm = rms_norm(size), rms_norm(size)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, config.hidden), linear(config.hidden, width)

    def forward(self, x, cos, sin):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3 * self.heads, -1)).chunk(3, 2)
        q, k = peer.rotate(self.q_norm(q), cos, sin), peer.rotate(self.k_norm(k), cos, sin)
        x = x + self.out(attend(q, k, v))
        return x + self.down(F.relu(self.up(self.mlp_norm(x))) ** 2)


class Speedrun(Model):
    def __init__(self, config, vocab=0):
        super().__init__(config, vocab, SpeedrunBlock, rms_norm)
        self.head = linear(config.width, config.vocab_size)

    def logits(self, ids):
        return 15 * torch.tanh(self.head(self.through_blocks(self.embedding(ids))) / 15)


class GatedMLP(nn.Module):
    def __init__(self, config, activation):
        super().__init__()
        self.gate, self.up = (linear(config.width, config.hidden) for _ in range(2))
        self.down, self.activation = linear(config.hidden, config.width), activation

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    def __init__(self, config, norm, by_head):
        super().__init__()
        self.size, self.by_head, width = config.width // config.heads, by_head, config.width
        kv_width = (config.kv_heads or config.heads) * self.size
        self.q, self.k, self.v = (linear(width, n) for n in (width, kv_width, kv_width))
        self.q_norm, self.k_norm = (norm(self.size if by_head else n) for n in (width, kv_width))
        self.out = linear(width, width)

    def forward(self, x, cos, sin):
        q, k, v = self.q(x), self.k(x), self.v(x)
        if not self.by_head:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (y.unflatten(-1, (-1, self.size)) for y in (q, k, v))
        if self.by_head:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.out(attend(peer.rotate(q, cos, sin), peer.rotate(k, cos, sin), v))


class GemmaNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return x * ((x * x).mean(-1, keepdim=True) + 1e-6) ** -0.5 * (1 + self.weight)


class GemmaBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attention = Attention(config, GemmaNorm, by_head=True)
        self.mlp = GatedMLP(config, lambda x: F.gelu(x, approximate="tanh"))
        self.norms = nn.ModuleList(GemmaNorm(config.width) for _ in range(4))

    def forward(self, x, cos, sin):
        x = x + self.norms[1](self.attention(self.norms[0](x), cos, sin))
        return x + self.norms[3](self.mlp(self.norms[2](x)))


class Gemma3(Model):
    def __init__(self, config, vocab=0):
        super().__init__(config, vocab, GemmaBlock, GemmaNorm)

    def logits(self, ids):
        x = self.embedding(ids)
        return F.linear(self.through_blocks(x * x.shape[-1] ** 0.5), self.embedding.weight)


class OlmoBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attention = Attention(config, rms_norm, by_head=False)
        self.mlp = GatedMLP(config, F.silu)
        self.attention_norm, self.mlp_norm = rms_norm(config.width), rms_norm(config.width)

    def forward(self, x, cos, sin):
        x = x + self.attention_norm(self.attention(x, cos, sin))
        return x + self.mlp_norm(self.mlp(x))


class Olmo2(Model):
    def __init__(self, config, vocab=0):
        super().__init__(config, vocab, OlmoBlock, rms_norm)
        self.head = linear(config.width, config.vocab_size)

    def logits(self, ids):
        return self.head(self.through_blocks(self.embedding(ids)))


class LatentAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads, self.size, width = config.heads, config.width // config.heads, config.width
        self.parts = [width // 3, self.size // 2]
        self.q = linear(width, self.heads * (self.size + self.size // 2))
        self.down, self.norm = linear(width, sum(self.parts)), rms_norm(width // 3)
        self.up, self.out = linear(width // 3, 2 * width), linear(width, width)

    def forward(self, x, cos, sin):
        cos, sin = cos[..., ::2], sin[..., ::2]
        q, q_turned = self.q(x).unflatten(-1, (self.heads, -1)).split(self.size, -1)
        latent, k_turned = self.down(x).split(self.parts, -1)
        k, v = self.up(self.norm(latent)).unflatten(-1, (self.heads, -1)).chunk(2, -1)
        q = torch.cat([q, peer.rotate(q_turned, cos, sin)], -1)
        k_turned = peer.rotate(k_turned[:, :, None], cos, sin).expand(-1, -1, self.heads, -1)
        return self.out(attend(q, torch.cat([k, k_turned], -1), v))


class LatentBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attention, self.mlp = LatentAttention(config), GatedMLP(config, F.silu)
        self.attention_norm, self.mlp_norm = rms_norm(config.width), rms_norm(config.width)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Latent(Model):
    def __init__(self, config, vocab=0):
        super().__init__(config, vocab, LatentBlock, rms_norm)
        self.head = linear(config.width, config.vocab_size)

    def logits(self, ids):
        return self.head(self.through_blocks(self.embedding(ids)))
