"""Flash attention on tensor cores: the (T, T) scores never reach global memory.

`q` and `out` are (B, T, heads, size), and `k` and `v` (B, T, kv_heads, size), all in the 16-bit
type `half`. A block owns 64 positions of one head and streams the other side past them, 64 at a
time, as `streams.py` describes. Backward is two kernels, one that owns queries and one that owns
keys. That computes the scores twice, but no two blocks add into the same place, so there are no
atomics and the bits repeat. Which tiles a block visits is up to `visibility.py`.

`statistics` is (B, heads, tiles, 3, 64) float32. For each query it holds the base-2 log of its
softmax's denominator, and in backward also sum(out * dout) and its dropout key.

The GPU computes powers of 2, so the softmax uses `scale2`, which is `scale` times log2(e).
"""

import functools
from typing import TypeAlias

from numba import cuda

from xtrain_kernels import ptx, streams, tiles
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.dropout import Mask, drop, row_keys, scale_of
from xtrain_kernels.ptx import Half
from xtrain_kernels.registers import Pointer, inline, join, when
from xtrain_kernels.streams import PAGE, Stream
from xtrain_kernels.tiles import (
    SIZE,
    THREADS,
    Address,
    Head,
    Strided,
    Vector,
    across_row,
    by_row,
    own_share,
)
from xtrain_kernels.vectors import (
    INFINITY,
    LOG2_E,
    full,
    load,
    log,
    maximum,
    quotient,
    store_words,
    where,
)
from xtrain_kernels.visibility import (
    Rule,
    covering,
    end_tile,
    first_tile,
    hide,
    is_partly_hidden,
    span_of,
)

Page: TypeAlias = Address | Pointer  # a tile's statistics, in shared or in global memory
Sizes: TypeAlias = tuple[int, int, int, int]  # B, T, heads, kv_heads

# Where a row's maximum starts. Its first tile may be all hidden, and -inf minus -inf would be NaN.
LOWEST = -3e38

# ---- Which block does what ----

# The grid is (GROUP, tiles, groups of heads). The longest jobs of a group start first, and a group
# is small enough for its keys and values to stay in the L2 cache.
GROUP = 64


@cuda.jit(device=True, inline="always")
def _own_head(heads: int, length: int) -> Head:
    """The last group may reach past the last sequence. Those blocks have nothing to do."""
    job = cuda.blockIdx.z * GROUP + cuda.blockIdx.x
    sequence = quotient(job, heads)
    return Head(sequence, job - sequence * heads, heads, length)


@cuda.jit(device=True, inline="always")
def _partner(head: Head, heads: int) -> Head:
    """A query head's key-value head, or the first query head that shares a key-value head."""
    return Head(head.sequence, quotient(head.number * heads, head.heads), heads, head.length)


@inline
def _tile_of(stream: Stream, head: Head, block: int, group: int) -> int:
    """A group that has no tile left computes the last one too."""
    tile, last = block * stream.groups + group, tiles.count(head[3]) - 1
    return tile if stream.groups == 1 else where(tile < last, tile, last)


@inline
def _visits(stream: Stream, rule: Rule, head: Head, block: int, transposed: bool) -> Vector:
    """The span of the block's stream, which covers those of its groups."""
    own = [_tile_of(stream, head, block, group) for group in range(stream.groups)]
    return functools.reduce(covering, [span_of(rule, head, tile, transposed) for tile in own])


@inline
def _dropout_keys(mask: Mask, head: Head, tile: int) -> Vector:
    """One for each of this thread's two queries."""
    sequence, number, heads, length = head
    return row_keys(mask, tiles.own_rows() + ((sequence * heads + number) * length + tile * SIZE))


# ---- The statistics, a page for each tile of queries ----

LOG_TOTAL, MEAN, DROPOUT_KEY = range(3)


def _page(statistics: Pointer, head: Head, tile: int) -> Pointer:
    sequence, number, heads, length = head
    return statistics + ((sequence * heads + number) * tiles.count(length) + tile) * PAGE


@inline
def _fetch_queries(
    stream: Stream, turn: int, q: Strided, dout: Strided, statistics: Pointer, head: Head, tile: int
) -> None:
    streams.fetch(stream, turn, q, dout, head, tile, _page(statistics, head, tile))


