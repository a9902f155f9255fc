"""Is there a GPU that xtrain can use, and if not, why? Asking needs no CUDA package."""

import ctypes
import functools
import importlib.util
import sys
from typing import NamedTuple

import numpy as np

ordinal = 0  # which of the visible cards this process uses; set it before the first use
_NO_DEVICE, _MAJOR, _MINOR = 100, 75, 76


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    driver: tuple[int, int]  # the newest CUDA that the driver supports
    visible: int  # how many cards there are


def ask_driver() -> tuple[Card | None, str]:
    """The card as the driver reports it, whatever packages are installed."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None, "no NVIDIA driver is installed"
    if status := driver.cuInit(0):
        broken = f"the NVIDIA driver fails to start (CUDA error {status}); try nvidia-smi"
        return None, "the NVIDIA driver sees no card" if status == _NO_DEVICE else broken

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
    return Card(name.value.decode(), capability, supports, ask("cuDeviceGetCount")), ""


@functools.cache
def find_card() -> tuple[Card | None, str]:
    """The card, or None and the reason with its remedy."""
    card, why_not = ask_driver()
    if card and (problem := _problem(card)):
        major, minor = card.driver
        return None, f"{card.name} (driver for CUDA {major}.{minor}) is unusable: {problem}"
    return card, why_not


def _problem(card: Card) -> str | None:
    if card.capability < (7, 5):
        return "it has compute capability {}.{}, and xtrain needs 7.5".format(*card.capability)
    if card.driver[0] < 12:
        return "update the driver to one for CUDA 12 or later"
    remedy = f'In xtrain\'s folder, run: pip install ".[cu{min(card.driver[0], 13)}]"'
    for module in ("numba_cuda", "nvmath"):
        if not importlib.util.find_spec(module):
            return f"{module} is not installed. {remedy}"
    if np.lib.NumpyVersion(np.__version__) >= "2.5.0":
        return f"numba-cuda cannot compile under NumPy {np.__version__}. {remedy}"
    try:
        toolkit = _toolkit_major()
    except Exception as error:  # each library reports a missing file in its own way
        return f"a CUDA library does not load ({str(error).partition(chr(10))[0]}). {remedy}"
    if toolkit > card.driver[0]:
        return f"the installed CUDA {toolkit} packages are newer than the driver. {remedy}"
    return None


def _toolkit_major() -> int:
    from cuda.bindings import nvjitlink, nvvm
    from nvmath.bindings import cublasLt

    nvvm.version()
    return max(nvjitlink.version()[0], cublasLt.get_cudart_version() // 1000)
