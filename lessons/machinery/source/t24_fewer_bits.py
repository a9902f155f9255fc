# %% [markdown]
"""
# 24. fp16, loss scaling and FP8

**Lesson 12's bf16 kept all of fp32's range, and gave up only digits. What if we give up the range
too?**

There are two reasons to. Older GPUs, such as the T4, have tensor cores for `float16`, or **fp16**,
and none for bf16. And newer ones, such as the H100, can multiply floats of only 8 bits, or **FP8**.
Both kinds have too little range for what training meets, and one idea saves both: multiply the
numbers by a **scale** that moves them to where the type is, and undo it afterwards.

xtrain runs both on a GPU, and imitates them on the CPU, as you will. So this lesson runs there even
if you have a GPU. It measures what they do to a model, and does not time them.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import os
from collections import namedtuple
from unittest import mock

import numpy as np

import xtrain
from lessons import check, draw, show, swap, tiny_trainer, yours
from lessons.pictures import t24 as pictures
from xtrain import ops, tensor

# %% [markdown]
"""
## Where a float ends

Three numbers describe a type. It has `fraction` bits of fraction, so each stretch from one power of
two to the next is cut into `2 ** fraction` equal gaps. Its exponent has a least value, and the
power of two that this gives is `normal`, the smallest **normal** number. And it has a `largest`
number. Here is a toy, with two bits of fraction.
"""

# %%
Float = namedtuple("Float", "name fraction normal largest")
pictures.number_line(Float("toy", 2, 1.0, 7.0))

# %% [markdown]
"""
Below `normal` the gaps stop shrinking, and go on at one width down to zero. The numbers there are
called **subnormal**, and have ever fewer digits. Whatever is at most half of that gap rounds to
zero, which is **underflow**. Whatever rounds to more than `largest` becomes infinite, which is
**overflow**.

FP8 is two types, named for their bits of exponent and of fraction ("m" is for mantissa, another
word for the fraction). With the sign, that makes 8.
"""

# %%
FP16 = Float("fp16", 10, 2.0**-14, 65504.0)  # 5 bits of exponent
E5M2 = Float("e5m2", 2, 2.0**-14, 57344.0)  # the first half of an fp16
E4M3 = Float("e4m3", 3, 2.0**-6, 448.0)

# %% [markdown]
"""
### Exercise 1: round_to

Round a `float32` array to the nearest numbers of any such `kind`, and return `float32`. You need
no bits this time. Work out the gap at each element, count in gaps, and round the count.

`np.frexp(x)[1]` is the `e` for which `2 ** (e - 1) <= abs(x) < 2 ** e`. A tie must go to an even
count, as it does in hardware and in `np.round`. An overflow keeps its sign. (The real e4m3 has no
infinity, and gives NaN or stops at 448. We will keep clear of its end.)
"""


# %%
def round_to(x, kind):
    raise NotImplementedError  # about six lines


# %%
check("t24.round_to", round_to)

# %% [markdown]
"""
## How small is a gradient?

The loss is a mean over the batch, so the gradient of each token's activations is divided by the
number of tokens. Our tiny batch has 128, where a large run has half a million, which it takes in
micro-batches. To meet gradients of that size, we treat our batch as one of 4,096 micro-batches, and
pretend that the others add just the same to the weights' gradients.

Here is the loop for the whole lesson. `flat_grads` is all those gradients, end to end. The `scaler`
does nothing so far. You will write a better one.
"""

# %%
STEPS = 6 if os.environ.get("XTRAIN_SIZE") == "smoke" else 100  # smoke's figures are nonsense
MICRO_BATCHES = 4096


class NoScaler:
    scale = 1.0

    def unscale(self, grads):
        return grads


def train(precision, scaler, *keys):
    """Each step's loss, and its scale."""
    trainer = tiny_trainer("compute.device=cpu", f"compute.precision={precision}", *keys)
    optimizer, history = trainer.optimizer, []
    with xtrain.backend.use(trainer.settings):
        for step in range(STEPS):
            inputs, targets = map(tensor, trainer.corpus.train.batch(0, step, 8, 16))
            loss = ops.cross_entropy(trainer.model(inputs), targets)
            history.append((loss.item(), scaler.scale))
            optimizer.zero_grad()
            (loss / MICRO_BATCHES * scaler.scale).backward()
            grads = scaler.unscale(optimizer.flat_grads())
            if grads is not None:
                optimizer.flat_grads()[:] = grads * MICRO_BATCHES
                optimizer.step()
    return np.array(history).T


