"""How flash attention brings the other side's tiles past its own: a pair of them for each turn.

In the simple form a block is one group of four warps, and does one job. It copies the next pair
into a ring of two stages while it multiplies this one. Where shared memory is scarce the ring has
one stage, and another block multiplies while this one waits.

That reads more than Hopper's L2 cache can deliver. So there a block can be *specialised*: several
groups, each with its own tile, share one ring, which a producer warp fills by TMA. No barrier holds
the groups together, so one does its softmax while another has the tensor cores. Such a block fills
its SM, and nothing would hide the wait at its start. It therefore stays and does one job after
another, a *lap* each, and the producer fetches for the next while the groups finish this one.

Shared memory holds the ring's tiles, the groups' own, a page of statistics for each stage, and the
barriers.
"""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias

from numba import cuda

from xtrain_kernels import ptx, ptx_hopper, tiles
from xtrain_kernels.limits import REGISTERS
from xtrain_kernels.ptx import Half
from xtrain_kernels.ptx_hopper import BARRIER_BYTES, PANEL_BYTES
from xtrain_kernels.registers import (
    BOOL,
    I64,
    U32,
    Fixed,
    Index,
    Pointer,
    convert,
    inline,
    join,
    when,
)
from xtrain_kernels.tiles import SIZE, THREADS, Address, Head, Strided, Tile, Vector

# A kernel: forward, or the part of backward that owns queries, or the part that owns keys.
Role: TypeAlias = Literal["forward", "queries", "keys"]

PAGE = 3 * SIZE  # numbers
PAGE_BYTES = 4 * PAGE
SIGNAL_BYTES = 2 * BARRIER_BYTES + 16  # see `Signals`
NO_JOB = 2**32 - 1
OWN_MAP, OUT_MAP = 2, 4  # tensor maps come in this order: the streamed pair, the own tiles, `out`


@dataclasses.dataclass(frozen=True)
class Stream(Fixed):
    role: Role
    size: int  # of a query or a key
    value_size: int
    hopper: bool = False  # whether the matmuls are `wgmma`
    stages: int = 2  # in the ring
    resident: int = 1  # blocks on an SM
    overlap: bool = False  # whether arithmetic runs beside the group's matmuls, in more registers
    specialised: bool = False  # only such a block has the choices below
    groups: int = 1  # of four warps
    held: bool = False  # whether a group moves its own tiles to registers
    buffers: int = 1  # for the own tiles. With two, the next job's can come early

    @property
    def owns_keys(self) -> bool:
        return self.role == "keys"

    @property
    def laps(self) -> int:
        """The most jobs that a block does."""
        return 2**31 if self.specialised else 1

    @property
    def ahead(self) -> int:
        """How many turns early a group fetches, if it does so itself."""
        return 0 if self.specialised else self.stages - 1

    @property
    def pair(self) -> tuple[int, ...]:
        return self.size, self.value_size

    @property
    def own(self) -> tuple[int, ...]:
        """The sizes of a group's own tiles: queries; queries and `dout`; or keys and values."""
        return (self.size,) if self.role == "forward" else self.pair

    @property
    def page_bytes(self) -> int:
        """A ring of one stage has no space to spare, and reads the pages in global memory."""
        return PAGE_BYTES if self.owns_keys and self.stages > 1 else 0

    @property
    def first_own(self) -> int:
        return self.stages * tiles.shared_bytes(*self.pair)

    @property
    def first_page(self) -> int:
        return self.first_own + self.buffers * self.groups * tiles.shared_bytes(*self.own)

    @property
    def first_signal(self) -> int:
        return self.first_page + self.stages * self.page_bytes

    @property
    def shared_bytes(self) -> int:
        signals = self.stages + self.buffers if self.specialised else 0
        return self.first_signal + signals * SIGNAL_BYTES

    @property
    def threads(self) -> int:
        """The producer comes with three idle warps, since registers are traded by groups."""
        return THREADS * (self.groups + 1) if self.specialised else THREADS

    def launch(self) -> dict[str, int]:
        """The arguments of `@kernel`."""
        maps = OUT_MAP + 1 if self.role == "queries" else OWN_MAP + len(self.own)
        return dict(
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            resident=self.resident,
            tensor_maps=maps if self.specialised else 0,
        )


# ---- Where things lie ----


def _stage(stream: Stream, turn: Index) -> Index:
    return convert(turn, U32) % stream.stages


def _buffer(stream: Stream, lap: Index) -> Index:
    return convert(lap, U32) % stream.buffers


@inline
def group(stream: Stream) -> int:
    """This thread's. The producer's group is the last."""
    return ptx_hopper.warp() >> 2 if stream.specialised else convert(0, I64)


@inline
def is_producer(stream: Stream) -> bool:
    return group(stream) == stream.groups


