"""The registers and memory of a batch of blocks. A lane is one thread of one of those blocks."""

import ctypes
import math

import numpy as np

from tests.emulator.ptx_parser import SPECIAL, KernelError, Register

GARBAGE = np.array([0x7FFD7FC17FC17F01], np.uint64)  # a NaN as float64 and as float32
POISON = 0xFF  # bytes that are a NaN in every float type
WINDOWS = {"shared": 1 << 60, "local": 2 << 60}  # where each space lies among generic addresses
PAGE = 4096
HOST = np.frombuffer((ctypes.c_char * (1 << 48)).from_address(PAGE), np.uint8)
CELLS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}  # an access moves one cell per lane


def reinterpret(value, dtype):
    """The low bits of `value`, seen as `dtype`."""
    if value.itemsize != dtype.itemsize:
        value = value.view(CELLS[value.itemsize]).astype(CELLS[dtype.itemsize])
    return value.view(dtype)


def reader(operand, dtype):
    """machine -> the operand on every lane, or an array of one value if all lanes agree."""
    if not isinstance(operand, Register):
        if isinstance(operand, int) and dtype.kind != "f":
            constant = np.array([operand % 2**64], np.uint64).astype(dtype)
        elif dtype.kind == "f":
            constant = np.array([operand], dtype)
        else:
            constant = reinterpret(np.array([operand]), dtype)
        return lambda m: constant
    index = operand.index

    def read(m):
        value = m.registers[index]
        return value if value.dtype is dtype else reinterpret(value, dtype)

    return (lambda m: ~read(m)) if operand.negated else read


def writer(register):
    """(machine, value) -> None. Arrays are replaced, never changed, so registers may share them."""
    index, size = register.index, register.size

    def write(m, value):
        if value.itemsize != size:  # a narrow result is extended by its own signedness
            value = value.astype(CELLS[size])
        if m.diverged and (old := m.registers[index]) is not GARBAGE:
            value = np.where(m.mask, value, reinterpret(old, value.dtype))
        m.registers[index] = value

    return write


