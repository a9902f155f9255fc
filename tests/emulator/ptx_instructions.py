"""Instructions that reach beyond a thread's registers: to memory, or to the rest of its warp."""

import numpy as np

from tests.emulator.ptx_arithmetic import F32, LOGIC, PRED, U32, U64, apply, decode_arithmetic
from tests.emulator.ptx_machine import CELLS, GARBAGE, POISON, WINDOWS, reader, writer
from tests.emulator.ptx_parser import TYPES

SPACES = {"global": "global", "const": "global", "shared": "shared", "local": "local"}
MODIFIERS = {*TYPES, *SPACES} | set(
    """param to v2 v4 nc ca cg cs lu cv wb wt volatile relaxed acquire release acq_rel sc cta gpu gl
    sys rn rz rm rp rni rzi rmi rpi ftz sat approx full NaN lo hi wide cc l r wrap clamp bf16x2
    f16x2 eq ne lt le gt ge ls hs equ neu ltu leu gtu geu num nan and or xor add min max inc dec
    exch cas sync aligned warp red popc uni idx up down bfly ballot any all async commit_group
    wait_group wait_all m8n8 x1 x2 x4 trans m16n8k8 m16n8k16 row col
    satfinite e4m3x2 e5m2x2""".split()  # noqa: SIM905
)
ATOMIC = LOGIC | {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]


def space_of(op):
    return SPACES.get(op.choice(SPACES), "generic")


def addresses(operand):
    """machine -> the address of each active lane."""
    base = reader(operand.base, TYPES["s32" if getattr(operand.base, "size", 8) == 4 else "s64"])
    offset = np.int64(operand.offset)
    return lambda m: m.active(base(m) + offset)


def gather(m, space, address, size):
    values = np.empty(len(address), CELLS[size])
    for cells, index, part in m.access(space, address, size, "read"):
        values[part] = cells.take(index)
    return values


def load(op):
    targets, source = op.operands[:2]
    dtype, writes = op.types[0], [writer(x) for x in as_list(targets)]
    space, address, size = space_of(op), addresses(source), dtype.itemsize * len(writes)
    is_param = "param" in op.modifiers

    def step(m):
        if is_param:
            values = np.frombuffer(m.params, dtype, len(writes), source.base + source.offset)
        else:
            values = m.spread(gather(m, space, address(m), size)).view(dtype)
        for write, column in zip(writes, values.reshape(-1, len(writes)).T.copy(), strict=True):
            write(m, column)

    return step


def store(op):
    dtype, space, address = op.types[0], space_of(op), addresses(op.operands[0])
    reads = [reader(x, dtype) for x in as_list(op.operands[1])]
    size = dtype.itemsize * len(reads)

    def step(m):
        values = np.stack([m.active(read(m)) for read in reads], 1).view(CELLS[size])[:, 0]
        for cells, index, part in m.access(space, address(m), size, "write"):
            cells[index] = values[part]

    return step


def atomic(op):
    *target, place = op.operands[: 2 if op.name == "atom" else 1]
    dtype, function, address = op.types[0], ATOMIC[op.choice(ATOMIC)], addresses(place)
    reads = [reader(x, dtype) for x in op.operands[len(target) + 1 :]]

    def step(m):
        old = np.empty(len(m.lanes), dtype)
        arguments = [m.active(read(m)) for read in reads]
        for cells, index, part in m.access(space_of(op), address(m), dtype.itemsize, "atomic"):
            # Lanes that share an address take turns: the first of each, then the second, ...
            order = np.argsort(index, kind="stable")
            index, cells, lanes = index[order], cells.view(dtype), np.arange(len(old))[part][order]
            turn = np.arange(len(index)) - index.searchsorted(index)
            for now in np.split(np.argsort(turn), np.cumsum(np.bincount(turn))[:-1]):
                old[lanes[now]] = seen = cells[index[now]]
                cells[index[now]] = function(seen, *[x[lanes[now]] for x in arguments])
        for register in target:
            writer(register)(m, m.spread(old))

    return step


