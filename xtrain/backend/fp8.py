"""Matrices of 8-bit floats, and their matmuls. The CPU's way is the definition.

Eight bits cannot span what training meets. So a matrix is divided by a scale of its own, which puts
its largest element near the type's largest number, and a matmul multiplies by both scales.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from xtrain.backend import dispatch, matmuls
from xtrain.backend.program import Formula
from xtrain.backend.settings import current, primitives, sync
from xtrain.backend.types import Array, Destination, Shape, bfloat16, float32, round_up

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)  # up to 448, in steps of 1/8: for weights and activations
E5M2 = np.dtype(ml_dtypes.float8_e5m2)  # up to 57,344, in steps of 1/4: gradients spread wider
# A scale is a power of 2 ** STEP. It then changes no digit, and itself seldom changes, so that a
# GPU can guess it.
STEP = {E4M3: 2, E5M2: 8}
LEAST = 1e-30  # stands in for a smaller maximum, so that no scale is 0


class Scaled(NamedTuple):
    """`values * scale`, in the place of a bf16 array of this `shape` whose rows they are."""

    values: Array  # on a GPU, padded with zeros to multiples of 16
    transposed: Array  # cuBLASLt sums only along rows, so on a GPU this is a copy, or None
    scale: Array  # (2,) float32: the scale, and the one that a GPU tried first
    shape: Shape
    site: Hashable  # any name that this matrix will also have in the next step

    @property
    def dtype(self) -> np.dtype:
        return bfloat16

    @property
    def T(self) -> "Scaled":
        return self._replace(values=self.transposed, transposed=self.values)

    def rows(self, which: slice) -> "Scaled":
        across = None if self.transposed is None else self.transposed[:, which]
        count = len(range(math.prod(self.shape[:-1]))[which])  # without the padding
        shape = count, self.shape[-1]
        return self._replace(values=self.values[which], transposed=across, shape=shape)


def scale_for(x: np.ndarray, dtype: np.dtype) -> float:
    """The least of the scales that make x fit. A NaN or an infinity must spoil the matmul."""
    top = float(np.abs(x).max(initial=LEAST))
    if not math.isfinite(top):
        return math.nan
    exponent = math.log2(top / float(ml_dtypes.finfo(dtype).max))
    return 2.0 ** (STEP[dtype] * math.ceil(exponent / STEP[dtype]))


def empty(shape: Shape, dtype: np.dtype, site: Hashable, transposed: bool = True) -> Scaled:
    rows, width = math.prod(shape[:-1]), shape[-1]
    scale = dispatch.empty((2,), float32)
    if current().device == "cpu":
        values = dispatch.empty((rows, width), dtype)
        return Scaled(values, values.T, scale, shape, site)
    values = dispatch.empty((round_up(rows, 16), round_up(width, 16)), dtype)
    across = dispatch.empty(values.shape[::-1], dtype) if transposed else None
    return Scaled(values, across, scale, shape, site)


def quantize(x: Array, into: Scaled, sums: Sequence[Destination] = ()) -> Scaled:
    """Each of `sums` gets the sum of the rows of x, as they were before the rounding."""
    sync()  # on the CPU NumPy does the rounding, and a queued kernel may still be writing x
    x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if current().device == "cuda":
        primitives(".fp8").quantize(x, into, sums)
        return into
    for total in sums:
        dispatch.reduce("sum", x, (0,), total)
    x = x.astype(float32)
    into.scale[:] = scale_for(x, into.values.dtype)
    into.values[:] = x / into.scale[0]
    return into


def rowwise(
    formula: Formula,
    rows: Shape,
    args: Sequence[Any],
    outs: Sequence[Array | Scaled],
    sums: Sequence[Destination],
) -> None:
    """`backend.rowwise`, where some of `outs` are `Scaled`. Unless the formula sums along rows,
    a GPU does it all in one kernel."""
    if current().device == "cuda" and primitives(".fp8").rowwise(formula, rows, args, outs, sums):
        return
    wide = [dispatch.empty(y.shape, y.dtype) if isinstance(y, Scaled) else y for y in outs]
    dispatch.rowwise(formula, rows, args, wide, sums)
    for x, y in zip(wide, outs, strict=True):
        if x is not y:
            quantize(x, y)


def matmul(a: Scaled, b: Scaled, into: Destination, bias: Array = None) -> Array:
    """a @ b.T + bias, summed in float32."""
    if current().device == "cuda":
        primitives(".fp8").gemm_scaled(a.values, b.values.T, into, bias, a.scale[0], b.scale[0])
        return into.array
    sums = matmuls.matmul(a.values, b.values.T, dispatch.empty(into.array.shape, float32))
    old = into.array if into.add else 0.0
    shift = 0.0 if bias is None else bias
    return dispatch.elementwise(
        lambda sums, of_a, of_b, shift, old: sums * of_a * of_b + shift + old,
        *(sums, a.scale[:1], b.scale[:1], shift, old),
        out=into.array,
    )
