# %% [markdown]
"""
# 17. Reductions

**A thousand threads each hold a number. How many steps does it take to add them up?**

In part I, every thread had a result of its own. A sum is the opposite: many numbers go in, and one
comes out. Such a job is a **reduction**, and a model is full of them. One thread could do it in a
thousand steps while the rest look on. You will do it in ten, and then build two of a transformer's
kernels on it, softmax and LayerNorm.

The models of parts II and III left their arithmetic to NumPy and cuBLAS. This part of the course
goes back down to the GPU, and writes the kernels that xtrain really runs. It needs only lessons 1
to 3, so it explains softmax and LayerNorm afresh.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import math

import numpy as np
from numba import cuda

from lessons import check, show, simulator, yours
from lessons.pictures import t17 as pictures
from lessons.simulator import notation

# %% [markdown]
"""
## Plain numba, and a way to judge it

So far `backend.launch` has compiled our functions for us. Outside xtrain you mark a kernel with
`@cuda.jit`, and on a GPU you launch it as `kernel[blocks, threads](arguments)`. We write it so
from here on, and these kernels will work in any program of yours.

With no GPU we cannot time a kernel, but we can count what would make it slow. `simulator.launch`
returns those counts, and each check compares yours with the best answer's. Here is a first try at
summing every row of a matrix, with a block for each row. All threads add up a share of the row, and
then thread 0 adds up the shares.
"""

# %%
THREADS = 128


@cuda.jit
def chain_sum(x, out):
    shared = cuda.shared.array(THREADS, np.float32)
    row, t = cuda.blockIdx.x, cuda.threadIdx.x
    total = np.float32(0)
    for column in range(t, x.shape[1], THREADS):
        total += x[row, column]
    shared[t] = total
    cuda.syncthreads()

    if t == 0:
        for other in range(1, THREADS):
            total += shared[other]
        out[row] = total


x, out = np.ones((1, 512), np.float32), np.zeros(1, np.float32)
sums = {"chain": simulator.launch(chain_sum, 1, THREADS, x, out)}
print(out)
simulator.table(sums, "loads", "barriers", "work")

# %% [markdown]
"""
`work` is the number of times that the busiest thread touched memory, global or shared. A block has
finished only when that thread has. The others touched it 5 times, and then stood by while thread 0
did so 128 times more.

## A tree

Additions can be grouped in any way. So let half of the threads each add one number from the other
half, all at the same time. That leaves half as many numbers. Repeat.
"""

# %%
pictures.tree()

# %% [markdown]
"""
Eight numbers take three rounds, 128 take seven, and 1,024 take ten.

### Exercise 1: tree_sum

Write `chain_sum` again, with a tree in the place of thread 0's loop. A round reads what other
threads wrote in the round before, so think about where the barriers go, and about who must reach
them. Rows may be of any length.
"""


# %%
@cuda.jit
def tree_sum(x, out):
    raise NotImplementedError  # about fifteen lines


# %%
check("t17.tree_sum", tree_sum)

# %% [markdown]
"""
## Without memory at all

The tree pays for each round with a barrier, and a trip through shared memory. But recall that the
32 threads of a warp, which are called its **lanes**, run each instruction together. One
instruction, a **shuffle**, lets every lane read a register of another lane.

`cuda.shfl_xor_sync(ALL, value, distance)` hands in this lane's `value`, and returns that of lane
`lane ^ distance`. The `^` flips bits, so lanes pair off and exchange. `ALL` has one bit for each
lane that takes part, and all of those must reach the call.
"""

# %%
ALL = 0xFFFFFFFF


@cuda.jit
def exchange(out, distance):
    lane = cuda.threadIdx.x
    out[lane] = cuda.shfl_xor_sync(ALL, lane, distance)


lanes = np.zeros(32, np.int32)
for distance in (1, 2, 4):
    simulator.launch(exchange, 1, 32, lanes, distance)
    print(f"distance {distance}: lanes 0 to 7 received", lanes[:8])

# %% [markdown]
"""
If each lane adds what it receives, both partners hold the sum of the pair. Exchange at the next
distance, and four lanes hold the sum of four. The pattern is called a **butterfly**.
"""

# %%
pictures.butterfly()

# %% [markdown]
"""
Unlike the tree, it leaves the answer with *every* lane, which is just what we shall want.

### Exercise 2: warp_sum

Return the sum of `value` over the warp, to every lane. This is a **device function**: not a kernel,
but a helper that kernels call, and so it may return something. Lesson 1's rules hold for it too.
"""


# %%
@cuda.jit(device=True)
def warp_sum(value):
    raise NotImplementedError  # about five lines


# %%
check("t17.warp_sum", warp_sum)

# %% [markdown]
"""
### Exercise 3: block_sum

A shuffle cannot leave its warp, so a block needs both ideas. Each warp sums its own lanes, and
leaves one number in shared memory. Then every thread adds up those four. Return the block's sum to
every thread. A thread's warp is `cuda.threadIdx.x // 32`, and its lane is the remainder.

