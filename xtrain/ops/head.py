"""The last product and the loss as one op, for when the logits would be the largest array of all.

A row's logits are needed only until its gradient has been through the two backward products. So
the op takes a few thousand rows at a time all the way there, and uses the same memory again.
"""

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.types import Array, Destination, accumulator
from xtrain.ops.products import as_rows, autocast
from xtrain.tensor import Tensor

MOST_LOGITS = 1 << 28  # at once. So many keep the products large enough to fill a card


def rows_at_once(columns: int) -> int:
    """A power of two, which divides most batches evenly."""
    return 1 << max(0, (MOST_LOGITS // columns).bit_length() - 1)


class HeadLoss(Op):
    def forward(self, x: Array, weight: Array, targets: Array, count: Array, vocab: int) -> Array:
        loss, step = backend.empty((), accumulator(x.dtype)), rows_at_once(weight.shape[0])
        self.dx: Array = backend.empty(x.shape, x.dtype) if self.needs_grad(0) else None
        for at in range(0, x.shape[0], step):
            rows = slice(at, at + step)
            logits = backend.matmul(x[rows], weight.T)  # (step, V), and then their gradient
            grad: Array = logits if self.needs_grad(0) or self.needs_grad(1) else None
            losses = backend.cross_entropy(logits, targets[rows], count, vocab, grad)
            backend.reduce("sum", losses, (0,), Destination(loss, add=at > 0))
            if self.needs_grad(1):
                dweight, add = self.destination(1)
                backend.matmul(grad.T, x[rows], dweight, beta=add)
            if self.dx is not None:
                backend.matmul(grad, weight, self.dx[rows])
            del logits, grad  # before the next are made
        return loss

    def backward(self, grad: Array) -> Array:
        assert grad is backend.one(), "the weight has its gradient already, so it cannot be scaled"
        return self.dx, None


def head_loss(x: Tensor, weight: Tensor, targets: Tensor, count: Tensor, vocab: int) -> Tensor:
    """cross_entropy(linear(x, weight), targets, count, vocab), for a parameter `weight`.

    Its gradient is added at once. So this is for a trainer, which goes on to call `backward` on
    the result or on a sum that holds it.
    """
    return HeadLoss.apply(*autocast(as_rows(x), weight), targets.reshape(-1), count, vocab)
