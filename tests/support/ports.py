"""Five models in PyTorch's usual style. With the three imports of xtrain changed, this is PyTorch.

Each is built from a vocabulary size, and maps ids (B, T) to logits (B, T, V), for T up to 64.
"""

import math

import xtrain as torch
import xtrain.nn.functional as F
from xtrain import nn

WIDTH, HEADS, CONTEXT = 16, 2, 64


class RMSNorm(nn.Module):
    def __init__(self, dim, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x):
        dtype = x.dtype
        x = x.to(torch.float32)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * x.to(dtype)


class LanguageModel(nn.Module):
    """Residual blocks around a layer that mixes positions."""

    def __init__(self, vocab_size, mixer, layers=1):
        super().__init__()
        self.embed = nn.Embedding(num_embeddings=vocab_size, embedding_dim=WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(RMSNorm(WIDTH), mixer(WIDTH, HEADS)) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(WIDTH, 1e-6)
        self.head = nn.Linear(in_features=WIDTH, out_features=vocab_size, bias=False)
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, mean=0.0, std=0.5)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(self.norm(x))


# ---- Multi-head latent attention, from DeepSeek-V2 ----


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


class MLA(nn.Module):
    def __init__(self, dim, heads, rank=8, nope_dim=4, rope_dim=4, value_dim=6):
        super().__init__()
        self.heads, self.rank = heads, rank
        self.nope_dim, self.rope_dim, self.value_dim = nope_dim, rope_dim, value_dim
        self.q_down, self.q_norm = nn.Linear(dim, rank, bias=False), RMSNorm(rank)
        self.q_up = nn.Linear(rank, heads * (nope_dim + rope_dim), bias=False)
        self.kv_down, self.kv_norm = nn.Linear(dim, rank + rope_dim, bias=False), RMSNorm(rank)
        self.kv_up = nn.Linear(rank, heads * (nope_dim + value_dim), bias=False)
        self.out = nn.Linear(heads * value_dim, dim, bias=False)
        inv_freq = 1.0 / (10000 ** (torch.arange(0, rope_dim, 2).float() / rope_dim))
        self.register_buffer("inv_freq", inv_freq, persistent=False)

    def forward(self, x):
        B, T, _ = x.size()
        q = self.q_up(self.q_norm(self.q_down(x))).view(B, T, self.heads, -1).transpose(1, 2)
        q_nope, q_rope = torch.split(q, [self.nope_dim, self.rope_dim], dim=-1)
        latent, k_rope = self.kv_down(x).split([self.rank, self.rope_dim], dim=-1)
        kv = self.kv_up(self.kv_norm(latent)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k_nope, v = kv.split([self.nope_dim, self.value_dim], dim=-1)

        freqs = torch.outer(torch.arange(T, device=x.device, dtype=torch.float32), self.inv_freq)
        angles = freqs.repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        k_rope = k_rope.unsqueeze(1)
        q_rope = q_rope * cos + rotate_half(q_rope) * sin
        k_rope = k_rope * cos + rotate_half(k_rope) * sin

        q = torch.cat([q_nope, q_rope], dim=-1)
        k = k_nope.new_empty(B, self.heads, T, self.nope_dim + self.rope_dim)
        k[..., : self.nope_dim] = k_nope
        k[..., self.nope_dim :] = k_rope
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=q.size(-1) ** -0.5)
        return self.out(y.transpose(1, 2).contiguous().view(B, T, -1))


class LatentAttention(LanguageModel):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, MLA)


# ---- A gated, causal, depthwise convolution ----


class GatedConv(nn.Module):
    def __init__(self, dim, heads, kernel_size=3):
        super().__init__()
        self.in_proj = nn.Linear(dim, 3 * dim)
        self.conv = nn.Conv1d(dim, dim, kernel_size, groups=dim, padding=kernel_size - 1)
        self.dilated = nn.Parameter(torch.randn(dim, 1, 2) / math.sqrt(2))
        self.out_proj = nn.Sequential(nn.GELU(), nn.Dropout(0.0), nn.Linear(dim, dim))

    def forward(self, x):
        b, c, h = self.in_proj(x).transpose(-1, -2).chunk(3, dim=-2)
        h = F.silu(self.conv(b * h)[..., : x.size(1)])
        h = F.conv1d(F.pad(h, (2, 0)), self.dilated, dilation=2, groups=h.size(1))
        return self.out_proj((c * h).mT)


class CausalConvolution(LanguageModel):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, GatedConv)


# ---- Gated DeltaNet: a linear attention with a decaying state, corrected by the delta rule ----


