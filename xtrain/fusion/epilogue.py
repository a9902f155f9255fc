"""A linear layer, a pointwise formula and another linear layer, with no pass for the formula.

An MLP's hidden layer is several times as wide as the model, so a pass over it is expensive. But a
matmul can end with a formula, its *epilogue*, while its results are still in registers. Forward
computes the activation as the epilogue of the first layer. Backward computes the activation's
gradient as the epilogue of the second layer's input gradient.
"""

import math

import numpy as np

from xtrain import autograd, backend
from xtrain.autograd import Op
from xtrain.backend import as_rows, matmuls
from xtrain.backend.matmuls import PendingMatmul
from xtrain.backend.program import Operation, Program, Step, prune
from xtrain.backend.types import Array
from xtrain.fusion import rules
from xtrain.fusion.chain import Chain, ChainedOp
from xtrain.fusion.gradients import gradient_buffer, note_unshared, unshared_gradient
from xtrain.fusion.lazy import Input, LazyLinear, evaluate, lazy_op
from xtrain.fusion.views import LazySlice
from xtrain.ops.matmuls import Linear
from xtrain.tensor import Edge, Tensor

MOST_OPERANDS = 2  # of an activation. Backward has to hold a tile of each in shared memory

Values = dict[int, Array | PendingMatmul]  # matrices, by the number of their step


def evaluate_as_epilogue(x: Tensor) -> None:
    """Give x its values if it is an activation of a layer that has yet to run, and if that pays."""
    root = lazy_op(x, ChainedOp)
    if root is None or not backend.current().epilogues:
        return
    chain = Chain(root)
    program = _simplified(Program(chain.steps, [chain.result]))
    layer, columns = _layer_behind(chain.inputs)
    if layer is None or not _suits_an_epilogue(chain, program, layer):
        return
    others = {n: evaluate(x) for n, x in chain.inputs.items() if n not in columns}
    if layer.result is not None:  # the other operand needed it
        return

    wanted = frozenset(n for n, x in chain.inputs.items() if x.requires_grad)
    gradient = rules.differentiate(program, program.results, wanted)
    to_save = _read_by(gradient, program)
    is_sliced = any(chain.inputs[n] is not layer for n in columns)
    is_stored = is_sliced or layer.held() is not None or any(n in to_save for n in columns)
    names = chain.names()
    hidden, y = LinearThenActivation.apply(
        *layer.inputs,
        program=program,
        columns=columns,
        others={n: as_rows(x.array) for n, x in others.items()},
        is_stored=is_stored,
        names=names,
    )
    if is_stored:
        layer.set_result(hidden)
    operands = [hidden if x is layer else evaluate(x) for x in chain.inputs.values()]
    result, _ = Activated.apply(
        *operands, y=y.array, program=program, gradient=gradient, to_save=to_save, names=names
    )
    root.set_result(result if root.requires_grad else Tensor(y.array))


def plain_linear(x: Input) -> LazyLinear | None:
    op = lazy_op(x, LazyLinear)
    return op if op and not op.in_fp8 else None


def _layer_behind(operands: dict[int, Input]) -> tuple[LazyLinear | None, dict[int, slice]]:
    """The last lazy layer that an operand comes from, and by step, the columns that are read."""
    found: dict[LazyLinear, dict[int, slice]] = {}
    for n, x in operands.items():
        is_part = lazy_op(x, LazySlice) and x.operation
        if layer := plain_linear(x.inputs[0] if is_part else x):
            part = slice(x.start, x.stop) if is_part else slice(0, x.shape[-1])
            found.setdefault(layer, {})[n] = part
    if not found:
        return None, {}
    layer, columns = found.popitem()
    starts, stops = zip(*[(part.start, part.stop) for part in columns.values()], strict=True)
    overlap = len(columns) > 1 and max(starts) < min(stops)
    return None if overlap else layer, columns


def _suits_an_epilogue(chain: Chain, program: Program, layer: LazyLinear) -> bool:
    if program.along_rows or len(chain.inputs) > MOST_OPERANDS:
        return False
    shape = chain.root.shape
    kinds = {(x.shape, x.dtype) for x in [chain.root, *chain.inputs.values()]}
    if kinds != {(shape, backend.current().dtype)}:
        return False
    weight = layer.inputs[1]
    return matmuls.has_epilogue(program, math.prod(shape[:-1]), shape[-1], weight.shape[1])


# ---- The formula ----

# Its slope, 2 relu(x), follows from its result. So the hidden layer need never be written.
RELU_SQUARED = Operation(
    "relu2",
    lambda x: np.square(np.maximum(x, 0)),
    (lambda grad, y: np.where(y <= 0, 0, grad * 2 * np.sqrt(y)),),
)


def _simplified(program: Program) -> Program:
    """ReLU² as one operation, whether it was written as a power or as a product."""
    names = [step.operation.name for step in program.steps]
    if names not in (["input", "relu", "power"], ["input", "relu", "multiply"]):
        return program
    x = program.steps[0]
    is_square = program(3.0) == (9.0,)
    return Program([x, Step(RELU_SQUARED, (0,), x.width)], [1]) if is_square else program


