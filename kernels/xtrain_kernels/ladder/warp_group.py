"""This rung fixes the trips from shared memory to registers, by not making them.

Hopper's `wgmma` has four warps multiply 64 x 16 by 16 x 256 numbers, and reads both from shared
memory by itself, at half again the rate of `mma`. It wants them in panels of 64 x 64, swizzled as
in the rung before. A block is two such groups of warps, each with 64 x 256 results. The threads
still do the copying. Needs compute capability 9.0, as do the rungs above.
"""

from numba import cuda

from xtrain_kernels import ptx, ptx_hopper
from xtrain_kernels.compiler import kernel
from xtrain_kernels.ptx_hopper import PANEL_BYTES
from xtrain_kernels.registers import Index, Pointer, SharedAddress, Vector, inline, when
from xtrain_kernels.vectors import full, store

HEIGHT, WIDTH, DEPTH, THREADS = 128, 256, 64, 256
STAGES, STAGE_BYTES = 4, 6 * PANEL_BYTES  # two panels of a, one above the other, and four of b


@inline
def stage_of(step: Index) -> SharedAddress:
    return ptx.shared_base() + step % STAGES * STAGE_BYTES


@inline
def multiply(total: Vector, step: Index, group: Index) -> Vector:
    a, b = stage_of(step) + group * PANEL_BYTES, stage_of(step) + 2 * PANEL_BYTES
    return ptx_hopper.matmul(total, a, b, False, True, True)


@inline
def write(c: Pointer, total: Vector, top: Index, left: Index, m: Index, n: Index) -> None:
    """A warp has 16 rows. Of every 8 columns, lane 4g + q has 2q and 2q + 1 of rows g and g + 8."""
    warp, lane = ptx.thread() >> 5, ptx.thread() & 31
    for i in range(0, len(total), 2):
        row, column = top + warp * 16 + (lane >> 2) + i % 4 * 4, left + (lane & 3) * 2 + i // 4 * 8
        with when((row < m) & (column < n)):
            store(c, row * n + column, total[i : i + 2])


def _copy(panel: SharedAddress, x: Pointer, top: Index, left: Index, shape: Index) -> None:
    rows, columns = shape
    for down in (0, 32):
        row, chunk = (ptx.thread() >> 3) + down, ptx.thread() & 7
        inside = (top + row < rows) & (left + chunk * 8 < columns)
        target = panel + row * 128 + (chunk ^ (row & 7)) * 16
        ptx.copy_async(target, x, (top + row) * columns + left + chunk * 8, inside)


@inline
def _fetch(step: Index, a: Pointer, b: Pointer, top: Index, left: Index, sizes: Index) -> None:
    m, n, k = sizes
    for i in range(2):
        _copy(stage_of(step) + i * PANEL_BYTES, a, top + 64 * i, step * DEPTH, (m, k))
    for i in range(4):
        _copy(stage_of(step) + (2 + i) * PANEL_BYTES, b, step * DEPTH, left + 64 * i, (k, n))
    ptx.commit_copies()


@inline
def _await_stage() -> None:
    ptx.await_copies(STAGES - 2)
    ptx.publish_to_tensor_cores()
    ptx.barrier()  # this step's stage is whole, and nobody still reads the last one's


@kernel(THREADS, shared_bytes=STAGES * STAGE_BYTES)
def gemm_warp_group(a: Pointer, b: Pointer, c: Pointer, m: int, n: int, k: int) -> None:
    top, left, group = cuda.blockIdx.y * HEIGHT, cuda.blockIdx.x * WIDTH, ptx_hopper.warp() >> 2
    for step in range(STAGES - 1):
        _fetch(step, a, b, top, left, (m, n, k))
    total = full(128, 0.0)
    for step in range((k + DEPTH - 1) // DEPTH):
        _await_stage()
        _fetch(step + STAGES - 1, a, b, top, left, (m, n, k))
        total = multiply(total, step, group)
    ptx.await_copies(0)
    write(c, total, top, left, m, n)
