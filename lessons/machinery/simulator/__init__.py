"""Runs a kernel with no GPU, counts what would decide its speed, and finds its races.

Threads take turns in a fixed order, so every run is the same. A race is found by the lack of a
barrier between two accesses, and not by whether it happened to spoil the result. There are no
caches and no clock: the counts are what a kernel asks of a GPU, and not how long that takes.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from numba import cuda

from lessons.simulator.memory import Array, Counts, Local, Memory, numbers_in
from lessons.simulator.threads import ALL_LANES, WARP, Block, Dim3, Fault, Thread, current, meetings

__all__ = ["Counts", "Fault", "launch", "table"]


def launch(kernel: Any, grid: Any, block: Any, *args: Any, last_block: bool = False) -> Counts:
    """Like `backend.launch`, on NumPy arrays. `last_block` leaves out all the others, for speed."""
    counts, grid, block = Counts(), Dim3(*np.ravel(grid).tolist()), Dim3(*np.ravel(block).tolist())
    args = tuple(map(_argument, args))
    body = functools.partial(getattr(kernel, "py_func", kernel), *args)
    jitted = type(cuda.jit(device=True)(lambda: None))
    with (
        mock.patch.multiple(cuda, create=True, **_cuda_names(grid, block)),
        mock.patch.object(jitted, "__call__", lambda helper, *args: helper.py_func(*args)),
    ):
        for index in _indices(grid)[-1 if last_block else 0 :]:
            _run(body, Block(index), block, counts)
    for position, x in enumerate(args):
        if isinstance(x, Array):
            x.memory.add_to(counts)
            counts.loads_from[position] = x.memory.loaded
    return counts


def table(launches: Mapping[str, Counts], *names: str) -> None:
    """Print the counts of these `names`, with a row for each launch."""
    width = max(map(len, launches))
    print(" " * width, *(f"{name:>13}" for name in names))
    for label, counts in launches.items():
        print(label.ljust(width), *(f"{getattr(counts, name):13,}" for name in names))


def _argument(x: Any) -> Any:
    if isinstance(x, np.ndarray) and x.ndim:
        return Array(x, Memory(shared=False))
    return np.float32(x) if isinstance(x, float) else x


def _indices(size: Dim3) -> list[Dim3]:
    return [Dim3(x, y, z) for z, y, x in np.ndindex(size[::-1])]


def _run(body: Callable[[], None], block: Block, size: Dim3, counts: Counts) -> None:
    ready = threads = [Thread(body, block, *each) for each in enumerate(_indices(size))]
    try:
        while ready:
            for thread in ready:
                cuda.threadIdx, cuda.blockIdx, cuda.laneid = thread.index, block.index, thread.lane
                thread.take_turn()
            ready = []
            for group in meetings(threads):
                counts.shuffles += group[0].waiting.kind == "shuffle"
                counts.mmas += group[0].waiting.kind == "mma"
                brought = {thread.lane: thread.waiting.value for thread in group}
                for thread in group:
                    thread.waiting, thread.received = None, brought
                ready += group
    finally:
        for thread in threads:
            thread.cancel()
    _tally(block, threads, counts)


def _tally(block: Block, threads: list[Thread], counts: Counts) -> None:
    shared = block.shared.values()
    for array in shared:
        array.memory.add_to(counts)
    counts.shared_bytes = max(counts.shared_bytes, sum(array.values.nbytes for array in shared))
    in_shared = numbers_in([array.values for array in shared])
    for thread in threads:
        own = numbers_in([list(frame.f_locals.values()) for frame in thread.frames.values()])
        counts.held = max(counts.held, in_shared + own)
        counts.barriers = max(counts.barriers, thread.barriers)
        counts.stalls = max(counts.stalls, len(thread.stalls))
        counts.work = max(counts.work, thread.work)
        counts.whole_rows = counts.whole_rows or thread.whole_rows


# ---- What a kernel finds in `cuda` ----


def _cuda_names(grid: Dim3, block: Dim3) -> dict[str, Any]:
    def shared_array(shape: Any, dtype: Any) -> Array:
        caller, arrays = sys._getframe(1), current().block.shared
        if (place := (caller.f_code, caller.f_lasti)) not in arrays:
            arrays[place] = Array(_garbage(shape, dtype), Memory(shared=True))
        return arrays[place]

    def first(n: int, values: Any) -> Any:
        return tuple(values.tolist()[:n]) if n > 1 else int(values[0])

    return dict(
        threadIdx=None,
        blockIdx=None,
        laneid=None,
        blockDim=block,
        gridDim=grid,
        warpsize=WARP,
        grid=lambda n: first(n, np.multiply(cuda.blockIdx, block) + cuda.threadIdx),
        gridsize=lambda n: first(n, np.multiply(grid, block)),
        shared=SimpleNamespace(array=shared_array),
        local=SimpleNamespace(array=lambda shape, dtype: _garbage(shape, dtype).view(Local)),
        syncthreads=lambda: current().wait("barrier"),
        syncwarp=lambda mask=ALL_LANES: current().wait("syncwarp", mask),
        shfl_sync=lambda mask, x, lane: _shuffle(mask, x, lane % WARP),
        shfl_xor_sync=lambda mask, x, distance: _shuffle(mask, x, cuda.laneid ^ distance),
        shfl_down_sync=lambda mask, x, distance: _shuffle(mask, x, cuda.laneid + distance),
        shfl_up_sync=lambda mask, x, distance: _shuffle(mask, x, cuda.laneid - distance),
        fma=lambda a, b, c: a * b + c,
        selp=lambda condition, yes, no: yes if condition else no,
        atomic=_NoAtomics(),
    )


def _garbage(shape: Any, dtype: Any) -> np.ndarray:
    """A GPU does not clear new memory. NaN shows wherever that matters."""
    dtype = np.dtype(getattr(dtype, "name", dtype))  # numba's types are known by their names
    return np.full(shape, np.nan if dtype.kind == "f" else 99, dtype)


def _shuffle(mask: int, x: Any, source: int) -> Any:
    brought = current().wait("shuffle", mask, x)
    return brought.get(source, np.nan) if 0 <= source < WARP else x


class _NoAtomics:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Fault(
            f"the kernel calls cuda.atomic.{name}, which the course does without: threads queue "
            "for it, in an order that changes a float's last digits from run to run."
        )
