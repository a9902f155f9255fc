# %% [markdown]
"""
# 12. Mixed precision with bf16

**A `float32` carries seven decimal digits. A gradient from one random batch is hardly right in its
first. How many of those digits could we throw away?**

Nearly all of them, in nearly every place. The reward is large: half the bytes for every
memory-bound kernel, and the use of the GPU's fastest hardware for every matmul. But there
are two places where the lost digits ruin a run, quietly. In this lesson you will do the rounding
yourself, and find both.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np

from lessons import check, draw, experiment, losses, recorded, show, tiny_trainer, yours
from lessons.pictures import t12 as pictures
from xtrain import bfloat16

# %% [markdown]
"""
## What is in a float

A float is scientific notation in base 2. The number 6.5 is 1.625 × 2². One bit holds the sign. The
**exponent** holds the power of two, and so decides the *range*: how large and how small a number
can be. The **fraction**, or **mantissa**, holds the digits after the "1.", and so decides the
*precision*.

To get from 32 bits to 16, something must go, and there are two schools.
"""

# %%
pictures.formats(1 / 3)

# %% [markdown]
"""
A third is 1.333... × 2⁻². To spare the exponent a sign of its own, it is stored with 127 added, or
15 in `float16`, which is why the blue bits read 125 and 13.

`float16` gives up some of each. `bfloat16`, or **bf16**, keeps the whole exponent and pays with the
fraction: it is simply the first half of a `float32` (**fp32** for short), rounded. Try both on a
third, on a small gradient, and on a large sum.
"""

# %%
x = np.array([1 / 3, 1e-8, 1e5], np.float32)
with np.errstate(over="ignore"):
    for dtype in (np.float32, np.float16, bfloat16):
        print(f"{np.dtype(dtype).name:9}", *(f"{float(v):12.6g}" for v in x.astype(dtype)))

# %% [markdown]
"""
`float16` has the better third, but it turned the gradient into zero and the sum into infinity. bf16
is a little wrong about everything and very wrong about nothing. For training, that is the better
bargain.

How wrong? Seven bits of fraction cut the stretch from 1 to 2 into 128 equal gaps. From 2 to 4 there
are 128 again, each twice as wide, and so on. So rounding to the nearest moves a number by at most 1
part in 256, whatever its size. That is between two and three decimal digits.

### Exercise 1: round_to_bf16

Round an array of `float32` to the nearest bf16 values, by working on the bits. `x.view(np.uint32)`
shows you the same bytes as integers, and `.view(np.float32)` goes back. Return `float32`, with the
low 16 bits of each element zero.

`bits & 0xFFFF0000` keeps the high 16 bits and clears the rest. But that alone always rounds towards
zero, and errors that all lean one way add up. Think how you round 3.7 when all you can do is cut
off digits: you add a half first. A number exactly halfway may go either way here, and you need not
care about NaN.
"""


# %%
def round_to_bf16(x):
    raise NotImplementedError  # about two lines


# %%
check("t12.round_to_bf16", round_to_bf16)

# %% [markdown]
"""
## The first trap: long sums

Let us add up a thousand ones, rounding after each addition, as a bf16 variable would.
"""

# %%
rounded = yours("t12.round_to_bf16")

total = np.zeros(1, np.float32)
for _ in range(1000):
    total = rounded(total + 1)
total

# %% [markdown]
"""
That is not 1 part in 256. From 256 up, the gaps are 2 wide, so adding 1 lands exactly between two
bf16 numbers, and the rule for ties decides everything. Hardware sends a tie to the neighbour whose
last bit is 0, and sticks at 256 for ever. If your ties go up, every 1 counts as 2 until the gaps
are 4 wide, and you stick at 512. Either way: **a small number added to a large one vanishes**.

Every element of a matmul is a long sum. So lesson 3's tensor cores, which multiply small
matrices in one instruction, take their *inputs* in bf16 but keep the running *sum* in fp32, and the
result is rounded once at the end. On a large GPU they do this some ten times as fast as its
ordinary units multiply in fp32. Using each type where it is safe is called **mixed precision**.

### Exercise 2: tensor_core_gemm

Imitate them. `a` and `b` are `float32` stacks of matrices. Write their matmul into `out`, as in
`out[:] = ...`, with exactly the roundings that the paragraph above describes. `rounded` is at hand,
and NumPy's `@` sums in `float32`.
"""


# %%
def tensor_core_gemm(a, b, out):
    raise NotImplementedError  # one line


# %%
check("t12.tensor_core_gemm", tensor_core_gemm)

# %% [markdown]
"""
Now the real trainer runs every matmul, forward and backward, through yours. Each number that goes
in or comes out has lost two thirds of its digits. What do you expect of the curve?
"""

# %%
gemm = yours("t12.tensor_core_gemm")
curves = {"fp32": losses(tiny_trainer(), 60), "bf16 matmuls": losses(tiny_trainer(gemm=gemm), 60)}
draw.curves(curves, same=True)

# %% [markdown]
"""
The jumps from one step to the next come from the luck of the batch, and the rounding is lost in
them. In time the two runs drift a little apart, as any two do that differ in the slightest, but
neither is the better.

