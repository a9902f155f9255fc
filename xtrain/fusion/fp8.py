"""FP8's patterns. A pass that only rounded would eat what the products gain. So the formula before
a layer writes its result in 8 bits, and the formula after it does the same with its gradient."""

from typing import Any

from xtrain import backend
from xtrain.backend import fp8
from xtrain.backend.fp8 import Scaled
from xtrain.backend.types import Array, Destination, bfloat16, float32
from xtrain.fusion import rules
from xtrain.fusion.chain import Chain, Link
from xtrain.fusion.fused import Fused
from xtrain.fusion.linear import Rounding, made
from xtrain.fusion.nodes import Product, Section
from xtrain.fusion.pending import Pending, value_of, waiting
from xtrain.ops.fp8 import Fp8Linear, name_of, room
from xtrain.tensor import Edge, Tensor


class Fp8Product(Product):
    """Its x is a tensor whose array is `Scaled`."""


class Quantized(Link):
    """The last step of the formula before a layer. Nobody else ever sees its value."""

    room: Scaled


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if x.dtype not in (float32, bfloat16) or x.ndim < 2:
        return None
    weights = [y if y is None else made(made(y).to(bfloat16)) for y in (weight, bias)]
    shape = (*x.shape[:-1], weight.shape[0])
    return Fp8Product(
        Layer.public, [_quantized(x, weights[0]), *weights], shape, bfloat16
    ).pending()


def _quantized(x: Tensor, weight: Any) -> Tensor:
    """Layers that read the same activation share one rounding of it."""
    earlier: Any = vars(x).get("_quantized")
    enough = earlier and (earlier.result.array.transposed is not None or not weight.requires_grad)
    if enough and earlier.is_of(x, bfloat16):
        return earlier.result
    into = room(x.shape, "input", name_of(weight.array), weight.requires_grad)
    if waiting(x, Link):
        rule = rules.WIDEN if x.dtype == bfloat16 else rules.ROUND
        last = Quantized(None, [x], x.shape, bfloat16, rule)
        last.room = into
        result = last.run()
    else:
        half = made(made(x) if x.dtype == bfloat16 else x.to(bfloat16))
        result = Tensor(fp8.quantize(half.array, into), edge=half.edge)
    if isinstance(x, Pending) or x.origin:
        vars(x)["_quantized"] = Rounding(x, result)
    return result


class Layer(Fp8Linear):
    """Gives its result twice. The second is for one formula alone, so nothing is ever added to that
    gradient, and it may come back in 8 bits. That formula also sums the bias's."""

    @classmethod
    def public(cls, *inputs: Any) -> Tensor:
        return cls.apply(*inputs)[0]

    def forward(self, x: Any, weight: Array, bias: Array) -> Any:
        return (super().forward(x, weight, bias),) * 2

    def backward(self, grad: Array, private: Any = None) -> Any:
        if private is None:
            return super().backward(grad)
        if not isinstance(private, Scaled):
            private = fp8.quantize(private, self.room_for_gradient(private.shape))
        ours = [*self.products(private), None]
        if grad is None:
            return ours
        return [_sum(*pair) for pair in zip(ours, [*super().backward(grad), None], strict=False)]


def _sum(first: Array, second: Array) -> Array:
    """A parameter's two gradients were added where they lie."""
    if first is None or first is second:
        return second
    return backend.deposit(first, Destination(second, add=True))


class Fp8Chain(Chain):
    def also_read_in_parts(self) -> set[Any]:
        """A gate reads all of a product as two sections. Its gradient must be one matrix."""
        parts: dict[Any, list[Section]] = {}
        for x in self.inputs.values():
            if waiting(x, Section) and x.rule and waiting(x.inputs[0], Fp8Product):
                parts.setdefault(x.inputs[0], []).append(x)
        read = {whole: sum(x.shape[-1] for x in own) for whole, own in parts.items()}
        wholes = {id(whole) for whole, width in read.items() if width >= whole.shape[-1]}
        return super().also_read_in_parts() | wholes

    def _worth_storing(self) -> list[int]:
        """The caller still holds a layer's input, but seldom wants it in more bits."""
        rounded = self.root.inputs[0] if isinstance(self.root, Quantized) else None
        keep = rounded is None or rounded.dtype == float32  # it may be the residual stream
        return [n for n in super()._worth_storing() if keep or self.nodes[n] is not rounded]

    def _take_over_biases(self) -> None:
        for n, x in list(self.inputs.items()):
            if waiting(x, Fp8Product) and self._has_the_rows(x) and x.shape[-1] > 1:
                *_, bias = inputs = [*map(value_of, x.inputs)]
                public, self.inputs[n] = Layer.apply(*inputs)
                x.become(public)
                if bias is not None and bias.requires_grad:
                    self.biases[n] = bias
        super()._take_over_biases()

    def is_one_op(self) -> bool:
        private = any(_is_private(getattr(x, "origin", None)) for x in self.inputs.values())
        return super().is_one_op() and not private

    def apply(self, *inputs: Any, description: Any) -> Any:
        into = self.root.room if isinstance(self.root, Quantized) else None
        return Fp8Fused.apply(*inputs, description=description, into=into)


def _is_private(edge: Edge | None) -> bool:
    return edge is not None and isinstance(edge.node, Layer) and edge.output == 1


class Fp8Fused(Fused):
    asynchronous = False  # NumPy does the rounding

    def forward(self, *inputs: Any, description: Any, into: Scaled | None = None) -> Any:
        self.rooms = {next(iter(description.outputs)): into} if into else {}
        return super().forward(*inputs, description=description)

    def _room_for(self, n: int, dtype: Any) -> Any:
        return self.rooms.pop(n, None) or super()._room_for(n, dtype)

    def _array_for(self, index: int, whole: Any, values: Any, outs: Any) -> Any:
        edge: Any = self._edges[index]
        if not _is_private(edge) or whole[index] in values or len(self.shape) < 2:
            return super()._array_for(index, whole, values, outs)
        return outs.setdefault((whole[index], index), edge.node.room_for_gradient(edge.shape))

    def _run(self, results: Any, values: Any, outs: Any, sums: Any) -> None:
        if not any(isinstance(y, Scaled) for y in outs):
            return super()._run(results, values, outs, sums)
        plan = self.formula.plan(results, values, takes_out=True)
        fp8.rowwise(plan, self.shape[:-1], self._arguments(plan, values), outs, sums)
