"""From what `data.path` and `data.val_path` say to the files of each split."""

import filecmp
import glob
import hashlib
import os
import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import urlsplit

from xtrain.config import DataConfig
from xtrain.data import formats
from xtrain.data.cache import cached
from xtrain.errors import XtrainError

BUILTIN = "builtin:python"
_WILDCARD = re.compile(r"[*?[{]")
_ESCAPED = re.compile(r"\[([*?[])\]")
_LITTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_BACKUP = re.compile(r"~\$.*|.*~|#.*#|.*\.(bak\d*|backup|bkp|old|orig|rej|save|sw[op]|te?mp)", re.I)
_DESCRIPTION = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?|dataset_(infos?|dict)\.json", re.I)


# ---- Finding the files ----


def find_files(source: str, key: str, sha256: str = "") -> list[Path]:
    """The files that `source` names, in an order that is the same on every system."""
    if source == BUILTIN:
        files = list(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    elif is_url(source):
        files = [download(source, sha256)]
    elif os.path.isdir(path := os.path.expanduser(source)):
        files = _shards_in(Path(path)) or walk(path)
    elif os.path.isfile(path):
        files = [Path(path)]
    elif os.path.exists(path):
        raise XtrainError(f"{key}: {source} is not a regular file, and text is read more than once")
    else:
        files = _matching(path)
    if not files:
        raise XtrainError(f"{key}: found no file at {source} (from {os.getcwd()})")
    return sorted(files, key=lambda file: file.parts)


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def root_of(source: str) -> Path:
    """A folder itself, or what comes before a glob's first wildcard."""
    if os.path.exists(path := Path(os.path.expanduser(source))):
        return path
    # A run stores a glob under an escaped folder, in which "[[]" stands for "[".
    plain = takewhile(lambda part: not _WILDCARD.search(_ESCAPED.sub("", part)), path.parts)
    return Path(*(_ESCAPED.sub(r"\1", part) for part in plain))


def is_run(folder: Path) -> bool:
    return (folder / "config.toml").exists() and (folder / "metrics.jsonl").exists()


def split_of(shard: Path) -> str | None:
    """Whether a name such as fineweb_val_000000.bin says "val", "train" or "test"."""
    words = set(re.split("[^a-z]+", shard.stem.lower()))
    if words & {"val", "valid", "validation"}:
        return "val"
    if "train" in words:
        return "train"
    if "test" in words:
        return "test"
    return None


def inside(path: Path) -> Path:
    """A file that was found in a folder, rather than named, may not lead out of it."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(path.parent)):
        raise XtrainError(f"{path} is a link that leads out of its folder: copy the file there")
    return path


def _shards_in(folder: Path) -> list[Path]:
    shards = (file for file in folder.glob("[!.]*.bin") if split_of(file) in ("train", "val"))
    return [inside(file) for file in shards if file.is_file()]


def _matching(pattern: str) -> list[Path]:
    names = list(_glob(pattern))
    # Braces, as in *.{md,txt}, are read as a choice only if no file has them in its name.
    braces = re.fullmatch(r"(.*)\{([^{}]*)\}", pattern)
    if braces and not names:
        start, choices = braces.groups()
        names = [name for choice in choices.split(",") for name in _glob(start + choice)]
    paths = set(map(Path, names))
    return [path for path in paths if path.is_file() and _LITTER.isdisjoint(path.parts)]


def _glob(pattern: str) -> Iterator[str]:
    """As `glob`, except that `**` does not follow a link back to a folder that it came through."""
    parts = Path(pattern).parts
    if "**" not in parts:
        yield from glob.iglob(pattern)
        return
    at = parts.index("**")
    after = parts[at + 1 :] or ("*",)
    for top in glob.iglob(os.path.join(Path(*parts[:at]), "")):
        for folder in _folders_below(Path(top), ancestors=[]):
            yield from _glob(os.path.join(glob.escape(str(folder)), *after))


def _folders_below(folder: Path, ancestors: list[Path]) -> Iterator[Path]:
    real = Path(os.path.realpath(folder))
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    yield folder
    for child in glob.iglob(os.path.join(glob.escape(str(folder)), "*", "")):
        yield from _folders_below(Path(child), [*ancestors, real])


def walk(folder: str) -> list[Path]:
    """The files in a folder and below, less hidden files, the system's, and run folders."""

    def wanted(name: str) -> bool:
        return not (name.startswith((".", "~$")) or name.endswith("~") or name in _LITTER)

    def refuse(error: OSError) -> None:
        raise error

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        if parent != folder and is_run(Path(parent)):  # such as this run's own
            folders.clear()
            continue
        folders[:] = filter(wanted, folders)
        files += [Path(parent, name) for name in names if wanted(name)]
    return [file for file in files if file.is_file()]


def download(url: str, sha256: str = "") -> Path:
    """Fetch `url` once. The copy keeps its suffixes, which say how to read it."""
    sha256 = sha256.lower()
    try:
        last_part = urlsplit(url).path.rpartition("/")[2]
        name = "download-" + re.sub(r"[^\w.-]", "_", last_part)[-50:]
        folder = cached("downloads", (url, sha256), lambda new: _fetch(url, new / name, sha256))
    except ValueError as error:
        raise XtrainError(f"{url} is not a valid URL: {error}") from None
    return folder / name


def _fetch(url: str, path: Path, sha256: str) -> None:
    import pooch  # these are slow to import, and most runs download nothing
    import requests

    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16)
    with path.open("w+b") as file:
        try:
            downloader(url, file, None)
        except requests.RequestException as error:
            raise XtrainError(f"cannot download {url}: {error}") from None
        if sha256:
            file.seek(0)
            found = hashlib.file_digest(file, "sha256").hexdigest()
            if found != sha256:
                raise XtrainError(f"{url} has SHA-256 {found}, but data.sha256 is {sha256}")


