"""Linear layers for experts: each run of rows has a weight of its own."""

import itertools
from collections.abc import Sequence

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.matmuls import groups_on_device, matmul_by_depth, matmul_by_rows, matmul_groups
from xtrain.backend.types import Array, int32, is_integer
from xtrain.ops.matmuls import autocast
from xtrain.tensor import Tensor


class DeviceGroupedLinear(Op):
    """Only the device knows the counts, so a step can be replayed while they change."""

    def forward(self, x: Array, weights: Array, counts: Array) -> Array:
        self.x, self.weights = x, weights
        self.counts = counts if counts.is_contiguous() else counts.copy()
        return matmul_by_rows(x, weights.swapaxes(1, 2), self.counts)

    def backward(self, grad: Array) -> tuple[Array, Array]:
        dweights = None
        if self.needs_grad(1):
            dweights = matmul_by_depth(grad.T, self.x, self.destination(1), self.counts)
        del self.x  # its gradient is as large, and can have its memory
        dx = matmul_by_rows(grad, self.weights, self.counts) if self.needs_grad(0) else None
        return dx, dweights


class GroupedLinear(Op):
    """The reference implementation: the host splits the rows, and asks for a matmul for each."""

    def forward(self, x: Array, weights: Array, counts: Sequence[int]) -> Array:
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        self.rows = [slice(start, stop) for start, stop in edges]
        self.x, self.weights = self.cut(x), [weights[group] for group in range(len(counts))]
        y = backend.empty((x.shape[0], weights.shape[1]), x.dtype)
        matmul_groups(self.x, [weight.T for weight in self.weights], self.cut(y))
        return y

    def cut(self, x: Array) -> list[Array]:
        return [x[rows] for rows in self.rows]

    def backward(self, grad: Array) -> tuple[Array, Array]:
        dy, dx, dweights = self.cut(grad), None, None
        if self.needs_grad(0):
            dx, add = self.destination(0)
            matmul_groups(dy, self.weights, self.cut(dx), beta=add)
        if self.needs_grad(1):
            dweights, add = self.destination(1)
            each = [dweights[group] for group in range(len(dy))]
            matmul_groups([rows.T for rows in dy], self.x, each, beta=add)
        return dx, dweights


def grouped_linear(x: Tensor, weights: Tensor, counts: Tensor | Sequence[int]) -> Tensor:
    """The first counts[0] rows of x (N, in) go through weights[0] (out, in), the next through
    weights[1], and so on. The counts must add up to N, which only the host can check."""
    if x.ndim != 2 or weights.ndim != 3 or x.shape[1] != weights.shape[2]:
        raise ValueError(f"rows of shape {x.shape} do not fit weights of {weights.shape}")
    x, weights = autocast(x, weights)
    if isinstance(counts, Tensor):
        if not is_integer(counts.dtype) or counts.shape != weights.shape[:1]:
            raise ValueError(
                f"counts are {counts.dtype} {counts.shape}: expected integers {weights.shape[:1]}"
            )
        if groups_on_device(x.dtype) and 0 not in x.shape + weights.shape:
            return DeviceGroupedLinear.apply(x, weights, counts.to(int32))
    sizes = [int(size) for size in (counts.numpy() if isinstance(counts, Tensor) else counts)]
    if sum(sizes) != x.shape[0] or len(sizes) != weights.shape[0] or min(sizes, default=0) < 0:
        raise ValueError(f"counts {sizes} do not fit shapes {x.shape} and {weights.shape}")
    return GroupedLinear.apply(x, weights, sizes)
