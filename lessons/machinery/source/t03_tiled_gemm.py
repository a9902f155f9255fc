# %% [markdown]
"""
# 3. The tiled matmul

**Adding two arrays left the GPU 99% idle. Is there any job that can keep it busy?**

There is, and happily it is the job on which a trainer spends most of its arithmetic: multiplying
matrices. But the obvious kernel throws the chance away. You will write the obvious one, see what it
wastes, and write a better one. Then your kernel will do every matrix multiplication in a step of
the real trainer.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np
from numba import cuda

from lessons import check, experiment, recorded, show, simulator, tiny_trainer, yours
from lessons.pictures import t03 as pictures
from xtrain import backend

# %% [markdown]
"""
## One thread, one result

In `c = a @ b`, the matrix `a` has shape (m, k), `b` has (k, n) and `c` has (m, n). Each element of
`c` comes from one row of `a` and one column of `b`: multiply them pair by pair, and add up. A
matrix multiplication is a **matmul** for short, and libraries call its kernel a **GEMM**, for
"general matrix multiply".
"""

# %%
pictures.one_result()

# %% [markdown]
"""
No element of `c` depends on another, so each can have a thread of its own, laid out in two
dimensions as in lesson 2.

### Exercise 1: naive

Write that kernel. Take the column from `.x` and the row from `.y`. Keep the running sum in a local
variable, and store it once at the end: local variables live in **registers**, the thread's private
scraps of storage inside the processor, which cost nothing to reach.

It is naive because it shares nothing. But by taking the column from `.x` you already apply lesson
1: neighbouring threads read neighbours in `b`. So in xtrain's ladder of kernels, which we come to
below, yours is the second rung, *coalesced*. The rung called *naive* gets even that wrong.
"""


# %%
def naive(a, b, c):
    raise NotImplementedError  # about seven lines


# %%
check("t03.naive", naive)

# %% [markdown]
"""
## Count the bytes again

One multiplication or addition is a **FLOP**, a floating-point operation. A matmul does 2·m·n·k of
them. The ratio that decides what a kernel waits for is FLOPs per byte of traffic, its **arithmetic
intensity**.

Let us give lesson 1's round-numbered GPU 60 trillion FLOPs a second (it can do a multiplication
along with each addition). Its memory moves 3 trillion bytes. So a kernel must do 20 FLOPs for each
byte, or the arithmetic waits.
"""

# %%
n = 4096  # all three matrices are n x n
flops = 2 * n**3

print("each matrix travels once:", round(flops / (3 * n * n * 4)), "FLOPs a byte")
print("exercise 1:              ", flops / (n * n * 2 * n * 4), "FLOPs a byte")

# %% [markdown]
"""
The *problem* has far more than the 20 we need. The *kernel* has a quarter of one, because each of
its n² threads fetches a whole row and a whole column for itself. The thread next door fetches the
very same row. In all, every number is asked for 4,096 times. Caches soften that, but we can do
better than hope.

## Fetch once, use many times

Each SM has a small scratchpad, some tens of kilobytes for a block, called **shared
memory**. It is much faster than global memory, and all the threads of a block see the same one. So
a block can work like a study group with one trip to the library: everyone fetches one book, and
everyone reads them all.

A block owns a square of `c`, a **tile**. It needs a band of rows from `a` and a band of columns
from `b`. Those are too long for the scratchpad, so it takes them one tile at a time.
"""

# %%
pictures.tiles()

# %% [markdown]
"""
This works because a long sum can be done in pieces. Check it for the green tile:
"""

# %%
a, b = np.random.default_rng(0).integers(0, 5, (2, 6, 6))

total = np.zeros((2, 2), int)
for start in (0, 2, 4):
    a_tile, b_tile = a[2:4, start : start + 2], b[start : start + 2, 2:4]
    total += a_tile @ b_tile
    print(f"after the tiles at {start}:", total.tolist())
print("(a @ b)[2:4, 2:4]:   ", (a @ b)[2:4, 2:4].tolist())

# %% [markdown]
"""
In each round a thread fetches two numbers, one for each tile, and then does a whole tile's width of
multiplying and adding. With tiles 16 wide, the traffic falls sixteenfold.

## Wait for the others

There is a catch. A thread now reads numbers that *other* threads fetched, and nothing says that
those have run yet. Here is the danger at its smallest. Four threads reverse four numbers: each puts
one in shared memory, and takes out another.
"""


# %%
def reverse(x, out, wait):
    shared = cuda.shared.array(4, np.float32)  # one array for the whole block
    i = cuda.threadIdx.x
    shared[i] = 0
    cuda.syncthreads()  # a clean slate, so that the mistake is easy to see

    shared[i] = x[i]
    if wait:
        cuda.syncthreads()
    out[i] = shared[3 - i]


x, out = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
for wait in (False, True):
    backend.launch(reverse, 1, 4, x, out, wait)
    print(f"{wait=}:", out)

# %% [markdown]
"""
Without waiting, the early threads found zeros where their partners had not yet written. Which ones
lose depends on timing, so it may differ from run to run. This is a **race**. The cure is
`cuda.syncthreads()`, a **barrier**: no thread of the block passes it until all have reached it.

