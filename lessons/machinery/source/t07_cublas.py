# %% [markdown]
"""
# 7. cuBLAS

**NVIDIA's matmul reads its matrices column by column. Ours are stored row by row. What does
it cost to convert them?**

Nothing at all, if you ask the question the right way round. In lesson 3 you saw how much work goes
into a fast GEMM, and cuBLAS has had that work done again for every GPU and many shapes. It would
be foolish not to use it. But it speaks a dialect from the 1970s, and if you misspeak, it often
returns a perfectly plausible wrong answer. This lesson teaches the dialect.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

from collections import Counter

import numpy as np

from experiments import lab
from lessons import check, draw, experiment, losses, my_trainer, recorded, show, tiny_trainer, yours
from lessons.column_major import addresses, gemm, pointer
from lessons.pictures import t07 as pictures
from xtrain import backend

# %% [markdown]
"""
## Is it worth it?

Before speeding anything up, count. In a `Linear`, each weight meets each token once, for a
multiplication and an addition. Lesson 4 showed that backward does two more matmuls of the same
size. So training costs about **6 FLOPs for each weight, for each token**. A layer of width C has 4
C² weights in its attention and 8 C² in its MLP. Everything elementwise, by contrast, grows only
with C. Suppose, generously, that it comes to 500 FLOPs for each number of the residual stream.
"""

# %%
for C in (32, 384, 768, 4096):
    products, rest = 6 * 12 * C * C, 500 * C
    print(f"width {C:4}: the products are {products / (products + rest):.1%} of the arithmetic")

# %% [markdown]
"""
At any serious width, then, the matmuls are the thing to make fast.

## A matrix, as BLAS sees it

**BLAS**, the Basic Linear Algebra Subprograms, is a list of routines with agreed names and
arguments. NumPy calls one implementation of it, and cuBLAS is another. It was designed for Fortran,
which stores a matrix column after column: **column-major**.

BLAS has no array objects. You give it a **pointer**, which is the address of the first element, and
the sizes. Of lesson 2's two strides, the one down a column is always 1. The other, from one column
to the next, is yours to give, and is called the **leading dimension**, or `ld`.

Here is a GEMM with that interface, which runs on any machine. A flat NumPy array plays the pointer:
`pointer(x)` is the memory from `x`'s first element on. `lda`, `ldb` and `ldc` are the three leading
dimensions. Pass over the `trans` flags for the moment.
"""

# %%
show(gemm, addresses)

# %% [markdown]
"""
Let us hand it two row-major matrices, and hope. They are square, so every size is 2 and there is
nothing to mix up.
"""

# %%
a, b = np.array([[1, 2], [3, 4]]), np.array([[0, 1], [0, 0]])
c = np.zeros((2, 2), int)

gemm(2, 2, 2, pointer(a), 2, pointer(b), 2, pointer(c), 2)
print("we got", c.tolist())
print("a @ b ", (a @ b).tolist())
print("b @ a ", (b @ a).tolist())

# %% [markdown]
"""
No error, and the wrong matmul. But it is wrong in an interesting way. To see why, look at what
BLAS makes of our memory.
"""

# %%
pictures.two_readings()

# %% [markdown]
"""
## The swap

Our rows are its columns. *Whatever row-major matrix we hand over, BLAS sees the transpose.* The
same goes for the result: whatever it writes, we read the transpose.

We could transpose both inputs beforehand and the result afterwards, which is three copies of the
slowest kind from lesson 2. Or we can use a rule of linear algebra:

$$(AB)^T = B^T A^T$$

We want to read $AB$, so BLAS must write $(AB)^T$. For that it must multiply $B^T$ by $A^T$. And
those are exactly what it sees when we hand it `b` and `a`, untouched. All three transposes are
free, and the whole conversion is to *pass the operands in the other order*.

### Exercise 1: multiply

`a`, `b` and `c` are pointers to contiguous row-major matrices, of shapes (m, k), (k, n) and (m, n).
Make `c` hold `a @ b`, with one call to `gemm`, no flags and no copies. Write down the shape of each
matrix *as BLAS sees it*, and the sizes and leading dimensions will follow.
"""


# %%
def multiply(gemm, m, n, k, a, b, c):
    raise NotImplementedError  # one line


# %%
check("t07.multiply", multiply)

# %% [markdown]
"""
## Views for free

A trainer's operands are seldom so tidy. A `Linear` keeps one row of weights for each output and
computes `x @ weight.T`, backward needs `a.T @ dc`, and one head's queries are a few columns of a
wider matrix. We do not want to copy any of them, and BLAS has two ways to help.

The leading dimension may be *longer* than a column, and then BLAS skips the gap. That takes care of
slices. And each input has a flag, `trans`, which says "what is stored is the transpose of what I
mean". That takes care of `.T`.
"""

# %%
pictures.views()

# %% [markdown]
"""
After the swap, BLAS should see the transpose of each of our operands. A view whose rows are gapless
gives it that by itself. In a view whose *columns* are gapless, BLAS sees the very matrix that we
do, so it needs the flag. If neither stride is 1, BLAS has no words for it.

