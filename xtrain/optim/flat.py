"""All of a model's trained parameters, side by side in one array.

Their gradients lie likewise in a second array, and so does each kind of optimizer state. An update
can then be one formula over a few long arrays, whatever the model.
"""

import itertools

from xtrain import backend
from xtrain.backend.types import HALVES, Array, Destination, round_up
from xtrain.errors import XtrainError
from xtrain.nn import Parameter
from xtrain.tensor import Tensor

ALIGNMENT = 128  # elements, so that even a 16-bit copy starts on the 256 bytes that cuBLAS likes


class FlatParameters:
    """Moves the parameters into `weights`, in the order given. Each becomes a view of its part."""

    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self.parameters = parameters
        sizes = [round_up(p.numel(), ALIGNMENT) for p in parameters.values()]
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self.spans = {name: slice(*edge) for name, edge in zip(parameters, edges, strict=True)}
        self.weights = backend.full((sum(sizes),), 0)
        self.grads = backend.full((sum(sizes),), 0)
        for name, p in parameters.items():
            p.array = backend.deposit(p.array, Destination(self.view(self.weights, name)))
            p.grad_buffer = self.view(self.grads, name)
            p.grad = p.half_copy = None
        self._weight_views = {name: p.array for name, p in parameters.items()}

        # In mixed precision, matmuls read a 16-bit copy of the float32 master weights.
        self.half_weights = None
        if backend.current().dtype in HALVES:
            self.half_weights = backend.cast(self.weights, backend.current().dtype)
            for name, p in parameters.items():
                p.half_copy = self.view(self.half_weights, name)
        backend.trim()  # give back the memory that the parameters had before

    def view(self, flat: Array, name: str) -> Array:
        """One parameter's part of a flat array, in its shape."""
        parameter = self.parameters[name]
        return flat[self.spans[name]][: parameter.numel()].reshape(parameter.shape)

    def gather_grads(self) -> Array:
        """`grads`, once every parameter's gradient is known to be in it."""
        for name, p in self.parameters.items():
            if p.array is not self._weight_views[name]:
                raise XtrainError(
                    f"{name} has left this optimizer: another optimizer was made for it, or its "
                    "`data` was replaced. Keep to one optimizer, and change values with `assign`"
                )
            if not p.requires_grad:
                raise XtrainError(f"{name} was frozen too late: do that before making an optimizer")
            if p.grad is None:  # backward did not reach it
                p.grad = Tensor(backend.deposit(0.0, Destination(p.grad_buffer)))
            elif p.grad.array is not p.grad_buffer:  # it was set by hand
                p.grad = Tensor(backend.deposit(p.grad.array, Destination(p.grad_buffer)))
        return self.grads
