"""Is there a GPU that xtrain can use, and if not, why? Asking needs no CUDA package."""

import ctypes
import functools
import importlib.util
import sys
from typing import NamedTuple

import numpy as np

ordinal = 0  # which of the visible GPUs this process uses; set it before the first use
DATA_CENTRE_BLACKWELL = (10, 11)  # the first number of their compute capabilities
_NO_DEVICE, _MAJOR, _MINOR = 100, 75, 76


class GPU(NamedTuple):
    name: str
    capability: tuple[int, int]
    driver: tuple[int, int]  # the newest CUDA that the driver supports
    visible: int  # how many GPUs there are


def ask_driver() -> tuple[GPU | None, str]:
    """The GPU as the driver reports it, whatever packages are installed."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None, "no NVIDIA driver is installed"
    if status := driver.cuInit(0):
        broken = f"the NVIDIA driver fails to start (CUDA error {status}); try nvidia-smi"
        return None, "the NVIDIA driver sees no GPU" if status == _NO_DEVICE else broken

    def ask(function: str, *args: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *args)
        return answer.value

    name, version = ctypes.create_string_buffer(256), ask("cuDriverGetVersion")
    driver.cuDeviceGetName(name, len(name), ordinal)
    capability = (
        ask("cuDeviceGetAttribute", _MAJOR, ordinal),
        ask("cuDeviceGetAttribute", _MINOR, ordinal),
    )
    supports = version // 1000, version % 1000 // 10
    return GPU(name.value.decode(), capability, supports, ask("cuDeviceGetCount")), ""


@functools.cache
def find_gpu() -> tuple[GPU | None, str]:
    """The GPU, or None and the reason with its remedy."""
    gpu, why_not = ask_driver()
    if gpu and (problem := _problem(gpu)):
        major, minor = gpu.driver
        return None, f"{gpu.name} (driver for CUDA {major}.{minor}) is unusable: {problem}"
    return gpu, why_not


def _problem(gpu: GPU) -> str | None:
    if gpu.capability < (7, 5):
        return "it has compute capability {}.{}, and xtrain needs 7.5".format(*gpu.capability)
    if gpu.driver[0] < 12:
        return "update the driver to one for CUDA 12 or later"
    remedy = f'In xtrain\'s folder, run: pip install ".[cu{min(gpu.driver[0], 13)}]"'
    if sys.version_info >= (3, 15) and not importlib.util.find_spec("numba_cuda"):
        return "numba-cuda, which compiles the kernels, needs Python 3.11 to 3.14"
    for module in ("numba_cuda", "nvmath"):
        if not importlib.util.find_spec(module):
            return f"{module} is not installed. {remedy}"
    if np.lib.NumpyVersion(np.__version__) >= "2.5.0":
        return f"numba-cuda cannot compile under NumPy {np.__version__}. {remedy}"
    try:
        toolkit = _toolkit_major()
    except Exception as error:  # each library reports a missing file in its own way
        return f"a CUDA library does not load ({_first_line(error)}). {remedy}"
    if toolkit > gpu.driver[0]:  # NVIDIA's loader takes the newest that it finds
        return (
            f"the installed CUDA {toolkit} packages are newer than the driver, and are loaded even "
            "beside older ones. Update the driver, or activate a new virtual environment, without "
            f"the PyTorch that may have brought them. {remedy}"
        )
    return None


def _toolkit_major() -> int:
    from cuda.bindings import nvjitlink, nvvm
    from numba import cuda  # noqa: F401  (it fails where NVIDIA's packages do not match)
    from nvmath.bindings import cublasLt

    nvvm.version()
    return max(nvjitlink.version()[0], cublasLt.get_cudart_version() // 1000)


@functools.cache
def cudnn_problem() -> str | None:
    """Why an installed cuDNN would fail at its first call."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cudart")  # cuDNN's frontend does not look for it among the wheels
        version = importlib.import_module("cudnn").backend_version()
        gpu, _ = find_gpu()
        if gpu and gpu.capability[0] in DATA_CENTRE_BLACKWELL and version < 91801:
            return "has a deterministic backward pass for this GPU only from version 9.18.1 on"
        if sys.platform != "linux":
            return None
        built_for = ctypes.CDLL("libcudnn.so.9").cudnnGetCudartVersion() // 1000
    except Exception as error:
        return f"does not load ({_first_line(error)})"
    runtimes = [major for major in (12, 13) if _loads(f"libcudart.so.{major}")]
    if len(runtimes) > 1:
        return "does not run where both libcudart.so.12 and libcudart.so.13 can be loaded"
    if runtimes and built_for not in runtimes:
        return f"is built for CUDA {built_for}, and needs the extra cudnn-cu{runtimes[0]}"
    return None


def _loads(library: str) -> bool:
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
