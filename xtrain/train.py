"""Train a model, or continue a run."""

import argparse
import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xtrain import cli
from xtrain.config import Config
from xtrain.profiler import profile_table
from xtrain.report import Report, describe, say
from xtrain.run import Run
from xtrain.trainer import Trainer

__all__ = ["train"]


def train(source: Config | str | Path, *overrides: str, **parts: Any) -> Trainer:
    """Run a config, a TOML file, a preset or a run folder to its end, and return the trainer.

    `parts` go to `Trainer`: your own `model`, `optimizer`, `gemm` or `corpus`.
    """
    with Run(source, overrides, **parts) as run:
        if run.trainer.config.train.profile:
            say("\n".join([*describe(run.trainer), profile_table(run.trainer)]))
            return run.trainer
        with Report(run) as report:
            with _stop_requests() as stop:
                _loop(run, report, stop)
            report.finish()
        return run.trainer


def _loop(run: Run, report: Report, stop: threading.Event) -> None:
    trainer, config = run.trainer, run.trainer.config.train

    def due(every: int) -> bool:
        return every > 0 and trainer.steps % every == 0

    while trainer.steps < config.steps:
        trainer.step()
        report.bar.update()
        last, stopping = trainer.steps == config.steps, stop.is_set()
        evaluate = last or due(config.eval_every)
        save = last or stopping or due(config.save_every)
        sample = due(config.sample_every) and not last
        if evaluate or save or sample or due(config.log_every):
            line = trainer.metrics() | report.speed()  # only here does the host wait for the GPU
            line |= trainer.evaluate() if evaluate else {}
            run.log(line)
            report.show(line)
            if save:
                run.save()
            if sample:
                report.sample()
            report.restart_clock()
        if stopping:
            break


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM ask for a stop after this step. A second Ctrl-C does not wait."""
    stop = threading.Event()

    def request(number: int, frame: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, request))
        yield stop


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("xtrain train", description=__doc__)
    parser.add_argument(
        "source", metavar="CONFIG", help="a TOML file, a preset's name, or a run folder to continue"
    )
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", default=[])
    args = parser.parse_args(argv)
    train(args.source, *args.overrides)


if __name__ == "__main__":
    main()
