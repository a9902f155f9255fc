import math

import numpy as np
from numba import cuda

from lessons.simulator.notation import (
    across_warp,
    exp,
    full,
    inline,
    join,
    kernel,
    load,
    maximum,
    sqrt,
    store,
    within_thread,
)
from lessons.solutions.t17 import ALL, EPSILON, block_sum, warp_max, warp_sum


def tree_of_neighbours(x, out):
    shared, t = cuda.shared.array(128, np.float32), cuda.threadIdx.x
    shared[t] = sum(x[cuda.blockIdx.x, t::128])
    for gap in (1, 2, 4, 8, 16, 32, 64):
        cuda.syncthreads()
        if t % (2 * gap) == 0:
            shared[t] += shared[t + gap]
    if t == 0:
        out[cuda.blockIdx.x] = shared[0]


@cuda.jit(device=True)
def down_and_broadcast(value):
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_down_sync(ALL, value, distance)
    return cuda.shfl_sync(ALL, value, 0)


@cuda.jit(device=True)
def shuffles_twice(value):
    slots, total = cuda.shared.array(4, np.float32), warp_sum(value)
    cuda.syncthreads()
    slots[cuda.threadIdx.x // 32] = total  # by all 32 lanes, which agree
    cuda.syncthreads()
    return warp_sum(slots[cuda.laneid] if cuda.laneid < 4 else 0)


def online_softmax(x, out):
    row, lane = divmod(cuda.grid(1), 32)
    if row < len(x):
        top, total = -3e38, 0.0
        for score in x[row, lane::32]:
            new_top = max(top, score)
            top, total = new_top, total * math.exp(top - new_top) + math.exp(score - new_top)
        row_top = warp_max(top)
        total = warp_sum(total * math.exp(top - row_top))
        for column in range(lane, x.shape[1], 32):
            out[row, column] = math.exp(x[row, column] - row_top) / total


def norm_from_shared_memory(x, weight, bias, out):
    kept, row, width = cuda.shared.array(512, np.float32), cuda.blockIdx.x, x.shape[1]
    mine = range(cuda.threadIdx.x, width, 128)
    for i in mine:
        kept[i] = x[row, i]
    mean, squares = block_sum(sum(kept[cuda.threadIdx.x : width : 128])) / width, 0.0
    for i in mine:
        squares += (kept[i] - mean) ** 2
    scale = (block_sum(squares) / width + EPSILON) ** -0.5
    for i in mine:
        out[row, i] = (kept[i] - mean) * scale * weight[i] + bias[i]


@kernel(threads=128)
def stores_the_exponentials(x, out, rows, length):
    row, lane = divmod(cuda.grid(1), 32)
    if row < rows:
        mine = range(row * length + 4 * lane, (row + 1) * length, 128)
        tops, totals = full(4, -3e38), full(4, 0.0)
        for at in mine:
            tops = maximum(tops, load(x, at, 4))
        top = across_warp("max", within_thread("max", tops))
        for at in mine:
            weights = exp(load(x, at, 4) - top)
            store(out, at, weights)
            totals += weights
        share = 1.0 / within_thread("sum", across_warp("sum", totals))
        for at in mine:
            store(out, at, load(out, at, 4) * share)


@inline
def mine(array, at):
    return join(load(array, at + half, 4) for half in (0, 128))


@inline
def mean(values):
    return within_thread("sum", across_warp("sum", values)) / 256


@inline
def store_halves(array, at, values):
    store(array, at, values[:4])
    store(array, at + 128, values[4:])


@kernel(threads=128)
def norm_of_one_vec(x, weight, bias, out, rows):
    row, lane = divmod(cuda.grid(1), 32)
    if row < rows:
        values = mine(x, row * 256 + 4 * lane)
        values = values - mean(values)
        values = values / sqrt(mean(values * values) + EPSILON)
        result = values * mine(weight, 4 * lane) + mine(bias, 4 * lane)
        store_halves(out, row * 256 + 4 * lane, result)


RIGHT = [
    ("tree_sum", tree_of_neighbours),
    ("warp_sum", down_and_broadcast),
    ("block_sum", shuffles_twice),
    ("softmax", online_softmax),
    ("layer_norm", norm_from_shared_memory),
    ("vector_softmax", stores_the_exponentials),
    ("vector_norm", norm_of_one_vec),
]
