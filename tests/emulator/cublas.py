"""cuBLAS, cuBLASLt and the driver calls of xtrain.blas, on the CPU.

"Device pointers" are host addresses. The arithmetic is SciPy's column-major BLAS, so a mistake in
the row-major translation is as wrong here as on a GPU.
"""

from types import SimpleNamespace

from xtrain.blas import _handle, _native

from .cublas_driver import Driver
from .cublas_lt import CublasLt
from .cublas_routines import Cublas


def install(monkeypatch):
    """Swap the fakes in. The result has them as .cuda, .cublas and .lt, and a log, .calls."""
    calls = []  # (routine, arguments), in order
    driver = Driver(calls)
    fake = SimpleNamespace(
        cuda=driver, cublas=Cublas(calls, driver), lt=CublasLt(calls, driver), calls=calls
    )
    monkeypatch.setattr(_native, "lib", fake)
    monkeypatch.setattr(_handle, "_handles", {})
    return fake
