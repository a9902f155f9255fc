# %% [markdown]
"""
# 10. Batched attention

**Two programs do exactly the same multiplications, with the same library, on the same GPU. How can
one of them leave the GPU almost idle?**

Part IV made one matmul about as fast as the hardware allows, and lesson 7's cuBLAS is as fast. This
part of the course does the same for a whole training step, by finding one thing after another that
it waits for. A library can only be fast on the work that it is handed, and attention, written the
way that it is defined, hands its work over in crumbs. In this lesson we change no arithmetic at
all. We only change how many times we ask.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np

from lessons import check, draw, experiment, losses, recorded, show, swap, tiny_trainer, yours
from lessons.pictures import t10 as pictures
from xtrain import ops

# %% [markdown]
"""
## Count the calls

For one head of one sequence, attention is two matmuls, with a softmax
between them: `q @ k.T` gives the scores, and `weights @ v` gives the result. Heads do not talk to
each other, and neither do sequences. So the plain way to write it is a loop. (Your own trainer hid
that loop in NumPy's `@`, until lesson 7's `stacked` spelled it out.)

Here is the engine's. `queries[b][h]` is the `(T, size)` matrix of head `h` in sequence `b`. The
softmax scales the scores and hides the future by itself. So `mask` is not the causal one: it says
which weights dropout sets to zero, and is `None` for us. `kv` equals `h` unless several heads share
their keys and values, as in lesson 16's GQA.
"""

# %%
show("xtrain/ops/attention.py:one_head_at_a_time")

# %% [markdown]
"""
How many matmuls is that? The trainer lets us supply our own GEMM, so we can supply one that keeps
a list. As in lesson 3, it is always handed **stacks**, arrays of shape `(count, rows, columns)`,
and a lone matrix is a stack of one. Our model has one layer and 2 heads, and a batch is 8
sequences. Guess before you run it.
"""


# %%
def products_in_a_step(attention):
    calls = []

    def gemm(a, b, out):
        calls.append(2 * a.size * b.shape[2])  # its multiplications and additions
        np.matmul(a, b, out=out)

    tiny_trainer(f"compute.attention={attention}", gemm=gemm).step()
    print(f"{len(calls)} calls, {sum(calls):,} operations")


products_in_a_step("loop")

# %% [markdown]
"""
Each matmul in the forward pass brings two more in backward. The model's five linear layers account
for 15 calls, and attention for the other 8 × 2 × 2 × 3 = 96. GPT-2 has 12 layers of 12 heads, so
with a batch of 16 its attention makes 16 × 12 × 12 × 6 = **13,824** calls a step.

Small calls hurt twice. Each pays the fixed price of a launch, which we met in lesson 1. And each is
too small to occupy the GPU. A GEMM gives one tile of its result to one block, and a block runs on
one SM. With tiles of 128 × 128, the scores of a 256-token sequence are four tiles. Four
SMs work, and the other hundred or so watch, because the next launch does not start
until this one has finished.
"""

# %%
pictures.occupancy()

# %% [markdown]
"""
## One call, many matmuls

