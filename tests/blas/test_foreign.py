"""Other libraries' arrays: the two protocols on the fake, and the real libraries on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.blas.matmuls import operands
from tests.support.tolerance import assert_matmul
from xtrain import blas

from .arena import BF16, F32


def interface(x, **changes):
    return SimpleNamespace(__cuda_array_interface__={**x.__array_interface__, **changes})


class DLPack:
    """Hides everything about an array but DLPack. A host array claims to be on device 0."""

    def __init__(self, array, on_host=True):
        self.array, self.on_host = array, on_host

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        self.stream = stream
        return self.array.__dlpack__(stream=None if self.on_host else stream)


@pytest.mark.parametrize("wrap", [interface, DLPack])
def test_both_protocols(host, wrap):
    a, b, c = operands(host, 5, 7, 3, F32, layout=(0, 1, 0), pad=2)
    packed = np.ascontiguousarray(a)
    blas.gemm(wrap(packed), wrap(b), wrap(c))
    assert_matmul(c, a, b)


def test_each_protocols_stream_is_followed(fake, host):
    x = host.vector(3, F32)
    blas.scal(interface(x, stream=50), 2)
    assert dict(fake.calls)["set_stream"][1] == 50
    for stream, told in ((None, 1), (60, 60)):
        blas.scal(exporter := DLPack(x), 2, stream=stream)
        assert exporter.stream == told


def test_bad_exports_are_refused(host):
    x = host.vector(4, F32)
    for error, message, array in [
        (ValueError, "x is read-only", interface(x, data=(x.ctypes.data, True))),
        (ValueError, "x does not point to CUDA memory", interface(x, data=(64, False))),
        (ValueError, "not whole elements", interface(x, strides=(6,))),
        (TypeError, "bfloat16 needs DLPack", interface(host.vector(4, BF16))),
        (TypeError, "x has a dtype", DLPack(np.arange(4))),
    ]:
        with pytest.raises(error, match=message):
            blas.scal(array, 2)


def test_bf16_by_dlpack_and_a_tensor_on_the_host(fake):
    torch = pytest.importorskip("torch")
    x = torch.tensor([1, 2, 3, 4], dtype=torch.bfloat16)
    blas.scal(DLPack(x[1::2]), 2)
    assert x.tolist() == [1, 4, 3, 8]
    with pytest.raises(TypeError, match="x must be an array on a CUDA device, not on cpu"):
        blas.scal(x, 2)


def small_integers():
    """Matrices whose matmuls are exact in every type."""
    rng = np.random.default_rng(0)
    return rng.integers(-3, 4, (6, 16)).astype(F32), rng.integers(-3, 4, (10, 16)).astype(F32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("by_dlpack", [False, True])
def test_pytorch_on_a_busy_side_stream(dtype, by_dlpack):
    torch = pytest.importorskip("torch")
    x, w = small_integers()
    source, b = (torch.tensor(v, device="cuda").to(getattr(torch, dtype)) for v in (x, w))
    a, c = torch.zeros_like(source), source.new_zeros(4, 10)
    views = [a[1:5], b.T, c]
    views = [DLPack(v, on_host=False) for v in views] if by_dlpack else views
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for late in (False, True):  # the first round loads kernels, which would hide a race
            torch.cuda.synchronize()
            torch.cuda._sleep(20_000_000)
            a.copy_(source * late)
            blas.gemm(*views, stream=stream if by_dlpack else None)
        assert np.array_equal(c.float().cpu().numpy(), x[1:5] @ w.T)
    with pytest.raises(ValueError, match="c is read-only or requires a gradient"):
        blas.gemm(a[1:5], b.T, c.requires_grad_())


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    x, w = small_integers()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b, c = cupy.asarray(x), cupy.asarray(w), cupy.zeros((4, 10), F32)
        blas.gemm(a[1:5], b.T, c)
        blas.gemm(a[1:5], b.T, c, beta=1.0, stream=stream)
        assert np.array_equal(c.get(), 2 * x[1:5] @ w.T)


@pytest.mark.gpu
def test_numba():
    cuda = pytest.importorskip("numba.cuda")
    x, w = small_integers()
    stream = cuda.stream()
    a, b = cuda.to_device(x), cuda.to_device(w.T, stream=stream)  # b is stored by columns
    c = cuda.device_array((4, 10), F32, stream=stream)
    blas.gemm(a[1:5], b, c)
    blas.gemm(a[1:5], b, c, beta=1.0, stream=stream)
    stream.synchronize()
    assert np.array_equal(c.copy_to_host(), 2 * x[1:5] @ w.T)
    blas.close()  # before numba destroys the stream
