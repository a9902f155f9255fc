"""The inline PTX that only Hopper has: barriers in memory, TMA and `wgmma`.

A copy is asynchronous: one thread starts it, and goes on until it chooses to wait.
"""

from xtrain_kernels.ptx import Half, asm, operand_list, thread
from xtrain_kernels.registers import (
    I64,
    U32,
    Condition,
    Index,
    Pointer,
    SharedAddress,
    Vector,
    convert,
    inline,
    join,
)

BARRIER_BYTES, MAP_BYTES = 8, 128
FEWEST_REGISTERS = 24  # that a thread may keep
PANEL_BYTES = 64 * 128  # 64 rows of 64 halves, swizzled as tiles.py describes


def _do(text: str, *operands: Vector) -> None:
    asm(text, "", *operands, ordered=True)


def _words(*numbers: Index) -> Vector:
    return join(convert(x, U32) for x in numbers)


# ---- Warps ----


def from_lane(word: Vector, lane: Index) -> Vector:
    return asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "r", _words(word, lane), ordered=True)


@inline
def warp() -> Index:
    """This warp's number. The shuffle tells the assembler that all its lanes have the same."""
    return convert(from_lane(thread() >> 5, 0), I64)


@inline
def is_elected() -> Condition:
    """True in one lane. The assembler then knows that it runs alone, and needs fewer registers."""
    text = "{ .reg .pred p; elect.sync _|p, -1; selp.u32 $0, 1, 0, p; }"
    return asm(text, "r", ordered=True) != 0


@inline
def sync_warp() -> None:
    _do("bar.warp.sync -1;")


def lower_registers(count: int) -> None:
    """A group of four warps keeps so many for each thread, and leaves the rest to the block."""
    _do(f"setmaxnreg.dec.sync.aligned.u32 {count};")


def raise_registers(count: int) -> None:
    """It waits until others have left enough."""
    _do(f"setmaxnreg.inc.sync.aligned.u32 {count};")


# ---- Barriers in shared memory. A phase ends when enough threads, and all the bytes that they
# announced, have arrived; then the next begins. Those who wait need not be those who arrive. ----


@inline
def make_barrier(barrier: SharedAddress, arrivals: int) -> None:
    _do("mbarrier.init.shared::cta.b64 [$0], $1;", _words(barrier, arrivals))


@inline
def publish_barriers() -> None:
    """Every thread of the block, and TMA, waits until they have been made."""
    _do("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta; barrier.sync 0;")


