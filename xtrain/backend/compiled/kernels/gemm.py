"""The top rung of the CPU's GEMM ladder. The benchmark `cpu_ladder` climbs to it.

A matrix is (pointer, stride of its rows, stride of its columns). A result's columns are
adjacent.
"""

from numba import float32

from xtrain.backend.compiled.kernels.vectors import (
    Array, Pointer, Vector, address_of, data, floats_at, function, inline, load, multiply_add,
    prefetch, rank, size, spread, store, stride, total, transpose_8x8,
)  # fmt: skip
from xtrain.backend.compiled.native import LANES
from xtrain.backend.compiled.matmuls import DEPTH, PANELS, ROWS, WIDTH

Matrix = tuple[Pointer, int, int]
STRIP = LANES // ROWS * ROWS  # rows of a transposed a that share a panel
AHEAD = 12  # rows that are asked for before they are packed


@inline
def part(x: Matrix, row: int, column: int) -> Matrix:
    return x[0] + (row * x[1] + column * x[2]), x[1], x[2]


@inline
def transposed(x: Matrix) -> Matrix:
    return x[0], x[2], x[1]


@function
def pack(x: Matrix, rows: int, columns: int, panel: Pointer) -> None:
    """Copy up to a vector's worth of columns to where they are read in one sweep."""
    source, down, across = x
    whole = rows // 8 * 8 if down == 1 and columns == LANES else 0
    for j in range(0, LANES, 8):
        for i in range(0, whole, 8):
            transpose_8x8(source + (j * across + i), across, panel + (i * LANES + j), LANES)
    for i in range(whole, rows):
        store(panel + i * LANES, spread(0.0), LANES)
        for j in range(columns):
            panel[i * LANES + j] = source[i * down + j * across]


@function
def pack_panels(x: Matrix, rows: int, columns: int, step: int, panels: Pointer) -> None:
    """A panel for every `step` columns. Where x lies by rows it is read by rows, in whole lines."""
    count = (columns + step - 1) // step
    if x[2] != 1:
        for j in range(count):
            width = min(step, columns - j * step)
            pack(part(x, 0, j * step), rows, width, panel_at(panels, j, rows))
        return
    for i in range(rows):
        for j in range(count):
            at = x[0] + (i * x[1] + j * step)
            prefetch(at + AHEAD * x[1])
            store(panel_at(panels, j, rows) + i * LANES, load(at, columns - j * step), LANES)


@inline
def panel_at(panels: Pointer, number: int, rows: int) -> Pointer:
    """With a row to spare, or all would compete for the same few places in the cache."""
    return panels + number * (rows + 1) * LANES


@inline
def finish(at: Pointer, x: Vector, count: int, alpha: float, beta: float, shift: Vector) -> None:
    x = multiply_add(x, alpha, shift)
    store(at, multiply_add(load(at, count), beta, x) if beta else x, count)


@inline
def tile(
    a: Matrix, panel: Pointer, c: Matrix, m: int, n: int, depth: int, alpha: float, beta: float,
    shift: Vector,
) -> None:  # fmt: skip
    """`ROWS` vectors of c stay in registers, and each vector loaded from b serves them all."""
    at, down, across = a
    last = (m - 1) * down  # rows beyond the end repeat this one, and are not stored
    a1, a2, a3 = at + min(1, m - 1) * down, at + min(2, m - 1) * down, at + min(3, m - 1) * down
    a4, a5, a6 = at + min(4, m - 1) * down, at + min(5, m - 1) * down, at + min(6, m - 1) * down
    c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = spread(0.0)
    for i in range(ROWS):
        prefetch(c[0] + i * c[1])
    for k in range(depth):
        b, i = load(panel + k * LANES, LANES), k * across
        c0, c1 = multiply_add(at[i], b, c0), multiply_add(a1[i], b, c1)
        c2, c3 = multiply_add(a2[i], b, c2), multiply_add(a3[i], b, c3)
        c4, c5 = multiply_add(a4[i], b, c4), multiply_add(a5[i], b, c5)
        if ROWS == 8:
            c6, c7 = multiply_add(a6[i], b, c6), multiply_add(at[last + i], b, c7)
    for i in range(m):
        finish(c[0] + i * c[1], c0, n, alpha, beta, shift)
        c0, c1, c2, c3, c4, c5, c6 = c1, c2, c3, c4, c5, c6, c7


