"""Train a model, or continue a run."""

import argparse
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from xtrain import cli, parallel
from xtrain.config import Config
from xtrain.config.loading import KEYS, PRESETS
from xtrain.diagnostics.profiler import profile_table
from xtrain.errors import Diverged, XtrainError
from xtrain.hooks import QuitNow
from xtrain.run.folder import DIVERGED
from xtrain.run.report import Report, describe, describe_memory, say
from xtrain.run.run import Run
from xtrain.trainer import Trainer

__all__ = ["train"]


def train(source: Config | str | Path, *overrides: str, **parts: Any) -> Trainer:
    """Run a config, a TOML file, a preset or a run folder to its end, and return the trainer.

    `parts` go to `Trainer`: your own `model`, `optimizer`, `gemm`, `corpus`, `loss`, `objective`,
    `schedule`, `callback` or `groups`.
    """
    world = parallel.world()
    with world.failing_together(), Run(source, overrides, **parts) as run:
        if run.trainer.config.train.profile:
            table = profile_table(run.trainer)  # first, since only a step shows the memory
            header = [*describe(run.trainer, run.remarks), describe_memory(run.trainer)]
            say("\n".join([*header, table]))
            return run.trainer
        with _stop_requests() as stop, Report(run) as report:
            try:
                _loop(run, report, stop)
            except XtrainError as error:
                if isinstance(error, Diverged) and run.trainer.steps and world.rank == 0:
                    with contextlib.suppress(OSError):  # the divergence is the error to report
                        (run.folder / DIVERGED).touch()
                if run.saved_step == 0:
                    raise
                kept = f"The checkpoint of step {run.saved_step:,} is kept"
                raise XtrainError(f"{error}. {kept}") from None
        world.first(report.finish)
        return run.trainer


def _loop(run: Run, report: Report, stop: threading.Event) -> None:
    trainer = run.trainer
    is_over = trainer.steps >= trainer.config.train.steps
    while not is_over:
        _step_or_save(run, report)
        report.count_step()
        # A signal may reach one rank alone, and so may a callback's wishes.
        due = set().union(*trainer.world.gather(_what_is_due(trainer, stop.is_set())))
        is_over = "end" in due
        if not due:
            continue
        line = trainer.metrics() | report.speed()  # only here does the host wait for the GPU
        if "evaluate" in due:
            line |= trainer.evaluate()
            if run.task:
                line |= run.task.score()
        run.log(line)
        report.show(line)
        if is_over or "save" in due:
            run.save(final=is_over)
        if "sample" in due and not is_over:
            trainer.world.first(report.sample)
            trainer.recapture_together()
        report.restart_clock()


def _what_is_due(trainer: Trainer, signalled: bool) -> set[str]:
    """After this step. Each of these also gives the step a line in the metrics."""
    config = trainer.config.train
    periods = {
        "log": config.log_every,
        "evaluate": config.eval_every,
        "save": config.save_every,
        "sample": config.sample_every,
    }
    due = {name for name, every in periods.items() if every and trainer.steps % every == 0}
    if trainer.callback_metrics:
        due.add("log")
    if trainer.steps >= config.steps or trainer.stopped:
        due |= {"evaluate", "end"}
    if signalled:
        due.add("end")
    return due


def _step_or_save(run: Run, report: Report) -> None:
    """A mistake in a schedule or a callback must not cost the steps that came before it."""
    trainer = run.trainer
    try:
        trainer.step()
    except Exception as error:
        if error is trainer.hook_error and trainer.steps > run.saved_step:
            if trainer.steps > run.logged_step:
                run.log(trainer.metrics() | report.speed())  # which raises if training diverged
            run.save()
            error.add_note(f"{run.folder} was saved at step {trainer.steps:,}.")
        raise


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C, SIGTERM and a closed terminal ask for a stop after this step. A second Ctrl-C does
    not wait."""
    stop, numbers = threading.Event(), [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # no nohup
        numbers.append(signal.SIGHUP)

    def request(number: int, frame: FrameType | None) -> None:
        if not stop.is_set():
            stop.set()
            if number == signal.SIGINT and parallel.world().size == 1:  # a step can take minutes
                with contextlib.suppress(OSError):  # `print` may be what was interrupted
                    os.write(2, b"\nStopping after this step. Ctrl-C again quits without saving.\n")
        elif number == signal.SIGINT:
            raise QuitNow

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                previous = signal.signal(number, request)
                undo.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield stop


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    presets = f"The presets are {', '.join(PRESETS)}."
    example = "For example: xtrain train quickstart data.path=notes run.dir=runs/notes"
    parser = argparse.ArgumentParser(
        "xtrain train", description=f"{__doc__} {presets}", epilog=example
    )
    parser.add_argument(
        "source", metavar="CONFIG", help="a TOML file, a preset's name, or a run folder to continue"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="section.key=value",
        default=[],
        help="a config key to override, as in train.steps=500. docs/config.md lists them all",
    )
    try:
        args = cli.parse_with_keys(parser, argv, KEYS)
        train(args.source, *args.overrides)
    except (XtrainError, OSError, MemoryError):
        if parallel.world().rank > 0:  # all have failed alike, and rank 0 says why
            sys.exit(1)
        raise


if __name__ == "__main__":
    main()
