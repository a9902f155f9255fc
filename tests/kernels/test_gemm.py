"""cuBLAS against the tiled kernel against float64. docs/blas.md derives the tolerances."""

import itertools

import numpy as np
import pytest

import xtrain
from tests.support.helpers import switched
from tests.support.tolerance import assert_within, gemm_bound
from xtrain import backend, bfloat16, float32, tensor

both_types = pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
transposes = pytest.mark.parametrize(
    "flips", list(itertools.product([False, True], repeat=2)), ids=str
)
SHAPES = [((), 1, 1, 1), ((), 33, 7, 65), ((3,), 17, 40, 9)]  # batch, m, k, n
LARGE = [((), 127, 1600, 257), ((12,), 256, 64, 256), ((), 384, 4096, 384)]


def stored(values, flip):
    """The same matrix on the device, as a transposed view if `flip`."""
    return (
        backend.array(values.swapaxes(-1, -2)).swapaxes(-1, -2) if flip else backend.array(values)
    )


def operands(shape, dtype, draw):
    batch, m, k, n = shape
    return [draw((*batch, *size)).astype(dtype) for size in [(m, k), (k, n), (m, n)]]


def compare_matmuls(shape, flips, dtype, out_dtype, alpha, beta):
    a, b, c = operands(shape, dtype, np.random.default_rng(0).standard_normal)
    c = c.astype(out_dtype)
    exact = alpha * a.astype(np.float64) @ b.astype(np.float64) + beta * c.astype(np.float64)
    bound, results = gemm_bound(a, b, dtype, out_dtype, alpha=alpha, beta=beta, c=c), []
    for gemm in ("cublas", "tiled"):
        out = backend.array(c if beta else np.full_like(c, np.nan))
        with switched(gemm=gemm):
            backend.matmul(stored(a, flips[0]), stored(b, flips[1]), out, alpha, beta)
        results.append(backend.to_numpy(out))
        assert_within(results[-1], exact, bound, gemm)
    assert_within(results[0], results[1].astype(np.float64), 2 * bound, "cublas against tiled")


@transposes
@pytest.mark.parametrize(
    "dtype, out_dtype", [(float32, float32), (bfloat16, bfloat16), (bfloat16, float32)], ids=str
)
def test_matmuls(cuda, flips, dtype, out_dtype):
    for shape, (alpha, beta) in itertools.product(SHAPES, [(1, 0), (-0.75, 1.5)]):
        compare_matmuls(shape, flips, dtype, out_dtype, alpha, beta)


@pytest.mark.gpu
@transposes
@both_types
def test_large_matmuls(flips, dtype):
    with xtrain.use(device="cuda"):
        for shape in LARGE:
            compare_matmuls(shape, flips, dtype, dtype, 0.5, 1)


@transposes
@both_types
@pytest.mark.parametrize("gemm", ["cublas", "tiled"])
@pytest.mark.parametrize("integers", [False, True], ids=["normal", "integers"])
def test_forward_and_both_gradients(cuda, flips, dtype, gemm, integers):
    """Sums of at most 65 products of -1, 0, 1 and 2 are whole numbers that even bf16 holds."""
    rng = np.random.default_rng(0)
    for shape in SHAPES[1:]:
        a, b, dy = operands(
            shape, dtype, (lambda s: rng.integers(-1, 3, s)) if integers else rng.standard_normal
        )
        x, w = (
            xtrain.Tensor(stored(*pair), requires_grad=True)
            for pair in zip((a, b), flips, strict=True)
        )
        with switched(gemm=gemm):
            y = x @ w
            y.backward(tensor(dy))
        for what, got, left, right in [
            ("y", y, a, b),
            ("da", x.grad, dy, b.mT),
            ("db", w.grad, a.mT, dy),
        ]:
            bound = 0 if integers else gemm_bound(left, right, dtype, dtype)
            assert_within(
                got.numpy(), left.astype(np.float64) @ right.astype(np.float64), bound, what
            )


@pytest.mark.gpu
def test_tf32_rounds_its_inputs_and_fp32_does_not():
    a, b, _ = operands(((), 256, 64, 256), float32, np.random.default_rng(0).standard_normal)
    exact = a.astype(np.float64) @ b
    with xtrain.use(device="cuda", precision="tf32"):
        got = (tensor(a) @ tensor(b)).numpy()
    assert_within(got, exact, gemm_bound(a, b, float32, float32, tf32=True), "tf32")
    assert (np.abs(got - exact) > gemm_bound(a, b, float32, float32)).any()


@transposes
def test_the_oracle_in_numbas_simulator(flips):
    pytest.importorskip("numba")
    a, b, c = operands(((), 17, 19, 5), float32, np.random.default_rng(0).standard_normal)
    with xtrain.use(device="cpu", gemm="tiled"):
        got = backend.matmul(stored(a, flips[0]), stored(b, flips[1]), c.copy(), 2, -1)
    assert_within(
        got,
        2 * a.astype(np.float64) @ b - c,
        gemm_bound(a, b, float32, float32, alpha=2, beta=-1, c=c),
        "tiled",
    )


def test_a_stored_tuning_is_measured_once(cuda, tmp_path, monkeypatch):
    from xtrain.backend.cuda import matmuls

    path, x = tmp_path / "tuning.json", tensor(np.eye(64))
    with switched(tuning=str(path)):
        assert np.array_equal((x @ x).numpy(), np.eye(64))
        written = path.read_text()
        monkeypatch.setattr(matmuls, "plans", {})
        monkeypatch.setattr(xtrain.blas.MatmulPlan, "_fastest", None)
        assert np.array_equal((x @ x).numpy(), np.eye(64))
        assert path.read_text() == written
        path.write_text("[1]")
        with pytest.raises(xtrain.XtrainError, match="not a usable tuning file"):
            x[:8] @ x
