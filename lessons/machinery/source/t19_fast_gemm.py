# %% [markdown]
"""
# 19. A fast matmul

**Lesson 3's tiled kernel reached about an eighth of cuBLAS's speed. Where is the rest?**

Lesson 18 made each access cheap. The rest is in three ideas. Use each number many times once it is
in a register. Fetch the next tiles while you work on these. And hand the arithmetic to circuits
that are built for it. You will write all three, and then read the engine's kernels, which are the
same ideas at a larger size.

To keep to the point, the matrices are whole numbers of tiles and need no guards, in all but one
exercise. If you have a GPU, each check also times your kernel on it, beside cuBLAS.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np
from numba import cuda

from lessons import check, recorded, show, simulator, yours
from lessons.pictures import t19 as pictures
from lessons.simulator.notation import full, inline, join, kernel, load, ptx, store

# %% [markdown]
"""
## A tile in registers

The heart of lesson 3's kernel was `total += a_tile[y, i] * b_tile[i, x]`: two loads from shared
memory for one multiplication. But an SM can multiply for more lanes at once than its 32
banks can serve. So the arithmetic waits again, now for shared memory.

We cured that once by sharing among a block. Now share *within a thread*. Give it 4 × 4 results. For
one step along k it needs 4 numbers of `a` and 4 of `b`, and every pair of them is a product that it
wants. That table of all pairs is an **outer product**.
"""

# %%
pictures.outer_product()

# %%
for side in (1, 2, 4, 8, 16):
    print(f"{side:2} x {side:<2} results: {side**2:3} sums, {2 / side:5} loads a multiplication")

# %% [markdown]
"""
A thread may have at most 255 registers, so 16 × 16 is out of reach. The engine takes 8 × 8, and we
take 4 × 4.

### Exercise 1: register_tiled

A block is `SIDE` × `SIDE` threads, and computes `TILE` × `TILE` results. The grid has columns along
`.x`. Let thread `(y, x)` own rows `y + SIDE * i` and columns `x + SIDE * j` of the block's square,
for `i` and `j` in `range(EACH)`. Spread out so, neighbouring threads have neighbouring columns.

Each round covers `DEPTH` steps along k, with a tile of `a` that is `TILE` × `DEPTH` and one of `b`
that is `DEPTH` × `TILE`. A thread fetches four numbers of each. Write three helpers first, since
the next exercise needs them too. `total` is a `cuda.local.array((EACH, EACH), np.float32)`.

The simulator counts every load that you write, so put a number that you need four times in a
variable, or in a local array. And mind lesson 18: here a warp is 4 rows of 8 threads. Which banks
do they meet when they fill the tile of `b`, and how much padding parts them?
"""

# %%
TILE, DEPTH, SIDE, EACH = 32, 8, 8, 4


@cuda.jit(device=True)
def clear(total):
    raise NotImplementedError  # three lines: a local array starts as garbage


@cuda.jit(device=True)
def add_products(total, a_tile, b_tile):
    raise NotImplementedError  # about nine lines: DEPTH outer products


@cuda.jit(device=True)
def write(c, total):
    raise NotImplementedError  # about five lines


@cuda.jit
def register_tiled(a, b, c):
    raise NotImplementedError  # about fourteen lines


# %%
check("t19.register_tiled", register_tiled)

# %% [markdown]
"""
## Do not wait for the fetch

A load from global memory takes hundreds of the GPU's clock ticks to arrive. That delay is its
**latency**. A thread does not stop at the load itself, but only when it first *uses* the number.
Yours uses it at once, to store it in the tile. The GPU fills such gaps with other warps, but
threads with many registers leave room for few of those. (The share of an SM's places for warps that
are filled is its **occupancy**.)

So ask early. Fetch the *next* round's numbers into registers, do this round's sums while they
travel, and only then put them in shared memory. Slower threads may still be reading this round's
tiles, so the new ones go in a second pair. The two pairs take turns. This is **double buffering**,
the simplest form of **software pipelining**.
"""

# %%
pictures.timeline()

# %% [markdown]
"""
It saves a barrier too. Lesson 3 needed one before reading and one before overwriting. Now a single
barrier says both: the next buffer is whole, and everybody has finished with this one.

### Exercise 2: double_buffered

Give each shared array a first axis of length 2, so that `a_tiles[now]` is a tile. Fill the first
buffer before the loop. In each round: `fetch`, add the products, `share`, and one barrier. Take
care at the end, where there is nothing more to fetch, and one buffer is still to be multiplied.

