"""Train a model, or continue a run."""

import argparse
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xtrain import cli, parallel
from xtrain.config import Config
from xtrain.config.loading import PRESETS
from xtrain.errors import XtrainError
from xtrain.run import ranks
from xtrain.run.report import Report, describe, describe_memory, say
from xtrain.run.run import Run
from xtrain.trainer import Trainer

__all__ = ["train"]


def train(source: Config | str | Path, *overrides: str, **parts: Any) -> Trainer:
    """Run a config, a TOML file, a preset or a run folder to its end, and return the trainer.

    `parts` go to `Trainer`: your own `model`, `optimizer`, `gemm`, `corpus`, `loss`, `schedule`,
    `callback` or `groups`.
    """
    world = parallel.world()
    with world.failing_together(), Run(source, overrides, **parts) as run:
        if run.trainer.config.train.profile:
            from xtrain.diagnostics.profiler import profile_table

            table = profile_table(run.trainer)
            say(
                "\n".join(
                    [*describe(run.trainer, run.remarks), describe_memory(run.trainer), table]
                )
            )
            return run.trainer
        with _stop_requests() as stop, Report(run) as report:
            try:
                _loop(run, report, stop)
            except XtrainError as error:
                if run.saved_step == 0:
                    raise
                kept = f"The checkpoint of step {run.saved_step:,} is kept"
                raise XtrainError(f"{error}. {kept}") from None
        world.first(report.finish)
        return run.trainer


def _loop(run: Run, report: Report, stop: threading.Event) -> None:
    trainer, config = run.trainer, run.trainer.config.train

    def due(every: int) -> bool:
        return every > 0 and trainer.steps % every == 0

    while trainer.steps < config.steps:
        trainer.step()
        report.count_step()
        last = trainer.steps == config.steps
        # A signal may reach one rank alone, and so may a callback's wishes.
        wishes = trainer.world.gather((stop.is_set(), trainer.stopped, bool(trainer.hooks.figures)))
        signalled, stopped, has_figures = map(any, zip(*wishes, strict=True))
        stopping = signalled or stopped
        evaluate = last or stopped or due(config.eval_every)
        save = last or stopping or due(config.save_every)
        sample = due(config.sample_every) and not (last or stopping)
        if evaluate or save or sample or has_figures or due(config.log_every):
            line = trainer.metrics() | report.speed()  # only here does the host wait for the GPU
            line |= trainer.evaluate() if evaluate else {}
            line |= run.task.score() if evaluate and run.task else {}
            run.log(line)
            report.show(line)
            if save:
                run.save(final=last or stopping)
            if sample:
                trainer.world.first(report.sample)
                ranks.capture_again(trainer)
            report.restart_clock()
        if stopping:
            break


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C, SIGTERM and a closed terminal ask for a stop after this step. A second Ctrl-C does
    not wait."""
    stop, numbers = threading.Event(), [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # no nohup
        numbers.append(signal.SIGHUP)

    def request(number: int, frame: Any) -> None:
        if not stop.is_set():
            stop.set()
            if number == signal.SIGINT and parallel.world().size == 1:  # a step can take minutes
                with contextlib.suppress(OSError):  # `print` may be what was interrupted
                    os.write(2, b"\nStopping after this step. Ctrl-C again quits without saving.\n")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                undo.callback(
                    signal.signal, number, signal.signal(number, request) or signal.SIG_DFL
                )
        yield stop


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    presets = f"The presets are {', '.join(PRESETS)}."
    parser = argparse.ArgumentParser("xtrain train", description=__doc__, epilog=presets)
    parser.add_argument(
        "source", metavar="CONFIG", help="a TOML file, a preset's name, or a run folder to continue"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="section.key=value",
        default=[],
        help="such as data.path=notes train.steps=500. A run's config.toml has every key",
    )
    args, dashed = parser.parse_known_args(argv)  # --optim.lr=1e-3 is an ordinary spelling too
    try:
        train(args.source, *args.overrides, *dashed)
    except (XtrainError, OSError, MemoryError):
        if parallel.world().rank > 0:  # all have failed alike, and rank 0 says why
            sys.exit(1)
        raise


if __name__ == "__main__":
    main()
