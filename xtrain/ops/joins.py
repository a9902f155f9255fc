"""Joining tensors. The gradient is split up again."""

from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index

from xtrain import backend
from xtrain.autograd import Op, fusable
from xtrain.backend.types import Array, Destination
from xtrain.ops.arithmetic import result_type
from xtrain.ops.views import sections
from xtrain.tensor import Tensor


class Concatenate(Op):
    def forward(self, *parts: Array, axis: int) -> Array:
        sizes, shape = [part.shape[axis] for part in parts], parts[0].shape
        self.keys = sections(sizes, axis)
        whole = backend.empty((*shape[:axis], sum(sizes), *shape[axis + 1 :]), parts[0].dtype)
        for key, part in zip(self.keys, parts, strict=True):
            if part.shape != whole[key].shape:
                raise ValueError(f"cannot join shape {part.shape} to {shape} along axis {axis}")
            backend.deposit(part, Destination(whole[key]))
        return whole

    def backward(self, grad: Array) -> list[Array]:
        return [grad[key] for key in self.keys]


@fusable
def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len({x.dtype for x in parts}) > 1:  # such as a norm's bf16 result and the residual stream
        widest = result_type(parts)
        return cat([x.to(widest) for x in parts], dim)
    return Concatenate.apply(*parts, axis=normalize_axis_index(dim, parts[0].ndim))
