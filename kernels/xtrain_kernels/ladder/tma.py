"""This rung fixes the copying, on which every thread spent instructions that held up its matmul.

Hopper has a unit for it, the Tensor Memory Accelerator (TMA). The host describes each matrix in a
tensor map. One thread then names a panel's corner, and TMA finds the addresses, swizzles, and fills
in zeros past the edges. It counts the bytes off at a barrier in shared memory, which each stage of
the ring has for itself, and that is what the warps wait for.
"""

from numba import cuda

from xtrain_kernels import ptx, ptx_hopper
from xtrain_kernels.compiler import kernel
from xtrain_kernels.ladder.warp_group import (
    DEPTH,
    HEIGHT,
    STAGE_BYTES,
    STAGES,
    THREADS,
    WIDTH,
    multiply,
    stage_of,
    write,
)
from xtrain_kernels.ptx_hopper import BARRIER_BYTES, PANEL_BYTES
from xtrain_kernels.registers import U32, Index, Pointer, SharedAddress, convert, inline, join
from xtrain_kernels.vectors import full

MAP_OF_A, MAP_OF_B = range(2)


@inline
def is_full(step: Index) -> SharedAddress:
    """A stage's barrier. They lie after the stages."""
    return ptx.shared_base() + STAGES * STAGE_BYTES + step % STAGES * BARRIER_BYTES


@inline
def fetch(step: Index, top: Index, left: Index) -> None:
    ptx_hopper.arrive_and_expect(is_full(step), STAGE_BYTES)
    panels = [(MAP_OF_A, step * DEPTH, top + down) for down in (0, 64)]
    panels += [(MAP_OF_B, left + right, step * DEPTH) for right in range(0, WIDTH, 64)]
    for i, (tensor_map, column, row) in enumerate(panels):
        corner = join([convert(column, U32), convert(row, U32)])
        ptx_hopper.fetch_box(stage_of(step) + i * PANEL_BYTES, is_full(step), tensor_map, corner)


@kernel(THREADS, shared_bytes=STAGES * (STAGE_BYTES + BARRIER_BYTES), tensor_maps=2)
def gemm_tma(a: Pointer, b: Pointer, c: Pointer, m: int, n: int, k: int) -> None:
    top, left, group = cuda.blockIdx.y * HEIGHT, cuda.blockIdx.x * WIDTH, ptx_hopper.warp() >> 2
    steps, loads = (k + DEPTH - 1) // DEPTH, cuda.threadIdx.x == 0
    if loads:
        for stage in range(STAGES):
            ptx_hopper.make_barrier(is_full(stage), 1)
    ptx_hopper.publish_barriers()
    if loads:
        for step in range(min(STAGES, steps)):
            fetch(step, top, left)

    total = full(128, 0.0)
    for step in range(steps):
        ptx_hopper.await_phase(is_full(step), step // STAGES)
        total = multiply(total, step, group)
        ptx.barrier()  # nobody reads this stage any more
        if loads and step + STAGES < steps:
            fetch(step + STAGES, top, left)
    write(c, total, top, left, m, n)
