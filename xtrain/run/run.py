"""A trainer tied to a run folder: starting a run, continuing one, and saving it."""

import contextlib
import importlib.util
import math
import os
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
import numpy as np

from xtrain import backend, checkpoint, parallel
from xtrain.checkpoint import BEST, LAST
from xtrain.config import (
    Config,
    RunConfig,
    apply_overrides,
    config_to_toml,
    load_config,
)
from xtrain.config.loading import PRESETS, changed_keys, parse_overrides, typed_keys
from xtrain.errors import XtrainError, quoted
from xtrain.files import InUse
from xtrain.run import budget, folder, resume, sizing, unused
from xtrain.run.base import Base
from xtrain.run.folder import CONFIG, LOCK, METRICS, UNSAVED
from xtrain.run.task import Task
from xtrain.trainer import Trainer
from xtrain.user_model import interface, permission, saving
from xtrain.user_model.permission import ORIGIN

_CORPUS_KEYS = "data.path", "data.val_path", "data.mix", "data.tokenizer"
_NOTHING_TO_ADAPT = (
    "model.lora without model.init: unless the model loads weights of its own, the adapters train "
    "over random ones that stay frozen, and learn little. Name a model to tune as model.init"
)


class _Best(NamedTuple):
    """The lowest validation loss so far, and what it was measured on."""

    corpus: str  # its fingerprint
    context: int
    eval_tokens: int
    val_loss: float


