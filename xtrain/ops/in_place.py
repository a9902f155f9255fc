"""In-place operations, such as `x += y` and `x[i] = y`.

The values are written to the tensor's own memory, so its views see them, and so does a replayed
step. Whoever still needs the old values copies them first, as `backend/writes.py` explains. What is
left to do here is the tape: each view that overlaps the write gets a new origin, which sends the
gradient of the overwritten elements to the new values, and the rest the way that it went before.
"""

from typing import Any

import numpy as np

from xtrain import backend
from xtrain.aliases import kinship_of
from xtrain.autograd import Op, fusable, grad_enabled
from xtrain.backend import writes
from xtrain.backend.strides import Layout  # where an array's elements lie in memory
from xtrain.backend.types import Array, Destination, bool_, is_float
from xtrain.ops.indexing import index_put, split_key
from xtrain.tensor import Tensor, tensor


class Overwritten(Op):
    """A view whose elements within `region` have been replaced by `values`."""

    def forward(self, view: Array, values: Array, region: Layout) -> Array:
        self.view, self.region = Layout.of(view), region
        return view  # the write has happened already

    def backward(self, grad: Array) -> tuple[Array, Array]:
        if self.view == self.region:
            return None, grad
        # Lay the gradient out as the view lies in memory. The region then picks out its part.
        starts, ends = zip(self.view.bounds(), self.region.bounds(), strict=True)
        memory = backend.full(((max(ends) - min(starts)) // grad.dtype.itemsize,), 0, grad.dtype)
        of_view, of_region = (x.laid_over(memory, min(starts)) for x in (self.view, self.region))
        backend.deposit(grad, Destination(of_view))
        of_values = backend.clone(of_region)
        backend.deposit(0, Destination(of_region))
        return of_view, of_values


def copy_(x: Tensor, values: Any) -> Tensor:
    """Overwrite x with a tensor, host values or a number, which broadcast to it."""
    values = _as_tensor(values, x.dtype)
    if np.broadcast_shapes(values.shape, x.shape) != x.shape:
        raise ValueError(f"cannot write shape {values.shape} to a tensor of shape {x.shape}")
    with backend.lock:
        overlapping = _overlapping(x)
        region, source = Layout.of(x.array), backend.on_device(values.array)
        if Layout.of(source) == region and kinship_of(values) == kinship_of(x):
            return x  # as at the end of `x[i] += y`, which has written to x[i] already
        new_values = Tensor(source, edge=values.edge)  # `values` may itself get a new origin below
        if Layout.of(source).overlaps(region):
            source = backend.clone(source)
        backend.deposit(source, Destination(backend.on_device(x.array)))
        for view, shares_gradient in overlapping:
            view.after_write()
            if shares_gradient and is_float(x.dtype):
                origin = Overwritten.apply(view, new_values, region).origin
                if origin is not None:
                    view.origin, view.requires_grad = origin, True
    return x


def _overlapping(x: Tensor) -> list[tuple[Tensor, bool]]:
    """The tensors that a write to x changes, each with whether its gradient is affected too."""
    family, branch = kinship_of(x)
    if family.read_only:
        raise RuntimeError(f"this tensor cannot be changed in place: {family.read_only}. Clone it")
    if family.is_expanded():
        raise RuntimeError(
            "this tensor cannot be changed in place while the result of its `expand` is in use, "
            "since that is a copy. Expand it after the change, or expand a clone"
        )
    found = {id(x): (x, grad_enabled.get())}
    for view in family.alive():
        # A reshape may have had to copy.
        is_view = writes.memory_of(view.array) is writes.memory_of(x.array)
        if is_view and Layout.of(view.array).overlaps(Layout.of(x.array)):
            found[id(view)] = view, kinship_of(view).branch is branch and grad_enabled.get()
    for view, shares_gradient in found.values():
        if shares_gradient and view.requires_grad and view.origin is None:
            raise RuntimeError(
                "a parameter, or a view of one, can be changed in place only under `no_grad()`"
            )
    return list(found.values())


def _as_tensor(values: Any, dtype: np.dtype) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if np.ndim(values) == 0:  # the device makes it, so that a step can be replayed
        return Tensor(backend.full((), np.asarray(values).item(), dtype))
    return tensor(values, dtype)


@fusable
def update(x: Tensor, result: Tensor) -> Tensor:
    """For `x += y` and its kin: overwrite x with `result`, which is `x + y` and nobody else's."""
    if result.shape != x.shape:
        raise ValueError(f"a result of shape {result.shape} does not fit in place in {x.shape}")
    loses_fractions = is_float(result.dtype) and not is_float(x.dtype)
    if loses_fractions or (x.dtype == bool_ and result.dtype != bool_):
        raise TypeError(f"a result of type {result.dtype} does not fit in place in {x.dtype}")
    return copy_(x, result)


def set_item(x: Tensor, key: Any, values: Any) -> None:
    """x[key] = values."""
    values = _as_tensor(values, x.dtype)
    view, indices = split_key(x, key)
    while values.shape[:1] == (1,):  # PyTorch ignores these axes, even if the target has fewer
        values = values.reshape(values.shape[1:])
    copy_(view, index_put(view, indices, values) if indices else values)
