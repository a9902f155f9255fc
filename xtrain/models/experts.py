"""A mixture of experts: several MLPs, of which a router picks a few for each token.

Tokens are sorted by expert, so that each expert's share is one matrix; none is dropped. In the
shapes, N counts tokens, E experts, and K those that each token goes to.
"""

from typing import Any

import numpy as np

from xtrain import nn, ops
from xtrain.config import ModelConfig
from xtrain.models.padding import token_weights
from xtrain.models.transformer import ACTIVATIONS, residual_std
from xtrain.ops.matmuls import Linear
from xtrain.tensor import Tensor


class Experts(nn.Module):
    load: Any

    def __init__(self, config: ModelConfig, hidden: int, gated: bool) -> None:
        count, width = config.experts, config.width
        self.active, self.balance, self.gated = config.active_experts, config.balance, gated
        usual = "silu" if gated else "gelu"
        self.activation = usual if config.activation == "auto" else config.activation
        self.router = nn.Parameter(nn.normal((count, width), 0.02))
        self.up = nn.Parameter(nn.normal((count, hidden * (1 + gated), width), 0.02))
        self.down = nn.Parameter(nn.normal((count, width, hidden), residual_std(config)))
        # Tokens per expert, since the trainer last looked.
        self.register_buffer("load", np.zeros(count), persistent=False)
        self.extra_loss: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        (B, T, C), E, K = x.shape, self.router.shape[0], self.active
        x = x.reshape(B * T, C)
        # The router stays in float32: rounding to bf16 would make ties.
        scores = Linear.apply(x.to(self.router.dtype), self.router, None)
        probabilities = ops.softmax(scores)  # (N, E)
        gates, chosen = ops.topk(probabilities, K)  # (N, K)
        if K > 1:  # a single gate divided by itself would teach the router nothing
            gates = gates / gates.sum(1, keepdim=True)

        routes = ops.route(chosen, E)
        rows = ops.dispatch(x, routes)  # (N * K, C), sorted by expert
        hidden = self.activate(ops.grouped_linear(rows, self.up, routes.counts))
        y = ops.combine(ops.grouped_linear(hidden, self.down, routes.counts), routes, gates)

        if self.training:
            choices = ops.count_choices(chosen, E).reshape(B, T, E)
            self.extra_loss = self.balance * self.imbalance(choices, probabilities.reshape(B, T, E))
            self.load = self.load + routes.counts
        return y.reshape(B, T, C)

    def imbalance(self, choices: Tensor, probabilities: Tensor) -> Tensor:
        """Least when tokens and probability are both spread evenly. It is summed over sequences,
        each on its own, so that it does not depend on how the batch is split."""
        B, T, E = choices.shape
        weights = token_weights(B, T).reshape(B, T, 1)  # for a mean that leaves padding out
        shares = (weights * choices).sum(1) / self.active  # (B, E)
        return E * (shares * (weights * probabilities).sum(1)).sum()

    def activate(self, x: Tensor) -> Tensor:
        if not self.gated:
            return ACTIVATIONS[self.activation](x)
        gate, up = ops.split(x, [x.shape[1] // 2] * 2, 1)
        return ACTIVATIONS[self.activation](gate) * up