class Machine:
    def __init__(self, program, grid, block, blocks, shared_bytes, params, ranges):
        self.grid, self.block, self.blocks, self.params = grid, block, blocks, params
        self.starts, self.ends = ranges
        self.width = -(-math.prod(block) // 32) * 32  # lanes per block: whole warps
        self.count = len(blocks) * self.width
        self.all_lanes = np.arange(self.count)
        self.block_of, self.thread_of = np.divmod(self.all_lanes, self.width)
        self.live = self.thread_of < math.prod(block)
        self.live_count = np.count_nonzero(self.live)
        self.instruction = None
        self.activate(self.live)

        self.limits = {"shared": program.sizes["shared"] + shared_bytes}
        self.limits["local"] = program.sizes["local"]
        self.memory, self.origins = {"global": HOST}, {}
        for space, owner in (("shared", self.block_of), ("local", self.all_lanes)):
            stride = -(-self.limits[space] // 16) * 16
            self.memory[space] = np.full((owner[-1] + 1) * stride, POISON, np.uint8)
            self.origins[space] = owner * stride
        self.accesses = []  # to shared memory, since the last barrier
        self.copies = []  # cp.async data that has not landed
        self.commits = np.zeros(self.count, int)

        lane = self.thread_of % 32
        special = [*np.unravel_index(self.thread_of % math.prod(block), block, "F"), *block]
        for coordinate in np.unravel_index(blocks, grid, "F"):
            special.append(coordinate.repeat(self.width) if np.ptp(coordinate) else coordinate[0])
        special += [*grid, lane, self.thread_of // 32, (1 << lane) - 1, shared_bytes]
        self.registers = [GARBAGE] * program.registers
        self.registers[: len(SPECIAL) - 2] = [np.atleast_1d(v).astype("u4") for v in special]

    def activate(self, mask):
        """Run the following instructions on the lanes of `mask`."""
        self.mask, self.lanes = mask, np.flatnonzero(mask)
        self.diverged = len(self.lanes) < self.live_count

    def active(self, value):
        """One value per lane -> one per active lane."""
        if len(value) == 1:
            return value.repeat(len(self.lanes))
        return value if len(self.lanes) == self.count else value[self.lanes]

    def spread(self, value):
        """One value per active lane -> one per lane."""
        if len(value) == self.count:
            return value
        full = np.zeros((self.count, *value.shape[1:]), value.dtype)
        full[self.lanes] = value
        return full

    def fail(self, problem, lane, instruction=None):
        block = np.unravel_index(self.blocks[self.block_of[lane]], self.grid, "F")
        thread = np.unravel_index(self.thread_of[lane], self.block, "F")
        raise KernelError(
            f"{problem}: `{(instruction or self.instruction).text}` "
            f"in block {tuple(map(int, block))}, thread {tuple(map(int, thread))}"
        )

    def locate(self, space, address, size, lanes):
        """Check an access of `size` bytes a lane; return the cells of its memory and an index."""
        if np.bitwise_or.reduce(address) & (size - 1):
            first = np.argmax(address % size != 0)
            self.fail(f"misaligned {space} address {address[first]:#x}", lanes[first])
        if space == "global":
            home = self.starts.searchsorted(address.min(), "right") - 1
            if address.max() > self.ends[home] - size or home < 0:  # not all in one allocation
                home = self.starts.searchsorted(address, "right") - 1
            outside = (home < 0) | (address > self.ends[home] - size)
            offset = address - PAGE
        else:
            outside = (address < 0) | (address > self.limits[space] - size)
            origins = self.origins[space]
            offset = address + (origins if len(lanes) == self.count else origins[lanes])
        if outside.any():
            first = np.argmax(outside)
            self.fail(f"{space} address {address[first]:#x} is out of range", lanes[first])
        return self.memory[space].view(CELLS[size]), offset >> (size.bit_length() - 1)

    def access(self, space, address, size, kind):
        """Yield (cells, index, part) for the active lanes: generic addresses may span spaces."""
        parts = [(space, address, slice(None))]
        if space == "generic":
            window = np.where(np.isin(address >> 60, (1, 2)), address >> 60 << 60, 0)
            parts = [
                (name, address[part] - start, part)
                for name, start in (WINDOWS | {"global": 0}).items()
                if (part := window == start).any()
            ]
        for space, address, part in parts:
            cells, index = self.locate(space, address, size, self.lanes[part])
            if space == "shared" and kind != "atomic":
                self.accesses.append((kind, self.instruction, size, index, self.lanes[part]))
            yield cells, index, part

    def check_races(self):
        """Fail if, since the last barrier, one warp wrote shared bytes that another touched."""
        writes = [access for access in self.accesses if access[0] == "write"]
        if not writes:
            return
        warp = (self.thread_of // 32 + 1).astype(np.uint8)
        author = np.zeros(len(self.memory["shared"]), np.uint8)  # by byte; 0 if not written
        for _, _, size, index, lanes in writes:
            author.view(CELLS[size])[index] = warp[lanes].repeat(size).view(CELLS[size])
        for kind, instruction, size, index, lanes in self.accesses:
            found = author.view(CELLS[size]).take(index).view(np.uint8)
            if found.any() and (clash := (found != 0) & (found != warp[lanes].repeat(size))).any():
                first = np.argmax(clash)
                problem = f"shared-memory race between warp {found[first] - 1}'s write and a {kind}"
                self.fail(problem, lanes[first // size], instruction)

    def pass_barrier(self, mask):
        """Forget the shared accesses of the blocks that the lanes of `mask` belong to."""
        self.check_races()
        behind = ~mask.reshape(-1, self.width).any(1).repeat(self.width)
        self.accesses = [
            (*access, index[keep], lanes[keep])
            for *access, index, lanes in (self.accesses if behind.any() else [])
            if (keep := behind[lanes]).any()
        ]
