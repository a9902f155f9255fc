import math

import numpy as np
from numba import cuda

from lessons.simulator.notation import across_warp, exp, full, load, maximum, store
from lessons.solutions.t17 import ALL, EPSILON, block_sum, warp_max, warp_sum
from tests.lessons.right.t17 import norm_of_one_vec


def tree_with(mistake):
    def tree_sum(x, out):
        shared, t = cuda.shared.array(128, np.float32), cuda.threadIdx.x
        shared[t] = sum(x[cuda.blockIdx.x, t::128])
        cuda.syncthreads()
        for half in () if mistake == "chain" else (64, 32, 16, 8, 4, 2, 1):
            if t < half:
                shared[t] += shared[t + half]
            if mistake == "barrier in the if" and t < half:
                cuda.syncthreads()
        if t == 0:
            out[cuda.blockIdx.x] = sum(shared) if mistake == "chain" else shared[0]

    return tree_sum


def only_down(value):
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_down_sync(ALL, value, distance)
    return value


def through_shared(value):
    shared = cuda.shared.array(128, np.float32)
    shared[cuda.threadIdx.x] = value
    cuda.syncthreads()
    total = sum(shared[: cuda.blockDim.x])
    cuda.syncthreads()
    return total


def one_barrier(value):
    slots = cuda.shared.array(4, np.float32)
    slots[cuda.threadIdx.x // 32] = warp_sum(value)
    cuda.syncthreads()
    return sum(slots)


def softmax_with(mistake):
    def softmax(x, out):
        row, lane = divmod(cuda.grid(1), 32)
        if row >= len(x) or (mistake == "lanes leave" and lane >= x.shape[1]):
            return
        if mistake == "each alone":
            top = x[row].max()
            total = np.exp(x[row] - top).sum()
        else:
            mine = list(x[row, lane::32])
            top = warp_max(max(mine, default=-math.inf))
            if mistake.startswith("top"):
                top = max(top, float(mistake[4:]))
            if mistake == "mean":
                top = warp_sum(sum(mine)) / x.shape[1]
            total = warp_sum(sum(math.exp(score - top) for score in mine))
        out[row, lane::32] = np.exp(x[row, lane::32] - top) / total

    return softmax


def norm_with(mistake):
    def layer_norm(x, weight, bias, out):
        row, t, width = cuda.blockIdx.x, cuda.threadIdx.x, x.shape[1]
        mine = x[row, t::128] if mistake == "reads again" else np.array(x[row, t::128])
        mean = block_sum(mine.sum()) / width
        if mistake == "short cut":
            variance = block_sum((mine**2).sum()) / width - mean**2
        else:
            variance = block_sum(((mine - mean) ** 2).sum()) / width
        deviation = math.sqrt(variance + (0 if mistake == "no epsilon" else EPSILON))
        out[row, t::128] = (mine - mean) / deviation * weight[t::128] + bias[t::128]

    return layer_norm


def one_at_a_time(x, out, rows, length):
    row, lane = divmod(cuda.grid(1), 32)
    if row < rows:
        mine, top = range(row * length + lane, (row + 1) * length, 32), full(1, -3e38)
        for at in mine:
            top = maximum(top, load(x, at, 1))
        top = across_warp("max", top)
        total = across_warp("sum", sum((exp(load(x, at, 1) - top) for at in mine), full(1, 0.0)))
        for at in mine:
            store(out, at, exp(load(x, at, 1) - top) / total)


def reads_twice(x, *rest):
    norm_of_one_vec(x, *rest)
    load(x, 8 * cuda.grid(1) % len(x), 8)


def tree_of_computed_size(x, out):
    half = 64
    shared, t = cuda.shared.array(2 * half, np.float32), cuda.threadIdx.x
    shared[t] = sum(x[cuda.blockIdx.x, t::128])
    while half:
        cuda.syncthreads()
        if t < half:
            shared[t] += shared[t + half]
        half //= 2
    if t == 0:
        out[cuda.blockIdx.x] = shared[0]


WRONG = [
    ("tree_sum", tree_of_computed_size, "with no arithmetic"),
    ("warp_sum", lambda value: None, "returns nothing"),
    ("softmax", softmax_with("top 0"), "start looking from -math.inf"),
    ("softmax", softmax_with("top -1e9"), "start looking from -math.inf"),
    ("softmax", softmax_with("only lists"), "the CUDA compiler refuses it"),
    ("layer_norm", norm_with("only rows"), "the CUDA compiler refuses it"),
    ("tree_sum", tree_with("chain"), "one thread does what all should share"),
    ("tree_sum", tree_with("no barrier"), "a barrier in each turn"),
    ("tree_sum", tree_with("barrier in the if"), "inside an `if`"),
    ("warp_sum", only_down, "only the first thread has the sum"),
    ("warp_sum", through_shared, "where shuffles would do"),
    ("warp_sum", lambda x: sum(cuda.shfl_sync(ALL, x, i) for i in range(32)), "one by one"),
    ("block_sum", warp_sum, "each warp has only its own sum"),
    ("block_sum", one_barrier, "A quick thread overwrites"),
    ("block_sum", through_shared, "sum within each warp first"),
    ("softmax", softmax_with("mean"), "subtract the largest"),
    ("softmax", softmax_with("lanes leave"), "Every lane of the warp must reach it"),
    ("softmax", softmax_with("each alone"), "a lane walks the whole row"),
    ("layer_norm", norm_with("short cut"), "near 2000"),
    ("layer_norm", norm_with("no epsilon"), "EPSILON was left out"),
    ("layer_norm", norm_with("reads again"), "read more than once"),
    ("vector_softmax", one_at_a_time, "four neighbours at once"),
    ("vector_softmax", lambda x, *_: load(x, cuda.laneid, 4), "a multiple of 4"),
    ("vector_norm", reads_twice, "more than once"),
]
