"""Cross-entropy: minus the log of the probability that the model gave to the right token."""

from xtrain import backend
from xtrain.autograd import fusable
from xtrain.backend.types import accumulator, int32
from xtrain.ops.arithmetic import exp, log, where
from xtrain.ops.views import embedding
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

    Two promises let fusion save memory. `overwrite`: the logits will not be read again. `final`:
    `backward` comes next, on this loss or on a sum that holds it once.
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
    is_target = targets[:, None] == Tensor(backend.arange(vocab))  # (N, V)
    target_logit = where(is_target, x, 0).sum(-1)  # not x * is_target: a logit may be -inf
    return log(exp(x).sum(-1)) * _counts(targets, vocab) - target_logit


def _counts(targets: Tensor, vocab: int) -> Tensor:
    """1 for each target, and 0 for an ignored one.

    The ones are looked up in a table, so that a target outside the vocabulary fails as any id does.
    """
    is_ignored = targets == IGNORED
    ids = where(is_ignored, 0, targets).to(int32)
    ones = embedding(ids, Tensor(backend.full((vocab, 1), 1))).reshape(-1)
    return where(is_ignored, 0, ones)


def _check(
    logits: Tensor, targets: Tensor, count: Tensor | float | None, vocab: int, reduction: str
) -> None:
    if logits.shape[:-1] != targets.shape or targets.dtype != int32 or vocab > logits.shape[-1]:
        raise ValueError(
            f"logits {logits.shape} do not fit {targets.dtype} targets {targets.shape} "
            f"below {vocab or 'V'}"
        )
    allowed = ("mean", "sum", "none") if count is None else ("mean",)
    if reduction not in allowed:
        raise ValueError(f'reduction is "mean" or, with no count, "sum" or "none": not {reduction}')
    if isinstance(count, Tensor) and count.numel() != 1:
        raise ValueError(f"`count` is one number, not PyTorch's class weights {count.shape}")