@function
def dots(
    a: Matrix, b: Matrix, c: Matrix, m: int, n: int, k: int, alpha: float, beta: float, bias: int
) -> None:
    """For a few rows, as in sampling, reading b is all the cost, and packing would double it.
    Four distant columns at a time keep more of memory's latency in flight than one."""
    quarter = (n + 3) // 4
    for j in range(quarter):
        js = j, min(j + quarter, n - 1), min(j + 2 * quarter, n - 1), min(j + 3 * quarter, n - 1)
        for i in range(m):
            s0 = s1 = s2 = s3 = spread(0.0)
            for at in range(0, k, LANES):
                x, y, left = load(a[0] + (i * a[1] + at), k - at), b[0] + at, k - at
                s0 = multiply_add(x, load(y + js[0] * b[2], left), s0)
                s1 = multiply_add(x, load(y + js[1] * b[2], left), s1)
                s2 = multiply_add(x, load(y + js[2] * b[2], left), s2)
                s3 = multiply_add(x, load(y + js[3] * b[2], left), s3)
            column = j
            while column < n:
                result, old = alpha * total(s0), c[0] + (i * c[1] + column)
                result = result + floats_at(bias)[column] if bias else result
                old[0] = result + beta * old[0] if beta else result
                s0, s1, s2, column = s1, s2, s3, column + quarter


@function
def matmul(
    a: Matrix, b: Matrix, c: Matrix, m: int, n: int, k: int, alpha: float, beta: float, bias: int,
    scratch: Pointer,
) -> None:  # fmt: skip
    """c = alpha a @ b + beta c + bias, on one thread. `bias` is an address, or 0.

    A block of b is packed to stay in the L2 cache, while a strip of a stays in L1.
    """
    if m <= 4 and a[2] == b[1] == 1:
        dots(a, b, c, m, n, k, alpha, beta, bias)
        return
    strips, lanes = panel_at(scratch, PANELS, DEPTH), LANES + 0 * m  # a literal would compile anew
    for left in range(0, n, WIDTH):
        right = min(left + WIDTH, n)
        for top in range(0, k, DEPTH):
            depth, old = min(DEPTH, k - top), float32(1) if top else beta
            pack_panels(part(b, top, left), depth, right - left, lanes, scratch)
            for i in range(0, m, ROWS):
                rows = part(a, i, top)
                if a[1] == 1 and a[2] > 4 * LANES and right - left > LANES:  # by columns, far apart
                    if i % (PANELS * STRIP) == 0:
                        count = min(PANELS * STRIP, m - i)
                        pack_panels(transposed(rows), depth, count, STRIP + 0 * m, strips)
                    rows = panel_at(strips, i // STRIP % PANELS, depth) + i % STRIP, 1, LANES
                for j in range(left, right, LANES):
                    shift = load(floats_at(bias) + j, n - j) if bias and not top else spread(0.0)
                    panel, out = panel_at(scratch, (j - left) // LANES, depth), part(c, i, j)
                    if a[2] == 1 and j - left < ROWS * LANES:  # a row of the next strip each time
                        for at in range(0, depth, LANES):
                            prefetch(part(a, i + ROWS + (j - left) // LANES, top + at)[0])
                    tile(rows, panel, out, min(ROWS, m - i), n - j, depth, alpha, old, shift)


@inline
def matrix(x: Array, index: int) -> Matrix:
    """One of a stack, or the only one."""
    return data(x) + index * stride(x, 0), stride(x, rank(x) - 2), stride(x, rank(x) - 1)


@function
def gemm(
    task: int, scratch: Pointer, a: Array, b: Array, c: Array, bias: Array, alpha: float,
    beta: float, height: int, width: int,
) -> None:  # fmt: skip
    """A task is a block of `height` by `width`, in one matrix of the stack c."""
    m, n, k = size(c, rank(c) - 2), size(c, rank(c) - 1), size(a, rank(a) - 1)
    down, across = (m + height - 1) // height, (n + width - 1) // width
    index, i, j = task // (down * across), task // across % down * height, task % across * width
    a_rows = part(matrix(a, index), i, 0)
    b_columns = part(matrix(b, index), 0, j)
    c_block = part(matrix(c, index), i, j)
    shift = address_of(data(bias) + j) if bias else 0
    rows, columns = min(height, m - i), min(width, n - j)
    matmul(a_rows, b_columns, c_block, rows, columns, k, alpha, beta, shift, scratch)