# ---- Choosing which of them to read, and which are for validation ----


def named(files: Sequence[Path], most: int = 3) -> str:
    more = f" and {len(files) - most:,} more" if len(files) > most else ""
    return ", ".join(file.name for file in files[:most]) + more


def describe_splits(train: str, val: str, val_fraction: float) -> tuple[str, str]:
    """`Corpus.sources`, from the words for each split's files. `val` is "" if it has none."""
    if not val:
        val = f"the last {100 * val_fraction:g}%" if val_fraction else "nothing"
    return f"train on {train}", f"validate on {val}"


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
        splits = {}
        if are_shards(self.files):
            splits = {file: split_of(file) for file in self.files}
        elif len(self.files) > 1 and self.source != BUILTIN:
            # Notes may speak of trains and tests, so two names must differ in that word alone.
            root = root_of(self.source)
            labels = {file: _label(os.path.relpath(file, root)) for file in self.files}
            splits_with = Counter(words for split, words in set(labels.values()) if split)
            splits = {f: split for f, (split, words) in labels.items() if splits_with[words] > 1}
        return {name: [f for f in splits if splits[f] == name] for name in ("val", "test")}


def select(source: str, key: str, sha256: str = "") -> Selection:
    """The files to read from `source`. `key` is what a message calls the source."""
    found = Selection(source, find_files(source, key, sha256))
    if len(found.files) > 1 and source != BUILTIN:
        found.leave_out(_backups_and_runs(found.files, root_of(source)), "backups or a run's files")

    splits = found.by_split()
    val_and_test = {*splits["val"], *splits["test"]}
    found.leave_out(_second_names(found.files, val_and_test), "links to what is read already")

    has_records = any(formats.suffix_of(file) in formats.SUFFIXES for file in found.files)
    if val_and_test or has_records:
        descriptions = (file for file in found.files if _DESCRIPTION.fullmatch(file.name))
        found.leave_out(descriptions, "no part of the data set")

    if os.path.isdir(os.path.expanduser(source)) and are_shards(found.files):
        unread = [
            file
            for file in sorted(set(walk(str(root_of(source)))) - set(found.files))
            if file.name not in ("shards.json", "tokenizer.json", "meta.pkl")
            and file.suffix not in (".index", ".turns")
        ]
        if unread:
            found.notes.append(f"not read, since the folder holds token shards: {named(unread)}")
    return found


def train_and_val(data: DataConfig, key: str) -> tuple[Selection, Selection]:
    """No file is in both. The second has no files if validation takes the end of the first.

    `key` is what a message calls `data.path`.
    """
    train = select(data.path, key, data.sha256)
    splits = train.by_split()
    train.leave_out(splits["test"], "the test split")
    if data.val_path:
        sha256 = data.sha256 if data.val_path == data.path else ""
        val = select(data.val_path, "data.val_path", sha256)
        if named_as_val := val.by_split()["val"]:
            val.files = named_as_val
        _keep_apart(train, val, key)
    elif data.val_fraction and 0 < len(splits["val"]) < len(train.files):
        val = Selection(data.path, splits["val"])
        val_files = set(val.files)
        train.files = [file for file in train.files if file not in val_files]
        _keep_apart(train, val, key)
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


def _second_names(files: list[Path], val_and_test: set[Path]) -> set[Path]:
    """One of a file's names stays: a validation or test name first, then one that is no link."""
    preferred: dict[object, Path] = {}
    for file in sorted(files, key=lambda file: (file not in val_and_test, file.is_symlink())):
        preferred.setdefault(_identity(file), file)
    return set(files) - set(preferred.values())


def _keep_apart(train: Selection, val: Selection, key: str) -> None:
    """Leave the validation files, and copies of them, out of the training files."""
    val_identities = set(map(_identity, val.files))
    shared = [file for file in train.files if _identity(file) in val_identities]
    if len(shared) == len(train.files):
        raise XtrainError(
            f"data.val_path holds out all of {key} ({named(shared)}). Name other files, or "
            'set data.val_path="" to hold out the last data.val_fraction'
        )
    train.leave_out(shared, "validation files that data.val_path names")
    if are_shards(train.files):  # they are large, and mostly of one size: too slow to compare
        return
    train.leave_out(_copies(train.files, val.files), "copies of validation files")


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