# %% [markdown]
"""
Train in fp32, and note what each linear layer's matmuls take in the last step: its input `x`, its
weight, and `dy`, the gradient of its output. The picture puts their sizes above each type's range.
"""

# %%
Linear, seen = ops.matmuls.Linear, {}


def noting(op, dy, usual=Linear.backward):
    seen[op.weight.shape] = op.x.copy(), op.weight.copy(), dy.copy()
    return usual(op, dy)


with swap(Linear, "backward", noting):
    exact, _ = train("fp32", NoScaler(), "compute.fused=false")

head, *block = seen.values()  # backward meets the head first
xs, weights, dys = (np.concatenate(arrays, axis=None) for arrays in zip(*block, strict=True))
sizes = {"x": xs, "weights": weights, "dy in the block": dys, "dy of the head": head[2]}
pictures.ranges(sizes, [FP16, E5M2, E4M3])

# %% [markdown]
"""
The inputs and the weights suit fp16. The gradients hang off its left end, while its right end
stands empty. (bf16 reaches from 2⁻¹³³ to nearly 2¹²⁸, which is why lesson 12 never met this.)

Backward is linear in the gradient that it starts from. So if we multiply the loss by a scale, every
gradient is multiplied by it too, and both humps slide to the right. At the end we divide the
weights' gradients, which are fp32, by the same. That is **loss scaling**. The scale is a power of
two, since that changes only exponents, and so adds no rounding.

### Exercise 2: lost_share

Return the share of `grads`, from 0 to 1, that underflow when they are multiplied by `scale` and
rounded to `kind`. Count only among those that were not zero already; there is at least one. If any
overflows, the whole step is of no use, so return 1. `rounded` is your exercise 1.
"""

# %%
rounded = yours("t24.round_to")


# %%
def lost_share(grads, scale, kind):
    raise NotImplementedError  # about five lines


# %%
check("t24.lost_share", lost_share)

# %% [markdown]
"""
**Predict** from the picture above: what share of the block's gradients does fp16 lose with no
scale? And about which power of two is the largest scale that is safe?
"""

# %%
lost = yours("t24.lost_share")
powers, shares = range(42), {}
for name in "dy in the block", "dy of the head":
    shares[name] = share = [lost(sizes[name], 2.0**power, FP16) for power in powers]
    best = max(power for power in powers if share[power] < 1)
    print(f"{name:16} loses {share[0]:.1%} with no scale, and {share[best]:.1%} at 2 ** {best}")
pictures.losses_by_scale(powers, shares)

# %% [markdown]
"""
The best scale is the largest that does not overflow, right at the edge of a cliff. But the valley
is wide: a scale that is some powers of two too small loses little, and one that is too large loses
all.

## A scale that finds itself

That was one step. The cliff moves from batch to batch, and as the model learns. Yet we need not
know where it is, because an overflow gives itself away. An infinity in any `dy` spreads through the
matmuls after it, and reaches the weights' gradients as an infinity or, from `inf - inf`, a NaN. So
we can walk towards the edge, and step back when we fall.

### Exercise 3: LossScaler

`train` multiplies the loss by your `scale`, and hands `unscale` the gradients that come of it.

- If any is not finite, halve the scale and return `None`. The step is then **skipped**.
- Otherwise return the true gradients. After `patience` such steps in a row, double the scale.
- Each change of the scale starts the count again.
"""


# %%
class LossScaler:
    def __init__(self, scale, patience):
        raise NotImplementedError

    def unscale(self, grads):
        raise NotImplementedError  # about ten lines


# %%
check("t24.LossScaler", LossScaler)

# %% [markdown]
"""
Now the engine rounds to fp16 wherever lesson 12 rounded to bf16. One run has no scale. The other
has your scaler, which starts far too high, at 2⁴⁰.

**Predict:** with most of its gradients lost, will the first run crash, stand still, or learn? And
what shape will the second one's scale draw?
"""

# %%
scaler = yours("t24.LossScaler")(2.0**40, patience=8)
scaled, scales = train("fp16", scaler)
curves = {"fp32": exact, "fp16, no scale": train("fp16", NoScaler())[0], "fp16, scaled": scaled}
for name, curve in curves.items():
    print(f"{name:15} mean of the last 20 losses: {curve[-20:].mean():.2f}")
pictures.scaler_at_work(curves, scales)

