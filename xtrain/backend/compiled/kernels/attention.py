"""Attention, one head at a time, for a block of queries whose weights fit in the cache.

The scores lie transposed, (S, block). Each lane of a vector then belongs to one query, and the
maxima and sums of a softmax never have to cross lanes.
"""

import math

from numba import float32

from xtrain.backend.compiled.kernels.gemm import Matrix, dots, matmul, pack, part, transposed
from xtrain.backend.compiled.kernels.layers import softmax_row
from xtrain.backend.compiled.kernels.vectors import (
    Array, Pointer, Vector, address_of, bits_of, data, exp, first, floats_at, function, inline,
    kept, load, multiply_add, size, spread, store, stride, where,
)  # fmt: skip
from xtrain.backend.compiled.native import LANES
from xtrain.backend.compiled.matmuls import PACKED

ZERO, ONE = float32(0), float32(1)


@inline
def head(x: Array, sequence: int, number: int, position: int) -> Matrix:
    """Of (B, T, heads, size), one head's rows from a position on."""
    at = sequence * stride(x, 0) + position * stride(x, 1) + number * stride(x, 2)
    return data(x) + at, stride(x, 1), stride(x, 3)


@function
def visible(bias: Matrix, rows: int, keys: int) -> tuple[int, int]:
    """The stretch of keys outside which these rows of a bias hide everything."""
    start, stop = keys - 1, 1
    for i in range(rows):
        row, low, high = bias[0] + i * bias[1], 0, keys
        while low < start and row[low] == -math.inf:
            low += 1
        while high > stop and row[high - 1] == -math.inf:
            high -= 1
        start, stop = low, high
    return min(start, stop - 1), stop


@function
def within(ids: Pointer, query: int, count: int, start: int, stop: int) -> tuple[int, int]:
    """The part of a stretch of keys outside which none is in the documents of `count` queries."""
    lowest = highest = ids[query]
    for i in range(query, query + count):
        lowest, highest = min(lowest, ids[i]), max(highest, ids[i])
    while not lowest <= ids[start] <= highest:
        start += 1
    while not lowest <= ids[stop - 1] <= highest:
        stop -= 1
    return start, stop


@function
def hide(
    ids: int, query: int, count: int, start: int, stop: int, behind: int, ahead: int,
    shifts: Pointer,
) -> None:  # fmt: skip
    """For each key, a vector of `count` queries' biases. `ids` is the documents' address, or 0."""
    own = load(floats_at(ids) + query, count) if ids else spread(0.0)
    for j in range(start, stop):
        x = where(own == floats_at(ids)[j], 0.0, -math.inf) if ids else spread(0.0)
        x = first(j - query - ahead + 1, -math.inf, first(j - query + behind, x, -math.inf))
        store(shifts + (j - start) * LANES, first(count, x, 0.0), LANES)


@inline
def masked(p: Matrix, key: int, bias: Pointer, biased: int, query: int) -> Vector:
    """One key's scores, with the mask applied. Softmax does this twice rather than keep the result,
    because LLVM would write it with a masked store, which is slow on AMD's processors."""
    x = load(p[0] + key * p[1], LANES)
    if biased:
        return x + load(bias + key * LANES, LANES)
    return first(key - query, -math.inf, x) if key > query else x


@inline
def softmax(p: Matrix, keys: int, bias: Pointer, biased: int, query: int) -> None:
    """Down the columns of `LANES` queries, in place. `query` is the position of the first."""
    tops, sums = spread(-math.inf), spread(0.0)
    for j in range(keys):
        x = masked(p, j, bias, biased, query)
        tops = where(x > tops, x, tops)
    for j in range(keys):
        x = exp(masked(p, j, bias, biased, query) - tops)
        sums += x
        store(p[0] + j * p[1], x, LANES)
    for j in range(keys):
        store(p[0] + j * p[1], load(p[0] + j * p[1], LANES) * (1.0 / sums), LANES)