A kernel may call your function twice in a row, and the second call has the same shared array as the
first. What could a quick warp do to a slow one?

From here on, the exercises call your earlier answers. If you are stuck on one, copy it from
[the solutions](solutions/t17.py).
"""

# %%
WARPS = THREADS // 32


@cuda.jit(device=True)
def block_sum(value):
    raise NotImplementedError  # about eleven lines


# %%
check("t17.block_sum", block_sum)

# %%
summed = yours("t17.block_sum")


@cuda.jit
def shuffled_sum(x, out):
    total = np.float32(0)
    for column in range(cuda.threadIdx.x, x.shape[1], THREADS):
        total += x[cuda.blockIdx.x, column]
    total = summed(total)
    if cuda.threadIdx.x == 0:
        out[cuda.blockIdx.x] = total


sums["tree"] = simulator.launch(yours("t17.tree_sum"), 1, THREADS, x, out)
sums["shuffles"] = simulator.launch(shuffled_sum, 1, THREADS, x, out)
simulator.table(sums, "loads", "barriers", "work", "shuffles")

# %% [markdown]
"""
All three load the same 512 numbers. The tree traded work for barriers, and the shuffles, five for
each of four warps, removed most of both.

## Softmax

A model scores its choices, and **softmax** turns a row of scores into shares that add up to 1: take
`exp` of each, and divide by their sum. But `exp(89)` is too large for a `float32`. Subtracting one
number from the whole row changes no share, so we subtract the row's largest score, its **top**.
Then no `exp` exceeds 1, and at least one is 1.
"""

# %%
scores = np.float32([1000, 1001, 1003])
weights = np.exp(scores - scores.max())
print(weights / weights.sum())

# %% [markdown]
"""
That is two reductions, a maximum and a sum, and every element needs the results of both.

### Exercise 4: softmax

Give each row to one *warp*, so that there is no shared memory and no barrier. A block of `THREADS`
takes `WARPS` rows, and the last block may have warps with no row. Walk along the row three times:
for the top, for the sum, and to store the shares. You will need a `warp_max`. In a kernel, use
`max`, `math.exp` and `math.inf`.

In a short row some lanes have no element. They must still take part in the shuffles, with a value
that changes nothing.
"""


# %%
@cuda.jit(device=True)
def warp_max(value):
    raise NotImplementedError  # about five lines


@cuda.jit
def softmax(x, out):
    raise NotImplementedError  # about thirteen lines


# %%
check("t17.softmax", softmax)

# %% [markdown]
"""
## LayerNorm

Between its layers, a transformer brings each row back to a standard size. **LayerNorm** subtracts
the row's mean, and divides by the root of its **variance**, the mean square of what is left. A tiny
`EPSILON` guards against dividing by zero. Then each column has a `weight` and a `bias` of its own:

`out = (x - mean) / sqrt(variance + EPSILON) * weight + bias`

Algebra offers a short cut: the variance is the mean of the squares, less the square of the mean.
One walk along the row would find both. See what `float32` makes of that.
"""

# %%
row = np.float32([9999, 10000, 10001])
print("subtract, then square:", ((row - row.mean()) ** 2).mean())
print("square, then subtract:", (row**2).mean() - row.mean() ** 2)

# %% [markdown]
"""
A `float32` holds about seven digits, and the two numbers that the short cut subtracts differ only
in the ninth. So find the mean first. That need not cost a second trip to memory, if the row stays
in registers.

### Exercise 5: layer_norm

Give each row to a block. A row has at most `EACH * THREADS` elements, and may have fewer. Read each
element of `x` only once, and keep this thread's in `cuda.local.array(EACH, np.float32)`. That is an
array of the thread's own, which the compiler keeps in registers if it can work out every index: so
loop over `range(EACH)`, with a guard inside. Use your `block_sum` twice.
"""

# %%
EACH, EPSILON = 4, 1e-5


@cuda.jit
def layer_norm(x, weight, bias, out):
    raise NotImplementedError  # about twenty lines


# %%
check("t17.layer_norm", layer_norm)

# %% [markdown]
"""
## The project's notation

Plain numba has two drawbacks. It loads 4 bytes at a time, where a thread can ask for 16. And one
stray `0.0` makes a sum `float64`, which a GPU does slowly. So xtrain's kernels are written with a
few words of their own. They are still numba kernels, with the same threads and blocks.

| Plain | xtrain | |
|---|---|---|
| `@cuda.jit` | `@kernel(threads=128)` | Arrays arrive as flat **pointers**, with no shape. Sizes are arguments |
| `x[row, column]` | `load(x, row * length + column, 4)` | Four neighbours at once, from an offset that is a multiple of 4. The result is a **Vec**: a few `float32` in registers |
| `out[row, column] = y` | `store(out, row * length + column, y)` | Stores the whole Vec |
| `np.float32(0)` | `full(1, 0.0)` | A Vec of one. In arithmetic it stands for every element of a longer Vec |
| `+`, `math.exp`, `math.sqrt`, `max` | `+`, `exp`, `sqrt`, `maximum` | Element by element, and always in `float32` |
| | `within_thread("sum", v)` | Reduces a Vec to a Vec of one. `"max"` works too |
| `warp_sum(v)` | `across_warp("sum", v)` | Exercise 2 |

