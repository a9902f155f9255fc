"""How flash attention brings the other side's tiles past its own: a pair of them for each turn.

Usually a block is four warps, which copy the next pair themselves while they multiply this one.
With heads of 128 that reads more than the L2 cache can deliver. So on Hopper a block can be
*paired*: several groups of four warps, each with its own tile, share one stream. TMA fills a
ring, as in `gemm/hopper.py`, and no barrier holds the groups together, so one does its softmax
while another has the tensor cores.

Turing cannot copy in the background, and has only 64 KiB of shared memory. There a turn fetches its
own pair and nothing ahead. With heads of 64 two blocks then fit, and one multiplies while the other
waits. The tiles leave no space for the statistics, which are read from global memory.

Shared memory holds the ring's tiles, the groups' own, a page of statistics for each stage, and the
barriers.
"""

import dataclasses

from xtrain_kernels import ptx, ptx_hopper, tiles
from xtrain_kernels.ptx_hopper import BARRIER_BYTES, PANEL_BYTES
from xtrain_kernels.registers import I64, U32, Fixed, Index, Pointer, convert, inline, join, when
from xtrain_kernels.tiles import SIZE, THREADS, Address, Head, Strided, Tile

PAGE = 3 * SIZE  # numbers
PAGE_BYTES = 4 * PAGE


@dataclasses.dataclass(frozen=True)
class Stream(Fixed):
    size: int  # of a head
    hopper: bool
    groups: int  # of four warps; more than 1 is paired
    own_tiles: int  # that a group has
    pages: bool = False
    ahead: int = 1  # turns that are fetched early
    stages: int = 2  # in the ring: those, the turn at hand, and any by which a group may lag

    @classmethod
    def on_turing(cls, size: int, own_tiles: int) -> "Stream":
        return cls(size, hopper=False, groups=1, own_tiles=own_tiles, ahead=0, stages=1)

    @property
    def reporters(self) -> int:
        """Of a warp's threads, how many end a turn. Each answers for what it read by itself."""
        return 32 if self.pages else 1

    @property
    def first_page(self) -> int:
        return tiles.shared_bytes(2 * self.stages + self.groups * self.own_tiles, self.size)

    @property
    def page_bytes(self) -> int:
        return PAGE_BYTES if self.pages else 0

    @property
    def first_barrier(self) -> int:
        return self.first_page + self.stages * self.page_bytes

    def launch(self, resident: int) -> dict[str, int]:
        """The arguments of `@kernel`. Paired blocks and Turing's have their own `resident`."""
        if self.groups == 1:
            resident = resident if self.ahead else 2
            return dict(threads=THREADS, shared_bytes=self.first_barrier, resident=resident)
        shared_bytes = self.first_barrier + 2 * self.stages * BARRIER_BYTES
        threads = THREADS * self.groups
        return dict(threads=threads, shared_bytes=shared_bytes, resident=1, tensor_maps=2)


def _stage(stream: Stream, turn: Index) -> Index:
    return convert(turn, U32) % stream.stages


def _full(stream: Stream, turn: Index) -> Address:
    return ptx.shared_base() + stream.first_barrier + _stage(stream, turn) * 2 * BARRIER_BYTES


def _empty(stream: Stream, turn: Index) -> Address:
    return _full(stream, turn) + BARRIER_BYTES


@inline
def group(stream: Stream) -> int:
    return ptx_hopper.warp() >> 2 if stream.groups > 1 else convert(0, I64)


@inline
def own(stream: Stream, group: int, which: int) -> Tile:
    return tiles.in_shared(2 * stream.stages + group * stream.own_tiles + which, stream.size)


@inline
def tile(stream: Stream, turn: int, which: int) -> Tile:
    return tiles.in_shared(2 * _stage(stream, turn) + which, stream.size)


@inline
def page(stream: Stream, turn: int) -> Address:
    return ptx.shared_base() + stream.first_page + _stage(stream, turn) * PAGE_BYTES


@inline
def start(stream: Stream) -> None:
    if stream.groups > 1:
        with when(ptx.thread() == 0):
            for stage in range(stream.stages):
                ptx_hopper.make_barrier(_full(stream, stage), 1)
                ptx_hopper.make_barrier(_empty(stream, stage), 4 * stream.groups * stream.reporters)
        ptx_hopper.publish_barriers()


@inline
def fetch(
    stream: Stream, turn: int, a: Strided, b: Strided, head: Head, index: int, source: Pointer
) -> None:
    """Start on what a turn multiplies: keys and values; or queries, their `dout` and their page."""
    if stream.groups == 1:
        tiles.fetch(tile(stream, turn, 0), a, head, index, stream.size)
        tiles.fetch(tile(stream, turn, 1), b, head, index, stream.size)
        if stream.pages:
            with when((chunk := ptx.thread()) < PAGE_BYTES // 16):
                ptx.copy_async(page(stream, turn) + chunk * 16, source, chunk * 4, True)
        if not stream.ahead:  # they are for the turn at hand
            ptx.barrier()
        return
    (sequence, number, _, _), full = head, _full(stream, turn)
    with when(ptx.thread() == 0):
        ptx_hopper.await_phase(_empty(stream, turn), convert(turn, U32) // stream.stages + 1)
        count = tiles.shared_bytes(2, stream.size) + stream.page_bytes
        ptx_hopper.arrive_and_expect(full, count)
        for which in range(2):
            for panel in range(stream.size // 64):
                corner = number * stream.size + 64 * panel, index * SIZE, sequence
                target = tile(stream, turn, which) + panel * PANEL_BYTES
                ptx_hopper.fetch_box(target, full, which, join(convert(x, U32) for x in corner))
        if stream.pages:
            ptx_hopper.fetch_bytes(page(stream, turn), full, source, PAGE_BYTES)
    ptx_hopper.sync_warp()


@inline
def await_own(stream: Stream) -> None:
    """Unless the block is paired, the first turn waits for them anyway."""
    if stream.groups > 1:
        tiles.arrive(True)


@inline
def await_turn(stream: Stream, turn: int) -> None:
    if stream.groups > 1:
        ptx_hopper.await_phase(_full(stream, turn), convert(turn, U32) // stream.stages)
    else:
        tiles.arrive(stream.hopper)


@inline
def end_turn(stream: Stream, turn: int) -> None:
    if stream.groups > 1:
        ptx_hopper.sync_warp()
        with when(ptx.thread() & 31 < stream.reporters):
            ptx_hopper.arrive(_empty(stream, turn))
