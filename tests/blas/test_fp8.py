import ml_dtypes
import numpy as np
import pytest

from tests.support.helpers import assert_close
from tests.support.tolerance import roundoff
from xtrain import blas
from xtrain.backend import hardware

from .arena import BF16, F16, F32, F64

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
SUMS = 2.0**-10  # Hopper's tensor cores keep 14 bits of each term, counted from the largest one


@pytest.mark.parametrize("out_dtype", [BF16, F16, F32])
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)], ids=str)
def test_a_matmul_with_scales(arena, dtypes, out_dtype):
    if arena.driver and hardware.find_gpu()[0].capability < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")
    a, b = arena.random((23, 64), dtypes[0], pad=16), arena.random((64, 48), dtypes[1], True)
    c, scales = arena.random((23, 48), out_dtype), [arena.array([x], F32) for x in (0.3, 5)]
    extras = {} if out_dtype == F32 else {"bias": arena.random((48,), out_dtype)}
    plan = arena.call(blas.MatmulPlan.like, a, b, c, epilogue="bias" if extras else None)
    expected = 2 * 1.5 * a.astype(F64) @ b.astype(F64) - c.astype(F64)
    expected += extras["bias"].astype(F64) if extras else 0
    extras |= dict(scale_a=scales[0], scale_b=scales[1])
    arena.call(plan.execute, a, b, c, 2, -1, **extras, writes=[c])
    assert_close(c, expected, SUMS + 2 * roundoff(out_dtype))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (dict(dtype=E5M2), TypeError, "no plan multiplies"),
        (dict(b_dtype=BF16), TypeError, "no plan multiplies"),
        (dict(dtype=BF16, b_dtype=E4M3), TypeError, "no plan multiplies"),
        (dict(out_dtype=E4M3), TypeError, "no plan takes"),
        (dict(trans_b=False), blas.NoAlgorithmError, r"b stored \(N, K\)"),
        (dict(k=24), blas.NoAlgorithmError, "multiple of 16 bytes"),
        (dict(epilogue="gelu"), blas.NoAlgorithmError, "only epilogue"),
        (dict(epilogue="bias", out_dtype=F32), blas.NoAlgorithmError, "only epilogue"),
    ],
)
def test_what_fp8_lacks_is_named(host, options, error, words):
    with pytest.raises(error, match=words):
        blas.MatmulPlan(**dict(m=16, n=16, k=16, dtype=E4M3) | options)


def test_the_scales_are_checked(host):
    plan, one = blas.MatmulPlan(16, 16, 16, E4M3), host.array([1], F32)
    operands = [host.random((16, 16), dtype) for dtype in (E4M3, E4M3, BF16)]
    with pytest.raises(ValueError, match="needs scale_b"):
        host.call(plan.execute, *operands, scale_a=one)
    with pytest.raises(ValueError, match="expected one element"):
        host.call(plan.execute, *operands, scale_a=one, scale_b=host.array(np.ones(16), F32))
    with pytest.raises(TypeError, match="scale_a has dtype bfloat16"):
        host.call(plan.execute, *operands, scale_a=host.array([1], BF16), scale_b=one)
