import numpy as np
from numba import cuda

from lessons.judge import compare, compare_counts, simulate, unwritten
from lessons.solutions import t17 as best
from lessons.solutions.t17 import EPSILON, THREADS, WARPS, WIDTH
from xtrain.backend.types import ceil_div

_ALONE = "one thread does what all should share"
_SCATTERED = "the reads are not coalesced. Neighbouring threads should take neighbouring columns"
_NARROW = "each lane should load and store four neighbours at once, and only its own"
_ROW = "a loop runs past the end of the row, or a warp has no row and was not sent away"


def _random(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def _tree_sum(tree_sum, rows, width):
    x, out, given = _random(rows, width), unwritten(rows), f"x of shape {(rows, width)}"
    counts = simulate(tree_sum, rows, THREADS, x, out, given=given)
    causes = {
        "nothing was stored, or a thread with no element left its slot of shared memory unwritten. "
        "It should store 0": unwritten(rows),
        "each thread took one element, and the row is longer than the block": x[:, :THREADS].sum(1),
        "the tree stops a round early": x[:, ::2].sum(1),
    }
    hint = "in each round, thread t adds slot t + half to its own, if t < half"
    compare(out, x.sum(1, float), given, causes, hint, "out", 1e-4)
    return counts, given


def check_tree_sum(tree_sum):
    _tree_sum(tree_sum, 2, 300), _tree_sum(tree_sum, 1, 5)
    (counts, given), (least, _) = (_tree_sum(f, 1, 512) for f in (tree_sum, best.tree_sum))
    chain = "the sums are added one after another, where a tree takes seven rounds"
    limits = dict(work=(2.5, _ALONE), transactions=(1.25, _SCATTERED), barriers=(2, chain))
    return compare_counts(counts, least, given, **limits)


def _reduce(helper, threads, calls):
    """Each thread calls the helper on its own number of x[0], then of x[1], and so on."""

    def caller(x, out):
        for call in range(calls):
            out[call, cuda.threadIdx.x] = helper(x[call, cuda.threadIdx.x])

    x, out = _random(calls, threads), unwritten(calls, threads)
    given = f"{threads} threads that call it" + " twice in a row" * (calls - 1)
    counts = simulate(caller, 1, threads, x, out, given=given)
    expected = np.broadcast_to(x.sum(1, float, keepdims=True), x.shape)
    causes = {
        "the function returns nothing, or reads a slot that nobody wrote": unwritten(*x.shape),
        "only the first thread has the sum, and every thread should": lambda out: np.allclose(
            out[:, 0], expected[:, 0], atol=1e-4
        ),
    }
    for span, cause in [(16, "a distance is missing"), (32, "each warp has only its own sum")]:
        causes[cause] = x.reshape(calls, -1, span).sum(2).repeat(span, 1)
    compare(out, expected, given, causes, "every number must be added once", "the sum", 1e-4)
    return counts, given


def check_warp_sum(warp_sum):
    (counts, given), (least, _) = (_reduce(f, 32, 1) for f in (warp_sum, best.warp_sum))
    return compare_counts(
        counts,
        least,
        given,
        shared_bytes=(1, "the lanes talk through shared memory, where shuffles would do"),
        shuffles=(1.25, "the lanes are visited one by one. Double the distance in each round"),
    )


def check_block_sum(block_sum):
    (counts, given), (least, _) = (_reduce(f, THREADS, 2) for f in (block_sum, best.block_sum))
    first = "sum within each warp first, so that only one number for each warp is shared"
    return compare_counts(counts, least, given, barriers=(1.5, first), work=(2, first))


def _softmax_of(x):
    weights = np.exp(x.astype(float) - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _softmax(softmax, x, flat, given="", hint="top and total must be those of the whole row"):
    out, given = unwritten(*x.shape), given or f"x of shape {x.shape}"
    arguments = (x.ravel(), out.ravel(), *x.shape) if flat else (x, out)
    grid = ceil_div(len(x), WARPS)
    counts = simulate(softmax, grid, THREADS, *arguments, given=given, cause=_ROW, hint=hint)
    compare(out, _softmax_of(x), given, hint=hint, what="out")
    return counts, given


def _check_softmax(softmax, solution, flat, **limits):
    _softmax(softmax, _random(5, 140), flat), _softmax(softmax, _random(1, 4), flat)
    # One far above the rest, where no lane starts; and a row that is all far below zero.
    x = _random(2, 140) - 1000
    x[0, 133] = 1000
    hint = "subtract the largest of the whole row before exp, and start looking from -math.inf"
    _softmax(softmax, x, flat, "scores near -1000, and one of 1000", hint)
    _softmax(softmax, np.full((1, 8), -1e12, np.float32), flat, "scores that are all -1e12", hint)
    (counts, given), (least, _) = (_softmax(f, _random(2, 256), flat) for f in (softmax, solution))
    return compare_counts(counts, least, given, **limits, transactions=(1.5, _SCATTERED))


def check_softmax(softmax):
    alone = "a lane walks the whole row. Each should take every 32nd column, and then shuffle"
    return _check_softmax(softmax, best.softmax, False, work=(1.5, alone))


def _layer_norm(layer_norm, x, given="", flat=False):
    (weight, bias), out = _random(3, x.shape[1])[1:], unwritten(*x.shape)
    given = given or f"x of shape {x.shape}"
    grid, arguments = len(x), (x, weight, bias, out)
    if flat:
        grid, arguments = ceil_div(len(x), WARPS), (*map(np.ravel, arguments), len(x))
    hint = "find the mean first, and then add up the squares of x - mean. Divide both by the width"
    counts = simulate(layer_norm, grid, THREADS, *arguments, given=given, hint=hint)
    centred, variance = x - x.mean(1, float, keepdims=True), x.var(1, float, keepdims=True)

    def scaled(variance):
        return centred / np.sqrt(variance + EPSILON) * weight + bias

    spare = best.EACH * THREADS / x.shape[1] - 1
    causes = {
        "the weight and the bias were left out": centred / np.sqrt(variance + EPSILON),
        "EPSILON was left out, or is outside the root": scaled(variance - EPSILON + 1e-30),
        "the places past the end of the row were counted in the variance": scaled(
            variance + spare * x.mean(1, keepdims=True) ** 2
        ),
    }
    compare(out, scaled(variance), given, causes, hint, "out", 2e-3)
    return counts, given


def check_layer_norm(layer_norm):
    _layer_norm(layer_norm, _random(2, 150) + 1)
    _layer_norm(layer_norm, _random(1, 6) / 300, "a row of very small numbers")
    _layer_norm(layer_norm, _random(1, 150) + 2000, "a row of numbers near 2000")
    x = _random(1, best.EACH * THREADS)
    (counts, given), (least, _) = (_layer_norm(f, x) for f in (layer_norm, best.layer_norm))
    again = "x is read more than once. Keep this thread's elements in a cuda.local.array"
    limits = dict(work=(3, _ALONE), loads=(1.1, again), transactions=(1.25, _SCATTERED))
    return compare_counts(counts, least, given, **limits)


def check_vector_softmax(vector_softmax):
    return _check_softmax(vector_softmax, best.vector_softmax, True, requests=(1.5, _NARROW))


def check_vector_norm(vector_norm):
    x = _random(5, WIDTH) + 1
    (counts, given), (least, _) = (
        _layer_norm(f, x, flat=True) for f in (vector_norm, best.vector_norm)
    )
    _layer_norm(vector_norm, x[:1] / 300, "a row of very small numbers", flat=True)
    _layer_norm(vector_norm, x[:1] + 2000, "a row of numbers near 2000", flat=True)
    again = "x is read more than once. Keep this lane's eight numbers in two Vecs"
    limits = dict(loads=(1.1, again), requests=(1.25, _NARROW), transactions=(1.25, _SCATTERED))
    return compare_counts(counts, least, given, **limits)
