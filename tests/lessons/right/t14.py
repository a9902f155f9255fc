import math

import numpy as np
from numba import cuda


def one_at_a_time(top, total, result, scores, values):
    for score, value in zip(scores, values, strict=True):
        if score > top:
            top, total, result = score, total * np.exp(top - score), result * np.exp(top - score)
        total, result = total + np.exp(score - top), result + np.exp(score - top) * value
    return top, total, result


def keeps_only_the_note(q, k, v, out, notes):
    """The output is at all times the attention to the keys so far."""
    h, i, note = cuda.blockIdx.y, cuda.grid(1), -math.inf
    if i >= q.shape[1]:
        return
    out[h, i] = 0
    for j in range(i + 1):
        score = 0.0
        for d in range(4):
            score += np.float64(q[h, i, d]) * k[h, j, d] / 2
        note = max(note, score) + math.log1p(math.exp(-abs(note - score)))
        for d in range(4):
            out[h, i, d] += math.exp(score - note) * (v[h, j, d] - out[h, i, d])
    notes[h, i] = note


RIGHT = [("absorb", one_at_a_time), ("flash", keeps_only_the_note)]