# %% [markdown]
"""
With no scale there is no crash and no warning. The largest gradients survive, so the loss falls at
first, and the model is simply worse. You would not know without the fp32 run beside it.

The scaled run stands still while its scale comes down, and then nearly catches up. From there the
scale draws a ragged saw: it climbs until some batch overflows, and steps back. It stays under the
best scale of our one step, since it must suit the worst batches, and the gradients inside attention
too. Each tooth costs a batch, so a real run is far more patient than ours.

## Eight bits

Look at the ranges again. e4m3 spans less than 18 powers of two, which is hardly more than one hump.
No one scale could suit weights, inputs and gradients, in every layer. So in FP8 **each tensor has a
scale of its own**. Nor need we search for it: the tensor is at hand before it is rounded, so we can
look at its largest element.

### Exercise 4: quantize

Return `(values, scale)`, where `values` are numbers of `kind`, and `values * scale` is close to
`x`. (So this scale is one that we *divide* by first.) It is a single number, not always a power of
two, that puts the element of greatest size just at `kind.largest`. A tensor of zeros must give no
NaN.
"""


# %%
def quantize(x, kind):
    raise NotImplementedError  # about four lines


# %%
check("t24.quantize", quantize)

# %% [markdown]
"""
Try it on the real tensors of the layer that makes the queries, keys and values. The *error* is the
length of the difference, as a share of the tensor's length. *Lost* is exercise 2's share.
**Predict:** with a scale, which type has the smaller error? And which loses fewer elements?
"""

# %%
quantized = yours("t24.quantize")
print(f"\n{'':11}{'no scale':>18}{'its own scale':>18}\n{'':11}" + "     error    lost" * 2)
for name, x in zip(["x", "weight", "dy"], block[-1], strict=True):
    for kind in E4M3, E5M2:
        values, scale = quantized(x, kind)
        print(f"{name:6} {kind.name}", end="")
        for near, by in [(rounded(x, kind), 1), (values * scale, 1 / scale)]:
            error = np.linalg.norm(near - x) / np.linalg.norm(x)
            print(f"{error:10.1%}{lost(x, by, kind):8.1%}", end="")
        print()

# %% [markdown]
"""
With no scale, no gradient survives at all. With one, the errors are a few percent, and e4m3's extra
bit of fraction about halves them. But it pays in range. The gradient's sizes spread the widest, and
there e4m3 drops several times as many elements. This tiny model might not miss them, but the usual
choice is the careful one: **e4m3 for inputs and weights, and e5m2 for gradients**.

A linear layer has three matmuls, and each of its three tensors goes into two of them.

| Matmul | Shapes |
|---|---|
| `y = x @ weight.T` | `(N, in) @ (in, out)` |
| `dx = dy @ weight` | `(N, out) @ (out, in)` |
| `dweight = dy.T @ x` | `(out, N) @ (N, in)` |

A scale is the same for every term of a sum, so it can wait outside. The tensor cores multiply the
8-bit values as they are, into a wider sum, and the result is multiplied by both scales.

### Exercise 5: Fp8Linear

Write that layer as an op, like lesson 4's `Gate`, with `quantized`. Quantize each tensor once, and
use the 8-bit copy in both of its matmuls. Do not round the results.
"""


# %%
class Fp8Linear(xtrain.Op):
    def forward(self, x, weight):
        raise NotImplementedError  # about five lines

    def backward(self, dy):
        raise NotImplementedError  # return the gradients of x and of weight


# %%
check("t24.Fp8Linear", Fp8Linear)

# %% [markdown]
"""
## Predict, then measure

Your op now takes the place of every linear layer. Beside it run fp32 and the engine's `"fp8"`,
which would leave layers this small alone, so we lower its threshold.

1. Every operand is wrong by some percent. Will the loss be some percent worse?
2. The gradients are as small as ever, and these runs have no loss scale. Do they need one?
"""

# %%
Mine, wide = yours("t24.Fp8Linear"), ("model.width=128", "optim.lr=0.001")


def my_linear(x, weight, bias=None):  # this model has no biases
    return Mine.apply(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)


curves = {"fp32": train("fp32", NoScaler(), *wide)[0]}
with mock.patch.object(ops.fp8, "BREAK_EVEN", 0):
    curves["xtrain's FP8"] = train("fp8", NoScaler(), *wide)[0]
with swap(ops, "linear", my_linear):
    curves["your FP8"] = train("fp32", NoScaler(), *wide)[0]
for name, curve in curves.items():
    print(f"{name:15} mean of the last 20 losses: {curve[-20:].mean():.3f}")
draw.curves(curves, same=True)

