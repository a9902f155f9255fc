"""What a formula for `backend.rowwise` may do besides NumPy's pointwise functions.

On the CPU these run as they stand. A GPU calls a formula on symbols, and they record a step.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain.backend.types import bfloat16, float16, float32

__all__ = ["columns", "join", "round_to_bf16", "round_to_fp16", "row_sum"]


def _traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*operands: Any, **sizes: tuple[int, ...]) -> Any:
        for x in operands:
            if hasattr(x, "recorder"):
                return x.recorder.record(function.__name__, operands, *sizes.values())
        return function(*operands, **sizes)

    return call


@_traceable
def row_sum(x: Any, factors: Any = None) -> Any:
    """The sum of each row of x, or of x * factors, as a row of one."""
    # On short rows einsum is several times faster than sum().
    return (np.einsum("...i->...", x) if factors is None else np.vecdot(x, factors))[..., None]


@_traceable
def columns(x: Any, *, between: tuple[int, int]) -> Any:
    return x[..., between[0] : between[1]]


@_traceable
def join(*parts: Any, widths: tuple[int, ...]) -> Any:
    """The parts side by side, each broadcast to its width."""
    rows = np.broadcast_shapes(*(np.shape(x)[:-1] for x in parts))
    dtype = np.result_type(*parts)
    parts = tuple(
        np.broadcast_to(np.asarray(x, dtype), (*rows, width))
        for x, width in zip(parts, widths, strict=True)
    )
    return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)


@_traceable
def round_to_bf16(x: Any) -> Any:
    """This one is pointwise, and `backend.elementwise` takes it too."""
    return x.astype(bfloat16).astype(float32)


@_traceable
def round_to_fp16(x: Any) -> Any:
    return x.astype(float16).astype(float32)
