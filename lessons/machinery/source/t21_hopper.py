# %% [markdown]
"""
# 21. The Hopper GEMM

**Lesson 19's last rung uses the tensor cores, and still falls well short of cuBLAS.
What are they waiting for?**

For their numbers. **Hopper** is the design of the H100 and the H200, and its tensor cores are so
fast that the whole art is in feeding them. The engine's top kernel does that with three ideas: an
order of tiles that suits the cache, a layout that suits the banks, and a ring that lets one warp
load while others multiply.

Our simulator has none of Hopper's instructions. So you will build each idea as a small model in
plain Python, and then find it in the real kernel. The models count misses and ticks. They do not
predict seconds.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import json

import numpy as np

import experiments
from lessons import check, show, yours
from lessons.pictures import t21 as pictures
from lessons.ring import STAGE_BYTES, Card

# %% [markdown]
"""
## Which tile next?

Between global memory and the SMs lies the **L2 cache**, some tens of megabytes that all
blocks share. It keeps what was read lately. A read that it cannot serve is a **miss**.

The tile of `c` at `(row, column)` needs a **strip** of `a`, which is all of that tile's rows, and a
strip of `b`, all of its columns. Tiles in one row share the first, and tiles in one column share
the second. The tiles may be done in any order, and the order decides whether a strip is still in
the cache when it is wanted again.
"""

# %%
pictures.orders()

# %% [markdown]
"""
### Exercise 1: misses

Model the cache. It starts empty, and holds `capacity` strips. Each tile in the list uses its strip
of `a`, and then its strip of `b`. To make room, the cache drops the strip that was *used* longest
ago. Return the number of misses.
"""


# %%
def misses(tiles, capacity):
    raise NotImplementedError  # about eleven lines


# %%
check("t21.misses", misses)

# %% [markdown]
"""
### Exercise 2: tile_at

There are `down` × `across` tiles. Return the `(row, column)` of the one that comes at place
`number`, in **bands** of `band` rows, as on the right of the picture. A block knows only its
number, so work it out from that. The last band may have fewer rows. Any order passes that does
every tile and misses about as seldom.
"""


# %%
def tile_at(number, down, across, band):
    raise NotImplementedError  # about four lines


# %%
check("t21.tile_at", tile_at)

# %% [markdown]
"""
Take matrices of 8,192 × 8,192 in bfloat16, and tiles of 128 × 128. That is 64 × 64 tiles and 128
strips of 2 MB each, and we give the cache room for 20. **Predict:** how many misses does the order
row by row make, which is a band of 1? And is a taller band always better?
"""

# %%
count, place = yours("t21.misses"), yours("t21.tile_at")

for band in (1, 2, 4, 8, 16, 32):
    missed = count([place(n, 64, 64, band) for n in range(64 * 64)], 20)
    print(f"bands of {band:2}: {missed:5,} misses, {missed / 128:4.1f} for each strip")

# %% [markdown]
"""
Each band reads all of `b` once, so twice the height is about half the misses. That holds until the
band's own strips no longer fit. Then each is dropped just before its turn comes again, and we are
back where we began. The engine takes 8. (On a GPU, over a hundred tiles are under way at once, and
the cache keeps small pieces and not strips. The counts differ, but the reasoning holds.)

## Panels

In lesson 19 every thread fetched numbers, and the lanes held fragments of `a` and `b`. Hopper takes
both jobs away. Its Tensor Memory Accelerator, **TMA**, is told the corner of a 64 × 64 **panel**,
and brings it into shared memory by itself, with zeros for whatever lies past the matrix's edge. And
its instruction `wgmma` has a **warp group**, four warps, multiply straight from there.

So two pieces of hardware must agree on a layout, and it is lesson 18's swizzle. A panel's row is 64
bfloat16s, or 128 bytes, which covers the 32 banks exactly. It is cut into 8 **chunks** of 8
numbers, and chunk `c` of row `r` is kept at place `c ^ (r % 8)` of that row. The tensor cores want
the same chunk of eight rows at once. Here is chunk 2.
"""

# %%
pictures.swizzle()

# %% [markdown]
"""
### Exercise 3: fetch_panel

Play the part of TMA. Return the panel whose corner is `matrix[top, left]`, as the flat array of
4,096 numbers that shared memory would hold. Here no other swizzle will do, since the reader is
fixed.
"""


# %%
def fetch_panel(matrix, top, left):
    raise NotImplementedError  # about seven lines


# %%
check("t21.fetch_panel", fetch_panel)

# %%
matrix = np.zeros((64, 64), np.float32)
matrix[:8, 16:24] = 1  # chunk 2 of eight rows

for name, panel in [("plain", matrix), ("swizzled", yours("t21.fetch_panel")(matrix, 0, 0))]:
    words = np.unique(np.flatnonzero(panel) // 2)  # two bfloat16s to a word
    print(
        f"{name:8}  banks used: {len(set(words % 32)):2}   turns: {np.bincount(words % 32).max()}"
    )

# %% [markdown]
"""
## A barrier that does not stop you

