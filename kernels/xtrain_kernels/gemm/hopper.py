"""The matmul on Hopper. A producer warp loads, and two groups of four consumer warps multiply.

Shared memory holds a ring of stages, each one step's panels of a and b. A stage has two barriers:
`full`, at which its bytes arrive, and `empty`, at which the warps say that they are done with it.
The producer runs ahead by the whole ring, also into the next tile. While one group waits for its
matmul, the other starts the next, so the tensor cores are never idle.

A finished tile leaves through TMA too. Each warp lays its 16 rows out in slots of its
own, 128 bytes of each row to a slot, and goes back to multiplying while they drain. The arrays
that the epilogue reads, its extras, arrive in those slots while the tile is being multiplied.
"""

import functools

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels import ptx_hopper as hopper
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.elementwise import results_of
from xtrain_kernels.gemm.jobs import (
    DEPTH,
    HEIGHT,
    Job,
    Problem,
    Variant,
    corner,
    exists,
    first_group,
    group_of,
    job_in,
)
from xtrain_kernels.gemm.loss import VOCAB, Loss, exponentiate, fetch_targets, hide_padding
from xtrain_kernels.ptx_hopper import BARRIER_BYTES, PANEL_BYTES
from xtrain_kernels.registers import (
    U32,
    Index,
    Pointer,
    SharedAddress,
    Vector,
    convert,
    inline,
    join,
    when,
)
from xtrain_kernels.vectors import full, load_words, where

A, B, OUT = range(3)  # the tensor maps: from `OUT` on, the epilogue's results and then its extras
SHARED_BYTES, SLOT_BYTES = 226 << 10, 16 * 128
WARPS = HEIGHT // 16  # the consumers. The producer is one more


