"""Several processes, started by a real mpiexec: MPICH's or Open MPI's."""

import contextlib
import importlib.util
import os
import re
import signal
import sys
import time
import types
from pathlib import Path

import psutil
import pytest

from experiments.benchmarks import parallel as bench_parallel
from tests.support import runs
from tests.support.runs import (
    FOREVER,
    NO_PLOT,
    bits,
    command,
    lines,
    logged,
    refusal,
    started,
    succeeds,
)
from xtrain import checkpoint, load_config, parallel
from xtrain.train import train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_plot")


def assert_follows(run, reference):
    for got, expected in zip(lines(run), lines(reference), strict=True):
        assert got.pop("expert_load", None) == expected.pop("expert_load", None)
        assert got == pytest.approx(expected, abs=1e-4)


def pid_of_rank(launcher, rank):
    for child in psutil.Process(launcher.pid).children(recursive=True):
        found = child.environ()
        if found.get("OMPI_COMM_WORLD_RANK", found.get("PMI_RANK")) == str(rank):
            return child.pid
    raise AssertionError(f"no rank {rank}")


def test_two_ranks_follow_one(on_each, ranks):
    """On a machine with one GPU, the two share it."""
    longer = "train.steps=50", "optim.decay_steps=50", "optim.lr=3e-3"
    train("tiny.toml", "run.dir=one", *longer)
    out = succeeds("tiny.toml", *longer, "train.sample_tokens=5", **ranks(2, before=""))
    (run,) = Path("runs").iterdir()
    assert len(lines(run)) == 50 and (run / "loss.png").exists()
    assert_follows(run, "one")
    for once in ("ranks    2, all-reduce by", "step 50:", "--- sample", "mpiexec -n 2"):
        assert out.count(once) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="looks at the launcher through /proc")
@pytest.mark.parametrize("count", [1, 2])
def test_a_terminal_gets_one_bar(count, on_cpu, ranks):
    screen, terminal = os.openpty()
    importlib.import_module("termios").tcsetwinsize(terminal, (24, 100))
    succeeds("tiny.toml", stderr=terminal, **ranks(2) if count == 2 else {"before": NO_PLOT})
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:  # EIO is its end
        while chunk := file.read(4096):
            shown += chunk
    assert b"20/20" in shown and len(re.findall(rb"tokens/s *\r+\n", shown)) == 1  # as a bar closes


def test_a_batch_that_does_not_divide_continues_under_other_counts(on_cpu, ranks):
    """Five rows over two ranks and three, with padded examples, micro-batches, Muon and experts."""
    words = runs.TEXT.split()
    pairs = zip(words[:40], words[1:], strict=False)
    Path("pairs.jsonl").write_text(
        "".join(f'{{"prompt":"{a}","completion":"{b}"}}\n' for a, b in pairs)
    )
    keys = ["data.path=pairs.jsonl", "train.batch=5", "optim.name=muon", "model.experts=3"]
    keys += ["train.eval_tokens=32"]  # two rows, so that the third rank has none
    train("tiny.toml", "run.dir=one", *keys)
    succeeds("tiny.toml", "run.dir=many", "train.steps=5", "train.accumulate=2", *keys, **ranks(2))
    train("many", "train.steps=10")
    succeeds("many", "train.steps=20", **ranks(3))
    assert_follows("many", "one")


def test_a_rank_that_is_short_of_memory_takes_more_micro_batches_alone(on_cpu, ranks):
    short = f"""{NO_PLOT}
import pathlib, xtrain.trainer as t
from xtrain.backend import cpu
from xtrain import parallel
rank, step = parallel.world().rank, t.Trainer.step
if rank == 1:
    cpu.free_memory = lambda: 4 << 20
t.Trainer.step = lambda s: (step(s), pathlib.Path(str(rank)).write_text(str(s.memory.accumulate)))
"""
    keys = "train.batch=64", "model.context=64", "train.steps=5"
    train("tiny.toml", "run.dir=one", *keys)
    succeeds("tiny.toml", "run.dir=many", *keys, **ranks(2, short))
    assert int(Path("1").read_text()) > int(Path("0").read_text()) == 1
    assert_follows("many", "one")