`cuda.syncthreads()` does two things at once: it says "I am here", and it waits for everybody else.
While all the warps wait, the tensor cores stand still. Hopper's kernels use a barrier that parts
the two. It is a small counter in shared memory, called an **mbarrier**. One warp may **arrive** and
walk on, and another may **wait** without arriving.

Its life is a row of **phases**, numbered from 0. A phase ends when it has had `count` arrivals, and
the next begins at once. An arrival may also say "**expect** so many bytes", and then the phase
lasts until TMA has **delivered** those too.

The hardware does not keep the phase's number, only its **parity**: whether it is even or odd. Asked
whether a phase has ended, it says no if that phase has the parity of the one under way, and
otherwise yes. So on a new barrier, phase -1 has ended, which will be useful.

### Exercise 4: Barrier
"""


# %%
class Barrier:
    def __init__(self, count):
        raise NotImplementedError  # about twelve lines in all

    def arrive(self, expect=0):
        raise NotImplementedError

    def deliver(self, count):
        raise NotImplementedError

    def has_ended(self, phase):
        raise NotImplementedError


# %%
check("t21.Barrier", Barrier)

# %% [markdown]
"""
## The ring

Lesson 19 had two buffers. Now there are several, called **stages**, and each holds the panels for
one step along k. Step 0 goes in stage 0, step 1 in stage 1, and so on, round and round. Each time
round is a **lap**. And the warps take roles: the **producer** only loads, and the **consumers**
only multiply.

Two things must never happen: a stage is multiplied before its bytes have landed, or it is
overwritten while any warp still reads it. So give each stage two barriers, `full` and `empty`,
whose phases count the laps. One bit is enough, since each side waits for the other, and so no
barrier can get two phases ahead of a warp that watches it.

### Exercise 5: Ring

Each warp is a Python **generator**: a function that pauses at every `yield`. `card`, our model of
the GPU, resumes it when the thing that it yielded is over. It runs `load` once, and `multiply` once
for each of `card.warps` warps. There are `card.stages` stages.

| Write | To |
|---|---|
| `card.barrier(count)` | Make one of exercise 4's barriers |
| `yield card.wait(barrier, phase)` | Pause until that phase has ended |
| `card.copy(step, stage, barrier)` | Start a copy, and go on at once. When it lands, `STAGE_BYTES` are delivered to the barrier |
| `yield card.multiply(stage)` | Multiply this warp's share of the stage, which takes a while |

Who arrives at each barrier, and so what is its count? Which phase of `empty` does `load` need
before it fills a stage on lap 3, and on lap 0? The check tries slow copies and slow warps. It stops
at a race or a **deadlock**, where all wait for ever, and it wants `load` to run ahead.
"""


# %%
class Ring:
    def __init__(self, card):
        self.card = card
        raise NotImplementedError  # two lines

    def load(self, steps):
        raise NotImplementedError  # about five lines

    def multiply(self, steps):
        raise NotImplementedError  # about five lines


# %%
check("t21.Ring", Ring)

# %% [markdown]
"""
## Predict, then count

Let a copy take 5 ticks, with any number under way at once, and a multiplication take 2.

1. For what share of the time are the tensor cores busy with one stage? And with two?
2. How many stages keep them always busy? What do more buy?
"""

# %%
ring, barrier = yours("t21.Ring"), yours("t21.Barrier")


def run(stages, steps):
    card = Card(barrier, stages, warps=2, latency=lambda step: 5, work=lambda warp, step: 2)
    card.run(ring(card), steps)
    return card


for stages in range(1, 7):
    print(f"stages: {stages}   busy: {2 * 128 / run(stages, 128).now:.0%}")
pictures.timelines([run(2, 8), run(4, 8)])

# %% [markdown]
"""
A stage is taken for 7 ticks and gives 2 of work, so it takes 3½ stages to fill the time. More than
four buy nothing. The last 2% is the wait at the very start, which a short sum feels most: in the
picture it is 5 ticks of 21.

## The real thing

This is the ladder's rung with a producer warp. Giving warps such roles is
called **warp specialisation**. Skip to `if warp == WARPS`, and you will find your
`load`, and under it your `multiply`.