A race can also give the right answer by luck, for years. So the checks use the course's own
`simulator`, which looks for the missing barrier itself, and finds it every time.
"""

# %%
try:
    simulator.launch(reverse, 1, 4, x, out, False)
except simulator.Fault as fault:
    print(fault)

# %% [markdown]
"""
At a barrier, "all" is meant strictly, and that changes how we guard the edges. A thread whose
element lies outside `c` cannot just leave. The others wait for it at the barrier, and they need the
numbers that it was to fetch. So it stays and helps. Where a tile hangs over the edge of `a` or `b`,
we fill it with zeros, which add nothing to a sum.

### Exercise 2: tiled

Finish the kernel. For each `start` in `range(0, k, TILE)`:

1. Fetch one element of each tile, the one at `[y, x]`, or 0 if that lies outside the matrix. The
   tile of `a` covers this block's rows, from column `start` on. The tile of `b` covers this block's
   columns, from row `start` on.
2. Wait until the tiles are whole.
3. Add row `y` of `a_tile` times column `x` of `b_tile` to your total.
4. Wait again. (Why? What would a quick thread do next?)

Then store the total, if your element exists. (The compiler must know a shared array's shape, so
that is always numbers, or names from outside the kernel, with no arithmetic.) Our tiles are small
because the simulator is slow. If you have a GPU, the check also times your kernel on it: expect
little from blocks of 16 threads.
"""

# %%
TILE = 4  # a block is TILE x TILE threads


def tiled(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), np.float32)
    b_tile = cuda.shared.array((TILE, TILE), np.float32)
    m, k, n = a.shape[0], a.shape[1], b.shape[1]
    y, x = cuda.threadIdx.y, cuda.threadIdx.x
    row, column = cuda.blockIdx.y * TILE + y, cuda.blockIdx.x * TILE + x
    raise NotImplementedError  # about ten lines


# %%
check("t03.tiled", tiled)

# %% [markdown]
"""
The simulator also counts. With tiles 4 wide, a quarter of the loads from global memory should be
left. See where the others went.
"""

# %%
a, b, c = np.ones((3, 8, 8), np.float32)
counts = {
    name: simulator.launch(yours(f"t03.{name}"), (2, 2), (TILE, TILE), a, b, c)
    for name in ("naive", "tiled")
}
simulator.table(counts, "loads", "shared_loads", "barriers")

# %% [markdown]
"""
## Your kernel, in the real trainer

Part II opens the trainer up. For now it is a box. It holds a model that guesses the
next character of a text, and in one **step** it scores some guesses and works out how to improve
them. The score is called the **loss**, and lower is better. `tiny_trainer` builds the real trainer
at a toy size. Strings such as `"model.width=4"` are its settings, and these ones make it smaller
still, for the simulator's sake.

The trainer lets us supply the function that does its matmuls. It hands over stacks of
matrices, many of them transposed views, and we launch your kernel on each. Then we take the same
step with NumPy's matmul, and compare.
"""

# %%
kernel, shapes = yours("t03.tiled"), []


def my_gemm(a, b, c):
    m, n = c.shape[1:]
    grid = (n + TILE - 1) // TILE, (m + TILE - 1) // TILE
    for i in range(len(c)):
        simulator.launch(kernel, grid, (TILE, TILE), a[i], b[i], c[i])
        shapes.append((a[i].shape, b[i].shape))


tiny = "model.width=4", "model.heads=1", "model.hidden=6", "model.context=3", "train.batch=1"
for name, gemm in [("NumPy", None), ("the kernel", my_gemm)]:
    trainer = tiny_trainer(*tiny, text="abracadabra", gemm=gemm)
    trainer.step()
    found = trainer.metrics()
    print(f"{name:10}  loss {found['loss']:.5f}  size of the correction {found['grad_norm']:.5f}")
print(len(shapes), "products, the first of shapes", *shapes[0])

# %% [markdown]
"""
The two agree, and few of those shapes were whole numbers of tiles, so the edges were tested too.

## The real thing

xtrain's own tiled kernel is yours with wider tiles and two small extras. A grid can have a third
direction, `.z`, and here that picks a matrix from the stack. And two factors, `alpha` and `beta`,
let it add to what `c` already holds. (Its grid is also turned, with rows along `blockIdx.x`, where
CUDA allows far more blocks. **NaN**, in the comment, is "not a number": the float that 0 / 0 gives,
which spoils every sum that it enters.)

It is not the fastest kernel in the project. Its job is to be simple enough to trust, so that faster
ones can be checked against it. Such a version is called a **reference implementation**.
"""

# %%
show("kernels/xtrain_kernels/gemm_tiled.py:gemm_tiled")

# %% [markdown]
"""
It is the third rung of a ladder, in `kernels/xtrain_kernels/ladder/`, where `tiled.py` leads to it.
Each rung removes what the one below was waiting for.

