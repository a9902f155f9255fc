"""A module's state: its buffers, what it saves and loads, and its weights' 16-bit copies."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from xtrain import backend
from xtrain.backend import writes
from xtrain.backend.types import HALVES, Array, Destination, float32, int32
from xtrain.errors import XtrainError
from xtrain.ops.shapes import EXACT
from xtrain.tensor import Tensor
from xtrain.tensor import tensor as from_host


def _to_device(parameter: Tensor) -> None:
    parameter.array = backend.array(parameter.array)


place: Callable[..., None] = _to_device  # for a new parameter. `models/frozen.py` can put it off


def _in_place(combine: Callable[..., Tensor]) -> Callable[..., Any]:
    """`buffer += x`. A result that has a gradient stays a new tensor, since a buffer has none."""

    def update(buffer: "Buffer", other: Any) -> Tensor:
        result = combine(buffer, other)
        return result if result.requires_grad else buffer.assign(result)

    return update


def _copy_of(x: Tensor) -> Array:
    array = backend.on_device(x.array)
    writes.wait()
    return array.copy()


class Buffer(Tensor):
    """A tensor that a module keeps and does not train. Its array stays at one address for good,
    where a replayed step finds it, so new values are copied in, by the device."""

    persistent = True  # whether `state_dict` has it

    def assign(self, values: Any) -> Self:
        if isinstance(values, Tensor):
            if np.broadcast_shapes(values.shape, self.shape) != self.shape:
                raise ValueError(f"shape {values.shape} does not fit a buffer of {self.shape}")
            # A copy, since the values may be a view of this very array.
            backend.deposit(_copy_of(values), Destination(self.array))
        elif isinstance(values, int | float | np.number):
            backend.deposit(float(values), Destination(self.array))
        else:
            backend.write(self.array, values)
        return self

    copy_ = assign

    def add_(self, other: Tensor | float, *, alpha: float = 1) -> Self:
        return self.assign(self + other * alpha)

    def mul_(self, other: Tensor | float) -> Self:
        return self.assign(self * other)

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)

    def successor(self, name: str, values: Any) -> "Buffer":
        """For `module.name = values`. The array passes on to a new tensor, and whoever still holds
        this one keeps the old values."""
        if values is self:
            return self
        if not isinstance(values, Tensor) or values.shape != self.shape:
            given = values.shape if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"buffer {name} takes a tensor of shape {self.shape}, not {given}")
        new, before = Buffer(self.array), self.array.copy()
        new.persistent = self.persistent
        new.assign(values)
        self.array = before
        return new


class Stateful:
    """The methods of `nn.Module` that a step does not call."""

    _named: Callable[..., Iterator[tuple[str, Any]]]
    named_parameters: Callable[..., Iterator[tuple[str, Any]]]

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Keep a tensor that is not trained. If persistent, it is saved with the parameters."""
        if tensor is None or getattr(tensor, "requires_grad", False):
            raise ValueError(f"buffer {name} needs values, and ones that require no gradient")
        x = tensor if isinstance(tensor, Tensor) else from_host(tensor)
        if persistent and x.dtype == int32 and (np.abs(np.asarray(x, int)) > EXACT).any():
            raise ValueError(f"buffer {name} is saved in float32, which rounds integers so large")
        buffer = vars(self)[name] = Buffer(_copy_of(x))
        buffer.persistent = persistent

    def named_buffers(self) -> Iterator[tuple[str, Buffer]]:
        return self._named(Buffer)

    def _saved(self) -> dict[str, Any]:
        buffers = {name: x for name, x in self.named_buffers() if x.persistent}
        return dict(self.named_parameters()) | buffers

    def state_dict(self) -> dict[str, np.ndarray]:
        """Host copies of the parameters and the persistent buffers, in float32."""
        return {name: np.asarray(x, float32) for name, x in self._saved().items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        check_shapes(state, saved := self._saved(), "the weights")
        for name, x in saved.items():
            x.assign(state[name])


def keep_bf16_copies(model: Any) -> None:
    """In bf16 or fp16, round the weights once and not in every pass, as an optimizer does."""
    if (dtype := backend.current().dtype) in HALVES:
        for parameter in model.parameters():
            parameter._bf16 = backend.cast(parameter.array, dtype)


def check_shapes(found: Mapping[str, Any], wanted: Mapping[str, Any], what: str) -> None:
    for name in [*wanted, *found]:
        has, needs = (f"shape {d[name].shape}" if name in d else "nothing" for d in (found, wanted))
        if has != needs:
            raise XtrainError(
                f"{what} do not fit the model: for {name} they have {has}, and it has {needs}"
            )
