"""Whether an objective, or a module's `extra_loss`, gives the same result in micro-batches.

A scalar does not say what it is a mean over, and any term may mix the rows of its batch. Neither
can be read off the code, so it is tried: two neighbouring micro-batches run apart, and then as one.
The losses of a new model are all nearly equal, so the loss is judged by its gradient too.
"""

import contextlib
import dataclasses
import gc
import itertools
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from xtrain import backend, nn
from xtrain.autograd import no_grad
from xtrain.backend.types import Array, ceil_div
from xtrain.errors import XtrainError
from xtrain.forward_pass import Batch, ForwardPass, dropout_key
from xtrain.models.experts import Experts
from xtrain.objective import EXAMPLES, FORMS, TARGETS, Objective, Sum, Term
from xtrain.tensor import Tensor, tensor
from xtrain.user_model.probe import state_restored

AGAIN_AFTER = (8, 64)  # steps. A term that starts at zero shows nothing at first
SAMPLES = 4096  # of each parameter's gradient
FP16_SCALE = 1024.0
VALIDATION_KEY = dropout_key(0, 2**32)  # no run has so many steps


def unpack(tokens: Array, key: Array, first_sequence: int) -> Batch:
    """`tokens` is (2, B, ...), inputs and targets, or (4, B, ...) with positions and documents."""
    inputs, targets, *layout = (Tensor(tokens[i]) for i in range(tokens.shape[0]))
    positions, documents = layout or (None, None)
    batch = Batch(inputs, targets, positions, documents)
    return batch._replace(dropout_key=key, first_sequence=first_sequence)


def batch_of(tokens: np.ndarray, rows: slice, key: np.ndarray) -> Batch:
    """Some rows of a host's batch, with the random numbers of their place."""
    return unpack(tensor(tokens[:, rows]).array, backend.array(key), rows.start)


def target_counts(tokens: np.ndarray) -> np.ndarray:
    """For each example."""
    return np.count_nonzero(tokens[1].reshape(tokens.shape[1], -1) >= 0, axis=1)


def are_uneven(parts: Sequence[slice], counts: np.ndarray) -> bool:
    """Whether the parts differ in their mean number of targets for each example."""
    return bool(np.ptp([counts[part].mean() for part in parts]) > 0)


def most_unlike(parts: Sequence[slice], counts: np.ndarray) -> tuple[slice, slice]:
    """The neighbours that best tell a mean over targets from a mean over examples."""

    def difference(pair: tuple[slice, slice]) -> tuple[float, bool]:
        first, second = (counts[part] for part in pair)
        return abs(first.mean() - second.mean()), len(first) != len(second)

    return max(itertools.pairwise(parts), key=difference)


def scalar_weights(counts: np.ndarray, parts: Sequence[slice]) -> dict[str, list[float]]:
    """What the parts weigh, for each thing that a scalar may be a mean over."""
    return {
        EXAMPLES: [len(counts[part]) for part in parts],
        TARGETS: [int(counts[part].sum()) for part in parts],
    }


def errors(values: Sequence[ArrayLike], weights: dict[str, list[float]]) -> dict[str, float]:
    """`values` are of two parts and of the whole. For each way of weighing the parts, this gives
    how far their mean is from the whole, relative to its size."""
    first, second, whole = (np.nan_to_num(x, posinf=0, neginf=0) for x in values)
    size = max(map(np.linalg.norm, (first, second, whole))) + 0.01  # even zero has rounding errors
    return {
        over: float(np.linalg.norm((m * first + n * second) / (m + n or 1) - whole) / size)
        for over, (m, n) in weights.items()
    }


