"""Matrices of 8-bit floats, and their products. The CPU's way is the definition.

Eight bits cannot span what training meets. So a matrix is divided by a scale of its own, which puts
its largest element near the type's largest number, and a product is multiplied by both scales.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from xtrain.backend import dispatch
from xtrain.backend.matmuls import matmul
from xtrain.backend.settings import current, primitives
from xtrain.backend.types import Array, Destination, Shape, bfloat16, float32, round_up

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)  # up to 448, in steps of 1/8: for weights and activations
E5M2 = np.dtype(ml_dtypes.float8_e5m2)  # up to 57,344, in steps of 1/4: gradients spread wider
# A scale is a power of 2 ** STEP. It then changes no digit, and itself seldom changes, so that a
# card can guess it.
STEP = {E4M3: 2, E5M2: 8}
LEAST = 1e-30  # stands in for a smaller maximum, so that no scale is 0


class Scaled(NamedTuple):
    """`values * scale`, in the place of a bf16 array of this `shape` whose rows they are."""

    values: Array  # on a card, padded with zeros to multiples of 16
    transposed: Array  # cuBLASLt sums only along rows, so on a card this is a copy, or None
    scale: Array  # (2,) float32: the scale, and the one that a card tried first
    shape: Shape
    site: Any  # any name that this matrix will also have in the next step

    @property
    def dtype(self) -> np.dtype:
        return bfloat16

    @property
    def T(self) -> "Scaled":
        return self._replace(values=self.transposed, transposed=self.values)

    def rows(self, which: slice) -> "Scaled":
        across = None if self.transposed is None else self.transposed[:, which]
        return self._replace(values=self.values[which], transposed=across)


def scale_for(x: np.ndarray, dtype: np.dtype) -> float:
    """The least of the scales that make x fit. A NaN or an infinity must spoil the product."""
    top = float(np.abs(x).max(initial=LEAST))
    if not math.isfinite(top):
        return math.nan
    exponent = math.log2(top / float(ml_dtypes.finfo(dtype).max))
    return 2.0 ** (STEP[dtype] * math.ceil(exponent / STEP[dtype]))


def empty(shape: Shape, dtype: np.dtype, site: Any, transposed: bool = True) -> Scaled:
    rows, width, scale = math.prod(shape[:-1]), shape[-1], dispatch.empty((2,), float32)
    if current().device == "cpu":
        return Scaled(values := dispatch.empty((rows, width), dtype), values.T, scale, shape, site)
    values = dispatch.empty((round_up(rows, 16), round_up(width, 16)), dtype)
    across = dispatch.empty(values.shape[::-1], dtype) if transposed else None
    return Scaled(values, across, scale, shape, site)


def quantize(x: Array, into: Scaled, sums: Sequence[Destination] = ()) -> Scaled:
    """Each of `sums` gets the sum of the rows of x, as they were before the rounding."""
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


def rowwise(formula: Any, rows: Shape, args: Any, outs: Sequence[Any], sums: Any) -> None:
    """`backend.rowwise`, where some of `outs` are `Scaled`. Unless the formula sums along rows,
    a card does it all in one kernel."""
    if current().device == "cuda" and primitives(".fp8").rowwise(formula, rows, args, outs, sums):
        return
    wide = [dispatch.empty(y.shape, y.dtype) if isinstance(y, Scaled) else y for y in outs]
    dispatch.rowwise(formula, rows, args, wide, sums)
    for x, y in zip(wide, outs, strict=True):
        if x is not y:
            quantize(x, y)


def product(a: Scaled, b: Scaled, into: Destination, bias: Array = None) -> Array:
    """a @ b.T + bias, summed in float32."""
    if current().device == "cuda":
        primitives(".fp8").gemm_scaled(a.values, b.values.T, into, bias, a.scale[0], b.scale[0])
        return into.array
    sums = matmul(a.values, b.values.T, dispatch.empty(into.array.shape, float32))
    old, shift = into.array if into.add else 0.0, 0.0 if bias is None else bias
    return dispatch.elementwise(
        lambda sums, of_a, of_b, shift, old: sums * of_a * of_b + shift + old,
        *(sums, a.scale[:1], b.scale[:1], shift, old),
        out=into.array,
    )
