"""Causal flash attention on tensor cores: the (T, T) scores never reach global memory.

`qkv` is (B, T, heads + 2 * kv_heads, size) in bfloat16, as the projection wrote it, and `dqkv` is
the same. A block owns 64 positions of one head and streams the other side past them, 64 at a time,
fetching the next tiles while it multiplies these. Backward is two kernels, one that owns queries
and one that owns keys. That computes the scores twice, but no two blocks add into the same place,
so there are no atomics and the bits repeat.

`notes` is (B, heads, tiles, 3, 64) float32. For each query it holds the base-2 log of its softmax's
denominator, and in backward also sum(out * dout) and its dropout key.
"""

import functools
from typing import Any

from numba import cuda

from xtrain_kernels import ptx, tiles
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.dropout import drop, row_keys
from xtrain_kernels.registers import inline, join, when
from xtrain_kernels.tiles import SIZE, THREADS, across_row, by_column, by_row, own_share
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

NOTES = 3 * SIZE
# The grid is (GROUP, tiles, groups of heads). The longest jobs of a group start first, and a group
# is small enough for its keys and values to stay in the L2 cache.
GROUP = 64


@inline
def _write_note(notes: Any, offset: Any, values: Any) -> None:
    with when(ptx.thread() & 3 == 0):
        for row, value in zip(tiles.own_rows(), values, strict=True):
            store_words(notes + offset, row, value)


@inline
def _read_note(notes: Any, offset: Any) -> Any:
    return join(load(notes + offset, row, 1) for row in tiles.own_rows())