def chunked_delta_rule(q, k, v, g, beta, size):
    """q, k and v are (B, H, T, D). The log of the decay, g, and the step, beta, are (B, H, T)."""
    B, H, T, D = q.shape
    extra = -T % size
    q, k, v = (F.pad(x, (0, 0, 0, extra)).view(B, H, -1, size, D) for x in (q, k, v))
    g, beta = (F.pad(x, (0, extra)).view(B, H, -1, size) for x in (g, beta))
    g = g.cumsum(dim=-1)
    upper = torch.triu(torch.ones(size, size, dtype=torch.bool, device=q.device))
    decay = (g.unsqueeze(-1) - g.unsqueeze(-2)).tril().exp().tril()
    k_beta = k * beta[..., None]

    # The inverse of a triangular matrix, by forward substitution.
    inverse = -(k_beta @ k.mT * decay).masked_fill(upper, 0)
    for i in range(1, size):
        row, above = inverse[..., i, :i].clone(), inverse[..., :i, :i].clone()
        inverse[..., i, :i] = row + (row.unsqueeze(-1) * above).sum(-2)
    inverse += torch.eye(size, dtype=inverse.dtype, device=inverse.device)
    u, w = inverse @ (v * beta[..., None]), inverse @ (k_beta * g.exp()[..., None])

    state, out = q.new_zeros(B, H, D, D), torch.zeros_like(v)
    for n in range(q.size(2)):
        q_n, k_n, g_n = q[:, :, n], k[:, :, n], g[:, :, n]
        scores = (q_n @ k_n.transpose(-1, -2) * decay[:, :, n]).masked_fill_(upper.triu(1), 0)
        new_values = u[:, :, n] - w[:, :, n] @ state
        out[:, :, n] = (q_n * g_n[..., None].exp()) @ state + scores @ new_values
        remaining = (g_n[..., -1:] - g_n).exp()
        state = state * g_n[..., -1, None, None].exp()
        state += torch.einsum("bhtk,bht,bhtv->bhkv", k_n, remaining, new_values)
    return out.flatten(2, 3)[:, :, :T]


class DeltaLayer(nn.Module):
    def __init__(self, dim, heads, chunk_size=3):
        super().__init__()
        self.heads, self.chunk_size = heads, chunk_size
        self.qkv, self.gate = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.conv = nn.Conv1d(3 * dim, 3 * dim, 2, groups=3 * dim, bias=False)
        self.rates = nn.Linear(dim, 2 * heads, bias=False)
        self.A_log = nn.Parameter(torch.log(torch.empty(heads).uniform_(0.1, 1)))
        self.dt_bias = nn.Parameter(torch.full((heads,), -1.0))
        self.norm, self.out = nn.RMSNorm(dim // heads, eps=1e-6), nn.Linear(dim, dim, bias=False)

    def forward(self, x):
        mixed = F.silu(self.conv(F.pad(self.qkv(x).transpose(1, 2), (1, 0))))
        q, k, v = mixed.unflatten(1, (3, self.heads, -1)).transpose(-1, -2).unbind(1)
        q, k = F.normalize(q, dim=-1), F.normalize(k, p=2, dim=-1)
        a, b = self.rates(x).split(self.heads, dim=-1)
        g = -self.A_log.exp() * F.softplus(a.float() + self.dt_bias)
        y = chunked_delta_rule(q, k, v, g.mT, b.sigmoid().mT, self.chunk_size).transpose(1, 2)
        y = self.norm(y) * F.silu(self.gate(x).view_as(y))
        return self.out(y.reshape(x.shape))


class GatedDeltaNet(LanguageModel):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, DeltaLayer)


# ---- An embedding of each pair of tokens, hashed into a small table ----


class BigramHash(nn.Module):
    def __init__(self, vocab_size, dim, buckets=97):
        super().__init__()
        self.buckets = buckets
        self.tokens = nn.Embedding(vocab_size, dim)
        self.pairs = nn.Embedding(buckets, dim, buckets - 1)
        self.register_buffer("multipliers", torch.tensor([2654435761, 0x9E3779B97F4A7C1]))
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, ids):
        ids = ids.long()
        hashed = torch.empty_like(ids)
        hashed[:, 0] = self.buckets - 1
        mixed = torch.bitwise_xor(ids[:, 1:] * self.multipliers[0], ids[:, :-1] * 36313)
        mixed *= self.multipliers[1]
        hashed[:, 1:] = (mixed ^ (mixed >> 29)) % (self.buckets - 1)
        return self.tokens(ids) + self.scale * self.pairs(hashed)


