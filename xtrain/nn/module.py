"""`Module`, the base class of layers and models, and the walk that finds what a module holds."""

import reprlib
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from xtrain import trees
from xtrain.backend.types import float32, is_float
from xtrain.errors import XtrainError
from xtrain.nn.parameter import Buffer, Parameter
from xtrain.tensor import Tensor, requested_type
from xtrain.tensor import tensor as from_host

T = TypeVar("T")


class Module:
    """Parameters and modules need no registering: `walk`, below, finds them among the attributes,
    also inside lists and dicts."""

    training = True  # dropout is off without it
    _forward_pre_hooks: tuple["Hook", ...] = ()
    _forward_hooks: tuple["Hook", ...] = ()

    def forward(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError

    def __call__(self, *args: Any, **options: Any) -> Any:
        for hook in self._forward_pre_hooks:
            if (changed := hook.function(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        result = self.forward(*args, **options)
        for hook in self._forward_hooks:
            if (changed := hook.function(self, args, result)) is not None:
                result = changed
        return result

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
        return ParameterIterator(parameter for _, parameter in self.named(Parameter))

    def modules(self) -> list["Module"]:
        """This module and all those inside it. Each comes before its children."""
        return [module for _, module in self.named(Module)]

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    # ---- More of PyTorch's methods. A first reading can go on at the function `walk` ----

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        return self.named(Module)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules in its attributes, lists and dicts, without those inside them."""
        found = {id(x): (name, x) for name, x in _held(vars(self)) if isinstance(x, Module)}
        return iter(found.values())

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def add_module(self, name: str, module: Callable[..., Any]) -> None:
        if not callable(module):
            raise TypeError(f"{type(self).__name__} takes modules, not a {type(module).__name__}")
        setattr(self, name, module)

    def register_parameter(self, name: str, parameter: Parameter | None) -> None:
        setattr(self, name, parameter)

    def apply(self, function: Callable[["Module"], object]) -> Self:
        """Call a function with each module. Children come first, so a parent has the last word."""

        def visit(module: Module, above: list[Module]) -> None:
            for child in module.children():
                if child not in above:  # a module may know its parent
                    visit(child, [*above, child])
            function(module)

        visit(self, [self])
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: Any = None, dtype: DTypeLike | None = None) -> Self:
        """There is one device, and weights are float32. So this only checks what is asked for."""
        if requested_type(device, dtype) not in (None, float32):
            raise TypeError("weights are float32; `compute.precision` sets the type of the matmuls")
        return self

    def register_forward_hook(self, function: Callable[..., Any]) -> "Hook":
        """`function(module, args, result)` follows each call, and may return another result."""
        return Hook(self, "_forward_hooks", function)

    def register_forward_pre_hook(self, function: Callable[..., Any]) -> "Hook":
        """`function(module, args)` comes before each call, and may return other arguments."""
        return Hook(self, "_forward_pre_hooks", function)

    def extra_repr(self) -> str:
        """What `print` shows besides the children: settings, and the shapes of tensors."""
        shown = []
        for name, x in vars(self).items():
            if isinstance(x, Parameter | Buffer):
                shown.append(f"{name}={x.shape}")
            elif isinstance(x, int | float | str) and name != "training":
                shown.append(f"{name}={x!r}")
        return ", ".join(shown)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self.named_children()]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines]))
        return f"{type(self).__name__}(\n{textwrap.indent(body, '  ')}\n)"

    # ---- Buffers ----

    def register_buffer(self, name: str, tensor: ArrayLike, persistent: bool = True) -> None:
        """Keep a tensor that is not trained. If persistent, it is saved with the parameters."""
        if tensor is None and not persistent:  # what is put there later is a plain attribute
            vars(self)[name] = None
            return
        if tensor is None or getattr(tensor, "requires_grad", False):
            raise ValueError(f"buffer {name} needs values, and ones that require no gradient")
        x = tensor if isinstance(tensor, Tensor) else from_host(tensor)
        vars(self)[name] = Buffer(x, persistent)

    def named_buffers(self) -> Iterator[tuple[str, Buffer]]:
        return self.named(Buffer)

    def buffers(self) -> Iterator[Buffer]:
        return (buffer for _, buffer in self.named(Buffer))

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

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> "Mismatch":
        """From NumPy's arrays or PyTorch's tensors. Unless `strict`, some may be left over."""
        saved = self.saved_tensors()
        first_names = {id(x): name for name, x in saved.items()}
        # PyTorch lists a shared tensor, such as a tied head's weight, under each of its names.
        aliases = {name: first_names[id(x)] for name, x in walk(self) if id(x) in first_names}
        given: dict[str, np.ndarray] = {}
        for name, values in state.items():
            values, first_name = _on_host(values), aliases.get(name, name)
            if first_name in given and not np.array_equal(given[first_name], values, True):
                raise XtrainError(f"the model ties {name} to {first_name}, and the weights differ")
            given[first_name] = values
        missing = [name for name in saved if name not in given]
        unexpected = [name for name in given if name not in saved]
        if not strict:
            saved = {name: x for name, x in saved.items() if name in given}
            given = {name: given[name] for name in saved}
        check_shapes(given, saved, "the weights")
        for name, x in saved.items():
            x.assign(given[name])
        return Mismatch(missing, unexpected)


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


def _held(container: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested lists and dicts, with their names. It does not look into modules."""
    for key, child in trees.children(container):
        if isinstance(child, trees.CONTAINERS):
            yield from _held(child, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", child


class ParameterIterator(list):
    """A list that also answers PyTorch's idiom `next(model.parameters())`.

    As with an iterator, `next` removes the item.
    """

    def __next__(self) -> Parameter:
        if not self:
            raise StopIteration
        return self.pop(0)


class Hook:
    """A function that a module calls around `forward`, until `remove` is called."""

    def __init__(self, module: Module, attribute: str, function: Callable[..., Any]) -> None:
        self.module, self.attribute, self.function = module, attribute, function
        setattr(module, attribute, (*getattr(module, attribute), self))

    def remove(self) -> None:
        others = [x for x in vars(self.module).pop(self.attribute, ()) if x is not self]
        if others:
            setattr(self.module, self.attribute, tuple(others))


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _on_host(values: Any) -> np.ndarray:
    if hasattr(values, "is_cuda"):  # PyTorch's. NumPy takes none in bf16, or on a GPU
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    return values if hasattr(values, "shape") else np.asarray(values)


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
