import math

import numpy as np
from numba import cuda

SIZE = 4


def absorb(top, total, result, scores, values):
    new_top = max(top, scores.max())
    shrink, weights = np.exp(top - new_top), np.exp(scores - new_top)
    return new_top, total * shrink + weights.sum(), result * shrink + weights @ values


def flash(q, k, v, out, notes):
    h, i = cuda.blockIdx.y, cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if i >= q.shape[1]:
        return
    top, total = np.float32(-math.inf), np.float32(0)
    result = cuda.local.array(SIZE, np.float32)
    for d in range(SIZE):
        result[d] = 0

    for j in range(i + 1):
        score = np.float32(0)  # a plain 0.0 would make a GPU do all of this in float64
        for d in range(SIZE):
            score += q[h, i, d] * k[h, j, d]
        score /= np.float32(math.sqrt(SIZE))
        new_top = max(top, score)
        shrink, weight = math.exp(top - new_top), math.exp(score - new_top)
        top, total = new_top, total * shrink + weight
        for d in range(SIZE):
            result[d] = result[d] * shrink + weight * v[h, j, d]

    for d in range(SIZE):
        out[h, i, d] = result[d] / total
    notes[h, i] = top + math.log(total)
