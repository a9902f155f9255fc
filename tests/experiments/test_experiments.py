"""The course's experiments at smoke size: on the CPU, on the emulated GPU, and on a real one.

Each lesson's notebook runs its experiment on the CPU, so here those runs are marked slow.
"""

import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import experiments
from experiments import __main__ as command
from experiments import lab
from tests.support.runs import ROOT
from xtrain import XtrainError, backend, hub
from xtrain.backend import hardware
from xtrain.config import ComputeConfig
from xtrain.diagnostics import profiler


def pretend(monkeypatch, gpu):
    monkeypatch.setattr(hardware, "find_gpu", lambda: (gpu, "" if gpu else "there is none"))


@pytest.fixture
def laptop(monkeypatch):
    pretend(monkeypatch, None)


def run_and_show(name):
    before = backend.current()
    results = experiments.run(name, "smoke")
    assert backend.current() == before
    assert (results["name"], results["size"], results["recorded"]) == (name, "smoke", False)
    assert set(results["compute"]) == set(ComputeConfig.__struct_fields__)
    origin = f"Measured on {results['machine']}, at smoke size"
    assert origin in experiments.summary(results)
    figure = experiments.plot(results)
    assert origin in figure.get_supxlabel()
    assert any(axes.has_data() for axes in figure.axes)
    return results


def run_command(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["experiments", *map(str, args)])
    command.main()


def test_every_phase_has_one():
    assert (*(f"t{n:02}" for n in range(1, 17)), "speed_ladder") == experiments.NAMES


@pytest.mark.slow
@pytest.mark.parametrize("name", experiments.NAMES)
def test_on_the_cpu(laptop, name):
    results = run_and_show(name)
    assert results["compute"]["device"] == "cpu"
    if name in ("t01", "t03", "t07", "t11", "t12", "t13", "t14", "t15", "speed_ladder"):
        assert results["left_out"]


@pytest.mark.slow
@pytest.mark.parametrize("cuda", ["emulated"], indirect=True)
@pytest.mark.parametrize("name", experiments.NAMES)
def test_on_the_emulated_gpu(cuda, monkeypatch, name):
    monkeypatch.setattr(profiler, "ceilings", lambda: (1e6, 1e8))  # too large to interpret
    monkeypatch.setattr(lab, "ROUNDS", 1)
    assert run_and_show(name)["compute"]["device"] == "cuda"


@pytest.mark.slow
@pytest.mark.parametrize("cuda", ["emulated"], indirect=True)
@pytest.mark.parametrize("name", ["t03", "t12", "t14", "speed_ladder"])
def test_an_older_gpu_says_what_it_left_out(cuda, monkeypatch, name):
    pretend(monkeypatch, hardware.GPU("Older GPU", (7, 5), (13, 0), 1))
    monkeypatch.setattr(lab, "ROUNDS", 1)
    assert "bf16" in run_and_show(name)["left_out"][0]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", experiments.NAMES)
def test_on_a_gpu(name):
    assert run_and_show(name)["machine"] == hardware.find_gpu()[0].name


@pytest.mark.parametrize("file", sorted(experiments.RESULTS.glob("*.json")), ids=lambda f: f.stem)
def test_recorded_results_are_full_size_and_say_that_they_are_recorded(file):
    results = experiments.recorded(file.stem)
    assert results["size"] == "full"
    assert f"Recorded on {results['machine']}" in experiments.plot(results).get_supxlabel()
    assert f"Recorded on {results['machine']}" in experiments.summary(results)


def test_a_wrong_kernel_is_caught_before_anything_is_timed(laptop, monkeypatch):
    from experiments import t01_first_kernel

    def first_element_only(a, b, out):
        out[0] = a[0] + b[0]

    monkeypatch.setattr(t01_first_kernel, "add", first_element_only)
    monkeypatch.setattr(lab, "seconds", lambda work: pytest.fail("timed"))
    with pytest.raises(XtrainError, match="first kernel is wrong"):
        experiments.run("t01", "smoke")