def _read_by(gradient: rules.Gradient, program: Program) -> list[int]:
    """The steps that backward needs: the result if that is enough, and otherwise operands."""

    def read_among(steps: list[int]) -> list[int]:
        known = frozenset([*steps, *gradient.seeds])
        _, given = prune(gradient.program, tuple(gradient.of.values()), known)
        return [n for n in given if n in steps]

    read = read_among([*program.inputs, *program.results])
    return read_among(program.inputs) if set(read) & set(program.inputs) else read


def _run(program: Program, values: Values, outs: dict[int, Array]) -> None:
    """Compute some steps from the known `values`, each into its matrix."""
    program, given = prune(program, tuple(outs), frozenset(values))
    matmuls.with_epilogue(program, [values[n] for n in given], list(outs.values()))


# ---- The ops ----


class AddingLinear(Linear):
    """Where several layers read one input, the later gradients are added by their matmuls. And the
    matmul is left to an activation that can make it end with its own gradient."""

    def input_gradient(self, dy: Array) -> Array | PendingMatmul:
        edge = self.input_edge(0)
        if (earlier := unshared_gradient(edge)) is not None:
            backend.matmul(dy, self.weight, as_rows(earlier), beta=1)
            return None
        if isinstance(edge.node, Activated):
            pending = PendingMatmul(dy, self.weight)
            second_output = Edge(edge.node, 1, pending.shape, pending.dtype)
            if autograd.gradient_so_far(second_output) is None:
                self._edges[0] = second_output
                return pending
        return note_unshared(edge, super().input_gradient(dy))


class LinearThenActivation(AddingLinear):
    """Gives the hidden layer and its activation, whose operands are `columns` of it and `others`.

    The gradient comes back to the hidden layer, whose values are right only if it `is_stored`.
    """

    def forward(  # type: ignore[override]
        self,
        x: Array,
        weight: Array,
        bias: Array,
        *,
        program: Program,
        columns: dict[int, slice],
        others: Values,
        is_stored: bool,
        names: list[str],
    ) -> tuple[Array, Array]:
        self.x, self.weight, self.names = as_rows(x), weight, ["linear", *names]

        def product(part: slice) -> PendingMatmul:
            return PendingMatmul(self.x, weight[part].T, None if bias is None else bias[part])

        step, last = max(columns.items())
        y = backend.empty((*x.shape[:-1], last.stop - last.start), x.dtype)
        hidden = backend.empty((*x.shape[:-1], weight.shape[0]), x.dtype) if is_stored else y
        # The other columns, such as a gate, come first. The epilogue can then read them.
        for part in slice(0, last.start), slice(last.stop, weight.shape[0]):
            if part.start < part.stop:
                a, b, shift = product(part)
                backend.matmul(a, b, as_rows(hidden)[:, part], bias=shift)
        values = others | {n: as_rows(hidden)[:, part] for n, part in columns.items()}
        outs = {program.results[0]: as_rows(y)}
        if is_stored:
            outs[step] = values[step]
        _run(program, values | {step: product(last)}, outs)
        return hidden, y

    def backward(self, grad: Array, unused: None = None) -> tuple[Array, Array, Array]:
        return super().backward(grad)


class Activated(Op):
    """`y` is the program's result already. This op only sends the operands their gradients.

    It gives `y` twice. The second is for one layer alone, whose gradient is a `PendingMatmul`.
    """

    def forward(
        self,
        *operands: Array,
        y: Array,
        program: Program,
        gradient: rules.Gradient,
        to_save: list[int],
        names: list[str],
    ) -> tuple[Array, Array]:
        values = dict(zip([*program.inputs, *program.results], [*operands, y], strict=True))
        self.saved: Values = {n: as_rows(values[n]) for n in to_save}
        self.program, self.seed, self.shape = gradient.program, gradient.seeds[0], y.shape
        self.steps = [gradient.of.get(n) for n in program.inputs]  # of the operands' gradients
        self.names = [*names, "linear"]
        return y, y

    def backward(self, grad: Array, pending: PendingMatmul | None = None) -> list[Array]:
        outs = {}
        for n, edge in zip(self.steps, self._edges, strict=True):
            if n is None or edge is None or n in outs:
                continue
            if self.steps.count(n) == 1:
                outs[n] = as_rows(gradient_buffer(edge))
            else:  # the terms of a sum share an array
                outs[n] = as_rows(backend.empty(edge.shape, edge.dtype))
        total = pending if grad is None else self._sum_of(grad, pending)
        _run(self.program, self.saved | {self.seed: total}, outs)
        return [outs[n].reshape(self.shape) if n in outs else None for n in self.steps]

    def _sum_of(self, grad: Array, pending: PendingMatmul | None) -> Array:
        """With other consumers than one layer, the gradient takes a pass after all."""
        if pending is None:
            return as_rows(grad)
        if unshared_gradient(Edge(self, 0, grad.shape, grad.dtype)) is None:
            grad = backend.clone(grad)
        return backend.matmul(pending.a, pending.b, as_rows(grad), beta=1)
