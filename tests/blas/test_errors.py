"""Each bad argument is refused by name. The addresses are made up, so nothing may be run."""

import math

import numpy as np
import pytest

from tests.emulator.cublas_driver import NOT_SUPPORTED, StatusError
from xtrain import blas

from .arena import BF16, F16, F32, F64


def at(slot, *shape, strides=None, dtype=F32, offset=0, device=0):
    strides = strides or tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return blas.View((slot << 40) + offset, shape, strides, dtype, device)


def execute(a=None, b=None, c=None, epilogue=None, **extras):
    blas.MatmulPlan(2, 8, 3, F32, epilogue=epilogue).execute(
        a or at(1, 2, 3), b or at(2, 8, 3), c or at(3, 2, 8), **extras
    )


A, B, C, X, SQUARE = at(1, 2, 3), at(2, 3, 4), at(3, 2, 4), at(4, 3), at(5, 3, 3)
BIG = 2**31
# fmt: off
VALUE_ERRORS = [
    ("b has shape", lambda: blas.gemm(A, at(2, 4, 4), C)),
    ("c has shape", lambda: blas.gemm(A, B, at(3, 4, 2))),
    ("a has shape", lambda: blas.gemm(X, B, C)),
    ("a has shape", lambda: blas.gemm(at(1, -2, 3), B, C)),
    ("a has shape .* but strides", lambda: blas.gemm(at(1, 2, 3, strides=(1,)), B, C)),
    ("a .* contiguous", lambda: blas.gemm(at(1, 2, 3, strides=(6, 2)), B, C)),
    ("a .* ascending", lambda: blas.gemm(at(1, 2, 3, strides=(-3, 1)), B, C)),
    ("c .* disjoint", lambda: blas.gemm(A, B, at(3, 2, 4, strides=(0, 1)))),
    ("b is on device 1", lambda: blas.gemm(A, at(2, 3, 4, device=1), C)),
    ("b is at", lambda: blas.gemm(A, at(2, 3, 4, offset=2), C)),
    ("b is at 0x0", lambda: blas.gemm(A, at(0, 3, 4), C)),
    ("c .* overlap a", lambda: blas.gemm(A, B, at(1, 2, 4, offset=20))),
    ("c .* overlap b", lambda: blas.gemm(A, B, at(2, 2, 4, offset=-28))),
    ("a .* limit", lambda: blas.gemm(at(1, BIG, 3), B, at(3, BIG, 4))),
    ("b .* limit", lambda: blas.gemm(A, at(2, 3, 4, strides=(BIG, 1)), C)),
    ("a .* limit", lambda: blas.gemm_strided_batched(*(at(i, BIG, 1, 1) for i in (1, 2, 3)))),
    ("b has shape", lambda: blas.gemm_strided_batched(at(1, 2, 2, 3), at(2, 1, 3, 4), C)),
    ("c .* overlap each other", lambda: blas.gemm_strided_batched(
        at(1, 3, 2, 3), at(2, 3, 3, 4), at(3, 3, 2, 4, strides=(4, 8, 1)))),
    ("equally long", lambda: blas.gemm_grouped([A], [B, B], [C])),
    (r"c\[1\] .* overlap c\[0\]", lambda: blas.gemm_grouped([A, A], [B, B], [C, C])),
    (r"c\[0\] .* overlap a\[1\]", lambda: blas.gemm_grouped(
        [A, at(3, 2, 3)], [B, B], [C, at(6, 2, 4)])),
    (r"a\[1\] has shape", lambda: blas.gemm_batched([A, SQUARE], [B, B], [C, at(6, 3, 4)])),
    ("alpha has 2 values", lambda: blas.gemm_grouped([A], [B], [C], [1, 2])),
    ("y has shape", lambda: blas.axpy(X, at(1, 4))),
    ("x has stride -1", lambda: blas.nrm2(at(1, 3, strides=(-1,)))),
    ("y .* overlap x", lambda: blas.copy(X, at(4, 3, offset=4))),
    ("x is empty", lambda: blas.iamax(at(1, 0))),
    ("out has shape", lambda: blas.dot(X, X, out=A)),
    ("y .* overlap x", lambda: blas.gemv(SQUARE, X, X)),
    ("x .* limit", lambda: blas.gemv(SQUARE, at(1, 3, strides=(BIG,)), X)),
    ("a has shape", lambda: blas.trsv(B, X, uplo="lower")),
    ("uplo must be", lambda: blas.trsv(SQUARE, X, uplo="L")),
    ("diag must be", lambda: blas.trmv(SQUARE, X, uplo="lower", diag=True)),
    ("side must be", lambda: blas.trsm(SQUARE, B, uplo="lower", side="top")),
    ("b and c must both", lambda: blas.symm(SQUARE, B, at(3, 3, 4, strides=(1, 3)), uplo="lower")),
    ("c .* overlap a", lambda: blas.geam(at(5, 3, 3, strides=(1, 3)), SQUARE, SQUARE)),
    ("m must be", lambda: blas.MatmulPlan(BIG, 8, 8)),
    ("ldb must be", lambda: blas.MatmulPlan(8, 4, 8, ldb=4)),
    ("algorithm must be", lambda: blas.MatmulPlan(8, 8, 8, algorithm=-1)),
    ("epilogue must be", lambda: blas.MatmulPlan(8, 8, 8, epilogue="relu")),
    ("alignment must be", lambda: blas.MatmulPlan(8, 8, 8, alignment=24)),
    ("a has shape", lambda: execute(a=SQUARE)),
    ("b has shape", lambda: execute(b=at(2, 3, 8))),
    ("c has shape", lambda: execute(c=at(3, 2, 8, strides=(16, 1)))),
    ("c is not aligned", lambda: execute(c=at(3, 2, 8, offset=16))),
    ("c .* overlap b", lambda: execute(c=at(2, 2, 8))),
    ("takes no bias", lambda: execute(bias=at(4, 8))),
    ("needs aux", lambda: execute(epilogue="dgelu")),
    ("bias has shape", lambda: execute(epilogue="bias", bias=at(4, 2))),
    ("bias must be contiguous", lambda: execute(epilogue="bias", bias=at(4, 8, strides=(2,)))),
    ("bias is not aligned", lambda: execute(epilogue="bias", bias=at(4, 8, offset=4))),
    ("aux .* overlap a", lambda: execute(epilogue="gelu_aux", aux=at(1, 2, 8))),
]
TYPE_ERRORS = [
    ("b has dtype float64", lambda: blas.gemm(A, at(2, 3, 4, dtype=F64), C)),
    ("c has dtype bfloat16", lambda: blas.gemm(A, B, at(3, 2, 4, dtype=BF16))),
    ("a has dtype int32", lambda: blas.gemm(at(1, 2, 3, dtype=np.int32), B, C)),
    ("a has dtype >f4", lambda: blas.gemm(at(1, 2, 3, dtype=">f4"), B, C)),
    ("b must be an array on a CUDA device", lambda: blas.gemm(A, np.ones((3, 4), F32), C)),
    ("alpha must be a real number", lambda: blas.gemm(A, B, C, "2")),
    ("stream must be", lambda: blas.gemm(A, B, C, stream="default")),
    ("stream must be", lambda: blas.gemm(A, B, C, stream=C)),
    (r"c\[0\] has dtype", lambda: blas.gemm_grouped(
        [at(1, 2, 3, dtype=F16)], [at(2, 3, 4, dtype=F16)], [C])),
    ("x has dtype float16", lambda: blas.asum(at(1, 3, dtype=F16))),
    ("dtype is float16", lambda: blas.rotg(3, 4, F16)),
    ("dtype float64", lambda: blas.MatmulPlan(8, 8, 8, F64)),
    ("k must be an integer", lambda: blas.MatmulPlan(8, 8, 8.0)),
    ("bias has dtype", lambda: execute(epilogue="bias", bias=at(4, 8, dtype=BF16))),
]
# fmt: on


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [(ValueError, *case) for case in VALUE_ERRORS] + [(TypeError, *case) for case in TYPE_ERRORS],
)
def test_refused_before_cublas_is_called(fake, error, message, call):
    fake.cublas = fake.lt.matmul = None
    with pytest.raises(error, match=message):
        call()


def test_a_vector_past_32_bits_keeps_its_length(fake):
    seen = []
    fake.cublas.scal_ex_64 = lambda handle, n, *_: seen.append(n)
    blas.scal(at(1, 2**32 + 5), 2.0)
    assert seen == [2**32 + 5]


def test_a_failed_call_names_the_routine_and_the_status(fake):
    def fail(*_):
        raise StatusError(NOT_SUPPORTED)

    fake.cublas.gemm_ex = fail
    with pytest.raises(blas.BlasError, match="gemm_ex failed with status 15: NOT_SUPPORTED"):
        blas.gemm(A, B, C)
    with pytest.raises(blas.BlasError, match="INVALID_DEVICE"):
        blas.scal(at(1, 3, device=7), 2.0)