class MaskedAttention(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.register_buffer("mask", torch.tril(torch.ones(CONTEXT, CONTEXT)))

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = self.qkv(x).reshape(B, T, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = torch.einsum("bhid,bhjd->bhij", q, k) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.mask[:T, :T] == 0, torch.finfo(scores.dtype).min)
        weights = F.softmax(scores, dim=-1, dtype=torch.float32).type_as(q)
        weights = F.dropout(weights, p=0.0, training=self.training)
        return self.out(torch.matmul(weights, v).transpose(1, 2).reshape(B, T, C))


class HashedBigrams(LanguageModel):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, MaskedAttention)
        self.embed = BigramHash(vocab_size, WIDTH)
        self.head.weight = self.embed.tokens.weight


# ---- A GPT like nanochat's: norms without weights, shared keys, a window, and capped logits ----


def norm(x):
    return F.rms_norm(x, (x.size(-1),))


def apply_rotary(x, cos, sin):
    half = x.shape[3] // 2
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * cos + b * sin, b * cos - a * sin], 3)


class Block(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window, self.head_dim = window, WIDTH // HEADS
        self.c_q = nn.Linear(WIDTH, WIDTH, bias=False)
        self.c_kv = nn.Linear(WIDTH, 2 * self.head_dim, bias=False)
        self.value_gate = nn.Linear(4, 1, bias=False)
        self.c_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def attend(self, x, value_embedding, cos, sin):
        B, T, C = x.size()
        q = self.c_q(x).view(B, T, HEADS, self.head_dim)
        k, v = self.c_kv(x).view(B, T, 1, -1).split(self.head_dim, dim=3)
        if value_embedding is not None:
            gate = 2 * torch.sigmoid(self.value_gate(x[..., :4]))
            v = v + gate.unsqueeze(-1) * value_embedding.view_as(v)
        q, k = norm(apply_rotary(q, cos, sin)), norm(apply_rotary(k, cos, sin))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        mask = None
        if self.window:
            places = torch.arange(T, device=x.device)
            distance = places[:, None] - places[None, :]
            mask = (distance >= 0) & (distance < self.window)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return self.c_proj(y.transpose(1, 2).contiguous().view(B, T, C))

    def forward(self, x, *inputs):
        x = x + self.attend(norm(x), *inputs)
        return x + self.down(F.relu(self.up(norm(x))).square())


class NanoGPT(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.vocab_size, padded = vocab_size, -(-vocab_size // 8) * 8
        self.transformer = nn.ModuleDict(
            {"wte": nn.Embedding(padded, WIDTH), "h": nn.ModuleList([Block(3), Block(0)])}
        )
        self.value_embeds = nn.ModuleDict({"1": nn.Embedding(padded, WIDTH // HEADS)})
        self.lm_head = nn.Linear(WIDTH, padded, bias=False)
        self.lambdas = nn.Parameter(torch.empty(2, 2))
        device = next(self.parameters()).device
        channels = torch.arange(0, WIDTH // HEADS, 2, dtype=torch.float32, device=device)
        freqs = torch.outer(torch.arange(CONTEXT).float(), 10000 ** (-channels / (WIDTH // HEADS)))
        self.register_buffer("cos", freqs.cos()[None, :, None, :], persistent=False)
        self.register_buffer("sin", freqs.sin()[None, :, None, :], persistent=False)
        self.init_weights()

    @torch.no_grad()
    def init_weights(self):
        torch.nn.init.normal_(self.transformer.wte.weight, mean=0.0, std=1.0)
        bound = math.sqrt(3 / WIDTH)
        for parameter in self.transformer.h.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)
        self.lambdas[:, 0].fill_(1.0)
        self.lambdas[:, 1] = 0.1

    def forward(self, idx):
        T = idx.size(1)
        assert idx.device == self.cos.device
        x = x0 = norm(self.transformer.wte(idx))
        for i, block in enumerate(self.transformer["h"]):
            x = self.lambdas[i, 0] * x + self.lambdas[i, 1] * x0
            values = self.value_embeds[str(i)](idx) if str(i) in self.value_embeds else None
            x = block(x, values, self.cos[:, :T], self.sin[:, :T])
        logits = self.lm_head(norm(x))[..., : self.vocab_size].float()
        return 15 * torch.tanh(logits / 15)


MODELS = [LatentAttention, CausalConvolution, GatedDeltaNet, HashedBigrams, NanoGPT]


def loss_of(model, ids, targets):
    logits = model(ids)
    return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-100)
