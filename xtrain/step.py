"""One training step. Everything that it imports is the core of xtrain."""

from collections.abc import Callable, Sequence

from xtrain import nn, ops
from xtrain.backend.types import Array
from xtrain.forward_pass import Batch, ForwardPass
from xtrain.optim import LossScaler, Optimizer
from xtrain.tensor import Tensor

# It gives a micro-batch's share of the whole batch's loss.
Objective = Callable[[nn.Module, Batch], Tensor]


def next_token_loss(model: nn.Module, batch: Batch, vocab: int = 0) -> Tensor:
    """The cross-entropy of each next token. Logits from `vocab` on are padding."""
    logits = model(batch.inputs)  # (B, T, V)
    return ops.cross_entropy(logits, batch.targets, batch.total_targets, vocab, final=True)


def train_step(
    model: nn.Module,
    optimizer: Optimizer,
    micro_batches: Sequence[Batch],
    objective: Objective = next_token_loss,
    loss_scaler: LossScaler | None = None,
    all_reduce: Callable[[Array], None] | None = None,
) -> Tensor:
    """Update the model once, and return the batch's loss."""
    optimizer.zero_grad()
    losses = []
    for batch in micro_batches:  # their gradients add up
        if loss_scaler:  # fp16 would round small gradients to zero, so it scales the loss up
            batch = loss_scaler.scale(batch)
        with ForwardPass(batch, model.modules()) as this:  # dropout key, positions, extra losses
            loss = objective(model, batch)
        this.with_extra_losses(loss).backward()
        losses.append(loss.detach())
    loss = sum(losses[1:], start=losses[0])

    if all_reduce:  # with several processes, each has seen only its part of the batch
        all_reduce(optimizer.flat_grads())
        all_reduce(loss.array)
    if loss_scaler:
        return loss_scaler.step(optimizer, loss)
    optimizer.step(loss.array)
    return loss
