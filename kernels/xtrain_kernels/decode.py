"""Attention for one new token of each sequence, over the filled part of a cache.

A block serves one query head. A few neighbouring threads, a *team*, hold one key between them, laid
out as `rowwise.py` lays out a row. So each team can compute the query's formula (its norm, its
rotation) in its own registers, and the new key's and value's too, which one of them stores.

Each team then goes through its share of the slots with a running softmax, as flash attention does.
Its *summary* is its largest score, its sum of weights, and its sum of weighted values. Summaries
merge: those of a block's teams, and those of the blocks that split a long cache between them.
"""

import functools
from typing import Any, NamedTuple

from numba import cuda

from xtrain_kernels import ptx
from xtrain_kernels.compiler import Kernel, kernel
from xtrain_kernels.elementwise import Program
from xtrain_kernels.matvec import dot, results_for_row
from xtrain_kernels.registers import I64, Index, Pointer, Vector, convert, inline, join, when
from xtrain_kernels.rowwise import Layout, Share
from xtrain_kernels.softmax import LOWEST
from xtrain_kernels.vectors import (
    INFINITY,
    across_block,
    across_warp,
    block_reduction_bytes,
    exp,
    full,
    load,
    maximum,
    quotient,
    store,
    where,
    within_thread,
)

MERGE_THREADS = 64


class Source(NamedTuple):
    """The formula of a head's query, new key or new value, and the widths of its inputs."""

    program: Program
    widths: tuple[int, ...]


def _absorb(summary: Vector, scores: Vector, values: list[Vector]) -> Vector:
    top = maximum(summary[0], within_thread("max", scores))
    weights, sums = exp(scores - top), summary[1:] * exp(summary[0] - top)
    for weight, value in zip(weights, values, strict=True):
        sums = sums + join([weight, weight * value])
    return join([top, sums])


def _head(x: Any, *index: Index) -> Pointer:
    """Of a cache: a pointer, and strides for the sequence, the slot and the head."""
    return x[0] + sum(i * stride for i, stride in zip(index, x[1], strict=True))


@functools.cache
def attend(sources: tuple[Source, ...], size: int, layout: Layout, at_once: int) -> Kernel:
    """`sources` are the query alone, or also the key and the value that belong at its position.

    A team loads `at_once` slots at a time. The grid is (sequences, heads, splits). With one split,
    `out` gets the result. Otherwise `tops` and `totals` are given, and `merge` finishes the work.
    """
    teams, held, has_new = layout.rows, layout.registers(size), len(sources) > 1

    def team() -> Index:
        return convert(ptx.thread() // layout.lanes, I64)

    def score(share: Share, query: Vector, key: Vector) -> Vector:
        return across_warp("sum", dot(share, query, key), 1, layout.lanes)

    @inline
    def formulas(operands: Any, sequence: Index, head: Index, kv_head: Index) -> Vector:
        share, heads = Share(layout, 0), (head, kv_head, kv_head)
        return join(
            share.spread(results_for_row(*source, share, given, (sequence, i))[0], size)
            for source, given, i in zip(sources, operands, heads, strict=False)
        )

    @inline
    def empty_summary() -> Vector:
        return join([full(1, LOWEST), full(1 + held, 0.0)])

    @inline
    def read_slots(
        summary: Vector, new: Vector, scale: Vector, cache: Any, place: Any, end: Index
    ) -> Vector:
        share, (sequence, start, kv_head) = Share(layout, 0), place
        slots = [start + i * teams + team() for i in range(at_once)]
        inside = [where(slot < end, slot, start) for slot in slots]  # the rest may hold anything
        keys, values = (
            [share.load(_head(x, sequence, slot, kv_head), size) for slot in inside] for x in cache
        )
        scores = join(
            where(slot < end, score(share, new[:held], key) * scale, -INFINITY)
            for slot, key in zip(slots, keys, strict=True)
        )
        return _absorb(summary, scores, values)

    @inline
    def take_new(
        summary: Vector, new: Vector, scale: Vector, cache: Any, place: Any, stores: Any
    ) -> Vector:
        """No block reads the new slot, so none has to wait for the one that writes it."""
        if not has_new:
            return summary
        share, query, key, value = Share(layout, 0), *(new[i * held :][:held] for i in range(3))
        with when(stores & (team() == 0)):
            for x, values in zip(cache, (key, value), strict=True):
                share.store(_head(x, *place), size, values)
        scores = where(team() == 0, score(share, query, key) * scale, -INFINITY)
        return _absorb(summary, scores, [value])

    @inline
    def finish(summary: Vector, row: Index, out: Pointer, tops: Any, totals: Any) -> None:
        share, threads, lanes = Share(layout, 0), layout.threads, layout.lanes
        top = across_block("max", summary[0], threads, lanes)
        sums = summary[1:] * exp(summary[0] - top)
        total, y = across_block("sum", sums[0], threads, lanes), share.over_rows(sums[1:])
        with when(team() == 0):
            share.store(out + row * size, size, y * (1.0 / total) if tops is None else y)
            if tops is not None:
                share.store(tops + row, 1, top)
                share.store(totals + row, 1, total)

    tile = teams * at_once
    shared = block_reduction_bytes(layout.threads, max(layout.vector, 2), layout.lanes)

    @kernel(layout.threads, shared)
    def run(operands: Any, cache: Any, positions: Any, how: Any, results: Any) -> None:
        sequence, head, split = cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
        (slots, sharing, window, scale), (out, tops, totals) = how, results
        position, kv_head = positions[0][sequence * positions[1]], quotient(head, sharing)
        new, summary = formulas(operands, sequence, head, kv_head), empty_summary()

        # The splits take tiles in turn, so they have equal work however full the cache is.
        start = max(0, position + 1 - window) + split * tile
        end = min(slots, position if has_new else position + 1)
        while start < end:
            summary = read_slots(summary, new, scale, cache, (sequence, start, kv_head), end)
            start += cuda.gridDim.z * tile
        if split == 0 and 0 <= position < slots:
            stores = head == kv_head * sharing
            summary = take_new(summary, new, scale, cache, (sequence, position, kv_head), stores)
        row = (sequence * cuda.gridDim.y + head) * cuda.gridDim.z + split
        finish(summary, row, out, tops, totals)

    return run


@functools.cache
def merge(splits: int) -> Kernel:
    """From the splits' summaries to a head's result. The grid is (heads, groups of columns)."""

    @inline
    def merged(parts: Any, row: Index, column: Index, size: Index) -> Vector:
        (sums, tops, totals), first = parts, row * splits
        y = join(load(sums, (first + i) * size + column, 1) for i in range(splits))
        top = load(tops, first, splits)
        shrink = exp(top - within_thread("max", top))
        total = within_thread("sum", load(totals, first, splits) * shrink)
        return within_thread("sum", y * shrink) / total

    @kernel(MERGE_THREADS)
    def run(parts: Any, out: Pointer, size: int) -> None:
        row, column = cuda.blockIdx.x, cuda.blockIdx.y * MERGE_THREADS + cuda.threadIdx.x
        if column < size:
            store(out, row * size + column, merged(parts, row, column, size))

    return run
