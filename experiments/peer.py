"""xtrain's models and training step in plain PyTorch, for the tests and the benchmark.

Parameters have the names that they have in xtrain. It is written the way fast PyTorch trainers are:
fused attention, fused AdamW, bf16 autocast, and the loss inside the compiled model.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from xtrain.config import Config, ModelConfig
from xtrain.models import gpt2, llama
from xtrain.optim import learning_rate


def norm(config: ModelConfig) -> nn.Module:
    if config.family == "llama":
        return nn.RMSNorm(config.width, config.norm_eps)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)


def hidden_widths(config: ModelConfig) -> tuple[int, int]:
    if config.family == "llama":
        return 2 * llama.hidden_width(config), llama.hidden_width(config)
    return gpt2.hidden_width(config), gpt2.hidden_width(config)


def activate(config: ModelConfig, x):
    if config.family == "gpt2":
        return F.gelu(x, approximate="tanh")
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).type_as(x)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.heads = [config.heads, *[config.kv_heads or config.heads] * 2]
        self.size, self.dropout = config.width // config.heads, config.dropout
        self.qkv = nn.Linear(config.width, sum(self.heads) * self.size, config.bias)
        self.out = nn.Linear(config.width, config.width, config.bias)

    def forward(self, x, angles):
        parts = self.qkv(x).unflatten(-1, (-1, self.size)).split(self.heads, 2)
        q, k, v = (part.transpose(1, 2) for part in parts)
        if angles:
            q, k = rotate(q, *angles), rotate(k, *angles)
        p, shared = self.dropout * self.training, self.heads[0] != self.heads[1]
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True, enable_gqa=shared)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.config, (wide, narrow) = config, hidden_widths(config)
        self.up = nn.Linear(config.width, wide, config.bias)
        self.down = nn.Linear(narrow, config.width, config.bias)

    def forward(self, x):
        return self.down(activate(self.config, self.up(x)))


class Experts(nn.Module):
    """Every expert on every token, with the gates of those not chosen at zero: slow, and plain."""

    def __init__(self, config: ModelConfig):
        super().__init__()
        self.config, (wide, narrow) = config, hidden_widths(config)
        self.router = nn.Parameter(torch.randn(config.experts, config.width) * 0.02)
        self.up = nn.Parameter(torch.randn(config.experts, wide, config.width) * 0.02)
        self.down = nn.Parameter(torch.randn(config.experts, config.width, narrow) * 0.02)

    def forward(self, x):
        config, probabilities = self.config, F.linear(x, self.router).softmax(-1)
        chosen = F.one_hot(probabilities.topk(config.active_experts).indices, config.experts).sum(2)
        gates = probabilities * chosen
        if config.active_experts > 1:
            gates = gates / gates.sum(-1, keepdim=True)
        shares = chosen.to(x.dtype).mean(1) / config.active_experts
        imbalance = config.experts * (shares * probabilities.mean(1)).sum(-1).mean()
        hidden = activate(config, torch.einsum("btc,ehc->bteh", x, self.up))
        return torch.einsum("bteh,ech,bte->btc", hidden, self.down, gates), imbalance


class RoutedExperts(Experts):
    """The fast way, for bf16: tokens sorted on the device, and no shape that depends on them.
    `_grouped_mm` wants rows of whole 16 bytes, so both widths must divide by 8."""

    def forward(self, x):
        config, (B, T, C) = self.config, x.shape
        x, K = x.reshape(B * T, C).float(), config.active_experts
        with torch.autocast(x.device.type, enabled=False):
            probabilities = F.linear(x, self.router).softmax(-1)
        gates, chosen = probabilities.topk(K)
        if K > 1:
            gates = gates / gates.sum(-1, keepdim=True)
        counts = (chosen.view(B, T * K, 1) == torch.arange(config.experts, device=x.device)).sum(1)
        shares = counts / (T * K)
        imbalance = config.experts * (shares * probabilities.view(B, T, -1).mean(1)).sum(-1).mean()

        order, ends = chosen.flatten().argsort(stable=True), counts.sum(0).cumsum(0).int()
        tokens, up, down = order // K, self.up.bfloat16(), self.down.bfloat16()
        hidden = torch._grouped_mm(x[tokens].bfloat16(), up.transpose(1, 2), offs=ends)
        y = torch._grouped_mm(activate(config, hidden), down.transpose(1, 2), offs=ends)
        y = torch.zeros_like(x).index_add(0, tokens, y * gates.flatten()[order, None])
        return y.view(B, T, C), imbalance


class Block(nn.Module):
    def __init__(self, config: ModelConfig, experts: type):
        super().__init__()
        self.attention_norm, self.attention = norm(config), Attention(config)
        self.mlp_norm, self.mlp = norm(config), (experts if config.experts else MLP)(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x, angles):
        x = x + self.dropout(self.attention(self.attention_norm(x), angles))
        y = self.mlp(self.mlp_norm(x))
        y, imbalance = y if isinstance(y, tuple) else (y, 0.0)
        return x + self.dropout(y), imbalance


class Model(nn.Module):
    """It returns the loss and, if it has experts, their imbalance."""

    experts = Experts

    def __init__(self, config: ModelConfig, vocab: int = 0):
        super().__init__()
        self.config, self.vocab = config, vocab or config.vocab_size
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        if config.family == "gpt2":
            self.position_embedding = nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, self.experts) for _ in range(config.layers))
        self.final_norm = norm(config)
        self.head = None if config.tied else nn.Linear(config.width, config.vocab_size, False)
        size = config.width // config.heads
        speeds = config.rope_base ** -(torch.arange(0, size, 2).double() / size)
        angles = torch.outer(torch.arange(config.context).double(), speeds)
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids, targets):
        x, length, angles = self.token_embedding(ids), ids.shape[1], None
        if self.config.family == "gpt2":
            x = x + self.position_embedding.weight[:length]
        else:
            angles = self.cos[:length], self.sin[:length]
        x, imbalance = self.dropout(x), 0.0
        for block in self.blocks:
            x, more = block(x, angles)
            imbalance = imbalance + more
        logits = F.linear(self.final_norm(x), (self.head or self.token_embedding).weight)
        loss = F.cross_entropy(
            logits.flatten(0, 1)[:, : self.vocab], targets.flatten(), ignore_index=-1
        )
        return (loss, imbalance) if self.config.experts else loss


class Routed(Model):
    experts = RoutedExperts


class Trainer:
    """`mode` is "eager", "compile", "reduce-overhead", or "torchao", which is "compile" with its
    FP8 layers. `config.model.vocab_size` must be set; columns from `vocab` on are padding."""

    def __init__(
        self, config: Config, device: str, mode: str = "eager", vocab: int = 0, model=Model
    ):
        self.config, self.device, self.steps = config, device, 0
        precision, optim = config.compute.precision, config.optim
        self.bf16 = precision == "bf16" or (precision, device) == ("auto", "cuda")
        with torch.device(device):
            self.model = self.forward = model(config.model, vocab)
        if mode == "torchao":
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(self.model)
            mode = "compile"
        if mode != "eager":
            self.forward = torch.compile(self.model, mode=None if mode == "compile" else mode)

        hidden, groups = [], [{"params": []}, {"params": [], "weight_decay": 0.0}]
        for name, p in self.model.named_parameters():
            ours = optim.name == "muon" and p.ndim > 1 and "blocks" in name
            (hidden if ours else groups[p.ndim < 2]["params"]).append(p)
        decay = optim.weight_decay
        adamw = torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps, decay, fused=True)
        self.optimizers = {adamw: 1.0}  # each with its learning rate over the schedule's
        if hidden:
            muon = torch.optim.Muon(hidden, optim.muon_lr, decay, optim.momentum)
            self.optimizers[muon] = optim.muon_lr / optim.lr

    def load(self, state: dict[str, np.ndarray]) -> None:
        self.model.load_state_dict({name: torch.tensor(x) for name, x in state.items()})

    def step(self, inputs, targets):
        """One update, on NumPy arrays or tensors. Returns the loss without waiting for it."""
        inputs, targets = (
            torch.as_tensor(x).to(self.device, torch.int64) for x in (inputs, targets)
        )
        self.model.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.bf16):
            total = loss = self.forward(inputs, targets)
        if self.config.model.experts:
            loss, imbalance = loss
            total = loss + self.config.model.balance * imbalance
        total.backward()
        self.grad_norm = nn.utils.clip_grad_norm_(
            self.model.parameters(), self.config.optim.clip or np.inf
        )
        for optimizer, ratio in self.optimizers.items():
            for group in optimizer.param_groups:
                group["lr"] = ratio * learning_rate(self.config.optim, self.steps)
            optimizer.step()
        self.steps += 1
        return loss.detach()
