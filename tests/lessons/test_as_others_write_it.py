"""The lines of PyTorch and CUDA C++ with which the lessons end."""

import re
import runpy

import pytest

pytest.importorskip("nbclient", reason="needs the lessons extra")

from lessons._notebooks import SOURCES

pytestmark = pytest.mark.slow


def listing(lesson, language):
    ending = SOURCES[lesson].read_text(encoding="utf-8").partition("## As others write it")[2]
    return re.search(rf"```{language}\n(.*?)```", ending, re.DOTALL)[1]


@pytest.mark.parametrize("lesson", ["t03", "t07", "t23", "t27", "t24", "t08", "t25", "t22", "t26"])
def test_pytorch_runs(lesson, tmp_path, monkeypatch):
    one_rank = dict(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    for name, value in one_rank.items():
        monkeypatch.setenv(name, value)
    (path := tmp_path / "listing.py").write_text(listing(lesson, "python"), encoding="utf-8")
    assert "torch" in runpy.run_path(str(path))


@pytest.mark.parametrize("lesson", ["t03", "t21"])
def test_cuda_compiles(compiler, lesson):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(listing(lesson, "cuda").encode(), b"lesson.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 0, []) == (nvrtc.nvrtcResult.NVRTC_SUCCESS,)
