"""Where xtrain keeps what it can make again, and how it writes a file without ever tearing it."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xtrain.errors import XtrainError

__all__ = ["cache_dir", "replace_atomically"]
PATIENCE = 10.0  # seconds to wait for a file that another program has open


class InUse(XtrainError, PermissionError):
    """Windows replaces no file while it is open."""


def cache_dir() -> Path:
    """$XTRAIN_CACHE, or the system's usual cache folder. It may not exist yet."""
    if chosen := os.environ.get("XTRAIN_CACHE"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("xtrain")


@contextmanager
def replace_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only once it is whole and on the disk.

    A crash at any moment leaves the old file or the new one. The temporary name keeps the suffix,
    for libraries that choose a format by it.
    """
    path = Path(path)
    temporary = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        temporary.touch()
        usual = temporary.stat().st_mode
        yield temporary
        with suppress(OSError):  # safetensors makes files that only their owner can read
            temporary.chmod(usual)
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        _replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _replace(new: Path, old: Path) -> None:
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            new.replace(old)
            return
        except PermissionError as error:
            if time.monotonic() >= deadline:
                why = error.strerror or error
                raise InUse(f"cannot replace {old}, which a program may have open: {why}") from None
            time.sleep(0.05)
