"""Levels 1 to 3 against float64 NumPy. What a routine must not read holds NaN."""

import itertools

import numpy as np
import pytest

from tests.support.tolerance import assert_matmul, assert_within, gemm_bound, roundoff
from xtrain import blas

from .arena import BF16, F16, F32, F64

all_types = pytest.mark.parametrize("dtype", [F32, F64, F16, BF16])
full_types = pytest.mark.parametrize("dtype", [F32, F64])
BOTH, UPLO, SIDE, DIAG = (False, True), ("lower", "upper"), ("left", "right"), ("nonunit", "unit")
VECTORS = [(0, 1, 1), (1, 1, 1), (37, 1, 3), (300, 2, 1)]  # length, and the strides of x and y
SHAPES = [(5, 7), (9, 4), (1, 3), (3, 1), (0, 3), (3, 0)]
ALPHA, BETA = 0.7, -1.3


def vectors(arena, dtype):
    for n, incx, incy in VECTORS:
        yield arena.vector(n, dtype, incx), arena.vector(n, dtype, incy)


def triangle(n, uplo):
    return np.tri(n, dtype=bool) if uplo == "lower" else np.tri(n, dtype=bool).T


def symmetric(arena, n, dtype, uplo, transposed):
    """A matrix as a routine is given it, and the one that it stands for."""
    full = arena.rng.standard_normal((n, n))
    full = (full + full.T).astype(dtype)
    return arena.array(np.where(triangle(n, uplo), full, np.nan), dtype, transposed, pad=2), full


def triangular(arena, n, dtype, uplo, diag, transposed):
    full = (arena.rng.uniform(-1, 1, (n, n)) * triangle(n, uplo) + 3 * np.eye(n)).astype(dtype)
    stored = np.where(triangle(n, uplo), full, np.nan)
    if diag == "unit":
        np.fill_diagonal(full, 1)
    return arena.array(stored, dtype, transposed, pad=2), full


def assert_solves(a, x, b):
    """Substitution is backward stable: a @ x misses b by no more than a matmul's rounding."""
    assert_within(a.astype(F64) @ x.astype(F64), b, gemm_bound(a, x, a.dtype))


@all_types
def test_axpy_and_scal(arena, dtype):
    one = np.ones((1, 1), dtype)
    for x, y in vectors(arena, dtype):
        before = y.copy()
        arena.call(blas.axpy, x, y, ALPHA, writes=[y])
        assert_matmul(y[:, None], x[:, None], one, alpha=ALPHA, beta=1, c=before[:, None])
        before = x.copy()
        arena.call(blas.scal, x, BETA, writes=[x])
        assert_matmul(x[:, None], before[:, None], one, alpha=BETA)


@all_types
def test_copy_and_swap(arena, dtype):
    for x, y in vectors(arena, dtype):
        first, second = x.copy(), y.copy()
        arena.call(blas.swap, x, y, writes=[x, y])
        assert np.array_equal(x, second) and np.array_equal(y, first)
        arena.call(blas.copy, x, y, writes=[y])
        assert np.array_equal(y, second)


@all_types
def test_rot(arena, dtype):
    for x, y in vectors(arena, dtype):
        before = np.stack([x, y])
        arena.call(blas.rot, x, y, 0.6, 0.8, writes=[x, y])
        assert_matmul(np.stack([x, y]), np.array([[0.6, 0.8], [-0.8, 0.6]], dtype), before)


@full_types
def test_rotg(arena, dtype):
    known = {(3, 4): (5, 1 / 0.6, 0.6, 0.8), (-4, 3): (-5, -0.6, 0.8, -0.6), (0, 0): (0, 0, 1, 0)}
    for pair, answer in known.items():
        np.testing.assert_allclose(blas.rotg(*pair, dtype), answer, rtol=8 * roundoff(dtype))


@all_types
def test_reductions_to_the_host_and_to_the_device(arena, dtype):
    for x, y in vectors(arena, dtype):
        x64, y64 = x.astype(F64), y.astype(F64)
        length = np.linalg.norm(x64)
        cases = [
            (blas.dot, (x, y), x64 @ y64, gemm_bound(x, y, dtype)),
            (blas.nrm2, (x,), length, gemm_bound(x, x64 / (length or 1), dtype)),
        ]
        if dtype in (F32, F64):
            cases.append((blas.asum, (x,), abs(x64).sum(), gemm_bound(x, np.sign(x), dtype)))
        for routine, args, expected, bound in cases:
            out = arena.vector(1, dtype)
            assert arena.call(routine, *args, out=out, writes=[out]) is None
            assert_within(out[0], expected, bound)
            assert_within(arena.call(routine, *args), expected, bound)


@all_types
def test_indices_count_from_zero_and_take_the_first(arena, dtype):
    x = arena.vector(6, dtype, inc=2)
    x[:] = [3, -9, 0.5, 9, -0.5, 2]
    assert (arena.call(blas.iamax, x), arena.call(blas.iamin, x)) == (1, 2)
    assert (arena.call(blas.iamax, x[1:]), arena.call(blas.iamin, x[2:])) == (0, 0)


