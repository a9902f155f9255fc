"""From a row of logits to a token, as the CPU's sampler chooses it, and with no sort.

Top-k, top-p and sampling all ask one question: going from the likeliest token down, at which
logit does a sum get to some limit? That logit is found two bits at a time, with a pass over the row
for each pair. Tokens that share it count in the order of their ids.
"""

import functools
from typing import NamedTuple

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.registers import (
    F32,
    I64,
    Index,
    Pointer,
    Vector,
    convert,
    device_function,
    inline,
    join,
    when,
)
from xtrain_kernels.vectors import (
    INFINITY,
    across_block,
    across_warp,
    block_reduction_bytes,
    count_from,
    exp,
    full,
    library,
    load,
    log,
    maximum,
    store,
    where,
    within_thread,
)

THREADS, VECTOR = 1024, 8  # a block for each row, whose storage is whole vectors
LOWEST, TINY = -3e38, 1e-30
SIGN = 1 << 31
ceil = library("ceilf")


class Row(NamedTuple):
    logits: Pointer
    start: int
    vocab: int


@device_function
def _logits_at(row: Row, column: int) -> Vector:
    logits, start, vocab = row
    x = load(logits, start + column, VECTOR)
    if column + VECTOR > vocab:
        x = where(count_from(column, VECTOR) < vocab, x, -INFINITY)
    return x


@inline
def _weight(x: Vector, top: Vector, scale: Vector) -> Vector:
    """In proportion to the probability. With a scale of 0 it is 1, and so a sum counts tokens."""
    return exp(maximum(x - top, LOWEST) * scale)


@device_function
def _largest(row: Row) -> Vector:
    top = full(VECTOR, -INFINITY)
    for column in range(cuda.threadIdx.x * VECTOR, row.vocab, THREADS * VECTOR):
        x = _logits_at(row, column)
        top = maximum(top, where(x != x, INFINITY, x))  # a NaN must not be passed over
    return across_block("max", within_thread("max", top), THREADS)


@inline
def _sums_above(x: Vector, weights: Vector, levels: Vector) -> Vector:
    return join(within_thread("sum", where(x > level, weights, 0.0)) for level in levels)


@device_function
def _mass_above(row: Row, top: Vector, scale: Vector, levels: Vector) -> Vector:
    """For each level, the weight of all the tokens above it."""
    mass = _sums_above(top, 0.0, levels)
    for column in range(cuda.threadIdx.x * VECTOR, row.vocab, THREADS * VECTOR):
        x = _logits_at(row, column)
        mass += _sums_above(x, _weight(x, top, scale), levels)
    return across_block("sum", mass, THREADS)


@inline
def _float_at(rank: Vector, bits: Index) -> Vector:
    """Floats in rising order, numbered by the top `bits` of a word. The NaNs below are -inf."""
    word = where(rank >= SIGN, rank ^ SIGN, rank ^ 0xFFFFFFFF) >> (32 - bits) << (32 - bits)
    return where(rank < 1 << 23, -INFINITY, ptx.reinterpret(word))


@device_function
def _level(row: Row, bits: int, top: Vector, scale: Vector, limit: Vector) -> Vector:
    """The logit at which the sum reaches `limit`: the lowest that has less than that above it."""
    rank = count_from(0, 1)
    for shift in range(30, 30 - bits, -2):
        ends = rank + (count_from(1, 4) << shift) - 1  # of the four quarters of what is left
        mass = _mass_above(row, top, scale, _float_at(ends, bits))
        rank += within_thread("sum", where(mass >= limit, count_from(1, 1), 0)) << shift
    return _float_at(rank, bits)


@inline
def _sum_of_earlier_threads(x: Vector) -> Vector:
    lane, warp, earlier = ptx.thread() & 31, ptx.thread() >> 5, full(1, 0.0)
    for distance in (1, 2, 4, 8, 16):
        other = ptx.shuffle_xor(x, distance)
        earlier, x = earlier + where(lane & distance, other, 0.0), x + other
    ptx.barrier()
    with when(lane == 0):
        ptx.store_shared(ptx.shared_base() + warp * ptx.WORD_BYTES, x)
    ptx.barrier()
    warps = ptx.load_shared(ptx.shared_base() + lane * ptx.WORD_BYTES, "f", 1)
    return earlier + across_warp("sum", where(lane < warp, warps, 0.0))


