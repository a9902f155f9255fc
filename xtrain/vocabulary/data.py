"""PyTorch's `weight.data.normal_()`.

There `data` is a tensor, and here it is the device's array. So the array that is handed out also
has those methods of a tensor that an array lacks.
"""

import functools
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
        if name.startswith("_") or "_owner" not in vars(self):
            raise AttributeError(f"an array has no attribute {name!r}; `detach()` gives a tensor")
        return getattr(link(self._owner, Tensor(self.array), passes_gradient=False), name)

    def __getitem__(self, key: Any) -> Any:
        if "_owner" not in vars(self):
            return np.asarray(self)[key]
        part = self.array[key]
        return with_tensor_methods(part, self._owner) if is_array(part) else part

    def __array_wrap__(self, result: Any, context: Any = None, is_scalar: bool = False) -> Any:
        """The results of NumPy's arithmetic are plain arrays."""
        return result if result is self else np.asarray(result)[() if is_scalar else ...]


@functools.cache
def _subclass(plain: type) -> Any:
    return type(plain.__name__, (_TensorMethods, plain), {})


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