### Exercise 2: describe

Given the `strides` of a matrix, counted in elements, return `(trans, ld)` for the swapped call, or
`None` if it will have to be copied. Both axes are longer than 1. Notice that you are not given the
shape.
"""


# %%
def describe(strides):
    raise NotImplementedError  # about five lines


# %%
check("t07.describe", describe)

# %% [markdown]
"""
## Your translation, in the real trainer

Here are two GEMMs for the trainer. The first makes every operand contiguous, and calls your
`multiply`. The second asks your `describe`, and copies only if it must. Each operand takes its own
flag and leading dimension along when it changes places.
"""

# %%
my_multiply, my_describe, seen = yours("t07.multiply"), yours("t07.describe"), Counter()


def with_copies(stack_a, stack_b, stack_c):
    for a, b, c in zip(stack_a, stack_b, stack_c, strict=True):
        my_multiply(gemm, *c.shape, len(b), pointer(a.copy()), pointer(b.copy()), pointer(c))


def operand(x):
    found = my_describe((x.strides[0] // x.itemsize, x.strides[1] // x.itemsize))
    seen["copied" if found is None else "with the flag" if found[0] else "as they are"] += 1
    return (pointer(x), *found) if found else (pointer(x.copy()), False, x.shape[1])


def with_views(stack_a, stack_b, stack_c):
    (_, m, k), n = stack_a.shape, stack_b.shape[2]
    for a, b, c in zip(stack_a, stack_b, stack_c, strict=True):
        (a, trans_a, lda), (b, trans_b, ldb) = operand(a), operand(b)
        gemm(n, m, k, b, ldb, a, lda, pointer(c), n, trans_b, trans_a)


ways = {"NumPy": None, "with copies": with_copies, "with views": with_views}
curves = {name: losses(tiny_trainer(gemm=way), 20) for name, way in ways.items()}
print("operands:", dict(seen))
draw.curves(curves, same=True)

# %% [markdown]
"""
Three ways, one curve, and the last of them copied nothing.
"""

# %% [markdown]
"""
## The last step of your own trainer

Every matmul in `my_trainer.py`, forward and backward, goes through one name, `product`. So far
that has been NumPy's. But a kernel, or BLAS, fills one matrix at a time, and your attention
multiplies whole stacks.

### Exercise 3: stacked

You are given a `gemm(a, b, c)` that fills the contiguous matrix `c` with `a @ b`. Return a function
`product(a, b)` that does what `np.matmul` does for shapes (..., m, k) and (..., k, n), with one
call to `gemm` for each pair of matrices. The leading axes may broadcast, and the result keeps `a`'s
`dtype`. `np.broadcast_shapes` and `np.broadcast_to` will help, and so will `np.ndindex(shape)`,
which goes through every index of a shape.
"""


# %%
def stacked(gemm):
    raise NotImplementedError  # about nine lines


# %%
check("t07.stacked", stacked)


# %% [markdown]
"""
Now your trainer takes the same steps three times: with NumPy's matmuls, with your tiled kernel
from lesson 3, and with your translation into BLAS. If there is a GPU, that BLAS is the real
cuBLAS, and otherwise the stand-in. The model is minute, because the kernel runs in the simulator.
"""

# %%
mine, kernel, blas, library = my_trainer(), yours("t03.tiled"), gemm, "the BLAS stand-in"
if lab.gpu():
    from lessons import cublas

    blas, library = cublas.gemm, "cuBLAS"


def by_kernel(a, b, c):
    m, n = c.shape
    with backend.use(device="cpu"):
        backend.launch(kernel, ((n + 3) // 4, (m + 3) // 4), (4, 4), a, b, c)  # tiles of 4 x 4


def by_blas(a, b, c):
    (m, k), n = a.shape, b.shape[1]
    (a, trans_a, lda), (b, trans_b, ldb) = operand(a), operand(b)
    blas(n, m, k, b, ldb, a, lda, pointer(c), n, trans_b, trans_a)


ids = mine.Tokenizer("abc").encode("abca")[None]
for name, way in {"NumPy": None, "the kernel": by_kernel, library: by_blas}.items():
    mine.product = mine.stacked(way) if way else np.matmul
    model = mine.GPT(3, 3, 4, 2, 1, np.random.default_rng(0))
    optimizer = mine.AdamW(mine.parameters(model))
    found = [mine.train_step(model, optimizer, ids[:, :-1], ids[:, 1:], 0.03) for _ in range(3)]
    print(f"{name:17} losses", *(f"{loss:.5f}" for loss in found))


# %% [markdown]
"""
The same losses, from your tape, your model, your optimizer and your kernel. It is no way to be
fast, though. Your arrays live on the CPU, so with a GPU each matmul pays for a trip there and
back. That is why xtrain keeps its arrays on the GPU, and needs a kernel for every other op too.
"""

# %% [markdown]
"""
## The real thing

