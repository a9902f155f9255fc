"""PyTorch's `weight.data.normal_()`.

There `data` is a tensor, and here it is the device's array. So the array that is handed out also
has those methods of a tensor that an array lacks. Where both have a method, and a call could be
meant for either, it has PyTorch's meaning.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain.aliases import link
from xtrain.backend.types import Array, is_array
from xtrain.tensor import Tensor


class _TensorMethods:
    """What NumPy derives from such an array, by a reshape or a copy, has the class but no owner."""

    array: Array  # the same elements, in the backend's own class
    _owner: Tensor  # the tensor whose `data` this is, or is a part of

    def __getattr__(self, name: str) -> Any:
        is_private = name.startswith("_") and name not in _DIFFERENT
        if is_private or "_owner" not in vars(self):
            raise AttributeError(f"an array has no attribute {name!r}; `detach()` gives a tensor")
        return getattr(self._tensor(), name)

    def _tensor(self) -> Tensor:
        return link(self._owner, Tensor(self.array), passes_gradient=False)

    def __getitem__(self, key: Any) -> Any:
        if "_owner" not in vars(self):
            return np.asarray(self)[key]
        part = self.array[key]
        return with_tensor_methods(part, self._owner) if is_array(part) else part

    def __setitem__(self, key: Any, values: Any) -> None:
        if isinstance(self, np.ndarray):
            np.asarray(self)[key] = values
        else:
            self._tensor()[key] = values

    def __array_wrap__(self, result: Any, context: Any = None, is_scalar: bool = False) -> Any:
        """The results of NumPy's arithmetic are plain arrays."""
        return result if result is self else np.asarray(result)[() if is_scalar else ...]


# For each method that both have: the numbers of positional arguments with which NumPy would give
# another result. Its `std` divides by n, its `max(1)` has no indices, and its `transpose(0, 1)`
# changes nothing.
_DIFFERENT = {
    "std": (0, 1), "var": (0, 1), "max": (1,), "min": (1,), "sort": (0, 1), "repeat": (1, 2),
    "transpose": (2,), "sum": (), "mean": (), "argmax": (), "argmin": (), "cumsum": (),
    "__iadd__": (), "__isub__": (), "__imul__": (), "__itruediv__": (),
}  # fmt: skip


def _of_tensor(array: _TensorMethods, name: str, *args: Any, **options: Any) -> Any:
    return array.__getattr__(name)(*args, **options)


def _either(name: str, of_array: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: _TensorMethods, *args: Any, **options: Any) -> Any:
        if options:  # NumPy's functions, such as `np.std`, always pass its keywords
            is_pytorchs = bool(options.keys() & {"dim", "keepdim", "unbiased", "descending"})
        else:
            is_pytorchs = len(args) in _DIFFERENT[name] or any(isinstance(x, Tensor) for x in args)
        if is_pytorchs and "_owner" in vars(self):
            return _of_tensor(self, name, *args, **options)
        return of_array(self, *args, **options)

    return method


@functools.cache
def _subclass(plain: type) -> Any:
    shared = [name for name in _DIFFERENT if hasattr(plain, name)]
    methods: dict[str, Any] = {name: _either(name, getattr(plain, name)) for name in shared}
    for name in _DIFFERENT.keys() - shared:  # Python does not ask `__getattr__` for an operator
        methods[name] = functools.partialmethod(_of_tensor, name)
    return type(plain.__name__, (_TensorMethods, plain), methods)


def with_tensor_methods(array: Array, owner: Tensor) -> Array:
    kind: Any = type(array)
    if not isinstance(array, _TensorMethods):
        kind = _subclass(kind)
    if isinstance(array, np.ndarray):
        view: Array = array.view(kind)
    else:
        view = object.__new__(kind)
        view.__dict__.update(vars(array))
    view.array, view._owner = array, owner
    return view
