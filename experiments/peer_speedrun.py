"""The speedrun family and its optimizer in plain PyTorch: the peer in the race to a loss.

It is written as the speedruns write it: bf16 activations, the loss inside the compiled model, and
compiled updates, with Muon's matrices stacked by shape. Parameters have their names in xtrain.
"""

from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from experiments import peer
from xtrain.config import Config, ModelConfig, OptimConfig
from xtrain.models import gpt2, speedrun
from xtrain.optim import learning_rate, schedule
from xtrain.optim.normuon import POLAR_EXPRESS


def norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-5)


def linear(inputs: int, outputs: int, std: float = 0.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.std = std
    return layer


def embedding(config: ModelConfig, width: int, std: float) -> nn.Embedding:
    table = nn.Embedding(config.vocab_size, width)
    table.std = std
    return table


def window_mask(context: int, window: int):
    """FlexAttention skips the blocks outside a window, which PyTorch's default kernels cannot."""

    def is_seen(sequence, head, query, key):
        return (key <= query) & (query - key < window)

    device = torch.get_default_device()
    return create_block_mask(is_seen, None, None, context, context, device=device)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int):
        super().__init__()
        width, self.size = config.width, config.head_width
        is_full = layer % 4 == 3 or layer == config.layers - 1 or config.window >= config.context
        self.mask = None if is_full else window_mask(config.context, config.window)
        self.qkv, self.out = linear(width, 3 * width, width**-0.5), linear(width, width)
        self.value_embedding = None
        if layer in speedrun.layers_with_value_embeddings(config):
            self.value_embedding = embedding(config, width, width**-0.5)
            self.gate = linear(speedrun.GATE_INPUTS, config.heads)

    def forward(self, x, ids, angles):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, self.size)).unbind(2)  # (B, T, heads, size)
        q, k = (peer.rotate(norm(y), *angles).type_as(v) for y in (q, k))
        if self.value_embedding is not None:
            gate = 2 * torch.sigmoid(self.gate(x[..., : speedrun.GATE_INPUTS]))
            v = v + gate[..., None] * self.value_embedding(ids).view(v.shape).type_as(v)
        q, k, v = (y.transpose(1, 2) for y in (q, k, v))
        if self.mask is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        elif torch.compiler.is_compiling():
            y = flex_attention(q, k, v, block_mask=self.mask)
        else:  # without the compiler, FlexAttention would store all the scores
            at = torch.arange(ids.shape[1], device=ids.device)
            y = F.scaled_dot_product_attention(q, k, v, self.mask.mask_mod(0, 0, at[:, None], at))
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        width, hidden = config.width, gpt2.hidden_width(config)
        self.up, self.down = linear(width, hidden, width**-0.5), linear(hidden, width)

    def forward(self, x):
        hidden = F.relu(self.up(x))
        return self.down(hidden * hidden)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(0.1))
        self.attention, self.mlp = Attention(config, layer), MLP(config)

    def forward(self, x, x0, ids, angles):
        x = self.a * x + self.b * x0  # a tensor with no axes does not widen the stream
        x = x + self.attention(norm(x), ids, angles)
        return x + self.mlp(norm(x))


