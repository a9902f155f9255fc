import gc
import itertools
import json

import numpy as np
import pytest

from tests.blas.matmuls import TYPES, operands
from tests.emulator.cublas_lt import descriptors
from tests.support.tolerance import assert_matmul, assert_within, gemm_bound, roundoff
from xtrain import blas

from .arena import BF16, F16, F32, F64

GELU_SLOPE = 1.13  # the steepest that GELU gets
TANH_ERROR = 2.0**-10  # twice the documented error of the hardware's tanh


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(("dtype", "out_dtype", "tf32"), [t for t in TYPES if t[0] != F64])
def test_a_plan_like_any_operands(arena, dtype, out_dtype, tf32):
    cases = [((24, 40, 64), 8, 0), ((5, 7, 3), 1, 1), ((1, 65, 16), 0, 0)]
    for (shape, pad, offset), *flips in itertools.product(cases, [False, True], [False, True]):
        a, b, c = operands(arena, *shape, dtype, out_dtype, (*flips, 0), pad=pad, offset=offset)
        plan, before = arena.call(blas.MatmulPlan.like, a, b, c, tf32=tf32), c.copy()
        assert plan.alignment == (a.itemsize if offset else 256)
        arena.call(plan.execute, a, b, c, 0.7, -1.3, writes=[c])
        assert_matmul(c, a, b, alpha=0.7, beta=-1.3, c=before, tf32=tf32)


@pytest.mark.parametrize("n", [40, 64])
def test_the_default_plan_takes_a_weight_as_stored_or_transposed(arena, n):
    plan = blas.MatmulPlan(24, n, 64)
    x, weight = arena.random((24, 64), BF16), arena.random((n, 64), BF16)
    for b in (weight, weight.T):
        y = arena.random((24, n), BF16)
        arena.call(plan.execute, x, b, y, writes=[y])
        assert_matmul(y, x, weight.T)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("epilogue", ["bias", "gelu", "gelu_bias", "gelu_aux", "gelu_aux_bias"])
def test_forward_epilogues(arena, dtype, epilogue):
    plan = blas.MatmulPlan(24, 40, 64, dtype, epilogue=epilogue, ldc=48)
    for _ in range(2):  # the second round has other addresses
        a, b, _ = operands(arena, 24, 40, 64, dtype, layout=(0, 1, 0))
        c, aux = arena.random((24, 40), dtype, pad=8), arena.random((24, 40), dtype, pad=8)
        bias = arena.random((40,), dtype, offset=16 // c.itemsize)
        extras = {name: x for name, x in (("bias", bias), ("aux", aux)) if name in epilogue}
        arena.call(plan.execute, a, b, c, 0.25, **extras, writes=[c, aux])
        beta = float("bias" in epilogue)
        x = 0.25 * (a.astype(F64) @ b.astype(F64)) + beta * bias.astype(F64)
        bound = gemm_bound(a, b, dtype, alpha=0.25, beta=beta, c=bias)
        if beta:  # an epilogue may be a second kernel, which reads a rounded a @ b
            bound += roundoff(dtype) * abs(x - bias.astype(F64))
        if "aux" in epilogue:
            assert_within(aux, x, bound)
        if "gelu" in epilogue:
            x, bound = gelu(x), GELU_SLOPE * bound + (TANH_ERROR + roundoff(dtype)) * abs(x)
        assert_within(c, x, bound)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_dgelu_against_finite_differences(arena, dtype):
    a, b, c = operands(arena, 24, 40, 64, dtype)
    aux = arena.random((24, 40), dtype)
    plan = arena.call(blas.MatmulPlan.like, a, b, c, epilogue="dgelu")
    arena.call(plan.execute, a, b, c, aux=aux, writes=[c])
    x, upstream = aux.astype(F64), a.astype(F64) @ b.astype(F64)
    slope = (gelu(x + 1e-6) - gelu(x - 1e-6)) / 2e-6
    slope_error = TANH_ERROR * (1 + abs(x) + 0.134 * abs(x) ** 3) + roundoff(dtype)
    bound = GELU_SLOPE * gemm_bound(a, b, dtype) + slope_error * abs(upstream)
    assert_within(c, upstream * slope, bound)


def test_every_candidate_is_right_and_a_tuning_can_be_stored(arena):
    a, b, c = operands(arena, 128, 96, 256, BF16, layout=(0, 1, 0))
    default, tuned = blas.MatmulPlan(128, 96, 256), blas.MatmulPlan(128, 96, 256, tune=True)
    assert default.algorithm == 0 and 1 <= default.candidates == tuned.candidates <= 8
    results = []
    plans = [blas.MatmulPlan(128, 96, 256, algorithm=i) for i in range(default.candidates)]
    for plan in [*plans, default, tuned]:
        c[...] = np.nan
        arena.call(plan.execute, a, b, c, writes=[c])
        assert_matmul(c, a, b)
        assert 0 <= plan.workspace_bytes <= 32 << 20
        results.append(c.copy())
    assert np.array_equal(results[-2], results[0])
    assert np.array_equal(results[-1], results[json.loads(json.dumps(tuned.algorithm))])


def test_a_plan_without_workspace_is_right(arena):
    a, b, c = operands(arena, 64, 48, 4096, BF16, layout=(0, 1, 0))  # deep, to tempt a split sum
    plan = blas.MatmulPlan(64, 48, 4096, workspace=False)
    arena.call(plan.execute, a, b, c, writes=[c])
    assert_matmul(c, a, b)
    assert plan.workspace_bytes == 0


def test_tuning_takes_the_fastest_and_frees_its_scratch(fake, monkeypatch):
    times = itertools.cycle([3.0, 1.0, 2.0])
    monkeypatch.setattr(fake.cuda, "cuEventElapsedTime", lambda *_: (0, next(times)))
    plan = blas.MatmulPlan(8, 16, 4, epilogue="gelu_aux_bias", tune=True)
    assert (plan.algorithm, plan.workspace_bytes) == (1, 1024)
    assert len(fake.cuda.device_memory) == 1  # the workspace


def test_building_neither_waits_nor_allocates_and_descriptors_are_freed(fake):
    blas.MatmulPlan(8, 16, 4)
    gc.collect()
    before = set(descriptors)
    plan = blas.MatmulPlan(8, 16, 4)
    assert not [name for name, _ in fake.calls if "Synchronize" in name or "Alloc" in name]
    del plan
    assert set(descriptors) == before


def test_no_algorithm(fake, host):
    a, b, c = operands(host, 4, 8, 2, BF16, layout=(0, 0, 1))
    for build in (
        lambda: blas.MatmulPlan(8, 16, 4, algorithm=3),
        lambda: blas.MatmulPlan(0, 16, 4),
        lambda: blas.MatmulPlan(8, 33, 4, epilogue="gelu_aux"),
        lambda: host.call(blas.MatmulPlan.like, a, b, c),
    ):
        with pytest.raises(blas.NoAlgorithmError):
            build()
    fake.lt.candidates = 0
    with pytest.raises(blas.NoAlgorithmError, match="8 x 16 x 4"):
        blas.MatmulPlan(8, 16, 4)
