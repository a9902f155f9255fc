"""Which of the files that a path names are read, and which of those are held out."""

import filecmp
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from xtrain.config import DataConfig
from xtrain.data import formats
from xtrain.data.sources import BUILTIN, find_files, is_run, root_of, split_of, walk
from xtrain.errors import XtrainError

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_BACKUP = re.compile(r"~\$.*|.*~|#.*#|.*\.(bak\d*|backup|bkp|old|orig|rej|save|sw[op]|te?mp)", re.I)
_DESCRIPTION = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?|dataset_(infos?|dict)\.json", re.I)


def named(files: Sequence[Path], most: int = 3) -> str:
    more = f" and {len(files) - most:,} more" if len(files) > most else ""
    return ", ".join(file.name for file in files[:most]) + more


def describe_splits(train: str, val: str, val_fraction: float) -> tuple[str, str]:
    """`Corpus.sources`, from the words for each split's files. `val` is "" if it has none."""
    if not val:
        val = f"the last {100 * val_fraction:g}%" if val_fraction else "nothing"
    return f"train on {train}", f"hold out {val}"


def are_shards(files: list[Path]) -> bool:
    return all(file.suffix == ".bin" for file in files)


@dataclass
class Selection:
    """The files of one source, each text once. `notes` says what was left out."""

    source: str
    files: list[Path]
    notes: list[str] = field(default_factory=list)

    def leave_out(self, unwanted: Iterable[Path], why: str) -> None:
        """Drop these files, unless they are all that there is: then they are what was meant."""
        unwanted = set(unwanted)
        kept = [file for file in self.files if file not in unwanted]
        gone = [file for file in self.files if file in unwanted]
        if kept and gone:
            self.files = kept
            self.notes.append(f"left out, as {why}: {named(gone)}")

    def by_split(self) -> dict[str, list[Path]]:
        """The files that are named as a data set's "val" and "test" splits."""
        splits = self._split_of_each_file()
        return {name: [f for f in splits if splits[f] == name] for name in ("val", "test")}

    def _split_of_each_file(self) -> dict[Path, str | None]:
        if are_shards(self.files):
            return {file: split_of(file) for file in self.files}
        if len(self.files) == 1 or self.source == BUILTIN:
            return {}
        # Notes may speak of trains and tests, so two names must differ in that word alone.
        root = root_of(self.source)
        labels = {file: _label(os.path.relpath(file, root)) for file in self.files}
        splits_with = Counter(words for split, words in set(labels.values()) if split)
        return {file: split for file, (split, words) in labels.items() if splits_with[words] > 1}


def select(source: str, key: str, sha256: str = "") -> Selection:
    """The files to read from `source`. `key` is what a message calls the source."""
    found = Selection(source, find_files(source, key, sha256))
    if len(found.files) > 1 and source != BUILTIN:
        found.leave_out(_backups_and_runs(found.files, root_of(source)), "backups or a run's files")

    splits = found.by_split()
    held_out = {*splits["val"], *splits["test"]}
    found.leave_out(_second_names(found.files, held_out), "links to what is read already")

    has_records = any(formats.suffix_of(file) in formats.SUFFIXES for file in found.files)
    if held_out or has_records:
        descriptions = (file for file in found.files if _DESCRIPTION.fullmatch(file.name))
        found.leave_out(descriptions, "no part of the data set")

    if os.path.isdir(os.path.expanduser(source)) and are_shards(found.files):
        found.notes += _note_on_files_beside(found.files, root_of(source))
    return found


def train_and_val(data: DataConfig) -> tuple[Selection, Selection]:
    """No file is in both. The second has no files if the end of the first is to be held out."""
    train = select(data.path, "data.path", data.sha256)
    splits = train.by_split()
    train.leave_out(splits["test"], "the test split")
    if data.val_path:
        sha256 = data.sha256 if data.val_path == data.path else ""
        val = select(data.val_path, "data.val_path", sha256)
        if named_as_val := val.by_split()["val"]:
            val.files = named_as_val
        _keep_apart(train, val)
    elif data.val_fraction and 0 < len(splits["val"]) < len(train.files):
        val = Selection(data.path, splits["val"])
        held_out = set(val.files)
        train.files = [file for file in train.files if file not in held_out]
        _keep_apart(train, val)
    else:
        val = Selection("", [])
    train.leave_out(splits["val"], "the validation split")
    return train, val


def _backups_and_runs(files: list[Path], root: Path) -> list[Path]:
    @cache
    def is_unwanted(folder: Path) -> bool:
        if folder in (root, folder.parent):
            return False
        if _BACKUP.fullmatch(folder.name) or is_run(folder):
            return True
        return is_unwanted(folder.parent)

    return [file for file in files if _BACKUP.fullmatch(file.name) or is_unwanted(file.parent)]


def _second_names(files: list[Path], held_out: set[Path]) -> set[Path]:
    """One of a file's names stays: a held-out name before any other, then one that is no link."""
    preferred: dict[object, Path] = {}
    for file in sorted(files, key=lambda file: (file not in held_out, file.is_symlink())):
        preferred.setdefault(_identity(file), file)
    return set(files) - set(preferred.values())


def _note_on_files_beside(shards: list[Path], folder: Path) -> list[str]:
    unread = [
        file
        for file in sorted(set(walk(str(folder))) - set(shards))
        if file.name not in ("shards.json", "tokenizer.json", "meta.pkl")
        and file.suffix not in (".index", ".turns")
    ]
    return [f"not read, since the folder holds token shards: {named(unread)}"] if unread else []


def _keep_apart(train: Selection, val: Selection) -> None:
    """Leave the validation files, and copies of them, out of the training files."""
    held_out = set(map(_identity, val.files))
    shared = [file for file in train.files if _identity(file) in held_out]
    if len(shared) == len(train.files):
        raise XtrainError(
            f"data.val_path holds out all of data.path ({named(shared)}). Name other files, or "
            'set data.val_path="" to hold out the last data.val_fraction'
        )
    train.leave_out(shared, "held out by data.val_path")
    if are_shards(train.files):  # they are large, and mostly of one size: too slow to compare
        return
    copies = _copies(train.files, val.files)
    if len(copies) == len(train.files):
        train.notes.append("the held-out text is a copy of the training text, so it tests nothing")
    train.leave_out(copies, "copies of held-out files")


def _copies(files: list[Path], originals: list[Path]) -> set[Path]:
    by_size: dict[int, list[Path]] = {}
    for original in originals:
        by_size.setdefault(original.stat().st_size, []).append(original)
    return {
        file
        for file in files
        for original in by_size.get(file.stat().st_size, [])
        if filecmp.cmp(file, original, shallow=False)
    }


def _identity(file: Path) -> object:
    """A value that is equal for all the names of one file."""
    stat = file.stat()
    if not stat.st_ino:  # some file systems number no files
        return os.path.realpath(file)
    return stat.st_dev, stat.st_ino


def _label(path: str) -> tuple[str | None, tuple[str, ...]]:
    """A path's split and its other words: en/wiki.valid-001.txt is "val", ("en", "wiki")."""
    parts = list(Path(formats.uncompressed_name(path)).parts)
    name = Path(parts[-1])
    if name.suffix[1:] not in _SPLIT_WORDS:
        parts[-1] = name.stem
    for depth, part in enumerate(parts):
        without_hashes = re.sub(r"[0-9a-f]{16,}", "", part)
        words = re.findall(r"[^\W\d_]+", without_hashes)
        if splits := [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]:
            other_words = [word for word in words if word not in _SPLIT_WORDS and word != "of"]
            return splits[0], (*parts[:depth], *other_words)
    return None, ()
