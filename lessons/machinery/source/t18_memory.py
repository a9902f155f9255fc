# %% [markdown]
"""
# 18. Coalescing and bank conflicts

**A transpose reads rows and writes columns. Must one of the two be slow?**

Lesson 2 left it so: its copy of `x.T` was coalesced on one side, and scattered on the other. Shared
memory can put both right. But it has a rule of its own about who may read what at once, and the
obvious kernel breaks that rule as badly as it can be broken. In this lesson you learn to count both
costs by hand, and then to remove them.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np
from numba import cuda

from lessons import check, show, simulator, yours
from lessons.pictures import t18 as pictures
from lessons.simulator import notation

# %% [markdown]
"""
## What a request costs

When a warp runs a load, its 32 lanes name 32 places, and that is one **request**. We count places
in **words** of 4 bytes, one `float32` each. Global memory is cut into sectors of 8 words, which
start at words 0, 8, 16 and so on. A request costs one **transaction** for each sector that it
touches, however many lanes want that sector.

### Exercise 1: sectors

Given the list of the words that the lanes ask for, return the number of transactions. This is
ordinary Python, and it is all that the simulator does to count them.
"""


# %%
def sectors(words):
    raise NotImplementedError  # one line


# %%
check("t18.sectors", sectors)

# %%
lane, cost = np.arange(32), yours("t18.sectors")
for name, words in [
    ("along a row", lane),
    ("along it, backwards", 31 - lane),
    ("along it, from word 3", lane + 3),
    ("all the same word", 0 * lane),
    ("down a column", 1000 * lane),
]:
    print(f"{name:22} {cost(words.tolist()):2}")

# %% [markdown]
"""
The order of the lanes does not matter, and a bad start costs only one more. A column costs eight
times what a row does.

## Summing down columns

Training needs the sum of each *column* of a matrix, for every bias that it corrects. After lesson
17 you might give each column to a warp. But then the lanes go down the column, at 32 transactions a
request. The cure is to stop thinking of where one thread goes, and to ask where the *warp* is at
one moment. It should lie along a row, so let it own 32 columns.

Our blocks in this lesson are 32 × 8 threads. Warps are formed along `x`, so `cuda.threadIdx.x` is
the lane, and `cuda.threadIdx.y` is the warp.

### Exercise 2: column_sums

A block owns `TILE` columns, and `x` may have any shape. Its `ROWS` warps deal the rows out among
themselves. That leaves each column with eight partial sums, in eight different warps, so bring
those together in shared memory.
"""

# %%
TILE, ROWS = 32, 8


@cuda.jit
def column_sums(x, out):
    raise NotImplementedError  # about thirteen lines


# %%
check("t18.column_sums", column_sums)

# %% [markdown]
"""
## Turning the corner

In a transpose, no choice of lanes helps: a row of `x` is a column of `out`. But a block can read a
square tile by rows into shared memory, and then write it out by rows too, each taken from a
*column* of the tile.
"""

# %%
pictures.corner_turn()

# %% [markdown]
"""
Here is the direct way, and that one, for a matrix of exactly one tile.
"""


# %%
@cuda.jit
def direct(x, out):
    for i in range(cuda.threadIdx.y, TILE, ROWS):
        out[cuda.threadIdx.x, i] = x[i, cuda.threadIdx.x]


@cuda.jit
def through_a_tile(x, out):
    tile = cuda.shared.array((TILE, TILE), np.float32)
    for i in range(cuda.threadIdx.y, TILE, ROWS):
        tile[i, cuda.threadIdx.x] = x[i, cuda.threadIdx.x]
    cuda.syncthreads()
    for i in range(cuda.threadIdx.y, TILE, ROWS):
        out[i, cuda.threadIdx.x] = tile[cuda.threadIdx.x, i]


def counted(kernel):
    x = np.arange(TILE * TILE, dtype=np.float32).reshape(TILE, TILE)
    counts = simulator.launch(kernel, 1, (TILE, ROWS), x, out := np.zeros_like(x))
    assert (out == x.T).all()
    return counts


ways = {"direct": counted(direct), "through a tile": counted(through_a_tile)}
simulator.table(ways, "transactions", "conflicts")

# %% [markdown]
"""
The transactions are down to 256, which is the least possible: 1,024 words in and 1,024 out, eight
to a sector. But a new cost has appeared.

## Banks

Shared memory is 32 separate memories, called **banks**, and word `w` lives in bank `w % 32`. In one
turn, each bank can give out one word, to as many lanes as want that word. If lanes want *different*
words of one bank, the request takes more turns. Each turn after the first is a **bank conflict**.

### Exercise 3: turns

Given the words that the lanes ask for, return the number of turns.
"""


# %%
def turns(words):
    raise NotImplementedError  # two or three lines


# %%
check("t18.turns", turns)

# %%
cost = yours("t18.turns")
for length in (32, 33, 34, 40):
    print(f"turns for a column, if rows are {length} words long:", cost((length * lane).tolist()))

# %% [markdown]
"""
A row of our tile is exactly as long as there are banks, so a whole column lies in one bank. That is
31 conflicts for each of 32 columns: the 992 in the table. One spare word at the end of each row,
**padding**, shifts every row by one bank, and they are gone.

The picture has a toy memory of 8 banks, and a tile of 8 × 8. Each square is a word of memory, and
its number says which column of the tile is kept there. We come to the third layout in a moment.
"""

# %%
pictures.banks()

# %% [markdown]
"""
### Exercise 4: transpose

Write the whole kernel, for `x` of any shape, with no wasted transaction and no conflict. The tile
of a block has its corner at row `cuda.blockIdx.y * TILE` and column `cuda.blockIdx.x * TILE` of
`x`. Where is that corner in `out`? The two halves need different guards.

