"""The loss as one op, and with it the last product, whose logits would be the largest array of all.

A row's logits are needed only until its gradient has been through the two backward products. So
the op takes a few thousand rows at a time all the way there, and uses the same memory again.
"""

import math
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend import as_rows, writes
from xtrain.backend.fp8 import Scaled
from xtrain.backend.types import Array, Destination, accumulator, float16
from xtrain.fusion import rules
from xtrain.fusion.chain import Chain, Link
from xtrain.fusion.formula import RowRule
from xtrain.fusion.fp8_head import Fp8Head
from xtrain.fusion.linear import is_plain_product
from xtrain.fusion.nodes import Reshaped, Section
from xtrain.fusion.pending import ready, value_of, waiting
from xtrain.tensor import Tensor

MOST_LOGITS = 1 << 28  # at once. So many keep the products large enough to fill a card
FP16_UNIT = 2.0**-15  # a probability that waits in fp16 counts these, or a small one would be lost


def rows_at_once(columns: int) -> int:
    """A power of two, which divides most batches evenly."""
    return 1 << max(0, (MOST_LOGITS // columns).bit_length() - 1)


def mean_loss(
    logits: Tensor, targets: Tensor, count: Tensor, vocab: int, overwrite: bool, final: bool
) -> Tensor:
    if backend.current().dtype == float16 and logits.requires_grad and not final:
        # A loss scale is still to come. Without it, fp16 would lose the gradient over `count`.
        return token_losses(logits, targets, vocab).sum() / count
    # Without the promise of a backward, its products are made in advance only where they must be.
    worth_it = waiting(logits) and (final or targets.shape[0] > rows_at_once(logits.shape[-1]))
    if worth_it and (after := AfterHead(waiting(logits))).fits():
        inputs = [*after.inputs.pop(after.head).inputs, *after.inputs.values()]
        options = dict(targets=targets.array, count=count.array, vocab=vocab, final=final)
        return HeadLoss.apply(*map(value_of, inputs), after=after, **options)
    rows = logits.reshape(-1, logits.shape[-1])
    if overwrite:
        writes.announce(rows.array)
    return CrossEntropy.apply(rows, targets, count, vocab, overwrite)


class CrossEntropy(Op):
    """The gradient, (softmax - one_hot) / count, is made in forward, while the row is at hand."""

    names = ("cross_entropy",)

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


def token_losses(logits: Tensor, targets: Tensor, vocab: int) -> Tensor:
    return TokenLosses.apply(logits.reshape(-1, logits.shape[-1]), targets, vocab)


class TokenLosses(Op):
    names = ("cross_entropy",)

    def forward(self, logits: Array, targets: Array, vocab: int) -> Array:
        self.grad = backend.empty(logits.shape, logits.dtype) if self.needs_grad(0) else None
        self.in_units = logits.dtype == float16
        if not self.in_units:
            return backend.cross_entropy(logits, targets, backend.one(), vocab, self.grad)
        unit = backend.full((), FP16_UNIT)
        losses = backend.cross_entropy(logits, targets, unit, vocab, self.grad)
        return backend.elementwise(np.multiply, losses, FP16_UNIT)

    def backward(self, grad: Array) -> Array:
        if self.in_units:
            grad = backend.elementwise(np.multiply, grad, FP16_UNIT)
        return backend.elementwise(np.multiply, self.grad, grad[:, None], out=self.grad)


class AfterHead(Chain):
    """The pointwise ops between a product and the loss. Reshapes that keep the rows do not matter
    to the loss, and neither does cutting off columns at the end, which it ignores anyway."""

    def start(self) -> int:
        self.rows = math.prod(self.root.shape[:-1])
        return self.number_of(self.root, self.root)

    def _has_the_rows(self, x: Any) -> bool:
        return math.prod(x.shape[:-1]) == self.rows and x.shape[-1:] > (1,)

    def joins(self, x: Any) -> bool:
        pointwise = waiting(x, Link) and not isinstance(x.rule, RowRule)
        return bool(pointwise) and x.rule is not rules.DROPOUT and self._has_the_rows(x)

    def look(self, x: Any) -> Any:
        shortened = waiting(x, Section) and x.rule and x.start == 0
        if (shortened or waiting(x, Reshaped)) and all(map(self._has_the_rows, [x, *x.inputs])):
            return self.look(x.inputs[0])
        return ready(x)

    def fits(self) -> bool:
        """Whether the inputs are one product, and besides only scalars and whole rows of it."""
        heads = [n for n, x in self.inputs.items() if is_plain_product(x) and self._has_the_rows(x)]
        if len(heads) != 1:
            return False
        self.head, width = heads[0], self.inputs[heads[0]].shape[-1]
        others = [x.shape for n, x in self.inputs.items() if n != self.head]
        return all(math.prod(s) == 1 or math.prod(s) == s[-1] == width for s in others)


class HeadLoss(Op):
    """Its inputs are x, the weight, the bias, and the other operands of the ops after the head."""

    def forward(
        self, x: Array, weight: Array, bias: Array, *operands: Array, after: AfterHead, **loss: Any
    ) -> Array:
        self.names = dict.fromkeys(["linear", *after.names(), "cross_entropy"])
        # After `final`, a parameter's gradient goes straight to its place. Any other is kept here,
        # since the loss may yet be scaled, or never be differentiated.
        edges, final = self._edges, loss.pop("final")
        self.direct = [
            final and 0 < i < 3 and e is not None and isinstance(e.node, Tensor)
            for i, e in enumerate(edges)
        ]
        shapes = [x.shape, weight.shape, *[weight.shape[:1]] * (len(edges) - 2)]
        self.grads: list[Array] = [
            backend.empty(shape, accumulator(edge.dtype) if i else edge.dtype)
            if edge and not direct else None
            for i, (shape, edge, direct) in enumerate(zip(shapes, edges, self.direct, strict=True))
        ]  # fmt: skip
        total, step = backend.empty((), accumulator(x.dtype)), rows_at_once(weight.shape[0])
        targets, dx = loss.pop("targets"), as_rows(self.grads[0]) if edges[0] else None
        kind = Fp8Head if isinstance(x, Scaled) else Head
        head = kind(x, weight, bias, Score(after, operands, edges, **loss), dx)
        for at in range(0, targets.shape[0], step):
            rows, into = slice(at, at + step), [self._into(i, at > 0) for i in range(1, len(edges))]
            backend.reduce("sum", head(rows, targets[rows], into), (0,), Destination(total, at > 0))
        return total

    def _into(self, index: int, add: bool) -> Destination | None:
        if self.direct[index]:
            return self.destination(index)
        return Destination(self.grads[index], add) if self.needs_grad(index) else None

    def backward(self, grad: Array) -> Any:
        if grad is not backend.one():
            if any(self.direct):
                raise RuntimeError("a loss that was made with final=True cannot be scaled")
            for x in (x for x in self.grads if x is not None):
                backend.elementwise(np.multiply, x, grad, out=x)
        # A scalar has a gradient for each column, which the tape adds up.
        return [
            x if x is None or i < 3 else x.reshape(*[1] * (len(edge.shape) - 1), -1)  # type: ignore[union-attr]
            for i, (x, edge) in enumerate(zip(self.grads, self._edges, strict=True))
        ]


class Head:
    """Gives the losses of some rows. Their gradients go to `dx`, and `into` the other inputs'."""

    def __init__(self, x: Array, weight: Array, bias: Array, score: "Score", dx: Array) -> None:
        self.x, self.weight, self.bias, self.score, self.dx = as_rows(x), weight, bias, score, dx

    def __call__(self, rows: slice, targets: Array, into: list[Any]) -> Array:
        x = self.x[rows]
        logits = backend.matmul(x, self.weight.T, bias=self.bias)  # (step, V); then their gradient
        losses = self.score(logits, targets, into[2:])
        backend.weight_gradients(logits, x, *into[:2])
        if self.dx is not None:
            backend.matmul(logits, self.weight, self.dx[rows])
        return losses


class Score:
    """Gives the losses of some rows of a product, and overwrites them with their gradient."""

    def __init__(
        self, after: AfterHead, operands: Any, edges: Any, count: Array, vocab: int
    ) -> None:
        self.operands, self.count, self.vocab = [x.reshape(-1) for x in operands], count, vocab
        self.learns, self.dtype, formula = any(edges), after.root.dtype, after.formula
        self.values = dict(zip(after.inputs, self.operands, strict=True))
        self.head, self.seed = after.head, formula.add(None if operands else lambda: np.float32(1))
        wanted = [after.head, *[n for n, e in zip(after.inputs, edges[3:], strict=True) if e]]
        grads = formula.differentiate({after.result: self.seed}, wanted, sum_rows=False)
        grads = {
            n: grads[n] if n in grads else formula.add(lambda x: x * 0, [after.head])
            for n in wanted
        }
        known = [after.head, *after.inputs]
        self.value = formula.plan([after.result], known)
        self.gradients = formula.plan(list(grads.values()), [*known, self.seed])
        self.with_slope = (
            formula.plan([after.result, grads[after.head]], known) if after.nodes else None
        )

    def __call__(self, logits: Array, targets: Array, sums: list[Any]) -> Array:
        if not self.operands:  # the loss's own kernel applies a formula of the logits alone
            grad = logits if self.learns else None
            return backend.cross_entropy(
                logits, targets, self.count, self.vocab, grad, self.with_slope
            )
        values = self.values | {self.head: logits}
        dtype = self.dtype if logits.dtype == self.dtype else accumulator(self.dtype)
        values[self.seed] = y = backend.empty(logits.shape, dtype)
        backend.elementwise(self.value, *[values[n] for n in self.value.given], out=(y,))
        losses = backend.cross_entropy(
            y, targets, self.count, self.vocab, y if self.learns else None
        )
        if self.learns:
            args, sums = [values[n] for n in self.gradients.given], [into for into in sums if into]
            backend.rowwise(self.gradients, logits.shape[:1], args, [logits], sums)
        return losses
