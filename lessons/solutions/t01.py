from numba import cuda


def add(a, b, out):
    i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if i < out.shape[0]:
        out[i] = a[i] + b[i]


def scale(x, factor, out):
    first = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    threads = cuda.gridDim.x * cuda.blockDim.x
    for i in range(first, out.shape[0], threads):  # the range's end is the guard
        out[i] = factor * x[i]