class Run(contextlib.ExitStack):
    """The folder is locked until the `with` ends. Of several ranks, only the first writes to it."""

    def __init__(self, source: Config | str | Path, overrides: Sequence[str], **parts: Any) -> None:
        super().__init__()
        self.world, self.parts = parallel.world(), {k: v for k, v in parts.items() if v is not None}
        self.custom_parts = sorted(self.parts.keys() & set(get_args(checkpoint.Part)))
        self._unused_keys = _CORPUS_KEYS if "corpus" in self.custom_parts else ()
        self.remarks: list[str] = []
        self._overridden = set(parse_overrides(overrides))
        self._given = set(self._overridden)  # keys that the user set for this start
        self._former_families: list[str] = []  # what the folder's checkpoints may call the class
        self._best: _Best | None = None
        self.saved_step = self.logged_step = 0
        self._began = time.perf_counter()
        path = None if isinstance(source, Config) else Path(os.path.expanduser(source))
        try:
            if path and self.world.first(lambda: folder.holds_run(path)):
                self._reopen(path, overrides)
            elif isinstance(source, Config):
                self._create(apply_overrides(source, overrides), "run")
            else:
                _refuse_near_miss(Path(os.path.expanduser(source)))
                self._create(self._read_config(source, overrides), Path(source).stem)
            self._base = Base(self.folder)
            if self.trainer.config.model.lora and not self.trainer.config.model.init:
                self.remarks.append(_NOTHING_TO_ADAPT)
            if not self.trainer.config.train.profile:
                self.trainer.config.run = RunConfig(dir=str(self.folder))
                self.world.first(self._write_files)
            self.trainer.config_watch.accept(self.trainer.config, self.trainer.optimizer)
        except BaseException:
            self.close()
            raise

    def _read_config(self, source: str | Path, overrides: Sequence[str]) -> Config:
        """A config that the user names is trusted, unless it is a part of a run."""
        config, path = load_config(source, overrides), Path(os.path.expanduser(source))
        self._given |= typed_keys(source)
        if path.name == CONFIG and any(path.with_name(x).exists() for x in (LAST, BEST, METRICS)):
            return self._with_allowed_class(config, path.parent, parse_overrides(overrides))
        return config

    def _create(self, config: Config, name: str) -> None:
        """A mistake leaves no folder: all that can be refused beforehand is."""
        self.folder = Path(os.path.expanduser(config.run.dir) or Path("runs", name))
        config = resume.anchored(config)
        if not config.train.profile:
            self.world.first(lambda: self._check_place(config))
        self._build(config)

        def claim() -> Path:
            missing = [p for p in (self.folder, *self.folder.parents) if not p.exists()]
            path = self.folder if config.run.dir else folder.make_unused(self.folder)
            lock = self.enter_context(contextlib.ExitStack())
            lock.enter_context(folder.locked(path))
            folder.check_new(path)  # another run may have come and gone meanwhile
            made = missing if config.run.dir else [path, *missing]
            self.enter_context(self._removed_unless_it_starts(path, made, lock))
            return path

        if not config.train.profile:
            self.folder = self.world.first(claim)

    def _check_place(self, config: Config) -> None:
        with_base = bool(config.model.lora or config.model.freeze)
        folder.check_new(self.folder if config.run.dir else self.folder / "new", with_base)
        data_paths = [path for data in config.data.corpora() for path in (data.path, data.val_path)]
        if os.path.abspath(self.folder) in data_paths:
            raise XtrainError(f"run.dir = {config.run.dir!r} is the data's folder. Choose another")

    def _build(
        self, config: Config, before: Config | None = None, start: int = 0, **more: Any
    ) -> None:
        """A key also counts as given if it differs from the config `before`, or the default."""
        if config.train.tensorboard and not importlib.util.find_spec("tensorboardX"):
            raise XtrainError("train.tensorboard = true needs: pip install tensorboardX")
        self._build_trainer(config, start, self.parts | more)
        given = self._given | changed_keys(before or Config(), config)
        self.remarks += self.trainer.remarks + unused.notes(self.trainer, config, given, self.parts)
        self._stock = "model" in self.parts and self.trainer.has_stock_model
        try:
            if config.train.sample_tokens:
                self.trainer.corpus.tokenizer.encode(config.train.prompt)
        except XtrainError as error:
            raise XtrainError(f"train.prompt: {error}") from None
        self.task = Task(self.trainer) if config.train.task else None
        self.remarks += self.task.notes if self.task else []

    def _build_trainer(self, config: Config, start: int, parts: dict[str, Any]) -> None:
        """It gets a plain config, in which `train.auto` and `train.minutes` have been settled."""
        if config.train.minutes and "train.steps" in self._overridden:
            raise XtrainError("train.minutes takes the place of train.steps: give only one of them")
        costs = None
        if config.train.auto:
            config, costs, why = sizing.choose(config, parts, self.folder)
            self.remarks += [why] if why else []
        if config.train.profile or not config.train.minutes:
            self.trainer = Trainer(apply_overrides(config, ["train.minutes=0"]), **parts)
            return
        is_sized = costs is not None  # for its corpus too
        costs = costs or budget.measure(config, parts, self.folder)
        settled, note = budget.settle(config, costs, start, fixed=self._overridden)
        self.trainer = Trainer(settled, **parts)
        self.remarks += [note] if is_sized else [note, *budget.on_repetition(self.trainer)]

    def _reopen(self, path: Path, overrides: Sequence[str]) -> None:
        self.folder = path
        self.world.first(lambda: self.enter_context(folder.locked(path)))
        self._best = self.world.first(self._read_best)
        saved = None
        if self.world.first((path / LAST).exists):
            saved = checkpoint.load(path / LAST, own_model=True)
            config = resume.read_config(path / CONFIG, saved.config, overrides)
        else:
            config = load_config(path / CONFIG, overrides)
            if lost := resume.lost_keys(path / CONFIG):
                self.remarks.append(f"{CONFIG} has no value for {', '.join(lost)}")
        named, config = parse_overrides(overrides), resume.anchored(config)
        if os.path.realpath(os.path.expanduser(named.get("run.dir", path))) != str(path.resolve()):
            raise XtrainError("run.dir cannot change when a run continues. Copy the folder instead")
        if saved:
            resume.check_unchanged(saved, config)
        config = self._with_allowed_class(config, path, named)
        self.world.first(lambda: self._check_origin(config, saved, named))
        if saved:
            self._restore(config, saved)
        else:
            self.world.first(lambda: resume.check_never_saved(path))
            self._build(config)

    def _with_allowed_class(self, config: Config, home: Path, named: Collection[str]) -> Config:
        """The folder `home` gave this config, and only the user can ask for code to be run."""
        family = config.model.family
        if config.model.is_stock or "model.family" in named:
            return config
        if not (allowed := self.world.first(lambda: permission.allowed(home, family))):
            raise permission.refusal(home, family)
        return apply_overrides(config, [f"model.family={allowed}"])

    def _read_best(self) -> _Best | None:
        try:
            if (self.folder / BEST).exists():
                best = checkpoint.load(self.folder / BEST, own_model=True)
                self._former_families.append(best.model_name)
                is_alike = ("objective" in best.custom_parts) == ("objective" in self.parts)
                if best.val_loss is not None and is_alike:
                    context, train = best.config.model.context, best.config.train
                    return _Best(best.corpus, context, train.eval_tokens, best.val_loss)
        except XtrainError as error:
            self.remarks.append(f"{error}. The next evaluation replaces it")
        return None

    def _loss_to_beat(self) -> float:
        """The best loss counts only against one that was measured on the same tokens."""
        best, corpus, config = self._best, self.trainer.corpus, self.trainer.config
        if best is None or corpus.val is None or corpus.fingerprint != best.corpus:
            return math.inf
        if best.context != config.model.context:
            return math.inf
        caps = {best.eval_tokens, config.train.eval_tokens}
        if len(caps) > 1:
            windows = {len(corpus.val.windows(config.model.context, cap)[0]) for cap in caps}
            if len(windows) > 1:
                return math.inf
        return best.val_loss

    def _check_origin(
        self, config: Config, saved: checkpoint.Checkpoint | None, named: Collection[str]
    ) -> None:
        origin = folder.origin(self.folder)
        needed = {*origin.custom_parts, *(saved.custom_parts if saved else [])}
        for part in needed - set(self.custom_parts):
            replaced = {
                "corpus": "data.path" in named or "data.mix" in named,
                "model": not config.model.is_stock and "model.family" in named,
            }
            if not replaced.get(part):
                raise XtrainError(
                    f"{self.folder} was trained with a custom {part}. "
                    f"Continue it from Python: train(folder, {part}=...)"
                )
        digests = resume.path_digests(config, bool(saved), skip=[*named, *self._unused_keys])
        unknown = [words for words, digest in digests.items() if digest not in origin.path_digests]
        if unknown:
            raise XtrainError(
                f"{self.folder} names files that it has not used on this machine, or that have "
                "been replaced. If it should use them, add to the command: "
                f"{quoted(unknown)}"
            )

    def _restore(self, config: Config, saved: checkpoint.Checkpoint) -> None:
        # The checkpoint takes the place of `model.init`, which need not be there any more.
        without_init = apply_overrides(config, ["model.init="])
        before = resume.anchored(saved.config)
        self._build(without_init, before, saved.step, tokenizer=saved.tokenizer, continues=True)
        trainer = self.trainer
        trainer.config.model.init = config.model.init
        self._former_families.append(saved.model_name)
        if change := interface.changed_sources(trainer.model, saved.sources):
            self.remarks.append(change)
        try:
            with backend.using(trainer.settings):
                saving.load_weights(trainer.model, saved.weights, saved.config.model)
                trainer.optimizer.load_state_dict(saved.optimizer)
                if trainer.loss_scaler and saved.loss_scale:
                    backend.write(trainer.loss_scaler.state, saved.loss_scale)
        except XtrainError as error:
            why = f"{error}; {change}" if change else error
            raise XtrainError(f"cannot continue from {self.folder / LAST}: {why}") from None
        trainer.steps = self.saved_step = self.logged_step = saved.step
        trainer.go_on_after(saved.sequences or saved.step * saved.config.train.batch)
        self._began -= saved.seconds
        if regrouped := resume.changed_groups(saved, resume.groups_of(trainer.optimizer)):
            self.remarks.append(regrouped)
        if trainer.corpus.fingerprint != saved.corpus:
            self.remarks.append(
                "the corpus is not the one that this run has trained on so far: its files or the "
                "data keys have changed, or another version of xtrain read them differently"
            )

    def _write_files(self) -> None:
        """config.toml comes last: with it, the folder is a run that can be continued."""
        config = self.trainer.config
        digests = resume.path_digests(config, self.saved_step > 0, skip=self._unused_keys)
        earlier = folder.origin(self.folder).path_digests  # a start from step 0 needs them again
        origin = folder.Origin(self.custom_parts, sorted({*earlier, *digests.values()}))
        folder.tidy(self.folder, self.trainer.steps)
        if origin != folder.origin(self.folder) or not (self.folder / ORIGIN).exists():
            folder.write(self.folder / ORIGIN, msgspec.json.encode(origin))
        if not config.model.is_stock:
            formerly = [] if "model" in self.parts else self._former_families
            try:
                permission.grant(self.folder, config.model.family, formerly)
            except OSError as error:
                self.remarks.append(f"model.family must be named for each use of this run: {error}")
        self._write_config()

    def _write_config(self) -> None:
        file, config = self.folder / CONFIG, self.trainer.config
        self._written_config = repr(config)
        with contextlib.suppress(XtrainError):
            if load_config(file) == config and not resume.lost_keys(file):
                return  # and the user's comments stay
        folder.write(file, config_to_toml(config).encode())

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def log(self, line: dict[str, Any]) -> None:
        """Add a line to the metrics, and keep the weights if they are the best so far."""
        self.logged_step = line["step"]
        if self.world.rank == 0:
            more = {"batch": self.trainer.config.train.batch, "seconds": round(self.seconds, 3)}
            folder.log(self.folder, line | more)
            if "val_loss" in line and line["val_loss"] < self._loss_to_beat():
                with self._unless_in_use():
                    self._save(BEST, {}, line["val_loss"])
                    config, fingerprint = self.trainer.config, self.trainer.corpus.fingerprint
                    windows = config.model.context, config.train.eval_tokens
                    self._best = _Best(fingerprint, *windows, line["val_loss"])

    def save(self, final: bool = True) -> None:
        """Every rank must call it at the same step, since each may hold a part of the state."""
        state = self.trainer.optimizer_state()
        with contextlib.nullcontext() if final else self._unless_in_use():
            self.world.first(lambda: self._save(LAST, state))
            self.saved_step = self.trainer.steps

    @contextlib.contextmanager
    def _unless_in_use(self) -> Iterator[None]:
        """A program that keeps a checkpoint open is no reason to end a run."""
        try:
            yield
        except InUse as error:
            if self.world.rank == 0:
                warnings.warn(f"{error}. Step {self.trainer.steps:,} is not in it", stacklevel=1)

    def _save(self, name: str, state: dict[str, np.ndarray], val_loss: float | None = None) -> None:
        trainer = self.trainer
        with backend.using(trainer.settings):
            saved = checkpoint.Checkpoint(
                config=trainer.config,
                tokenizer=trainer.corpus.tokenizer,
                step=trainer.steps,
                weights=self._base.rest_of(trainer.model),
                base=self._base.checksum,
                optimizer=state,
                corpus=trainer.corpus.fingerprint,
                sequences=trainer.sequences,
                seconds=self.seconds,
                val_loss=val_loss,
                custom_parts=self.custom_parts,
                sources=interface.sources_of(trainer.model),
                stock=self._stock,
                loss_scale=trainer.loss_scaler.saved() if trainer.loss_scaler else None,
                groups=resume.groups_of(trainer.optimizer),
                buffers=dict(trainer.model.named_buffers()),
            )
        checkpoint.save(self.folder / name, saved)
        if name == LAST:
            (self.folder / UNSAVED).unlink(missing_ok=True)
            if repr(trainer.config) != self._written_config:  # a callback has changed it
                self._write_config()

    @contextlib.contextmanager
    def _removed_unless_it_starts(
        self, path: Path, made: list[Path], lock: contextlib.ExitStack
    ) -> Iterator[None]:
        """Only the first step shows that a run is too large, or that a model is wrong. The command
        can then be given again."""
        try:
            yield
        except Exception:
            if self.trainer.steps == 0:
                for name in (CONFIG, METRICS, ORIGIN, UNSAVED):
                    (path / name).unlink(missing_ok=True)
                lock.close()
                (path / LOCK).unlink(missing_ok=True)
                for place in made:
                    with contextlib.suppress(OSError):  # it holds something else
                        place.rmdir()
            raise


def _refuse_near_miss(path: Path) -> None:
    if path.suffix == ".safetensors" and os.path.isfile(path):
        raise XtrainError(
            f"{path} is not a config. To continue a run, name its folder; "
            f"to start from these weights, name a config and add model.init={path}"
        )
    if os.path.isfile(path / CONFIG):
        raise XtrainError(f"{path} holds no run to continue. To start one, name {path / CONFIG}")
    if str(path) in PRESETS:
        return
    if os.path.isdir(path):
        is_model = os.path.exists(path / "config.json")
        use, key = ("tune it", "model.init") if is_model else ("train on its text", "data.path")
        raise XtrainError(
            f"{path} holds no run to continue. To {use}, name a config and add {key}={path}"
        )
    if os.path.exists(path):
        return
    if "=" in str(path):
        raise XtrainError(f"expected a config before {path}: a TOML file, or a preset's name")
    if path.suffix == ".toml" or os.path.isdir(os.path.dirname(path)):
        raise XtrainError(f"there is no config file or run folder {path} (from {os.getcwd()})")