(The compiler wants a shared array's shape as plain numbers or names, with no arithmetic. Give the
size a name outside the kernel.)
"""


# %%
@cuda.jit
def transpose(x, out):
    raise NotImplementedError  # about eleven lines


# %%
check("t18.transpose", transpose)

# %% [markdown]
"""
## Without the spare word

Padding has a price. The fastest kernels move 16 bytes at a time, from addresses that are multiples
of 16, and one spare word spoils that. Larger padding uses up scarce shared memory. The other cure
is to leave the rows where they are, and to shuffle the words *within* each row, differently for
every row. That is a **swizzle**. The usual one keeps column `c` of row `r` at place `c ^ r`.
"""

# %%
for row in range(4):
    print(f"row {row} keeps its columns 0 to 7 at", [column ^ row for column in range(8)])

# %% [markdown]
"""
Read across, and every place is used once, so nothing is lost. Read down, and no place repeats, so a
column meets every bank once.

### Exercise 5: swizzled

Write the transpose again, with a flat tile of exactly `WORDS` words. Put the swizzle in `place`,
which gives the word that holds an element of the tile. Then writer and reader cannot disagree.
"""

# %%
WORDS = TILE * TILE


@cuda.jit(device=True)
def place(row, column):
    raise NotImplementedError  # one line


@cuda.jit
def swizzled(x, out):
    raise NotImplementedError  # about eleven lines


# %%
check("t18.swizzled", swizzled)

# %%
ways["padded"], ways["swizzled"] = counted(yours("t18.transpose")), counted(yours("t18.swizzled"))
simulator.table(ways, "transactions", "conflicts", "shared_bytes")

# %% [markdown]
"""
## A matmul that turns the corner

The best transpose is the one that is never stored. Models often multiply by a transposed matrix,
`x @ w.T`, where `x` is (m, k) and `w` is (n, k). Lesson 3's kernel would accept the view `w.T`, and
fetch it down its columns. But that kernel has tiles already, so it can turn the corner for nothing.

### Exercise 6: linear

Write `out = x @ w.T`, for any shapes. A block computes `ROWS` rows and `TILE` columns of `out`, one
element for each thread. The grid has columns along `.x`. Take `TILE` steps along k in each round.

For each of your accesses, ask what the 32 lanes do at that moment. What does a thread fetch, and is
that what it later multiplies? Which of the two tiles is read down a column?
"""


# %%
@cuda.jit
def linear(x, w, out):
    raise NotImplementedError  # about eighteen lines


# %%
check("t18.linear", linear)

# %% [markdown]
"""
## The real thing

These are the two lowest rungs of lesson 3's ladder, in lesson 17's notation. Their blocks are a
flat row of 1,024 threads, and `TILE` is 32. So `cuda.threadIdx.x % TILE` is the lane, and
`cuda.threadIdx.x // TILE` the warp. Find the one difference in what they do.
"""

# %%
ladder = "kernels/xtrain_kernels/ladder"
show(f"{ladder}/naive.py:gemm_naive", f"{ladder}/coalesced.py:gemm_coalesced")

# %% [markdown]
"""
The higher rungs use both of your cures. `register_tiled.py` pads each line of its tiles by four
words, which keeps them on multiples of 16 bytes. `tensor_core.py` swizzles, and here is its
`place`. It counts in bytes, and moves whole **chunks** of 16 bytes. Eight of those cover the 32
banks, so it takes the row's number modulo 8, which is `row & 7`. (`load_matrices` is the
instruction that reads the tile, and `Index` only names the type.)
"""

# %%
show(f"{ladder}/tensor_core.py:_place")

# %% [markdown]
"""
## Predict, then count

One turn of either rung's loop makes two requests, one to `a` and one to `b`. Work out their
transactions, for large matrices.

1. How many does a warp of the first rung need for a turn? And one of the second?
2. Does either load more *numbers* than the other?
"""

# %%
m, n, k = 32, 32, 8
a, b, c = np.ones(m * k, np.float32), np.ones(k * n, np.float32), np.zeros(m * n, np.float32)
rungs = {
    "naive": notation.engine("ladder/naive.py").gemm_naive,
    "coalesced": notation.engine("ladder/coalesced.py").gemm_coalesced,
}
counts = {name: simulator.launch(rung, 1, 1024, a, b, c, m, n, k) for name, rung in rungs.items()}
simulator.table(counts, "loads", "requests", "transactions")

# %% [markdown]
"""
The first rung pays 32 + 1 for a turn, and the second 1 + 4. With 8 turns and the store, each of 32
warps pays 8 × 33 + 32 or 8 × 5 + 4. The numbers loaded and the arithmetic are the same, so this is
the whole of the first step in lesson 3's chart. The times there need not differ by just this
factor, because a GPU has caches.

## What to keep

- Judge an access by what the 32 lanes do at one moment, and not by the path of one thread.
- In global memory, count sectors. In shared memory, count the different words in the busiest bank.
- The thread that fetches a number need not be the one that uses it. Shared memory turns corners.
- To read a tile down its columns, pad it or swizzle it.

[Lesson 19](t19_fast_gemm.ipynb) spends all this on the matmul.

## Papers

- Ruetsch and Micikevicius, *Optimizing Matrix Transpose in CUDA* (NVIDIA, 2009). Exercise 4.
- Budnik and Kuck, *The Organization and Use of Parallel Memories* (1971). Shifted rows, long before
  GPUs.
- Jia, Maggioni, Staiger and Scarpazza, *Dissecting the NVIDIA Volta GPU Architecture via
  Microbenchmarking* (2018). How such rules are found out by measuring.
"""
