"""A run folder: making one, opening one again, and what is written into it."""

import contextlib
import itertools
import json
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
from msgspec.structs import replace

from xtrain import backend, checkpoint
from xtrain.config import Config, apply_overrides, config_to_dict, config_to_toml, load_config
from xtrain.data import prepare
from xtrain.data.sources import BUILTIN, is_url
from xtrain.errors import XtrainError
from xtrain.files import replace_atomically
from xtrain.pretrained import read_model
from xtrain.trainer import Trainer

CONFIG, METRICS, PLOT = "config.toml", "metrics.jsonl", "loss.png"
LAST, BEST = "checkpoint.safetensors", "best.safetensors"
# What a checkpoint's tensors and tokenizer depend on. Every other key may change on resume.
FIXED = ("model.", "optim.name", "data.tokenizer", "data.vocab_size", "train.seed")
FREE = ("model.dropout", "model.balance")


class Run(contextlib.ExitStack):
    """A trainer and the folder that it writes to, which is locked until the `with` ends."""

    def __init__(self, source: Config | str | Path, overrides: Sequence[str], **parts: Any) -> None:
        super().__init__()
        self.notes: list[str] = []
        self.lines: list[dict[str, Any]] = []  # of metrics.jsonl
        self.best, self.saved_step, earlier = math.inf, 0, 0.0
        began = time.perf_counter()
        try:
            if not isinstance(source, Config) and Path(source, CONFIG).expanduser().is_file():
                earlier = self._reopen(Path(source).expanduser(), overrides, parts)
            else:
                self._create(source, overrides, parts)
            self._began = began - earlier
            if not self.trainer.config.train.profile:
                self._write(CONFIG, config_to_toml(self.trainer.config))
                self._write(METRICS, "".join(json.dumps(line) + "\n" for line in self.lines))
        except BaseException:
            self.close()
            raise

    def _create(self, source: Config | str | Path, overrides: Sequence[str], parts: Any) -> None:
        config = (
            apply_overrides(source, overrides)
            if isinstance(source, Config)
            else load_config(source, overrides)
        )
        name = "run" if isinstance(source, Config) else Path(source).stem
        self.folder = Path(config.run.dir).expanduser()
        if config.run.dir:
            self._refuse_to_clobber()
        # Whatever can be refused comes before the folder is made, so that a mistake leaves none.
        self.trainer = _start(_anchored(config), parts)
        if config.train.profile:
            return
        self.folder = self.folder if config.run.dir else _new_folder(name)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock()
        self._refuse_to_clobber()
        self._name_folder()

    def _reopen(self, folder: Path, overrides: Sequence[str], parts: Any) -> float:
        """Returns the seconds that the run had taken so far."""
        self.folder = folder
        self._lock()
        for leftover in folder.glob(".*.partial*"):  # from a save that was killed
            leftover.unlink()
        config = load_config(folder / CONFIG, overrides)
        if config.run.dir != load_config(folder / CONFIG).run.dir:
            raise XtrainError("run.dir cannot change when a run continues. Copy the folder instead")
        config, seconds = _anchored(config), 0.0
        if (folder / LAST).exists():
            saved = checkpoint.load(folder / LAST)
            _check_unchanged(saved.config, config)
            if config.train.steps < saved.step:
                raise XtrainError(
                    f"train.steps = {config.train.steps}, but {folder} is at step {saved.step}"
                )
            self._restore(config, saved, parts)
            seconds = saved.seconds
        else:  # stopped before its first save
            self.trainer = _start(config, parts)
        self._name_folder()
        if (folder / BEST).exists():
            self.best = checkpoint.load(folder / BEST).val_loss or math.inf
        self.lines = _lines_up_to(folder / METRICS, self.trainer.steps)
        return seconds

    def _restore(self, config: Config, saved: checkpoint.Checkpoint, parts: Any) -> None:
        corpus = parts.get("corpus") or prepare(config.data, config.model.context, saved.tokenizer)
        if corpus.fingerprint != saved.corpus:
            self.notes.append("the corpus is not the one that this run has trained on so far")
        self.trainer = trainer = Trainer(config, **parts | {"corpus": corpus})
        with backend.use(trainer.settings):
            trainer.model.load_state_dict(saved.weights)
            trainer.optimizer.load_state_dict(saved.optimizer)
        trainer.steps = self.saved_step = saved.step

    def _lock(self) -> None:
        try:
            self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise XtrainError(f"another process is training in {self.folder}") from None

    def _refuse_to_clobber(self) -> None:
        for name in (CONFIG, METRICS, LAST, BEST, PLOT):
            if (self.folder / name).exists():
                raise XtrainError(
                    f"run.dir = {str(self.folder)!r} already holds {name}. Choose another folder, or continue a run with: xtrain train FOLDER"
                )

    def _name_folder(self) -> None:
        config = self.trainer.config
        self.trainer.config = replace(config, run=replace(config.run, dir=str(self.folder)))

    def _write(self, name: str, text: str) -> None:
        with replace_atomically(self.folder / name) as temporary:
            temporary.write_text(text, "utf-8")

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def log(self, line: dict[str, Any]) -> None:
        """Add a line to the metrics, and keep the weights if they are the best so far."""
        if not math.isfinite(line.get("val_loss", 0)):
            raise XtrainError(
                f"training diverged at step {line['step']}: the validation loss is not finite. Try a lower optim.lr"
            )
        self.lines.append(line := line | {"seconds": round(self.seconds, 3)})
        with (self.folder / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
        if line.get("val_loss", math.inf) < self.best:
            self.best = line["val_loss"]
            self._save(BEST, with_optimizer=False, val_loss=self.best)

    def save(self) -> None:
        self._save(LAST, with_optimizer=True)
        self.saved_step = self.trainer.steps

    def _save(self, name: str, with_optimizer: bool, val_loss: float | None = None) -> None:
        trainer = self.trainer
        with backend.use(trainer.settings):
            tensors = (
                trainer.model.state_dict(),
                trainer.optimizer.state_dict() if with_optimizer else {},
            )
        facts = trainer.corpus.fingerprint, self.seconds, val_loss
        saved = checkpoint.Checkpoint(
            trainer.config, trainer.corpus.tokenizer, trainer.steps, *tensors, *facts
        )
        checkpoint.save(self.folder / name, saved)


def _start(config: Config, parts: Any) -> Trainer:
    """A trainer at step 0, with fresh weights or those of `model.init`."""
    if not config.model.init:
        return Trainer(config, **parts)
    start = read_model(config.model.init)
    config = replace(config, model=start.config_for_tuning(config.model))
    corpus = parts.get("corpus") or prepare(config.data, config.model.context, start.tokenizer)
    trainer = Trainer(config, **parts | {"corpus": corpus})
    with backend.use(trainer.settings):
        trainer.model.load_state_dict(start.weights)
    return trainer


def _anchored(config: Config) -> Config:
    """Make the data's paths absolute, so that the run continues from any working directory."""

    def absolute(path: str) -> str:
        return (
            path
            if path in ("", BUILTIN) or is_url(path)
            else os.path.abspath(os.path.expanduser(path))
        )

    data = replace(
        config.data, path=absolute(config.data.path), val_path=absolute(config.data.val_path)
    )
    return replace(config, data=data)


def _new_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", stem if number == 1 else f"{stem}-{number}")).mkdir(
                parents=True
            )
            break
    return folder


def _check_unchanged(before: Config, now: Config) -> None:
    old, new = config_to_dict(before), config_to_dict(now)
    for section, values in new.items():
        for key, value in values.items():
            name = f"{section}.{key}"
            if value != old[section][key] and name.startswith(FIXED) and name not in FREE:
                raise XtrainError(
                    f"{name} cannot change when a run continues: it was {old[section][key]!r}, and is now {value!r}"
                )


def _lines_up_to(path: Path, step: int) -> list[dict[str, Any]]:
    """Lines after the checkpoint will be written again. A kill may have torn the last one."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if (line := json.loads(text))["step"] <= step:
                lines.append(line)
    return lines