@inline
def _save(statistics: Pointer, head: Head, tile: int, which: int, values: Vector) -> None:
    with when(ptx.thread() & 3 == 0):
        for row, value in zip(tiles.own_rows(), values, strict=True):
            store_words(_page(statistics, head, tile) + which * SIZE, row, value)


@inline
def _saved(statistics: Pointer, head: Head, tile: int, which: int) -> Vector:
    page = _page(statistics, head, tile)
    return join(load(page + which * SIZE, row, 1) for row in tiles.own_rows())


@inline
def _page_for(stream: Stream, turn: int, statistics: Pointer, head: Head, tile: int) -> Page:
    """A turn's page. A stream that keeps none fetches nothing ahead, so `tile` is the turn's."""
    return streams.page(stream, turn) if stream.pages else _page(statistics, head, tile)


@inline
def _by_query(page: Page, which: int) -> Vector:
    """One statistic, spread over transposed scores."""
    return tiles.by_column(page, which, "r" if which == DROPOUT_KEY else "f")


# ---- The kernels ----


@functools.cache
def flash_forward(
    size: int, hopper: bool, groups: int = 1, half: Half = "bf16", turing: bool = False
) -> Kernel:
    share = SIZE * size // THREADS  # a thread's elements of a tile
    early = min(groups, 2)
    usual = Stream(size, hopper, groups, own_tiles=1, ahead=early, stages=early + groups)
    stream = Stream.on_turing(size, own_tiles=1) if turing else usual
    paired, ahead = groups > 1, stream.ahead
    narrow_blocks = 5 if hopper else 4  # that fit on an SM, with heads of 64

    @kernel(**stream.launch(resident=narrow_blocks if size == 64 else 2))
    def run(
        q: Strided,
        k: Strided,
        v: Strided,
        out: Strided,
        statistics: Pointer,
        mask: Mask,
        rule: Rule,
        scale2: float,
        sizes: Sizes,
    ) -> None:
        batch, length, heads, kv_heads = sizes
        head, block = _own_head(heads, length), cuda.gridDim.y - 1 - cuda.blockIdx.y
        if head.sequence >= batch:
            return
        streams.start(stream)
        kv_head, group = _partner(head, kv_heads), streams.group(stream)
        tile, queries = _tile_of(stream, head, block, group), streams.own(stream, group, 0)
        tiles.fetch(queries, q, head, tile, size)
        span, visits = span_of(rule, head, tile, False), _visits(stream, rule, head, block, False)
        begin, end = first_tile(visits), end_tile(visits)
        for turn in range(ahead):
            if turn == 0 or begin + turn < end:
                streams.fetch(stream, turn, k, v, kv_head, begin + turn, None)
        dropout_keys = by_row(_dropout_keys(mask, head, tile), SIZE)

        streams.await_own(stream)
        left = tiles.held(queries, size, paired)
        top, total, result = full(2, LOWEST), full(2, 0.0), full(share, 0.0)
        for turn in range(end - begin):
            j = begin + turn
            keys, values = streams.tile(stream, turn, 0), streams.tile(stream, turn, 1)
            streams.await_turn(stream, turn)
            if j + ahead < end:
                streams.fetch(stream, turn + ahead, k, v, kv_head, j + ahead, None)

            scores = tiles.times_transposed(left, keys, size, hopper, half)
            if is_partly_hidden(span, j):
                scores = hide(scores, rule, head, tile, j, False)

            # The online softmax: when a row's maximum rises, all that it has gathered shrinks.
            new_top = maximum(top, across_row("max", own_share("max", scores)) * scale2)
            shrink = ptx.exp2(top - new_top)
            weights = ptx.exp2(scores * scale2 - by_row(new_top, SIZE))
            top, total = new_top, total * shrink + own_share("sum", weights)
            # Dropout's scale comes last: rounded to 16 bits here, it would bias the whole row.
            weights = drop(weights, mask, dropout_keys, tiles.own_columns(j * SIZE), False)
            result = tiles.add_matmul(result * by_row(shrink, size), weights, values, hopper, half)
            streams.end_turn(stream, turn)

        total = across_row("sum", total)
        # A row that pads the last tile may have seen nothing. This makes its weights 0 in backward.
        log_total = where(total == 0.0, INFINITY, top + log(total) * LOG2_E)
        _save(statistics, head, tile, LOG_TOTAL, log_total)
        # An exact division calls a function, and in a kernel that makes a call, the assembler lets
        # each of Hopper's matmuls finish before the next starts.
        factor = ptx.fast_divide(scale_of(mask), total)
        tiles.write(result * by_row(factor, size), queries, out, head, tile, half)

    return run


