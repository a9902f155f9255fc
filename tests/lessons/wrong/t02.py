from numba import cuda

from lessons.solutions import t02 as right


def forgets_the_step(strides, *rest):
    shape, _, start = right.sliced(strides, *rest)
    return shape, strides, start


def forgets_the_start(strides, start, *rest):
    return right.sliced(strides, 0, *rest)


def swapped_strides(memory, start, row_stride, column_stride, out):
    column, row = cuda.grid(2)
    if row < out.shape[0] and column < out.shape[1]:
        out[row, column] = memory[start + row * column_stride + column * row_stride]


def half_a_guard(memory, start, row_stride, column_stride, out):
    column, row = cuda.grid(2)
    if row < out.shape[0]:
        out[row, column] = memory[start + row * row_stride + column * column_stride]


def one_thread_packs(memory, start, row_stride, column_stride, out):
    if cuda.grid(2) == (0, 0):
        for row in range(out.shape[0]):
            for column in range(out.shape[1]):
                out[row, column] = memory[start + row * row_stride + column * column_stride]


def address(start, row, column, row_stride, column_stride):
    return start + row * row_stride + column * column_stride


def plain_helper(memory, start, row_stride, column_stride, out):
    column, row = cuda.grid(2)
    if row < out.shape[0] and column < out.shape[1]:
        out[row, column] = memory[address(start, row, column, row_stride, column_stride)]


WRONG = [
    ("pack", plain_helper, "must be marked `@cuda.jit(device=True)`"),
    ("row_major", lambda shape: (*shape[1:], 1), "product of all the lengths"),
    ("row_major", lambda shape: right.row_major(shape[::-1])[::-1], "column-major"),
    ("sliced", forgets_the_step, "the step was left out"),
    ("sliced", forgets_the_start, "own start was left out"),
    ("pack", swapped_strides, "transposed"),
    ("pack", half_a_guard, "both the row and the column"),
    ("pack", one_thread_packs, "more than its one element"),
]
