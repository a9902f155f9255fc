"""From a waiting op to a formula: which of the ops behind it join in, and what is stored."""

import itertools
import math
from typing import Any

import xtrain
from xtrain.autograd import Op
from xtrain.backend.types import Mask
from xtrain.fusion import rules
from xtrain.fusion.formula import Formula, RowRule
from xtrain.fusion.fused import WIDEST, Description, Fused
from xtrain.fusion.nodes import Lens, Product, Section
from xtrain.fusion.pending import Node, value_of, waiting
from xtrain.ops.arithmetic import same
from xtrain.tensor import Tensor

MOST_PIECES = 16  # a thread holds some of every piece that a row is cut into


class Link(Node):
    """A node that runs together with the links behind it. Alone, it runs as its twin."""

    def compute(self) -> None:
        kind = xtrain.fusion.fp8.Fp8Chain if self.context[0].precision == "fp8" else Chain
        chain = kind(self)
        if wholes := chain.also_read_in_parts():
            chain = kind(self, wholes=wholes)
        if not chain.fits_in_registers():
            chain = kind(self, along_rows=False)
        chain.run()


class Norm(Link):
    """Its inputs are x, eps, and whether to centre."""


class Chain:
    """The formula of a node, over the rows that it has. Each step's value has those rows too."""

    def __init__(self, root: Node, along_rows: bool = True, wholes: Any = ()) -> None:
        self.root, self.along_rows, self.wholes = root, along_rows, wholes
        self.formula, self.lens = Formula(), Lens()
        self.nodes: dict[int, Node] = {}  # by step, those whose work is taken over
        self.inputs: dict[int, Any] = {}  # by step: nodes, tensors and masks
        self.seen: dict[Any, tuple[int, Any]] = {}
        self.biases: dict[int, Tensor] = {}  # by the step of their product
        self.result = self.start()

    def start(self) -> int:
        return self._step(self.root)

    def joins(self, x: Any) -> bool:
        """Not what is broadcast over the rows, which would be worked out many times."""
        if not (waiting(x) and x.rule and self._has_the_rows(x)):
            return False
        whole = self.look(x.inputs[0])
        if x.is_view and not self.joins(whole) and _key(whole) not in self.wholes:
            return False  # a view of an array is free
        pointwise = not any(isinstance(node.rule, RowRule) for node in (x, self.root))
        return self.along_rows or (pointwise and x.shape == self.root.shape)

    def _has_the_rows(self, x: Any) -> bool:
        return len(x.shape) == len(self.root.shape) and x.shape[:-1] == self.root.shape[:-1]

    def look(self, x: Any) -> Any:
        return self.lens(x)

    def number_of(self, x: Any, consumer: Node) -> int:
        x = self.look(x)
        if not isinstance(x, Node | Tensor | Mask):
            return self.formula.add(rules.constant(repr(x)))
        if (key := _key(x)) not in self.seen:
            if isinstance(x, Node) and self.joins(x):
                number = self._step(x)
            else:
                number = self.formula.add(None, (), _width(consumer if isinstance(x, Mask) else x))
                self.inputs[number] = x
            self.seen[key] = number, x
        return self.seen[key][0]

    def _step(self, node: Node) -> int:
        if isinstance(node, Norm):
            x, eps, centre = node.inputs
            number = rules.standardize(self.formula, self.number_of(x, node), eps, centre)
        else:
            operands = [self.number_of(x, node) for x in node.inputs]
            number = self.formula.apply(node.rule, operands, _width(node))  # type: ignore[arg-type]
        self.nodes[number] = node
        return number

    def also_read_in_parts(self) -> set[Any]:
        """Inputs that a view among the other inputs would read a second time."""
        views = [x for x in self.inputs.values() if waiting(x, Section) and x.rule]
        return {_key(self.look(x.inputs[0])) for x in views} & self.seen.keys()

    def fits_in_registers(self) -> bool:
        cuts = [step.width for step in self.formula.steps if step.width > 1]
        for node in self.nodes.values():
            if isinstance(node, Section):
                cuts += [node.start, node.stop]
            elif node.rule.name == "cat":  # type: ignore[union-attr]
                cuts += itertools.accumulate(map(_width, node.inputs))
        piece, widest = math.gcd(*cuts), max(cuts, default=1)
        return not cuts or (piece > 1 and widest <= min(WIDEST, MOST_PIECES * piece))

    def _worth_storing(self) -> list[int]:
        """Values that the caller still holds, and that would take more reading to work out again
        than to fetch. The residual stream is one."""
        stored: dict[int, Node] = {}
        sources: list[set[int]] = []  # for each step, the large arrays that it is made from
        for n, step in enumerate(self.formula.steps[: self.result]):
            sources.append({m for operand in step.operands for m in sources[operand]})
            if (node := self.nodes.get(n)) and node.tensor() is not None and not node.is_view:
                read = [stored.get(m) or self.inputs[m] for m in sources[n]]
                several = sum(map(_width, read)) >= 2 * step.width
                if several and sum(map(_row_bytes, read)) > _row_bytes(node):
                    stored[n] = node
            if n in stored or self._is_large(self.inputs.get(n)):
                sources[n] = {n}
        return list(stored)

    def _is_large(self, x: Any) -> bool:
        """One that is broadcast over some of the rows still has a gradient for each."""
        if not isinstance(x, Node | Tensor):
            return False
        return self._has_the_rows(x) or (x.requires_grad and math.prod(x.shape[:-1]) > 1)

    def _take_over_biases(self) -> None:
        """The gradient of a product's result passes through this formula's backward. Summed there,
        it is the bias's, and need not be read again for that."""
        for n, x in list(self.inputs.items()):
            fits = waiting(x, Product) and self._has_the_rows(x)
            if fits and (bias := value_of(x.inputs[2])) is not None and bias.requires_grad:
                x.inputs[2] = Tensor(bias.array)
                self.inputs[n] = y = x.twin(*map(value_of, x.inputs))
                x.become(Biased.apply(y, bias))  # for any other consumer
                self.biases[n] = bias

    def names(self) -> list[str]:
        steps = [node.rule.name for node in self.nodes.values() if node.rule]
        return ["bias"] * bool(self.biases) + steps

    def is_one_op(self) -> bool:
        return len(self.nodes) == 1 and self.root.twin and not self.biases

    def apply(self, *inputs: Any, description: Description) -> Any:
        return Fused.apply(*inputs, description=description)

    def run(self) -> None:
        root: Any = self.root
        if root.requires_grad and (len(self.nodes) > 1 or same not in root.rule.gradients):
            self._take_over_biases()
        if self.is_one_op():
            return root.become(root.twin(*[value_of(self.look(x)) for x in root.inputs]))
        outputs = [self.result, *self._worth_storing()]
        description = Description(
            self.formula,
            root.shape,
            [*self.inputs, *self.biases],
            {n: self.nodes[n].dtype for n in outputs},
            self.names(),
        )
        inputs = [*map(value_of, self.inputs.values()), *self.biases.values()]
        for n, result in zip(outputs, self.apply(*inputs, description=description), strict=True):
            if (node := self.nodes[n]).value is None:  # running an input may have run it too
                node.become(result if node.requires_grad else Tensor(result.array))


class Biased(Op):
    """`y` has the bias in it already."""

    asynchronous = True

    def forward(self, y: Any, bias: Any) -> Any:
        return y

    def backward(self, grad: Any) -> Any:
        return grad, grad


def _key(x: Any) -> Any:
    """Each node has its own copy of a tensor, so those are told apart by what they hold."""
    if isinstance(x, Tensor):
        return id(x.array), x.edge and (id(x.edge.node), x.edge.output)
    return id(x)


def _width(x: Any) -> int:
    return x.shape[-1] if x.shape else 1


def _row_bytes(x: Any) -> int:
    return _width(x) * x.dtype.itemsize