def convert_address(op):
    shift = WINDOWS.get(space_of(op), 0) * (-1 if "to" in op.modifiers else 1) % 2**64
    return apply(op, lambda address: address + shift, [U64])


def copy_async(op):
    """The destination holds garbage from the copy until the wait that covers its group."""

    def commit(m):
        m.commits += m.mask

    def wait(m):
        if "wait_all" in op.modifiers:
            commit(m)
        landed = np.where(m.mask, m.commits - sum(op.operands), 0)  # groups, by lane
        copies, m.copies = m.copies, []
        for copy, size, index, lanes, group, data in copies:
            if (due := group < landed[lanes]).any():
                m.memory["shared"].view(CELLS[size])[index[due]] = data[due]
                m.accesses.append(("write", copy, size, index[due], lanes[due]))
            if (late := ~due).any():
                m.copies.append((copy, size, index[late], lanes[late], group[late], data[late]))

    if not op.choice(("ca", "cg")):
        return {"commit_group": commit, "wait_group": wait, "wait_all": wait}[op.modifiers[1]]
    target, source, size = addresses(op.operands[0]), addresses(op.operands[1]), op.operands[2]
    source_size = reader(op.operands[-1], U32)

    def start(m):
        address, length = source(m), m.active(source_size(m))
        if (wrong := (length > size) | (address % size != 0) & (length > 0)).any():
            m.fail("misaligned or oversized source", m.lanes[np.argmax(wrong)])
        data = np.zeros((len(address), size), np.uint8)
        for count in np.unique(length[length > 0]):
            part = length == count
            m.locate("global", address[part] + (count - 1), 1, m.lanes[part])
            cells, index = m.locate("global", address[part], 1, m.lanes[part])
            data[part, :count] = cells.take(index[:, None] + np.arange(count))
        for cells, index, _ in m.access("shared", target(m), size, "write"):
            cells[index] = np.full(size, POISON, np.uint8).view(cells.dtype)
            group = m.active(m.commits).copy()
            m.copies.append((op, size, index, m.lanes, group, data.view(cells.dtype)[:, 0]))

    return start


def warp_bits(mask):
    """For every lane, the 32 values of its warp as one word."""
    return np.packbits(mask, bitorder="little").view(U32).repeat(32)


def shuffle(op):
    writes = [writer(x) for x in as_list(op.operands[0])]
    value, operand, control = (reader(x, TYPES["s32"]) for x in op.operands[1:4])
    mode = op.choice(("up", "down", "bfly", "idx"))

    def step(m):
        lane, b, segment = m.all_lanes & 31, operand(m) & 31, control(m) >> 8 & 31
        bound = lane & segment | control(m) & 31 & ~segment
        if mode == "idx":
            source = lane & segment | b & ~segment
        else:
            source = lane ^ b if mode == "bfly" else lane + (b if mode == "down" else -b)
        valid = source >= bound if mode == "up" else source <= bound
        source = m.all_lanes + (source - lane) * valid
        offered = np.where(m.mask, value(m), GARBAGE.view("i4")[0])  # absent lanes give garbage
        for write, result in zip(writes, (offered[source], valid), strict=False):
            write(m, result)

    return step


def vote(op):
    write, read = writer(op.operands[0]), reader(op.operands[1], PRED)
    members, mode = reader(op.operands[2], U32), op.choice(("ballot", "any", "all", "uni"))

    def step(m):
        yes, no = (warp_bits(m.mask & side) & members(m) for side in (read(m), ~read(m)))
        results = {"ballot": yes, "any": yes != 0, "all": no == 0, "uni": (yes == 0) | (no == 0)}
        write(m, results[mode])

    return step


