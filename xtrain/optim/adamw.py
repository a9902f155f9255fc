"""AdamW (Loshchilov and Hutter, 2019)."""

from xtrain import ops
from xtrain.optim.buckets import State
from xtrain.optim.optimizer import Hyper, Optimizer
from xtrain.tensor import Tensor


class AdamW(Optimizer):
    """Step along the gradient's running mean, divided by its running root mean square."""

    layout = "flat"  # the rule gets many parameters as one vector

    def init_state(self, weight: Tensor) -> dict[str, Tensor]:
        """The paper's first moment m, and its second moment v."""
        return {"mean": ops.zeros(weight.shape), "square": ops.zeros(weight.shape)}

    def rule(self, weight: Tensor, grad: Tensor, state: State, hyper: Hyper) -> Tensor:
        beta1, beta2 = hyper.betas
        mean = state["mean"] = beta1 * state["mean"] + (1 - beta1) * grad
        square = state["square"] = beta2 * state["square"] + (1 - beta2) * grad * grad
        # Bias correction: both averages start at zero, so they are too small by 1 - beta**step.
        step_size = hyper.lr / (1 - beta1**hyper.step)
        rms = square.sqrt() * (1 - beta2**hyper.step).rsqrt()
        return weight * (1 - hyper.lr * hyper.weight_decay) - step_size * mean / (rms + hyper.eps)
