"""Level 1: vectors. These use cuBLAS's 64-bit entry points, so a vector may be of any length."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._call import ALL_TYPES, FULL_TYPES, Call, number, typed
from ._native import CUDA_TYPE, F32, F64
from ._view import Operand, StreamLike

_HOST_POINTERS, _DEVICE_POINTERS = 0, 1  # cublasPointerMode_t


class _Vectors(Call):
    """A call on x, or on x and y of one length and type."""

    def __init__(
        self, stream: StreamLike, types: Collection = ALL_TYPES, **operands: Operand
    ) -> None:
        if "out" in operands and operands["out"] is None:
            del operands["out"]
        super().__init__(stream, **operands)
        self.type = self.dtype(types)
        self.code = CUDA_TYPE[self.type]
        self.compute = CUDA_TYPE[F64 if self.type == F64 else F32]
        self.n = self.shaped("x", None).shape[0]
        self.args: list[int] = []  # address, type and stride of each vector, as cuBLAS lists them
        for name in "xy" if "y" in operands else "x":
            vector = self.vector(name, self.n, limit=2**63 - 1)
            self.args += vector.ptr, self.code, vector.inc

    def update(self, outputs: str, routine: str, *args: int) -> None:
        self.writes(*outputs)
        if self.n:
            self.run(routine, self.n, *args)

    def to_host(self, dtype: DTypeLike, routine: str, before: list[int], *after: int) -> Any:
        result = np.zeros(1, dtype)
        if self.n:
            with self:
                if _native.is_capturing(self.stream):
                    raise RuntimeError("a result cannot return to the host during graph capture")
            self.run(routine, self.n, *before, result.ctypes.data, *after)
        return result[0]

    def reduce(self, routine: str, before: list[int], *after: int) -> float | None:
        if "out" not in self.views:
            return float(self.to_host(self.type, routine, before, *after))
        out = self.views["out"]
        if any(size != 1 for size in out.shape):
            raise ValueError(f"out has shape {out.shape}; expected one element")
        self.writes("out")
        with self as handle:
            if not self.n:
                _native.fill(out.ptr, 0, self.type.itemsize, self.stream)
                return None
            cublas = handle.cublas(self.stream)
            _native.cublas("set_pointer_mode", cublas, _DEVICE_POINTERS)
            try:
                _native.cublas(routine, cublas, self.n, *before, out.ptr, *after)
            finally:
                _native.cublas("set_pointer_mode", cublas, _HOST_POINTERS)
        return None

    def index(self, routine: str) -> int:
        if not self.n:
            raise ValueError("x is empty, so it has no largest or smallest element")
        return int(self.to_host(np.int64, routine, self.args)) - 1  # cuBLAS counts from 1


def axpy(x: Operand, y: Operand, alpha: float = 1.0, *, stream: StreamLike = None) -> None:
    """y += alpha x"""
    call = _Vectors(stream, x=x, y=y)
    alpha_ptr = call.scalar("alpha", alpha, call.type)
    call.update("y", "axpy_ex_64", alpha_ptr, call.compute, *call.args, call.compute)


def scal(x: Operand, alpha: float, *, stream: StreamLike = None) -> None:
    """x *= alpha"""
    call = _Vectors(stream, x=x)
    alpha_ptr = call.scalar("alpha", alpha, call.type)
    call.update("x", "scal_ex_64", alpha_ptr, call.compute, *call.args, call.compute)


def copy(x: Operand, y: Operand, *, stream: StreamLike = None) -> None:
    """y = x"""
    call = _Vectors(stream, x=x, y=y)
    call.update("y", "copy_ex_64", *call.args)


def swap(x: Operand, y: Operand, *, stream: StreamLike = None) -> None:
    """x, y = y, x"""
    call = _Vectors(stream, x=x, y=y)
    call.update("xy", "swap_ex_64", *call.args)


def rot(x: Operand, y: Operand, c: float, s: float, *, stream: StreamLike = None) -> None:
    """x, y = c x + s y, c y - s x. cuBLAS takes c and s rounded to the vectors' type."""
    call = _Vectors(stream, x=x, y=y)
    pair = np.array([number("c", c), number("s", s)], call.type)
    c_ptr, s_ptr = pair.ctypes.data, pair[1:].ctypes.data
    call.update("xy", "rot_ex_64", *call.args, c_ptr, s_ptr, call.code, call.compute)


def rotg(
    a: float, b: float, dtype: DTypeLike = F64, *, stream: StreamLike = None
) -> tuple[float, float, float, float]:
    """(r, z, c, s): the rotation by c and s turns (a, b) into (r, 0); z encodes c and s."""
    if np.dtype(dtype) not in FULL_TYPES:
        raise TypeError(f"dtype is {np.dtype(dtype)}; expected float32 or float64")
    values = np.array([number("a", a), number("b", b), 0, 0], dtype)
    Call(stream).run(typed("rotg", values.dtype), *(values[i:].ctypes.data for i in range(4)))
    r, z, c, s = values.tolist()
    return r, z, c, s


def dot(x: Operand, y: Operand, *, out: Operand = None, stream: StreamLike = None) -> float | None:
    """x @ y, rounded to their type. With `out` it stays on the device and nothing waits."""
    call = _Vectors(stream, x=x, y=y, out=out)
    return call.reduce("dot_ex_64", call.args, call.code, call.compute)


def nrm2(x: Operand, *, out: Operand = None, stream: StreamLike = None) -> float | None:
    """The Euclidean length of x, rounded to its type. `out` is as for `dot`."""
    call = _Vectors(stream, x=x, out=out)
    return call.reduce("nrm2ex_64", call.args, call.code, call.compute)


def asum(x: Operand, *, out: Operand = None, stream: StreamLike = None) -> float | None:
    """The sum of |x|. cuBLAS has no 16-bit form of it. `out` is as for `dot`."""
    call = _Vectors(stream, FULL_TYPES, x=x, out=out)
    ptr, _, inc = call.args
    return call.reduce(typed("asum_64", call.type), [ptr, inc])


def iamax(x: Operand, *, stream: StreamLike = None) -> int:
    """The first index, from 0, at which |x| is largest."""
    return _Vectors(stream, x=x).index("iamax_ex_64")


def iamin(x: Operand, *, stream: StreamLike = None) -> int:
    """The first index, from 0, at which |x| is smallest."""
    return _Vectors(stream, x=x).index("iamin_ex_64")
