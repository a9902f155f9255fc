import pytest

import xtrain


@pytest.fixture
def device(monkeypatch):
    """The compiled backend, with its kernels taking even the smallest arrays."""
    pytest.importorskip("numba")
    from xtrain.backend.compiled import limits

    monkeypatch.setenv("XTRAIN_CPU", "numba")
    monkeypatch.setattr(limits, "ELEMENTS", 1)
    monkeypatch.setattr(limits, "MATMUL", 1)
    with xtrain.use(device="cpu", precision="fp32"):
        yield "cpu"


@pytest.fixture
def real_device(device):
    return device
