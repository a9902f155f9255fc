"""Dropout without a stored mask: whether an element is kept is a hash, made again in backward.

A `mask` argument is None, for no dropout, or (key, site, first_row, threshold, scale).
`key` points to a word that the host changes every step, so a replayed graph makes new masks.
"""

import functools

from numba import cuda

from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import F32, U32, Index, Pointer, Vector, convert, inline
from xtrain_kernels.vectors import count_from, load, load_words, quotient, store, where

Mask = tuple[Pointer, Index, Index, Index, Vector] | None


def _mix(x: Vector) -> Vector:
    """Flipping any bit of x flips each bit of the result half of the time."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@inline
def row_keys(mask: Mask, rows: Index) -> Vector:
    """The costly part of the hash, once per row."""
    if mask is None:
        return convert(rows, U32)
    key, site, first_row, *_ = mask
    return _mix(_mix(load_words(key, 0, 1) + site) + first_row + rows)


@inline
def drop(x: Vector, mask: Mask, keys: Vector, columns: Index, scaled: bool = True) -> Vector:
    """The cheap part, once per element: few enough instructions to sit inside attention."""
    if mask is None:
        return x
    *_, threshold, scale = mask
    bits = keys ^ (columns * 0x9E3779B1)
    return where(
        bits * (bits * 0xC2B2AE36 + 0x85EBCA6B) >= threshold, x * scale if scaled else x, 0.0
    )


@inline
def scale_of(mask: Mask) -> Vector:
    return convert(1.0, F32) if mask is None else mask[4]


@functools.cache
def dropout(vector: int) -> Kernel:
    @kernel(threads=256)
    def run(x: Pointer, y: Pointer, mask: Mask, count: int, per_row: int) -> None:
        i = cuda.blockIdx.x * 256 + cuda.threadIdx.x  # counts groups of `vector` elements
        if i < count:
            row = quotient(i, per_row)
            columns = count_from((i - row * per_row) * vector, vector)
            kept = drop(load(x, i * vector, vector), mask, row_keys(mask, row), columns)
            store(y, i * vector, kept)

    return run