@functools.cache
def flash_backward_queries(
    size: int, hopper: bool, groups: int = 1, half: Half = "bf16", turing: bool = False
) -> Kernel:
    share = SIZE * size // THREADS
    usual = Stream(size, hopper, groups, own_tiles=2, ahead=groups, stages=2 * groups)
    stream = Stream.on_turing(size, own_tiles=2) if turing else usual
    paired, ahead = groups > 1, stream.ahead
    wait = not (hopper and size == 128)  # if not, arithmetic overlaps matmuls, in more registers

    @kernel(**stream.launch(resident=4 if size == 64 else 2))
    def run(
        q: Strided,
        k: Strided,
        v: Strided,
        out: Strided,
        dout: Strided,
        dq: Strided,
        scale: float,
        statistics: Pointer,
        mask: Mask,
        rule: Rule,
        scale2: float,
        sizes: Sizes,
    ) -> None:
        batch, length, heads, kv_heads = sizes
        head, block = _own_head(heads, length), cuda.gridDim.y - 1 - cuda.blockIdx.y
        if head.sequence >= batch:
            return
        streams.start(stream)
        kv_head, group = _partner(head, kv_heads), streams.group(stream)
        tile, queries = _tile_of(stream, head, block, group), streams.own(stream, group, 0)
        grads = streams.own(stream, group, 1)
        outputs = streams.tile(stream, groups, group)  # free until turn 0
        tiles.fetch(queries, q, head, tile, size)
        tiles.fetch(grads, dout, head, tile, size)
        tiles.fetch(outputs, out, head, tile, size)
        span, visits = span_of(rule, head, tile, False), _visits(stream, rule, head, block, False)
        begin, end = first_tile(visits), end_tile(visits)
        for turn in range(ahead):
            if turn == 0 or begin + turn < end:
                streams.fetch(stream, turn, k, v, kv_head, begin + turn, None)
        log_total = _saved(statistics, head, tile, LOG_TOTAL)
        dropout_keys = _dropout_keys(mask, head, tile)

        # Softmax's backward needs sum(weights * dweights) over a whole row. It equals this.
        tiles.arrive(hopper)
        terms = tiles.read(outputs, size, half) * tiles.read(grads, size, half)
        mean = across_row("sum", own_share("sum", terms))
        _save(statistics, head, tile, MEAN, mean)
        _save(statistics, head, tile, DROPOUT_KEY, dropout_keys)

        streams.await_own(stream)  # and for the other group to have read its `outputs`
        left, left_grads = tiles.held(queries, size, paired), tiles.held(grads, size, paired)
        dqueries = full(share, 0.0)
        for turn in range(end - begin):
            j = begin + turn
            keys, values = streams.tile(stream, turn, 0), streams.tile(stream, turn, 1)
            streams.await_turn(stream, turn)
            if j + ahead < end:
                streams.fetch(stream, turn + ahead, k, v, kv_head, j + ahead, None)

            scores = tiles.times_transposed(left, keys, size, hopper, half, wait)
            dweights = tiles.times_transposed(left_grads, values, size, hopper, half, wait)
            scores = tiles.done(scores, 1, wait)
            if is_partly_hidden(span, j):
                scores = hide(scores, rule, head, tile, j, False)
            weights = ptx.exp2(scores * scale2 - by_row(log_total, SIZE))
            dweights = tiles.done(dweights, 0, wait)
            dweights = drop(dweights, mask, by_row(dropout_keys, SIZE), tiles.own_columns(j * SIZE))
            dscores = weights * (dweights - by_row(mean, SIZE))
            dqueries = tiles.add_matmul(dqueries, dscores, keys, hopper, half)
            streams.end_turn(stream, turn)

        tiles.write(dqueries * scale, queries, dq, head, tile, half)

    return run


