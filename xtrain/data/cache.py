"""Folders of work that is done once, however many processes want it or are killed doing it."""

import contextlib
import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from xtrain.errors import XtrainError
from xtrain.files import cache_dir

QUIET_WAIT_SECONDS = 2.0  # a longer wait for a lock gets a warning


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def identify(files: Iterable[Path]) -> list[tuple]:
    """Facts that change whenever a file does, and cost no reading."""
    stats = ((os.path.abspath(file), _stat(file)) for file in files)
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]


def _stat(path: Path) -> os.stat_result:
    """On Windows, the ctime of a path is when its file was made. That of an open file is when it
    last changed, as elsewhere."""
    if not path.is_file():  # opening a named pipe would wait for a writer
        return path.stat()
    with path.open("rb", buffering=0) as file:
        return os.fstat(file.fileno())


def cached(kind: str, key: object, fill: Callable[[Path], object]) -> Path:
    """The folder that `fill` makes. `key` is JSON that holds all that the content depends on.

    The folder has another name until it is whole.
    """
    folder = cache_dir() / kind / digest(key)[:24]
    if os.path.isdir(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder.with_suffix(".lock")):
            if not folder.is_dir():
                _fill_and_rename(folder, fill)
    except OSError as error:
        raise XtrainError(
            f"cannot write to the cache in {folder.parent}: {error.strerror or error}. "
            "Set XTRAIN_CACHE to use another folder"
        ) from None
    return folder


def _locked(path: Path) -> contextlib.AbstractContextManager:
    """The system releases the lock if its holder dies, but only on a filesystem that has flock."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        return lock.acquire(timeout=QUIET_WAIT_SECONDS)
    except NotImplementedError as error:  # an older filelock, where there is no flock
        raise OSError(error) from None
    except Timeout:
        warnings.warn(
            "waiting for another process that is preparing the same data. If there is none, on any "
            f"machine, delete {path}: on a filesystem without flock it outlives a killed process",
            stacklevel=1,
        )
        return lock.acquire()


def _fill_and_rename(folder: Path, fill: Callable[[Path], object]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    partial.mkdir()
    try:
        fill(partial)
        for path in partial.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
