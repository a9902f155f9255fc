# %% [markdown]
"""
# 22. Scaling laws

**A large run can be afforded only once. How can anybody know beforehand what it will cost, and how
good it will be?**

The last lessons made larger runs possible. Their cost can be counted, from the model's sizes alone.
The loss cannot, but it falls so regularly with the cost that small runs foretell larger ones. You
will count, train a family of tiny models, fit their law, and put it to the test. The training takes
about a minute of one CPU.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import os

import numpy as np

from lessons import check, show, tiny_trainer, yours
from lessons.pictures import t22 as pictures
from xtrain.config import ModelConfig

# %% [markdown]
"""
## Weights

We count lesson 5's GPT, with no biases. `model` is its **config**, the object that holds its
settings. Write C for `model.width`, T for `model.context` and V for `model.vocab_size`. It also has
`model.layers` and `model.heads`. Here are the weights of one with C = 32, T = 16 and V = 320. (The
engine rounds the number of tokens up to a multiple of 64, which suits the tensor cores.) Its head
uses the token table again.
"""

# %%
for name, weight in tiny_trainer().model.named_parameters():
    print(f"{name:32} {weight.shape}")

# %% [markdown]
"""
### Exercise 1: count_weights

Return the exact number of weights, for any sizes. This check and the next two build real models,
and compare your count with what the engine does.
"""


# %%
def count_weights(model):
    raise NotImplementedError  # about four lines


# %%
check("t22.count_weights", count_weights)

# %% [markdown]
"""
## FLOPs

As in lesson 13, only the matmuls count. One of `(m, k)` by `(k, n)` takes `2 * m * k * n` FLOPs.
So in a linear layer, each token costs 2 for each weight. Looking up a row of a table costs none.

