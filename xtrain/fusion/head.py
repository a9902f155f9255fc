"""The loss as one op, and with it the head, whose logits would be the largest array of all.

A row's logits are needed only until their gradient has been through the two backward matmuls. So
the op takes a chunk of a few thousand rows all the way there, and then uses the same memory again.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend import as_rows, fp8, matmuls, writes
from xtrain.backend.fp8 import Scaled
from xtrain.backend.matmuls import PendingMatmul
from xtrain.backend.program import Operation, Program, Step, Steps, prune
from xtrain.backend.types import Array, Destination, Value, accumulator, float16, float32, int32
from xtrain.fusion import rules
from xtrain.fusion.chain import Chain, ChainedOp
from xtrain.fusion.lazy import Input, LazyLinear, evaluate, lazy_op, resolved
from xtrain.fusion.views import LazyReshape, LazySlice
from xtrain.ops import fp8 as fp8_layers
from xtrain.tensor import Tensor

MOST_LOGITS = 1 << 28  # at once. So many keep the matmuls large enough to fill a GPU
FP16_UNIT = 2.0**-15  # a probability that is saved in fp16 counts these, or a small one is lost


def rows_at_once(columns: int) -> int:
    """A power of two, which divides most batches evenly."""
    return 1 << max(0, (MOST_LOGITS // columns).bit_length() - 1)


def mean_loss(
    logits: Tensor, targets: Tensor, count: Tensor, vocab: int, overwrite: bool, final: bool
) -> Tensor:
    if backend.current().dtype == float16 and logits.requires_grad and not final:
        # A loss scale is still to come. Without it, fp16 would lose the gradient over `count`.
        return token_losses(logits, targets, vocab).sum() / count
    # Without the promise of a backward, its matmuls are done in advance only where they must be.
    op = lazy_op(logits)
    if op and (final or targets.shape[0] > rows_at_once(logits.shape[-1])):
        chain = AfterHead(op)
        if (head := chain.find_head()) is not None:
            others = [x for n, x in chain.inputs.items() if n != head]
            inputs = [*chain.inputs[head].inputs, *map(evaluate, others)]
            loss = ChunkLoss(chain, head, inputs[3:], count.array, vocab)
            return HeadLoss.apply(*inputs, loss=loss, targets=targets.array, final=final)
    rows = logits.reshape(-1, logits.shape[-1])
    if overwrite:
        writes.announce(rows.array)
    return CrossEntropy.apply(rows, targets, count, vocab, overwrite)


def token_losses(logits: Tensor, targets: Tensor, vocab: int) -> Tensor:
    return TokenLosses.apply(logits.reshape(-1, logits.shape[-1]), targets, vocab)


# ---- The loss of logits that exist ----


class CrossEntropy(Op):
    """Forward computes the gradient, (softmax - one_hot) / count, while the row is at hand."""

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


# ---- The loss together with the head ----


class AfterHead(Chain):
    """The pointwise ops between the head and the loss. Reshapes that keep the rows do not matter
    to the loss, and neither does cutting off columns at the end, which it ignores anyway."""

    def add_root(self) -> int:
        return self.step_of(self.root)  # it may be the head itself

    def has_same_rows(self, x: Input) -> bool:
        return math.prod(x.shape[:-1]) == math.prod(self.root.shape[:-1]) and x.shape[-1:] > (1,)

    def joins(self, x: Input) -> bool:
        if not lazy_op(x, ChainedOp) or x.operation.along_rows or x.operation is rules.DROPOUT:
            return False
        return self.has_same_rows(x)

    def simplify(self, x: Input) -> Input:
        cuts_the_end = lazy_op(x, LazySlice) and x.operation and x.start == 0
        is_view = cuts_the_end or lazy_op(x, LazyReshape)
        if is_view and self.has_same_rows(x) and self.has_same_rows(x.inputs[0]):
            return self.simplify(x.inputs[0])
        return resolved(x)

    def find_head(self) -> int | None:
        """The step of the one linear layer, if the other inputs are scalars and single rows."""
        heads = [
            n for n, x in self.inputs.items() if lazy_op(x, LazyLinear) and self.has_same_rows(x)
        ]
        if len(heads) != 1:
            return None
        width = self.inputs[heads[0]].shape[-1]
        shapes = [x.shape for n, x in self.inputs.items() if n != heads[0]]
        fit = all(math.prod(s) == 1 or math.prod(s) == s[-1] == width for s in shapes)
        return heads[0] if fit else None


Gradients = list[Destination | None]  # one for each input of `HeadLoss`, or None if it needs none


class HeadLoss(Op):
    """Its inputs are x, the weight, the bias, and the other operands of the ops after the head."""

    asynchronous = True

    def forward(
        self,
        x: Array | Scaled,
        weight: Array,
        bias: Array,
        *operands: Array,
        loss: "ChunkLoss",
        targets: Array,
        final: bool,
    ) -> Array:
        self.names = loss.names
        self._allocate_gradients(x, weight, len(operands), final)
        total = backend.empty((), accumulator(x.dtype))
        chunk = rows_at_once(weight.shape[0])
        if isinstance(x, Scaled):
            layer = fp8_layers.layer_of(weight)
            weight = fp8_layers.quantize_weight(weight, self.needs_grad(0))
        else:
            x = as_rows(x)
        for start in range(0, targets.shape[0], chunk):
            rows = slice(start, start + chunk)
            grads = self._gradients_of(rows)
            if isinstance(x, Scaled):
                losses = _fp8_chunk(x.rows(rows), weight, bias, targets[rows], loss, grads, layer)
            else:
                losses = _chunk(x[rows], weight, bias, targets[rows], loss, grads)
            backend.reduce("sum", losses, (0,), Destination(total, add=start > 0))
            del losses
        return total

    def _allocate_gradients(
        self, x: Array | Scaled, weight: Array, operands: int, final: bool
    ) -> None:
        """After `final`, the gradients of the head's parameters go straight to their places. Others
        are kept here, since the loss may yet be scaled, or never be differentiated."""
        self.direct = [i for i in (1, 2) if final and self._is_parameter(i)]
        shapes = [x.shape, weight.shape, *[weight.shape[:1]] * (1 + operands)]
        self.grads: list[Array] = [None] * len(shapes)
        for i, shape in enumerate(shapes):
            if self.needs_grad(i) and i not in self.direct:
                dtype = self.input_edge(i).dtype
                self.grads[i] = backend.empty(shape, accumulator(dtype) if i else dtype)

    def _gradients_of(self, rows: slice) -> Gradients:
        """A chunk has its own rows of x's gradient, and adds to all the others."""
        dx = Destination(as_rows(self.grads[0])[rows]) if self.needs_grad(0) else None
        return [dx, *(self._into(i, add=rows.start > 0) for i in range(1, len(self.grads)))]

    def _is_parameter(self, index: int) -> bool:
        return self.needs_grad(index) and isinstance(self.input_edge(index).node, Tensor)

    def _into(self, index: int, add: bool) -> Destination | None:
        if index in self.direct:
            return self.destination(index)
        return Destination(self.grads[index], add) if self.needs_grad(index) else None

    def backward(self, grad: Array) -> list[Array]:
        if grad is not backend.one() and self.direct:
            raise RuntimeError("a loss that was made with final=True cannot be scaled")
        for i, x in enumerate(self.grads):
            if x is not None and grad is not backend.one():
                backend.elementwise(np.multiply, x, grad, out=x)
            if x is not None and i >= 3:  # a scalar has a gradient for each column. The tape sums
                self.grads[i] = x.reshape(*[1] * (len(self.input_edge(i).shape) - 1), -1)
        return self.grads


