"""Where a view's elements lie in memory. In-place operations need to know which views overlap."""

from typing import NamedTuple

import numpy as np

from xtrain.backend.types import Array, Shape


class Layout(NamedTuple):
    """Element (i, j, ...) lies at `address + i * strides[0] + j * strides[1] + ...`, in bytes."""

    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype

    @classmethod
    def of(cls, x: Array) -> "Layout":
        if isinstance(x, np.ndarray):
            return cls(x.ctypes.data, x.shape, x.strides, x.dtype)
        return cls(x.ptr, x.shape, tuple(n * x.dtype.itemsize for n in x.strides), x.dtype)

    @property
    def __array_interface__(self) -> dict[str, object]:
        """With this NumPy can reason about the layout. It must never read a GPU's address."""
        data, item = (self.address, True), f"|V{self.dtype.itemsize}"
        return dict(version=3, data=data, shape=self.shape, strides=self.strides, typestr=item)

    def overlaps(self, other: "Layout") -> bool:
        return np.shares_memory(np.asarray(self), np.asarray(other))

    def bounds(self) -> tuple[int, int]:
        """The address of its lowest byte, and of the byte after its highest."""
        return np.lib.array_utils.byte_bounds(np.asarray(self))

    def is_contiguous(self) -> bool:
        return np.asarray(self).flags.c_contiguous

    def laid_over(self, flat: Array, start: int) -> Array:
        """The same view of the vector `flat`, as if that began at the address `start`."""
        offset = self.address - start
        if isinstance(flat, np.ndarray):
            return np.ndarray(self.shape, self.dtype, flat, offset, self.strides)
        strides = tuple(n // self.dtype.itemsize for n in self.strides)
        return type(flat)(flat.block, flat.ptr + offset, self.shape, strides, self.dtype)
