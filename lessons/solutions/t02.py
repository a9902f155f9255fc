import math

from numba import cuda


def row_major(shape):
    # One step along an axis passes over a whole copy of everything to its right.
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def sliced(strides, start, top, bottom, left, right, step):
    shape = bottom - top, len(range(left, right, step))
    return shape, (strides[0], strides[1] * step), start + top * strides[0] + left * strides[1]


def pack(memory, start, row_stride, column_stride, out):
    row = cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y
    column = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if row < out.shape[0] and column < out.shape[1]:
        out[row, column] = memory[start + row * row_stride + column * column_stride]