def _chunk(
    x: Array, weight: Array, bias: Array, targets: Array, loss: "ChunkLoss", grads: Gradients
) -> Array:
    """The forward and backward pass of some of the head's rows. It returns their losses."""
    dx, dweight, dbias, *sums = grads
    logits = PendingMatmul(x, weight.T, bias)
    if not loss.has_formula and matmuls.ends_with_loss(logits):
        losses, dy, scales = matmuls.with_loss(logits, targets, loss.count, loss.vocab)
        _scaled_backward_matmuls(dy, scales, x, weight, dx, dweight)
        return losses
    dy = backend.matmul(x, weight.T, bias=bias)  # (chunk, V): the logits, and then their gradient
    losses = loss.in_place(dy, targets, sums, learns=any(grads))
    backend.weight_gradients(dy, x, dweight, dbias)
    if dx:
        backend.matmul(dy, weight, dx.array)
    return losses


def _fp8_chunk(
    x: Scaled,
    weight: Scaled,
    bias: Array,
    targets: Array,
    loss: "ChunkLoss",
    grads: Gradients,
    layer: int | None,
) -> Array:
    dx, dweight, dbias, *sums = grads
    logits = fp8_layers.forward_matmul(x, weight, bias)  # (chunk, V)
    dy = fp8_layers.buffer_for("gradient", layer, logits.shape, dweight is not None)
    losses = loss.with_fp8_gradient(logits, targets, sums, dy, dbias)
    del logits
    fp8_layers.backward_matmuls(dy, x.T, weight.T, dx, dweight)
    return losses


def _scaled_backward_matmuls(
    dy: Array,
    scales: Array,
    x: Array,
    weight: Array,
    dx: Destination | None,
    dweight: Destination | None,
) -> None:
    """The gradient of the logits is dy (N, V) * scales (N, 1). A row's scale passes through both
    matmuls, so it can be applied to x and to dx (N, C), which are far smaller than dy."""
    if dweight:
        scaled = backend.elementwise(np.multiply, x, scales, dtype=x.dtype)
        backend.weight_gradients(dy, scaled, dweight, None)
    if dx:
        backend.matmul(dy, weight, dx.array)
        backend.elementwise(np.multiply, dx.array, scales, out=dx.array)


