import math

import numpy as np
from numba import cuda

from lessons.solutions import t14


def shrinks_only_the_total(top, total, result, scores, values):
    top, total, fresh = t14.absorb(top, total, 0, scores, values)
    return top, total, result + fresh


def forgets_the_old_top(top, total, result, scores, values):
    shrink, weights = np.exp(top - scores.max()), np.exp(scores - scores.max())
    return scores.max(), total * shrink + weights.sum(), result * shrink + weights @ values


def divides_early(*arguments):
    top, total, result = t14.absorb(*arguments)
    return top, total, result / total


def flash_with(mistake):
    def flash(q, k, v, out, notes):
        h, i = cuda.blockIdx.y, cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        if i >= q.shape[1]:
            return

        def score(j):
            dot = sum(q[h, i, d] * k[h, j, d] for d in range(t14.SIZE))
            return float(dot) / (1 if mistake == "no scale" else math.sqrt(t14.SIZE))

        keys = range({"future": q.shape[1], "not itself": i}.get(mistake, i + 1))
        top = max(map(score, keys)) if mistake == "two passes" else -math.inf
        total, result = 0.0, [0.0] * t14.SIZE
        for j, s in enumerate(map(score, keys)):
            new_top = 0 if mistake == "no top" else max(top, s)
            shrink, weight = math.exp(top - new_top), math.exp(s - new_top)
            top, total = new_top, total * shrink + weight
            shrink = 1 if mistake == "stale result" else shrink
            result = [x * shrink + weight * float(v[h, j, d]) for d, x in enumerate(result)]
        for d, x in enumerate(result):
            out[h, i, d] = x / total
        notes[h, i] = math.log(total) + (0 if mistake == "short note" else top)

    return flash


def keeps_the_scores(room):
    def flash(q, k, v, out, notes):
        h, i = cuda.blockIdx.y, cuda.grid(1)
        if i >= q.shape[1]:
            return
        scores = cuda.local.array(room, np.float32) if room else [0.0] * (i + 1)
        for j in range(i + 1):
            scores[j] = np.dot(q[h, i], k[h, j]) / 2
        top = max(scores[: i + 1])
        total = sum(math.exp(score - top) for score in scores[: i + 1])
        out[h, i] = sum(math.exp(scores[j] - top) * v[h, j] for j in range(i + 1)) / total
        notes[h, i] = top + math.log(total)

    return flash


def one_thread_a_block(q, k, v, out, notes):
    h, first = cuda.blockIdx.y, cuda.grid(1)
    for i in range(first, min(first + 4, q.shape[1]) if cuda.threadIdx.x == 0 else 0):
        top, total, result = -np.inf, 0, 0
        for j in range(i + 1):
            score = np.array([sum(q[h, i, d] * k[h, j, d] for d in range(4)) / 2])
            top, total, result = t14.absorb(top, total, result, score, np.array([list(v[h, j])]))
        out[h, i], notes[h, i] = result / total, top + math.log(total)


def in_pieces(q, k, v, out, notes):
    h, i = cuda.blockIdx.y, cuda.grid(1)
    if i >= q.shape[1]:
        return
    query, top, total, result = list(q[h, i]), -math.inf, 0.0, np.zeros(4)
    for start in range(0, i + 1, 16):
        keys = range(start, min(start + 16, i + 1))
        scores = [np.dot(query, k[h, j]) / 2 for j in keys]
        top, total, result = t14.absorb(
            top, total, result, np.array(scores), v[h, start : keys.stop]
        )
    out[h, i], notes[h, i] = result / total, top + math.log(total)


WRONG = [
    ("flash", in_pieces, "the CUDA compiler refuses it"),
    ("absorb", shrinks_only_the_total, "`result` must shrink"),
    ("absorb", forgets_the_old_top, "an earlier piece had a larger score"),
    ("absorb", divides_early, "waits until the last piece"),
    ("flash", flash_with("stale result"), "rises, `result` must shrink"),
    ("flash", flash_with("future"), "see the future"),
    ("flash", flash_with("not itself"), "attends to itself"),
    ("flash", flash_with("no scale"), "not divided by √SIZE"),
    ("flash", flash_with("short note"), "the top is missing"),
    ("flash", flash_with("two passes"), "Do both at once"),
    ("flash", flash_with("no top"), "exp overflowed"),
    ("flash", keeps_the_scores(64), "the scores are kept"),
    ("flash", keeps_the_scores(1024), "the scores are kept"),
    ("flash", keeps_the_scores(None), "the scores are kept"),
    ("flash", one_thread_a_block, "a few threads do the work of all"),
]
