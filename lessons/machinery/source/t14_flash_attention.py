# %% [markdown]
"""
# 14. Flash attention

**Attention gives a score to every pair of tokens. Can we get exactly the same answer without ever
storing the scores?**

It looks impossible, because a softmax cannot produce its first weight until it has seen its last
score. The way round is a few lines of school algebra, and it is a large part of why models can now
read whole books. You will work it by hand, write it as a kernel, and train a model with it.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import math

import numpy as np
from numba import cuda

import xtrain
from lessons import check, draw, experiment, losses, recorded, show, swap, tiny_trainer, yours
from lessons.pictures import t14 as pictures
from xtrain import backend, ops

# %% [markdown]
"""
## The array in the middle

For each head, `q`, `k`, `v` and the result are all `(T, size)`. Only the scores between them are
`(T, T)`. Here is what that means for one sequence in one layer of GPT-2, which has 12 heads of size
64, at two bytes a number.
"""

# %%
for T in (256, 1024, 8192, 65536):
    ends, middle = 12 * 4 * T * 64 * 2, 12 * T * T * 2
    print(f"T = {T:6,}   q, k, v, result: {ends / 1e6:5.1f} MB   scores: {middle / 1e6:9,.1f} MB")

# %% [markdown]
"""
And the scores do not just sit there. One matmul writes them, the softmax reads them and writes the
weights, and the other matmul reads those. The weights are then kept for backward, in every layer
at once. And half of them are zeros, because they stand for the masked future.

Lessons 13 and 20 say what to do about an array that nobody wanted: fuse the kernels on either side
of it. But a fused kernel has room for only a small piece of a row at a time. So we need a softmax
that can take its scores in pieces, and forget each piece before the next.

## Divide last

Take one query with three scores. To keep it small, let each value be a single number.
"""

# %%
scores, values = np.array([1.0, 2.0, 4.0]), np.array([10.0, 20.0, 30.0])

weights = np.exp(scores) / np.exp(scores).sum()
print(weights @ values)

# %% [markdown]
"""
Every weight is divided by the same sum. So we can leave that division to the very end, and keep two
running sums on the way: the `total` of the exponentials, and the `result` that they have weighted.
"""

# %%
total = result = 0.0
for score, value in zip(scores, values, strict=True):
    total += np.exp(score)
    result += np.exp(score) * value
print(result / total)

# %% [markdown]
"""
That is the same answer, and no score was kept. We would be done, except that `exp(89)` is too large
for a `float32`. As in lesson 5's cross-entropy, a softmax protects itself by subtracting the row's
largest score from all of them, which changes no weight. And we do not know the largest until we
have seen them all.

## Change your mind cheaply

So subtract the largest *so far*, and call it `top`. When a larger one arrives, every term in our
two sums has had the wrong number subtracted. But they are all wrong by the same factor:

`exp(score - new_top) = exp(score - top) * exp(top - new_top)`

One multiplication repairs a whole sum, with no need to know what went into it.
"""

# %%
pictures.running(scores, values)

# %% [markdown]
"""
Check the middle column. The top rises from 1 to 2, so what we had shrinks by `exp(-1)`, or 0.37.
The newcomer is the top, and weighs `exp(0)`, or 1. The total is 1 × 0.37 + 1, and the result is 10
× 0.37 + 20. At the end, 33.2 / 1.19 is about 28, as it was before. This is the **online softmax**:
"online" is said of any method that takes its input as it comes.

### Exercise 1: absorb

Write one step of it, for a whole piece of a row at once. `top` and `total` are numbers, and
`result` is a vector, `(size,)`. The piece has `scores` of shape `(n,)` and `values` of shape
`(n, size)`. Return the new `(top, total, result)`, and do not divide yet.

Before the first piece, `top` is minus infinity and the sums are zero. That needs no special case.
And remember that a piece need not bring a new top.
"""


# %%
def absorb(top, total, result, scores, values):
    raise NotImplementedError  # about four lines


# %%
check("t14.absorb", absorb)

# %% [markdown]
"""
The answer should not depend on how the row is cut up, even with scores far too large for `exp`.
"""

# %%
step, rng = yours("t14.absorb"), np.random.default_rng(0)
scores, values = 1000 + rng.standard_normal(12), rng.standard_normal((12, 3))

for n in (12, 4, 1):
    top, total, result = -np.inf, 0.0, np.zeros(3)
    for at in range(0, 12, n):
        top, total, result = step(top, total, result, scores[at : at + n], values[at : at + n])
    print(f"pieces of {n:2}:", result / total)

# %% [markdown]
"""
## The kernel