@functools.cache
def flash_backward_keys(
    size: int, hopper: bool, groups: int = 1, half: Half = "bf16", turing: bool = False
) -> Kernel:
    """Here the scores are transposed: a row is a key, and a column a query."""
    share = SIZE * size // THREADS
    usual = Stream(size, hopper, groups, own_tiles=2, pages=True, ahead=groups, stages=2 * groups)
    stream = Stream.on_turing(size, own_tiles=2) if turing else usual
    wait, ahead = not (hopper and size == 128), stream.ahead

    @kernel(**stream.launch(resident=3 if size == 64 else 2))
    def run(
        q: Strided,
        k: Strided,
        v: Strided,
        dout: Strided,
        dk: Strided,
        dv: Strided,
        scale: float,
        statistics: Pointer,
        mask: Mask,
        rule: Rule,
        scale2: float,
        sizes: Sizes,
    ) -> None:
        batch, length, heads, kv_heads = sizes
        kv_head, block = _own_head(kv_heads, length), cuda.blockIdx.y
        if kv_head.sequence >= batch:
            return
        streams.start(stream)
        group = streams.group(stream)
        tile = _tile_of(stream, kv_head, block, group)
        keys, values = streams.own(stream, group, 0), streams.own(stream, group, 1)
        tiles.fetch(keys, k, kv_head, tile, size)
        tiles.fetch(values, v, kv_head, tile, size)
        span = span_of(rule, kv_head, tile, True)
        visits = _visits(stream, rule, kv_head, block, True)
        begin, end = first_tile(visits), end_tile(visits)

        # Visit the same tiles of every head that shares these keys. Next to be fetched is `i`.
        head, i, turns = _partner(kv_head, heads), begin, quotient(heads, kv_heads) * (end - begin)
        for turn in range(ahead):
            if turn == 0 or turn < turns:
                _fetch_queries(stream, turn, q, dout, statistics, head, i)
                head, i = (head, i + 1) if i + 1 < end else (_next_head(head), begin)
        positions = by_row(tiles.own_rows() + tile * SIZE, SIZE)

        streams.await_own(stream)
        dkeys, dvalues, current = full(share, 0.0), full(share, 0.0), begin - 1
        for turn in range(turns):
            queries, grads = streams.tile(stream, turn, 0), streams.tile(stream, turn, 1)
            page = _page_for(stream, turn, statistics, head, i)
            current = current + 1 if current + 1 < end else begin
            streams.await_turn(stream, turn)
            if turn + ahead < turns:
                _fetch_queries(stream, turn + ahead, q, dout, statistics, head, i)
                head, i = (head, i + 1) if i + 1 < end else (_next_head(head), begin)

            scores = dweights = tiles.times_transposed(keys, queries, size, hopper, half, wait)
            if not wait:
                dweights = tiles.times_transposed(values, grads, size, hopper, half, wait)
                scores = tiles.done(scores, 1, wait)
            if is_partly_hidden(span, current):
                scores = hide(scores, rule, kv_head, tile, current, True)
            weights = ptx.exp2(scores * scale2 - _by_query(page, LOG_TOTAL))
            kept = _kept(weights, mask, page, positions)
            dvalues = tiles.add_matmul(dvalues, kept, grads, hopper, half, wait)
            if wait:
                dweights = tiles.times_transposed(values, grads, size, hopper, half)
            dweights = tiles.done(dweights, 1, wait)
            dscores = _score_gradient(weights, kept, dweights, _by_query(page, MEAN), mask)
            dkeys = tiles.add_matmul(dkeys, dscores, queries, hopper, half)
            dvalues = tiles.done(dvalues, 0, wait)
            streams.end_turn(stream, turn)

        tiles.write(dkeys * scale, keys, dk, kv_head, tile, half)
        tiles.write(dvalues, values, dv, kv_head, tile, half)

    return run


@cuda.jit(device=True, inline="always")
def _next_head(head: Head) -> Head:
    return Head(head.sequence, head.number + 1, head.heads, head.length)


@inline
def _kept(weights: Vector, mask: Mask, page: Page, positions: Vector) -> Vector:
    return weights if mask is None else drop(weights, mask, _by_query(page, DROPOUT_KEY), positions)


@inline
def _score_gradient(
    weights: Vector, kept: Vector, dweights: Vector, mean: Vector, mask: Mask
) -> Vector:
    return weights * (dweights - mean) if mask is None else kept * dweights - weights * mean
