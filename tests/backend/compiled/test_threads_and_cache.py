"""Choosing the backend, its threads and its cache."""

import os
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.helpers import assert_same_bits
from tests.support.runs import ROOT
from xtrain import backend, info
from xtrain.backend import choices
from xtrain.backend.cpu import measuring
from xtrain.errors import XtrainError

pytest.importorskip("numba")
from xtrain.backend.compiled import native, pool


def test_auto_takes_numba_unless_told_otherwise(monkeypatch):
    assert backend.choose(device="cpu", cpu="numba").cpu == "numba"
    monkeypatch.delenv("XTRAIN_CPU")
    assert backend.choose(device="cpu").cpu == "numba"
    monkeypatch.setenv("XTRAIN_CPU", "fast")
    with pytest.raises(XtrainError, match="XTRAIN_CPU is 'fast'"):
        backend.choose(device="cpu")


def test_without_numba(monkeypatch, capsys):
    monkeypatch.delenv("XTRAIN_CPU")
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(choices, "numba_problem", choices.numba_problem.__wrapped__)
    assert backend.choose(device="cpu").cpu == "numpy"
    with pytest.raises(XtrainError, match=r'pip install "\.\[cpu\]"'):
        backend.choose(device="cpu", cpu="numba")
    info.main([])
    assert "times as fast" in capsys.readouterr().out


def test_auto_passes_over_a_numba_whose_llvmlite_is_too_old(monkeypatch):
    monkeypatch.delenv("XTRAIN_CPU")
    monkeypatch.setattr("numba.version_info", types.SimpleNamespace(short=(0, 61)))
    monkeypatch.setattr(choices, "numba_problem", choices.numba_problem.__wrapped__)
    assert backend.choose(device="cpu").cpu == "numpy"
    with pytest.raises(XtrainError, match="older than 0.62"):
        backend.choose(device="cpu", cpu="numba")


def test_small_arrays_compile_nothing(monkeypatch):
    monkeypatch.setattr(native, "address", None)
    x = np.ones((30, 30), np.float32)
    with backend.use(device="cpu", cpu="numba"):
        assert backend.elementwise(lambda x: x + 1, backend.matmul(x, x))[0, 0] == 31


@pytest.mark.parametrize(
    "asked, files, ranks, cores",
    [
        ("", {"cpu.max": "max 100000"}, 1, 8),
        ("", {"cpu.max": "350000 100000"}, 1, 3),
        ("", {"cpu.max": "50000 100000"}, 1, 1),
        ("", {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2, 2),
        ("", {}, 4, 2),
        ("5,1", {}, 4, 5),
        ("64", {}, 1, 12),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="affinity and quotas are Linux's")
def test_the_cores_that_may_be_used(asked, files, ranks, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(measuring, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    monkeypatch.setattr(measuring.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(measuring, "local_ranks", ranks)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert measuring.usable_cores() == cores


def test_the_bits_depend_on_neither_the_helpers_nor_the_callers(device, monkeypatch):
    x = np.random.default_rng(0).standard_normal((700, 130), np.float32)

    def work(_):
        return backend.matmul(x.T, x).tobytes(), backend.reduce("sum", x, (0,)).tobytes()

    alone = work(0)
    monkeypatch.setattr(pool, "usable_cores", lambda: 3)
    pool.pool.cache_clear()
    with ThreadPoolExecutor(2) as callers:
        assert set(callers.map(work, range(40))) == {alone}
    pool.pool.cache_clear()


def test_the_cache_survives_damage_and_being_read_only(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(native, "_compile", lambda source: compiled.append(source) or b"code")
    monkeypatch.setenv("XTRAIN_CACHE", str(tmp_path))
    assert native.machine_code("a") == native.machine_code("a") == b"code" and len(compiled) == 1
    [file] = tmp_path.rglob("*.kernel")
    for damaged in b"", file.read_bytes()[:-1]:
        file.write_bytes(damaged)
        assert native.machine_code("a") == b"code"
    monkeypatch.setenv("XTRAIN_CACHE", str(file))
    assert native.machine_code("a") == b"code" and len(compiled) == 4


def start(folder, cache, *keys, **environment):
    text = ROOT / "tests" / "fixtures" / "text.txt"
    new = f"shakespeare-cpu data.path={text} data.sha256= model.layers=1 model.dropout=0.1"
    pace = f"train.steps=60 train.save_every=10 train.sample_tokens=0 run.dir={folder}"
    words = [str(folder)] if folder.exists() else f"{new} {pace} compute.device=cpu".split()
    environment = os.environ | {"XTRAIN_CACHE": str(cache), "XTRAIN_CPU": "auto"} | environment
    command = [sys.executable, "-m", "xtrain.train", *words, *keys]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    return "compiling" in errors


@pytest.mark.slow
def test_cold_cached_and_killed_runs_give_the_same_bits(tmp_path):
    cache, names = tmp_path / "cache", ["cold", "rival", "cached", "killed"]
    assert any(list(map(finish, [start(tmp_path / name, cache) for name in names[:2]])))
    assert not finish(start(tmp_path / "cached", cache))
    with start(tmp_path / "killed", cache) as process:
        while not (tmp_path / "killed" / "checkpoint.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    finish(start(tmp_path / "killed", cache))
    first, *others = (load_file(tmp_path / name / "checkpoint.safetensors") for name in names)
    for other in others:
        assert_same_bits(first, other)
    for steps, kind in (62, "numpy"), (64, "numba"):
        finish(start(tmp_path / "cold", cache, f"train.steps={steps}", f"compute.cpu={kind}"))


@pytest.mark.slow
@pytest.mark.skipif("+avx2" not in native.FEATURES, reason="needs a processor with AVX2")
def test_the_kernels_without_avx512():
    command = [sys.executable, "-m", "pytest", "-q", "tests/backend/compiled/test_kernels.py"]
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
    subprocess.run(command, env=environment, cwd=ROOT, check=True)
