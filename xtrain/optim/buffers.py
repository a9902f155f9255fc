"""Where an optimizer keeps things, and how they get into a checkpoint."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.backend.types import HALVES, Array, Destination, round_up
from xtrain.nn import Module, Parameter, check_shapes

ALIGNMENT = 128  # elements, so that even a 16-bit copy starts on the 256 bytes that cuBLAS likes


class FlatBuffers:
    """Moves a model's trained parameters into `weights`, and points their gradients at `grads`."""

    def __init__(self, model: Module) -> None:
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        self.parameters = dict(sorted(trained, key=lambda item: self.group(*item)))
        sizes = [round_up(p.array.size, ALIGNMENT) for p in self.parameters.values()]
        edges = list(itertools.accumulate(sizes, initial=0))
        self.spans = {name: slice(*edges[i : i + 2]) for i, name in enumerate(self.parameters)}
        self.weights, self.grads = backend.full((edges[-1],), 0), backend.full((edges[-1],), 0)
        self.state: dict[str, tuple[Array, list[str]]] = {}
        for name, p in self.parameters.items():
            p.array = backend.deposit(p.array, Destination(self.view(self.weights, name)))
            p.grad, p._grad_storage, p._bf16 = None, self.view(self.grads, name), None
        self._weight_views = {name: p.array for name, p in self.parameters.items()}
        self.bf16 = None  # the weights as products take them, which under fp16 is that type
        if (dtype := backend.current().dtype) in HALVES:
            self.bf16 = backend.cast(self.weights, dtype)
            for name, p in self.parameters.items():
                p._bf16 = self.view(self.bf16, name)
        backend.trim()  # the arrays that the parameters had before

    def group(self, name: str, parameter: Parameter) -> Any:
        """Parameters are laid out in this key's order: matrices, which decay, then the rest."""
        return parameter.ndim < 2

    def view(self, flat: Array, name: str) -> Array:
        """One parameter's part of a flat buffer, in its shape."""
        parameter = self.parameters[name]
        return flat[self.spans[name]][: parameter.array.size].reshape(parameter.shape)

    def new_state(self, kind: str, names: list[str] | None = None, flat: Array = None) -> Array:
        """A flat buffer of zeros, whose parts for `names` (default: all) go into checkpoints."""
        flat = backend.full(self.weights.shape, 0) if flat is None else flat
        self.state[kind] = flat, list(self.parameters) if names is None else names
        return flat

    def _state_views(self) -> dict[str, Array]:
        return {
            f"{kind}.{name}": self.view(flat, name)
            for kind, (flat, names) in self.state.items()
            for name in names
        }

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: backend.to_numpy(x) for name, x in self._state_views().items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """The count of steps is not part of the state: give it to `set_clock`."""
        check_shapes(state, views := self._state_views(), "the optimizer's values")
        for name, x in views.items():
            backend.write(x, state[name])
