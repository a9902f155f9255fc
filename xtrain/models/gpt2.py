"""GPT-2: learned positions, LayerNorm, and an MLP with GELU."""

from xtrain import nn
from xtrain.config import ModelConfig
from xtrain.models.experts import Experts
from xtrain.models.transformer import ACTIVATIONS, Angles, Transformer, residual_std
from xtrain.tensor import Tensor


def hidden_width(config: ModelConfig) -> int:
    return config.hidden or 4 * config.width


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.up = nn.Linear(config.width, hidden_width(config), config.bias)
        self.down = nn.Linear(hidden_width(config), config.width, config.bias, residual_std(config))
        self.activation = "gelu" if config.activation == "auto" else config.activation

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, C) up to (B, T, 4C), through the activation, and down again."""
        return self.down(ACTIVATIONS[self.activation](self.up(x)))


class GPT2(Transformer):
    def __init__(self, config: ModelConfig) -> None:
        def norm() -> nn.LayerNorm:
            return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)

        def mlp() -> nn.Module:
            if config.experts:
                return Experts(config, hidden_width(config), gated=False)
            return MLP(config)

        super().__init__(config, norm, mlp)
        self.position_embedding = nn.Embedding(config.longest, config.width)

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Angles]:
        return self.token_embedding(ids) + self.position_embedding(positions), None
