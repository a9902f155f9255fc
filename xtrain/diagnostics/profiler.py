"""Where a step's time goes: every primitive that it calls, timed on the device.

On a GPU the marks are captured into the step's graph, so Python's own slowness leaves no gaps
between them. Each mark costs a microsecond or two. What a real step overlaps on two streams
runs here in turn. So the total is above a real step's.
"""

import collections
import dataclasses
import itertools
import linecache
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain import backend
from xtrain.backend.types import Array, Destination
from xtrain.diagnostics.recorder import Recorder
from xtrain.trainer import Trainer

__all__ = ["Entry", "ceilings", "profile", "profile_table"]


@dataclasses.dataclass
class Entry:
    name: str
    calls: int = 0
    seconds: float = 0.0
    bytes: float = 0.0  # each operand counted once, or twice if it is both read and written
    flops: float = 0.0  # of matmuls
    source: str = ""  # "file:line" of the model
    fused: str = ""  # the ops that ran as one


def profile(trainer: Trainer, repeats: int = 10) -> list[Entry]:
    """The median of several steps, slowest entry first. The trainer does take these steps."""
    recorder, runs = Recorder(), []
    settings, replay = trainer.settings, trainer.replay

    def recorded_step(*inputs: Array) -> Array:
        recorder.start()
        return replay.function(*inputs)

    trainer.settings = dataclasses.replace(settings, profiler=recorder)
    trainer.replay = backend.replay(recorded_step)
    try:
        with backend.using(trainer.settings):
            for _ in range(repeats + 2):  # the first two warm up and capture
                trainer.step()
                runs.append(_entries(recorder))
    finally:
        trainer.settings, trainer.replay = settings, replay
    for key, entry in runs[-1].items():
        entry.seconds = float(np.median([run[key].seconds for run in runs[2:] if key in run]))
    return sorted(runs[-1].values(), key=lambda entry: -entry.seconds)


def _entries(recorder: Recorder) -> dict[Any, Entry]:
    entries: dict[Any, Entry] = {}
    for previous, span in itertools.pairwise(recorder.spans):
        entry = entries.setdefault(span[:3], Entry(span.name, source=span.source, fused=span.fused))
        entry.calls += 1
        entry.bytes += span.bytes
        entry.flops += span.flops
        entry.seconds += backend.seconds_between(previous.end, span.end)
    return entries


def _best_seconds(work: Callable[[], Any]) -> float:
    marks = [backend.mark() for _ in range(8) if work() is not None]
    return min(map(backend.seconds_between, marks, marks[1:]))


def ceilings() -> tuple[float, float]:
    """This device's measured bytes per second in a large copy, and FLOP/s in a large matmul."""
    n = 8192 if backend.current().device == "cuda" else 1024
    noise = backend.array(np.random.default_rng(0).standard_normal((256, n), np.float32))
    a, b, c = (backend.empty((n, n), backend.current().dtype) for _ in range(3))
    for operand in a, b:  # two arrays, as NumPy would halve the work of a @ a.T
        backend.deposit(noise, Destination(operand.reshape(-1, 256, n)))
    library = "cublas" if backend.current().device == "cuda" else "numpy"
    with backend.using(dataclasses.replace(backend.current(), gemm=library, tuning="")):
        matmul = _best_seconds(lambda: backend.matmul(a, b.T, c))
    source, target = (backend.full((16384 * n,), 1) for _ in range(2))
    copy = _best_seconds(lambda: backend.deposit(source, Destination(target)))
    return 2 * source.nbytes / copy, 2 * n**3 / matmul


def profile_table(trainer: Trainer) -> str:
    entries = profile(trainer)
    with backend.using(trainer.settings):
        bandwidth, flops = ceilings()
    total = sum(entry.seconds for entry in entries)
    heading = f"{'op: primitive':<56}{'line':<22}{'calls':>6}{'ms':>9}{'share':>7}"
    lines = ["", f"{heading}  achieved, and its share of the ceiling"]
    for entry in entries:
        work, unit, ceiling = (
            (entry.flops, "TFLOP/s", flops) if entry.flops else (entry.bytes, "TB/s", bandwidth)
        )
        speed = work / max(entry.seconds, 1e-9)
        times = f"{entry.calls:>6}{1e3 * entry.seconds:>9.3f}{entry.seconds / total:>7.1%}"
        speeds = f"{speed / 1e12:>8.3f} {unit:<8}{speed / ceiling:>5.0%}"
        lines.append(f"{entry.name:<56}{_short(entry.source):<22}{times}  {speeds}")
    lines.append(f"{'total':<84}{1e3 * total:>9.3f}")
    lines.append(
        f"measured ceilings: {bandwidth / 1e12:.3f} TB/s in a copy, "
        f"{flops / 1e12:.3f} TFLOP/s in a matmul"
    )
    return "\n".join([*lines, *_what_was_fused(entries), *_costliest_unfused(entries)])


def _short(source: str) -> str:
    return os.path.basename(source)


def _what_was_fused(entries: list[Entry]) -> list[str]:
    seconds: collections.Counter[Any] = collections.Counter()
    for entry in entries:
        seconds[entry.source, entry.fused] += entry.seconds  # type: ignore[assignment]
    rows = [
        f"{1e3 * time:>9.3f} ms  {_short(source) or 'the loss':<22}{ops}"
        for (source, ops), time in seconds.most_common()
        if ops
    ]
    return ["", "fused, forward and backward:", *rows] if rows else ["", "nothing was fused"]


def _costliest_unfused(entries: list[Entry]) -> list[str]:
    """Among the model's passes over memory. A matmul is work of another kind."""
    entry = next((e for e in entries if e.source and not e.fused and not e.flops), None)
    if entry is None:
        return []
    path, _, line = entry.source.rpartition(":")
    what = f"{entry.name}, {1e3 * entry.seconds:.3f} ms in {entry.calls} calls"
    code = linecache.getline(path, int(line)).strip()
    return [
        "",
        f"the costliest pass that was not fused: {what}",
        f"  {entry.source}",
        f"    {code}",
    ]