Attention with an online softmax, in one kernel, is called **flash attention**. It is no
approximation. It does the same sums in another order.
"""

# %%
pictures.walk()

# %% [markdown]
"""
On the left is what lesson 10 stores. On the right is all that exists at one moment, for one query:
a single score, and three running values in registers. The walk stops at the diagonal, so the future
needs no mask. It is simply never computed.

### Exercise 2: flash

Write the kernel. `q`, `k`, `v` and `out` are stacks, `(heads, T, SIZE)`, and one thread takes query
`i` of head `h`. `cuda.local.array` makes a small array that belongs to the thread alone. For each
key `j` from 0 up to and including `i`:

1. Work out the score, `q[h, i]` times `k[h, j]` over √SIZE, with a loop over the `SIZE` elements.
2. Absorb it and `v[h, j]`, as a piece of length one. A kernel cannot call your `absorb`, or NumPy's
   functions on whole arrays, so write it out with `max`, `math.exp` and another loop over the
   elements.

Then store `result / total` in `out[h, i]`, element by element. Last, store `top + math.log(total)`
in `notes[h, i]`. We will see in a moment what that is for. Read each key only once, and keep no
list of scores: the check tries long rows too.
"""

# %%
SIZE = 4


def flash(q, k, v, out, notes):
    h, i = cuda.blockIdx.y, cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if i >= q.shape[1]:
        return
    top, total = np.float32(-math.inf), np.float32(0)
    result = cuda.local.array(SIZE, np.float32)
    for d in range(SIZE):
        result[d] = 0
    raise NotImplementedError  # about fourteen lines


# %%
check("t14.flash", flash)

# %% [markdown]
"""
## Backward, with nothing to go on

Backward needs the weights, and we have thrown them away. So we recompute them, as in lesson 13. The
scores come again from `q` and `k`. And this time there is no need to work online, because forward
left a note, `top + log(total)`. A weight is `exp(score - top) / total`, and dividing by `total` is
the same as subtracting its logarithm inside the `exp`. So a weight is just `exp(score - note)`.

One number for each query stands in for its whole row. Here is the op, with your kernel as its
forward. Its backward is in NumPy, and holds one row of weights at a time.

You can check its gradients against lesson 4. The output is a weighted sum of values, so each value
gets the output's gradient times its weight. Raising a score moves weight to that key from all the
others, which moves the output by `weight * (value - output)`. And a score is a product of a query
and a key, so each gets the score's gradient times the other.
"""

# %%
kernel = yours("t14.flash")


class Flash(xtrain.Op):
    def forward(self, q, k, v):
        heads, T, _ = q.shape
        out, notes = np.empty(q.shape, np.float32), np.empty((heads, T), np.float32)
        backend.launch(kernel, ((T + 3) // 4, heads), 4, q, k, v, out, notes)
        self.saved = q, k, v, out, notes  # nothing here is (T, T)
        return out

    def backward(self, grad):
        q, k, v, out, notes = self.saved
        dq, dk, dv = np.zeros((3, *q.shape), np.float32)
        for h, i in np.ndindex(notes.shape):
            keys, values = k[h, : i + 1], v[h, : i + 1]
            weights = np.exp(keys @ q[h, i] / SIZE**0.5 - notes[h, i])  # recomputed
            # Raising a score pulls the output towards that key's value, by as much as it weighs.
            dscores = weights * ((values - out[h, i]) @ grad[h, i]) / SIZE**0.5
            dq[h, i] = dscores @ keys
            dk[h, : i + 1] += np.outer(dscores, q[h, i])
            dv[h, : i + 1] += np.outer(weights, grad[h, i])
        return dq, dk, dv


# %% [markdown]
"""
Into the real trainer it goes, with lesson 10's reshaping on either side. The model is very small,
since every thread of every step is simulated.
"""


# %%
def attention(q, k, v, p, **options):
    B, T, heads, _ = q.shape
    stacks = (x.transpose(1, 2).reshape(-1, T, SIZE) for x in (q, k, v))
    return Flash.apply(*stacks).reshape(B, heads, T, SIZE).transpose(1, 2)


def train():
    tiny = "model.width=8", "model.context=7", "train.batch=2", "optim.lr=0.03"
    return losses(tiny_trainer(*tiny, text="abracadabra " * 4), 15)


curves = {"batched attention": train()}
with swap(ops, "attention", attention):
    curves["the flash kernel"] = train()
draw.curves(curves, same=True)

# %% [markdown]
"""
## The real thing