class ChunkLoss:
    """Gives the losses of a chunk of the head's rows, and their gradient.

    The gradients of the other `operands` are summed over the rows, into those `sums` that are not
    None. Without operands, the loss's own kernel applies the ops after the head.
    """

    def __init__(
        self, chain: AfterHead, head: int, operands: Sequence[Tensor], count: Array, vocab: int
    ) -> None:
        self.head, self.count, self.vocab, self.dtype = head, count, vocab, chain.root.dtype
        self.names = list(dict.fromkeys(["linear", *chain.names(), "cross_entropy"]))
        by_step = dict(zip([n for n in chain.inputs if n != head], operands, strict=True))
        self.operands = {n: backend.reshape(x.array, (-1,)) for n, x in by_step.items()}
        self.program = Program(chain.steps, [chain.result])
        self.with_slope = _with_slope(self.program) if chain.ops and not operands else None
        self.has_formula = bool(chain.ops)

    def in_place(
        self, logits: Array, targets: Array, sums: Sequence[Destination | None], learns: bool = True
    ) -> Array:
        """The gradient overwrites the logits."""
        if not self.operands:
            return self._cross_entropy(logits, targets, logits if learns else None)
        values = self.operands | {self.head: logits}
        dtype = self.dtype if logits.dtype == self.dtype else accumulator(self.dtype)
        y = backend.empty(logits.shape, dtype)  # the final logits, and then their gradient
        backend.elementwise(self.program, *[values[n] for n in self.program.inputs], out=(y,))
        losses = self._cross_entropy(y, targets, y if learns else None)
        if learns:
            wanted = {n: into for n, into in zip(self.operands, sums, strict=True) if into}
            program, seed = _with_gradients(self.program, (self.head, *wanted))
            values[seed] = y
            program, given = prune(program, program.results, frozenset(values))
            args = [values[n] for n in given]
            backend.rowwise(program, logits.shape[:1], args, [logits], list(wanted.values()))
        return losses

    def _cross_entropy(self, x: Array, targets: Array, grad: Array) -> Array:
        return backend.cross_entropy(x, targets, self.count, self.vocab, grad, self.with_slope)

    def with_fp8_gradient(
        self,
        logits: Array,
        targets: Array,
        sums: Sequence[Destination | None],
        dy: Scaled,
        dbias: Destination | None,
    ) -> Array:
        """The gradient goes to `dy`, and its sum over the rows to `dbias`."""
        bias_sums = [dbias] if dbias else []
        if self.operands:
            losses = self.in_place(logits, targets, sums)
            fp8.quantize(logits, dy, bias_sums)
            return losses

        # Once each row's logsumexp is known, the gradient is a pointwise formula. And a row's loss
        # is that logsumexp, less the target's logit.
        after_head = self.with_slope or (lambda x: (x, None))

        def of_rows(loss: Value, chosen: Value, target: Value, count: Value) -> Value:
            log_sum = loss * count + after_head(chosen)[0]
            return np.where(target < 0, np.inf, log_sum), np.where(target < 0, 0, 1 / count)

        def gradient(
            x: Value, log_sum: Value, weight: Value, target: Value, column: Value
        ) -> Value:
            value, slope = after_head(x)
            p = np.exp(value - log_sum)
            grad = np.where(column == target, p - 1, p) * weight
            grad = np.where(column < self.vocab, grad if slope is None else grad * slope, 0)
            return (grad, grad) if dbias else grad

        rows, width = logits.shape
        losses = self._cross_entropy(logits, targets, None)
        targets = targets[:, None]
        ids = backend.elementwise(lambda target: np.maximum(target, 0), targets, dtype=int32)
        per_row = backend.empty((rows, 1), float32), backend.empty((rows, 1), float32)
        chosen = backend.take_along(logits, ids)
        backend.elementwise(of_rows, losses[:, None], chosen, targets, self.count, out=per_row)
        args = [logits, *per_row, targets, backend.arange(width)]
        fp8.rowwise(gradient, (rows,), args, [dy], bias_sums)
        return losses


@functools.lru_cache(1024)
def _with_gradients(program: Program, wanted: tuple[int, ...]) -> tuple[Program, int]:
    """A program whose results are the `wanted` steps' gradients, and its input that is the seed."""
    gradient = rules.differentiate(program, program.results, frozenset(wanted), sum_rows=False)
    steps = Steps(gradient.program.steps)
    zero = steps.add(Operation("zero", lambda x: x * 0), wanted[:1])
    return Program(steps, [gradient.of.get(n, zero) for n in wanted]), gradient.seeds[0]


@functools.lru_cache(1024)
def _with_slope(program: Program) -> Program:
    """From a program of one input, one that also gives its derivative."""
    gradients, seed = _with_gradients(program, tuple(program.inputs))
    steps = list(gradients.steps)
    steps[seed] = Step(Operation("one", lambda: np.float32(1)))
    results = program.results + gradients.results
    return prune(Program(steps, ()), results, frozenset(program.inputs))[0]
