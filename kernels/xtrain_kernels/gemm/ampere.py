"""The same matmul on GPUs without `wgmma`: the ladder's `mma` rung, for any layout and epilogue.

With no TMA, the threads do for themselves what a tensor map describes. Shared memory holds
a few stages of four swizzled panels, two of a and two of b. Each warp multiplies one by another.
"""

import functools
from typing import TypeAlias

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Capability, Kernel, kernel
from xtrain_kernels.elementwise import results_of
from xtrain_kernels.gemm.jobs import (
    DEPTH,
    Job,
    Problem,
    Variant,
    corner,
    exists,
    first_group,
    group_of,
    job_in,
)
from xtrain_kernels.limits import limits_of
from xtrain_kernels.registers import (
    I64,
    Index,
    Pointer,
    SharedAddress,
    Vector,
    convert,
    inline,
    join,
    when,
)
from xtrain_kernels.tiles import PANEL_BYTES, chunk_address
from xtrain_kernels.vectors import count_from, full, load, store

WIDTH, THREADS, STAGE_BYTES = 128, 128, 4 * PANEL_BYTES
# The address, the columns and rows of a matrix, and the strides of a row and of a matrix.
Stack: TypeAlias = tuple[Pointer, int, int, int, int]


def stages_and_blocks(capability: Capability) -> tuple[int, int]:
    """The stages of a block, and the blocks on an SM. A second block multiplies while the first one
    waits, which is worth more than a third stage."""
    limits = limits_of(capability)
    for stages, blocks in (3, 2), (2, 2), (3, 1):
        if limits.resident(THREADS, stages * STAGE_BYTES) >= blocks:
            return stages, blocks
    return 2, 1


def _element(stack: Stack, at: Vector, down: int, right: int) -> tuple[Pointer, Vector]:
    """The address of what lies so far from `at`, and whether there is anything. Calls with the
    same `at` share the multiplications."""
    pointer, columns, rows, row_stride, matrix_stride = stack
    column, row, matrix, back = convert(at, I64)
    start = pointer + (matrix * matrix_stride + (row - back) * row_stride + column)
    inside = (right < columns - column) & (down < rows - row)
    return start + (down * row_stride + right), inside


@inline
def _stage(step: Index, stages: int) -> SharedAddress:
    return ptx.shared_base() + count_from(step, 1) % stages * STAGE_BYTES


@inline
def _fetch(
    variant: Variant, a: Stack, b: Stack, job: Job, step: Index, stage: SharedAddress
) -> None:
    top, left, first, steps, a_place, b_place, _ = job
    row, chunk = ptx.thread() >> 3, ptx.thread() & 7
    operands = [(a, a_place, top, variant.a_transposed), (b, b_place, left, variant.b_transposed)]
    with when(count_from(step, 1) < steps):
        for panel in range(4):
            stack, place, along, transposed = operands[panel // 2]
            at = corner(place, along, first + step * DEPTH, transposed)
            at = join([at[0] + chunk * 8, at[1] + row, at[2:]])
            below, right = (0, panel % 2 * 64) if transposed else (panel % 2 * 64, 0)
            for down in range(0, 64, 16):
                pointer, inside = _element(stack, at, below + down, right)
                target = chunk_address(stage + panel * PANEL_BYTES, row, chunk, down)
                ptx.copy_async(target, pointer, 0, inside)
    ptx.commit_copies()


def _square(panel: SharedAddress, along: int, deep: int, transposed: bool, of_b: bool) -> Vector:
    """16 x 16 numbers as four 8 x 8, in the order in which `mma` wants their registers: of a, down
    `along` first, and of b, along the depth first. Any other order would cost copies."""
    lane = ptx.thread() & 31
    row, chunk = lane & 15, lane >> 4
    if transposed != of_b:
        row, chunk = (lane & 7) + (lane >> 4) * 8, lane >> 3 & 1
    down, right = (deep, along) if transposed else (along, deep)
    return ptx.load_matrices(chunk_address(panel, row, chunk, down, right // 8), transposed)


@inline
def _multiply(variant: Variant, total: Vector, stage: SharedAddress) -> Vector:
    """`total` is 4 x 8 fragments of 16 x 8 results, four registers each."""
    warp, fragments = ptx.thread() >> 5, [total[i : i + 4] for i in range(0, 128, 4)]
    a, b = (stage + panel * PANEL_BYTES for panel in (warp >> 1, 2 + (warp & 1)))
    for deep in range(0, DEPTH, 16):
        lefts = [_square(a, along, deep, variant.a_transposed, False) for along in range(0, 64, 16)]
        rights = [_square(b, along, deep, variant.b_transposed, True) for along in range(0, 64, 16)]
        for n, fragment in enumerate(fragments):
            fragments[n] = ptx.mma(fragment, lefts[n // 8], rights[n % 8 // 2][n % 2 * 2 :][:2])
    return join(fragments)


@inline
def _finish(
    variant: Variant,
    total: Vector,
    bias: Pointer | None,
    constants: tuple[Vector, ...],
    job: Job,
    arrays: tuple[Stack, ...],
) -> None:
    """Of each fragment, lane 4g + q holds columns 2q and 2q + 1 of rows g and g + 8."""
    warp, lane, (top, left, *_, place) = ptx.thread() >> 5, ptx.thread() & 31, job
    top, left = top + (warp >> 1) * 64 + (lane >> 2), left + (warp & 1) * 64 + (lane & 3) * 2
    at, results = corner(place, top, left, False), len(variant.epilogue.results)
    for n in range(0, 128, 2):
        down, right = n // 32 * 16 + n % 4 * 4, n % 32 // 4 * 8
        pointers, inside = zip(*[_element(x, at, down, right) for x in arrays], strict=True)
        with when(inside[0]):
            y = total[n : n + 2] + load(bias, left + right, 2) if bias else total[n : n + 2]
            values = [y, *[load(extra, 0, 2) for extra in pointers[results:]]]
            computed = results_of(variant.epilogue, [*values, *constants])
            for target, result in zip(pointers[:results], computed, strict=True):
                store(target, 0, result + load(target, 0, 2) if variant.add else result)


@functools.cache
def gemm_ampere(variant: Variant, stages: int, blocks: int) -> Kernel:
    grouping, ahead, pending = variant.grouping, stages - 1, stages - 2

    @kernel(THREADS, stages * STAGE_BYTES, resident=blocks)
    def run(
        problem: Problem,
        bias: Pointer | None,
        constants: tuple[Vector, ...],
        a: Stack,
        b: Stack,
        arrays: tuple[Stack, ...],  # the epilogue's results, and then its extras
    ) -> None:
        number = cuda.blockIdx.x + 0  # of the job. Adding widens it to 64 bits, as it is later
        shape = grouping, WIDTH
        group = group_of(number, first_group(problem, grouping), problem, shape)
        while exists(group, problem):
            job, total = job_in(group, number, problem, shape), full(128, 0.0)
            for step in range(job.steps + ahead):  # each turn fetches ahead of its matmul
                ptx.await_copies(pending)
                ptx.barrier()  # step - ahead has landed, and nobody still reads the one before it
                _fetch(variant, a, b, job, step, _stage(step, stages))
                if step >= ahead:
                    total = _multiply(variant, total, _stage(step - ahead, stages))
            _finish(variant, total, bias, constants, job, arrays)
            number += cuda.gridDim.x
            group = group_of(number, group, problem, shape)

    return run
