"""From a lazy op to a program: which of the ops behind it join in, and what is stored."""

import math
from collections.abc import Collection, Hashable

from xtrain.autograd import Op
from xtrain.backend.fp8 import Scaled
from xtrain.backend.program import INPUT, Program, Segments, Steps, dropout_factors, primitive
from xtrain.backend.types import Array, Mask, float32
from xtrain.fusion import rules
from xtrain.fusion.fused import Fused, TwoOutputFp8Linear, takes_fp8_gradient
from xtrain.fusion.lazy import Input, LazyLinear, LazyOp, evaluate, lazy_op
from xtrain.fusion.views import LazySlice, SlicePushdown
from xtrain.ops.arithmetic import same
from xtrain.tensor import Tensor

MOST_SEGMENTS = 16  # a thread holds some of every segment that a row is cut into


class ChainedOp(LazyOp):
    """A lazy op that runs in one program with those behind it. Alone, it runs as its reference."""

    def compute(self, into: Scaled | None = None) -> None:
        chain = longest_chain(self)
        if not chain.fits_in_registers():
            chain = Chain(self, along_rows=False)
        chain.run(into)


def longest_chain(root: LazyOp) -> "Chain":
    chain = Chain(root)
    if chain.evaluate_inputs_that_share_ops():
        chain = Chain(root)
    if wholes := chain.better_read_whole():
        return Chain(root, wholes=wholes)
    return chain


