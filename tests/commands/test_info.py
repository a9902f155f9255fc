"""`xtrain info --check`, with kernels that work and kernels that were broken on purpose."""

import os

import numpy as np
import pytest

from tests.support.runs import refusal
from xtrain import backend, info
from xtrain.backend import cpu
from xtrain.backend.settings import package
from xtrain.diagnostics import self_test

NUMPY = "compute.device=cpu", "compute.cpu=numpy"


@pytest.fixture
def small(monkeypatch):
    for name, size in dict(BATCH=4, CONTEXT=16, WIDTH=32, TIMED_SECONDS=1e-3).items():
        monkeypatch.setattr(self_test, name, size)


@pytest.fixture
def check(capsys):
    def check(*keys):
        """The exit status, and the report."""
        try:
            info.main(["--check", *keys])
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return check


def passed(report):
    return [line[:22].strip() for line in report.splitlines() if line[22:].startswith("ok ")]


def spoil(monkeypatch, module):
    """Give the results of the fused kernels an error of 1%."""
    right = module.rowwise

    def wrong(formula, rows, args, outs, sums):
        right(formula, rows, args, outs, sums)
        backend.sync()
        for out in outs:
            out *= 1.01

    monkeypatch.setattr(module, "rowwise", wrong)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_each_path_passes_and_is_timed(precision, small, check):
    status, report = check(*NUMPY, f"compute.precision={precision}")
    assert (status, passed(report)) == (0, ["NumPy, the reference", "fusion", precision]), report
    assert float(report.splitlines()[-3].split()[-1].replace(",", "")) > 0
    assert os.environ["XTRAIN_CACHE"] not in report


def test_a_wrong_kernel_is_reported_with_a_key_that_avoids_it(small, check, monkeypatch):
    spoil(monkeypatch, cpu)
    status, report = check(*NUMPY)
    assert (status, passed(report)) == (1, ["NumPy, the reference"])
    assert "has an error of" in report and "add compute.fused=false" in report
    assert check(*NUMPY, "compute.fused=false")[0] == 0


def test_a_kernel_that_raises_is_reported_without_anyones_name(small, check, monkeypatch):
    def raising(*args, **options):
        raise OSError(
            r"cannot open /home/zoe/my work/a.so or 'C:\\Users\\zoe b\\b.dll': "
            "no and/or in /srv/zoe"
        )

    monkeypatch.setattr(cpu, "rowwise", raising)
    monkeypatch.setattr(os.path, "expanduser", lambda path: "/srv/zoe")
    status, report = check(*NUMPY)
    assert status == 1 and "zoe" not in report
    assert "a.so or '.../b.dll': no and/or in ~" in report


def test_a_nan_is_no_small_error():
    assert self_test._error(np.array([1, np.nan]), np.ones(2)) > 1


def test_only_compute_keys_are_taken():
    assert "expected compute.key" in refusal("--check", "model.width=8", main=info.main)
    assert "needs a GPU" in refusal("--check", *NUMPY, "compute.graph=true", main=info.main)


@pytest.mark.slow
def test_the_compiled_kernels_pass_unless_broken(check, monkeypatch):
    pytest.importorskip("numba")
    keys = "compute.device=cpu", "compute.cpu=numba"
    status, report = check(*keys)
    assert status == 0 and "compiled kernels" in passed(report), report
    spoil(monkeypatch, package("compiled"))
    assert "add compute.cpu=numpy" in check(*keys)[1]


@pytest.mark.slow
@pytest.mark.gpu
def test_a_gpu_passes_unless_its_flash_attention_is_broken(check, monkeypatch):
    status, report = check("compute.device=cuda")
    assert status == 0 and {"cuBLAS", "flash attention", "CUDA graphs"} < {*passed(report)}, report
    flash = package("cuda.flash")
    right = flash.backward

    def wrong(grad, saved, dq, dk, dv):
        right(grad, saved, dq, dk, dv)
        backend.elementwise(lambda x: x * 1.2, dv, out=dv)

    monkeypatch.setattr(flash, "backward", wrong)
    assert "add compute.attention=batched" in check("compute.device=cuda")[1]
