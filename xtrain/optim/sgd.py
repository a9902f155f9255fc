"""Stochastic gradient descent, with momentum."""

from xtrain import ops
from xtrain.optim.buckets import State
from xtrain.optim.optimizer import Hyper, Optimizer
from xtrain.tensor import Tensor


class SGD(Optimizer):
    """Step along a running sum of the gradients. As in PyTorch, the decay is a part of each."""

    layout = "flat"

    def init_state(self, weight: Tensor) -> dict[str, Tensor]:
        return {"momentum": ops.zeros(weight.shape)}

    def rule(self, weight: Tensor, grad: Tensor, state: State, hyper: Hyper) -> Tensor:
        grad = grad + hyper.weight_decay * weight
        state["momentum"] = hyper.momentum * state["momentum"] + grad
        return weight - hyper.lr * state["momentum"]
