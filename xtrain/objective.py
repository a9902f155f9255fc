"""What a trainer minimises: the cross-entropy, or the user's `objective(model, inputs, targets)`.

An objective sees one micro-batch, but its terms are means over the whole batch. The mean of the
micro-batches' means is not that, unless each is weighed by the number of things that it averaged.
So every term is turned into a sum and a size, both of which add up over micro-batches and ranks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from xtrain import backend, hooks, nn, ops
from xtrain.backend.types import Array, Destination, Value, float32
from xtrain.errors import XtrainError
from xtrain.forward_pass import Batch, current
from xtrain.tensor import Tensor
from xtrain.user_model.interface import checked_logits

Function = Callable[[nn.Module, Tensor, Tensor], object]
Loss = Callable[[Tensor, Tensor], Tensor]
AllReduce = Callable[[Array], None]
TARGETS, EXAMPLES, WEIGHTS = "targets", "examples", "weights"  # what a term is a mean over
_TAKEN = hooks.OUR_METRICS | {"extra_loss", "bits_per_byte", "loss_scale", "overflows"}
FORMS = (
    "a value for each example, (B,); one for each target, in the shape of `targets`; or a pair "
    "(values, weights) of one shape, for a weighted mean"
)


class Sum(NamedTuple):
    """A `Term` on the host."""

    name: str
    total: float
    size: float


class Term(NamedTuple):
    """One micro-batch's part of a mean."""

    value: Tensor  # the sum, or the mean if the objective returned a scalar
    size: Tensor | int  # how many things it covers, or the sum of their weights
    over: str
    is_scalar: bool = False

    def share(self, batch: Batch) -> Tensor:
        """Of the whole batch's mean. Weights are not known in advance: see `Objective.reduce`."""
        whole = batch.total_sequences if self.over == EXAMPLES else batch.total_targets
        assert whole is not None
        return self.value * (self.size / whole) if self.is_scalar else self.value / whole

    def on_host(self, name: str) -> Sum:
        value, size = _number(self.value), _number(self.size)
        return Sum(name, value * size if self.is_scalar else value, size)


def _term(name: str, result: object, batch: Batch, scalar_over: str) -> Term:
    examples = len(batch.inputs)
    if isinstance(result, tuple) and len(result) == 2:
        values, weights = result
        if isinstance(values, Tensor) and isinstance(weights, Tensor):
            if values.shape != weights.shape or weights.requires_grad:
                raise XtrainError(
                    f"the objective's {name} has values {values.shape} and weights "
                    f"{weights.shape}: expected one shape, and weights that need no gradient"
                )
            weights = weights.to(float32)
            weighted = ops.where(weights != 0, values.to(float32) * weights, 0)
            return Term(weighted.sum(), weights.sum(), WEIGHTS)
    if not isinstance(result, Tensor) or result.shape not in ((), (examples,), batch.targets.shape):
        raise XtrainError(
            f"the objective's {name} is {_described(result)}, for targets of shape "
            f"{batch.targets.shape}: expected a scalar tensor; {FORMS}. Rows that belong together, "
            "such as a pair, make one example: see xtrain.data.from_arrays"
        )
    result = result.to(float32)
    if result.shape == (examples,):
        return Term(result.sum(), examples, EXAMPLES)
    if result.shape == () and scalar_over == EXAMPLES:
        return Term(result, examples, EXAMPLES, is_scalar=True)
    counted = batch.targets >= 0
    count = counted.to(float32).sum()
    if result.shape == ():  # a mean of nothing may well be NaN
        return Term(ops.where(count > 0, result, 0), count, TARGETS, is_scalar=True)
    return Term(ops.where(counted, result, 0).sum(), count, TARGETS)


def _described(result: object) -> str:
    return f"shape {result.shape}" if isinstance(result, Tensor) else type(result).__name__


