import numpy as np
from numba import cuda


def no_guard(a, b, out):
    i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    out[i] = a[i] + b[i]


def no_block(a, b, out):
    i = cuda.threadIdx.x
    out[i] = a[i] + b[i]


def no_loop(x, factor, out):
    i = cuda.grid(1)
    if i < len(x):
        out[i] = factor * x[i]


def steps_by_a_block(x, factor, out):
    for i in range(cuda.grid(1), x.size, cuda.blockDim.x):
        out[i] = factor * x[i]


def in_piles(x, factor, out):
    share = -(-x.size // cuda.gridsize(1))
    for i in range(cuda.grid(1) * share, min((cuda.grid(1) + 1) * share, x.size)):
        out[i] = factor * x[i]


def one_thread_adds(a, b, out):
    if cuda.grid(1) == 0:
        for i in range(len(out)):
            out[i] = a[i] + b[i]


def every_thread_adds(a, b, out):
    for i in range(len(out)):
        out[i] = a[i] + b[i]


def two_threads_scale(x, factor, out):
    if cuda.grid(1) < 2:
        for i in range(cuda.grid(1), len(out), 2):
            out[i] = factor * x[i]


def calls_numpy(a, b, out):
    if cuda.grid(1) < len(out):
        out[cuda.grid(1)] = np.add(a[cuda.grid(1)], b[cuda.grid(1)])


def scales_a_slice(x, factor, out):
    i, threads = cuda.grid(1), cuda.gridsize(1)
    for at in range(i, len(x), threads):
        out[at : at + 1] = factor * x[at : at + 1]


WRONG = [
    ("add", calls_numpy, "cannot call NumPy's functions"),
    ("scale", scales_a_slice, "one number at a time"),
    ("add", one_thread_adds, "a few threads do the work of all"),
    ("add", every_thread_adds, "a few threads do the work of all"),
    ("scale", two_threads_scale, "a few threads do the work of all"),
    ("add", no_guard, "no guard"),
    ("add", no_block, "Bring in blockIdx.x"),
    ("scale", no_loop, "It needs a loop"),
    ("scale", steps_by_a_block, "elements are done twice"),
    ("scale", in_piles, "not coalesced"),
]
