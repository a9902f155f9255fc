"""A run keeps its work, and goes on or says why not, whatever happens around it."""

import errno
import os
import re
import shutil
import socket
import sys
import tracemalloc
import types
import warnings
from pathlib import Path

import numpy as np
import pytest

from tests.support import runs
from tests.support.helpers import toy_config, toy_corpus
from tests.support.runs import TEXT, bits, contents, lines, refusal
from xtrain import backend, checkpoint, cli, compare, evaluate, files, nn, parallel, sample
from xtrain.data import cache
from xtrain.errors import XtrainError
from xtrain.generate import generate
from xtrain.pretrained import read_model
from xtrain.run import folder
from xtrain.train import main, train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_plot")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs flock and /dev/full")
LAST, BEST = Path("run", folder.LAST), Path("run", folder.BEST)


# ---- A loop of one's own ----


def test_sampling_and_scoring_give_each_module_its_mode_back(on_cpu):
    trainer = train("tiny.toml", "train.steps=1", "model.dropout=0.5")
    model, tokenizer = trainer.model, trainer.corpus.tokenizer

    def results():
        texts = [generate(model, tokenizer, "The", tokens=20, seed=1, cache=x) for x in (0, 1)]
        scores = evaluate.evaluate(model, tokenizer, "text.txt"), trainer.evaluate()
        return [*map("".join, texts), *scores]

    model.eval()
    expected = results()
    assert not any(module.training for module in model.modules())
    model.train().blocks[0].attention.eval()
    modes = [module.training for module in model.modules()]
    assert results() == expected
    next(unfinished := generate(model, tokenizer))
    assert unfinished and [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("start", [60, 2**24 + 60])
def test_a_trainers_later_step_names_the_one_that_diverged(start, device):
    trainer = Trainer(toy_config(device), corpus=toy_corpus(), model=lambda _: nn.Embedding(65, 65))
    trainer.steps = start
    trainer.step(), trainer.step()
    trainer.model.weight.assign(np.full((65, 65), np.nan))
    trainer.step()
    for look in (trainer.metrics, lambda: [trainer.step() for _ in range(2)]):
        with pytest.raises(XtrainError, match=f"diverged at step {start + 3}:"):
            look()


# ---- The run folder ----


@pytest.mark.parametrize("stored", [False, True])
def test_a_run_whose_checkpoint_is_gone_is_not_started_again(stored, on_cpu):
    if stored:
        shutil.copytree(runs.ROOT / "tests/fixtures/run-format-1", "run")
    else:
        train("tiny.toml", "run.dir=run", "train.steps=5")
    LAST.unlink()
    before = contents("run") | {Path("run/.lock"): b""}
    for more in ([], ["train.steps=1000"]):
        assert "checkpoint.safetensors is gone" in refusal("run", "data.path=text.txt", *more)
    assert contents("run") == before
    train("run/config.toml", "run.dir=new", f"model.init={BEST}", "train.steps=1")


@pytest.mark.parametrize("lost", [r"\[train\](\n.+)*", r"\[optim\](?s:.*)", r"\nbatch = 4"])
def test_what_a_config_has_lost_comes_from_the_checkpoint(lost, on_cpu):
    train("tiny.toml", "run.dir=whole", "train.steps=4")
    train("tiny.toml", "run.dir=run", "train.steps=2")
    file = Path("run/config.toml")
    whole = file.read_text("utf-8")
    file.write_text(re.sub(lost, "", whole), "utf-8")
    train("run", "train.steps=4")
    assert runs.bits("run") == runs.bits("whole")
    assert file.read_text("utf-8") == whole.replace("\nsteps = 2\n", "\nsteps = 4\n")


def test_a_run_that_never_saved_names_what_its_config_has_lost(on_cpu, capsys):
    train("tiny.toml", "run.dir=run", "train.steps=1")
    LAST.unlink()
    Path("run", folder.UNSAVED).touch()
    file = Path("run/config.toml")
    file.write_text(file.read_text("utf-8").replace("\nbatch = 4", ""), "utf-8")
    train("run")
    assert "config.toml has no value for train.batch\n" in capsys.readouterr().out


def test_a_run_whose_first_save_failed_starts_again(on_cpu, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("xtrain.run.run.Run.save", lambda *_, **__: 1 / 0)
        train("tiny.toml", "run.dir=run", "train.steps=3")
    logged = lines("run")
    assert train("run").steps == 3 and lines("run") == logged


@pytest.mark.parametrize("keys", ["", "data.path=new.txt"])
def test_best_weights_are_passed_over_once_their_validation_is_dropped(keys, on_cpu):
    train("tiny.toml", "run.dir=run", "train.steps=2")
    assert read_model("run").path == BEST
    Path("new.txt").write_text(TEXT[::-1], "utf-8")
    train("run", "train.steps=4", "data.val_fraction=0", *keys.split())
    assert read_model("run").path == LAST and checkpoint.load(BEST).step == 2


def test_the_best_loss_counts_only_against_the_same_tokens(on_cpu):
    train("tiny.toml", "run.dir=run")
    worse = "optim.lr=1", "optim.min_lr=1"
    train("run", "train.steps=21", "train.eval_tokens=0", *worse)
    assert checkpoint.load(BEST).step == 20
    train("run", "train.steps=22", "train.eval_tokens=16")
    assert checkpoint.load(BEST).step == 22


def test_long_metrics_are_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MOST_POINTS", 100)
    text = "".join(f'{{"step": {n}, "loss": {n}.5}}\n' for n in range(1, 20_001))
    (tmp_path / folder.METRICS).write_text(text)
    tracemalloc.start()
    folder.tidy(tmp_path, 19_999)
    points = folder.curve(tmp_path, "loss")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(text) / 4 and runs.logged(tmp_path) == 19_999
    assert points == [(n, n + 0.5) for n in [*range(1, 19_999, 256), 19_999]]


@pytest.mark.parametrize("refusals, patience", [(2, 10), (1, 0)])
def test_a_reader_on_windows_does_not_end_the_run(refusals, patience, on_cpu, monkeypatch, recwarn):
    replace, left = Path.replace, dict.fromkeys((LAST, BEST), refusals)

    def as_on_windows(new, old):
        if left.get(old):
            left[old] -= 1
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(new, old)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(files, "PATIENCE", patience)
    for name in ("run", "whole"):
        train("tiny.toml", f"run.dir={name}", "train.steps=10", "train.save_every=5")
    assert bits("run") == bits("whole") and bits("run", BEST.name) == bits("whole", BEST.name)
    assert sum("Step 5 is not in it" in str(x.message) for x in recwarn) == (0 if patience else 2)
    monkeypatch.setattr(files, "PATIENCE", 0)
    left[LAST] = 1
    assert "may have open" in refusal("run", "train.steps=11")  # a last save is never passed over


# ---- The machine ----


def without_flock(monkeypatch, number):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)


@linux
@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_lock_that_outlives_its_run_names_the_remedy(on_cpu, monkeypatch):
    without_flock(monkeypatch, errno.ENOSYS)
    train("tiny.toml", "run.dir=run", "train.steps=1")
    with folder.locked(Path("run")):
        left = Path("run/.lock").read_text().replace(socket.gethostname(), "elsewhere")
    Path("run/.lock").write_text(left)
    assert "delete run/.lock" in refusal("run", "train.steps=2")
    os.remove("run/.lock")
    assert train("run", "train.steps=2").steps == 2
    without_flock(monkeypatch, errno.ENOLCK)
    assert "a filesystem that has flock" in refusal("run")


@linux
def test_a_wait_for_the_caches_lock_names_the_remedy(tmp_path, monkeypatch):
    without_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(cache, "QUIET_WAIT_SECONDS", 0)
    monkeypatch.setenv("XTRAIN_CACHE", str(tmp_path))
    (lock := tmp_path / "kind" / f"{cache.digest(1)[:24]}.lock").parent.mkdir()
    lock.write_text("1\nelsewhere\n")
    followed = []

    def follow_the_advice(message, *more, **options):
        if f"delete {lock}" in str(message):
            followed.append(lock.unlink())

    monkeypatch.setattr(warnings, "warn", follow_the_advice)
    assert cache.cached("kind", 1, lambda folder: None).is_dir() and followed


def test_every_command_works_with_its_output_closed(on_cpu, monkeypatch):
    monkeypatch.setattr("xtrain.diagnostics.curves.draw", lambda *_: None)
    monkeypatch.setattr(sys, "stdout", None)
    train("tiny.toml", "run.dir=run", "train.steps=1")
    for command, words in [
        (main, "run train.steps=2"),
        (sample.main, "run --tokens=2 compute.device=cpu"),
        (evaluate.main, "run text.txt compute.device=cpu"),
        (compare.main, "run"),
    ]:
        monkeypatch.setattr(sys, "stdout", None)
        monkeypatch.setattr(sys, "stderr", None)
        with backend.use(device="cpu"):
            command(words.split())
    assert checkpoint.load(LAST).step == 2


@linux
def test_output_that_cannot_be_written_is_one_message(monkeypatch):
    with open("/dev/full", "w") as full:  # closing it would raise, if the text were still pending
        monkeypatch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit, match="xtrain: .*No space left"):
            cli.command(lambda argv: print("a result"))()


