import pytest


@pytest.fixture(autouse=True)
def work(tmp_path_factory, monkeypatch):
    """Where a test's checks keep their answers, away from those of whoever runs the tests."""
    monkeypatch.setenv("XTRAIN_WORK", str(folder := tmp_path_factory.mktemp("work")))
    return folder


@pytest.fixture(autouse=True)
def no_compiler(request, monkeypatch):
    """Compiling every answer takes long, so only a test that uses `compiler` does."""
    if "compiler" not in request.fixturenames:
        monkeypatch.setattr("lessons.compiling.has_compiler", lambda: False)


@pytest.fixture
def compiler():
    from lessons import compiling

    if not compiling.has_compiler():
        pytest.skip("needs the CUDA compiler")
