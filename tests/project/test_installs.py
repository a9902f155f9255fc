"""What xtrain makes of the packages that people have. The slow tests build such environments."""

import ctypes
import os
import shutil
import subprocess
import sys
import types
import venv

import pytest

from tests.support.runs import ROOT
from xtrain import backend, info
from xtrain.backend import hardware
from xtrain.errors import XtrainError

SOME_GPU = hardware.GPU("Some GPU", (8, 0), (13, 0), 1)


@pytest.fixture
def pretend_gpu(monkeypatch):
    pytest.importorskip("numba_cuda")
    monkeypatch.setattr(hardware, "find_gpu", lambda: (SOME_GPU, ""))


def test_info_compiles_a_kernel_before_it_says_yes(pretend_gpu, monkeypatch, capsys):
    info.main([])
    assert "device = cuda        yes" in capsys.readouterr().out
    monkeypatch.setattr("xtrain_kernels.compiler.to_ptx", lambda *arguments: ".version 99.0")
    info.main([])
    out = capsys.readouterr().out
    assert "Unsupported .version 99.0" in out
    assert [line.split() for line in out.splitlines() if "yes" in line] == [
        ["device", "=", "cpu", "yes"]
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="the libraries have Linux's names")
@pytest.mark.parametrize(
    "libraries, reason",
    [
        (["libcudnn.so.9", "libcudart.so.12"], None),
        (["libcudnn.so.9", "libcudart.so.12", "libcudart.so.13"], "both libcudart.so.12 and"),
        (["libcudnn.so.9", "libcudart.so.13"], "for CUDA 12, and needs the extra cudnn-cu13"),
        (["libcudart.so.12"], "does not load .no libcudnn"),
    ],
)
def test_auto_passes_over_a_cudnn_that_would_fail(libraries, reason, pretend_gpu, monkeypatch):
    def load(name):
        if name not in libraries:
            raise OSError(f"no {name}")
        return types.SimpleNamespace(cudnnGetCudartVersion=lambda: 12090)

    frontend = types.SimpleNamespace(backend_version=lambda: 91900, __spec__=sys.__spec__)
    monkeypatch.setitem(sys.modules, "cudnn", frontend)
    monkeypatch.setattr(hardware, "ctypes", types.SimpleNamespace(**vars(ctypes) | {"CDLL": load}))
    monkeypatch.setattr(hardware, "cudnn_problem", hardware.cudnn_problem.__wrapped__)
    auto, named = backend.choose(), backend.choose(attention="cudnn")
    if not reason:
        assert (
            backend.attention_for(auto, 72, False)
            == backend.attention_for(named, 72, False)
            == "cudnn"
        )
        return
    with pytest.warns(UserWarning, match=f"using batched attention: cuDNN .*{reason}"):
        assert backend.attention_for(auto, 72, False) == "batched"
    with pytest.raises(XtrainError, match=reason):
        backend.attention_for(named, 72, False)


@pytest.mark.parametrize(
    "capability, call, expected",
    [
        ((10, 0), dict(), "cudnn"),
        ((10, 0), dict(dropout=True), "flash"),
        ((10, 0), dict(suits_cudnn=False), "flash"),
        ((10, 0), dict(head_size=192, value_size=128), "flash"),
        ((9, 0), dict(), "flash"),
        ((8, 0), dict(head_size=256), "flash"),
        ((12, 0), dict(), "flash"),
        ((12, 0), dict(head_size=192), "flash"),
        ((12, 0), dict(head_size=256), "batched"),
        ((12, 0), dict(head_size=72, dropout=True), "batched"),
    ],
    ids=str,
)
def test_the_attention_that_auto_takes_on_each_gpu(
    capability, call, expected, pretend_gpu, monkeypatch
):
    monkeypatch.setitem(sys.modules, "cudnn", types.SimpleNamespace(__spec__=sys.__spec__))
    monkeypatch.setattr(hardware, "cudnn_problem", lambda: None)
    monkeypatch.setattr(
        hardware, "find_gpu", lambda: (SOME_GPU._replace(capability=capability), "")
    )
    call = dict(head_size=128, dropout=False) | call
    assert backend.attention_for(backend.choose(), **call) == expected


def test_a_cudnn_whose_results_would_not_repeat_is_passed_over(pretend_gpu, monkeypatch):
    frontend = types.SimpleNamespace(backend_version=lambda: 91700, __spec__=sys.__spec__)
    monkeypatch.setitem(sys.modules, "cudnn", frontend)
    monkeypatch.setattr(hardware, "cudnn_problem", hardware.cudnn_problem.__wrapped__)
    monkeypatch.setattr(hardware, "find_gpu", lambda: (SOME_GPU._replace(capability=(10, 0)), ""))
    with pytest.warns(UserWarning, match="using flash attention: cuDNN .* 9.18.1"):
        assert backend.attention_for(backend.choose(), 128, False) == "flash"


