"""This rung fixes the barrier in every step, at which the tensor cores stood still.

The warps take roles, which is called warp specialisation. A ninth warp, the producer, only loads,
and the other eight, the consumers, only multiply. Each stage gets a second barrier, at which the
consumers say that they are done with it, and only the producer waits there. So the two warp groups
drift apart, and while one starts its next matmul the other's is running.

What is left is the time between tiles: `xtrain_kernels.gemm.hopper`, the top rung, fixes that.
"""

from numba import cuda

from xtrain_kernels import ptx_hopper
from xtrain_kernels.compiler import kernel
from xtrain_kernels.ladder.tma import fetch, is_full
from xtrain_kernels.ladder.warp_group import (
    DEPTH,
    HEIGHT,
    STAGE_BYTES,
    STAGES,
    WIDTH,
    multiply,
    write,
)
from xtrain_kernels.ptx_hopper import BARRIER_BYTES
from xtrain_kernels.registers import Index, Pointer, SharedAddress, inline
from xtrain_kernels.vectors import full

WARPS = 8  # the consumers


@inline
def is_empty(step: Index) -> SharedAddress:
    return is_full(step) + STAGES * BARRIER_BYTES


@kernel(32 * (WARPS + 1), shared_bytes=STAGES * (STAGE_BYTES + 2 * BARRIER_BYTES), tensor_maps=2)
def gemm_warp_specialised(a: Pointer, b: Pointer, c: Pointer, m: int, n: int, k: int) -> None:
    top, left, warp = cuda.blockIdx.y * HEIGHT, cuda.blockIdx.x * WIDTH, ptx_hopper.warp()
    steps, first_lane = (k + DEPTH - 1) // DEPTH, cuda.threadIdx.x % 32 == 0
    if cuda.threadIdx.x == 0:
        for stage in range(STAGES):
            ptx_hopper.make_barrier(is_full(stage), 1)
            ptx_hopper.make_barrier(is_empty(stage), WARPS)
    ptx_hopper.publish_barriers()

    if warp == WARPS:
        for step in range(steps if first_lane else 0):
            ptx_hopper.await_phase(is_empty(step), step // STAGES - 1)
            fetch(step, top, left)
        return
    total = full(128, 0.0)
    for step in range(steps):
        ptx_hopper.await_phase(is_full(step), step // STAGES)
        total = multiply(total, step, warp >> 2)
        if first_lane:
            ptx_hopper.arrive(is_empty(step))
    write(c, total, top, left, m, n)
