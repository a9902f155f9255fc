"""From what `data.path` says to a list of files on this machine."""

import glob
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from urllib.parse import urlsplit

from xtrain.data.cache import cached
from xtrain.errors import XtrainError

BUILTIN = "builtin:python"
_WILDCARD = re.compile(r"[*?[{]")
_ESCAPED = re.compile(r"\[([*?[])\]")
_LITTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}


def find_files(source: str, key: str, sha256: str = "") -> list[Path]:
    """The files that `source` names, in an order that is the same on every system."""
    if source == BUILTIN:
        files = list(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    elif is_url(source):
        files = [download(source, sha256)]
    elif os.path.isdir(path := os.path.expanduser(source)):
        files = _shards_in(Path(path))
        if not files:
            files = walk(path)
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
    named = (file for file in folder.glob("[!.]*.bin") if split_of(file) in ("train", "val"))
    return [inside(file) for file in named if file.is_file()]


def _matching(pattern: str) -> list[Path]:
    names = list(_glob(pattern))
    if not names:  # braces are read as a choice only if no file has them in its name
        names = _alternatives(pattern)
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


def _alternatives(pattern: str) -> list[str]:
    """The matches of a glob that ends in a choice, such as *.{md,txt}."""
    found = re.fullmatch(r"(.*)\{([^{}]*)\}", pattern)
    if found is None:
        return []
    start, choices = found.groups()
    return [name for choice in choices.split(",") for name in _glob(start + choice)]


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