@inline
def arrive(barrier: SharedAddress) -> None:
    _do("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)


@inline
def arrive_and_expect(barrier: SharedAddress, count: int) -> None:
    """The phase will also wait for so many bytes from TMA."""
    _do("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", _words(barrier, count))


@inline
def await_phase(barrier: SharedAddress, phase: Index) -> None:
    """Wait for the end of phase 0, 1, 2, ..., of which only the parity counts. -1 has ended."""
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    _do(f"{{ .reg .pred done; AGAIN: {attempt} @!done bra AGAIN; }}", _words(barrier, phase & 1))


# ---- TMA, the Tensor Memory Accelerator. A tensor map describes a stack of matrices and the
# size of a box. TMA moves the box at (column, row, ...), and swizzles it on the way.
# What lies outside a matrix is read as zeros, and is not written. ----


def _map(number: int) -> Vector:
    """The kernel's maps are a parameter that numba does not know of: see `compiler.Kernel`."""
    text = "{ .reg .b64 at; mov.u64 at, tensor_maps; cvta.param.u64 $0, at; }"
    return asm(text, "l") + number * MAP_BYTES


@inline
def fetch_box(
    target: SharedAddress, barrier: SharedAddress, tensor_map: int, corner: Vector
) -> None:
    copy = (
        f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    )
    text = f"{copy} [$1], [$0, {operand_list(3, len(corner))}], [$2];"
    _do(text, _map(tensor_map), target, barrier, corner)


def prefetch_box(tensor_map: int, corner: Vector) -> None:
    """Only as far as the L2 cache."""
    prefetch = f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global"
    _do(f"{prefetch} [$0, {operand_list(1, len(corner))}];", _map(tensor_map), corner)


def fetch_bytes(target: SharedAddress, barrier: SharedAddress, source: Pointer, count: int) -> None:
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    _do(f"{copy} [$0], [$1], {count}, [$2];", target, source, barrier)


@inline
def send_box(source: SharedAddress, tensor_map: int, corner: Vector, add: bool) -> None:
    route = f"tensor.{len(corner)}d.global.shared::cta"
    if add:
        copy = f"cp.reduce.async.bulk.{route}.add.bulk_group"
    else:
        copy = f"cp.async.bulk.{route}.bulk_group"
    text = f"{copy} [$0, {operand_list(2, len(corner))}], [$1]; cp.async.bulk.commit_group;"
    _do(text, _map(tensor_map), source, corner)


@inline
def await_sent(pending: int) -> None:
    """Wait until TMA has read all but the last `pending` boxes that this thread sent."""
    _do(f"cp.async.bulk.wait_group.read {pending};")


@inline
def store_matrices(address: SharedAddress, words: Vector) -> None:
    """The reverse of `ptx.load_matrices`."""
    _do(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};", address, words)


# ---- Matmuls by a group of four warps, which read their operands in shared memory ----


def _descriptors(tile: SharedAddress, transposed: bool, depth: int) -> Vector:
    """One for each 16 of a tile's depth, which runs along its rows or, if transposed, down.

    It holds the address, the distance between panels, that between 8 rows, and the swizzle.
    """
    low = asm(f"or.b32 $0, $1, {PANEL_BYTES >> 4 << 16};", "r", tile >> 4)
    text, steps = f"mov.b64 $0, {{$1, {1 << 30 | 1024 >> 4}}};", range(0, depth, 16)
    offsets = [k * 128 if transposed else k // 64 * PANEL_BYTES + k % 64 * 2 for k in steps]
    return join(asm(text, "l", low + (offset >> 4)) for offset in offsets)


@inline
def matmul(
    total: Vector,
    a: Vector,
    b: SharedAddress,
    a_transposed: bool,
    b_transposed: bool,
    add: Condition,
    depth: int = 64,
    wait: bool = True,
    half: Half = "bf16",
) -> Vector:
    """a @ b.T, plus `total` if `add`. `a` has 64 rows, in shared memory or packed in registers.

    `b` has twice as many as a thread has results. With no `total`, that is 64. Without `wait`, the
    result may be used only by way of `await_matmul`.
    """
    n = 32 if total is None else len(total)
    steps = depth // 16
    in_registers = len(a) > 1
    left = a if in_registers else _descriptors(a, a_transposed, depth)
    mma = f"wgmma.mma_async.sync.aligned.m64n{2 * n}k16.f32.{half}.{half} {operand_list(0, n)}"
    layouts = f"{b_transposed:d}" if in_registers else f"{a_transposed:d}, {b_transposed:d}"
    text = ["{ .reg .pred yes, add; setp.eq.u32 yes, 0, 0;"]
    text += [f"setp.ne.u32 add, ${n + len(left) + steps}, 0; wgmma.fence.sync.aligned;"]
    for i in range(steps):
        a_operand = operand_list(n + 4 * i, 4) if in_registers else f"${n + i}"
        b_operand = f"${n + len(left) + i}"
        accumulate = "add" if i == 0 else "yes"
        text += [f"{mma}, {a_operand}, {b_operand}, {accumulate}, 1, 1, {layouts};"]
    text += ["wgmma.commit_group.sync.aligned;"]
    if wait:
        text += ["wgmma.wait_group.sync.aligned 0;"]
    text += ["}"]
    right = _descriptors(b, b_transposed, depth)
    return asm(" ".join(text), "f" * n, left, right, _words(add), ordered=True, tied=total)


@inline
def await_matmul(result: Vector, later: int) -> Vector:
    """Matmuls end in order. So many `later` ones may still be running."""
    text = f"wgmma.wait_group.sync.aligned {later};"
    return asm(text, "f" * len(result), ordered=True, tied=result)