@full_types
def test_gemv_and_ger(arena, dtype):
    for (m, n), transposed in itertools.product(SHAPES, BOTH):
        a = arena.random((m, n), dtype, transposed, pad=2)
        x, y = arena.vector(n, dtype, 2), arena.vector(m, dtype, 3)
        before = y.copy()
        arena.call(blas.gemv, a, x, y, ALPHA, BETA, writes=[y])
        assert_matmul(y, a, x, alpha=ALPHA, beta=BETA, c=before)
        before = a.copy()
        arena.call(blas.ger, y, x, a, ALPHA, writes=[a])
        assert_matmul(a, y[:, None], x[None], alpha=ALPHA, beta=1, c=before)


@full_types
def test_symv_and_syr(arena, dtype):
    for n, uplo, transposed in itertools.product([0, 1, 6], UPLO, BOTH):
        a, full = symmetric(arena, n, dtype, uplo, transposed)
        x, y = arena.vector(n, dtype, 2), arena.vector(n, dtype, 3)
        before, inside = y.copy(), triangle(n, uplo)
        arena.call(blas.symv, a, x, y, ALPHA, BETA, uplo=uplo, writes=[y])
        assert_matmul(y, full, x, alpha=ALPHA, beta=BETA, c=before)
        a[~inside] = 5
        arena.call(blas.syr, x, a, ALPHA, uplo=uplo, writes=[a])
        assert_matmul(a, x[:, None], x[None], alpha=ALPHA, beta=1, c=full, where=inside)
        assert (a[~inside] == 5).all()


@full_types
def test_trmv_and_trsv(arena, dtype):
    for n, uplo, diag, transposed in itertools.product([0, 1, 6], UPLO, DIAG, BOTH):
        a, full = triangular(arena, n, dtype, uplo, diag, transposed)
        x = arena.vector(n, dtype, 2)
        before = x.copy()
        arena.call(blas.trmv, a, x, uplo=uplo, diag=diag, writes=[x])
        assert_matmul(x, full, before)
        before = x.copy()
        arena.call(blas.trsv, a, x, uplo=uplo, diag=diag, writes=[x])
        assert_solves(full, x, before)


@full_types
def test_symm(arena, dtype):
    for shape, uplo, side, flip_a, flip in itertools.product(SHAPES, UPLO, SIDE, BOTH, BOTH):
        arena.reset()
        a, full = symmetric(arena, shape[side == "right"], dtype, uplo, flip_a)
        b, c = arena.random(shape, dtype, flip, pad=1), arena.random(shape, dtype, flip)
        before = c.copy()
        arena.call(blas.symm, a, b, c, ALPHA, BETA, uplo=uplo, side=side, writes=[c])
        factors = (full, b) if side == "left" else (b, full)
        assert_matmul(c, *factors, alpha=ALPHA, beta=BETA, c=before)


@full_types
def test_syrk(arena, dtype):
    for (n, k), uplo, flip_a, flip_c in itertools.product(SHAPES, UPLO, BOTH, BOTH):
        a, c = arena.random((n, k), dtype, flip_a, 1), arena.random((n, n), dtype, flip_c, 2)
        before, inside = c.copy(), triangle(n, uplo)
        arena.call(blas.syrk, a, c, ALPHA, BETA, uplo=uplo, writes=[c])
        assert_matmul(c, a, a.T, alpha=ALPHA, beta=BETA, c=before, where=inside)
        assert np.array_equal(c[~inside], before[~inside])


@full_types
def test_trmm_and_trsm(arena, dtype):
    cases = itertools.product(SHAPES, UPLO, SIDE, DIAG, BOTH, BOTH)
    for shape, uplo, side, diag, flip_a, flip_b in cases:
        arena.reset()
        a, full = triangular(arena, shape[side == "right"], dtype, uplo, diag, flip_a)
        b = arena.random(shape, dtype, flip_b, pad=1)
        options = {"uplo": uplo, "side": side, "diag": diag, "writes": [b]}
        before = b.copy()
        arena.call(blas.trmm, a, b, ALPHA, **options)
        assert_matmul(b, *((full, before) if side == "left" else (before, full)), alpha=ALPHA)
        before = b.copy()
        arena.call(blas.trsm, a, b, -2.0, **options)
        assert_solves(*((full, b) if side == "left" else (b, full)), -2.0 * before)


@full_types
def test_geam(arena, dtype):
    weights = np.array([0.75, -1.5], dtype)
    for shape, *layout in itertools.product(SHAPES, BOTH, BOTH, BOTH):
        a, b, c = (arena.random(shape, dtype, flip, pad) for pad, flip in enumerate(layout))
        terms = np.stack([a, b], axis=-1)
        for out in (c, b):
            arena.call(blas.geam, a, b, out, 0.75, -1.5, writes=[out])
            assert_matmul(out, terms, weights)
        arena.call(blas.geam, a, c, c, 1, 0, writes=[c])
        assert np.array_equal(c, a)


@full_types
def test_dgmm(arena, dtype):
    for shape, side, flip in itertools.product(SHAPES, SIDE, BOTH):
        a, c = arena.random(shape, dtype, flip, pad=2), arena.random(shape, dtype, flip)
        x = arena.vector(shape[side == "right"], dtype, 2)
        expected = a * (x if side == "right" else x[:, None])
        for out in (c, a):
            arena.call(blas.dgmm, a, x, out, side=side, writes=[out])
            assert np.array_equal(out, expected)
