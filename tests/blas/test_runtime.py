"""Handles, streams, contexts and pointer tables."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.blas.matmuls import check, check_lists, operands
from tests.emulator import cublas_lt, cublas_routines
from tests.emulator.cublas_driver import Driver
from tests.support.tolerance import assert_matmul
from xtrain import blas
from xtrain.blas import _handle, _plan

from .arena import BF16, F32, checked


def logged(fake, name):
    return [args for routine, args in fake.calls if routine == name]


def test_importing_loads_no_cuda_and_nothing_else_of_xtrain():
    code = (
        "import sys, xtrain; old = {*sys.modules}; import xtrain.blas; print(*{*sys.modules}-old)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = ("cuda", "nvmath", "numba", "torch", "cupy", "scipy", "xtrain")
    assert all(name.startswith("xtrain.blas") for name in loaded if name.startswith(heavy))


def test_the_fakes_have_the_real_signatures_and_constants():
    bindings = pytest.importorskip("nvmath.bindings")
    cuda, lt = pytest.importorskip("cuda.bindings.driver"), bindings.cublasLt
    pairs = (cublas_routines.Cublas, bindings.cublas), (cublas_lt.CublasLt, lt), (Driver, cuda)
    for fake, real in pairs:
        for name, method in inspect.getmembers(fake, inspect.isfunction):
            if not name.startswith("_"):
                ours = list(inspect.signature(method).parameters)[1:]
                theirs = list(inspect.signature(getattr(real, name)).parameters)
                assert len(ours) == len(theirs) if real is cuda else ours == theirs, name
    for number, (name, dtype) in cublas_lt.DESC_ATTRIBUTES.items():
        assert lt.MatmulDescAttribute[name] == number
        assert lt.get_matmul_desc_attribute_dtype(number) == dtype
    for number, (name, dtype) in cublas_lt.PREFERENCE_ATTRIBUTES.items():
        assert lt.MatmulPreferenceAttribute[name] == number
        assert lt.get_matmul_preference_attribute_dtype(number) == dtype
    for name, number in _plan._EPILOGUES.items():
        assert lt.Epilogue[(name or "default").upper()] == number
    real = lt.matmul_heuristic_result_dtype
    assert _plan._RESULT.itemsize == real.itemsize
    assert _plan._RESULT.fields["workspace"][1] == real.fields["workspace_size"][1]
    assert _plan._RESULT.fields["state"][1] == real.fields["state"][1]


def test_a_call_runs_on_the_outputs_stream_in_order_with_the_others(fake, host):
    a, b, c = host.view(operands(host, 2, 3, 4, F32))
    a.stream = 50
    blas.gemm(a, b, c)
    assert logged(fake, "set_stream")[-1][1] == 50 and not logged(fake, "cuStreamWaitEvent")
    c.stream = 60
    fake.calls.clear()
    blas.gemm(a, b, c)
    assert [args[0] for args in logged(fake, "cuStreamWaitEvent")] == [60, 50]
    names = [name for name, _ in fake.calls if name in ("cuStreamWaitEvent", "gemm_ex")]
    assert names[1] == "gemm_ex" and logged(fake, "set_stream")[-1][1] == 60


@pytest.mark.parametrize(
    "stream",
    [
        70,
        SimpleNamespace(__cuda_stream__=lambda: (0, 70)),
        SimpleNamespace(cuda_stream=70),
        SimpleNamespace(ptr=70),
    ],
)
def test_an_explicit_stream_wins(fake, host, stream):
    x = host.view(host.vector(3, F32))
    x.stream = 50
    blas.scal(x, 2, stream=stream)
    assert logged(fake, "set_stream")[-1][1] == 70 and not logged(fake, "cuStreamWaitEvent")


def test_one_workspace_for_each_stream_and_one_handle_for_each_thread(fake, host):
    a, b, c = host.view(operands(host, 2, 3, 4, F32))
    for stream in (50, 60, 50):
        blas.gemm(a, b, c, stream=stream)
        blas.MatmulPlan.like(a, b, c).execute(a, b, c, stream=stream)
    assert (len(fake.cublas.handles), len(fake.cuda.device_memory)) == (1, 2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(blas.gemm, a, b, c).result()
        assert len(fake.cublas.handles) == 2
        pool.submit(blas.close).result()
    blas.gemm_grouped([a], [b], [c])
    blas.close()
    assert not (fake.cublas.handles or fake.cuda.device_memory or fake.cuda.pinned_memory)


def test_a_new_thread_can_call_close_and_call_again(arena):
    a, b, c = operands(arena, 5, 7, 3, F32)

    def work(*views):
        blas.gemm_grouped(*([view] for view in views))
        blas.close()
        blas.gemm(*views, beta=1.0)
        blas.close()

    with ThreadPoolExecutor(1) as pool:
        arena.call(lambda *views: pool.submit(work, *views).result(), a, b, c, writes=[c])
    assert_matmul(c, a, b, alpha=2.0)


def test_another_devices_context_is_restored(fake, host):
    check(host, blas.gemm, *operands(host, 2, 3, 4, F32))
    x = host.view(host.vector(3, F32))
    x.device = 1
    blas.scal(x, 2)
    assert logged(fake, "cuCtxPushCurrent") == [(2,)] and fake.cuda.contexts.stack == [1]


def test_tables_in_flight_or_in_a_graph_are_never_overwritten(fake, host, monkeypatch):
    monkeypatch.setattr(_handle, "_BLOCK_BYTES", 100)  # space for two calls
    problems = [operands(host, 2, 3, 4, F32)]

    def staging_addresses(calls):
        fake.calls.clear()
        for _ in range(calls):
            check_lists(host, blas.gemm_grouped, problems)
        assert not [name for name, _ in fake.calls if "Synchronize" in name]
        return [args[1] for args in logged(fake, "cuMemcpyHtoDAsync")]

    fake.cuda.capturing = {0}
    captured = staging_addresses(3)
    fake.cuda.capturing, fake.cuda.busy = set(), True
    in_flight = staging_addresses(9)
    assert len({*captured, *in_flight}) == 12
    fake.cuda.busy = False
    assert set(staging_addresses(30)) <= set(in_flight)
    check_lists(host, blas.gemm_grouped, [operands(host, 2, 3, 4, F32) for _ in range(9)])


def test_a_host_result_is_refused_during_capture(fake, host):
    fake.cuda.capturing = {0}
    with pytest.raises(RuntimeError, match="capture"):
        host.call(blas.nrm2, host.vector(3, F32))


@pytest.mark.gpu
def test_many_queued_calls_each_keep_their_own_table(gpu, monkeypatch):
    blas.close()
    monkeypatch.setattr(_handle, "_BLOCK_BYTES", 1024)
    a, b, _ = operands(gpu, 8, 8, 16384, F32)  # slow enough for the host to run ahead
    outputs = [gpu.array(np.zeros((8, 8)), F32) for _ in range(200)]

    def queue(a, b, outputs):
        for c in outputs:
            blas.gemm_batched([a], [b], [c], beta=1.0)

    gpu.call(queue, a, b, outputs, writes=outputs)
    blas.close()
    assert_matmul(outputs[0], a, b)
    assert all(np.array_equal(c, outputs[0]) for c in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("warm_on_the_same_stream", [True, False])
def test_capture_and_replay(gpu, warm_on_the_same_stream):
    cuda, view = gpu.driver, gpu.view
    a, b, c = operands(gpu, 24, 40, 64, BF16, batch=(7,))
    bias, dot = gpu.array(np.zeros(40), BF16), gpu.vector(1, BF16)
    plan = blas.MatmulPlan.like(view(a[0]), view(b[0]), view(c[0]), epilogue="bias", alignment=16)

    def work(stream):
        blas.gemm(*view([a[0], b[0], c[0]]), stream=stream)
        plan.execute(*view([a[1], b[1], c[1]]), bias=view(bias), stream=stream)
        blas.gemm_strided_batched(*view([a[2:4], b[2:4], c[2:4]]), stream=stream)
        blas.gemm_batched(*view([[a[4]], [b[4]], [c[4]]]), stream=stream)
        blas.gemm_grouped(*view([list(a[5:]), list(b[5:]), list(c[5:])]), stream=stream)
        blas.dot(view(a[0, 0]), view(a[0, 1]), out=view(dot), stream=stream)

    blas.close()
    stream = int(checked(cuda.cuStreamCreate(0)))
    gpu.upload()
    work(stream if warm_on_the_same_stream else 0)
    strictest = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    checked(cuda.cuStreamBeginCapture(stream, strictest))
    try:
        work(stream)
    finally:
        ended = cuda.cuStreamEndCapture(stream)
    graph = checked(cuda.cuGraphInstantiate(checked(ended), 0))
    for _ in range(2):
        a[...], c[...] = gpu.rng.standard_normal(a.shape), np.nan
        gpu.call(lambda: checked(cuda.cuGraphLaunch(graph, stream)), writes=[c, dot])
        assert_matmul(c, a, b)
        assert_matmul(dot, a[0, :1], a[0, 1])
    checked(cuda.cuGraphExecDestroy(graph))
    blas.close()
    checked(cuda.cuStreamDestroy(stream))
