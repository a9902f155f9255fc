import pytest

from tests.emulator import cublas

from .arena import Arena, checked


@pytest.fixture
def fake(monkeypatch):
    return cublas.install(monkeypatch)


@pytest.fixture
def host(fake):
    return Arena()


@pytest.fixture
def gpu():
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(0))))
    checked(driver.cuCtxSetCurrent(context))
    arena = Arena(driver)
    yield arena
    checked(driver.cuMemFree(arena.base))


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def arena(request):
    """A test that takes this runs twice: on the fake, and on the GPU."""
    return request.getfixturevalue(request.param)
