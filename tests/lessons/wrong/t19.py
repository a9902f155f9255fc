import numpy as np
from numba import cuda

from lessons.simulator.notation import full, inline, join, kernel, load, ptx, store
from lessons.solutions import t19


def no_tensor_cores(a, b, c, m, n, k):
    for i in range(cuda.threadIdx.x, 128, 32):
        row, column = cuda.blockIdx.y * 16 + i // 8, cuda.blockIdx.x * 8 + i % 8
        terms = (load(a, row * k + j, 1) * load(b, j * n + column, 1) for j in range(k))
        store(c, row * n + column, sum(terms))


def not_packed(a, b, c, m, n, k):
    ptx.mma(full(4, 0.0), load(a, 0, 8), load(b, 0, 4))


def right_before_down(a, b, c, m, n, k):
    top, left, lane = cuda.blockIdx.y * 16, cuda.blockIdx.x * 8, cuda.threadIdx.x
    from_a = t19.a_fragment(a, top, 0, k, lane)[[0, 2, 1, 3]]
    total = ptx.mma(full(4, 0.0), from_a, t19.b_fragment(b, 0, left, n, lane))
    t19.write_fragment(c, total, top, left, n, lane)


def product(buffers, barriers, prefetch=False, reuse=True):
    """A thread's 4 x 4 results are neighbours, and the block fetches as one flat row of threads."""

    def answer(a, b, c):
        a_tiles = cuda.shared.array((buffers, 8, 36), np.float32)  # transposed
        b_tiles = cuda.shared.array((buffers, 8, 32), np.float32)
        (x, y, _), k = cuda.threadIdx, a.shape[1]
        top, left = cuda.blockIdx.y * 32, cuda.blockIdx.x * 32
        places = range(y * 8 + x, 256, 64)

        def at(matrix, row, column):
            return matrix[row, column] if row < len(matrix) and column < matrix.shape[1] else 0

        def fetch(start):
            from_a = [at(a, top + i // 8, start + i % 8) for i in places]
            return from_a, [at(b, start + i // 32, left + i % 32) for i in places]

        total, fetched = np.zeros((4, 4)), fetch(0)
        for turn, start in enumerate(range(0, k, 8)):
            a_tile, b_tile = a_tiles[turn % buffers], b_tiles[turn % buffers]
            for i, from_a, from_b in zip(places, *fetched, strict=True):
                a_tile[i % 8, i // 8], b_tile[i // 32, i % 32] = from_a, from_b
            cuda.syncthreads()
            if prefetch and start + 8 < k:
                fetched = fetch(start + 8)
            for step in range(8):
                from_b = b_tile[step, 4 * x : 4 * x + 4]
                from_b = np.array(list(from_b)) if reuse else from_b
                total += [from_a * from_b for from_a in a_tile[step, 4 * y : 4 * y + 4]]
            if not prefetch and start + 8 < k:
                fetched = fetch(start + 8)
            if barriers == 2:
                cuda.syncthreads()
        mine = c[top + 4 * y :, left + 4 * x :][:4, :4]
        for place in np.ndindex(mine.shape):
            mine[place] = total[place]

    return answer


def tensor_product(rows, columns, reuse=True):
    """A lane takes four neighbours along k. Any order of k will do, if a and b agree on it."""

    def answer(a, b, c, m, n, k):
        g, q = divmod(cuda.threadIdx.x, 4)
        tops = range(cuda.blockIdx.y * rows + g, (cuda.blockIdx.y + 1) * rows, 16)
        lefts = range(cuda.blockIdx.x * columns, (cuda.blockIdx.x + 1) * columns, 8)

        def of_a(top, at):
            packed = ptx.pack_bf16(join(load(a, row * k + at, 4) for row in (top, top + 8)))
            return join(packed[i] for i in (0, 2, 1, 3))

        def of_b(left, at):
            return ptx.pack_bf16(join(load(b, (at + i) * n + left + g, 1) for i in range(4)))

        totals = {(top, left): full(4, 0.0) for top in tops for left in lefts}
        for at in range(4 * q, k, 16):
            from_b = {left: of_b(left, at) for left in lefts}
            for top in tops:
                from_a = of_a(top, at)
                for left in lefts:
                    right = from_b[left] if reuse else of_b(left, at)
                    totals[top, left] = ptx.mma(totals[top, left], from_a, right)
        for (top, left), total in totals.items():
            for i in range(4):
                store(c, (top + i // 2 * 8) * n + left + 2 * q + i % 2, total[i])

    return answer


def tile_with(rows_on=1, a_fragment=t19.a_fragment):
    @kernel(threads=32)
    def tensor_tile(a, b, c, m, n, k):
        block = cuda.blockIdx.x, cuda.blockIdx.y
        top, left, lane = block[rows_on] * 16, block[1 - rows_on] * 8, cuda.threadIdx.x
        total = full(4, 0.0)
        for start in range(0, k, 16):
            from_a = a_fragment(a, top, start, k, lane)
            total = ptx.mma(total, from_a, t19.b_fragment(b, start, left, n, lane))
        t19.write_fragment(c, total, top, left, n, lane)

    return tensor_tile


@inline
def asks_for_its_lane(a, top, start, k, lane):
    return t19.a_fragment(a, top, start, k, cuda.threadIdx.x)


def not_marked(a, top, start, k, lane):
    return t19.a_fragment(a, top, start, k, lane)


WRONG = [
    ("register_tiled", product(buffers=1, barriers=2), "the CUDA compiler refuses it"),
    ("tensor_tile", tile_with(rows_on=0), "starts at row blockIdx.y * 16"),
    ("tensor_tile", tile_with(a_fragment=asks_for_its_lane), "helper cannot use `cuda`"),
    ("tensor_tile", tile_with(a_fragment=not_marked), "must be marked"),
    ("warp_tiled", kernel(32)(tensor_product(32, 32)), "only in an `@inline` helper"),
    ("register_tiled", product(buffers=1, barriers=2, reuse=False), "use every pair"),
    ("double_buffered", t19.register_tiled, "With two buffers, one is enough"),
    ("double_buffered", product(buffers=2, barriers=1), "Do this round's sums in between"),
    ("double_buffered", product(buffers=1, barriers=1, prefetch=True), "A quick thread overwrites"),
    ("any_shape", t19.double_buffered, "a missed edge"),
    ("tensor_tile", no_tensor_cores, "the tensor cores stood idle"),
    ("tensor_tile", not_packed, "each from ptx.pack_bf16"),
    ("tensor_tile", right_before_down, "go down first"),
    ("warp_tiled", tensor_product(32, 32, reuse=False), "loaded anew for each piece"),
]