Your kernel would run on any GPU, and it has all of flash attention's saving in memory. It is not
fast, for the reason that lesson 3's naive GEMM was not: each thread fetches every key for itself.

The cure is the same too. In the engine's kernel, a block takes 64 queries, and fetches the keys and
values into shared memory in tiles of 64. The scores of a tile are then a small matmul,
which the tensor cores do in bf16. Here is the heart of its loop over the tiles. It is exercise 1.

It is in the engine's own notation, which you wrote in [lesson 17](t17_reductions.ipynb). Each
variable is a Vec, a short list of numbers in one thread's registers, and arithmetic works on them
element by element, as in NumPy. A thread has a part of two rows of the tile, so `top`, `total` and
`shrink` are two numbers each.
"""

# %%
forward = "kernels/xtrain_kernels/flash.py:flash_forward"
show(forward, start="The online softmax", stop="streams.end_turn")

# %% [markdown]
"""
Find `new_top`, and the `shrink` that multiplies both `total` and `result`. The rest is notation.

| Word | Means |
|---|---|
| `own_share("max", scores)` | The largest of this thread's part of each row. With `"sum"`, their sum |
| `across_row` | Combines those over the four threads that share a row |
| `by_row` | Broadcasts each row's one number along that row |
| `ptx.exp2`, `scale2` | 2 to a power, which the GPU computes directly. `scale2` is 1 / √size, with a factor that makes up for the change of base |
| `drop` | Dropout. Without it, the weights pass unchanged |
| `tiles.add_matmul` | The tensor cores add `weights @ values` to the shrunken result. `hopper` picks lesson 21's instructions, and `half` the 16-bit type |

## Predict, then measure

The experiment times attention alone, and measures its memory, as the context doubles and doubles
again. Without a recent GPU it runs exercise 1's method, tile by tile, in ordinary ops.

1. When T doubles, by what factor does batched attention's memory grow? And flash attention's?
2. And their times? Careful: how many scores does flash attention still compute?
3. In backward, flash attention does matmuls that batched attention does not. Can it still win?
"""

# %%
experiment("t14")

# %%
recorded("t14")

# %% [markdown]
"""
Both axes of these plots are logarithmic, so a steeper line is a higher power of T. With each
doubling, batched attention's memory grows nearly fourfold, and flash attention's twofold. But at
long contexts both *times* head for fourfold. Flash attention still visits every pair of tokens.
What it removes is the traffic. On the GPU, batched attention is memory-bound, so that is worth
much more than the repeated matmuls cost. The CPU's run saves the memory, but not the time: it is
not one kernel, and Python asks for several ops for every tile.

## The whole ladder

That was the last switch that every run should turn on. Here they all are, turned on one after
another for one model and one seed, from lesson 3's tiled kernel to this lesson's. Beside them is
the same model in PyTorch: once run eagerly, op by op, and once through `torch.compile`, which fuses
and captures for you. Before you look, guess which switch bought most.
"""

# %%
recorded("speed_ladder")

# %% [markdown]
"""
Do not read the gains as marks of merit, since each depends on those before it. A faster kernel is
worth little while the GPU waits for Python, and a graph is worth little while the kernels are
slow. Then look at the loss curves. Through all those changes, it is the same training run. (This
recording is at another size than lesson 13's, so do not expect the two to agree on fusion.)

## What to keep

- A softmax can take its scores in pieces: keep a top and two sums, and shrink the sums when the top
  rises.
- So attention is one kernel, and its memory grows with T and not T². Its arithmetic still grows
  with T².
- Backward recomputes the weights from one number for each query.

The step is now mostly matmuls, and those are as fast as bf16 allows.
[Lesson 24](t24_fewer_bits.ipynb) asks whether they need even 16 bits.

## Papers

- Milakov and Gimelshein, *Online normalizer calculation for softmax* (2018). The running top.
- Rabe and Staats, *Self-attention Does Not Need O(n²) Memory* (2021).
- Dao, Fu, Ermon, Rudra and Ré, *FlashAttention: Fast and Memory-Efficient Exact Attention with
  IO-Awareness* (2022).
- Dao, *FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning* (2023).
  Dividing last, and one note for each query.
"""
