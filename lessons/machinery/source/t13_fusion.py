# %% [markdown]
"""
# 13. Fusion and the roofline

**Nearly all of a transformer's arithmetic is in its matmuls. So why does a step spend so
much of its time on everything else?**

Lesson 1 has the answer: everything else waits for memory. Adding a bias is one addition for each
number, but that number makes a whole round trip to get it. In this lesson you will learn to work
out, on paper, how long a step must take. Then you will shorten it by cancelling trips, first by
hand, and then see the engine do the same to plain code.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import linecache
from unittest import mock

import numpy as np
from numba import cuda

import xtrain
from lessons import check, draw, experiment, losses, recorded, show, swap, tiny_trainer, yours
from lessons.pictures import t13 as pictures
from xtrain import backend, ops
from xtrain.backend import cpu
from xtrain.diagnostics.profiler import profile
from xtrain.models.gpt2 import MLP

# %% [markdown]
"""
## Three trips, or one

Between its two matmuls, an MLP adds a bias and applies a bend. GPT-2's is GELU. We will use one
that is easier to do in your head: set the negative numbers to zero, which is called **ReLU**, and
then square. That makes three ops, and so three kernels.
"""

# %%
x, bias = np.float32([[1, -4], [-2, 1]]), np.float32([1, 2])

shifted = backend.elementwise(lambda x, bias: x + bias, x, bias)
positive = backend.elementwise(lambda x: np.maximum(x, 0), shifted)
backend.elementwise(lambda x: x * x, positive)

# %% [markdown]
"""
Follow the 1 in the top left corner. It is fetched, becomes 2, and is stored. The 2 is fetched,
stays 2, and is stored. It is fetched once more, becomes 4, and is stored. Nobody wanted `shifted`
or `positive`. They exist only because a thread's registers do not outlive its kernel.
"""

# %%
pictures.trips()

# %% [markdown]
"""
Doing several ops in one kernel is called **fusion**. The arithmetic is the same, and the traffic is
a third. (The bias is tiny and stays in the cache, so we need not count it.)
"""

# %%
backend.elementwise(lambda x, bias: np.maximum(x + bias, 0) ** 2, x, bias)

# %% [markdown]
"""
## What is it worth?

A kernel has two jobs, its FLOPs and its bytes, and the GPU works on both at once. So it cannot
finish before the slower of the two is done. Draw that limit against lesson 3's arithmetic
intensity, the FLOPs for each byte, and you get a shape like a roof: the **roofline**.

Here it is for our round-numbered GPU, with its 3 trillion bytes a second. Its tensor cores, which
lesson 12 put to work, do 600 trillion FLOPs a second.
"""

# %%
pictures.roofline(flop_rate=600e12, bandwidth=3e12)

# %% [markdown]
"""
No kernel can be above the line. Under the sloping part it is memory-bound, and only fewer bytes
will help. Under the flat part it is **compute-bound**, and only fewer FLOPs will. The corner is at
200 FLOPs a byte. Our three kernels each do one FLOP for four bytes of bf16, and fusing them moves
them to the right, where the roof is higher. They are still hundreds of times short of the corner,
which means that we could fuse in much more arithmetic and pay nothing for it.

### Exercise 1: least_seconds

`kernels` is a list of pairs `(flops, bytes)`. They run one after another, on a GPU that does
`flop_rate` FLOPs and moves `bandwidth` bytes each second. Return the least time that they can take.
"""


# %%
def least_seconds(kernels, flop_rate, bandwidth):
    raise NotImplementedError  # one line


# %%
check("t13.least_seconds", least_seconds)

# %% [markdown]
"""
Now try it on the real trainer. A **profiler** watches a program and lists where its effort goes.
Ours notes the bytes of every kernel in a step, and the FLOPs of every matmul. (The other kernels
have too few to matter.) Those counts do not need a GPU, so from your CPU we can work out what the
step would cost on the round-numbered GPU.
"""

# %%
estimate = yours("t13.least_seconds")
sizes = "model.width=128", "model.context=32", "train.batch=32", "model.bias=true"

for fused in ("false", "true"):
    trainer = tiny_trainer(*sizes, "compute.precision=bf16", f"compute.fused={fused}")
    entries = profile(trainer, repeats=1)
    for name, is_matmul in [("matmuls ", True), ("the rest", False)]:
        work = [(e.flops, e.bytes) for e in entries if (e.flops > 0) == is_matmul]
        megabytes, seconds = sum(b for _, b in work) / 1e6, estimate(work, 600e12, 3e12)
        print(f"fused = {fused:5}  {name}: {megabytes:4.0f} MB, {seconds * 1e6:5.1f} microseconds")

# %% [markdown]
"""
There is the answer to the opening question. Unfused, "the rest" has next to no arithmetic, and yet
it takes longer than the matmuls, because it moves more bytes. Fusion hardly touches the matmuls,
and removes most of the rest. Real kernels take longer than this, small ones above all. The estimate
tells you where to look, and when to stop: a kernel that is near the roof cannot be improved, only
avoided.

