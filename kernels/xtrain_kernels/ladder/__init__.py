"""Matmul kernels, each faster than the last because it fixes one thing.

Read `naive`, `coalesced`, `tiled`, `register_tiled` and `tensor_core`, in that order. For Hopper,
go on to `warp_group`, `tma`, `warp_specialised` and, at the top, `xtrain_kernels.gemm.hopper`.
`RUNGS` has those that take (a, b, c, m, n, k), with pointers to contiguous row-major matrices on
16-byte boundaries: all in this folder but `tiled`, which is the engine's reference implementation.
"""

import dataclasses
import math

from xtrain_kernels.compiler import Capability, Kernel
from xtrain_kernels.ladder import (
    coalesced,
    naive,
    register_tiled,
    tensor_core,
    tma,
    warp_group,
    warp_specialised,
)

__all__ = ["RUNGS", "Rung"]


@dataclasses.dataclass(frozen=True)
class Rung:
    kernel: Kernel
    tile: int  # a block computes tile x tile results
    alignment: int = 1  # n and k must be multiples of this
    dtype: str = "float32"
    capability: Capability = (7, 5)  # the oldest GPU that runs it
    width: int = 0  # of a block's results, if they are not square

    def runs_on(self, capability: Capability) -> bool:
        """Later GPUs have dropped Hopper's instructions."""
        if self.capability == (9, 0):
            return capability == (9, 0)
        return capability >= self.capability

    def grid(self, m: int, n: int, k: int) -> tuple[int, int, int]:
        """The blocks to launch for (m, k) @ (k, n). Refuses a shape that the kernel cannot do."""
        if n % self.alignment or k % self.alignment:
            raise ValueError(f"pad n = {n} and k = {k} with zeros to multiples of {self.alignment}")
        if max(m * k, k * n, m * n) >= 2**31:
            raise ValueError(f"({m}, {k}) @ ({k}, {n}) is too large for 32-bit offsets")
        return math.ceil(n / (self.width or self.tile)), math.ceil(m / self.tile), 1


_HOPPER = warp_group.HEIGHT, tensor_core.ALIGNMENT, "bfloat16", (9, 0), warp_group.WIDTH
RUNGS = {
    "naive": Rung(naive.gemm_naive, naive.TILE),
    "coalesced": Rung(coalesced.gemm_coalesced, coalesced.TILE),
    "register-tiled": Rung(
        register_tiled.gemm_register_tiled, register_tiled.TILE, register_tiled.ALIGNMENT
    ),
    "tensor-core": Rung(
        tensor_core.gemm_tensor_core, tensor_core.TILE, tensor_core.ALIGNMENT, "bfloat16", (8, 0)
    ),
    "warp-group": Rung(warp_group.gemm_warp_group, *_HOPPER),
    "tma": Rung(tma.gemm_tma, *_HOPPER),
    "warp-specialised": Rung(warp_specialised.gemm_warp_specialised, *_HOPPER),
}