@inline
def _fetch_notes(address: Any, notes: Any, offset: Any) -> None:
    with when(ptx.thread() < NOTES // 4):
        ptx.copy_async(address + ptx.thread() * 16, notes + offset, ptx.thread() * 4, True)


@inline
def _fetch_pair(
    pair: Any, qkv: Any, k_at: Any, v_at: Any, stride: Any, first: Any, length: Any, size: int
) -> None:
    """A tile of keys and one of values, from position `first` on."""
    for tile, at in [(pair, k_at), (pair + 2 * SIZE * size, v_at)]:
        tiles.fetch(tile, qkv, at + first * stride, stride, length - first, size)


@functools.cache
def flash_forward(size: int, hopper: bool) -> Kernel:
    tile_bytes, scale, half = 2 * SIZE * size, size**-0.5 * LOG2_E, size // 2

    @kernel(THREADS, 5 * tile_bytes, resident=4 if size == 64 else 2)
    def run(
        qkv: Any,
        out: Any,
        notes: Any,
        mask: Any,
        batch: int,
        length: int,
        heads: int,
        kv_heads: int,
    ) -> None:
        job, tile = cuda.blockIdx.z * GROUP + cuda.blockIdx.x, cuda.gridDim.y - 1 - cuda.blockIdx.y
        if job >= batch * heads:
            return
        sequence, first = quotient(job, heads), tile * SIZE
        head, stride = job - sequence * heads, (heads + 2 * kv_heads) * size
        q_at = (sequence * length + first) * stride + head * size
        k_at = sequence * length * stride + (heads + quotient(head * kv_heads, heads)) * size
        v_at = k_at + kv_heads * size

        q = ptx.shared_base()  # then two pairs of tiles, each a key tile and a value tile
        tiles.fetch(q, qkv, q_at, stride, length - first, size)
        _fetch_pair(q + tile_bytes, qkv, k_at, v_at, stride, 0, length, size)
        queries = tiles.own_rows() + first
        keys = by_row(row_keys(mask, queries + job * length), SIZE)

        top, total, result = full(2, -INFINITY), full(2, 0.0), full(half, 0.0)
        for j in range(tile + 1):
            k, spare = q + (1 + 2 * (j & 1)) * tile_bytes, q + (3 - 2 * (j & 1)) * tile_bytes
            tiles.arrive(hopper)
            if j < tile:
                _fetch_pair(spare, qkv, k_at, v_at, stride, (j + 1) * SIZE, length, size)

            scores = tiles.times_transposed(q, k, size, hopper)
            columns = tiles.own_columns(j * SIZE)
            if j == tile:
                scores = where(columns <= by_row(queries, SIZE), scores, -INFINITY)

            # The online softmax: when a row's maximum rises, all that it has gathered shrinks.
            new_top = maximum(top, across_row("max", own_share("max", scores)) * scale)
            shrink = ptx.exp2(top - new_top)
            weights = ptx.exp2(scores * scale - by_row(new_top, SIZE))
            top, total = new_top, total * shrink + own_share("sum", weights)
            weights = drop(weights, mask, keys, columns)
            result = tiles.add_product(
                result * by_row(shrink, size), weights, k + tile_bytes, hopper
            )

        total = across_row("sum", total)
        _write_note(notes, (job * cuda.gridDim.y + tile) * NOTES, top + log(total) * LOG2_E)
        out_at = ((sequence * length + first) * heads + head) * size
        tiles.write(
            result * by_row(1.0 / total, size), q, out, out_at, heads * size, length - first
        )

    return run


@functools.cache
def flash_backward_queries(size: int, hopper: bool) -> Kernel:
    tile_bytes, scale, half = 2 * SIZE * size, size**-0.5, size // 2

    @kernel(THREADS, 6 * tile_bytes, resident=4 if size == 64 else 2)
    def run(
        qkv: Any,
        out: Any,
        dout: Any,
        notes: Any,
        dqkv: Any,
        mask: Any,
        batch: int,
        length: int,
        heads: int,
        kv_heads: int,
    ) -> None:
        job, tile = cuda.blockIdx.z * GROUP + cuda.blockIdx.x, cuda.gridDim.y - 1 - cuda.blockIdx.y
        if job >= batch * heads:
            return
        sequence, first = quotient(job, heads), tile * SIZE
        head, stride = job - sequence * heads, (heads + 2 * kv_heads) * size
        q_at = (sequence * length + first) * stride + head * size
        k_at = sequence * length * stride + (heads + quotient(head * kv_heads, heads)) * size
        v_at, out_at = k_at + kv_heads * size, ((sequence * length + first) * heads + head) * size

        q = ptx.shared_base()
        grad, o = q + 5 * tile_bytes, q + 4 * tile_bytes  # o borrows the spare value tile
        tiles.fetch(q, qkv, q_at, stride, length - first, size)
        tiles.fetch(grad, dout, out_at, heads * size, length - first, size)
        tiles.fetch(o, out, out_at, heads * size, length - first, size)
        _fetch_pair(q + tile_bytes, qkv, k_at, v_at, stride, 0, length, size)
        queries, note = tiles.own_rows() + first, (job * cuda.gridDim.y + tile) * NOTES
        log_total, keys = _read_note(notes, note), row_keys(mask, queries + job * length)

        # Softmax's backward needs sum(weights * dweights) over a whole row. It equals this.
        tiles.arrive(hopper)
        mean = across_row("sum", own_share("sum", tiles.read(o, size) * tiles.read(grad, size)))
        _write_note(notes, note + SIZE, mean)
        _write_note(notes, note + 2 * SIZE, keys)

        dq = full(half, 0.0)
        for j in range(tile + 1):
            k, spare = q + (1 + 2 * (j & 1)) * tile_bytes, q + (3 - 2 * (j & 1)) * tile_bytes
            tiles.arrive(hopper)
            if j < tile:
                _fetch_pair(spare, qkv, k_at, v_at, stride, (j + 1) * SIZE, length, size)

            scores = tiles.times_transposed(q, k, size, hopper)
            columns = tiles.own_columns(j * SIZE)
            if j == tile:
                scores = where(columns <= by_row(queries, SIZE), scores, -INFINITY)
            weights = ptx.exp2(scores * (scale * LOG2_E) - by_row(log_total, SIZE))
            dweights = tiles.times_transposed(grad, k + tile_bytes, size, hopper)
            dweights = drop(dweights, mask, by_row(keys, SIZE), columns)
            dq = tiles.add_product(dq, weights * (dweights - by_row(mean, SIZE)), k, hopper)

        tiles.write(dq * scale, q, dqkv, q_at, stride, length - first)

    return run


@functools.cache
def flash_backward_keys(size: int, hopper: bool) -> Kernel:
    """Here the scores are transposed: a row is a key, and a column a query."""
    tile_bytes, scale, half = 2 * SIZE * size, size**-0.5, size // 2

    @kernel(THREADS, 6 * tile_bytes + 2 * 4 * NOTES, resident=3 if size == 64 else 2)
    def run(
        qkv: Any,
        dout: Any,
        notes: Any,
        dqkv: Any,
        mask: Any,
        batch: int,
        length: int,
        heads: int,
        kv_heads: int,
    ) -> None:
        job = cuda.blockIdx.z * GROUP + cuda.blockIdx.x
        tile, count = cuda.blockIdx.y, cuda.gridDim.y
        if job >= batch * kv_heads:
            return
        sequence, first, sharing = quotient(job, kv_heads), tile * SIZE, quotient(heads, kv_heads)
        kv_head, stride = job - sequence * kv_heads, (heads + 2 * kv_heads) * size
        k_at = (sequence * length + first) * stride + (heads + kv_head) * size

        k = ptx.shared_base()  # then v, two pairs of a query tile and a dout tile, and their notes
        v, pairs, pages = k + tile_bytes, k + 2 * tile_bytes, k + 6 * tile_bytes
        tiles.fetch(k, qkv, k_at, stride, length - first, size)
        tiles.fetch(v, qkv, k_at + kv_heads * size, stride, length - first, size)
        positions = by_row(tiles.own_rows() + first, SIZE)

        # Visit every later tile of every head that shares these keys. Turn -1 only fetches.
        dk, dv, turns = full(half, 0.0), full(half, 0.0), sharing * (count - tile)
        head, i = kv_head * sharing, tile  # what is fetched next
        for turn in range(-1, turns):
            diagonal = i == tile + 1 or count == tile + 1
            if turn >= 0:
                tiles.arrive(hopper)
            if turn + 1 < turns:
                slot, row = (turn + 1) & 1, sequence * length + i * SIZE
                spare, left = pairs + 2 * slot * tile_bytes, length - i * SIZE
                tiles.fetch(spare, qkv, row * stride + head * size, stride, left, size)
                tiles.fetch(
                    spare + tile_bytes, dout, (row * heads + head) * size, heads * size, left, size
                )
                _fetch_notes(
                    pages + slot * 4 * NOTES, notes, ((sequence * heads + head) * count + i) * NOTES
                )
                head, i = (head, i + 1) if i + 1 < count else (head + 1, tile)
            if turn < 0:
                continue

            q, page = pairs + 2 * (turn & 1) * tile_bytes, pages + (turn & 1) * 4 * NOTES
            scores = tiles.times_transposed(k, q, size, hopper)
            if diagonal:
                scores = where(positions <= tiles.own_columns(first), scores, -INFINITY)
            weights = ptx.exp2(scores * (scale * LOG2_E) - by_column(page, "f"))
            kept = _kept(weights, mask, page + 8 * SIZE, positions)
            dv = tiles.add_product(dv, kept, q + tile_bytes, hopper)
            dweights = tiles.times_transposed(v, q + tile_bytes, size, hopper)
            dscores = _score_gradient(
                weights, kept, dweights, by_column(page + 4 * SIZE, "f"), mask
            )
            dk = tiles.add_product(dk, dscores, q, hopper)

        tiles.write(dk * scale, k, dqkv, k_at, stride, length - first)
        tiles.write(dv, v, dqkv, k_at + kv_heads * size, stride, length - first)

    return run


@inline
def _kept(weights: Any, mask: Any, keys_address: Any, positions: Any) -> Any:
    return weights if mask is None else drop(weights, mask, by_column(keys_address, "r"), positions)


@inline
def _score_gradient(weights: Any, kept: Any, dweights: Any, mean: Any, mask: Any) -> Any:
    return weights * (dweights - mean) if mask is None else kept * dweights - weights * mean