def test_a_python_that_is_too_new_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    monkeypatch.setattr(hardware, "sys", types.SimpleNamespace(version_info=(3, 15, 0)))
    monkeypatch.setattr(hardware, "ask_driver", lambda: (SOME_GPU, ""))
    gpu, reason = hardware.find_gpu.__wrapped__()  # without the cache, which other tests rely on
    assert gpu is None and "needs Python 3.11 to 3.14" in reason


# ---- Environments from the registry. Each takes minutes, and up to 5 GB while it lasts ----

# Of each PyTorch's pins, those of libraries that xtrain loads too.
TORCH_2_6 = [
    f"nvidia-{name}-cu12==12.4.127" for name in ("cuda-nvrtc", "cuda-runtime", "nvjitlink")
]
TORCH_2_6 += ["nvidia-cublas-cu12==12.4.5.8"]
TORCH_2_9 = ["nvidia-cuda-nvrtc-cu12==12.8.93", "nvidia-cuda-runtime-cu12==12.8.90"]
TORCH_2_9 += ["nvidia-nvjitlink-cu12==12.8.93", "nvidia-cublas-cu12==12.8.4.1"]
TORCH_2_13 = ["cuda-toolkit[cublas,cudart,nvjitlink,nvrtc]==13.0.3", "cuda-bindings==13.0.3"]
COLAB = ["cuda-bindings==12.9.7", "cuda-toolkit==12.8.1", *TORCH_2_9]

DRIVER = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetName(char *name, int size, int gpu) { strcpy(name, "Some GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int which, int gpu) { *value = 8 * (which == 75); return 0; }
"""
GROUPED = """
import ctypes, cuda.pathfinder
ctypes.CDLL(cuda.pathfinder.load_nvidia_dynamic_lib("cublas").abs_path).cublasGemmGroupedBatchedEx
"""


class Environment:
    """A virtual environment, and a driver that answers the questions of `probe` and no others."""

    def __init__(self, place, cuda):
        self.place = place
        (place / "driver.c").write_text(DRIVER)
        build = f"cc -shared -fPIC -DVERSION={cuda}000 driver.c -o libcuda.so.1"
        subprocess.run(build.split(), cwd=place, check=True)
        self.renew()

    def renew(self):
        venv.create(self.place / "venv", clear=True, with_pip=True, symlinks=True)

    def python(self, *arguments):
        names = os.environ | {"LD_LIBRARY_PATH": str(self.place), "PYTHONPATH": ""}
        done = subprocess.run(
            [self.place / "venv/bin/python", *arguments],
            cwd=self.place, env=names, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        )  # fmt: skip
        assert done.returncode == 0, done.stdout
        return done.stdout

    def install(self, *packages):
        self.python("-m", "pip", "install", "--quiet", "--no-compile", *packages)

    def info(self):
        print(said := self.python("-m", "xtrain.info"))
        return said

    def works(self):
        said = self.info()
        self.python("-c", GROUPED)
        return "kernels compile" in said and "device = cuda        yes" in said


@pytest.fixture
def environment(tmp_path):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the pretend driver needs Linux and a C compiler")

    def build(cuda, first, extras):
        made = Environment(tmp_path, cuda)
        made.install(*first)
        made.install(f"{ROOT}[{extras}]")
        return made

    yield build
    shutil.rmtree(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", [COLAB, TORCH_2_6], ids=["colab", "torch-2.6"])
def test_cu12_over_other_packages(first, environment):
    assert environment(12, first, "cu12").works()


@pytest.mark.slow
def test_cu12_after_torch_and_before_it(environment):
    made = environment(12, TORCH_2_9, "cu12")
    assert made.works()
    made.install(*TORCH_2_9)
    said = made.info()
    assert "nvJitLink 12.8" in said and "Unsupported .version" in said and "extra again" in said
    made.install(f"{ROOT}[cu12]")
    assert made.works()


@pytest.mark.slow
def test_cu13_over_other_packages(environment):
    assert environment(13, TORCH_2_13, "cu13").works()


@pytest.mark.slow
def test_the_remedy_for_cuda_13_packages_under_a_cuda_12_driver(environment):
    made = environment(12, TORCH_2_13, "cu12")
    said = made.info()
    assert "new virtual environment" in said and '".[cu12]"' in said
    made.renew()
    made.install(f"{ROOT}[cu12]")
    assert made.works()


@pytest.mark.slow
def test_cudnn_beside_another_toolkit(environment):
    made = environment(13, ["nvidia-cuda-runtime==13.*"], "cu12,cudnn-cu12")
    for name, library in ("cu13", "libcudart.so.13"), ("cuda_runtime", "libcudart.so.12"):
        (file,) = made.place.glob(f"venv/lib/*/site-packages/nvidia/{name}/lib/{library}")
        (made.place / library).symlink_to(file)  # where the loader looks, as a system's toolkit is
    assert made.works()
    said = made.python("-c", "from xtrain.backend import *; print(attention_for(choose(), 72, 0))")
    assert "using batched attention: cuDNN does not run where both" in said
    assert said.endswith("\nbatched\n")