| Rung | The idea |
|---|---|
| naive | One thread for each result. A block is a flat row of 1,024 threads, and each takes its *row* from `threadIdx.x % 32` and its column from `threadIdx.x // 32`. So a warp has 32 different rows, and its reads of `a` are scattered |
| coalesced | The `%` and the `//` change places, so a warp has one row and neighbouring columns. This is the idea of your exercise 1 |
| tiled | Exercise 2: share what is fetched from global memory |
| register-tiled | The same trick once more. A thread owns 8 × 8 results, so 16 numbers read from shared memory feed 64 multiplications |
| tensor-core | Use the GPU's **tensor cores**, circuits that multiply whole small matrices in one instruction. They take bfloat16, a 16-bit number that lesson 12 explains |
| warp-group, tma, warp-specialised, persistent | Only on NVIDIA's Hopper GPUs, such as the H100. They keep the tensor cores fed: these read shared memory by themselves, a unit called the Tensor Memory Accelerator (**TMA**) does the copying, one warp does nothing but direct it, and the next tile's loads start before this tile is stored |

## Predict, then measure

The yardstick is **cuBLAS**, NVIDIA's own library of matrix routines, and speed is in GFLOP/s,
billions of FLOPs a second. Without a GPU, the experiment climbs the first two rungs as plain loops
on the CPU, beside the library that NumPy itself calls for `@`. A library of this kind is called a
BLAS. There the second rung is named *along rows*. The `error` column says how far each matmul is
from one made with more digits: it is only rounding.

1. The first two rungs do the same arithmetic in a different order. What is the order worth: 10%,
   twice, ten times?
2. Tiles of 16 cut the traffic sixteenfold. Will the kernel be sixteen times faster than the rung
   below?
"""

# %%
experiment("t03")

# %%
recorded("t03")

# %% [markdown]
"""
On the GPU, the first gain is lesson 1's coalescing and nothing else: the same arithmetic, with
neighbours reading neighbours. A CPU gains from that order too, since it also fetches memory in
pieces, and can work on several neighbours in one instruction.

If tiling gained less than you guessed, there are two reasons. The cache was already saving the rung
below from much of its traffic. And look at your inner loop: it still reads two numbers for each
multiplication. They now come from shared memory, but that has a bandwidth too. Removing one limit
shows you the next, which is why there is a fourth rung.

Take care with the bars from the fifth rung on. They are shares of what cuBLAS does *with the tensor
cores*, a far higher mark, so a bar can be shorter though the kernel is much faster. Compare the
GFLOP/s. And the last two pass 100% in a short burst, at this one size. Under sustained load the top
rung and cuBLAS are about level, as [lesson 21](t21_hopper.ipynb) shows.

## What to keep

- A matmul has enough arithmetic for each byte to keep a GPU busy, but only if fetched
  numbers are reused.
- A block reuses them through shared memory, one tile at a time.
- Threads that share need barriers: one before reading, and one before overwriting.
- At an edge, fill with zeros and stay for the barrier.

## As others write it

Most kernels are written in CUDA C++. Here is exercise 2 in that language, and you can read all of
it already. `__global__` marks a kernel, and an array is a bare pointer, so lesson 2's strides are
written out.

```cuda
constexpr int TILE = 16;

__global__ void tiled(const float* a, const float* b, float* c, int m, int n, int k) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int y = threadIdx.y, x = threadIdx.x;
    int row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float total = 0;
    for (int start = 0; start < k; start += TILE) {
        a_tile[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
        b_tile[y][x] = start + y < k && column < n ? b[(start + y) * n + column] : 0;
        __syncthreads();
        for (int i = 0; i < TILE; i++) total += a_tile[y][i] * b_tile[i][x];
        __syncthreads();
    }
    if (row < m && column < n) c[row * n + column] = total;
}
// Its launch: tiled<<<grid, dim3(TILE, TILE)>>>(a, b, c, m, n, k);
```

Most models are written with the library PyTorch, whose tensors are those of lesson 2.

```python
import torch

x = torch.arange(12.0).reshape(3, 4)  # x.to("cuda") would copy it to the GPU
assert x.stride() == (4, 1) and x.T.stride() == (1, 4)
assert not x.T.is_contiguous()  # x.T.contiguous() launches your `pack`
y = x @ x.T  # on a GPU, a call to cuBLAS
```

That ends part I. How did the trainer work out its correction? Part II opens the box, starting with
[lesson 4](t04_autograd.ipynb). You climb the rest of the ladder in part IV, and if kernels are what
you came for, you can go there now, to [lesson 17](t17_reductions.ipynb).

## Papers

- Lam, Rothberg and Wolf, *The Cache Performance and Optimizations of Blocked Algorithms* (1991).
  Tiles, on a CPU.
- Hong and Kung, *I/O Complexity: The Red-Blue Pebble Game* (1981). The least traffic that a matmul
  needs, given a scratchpad of some size.
- Volkov and Demmel, *Benchmarking GPUs to Tune Dense Linear Algebra* (2008).
"""