## Fusing the way back

The tape keeps what each op's backward will need, and then runs a kernel or more for each op. A
fused op has to do better than that, and it has a problem: its backward needs `positive`, which it
never stored.

The answer is to **recompute** it. Backward has `x` and `bias`, and working out `positive` again
takes two FLOPs, which in a memory-bound kernel are free. So fusion saves memory as well as time.
Done for whole layers, this trade of arithmetic for bytes is called **activation checkpointing**,
and it will also carry the whole of lesson 14. (It pays only where arithmetic is cheap. On a CPU,
GELU's exponential is costly, so the engine's plain `Gelu` op does the opposite: it works out its
slope during forward, and keeps that in the place of its input.)

### Exercise 2: BiasBend

Write the op for `max(x + bias, 0) ** 2`, as in lesson 4. Each method must do all its arithmetic in
**one** call of `backend.elementwise`, and `forward` may keep nothing but its inputs.

Where `x + bias` is positive, the slope is `2 * (x + bias)`, and elsewhere it is 0. That goes for
`x` and for `bias` alike, so return the same array twice. The tape will sum the bias's over the
rows.
"""


# %%
class BiasBend(xtrain.Op):
    def forward(self, x, bias):
        raise NotImplementedError

    def backward(self, grad):
        raise NotImplementedError


# %%
check("t13.BiasBend", BiasBend)

# %% [markdown]
"""
Put it in the middle of the real model's MLP, and race it against its **reference implementation**:
the same computation, written plainly as three ordinary ops. The engine's own fusion is switched
off, so that the gain is all yours. The curves must agree, and the profiler will tell us what was
saved.
"""


# %%
def three_ops(x, bias):
    return ops.relu(x + bias) ** 2


def race(name, bend, fused):
    def forward(mlp, x):
        return mlp.down(bend(ops.linear(x, mlp.up.weight), mlp.up.bias))

    with swap(MLP, "forward", forward):
        trainer = tiny_trainer("model.bias=true", f"compute.fused={fused}")
        curve, entries = losses(trainer, 30), profile(trainer, repeats=1)
    calls, moved = sum(e.calls for e in entries), sum(e.bytes for e in entries)
    print(f"{name:9}  {calls} kernels and {moved / 1e3:,.0f} kB in a step")
    return curve, entries


bends = {"three ops": three_ops, "one op": yours("t13.BiasBend").apply}
curves = {name: race(name, bend, fused="false")[0] for name, bend in bends.items()}
draw.curves(curves, same=True)

# %% [markdown]
"""
Of the step's many kernels only a few have gone, since we fused one place in the model. The engine
will shortly do the others.

## One trip, or none

Our fused kernel still fetches `x`, which the matmul before it has only just stored. But think back
to `naive`, your first GEMM in lesson 3. Just before its last line, the finished sum is in a
register. Why not do the bias and the bend right there? Here is that kernel, with `bias` as one more
argument, and a new last line.
"""


# %%
def gemm_then_bend(a, b, bias, c):
    row = cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y
    column = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if row < c.shape[0] and column < c.shape[1]:
        total = np.float32(0)
        for i in range(a.shape[1]):
            total += a[row, i] * b[i, column]
        c[row, column] = max(total + bias[column], 0) ** 2  # it was: c[row, column] = total


c = np.zeros((2, 2), np.float32)
backend.launch(gemm_then_bend, 1, (2, 2), x, np.eye(2, dtype=np.float32), bias, c)
c

# %% [markdown]
"""
The same four numbers as before, since we multiplied by the identity, and the bend has cost no
traffic at all. Work done on a matmul's result on its way out is an **epilogue**.

We cannot edit the last line of cuBLAS. But it has a sister library, **cuBLASLt**, with a menu of
epilogues: a bias, GELU, GELU's slope. You describe the whole problem first, and the library picks
one of its many kernels. The description and the choice together are a **plan**, which is slow to
make and quick to use, so the engine keeps each for the next step.

## The real thing

Fusing by hand costs you a backward pass for every new idea, and leaves a model that is hard to
read. Lesson 5's model has no such op in it. With `compute.fused`, which is the default, the engine
does the fusing, by one trick: **lazy evaluation**. An op waits. It launches nothing, and returns a
**lazy** tensor, which knows only its shape, its type and how it is to be made. Watch lesson 11's
`apply_formula` while we call the three plain ops.
"""

# %%
plain = xtrain.tensor(x), xtrain.tensor(bias)
watching = mock.patch.object(cpu, "apply_formula", wraps=cpu.apply_formula)

with backend.use(device="cpu", cpu="numpy"), watching as launch:
    y = three_ops(*plain)
    print(f"{launch.call_count} launches: a {type(y).__name__} of shape {y.shape}")
    numbers = y.numpy()
    print(f"{launch.call_count} launch:   {numbers.tolist()}")

# %% [markdown]
"""
Nothing runs until somebody needs the numbers, and by then the engine can see the whole **chain**.
Each of its ops is one of lesson 4's `Rule`s, so the formulas for their values join into one, which
is your `forward`. Their gradients join into another, which recomputes the middle, and that is your
`backward`. (So take care when you time an op: one whose result is never read never runs.)