@function
def attention(
    task: int, scratch: Pointer, q: Array, k: Array, v: Array, bias: Array, documents: Array,
    row_keys: Array, y: Array, dq: Array, dk: Array, dv: Array, scale: float, block: int,
    behind: int, ahead: int, threshold: int, keep_scale: float,
) -> None:  # fmt: skip
    """A task is one head of keys and values, with the queries that share it.

    Without `dq` it writes y. With it, y is the result's gradient, and the weights are made again.
    `bias` is (B, T, heads, S). Without one, a query sees the keys of its own document that are
    less than `behind` before it and less than `ahead` after. `row_keys` are dropout's.
    """
    length, heads, width, keys = size(q, 1), size(q, 2), size(q, 3), size(k, 1)
    b, kv, sharing = task // size(k, 2), task % size(k, 2), heads // size(k, 2)
    value_width = size(v, 3)
    zero = task * 0  # given a literal, numba would compile the callee anew
    p = scratch + PACKED, block, zero + 1  # the scores, and then the weights
    ds, shifts = part(p, keys, zero), p[0] + 2 * keys * block  # their gradient; a part of the bias
    ids = address_of(data(documents) + b * stride(documents, 0)) if documents else zero
    biased = bias | ids | (behind < keys) | (ahead > 1)  # or else it is plainly causal

    for j in range(keys if dq else 0):  # every block of queries adds to dk and dv
        for c in range(0, width, LANES):
            store(head(dk, b, kv, j)[0] + c, 0.0, width - c)
        for c in range(0, value_width, LANES):
            store(head(dv, b, kv, j)[0] + c, 0.0, value_width - c)

    for h in range(kv * sharing, kv * sharing + sharing):
        for number in range((length + block - 1) // block):
            # The block is m queries from `at`. It may see the n keys from `start` to `stop`.
            at, m = number * block, min(block, length - number * block)
            start, stop = max(zero, at - behind + 1), min(keys, at + m - 1 + ahead)
            if bias:
                start, stop = visible(head(bias, b, h, at), m, keys)
            elif ids:
                start, stop = within(floats_at(ids), at, m, start, stop)
            n, qs, ys = stop - start, head(q, b, h, at), head(y, b, h, at)
            ks, vs = head(k, b, kv, start), head(v, b, kv, start)

            # The scores (n, m), and in backward the gradient of the weights.
            matmul(ks, transposed(qs), p, n, m, width, scale, ZERO, zero, scratch)
            if dq:
                matmul(vs, transposed(ys), ds, n, m, value_width, ONE, ZERO, zero, scratch)

            for i in range(0, m, LANES):
                # Zero the unused lanes, since stale subnormal numbers in them would be slow.
                for j in range(n if m - i < LANES else 0):
                    store(p[0] + (j * block + i), load(p[0] + (j * block + i), m - i), LANES)
                if bias:
                    rows = part(head(bias, b, h, at + i), zero, start)
                    pack(transposed(rows), n, min(LANES, m - i), shifts)
                elif biased:
                    hide(ids, at + i, min(LANES, m - i), start, stop, behind, ahead, shifts)
                softmax(part(p, zero, i), n, shifts, biased, at + i)

                # Dropout, and softmax's backward: weights * (slopes - their weighted mean).
                row, mean = (b * heads + h) * length + at + i, spread(0.0)
                seeds = load(data(row_keys) + row, m - i) if row_keys else mean
                for j in range(n if dq else 0):
                    slope = load(ds[0] + (j * block + i), m - i)
                    if row_keys:
                        slope *= kept(seeds, start + j, 0, threshold) * keep_scale
                    mean = multiply_add(slope, load(p[0] + (j * block + i), LANES), mean)
                    store(ds[0] + (j * block + i), slope, LANES)
                for j in range(n if dq or row_keys else 0):
                    weights, slopes = load(p[0] + (j * block + i), LANES), ds[0] + (j * block + i)
                    if dq:
                        store(slopes, (load(slopes, LANES) - mean) * weights, LANES)
                    if row_keys:
                        weights *= kept(seeds, start + j, 0, threshold) * keep_scale
                        store(p[0] + (j * block + i), weights, LANES)

            if dq:
                dqs, dks, dvs = head(dq, b, h, at), head(dk, b, kv, start), head(dv, b, kv, start)
                matmul(transposed(ds), ks, dqs, m, width, n, scale, ZERO, zero, scratch)
                matmul(ds, qs, dks, n, width, m, scale, ONE, zero, scratch)
                matmul(p, ys, dvs, n, value_width, m, ONE, ONE, zero, scratch)
            else:
                matmul(transposed(p), vs, ys, m, value_width, n, ONE, ZERO, zero, scratch)


@inline
def copy_row(source: Matrix, target: Matrix, width: int) -> None:
    for c in range(0, width, LANES):
        store(target[0] + c, load(source[0] + c, width - c), width - c)


@function
def one_query(
    task: int, scratch: Pointer, q: Array, new_k: Array, new_v: Array, k: Array, v: Array,
    positions: Array, y: Array, scale: float, window: int,
) -> None:  # fmt: skip
    """A decode step, which reads only the slots that it sees. A task is as in `attention`."""
    b, kv, sharing = task // size(k, 2), task % size(k, 2), size(q, 2) // size(k, 2)
    at, width, zero = bits_of(data(positions)[b]), size(v, 3), task * 0
    copy_row(head(new_k, b, kv, zero), head(k, b, kv, at), size(k, 3))
    copy_row(head(new_v, b, kv, zero), head(v, b, kv, at), width)

    start = max(zero, at - window + 1)
    n, ks, vs = at + 1 - start, head(k, b, kv, start), head(v, b, kv, start)
    for h in range(kv * sharing, kv * sharing + sharing):
        scores = scratch, n, zero + 1
        dots(head(q, b, h, zero), transposed(ks), scores, zero + 1, n, size(k, 3), ONE, ZERO, zero)
        softmax_row(scratch, scratch, n, n, scale, ONE)
        for c in range(0, width, LANES):
            sums = spread(0.0)
            for j in range(n):
                sums = multiply_add(scratch[j], load(vs[0] + (j * vs[1] + c), width - c), sums)
            store(head(y, b, h, zero)[0] + c, sums, width - c)
