"""A formula as one op: one pass forward, and one back that works the middle out again."""

import math
from typing import Any, NamedTuple

import numpy as np

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.types import HALVES, Array, Destination, Mask, Shape, accumulator
from xtrain.fusion.formula import Formula, Plan
from xtrain.fusion.gradients import place_for, take_back

WIDEST = 1 << 14  # a row that is summed must fit in the registers of one block


class Description(NamedTuple):
    formula: Formula
    shape: Shape
    # The step of each of the op's inputs. A bias has that of its product, and so the same gradient.
    inputs: list[int]
    outputs: dict[int, np.dtype]
    names: Any


class Fused(Op):
    asynchronous = True

    def forward(self, *inputs: Any, description: Description) -> tuple[Array, ...]:
        self.formula, self.shape, self.inputs, outputs, self.names = description
        values = dict(reversed(list(zip(self.inputs, inputs, strict=True))))
        self.outputs = list(outputs.items())
        extras = self._plan_backward(values) if any(self._edges) else {}
        stored = {n: self._room_for(n, dtype) for n, dtype in (outputs | extras).items()}
        self._run(list(stored), values, list(stored.values()), [])
        values |= stored
        self.saved = [values[n] for n in self.reads] if any(self._edges) else []
        return tuple(stored[n] for n in outputs)

    def _room_for(self, n: int, dtype: np.dtype) -> Array:
        return backend.empty(self._shape_of(n), dtype)

    def _plan_backward(self, values: dict[int, Any]) -> dict[int, np.dtype]:
        """Add the gradient's steps, and return what forward must store for them besides."""
        formula, wide = self.formula, max(accumulator(dtype) for _, dtype in self.outputs)
        candidates = self._dear_to_redo(values, wide)
        self.seeds = {n: formula.add(None, (), formula.steps[n].width) for n, _ in self.outputs}
        self._differentiate(self.seeds)
        known = {*values, *self.seeds, *self.seeds.values(), *candidates}
        given = formula.plan(list(self.grads.values()), known).given
        self.reads = [n for n in given if n not in self.seeds.values()]
        return {n: dtype for n, dtype in candidates.items() if n in given and n not in self.seeds}

    def _differentiate(self, seeds: dict[int, int]) -> None:
        wanted = {n for i, n in enumerate(self.inputs) if self.needs_grad(i)}
        narrow = max(step.width for step in self.formula.steps) <= WIDEST
        self.grads = self.formula.differentiate(seeds, wanted, sum_rows=narrow)

    def _dear_to_redo(self, values: dict[int, Any], wide: np.dtype) -> dict[int, np.dtype]:
        """Sums along the row, which take no room. And a norm's result, in the type of products,
        unless its input is an array no larger than that. And in NumPy, exponentials."""
        settings, dear = backend.current(), {}
        narrow = settings.dtype if settings.dtype in HALVES else wide
        in_numpy = settings.device == "cpu" and settings.cpu == "numpy"
        exponentials = ("exp", "tanh", "sigmoid") if in_numpy else ()
        for n, step in enumerate(self.formula.steps):
            if (step.along_rows and step.width == 1) or step.name in exponentials:
                dear[n] = wide
            elif step.name == "norm":
                x = values.get(step.operands[0])
                dear |= {} if x is not None and x.dtype.itemsize <= narrow.itemsize else {n: narrow}
        return dear

    def backward(self, *grads: Array) -> Any:
        values = dict(zip(self.reads, self.saved, strict=True))
        used = {
            n: seed
            for (n, seed), grad in zip(self.seeds.items(), grads, strict=True)
            if grad is not None
        }
        values |= dict(
            zip(used.values(), [grad for grad in grads if grad is not None], strict=True)
        )
        if used != self.seeds:
            self._differentiate(used)
        outs: dict[Any, Array] = {}  # by step and type: inputs with the same gradient share it
        sums: list[tuple[int, Destination]] = []
        steps = {
            i: self.grads[n]
            for i, n in enumerate(self.inputs)
            if self.needs_grad(i) and n in self.grads
        }
        whole = {i: n for i, n in steps.items() if not self._is_summed(i)}
        whole = {i: self._plus_earlier(i, n, values) for i, n in whole.items()}
        results: list[Array] = [None] * len(self.inputs)
        for i, n in steps.items():
            if i in whole:
                results[i] = self._array_for(i, whole, values, outs)
            else:
                sums.append((n, self._sum_for(i, n)))
                results[i] = sums[-1][1].array
        if outs or sums:
            wanted = [n for n, _ in [*outs, *sums]]
            self._run(wanted, values, list(outs.values()), [into for _, into in sums])
        return results

    def _is_summed(self, index: int) -> bool:
        """Whether an input was the same for every row, as a weight is."""
        return math.prod(self._edges[index].shape[:-1]) == 1 < math.prod(self.shape[:-1])  # type: ignore[union-attr]

    def _sum_for(self, index: int, n: int) -> Destination:
        shape = (*[1] * len(self.shape[:-1]), self.formula.steps[n].width)
        if math.prod(self._edges[index].shape) == shape[-1]:  # type: ignore[union-attr]
            return self.destination(index)
        partial = backend.empty(shape, accumulator(self.outputs[0][1]))
        return Destination(partial)  # the tape sums on

    def _plus_earlier(self, index: int, n: int, values: dict[int, Any]) -> int:
        edge, width = self._edges[index], self.formula.steps[n].width
        if edge.shape != self._shape_of(n) or (earlier := take_back(edge)) is None:  # type: ignore[union-attr, arg-type]
            return n
        values[m := self.formula.add(None, (), width)] = earlier
        return self.formula.add(np.add, [n, m], width)

    def _array_for(
        self, index: int, whole: dict[int, int], values: dict[int, Any], outs: dict[Any, Array]
    ) -> Array:
        edge: Any = self._edges[index]
        n, shape = whole[index], self._shape_of(whole[index])
        dtype = edge.dtype if edge.shape == shape else accumulator(edge.dtype)
        if n in values and values[n].dtype == dtype:  # it passes through unchanged
            return values[n]
        if (n, dtype) not in outs:
            alone = edge.shape == shape and list(whole.values()).count(n) == 1
            outs[n, dtype] = place_for(edge) if alone else backend.empty(shape, dtype)
        return outs[n, dtype]

    def _shape_of(self, n: int) -> Shape:
        return (*self.shape[:-1], self.formula.steps[n].width) if self.shape else ()

    def _run(
        self, results: list[int], values: dict[int, Any], outs: list[Array], sums: list[Destination]
    ) -> None:
        plan = self.formula.plan(results, values, takes_out=True)
        args = self._arguments(plan, values)
        masked = any(isinstance(x, tuple) for x in args)
        if not (plan.along_rows or sums or masked or len({x.shape for x in outs}) > 1):
            backend.elementwise(plan, *args, out=tuple(outs))
            return
        if len(self.shape) == 1:  # a single row
            outs = [x[None] for x in outs]
        backend.rowwise(plan, self.shape[:-1] or (1,), args, outs, sums)

    def _arguments(self, plan: Plan, values: dict[int, Any]) -> list[Any]:
        """A mask goes with its width."""
        given = [(values[n], self.formula.steps[n].width) for n in plan.given]
        return [(x, width) if isinstance(x, Mask) else x for x, width in given]