def _of_logits(loss: Loss, vocab: int) -> Function:
    """The objective that a `loss(logits, targets)` stands for."""

    def objective(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = checked_logits(model(inputs), inputs.shape, vocab)
        result = loss(logits[:, :, :vocab] if logits.shape[2] > vocab else logits, targets)
        if not isinstance(result, Tensor) or result.shape not in ((), (1,), targets.shape):
            raise XtrainError(
                f"the loss returned {_described(result)}: expected a tensor, either the mean over "
                f"the targets or a loss for each, {targets.shape}"
            )
        return result if result.shape == targets.shape else result.reshape(())

    return objective


class Objective:
    """Gives `train_step` each micro-batch's share of the loss, and keeps the terms to log."""

    def __init__(self, vocab: int, function: Function | None, loss: Loss | None) -> None:
        self.vocab, self.function = vocab, function
        self.scalars_over: dict[str, str] = {}  # by name. `split_check.py` finds them out
        if loss is not None:
            self.function, self.scalars_over = _of_logits(loss, vocab), {"loss": TARGETS}
        self.extra_losses_vary = False  # from one pass to another
        self.names: list[str] = []  # of the terms other than the loss, as far as they are known
        self._extra_loss_counts: set[int] = set()
        # Of the last step's micro-batches. A replay writes its own values into these tensors.
        self._terms: list[tuple[str, Term]] = []
        self._extra_losses: list[Tensor | float] = []

    def terms(
        self, model: nn.Module, batch: Batch, scalars_over: Mapping[str, str]
    ) -> dict[str, Term]:
        """Run the user's function, inside a `ForwardPass`."""
        assert self.function is not None
        results = self.function(model, batch.inputs, batch.targets)
        if not isinstance(results, Mapping):
            results = {"loss": results}
        if "loss" not in results:
            raise XtrainError(f'the objective returned {list(results)}: expected a "loss" too')
        for name in results:
            if name == "loss" or name in self.names:
                continue
            if not isinstance(name, str) or name in _TAKEN or name.startswith("val_"):
                raise XtrainError(f"the objective cannot log {name!r}: give the term another name")
            self.names.append(name)
        return {
            name: _term(name, result, batch, scalars_over.get(name, EXAMPLES))
            for name, result in results.items()
        }

    def begin_step(self) -> None:
        self._terms, self._extra_losses = [], []

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        if self.function is None:  # `step.next_token_loss`, with a check of what the model gave
            logits = checked_logits(model(batch.inputs), batch.inputs.shape, self.vocab)
            self._note_extra_losses()
            count = batch.total_targets
            return ops.cross_entropy(logits, batch.targets, count, self.vocab, final=True)
        terms = self.terms(model, batch, self.scalars_over)
        self._note_extra_losses()
        if terms["loss"].over == WEIGHTS and self._extra_losses:  # `reduce` would rescale them too
            raise XtrainError(
                "a model with an extra_loss cannot have (values, weights) as its loss. "
                "Return values * weights / (the weights' expected mean) instead"
            )
        self._terms += [(name, x._replace(value=x.value.detach())) for name, x in terms.items()]
        return terms["loss"].share(batch)

    def _note_extra_losses(self) -> None:
        declared = current().declared_losses()
        present = [term for term in declared if term is not None]
        self._extra_losses += present
        if declared and "extra_loss" not in self.names:
            self.names.append("extra_loss")
        self._extra_loss_counts.add(len(declared))
        if len(self._extra_loss_counts) > 1 or len(present) < len(declared):
            self.extra_losses_vary = True

    def reduce(self, total_targets: Array, all_reduce: AllReduce | None, x: Array) -> None:
        """Finish the gradient or the loss, which are sums over this rank's micro-batches.

        The sum of a weighted mean's weights is known only now. The shares were divided by the
        number of targets in its place, so that is put right here.
        """
        if all_reduce:
            all_reduce(x)
        losses = [term for name, term in self._terms if name == "loss"]
        if losses and losses[0].over == WEIGHTS:
            weight = backend.full((), 0)
            for term in losses:
                assert isinstance(term.size, Tensor)
                backend.deposit(term.size.array, Destination(weight, add=True))
            if all_reduce:
                all_reduce(weight)
            backend.elementwise(_reweighted, x, total_targets, weight, out=x)

    def sums(self, examples: int) -> list[Sum]:
        """The last step's terms other than the loss, for this rank's `examples`."""
        found = [term.on_host(name) for name, term in self._terms if name != "loss"]
        if "extra_loss" in self.names:
            found.append(Sum("extra_loss", sum(map(_number, self._extra_losses)), examples))
        return found


def _reweighted(x: Value, old: Value, new: Value) -> Value:
    return x * (old / np.where(new != 0, new, 1))


def _number(x: Tensor | float) -> float:
    return float(x.item() if isinstance(x, Tensor) else x)


def means(sums: Iterable[Sum]) -> dict[str, float | None]:
    """None stands for what is not finite, since JSON has no NaN."""
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for name, total, count in sums:
        totals[name] += total
        counts[name] += count
    return {
        name: total / counts[name] if counts[name] and math.isfinite(total) else None
        for name, total in totals.items()
    }