def barrier(op):
    """The scheduler does the waiting; what is left is the reduction of `bar.red`."""
    if "red" not in op.modifiers:
        return lambda m: None
    write, read = writer(op.operands[0]), reader(op.operands[-1], PRED)

    def step(m):
        yes, voters = (x.reshape(-1, m.width).sum(1) for x in (m.mask & read(m), m.mask))
        results = {"popc": yes, "or": yes > 0, "and": yes == voters}
        write(m, results[op.choice(results)].repeat(m.width))

    return step


def require_whole_warps(m):
    if (short := m.mask & (warp_bits(m.mask) != 0xFFFFFFFF)).any():
        m.fail("this needs all 32 threads of the warp", np.argmax(short))


def load_matrix(op):
    """Lanes 8i to 8i+7 point at the rows of matrix i; lane t gets pair t % 4 of row t // 4."""
    writes, address = [writer(x) for x in as_list(op.operands[0])], addresses(op.operands[1])

    def step(m):
        require_whole_warps(m)
        place, mask = m.spread(address(m)), m.mask
        m.activate(mask & (m.all_lanes & 31 < 8 * len(writes)))
        rows = gather(m, space_of(op), m.active(place), 16)
        m.activate(mask)
        matrices = rows.view("u2").reshape(-1, len(writes), 8, 8)
        matrices = matrices.swapaxes(2, 3) if "trans" in op.modifiers else matrices
        for i, write in enumerate(writes):
            write(m, m.spread(matrices[:, i].ravel().view(U32)))

    return step


def multiply_matrices(op):
    """Each register of a warp is an 8 x 8 fragment, where lane t has pair t % 4 of row t // 4."""
    shape, half = f"m16n8k{8 * len(op.operands[2])}", op.choice(("bf16", "f16"))
    if op.modifiers[2:] != [shape, "row", "col", "f32", half, half, "f32"]:
        raise KeyError(op.modifiers)
    writes = [writer(x) for x in op.operands[0]]
    a, b, c = ([reader(x, U32) for x in fragment] for fragment in op.operands[1:])

    def fragments(m, reads):  # (register, warp, 8, 8)
        pairs = np.stack([m.active(read(m)) for read in reads]).view(TYPES[half])
        return pairs.astype(F32).reshape(len(reads), -1, 8, 8)

    def step(m):
        require_whole_warps(m)
        # A is [[a0, a2], [a1, a3]], and B transposed is [b0, b1]. A depth of 8 is their left half.
        left, right = fragments(m, a), fragments(m, b).swapaxes(2, 3).copy()
        product = sum(left[2 * k : 2 * k + 2] @ right[k] for k in range(len(b)))
        product = product.reshape(2, -1, 2)  # (upper or lower, lane, pair)
        sums = [c[i](m).view(F32) + m.spread(product[i // 2, :, i % 2]) for i in range(4)]
        for write, value in zip(writes, sums, strict=True):
            write(m, value)

    return step


DECODERS = {
    **dict.fromkeys(["ld", "ldu"], load),
    **dict.fromkeys(["atom", "red"], atomic),
    **dict.fromkeys(["bar", "barrier"], barrier),
    # Memory is always coherent here, and branches belong to the scheduler.
    **dict.fromkeys(["membar", "fence", "bra", "brx", "exit"], lambda op: lambda m: None),
    "trap": lambda op: lambda m: m.fail("trap", m.lanes[0]),
    "activemask": lambda op: lambda m: writer(op.operands[0])(m, warp_bits(m.mask)),
    "st": store,
    "cvta": convert_address,
    "cp": copy_async,
    "shfl": shuffle,
    "vote": vote,
    "ldmatrix": load_matrix,
    "mma": multiply_matrices,
}


def decode(op):
    """The instruction as a function of the machine."""
    try:
        if any(word not in MODIFIERS and word[:4] not in ("L1::", "L2::") for word in op.modifiers):
            raise KeyError(op.modifiers)
        return DECODERS.get(op.name, decode_arithmetic)(op)
    except LookupError:
        raise NotImplementedError(f"unsupported PTX instruction: {op.text}") from None
