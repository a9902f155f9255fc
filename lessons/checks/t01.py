import threading
from collections import defaultdict

import numpy as np

from lessons.judge import compare, require, simulate, unwritten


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


class _Watched:
    """An array that notes which elements each simulated thread reads, in order."""

    def __init__(self, values):
        self.values, self.shape, self.size = values, values.shape, values.size
        self.reads = defaultdict(list)

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        thread = threading.current_thread()
        mine = self.reads[thread.blockIdx.x, thread.threadIdx.x]
        mine += [] if i in mine else [int(i)]
        return self.values[i]


def check_scale(scale):
    for n, blocks, threads in [(24, 2, 4), (23, 3, 2), (3, 2, 4)]:
        x, out = _Watched(np.arange(1, n + 1, dtype=np.float32)), unwritten(n)
        given = f"x = 1, 2, ..., {n} and factor = 3, in {blocks} blocks of {threads} threads"
        simulate(scale, blocks, threads, x, 3.0, out, given=given)
        causes = {
            "each thread took one element and stopped, and there are more elements than threads. "
            "It needs a loop": _only_first(blocks * threads, 3 * x.values),
            "no thread wrote the elements that are nan. Look at where the loop starts, stops and "
            "steps": lambda out: np.isnan(out).any(),
        }
        compare(out, 3 * x.values, given, causes, "out[i] is factor * x[i]", what="out")
        counts = np.bincount([i for reads in x.reads.values() for i in reads])
        require(
            counts.max() == 1,
            f"With {given}, element {counts.argmax()} was done by {counts.max()} threads.\n"
            "Likely cause: the loop's step is not the number of threads in the whole grid.",
        )
        first, second = x.reads[0, 0], x.reads[0, 1]
        require(
            second and all(j == i + 1 for i, j in zip(first, second, strict=False)),
            f"With {given}, the values are right, but thread 0 read {first} while thread 1 read "
            f"{second}.\nLikely cause: each thread has a stretch of its own, so the reads are not "
            "coalesced. Start at the thread's number, and step by the number of threads.",
        )
