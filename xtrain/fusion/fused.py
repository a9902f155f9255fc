"""A program as one op: one pass forward, and one back that computes the middle again.

FP8 is only a format of its outputs. A pass that did nothing but round would eat what FP8's matmuls
gain. So the fused op before an FP8 layer writes its result in 8 bits, and the fused op after the
layer does the same with the layer's gradient.
"""

import math
from collections.abc import Sequence

import numpy as np

from xtrain import autograd, backend
from xtrain.backend import fp8
from xtrain.backend.fp8 import Scaled
from xtrain.backend.program import Program, prune
from xtrain.backend.types import HALVES, Array, Destination, Shape, accumulator, is_array
from xtrain.fusion.gradients import PassesGradient, gradient_buffer
from xtrain.fusion.rules import differentiate, is_rounded_norm, plus_new_input
from xtrain.ops.fp8 import Fp8Linear
from xtrain.tensor import Edge, Tensor

Values = dict[int, Array]  # by the number of their step


class Fused(PassesGradient):
    asynchronous = True

    def forward(
        self,
        *inputs: Array,
        program: Program,
        biased: Sequence[int],
        shape: Shape,
        dtypes: Sequence[np.dtype],
        names: Sequence[str],
        into: Scaled | None,
    ) -> tuple[Array, ...]:
        """`inputs` are the program's, and then a bias for each of the `biased` input steps. That
        bias has been added already, and is here only to get the sum of its step's gradient.

        `shape` is the first result's, which is written `into` an FP8 matrix if there is one.
        """
        self.program, self.shape, self.names = program, shape, names
        self.input_steps = [*program.inputs, *biased]
        self.wanted = frozenset([n for i, n in enumerate(self.input_steps) if self.needs_grad(i)])
        self.wide = max(map(accumulator, dtypes))
        values = dict(zip(program.inputs, inputs, strict=False))
        to_store = dict(zip(program.results, dtypes, strict=True))
        to_save: list[int] = []
        rounded: dict[int, int] = {}
        if self.wanted:
            in_memory = {n: x.dtype for n, x in values.items() if is_array(x)} | to_store
            if into:
                del in_memory[program.results[0]]
            rounded = self._rounded_norms(in_memory)
            expensive = self._expensive_steps(in_memory)
            to_save = self._read_by_backward({*values, *to_store, *rounded, *expensive})
            for n in to_save:
                if n in expensive and n not in rounded:
                    to_store.setdefault(n, expensive[n])

        stored = {program.results[0]: into} if into else {}
        for n, dtype in to_store.items():
            if n not in stored:
                stored[n] = backend.empty(self._shape_of(program, n), dtype)
        self._run(program, values, list(stored.items()), [])
        values |= stored
        self.saved = {n: values[rounded.get(n, n)] for n in to_save}
        return tuple([stored[n] for n in program.results])

    def _rounded_norms(self, in_memory: dict[int, np.dtype]) -> dict[int, int]:
        """Backward wants a norm's rows in 16 bits. Without a weight, they are the op's result. For
        each such norm, this gives the step of that result."""
        steps, half = self.program.steps, backend.current().dtype
        results = [n for n, dtype in in_memory.items() if dtype == half and dtype in HALVES]
        return {steps[n].operands[0]: n for n in results if is_rounded_norm(steps, n, half)}

    def _expensive_steps(self, in_memory: dict[int, np.dtype]) -> dict[int, np.dtype]:
        """The steps that are better stored than computed again, each with the type to store."""
        settings = backend.current()
        narrow = settings.dtype if settings.dtype in HALVES else self.wide
        in_numpy = settings.device == "cpu" and settings.cpu == "numpy"
        expensive = {}
        for n, (operation, operands, width) in enumerate(self.program.steps):
            is_row_sum = operation.along_rows and width == 1  # it takes almost no memory
            if is_row_sum or (in_numpy and operation.name in ("exp", "tanh", "sigmoid")):
                expensive[n] = self.wide
            elif operation.name == "norm":  # unless its input is an array that is no larger
                dtype = in_memory.get(operands[0])
                if dtype is None or dtype.itemsize > narrow.itemsize:
                    expensive[n] = narrow
        return expensive

    def _read_by_backward(self, available: set[int]) -> list[int]:
        gradient = differentiate(self.program, self.program.results, self.wanted)
        known = frozenset([*available, *gradient.seeds])
        _, given = prune(gradient.program, tuple(gradient.of.values()), known)
        return [n for n in given if n in available]

    def sole_taker(self) -> Edge | None:
        _, seeds, gradient_of = differentiate(self.program, self.program.results, self.wanted)
        takers = [i for i, n in enumerate(self.input_steps) if gradient_of.get(n) in seeds]
        return self.input_edge(takers[0]) if len(takers) == len(seeds) == 1 else None

    def backward(self, *grads: Array) -> list[Array]:
        pairs = zip(self.program.results, grads, strict=True)
        arrived = {n: grad for n, grad in pairs if grad is not None}
        program, seeds, gradient_of = differentiate(self.program, tuple(arrived), self.wanted)
        values = self.saved | dict(zip(seeds, arrived.values(), strict=True))

        steps = {}  # by input, the step that computes its gradient
        for i, n in enumerate(self.input_steps):
            if self.needs_grad(i) and n in gradient_of:
                steps[i] = gradient_of[n]
        by_row = {i: n for i, n in steps.items() if not self._is_shared_by_rows(i)}
        for i, n in by_row.items():
            # What the input's other uses have sent back is added in this pass, not in another.
            edge = self.input_edge(i)
            fits = edge.shape == self._shape_of(program, n)
            if fits and (earlier := autograd.take_gradient_so_far(edge)) is not None:
                program, addend, by_row[i] = plus_new_input(program, n)
                values[addend] = earlier

        results: list[Array] = [None] * len(self.input_steps)
        outs: list[tuple[int, Array]] = []
        sums: list[tuple[int, Destination]] = []
        for i, n in steps.items():
            if i in by_row:
                results[i] = self._output_for(i, program, by_row, values, outs)
            else:
                into = self._sum_for(i, program.steps[n].width)
                sums.append((n, into))
                results[i] = into.array
        if outs or sums:
            self._run(program, values, outs, sums)
        return results

    def _is_shared_by_rows(self, index: int) -> bool:
        """Whether an input was the same for every row, as a weight is."""
        rows = math.prod(self.shape[:-1])
        return rows > 1 and math.prod(self.input_edge(index).shape[:-1]) == 1

    def _sum_for(self, index: int, width: int) -> Destination:
        if math.prod(self.input_edge(index).shape) == width:
            return self.destination(index)
        shape = (*[1] * len(self.shape[:-1]), width)  # the tape then sums along the row too
        return Destination(backend.empty(shape, self.wide))

    def _output_for(
        self,
        index: int,
        program: Program,
        steps: dict[int, int],
        values: Values,
        outs: list[tuple[int, Array]],
    ) -> Array:
        """The array for an input's gradient. It is added to `outs` if it has yet to be written."""
        edge, n = self.input_edge(index), steps[index]
        shape = self._shape_of(program, n)
        dtype = edge.dtype if edge.shape == shape else accumulator(edge.dtype)
        if takes_fp8_gradient(edge) and n not in values:
            outs.append((n, edge.node.gradient_buffer(edge.shape)))
            return outs[-1][1]
        if n in values and values[n].dtype == dtype:  # it passes through unchanged
            return values[n]
        for m, array in outs:  # inputs with the same gradient share an array
            if m == n and array.dtype == dtype and not isinstance(array, Scaled):
                return array
        is_own = edge.shape == shape and list(steps.values()).count(n) == 1
        outs.append((n, gradient_buffer(edge) if is_own else backend.empty(shape, dtype)))
        return outs[-1][1]

    def _shape_of(self, program: Program, n: int) -> Shape:
        return (*self.shape[:-1], program.steps[n].width) if self.shape else ()

    def _run(
        self,
        program: Program,
        values: Values,
        outs: list[tuple[int, Array]],
        sums: list[tuple[int, Destination]],
    ) -> None:
        """Compute these steps from the known `values`, each into its array or its sum."""
        results = tuple([n for n, _ in [*outs, *sums]])
        program, given = prune(program, results, frozenset(values), takes_out=True)
        args = [values[n] for n in given]
        arrays = [y for _, y in outs]
        totals = [into for _, into in sums]
        if any(isinstance(y, Scaled) for y in arrays):
            fp8.rowwise(program, self.shape[:-1], args, arrays, totals)
        elif not (program.along_rows or totals or len({y.shape for y in arrays}) > 1):
            backend.elementwise(program, *args, out=tuple(arrays))
        elif len(self.shape) == 1:  # a single row
            backend.rowwise(program, (1,), args, [y[None] for y in arrays], totals)
        else:
            backend.rowwise(program, self.shape[:-1] or (1,), args, arrays, totals)


class TwoOutputFp8Linear(Fp8Linear):
    """Gives its result twice. The second is for one fused op alone, so nothing is ever added to
    that gradient, and it may come back in 8 bits. That op also sums the bias's gradient."""

    @classmethod
    def first_output(cls, *inputs: Tensor | None) -> Tensor:
        return cls.apply(*inputs)[0]

    def forward(self, x: Array | Scaled, weight: Array, bias: Array) -> tuple[Array, Array]:
        y = super().forward(x, weight, bias)
        return y, y

    def backward(self, grad: Array, private: Array | Scaled = None) -> list[Array]:
        if private is None:
            return super().backward(grad)
        if not isinstance(private, Scaled):
            private = fp8.quantize(private, self.gradient_buffer(private.shape))
        grads = [*self.matmuls(private), None]
        if grad is None:
            return grads
        return [_added(*pair) for pair in zip(grads, super().backward(grad), strict=True)]


def _added(first: Array, second: Array) -> Array:
    if first is None or first is second:  # a parameter's two gradients were added in place
        return second
    return backend.deposit(first, Destination(second, add=True))


def takes_fp8_gradient(edge: Edge | None) -> bool:
    return edge is not None and isinstance(edge.node, TwoOutputFp8Linear) and edge.output == 1
