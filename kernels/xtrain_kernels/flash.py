"""Flash attention on tensor cores: the (T, T) scores never reach global memory.

`q` is (B, T, heads, size) and `k` (B, T, kv_heads, size), and `out` and `v` are the same with
`value_size`, all in the 16-bit type `half`. A group of four warps owns 64 positions of one head and
streams the other side past them, 64 at a time, as `streams.py` describes. Backward is two kernels,
one that owns queries and one that owns keys. That computes the scores twice, but no two blocks add
into the same place, so the bits repeat. Which tiles a group owns is up to `schedule.py`, and which
it visits to `visibility.py`.

`statistics` is (B, heads, tiles, 3, 64) float32. For each query it holds the base-2 log of its
softmax's denominator, and in backward also sum(out * dout) and its dropout key.

The GPU computes powers of 2, so the softmax uses `scale2`, which is `scale` times log2(e).
"""

import functools
from typing import TypeAlias

from numba import cuda

from xtrain_kernels import ptx, schedule, streams, tiles
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.dropout import Mask, drop, row_keys, scale_of
from xtrain_kernels.ptx import Half
from xtrain_kernels.registers import Pointer, inline, join, when
from xtrain_kernels.schedule import Sizes, next_head, page_of
from xtrain_kernels.streams import Stream
from xtrain_kernels.tiles import (
    SIZE,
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
from xtrain_kernels.visibility import Rule, end_tile, first_tile, hide, is_partly_hidden, span_of

Page: TypeAlias = Address | Pointer  # a tile's statistics, in shared or in global memory

# Where a row's maximum starts. Its first tile may be all hidden, and -inf minus -inf would be NaN.
LOWEST = -3e38


@inline
def _dropout_keys(mask: Mask, head: Head, tile: int) -> Vector:
    """One for each of this thread's two queries."""
    sequence, number, heads, length = head
    return row_keys(mask, tiles.own_rows() + ((sequence * heads + number) * length + tile * SIZE))


# ---- The statistics, a page for each tile of queries ----

LOG_TOTAL, MEAN, DROPOUT_KEY = range(3)


@inline
def _save(statistics: Pointer, head: Head, tile: int, which: int, values: Vector) -> None:
    with when(ptx.thread() & 3 == 0):
        for row, value in zip(tiles.own_rows(), values, strict=True):
            store_words(page_of(statistics, head, tile) + which * SIZE, row, value)


@inline
def _saved(statistics: Pointer, head: Head, tile: int, which: int) -> Vector:
    page = page_of(statistics, head, tile)
    return join(load(page + which * SIZE, row, 1) for row in tiles.own_rows())


@inline
def _page_for(stream: Stream, turn: int, statistics: Pointer, head: Head, tile: int) -> Page:
    """A turn's page. A stream that keeps none fetches nothing ahead, so `tile` is the turn's."""
    return streams.page(stream, turn) if stream.page_bytes else page_of(statistics, head, tile)


@inline
def _by_query(page: Page, which: int) -> Vector:
    """One statistic, spread over transposed scores."""
    return tiles.by_column(page, which, "r" if which == DROPOUT_KEY else "f")


# ---- The kernels ----


@functools.cache
def flash_forward(stream: Stream, half: Half = "bf16") -> Kernel:
    (size, value_size), hopper, held = stream.pair, stream.hopper, stream.held
    specialised, laps, ahead = stream.specialised, stream.laps, stream.ahead
    share = value_size // 2  # a thread's elements of the result

    @kernel(**stream.launch())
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
        streams.start(stream)
        if specialised and streams.is_producer(stream):
            schedule.produce(stream, rule, statistics, sizes)
            return
        streams.trade_registers(stream, False)

        group, turn = streams.group(stream), 0
        for lap in range(laps):
            job = schedule.next_job(stream, lap, cuda.blockIdx.x, sizes)
            if schedule.is_the_end(stream, job):
                return
            head, kv_head = schedule.heads_of(stream, job, sizes)
            tile = schedule.tile_of(stream, head, job, group)
            streams.fetch_own(stream, (q,), head, tile)
            span = span_of(rule, head, tile, False)
            begin, end = first_tile(span), end_tile(span)
            before, after = schedule.idle_turns(stream, rule, head, job, span)
            if ahead:
                streams.fetch(stream, 0, k, v, kv_head, begin, None)
            dropout_keys = by_row(_dropout_keys(mask, head, tile), SIZE)
            queries = tiles.held(streams.own(stream, lap, group, 0), size, held)
            streams.release_own(stream, lap, True)

            top, total, result = full(2, LOWEST), full(2, 0.0), full(share, 0.0)
            turn = streams.sit_out(stream, turn, before)
            for j in range(begin, end):
                keys, values = streams.tile(stream, turn, 0), streams.tile(stream, turn, 1)
                streams.await_turn(stream, turn)
                if j + ahead < end:
                    streams.fetch(stream, turn + ahead, k, v, kv_head, j + ahead, None)

                scores = tiles.times_transposed(queries, keys, size, hopper, half)
                if is_partly_hidden(span, j):
                    scores = hide(scores, rule, head, tile, j, False)

                # The online softmax: when a row's maximum rises, all that it has gathered shrinks.
                new_top = maximum(top, across_row("max", own_share("max", scores)) * scale2)
                shrink = ptx.exp2(top - new_top)
                weights = ptx.exp2(scores * scale2 - by_row(new_top, SIZE))
                top, total = new_top, total * shrink + own_share("sum", weights)
                # Dropout's scale comes last: rounded to 16 bits here, it would bias the whole row.
                weights = drop(weights, mask, dropout_keys, tiles.own_columns(j * SIZE), False)
                result = result * by_row(shrink, value_size)
                result = tiles.add_matmul(result, weights, values, hopper, half)
                turn = streams.end_turn(stream, turn)
            streams.release_own(stream, lap, False)
            turn = streams.sit_out(stream, turn, after)

            total = across_row("sum", total)
            # A row that pads the last tile may have seen nothing. Its weights in backward are 0.
            log_total = where(total == 0.0, INFINITY, top + log(total) * LOG2_E)
            _save(statistics, head, tile, LOG_TOTAL, log_total)
            # An exact division calls a function, and in a kernel that makes a call, the assembler
            # lets each of Hopper's matmuls finish before the next starts.
            factor = ptx.fast_divide(scale_of(mask), total)
            tiles.write(result * by_row(factor, value_size), out, head, tile, half)

    return run


@functools.cache
def flash_backward_queries(stream: Stream, half: Half = "bf16") -> Kernel:
    (size, value_size), hopper, held = stream.pair, stream.hopper, stream.held
    specialised, laps, ahead = stream.specialised, stream.laps, stream.ahead
    share, wait = size // 2, not stream.overlap

    @kernel(**stream.launch())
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
        streams.start(stream)
        if specialised and streams.is_producer(stream):
            schedule.produce(stream, rule, statistics, sizes)
            return
        streams.trade_registers(stream, False)

        group, turn = streams.group(stream), 0
        for lap in range(laps):
            job = schedule.next_job(stream, lap, cuda.blockIdx.x, sizes)
            if schedule.is_the_end(stream, job):
                return
            head, kv_head = schedule.heads_of(stream, job, sizes)
            tile = schedule.tile_of(stream, head, job, group)
            streams.fetch_own(stream, (q, dout, out), head, tile)
            span = span_of(rule, head, tile, False)
            begin, end = first_tile(span), end_tile(span)
            before, after = schedule.idle_turns(stream, rule, head, job, span)
            if ahead:
                streams.fetch(stream, 0, k, v, kv_head, begin, None)
            log_total = _saved(statistics, head, tile, LOG_TOTAL)
            dropout_keys = _dropout_keys(mask, head, tile)

            # Softmax's backward needs sum(weights * dweights) over a whole row. It equals this.
            outputs = streams.await_out(stream, out, head, tile, half)
            terms = outputs * tiles.read(streams.own(stream, lap, group, 1), value_size, half)
            mean = across_row("sum", own_share("sum", terms))
            _save(statistics, head, tile, MEAN, mean)
            _save(statistics, head, tile, DROPOUT_KEY, dropout_keys)
            queries = tiles.held(streams.own(stream, lap, group, 0), size, held)
            grads = tiles.held(streams.own(stream, lap, group, 1), value_size, held)
            streams.release_own(stream, lap, True)

            dqueries = full(share, 0.0)
            turn = streams.sit_out(stream, turn, before)
            for j in range(begin, end):
                keys, values = streams.tile(stream, turn, 0), streams.tile(stream, turn, 1)
                streams.await_turn(stream, turn)
                if j + ahead < end:
                    streams.fetch(stream, turn + ahead, k, v, kv_head, j + ahead, None)

                scores = tiles.times_transposed(queries, keys, size, hopper, half, wait)
                dweights = tiles.times_transposed(grads, values, value_size, hopper, half, wait)
                scores = tiles.done(scores, 1, wait)
                if is_partly_hidden(span, j):
                    scores = hide(scores, rule, head, tile, j, False)
                weights = ptx.exp2(scores * scale2 - by_row(log_total, SIZE))
                dweights, columns = tiles.done(dweights, 0, wait), tiles.own_columns(j * SIZE)
                dweights = drop(dweights, mask, by_row(dropout_keys, SIZE), columns)
                dscores = weights * (dweights - by_row(mean, SIZE))
                dqueries = tiles.add_matmul(dqueries, dscores, keys, hopper, half)
                turn = streams.end_turn(stream, turn)
            streams.release_own(stream, lap, False)
            turn = streams.sit_out(stream, turn, after)

            tiles.write(dqueries * scale, dq, head, tile, half)

    return run


@functools.cache
def flash_backward_keys(
    stream: Stream, half: Half = "bf16", with_dk: bool = True, with_dv: bool = True
) -> Kernel:
    """Here the scores are transposed: a row is a key, and a column a query.

    With the widest heads, dk and dv do not fit in the registers together, and take a launch each.
    """
    (size, value_size), hopper, held = stream.pair, stream.hopper, stream.held
    specialised, laps, ahead = stream.specialised, stream.laps, stream.ahead
    share, value_share = size // 2, value_size // 2
    wait = not (stream.overlap and with_dk and with_dv)

    @kernel(**stream.launch())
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
        streams.start(stream)
        if specialised and streams.is_producer(stream):
            schedule.produce(stream, rule, statistics, sizes)
            return
        streams.trade_registers(stream, False)

        group, turn = streams.group(stream), 0
        for lap in range(laps):
            job = schedule.next_job(stream, lap, cuda.blockIdx.x, sizes)
            if schedule.is_the_end(stream, job):
                return
            kv_head, head = schedule.heads_of(stream, job, sizes)
            tile = schedule.tile_of(stream, kv_head, job, group)
            streams.fetch_own(stream, (k, v), kv_head, tile)
            span = span_of(rule, kv_head, tile, True)
            begin, end = first_tile(span), end_tile(span)
            before, after = schedule.idle_turns(stream, rule, kv_head, job, span)
            if ahead:
                streams.fetch(stream, 0, q, dout, head, begin, page_of(statistics, head, begin))
            positions = by_row(tiles.own_rows() + tile * SIZE, SIZE)
            keys = tiles.held(streams.own(stream, lap, group, 0), size, held)
            values = tiles.held(streams.own(stream, lap, group, 1), value_size, held)
            streams.release_own(stream, lap, True)

            # Visit the same tiles of every head that shares these keys. Next to be fetched is `i`.
            dkeys, dvalues = full(share, 0.0), full(value_share, 0.0)
            turns = quotient(head.heads, kv_head.heads) * (end - begin)
            current, i = begin, begin
            if ahead:
                head, i = (head, i + 1) if i + 1 < end else (next_head(head), begin)
            turn = streams.sit_out(stream, turn, before)
            for done in range(turns):
                if current == end:
                    turn, current = streams.sit_out(stream, turn, after + before), begin
                queries, grads = streams.tile(stream, turn, 0), streams.tile(stream, turn, 1)
                page = _page_for(stream, turn, statistics, head, i)
                streams.await_turn(stream, turn)
                if done + ahead < turns:
                    source = page_of(statistics, head, i)
                    streams.fetch(stream, turn + ahead, q, dout, head, i, source)
                    head, i = (head, i + 1) if i + 1 < end else (next_head(head), begin)

                scores = dweights = tiles.times_transposed(keys, queries, size, hopper, half, wait)
                if not wait:
                    dweights = tiles.times_transposed(values, grads, value_size, hopper, half, wait)
                    scores = tiles.done(scores, 1, wait)
                if is_partly_hidden(span, current):
                    scores = hide(scores, rule, kv_head, tile, current, True)
                weights = ptx.exp2(scores * scale2 - _by_query(page, LOG_TOTAL))
                kept = _kept(weights, mask, page, positions)
                if with_dv:
                    dvalues = tiles.add_matmul(dvalues, kept, grads, hopper, half, wait)
                if with_dk:
                    if wait:
                        dweights = tiles.times_transposed(values, grads, value_size, hopper, half)
                    dweights = tiles.done(dweights, 1, wait)
                    dscores = _score_gradient(weights, kept, dweights, _by_query(page, MEAN), mask)
                    dkeys = tiles.add_matmul(dkeys, dscores, queries, hopper, half)
                dvalues = tiles.done(dvalues, 0, wait)
                turn, current = streams.end_turn(stream, turn), current + 1
            streams.release_own(stream, lap, False)
            turn = streams.sit_out(stream, turn, after)

            if with_dk:
                tiles.write(dkeys * scale, dk, kv_head, tile, half)
            if with_dv:
                tiles.write(dvalues, dv, kv_head, tile, half)

    return run


@inline
def _kept(weights: Vector, mask: Mask, page: Page, positions: Vector) -> Vector:
    return weights if mask is None else drop(weights, mask, _by_query(page, DROPOUT_KEY), positions)


@inline
def _score_gradient(
    weights: Vector, kept: Vector, dweights: Vector, mean: Vector, mask: Mask
) -> Vector:
    return weights * (dweights - mean) if mask is None else kept * dweights - weights * mean