The real words need the CUDA compiler, so we import the simulator's, which mean the same. Lesson 1's
rules hold here too, except that a Vec does have arithmetic.

### Exercise 6: vector_softmax

Write exercise 4 again in this notation, with the two side by side. Each lane takes four neighbours
at a time, so a warp moves on by 128. `length` is a multiple of 4.
"""

# %%
from lessons.simulator.notation import (
    across_warp,
    exp,
    full,
    kernel,
    load,
    maximum,
    sqrt,
    store,
    within_thread,
)


@kernel(threads=THREADS)
def vector_softmax(x, out, rows, length):
    raise NotImplementedError  # about fourteen lines


# %%
check("t17.vector_softmax", vector_softmax)

# %% [markdown]
"""
### Exercise 7: vector_norm

The engine compiles a kernel for each width that it meets, so a row needs no loop and no guard along
it. Write LayerNorm for rows of exactly `WIDTH`, with a warp for each row as in exercise 6. A lane's
eight numbers are two Vecs, and `x` is read only once.
"""

# %%
WIDTH = 256


@kernel(threads=THREADS)
def vector_norm(x, weight, bias, out, rows):
    raise NotImplementedError  # about twelve lines


# %%
check("t17.vector_norm", vector_norm)

# %% [markdown]
"""
## The real thing

First, the engine's `across_warp`. With its defaults it is your exercise 2. `@inline` marks a helper
whose Python runs while the kernel *compiles*, so this loop leaves five shuffles and no loop.
`combine` adds or takes the maximum, as `kind` says, and `ptx` holds the GPU's own instructions.
"""

# %%
show("kernels/xtrain_kernels/vectors.py:across_warp")

# %% [markdown]
"""
And here is its softmax. The outer function builds a kernel for each `vector`, the 4 of your loads.
`scale` multiplies the scores. With `causal`, only the first `visible` of a row count:
`count_from` lists a Vec's columns, and `where` picks, element by element, minus infinity for the
hidden ones. `quotient` is `//`, and `LOWEST` a very negative number.
"""

# %%
show("kernels/xtrain_kernels/softmax.py:softmax")

# %% [markdown]
"""
It has two loops to your three. The first finds the top and the sum together: whenever the top
rises, it shrinks the sum so far to match. ([Lesson 14](t14_flash_attention.ipynb) is built on that
trick.) The engine's LayerNorm comes from `rowwise.py`, which keeps a row in Vecs as you did.

## Predict, then count

The simulator can run that very source. A **request** is one load or store by a whole warp, and a
**transaction** is one of lesson 1's 32-byte sectors that a request touches.

1. From exercise 4 to exercise 6, by what factor do the requests fall? And the transactions?
2. What share of your loads does the engine's kernel save?
"""

# %%
x = np.random.default_rng(0).standard_normal((4, 256), np.float32)
plain, vectors, engines = np.zeros((3, *x.shape), np.float32)
real = notation.engine("softmax.py").softmax(4)

counts = {
    "plain": simulator.launch(yours("t17.softmax"), 1, THREADS, x, plain),
    "four at a time": simulator.launch(
        yours("t17.vector_softmax"), 1, THREADS, x.ravel(), vectors.ravel(), 4, 256
    ),
    "the engine's": simulator.launch(
        real, 1, THREADS, x.ravel(), engines.ravel(), 4, 256, 1.0, False
    ),
}
simulator.table(counts, "loads", "requests", "transactions")
print("All three agree:", np.allclose(plain, engines) and np.allclose(vectors, engines))

# %% [markdown]
"""
Wide loads move the same sectors with a quarter of the instructions. The engine's kernel also saves
one of the three readings. (On a GPU, the later ones mostly come from the cache, of which the
simulator knows nothing.)

## What to keep

- A reduction of n numbers takes log₂ n rounds, if the threads share it.
- Within a warp, shuffle. Between warps, use shared memory and barriers, for one number a warp.
- Every thread must reach a barrier, and every lane a shuffle. One with no element brings a value
  that changes nothing.
- Subtract the top before `exp`, and the mean before squaring.

All of these kernels walked along rows. [Lesson 18](t18_memory.ipynb) has to go down columns.

## Papers

- Harris, *Optimizing Parallel Reduction in CUDA* (NVIDIA, 2007). The tree, improved step by step.
- Milakov and Gimelshein, *Online normalizer calculation for softmax* (2018). The engine's two
  loops.
- Ba, Kiros and Hinton, *Layer Normalization* (2016).
- Chan, Golub and LeVeque, *Algorithms for Computing the Sample Variance: Analysis and
  Recommendations* (1983). Why the short cut fails.
"""