def _slot(stream: Stream, lap: Index, group: Index) -> Index:
    return _buffer(stream, lap) * stream.groups + group


def _own(stream: Stream, slot: Index, which: int) -> Tile:
    within = stream.first_own + tiles.shared_bytes(*stream.own[:which])
    return ptx.shared_base() + slot * tiles.shared_bytes(*stream.own) + within


@inline
def own(stream: Stream, lap: int, group: int, which: int) -> Tile:
    """After the shuffle, the assembler keeps the address in a register that the warp shares."""
    slot = _slot(stream, lap, group)
    return _own(stream, ptx_hopper.from_lane(slot, 0) if stream.specialised else slot, which)


@inline
def tile(stream: Stream, turn: int, which: int) -> Tile:
    within = tiles.shared_bytes(*stream.pair[:which])
    return ptx.shared_base() + _stage(stream, turn) * tiles.shared_bytes(*stream.pair) + within


@inline
def page(stream: Stream, turn: int) -> Address:
    return ptx.shared_base() + stream.first_page + _stage(stream, turn) * PAGE_BYTES


class Signals(NamedTuple):
    """What goes with one stage of the ring, or one buffer of own tiles, in a specialised block."""

    full: Address  # a barrier at which the groups wait for the producer
    empty: Address  # and one for the reverse
    job: Address  # four words that say whose own tiles these are
    phase: Index  # how often it has been used before


def _signals(stream: Stream, slot: Index, phase: Index) -> Signals:
    first = ptx.shared_base() + stream.first_signal + slot * SIGNAL_BYTES
    return Signals(first, first + BARRIER_BYTES, first + 2 * BARRIER_BYTES, phase)


