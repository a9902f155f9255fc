"""Strides, as cuBLAS understands them.

cuBLAS reads matrices by columns, so it sees a row-major matrix as that matrix's transpose. For an
input, a flag undoes this (`Matrix.op`). An output has no flag, so a routine whose output is
row-major transposes its whole equation (`Matrix.T`): C = A B becomes Cᵀ = Bᵀ Aᵀ. Nothing moves.
"""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ._view import View

INT_MAX = 2**31 - 1


class Matrix(NamedTuple):
    ptr: int
    rows: int
    cols: int
    ld: int  # the leading dimension: elements from one stored row (or column) to the next
    row_major: bool

    @property
    def T(self) -> "Matrix":
        return Matrix(self.ptr, self.cols, self.rows, self.ld, not self.row_major)

    @property
    def op(self) -> int:
        """The cublasOperation_t that turns what cuBLAS sees into this matrix."""
        return 1 if self.row_major else 0

    def fill(self, uplo: str) -> int:
        """The cublasFillMode_t of our `uplo` triangle: a transpose swaps upper with lower."""
        return int(choice("uplo", uplo, "lower", "upper") != self.row_major)


class Vector(NamedTuple):
    ptr: int
    n: int
    inc: int


def choice(name: str, value: str, zero: str, one: str) -> bool:
    if value not in (zero, one):
        raise ValueError(f"{name} must be {zero!r} or {one!r}, not {value!r}")
    return value == one


def leading_dimension(view: View, row_major: bool) -> int | None:
    """The leading dimension of the last two axes, or None if they are not stored in that order."""
    outer, inner = (-2, -1) if row_major else (-1, -2)
    lines, length = view.shape[outer], view.shape[inner]
    if lines == 0 or length == 0:
        return max(length, 1)  # cuBLAS wants at least 1, even of an empty matrix
    if length > 1 and view.strides[inner] != 1:  # an axis of length 1 may carry any stride
        return None
    if lines == 1:
        return length
    return view.strides[outer] if view.strides[outer] >= length else None


def extent(view: View) -> tuple[int, int]:
    """The first byte of a view, and one past its last."""
    low = high = 0
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size == 0:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return view.ptr + low * view.dtype.itemsize, view.ptr + (high + 1) * view.dtype.itemsize


def overlap(x: View, y: View) -> bool:
    """Whether two views have a byte in common. Interleaved ones, like column slices, do not."""
    return np.shares_memory(_addresses(x), _addresses(y))


def _addresses(view: View) -> np.ndarray:
    """A NumPy array at a device address: good for arithmetic on addresses, never to be read."""
    size = view.dtype.itemsize
    interface = {
        "data": (view.ptr, True),
        "shape": tuple(view.shape),
        "strides": tuple(stride * size for stride in view.strides),
        "typestr": f"<u{size}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
