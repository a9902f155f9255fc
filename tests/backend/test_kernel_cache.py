"""The kernel cache, with real compilers and no GPU."""

import contextlib
import gc
import random
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest

pytest.importorskip("numba_cuda")
from tests.support.runs import PATIENCE, ROOT
from xtrain.backend import kernel_cache
from xtrain.backend.cuda import driver, launcher
from xtrain.errors import XtrainError
from xtrain_kernels import compiler, rows
from xtrain_kernels.ladder.naive import gemm_naive

KINDS = ("*float32",) * 3 + ("int64",) * 3
CAPABILITIES = [(7, 5), (8, 0), (8, 9)]

# Forked workers share one slow import. They meet the kernels in different orders, so that numba
# names their functions differently, and then write them again and again until they are killed.
WORKERS = """
import os, signal
from tests.backend.test_kernel_cache import *

def work(number):
    driver.load = load_as_the_driver_does
    kernel_cache.read = lambda name: None  # as when all have started on an empty cache
    for _ in range(number):
        compiler.to_ptx(lambda: None, (), (8, 0))
    made = {capability: load(capability) for capability in CAPABILITIES}
    if number == 0:  # killed after it has written a file, and before it has renamed it
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
    os.write(1, b"%d %d\\n" % (number, os.getpid()))
    while not os.path.exists(sys.argv[1]):
        for capability, entry in made.items():
            store(compiler.fingerprint(gemm_naive, KINDS, capability), *entry)
        time.sleep(0.001)

compiler.to_ptx(lambda: None, (), (8, 0))
for number in range(4):
    if os.fork() == 0:
        try:
            sys.exit(work(number))
        finally:  # one that fails lets the others go
            open(sys.argv[1], "w").close()
print(*sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(4)))
"""


def load_as_the_driver_does(cubin, ptx, shared_bytes):
    name = ptx.partition(".entry ")[2].partition("(")[0].strip()
    if not cubin.startswith(b"\x7fELF") or f"\0{name}\0".encode() not in cubin:
        raise XtrainError("the GPU failed in cuModuleGetFunction: CUDA_ERROR_NOT_FOUND")
    return cubin, ptx


def store(name, cubin, ptx):
    kernel_cache.write(name, ptx.encode() + b"\0" + cubin)


def load(capability=(8, 0), kernel=gemm_naive, kinds=KINDS):
    return launcher.load.__wrapped__(kernel, kinds, capability, 0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XTRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(driver, "load", load_as_the_driver_does)
    return tmp_path / "kernels"


@contextlib.contextmanager
def no_compiler():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "to_ptx", None)
        yield


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_processes_that_share_a_cache_and_are_killed_leave_it_usable(cache, monkeypatch):
    import psutil

    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'kernels'}")
    stop, seen = cache.with_name("stop"), set()
    with subprocess.Popen([sys.executable, "-c", WORKERS, stop], stdout=subprocess.PIPE) as parent:
        try:
            workers = dict(map(int, parent.stdout.readline().split()) for _ in range(4))
            deadline = time.monotonic() + PATIENCE
            with no_compiler():
                while len(seen) < 2:  # the race is real: an entry changes under its reader
                    assert time.monotonic() < deadline
                    seen.add(load()[1].partition(".entry ")[2].partition("(")[0])
            for worker in workers[1], workers[2]:
                time.sleep(random.random() / 100)
                psutil.Process(worker).kill()
        finally:
            stop.touch()
        assert parent.stdout.read() == b"-9 -9 -9 0\n"
    assert list(cache.glob(".*.partial.*")) and len(list(cache.glob("[!.]*"))) == len(CAPABILITIES)
    with no_compiler():
        for capability in CAPABILITIES:
            assert ".target sm_{}{}".format(*capability) in load(capability)[1]


def test_a_damaged_entry_is_compiled_again(cache):
    load()
    (file,) = cache.iterdir()
    whole = file.read_bytes()
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    for damaged in b"", whole[:-1], bytes(len(whole)), flipped:
        file.write_bytes(damaged)
        again = load()
        assert file.read_bytes() != damaged
        with no_compiler():
            assert load() == again


def test_an_entry_that_the_driver_refuses_is_compiled_again(cache):
    cubin, ptx = load()
    (file,) = cache.iterdir()
    store(file.stem, cubin, ptx.replace("gemm_naive", "gemm_other"))
    again = load()
    with no_compiler():
        assert load() == again and "gemm_naive" in again[1]


def test_a_cache_that_cannot_be_written_and_a_kernel_of_your_own(cache):
    assert load(kernel=lambda: None, kinds=()) and not cache.exists()
    cache.write_text("not a folder")
    assert load()


def test_compiling_keeps_no_array_of_its_caller_alive():
    def forward():
        activation = np.zeros(1)
        kinds = "*float32", "*int32", "*float32", "*int32", "int64", "int64", "int64"
        compiler.to_ptx(rows.sum_within_chunks(1), kinds, (8, 0))
        return weakref.ref(activation)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()


def test_the_toolkit_is_in_the_key(tmp_path, monkeypatch):
    from cuda import pathfinder

    def name():
        return compiler.fingerprint(gemm_naive, KINDS, (8, 0))

    monkeypatch.setattr(compiler, "_toolkit", compiler._toolkit.__wrapped__)
    names = {name(), name()}
    monkeypatch.setattr("cuda.bindings.nvjitlink.version", lambda: (12, 0))
    names.add(name())
    other = pathfinder.LoadedDL(__file__, False, 0, "")
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda name: other)
    assert len(names | {name()}) == 3


def test_a_gpu_newer_than_the_toolkit_gets_the_remedy():
    with pytest.raises(XtrainError, match="does not know sm_990 .* newer than .* pip install"):
        launcher.compile_kernel(gemm_naive, KINDS, (99, 0))


@pytest.mark.parametrize(
    "ptx, expected",
    [
        (".version 99.0\n.target sm_80", "Unsupported .version 99.0.* CUDA extra again$"),
        (".version 8.0\n.target sm_80\nnonsense;", "nvJitLink 1.*line 3.*nonsense(?!.*extra)"),
    ],
)
def test_an_error_has_the_linkers_log(ptx, expected, cache, monkeypatch):
    monkeypatch.setattr(compiler, "to_ptx", lambda *arguments: ptx)
    with pytest.raises(XtrainError, match=expected):
        load()
