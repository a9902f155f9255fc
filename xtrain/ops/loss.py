"""Cross-entropy: minus the log of the probability that the model gave to the right token.

Read `token_losses` and `mean_loss` first. `cross_entropy` only sorts out its arguments.
"""

import math

from xtrain import backend
from xtrain.autograd import fusable
from xtrain.backend.types import accumulator, is_float, is_integer
from xtrain.ops.along import gather
from xtrain.ops.arithmetic import exp, log, where
from xtrain.ops.functions import log_softmax
from xtrain.ops.masks import masked_fill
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
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The summed loss of logits (..., V), divided by `count`.

    The targets are ids (...), or probabilities (N, V). An id of -1 is ignored, and so is
    `ignore_index`: by default -100, or with `final` no other id.

    By default `count` is the number of targets that are not ignored. With `reduction` "sum" nothing
    is divided, and "none" gives each target's own loss. Columns from `vocab` on only pad the
    vocabulary, and have no probability.

    Two promises let the fused version save memory. `overwrite`: the logits will not be read again.
    `final`: `backward` comes next, and this loss's gradient will be 1. Either one also says that
    the classes are on the last axis.
    """
    if count is None and not (vocab or overwrite or final):  # so PyTorch could take this call too
        logits = _classes_last(logits, targets)
    _check(logits, targets, count, vocab, reduction, label_smoothing)
    vocab, shape = vocab or logits.shape[-1], logits.shape[:-1]
    are_ids = is_integer(targets.dtype)
    if ignore_index is None:  # the trainer's targets hold no -100, so its loss is spared a pass
        ignore_index = IGNORED if final else -100
    if are_ids and ignore_index != IGNORED:
        targets = masked_fill(targets, targets == ignore_index, IGNORED)

    if reduction != "mean":
        count = 1
    elif count is None and are_ids:
        count = (targets >= 0).sum().clamp(min=1).to(accumulator(logits.dtype))
    elif count is None:
        count = math.prod(shape)
    if not isinstance(count, Tensor):
        count = Tensor(backend.full((), count, accumulator(logits.dtype)))

    if label_smoothing or not are_ids:
        losses = _soft_losses(logits[..., :vocab], targets, label_smoothing)
        return losses if reduction == "none" else losses.sum() / count
    if reduction == "none":
        return token_losses(logits, targets.reshape(-1), vocab).reshape(shape)
    return mean_loss(logits, targets.reshape(-1), count, vocab, overwrite, final)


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


# ---- PyTorch's other forms, and the checks ----


def _soft_losses(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Smoothing takes that share of each target's probability, and spreads it over all classes."""
    surprise = -log_softmax(logits)  # (..., V)
    if is_integer(targets.dtype):
        losses = token_losses(logits, targets.reshape(-1), logits.shape[-1]).reshape(targets.shape)
        spread = where(targets == IGNORED, 0, surprise.mean(-1))
        return (1 - smoothing) * losses + smoothing * spread
    probabilities = (1 - smoothing) * targets + smoothing / logits.shape[-1]
    return (probabilities * surprise).sum(-1)


def _classes_last(logits: Tensor, targets: Tensor) -> Tensor:
    """PyTorch has the classes on axis 1, as in (B, V, T). The targets' shape tells which it is."""
    if logits.ndim <= 2:
        return logits
    fits_pytorch = targets.shape == (logits.shape[0], *logits.shape[2:])
    if targets.shape == logits.shape or (fits_pytorch and targets.shape == logits.shape[:-1]):
        raise ValueError(
            f"the classes of logits {logits.shape} may be on the last axis, or on axis 1 as in "
            f"PyTorch. For the last, pass `vocab={logits.shape[-1]}`; or reshape them to (N, V)"
        )
    return logits.permute(0, *range(2, logits.ndim), 1) if fits_pytorch else logits


def _check(
    logits: Tensor,
    targets: Tensor,
    count: Tensor | float | None,
    vocab: int,
    reduction: str,
    label_smoothing: float,
) -> None:
    if vocab is None or isinstance(vocab, bool):
        raise TypeError("give PyTorch's options by name: the fourth argument here is `vocab`")
    if is_integer(targets.dtype):
        fits = targets.shape == logits.shape[:-1]
    else:
        width = vocab or logits.shape[-1]
        fits = is_float(targets.dtype) and targets.shape == (*logits.shape[:-1], width)
    if not fits or vocab > logits.shape[-1]:
        raise ValueError(
            f"logits {logits.shape} do not fit {targets.dtype} targets {targets.shape} "
            f"below {vocab or 'V'}"
        )
    allowed = ("mean", "sum", "none") if count is None else ("mean",)
    if reduction not in allowed:
        raise ValueError(f'reduction is "mean" or, with no count, "sum" or "none": not {reduction}')
    if isinstance(count, Tensor) and count.numel() != 1:
        raise ValueError(f"`count` is one number, not PyTorch's class weights {count.shape}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is from 0 to 1, not {label_smoothing}")