## The second trap: the weights

If the matmuls only ever see rounded weights, why keep the weights in fp32 at all?

Because a weight is a long sum too: its first value, plus every update there has ever been. AdamW
moves a weight by roughly the learning rate, say 0.001. A LayerNorm's weights start at 1.
"""

# %%
pictures.updates()

# %% [markdown]
"""
Each update falls short of halfway to the next bf16 number, so it is rounded back to where it began.
A thousand updates in the same direction achieve nothing. Let us watch it happen, by rounding the
real trainer's weights after every step.
"""

# %%
for keep_fp32 in (True, False):
    trainer = tiny_trainer("optim.lr=0.001")
    for _ in range(60):
        trainer.step()
        if not keep_fp32:
            trainer.optimizer.weights[:] = rounded(trainer.optimizer.weights)
    print("fp32 weights:" if keep_fp32 else "bf16 weights:", end=" ")
    print(trainer.model.final_norm.weight.numpy()[:6].round(3))

# %% [markdown]
"""
The second model's norm has not learned a thing. Its small weights still move, because near zero the
gaps are small too, so the loss falls and all looks well. But as the learning rate decays, more and
more weights freeze.

The remedy is to keep two sets. The **master weights** are fp32, and receive the updates. A bf16
copy, rounded afresh from them after every step, goes into the matmuls. Small updates pile up in
the master until they are enough to move the copy.

## The real thing

With `compute.precision = "bf16"`, the model's code does not change. Every matmul first rounds its
operands, as `linear` does below, and that is called **autocast**. `matmul_type` gives the type to
work in, which is bf16 if the setting asks for it. `x.to(dtype)` converts a tensor, and its gradient
goes straight back to the original. (`x is None` is a layer with no bias, and `@fusable` is for the
next lesson. `fp8.takes` is false until lesson 24, so the op that is applied is `Linear`.)
"""

# %%
show("xtrain/ops/matmuls.py:autocast", "xtrain/ops/matmuls.py:linear")

# %% [markdown]
"""
For a weight, `to` finds the bf16 copy ready made. The optimizer wrote it, in the same kernel that
updated the master. Below, `new` is the weight that a rule such as lesson 6's `adamw` has returned.
It is written twice: to the masters, `weights`, and to the 16-bit copy, where it is rounded as it
is stored. `state.write` stores the two averages in the same pass.
"""

# %%
show("xtrain/optim/buckets.py:Bucket._update_rows", start="# In mixed precision")

# %% [markdown]
"""
You can now work out the whole policy from one question: is it a long sum?

| bf16 | fp32 |
|---|---|
| what goes into a matmul, and the activations that come out | the sum inside a matmul |
| the copy of the weights | the master weights, their gradients, and AdamW's averages |
| what attention and the MLP add to the residual stream | the residual stream itself, a sum over layers |
| the logits | the sums inside softmax, the norms and the loss |

There is also a halfway house, `"tf32"`. Arrays stay fp32, and the tensor cores round their inputs
to ten bits of fraction. It speeds up the matmuls, and saves no bytes.

## Predict, then measure

The experiment trains one model from one seed in fp32 and in bf16, and on a GPU that has it, in
tf32. Then it trains with master weights and without.

1. Suppose that matmuls take 70% of an fp32 step and become ten times as fast, and the rest is
   memory-bound and becomes twice as fast. How much faster is the step? Which part is now the
   larger?
2. Will the bf16 curve lie on the fp32 curve exactly, closely, or not at all?
3. A CPU imitates bf16 much as you did. Will that be faster or slower than fp32?
"""

# %%
experiment("t12")

# %%
recorded("t12")

# %% [markdown]
"""
The first answer is 1 / (0.07 + 0.15), about 4.5 times, and the part that was the smaller is now two
thirds of the step. Compare that with the recorded gain. This is lesson 7's Amdahl's law again:
whatever you did not speed up becomes the problem.

The curves lie close, but the gap between them is wider than in earlier lessons, because the
rounding is coarser. The last plot is the second trap again: with a small learning rate and no
master weights, most weights stop moving.

The CPU has nothing to gain, since it does the fp32 work and the rounding too. If its bf16 row is
ahead, that is the noise of a short timing. GPUs from before 2020, such as Colab's T4, have no bf16
either, and there the trainer takes lesson 24's fp16 and says so.

## What to keep

- bf16 has the range of fp32 and under three digits. That is enough for anything that is used once.
- It is not enough for a long sum, where small terms vanish. Matmuls are summed in fp32.
- A weight is a long sum of updates, so its master stays in fp32.

The matmuls are now so quick that the little operations between them stand out.
[Lesson 13](t13_fusion.ipynb) goes after those. We come back to smaller numbers at the end of this
part.

## Papers

- Micikevicius and others, *Mixed Precision Training* (2017). Master weights, and sums in fp32.
- Kalamkar and others, *A Study of BFLOAT16 for Deep Learning Training* (2019).
- Goldberg, *What Every Computer Scientist Should Know About Floating-Point Arithmetic* (1991).
  Gaps, rounding and ties.
"""