The cure is to describe all the matmuls in one call, so that the GPU can deal out all their tiles
together. If the matrices have one shape and are evenly spaced in memory, that description is short.
It is the first matmul, the number of matmuls, and for each operand the distance from one matrix
to the next. That distance is a stride like any in lesson 2, and the call is a **strided-batched
GEMM**. (A "batch" here is any stack of matmuls, and not only a step's sequences.)

Here is all that it means, on flat memory: three matmuls of a 1 × 2 by a 2 × 1 matrix.
"""

# %%
a, b = np.arange(6.0), np.array([1.0, 1, 10, 10, 100, 100])
count, stride = 3, 2

for i in range(count):  # on a GPU, i is a block's index, and all the turns run at once
    at = i * stride
    print(a[at : at + 2].reshape(1, 2) @ b[at : at + 2].reshape(2, 1))

# %% [markdown]
"""
In NumPy and in xtrain you ask for it by giving `@` two stacks.
"""

# %%
a.reshape(3, 1, 2) @ b.reshape(3, 2, 1)

# %% [markdown]
"""
## Getting the heads into a stack

So we want the queries as a stack with one `(T, size)` matrix for each head of each sequence. But
the linear layer that made them wrote `(B, T, C)`: token after token, each token's row holding all
its heads side by side.

Take one sequence of 3 tokens, with 2 heads of size 2. We need the blue numbers in one matrix and
the orange ones in another. `reshape` will gladly give us the right shape.
"""

# %%
pictures.heads()

# %% [markdown]
"""
It has the right shape and the wrong numbers. A reshape never changes the order of the elements: it
only draws new lines between them. Here it has dealt half of token 0 to a different position.
Nothing would raise an error, and the model would even train.

A reshape can do two honest things: cut one axis into two, and join two axes that are *neighbours*.
To bring axes next to each other, you transpose.

### Exercise 1: to_stack

Write `to_stack`, from a `Tensor` of shape `(B, T, C)` to one of shape `(B * heads, T, size)`, where
`size = C // heads`. The stack holds all the heads of sequence 0, then those of sequence 1, and so
on. It is the road that your own `Attention` took in lesson 5, and one step more. You need
`x.reshape(...)` and `x.transpose(i, j)`, which exchanges two axes. Write down the shape after each
step.
"""


# %%
def to_stack(x, heads):
    raise NotImplementedError  # about two lines


# %%
check("t10.to_stack", to_stack)

# %% [markdown]
"""
### Exercise 2: attend

Now write causal attention with no loop. `q`, `k` and `v` are stacks, `(B * heads, T, size)`. Return
`(B, T, C)`, with each token's heads side by side again, as the next linear layer expects.

`ops.softmax(scores, scale=..., causal=True)` scales the scores, hides the future and normalises
each row. Use `@` exactly twice. Beware of `.T`, which reverses *all* the axes of a stack.
"""


# %%
def attend(q, k, v, heads):
    raise NotImplementedError  # about five lines


# %%
check("t10.attend", attend)

# %% [markdown]
"""
You wrote no backward pass, and need none: the tape knows the gradient of each step that you used,
and the gradient of a batched matmul is two batched matmuls.

So your attention can train a model. As in lesson 9, `swap` replaces a function for the length of a
`with` block, which lets us slip yours into the real trainer. The function that it replaces takes
and returns `(B, T, heads, size)`, so we reshape on the way in and on the way out. `p` is dropout's
rate, which is 0 here.
"""

# %%
stack, attend_stacks = yours("t10.to_stack"), yours("t10.attend")


def attention(q, k, v, p, **options):
    B, T, heads, size = q.shape
    stacks = (stack(x.reshape(B, T, -1), heads) for x in (q, k, v))
    return attend_stacks(*stacks, heads).reshape(B, T, heads, size)


curves = {"the loop": losses(tiny_trainer("compute.attention=loop"), 30)}
with swap(ops, "attention", attention):
    curves["yours"] = losses(tiny_trainer(), 30)
    products_in_a_step("batched")
draw.curves(curves, same=True)

# %% [markdown]
"""
The same number of operations, the same curve, and attention's 96 calls have become 6. It stays 6 a
layer however large the batch. Every speed-up from here on must pass this test: its curve lies on
the curve of the slow version that we already trust.

## The real thing

The engine's version is yours, among its options. Find the stacks, the two matmuls, and the softmax
between them.

| It says | Read it as |
|---|---|
| `groups` | `B * heads`. It is fewer under GQA, where several heads share their keys |
| `-1` in a `reshape` | Whatever fits, which for us is `T` |
| `MatMul.apply(q, k, dtype)` | `q @ k`, with a say in the result's type |
| `autocast`, `dtype`, `.to(v.dtype)` | Nothing, until lesson 12 brings a second type of number |
| `bias` | Added to the scores. It gives lesson 9's unwritten slots their minus infinity, and is `None` in training |
| `options.dropout` | Dropout's mask, as in the loop |
"""

# %%
show("xtrain/ops/attention.py:batched")

# %% [markdown]
"""
Two costs hide in these lines. A transpose is free, since it only exchanges strides. But after it,
the step from one head to the next is short and the step to the next sequence is long, so no single
stride describes the stack, and the `reshape` has to make a copy. And `scores` is now one array of B
× heads × T × T numbers. Remember that one for lesson 14.

## Predict, then measure

The experiment trains one model from one seed, with `compute.attention = "loop"` and then
`"batched"`.

1. On a GPU, will batching gain a few percent, a factor of two, or much more?
2. On a CPU, a few cores are kept busy by even a small matmul. Is there anything left to gain?
3. If you doubled the batch, what would happen to the loop's tokens per second?
"""

# %%
experiment("t10")

# %%
recorded("t10")

# %% [markdown]
"""
Look at the losses first, because a speed means nothing until they agree. Then divide the loop's
time for a step by its number of matmuls. A large GPU needs only a few microseconds of that for a
matmul of this size. The rest is the time that Python takes to ask, for the matmul and for the
small ops around it, and the GPU's speed hardly enters into that. Twice the batch is then twice the
calls and twice the time, with no gain in tokens per second.

A CPU pays that same price for asking, so it gains too. Its run has shorter sequences and more of
them, so do not set its gain against the GPU's. Nor has the GPU reached its limit: even the
batched step is mostly Python, as the next lesson will show.

## What to keep

- A GPU wants few calls, each with enough tiles for every SM.
- Independent matmuls of one shape are one strided-batched GEMM.
- `reshape` redraws the lines and `transpose` changes the order. The right shape proves nothing.
- A faster version must reproduce the slower one's curve.

There are still hundreds of launches in a step, and they are all different, so they cannot be
batched. [Lesson 11](t11_graphs.ipynb) gets rid of their price anyway.

## Papers

- Vaswani and others, *Attention Is All You Need* (2017). Attention with several heads.
- Shi, Niranjan, Anandkumar and Cecka, *Tensor Contractions with Extended BLAS Kernels on CPU and
  GPU* (2016). The strided-batched GEMM.
- Abdelfattah, Haidar, Tomov and Dongarra, *Performance, Design, and Autotuning of Batched GEMM for
  GPUs* (2016). Kernels for many small matmuls.
"""
