"""A block's threads take turns: each runs alone until it must wait for others, or has finished."""

import collections
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from lessons._stopping import stop

WARP, ALL_LANES = 32, 0xFFFFFFFF
ENDLESS = 100_000  # steps of one thread
_HERE = os.path.dirname(__file__)
_LIBRARIES = _HERE, os.path.dirname(os.__file__)


class Fault(Exception):
    """A kernel did something that a GPU may answer with garbage, or by hanging."""


class Dim3(NamedTuple):
    x: int
    y: int = 1
    z: int = 1

    def __str__(self) -> str:
        return str(self[:3] if self.z else self[:2] if self.y else self.x)


Line = tuple[str, int]  # a file, and a number in it


def quoted(line: Line) -> str:
    text = linecache.getline(*line).partition("  #")[0].strip()
    return f"`{text}`" if text else f"line {line[1]}"


def _innermost(frames: Iterable[tuple[Any, int]]) -> str:
    """Of frames and their line numbers, innermost first, the first that is the kernel's own."""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) and "site-packages" not in file:
            return quoted((file, number))
    return "its start"


class Block:
    def __init__(self, index: Dim3) -> None:
        self.index = index
        self.shared: dict[Any, Any] = {}  # its arrays, by the place that declares them


class Wait(NamedTuple):
    kind: str  # "barrier", which is for the block, or one of a warp's instructions
    line: Line
    mask: int  # the lanes that take part
    value: Any


class Worker(threading.Thread):
    """A Python thread, which serves only to stop a kernel in the middle and go on with it later.
    Starting one costs more than most kernels' threads do, so it is used again."""

    idle: list["Worker"] = []

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.thread: Any = None
        self.go, self.paused = threading.Lock(), threading.Lock()
        self.go.acquire(), self.paused.acquire()
        self.start()

    def run(self) -> None:
        np.seterr(all="ignore")  # a GPU goes on with inf and nan
        while self.go.acquire() and not self.thread.cancelled:
            try:
                self.thread.body()
            except BaseException as error:
                self.thread.error = error
            if self.thread.cancelled:
                return
            self.paused.release()


def current() -> "Thread":
    return threading.current_thread().thread  # type: ignore[attr-defined]


class Thread:
    def __init__(self, body: Callable[[], None], block: Block, number: int, index: Dim3) -> None:
        self.body, self.block, self.index = body, block, index
        self.warp, self.lane = divmod(number, WARP)
        self.work = self.waits = self.barriers = self.warp_barriers = 0
        self.fetching, self.stalls = False, set[int]()
        self.turns: dict[Any, int] = {}  # at each line, since it last waited
        self.first_steps: dict[Any, int] = {}  # at each line, since the last barrier
        self.frames: dict[Any, Any] = {}  # of the kernel and its helpers, for their variables
        self.waiting: Wait | None = None
        self.received: Any = None
        self.error: BaseException | None = None
        self.worker: Any = None
        self.cancelled = False
        self.whole_rows = ""  # the first line at which it computed with a whole row

    def __str__(self) -> str:
        return f"thread {self.index} of block {self.block.index}"

    def take_turn(self) -> None:
        if self.worker is None:
            self.worker = Worker.idle.pop() if Worker.idle else Worker()
            self.worker.thread = self
        try:
            self.worker.go.release()
            while not self.worker.paused.acquire(timeout=0.2):  # Windows interrupts no plain wait
                pass
        except KeyboardInterrupt:
            raise KeyboardInterrupt(self._interrupt()) from None
        if self.waiting is None:  # it has finished
            worker, self.worker = self.worker, None
            Worker.idle.append(worker)
        if self.error:
            frames = list(traceback.walk_tb(self.error.__traceback__))
            self.error.add_note(f"{self} failed at {_innermost(reversed(frames))}")
            raise self.error

    def _interrupt(self) -> str:
        line = _innermost(traceback.walk_stack(sys._current_frames()[self.worker.ident]))
        self.cancel()
        stop(self.worker)
        self.worker.join(5)
        return f"It was stopped with {self} at {line}. Is that loop endless?"

    def cancel(self) -> None:
        self.cancelled = True
        if (worker := self.worker) and worker.go.locked():
            worker.go.release()

    def _line(self, frame: Any) -> Line:
        """The kernel's own line that led to `frame`."""
        while (file := frame.f_code.co_filename).startswith(_HERE):
            frame = frame.f_back
        self.frames[frame.f_code.co_name] = frame
        line = file, frame.f_lineno
        if self.cancelled or self.work + self.waits > ENDLESS:
            raise Fault(f"{self} is still at {quoted(line)}.\nLikely cause: an endless loop.")
        return line

    def note(self, kind: str, memory: Any, count: int, frame: Any) -> tuple[Line, Any]:
        """Count an access. Returns its line, and a name for the request that it is part of: the
        lanes of a warp that are at the same line for the same time make one together."""
        line = self._line(frame)
        self.work += count
        self.first_steps.setdefault((line, kind), self.work)
        turn = self.turns[line, kind, memory] = self.turns.get((line, kind, memory), 0) + 1
        return line, (self.block, self.warp, self.waits, line, kind, turn)

    def note_whole_row(self) -> None:
        self.whole_rows = self.whole_rows or _innermost(traceback.walk_stack(sys._getframe()))

    def wait(self, kind: str, mask: int = ALL_LANES, value: Any = None) -> dict[int, Any]:
        """Stop until the others are here too. Returns the value that each lane brought."""
        self.waiting = Wait(kind, self._line(sys._getframe(1)), mask & ALL_LANES, value)
        self.worker.paused.release()
        self.worker.go.acquire()
        if self.cancelled:
            raise SystemExit
        self.waits += 1
        self.turns.clear()
        self.warp_barriers += kind == "syncwarp"
        if kind == "barrier":
            self.barriers += 1
            self.first_steps.clear()
        return self.received


def meetings(threads: list[Thread]) -> list[list[Thread]]:
    """The groups that may go on, now that every thread waits or has finished."""
    groups = collections.defaultdict(list)
    for thread in threads:
        if wait := thread.waiting:
            warp = None if wait.kind == "barrier" else thread.warp
            groups[wait.line, wait.kind, wait.mask, warp].append(thread)
    missing = [_missing(group, threads) for group in groups.values()]
    if missing and all(missing):
        # A warp that is stuck keeps the block from its barrier, so it is the one to name.
        pairs = zip(groups.values(), missing, strict=True)
        (first, *_), other = min(pairs, key=lambda pair: pair[0][0].waiting.kind == "barrier")
        state = f"is at another, {quoted(other.waiting.line)}" if other.waiting else "has left"
        who = "thread of the block" if first.waiting.kind == "barrier" else "lane of the warp"
        raise Fault(
            f"{first} waits at {quoted(first.waiting.line)} for {other}, which {state}.\n"
            f"Likely cause: it is inside an `if`, or after a `return`. Every {who} must reach it, "
            "even one that has no element of its own."
        )
    return [group for group, absent in zip(groups.values(), missing, strict=True) if not absent]


def _missing(group: list[Thread], threads: list[Thread]) -> Any:
    wait, start = group[0].waiting, group[0].warp * WARP
    if wait.kind != "barrier":
        threads = [each for each in threads[start : start + WARP] if wait.mask >> each.lane & 1]
    here = set(group)
    return next((thread for thread in threads if thread not in here), None)