@inline
def _lengths(x: Vector, top: Vector, scale: Vector, level: Vector) -> Vector:
    """1 for each token at `level`. If that is -inf, every token's weight."""
    return where(level == -INFINITY, _weight(x, top, scale), convert(x == level, F32))


@inline
def _last_begun(lengths: Vector, column: Index, left: Vector, token: Index) -> Index:
    for i, length in enumerate(lengths):
        token, left = where((length > 0) & (left >= 0), column + i, token), left - length
    return convert(token, I64)


@device_function
def _token_at(row: Row, top: Vector, scale: Vector, level: Vector, point: Vector) -> int:
    """Lay `_lengths` end to end. One thread gets the last token that begins by `point`, so no
    rounding can choose one of length 0. The others get -1."""
    each = (row.vocab + THREADS * VECTOR - 1) // (THREADS * VECTOR) * VECTOR
    first, own = cuda.threadIdx.x * each, full(1, 0.0)
    for column in range(first, min(first + each, row.vocab), VECTOR):
        own += within_thread("sum", _lengths(_logits_at(row, column), top, scale, level))
    left = point - _sum_of_earlier_threads(own)
    begun = where((own > 0) & (left >= 0), full(1, first), 0.0)
    if across_block("max", begun, THREADS) != first:
        return -1
    token = first
    for column in range(first, min(first + each, row.vocab), VECTOR):
        lengths = _lengths(_logits_at(row, column), top, scale, level)
        token = _last_begun(lengths, column, left, token)
        left -= within_thread("sum", lengths)
    return token


@inline
def _is_among(token: Index, ends: tuple[int, ...]) -> Vector:
    return within_thread("max", join(convert(token == end, F32) for end in ends))


@functools.cache
def sample(bits: int) -> Kernel:
    """Logits differ only in their top `bits`. A `top_k` or a `top_p` of 0 is no cut.

    `ids` and `positions` are the next step's. `results` gets the tokens, their
    log-probabilities, and whether they are among `ends`. A row that has `ended` stands still.
    """

    @kernel(THREADS, block_reduction_bytes(THREADS, 4))
    def run(
        source: tuple[Pointer, int, int],
        options: tuple[float, int, float],
        points: Pointer,
        ends: tuple[int, ...],
        state: tuple[Pointer, ...],
    ) -> None:
        logits, stride, vocab = source
        inverse_temperature, top_k, top_p = options
        ids, positions, ended, results = state
        sequence, rows = cuda.blockIdx.x, cuda.gridDim.x
        if ended[sequence]:
            store(results, 2 * rows + sequence, 1.0)
            return
        row, scale = Row(logits, sequence * stride, vocab), full(1, inverse_temperature)
        top, level = _largest(row), full(1, -INFINITY)
        mass = total = _mass_above(row, top, scale, level)

        if top_k > 1:
            level = _level(row, bits, top, full(1, 0.0), full(1, top_k))
            ties = top_k - _mass_above(row, top, full(1, 0.0), level)
            mass = _mass_above(row, top, scale, level) + ties * _weight(level, top, scale)
        if top_p > 0:
            limit = maximum(mass * top_p, TINY)
            level = maximum(level, _level(row, bits, top, scale, limit))
            above, weight = _mass_above(row, top, scale, level), _weight(level, top, scale)
            kept = above + ceil((limit - above) / weight) * weight
            mass = where(kept < mass, kept, mass)

        point = load(points, sequence, 1) * mass
        if top_k == 1:
            level, point = top, full(1, 0.0)
        elif top_k > 1 or top_p > 0:
            level = maximum(level, _level(row, bits, top, scale, maximum(point, TINY)))
            above = _mass_above(row, top, scale, level)
            point = (point - above) / _weight(level, top, scale)

        token = _token_at(row, top, scale, level, point)
        if token >= 0:
            ids[sequence] = token
            positions[sequence] += 1
            store(ended, sequence, _is_among(token, ends))
            store(results, sequence, token)
            logprob = (load(logits, row.start + token, 1) - top) * scale - log(total)
            store(results, rows + sequence, logprob + (top - top))  # NaN, unless `top` is finite
            store(results, 2 * rows + sequence, _is_among(token, ends))

    return run