Other ops look at what their lazy inputs are going to do, and take over that work. Such an op is
marked `@fusable`. Here is one that you read in lesson 5.
"""

# %%
show("xtrain/ops/norms.py:standardize")

# %% [markdown]
"""
Run as it stands, that is a trip through memory for each op. But it is only the reference
implementation, which says plainly what is computed. The mark lets the engine first ask a
**pattern**, a function that looks at the lazy input and may offer a faster way. These are the main
ones.

| This op | Takes over | So this is never stored |
|---|---|---|
| An elementwise op | The chain before it | Every value in the middle |
| A norm | The chain before it, and it joins the chain after | The standardized row, before its weight |
| A linear layer | Its bias and its activation, as an epilogue | The sum before the bias |
| The loss | The model's last linear layer | The whole batch's logits |

A norm works along a row, and can still join a chain, if one group of threads holds the whole row.
The largest prize is the loss, whose input has a number for every token and every entry in the
vocabulary. It takes a few thousand rows at a time through the last matmul, the loss and their
backward, so that the whole batch's logits never exist at once.

Run the race again with the engine's fusion on. The profiler notes which ops ran as one, and the
line of the model that asked for the last of them.
"""

# %%
race("one op", bends["one op"], fused="true")
_, entries = race("three ops", three_ops, fused="true")

print()
for fused, source in sorted({(e.fused, e.source) for e in entries if e.fused}):
    file, _, line = source.rpartition(":")
    print(f"{fused:33}", linecache.getline(file, int(line)).strip() if source else "(the loss)")

# %% [markdown]
"""
The three plain ops have caught up with yours, and passed it: their backward kernel also sums the
bias's gradient, which yours left to the tape. Find them in the list, as `add, relu, power`. The far
larger fall in the count of kernels comes from the other lines. `norm, multiply, add` is a
LayerNorm, with its weight and its bias. Each has taken the `add` before it, which is an addition to
the residual stream or, for the first, of the positions. Two have also taken the `bias` of the
linear layer before that. For a model of your own,
`python -m xtrain.train quickstart train.profile=true` prints such a list, and names the costliest
pass that was *not* fused.

## Predict, then measure

The experiment trains with `compute.fused = false` and `true`, measures the machine's own roof, and
puts both steps under it.

1. Which way does fusion move a step on the roofline: up, right, or both?
2. The step's time is split into the matmuls and the rest. Which of the two will shrink? Could the
   other one grow?
3. On a CPU, NumPy still evaluates a fused formula one operation at a time, though on pieces small
   enough for the cache. Will it gain as much as a GPU?
"""

# %%
experiment("t13")

# %%
recorded("t13")

# %% [markdown]
"""
The same FLOPs on fewer bytes is a move to the right, and in less time is a move up. On the GPU the
rest shrinks to a fifth, and yet the step is only about twice as fast. That is Amdahl's law again:
the matmuls are now most of it. They even grow a little, since the epilogues' work counts as
theirs. (The bars come from a separate run under the profiler, whose watching takes time, so they
need not add up to the table's milliseconds.)

On a CPU the step moves right just as surely, since that is a matter of counting. How far it moves
up is another matter. NumPy keeps nothing in registers from one operation to the next, so the bytes
that we count as saved still go to the cache and back, and recomputing is not free. There are far
fewer calls for Python to make, but expect a smaller gain. On a busy machine it can be lost in the
noise, and the fused step may even come out behind.

A whole step lies below the roof even if each of its kernels touches it, for the reason that you met
in exercise 1: while a memory-bound kernel runs, the tensor cores stand idle, and that time is never
made up.

## What to keep

- A kernel takes at least the longer of its FLOPs' time and its bytes' time.
- Fusion keeps values in registers from one op to the next. It saves bytes, and no arithmetic.
- In a memory-bound kernel, recomputing is cheaper than remembering.
- An epilogue gets small ops done as a matmul stores its result.
- A lazy op can be fused with what comes next, so a model can be plain and fast.

How does an op wait, and how does the engine find a chain? In [lesson 20](t20_patterns.ipynb) you
build that machinery yourself.

## Papers

- Williams, Waterman and Patterson, *Roofline: An Insightful Visual Performance Model for Multicore
  Architectures* (2009).
- Ivanov, Dryden, Ben-Nun, Li and Hoefler, *Data Movement Is All You Need: A Case Study on
  Optimizing Transformers* (2021). Where a step's bytes go, and what fusion saves.
- Chen, Xu, Zhang and Guestrin, *Training Deep Nets with Sublinear Memory Cost* (2016). Recomputing
  in place of remembering, for whole layers.
"""
