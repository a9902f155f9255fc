"""Lesson 5's GPT, trained with lesson 6's recipe. Copy this file, and change anything."""

from xtrain import arange, nn, ops

KEYS = [
    "data.tokenizer=char",
    "model.layers=2",
    "model.width=96",
    "model.heads=3",
    "model.context=64",
    "train.batch=16",
    "optim.name=adamw",
    "optim.lr=0.004",
    "optim.min_lr=0.0004",
    "optim.warmup=50",
]


class Block(nn.Module):
    def __init__(self, config):
        width, self.heads = config.width, config.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        B, T, C = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape(B, T, 3 * self.heads, -1)
        q, k, v = ops.split(qkv, self.heads, 2)  # each is (B, T, heads, size)
        x = x + self.out(ops.attention(q, k, v).reshape(B, T, C))
        return x + self.down(ops.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, config):
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width)
        self.blocks = [Block(config) for _ in range(config.layers)]
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocab_size)

    def forward(self, ids):
        x = self.token_embedding(ids) + self.position_embedding(arange(ids.shape[1]))  # (B, T, C)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))  # (B, T, V)


model = GPT
