"""Cross-entropy: minus the log of the probability that the model gave to the right token."""

from xtrain import backend
from xtrain.autograd import fusable
from xtrain.backend.types import accumulator, is_integer
from xtrain.ops.along import gather
from xtrain.ops.arithmetic import exp, log, where
from xtrain.tensor import Tensor

IGNORED = -1  # a target that adds nothing to the loss, such as padding or a prompt's token


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    count: Tensor | float | None = None,
    vocab: int = 0,
    overwrite: bool = False,
    final: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """The summed loss of logits (..., V), divided by `count`.

    By default `count` is the number of targets that are not ignored. With `reduction` "sum" nothing
    is divided, and "none" gives each target's own loss. Columns from `vocab` on only pad the
    vocabulary, and have no probability.

    Two promises let the fused version save memory, and mean nothing here. `overwrite`: the logits
    will not be read again. `final`: `backward` comes next, and this loss's gradient will be 1.
    """
    _check(logits, targets, count, vocab, reduction)
    flat, vocab = targets.reshape(-1), vocab or logits.shape[-1]
    if reduction == "none":
        return token_losses(logits, flat, vocab).reshape(targets.shape)
    if reduction == "sum":
        count = 1
    if count is None:
        count = (targets >= 0).sum().clamp(min=1).to(accumulator(logits.dtype))
    elif not isinstance(count, Tensor):
        count = Tensor(backend.full((), count, accumulator(logits.dtype)))
    return mean_loss(logits, flat, count, vocab, overwrite, final)


@fusable
def mean_loss(
    logits: Tensor, targets: Tensor, count: Tensor, vocab: int, overwrite: bool, final: bool
) -> Tensor:
    return token_losses(logits, targets, vocab).sum() / count


@fusable
def token_losses(logits: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """-log(softmax(x)[target]) is log(sum(exp(x))) - x[target]. The result is (N,)."""
    x = logits.reshape(-1, logits.shape[-1])[:, :vocab].to(accumulator(logits.dtype))  # (N, V)
    x = x - x.detach().amax(-1, keepdim=True)  # changes no probability, and keeps exp finite
    is_ignored = targets == IGNORED
    columns = where(is_ignored, 0, targets)  # any column will do for an ignored target
    target_logit = gather(x, -1, columns[:, None])[:, 0]
    return where(is_ignored, 0, log(exp(x).sum(-1)) - target_logit)


def _check(
    logits: Tensor, targets: Tensor, count: Tensor | float | None, vocab: int, reduction: str
) -> None:
    fits = logits.shape[:-1] == targets.shape and vocab <= logits.shape[-1]
    if not fits or not is_integer(targets.dtype):
        raise ValueError(
            f"logits {logits.shape} do not fit {targets.dtype} targets {targets.shape} "
            f"below {vocab or 'V'}"
        )
    allowed = ("mean", "sum", "none") if count is None else ("mean",)
    if reduction not in allowed:
        raise ValueError(f'reduction is "mean" or, with no count, "sum" or "none": not {reduction}')
    if isinstance(count, Tensor) and count.numel() != 1:
        raise ValueError(f"`count` is one number, not PyTorch's class weights {count.shape}")
