"""The form of flash attention's blocks for a size of head and a GPU.

Registers decide how many groups of four warps an SM runs, and shared memory how deep the ring is.
The counts are the fastest that were measured on Hopper. All forms give the same bits.
"""

import dataclasses
import functools

from xtrain_kernels.compiler import Capability
from xtrain_kernels.limits import limits_of
from xtrain_kernels.streams import Role, Stream

HOPPER = (9, 0)
MOST_STAGES = 6


def _fitting(stream: Stream, capability: Capability) -> int:
    return limits_of(capability).resident(stream.threads, stream.shared_bytes)


def gathers_both(size: int, value_size: int) -> bool:
    """Whether the registers hold the gradients of a tile of keys and of its values at once."""
    return size + value_size <= 320


@functools.cache
def simple(role: Role, size: int, value_size: int, capability: Capability) -> Stream:
    """If its `resident` is 0, the GPU has too little shared memory for such heads."""
    hopper, wanted = capability == HOPPER, 2
    if max(size, value_size) <= 64:
        wanted = {"forward": 5 if hopper else 4, "queries": 4, "keys": 3}[role]
    overlap = hopper and max(size, value_size) > 64 and size + value_size <= 256
    stream = Stream(role, size, value_size, hopper, stages=2, overlap=overlap)
    shallow = dataclasses.replace(stream, stages=1)
    # A second block hides more than a second stage. Turing cannot copy in the background anyway.
    if capability < (8, 0) or _fitting(stream, capability) < min(_fitting(shallow, capability), 2):
        stream = shallow
    return dataclasses.replace(stream, resident=min(wanted, _fitting(stream, capability)))


@functools.cache
def specialised(role: Role, size: int, value_size: int) -> Stream:
    """Hopper's. A group more, or a tile more in registers, would spill."""
    widest, both = max(size, value_size), size + value_size
    if role == "forward":
        groups = 4 if widest <= 64 else 3 if widest <= 128 else 2
        held, overlap = both <= 384, False
    elif role == "queries":
        groups = 3 if widest <= 64 else 2
        held, overlap = widest <= 128, True
    else:
        groups = 3 if widest <= 64 else 2
        held, overlap = False, widest > 64 and both <= 256
    # CUDA 13.0's assembler overwrites a held tile if a later matmul has the shape of the scores'.
    held = held and 64 not in (size, value_size)
    first = Stream(role, size, value_size, True, overlap=overlap, specialised=True, held=held)
    candidates = [
        dataclasses.replace(first, groups=count, buffers=buffers, stages=stages)
        for count in (groups, 1)
        for buffers in ((1,) if held else (2, 1))
        for stages in range(MOST_STAGES, buffers, -1)
    ]
    return next(stream for stream in candidates if _fitting(stream, HOPPER))


def specialising_pays(stream: Stream, jobs_per_sm: float, reach: int) -> bool:
    """It needs enough jobs, and long ones. `reach` is how many keys a query sees at most.

    It needs more of both with narrow heads, of which an SM holds several simple blocks.
    """
    if max(stream.pair) <= 64:
        return jobs_per_sm >= 2 and reach >= 1024
    return jobs_per_sm >= 1 and reach >= 512