def test_a_variant_that_trains_differently_is_caught(laptop):
    def one_percent_off(a, b, c):
        c[...] = 1.01 * np.matmul(a, b)

    compute = lab.nearest(experiments.module_of("t07").COMPUTE)
    with pytest.raises(XtrainError, match="off, beside right: the .* is wrong"):
        lab.compare({"right": compute, "off": compute | {"gemm": one_percent_off}}, lab.TINY, 2)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_pytorch_follows_the_ladders_curve(laptop, monkeypatch):
    monkeypatch.setitem(experiments.module_of("speed_ladder").SIZES["smoke"], "peers", ["eager"])
    (peer,) = run_and_show("speed_ladder")["peers"]
    assert peer["gap"] < 1e-4


def test_the_size_comes_from_the_environment_and_bad_choices_are_named(laptop, monkeypatch):
    monkeypatch.setenv("XTRAIN_SIZE", "smoke")
    assert experiments.run("t02_tensors")["size"] == "smoke"
    for args, message in [(["t99"], "t99"), (["t02", "huge"], "huge"), (["t02", "full"], "GPU")]:
        with pytest.raises(XtrainError, match=message):
            experiments.run(*args)


def test_one_failure_sets_the_status_and_stops_nothing(monkeypatch, tmp_path, capfd):
    options = "--size", "smoke", "--out", tmp_path, "--model", tmp_path / "absent"
    monkeypatch.setenv("XTRAIN_MODEL", "")  # so that the command's own setting is undone
    with pytest.raises(SystemExit, match="failed: t09$"):
        run_command(monkeypatch, "t09", "t02", *options)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["t02.json", "t02.png"]
    errors = capfd.readouterr().err
    assert "t09 failed: there is no folder" in errors and "Traceback" not in errors


def crash_in_t01(name, size, folder, replot):
    if name == "t01":
        os._exit(1)
    (folder / name).touch()


def test_a_crash_stops_nothing_either(monkeypatch, tmp_path):
    monkeypatch.setattr(experiments, "write_results", crash_in_t01)
    assert command.run_all(["t02", "t01", "t03"], "smoke", tmp_path, False) == ["t01"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["t02", "t03"]


def test_without_the_hub_t09_says_that_its_weights_are_random(laptop, monkeypatch):
    def unreachable(name):
        raise XtrainError("no network")

    t09 = experiments.module_of("t09")
    monkeypatch.delenv("XTRAIN_MODEL", raising=False)
    monkeypatch.setattr(hub, "download", unreachable)
    monkeypatch.setitem(t09.SHAPES, "owner/model", t09.SHAPES[""] | {"vocab_size": 300})
    monkeypatch.setitem(t09.SIZES["smoke"], "source", "owner/model")
    text = experiments.summary(run_and_show("t09"))
    assert "random weights in the shape of owner/model" in text
    assert "owner/model could not be fetched" in text


@pytest.mark.slow
@pytest.mark.skipif(not experiments.module_of("t08").find_mpiexec(), reason="needs the mpi extra")
def test_t08_with_two_real_processes(monkeypatch):
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setitem(experiments.module_of("t08").SIZES["smoke"], "mpi", True)
    _, two, alone = run_and_show("t08")["runs"]
    assert two["label"] == "two ranks" and two["gap"] < 1e-5 < alone["gap"]


def test_a_script_runs_alone_and_its_json_is_enough_to_draw_again(monkeypatch, tmp_path):
    script = [sys.executable, "-m", "experiments.t02_tensors", "--size=smoke", f"--out={tmp_path}"]
    subprocess.run(script, cwd=ROOT, check=True, capture_output=True)
    picture = (tmp_path / "t02.png").read_bytes()
    (tmp_path / "t02.png").unlink()
    run_command(monkeypatch, "--replot", "--out", tmp_path)
    assert (tmp_path / "t02.png").read_bytes() == picture

    monkeypatch.setattr(experiments, "RESULTS", tmp_path)
    stored = json.loads((tmp_path / "t02.json").read_text())
    assert experiments.recorded("t02") == stored | {"recorded": True}
    assert "Recorded on" in experiments.plot(experiments.recorded("t02")).get_supxlabel()
    with pytest.raises(XtrainError, match="t03.json"):
        experiments.recorded("t03")
