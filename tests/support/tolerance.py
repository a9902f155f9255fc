"""How far a computed matmul may lie from the float64 one. docs/blas.md derives the bound."""

import ml_dtypes
import numpy as np


def roundoff(dtype):
    """The largest relative error of rounding to `dtype`."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def gemm_bound(a, b, dtype, out_dtype=None, *, alpha=1.0, beta=0.0, c=None, tf32=False):
    """A bound on the error of each element of alpha a @ b + beta c, in any order of summation.

    a, b and c hold the values that the routine was given, so they are already rounded.
    """
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    out_dtype = dtype if out_dtype is None else out_dtype
    start = beta * np.asarray(c, np.float64) if beta else 0.0
    magnitude = abs(alpha) * (np.abs(a) @ np.abs(b)) + np.abs(start)
    # Twice the roundoff for each step: tensor cores truncate, and float64 references round too.
    relative = 2 * (a.shape[-1] + 3) * roundoff(np.float64 if dtype == np.float64 else np.float32)
    if tf32:
        relative += 2 * 2.0**-10  # each factor is cut to ten fraction bits
    error = relative * magnitude
    if beta and np.dtype(out_dtype).itemsize == 2:
        # Some kernels round alpha a @ b to the output's type first, and then add beta c.
        error = error + roundoff(out_dtype) * (np.abs(alpha * (a @ b)) + error)
    result = np.abs(alpha * (a @ b) + start) + error
    return (
        error + roundoff(out_dtype) * result + float(ml_dtypes.finfo(out_dtype).smallest_subnormal)
    )


def assert_within(actual, expected, bound, what="the result"):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    error = np.abs(actual - expected)
    assert (error <= bound).all(), f"{what} exceeds its bound by {np.max(error - bound):.3g}"


def assert_matmul(actual, a, b, *, alpha=1.0, beta=0.0, c=None, tf32=False, where=...):
    """`actual` is alpha a @ b + beta c, within the bound for a's type and its own."""
    expected = alpha * (a.astype(np.float64) @ b.astype(np.float64))
    if beta:
        expected += beta * c.astype(np.float64)
    bound = gemm_bound(a, b, a.dtype, actual.dtype, alpha=alpha, beta=beta, c=c, tf32=tf32)
    assert_within(actual[where], expected[where], bound[where])
