"""What every routine does: read and check its operands, then run in order with their streams."""

import ctypes
from collections.abc import Collection, Iterable

import numpy as np

from . import _native
from ._handle import Handle, handle_for
from ._layout import INT_MAX, Matrix, Vector, extent, leading_dimension, overlap
from ._native import BF16, F16, F32, F64
from ._view import Operand, StreamLike, View, as_view, stream_handle

FULL_TYPES = (F32, F64)
ALL_TYPES = (F32, F64, F16, BF16)
_LEGACY_STREAM = 1  # another name for stream 0


class Call:
    """One call's operands, by name, the output last. cuBLAS is reached inside `with call:`."""

    def __init__(self, stream: StreamLike, /, **operands: Operand) -> None:
        given = None if stream is None else stream_handle(stream)
        self.views: dict[str, View] = {}
        self._scalars: list[ctypes.c_double | ctypes.c_float] = []
        self.device = -1  # until an operand with elements names one
        streams: list[int] = []
        for name, array in operands.items():
            view = array if isinstance(array, View) else as_view(name, array, given)
            self.views[name] = view
            if len(view.shape) != len(view.strides):
                raise ValueError(f"{name} has shape {view.shape} but strides {view.strides}")
            if 0 in view.shape:
                continue
            if view.ptr <= 0 or view.ptr % view.dtype.itemsize:
                raise ValueError(f"{name} is at {view.ptr:#x}, where no {view.dtype} can be")
            if self.device not in (-1, view.device):
                raise ValueError(f"{name} is on device {view.device}, others on {self.device}")
            self.device = view.device
            if view.stream is not None:
                streams.append(0 if view.stream == _LEGACY_STREAM else view.stream)
        if given is not None:  # the caller has taken charge of the order
            streams = [0 if given == _LEGACY_STREAM else given]
        self.stream = streams[-1] if streams else 0
        self._other_streams = set(streams) - {self.stream}

    def dtype(self, allowed: Collection[np.dtype], names: Iterable[str] = ()) -> np.dtype:
        """The one type of the named operands (by default, of all)."""
        for name in names or self.views:
            dtype = self.views[name].dtype
            if dtype not in allowed:
                expected = " or ".join(map(str, allowed))
                raise TypeError(f"{name} has dtype {dtype}; expected {expected}")
            allowed = (dtype,)
        return dtype

    def shaped(self, name: str, *shape: int | None) -> View:
        """The operand, if it has this shape. None stands for any size."""
        view = self.views[name]
        if len(view.shape) == len(shape):
            for size, wanted in zip(view.shape, shape, strict=True):
                if size < 0 or (wanted is not None and size != wanted):
                    break
            else:
                return view
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {view.shape}; expected ({expected})")

    def matrix(self, name: str, *shape: int | None, row_major: bool = True) -> Matrix:
        """The operand's last two axes. `row_major` settles a shape that fits both orders."""
        view = self.shaped(name, *shape)
        for order in (row_major, not row_major):
            if ld := leading_dimension(view, order):
                if max(ld, *view.shape) > INT_MAX:
                    raise ValueError(f"{name} has a size or stride above the limit of {INT_MAX}")
                return Matrix(view.ptr, view.shape[-2], view.shape[-1], ld, order)
        raise ValueError(
            f"{name} has shape {view.shape} and strides {view.strides}; "
            "its rows or its columns must be contiguous, ascending and disjoint"
        )

    def square(self, name: str, n: int | None = None) -> Matrix:
        n = self.shaped(name, n, n).shape[0]
        return self.matrix(name, n, n)

    def vector(self, name: str, n: int | None = None, limit: int = INT_MAX) -> Vector:
        view = self.shaped(name, n)
        n = view.shape[0]
        inc = view.strides[0] if n > 1 else 1
        if inc < 1:  # cuBLAS would count from the other end, or silently do nothing
            raise ValueError(f"{name} has stride {inc}; it must be positive")
        if n * inc > limit:
            raise ValueError(f"{name} spans more elements than the limit of {limit}")
        return Vector(view.ptr, n, inc)

    def writes(self, *outputs: str, ignore: Collection[str] = ()) -> None:
        """Check that the outputs are writable and share no memory with any other operand."""
        written = set(outputs)
        for name in outputs:
            if self.views[name].readonly:
                raise ValueError(f"{name} is read-only or requires a gradient")
        spans = [(*extent(view), name) for name, view in self.views.items() if name not in ignore]
        # Sweep upwards through memory; only operands whose spans meet need the exact test.
        earlier: dict[bool, list[tuple[int, str]]] = {True: [], False: []}
        for start, end, name in sorted(spans):
            for kind in (True, False) if name in written else (True,):
                if earlier[kind]:
                    earlier[kind] = [span for span in earlier[kind] if span[0] > start]
                for _, other in earlier[kind]:
                    if overlap(self.views[name], self.views[other]):
                        output, other = (name, other) if name in written else (other, name)
                        raise ValueError(f"{output} is written, so it must not overlap {other}")
            earlier[name in written].append((end, name))

    def scalar(self, name: str, value: float, dtype: np.dtype) -> int:
        """The host address of `value`, in the type that arithmetic on `dtype` is done in."""
        box = (ctypes.c_double if dtype == F64 else ctypes.c_float)(number(name, value))
        self._scalars.append(box)
        return ctypes.addressof(box)

    def __enter__(self) -> Handle:
        self._handle = handle_for(self.device if self.device >= 0 else _native.current_device())
        self._handle.__enter__()
        try:
            for other in self._other_streams:
                _native.order(other, self.stream)
        except BaseException:
            self._handle.__exit__()
            raise
        return self._handle

    def __exit__(self, *_: object) -> None:
        try:
            for other in self._other_streams:
                _native.order(self.stream, other)
        finally:
            self._handle.__exit__()

    def run(self, routine: str, *args: object) -> None:
        with self as handle:
            _native.cublas(routine, handle.cublas(self.stream), *args)


def number(name: str, value: float) -> float:
    try:
        return ctypes.c_double(value).value  # unlike float(), this takes no text
    except TypeError:
        raise TypeError(f"{name} must be a real number, not {value!r}") from None


def typed(routine: str, dtype: np.dtype) -> str:
    """BLAS spells the type as a first letter: sgemv, dgemv."""
    return ("d" if dtype == F64 else "s") + routine
