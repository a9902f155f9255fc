"""Cross-entropy: minus the log of the probability that the model gave to the right token."""

import numpy as np

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.types import Array, accumulator, int32
from xtrain.ops.arithmetic import exp, log, where
from xtrain.tensor import Tensor


class CrossEntropy(Op):
    """The gradient, (softmax - one_hot) / count, is made in forward, while the row is at hand."""

    def forward(
        self, logits: Array, targets: Array, count: Array, vocab: int, overwrite: bool
    ) -> Array:
        self.grad = None
        if self.needs_grad(0):
            self.grad = logits if overwrite else backend.empty(logits.shape, logits.dtype)
        losses = backend.cross_entropy(logits, targets, count, vocab, self.grad)  # (N,)
        return backend.reduce("sum", losses, (0,))

    def backward(self, grad: Array) -> Array:
        if grad is backend.one():  # the usual case, and a pass over the logits saved
            return self.grad
        return backend.elementwise(np.multiply, self.grad, grad)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    count: Tensor | float | None = None,
    vocab: int = 0,
    overwrite: bool = False,
) -> Tensor:
    """The summed loss of logits (..., V) over `count`, by default the number of targets that are
    not -1; those are ignored. Columns from `vocab` on only pad, and have no probability.

    With `overwrite`, the gradient may take the logits' place, which saves the largest array of all.
    No other op may then need the logits for its backward.
    """
    if logits.shape[:-1] != targets.shape or targets.dtype != int32 or vocab > logits.shape[-1]:
        raise ValueError(
            f"logits {logits.shape} do not fit {targets.dtype} targets {targets.shape} "
            f"below {vocab or 'V'}"
        )
    vocab, wide = vocab or logits.shape[-1], accumulator(logits.dtype)
    logits, targets = logits.reshape(-1, logits.shape[-1]), targets.reshape(-1)  # (N, V), (N,)
    if count is None:
        valid = backend.reduce("sum", backend.elementwise(lambda t: t >= 0, targets.data), (0,))
        count = Tensor(backend.elementwise(lambda n: np.maximum(n, 1), valid, dtype=wide))
    elif not isinstance(count, Tensor):
        count = Tensor(backend.full((), count, wide))
    if backend.current().fused:
        return CrossEntropy.apply(logits, targets, count, vocab, overwrite)

    x = logits[:, :vocab].to(wide)  # (N, V)
    x = x - x.detach().amax(-1, keepdim=True)  # changes no probability, and keeps exp finite
    one_hot = Tensor(backend.elementwise(np.equal, targets.data[:, None], backend.arange(vocab)))
    chosen = where(one_hot, x, 0).sum(-1)  # not x * one_hot: a masked logit is -inf
    losses = log(exp(x).sum(-1)) * one_hot.sum(-1) - chosen  # (N,); 0 if ignored
    return losses.sum() / count
