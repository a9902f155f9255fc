import numpy as np
from numba import cuda


def tree_of_warps(x, out):
    shares = cuda.shared.array((8, 32), np.float32)
    lane, warp = cuda.threadIdx.x, cuda.threadIdx.y
    column = cuda.grid(1)
    shares[warp, lane] = sum(x[warp::8, column]) if column < len(out) else 0
    for half in (4, 2, 1):
        cuda.syncthreads()
        if warp < half:
            shares[warp, lane] += shares[warp + half, lane]
    if warp == 0 and column < len(out):
        out[column] = shares[0, lane]


def turns(words):
    return max(len({word for word in words if word % 32 == bank}) for bank in range(32))


def transpose_by(place, words=32 * 32):
    """`place` says which word of the tile holds a row and a column."""
    place = cuda.jit(device=True)(place)

    def transpose(x, out):
        tile = cuda.shared.array(words, np.float32)
        lane, warp = cuda.threadIdx.x, cuda.threadIdx.y
        top, left = cuda.blockIdx.y * 32, cuda.blockIdx.x * 32
        for i in range(4 * warp, 4 * warp + 4):
            if top + i < x.shape[0] and left + lane < x.shape[1]:
                tile[place(i, lane)] = x[top + i, left + lane]
        cuda.syncthreads()
        for i in range(4 * warp, 4 * warp + 4):
            if top + lane < x.shape[0] and left + i < x.shape[1]:
                out[left + i, top + lane] = tile[place(lane, i)]

    return transpose


def linear_by(place):
    """Only w has a tile: a warp's row of x goes from lane to lane by shuffles."""
    place = cuda.jit(device=True)(place)

    def linear(x, w, out):
        tile = cuda.shared.array(32 * 32, np.float32)
        lane, warp = cuda.threadIdx.x, cuda.threadIdx.y
        (m, k), n, (column, row), total = x.shape, len(w), cuda.grid(2), 0
        for start in range(0, k, 32):
            mine = x[row, start + lane] if row < m and start + lane < k else 0
            for i in range(warp, 32, 8):
                inside = column - lane + i < n and start + lane < k
                tile[place(i, lane)] = w[column - lane + i, start + lane] if inside else 0
            cuda.syncthreads()
            for i in range(min(32, k - start)):
                total += cuda.shfl_sync(-1, mine, i) * tile[place(lane, i)]
            cuda.syncthreads()
        if row < m and column < n:
            out[row, column] = total

    return linear


def rotated(row, column):
    return row * 32 + (row + column) % 32


RIGHT = [
    ("sectors", lambda words: np.unique(np.array(words) * 4 // 32).size),
    ("column_sums", tree_of_warps),
    ("turns", turns),
    ("transpose", transpose_by(lambda row, column: column * 35 + row, 35 * 32)),
    ("swizzled", transpose_by(rotated)),
    ("linear", linear_by(rotated)),
]
