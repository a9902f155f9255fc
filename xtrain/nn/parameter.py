"""The two kinds of tensor that a module owns: parameters are trained, and buffers are not."""

import warnings
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from xtrain import backend
from xtrain.autograd import grad_enabled
from xtrain.backend.types import HALVES, Array, Destination, float32
from xtrain.context import Variable
from xtrain.tensor import Tensor


def _to_device(parameter: "Parameter") -> None:
    parameter.array = backend.array(parameter.array)


# What is done with a new parameter's host values. Fine-tuning puts off the copy of a large model.
placement: Variable[Callable[["Parameter"], None]] = Variable("placement", _to_device)


class Parameter(Tensor):
    """A float32 tensor that is trained, made from host values."""

    def __init__(self, values: ArrayLike, requires_grad: bool = True) -> None:
        if isinstance(values, Tensor) and not (values.is_floating_point() or requires_grad):
            raise TypeError(f"a parameter holds floats; keep {values.dtype} in a buffer")
        super().__init__(np.asarray(values, float32), requires_grad)
        placement.get()(self)  # by default, this copies the values to the device

    def assign(self, values: ArrayLike) -> None:
        """Replace the values."""
        backend.write(self.array, values)
        self.after_write()

    def after_write(self) -> None:
        if self.half_copy is not None:
            backend.deposit(self.array, Destination(self.half_copy))


def keep_half_copies(parameters: Iterable[Parameter]) -> None:
    """In mixed precision, round weights that no optimizer looks after once, not in every pass."""
    dtype = backend.current().dtype
    for parameter in parameters:
        if dtype in HALVES and parameter.dtype != dtype:
            parameter.half_copy = backend.cast(parameter.array, dtype)


class Buffer(Tensor):
    """A tensor that a module keeps and does not train, such as a running mean.

    Its array stays at one address, where a replayed step finds it. So new values are copied in.
    GPT-2 has none, so a first reading can skip this class.
    """

    def __init__(self, array: Array | Tensor, persistent: bool = True) -> None:
        super().__init__(copy_of(array) if isinstance(array, Tensor) else array)
        self.persistent = persistent  # whether `state_dict` has it

    def assign(self, values: Tensor | ArrayLike) -> Self:
        if isinstance(values, Tensor):
            if np.broadcast_shapes(values.shape, self.shape) != self.shape:
                raise ValueError(f"shape {values.shape} does not fit a buffer of {self.shape}")
            _warn_of_lost_gradient(values)
            # By way of a copy, since the values may be a view of this very array.
            backend.deposit(copy_of(values), Destination(self.array))
        elif isinstance(values, int | float | np.number):
            backend.deposit(values, Destination(self.array))
        else:
            backend.write(self.array, values)
        return self

    def replaced_by(self, name: str, values: object) -> "Buffer":
        """For `module.name = values`. The array passes on to the buffer that is returned, and
        whoever still holds this one keeps the old values."""
        if values is self:
            return self
        if not isinstance(values, Tensor) or values.shape != self.shape:
            given = values.shape if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"buffer {name} takes a tensor of shape {self.shape}, not {given}")
        if values.is_floating_point() and not self.is_floating_point():
            raise TypeError(f"buffer {name} holds {self.dtype}, and would cut off fractions")
        old_values = copy_of(self)
        new = Buffer(self.array, self.persistent).assign(values)
        self.array = old_values
        return new

    def copy_(self, values: Tensor | ArrayLike) -> Self:
        """Unlike another tensor, it takes no gradient over from the values."""
        return self.assign(values)

    def update_(self, result: Tensor) -> Tensor:
        """For `buffer += x` and its kin. A gradient stays with the result, which is returned."""
        _warn_of_lost_gradient(result)
        super().update_(result.detach())
        return result if result.requires_grad else self


def _warn_of_lost_gradient(values: Tensor) -> None:
    if values.requires_grad and grad_enabled.get():
        warnings.warn(
            "a buffer passes no gradient on to the tensor that it was given, unlike PyTorch's. If "
            "none is wanted, detach that tensor; otherwise compute with it, not with the buffer",
            stacklevel=3,
        )


def copy_of(x: Tensor) -> Array:
    return backend.clone(backend.on_device(x.array))