def _of_turn(stream: Stream, turn: Index) -> Signals:
    return _signals(stream, _stage(stream, turn), convert(turn, U32) // stream.stages)


def _of_lap(stream: Stream, lap: Index) -> Signals:
    slot = _buffer(stream, lap) + stream.stages
    return _signals(stream, slot, convert(lap, U32) // stream.buffers)


def _reporters(stream: Stream) -> int:
    """Of a warp's threads, how many end a turn. Each answers for what it read by itself."""
    return 32 if stream.page_bytes else 1


# ---- What a group does ----


@inline
def start(stream: Stream) -> None:
    if not stream.specialised:
        return
    warps = 4 * stream.groups
    with when(ptx.thread() == 0):
        for turn in range(stream.stages):
            ptx_hopper.make_barrier(_of_turn(stream, turn).full, 1)
            ptx_hopper.make_barrier(_of_turn(stream, turn).empty, warps * _reporters(stream))
        for lap in range(stream.buffers):
            ptx_hopper.make_barrier(_of_lap(stream, lap).full, 1)
            ptx_hopper.make_barrier(_of_lap(stream, lap).empty, warps * 32)
    ptx_hopper.publish_barriers()


@inline
def trade_registers(stream: Stream, is_producer: bool) -> None:
    """The producer's group gives the others all the registers that it can spare."""
    if not stream.specialised or stream.groups == 1:  # one group has all that a thread can name
        return
    total = REGISTERS // stream.threads // 8 * 8 * (stream.groups + 1)
    each = (total - ptx_hopper.FEWEST_REGISTERS) // stream.groups // 8 * 8
    if is_producer:
        ptx_hopper.lower_registers(total - each * stream.groups)
    else:
        ptx_hopper.raise_registers(each)


@inline
def await_job(stream: Stream, lap: int) -> Vector:
    signals = _of_lap(stream, lap)
    ptx_hopper.await_phase(signals.full, signals.phase)
    words = ptx.load_shared(signals.job, "r", 4)
    return convert(join(ptx_hopper.from_lane(word, 0) for word in words), I64)


@inline
def fetch_own(stream: Stream, sources: tuple[Strided, ...], head: Head, index: int) -> None:
    """The first turn waits for them. A third, `out`, borrows a tile of the ring until then."""
    if stream.specialised:
        return
    for which, size in enumerate(stream.own):
        tiles.fetch(own(stream, 0, 0, which), sources[which], head, index, size)
    if stream.role == "queries":
        tiles.fetch(tile(stream, stream.ahead, 1), sources[2], head, index, stream.value_size)


@inline
def await_out(stream: Stream, out: Strided, head: Head, index: int, half: Half) -> Vector:
    """The group's tile of `out`, in registers. Its own tiles have then arrived too."""
    if stream.specialised:  # its ring is never idle
        return tiles.read_global(out, head, index, stream.value_size)
    tiles.arrive(stream.hopper)
    return tiles.read(tile(stream, stream.ahead, 1), stream.value_size, half)


@inline
def release_own(stream: Stream, lap: int, at_the_start: bool) -> None:
    """A job calls this at its start and at its end. Tiles that are held are free from the start."""
    if stream.specialised and stream.held == at_the_start:
        if stream.held:  # or TMA may overwrite the tiles while they are still being read
            ptx.publish_to_tensor_cores()
        ptx_hopper.arrive(_of_lap(stream, lap).empty)


@inline
def fetch(
    stream: Stream, turn: int, a: Strided, b: Strided, head: Head, index: int, source: Pointer
) -> None:
    """Start on what a turn multiplies: keys and values; or queries, their `dout` and their page."""
    if stream.specialised:
        return
    tiles.fetch(tile(stream, turn, 0), a, head, index, stream.size)
    tiles.fetch(tile(stream, turn, 1), b, head, index, stream.value_size)
    if stream.page_bytes:
        with when((chunk := ptx.thread()) < PAGE_BYTES // 16):
            ptx.copy_async(page(stream, turn) + chunk * 16, source, chunk * 4, True)
    if not stream.ahead:  # they are for the turn at hand
        tiles.arrive(stream.hopper)


@inline
def await_turn(stream: Stream, turn: int) -> None:
    if stream.specialised:
        signals = _of_turn(stream, turn)
        ptx_hopper.await_phase(signals.full, signals.phase)
    elif stream.ahead:
        tiles.arrive(stream.hopper)
    else:
        ptx.barrier()


@inline
def end_turn(stream: Stream, turn: int) -> int:
    """Returns the next."""
    if stream.specialised:
        ptx_hopper.sync_warp()
        with when(ptx.thread() & 31 < _reporters(stream)):
            ptx_hopper.arrive(_of_turn(stream, turn).empty)
    return convert(turn, I64) + 1


@inline
def _is_shared(stream: Stream) -> bool:
    return convert(stream.groups > 1, BOOL)


@cuda.jit(device=True, inline="always")
def sit_out(stream: Stream, turn: int, count: int) -> int:
    """Let turns go by that only other groups need. Returns the next."""
    if _is_shared(stream):
        for idle in range(turn, turn + count):
            await_turn(stream, idle)
            end_turn(stream, idle)
        return turn + count
    return turn


# ---- What the producer does ----


def _corners(head: Head, index: Index, size: int) -> list[Vector]:
    """Of each panel of a tile, in a tensor map of (size, heads, T, B)."""
    sequence, number, _, _ = head
    return [
        join(convert(x, U32) for x in (column, number, index * SIZE, sequence))
        for column in range(0, size, 64)
    ]


def _send_tile(target: Tile, full: Address, tensor_map: int, corners: list[Vector]) -> None:
    for panel, corner in enumerate(corners):
        ptx_hopper.fetch_box(target + panel * PANEL_BYTES, full, tensor_map, corner)


@inline
def send_turn(stream: Stream, turn: int, head: Head, index: int, source: Pointer) -> None:
    full, empty, _, phase = _of_turn(stream, turn)
    ptx_hopper.await_phase(empty, phase + 1)
    ptx_hopper.arrive_and_expect(full, tiles.shared_bytes(*stream.pair) + stream.page_bytes)
    for which, size in enumerate(stream.pair):
        _send_tile(tile(stream, turn, which), full, which, _corners(head, index, size))
    if stream.page_bytes:
        ptx_hopper.fetch_bytes(page(stream, turn), full, source, PAGE_BYTES)


@inline
def send_job(stream: Stream, lap: int, job: Vector | None) -> None:
    """`send_own` follows for each group. None tells them that no job is left."""
    full, empty, words, phase = _of_lap(stream, lap)
    ptx_hopper.await_phase(empty, phase + 1)
    if job is None:
        ptx.store_shared(words, join([convert(NO_JOB, U32)] * 4))
        ptx_hopper.arrive(full)
    else:
        ptx.store_shared(words, convert(job, U32))
        ptx_hopper.arrive_and_expect(full, stream.groups * tiles.shared_bytes(*stream.own))


@inline
def send_own(stream: Stream, lap: int, group: int, head: Head, index: int) -> None:
    for which, size in enumerate(stream.own):
        target = _own(stream, _slot(stream, lap, group), which)
        _send_tile(target, _of_lap(stream, lap).full, OWN_MAP + which, _corners(head, index, size))


@inline
def prefetch(stream: Stream, head: Head, index: int) -> None:
    """Bring to the L2 cache what a group will wait for: `out`, and own tiles that come late."""
    sizes = {OUT_MAP: stream.value_size} if stream.role == "queries" else {}
    if stream.buffers == 1 and not stream.held:
        sizes |= dict(enumerate(stream.own, OWN_MAP))
    for tensor_map, size in sizes.items():
        for corner in _corners(head, index, size):
            ptx_hopper.prefetch_box(tensor_map, corner)