class Chain:
    """The program of a lazy op, over the rows that it has. Each step's value has those rows too.

    Without `along_rows`, only pointwise ops join in. An array whose key is among `wholes` is read
    whole, and its slices become steps.
    """

    def __init__(
        self, root: LazyOp, along_rows: bool = True, wholes: Collection[Hashable] = ()
    ) -> None:
        self.root, self.along_rows, self.wholes = root, along_rows, wholes
        self.steps = Steps()
        self.ops: dict[int, LazyOp] = {}  # by step, those whose work is taken over
        self.inputs: dict[int, Input] = {}  # by step: lazy ops, tensors and masks
        self.biases: dict[int, Tensor] = {}  # by the step of their linear layer
        self.pushdown = SlicePushdown()
        self.seen: dict[Hashable, tuple[int, Input]] = {}  # it keeps them alive, and their ids
        self.result = self.add_root()

    # ---- Building the program ----

    def add_root(self) -> int:
        return self._add_op(self.root)

    def joins(self, x: Input) -> bool:
        """Whether x becomes a step. One that is broadcast over the rows would be computed often."""
        if not (lazy_op(x) and x.operation and self.has_same_rows(x)):
            return False
        if x.is_view:
            whole = self.simplify(x.inputs[0])
            if not self.joins(whole) and _key(whole) not in self.wholes:
                return False  # a view of an array is free
        if self.along_rows:
            return True
        pointwise = not (x.operation.along_rows or self.root.operation.along_rows)
        return pointwise and x.shape == self.root.shape

    def has_same_rows(self, x: Input) -> bool:
        return len(x.shape) == len(self.root.shape) and x.shape[:-1] == self.root.shape[:-1]

    def simplify(self, x: Input) -> Input:
        return self.pushdown.simplify(x)

    def step_of(self, x: Input) -> int:
        """The number of the step that has x's value. It is added if there is none yet."""
        if isinstance(x, float):
            return self.steps.add(rules.constant(repr(x)))
        x = self.simplify(x)
        key = _key(x)
        if key not in self.seen:
            if self.joins(x):
                n = self._add_op(x)
            else:
                n = self.steps.add(INPUT, (), 1 if isinstance(x, Mask) else _width(x))
                self.inputs[n] = x
            self.seen[key] = n, x
        return self.seen[key][0]

    def _add_op(self, op: LazyOp) -> int:
        assert op.operation is not None
        width = _width(op)
        if op.operation is rules.NORM:
            x, eps, centre = op.inputs
            n = rules.add_norm(self.steps, self.step_of(x), eps, centre)
        elif op.operation is rules.DROPOUT:
            x, mask = map(self.step_of, op.inputs)
            factors = self.steps.add(primitive(dropout_factors, (width,)), [mask], width)
            n = self.steps.add(op.operation, [x, factors], width)
        else:
            n = self.steps.add(op.operation, [self.step_of(x) for x in op.inputs], width)
        self.ops[n] = op
        return n

    def evaluate_inputs_that_share_ops(self) -> bool:
        """An input may itself be made from one of the ops that joined. Once it has run, that op's
        value may be there to read. Returns whether there was such an input."""
        numbers = {max(op.behind) for op in self.ops.values()}  # an op's own number is its highest
        sharing = [x for x in self.inputs.values() if lazy_op(x) and numbers & x.behind]
        for x in sharing:
            evaluate(x)
        return bool(sharing)

    def better_read_whole(self) -> set[Hashable]:
        """The keys of the arrays that should be read whole, although the inputs are slices."""
        wholes = set()
        columns_read: dict[LazyOp, int] = {}
        for x in self.inputs.values():
            if lazy_op(x, LazySlice) and x.operation:
                whole = self.simplify(x.inputs[0])
                if _key(whole) in self.seen:  # the slice would read it a second time
                    wholes.add(_key(whole))
                elif lazy_op(whole, LazyLinear) and whole.in_fp8:
                    columns_read[whole] = columns_read.get(whole, 0) + _width(x)
        # A gate reads all of a layer's result as two slices. An FP8 gradient must be one matrix.
        return wholes | {_key(x) for x, count in columns_read.items() if count >= _width(x)}

    def fits_in_registers(self) -> bool:
        widths = {step.width for step in self.steps}
        segments = Segments.of(self.steps, widths)
        if segments.width == 1:
            return widths == {1}
        return max(widths) <= rules.WIDEST and segments.most <= MOST_SEGMENTS

    # ---- Running it ----

    def names(self) -> list[str]:
        """For the profiler."""
        names = [op.operation.name for op in self.ops.values() if op.operation]
        return ["bias", *names] if self.biases else names

    def run(self, into: Scaled | None = None) -> None:
        """Give the root its result. With `into`, the root is a cast, and writes FP8 there."""
        root = self.root
        assert root.operation is not None
        only_passes_gradient = len(self.ops) == 1 and same in root.operation.gradients
        if root.requires_grad and not only_passes_gradient:
            self._take_over_biases()
        if self._is_just_the_root():
            root.set_result(root.apply_reference([self.simplify(x) for x in root.inputs]))
            return

        results = [self.result, *self.worth_storing()]
        if into and root.inputs[0].dtype != float32:
            # The model still holds the layer's input, but seldom wants it in more bits than 8.
            # One in float32 is another matter: it may be the residual stream.
            results = [n for n in results if self.ops[n] is not root.inputs[0]]
        ops = [self.ops[n] for n in results]
        outputs = Fused.apply(
            *map(evaluate, self.inputs.values()),
            *self.biases.values(),
            program=Program(self.steps, results),
            biased=list(self.biases),
            shape=root.shape,
            dtypes=[op.dtype for op in ops],
            names=self.names(),
            into=into,
        )
        for op, output in zip(ops, outputs, strict=True):
            if op.result is None:  # evaluating an input may have run it too
                op.set_result(output if op.requires_grad else Tensor(output.array))

    def _is_just_the_root(self) -> bool:
        if len(self.ops) > 1 or self.biases or self.root.reference is None:
            return False
        tensors = [x for x in self.inputs.values() if isinstance(x, Tensor)]
        return not any(takes_fp8_gradient(x.origin) for x in tensors)

    def _take_over_biases(self) -> None:
        """The gradient of a linear layer's result passes through this program's backward. Summed
        there, it is the bias's, and need not be read again for that."""
        for n, x in list(self.inputs.items()):
            if not (lazy_op(x, LazyLinear) and self.has_same_rows(x)):
                continue
            bias = x.inputs[2]
            trains_bias = bias is not None and bias.requires_grad
            if x.in_fp8 and _width(x) > 1:
                for_others, self.inputs[n] = TwoOutputFp8Linear.apply(*x.inputs)
                x.set_result(for_others)
            elif trains_bias:
                x.inputs[2] = Tensor(bias.array)
                self.inputs[n] = x.apply_reference(x.inputs)
                x.set_result(AlreadyBiased.apply(self.inputs[n], bias))  # for any other consumer
            if trains_bias:
                self.biases[n] = bias

    def worth_storing(self) -> list[int]:
        """Steps whose values the model still holds, and that would take more reading to compute
        again than to fetch. The residual stream is one."""
        held = {n: op for n, op in self.ops.items() if op.held() is not None and not op.is_view}
        held.pop(self.result, None)
        stored: dict[int, LazyOp] = {}
        sources: list[set[int]] = []  # for each step, the large arrays that it is computed from
        for n, step in enumerate(self.steps[: max(held, default=-1) + 1]):
            sources.append({m for operand in step.operands for m in sources[operand]})
            if op := held.get(n):
                read = [stored.get(m) or self.inputs[m] for m in sources[n]]
                from_several = sum(map(_width, read)) >= 2 * step.width
                saved_anyway = rules.is_rounded_norm(self.steps, n, op.dtype)  # for backward
                if (from_several or saved_anyway) and sum(map(_row_bytes, read)) > _row_bytes(op):
                    stored[n] = op
            if n in stored or (n in self.inputs and self._is_large(self.inputs[n])):
                sources[n] = {n}
        return list(stored)

    def _is_large(self, x: Input) -> bool:
        """An input that is broadcast over some of the rows still has a gradient for each."""
        if isinstance(x, Mask):
            return False
        return self.has_same_rows(x) or (x.requires_grad and math.prod(x.shape[:-1]) > 1)


class AlreadyBiased(Op):
    """`y` has the bias in it already. This op only sends the bias its gradient."""

    asynchronous = True

    def forward(self, y: Array, bias: Array) -> Array:
        return y

    def backward(self, grad: Array) -> tuple[Array, Array]:
        return grad, grad


def _key(x: Input) -> Hashable:
    """Each lazy op has its own snapshot of a tensor, so those are told apart by what they hold."""
    if not isinstance(x, Tensor):
        return id(x)
    edge = x.edge
    return (id(x.array), id(edge.node), edge.output) if edge else (id(x.array),)


def _width(x: Input) -> int:
    return x.shape[-1] if x.shape else 1


def _row_bytes(x: Input) -> int:
    return _width(x) * x.dtype.itemsize