def test_ranks_end_with_equal_weights_and_prepare_data_once(on_cpu, ranks, monkeypatch):
    monkeypatch.setenv("XTRAIN_CACHE", os.path.abspath("cache"))
    spy = f"""{NO_PLOT}
import atexit, zlib, xtrain.data.shards as shards, xtrain.trainer as t
def note(name, text):
    with open(name, "a") as file: print(text, file=file)
write, evaluate = shards.write_manifest, t.Trainer.evaluate
shards.write_manifest = lambda *args: (note("prepared", 1), write(*args))
t.Trainer.evaluate = lambda s: (note("weights", zlib.crc32(s.optimizer.weights)), evaluate(s))[1]
"""
    succeeds("tiny.toml", "train.eval_every=0", **ranks(2, spy))
    first, second = Path("weights").read_text().split()
    assert first == second and Path("prepared").read_text() == "1\n"


@pytest.mark.parametrize(
    "keys, message",
    [
        (["train.batch=1"], "train.batch = 1: expected at least one sequence for each of the 2"),
        (["run.dir=text.txt"], "text.txt is not a folder"),  # which only rank 0 looks at
        (["optim.lr=1e30"], "diverged at step 2"),
    ],
)
def test_a_refusal_is_said_once(keys, message, on_cpu, ranks):
    result = command("tiny.toml", *keys, **ranks(2))
    assert result.returncode and "Traceback" not in result.stderr
    assert result.stderr.count("xtrain: ") == result.stderr.count(message) == 1


def test_one_ranks_loss_stops_them_all(on_cpu, ranks):
    """The loss alone overflows, on rank 1 alone, and its gradients stay finite."""
    overflow = """
from xtrain import ops
from xtrain import parallel
real, calls = ops.cross_entropy, []
def cross_entropy(*args, **options):
    calls.append(1)
    now = (parallel.world().rank, len(calls)) == (1, 3)
    return real(*args, **options) + (float("inf") if now else 0)
ops.cross_entropy = cross_entropy
"""
    result = command("tiny.toml", "train.log_every=0", **ranks(2, overflow))
    assert result.returncode and result.stderr.count("xtrain: training diverged at step 3") == 1


def test_a_rank_that_fails_alone_ends_the_others(on_cpu, ranks):
    failure = """
from xtrain import trainer
step = trainer.Trainer.step
trainer.Trainer.step = lambda self: 1 / 0 if (self.world.rank, self.steps) == (1, 7) else step(self)
"""
    result = command("tiny.toml", "run.dir=run", "train.save_every=5", **ranks(2, failure))
    assert result.returncode and "xtrain: rank 1" in result.stderr
    assert "ZeroDivisionError" in result.stderr
    assert checkpoint.load(Path("run/checkpoint.safetensors")).step == 5


