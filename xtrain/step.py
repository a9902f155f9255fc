"""One training step. Everything that it imports is the core of xtrain."""

from collections.abc import Callable, Sequence

from xtrain import nn, ops
from xtrain.backend.types import Array
from xtrain.forward_pass import Batch, ForwardPass, check_totals
from xtrain.optim import LossScaler, Optimizer
from xtrain.tensor import Tensor

# It gives a micro-batch's share of the whole batch's loss.
Objective = Callable[[nn.Module, Batch], Tensor]


def next_token_loss(model: nn.Module, batch: Batch, vocab: int = 0) -> Tensor:
    """The cross-entropy of predicting each next token.

    If `vocab` is given, only so many columns of the logits are real tokens, and the rest padding.
    """
    logits = model(batch.inputs)  # (B, T, V)
    # `final` promises that backward comes next and starts at this loss, which saves memory.
    return ops.cross_entropy(logits, batch.targets, batch.total_targets, vocab, final=True)


def train_step(
    model: nn.Module,
    optimizer: Optimizer,
    micro_batches: Sequence[Batch],
    objective: Objective = next_token_loss,
    loss_scaler: LossScaler | None = None,
    all_reduce: Callable[[Array], None] | None = None,
) -> Tensor:
    """Update the model once on `[batch]` or `batch.split(n)`, and return the objective's loss."""
    check_totals(micro_batches)  # each must know the whole batch's count of targets
    optimizer.zero_grad()
    losses = []
    for batch in micro_batches:  # their gradients add up
        if loss_scaler:  # for fp16: divide by less than that count, so that gradients are larger
            batch = loss_scaler.scale(batch)
        with ForwardPass(batch, model.modules()) as forward:  # dropout finds its key here
            loss = objective(model, batch)
        forward.with_extra_losses(loss).backward()  # such as the balance loss of experts
        losses.append(loss.detach())
    loss = sum(losses[1:], start=losses[0])

    if all_reduce:  # with several processes, each has seen only its part of the batch
        optimizer.sum_over_ranks(all_reduce)
        all_reduce(loss.array)
    if loss_scaler:
        return loss_scaler.step(optimizer, loss)
    optimizer.step(loss.array)  # clip and update. It takes the loss only to detect divergence
    return loss
