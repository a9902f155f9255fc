import ctypes
import functools

import pytest


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests instead of skipping")


@functools.cache
def why_no_gpu():
    try:
        return "no CUDA card" if ctypes.CDLL("libcuda.so.1").cuInit(0) else None
    except OSError:
        return "no NVIDIA driver"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(reason)