| There | Is |
|---|---|
| `is_full(step)`, `is_empty(step)` | The addresses of the two barriers of stage `step % STAGES` |
| `make_barrier`, `await_phase`, `arrive` | Exercise 4. `publish_barriers` holds everybody until they are made |
| `fetch` | Arrives, expecting the bytes, and asks TMA for six panels: 128 × 64 of `a`, and 64 × 256 of `b` |
| `multiply(total, step, warp >> 2)` | `wgmma`. `warp >> 2` is `warp // 4`, the group. `total` is this thread's 128 sums |
| `first_lane` | One lane speaks for its warp, so the counts are of warps |
| `tensor_maps=2` | TMA is given a description of each of two matrices |
"""

# %%
show("kernels/xtrain_kernels/ladder/warp_specialised.py:gemm_warp_specialised")

# %% [markdown]
"""
The top rung, `gemm/hopper.py`, hides the first copy's wait. It is **persistent**: it launches one
block for each SM, and each block does tile after tile. The ring never stops, so the producer
fetches the next tile's first steps while this one is being finished. And here is its `tile_at`.
`job - group.first_job` is your `number`, `quotient` is `//`, `_tiles` divides and rounds up, and a
tile is `HEIGHT` × `width`. (`group` is not a group of warps here, but one of several matmuls that
share a launch.)
"""

# %%
show("kernels/xtrain_kernels/gemm/jobs.py:job_in", start="down, across", stop="own, tail")

# %% [markdown]
"""
Here is what each rung bought on a real GPU, in a short burst, with cuBLAS timed afresh beside
each. Then comes the top rung under sustained load, on two squares and on the matmuls that train
GPT-2, the model of lesson 5. A TFLOP/s is a thousand of lesson 3's GFLOP/s.
"""

# %%
ladder = experiments.recorded("t03")
print(f"Recorded on an {ladder['machine']}, in TFLOP/s")
for rung in ladder["rungs"]:
    if rung["dtype"] == "bfloat16":
        print(f"{rung['rung']:16} {rung['gflops'] / 1e3:4.0f}  {rung['share']:4.0%} of cuBLAS")

sustained = json.loads((experiments.RESULTS / "benchmarks/gemm.json").read_text())
print(f"\nRecorded on an {sustained['machine']}, in TFLOP/s")
print(f"{'':26} {'m':>6} {'n':>6} {'k':>6}  cuBLAS  ours")
for row in sustained["rows"]:
    line = "{case:26} {m:6} {n:6} {k:6}  {cublas:6.0f}  {tensor_core:4.0f}  {share:4.0%}"
    print(line.format(**row))

# %% [markdown]
"""
The rungs from `warp-group` on all use the same instruction to multiply, so all that they gain is in
the feeding. Do not read the burst as a win over cuBLAS. Under sustained load the GPU is held back
by its power limit, and the two are about level: ours is ahead on some shapes, and behind on others.
Nor do these figures say what the bands alone are worth, since the top rung changes several things.

## What to keep

- The order of the tiles is free to choose. Choose one that uses a strip again while it is cached.
- TMA and the tensor cores share a swizzled layout, so no thread need touch an operand.
- With arriving parted from waiting, a warp waits only for the one thing that it needs.
- A ring needs enough stages to cover a copy's latency, and no more.

## As others write it

Few people write all this by hand. NVIDIA's C++ library **CUTLASS** has these parts ready made. And
in **Triton**, a language inside Python, you write what one *block* does to whole tiles. Its
compiler chooses the threads' shares, the swizzle, the barriers and the tensor cores' instructions.
What it leaves to you is what this part has taught you to choose: the tiles' size, their order and
the number of stages.

```python
import torch
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, n, TILE: tl.constexpr, BAND: tl.constexpr):  # n x n, in whole tiles
    row, column = tl.swizzle2d(tl.program_id(0), tl.program_id(1), n // TILE, n // TILE, BAND)
    rows, columns = row * TILE + tl.arange(0, TILE), column * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)  # lesson 19's sums in registers
    for start in range(0, n, TILE):
        steps = start + tl.arange(0, TILE)
        a_tile = tl.load(a + rows[:, None] * n + steps[None, :])
        b_tile = tl.load(b + steps[:, None] * n + columns[None, :])
        total = tl.dot(a_tile, b_tile, total)  # mma, or wgmma
    tl.store(c + rows[:, None] * n + columns[None, :], total)


a, b = torch.randn(2, 256, 256, dtype=torch.float16, device="cuda")
c = torch.empty(256, 256, device="cuda")
matmul[4, 4](a, b, c, 256, TILE=64, BAND=2, num_stages=4)  # swizzle2d is your tile_at
```

Lesson 17's reductions are `tl.sum` and `tl.max` there. In CUDA C++, your `warp_sum` keeps its
shape.

```cuda
__device__ float warp_sum(float value) {
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(0xffffffff, value, distance);
    return value;
}
```

That ends part IV. Fast kernels do not yet make a fast trainer, since a step is hundreds of them,
with Python in between. Part V finds what a whole step waits for, and
[lesson 10](t10_batched_attention.ipynb) begins with a `for` loop.

## Papers

- Lam, Rothberg and Wolf, *The Cache Performance and Optimizations of Blocked Algorithms* (1991).
- Dijkstra, *Cooperating Sequential Processes* (1965). The bounded buffer, which is your ring.
- Bauer, Cook and Khailany, *CudaDMA: Optimizing GPU Memory Bandwidth via Warp Specialization*
  (2011).
- Shah and others, *FlashAttention-3: Fast and Accurate Attention with Asynchrony and Low-precision*
  (2024). The same ring, under attention.
- NVIDIA's *Parallel Thread Execution ISA* defines `wgmma`, the swizzles, and this barrier,
  `mbarrier`.
"""
