"""What a config must be like for its run to continue, on another day and from another place."""

import glob
import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from xtrain.checkpoint import BEST, LAST, Checkpoint, Groups
from xtrain.config import Config, apply_overrides, config_from_dict, config_to_dict, load_config
from xtrain.config.family import file_of
from xtrain.config.loading import parse_overrides
from xtrain.config.parsing import as_override, read_toml
from xtrain.data.cache import digest
from xtrain.data.sources import BUILTIN, find_files, is_url
from xtrain.errors import XtrainError
from xtrain.optim import Optimizer
from xtrain.run import folder
from xtrain.user_model.interface import check_growth

# What a checkpoint's tensors and tokenizer depend on. Every other key may change, and the
# context may grow.
FIXED = ("model.", "optim.name", "data.tokenizer", "data.vocab_size", "train.seed")
FREE = ("model.dropout", "model.balance")
_DATA = ("data.path", "data.val_path", "train.task")
_AT_START = ("data.tokenizer", "model.init")  # a checkpoint takes their place
_PATHS = (*_DATA, *_AT_START, "compute.tuning")


def read_config(file: Path, saved: Config, overrides: Sequence[str]) -> Config:
    """A key that the file has lost keeps the value in the checkpoint, and not its default."""
    sections: dict[str, Any] = config_to_dict(saved)
    for name, keys in (read_toml(file) if file.exists() else {}).items():
        sections[name] = sections.get(name, {}) | keys if isinstance(keys, dict) else keys
    return config_from_dict(sections | parse_overrides(overrides))


def lost_keys(file: Path) -> list[str]:
    """Those that a run's config.toml lacks."""
    sections = read_toml(file)
    lists = ("optim.groups", "data.mix")  # these are written only if they have entries
    optional = (*lists, "train.minutes", "train.auto")  # a run has settled those two
    places = (key.split(".") for key in _flat(Config()) if key not in optional)
    return [f"{name}.{key}" for name, key in places if key not in sections.get(name, {})]


def groups_of(optimizer: Optimizer) -> Groups:
    """What a checkpoint records, so that other groups from Python are noticed."""
    return {name: (group.lr, group.weight_decay) for name, group in optimizer.groups.items()}


def changed_groups(saved: Checkpoint, groups: Groups) -> str:
    """A sentence, or ""."""
    if not saved.groups and {"groups", "optimizer"} & set(saved.custom_parts):
        return ""  # it may have had groups, which not every checkpoint records
    changed = sorted({name for name, _ in saved.groups.items() ^ groups.items()})
    if not changed:
        return ""
    old, new = (x.get(changed[0], (None, None)) for x in (saved.groups, groups))
    return (
        f"the groups have changed for {len(changed)} of the parameters: the (lr, weight_decay) of "
        f"{changed[0]} was {tuple(old)}, and is now {tuple(new)}"
    )


def check_unchanged(saved: Checkpoint, config: Config) -> None:
    old, new = _flat(anchored(saved.config)), _flat(config)
    if not config.model.is_stock and (saved.model_from_python or not saved.config.model.is_stock):
        del new["model.family"]  # a class may move. Its source and its weights say if it changed
    if config.model.context > saved.config.model.context:
        if not saved.model_from_python:
            check_growth(saved.config.model, config.model.context, "this run")
        del new["model.context"]
    for key, value in new.items():
        texts = {json.dumps(x, sort_keys=True) for x in (value, old[key])}  # an option may be NaN
        if len(texts) > 1 and key.startswith(FIXED) and key not in FREE:
            raise XtrainError(
                f"{key} cannot change when a run continues: it was {old[key]!r}, "
                f"and is now {value!r}"
            )
    if config.train.steps < saved.step:
        raise XtrainError(
            f"train.steps = {config.train.steps}, but the run is already at step {saved.step}"
        )


def check_never_saved(path: Path) -> None:
    """A run with no checkpoint starts again, which erases its metrics. So it must have had none."""
    if (path / folder.UNSAVED).exists():
        return
    train, reached = load_config(path / folder.CONFIG).train, folder.last_step(path)
    first_save = min(train.steps, train.save_every or train.steps)
    if reached >= first_save or (path / folder.PLOT).exists():  # a stop saves, and then draws
        best = path / BEST
        advice = f", and model.init={best} for its best weights" if best.exists() else ""
        raise XtrainError(
            f"{path} reached step {reached:,}, but its {LAST} is gone. Put it back, or "
            f"start a new run from {path / folder.CONFIG} with another run.dir{advice}"
        )


def anchored(config: Config) -> Config:
    """Make paths absolute, so that the run continues from any working directory."""
    changes = []
    for key, value in _paths(config).items():
        if key in _DATA:
            changes.append(f"{key}={_absolute(value)}")
        elif os.path.exists(path := os.path.expanduser(value)) or key == "compute.tuning":
            changes.append(f"{key}={os.path.abspath(path)}")
    mix = [
        entry | {key: _absolute(path) for key, path in _paths_in(entry).items()}
        for entry in config.data.mix
    ]
    changes.append(f"data.mix={as_override(mix)}")
    if file := file_of(family := config.model.family):
        changes.append(f"model.family={file}:{family.rpartition(':')[2]}")
    return apply_overrides(config, changes)


def _absolute(source: str) -> str:
    if is_url(source):
        return source
    if os.path.exists(path := os.path.expanduser(source)):
        return os.path.abspath(path)
    # It is a glob, but not by the brackets of where we are.
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()), path))


def path_digests(config: Config, saved: bool, skip: Collection[str]) -> dict[str, str]:
    """For each `key=path` in use, a digest of its files' inode numbers.

    A stranger cannot know those. So a folder that can show them was given these files here, and
    one from elsewhere cannot make us read or write files of its author's choosing.
    """
    found = {}
    for key, value in _paths(config).items():
        if key in skip or (saved and key in _AT_START):
            continue
        found[f"{key}={value}"] = digest(key, value, _inodes(key, value))
    paths = [path for entry in config.data.mix for path in _paths_in(entry).values()]
    if paths and "data.mix" not in skip:  # its weights are free to change
        inodes = [_inodes("data.mix", path) for path in paths]
        found[f"data.mix={as_override(config.data.mix)}"] = digest("data.mix", paths, inodes)
    return found


def _inodes(key: str, value: str) -> list[int]:
    if key in (*_DATA, "data.mix") and not is_url(value):
        files = find_files(value, key)
    else:  # a tuning file gets replaced, and a URL or a hub name is no file at all
        file = os.path.dirname(value) if key == "compute.tuning" else value
        files = [Path(file if os.path.exists(file) else os.path.expanduser("~"))]
    return [file.stat().st_ino for file in files if file.exists()]


def _paths_in(entry: dict[str, Any]) -> dict[str, str]:
    """Of one corpus in data.mix."""
    keys = [key for key in ("path", "val_path") if entry.get(key, "") not in ("", BUILTIN)]
    return {key: entry[key] for key in keys}


def _paths(config: Config) -> dict[str, str]:
    """The keys that name something which does not come with xtrain."""
    ours = dict.fromkeys(_DATA, (BUILTIN,)) | {"data.tokenizer": ("byte", "char", "bpe")}
    values = _flat(config)
    if config.data.mix:
        values["data.path"] = ""  # it is not read
    return {key: values[key] for key in _PATHS if values[key] not in ("", *ours.get(key, ()))}


def _flat(config: Config) -> dict[str, Any]:
    sections = config_to_dict(config).items()
    return {f"{name}.{key}": value for name, values in sections for key, value in values.items()}
