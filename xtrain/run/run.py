"""A trainer tied to a run folder: starting a run, continuing one, and saving it."""

import contextlib
import importlib.util
import math
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec

from xtrain import backend, checkpoint, parallel
from xtrain.config import (
    Config,
    RunConfig,
    apply_overrides,
    config_to_toml,
    load_config,
)
from xtrain.config.loading import PRESETS, changed_keys, parse_overrides, typed_keys
from xtrain.errors import XtrainError
from xtrain.files import InUse
from xtrain.run import folder, resume, unused
from xtrain.run.base import Base
from xtrain.run.folder import BEST, CONFIG, LAST, LOCK, METRICS, ORIGIN, UNSAVED
from xtrain.run.task import Task
from xtrain.trainer import Trainer
from xtrain.user_model import own, permission
from xtrain.user_model.likeness import is_stock

_NOTHING_TO_ADAPT = (
    "model.lora without model.init: unless the model loads weights of its own, the adapters train "
    "over random ones that stay frozen, and learn little. Name a model to tune as model.init"
)


class Run(contextlib.ExitStack):
    """The folder is locked until the `with` ends. Of several ranks, only the first writes to it."""

    def __init__(self, source: Config | str | Path, overrides: Sequence[str], **parts: Any) -> None:
        super().__init__()
        self.world, self.parts = parallel.world(), {k: v for k, v in parts.items() if v is not None}
        self.custom_parts = sorted(self.parts.keys() & set(get_args(checkpoint.Part)))
        self._unused_keys = ("data.path", "data.val_path", "data.tokenizer") * (
            "corpus" in self.custom_parts
        )
        self.remarks: list[str] = []
        self._given = set(parse_overrides(overrides))  # keys that the user set for this start
        self._former_families: list[str] = []  # what the folder's checkpoints may call the class
        self.best, self.saved_step, self._began = math.inf, 0, time.perf_counter()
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
        if os.path.abspath(self.folder) in (config.data.path, config.data.val_path):
            raise XtrainError(f"run.dir = {config.run.dir!r} is the data's folder. Choose another")

    def _build(self, config: Config, before: Config | None = None, **more: Any) -> None:
        """A key also counts as given if it differs from the config `before`, or the default."""
        if config.train.tensorboard and not importlib.util.find_spec("tensorboardX"):
            raise XtrainError("train.tensorboard = true needs: pip install tensorboardX")
        self.trainer = Trainer(config, **self.parts | more)
        given = self._given | changed_keys(before or Config(), config)
        self.remarks += self.trainer.remarks + unused.notes(self.trainer, config, given, self.parts)
        model, sizes = self.trainer.model, self.trainer.config.model
        with backend.use(self.trainer.settings):
            self._stock = "model" in self.parts and is_stock(model, sizes)
        try:
            if config.train.sample_tokens:
                self.trainer.corpus.tokenizer.encode(config.train.prompt)
        except XtrainError as error:
            raise XtrainError(f"train.prompt: {error}") from None
        self.task = Task(self.trainer) if config.train.task else None
        self.remarks += self.task.notes if self.task else []

    def _reopen(self, path: Path, overrides: Sequence[str]) -> None:
        self.folder = path
        self.world.first(lambda: self.enter_context(folder.locked(path)))
        has = self.world.first(lambda: {name for name in (CONFIG, LAST) if (path / name).exists()})
        best = self.world.first(self._read_best)
        saved = checkpoint.load(path / LAST, own_model=True) if LAST in has else None
        if saved and CONFIG not in has:
            config = apply_overrides(saved.config, overrides)
        else:
            config = load_config(path / CONFIG, overrides)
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
        if best and self._measures_alike(*best[:2]):
            self.best = best[2]

    def _with_allowed_class(self, config: Config, home: Path, named: Any) -> Config:
        """The folder `home` gave this config, and only the user can ask for code to be run."""
        family = config.model.family
        if config.model.is_stock or "model.family" in named:
            return config
        if not (allowed := self.world.first(lambda: permission.allowed(home, family))):
            raise permission.refusal(home, family)
        return apply_overrides(config, [f"model.family={allowed}"])

    def _read_best(self) -> tuple[str, int, float] | None:
        """The corpus and the `train.eval_tokens` of the lowest validation loss, and that loss."""
        try:
            if (self.folder / BEST).exists():
                best = checkpoint.load(self.folder / BEST, own_model=True)
                self._former_families.append(best.model_name)
                if best.val_loss is not None:
                    return best.corpus, best.config.train.eval_tokens, best.val_loss
        except XtrainError as error:
            self.remarks.append(f"{error}. The next evaluation replaces it")
        return None

    def _measures_alike(self, fingerprint: str, eval_tokens: int) -> bool:
        """Whether the coming evaluations will score the same tokens."""
        corpus, caps = self.trainer.corpus, (eval_tokens, self.trainer.config.train.eval_tokens)
        if corpus.val is None or corpus.fingerprint != fingerprint:
            return False
        context = self.trainer.config.model.context
        return (
            caps[0] == caps[1] or len({len(corpus.val.windows(context, x)[0]) for x in caps}) == 1
        )

    def _check_origin(
        self, config: Config, saved: checkpoint.Checkpoint | None, named: Any
    ) -> None:
        origin = folder.origin(self.folder)
        for part in {*origin.custom_parts, *(saved.custom_parts if saved else [])} - set(
            self.custom_parts
        ):
            replaced = {
                "corpus": "data.path" in named,
                "model": not config.model.is_stock and "model.family" in named,
            }
            if not replaced.get(part):
                raise XtrainError(
                    f"{self.folder} was trained with a custom {part}. "
                    f"Continue it from Python: train(folder, {part}=...)"
                )
        digests = resume.path_digests(config, bool(saved), skip=[*named, *self._unused_keys])
        if unknown := [
            words for words, digest in digests.items() if digest not in origin.path_digests
        ]:
            raise XtrainError(
                f"{self.folder} names files that it has not used on this machine, or that have "
                "been replaced. If it should use them, add to the command: "
                f"{folder.quoted(unknown)}"
            )

    def _restore(self, config: Config, saved: checkpoint.Checkpoint) -> None:
        # The checkpoint takes the place of `model.init`, which need not be there any more.
        without_init, before = (
            apply_overrides(config, ["model.init="]),
            resume.anchored(saved.config),
        )
        self._build(without_init, before, tokenizer=saved.tokenizer)
        trainer = self.trainer
        trainer.config.model.init = config.model.init
        self._former_families.append(saved.model_name)
        if change := own.changed_sources(trainer.model, saved.sources):
            self.remarks.append(change)
        try:
            with backend.use(trainer.settings):
                trainer.model.load_state_dict(saved.weights)
                trainer.optimizer.load_state_dict(saved.optimizer)
                if trainer._loss_scale and saved.loss_scale:
                    backend.write(trainer._loss_scale.state, saved.loss_scale)
        except XtrainError as error:
            why = f"{error}; {change}" if change else error
            raise XtrainError(f"cannot continue from {self.folder / LAST}: {why}") from None
        trainer.steps = self.saved_step = saved.step
        self._began -= saved.seconds
        if trainer.corpus.fingerprint != saved.corpus:
            self.remarks.append("the corpus is not the one that this run has trained on so far")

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
        with contextlib.suppress(XtrainError):
            if load_config(self.folder / CONFIG) == config:
                return  # and the user's comments stay
        folder.write(self.folder / CONFIG, config_to_toml(config).encode())

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def log(self, line: dict[str, Any]) -> None:
        """Add a line to the metrics, and keep the weights if they are the best so far."""
        if self.world.rank == 0:
            more = {"batch": self.trainer.config.train.batch, "seconds": round(self.seconds, 3)}
            folder.log(self.folder, line | more)
            if line.get("val_loss", math.inf) < self.best:
                with self._unless_in_use():
                    self._save(BEST, line["val_loss"])
                    self.best = line["val_loss"]

    def save(self, final: bool = True) -> None:
        with contextlib.nullcontext() if final else self._unless_in_use():
            self.world.first(lambda: self._save(LAST))
            self.saved_step = self.trainer.steps

    @contextlib.contextmanager
    def _unless_in_use(self) -> Iterator[None]:
        """A program that keeps a checkpoint open is no reason to end a run."""
        try:
            yield
        except InUse as error:
            if self.world.rank == 0:
                warnings.warn(f"{error}. Step {self.trainer.steps:,} is not in it", stacklevel=1)

    def _save(self, name: str, val_loss: float | None = None) -> None:
        trainer = self.trainer
        with backend.use(trainer.settings):
            saved = checkpoint.Checkpoint(
                config=trainer.config,
                tokenizer=trainer.corpus.tokenizer,
                step=trainer.steps,
                weights=self._base.rest_of(trainer.model),
                base=self._base.checksum,
                optimizer=trainer.optimizer.state_dict() if name == LAST else {},
                corpus=trainer.corpus.fingerprint,
                seconds=self.seconds,
                val_loss=val_loss,
                custom_parts=self.custom_parts,
                sources=own.sources_of(trainer.model),
                stock=self._stock,
                loss_scale=trainer._loss_scale.saved() if trainer._loss_scale else None,
                buffers=dict(trainer.model.named_buffers()),
            )
        checkpoint.save(self.folder / name, saved)
        if name == LAST:
            (self.folder / UNSAVED).unlink(missing_ok=True)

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
