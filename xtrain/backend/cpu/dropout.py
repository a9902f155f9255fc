"""Dropout in NumPy, with a counter-based random generator.

An element is kept if hash(key, site, row, column) reaches a threshold, so no mask is stored. Each
kernel computes the same hash. Its constants only have to scramble bits well, and can be skipped.
"""

import numpy as np

from xtrain.backend.cpu.basic import widen
from xtrain.backend.types import Array, Mask


def _mix(x: np.ndarray) -> np.ndarray:
    """Flipping any bit of x flips each bit of the result half of the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def row_keys(mask: Mask, rows: range) -> np.ndarray:
    places = np.arange(rows.start, rows.stop, dtype=np.uint32) + np.uint32(mask.first_row % 2**32)
    return _mix(_mix(mask.key.view(np.uint32) + np.uint32(mask.site)) + places)


def kept(mask: Mask, rows: range, width: int) -> np.ndarray:
    """(rows, width): true where the element's hash reaches the threshold."""
    keys = row_keys(mask, rows)
    hashes = keys[:, None] ^ (np.arange(width, dtype=np.uint32) * np.uint32(0x9E3779B1))
    # h * (even * h + odd) maps uint32 one to one, and is not linear. With a linear map, the masks
    # of two columns would be correlated.
    hashes *= hashes * np.uint32(0xC2B2AE36) + np.uint32(0x85EBCA6B)
    return hashes >= mask.threshold


@np.errstate(all="ignore")
def dropout(x: Array, mask: Mask | None) -> Array:
    """Zero the elements that are not kept, and scale up the others."""
    if mask is None or not x.size:
        return x
    result = widen(x) * mask.scale
    result *= kept(mask, range(x.size // x.shape[-1]), x.shape[-1]).reshape(x.shape)
    return result.astype(x.dtype, copy=False)
