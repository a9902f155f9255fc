"""Every rung of the GEMM ladder against float64, in the PTX interpreter and on a GPU."""

import functools

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.ptx import Kernel

pytest.importorskip("numba_cuda")

from xtrain_kernels import compiler
from xtrain_kernels.ladder import RUNGS

# Rounded up to each rung's alignment: the smallest, an empty sum, whole tiles, and edges on every
# side with enough turns along k to use each buffer again.
SHAPES = [(1, 1, 1), (5, 9, 0), (128, 128, 64), (131, 137, 267), (259, 3, 17)]
MARGIN = 4096  # elements after the result, which must stay as they were


@functools.cache
def ptx_of(rung, capability):
    return compiler.to_ptx(rung.kernel, (f"*{rung.dtype}",) * 3 + ("int64",) * 3, capability)


@functools.cache
def interpreted(rung):
    return Kernel(ptx_of(rung, rung.capability))


def in_interpreter(rung, arrays, sizes):
    if rung.capability == (9, 0):
        pytest.skip("the interpreter has no wgmma")
    allocations = [(x.ctypes.data, x.nbytes) for x in arrays]
    params = np.array([*(address for address, _ in allocations), *sizes], np.int64).tobytes()
    launch = rung.grid(*sizes), (rung.kernel.threads, 1, 1), rung.kernel.shared_bytes
    interpreted(rung).run(*launch, params, allocations)
    return arrays[2]


def on_gpu(rung, arrays, sizes):
    from experiments.t03_tiled_gemm import launch_rung
    from xtrain import backend

    with backend.use(device="cuda"):
        if not rung.runs_on(backend.current().capability):
            pytest.skip("this GPU cannot run the rung")
        arrays = [backend.array(x) for x in arrays]
        launch_rung(rung, *arrays, *sizes)
        return backend.to_numpy(arrays[2])


def check(rung, run, m, n, k):
    n, k = (size + -size % rung.alignment for size in (n, k))
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(rung.dtype) for shape in ((m, k), (k, n)))
    c = run(rung, [a, b, np.full(m * n + MARGIN, np.nan, rung.dtype)], (m, n, k)).astype("f8")
    a, b = a.astype("f8"), b.astype("f8")
    # The textbook bound for k float32 additions (tensor cores truncate), and one final rounding.
    last_place = float(ml_dtypes.finfo(np.dtype(rung.dtype)).eps) / 2
    bound = k * 2.0**-23 * (abs(a) @ abs(b)) + last_place * abs(a @ b)
    assert (abs(c[: m * n].reshape(m, n) - a @ b) <= bound).all()
    assert np.isnan(c[m * n :]).all()


@pytest.mark.parametrize("run", [in_interpreter, pytest.param(on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", RUNGS)
def test_rung_matches_float64(name, shape, run):
    check(RUNGS[name], run, *shape)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNGS)
def test_rung_on_a_full_gpu(name):
    check(RUNGS[name], on_gpu, 2100, 2200, 520)


@pytest.mark.parametrize("name", list(RUNGS)[2:])
def test_fast_rungs_keep_their_sums_in_registers(name):
    ptx = ptx_of(RUNGS[name], (9, 0))
    assert ".local" not in ptx and ".f64" not in ptx
    assert compiler.to_cubin(ptx, (9, 0)).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("register-tiled", (8, 6, 8), "multiples of 4"),
        ("tensor-core", (8, 8, 12), "multiples of 8"),
        ("register-tiled", (2**16, 2**16, 8), "too large"),
    ],
)
def test_unsuitable_shapes_are_refused(name, shape, message):
    with pytest.raises(ValueError, match=message):
        RUNGS[name].grid(*shape)