# %% [markdown]
"""
The curves end within about a percent of each other. Rounding to the nearest errs both ways, and a
batch's gradient is noisy already. The two FP8 runs are not the same, since the engine chooses other
scales and works in bf16 between the layers, and in so short a run much of a gap is luck. Neither
needs a loss scale: `dy` travels in a type with fp32's range, and gets a scale of its own just
before each matmul.

A hundred steps of a tiny model show that the idea works, and no more. Large models grow a few
activations that are far greater than the rest. One such **outlier** sets the scale of its whole
tensor, and pushes the others towards underflow. The remedy is more scales, one for each small tile.

Why go to the trouble? An 8-bit operand is half the bytes of bf16, to move and to keep for backward,
and an H100's tensor cores are rated at twice the matmuls a second. Against that, each tensor must
be read for its largest element, and then rounded. Only large layers repay those passes.
[GPT-2's do](../docs/speed.md#fewer-bits).

## The real thing

With `compute.precision = "fp16"`, lesson 6's `train_step` is given a `loss_scaler`. Its scale
starts at 65,536, and doubles after a `GROWTH_INTERVAL` of 1,000 steps with no overflow. These two
formulas are your `unscale`. They have `np.where(condition, a, b)` in place of each `if`, because a
step that is replayed, as in lesson 11, cannot ask Python to decide. `skip` is 1 after an overflow,
and then the update is blocked too. `calm_steps` is your count, and `MOST` is 2³².
"""

# %%
show("xtrain/optim/loss_scale.py:_unscaled", "xtrain/optim/loss_scale.py:_adjusted")

# %% [markdown]
"""
And this is the scale of your `quantize`. `top` is the element of greatest size, and
`finfo(dtype).max` is your `kind.largest`. `LEAST` is a tiny number, which keeps a tensor of zeros
from giving NaN.
"""

# %%
show("xtrain/backend/fp8.py:scale_for")

# %% [markdown]
"""
The one difference is the last line, which rounds the scale up to a power of `2 ** STEP`: of four,
or for gradients of 256. That wastes some range, but such a scale seldom changes from step to step.
So a GPU guesses that it has not, and rounds each value as it is made, with no pass to find the
largest first. After a wrong guess it does the work again.
[The engine's layer](../xtrain/ops/fp8.py) has your three matmuls.

The engine leaves some matmuls in bf16: attention's, and those of small layers.
[Precision](../docs/gpus.md#precision) has the rules. The master weights and the long sums are fp32
throughout, as in lesson 12.

## What to keep

- A type is a window on sizes, and a scale slides the numbers into it. It adds no digits.
- Underflow is silent, and overflow is loud. So a loss scale climbs until a gradient overflows,
  skips that step, and backs off.
- In FP8 each tensor has its own scale, from its largest element, and the scales wait outside the
  sum.
- e4m3 has more digits, for inputs and weights. e5m2 has more range, for gradients.

## As others write it

In PyTorch, each lesson of this part is a line or an argument. You know what each one buys, and what
it demands of the code.

```python
import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
qkv = torch.nn.Linear(64, 3 * 64, device=device)  # fp32 master weights: lesson 12
optimizer = torch.optim.AdamW(qkv.parameters(), fused=True)  # one pass: lesson 13
scaler = torch.amp.GradScaler(device)  # your LossScaler. With bfloat16, leave it out


@torch.compile(mode="reduce-overhead")  # fusion (13 and 20), and CUDA graphs (11)
def loss_of(x):
    q, k, v = qkv(x).unflatten(2, (6, 32)).transpose(1, 2).chunk(3, dim=1)  # stacks: lesson 10
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # flash attention: lesson 14
    return y.float().square().mean()


with torch.autocast(device, torch.float16):
    loss = loss_of(torch.randn(4, 16, 64, device=device))
scaler.scale(loss).backward()
scaler.step(optimizer)  # skipped after an overflow
scaler.update()
```

For FP8, the libraries torchao and Transformer Engine each have a layer like your `Fp8Linear`.

That ends part V. One GPU now does about all that it can, so the only way on is to use more of them.
Part VI is about scale, and [lesson 8](t08_data_parallel.ipynb) brings in a second GPU.

## Papers

- Micikevicius and others, *Mixed Precision Training* (2017). Loss scaling, and histograms like
  ours.
- Sun and others, *Hybrid 8-bit Floating Point (HFP8) Training and Inference for Deep Neural
  Networks* (2019). One type for forward, and another for backward.
- Micikevicius and others, *FP8 Formats for Deep Learning* (2022). e4m3 and e5m2 as GPUs have them.
- DeepSeek-AI, *DeepSeek-V3 Technical Report* (2024). A large run in FP8, with a scale for each
  tile.
"""
