"""What a thread keeps for a device: its cuBLAS handles, and scratch memory for each stream."""

import ctypes
import threading
from array import array
from collections import deque
from functools import cached_property

from . import _native

WORKSPACE_BYTES = 32 << 20  # what cuBLAS asks for on Hopper
_BLOCK_BYTES = 256 << 10
_FULL_PRECISION_REDUCTION = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION


class _Block:
    """Pinned host memory and as much device memory, filled front to back with pointer tables."""

    def __init__(self, size: int) -> None:
        self.host, self.device = _native.malloc_pinned(size), _native.malloc(size)
        self.size, self.used = size, 0
        self.captured = False  # a graph copies from it at each replay, so it is never reused


class _Tables:
    """Takes pointer tables to the device on one stream, without ever waiting for that stream.

    The copy happens later than the call, so a full block rests until an event says that the
    stream has passed it. If the host runs far ahead, there are simply more blocks.
    """

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.block = _Block(_BLOCK_BYTES)
        self.blocks = [self.block]
        self.resting: deque[tuple[_Block, _native.Event]] = deque()

    def upload(self, pointers: list[int]) -> int:
        table = array("Q", pointers)
        nbytes = 8 * len(table)
        capturing = _native.is_capturing(self.stream)
        if self.block.used + nbytes > self.block.size:
            if not (capturing or self.block.captured):
                self.resting.append((self.block, _native.record(self.stream)))
            self.block = self._empty_block(nbytes, reuse=not capturing)
        block, offset = self.block, self.block.used
        block.used += nbytes
        block.captured |= capturing
        ctypes.memmove(block.host + offset, table.buffer_info()[0], nbytes)
        _native.upload(block.device + offset, block.host + offset, nbytes, self.stream)
        return block.device + offset

    def _empty_block(self, nbytes: int, reuse: bool) -> _Block:
        for block, event in self.resting:
            if reuse and block.size >= nbytes and _native.has_fired(event):
                self.resting.remove((block, event))
                _native.destroy_event(event)
                block.used = 0
                return block
        self.blocks.append(_Block(max(nbytes, _BLOCK_BYTES)))
        return self.blocks[-1]

    def close(self) -> None:
        for _, event in self.resting:
            _native.destroy_event(event)
        for block in self.blocks:
            _native.free_pinned(block.host)
            _native.free(block.device)


class Handle:
    """Inside `with handle:` the device's primary context is current."""

    def __init__(self, device: int) -> None:
        self._context = _native.primary_context(device)
        self._displaced: list[bool] = []
        self._cublas: int | None = None
        self._bound: int | None = None
        # Two streams may run at once, so they cannot share scratch memory.
        self._workspaces: dict[int, int] = {}
        self._tables: dict[int, _Tables] = {}

    def __enter__(self) -> "Handle":
        self._displaced.append(_native.enter_context(self._context))
        return self

    def __exit__(self, *_: object) -> None:
        if self._displaced.pop():
            _native.leave_context()

    @cached_property
    def lt(self) -> int:
        return _native.lt("create")

    def cublas(self, stream: int) -> int:
        """The cuBLAS handle, bound to `stream`."""
        if self._cublas is None:
            self._cublas = _native.cublas("create")
            _native.cublas("set_math_mode", self._cublas, _FULL_PRECISION_REDUCTION)
        if stream != self._bound:
            workspace = self.workspace(stream)
            _native.cublas("set_stream", self._cublas, stream)  # this forgets the workspace
            _native.cublas("set_workspace", self._cublas, workspace, WORKSPACE_BYTES)
            self._bound = stream
        return self._cublas

    def workspace(self, stream: int) -> int:
        if stream not in self._workspaces:
            self._workspaces[stream] = _native.malloc(WORKSPACE_BYTES)
        return self._workspaces[stream]

    def upload(self, pointers: list[int], stream: int) -> int:
        if stream not in self._tables:
            self._tables[stream] = _Tables(stream)
        return self._tables[stream].upload(pointers)

    def close(self) -> None:
        with self:
            _native.synchronize()
            if self._cublas is not None:
                _native.cublas("destroy", self._cublas)
            if "lt" in vars(self):
                _native.lt("destroy", self.lt)
            for workspace in self._workspaces.values():
                _native.free(workspace)
            for tables in self._tables.values():
                tables.close()


# Not thread-local storage: a graph may outlive the thread that captured it, and still needs its
# workspace. A later thread that is given the same identifier inherits the handle.
_handles: dict[tuple[int, int], Handle] = {}


def handle_for(device: int) -> Handle:
    key = threading.get_ident(), device
    if key not in _handles:
        _handles[key] = Handle(device)
    return _handles[key]


def close() -> None:
    """Wait for this thread's calls, then free its handles and scratch memory.

    The next call makes new ones. Graphs that this thread captured must not be replayed afterwards.
    """
    for key in list(_handles):
        if key[0] == threading.get_ident():
            _handles.pop(key).close()
