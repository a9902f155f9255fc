import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.blas.matmuls import TYPES, check, check_lists, operands
from tests.support.tolerance import assert_matmul
from xtrain import blas

from .arena import BF16, F16, F32, F64

every_type = pytest.mark.parametrize(("dtype", "out_dtype", "tf32"), TYPES)
LAYOUTS = list(itertools.product([False, True], repeat=3))


@every_type
def test_gemm_in_every_layout(arena, dtype, out_dtype, tf32):
    """No two sizes agree, so inverted flags, or both flags set, cannot pass."""
    for layout in LAYOUTS:
        for shape, pad in (((5, 7, 3), 2), ((24, 40, 64), 8)):
            a, b, c = operands(arena, *shape, dtype, out_dtype, layout, pad=pad)
            check(arena, blas.gemm, a, b, c, 0.7, -1.3, tf32)


@every_type
def test_strided_batch_in_every_layout(arena, dtype, out_dtype, tf32):
    """Also catches batch strides given in bytes, or left unswapped."""
    for layout in LAYOUTS:
        a, b, c = operands(arena, 5, 7, 3, dtype, out_dtype, layout, batch=(4,), pad=1)
        check(arena, blas.gemm_strided_batched, a, b, c, 0.7, -1.3, tf32)


@every_type
def test_pointer_batch_in_every_layout(arena, dtype, out_dtype, tf32):
    for layout in LAYOUTS:
        problems = [operands(arena, 8, 24, 16, dtype, out_dtype, layout) for _ in range(3)]
        check_lists(arena, blas.gemm_batched, problems, 0.7, -1.3, tf32)


@pytest.mark.parametrize(("dtype", "tf32"), [(t, tf32) for t, out, tf32 in TYPES if t == out])
def test_groups_have_their_own_shapes_layouts_and_scalars(arena, dtype, tf32):
    shapes = [(5, 7, 3), (16, 8, 24), (1, 9, 2), (0, 3, 4), (4, 3, 0), (3, 0, 2), (8, 8, 8)] * 2
    problems, alpha, beta = [], [], []
    for i, (shape, layout) in enumerate(zip(shapes, itertools.cycle(LAYOUTS))):
        for _ in range(1 + i % 3):
            problems.append(operands(arena, *shape, dtype, layout=layout))
            alpha.append(0.5 + i)
            beta.append(i % 3 - 1.0)
    check_lists(arena, blas.gemm_grouped, problems, alpha, beta, tf32)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64])
def test_known_answers(arena, dtype):
    """Square, so that a missing swap would quietly give b @ a."""
    a = [[[1, 2], [3, 4]], [[5, 6], [7, 8]], [[1, 2, 3], [4, 5, 6], [7, 8, 9]]]
    b = [[[5, 6], [7, 8]], [[9, 10], [11, 12]], [[4, 5, 6], [7, 8, 9], [10, 11, 12]]]
    answers = [[[19, 22], [43, 50]], [[111, 122], [151, 166]]]
    answers.append([[48, 54, 60], [111, 126, 141], [174, 198, 222]])
    a, b = ([arena.array(x, dtype) for x in xs] for xs in (a, b))
    c = [arena.array(np.full(x.shape, np.nan), dtype) for x in a]
    arena.call(blas.gemm_grouped, a, b, c, writes=c)
    assert [x.astype(F64).tolist() for x in c] == answers
    c[0][...] = np.nan  # beta = 0 must not read it
    arena.call(blas.gemm, a[0], b[0], c[0], writes=[c[0]])
    assert c[0].astype(F64).tolist() == answers[0]


