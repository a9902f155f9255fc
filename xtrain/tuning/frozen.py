"""Weights that `model.lora` or `model.freeze` keep as they are: a run's base.

A product in 16 bits reads only a weight's rounding. Float32 is there for the small updates of
training, so a card need not hold it for a frozen matrix. The host does, for saving.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from xtrain import backend, nn
from xtrain.backend.types import HALVES, Array, float32
from xtrain.nn.parameter import placement
from xtrain.tensor import Tensor


def _card_in_16_bits() -> bool:
    return backend.current().device == "cuda" and backend.current().dtype in HALVES


class OnHost(nn.Parameter):
    """A new parameter, which goes to the card when its array is first asked for. Only once the
    whole model is built do its weights have names, which say in what type they are to be held."""

    shape = property(lambda self: vars(self)["array"].shape)
    dtype = property(lambda self: vars(self)["array"].dtype)

    @property
    def array(self) -> Array:
        self.array = backend.array(vars(self)["array"])
        return self.array

    @array.setter
    def array(self, array: Array) -> None:
        _become(self, nn.Parameter, array=array)

    def assign(self, values: Any) -> None:
        if type(self) is OnHost:
            vars(self)["array"][...] = values
        else:  # `p.assign(p * 2)` looks this method up first, and then sends `p` to the card
            self.assign(values)

    def numpy(self) -> np.ndarray:
        return vars(self)["array"].copy()


@contextlib.contextmanager
def building_on_host(wanted: bool) -> Iterator[None]:
    def keep(parameter: nn.Parameter) -> None:
        if type(parameter) is nn.Parameter:
            _become(parameter, OnHost, array=parameter.array.copy())
        else:
            usual(parameter)

    usual = placement.get()
    with placement.using(keep if wanted and _card_in_16_bits() else usual):
        yield


class Frozen(nn.Parameter):
    exact: np.ndarray | None = None  # the float32 values, if `array` is their rounding
    in_base = False  # whether the run's base file has these values
    lent = False  # whether `data` was handed out, after which they can change unannounced

    def assign(self, values: Any) -> None:
        if self.exact is not None:
            self.exact[...] = values
        super().assign(values if self.exact is None else self.exact)
        self.in_base = False

    def numpy(self) -> np.ndarray:
        if self.exact is None:
            return super().numpy()
        if not self.lent:
            return self.exact.copy()
        held = super().numpy()
        return np.where(held == self.exact.astype(held.dtype), self.exact, held.astype(float32))

    @property
    def data(self) -> Array:
        self.lent = True
        return super().data

    @data.setter
    def data(self, array: Array) -> None:
        self.lent = True
        vars(Tensor)["data"].fset(self, array)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value:  # it is to be trained after all
            array = self.array if self.exact is None else backend.array(self.numpy())
            _become(self, nn.Parameter, array=array, exact=None)
        object.__setattr__(self, name, value)


def hold(name: str, parameter: nn.Parameter) -> None:
    """Freeze a parameter. Vectors are too small to matter, and a rounded router makes ties."""
    parameter.requires_grad = False
    if type(parameter) not in (nn.Parameter, OnHost):  # a subclass keeps its own ways
        return
    if _card_in_16_bits() and parameter.ndim > 1 and "router" not in name:
        exact = vars(parameter)["array"] if type(parameter) is OnHost else parameter.numpy()
        rounded = backend.array(exact.astype(backend.current().dtype))
        _become(parameter, Frozen, exact=exact, array=rounded)
    else:
        _become(parameter, Frozen, array=parameter.array)


def _become(parameter: Tensor, kind: type, **attributes: Any) -> None:
    """It stays the same object, since several layers may hold it."""
    object.__setattr__(parameter, "__class__", kind)
    vars(parameter).update(attributes)
