"""A View says where an array lies on a device. Other libraries' arrays are read into Views."""

import ctypes
import math
import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._native import BF16, E4M3, E5M2, F16, F32, F64

# These come from libraries that are never imported here, so a type checker cannot know them.
Operand: TypeAlias = Any  # a View, a PyTorch tensor, or an array with DLPack or the CUDA interface
StreamLike: TypeAlias = Any  # a stream of PyTorch, CuPy, numba or cuda.core, or its integer handle


class View:
    """Device memory seen as an array. Strides count elements. A View owns nothing.

    `stream` is the handle of the stream that the array's other work is queued on, if any.
    """

    readonly = False
    owner: object = None  # keeps a DLPack export alive

    def __init__(
        self,
        ptr: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DTypeLike,
        device: int = 0,
        stream: int | None = None,
    ) -> None:
        self.ptr = ptr
        self.shape = shape
        self.strides = strides
        self.dtype: np.dtype = np.dtype(dtype)
        self.device = device
        self.stream = stream

    def __repr__(self) -> str:
        where = f"strides={self.strides}, device={self.device}"
        return f"{type(self).__name__}({self.ptr:#x}, {self.shape}, {self.dtype}, {where})"


def stream_handle(stream: StreamLike) -> int:
    if hasattr(stream, "__cuda_stream__"):  # cuda.core, numba, recent PyTorch and CuPy
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):  # older PyTorch, older CuPy
        if hasattr(stream, attribute) and not hasattr(stream, "shape"):
            return int(getattr(stream, attribute))
    if isinstance(stream, int) and stream >= 0:
        return int(stream)
    raise TypeError(f"stream must be a CUDA stream or its integer handle, not {stream!r}")


def as_view(name: str, array: Operand, stream: int | None) -> View:
    """Describe a foreign array without copying it. `stream` is where it will be used, if known."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return _from_torch(name, array, torch)
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface and np.dtype(interface["typestr"]).kind != "V":  # it cannot spell bf16
        return _from_interface(name, interface)
    if hasattr(array, "__dlpack__") and array.__dlpack_device__()[0] in _DLPACK_CUDA:
        if stream is None and interface:
            stream = interface.get("stream")
        return _from_dlpack(name, array, stream or 0)
    if interface:
        raise TypeError(f"{name} has dtype {interface['typestr']}; bfloat16 needs DLPack or a View")
    raise TypeError(f"{name} must be an array on a CUDA device, not {type(array).__name__}")


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _from_interface(name: str, interface: dict[str, Any]) -> View:
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    ptr, readonly = interface["data"]
    in_bytes = interface.get("strides") or ()
    if interface.get("mask") is not None or any(step % dtype.itemsize for step in in_bytes):
        raise ValueError(f"{name} is masked, or its strides are not whole elements")
    strides = tuple(step // dtype.itemsize for step in in_bytes) or row_major(shape)
    device = 0 if 0 in shape else _native.device_of(ptr)
    if device is None:
        raise ValueError(f"{name} does not point to CUDA memory")
    view = View(ptr or 0, shape, strides, dtype, device, interface.get("stream") or 0)
    view.readonly = readonly
    return view


_TORCH_TYPES = {f"torch.{dtype}": dtype for dtype in (F16, BF16, F32, F64, E4M3, E5M2)}


def _from_torch(name: str, tensor: Operand, torch: ModuleType) -> View:
    """Read a tensor directly: neither protocol would tell us PyTorch's current stream."""
    if not tensor.is_cuda:
        raise TypeError(f"{name} must be an array on a CUDA device, not on {tensor.device}")
    dtype = _TORCH_TYPES.get(str(tensor.dtype))
    if dtype is None:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which no routine takes")
    if tensor.layout != torch.strided or tensor.is_neg():
        raise ValueError(f"{name} is sparse or lazily negated: its memory does not hold its values")
    device = tensor.get_device()
    stream = torch.cuda.current_stream(device).cuda_stream
    view = View(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype, device, stream)
    view.readonly = tensor.requires_grad  # autograd would not see the write
    return view


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_DLPACK_CUDA = (2, 13)  # device memory, managed memory
_DLPACK_TYPES = {(2, 16, 1): F16, (4, 16, 1): BF16, (2, 32, 1): F32, (2, 64, 1): F64}
_DLPACK_TYPES |= {(10, 8, 1): E4M3, (12, 8, 1): E5M2}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _from_dlpack(name: str, array: Operand, stream: int) -> View:
    # The exporter makes `stream` wait for its own work. DLPack calls the default stream 1.
    capsule = array.__dlpack__(stream=stream or 1)
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    dtype = _DLPACK_TYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(f"{name} has a dtype that no routine takes")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    ptr = (tensor.data or 0) + tensor.byte_offset
    view = View(ptr, shape, strides, dtype, tensor.device, stream)
    view.owner = capsule
    return view