def validation_sums(
    model: nn.Module, objective: Objective, tokens: np.ndarray, parts: list[slice], own: list[slice]
) -> list[Sum]:
    """The objective's terms for the `own` ones of the validation set's `parts`.

    The random numbers depend on a row's place alone, so that evaluations can be compared.
    """

    def terms(rows: slice, scalars_over: dict[str, str]) -> dict[str, Term]:
        batch = batch_of(tokens, rows, VALIDATION_KEY)
        with no_grad(), nn.Evaluating(model), ForwardPass(batch):
            return objective.terms(model, batch, scalars_over)

    # The training batches may be unsplit, or all alike, and so have shown nothing about scalars.
    scalars_over = dict(objective.scalars_over)
    if len(parts) > 1 and np.ptp(counts := target_counts(tokens)) > 0:
        pair = most_unlike(parts, counts)
        found = [terms(rows, {}) for rows in pair]
        scalars = [name for name, term in found[0].items() if term.is_scalar]
        with contextlib.suppress(MemoryError):
            if scalars:
                found.append(terms(slice(pair[0].start, pair[1].stop), {}))
            for name in scalars:
                error = errors([x[name].value.item() for x in found], scalar_weights(counts, pair))
                scalars_over[name] = min(error, key=error.__getitem__)
    return [term.on_host(name) for rows in own for name, term in terms(rows, scalars_over).items()]


class Result(NamedTuple):
    """Of one pass in training mode, on the host."""

    sums: dict[str, Sum]
    scalars: list[str]  # the names of those terms that the objective gave as scalars
    gradient: np.ndarray  # a sample of the loss's
    extra_losses: dict[str, float]