@settings(
    derandomize=True, max_examples=150, deadline=None, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
@given(
    shape=st.tuples(*[st.integers(0, 9)] * 3),
    batch=st.sampled_from([(), (), (0,), (1,), (3,)]),
    types=st.sampled_from(TYPES),
    layout=st.sampled_from(LAYOUTS),
    pad=st.integers(0, 3),
    offset=st.integers(0, 3),
    scalars=st.tuples(*[st.sampled_from([1.0, 0.0, -0.3])] * 2),
)
def test_any_small_matmul(arena, shape, batch, types, layout, pad, offset, scalars):
    arena.reset()
    a, b, c = operands(arena, *shape, *types[:2], layout, batch, pad=pad, offset=offset)
    check(arena, blas.gemm_strided_batched if batch else blas.gemm, a, b, c, *scalars, types[2])


@pytest.mark.parametrize("stride", [0, 1, -5, 1000])
def test_an_axis_of_length_one_may_have_any_stride(arena, stride):
    def odd(x):
        strides = [stride * 4 if n == 1 else s for n, s in zip(x.shape, x.strides, strict=True)]
        return np.lib.stride_tricks.as_strided(x, strides=strides)

    for shape in itertools.product([1, 3], [1, 4], [1, 2]):
        for layout in LAYOUTS[::7]:
            a, b, c = map(odd, operands(arena, *shape, F32, layout=layout, batch=(1,), pad=2))
            check(arena, blas.gemm, a[0], b[0], c[0])
            check(arena, blas.gemm_strided_batched, a, b, c, beta=1.0)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_heads_interleaved_within_rows(arena, dtype):
    time, heads, width = 24, 3, 8
    q, k, v = arena.random((time, 3, heads, width), dtype).transpose(1, 2, 0, 3)
    scores = arena.random((heads, time, time), dtype)
    check(arena, blas.gemm_strided_batched, q, k.swapaxes(1, 2), scores)
    check(arena, blas.gemm_strided_batched, scores, v, q)  # q lies between v's rows


def test_broadcast_and_reversed_batches(arena):
    a, b, c = operands(arena, 5, 7, 3, F32, batch=(4,))
    check(arena, blas.gemm_strided_batched, a, np.broadcast_to(b[0], b.shape), c)
    check(arena, blas.gemm_strided_batched, a[::-1], b, c[::-1])


@pytest.mark.parametrize("routine", [blas.gemm_batched, blas.gemm_grouped])
@pytest.mark.parametrize(
    ("dtype", "tf32"), [(BF16, False), (F32, True), (F32, False), (F64, False)]
)
def test_lists_of_poorly_aligned_matrices(arena, routine, dtype, tf32):
    problems = [operands(arena, 16, 8, 32, dtype, offset=offset) for offset in (0, 1, 0, 2, 4)]
    check_lists(arena, routine, problems, beta=1.0, tf32=tf32)
    arena.call(routine, [], [], [])


@pytest.mark.gpu
def test_a_batch_longer_than_a_grid_dimension(gpu):
    check(gpu, blas.gemm_strided_batched, *operands(gpu, 1, 2, 3, F32, batch=(70_000,)))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_sums_are_kept_in_fp32(arena, dtype):
    """The first half of each sum is no 16-bit number, and the second half cancels all but 1."""
    k = 16384
    half = arena.rng.integers(1, 8, (8, k // 2))
    a = np.concatenate([half, -half], axis=1)
    a[:, 0] += 1
    a, b = arena.array(a, dtype), arena.array(np.ones((k, 16)), dtype, transposed=True)
    for routine in (blas.gemm, blas.MatmulPlan(8, 16, k, dtype).execute):
        c = arena.random((8, 16), dtype)
        arena.call(routine, a, b, c, writes=[c])
        assert (c.astype(F64) == 1).all()


def test_tf32_is_used_only_when_asked_for(fake, host):
    for dtype, tf32, compute in [(F32, False, 68), (F32, True, 77), (BF16, True, 68)]:
        host.call(blas.gemm, *operands(host, 2, 2, 2, dtype), beta=1, alpha=0, tf32=tf32)
        assert dict(fake.calls)["gemm_ex"][-2] == compute


def test_consecutive_equal_problems_form_one_group(fake, host):
    problems = [operands(host, m, 4, 8, F32) for m in (2, 2, 0, 2, 3, 2, 2)]
    check_lists(host, blas.gemm_grouped, problems, alpha=[1, 1, 1, 1, 1, 1, 2])
    (args,) = [args for name, args in fake.calls if name == "gemm_grouped_batched_ex"]
    assert args[-2] == [3, 1, 1, 1]


def test_the_bound_rejects_a_dropped_term():
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64)).astype(BF16)
    wrong = a[:, 1:].astype(F32) @ b[1:].astype(F32)
    with pytest.raises(AssertionError, match="exceeds its bound"):
        assert_matmul(wrong.astype(BF16), a, b)
