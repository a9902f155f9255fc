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


WRONG = [
    ("add", no_guard, "no guard"),
    ("add", no_block, "Bring in blockIdx.x"),
    ("scale", no_loop, "It needs a loop"),
    ("scale", steps_by_a_block, "element 4 was done by 2 threads"),
    ("scale", in_piles, "not coalesced"),
]
