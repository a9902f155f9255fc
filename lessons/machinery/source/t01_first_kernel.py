# %% [markdown]
"""
# 1. A first kernel

**A GPU can do tens of trillions of additions a second. How long does it take to add two arrays?**

The obvious answer is to divide their length by that rate, and it is wrong by a factor of about a
hundred. By the end of this lesson you will have written a GPU program, and you will know what it
really waits for.

Why begin there? This course takes apart xtrain, a program that teaches a **language model** to
guess how a text goes on. Such a program is called a **trainer**, and nearly all that it does is
arithmetic on large arrays. Most of what makes a trainer fast follows from this first lesson.

You do not need a GPU. A simulator runs the same code on your own processor, the CPU: slowly, but
with better error messages. Run each cell with Shift+Enter, starting with this one.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np
from numba import cuda

from lessons import check, experiment, recorded, show, yours
from lessons.pictures import t01 as pictures
from xtrain import backend

# %% [markdown]
"""
## Keep the body, lose the loop

Here is how you would add two arrays if you had never heard of NumPy's `+`.
"""

# %%
a = np.arange(10, dtype=np.float32)
b = np.full(10, 100, np.float32)
out = np.zeros(10, np.float32)

for i in range(10):
    out[i] = a[i] + b[i]
out

# %% [markdown]
"""
Look at what the loop does *not* need. Turn 7 never reads what turn 6 wrote. You could run the turns
backwards, or shuffled, or hand each to a different person, and get the same answer.

A GPU is a machine for loops like that. You write only the body, which is called a **kernel**. Then
you **launch** it, saying how many copies you want. Each running copy is a **thread**. All threads
run the same code on the same arguments, and they differ in one way only: each can ask for its own
number. That number takes the place of `i`.

The smallest useful kernel has each thread write its number down. `backend` is the part of xtrain
that runs things on a CPU or a GPU, and `backend.launch` takes the kernel, two counts that we will
come to, and the kernel's arguments. A kernel returns nothing, so you hand it an array to write
into.
"""


# %%
def sign_in(out):
    i = cuda.threadIdx.x  # "which thread am I?"
    out[i] = i


out = np.full(10, -1, np.float32)
backend.launch(sign_in, 1, 4, out)
out

# %% [markdown]
"""
We asked for four threads, so four elements were written. There is no loop anywhere. On a GPU, the
library numba would compile this very function to the GPU's machine code. (CUDA is NVIDIA's name for
this way of programming. Its manuals call the GPU the **device**, and the CPU the **host**.)

## Threads come in blocks

A GPU is not one huge processor. It is about a hundred small ones, called **streaming
multiprocessors**, or **SMs**, and work is dealt out to them in packets. A packet is a **block** of
at most 1,024 threads. All the blocks of one launch make up the **grid**. Those were the two counts:
1 block, of 4 threads.

So a thread's address has two parts, like a seat in a train: the carriage and the seat in it.

| A thread asks | and learns |
|---|---|
| `cuda.blockIdx.x` | which block it is in |
| `cuda.threadIdx.x` | which thread it is, *within that block* |
| `cuda.blockDim.x` | how many threads a block has |
| `cuda.gridDim.x` | how many blocks there are |

To cover 10 elements with blocks of 4 we need 3 blocks. Find the thread that should take element 6,
and work out how it gets 6 from what it can ask.
"""

# %%
pictures.threads(elements=10, block=4)

# %% [markdown]
"""
It is thread 2 of block 1. One whole block of 4 comes before it, so its element is 1 × 4 + 2.

Now look at the right-hand end. Blocks are all the same size, so we launched 12 threads for 10
elements, and two have nothing to do. They run anyway. If they write to `out[10]` and `out[11]`, a
GPU will not stop them: they overwrite whatever lies next in memory, and some other array goes wrong
much later. Nearly every kernel therefore has a **guard**, an `if` that keeps the spare threads
idle.

