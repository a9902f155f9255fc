"""`Module`, the base class of layers and models, and the walk that finds what a module holds."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from xtrain import trees
from xtrain.backend.types import float32, is_float
from xtrain.errors import XtrainError
from xtrain.nn.parameter import Buffer, Parameter, copy_of
from xtrain.tensor import Tensor
from xtrain.tensor import tensor as from_host

T = TypeVar("T")


class Module:
    """Parameters and modules need no registering: `walk`, below, finds them among the attributes,
    also inside lists and dicts."""

    training = True  # dropout is off without it

    def forward(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.forward(*args, **options)

    def named(self, kind: type[T]) -> Iterator[tuple[str, T]]:
        """Everything of this kind that it holds. What is shared comes once, by its first name."""
        found: dict[int, tuple[str, T]] = {}
        for name, value in walk(self):
            if isinstance(value, kind):
                found.setdefault(id(value), (name, value))
        return iter(found.values())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return self.named(Parameter)

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named(Parameter)]

    def modules(self) -> list["Module"]:
        """This module and all those inside it. Each comes before its children."""
        return [module for _, module in self.named(Module)]

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    # ---- Buffers ----

    def register_buffer(self, name: str, tensor: ArrayLike, persistent: bool = True) -> None:
        """Keep a tensor that is not trained. If persistent, it is saved with the parameters."""
        if tensor is None or getattr(tensor, "requires_grad", False):
            raise ValueError(f"buffer {name} needs values, and ones that require no gradient")
        x = tensor if isinstance(tensor, Tensor) else from_host(tensor)
        vars(self)[name] = Buffer(copy_of(x), persistent)

    def named_buffers(self) -> Iterator[tuple[str, Buffer]]:
        return self.named(Buffer)

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Buffer):
            value = old.replaced_by(name, value)
        elif isinstance(old, Parameter) and _is_plain_tensor(value):
            warnings.warn(
                f"{name} was a Parameter, and a plain tensor in its place is neither trained nor "
                f"saved; change its values with `{name}.assign(...)`",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    # ---- Saving and loading ----

    def saved_tensors(self) -> dict[str, Parameter | Buffer]:
        """The parameters and the persistent buffers."""
        buffers = {name: x for name, x in self.named_buffers() if x.persistent}
        return {**dict(self.named_parameters()), **buffers}

    def state_dict(self) -> dict[str, np.ndarray]:
        """Host copies of `saved_tensors`."""
        return {name: stored_form(x) for name, x in self.saved_tensors().items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        saved = self.saved_tensors()
        check_shapes(state, saved, "the weights")
        for name, x in saved.items():
            x.assign(state[name])


def stored_form(x: Tensor) -> np.ndarray:
    """A host copy. Floats become float32, and integers and bools keep their type."""
    return np.asarray(x, float32 if is_float(x.dtype) else x.dtype)


def walk(root: object) -> list[tuple[str, Any]]:
    """`root` and every value inside it, depth first, each with a name such as "blocks.0.mlp".

    It looks into modules, lists, tuples and dicts. A value that is held in several places is listed
    in each, but is looked into only once.
    """
    found: list[tuple[str, Any]] = [("", root)]
    if isinstance(root, _HOLDERS):
        _enter(root, "", found, set())
    return found


_HOLDERS = (Module, *trees.CONTAINERS)


def _enter(holder: Any, prefix: str, found: list[tuple[str, Any]], entered: set[int]) -> None:
    entered.add(id(holder))
    for key, child in trees.children(vars(holder) if isinstance(holder, Module) else holder):
        found.append((f"{prefix}{key}", child))
        if isinstance(child, _HOLDERS) and id(child) not in entered:
            _enter(child, f"{prefix}{key}.", found, entered)


class Evaluating:
    """In a `with`, the model is in eval mode. Afterwards each module has its own mode back."""

    def __init__(self, model: Module) -> None:
        self.model = model
        self.modules = model.modules()  # found once, since sampling enters this for each token
        # A model's own `train` or `eval` may do more than set the flags.
        kind = type(model)
        self.has_own_train = kind.train is not Module.train or kind.eval is not Module.eval

    def __enter__(self) -> None:
        self.modes = [module.training for module in self.modules]
        if any(self.modes):
            if self.has_own_train:
                self.model.eval()
            else:
                self._set_flags([False] * len(self.modules))

    def __exit__(self, *error: object) -> None:
        if any(self.modes):
            if self.has_own_train:
                self.model.train(self.modes[0])
            self._set_flags(self.modes)

    def _set_flags(self, modes: list[bool]) -> None:
        for module, mode in zip(self.modules, modes, strict=True):
            vars(module)["training"] = mode


def check_shapes(found: Mapping[str, Any], wanted: Mapping[str, Any], what: str) -> None:
    """Raise unless the two have the same names, with arrays of the same shapes."""

    def described(arrays: Mapping[str, Any], name: str) -> str:
        return f"shape {tuple(arrays[name].shape)}" if name in arrays else "nothing"

    for name in [*wanted, *found]:
        has, needs = described(found, name), described(wanted, name)
        if has != needs:
            raise XtrainError(
                f"{what} do not fit the model: for {name} they have {has}, and it has {needs}"
            )


def _is_plain_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, Parameter)
