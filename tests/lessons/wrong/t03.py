import numpy as np
from numba import cuda

from lessons.solutions import t03 as right


def b_by_rows(a, b, c):
    column, row = cuda.grid(2)
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = sum(a[row, i] * b[column, i] for i in range(a.shape[1]))


def tiled_with(mistake):
    def tiled(a, b, c):
        a_tile = cuda.shared.array((4, 4), np.float32)
        b_tile = cuda.shared.array((4, 4), np.float32)
        (m, k), n, (column, row) = a.shape, b.shape[1], cuda.grid(2)
        y, x, total = cuda.threadIdx.y, cuda.threadIdx.x, 0
        if mistake == "grid is turned":
            row, column = cuda.blockIdx.x * 4 + y, cuda.blockIdx.y * 4 + x
        if mistake == "leaves" and (row >= m or column >= n):
            return
        for start in range(0, k // 4 * 4 if mistake == "whole tiles" else k, 4):
            if mistake == "early barrier":
                cuda.syncthreads()
            if mistake not in ("stale", "only b is zeroed"):
                a_tile[y, x] = 0
            if mistake not in ("stale", "only a is zeroed"):
                b_tile[y, x] = 0
            if mistake == "no guard" or (row < m and start + x < k):
                a_tile[y, x] = a[row, start + x]
            if start + y < k and column < n:
                b_tile[y, x] = b[start + y, column]
            if mistake not in ("early barrier", "late barrier"):
                cuda.syncthreads()
            total += sum(a_tile[y, i] * b_tile[i, x] for i in range(4))
            if mistake != "one barrier":
                cuda.syncthreads()
        if row < m and column < n:
            c[row, column] = total

    return tiled


def whole_rows(a, b, c):
    column, row = cuda.grid(2)
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = np.dot(a[row], b[:, column])


def barriers_for_show(a, b, c):
    (column, row), total = cuda.grid(2), 0
    inside = row < c.shape[0] and column < c.shape[1]
    for start in range(0, a.shape[1], 4):
        if inside:
            total += (a[row, start : start + 4] * b[start : start + 4, column]).sum()
        cuda.syncthreads()
        cuda.syncthreads()
    if inside:
        c[row, column] = total


def one_thread(a, b, c):
    if cuda.grid(2) == (0, 0):
        for row, column in np.ndindex(c.shape):
            c[row, column] = sum(a[row, i] * b[i, column] for i in range(a.shape[1]))


def one_thread_reads_once(a, b, c):
    if cuda.grid(2) == (0, 0):
        c[:, :] = np.array(a) @ np.array(b)


def row_times_column(a, b, c):
    column, row = cuda.grid(2)
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = a[row, :] @ b[:, column]


WRONG = [
    ("naive", row_times_column, "one number at a time"),
    ("naive", whole_rows, "cannot call NumPy's functions"),
    ("tiled", tiled_with("only a generator"), "a generator"),
    ("tiled", tiled_with("only a is zeroed"), "zeros in both tiles"),
    ("tiled", tiled_with("only b is zeroed"), "zeros in both tiles"),
    ("tiled", tiled_with("grid is turned"), "nobody stored"),
    ("naive", one_thread, "a few threads do the work of all"),
    ("tiled", one_thread_reads_once, "a few threads do the work of all"),
    ("tiled", whole_rows, "the sum reads global memory"),
    ("tiled", barriers_for_show, "the sum reads global memory"),
    ("tiled", tiled_with("early barrier"), "after the writing and before the reading"),
    ("tiled", tiled_with("late barrier"), "after the writing and before the reading"),
    ("naive", b_by_rows, "b is read transposed"),
    ("tiled", right.naive, "the sum reads global memory"),
    ("tiled", tiled_with("one barrier"), "a missing cuda.syncthreads() after the reading"),
    ("tiled", tiled_with("whole tiles"), "a missed edge tile"),
    ("tiled", tiled_with("no guard"), "a missed edge"),
    ("tiled", tiled_with("stale"), "Store zeros there"),
    ("tiled", tiled_with("leaves"), "Every thread of the block must reach it"),
]