A kernel is written in Python, but the compiler takes only a plain part of the language. The checks
hold you to these rules, and use the real compiler if it is installed.

- Work on one number at a time, with arithmetic, `if` and loops. A whole row, such as `a[0:4] * 2`,
  is not allowed.
- Call `math`'s functions, `min` and `max`, but none of NumPy's. Types such as `np.float32` are
  fine.
- Build no lists, dictionaries or generators, since a thread cannot ask for new memory.
- Mark any helper function of your own with `@cuda.jit(device=True)`.

### Exercise 1: add

Write the kernel that sets `out[i] = a[i] + b[i]`. It must work for any length and any size of
block. The length is `out.shape[0]`. Then run the check below it, which will tell you what is wrong,
if anything is.
"""


# %%
def add(a, b, out):
    raise NotImplementedError  # about three lines


# %%
check("t01.add", add)

# %% [markdown]
"""
Launching it is a matter of counting blocks, rounding up. In this course `yours(...)` fetches your
answer once it has passed. Until then it lends you the solution, so that you can always read on.
"""

# %%
threads = 4
blocks = (len(a) + threads - 1) // threads
backend.launch(yours("t01.add"), blocks, threads, a, b, out)
out

# %% [markdown]
"""
## What the kernel waits for

The arrays live in the GPU's main memory, called **global memory**, which sits on separate chips
beside the processor. (On a large GPU they are **HBM**, high-bandwidth memory.) Every number has to
travel in to be added, and every sum has to travel back. Count the traffic for one element. A
`float32` is 4 bytes, and we read two and write one: **12 bytes for one addition**.

The rate at which memory can move bytes is its **bandwidth**. Take a GPU with round numbers, close
to those of a large one today, and ask how long each half of the job would take alone.
"""

# %%
additions_per_second = 30e12
bytes_per_second = 3e12
n = 1_000_000_000

print(f"the additions: {n / additions_per_second * 1e3:.2f} ms")
print(f"the traffic:   {12 * n / bytes_per_second * 1e3:.2f} ms")

# %% [markdown]
"""
There is the factor of a hundred. The adders stand idle 99% of the time, waiting for numbers. Such a
kernel is **memory-bound**: cleverer arithmetic cannot speed it up, and extra arithmetic is free.
This also tells us how to judge it. We count the gigabytes it moves each second (GB/s), and compare
that with a plain copy, which does nothing *but* move bytes.

## Neighbours should read neighbours

If memory is the limit, it matters how we ask for it. Two facts about the hardware decide that.

1. The threads of a block run in groups of 32, called **warps**. A warp executes one instruction for
   all its threads at once, so 32 reads go to memory together.
2. Memory does not hand out single numbers. It hands out **sectors** of 32 bytes, eight `float32`s
   in a row, whether you wanted all eight or only one.

Here are eight threads of a warp, reading eight numbers in two ways.
"""

# %%
pictures.sectors()

# %% [markdown]
"""
The same number of useful bytes, and four times the traffic. With a wider gap it would be eight
times. When neighbouring threads read neighbouring addresses, we say that the reads are
**coalesced**. This is the opposite of how you would share a job among people, or among the cores of
a CPU, where each takes one long stretch.

### Exercise 2: more elements than threads

Write `scale`, which sets `out[i] = factor * x[i]`. This time the grid may be *smaller* than the
array, so a thread needs a loop and takes several elements. Every element must be written once, and
the reads must be coalesced: at each turn of the loop, neighbouring threads take neighbouring
elements.

Think of dealing cards round a table, not of cutting the pack into piles. The answer is known as a
**grid-stride loop**. The check counts the sectors that your warps touch, which it calls
**transactions**, and compares with the best answer.
"""


# %%
def scale(x, factor, out):
    raise NotImplementedError  # about four lines


# %%
check("t01.scale", scale)

# %% [markdown]
"""
## The real thing

