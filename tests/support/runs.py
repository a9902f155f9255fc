"""What the tests of the training command share: one tiny run, and ways to start it and read it."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

from xtrain.train import main as train_main

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "tests/fixtures/text.txt").read_text("utf-8")
CONFIG = """
[data]
path = "text.txt"
tokenizer = "char"

[model]
layers = 1
heads = 2
width = 16
context = 16
dropout = 0.1

[optim]
lr = 1e-2
warmup = 2
decay_steps = 20

[train]
steps = 20
batch = 4
log_every = 1
eval_every = 5
sample_tokens = 0

[compute]
device = "{device}"
precision = "fp32"
"""
FOREVER = "train.steps=1e8"
NO_PLOT = "import xtrain.run.report; xtrain.run.report.plot = lambda path: None"
PATIENCE = 120  # seconds, which is enough to compile every kernel on a busy machine
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs what only Unix has")


def furnish(tmp_path, monkeypatch, device):
    """Work in an empty folder with tiny.toml and text.txt, on a path that a shell would trip on."""
    (place := tmp_path / "my work [1]").mkdir()
    monkeypatch.chdir(place)
    Path("text.txt").write_text(TEXT, "utf-8")
    Path("tiny.toml").write_text(CONFIG.format(device=device))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{ROOT / 'kernels'}", prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
    return device


@contextlib.contextmanager
def started(*arguments, before="", launcher=(), **options):
    """The real command in a process of its own, after the Python code `before`."""
    code = f"{before}\nimport runpy; runpy.run_module('xtrain.train', run_name='__main__')"
    program = ["-c", code] if before else ["-m", "xtrain.train"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*launcher, sys.executable, *program, *arguments], **pipes | options, encoding="utf-8"
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()


def finished(process):
    out, err = process.communicate(timeout=PATIENCE)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def command(*arguments, **options):
    with started(*arguments, **options) as process:
        return finished(process)


def succeeds(*arguments, **options):
    result = command(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def one_message(result):
    assert result.returncode == 1, result
    assert result.stderr.startswith("xtrain: ") and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def refusal(*arguments, main=train_main):
    """What the command says as it fails, without the cost of a process."""
    with pytest.raises(SystemExit) as stopped:
        main(list(arguments))
    assert str(stopped.value.code).startswith("xtrain: ")
    return stopped.value.code


def words_of(command):
    """Those of a command that xtrain suggests, which is quoted for this system's shell."""
    return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def logged(run):
    path = Path(run, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def lines(run):
    """The metrics, which must be strict JSON, without the timings."""
    texts = Path(run, "metrics.jsonl").read_text("utf-8").splitlines()
    found = [json.loads(text, parse_constant=pytest.fail) for text in texts]
    assert all(line.pop("tokens_per_s") > 0 and line.pop("seconds") >= 0 for line in found)
    for line in found:
        line.pop("mfu", None)
    return found


def bits(run, name="checkpoint.safetensors"):
    return {key: x.tobytes() for key, x in load_file(Path(run, name)).items()}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def manual_blocks(page):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(r"^```(\w+)[^\n]*\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
