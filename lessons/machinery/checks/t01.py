import numpy as np

from lessons.judge import compare, compare_counts, simulate, unwritten
from lessons.solutions import t01 as best

_ALONE = "a few threads do the work of all. A thread's own number says which elements are its"


def _only_first(count, values):
    return np.where(np.arange(len(values)) < count, values, np.nan)


def check_add(add):
    for n, blocks, threads in [(4, 1, 4), (8, 2, 4), (10, 3, 4), (7, 3, 3)]:
        a, out = np.arange(1, n + 1, dtype=np.float32), unwritten(n)
        given = f"a = 1, 2, ..., {n} and b = 10 * a, in {blocks} block(s) of {threads} threads"
        cause = "" if n % threads else "the index is too large: count the threads before this one"
        simulate(add, blocks, threads, a, 10 * a, out, given=given, cause=cause)
        causes = {
            "nothing was written: a kernel stores its result in `out`": unwritten(n),
            "every block took the same elements, because threadIdx.x starts again at 0 in each "
            "block. Bring in blockIdx.x": _only_first(threads, 11 * a),
            "no thread wrote the elements that are nan. Before a thread come blockIdx.x whole "
            "blocks, each of blockDim.x threads": lambda out: np.isnan(out).any(),
        }
        compare(out, 11 * a, given, causes, "thread i stores a[i] + b[i]", what="out")

    a, given = np.arange(64, dtype=np.float32), "64 elements, in 2 blocks of 32 threads"
    yours, least = (simulate(f, 2, 32, a, a, unwritten(64), given=given) for f in (add, best.add))
    compare_counts(yours, least, given, work=(2, _ALONE))


def _scale(scale, n, blocks, threads):
    x, out = np.arange(1, n + 1, dtype=np.float32), unwritten(n)
    given = f"x = 1, 2, ..., {n} and factor = 3, in {blocks} blocks of {threads} threads"
    counts = simulate(scale, blocks, threads, x, 3.0, out, given=given)
    causes = {
        "each thread took one element and stopped, and there are more elements than threads. "
        "It needs a loop": _only_first(blocks * threads, 3 * x),
        "no thread wrote the elements that are nan. Look at where the loop starts, stops and "
        "steps": lambda out: np.isnan(out).any(),
    }
    compare(out, 3 * x, given, causes, "out[i] is factor * x[i]", what="out")
    return counts, given


def check_scale(scale):
    for sizes in [(24, 2, 4), (23, 3, 2), (3, 2, 4)]:
        _scale(scale, *sizes)
    (yours, given), (least, _) = (_scale(f, 512, 2, 32) for f in (scale, best.scale))
    twice = "elements are done twice: the loop's step is not the number of threads in the grid"
    piles = (
        "each thread has a stretch of its own, so the reads are not coalesced. Start at the "
        "thread's number, and step by the number of threads"
    )
    limits = dict(stores=(1, twice), work=(1.5, _ALONE), transactions=(1.5, piles))
    return compare_counts(yours, least, given, **limits)
