"""Filling a folder so that it gets all of its files or none, even if the process is killed.

The files are written to a hidden draft beside the folder, which then takes the folder's name. But a
folder that exists may be a mount, or a shell's working directory. So it stays: the draft is made
inside it, and the files move up, with the config last.
"""

import contextlib
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

from xtrain.errors import XtrainError
from xtrain.hub.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from xtrain.hub.folder import CONFIG, GENERATION, SETTINGS, TOKENIZER, WEIGHTS

_IN_ORDER = (WEIGHTS, ADAPTER_WEIGHTS, TOKENIZER, SETTINGS, GENERATION, CONFIG, ADAPTER_CONFIG)


def require_empty(folder: Path) -> None:
    """What a killed export left does not count."""
    empty = folder.is_dir() and set(folder.iterdir()) <= set(_leftovers(folder))
    if os.path.lexists(folder) and not empty:
        raise XtrainError(f"{folder} exists and is not an empty folder. Name a new one")


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a draft to write to, which fills `folder` if the block ends well."""
    _remove(_leftovers(folder))
    inside = folder.exists()
    parent = folder if inside else folder.parent
    draft = parent / f"{_prefix(folder)}{uuid.uuid4().hex[:8]}.partial"
    draft.mkdir(parents=True)
    try:
        yield draft
        require_empty(folder)  # something may have come meanwhile
        if inside:
            names = [name for name in _IN_ORDER if (draft / name).exists()]
            (draft / "moving").write_text(" ".join(names))
            for name in names:
                (draft / name).rename(folder / name)
        else:
            draft.rename(folder)
    finally:
        _remove([*_moved(draft), draft])


def _prefix(folder: Path) -> str:
    """A draft says whose it is, so that exports to neighbouring folders leave each other alone."""
    return f".export.{zlib.crc32(os.fsencode(folder.resolve().name)):08x}."


def _leftovers(folder: Path) -> list[Path]:
    pattern = f"{_prefix(folder)}*.partial"
    drafts = [*folder.glob(pattern), *folder.parent.glob(pattern)]
    return [file for draft in drafts for file in _moved(draft)] + drafts


def _moved(draft: Path) -> list[Path]:
    """The files that have left a draft which was stopped on its way up."""
    is_unfinished = (draft / CONFIG).exists() or (draft / ADAPTER_CONFIG).exists()
    if not (is_unfinished and (draft / "moving").exists()):
        return []
    names = [name for name in (draft / "moving").read_text().split() if name in _IN_ORDER]
    return [draft.parent / name for name in names if not (draft / name).exists()]


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
