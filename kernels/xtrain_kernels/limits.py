"""What one SM (streaming multiprocessor) holds, for each compute capability.

A table, and not a question to the driver, so that a kernel can be fitted to a GPU that is not here.
"""

from typing import NamedTuple

from xtrain_kernels.compiler import Capability

KIB = 1024
REGISTERS = 65536  # of an SM, on every GPU


class Limits(NamedTuple):
    shared_bytes: int
    threads: int
    reserved_bytes: int = KIB  # of shared memory, which the driver takes for each block

    def resident(self, threads: int, shared_bytes: int) -> int:
        """How many such blocks fit at once, if the registers allow it. With 0, none can start."""
        by_memory = self.shared_bytes // max(shared_bytes + self.reserved_bytes, 1)
        return min(by_memory, self.threads // threads)


LIMITS = {
    (7, 5): Limits(64 * KIB, 1024, reserved_bytes=0),  # T4, RTX 20
    (8, 0): Limits(164 * KIB, 2048),  # A100
    (8, 6): Limits(100 * KIB, 1536),  # A10, RTX 30
    (8, 9): Limits(100 * KIB, 1536),  # L4, L40, RTX 40
    (9, 0): Limits(228 * KIB, 2048),  # H100, H200
    (10, 0): Limits(228 * KIB, 2048),  # B200
    (12, 0): Limits(100 * KIB, 1536),  # RTX 50
}


def limits_of(capability: Capability) -> Limits:
    """A GPU that is not listed is taken to have the least that any has had since Ampere."""
    return LIMITS.get(capability, LIMITS[8, 6])