The check counts **stalls**: rounds in which a thread shares what it has only just fetched. The
first cannot be helped.
"""


# %%
@cuda.jit(device=True)
def fetch(fetched, a, b, start):
    raise NotImplementedError  # about five lines: into a local array of (2, EACH)


@cuda.jit(device=True)
def share(fetched, a_tile, b_tile):
    raise NotImplementedError  # about four lines


@cuda.jit
def double_buffered(a, b, c):
    raise NotImplementedError  # about seventeen lines


# %%
check("t19.double_buffered", double_buffered)

# %%
a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
c = np.zeros((32, 32), np.float32)

counts = {
    name: simulator.launch(yours(f"t19.{name}"), 1, (SIDE, SIDE), a, b, c)
    for name in ("register_tiled", "double_buffered")
}
simulator.table(counts, "shared_loads", "barriers", "stalls", "shared_bytes")
print(f"multiplications: {32**3:,}   largest error: {abs(c - a.astype(float) @ b).max():.0e}")

# %% [markdown]
"""
Both make one load from shared memory for two multiplications, where lesson 3 made four. The second
has half the barriers and stalls only once, and pays with twice the shared memory.

### Exercise 3: any_shape

A trainer's matrices are not whole numbers of tiles. Write the double-buffered kernel once more, for
any m, n and k. As in lesson 3, fetch zeros from past an edge, and guard the stores. Put the first
guard in `element`, which returns an element of a matrix, or zero. Your `clear`, `add_products` and
`share` need no change. Does the end of k still need care of its own?
"""


# %%
@cuda.jit(device=True)
def element(matrix, row, column):
    raise NotImplementedError  # two lines


@cuda.jit
def any_shape(a, b, c):
    raise NotImplementedError  # about twenty lines


# %%
check("t19.any_shape", any_shape)

# %% [markdown]
"""
## Tensor cores

What is left is the arithmetic itself, and recent GPUs have faster circuits for it. One **tensor
core** instruction, `mma`, has a warp multiply a 16 × 16 matrix by a 16 × 8 one, and add the result
to 16 × 8 sums. That is 2,048 multiplications. The sums are `float32`, but the two operands are
**bfloat16**: the upper half of a `float32`, good to two or three digits. (Lesson 12 shows why that
is enough for training.)

No thread holds a whole matrix. Each lane holds a few elements, its **fragment**, and the hardware
fixes which. With `g = lane // 4` and `q = lane % 4`:

| Of | The lane holds, in this order |
|---|---|
| `a` | Columns `2q` and `2q + 1` of row `g`, and of row `g + 8`. Then the same, 8 columns to the right |
| `b` | Rows `2q`, `2q + 1`, `2q + 8` and `2q + 9` of column `g` |
| `c` | Columns `2q` and `2q + 1` of row `g`, and of row `g + 8` |

Here is lane 5, for which `g` and `q` are both 1. The numbers in the squares give the order.
"""

# %%
pictures.fragments(lane=5)

# %% [markdown]
"""
numba has no word for `mma`, so we need lesson 17's notation, and four more of its words.

| Word | Means |
|---|---|
| `join(vecs)` | One Vec from a list of them. `v[2:4]` is a part of one |
| `ptx.pack_bf16(v)` | Rounds a Vec to bfloat16, two to a register |
| `ptx.mma(total, from_a, from_b)` | Returns the new `total`, a Vec of 4. Every lane must call it |
| `@inline` | Marks a helper. Lists, `join` and parts of a Vec work only in one of these, and `cuda.threadIdx` only outside |

### Exercise 4: tensor_tile

A block is one warp, and computes 16 rows and 8 columns of `c`. As before, the grid has columns
along `.x`: a block's corner is at row `cuda.blockIdx.y * 16` and column `cuda.blockIdx.x * 8`. The
arrays are flat and row-major: element `[i, j]` of `a` is at `i * k + j`. `a_fragment` returns the
lane's packed share of the square whose corner is `[top, start]`, and `b_fragment` its share of the
piece at `[start, left]`. `write_fragment` stores its four sums. Then the kernel is a loop along k,
16 at a time.
"""


# %%
@inline
def a_fragment(a, top, start, k, lane):
    raise NotImplementedError  # about three lines


@inline
def b_fragment(b, start, left, n, lane):
    raise NotImplementedError  # about two lines


@inline
def write_fragment(c, total, top, left, n, lane):
    raise NotImplementedError  # about three lines


@kernel(threads=32)
def tensor_tile(a, b, c, m, n, k):
    raise NotImplementedError  # about seven lines


# %%
check("t19.tensor_tile", tensor_tile)

# %% [markdown]
"""
That kernel loads two fresh fragments for every `mma`. It is lesson 3's first kernel over again, one
level up, and it has the same cure as exercise 1: an outer product, now of fragments.