In `xtrain.blas`, a `Matrix` is a pointer, two sizes, a leading dimension, and which way it is
stored. (A `NamedTuple` is a tuple whose items have names, and a `@property` is a method that is
called without brackets.) Its `op` is the flag. The swap is two lines: if the result is row-major,
transpose the whole equation. Each `.T` changes only the description. The `Gemm` that comes out is
the list of arguments for cuBLAS: the two flags, m, n and k, the three leading dimensions, and
the pointers.
"""

# %%
show("xtrain/blas/_layout.py:Matrix", stop="def fill")
show("xtrain/blas/_gemm.py:column_major")

# %% [markdown]
"""
And this is `describe` deciding whether to copy, with the cases that we spared you: an axis of
length 1 may have any stride, and a broadcast row has a stride too *short* to be a leading
dimension. (`stacked` concerns a whole stack of matrices in one call, which is lesson 10.)
"""

# %%
show("xtrain/backend/cuda/matmuls.py:_as_operand")

# %% [markdown]
"""
The real routine computes `c = alpha * a @ b + beta * c`. With `beta = 1` a matmul is added to what
is there already, which is lesson 4's `+=` for gradients at no extra launch.

Remember how our first try failed: square matrices, no error. That is why cuBLAS is tested here on
shapes whose three sizes all differ, and why lesson 3's kernel stays in the engine as the reference
implementation. One setting, `compute.gemm`, chooses between `"tiled"` and `"cublas"`, and nothing
else changes.

## Predict, then measure

The experiment trains one model from one seed with each. Without a GPU, it compares lesson 3's loops
on the CPU with NumPy's BLAS. This table will return in later lessons: `ms` is the milliseconds for
one step, `tokens/s` is how many tokens are trained on each second, and `loss gap` is the furthest
that a run's loss ever gets from the first run's.

1. Look up in lesson 3 how many times faster the library's matmul was. Will a whole step gain as
   much?
2. Will the two loss curves be equal to the last digit?
"""

# %%
experiment("t07")

# %%
recorded("t07")

# %% [markdown]
"""
The matmuls are nearly all of the *arithmetic*, but not of the *time*, because the rest is
memory-bound. Say that they took 90% of a step, and become ten times faster. Then 90 + 10 turns into
9 + 10: the step gains a factor of about five, and half of what remains is everything that we had
thought negligible. This is **Amdahl's law**, and it is the story of part V, in which each
cure uncovers the next complaint. In the recorded run, the next one is Python: with cuBLAS the GPU
finishes each op before it is asked for another. Lesson 11 deals with that.

Any gap between the losses comes from rounding. The two add the same terms in different orders,
and in floating point `(x + y) + z` is not quite `x + (y + z)`. So from here on, "the same" means
that the curves lie on each other, and not that every bit agrees.

## What to keep

- Training costs about 6 FLOPs a weight a token, nearly all in matmuls.
- BLAS sees a row-major matrix as its transpose. Swap the operands, and m with n.
- A flag and a leading dimension describe any view that has a stride of 1.
- Test a matmul on sizes that all differ.

## As others write it

Here is the heart of your trainer in PyTorch, with one layer. Every line is a piece that you wrote,
and on a GPU every `Linear` calls cuBLAS.

```python
import torch
import torch.nn.functional as F
from torch import nn


class GPT(nn.Module):
    def __init__(self, V=256, T=16, C=32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(V, C), nn.Embedding(T, C)
        self.qkv, self.out = nn.Linear(C, 3 * C), nn.Linear(C, C)
        self.mlp = nn.Sequential(nn.Linear(C, 4 * C), nn.GELU("tanh"), nn.Linear(4 * C, C))
        self.norms = nn.ModuleList(nn.LayerNorm(C) for _ in range(3))
        self.head = nn.Linear(C, V)

    def forward(self, ids, heads=2):
        x = self.tokens(ids) + self.positions.weight  # (B, T, C)
        qkv = self.qkv(self.norms[0](x)).unflatten(2, (3 * heads, -1)).transpose(1, 2)
        y = F.scaled_dot_product_attention(*qkv.chunk(3, dim=1), is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        x = x + self.mlp(self.norms[1](x))
        return self.head(self.norms[2](x))  # (B, T, V)


model, rows = GPT(), torch.randint(256, (8, 17))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=50)
for step in range(50):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
assert loss < 1  # it overfits one batch, as lesson 5 demands
```

That ends part II, and your trainer. Every model so far has started from random numbers. Part III
turns to the models that people really use, and [lesson 9](t09_real_weights.ipynb) begins by loading
one that somebody else trained.

## Papers

- Dongarra, Du Croz, Hammarling and Duff, *A set of level 3 basic linear algebra subprograms*
  (1990). GEMM, with its flags and leading dimensions.
- Amdahl, *Validity of the single processor approach to achieving large scale computing
  capabilities* (1967).
- Kaplan and others, *Scaling laws for neural language models* (2020). It counts 6 FLOPs a weight a
  token.
"""