class Model(nn.Module):
    """It returns the mean loss. `dtype` is that of the activations."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype):
        super().__init__()
        config = speedrun.with_window(config)
        self.dtype, self.cap = dtype, config.softcap or speedrun.SOFTCAP
        self.token_embedding = embedding(config, config.width, 1.0)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.head = linear(config.width, config.vocab_size, 0.001)
        size = config.head_width
        speeds = config.rope_base ** -(torch.arange(0, size, 2).double() / size)
        angles = torch.outer(torch.arange(config.context).double(), speeds)[:, None]
        self.register_buffer("cos", angles.cos().to(dtype), persistent=False)
        self.register_buffer("sin", angles.sin().to(dtype), persistent=False)

    @torch.no_grad()
    def reset(self) -> None:
        for module in self.modules():
            if module in (self.token_embedding, self.head):
                module.weight.normal_(0, module.std)
            elif isinstance(module, nn.Linear | nn.Embedding):
                module.weight.uniform_(-1, 1).mul_(3**0.5 * module.std)
            elif isinstance(module, Block):
                module.a.fill_(1.0)
                module.b.fill_(0.1)

    def forward(self, ids, targets):
        x = x0 = norm(self.token_embedding(ids)).to(self.dtype)
        for block in self.blocks:
            x = block(x, x0, ids, (self.cos, self.sin))
        logits = self.cap * torch.tanh(self.head(norm(x)).float() / self.cap)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


def normuon_update(weights, grads, state, numbers, parts: int, dtype, cautious: bool):
    """For matrices of one shape, each of which is orthogonalised in so many `parts`."""
    lr, decay, momentum = numbers.unbind()
    weight, grad = torch.stack(weights), torch.stack(grads)
    nesterov = grad.lerp(state["momentum"].lerp_(grad, 1 - momentum), momentum)
    x = nesterov.unflatten(1, (parts, -1)).flatten(0, 1).to(dtype)
    _, rows, columns = x.shape
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for a, b, c in POLAR_EXPRESS:
        gram = x @ x.mT if rows <= columns else x.mT @ x
        factor = b * gram + c * (gram @ gram)
        x = a * x + (factor @ x if rows <= columns else x @ factor)
    x = x.float()
    square = x.square().mean(2 if rows >= columns else 1, keepdim=True)
    scale = state["square"].lerp_(square, 0.05).clamp_min(1e-10).rsqrt()
    before, after = (y.sum((1, 2), keepdim=True) for y in (square, square * scale**2))
    x = x * scale * (before / after.clamp_min(1e-20)).sqrt()
    direction = max(1, rows / columns) ** 0.5 * x.view(weight.shape)
    decayed = weight * (direction * weight >= 0) if cautious else weight
    torch._foreach_copy_(weights, (weight - lr * (direction + decay * decayed)).unbind())


class Trainer:
    """`mode` is "eager", or a mode of `torch.compile`. `config.model.vocab_size` must be set.

    The published recipe's weight decay is `cautious`: it spares weights that the update enlarges.
    """

    def __init__(self, config: Config, device: str, mode: str, cautious: bool = False):
        self.config, self.device, self.cautious = config, device, cautious
        self.dtype = torch.bfloat16 if device == "cuda" else torch.float32
        with torch.device(device):
            self.model = self.forward = Model(config.model, self.dtype)
        self.update = normuon_update
        if mode != "eager":
            self.forward = torch.compile(self.model, mode=mode, dynamic=False)
            self.update = torch.compile(normuon_update, dynamic=False)
        self.reset(seed=0)

    def reset(self, seed: int) -> None:
        """Start another run, without compiling again."""
        torch.manual_seed(seed)
        self.model.reset()
        optim, self.steps = self.config.optim, 0
        stacks, groups = {}, {}
        for name, p in self.model.named_parameters():
            if name.startswith("blocks") and p.ndim == 2 and "embedding" not in name:
                parts = 3 if "qkv" in name else 1
                stacks.setdefault((parts, *p.shape), []).append(p)
            else:
                keys = adam_keys(group_of(name, optim), p.ndim, optim)
                groups.setdefault(repr(keys), keys | {"params": []})["params"].append(p)
        self.adam = torch.optim.AdamW(groups.values(), eps=optim.eps, fused=True)
        self.stacks = [(x, self.muon_state(len(x), *key), key[0]) for key, x in stacks.items()]

    def muon_state(self, count: int, parts: int, rows: int, columns: int) -> dict:
        neurons = (rows // parts, 1) if rows // parts >= columns else (1, columns)
        return {
            "momentum": torch.zeros(count, rows, columns, device=self.device),
            "square": torch.zeros(count * parts, *neurons, device=self.device),
        }

    def loss(self, forward, inputs, targets):
        tokens = [torch.as_tensor(x) for x in (inputs, targets)]
        if self.device == "cuda":  # from pinned memory, a copy does not wait for the GPU
            tokens = [x if x.is_cuda else x.pin_memory().cuda(non_blocking=True) for x in tokens]
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return forward(*(x.long() for x in tokens))

    @torch.no_grad()
    def summed_loss(self, inputs, targets) -> float:
        """Without the compiler, which would have to compile again."""
        total = 0.0
        for start in range(0, len(inputs), 16):
            rows = slice(start, start + 16)
            count = (targets[rows] != -1).sum()
            total += self.loss(self.model, inputs[rows], targets[rows]).item() * count
        return total

    def step(self, inputs, targets):
        """One update, on NumPy arrays or tensors. Returns the loss without waiting for it."""
        optim = self.config.optim
        self.model.zero_grad()
        loss = self.loss(self.forward, inputs, targets)
        loss.backward()

        now = schedule.Scheduled(self.steps, learning_rate(optim, self.steps))
        for group in self.adam.param_groups:
            group["lr"] = group["peak_lr"] * now.lr / optim.lr
            group["weight_decay"] = schedule.weight_decay(optim, now, group["peak_decay"])
        self.adam.step()
        decay, momentum = (
            schedule.weight_decay(optim, now, None),
            schedule.momentum(optim, now, None),
        )
        numbers = torch.tensor([optim.muon_lr * now.lr / optim.lr, decay, momentum])
        numbers = numbers.to(self.device, non_blocking=True)
        with torch.no_grad():
            for weights, state, parts in self.stacks:
                grads = [p.grad for p in weights]
                self.update(weights, grads, state, numbers, parts, self.dtype, self.cautious)
        self.steps += 1
        return loss.detach()


def group_of(name: str, optim: OptimConfig) -> dict:
    """The first of the config's groups that has this parameter."""
    for group in optim.groups:
        if any(fnmatchcase(name.removesuffix(".weight"), glob) for glob in group["params"]):
            return group
    if "embedding" in name and optim.embedding_lr:
        return {"lr": optim.embedding_lr, "weight_decay": 0.0}
    return {}


def adam_keys(group: dict, ndim: int, optim: OptimConfig) -> dict:
    return {
        "peak_lr": group.get("lr", optim.lr),
        "peak_decay": group.get("weight_decay", optim.weight_decay if ndim > 1 else 0.0),
        "betas": tuple(group.get("betas", optim.betas)),
    }
