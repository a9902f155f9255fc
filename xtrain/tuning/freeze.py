"""Applying `model.lora` and `model.freeze` to a new model. The frozen weights are a run's base.

A matmul in 16 bits reads only a weight's rounded values. Float32 is there for the small updates of
training, so a GPU need not hold it for a frozen matrix. The host does, for saving.
"""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from xtrain import backend, nn
from xtrain.backend.types import HALVES, Array, float32
from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.nn.parameter import placement
from xtrain.optim.groups import matching
from xtrain.tensor import Tensor
from xtrain.tuning import lora

# A row's distance from its nearest neighbour, as a share of the usual distance. In GPT-2 and
# SmolLM2 it is at most 0.06 for unused tokens, and at least 0.13 for those that end a turn.
UNTRAINED = 0.08


def freeze(model: nn.Module, config: ModelConfig) -> None:
    """Call this before the optimizer is made, which then keeps no state for frozen weights.

    A weight that the model froze itself stays the model's to change, as a buffer is.
    """
    base = [name for name, _ in model.named_parameters()]
    adapters = lora.new_adapters(model, config.lora) if config.lora else {}
    names = base + [f"{layer}.lora_{half}" for layer in adapters for half in "ab"]
    chosen = set(matching(config.freeze, names, "model.freeze matches no parameter"))
    if config.lora:
        # An adapter whose B stays zero would cost time, and add nothing.
        useful = [x for layer, x in adapters.items() if f"{layer}.lora_b" not in chosen]
        lora.attach(model, useful, config.lora_scale)
        chosen.update(base)
    for name, parameter in model.named_parameters():
        if name in chosen and parameter.requires_grad:
            _freeze_weight(name, parameter)
    frozen = [p for p in model.parameters() if not p.requires_grad]
    if config.freeze and len(frozen) == len(model.parameters()):
        raise XtrainError(f"model.freeze = {list(config.freeze)} leaves no parameter to train")
    nn.keep_half_copies(frozen)


def unlearnable_tokens(
    model: nn.Module, weights: dict[str, np.ndarray], tokens: list[int], rivals: np.ndarray
) -> list[int]:
    """Those of the `tokens` that the model can never prefer to one of the `rivals`.

    Tokens that pretraining never saw have nearly the same row in the head. While those rows are
    frozen, they get nearly the same logit, whatever the layers before the head learn.
    """
    name = "head.weight" if "head.weight" in weights else "token_embedding.weight"
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    if name not in weights or trained & {name, "head.lora_b"}:
        return []
    rows = weights[name]  # (vocabulary, width)
    squares = np.einsum("vc,vc->v", rows, rows)
    found = []
    for token in tokens:
        distances = np.sqrt(np.abs(squares - 2 * (rows @ rows[token]) + squares[token]))
        nearest = distances[rivals[rivals != token]].min(initial=np.inf)
        if nearest <= UNTRAINED * np.median(distances):
            found.append(token)
    return found


def _freeze_weight(name: str, parameter: nn.Parameter) -> None:
    parameter.requires_grad = False
    if type(parameter) not in (nn.Parameter, OnHost):  # a user's subclass keeps its behaviour
        return
    # Vectors are too small to matter, and a rounded router makes ties.
    if _gpu_uses_16_bits() and parameter.ndim > 1 and "router" not in name:
        exact = vars(parameter)["array"] if type(parameter) is OnHost else parameter.numpy()
        rounded = backend.array(exact.astype(backend.current().dtype))
        _become(parameter, Frozen, exact=exact, array=rounded)
    else:
        _become(parameter, Frozen, array=parameter.array)


def _gpu_uses_16_bits() -> bool:
    return backend.current().device == "cuda" and backend.current().dtype in HALVES


def _become(parameter: nn.Parameter, kind: type[nn.Parameter], **attributes: object) -> None:
    """Change a parameter's class, as PyTorch does when a lazy parameter gets its values.

    It must stay the same object. A closure that still held the old one would read values that are
    not saved, and would give the new one no gradient if that is unfrozen.
    """
    object.__setattr__(parameter, "__class__", kind)
    vars(parameter).update(attributes)


class Frozen(nn.Parameter):
    """A weight of the base. It notes whether it changes, since the base is saved only once."""

    exact: np.ndarray | None = None  # the float32 values, if `array` holds them rounded
    in_base = False  # whether the run's base file has these values
    data_handed_out = False  # after which the values can change unannounced

    def assign(self, values: ArrayLike) -> None:
        if self.exact is not None:
            self.exact[...] = values
            values = self.exact
        backend.write(self.array, values)
        super().after_write()
        self.in_base = False

    def after_write(self) -> None:
        super().after_write()
        self.data_handed_out = True  # so that a save looks at the array, and not at `exact`

    def numpy(self) -> np.ndarray:
        if self.exact is None:
            return super().numpy()
        if not self.data_handed_out:
            return self.exact.copy()
        rounded = super().numpy()
        is_unchanged = rounded == self.exact.astype(rounded.dtype)
        return np.where(is_unchanged, self.exact, rounded.astype(float32))

    @property
    def data(self) -> Array:
        self.data_handed_out = True
        return super().data

    @data.setter
    def data(self, array: Array) -> None:
        self.data_handed_out = True
        vars(Tensor)["data"].fset(self, array)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value:  # it is to be trained after all
            array = self.array if self.exact is None else backend.array(self.numpy())
            _become(self, nn.Parameter, array=array, exact=None)
        object.__setattr__(self, name, value)


# ---- Building a model that would not fit on the GPU in float32 ----


def building_on_host(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """New parameters wait on the host. Only once the whole model is built do they have names,
    which say whether they are frozen, and so in what type the GPU is to hold them."""
    usual = placement.get()

    def keep_on_host(parameter: nn.Parameter) -> None:
        if type(parameter) is nn.Parameter:
            _become(parameter, OnHost, array=parameter.array.copy())
        else:
            usual(parameter)

    return placement.using(keep_on_host if wanted and _gpu_uses_16_bits() else usual)


class OnHost(nn.Parameter):
    """A new parameter, which moves to the GPU when its array is first asked for."""

    shape = property(lambda self: vars(self)["array"].shape)
    dtype = property(lambda self: vars(self)["array"].dtype)

    @property
    def array(self) -> Array:
        self.array = backend.array(vars(self)["array"])
        return self.array

    @array.setter
    def array(self, array: Array) -> None:
        _become(self, nn.Parameter, array=array)

    def assign(self, values: ArrayLike) -> None:
        if type(self) is OnHost:
            vars(self)["array"][...] = values
        else:  # `p.assign(p * 2)` looks this method up first, and then moves `p` to the GPU
            self.assign(values)

    def numpy(self) -> np.ndarray:
        return vars(self)["array"].copy()
