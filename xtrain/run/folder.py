"""The files of a run folder. Nothing in one is trusted: it may be torn, edited or a stranger's."""

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import filelock
import msgspec

from xtrain.checkpoint import BASE, BEST, LAST
from xtrain.data.sources import inside
from xtrain.errors import XtrainError, quoted
from xtrain.files import replace_atomically
from xtrain.user_model.permission import ORIGIN

CONFIG, METRICS, PLOT, BOARD = "config.toml", "metrics.jsonl", "loss.png", "tensorboard"
LOCK, UNSAVED, DIVERGED = ".lock", ".unsaved", ".diverged"
MOST_POINTS = 10_000  # of a curve
_Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
_FILES = (CONFIG, METRICS, LAST, BEST, PLOT)


class Origin(msgspec.Struct, rename={"custom_parts": "own", "path_digests": "receipts"}):
    """What the run was given besides its config. `rename` gives the names in the file."""

    custom_parts: list[str] = []  # those that came from Python, such as "model"
    path_digests: list[str] = []  # of the paths that its user named: see `resume.path_digests`


class Line(msgspec.Struct):
    """What is read back from a line of the metrics."""

    step: _Count
    loss: float
    seconds: float = 0.0
    tokens_per_s: float = 0.0
    val_loss: float | None = None
    val_bits_per_byte: float | None = None
    task_accuracy: float | None = None
    task_accuracy_norm: float | None = None
    batch: _Count | None = None  # of the steps since the line before, if the run recorded it


def command(name: str, path: Path) -> str:
    """How to call a command on a run, even if our environment is not activated."""
    argument = path.absolute() if str(path).startswith("-") else path
    return quoted([sys.executable, "-m", f"xtrain.{name}", str(argument)])


def holds_run(path: Path) -> bool:
    """A config.toml alone may well be the user's own, and must not be written over."""
    has = {name for name in _FILES if os.path.lexists(path / name)}
    return LAST in has or {CONFIG, METRICS} <= has


def check_new(path: Path, with_base: bool = False) -> None:
    """Refuse a place where no run can start, without making anything there."""
    for name in (*_FILES, BASE) if with_base else _FILES:
        # A run that was killed as it began leaves empty metrics, and nothing else.
        if os.path.lexists(file := path / name) and (name != METRICS or file.lstat().st_size):
            advice = f", or continue that run: {command('train', path)}" if holds_run(path) else ""
            raise XtrainError(
                f"run.dir = {str(path)!r} already holds {name}. Choose another folder{advice}"
            )
    parent = next(p for p in (path, *path.absolute().parents) if os.path.lexists(p))
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        problem = "is read-only" if parent.is_dir() else "is not a folder"
        raise XtrainError(f"cannot keep a run in {path}: {parent} {problem}. Set run.dir")


def make_unused(stem: Path) -> Path:
    """A new folder, named for this moment, even if others are starting in the same second."""
    name = f"{stem.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        path = stem.with_name(name if number == 1 else f"{name}-{number}")
        with writing(path), contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other runs out. If we are killed, the system unlocks."""
    for name in (*_FILES, ORIGIN, LOCK, UNSAVED, DIVERGED, BOARD):
        if inside(file := path / name).exists() and not file.is_file() and name != BOARD:
            raise XtrainError(f"{file} is not a regular file")
    with contextlib.ExitStack() as held:
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(filelock.FileLock(path / LOCK, timeout=0))
        except filelock.Timeout:
            raise XtrainError(
                f"another process is training in {path}. If none is, on any machine, delete "
                f"{path / LOCK}: on a filesystem without flock it outlives a run that was killed"
            ) from None
        except (OSError, NotImplementedError) as error:
            why = getattr(error, "strerror", "") or error
            raise XtrainError(
                f"cannot write {path / LOCK}, or lock it: {why}. "
                "Keep the run in a folder that you can write, on a filesystem that has flock"
            ) from None
        yield


def tidy(path: Path, step: int) -> None:
    """Undo what a kill left half done, and drop the lines after `step`, which will come again."""
    with writing(path):
        ours, of_safetensors = path.glob(".*.partial.*"), path.glob(".tmp??????")
        for leftover in [*ours, *of_safetensors]:
            if not leftover.is_dir():
                leftover.unlink()
        (path / DIVERGED).unlink(missing_ok=True)
        if step == 0:
            (path / UNSAVED).touch()
        else:
            (path / UNSAVED).unlink(missing_ok=True)
    metrics = path / METRICS
    kept = (text for text, line in read_metrics(path) if line and line.step <= step)
    with writing(metrics), replace_atomically(metrics) as temporary, temporary.open("wb") as file:
        file.writelines(f"{text}\n".encode() for text in kept)


def write(file: Path, content: bytes) -> None:
    with writing(file), replace_atomically(file) as temporary:
        temporary.write_bytes(content)


def log(path: Path, line: dict[str, Any]) -> None:
    """A line that does not fit on the disk is taken back, so that the file stays valid JSON."""
    text = json.dumps(line, allow_nan=False).encode() + b"\n"
    with writing(path / METRICS), (path / METRICS).open("ab", buffering=0) as file:
        end = file.tell()
        if file.write(text) != len(text):
            file.truncate(end)
            raise OSError("the disk is full")


def curve(path: Path, key: str) -> list[tuple[int, float]]:
    """(step, value) for a metric. A long curve is thinned evenly, and keeps its end."""
    lines = (msgspec.json.decode(text) for text, line in read_metrics(path) if line and key in text)
    found = ((line["step"], x) for line in lines if isinstance(x := line.get(key), int | float))
    points, last, stride = [], [], 1
    for number, point in enumerate(found):
        if number % stride:
            last = [point]
            continue
        points.append(point)
        last = []
        if len(points) > MOST_POINTS:
            points, stride = points[::2], 2 * stride
    return points + last


def last_step(path: Path) -> int:
    return max((line.step for _, line in read_metrics(path) if line), default=0)


def origin(path: Path) -> Origin:
    try:
        return msgspec.json.decode((path / ORIGIN).read_bytes(), type=Origin)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return Origin()  # a copy may well leave out a hidden file


def read_metrics(path: Path) -> Iterator[tuple[str, Line | None]]:
    """One line at a time: its text, and what it says, or None if it is damaged, as by a kill."""
    if not (path / METRICS).exists():
        return
    with (path / METRICS).open(encoding="utf-8-sig", errors="replace") as texts:
        for text in filter(str.strip, texts):
            try:
                line = msgspec.json.decode(text, type=Line)
            except (ValueError, RecursionError, msgspec.MsgspecError):
                line = None
            yield text.rstrip("\n"), line


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise XtrainError(f"cannot write {path}: {error.strerror or error}") from None