### Exercise 5: warp_tiled

Let the warp compute `TILE` × `TILE` results, which is 2 × 4 pieces of 16 × 8. Its corner is at row
`cuda.blockIdx.y * TILE` and column `cuda.blockIdx.x * TILE`. Keep their sums in one Vec of 32, four
for each piece. `add_step` loads 2 fragments of `a` and 4 of `b`, multiplies every pair, and returns
the new sums.
"""


# %%
@inline
def add_step(total, a, b, top, left, start, n, k, lane):
    raise NotImplementedError  # about seven lines


@inline
def write_pieces(c, total, top, left, n, lane):
    raise NotImplementedError  # about three lines


@kernel(threads=32)
def warp_tiled(a, b, c, m, n, k):
    raise NotImplementedError  # about five lines


# %%
check("t19.warp_tiled", warp_tiled)

# %% [markdown]
"""
## Predict, then count

1. For the same matmul, by what factor does exercise 5 cut the loads? And the `mma`s?
2. The largest error above was a few millionths. What will it be now?
"""

# %%
flat = a.ravel(), b.ravel(), c.ravel(), 32, 32, 32
counts = {
    "tensor_tile": simulator.launch(yours("t19.tensor_tile"), (4, 2), 32, *flat),
    "warp_tiled": simulator.launch(yours("t19.warp_tiled"), 1, 32, *flat),
}
simulator.table(counts, "loads", "mmas")
print(f"largest error: {abs(c - a.astype(float) @ b).max():.0e}")

# %% [markdown]
"""
Sixteen instructions do all 32,768 multiplications either way, and reuse cuts the loads to a third.
The error is some ten thousand times larger. That is the price of rounding the operands.

## The real thing

Here is the ladder's register-tiled rung. `total` is a Vec of 64 sums, and `operands` is 8 numbers
of `a` and then 8 of `b`. So the first function is your outer product. `_fetch` and `_share` are
your `fetch` and `share`, with guards. Shared memory has no arrays here, only addresses in bytes
from `ptx.shared_base()`, and `ptx.barrier()` is `cuda.syncthreads()`. `resident=2` asks for two
blocks to fit at once on one SM.
"""

# %%
rung = "kernels/xtrain_kernels/ladder/register_tiled.py"
show(f"{rung}:_add_outer_product", f"{rung}:gemm_register_tiled")

# %% [markdown]
"""
Find your round in the loop: fetch, sums, share, one barrier, and the buffers change places. It has
one refinement. The last step's sums are held back until after the barrier, so that there is work to
do while the first operands come from the new buffer. That is double buffering again, between shared
memory and registers.

And this is the heart of the tensor-core rung. It is your `add_step`, with 4 × 8 pieces to your
2 × 4. `operands` is the 4 fragments of `a`, of four registers each, and then the 8 of `b`, of two.
"""

# %%
show("kernels/xtrain_kernels/ladder/tensor_core.py:_add_matmul")

# %% [markdown]
"""
The rest of that file feeds this function, and you have met each part. Four warps share tiles in
shared memory, which are swizzled as in lesson 18. There are three buffers to your two. And two
instructions do what you did by hand: `copy_async` fetches straight into shared memory, and
`load_matrices` deals a tile out to the lanes as fragments.

Here is lesson 3's recording again. You have now written the idea of each of its first five rungs.
Your own kernels will be slower than these, since their tiles are small and their loads narrow.
"""

# %%
recorded("t03")

# %% [markdown]
"""
## What to keep

- At every level the cure is the same: fetch once, and use many times. A block does it in shared
  memory, and a thread or a warp in registers, with an outer product.
- Ask for the next tiles before you work on these. With two buffers, a round needs one barrier.
- A tensor core multiplies small matrices that are spread over a warp. The hard part is feeding it.

On the newest GPUs, feeding it takes hardware of its own. [Lesson 21](t21_hopper.ipynb) uses that to
take this matmul the rest of the way to cuBLAS's speed.

## Papers

- Volkov and Demmel, *Benchmarking GPUs to Tune Dense Linear Algebra* (2008). Tiles in registers.
- Goto and van de Geijn, *Anatomy of High-Performance Matrix Multiplication* (2008). The same
  levels, on a CPU.
- Markidis, Chien, Laure, Peng and Vetter, *NVIDIA Tensor Core Programmability, Performance &
  Precision* (2018).
- NVIDIA's *Parallel Thread Execution ISA* gives the fragments of every shape of `mma`.
"""