A kernel in which each output depends only on the inputs at the same place is called
**elementwise**. A trainer needs dozens of them, and they differ only in the formula. So in xtrain,
which we will also call the **engine**, you give the formula alone. On a CPU NumPy evaluates it, and
on a GPU it becomes the body of a kernel like yours. Here it is at work. (`lambda a, b: ...` is
Python for a small function with no name.)
"""

# %%
backend.elementwise(lambda a, b: 2 * a + b, a, b)

# %% [markdown]
"""
That whole formula is one kernel. Done as two, `2 * a` would travel out to memory and straight back
in: 20 bytes an element instead of 12. Lesson 13 makes a great deal of this.

Here is the kernel that a GPU runs for it. `show` fetches it from the engine's source.
"""

# %%
show("kernels/xtrain_kernels/elementwise.py:elementwise", start="@kernel", stop="return run")

# %% [markdown]
"""
There are your `i` and your guard, for blocks of 256 threads. The line that starts with `@` tells
the compiler that size, and the word after each argument's colon only names its type. `apply` loads
a few neighbours from each input, works out the formula, and stores the results. Real source always
has options that do not concern us yet, such as `unless` here. Read it for the idea of the lesson,
and let the rest go by.

The experiment times the engine's addition, a copy, and the two kernels below. The first solves
exercise 1, and the second does the same sums, but with the roles of block and thread exchanged.
"""

# %%
show("experiments/t01_first_kernel.py:add", "experiments/t01_first_kernel.py:add_scattered")

# %% [markdown]
"""
## Predict, then measure

Write down your guesses before you run the next cell. A wrong guess teaches more than a plot alone.

1. On long arrays, what share of a copy's bandwidth will `add` reach? And `add_scattered`?
2. A launch costs Python some microseconds, however little the kernel does. What will that do to the
   GB/s of an array of a thousand elements?

The first result is from the machine that ran this notebook. Without a GPU it can time only NumPy,
and says what it left out. The second was recorded on a GPU, and names the GPU.
"""

# %%
experiment("t01")

# %%
recorded("t01")

# %% [markdown]
"""
Both axes of the curves are **logarithmic**: equal distances stand for equal *factors*, so that a
thousand and a billion fit on one plot. Many plots in this course are drawn so.

On a CPU the addition may well beat the copy, since there the engine copies a piece at a time from
Python. The ceiling that matters here is the GPU's.

Read the curves from the left. A thousand elements are 12 kB, which our round-numbered GPU moves in
four *nano*seconds, so the time is all launch. While that is so, twice the elements take the same
time, and the curve climbs in a straight line. It levels off only when memory has become the limit.
See how many elements that takes, and then compare the heights at which the first kernel and the
scattered one level off. They do the same additions, and differ only in which thread reads what. (A
hump on the way means that those arrays fit in a small, fast memory inside the processor. Lesson 2
comes back to it.)

If the first kernel falls short of the engine's on long arrays, it is for the same kind of reason:
each of its threads asks for 4 bytes at a time, and the engine's ask for 16. On short arrays it is
the engine that lags, because its Python does more before each launch.

## What to keep

- A kernel is the body of a loop. A thread works out its `i` from its block and its place in the
  block, and guards against the edge.
- Simple kernels wait for memory. Count bytes, not additions.
- Neighbouring threads should touch neighbouring addresses.
- A launch has a fixed price, so small kernels waste the GPU.

So far memory has been one long row. [Lesson 2](t02_tensors.ipynb) keeps a matrix in it.

## Papers

- Nickolls, Buck, Garland and Skadron, *Scalable Parallel Programming with CUDA* (2008). Threads,
  blocks and grids.
- Lindholm, Nickolls, Oberman and Montrym, *NVIDIA Tesla: A Unified Graphics and Computing
  Architecture* (2008). SMs and warps.
- Williams, Waterman and Patterson, *Roofline: An Insightful Visual Performance Model for Multicore
  Architectures* (2009). Counting bytes against arithmetic.
"""