@linux
@pytest.mark.parametrize("flush_seconds", [0, 1e12])
def test_a_full_disk_under_tensorboard_is_one_message(flush_seconds, on_cpu, monkeypatch):
    pytest.importorskip("tensorboardX")
    train("tiny.toml", "run.dir=run", "train.steps=2")
    monkeypatch.setattr("xtrain.run.board.FLUSH_SECONDS", flush_seconds)
    with open("/dev/full", "wb") as full:
        monkeypatch.setattr("tensorboardX.record_writer.open_file", lambda path: full)
        message = refusal("run", "train.steps=4", "train.tensorboard=true")
    assert "cannot write run/tensorboard/events" in message and "No space left" in message
    assert train("run", "train.tensorboard=false").steps == 4


def test_a_command_in_sruns_shell_is_one_process(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getppid()))
    assert parallel.world.__wrapped__().size == 1
    for name, value in [("SLURM_TASK_PID", os.getpid()), ("SLURM_PROCID", 1), ("PMI_SIZE", 2)]:
        with monkeypatch.context() as patch, pytest.raises(XtrainError, match="alone, unset"):
            patch.setenv(name, str(value))
            parallel.world.__wrapped__()


def test_srun_is_told_its_mpi_and_to_end_every_rank(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert parallel.launcher(2) == "srun --mpi=pmi2 --kill-on-bad-exit=1 -n 2"
    monkeypatch.setenv("SLURM_MPI_TYPE", "pmix_v4")
    assert "--mpi=pmix_v4 " in parallel.launcher(2)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")  # mpiexec starts its daemons with srun
    assert parallel.launcher(4) == "mpiexec -n 4"
    manual = (runs.ROOT / "docs/gpus.md").read_text("utf-8")
    assert (
        manual.count("    srun ") == manual.count("    srun --mpi=pmi2 --kill-on-bad-exit=1 ") == 2
    )


def test_a_rank_that_fails_alone_shows_where_a_users_error_came_from(monkeypatch, capsys):
    world = parallel.World()
    world.mpi, world._failures, world.comm = True, None, types.SimpleNamespace(Abort=lambda _: None)
    monkeypatch.setattr(parallel, "_all_arrive", lambda *_: False)
    with pytest.raises(FileNotFoundError), world.failing_together():
        Path("no such table").read_text()
    assert 'Path("no such table").read_text()' in capsys.readouterr().err
