import gc
import importlib.util
import os

import pytest

import xtrain
from xtrain.backend import hardware

# Compiled kernels and token shards outlive a test run, but stay out of the user's own cache.
os.environ.setdefault(
    "XTRAIN_CACHE", os.path.join(os.path.dirname(__file__), "..", ".pytest_cache", "xtrain")
)
os.environ["XTRAIN_CACHE"] = os.path.abspath(os.environ["XTRAIN_CACHE"])
os.environ["XTRAIN_STATE"] = os.path.join(os.environ["XTRAIN_CACHE"], "state")
# Compiling would slow every test and every subprocess. tests/compiled asks for numba by name.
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
    """The CUDA backend, on the emulator and on a real card."""
    yield from on(request.param)


@pytest.fixture(params=["cpu", CUDA[1]])
def real_device(request):
    """For work too large for the emulator, and for commands in a process of their own."""
    yield from on(request.param)
