import gc
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

import xtrain
from tests.support.runs import NO_PLOT, OPEN_MPI, furnish
from xtrain.backend import hardware

# Compiled kernels and token shards outlive a test run, but stay out of the user's own cache.
os.environ.setdefault(
    "XTRAIN_CACHE", os.path.join(os.path.dirname(__file__), "..", ".pytest_cache", "xtrain")
)
os.environ["XTRAIN_CACHE"] = os.path.abspath(os.environ["XTRAIN_CACHE"])
os.environ["XTRAIN_STATE"] = os.path.join(os.environ["XTRAIN_CACHE"], "state")
# Compiling would slow every test and every subprocess. tests/backend/compiled asks for numba.
os.environ.setdefault("XTRAIN_CPU", "numpy")
CUDA = ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that would skip")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_to_emulate") and "emulated" in item.name:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage would walk through all of PyTorch again


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """The compiler's caches grow to millions of objects. Unless they are frozen too, each
    `gc.collect()` of a later test takes a second."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := hardware.find_gpu()[1]):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(reason)


def on(name):
    if name != "emulated":
        with xtrain.use(device=name, precision="fp32"):
            yield name
        return
    if not (importlib.util.find_spec("numba_cuda") and importlib.util.find_spec("nvmath")):
        pytest.skip("compiling kernels needs the cu12 or cu13 extra")
    from tests.emulator.driver import emulated_gpu

    with emulated_gpu(), xtrain.use(device="cuda", precision="fp32"):
        yield "cuda"


@pytest.fixture(params=["cpu", *CUDA])
def device(request):
    """Every backend present, in fp32. The value is what to give `compute.device`."""
    yield from on(request.param)


@pytest.fixture(params=CUDA)
def cuda(request):
    """The CUDA backend, on the emulator and on a real GPU."""
    yield from on(request.param)


@pytest.fixture(params=["cpu", CUDA[1]])
def real_device(request):
    """For work too large for the emulator, and for commands in a process of their own."""
    yield from on(request.param)


@pytest.fixture
def gpu():
    """A real GPU, in its default precision."""
    with xtrain.use(device="cuda"):
        yield


@pytest.fixture
def on_cpu(tmp_path, monkeypatch):
    """Work in a folder with text.txt, and a tiny.toml that trains on the CPU."""
    return furnish(tmp_path, monkeypatch, "cpu")


@pytest.fixture
def on_each(tmp_path, monkeypatch, real_device):
    """The folder of `on_cpu`, once for each real device."""
    return furnish(tmp_path, monkeypatch, real_device)


@pytest.fixture
def no_plot(monkeypatch):
    """Plotting takes ten times as long as a tiny run."""
    monkeypatch.setattr("xtrain.run.report.plot", lambda path: None)


@pytest.fixture
def ranks(monkeypatch):
    """`succeeds(..., **ranks(2))` runs the command as two MPI processes."""
    beside_python = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    mpiexec = shutil.which("mpiexec", path=beside_python)
    if not (mpiexec and importlib.util.find_spec("mpi4py")):
        pytest.skip("needs the mpi extra")
    for name, value in OPEN_MPI.items():
        monkeypatch.setenv(name, value)
    return lambda count, before=NO_PLOT: {"launcher": [mpiexec, "-n", str(count)], "before": before}
