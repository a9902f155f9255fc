"""`train.minutes`: from a budget of time to a number of steps.

The speed is measured on a trainer that is then thrown away. The run itself starts afresh from a
config with plain steps, so it neither depends on the clock nor bears any trace of the measuring.
"""

import bisect
import contextlib
import gc
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from xtrain import backend, checkpoint
from xtrain.config import Config, TrainConfig, apply_overrides
from xtrain.errors import XtrainError
from xtrain.generate import generate_ids
from xtrain.run import folder
from xtrain.run.task import Task
from xtrain.trainer import Trainer
from xtrain.user_model import probe
from xtrain.user_model.interface import is_causal

TIMED_SHARE, MOST_TIMED_SECONDS = 0.05, 15  # how long steps are timed: of the budget, and at most
MANY_EPOCHS = 4  # without the `speedrun` preset's weight decay


class Costs(NamedTuple):
    """The seconds that one of each takes."""

    step: float
    evaluation: float
    sample: float
    save: float

    def of_run(self, train: TrainConfig, start: int, end: int) -> float:
        def times(every: int) -> int:
            """Those on the way, and one at the end."""
            return 1 + ((end - 1) // every - start // every if every else 0)

        return (
            self.step * (end - start)
            + self.evaluation * times(train.eval_every)
            + self.sample * times(train.sample_every)
            + self.save * times(train.save_every)
        )


def measure(
    config: Config, parts: Mapping[str, Any], place: Path, share: float = TIMED_SHARE
) -> Costs:
    """`parts` are the trainer's, and `place` is the run's folder, which need not exist yet."""
    seconds = min(share * 60 * config.train.minutes, MOST_TIMED_SECONDS)
    without_hooks: dict[str, Any] = {**parts, "schedule": lambda step: 0, "callback": None}
    with probe.global_generators_restored():
        plain = apply_overrides(config, ["train.minutes=0"])
        costs = _time_all(Trainer(plain, **without_hooks), seconds, place, "model" in parts)
    gc.collect()  # the run needs that trainer's memory
    return costs


def _time_all(trainer: Trainer, seconds: float, place: Path, may_be_kept: bool) -> Costs:
    """A user's function may return the same model again, and then that must be as it was."""
    model, world = trainer.model, trainer.world
    with backend.using(trainer.settings), contextlib.ExitStack() as undo:
        if may_be_kept:
            undo.callback(model.load_state_dict, model.state_dict())
            undo.enter_context(probe.state_restored(model))
        _take_steps(trainer, 2 if trainer.settings.graph else 1)  # to compile, and to capture
        step = seconds_per_step(trainer, seconds)
        evaluation = max(world.gather(_time_validation(trainer) + _time_task(trainer)))
        sample = world.first(lambda: _time_sample(trainer))
        save = _time_save(trainer, place)
    if trainer.data.val is not None:
        evaluation += save / 3  # the best weights are saved, without the optimizer's state
    return Costs(step, evaluation, sample, save)


def _take_steps(trainer: Trainer, steps: int) -> None:
    for _ in range(steps):
        trainer.step()
    trainer.metrics()  # which waits for the device, as each line of the log does


def seconds_per_step(trainer: Trainer, seconds: float) -> float:
    began, elapsed, count = perf_counter(), 0.0, 0
    while not count or elapsed < seconds:
        steps = min(max(count, 1), trainer.config.train.log_every or 100)
        _take_steps(trainer, steps)
        count += steps
        elapsed = max(trainer.world.gather(perf_counter() - began))  # so all ranks stop together
    return elapsed / count


def _time_warm(work: Callable[[], object]) -> float:
    work()  # it may compile
    began = perf_counter()
    work()
    return perf_counter() - began


def _time_validation(trainer: Trainer) -> float:
    """On a part of the split, since all of it may take longer than the budget."""
    val, train, context = trainer.data.val, trainer.config.train, trainer.config.model.context
    if val is None:
        return 0
    rows = len(val.windows(context, train.eval_tokens)[0])
    train.eval_tokens = min(rows, train.batch * (trainer.steps // 2)) * context
    return _time_warm(trainer.evaluate) * rows / len(val.windows(context, train.eval_tokens)[0])


def _time_task(trainer: Trainer) -> float:
    if not trainer.config.train.task:
        return 0
    task = Task(trainer)
    count = len(task.questions)
    task.questions = task.questions[:: 1 + count // 200]
    return _time_warm(task.score) * count / len(task.questions)


def _time_sample(trainer: Trainer) -> float:
    model, config = trainer.model, trainer.config
    tokens, context = config.train.sample_tokens, config.model.context
    if not tokens or not is_causal(model):
        return 0
    return _time_warm(
        lambda: list(generate_ids(model, [0], tokens=tokens, top_k=40, seed=0, context=context))
    )


def _time_save(trainer: Trainer, place: Path) -> float:
    """On the run's own disk. Frozen weights are left out, as they are written only once."""
    began = perf_counter()
    state = trainer.optimizer_state()

    def write() -> float:
        near = next(path for path in (place, *place.absolute().parents) if path.is_dir())
        weights = {name: x.numpy() for name, x in trainer.optimizer.parameters.items()}
        saved = checkpoint.Checkpoint(trainer.config, trainer.corpus.tokenizer, 0, weights, state)
        with folder.writing(near), tempfile.TemporaryDirectory(prefix=".timing", dir=near) as trial:
            checkpoint.save(Path(trial, checkpoint.LAST), saved)
            return perf_counter() - began

    return trainer.world.first(write)


def settle(config: Config, costs: Costs, start: int, fixed: Collection[str]) -> tuple[Config, str]:
    """The config of a plain run from step `start` that fills the budget, and a note that says why.

    The keys in `fixed` keep their values.
    """
    train, optim = config.train, config.optim
    ends = range(start + 1, 10**9 + 1)
    count = bisect.bisect(ends, 60 * train.minutes, key=lambda end: costs.of_run(train, start, end))
    measured = (
        f"a step takes {costs.step:.3g} s, an evaluation {costs.evaluation:.3g} s, "
        f"a sample {costs.sample:.3g} s and a save {costs.save:.3g} s"
    )
    if not count:
        raise XtrainError(
            f"train.minutes = {train.minutes:g} is too short for one step and the run's end, which "
            f"need {sum(costs) / 60:.2g} minutes: {measured}. Give it more time, or lower "
            "train.batch or train.eval_tokens"
        )
    steps = start + count
    chosen = {"train.steps": steps}
    if optim.decay_steps in (0, train.steps) and "optim.decay_steps" not in fixed:
        chosen["optim.decay_steps"] = steps  # the decay was to last as long as the run
    if optim.warmup > steps // 2 and not start and "optim.warmup" not in fixed:
        chosen["optim.warmup"] = steps // 2
    changes = [f"{key}={value}" for key, value in chosen.items()]
    since = f" from step {start:,}" if start else ""
    note = f"train.minutes = {train.minutes:g}{since} gives {' '.join(changes)}: {measured}"
    return apply_overrides(config, [*changes, "train.minutes=0"]), note


def on_repetition(trainer: Trainer) -> list[str]:
    train = trainer.config.train
    epochs = trainer.data.passes(train.steps, train.batch, trainer.config.model.context)
    if epochs <= MANY_EPOCHS:
        return []
    return [
        f"this budget is {epochs:,.1f} epochs of the corpus, so the model may learn it by heart: "
        "add text, or lower train.minutes"
    ]
