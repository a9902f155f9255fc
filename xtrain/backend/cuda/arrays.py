"""An array in device memory: an address, a shape and strides. Views change only those three."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from xtrain.backend import hardware
from xtrain.backend.cuda import driver, memory
from xtrain.backend.cuda.formulas import apply_formula
from xtrain.backend.types import (
    HALVES,
    Array,
    CaptureError,
    Shape,
    bfloat16,
    bool_,
    float32,
    int32,
    int64,
)  # fmt: skip
from xtrain.blas import View
from xtrain.blas._view import row_major


class DeviceArray(View):
    """Strides count elements, where NumPy's count bytes."""

    def __init__(
        self, block: memory.Block, ptr: int, shape: Shape, strides: Shape, dtype: DTypeLike
    ) -> None:
        super().__init__(ptr, shape, strides, dtype, hardware.ordinal, driver.stream())
        self.block = block  # keeps the memory alive
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    def _view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "DeviceArray":
        ptr = self.ptr + offset * self.dtype.itemsize
        return DeviceArray(self.block, ptr, tuple(shape), tuple(strides), self.dtype)

    def transpose(self, axes: Sequence[int]) -> "DeviceArray":
        return self._view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    @property
    def T(self) -> "DeviceArray":
        return self.transpose(range(self.ndim)[::-1])

    def __getitem__(self, key: Any) -> "DeviceArray":
        key = list(key) if isinstance(key, tuple) else [key]
        unindexed = self.ndim - sum(item is not None and item is not ... for item in key)
        if unindexed < 0:
            raise IndexError(f"too many indices for shape {self.shape}")
        at = key.index(...) if ... in key else len(key)
        key[at : at + 1] = [slice(None)] * unindexed
        axes = zip(self.shape, self.strides, strict=True)
        shape, strides, offset = [], [], 0
        for item in key:
            size, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                kept = range(size)[item or slice(None)]
                shape.append(len(kept))
                strides.append(stride * kept.step)
                offset += stride * kept.start if kept else 0
            else:
                offset += stride * range(size)[operator.index(item)]
        return self._view(shape, strides, offset)

    def reshape(self, *sizes: Any) -> "DeviceArray":
        """A view if strides can express it, and otherwise a copy."""
        asked = sizes[0] if sizes and isinstance(sizes[0], tuple | list) else sizes
        known = math.prod(size for size in asked if size != -1)
        shape = tuple(self.size // max(known, 1) if size == -1 else int(size) for size in asked)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {tuple(asked)}")
        if self.is_contiguous():
            return self._view(shape, row_major(shape))
        strides = self._strides_for(shape)
        if strides is None:
            return self.copy().reshape(shape)
        return self._view(shape, strides)

    def _strides_for(self, shape: Shape) -> list[int] | None:
        """The strides that show the same elements in another shape, if there are any."""
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        strides = []
        # Walk both shapes from the fastest axis. The old axes taken so far leave `available`
        # elements that lie evenly spaced, `stride` apart, from which to cut the next new axis.
        available, stride = 1, 1
        for size in reversed(shape):
            while available % size:
                old_size, old_stride = axes.pop()
                if available == 1:
                    stride = old_stride
                elif old_stride != available * stride:
                    return None
                available *= old_size
            strides.append(stride)
            available //= size
            stride *= size
        return strides[::-1]

    def is_contiguous(self) -> bool:
        layout = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return self.size == 0 or all(size == 1 or have == want for size, have, want in layout)

    def copy(self) -> "DeviceArray":
        result = empty(self.shape, self.dtype)
        copy_into(result, self)
        return result

    def __reduce__(self) -> tuple[Callable[[np.ndarray], Array], tuple[np.ndarray]]:
        """`copy.deepcopy` must copy the values, and not the address."""
        return array, (to_numpy(self),)

    def __array__(self, *args: object, **options: object) -> np.ndarray:
        raise TypeError("this array is on the GPU; use the backend that made it, or to_numpy")

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "data": (self.ptr, False),
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.itemsize for stride in self.strides),
            "typestr": "<u2" if self.dtype == bfloat16 else self.dtype.str,
            "stream": self.stream,
        }


def empty(shape: Shape, dtype: DTypeLike) -> Array:
    shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
    if dtype not in (float32, *HALVES, int32, int64, bool_) and not dtype.name.startswith("float8"):
        raise TypeError(
            f"arrays on the GPU are float32, 16-bit floats, integers or bool, not {dtype}"
        )
    block = memory.Block(math.prod(shape) * dtype.itemsize)
    return DeviceArray(block, block.address, shape, row_major(shape), dtype)


def fill(x: Array, value: float) -> None:
    apply_formula(lambda: value, [], [x], None)


def copy_into(target: Array, source: Array) -> None:
    apply_formula(lambda x: x, [source], [target], None)


# ---- Layouts for kernels that take flat pointers, and move 16 bytes at a time ----


def is_packed(x: Array) -> bool:
    return x.is_contiguous() and x.ptr % 16 == 0


def packed(x: Array) -> Array:
    """`x`, or a copy of it that has no gaps and is aligned. None stays None."""
    return x if x is None or is_packed(x) else x.copy()


def vector_for(length: int, *arrays: Array) -> int:
    """Elements per access: 16 bytes of the widest array, if rows of this length allow it."""
    vector = 16 // max(x.dtype.itemsize for x in arrays)
    aligned = all(x.ptr % 16 == 0 for x in arrays)
    return vector if aligned and length % vector == 0 else 1


# ---- To and from the host ----


def array(values: np.ndarray) -> Array:
    x = empty(values.shape, values.dtype)
    write(x, values)
    return x


def write(x: Array, values: ArrayLike) -> None:
    if driver.capturing:
        raise CaptureError(
            "the step makes a tensor from host values, which a replay would not renew"
        )
    if not x.is_contiguous():
        raise ValueError("only a contiguous array can be written from the host")
    if x.size:
        host = np.broadcast_to(np.asarray(values, x.dtype), x.shape)
        memory.upload(x.ptr, np.ascontiguousarray(host))


def to_numpy(x: Array) -> np.ndarray:
    if driver.capturing:
        raise CaptureError("the step reads a tensor on the host, and a graph runs without the host")
    if not x.is_contiguous():
        x = x.copy()
    values = np.empty(x.shape, x.dtype)
    if x.size:
        driver.download(values.ctypes.data, x.ptr, x.nbytes)
    return values