class SplitCheck:
    """With `judges_terms` false, it looks only at the modules' extra losses."""

    def __init__(self, model: nn.Module, objective: Objective, judges_terms: bool) -> None:
        self.model, self.objective, self.judges_terms = model, objective, judges_terms
        self._modules = dict(model.named(nn.Module))
        self._parts: Sequence[slice] = ()  # the split that was tried
        self._first_step = 0
        self._may_show_more = False  # whether a later trial can
        self._saw_uneven_parts = False
        self._most_rows = sys.maxsize  # of a part, as memory allows

    def is_due(self, tokens: np.ndarray, parts: Sequence[slice], step: int) -> bool:
        if len(parts) == 1:
            return False
        if parts != self._parts:
            return self.judges_terms or bool(_extra_losses(self._modules))
        if not self._may_show_more:
            return False
        if step - self._first_step in AGAIN_AFTER:
            return True
        if not self.judges_terms or self._saw_uneven_parts:
            return False
        return are_uneven(parts, target_counts(tokens))

    def run(self, tokens: np.ndarray, key: np.ndarray, parts: Sequence[slice], step: int) -> None:
        """Settle `objective.scalars_over`, or refuse. The model is left as it was."""
        counts = target_counts(tokens)
        pair, whole = self._together(tokens, key, *most_unlike(parts, counts))
        results = [self._pass(batch_of(tokens, rows, key)) for rows in pair]
        scalars = results[0].scalars
        if whole is None and scalars:
            raise XtrainError(
                f"the objective's {scalars[0]} is a scalar, and memory is too short to find out "
                f"what it is a mean over. Return {FORMS}"
            )
        if whole is not None:
            self._judge_extra_losses([*results, whole])
            for name in whole.sums:
                self._judge_term(name, [*results, whole], scalar_weights(counts, pair))
        if parts != self._parts:
            self._parts, self._first_step = parts, step
        self._may_show_more = bool(scalars or results[0].extra_losses)
        self._saw_uneven_parts |= are_uneven(parts, counts)

    def _together(
        self, tokens: np.ndarray, key: np.ndarray, first: slice, second: slice
    ) -> tuple[tuple[slice, slice], Result | None]:
        """As much of the two as fits in one pass, and the result of that pass if any does."""
        while True:
            first = slice(max(first.start, first.stop - self._most_rows), first.stop)
            second = slice(second.start, min(second.stop, second.start + self._most_rows))
            both = slice(first.start, second.stop)
            with contextlib.suppress(MemoryError):
                return (first, second), self._pass(batch_of(tokens, both, key))
            gc.collect()
            if both.stop - both.start == 2:
                return (first, second), None
            self._most_rows = max(1, (both.stop - both.start) // 4)

    def _pass(self, batch: Batch) -> Result:
        settings = backend.current()
        if settings.precision == "fp8":  # whose rounding depends on the rest of the micro-batch
            settings = dataclasses.replace(settings, precision="bf16")
        with backend.using(settings), state_restored(self.model), ForwardPass(batch):
            if not self.judges_terms:
                self.model(batch.inputs)
                return Result({}, [], np.zeros(0), self._read_extra_losses())
            terms = self.objective.terms(self.model, batch, {})
            sums = {name: term.on_host(name) for name, term in terms.items()}
            scalars = [name for name, term in terms.items() if term.is_scalar]
            extra_losses = self._read_extra_losses()
            loss, size = terms["loss"], sums["loss"].size
            scale = FP16_SCALE if settings.precision == "fp16" else 1
            for parameter in self.model.parameters():
                parameter.grad = None
            (loss.value * (scale if loss.is_scalar else scale / (size or 1))).backward()
            return Result(sums, scalars, _sample_of_gradient(self.model) / scale, extra_losses)

    def _read_extra_losses(self) -> dict[str, float]:
        return {name: term.item() for name, term in _extra_losses(self._modules).items()}

    def _judge_term(
        self, name: str, results: list[Result], weights: dict[str, list[float]]
    ) -> None:
        is_scalar = name in results[0].scalars
        if (name != "loss" and not is_scalar) or any(name not in x.sums for x in results):
            return
        sums = [result.sums[name] for result in results]
        if not is_scalar:
            weights = {"its own": [sums[0].size, sums[1].size]}
        error = errors([total / (size or 1) for _, total, size in sums], weights)
        gradients = [result.gradient for result in results]
        if name == "loss" and np.isfinite(gradients).all():  # fp16 may overflow
            error = {over: max(error[over], x) for over, x in errors(gradients, weights).items()}
        best = min(error, key=error.__getitem__)
        if error[best] > _tolerance(is_scalar):
            raise XtrainError(_refusal(name, is_scalar, error[best]))
        known = self.objective.scalars_over.get(name, EXAMPLES)
        if is_scalar and error[known] > 2 * error[best] + 1e-5:  # or they cannot be told apart
            self.objective.scalars_over[name] = best

    def _judge_extra_losses(self, results: list[Result]) -> None:
        for name, whole in results[2].extra_losses.items():
            added = sum(result.extra_losses.get(name, 0) for result in results[:2])
            if abs(added - whole) <= _tolerance(is_scalar=True) * abs(whole):
                continue
            problem = f"{name} is {whole:.4g} for two micro-batches together, but {added:.4g} apart"
            if abs(added / 2 - whole) < abs(added - whole):
                raise XtrainError(
                    f"{problem}, so its gradient would depend on how the batch is split. It must "
                    "be a sum over the sequences: multiply a mean by their number"
                )
            if not self._parts:  # such as a balance loss over a whole micro-batch, as is usual
                warnings.warn(
                    f"{problem}: it depends on train.accumulate and the ranks", stacklevel=1
                )


def _extra_losses(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """Those that have a gradient. Our experts' are known to be sums."""
    found = {}
    for name, module in modules.items():
        term = vars(module).get("extra_loss")
        if isinstance(term, Tensor) and term.requires_grad and type(module) is not Experts:
            found[f"{name or type(module).__name__}.extra_loss"] = term
    return found


def _tolerance(is_scalar: bool) -> float:
    """Rounding differs with the shape of a batch. A scalar has an easy remedy, so it gets less."""
    if backend.current().precision == "fp32":
        return 1e-3
    return 0.04 if is_scalar else 0.25


def _refusal(name: str, is_scalar: bool, error: float) -> str:
    problem = f"the objective's {name} changes by {error:.1%} when the batch is split"
    if is_scalar:
        problem += f", so it is a mean over neither examples nor targets. Return {FORMS}"
    else:
        problem += ", so an example's value depends on the other examples"
    return (
        f"{problem}. Rows that belong together, such as a pair, make one example: see "
        "xtrain.data.from_arrays. Or train in one process, with train.accumulate = 1"
    )


def _sample_of_gradient(model: nn.Module) -> np.ndarray:
    """Evenly spread elements, scaled so that their norm is about that of them all."""
    samples = []
    for parameter in model.parameters():
        if parameter.requires_grad:
            stride = parameter.numel() // SAMPLES | 1  # odd, so as not to stay in one column
            if parameter.grad is None:
                samples.append(np.zeros(ceil_div(parameter.numel(), stride)))
            else:
                samples.append(parameter.grad.reshape(-1)[::stride].numpy() * stride**0.5)
    return np.concatenate(samples)
