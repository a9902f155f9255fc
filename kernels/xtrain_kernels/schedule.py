"""Which of flash attention's blocks does what, and the producer warp that follows that plan.

A *job* is a tile for each of a block's groups, all in one head. Jobs are numbered so that the
longest start first, but only within a *cohort* of heads, which is small enough for the tiles that
it streams to stay in the L2 cache. No result depends on which block does a job.
"""

import functools
from typing import TypeAlias

from numba import cuda

from xtrain_kernels import ptx, ptx_hopper, streams, tiles
from xtrain_kernels.registers import BOOL, I64, U32, Pointer, convert, inline, join
from xtrain_kernels.streams import PAGE, Stream
from xtrain_kernels.tiles import Head, Vector
from xtrain_kernels.vectors import part, quotient, where
from xtrain_kernels.visibility import Rule, covering, end_tile, first_tile, span_of

Sizes: TypeAlias = tuple[int, int, int, int, int]  # B, T, heads, kv_heads, heads in a cohort
# The sequence, the own head, the first head that is streamed, and the job's rank within its head.
Job: TypeAlias = Vector


def _head_counts(stream: Stream, sizes: Sizes) -> tuple[Vector, Vector]:
    """Of the own side, and of the streamed one."""
    _, _, heads, kv_heads, _ = sizes
    return (kv_heads, heads) if stream.owns_keys else (heads, kv_heads)


def _ranks(stream: Stream, sizes: Sizes) -> Vector:
    """How many jobs a head has."""
    return (convert(tiles.count(sizes[1]), U32) + stream.groups - 1) // stream.groups


@inline
def _job_count(stream: Stream, sizes: Sizes) -> int:
    heads, _ = _head_counts(stream, sizes)
    return convert(_ranks(stream, sizes) * heads * sizes[0], I64)


@inline
def _job(stream: Stream, number: int, sizes: Sizes) -> Job:
    batch, _, _, _, cohort = sizes
    (heads, other_heads), ranks = _head_counts(stream, sizes), _ranks(stream, sizes)
    first = convert(number, U32) // (ranks * cohort) * cohort  # of the cohort, among all heads
    rest, within = batch * heads - first, number - first * ranks
    members = where(rest < cohort, rest, cohort)
    rank = within // members
    member = first + within - rank * members
    sequence = member // heads
    head = member - sequence * heads
    return convert(join([sequence, head, head * other_heads // heads, rank]), I64)


@inline
def next_job(stream: Stream, lap: int, block: int, sizes: Sizes) -> Job:
    """A specialised block is told by its producer, and its own tiles have then arrived."""
    return streams.await_job(stream, lap) if stream.specialised else _job(stream, block, sizes)


@inline
def is_the_end(stream: Stream, job: Job) -> bool:
    return job[3] == streams.NO_JOB if stream.specialised else convert(False, BOOL)


@inline
def _heads_of_side(stream: Stream, sizes: Sizes, side: int) -> int:
    return _head_counts(stream, sizes)[side]


@cuda.jit(device=True, inline="always")
def heads_of(stream: Stream, job: Job, sizes: Sizes) -> tuple[Head, Head]:
    """A query head and its key-value head, or a key-value head and its first query head."""
    own = Head(part(job, 0), part(job, 1), _heads_of_side(stream, sizes, 0), sizes[1])
    return own, Head(own.sequence, part(job, 2), _heads_of_side(stream, sizes, 1), own.length)


@cuda.jit(device=True, inline="always")
def next_head(head: Head) -> Head:
    return Head(head.sequence, head.number + 1, head.heads, head.length)


@inline
def tile_of(stream: Stream, head: Head, job: Job, group: int) -> int:
    """The last queries and the first keys take longest. A group left over repeats a tile."""
    place, last = job[3] * stream.groups + group, tiles.count(head[3]) - 1
    if stream.groups > 1:
        place = where(place < last, place, last)
    return place if stream.owns_keys else last - place


@inline
def visits(stream: Stream, rule: Rule, head: Head, job: Job) -> Vector:
    """The span of the block's stream, which covers those of its groups."""
    own = [tile_of(stream, head, job, group) for group in range(stream.groups)]
    return functools.reduce(covering, [span_of(rule, head, tile, stream.owns_keys) for tile in own])


@cuda.jit(device=True, inline="always")
def idle_turns(stream: Stream, rule: Rule, head: Head, job: Job, span: Vector) -> tuple[int, int]:
    """How many of the stream's turns come before a group's own `span`, and how many after it."""
    whole = visits(stream, rule, head, job)
    return first_tile(span) - first_tile(whole), end_tile(whole) - end_tile(span)


@inline
def page_of(statistics: Pointer, head: Head, tile: int) -> Pointer:
    """The statistics of a tile of queries."""
    sequence, number, heads, length = head
    return statistics + ((sequence * heads + number) * tiles.count(length) + tile) * PAGE


# ---- The producer ----


@inline
def _send_own_tiles(stream: Stream, lap: int, job: Job, head: Head) -> None:
    own = [tile_of(stream, head, job, group) for group in range(stream.groups)]
    for tile in own:
        streams.prefetch(stream, head, tile)
    streams.send_job(stream, lap, job)
    for group, tile in enumerate(own):
        streams.send_own(stream, lap, group, head, tile)


@cuda.jit(device=True, inline="always")
def produce(stream: Stream, rule: Rule, statistics: Pointer, sizes: Sizes) -> None:
    """One thread takes the block's jobs, and fetches all that the groups will ask for, in order."""
    streams.trade_registers(stream, True)
    if ptx_hopper.warp() % 4 == 0 and ptx_hopper.is_elected():
        number, jobs, lap, turn = cuda.blockIdx.x + 0, _job_count(stream, sizes), 0, 0
        while number < jobs:
            job = _job(stream, number, sizes)
            head, other = heads_of(stream, job, sizes)
            span, first_turn = visits(stream, rule, head, job), turn
            for _ in range(max(quotient(other.heads, head.heads), 1)):
                for j in range(first_tile(span), end_tile(span)):
                    streams.send_turn(stream, turn, other, j, page_of(statistics, other, j))
                    if turn == first_turn:  # not before, since this may wait for the last job's end
                        _send_own_tiles(stream, lap, job, head)
                    turn += 1
                other = next_head(other)
            number, lap = cuda.gridDim.x + ptx.take_ticket(jobs), lap + 1
        streams.send_job(stream, lap, None)
