"""Llama: rotary positions, RMSNorm, a gated MLP, and keys and values shared between heads."""

import numpy as np

from xtrain import nn, ops
from xtrain.backend.types import ceil_div
from xtrain.config import ModelConfig
from xtrain.models.experts import Experts
from xtrain.models.transformer import ACTIVATIONS, Angles, Transformer, residual_std
from xtrain.tensor import Tensor, tensor


def hidden_width(config: ModelConfig) -> int:
    """Three matrices of 8/3 the width weigh what GPT-2's two of 4 times do. Rounded up to 64."""
    return config.hidden or ceil_div(config.width, 24) * 64


class GatedMLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.hidden = hidden = hidden_width(config)
        self.up = nn.Linear(config.width, 2 * hidden, bias=False)  # the gate, then what it gates
        self.down = nn.Linear(hidden, config.width, bias=False, std=residual_std(config))
        self.activation = "silu" if config.activation == "auto" else config.activation

    def forward(self, x: Tensor) -> Tensor:
        gate, up = ops.split(self.up(x), [self.hidden] * 2, -1)
        return self.down(ACTIVATIONS[self.activation](gate) * up)


def rotary_tables(config: ModelConfig) -> tuple[Tensor, Tensor]:
    """The cosines and sines of every position's angles, each (context, size / 2)."""
    # Each pair of a head's elements turns at its own speed. The dot product of a query and a
    # key then depends only on how far apart they are.
    size = config.head_width
    speeds = config.rope_base ** -(np.arange(0, size, 2) / size)
    # To reach past the context that it first learnt, Llama 3 slows the pairs that made few
    # turns there: they would meet angles that they never saw. A factor of 1 changes nothing.
    turns = speeds * config.rope_context / (2 * np.pi)
    speeds *= np.interp(turns, config.rope_turns, [1 / config.rope_factor, 1])
    angles = np.outer(np.arange(config.longest), speeds)
    return tensor(np.cos(angles)), tensor(np.sin(angles))


class Llama(Transformer):
    def __init__(self, config: ModelConfig) -> None:
        def mlp() -> nn.Module:
            if config.experts:
                return Experts(config, hidden_width(config), gated=True)
            return GatedMLP(config)

        super().__init__(config, lambda: nn.RMSNorm(config.width, config.norm_eps), mlp)
        self.cos, self.sin = rotary_tables(config)

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Angles]:
        angles = ops.embedding(positions, self.cos), ops.embedding(positions, self.sin)
        return self.token_embedding(ids), angles