Attention also has two matmuls with no weights in them. In each head, a token's query meets T keys,
and then T values are mixed. (Lesson 10's form computes the masked half too.) And backward makes two
matmuls for each one of forward, of the same size: a gradient for each operand.

### Exercise 2: step_flops

Return the FLOPs of one training step on `batch` sequences of T tokens.
"""


# %%
def step_flops(model, batch):
    raise NotImplementedError  # about six lines


# %%
check("t22.step_flops", step_flops)

# %% [markdown]
"""
## Bytes

In fp32 with AdamW, a weight costs 16 bytes: itself, its gradient, and two running means. That part
is fixed. The other part grows with the batch. It is the **activations**, which forward keeps on the
tape because backward will need them. With fusion on, the CPU keeps these for every token.

| Where | Kept |
|---|---|
| Each norm, of which a block has two, and the model one more | The normalised row. And its result, which the next matmul needs |
| Attention | The query, the key and the value. Each head's weights over the T positions. The mixed values |
| The MLP, whose middle is 4C wide | GELU's slope, and its result |
| The end | The logits |

### Exercise 3: kept_bytes

Return the bytes that are held when forward has made the logits, leaving out the weights' 16. The
check measures the engine's memory, and wants you within 3%.
"""


# %%
def kept_bytes(model, batch):
    raise NotImplementedError  # about six lines


# %%
check("t22.kept_bytes", kept_bytes)

# %% [markdown]
"""
Now you can weigh models that you could never build here. A common rule of thumb says that training
costs **6 FLOPs for each weight and token**: 2 forward and 4 back. See how it fares.
"""

# %%
weights_of, flops_of = yours("t22.count_weights"), yours("t22.step_flops")
bytes_of = yours("t22.kept_bytes")

print(f"\n{'':18}{'weights':>14}  FLOPs a weight  GB for weights  GB a sequence")
for name, layers, width, heads, context in [
    ("GPT-2 small", 12, 768, 12, 1024),
    ("GPT-2 XL", 48, 1600, 25, 1024),
    ("small, T = 16,384", 12, 768, 12, 16384),
]:
    model = ModelConfig(layers=layers, width=width, heads=heads, context=context, vocab_size=50304)
    weights, each = weights_of(model), flops_of(model, 1) / context
    memory = f"{16 * weights / 1e9:16.1f}{bytes_of(model, 1) / 1e9:15.1f}"
    print(f"{name:18}{weights:14,}{each / weights:16.1f}{memory}")

# %% [markdown]
"""
The rule is good until the context is long, and then attention's own matmuls take over. Its T × T
tables take over the memory too, which is why lesson 14's flash attention never stores them.

The count also says how well a run uses its hardware. Divide the model's FLOPs a second by the most
that the GPU can do, and you have the **model FLOPs utilisation**, or **MFU**. If GPT-2 small trains
on 300,000 tokens a second, that is 6.9 × 124 million × 300,000, or 257 trillion FLOPs a second. On
lesson 13's round-numbered GPU, which can do 600 trillion, the MFU is 43%. Large runs commonly reach
30 to 50%, and xtrain [logs it](../docs/runs.md#mfu) as `mfu`. Turned round, it is a forecast of
time: a run's FLOPs, over the peak times the MFU.

## A family

We will vary one thing, the width, and let a recipe fix the rest. Each model reads 20 tokens for
each of its weights. Hoffmann and others found that this gets about the lowest loss from a given
number of FLOPs, and a run of that length is called **compute-optimal**, or **Chinchilla**-optimal,
after the model with which they showed it. Wider ones get a lower learning rate. And each run has a
whole schedule of its own length: the middle of a long run, where the learning rate is still high,
is no stand-in for a short one. A run's **compute** is all its FLOPs.
"""

# %%
SMOKE = os.environ.get("XTRAIN_SIZE") == "smoke"  # then it takes seconds, and gives nonsense
BATCH, CONTEXT, TOKENS_A_WEIGHT = 16, 16, 0.3 if SMOKE else 20


def plan(width):
    """A run's steps, and its compute."""
    model = ModelConfig(layers=1, width=width, heads=2, context=CONTEXT, vocab_size=320)
    steps = round(TOKENS_A_WEIGHT * weights_of(model) / (BATCH * CONTEXT))
    return steps, steps * flops_of(model, BATCH)


def train(width, steps, seed=0):
    """The validation loss."""
    trainer = tiny_trainer(
        *(f"model.width={width}", f"model.context={CONTEXT}", f"train.batch={BATCH}"),
        *(f"optim.lr={0.2 / width}", f"optim.min_lr={0.02 / width}", f"optim.warmup={steps // 10}"),
        *(f"train.steps={steps}", f"train.seed={seed}"),
        f"train.eval_tokens={512 if SMOKE else 16384}",
    )
    for _ in range(steps):
        trainer.step()
    return trainer.evaluate()["val_loss"]


family = {}
for width in (4, 6, 8, 12, 16):
    steps, flops = plan(width)
    family[width] = flops, train(width, steps)
    print(f"width {width:2}: {steps:3} steps, {flops:.1e} FLOPs, loss {family[width][1]:.3f}")
compute, losses = np.array(list(family.values())).T

# %% [markdown]
"""
## The law

Over many sizes, such losses have been found to follow a **scaling law**, which is a **power law**
above a floor:

`loss = floor + scale * compute ** -exponent`

The **floor**, or **irreducible loss**, is what no amount of compute removes, since text is partly a
surprise to anybody. Above it, each doubling of the compute takes away the same *share* of what is
left. Subtract the floor and take logarithms, and the law is a straight line, whose slope is minus
the exponent.
"""

# %%
pictures.floors()

# %% [markdown]
"""
### Exercise 4: fit_law

Given two arrays, return `(floor, scale, exponent)`. We do not know the floor, so try 300, from 0
to just under the least loss. For each, `np.polyfit(x, y, 1)` gives the slope and the intercept of
the best line. Keep the law whose *losses* are nearest to the real ones, by the sum of the squared
differences.
"""


# %%
def fit_law(compute, losses):
    raise NotImplementedError  # about eight lines


# %%
check("t22.fit_law", fit_law)

# %% [markdown]
"""
Three free numbers will fit five points well whatever the truth is, so a close fit proves little. A
better question is how much the forecast hangs on any one run.

### Exercise 5: forecasts

Leave out each run in turn, call `fit` on the others, and work out that law's loss at the compute
`target`. Return the list of those.
"""


# %%
def forecasts(fit, compute, losses, target):
    raise NotImplementedError  # about six lines


# %%
check("t22.forecasts", forecasts)

# %% [markdown]
"""
### Exercise 6: compute_for

Whoever pays asks the other way round. Given `(floor, scale, exponent)`, return the compute that
reaches `loss`, or `np.inf` if none does.
"""


# %%
def compute_for(law, loss):
    raise NotImplementedError  # about four lines


# %%
check("t22.compute_for", compute_for)

# %% [markdown]
"""
## Predict, then measure

A forecast needs an error bar, and ours has two sources of doubt. Exercise 5 measures that of the
fit. The other is luck: the run that we foretell will have its own first weights and its own order
of batches. Train one small model with several seeds, and see how far that alone moves the loss.
"""

# %%
seeds = [family[6][1], *(train(6, plan(6)[0], seed) for seed in range(1, 5))]
luck = 2 * np.std(seeds, ddof=1)  # about 19 runs in 20 lie within two standard deviations
print("width 6 with five seeds:", ", ".join(f"{loss:.3f}" for loss in seeds))
print(f"luck: ±{luck:.3f}")

# %% [markdown]
"""
So we take the range of the forecasts with one run left out, and widen it by that much on each side.

The test is a model of width 32, twice the widest so far. Before you run the next
cell, guess its loss from the table. Then let the law speak, *before* the model is trained.
"""

# %%
fit, leaving_out = yours("t22.fit_law"), yours("t22.forecasts")
needed = yours("t22.compute_for")
floor, scale, exponent = law = fit(compute, losses)
steps, target = plan(32)

print(f"loss = {floor:.2f} + {scale:.3g} * compute ** -{exponent:.3f}")
spans = {}
for flops in (target, 1e6 * target):
    others = leaving_out(fit, compute, losses, flops)
    spans[flops] = low, high = min(others) - luck, max(others) + luck
    loss = floor + scale * flops**-exponent
    print(f"at {flops:.1e} FLOPs: {loss:.3f}, and between {low:.3f} and {high:.3f}")

# %%
found, forecast = train(32, steps), floor + scale * target**-exponent
print(f"{target / compute[-1]:.1f} times the compute of the family's largest")
print(f"forecast {forecast:.3f}, measured {found:.3f}, off by {forecast - found:+.3f}")
low, high = spans[target]
print("that is", "inside" if low <= found <= high else "outside", "the forecast's range")
print(f"the family's best was {losses.min():.3f}")
print(f"the law asks {needed(law, found) / target:.2f} of this compute for the measured loss")
pictures.forecast(compute, losses, law, target, spans[target], found)

# %% [markdown]
"""
The exponent is small, so a slight error in the loss is a large one in the bill.

One more trial asks what the law is a law *of*. From width 8 to 16, the model and its reading both
grew. **Predict:** if width 8 is given all the steps of width 16, how much of the gap will it close?
"""

# %%
print(f"width  8, its own steps:  {family[8][1]:.3f}")
print(f"width  8, 16's steps:     {train(8, plan(16)[0]):.3f}")
print(f"width 16, its own steps:  {family[16][1]:.3f}")

# %% [markdown]
"""
## How far this carries

One short step beyond the family, the law foretold the loss to within the luck of the seed, and far
better than expecting no gain. That is all that we have shown. Your figures may differ from those
printed here by as much as that luck, since the text is your own Python's library.

- **The range assumes that the law is right.** All those fits share most of their points, and the
  form of the law. The further you reach, the more that form matters, and no error bar of ours
  covers it.
- **The floor is not known.** Our points span a factor of about 30 in compute, and hardly bend. So
  the fit may put the floor at 0, which cannot be true. The forecasts for a million times the
  target's compute are no knowledge at all, even where they agree. Published laws rest on hundreds
  of runs, over many factors of ten.
- **It is the recipe's law.** More reading alone closed a good part of the gap, so this is no law of
  width. We tuned neither the learning rate nor the 20 tokens, and a recipe that suits some sizes
  better than others bends the curve.
- **These are not small GPTs in any useful sense.** They have one layer and see 16 bytes, and at
  width 16 or less, most of their weights are the token table. Our exponent is not that of large
  models, and a wider model would soon run out of text, and of context.

What does carry is the method: count, fix a recipe, fit, write the forecast down, and test it on a
run that the fit has not seen.

## The real thing

The engine counts too, so that it can refuse a model that will not fit before it builds it. This is
your exercise 1, less the norms, for every family. `hidden_width` is the MLP's middle, a Llama's MLP
has three matrices, `kv_heads` lets heads share keys and values, `tied` says that the head is the
token table, and `longest` is the number of positions. The `speedrun` family has further tables,
whose rows it adds to attention's values.
"""

# %%
show("xtrain/models/sizes.py:weight_count")

# %% [markdown]
"""
For activations it has no formula, since that would have to know every model and every fusion. It
does what you did with the loss. It measures three short sequences, fits a curve, and reads off the
real length. Here the curve's form is known for sure: exercise 3 has a term in T, and one in T².
(`blank_weights` skips drawing the weights, `replace` copies a config with changes, and `usage.kept`
is the bytes that the `with` block left behind.)
"""

# %%
show("xtrain/memory.py:_saved_for_backward")

# %% [markdown]
"""
## What to keep

- A block has about 12C² weights. A token costs about 6 FLOPs for each, until the context is long.
- Memory is 16 bytes a weight, plus activations that grow with the tokens in a batch.
- Under a fixed recipe, loss falls smoothly with compute, and a fit foretells the next step or so.
- Judge a forecast by a run that it has not seen, and its error by the noise between seeds.

## As others write it

PyTorch can check your exercises 1 and 2 on a model of any size. A tensor on the `"meta"` device has
a shape and no memory, so this MLP of half a billion weights costs nothing.

```python
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

with torch.device("meta"):
    mlp = nn.Sequential(nn.Linear(8192, 32768, False), nn.GELU(), nn.Linear(32768, 8192, False))
    x = torch.empty(1000, 8192, requires_grad=True)  # 1,000 tokens
with FlopCounterMode(display=False) as counter:
    mlp(x).sum().backward()
weights = sum(weight.numel() for weight in mlp.parameters())
assert counter.get_total_flops() == 6 * weights * 1000
```

The law asks for ever more tokens, and has counted them as if all were equally good. They are not,
and [lesson 26](t26_data.ipynb) is about choosing them.

## Papers

- Hestness and others, *Deep Learning Scaling is Predictable, Empirically* (2017).
- Kaplan and others, *Scaling Laws for Neural Language Models* (2020). Also the rule of 6.
- Hoffmann and others, *Training Compute-Optimal Large Language Models* (2022). Chinchilla, and its
  20 tokens.
- Porian and others, *Resolving Discrepancies in Compute-Optimal Scaling of Language Models* (2024).
  How the head's FLOPs, the warm-up and the tuning of small runs change the law.
- Korthikanti and others, *Reducing Activation Recomputation in Large Transformer Models* (2022).
  Exercise 3, for large models.
"""
