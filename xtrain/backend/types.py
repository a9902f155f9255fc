"""The types that ops and backends share."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from xtrain.errors import XtrainError

# A NumPy array on the CPU and a DeviceArray on the GPU. Both have shape, dtype, ndim, size,
# reshape, transpose, swapaxes, T and slicing; all arithmetic goes through the primitives.
Array = Any
Shape = tuple[int, ...]
# A formula is a pointwise Python function, as `elementwise` takes. Read its arguments as NumPy
# arrays. They may also be numbers, or symbols with which a compiler records the formula's steps.
Value = Any

float32 = np.dtype("float32")
float64 = np.dtype("float64")
float16 = np.dtype("float16")
bfloat16 = np.dtype(ml_dtypes.bfloat16)
int32 = np.dtype("int32")  # for ids, since it takes half the memory
int64 = np.dtype("int64")
bool_ = np.dtype("bool")
HALVES = (bfloat16, float16)  # the half-precision types
EXACT = 1 << 24  # float32 holds every integer up to this


class Destination(NamedTuple):
    """Where a result goes, and whether it is added to what is there or replaces it."""

    array: Array
    add: bool = False


def is_array(x: object) -> bool:
    """Whether x is an array on any device. A NumPy scalar has strides too, but is only a number."""
    return hasattr(x, "strides") and not isinstance(x, np.generic)


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind == "i"


def is_float(dtype: np.dtype) -> bool:
    """NumPy does not count bfloat16 among its floats, so we ask what the type is not."""
    return dtype.kind not in "iub"


def accumulator(dtype: np.dtype) -> np.dtype:
    """The type that float sums over `dtype` are kept in."""
    return float64 if dtype == float64 else float32


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


# ---- For dropout, attention and CUDA graphs. Come back to these when you meet them ----


class Mask(NamedTuple):
    """A dropout mask. It is never stored: these few numbers are enough to compute it again."""

    key: Array  # one int32, a hash of the seed and the step
    site: int  # which dropout of the forward pass this is
    first_row: int  # the index of row 0 in the whole batch
    threshold: int  # an element is kept if its 32-bit hash is at least this
    scale: float  # multiplies the elements that are kept


class AttentionParams(NamedTuple):
    """What an attention kernel is told: which keys a query sees, and how it scores them."""

    scale: Any = None  # multiplies the scores; None is 1 / √size
    causal: bool = True  # query i sees key j only if j <= i
    window: int = 0  # unless 0, i sees j only if |i - j| < window
    documents: Array = None  # int32 ids (B, T): i sees j only if theirs are equal


class CaptureError(XtrainError):
    """Something that a CUDA graph cannot record, such as reading a tensor on the host."""
