"""Runs a compiled kernel on host memory, with NumPy arrays over threads in place of registers.

It raises KernelError where a GPU would fault, hang or give an undefined result: an access that is
out of range or misaligned, a barrier that cannot complete, a shared-memory race between warps.
It says nothing about speed, and does not see races within a warp or in global memory.
"""

import math

import numpy as np

from tests.emulator.ptx_arithmetic import PRED, U32
from tests.emulator.ptx_instructions import decode, warp_bits
from tests.emulator.ptx_machine import HOST, PAGE, Machine, reader
from tests.emulator.ptx_parser import KernelError, Program

__all__ = ["Kernel", "KernelError"]

LANES = 8192  # threads run at once: enough to hide Python's overhead, few enough to stay in cache
JUMPS = ("bra", "brx", "exit")


def waits_for(op):
    """Whom an instruction waits for: "block", a mask of its warp's lanes, or None."""
    if op.name in ("shfl", "vote") or "warp" in op.modifiers:
        return reader(op.operands[-1], U32)
    if op.name in ("mma", "ldmatrix"):
        return reader(-1, U32)
    return "block" if op.name in ("bar", "barrier") else None


def join(groups, pc, mask):
    if mask.any():
        groups[pc] = groups[pc] | mask if pc in groups else mask


class Kernel:
    def __init__(self, ptx_text):
        self.program = Program(ptx_text)
        self.name, self.code = self.program.name, self.program.code
        self.steps = [decode(op) for op in self.code]
        self.waits = [waits_for(op) for op in self.code]
        self.guards = [op.guard and reader(op.guard, PRED) for op in self.code]

    def run(self, grid, block, shared_bytes, params, allocations=None):
        """Launch. `allocations` lists the (address, nbytes) that global accesses may touch."""
        if min(*grid, *block) < 1 or math.prod(block) > 1024 or max(grid[1:]) > 65535:
            raise KernelError(f"invalid launch: grid {grid}, block {block}")
        if len(params) < (needed := self.program.sizes["param"]):
            raise KernelError(f"the kernel takes {needed} bytes of parameters, not {len(params)}")
        tables = [(table.ctypes.data, table.nbytes) for table in self.program.tables]
        allowed = [(PAGE, len(HOST))] if allocations is None else allocations
        starts, sizes = np.array(sorted([(0, 0), *allowed, *tables]), np.int64).T
        ranges = starts.copy(), np.maximum.accumulate(starts + sizes)
        count, batch = math.prod(grid), LANES // max(math.prod(block), 32)
        with np.errstate(all="ignore"):  # inactive lanes compute on garbage
            for first in range(0, count, batch):
                blocks = np.arange(first, min(first + batch, count))
                m = Machine(self.program, grid, block, blocks, shared_bytes, bytes(params), ranges)
                self._schedule(m)
                m.check_races()

    def _schedule(self, m):
        """Always run the lanes that are furthest behind, so that diverged lanes meet again."""
        runnable, waiting = {0: m.live}, {}  # pc -> mask of lanes
        while runnable or waiting:
            if runnable:
                pc = min(runnable)
                self._advance(m, pc, runnable.pop(pc), runnable, waiting)
            elif not self._release(m, runnable, waiting):
                pc = min(waiting)
                m.fail("deadlock, as others wait elsewhere", np.argmax(waiting[pc]), self.code[pc])

    def _advance(self, m, pc, mask, runnable, waiting):
        """Run `mask` from `pc` until it splits, exits, has to wait or meets other lanes."""
        m.activate(mask)
        while pc not in runnable:
            op = m.instruction = self.code[pc]
            if self.waits[pc]:
                if m.diverged:
                    join(waiting, pc, mask)
                    self._release(m, runnable, waiting)
                    return
                if self.waits[pc] == "block":
                    m.pass_barrier(mask)
            if op.name not in JUMPS:
                self.steps[pc](m)
                pc += 1
            elif op.name == "exit":
                m.live, m.live_count = m.live & ~mask, m.live_count - len(m.lanes)
                return
            elif op.name == "brx":
                index = reader(op.operands[0], U32)(m)
                for i, label in enumerate(op.operands[1]):
                    join(runnable, label.pc, mask & (index == i))
                return
            else:
                taken = mask & self.guards[pc](m) if op.guard else mask
                count = np.count_nonzero(taken)
                if 0 < count < len(m.lanes):
                    join(runnable, op.operands[0].pc, taken)
                    return join(runnable, pc + 1, mask & ~taken)
                pc = op.operands[0].pc if count else pc + 1
                if m.diverged:
                    break
        join(runnable, pc, mask)

    def _release(self, m, runnable, waiting):
        """Run each waiting instruction on the lanes whose partners have all arrived or exited."""
        absent = m.live
        for pc, mask in waiting.items():
            absent = absent & ~mask if self.waits[pc] == "block" else absent
        complete = ~absent.reshape(-1, m.width).any(1).repeat(m.width)
        released = False
        for pc in sorted(waiting):
            mask, members = waiting.pop(pc), self.waits[pc]
            ready = complete if members == "block" else members(m) & warp_bits(m.live & ~mask) == 0
            join(waiting, pc, mask & ~ready)
            if (mask := mask & ready).any():
                m.activate(mask)
                m.instruction, released = self.code[pc], True
                if members == "block":
                    m.pass_barrier(mask)
                self.steps[pc](m)
                join(runnable, pc + 1, mask)
        return released
