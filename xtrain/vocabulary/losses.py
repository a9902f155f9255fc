"""Losses, and the activations and norms that the core lacks."""

import numpy as np

from xtrain import ops
from xtrain.ops.arithmetic import Rule, pointwise
from xtrain.tensor import Tensor
from xtrain.vocabulary.mathematics import expm1, normalize

__all__ = [
    "binary_cross_entropy_with_logits", "cosine_similarity", "elu", "group_norm", "kl_div",
    "l1_loss", "leaky_relu", "logsigmoid", "mse_loss", "nll_loss",
]  # fmt: skip


def logsigmoid(x: Tensor) -> Tensor:
    return -ops.softplus(-x)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return ops.where(x > 0, x, x * negative_slope)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.where(x > 0, x, alpha * expm1(x.clamp(max=0)))  # the clamp keeps exp finite


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """x is (N, C, ...). Each group of channels is normalised together with the axes after it."""
    if x.shape[1] % num_groups:
        raise ValueError(f"{num_groups} groups do not divide {x.shape[1]} channels")
    y = ops.layer_norm(x.reshape(len(x), num_groups, -1), None, None, eps).reshape(x.shape)
    per_channel = (-1,) + (1,) * (x.ndim - 2)
    if weight is not None:
        y = y * weight.reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = np.broadcast_shapes(x1.shape, x2.shape)
    a, b = (normalize(x.expand(shape), dim=dim, eps=eps) for x in (x1, x2))
    return (a * b).sum(dim)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is "mean", "sum" or "none", not {reduction!r}')
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _check_shapes(x: Tensor, target: Tensor) -> None:
    """Broadcasting (N, 1) against (N,) is a classic mistake, of which PyTorch only warns."""
    if x.shape != target.shape:
        raise ValueError(f"the input has shape {x.shape}, and its target {target.shape}")


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    _check_shapes(input, target)
    return _reduced((input - target) ** 2, reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    _check_shapes(input, target)
    return _reduced(abs(input - target), reduction)


def nll_loss(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`input` holds log-probabilities, with the classes on axis 1."""
    if target.shape != input.shape[:1] + input.shape[2:]:
        raise ValueError(f"the input has shape {input.shape}, and its target {target.shape}")
    ignored = (target == ignore_index) | (target == -1)  # as in `cross_entropy`
    chosen = input.gather(1, target.masked_fill(ignored, 0).unsqueeze(1)).squeeze(1)
    losses = (-chosen).masked_fill(ignored, 0)
    if reduction == "mean":
        return losses.sum() / (~ignored).sum().clamp(min=1)
    return _reduced(losses, reduction)


def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, *, reduction: str = "mean"
) -> Tensor:
    _check_shapes(input, target)
    return _reduced((1 - target) * input - logsigmoid(input), reduction)


# p log p, which goes to 0 with p.
_P_LOG_P = Rule(
    "xlogx", lambda x: np.where(x == 0, 0, x * np.log(x)), [lambda grad, x: grad * (np.log(x) + 1)]
)


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """KL(target || model), where `input` holds the model's log-probabilities."""
    if log_target:
        terms = target.exp() * (target - input)
    else:
        terms = pointwise(_P_LOG_P, target) - target * input
    return terms.sum() / len(input) if reduction == "batchmean" else _reduced(terms, reduction)