@pytest.mark.parametrize(
    "hook",
    [
        "schedule=lambda step: 0.01 if (rank, step) != (1, 3) else 1 / 0",
        "callback=lambda t: t.evaluate() if (rank, t.steps) != (1, 3) else 1 / 0",
    ],
)
def test_a_hook_that_raises_on_one_rank_saves_and_stops_all(hook, on_cpu, ranks):
    program = f"""
from xtrain import parallel, train
rank = parallel.world().rank
train.train("tiny.toml", "run.dir=run", {hook})
"""
    result = command(**ranks(2, program))
    assert result.returncode and "rank 1 raised ZeroDivisionError" in result.stderr
    assert checkpoint.load(Path("run/checkpoint.safetensors")).step == 3


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_signal_to_one_rank_stops_all(name, on_each, ranks):
    saving = f"train.save_every={1 if name == 'SIGKILL' else 0}"
    with started("tiny.toml", "run.dir=run", FOREVER, saving, **ranks(2)) as process:
        runs.wait_until(lambda: logged("run") >= 3, process)
        everyone = psutil.Process(process.pid).children(recursive=True)
        os.kill(pid_of_rank(process, 1), getattr(signal, name))
        began, result = time.monotonic(), runs.finished(process)
        assert not psutil.wait_procs(everyone, timeout=10)[1] and time.monotonic() - began < 20
    step = checkpoint.load(Path("run/checkpoint.safetensors")).step
    assert (f"Stopped and saved at step {step:,}." in result.stdout) == (name == "SIGTERM")
    assert (result.returncode == 0) == (name == "SIGTERM")
    assert train("run", f"train.steps={step + 1}").steps == step + 1


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launcher_without_the_extra_is_an_error(variable, on_cpu, monkeypatch):
    monkeypatch.setattr(parallel, "world", parallel.world.__wrapped__)
    monkeypatch.setenv(variable, "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert 'pip install ".[mpi]"' in refusal("tiny.toml")
    alone = types.SimpleNamespace(COMM_WORLD=types.SimpleNamespace(size=1))
    monkeypatch.setitem(sys.modules, "mpi4py", types.SimpleNamespace(MPI=alone))
    assert "2 processes were started, but MPI joined 1" in refusal("tiny.toml")
    assert not Path("runs").exists()


def test_torchrun_is_refused_with_the_line_that_works(on_cpu, monkeypatch):
    """These are the variables that it gives its second process."""
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    message = runs.one_message(command("tiny.toml", "train.steps=1"))
    assert f"mpiexec -n 2 {sys.executable} -m xtrain.train tiny.toml train.steps=1" in message
    assert not Path("runs").exists()
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert parallel.world.__wrapped__().size == 1


def test_one_process_imports_neither_library(on_cpu, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")  # as in a batch script that does not use srun
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    modules = succeeds("tiny.toml", before=f"{NO_PLOT}\n{listing}").split()
    assert "xtrain.parallel" in modules
    assert not {"mpi4py", "nccl", "torch", "numba", "cuda.bindings"} & set(modules)


def test_nccl_needs_a_gpu(on_cpu):
    assert "needs a GPU for each process" in refusal("tiny.toml", "compute.all_reduce=nccl")


def test_one_all_reduce_of_the_whole_buffer_is_captured(on_cpu, cuda, monkeypatch):
    """With a stand-in for the library, which a machine without a GPU cannot start."""
    from xtrain.backend.cuda import driver

    calls = []
    nccl = types.SimpleNamespace(
        DataType=types.SimpleNamespace(Float32=7),
        RedOp=types.SimpleNamespace(Sum=0),
        all_reduce=lambda *args: calls.append((*args, driver.capturing)),
    )
    monkeypatch.setitem(vars(parallel.world()), "nccl", (nccl, "comm"))
    keys = ["compute.device=cuda", "compute.graph=true", "compute.all_reduce=nccl"]
    trainer = Trainer(load_config("tiny.toml", [*keys, "model.context=4", "train.accumulate=2"]))
    for _ in range(3):
        trainer.step()
    grads = trainer.optimizer.grads
    size = grads.size + len(trainer.optimizer.parameters)  # a flag for each that was reached
    expected = grads.ptr, grads.ptr, size, 7, 0, "comm", driver.stream()
    assert calls[::2] == [(*expected, False), (*expected, True)]
    of_the_loss = 1, 7, 0, "comm", driver.stream()
    assert [call[2:] for call in calls[1::2]] == [(*of_the_loss, False), (*of_the_loss, True)]
    assert trainer.metrics()["grad_norm"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nccl_with_one_rank_changes_no_bit(precision, on_cpu):
    pytest.importorskip("nccl.bindings")
    keys = "compute.device=cuda", "compute.graph=true", f"compute.precision={precision}"
    train("tiny.toml", "run.dir=plain", *keys)
    trainer = train("tiny.toml", "run.dir=nccl", "compute.all_reduce=nccl", *keys)
    assert trainer.all_reduce == "nccl" and trainer.replay.captured
    assert bits("nccl") == bits("plain") and lines("nccl") == lines("plain")


def test_the_estimate_of_scaling():
    """By hand: 8 GPUs each send 14 eighths of 1 GB at 20 GB/s, in 14 messages of 5 µs."""
    rows = bench_parallel.estimate(0.1, 1e9, 1000, sharded_seconds=0.101, update=0.008)
    (row,) = (row for row in rows if row["link"] == "PCIe")
    assert row["sharded_tokens_per_s"] == pytest.approx(8000 / (0.101 - 0.007 + 0.08757))
    assert row["all_reduce_ms"] == pytest.approx(87.57)
    assert row["tokens_per_s"] == pytest.approx(8000 / 0.18757)
    assert row["efficiency"] == pytest.approx(100 / 187.57)