class Shared:
    """Where things lie in shared memory: the stages, then the slots, then the barriers."""

    def __init__(self, variant: Variant) -> None:
        self.stage_bytes = 2 * DEPTH * (HEIGHT + variant.width)
        results = len(variant.epilogue.results)
        self.extra_slots = variant.width // 64 * variant.extras  # results then take their places
        spare_slots = max(0, results - variant.extras) if variant.extras else 2 * results
        self.slots = self.extra_slots + spare_slots
        all_slots = WARPS * self.slots * SLOT_BYTES
        self.stages = min(8, (SHARED_BYTES - all_slots) // self.stage_bytes)
        self.first_slot = self.stages * self.stage_bytes
        self.first_barrier = self.first_slot + all_slots
        self.size = self.first_barrier + (2 * self.stages + WARPS) * BARRIER_BYTES

    def panel(self, stage: Index, number: Index) -> SharedAddress:
        return ptx.shared_base() + stage * self.stage_bytes + number * PANEL_BYTES

    def slot(self, warp: Index, number: int) -> SharedAddress:
        first = ptx.shared_base() + self.first_slot + warp * (self.slots * SLOT_BYTES)
        return first + number * SLOT_BYTES

    def full(self, stage: Index) -> SharedAddress:
        return ptx.shared_base() + self.first_barrier + stage * BARRIER_BYTES

    def empty(self, stage: Index) -> SharedAddress:
        return self.full(stage + self.stages)

    def extra_is_in(self, warp: Index) -> SharedAddress:
        return self.full(warp + 2 * self.stages)


def _lane() -> Vector:
    return ptx.thread() & 31


@inline
def _make_barriers(variant: Variant) -> None:
    shared = Shared(variant)
    with when(ptx.thread() == 0):
        for stage in range(shared.stages):
            hopper.make_barrier(shared.full(stage), 1)
            hopper.make_barrier(shared.empty(stage), WARPS)
        for warp in range(WARPS):
            hopper.make_barrier(shared.extra_is_in(warp), 1)
    hopper.publish_barriers()


# ---- The ring. A `turn` counts stages in its low byte, and laps above that. ----


@inline
def _after(variant: Variant, turn: Index) -> Index:
    last = Shared(variant).stages - 1
    return where(turn & 255 == last, turn + (256 - last), turn + 1)


@inline
def _first_turn() -> Index:
    return convert(0, U32)


@inline
def _fetch(variant: Variant, turn: Index, job: Job, step: Index) -> None:
    shared, stage, (top, left, first, _, a, b, _) = Shared(variant), turn & 255, job
    hopper.await_phase(shared.empty(stage), (turn >> 8) - 1)
    hopper.arrive_and_expect(shared.full(stage), shared.stage_bytes)
    panels = [(A, a, top + at, variant.a_transposed) for at in range(0, HEIGHT, 64)]
    panels += [(B, b, left + at, variant.b_transposed) for at in range(0, variant.width, 64)]
    for i, (tensor_map, place, along, transposed) in enumerate(panels):
        box = corner(place, along, first + step * DEPTH, transposed)
        hopper.fetch_box(shared.panel(stage, i), shared.full(stage), tensor_map, box)


@inline
def _multiply(variant: Variant, total: Vector, turn: Index, warp: Index, step: Index) -> Vector:
    shared, stage = Shared(variant), turn & 255
    hopper.await_phase(shared.full(stage), turn >> 8)
    a, b = shared.panel(stage, warp >> 2), shared.panel(stage, HEIGHT // 64)
    total = hopper.matmul(total, a, b, variant.a_transposed, variant.b_transposed, step > 0)
    with when(_lane() == 0):
        hopper.arrive(shared.empty(stage))
    return total


# ---- The epilogue, in parts of a slot's worth of columns ----


def _box(variant: Variant, job: Job, warp: Index, part: int) -> Vector:
    top, left, *_, out = job
    return corner(out, top + 16 * warp, left + part * (32 if variant.wide else 64), False)


def _square(slot: SharedAddress, number: int) -> SharedAddress:
    """This lane's address in one of the four 16 x 16 of a bfloat16 slot."""
    row, half = _lane() & 15, _lane() >> 4
    return slot + row * 128 + (((2 * number + half) ^ (row & 7)) << 4)


@inline
def _fetch_bias(variant: Variant, bias: Pointer | None, left: Index, n: Index) -> Vector:
    """Early, so that it has come when the sum is done: each lane takes two of every 64."""
    if bias is None:
        return full(1, 0.0)
    columns = [convert(left, U32) + _lane() * 2 + j for j in range(0, variant.width, 64)]
    return join(load_words(bias, where(at < n, at, 0), 1) for at in columns)


@inline
def _fetch_extras(variant: Variant, job: Job, warp: Index) -> None:
    shared, first_map = Shared(variant), OUT + len(variant.epilogue.results)
    barrier = shared.extra_is_in(warp)
    with when(_lane() == 0):
        hopper.await_sent(0)
        hopper.arrive_and_expect(barrier, shared.extra_slots * SLOT_BYTES)
        for n in range(shared.extra_slots):
            part, which = divmod(n, variant.extras)
            box = _box(variant, job, warp, part)
            hopper.fetch_box(shared.slot(warp, n), barrier, first_map + which, box)
    hopper.sync_warp()


def _lay_out(slot: SharedAddress, number: int, x: Vector, wide: bool) -> None:
    """One 16 x 16 of a slot, of which each lane has eight numbers."""
    if not wide:
        hopper.store_matrices(_square(slot, number), ptx.pack_bf16(x))
        return
    row, pair = _lane() >> 2, _lane() & 3
    for j in range(2):
        chunk = 4 * number + 2 * j + (pair >> 1)
        address = slot + row * 128 + ((chunk ^ row) << 4) + (pair & 1) * 8
        ptx.store_shared(address, x[4 * j :][:2])
        ptx.store_shared(address + 8 * 128, x[4 * j + 2 :][:2])


def _with_bias(total: Vector, bias: Vector, square: int) -> Vector:
    """This lane's eight numbers of a 16 x 16. The biases come from the lanes that fetched them."""
    numbers = total[8 * square :][:8]
    if len(bias) == 1:
        return numbers
    eights = 2 * square, 2 * square + 1
    words = [hopper.from_lane(bias[j // 8], j % 8 * 4 + (_lane() & 3)) for j in eights]
    return numbers + ptx.unpack_bf16(join(word for word in words for _ in range(2)))


@inline
def _finish(
    variant: Variant,
    total: Vector,
    bias: Vector,
    constants: tuple[Vector, ...],
    job: Job,
    warp: Index,
    lap: Index,
) -> None:
    shared, extras, results = Shared(variant), variant.extras, len(variant.epilogue.results)
    squares = 2 if variant.wide else 4  # in a slot
    slots = [shared.slot(warp, n) for n in range(shared.slots)]
    spare = slots[shared.extra_slots :]  # a queue: the slot that was sent last comes last
    if extras:
        hopper.await_phase(shared.extra_is_in(warp), lap)
    for part in range(len(total) // 8 // squares):
        sources = slots[part * extras :][:extras]
        targets, spare = (sources + spare)[:results], (sources + spare)[results:]
        if results > extras:  # TMA must be done with the spare slots that were just taken
            hopper.await_sent(len(spare) if part else 0)
            hopper.sync_warp()
        for j in range(squares):  # a few numbers at a time, since `total` leaves few registers
            values = [_with_bias(total, bias, part * squares + j)]
            values += [ptx.unpack_bf16(ptx.load_matrices(_square(x, j), False)) for x in sources]
            computed = results_of(variant.epilogue, [*values, *constants])
            for slot, result in zip(targets, computed, strict=True):
                _lay_out(slot, j, result, variant.wide)
        ptx.publish_to_tensor_cores()
        hopper.sync_warp()
        with when(_lane() == 0):
            for which, slot in enumerate(targets):
                hopper.send_box(slot, OUT + which, _box(variant, job, warp, part), variant.add)
        spare += targets
    hopper.sync_warp()


@functools.cache
def gemm_hopper(variant: Variant) -> Kernel:
    grouping, width, share = variant.grouping, variant.width, variant.width // 2
    extras, results = variant.extras, len(variant.epilogue.results)

    @kernel(32 * (WARPS + 1), Shared(variant).size, tensor_maps=OUT + results + extras)
    def run(
        problem: Problem, bias: Pointer | None, constants: tuple[Vector, ...], loss: Loss | None
    ) -> None:
        _make_barriers(variant)
        warp = hopper.warp()
        shape = grouping, width
        number = cuda.blockIdx.x + 0  # of the job. Adding widens it to 64 bits, as it is later
        turn = _first_turn()
        group = group_of(number, first_group(problem, grouping), problem, shape)
        if warp == WARPS:  # the producer, of which one thread is enough
            while cuda.threadIdx.x == 32 * WARPS and exists(group, problem):
                job = job_in(group, number, problem, shape)
                for step in range(job.steps):
                    _fetch(variant, turn, job, step)
                    turn = _after(variant, turn)
                number += cuda.gridDim.x
                group = group_of(number, group, problem, shape)
            return

        total, lap = full(share, 0.0), 0
        while exists(group, problem):
            job = job_in(group, number, problem, shape)
            words = _fetch_bias(variant, bias, job.left, problem[1])
            if loss is not None:
                top = job.top + 16 * warp
                targets = fetch_targets(loss, top, problem[0])
            # The warps fetch their extras at different steps. All at once would hold up the ring.
            own_step = min(1 + (warp * job.steps >> 4), job.steps - 1)
            for step in range(job.steps):
                total, turn = _multiply(variant, total, turn, warp, step), _after(variant, turn)
                if extras and step == own_step:
                    _fetch_extras(variant, job, warp)
            if loss is not None:
                if job.left + width > loss[VOCAB]:
                    total = hide_padding(total, job.left, loss[VOCAB])
                total = exponentiate(total, targets, loss, top, job.left, problem[:2])
            _finish(variant, total, words, constants, job, warp, lap)
            number, lap = number + cuda.gridDim.x, lap + 1
            group = group_of(number, group, problem, shape)
        hopper.await_sent(0)

    return run
