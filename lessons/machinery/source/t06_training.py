# %% [markdown]
"""
# 6. Training

**The gradient says which way is downhill. How far should you step?**

Any one answer is too far for some weights and too timid for others, and what is right at the start
of a run is wrong at its end. In this lesson you write the rule that most language models are
trained with, and it trains the real model. Then we settle what a model should read, how to tell
whether it has learned anything, and how to make it write. With that, your own trainer is finished.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import math
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

import xtrain
from lessons import (
    check,
    copy_weights,
    draw,
    experiment,
    losses,
    my_pieces,
    my_trainer,
    recorded,
    show,
    tiny_trainer,
    yours,
)
from lessons.pictures import t06 as pictures
from xtrain import optim
from xtrain.forward_pass import Batch
from xtrain.step import train_step as engines_step

globals().update(my_pieces("t05"))  # your autograd and your GPT, from my_trainer.py

# %% [markdown]
"""
## One step size does not fit all

The part of a trainer that turns gradients into new weights is the **optimizer**. The simplest is
**gradient descent**: `w -= lr * gradient`, where `lr` is a small number, the **learning rate**.
With the gradient of a random batch, it is called stochastic gradient descent, or **SGD**.

Try it on two weights, with the loss `a² / 2 + 100 b² / 2`. This is a valley, gentle along `a` and
steep across `b`. The gradient is `(a, 100 b)`, and the bottom is at (0, 0).
"""


# %%
def gradient(w):
    return w * [1, 100]


def descend(lr, steps=30):
    path = [np.array([-1.0, 0.2])]
    for _ in range(steps):
        path.append(path[-1] - lr * gradient(path[-1]))
    return np.array(path)


for lr in (0.001, 0.019, 0.025):
    a, b = descend(lr)[-1]
    print(f"lr = {lr}: after 30 steps, a = {a:.2f} and b = {b:,.2f}")

# %% [markdown]
"""
Check it by hand. Each step multiplies `a` by `1 - lr` and `b` by `1 - 100 lr`. Above 0.02, `b`
overshoots the bottom by more than it started with, and flies off: training **diverges**. So the
steep direction sets the learning rate, and with so small a one the gentle one crawls. A transformer
is such a valley in millions of directions. The embedding of a rare token, for one, gets far smaller
gradients than a matrix that every token passes through.

## Give each weight its own

The trouble is that the step is proportional to the gradient's size. So divide by that size.
**Adam** keeps two running averages for each weight, and mixes a little of each new gradient `g`
into them:

```
mean   = 0.9  * mean   + 0.1  * g        which way has it been pointing lately?
square = 0.99 * square + 0.01 * g * g    how large has it been?
```

The step is `lr * mean / sqrt(square)`. Multiply all of a weight's gradients by 100, and that does
not change. If they keep pointing one way, the ratio is near 1, and the weight moves by `lr`. If
they flip about, they cancel in `mean` but not in `square`, and it hardly moves. The first average
is also called **momentum**, and the two factors, 0.9 and 0.99, are the **betas**.

There is a flaw at the start. Both averages begin at 0, so for a while they are too small. Feed in a
gradient that is always 1:
"""

# %%
mean = 0
for t in range(1, 5):
    mean = 0.9 * mean + 0.1 * 1
    print(f"step {t}: mean = {mean:.4f}, and 1 - 0.9**{t} = {1 - 0.9**t:.4f}")

# %% [markdown]
"""
We know exactly how much too small, so we can divide by it. That is the **bias correction** (bias as
in statistics, and not a `Linear`'s).

One more ingredient makes it **AdamW**. At each step, every weight shrinks by the small share
`lr * decay`. This **weight decay** lets a weight stay large only while the gradients keep asking
for it. It acts on the weight directly. Added to the gradient instead, it would be divided by
`sqrt(square)` like everything else.

### Exercise 1: adamw

Write one step, for NumPy arrays. `t` counts from 1.

1. Update `mean` and `square`, with betas of 0.9 and 0.99.
2. Correct each, by dividing by `1 - beta**t`.
3. Multiply `w` by `1 - lr * decay`, and take off
   `lr * corrected_mean / (sqrt(corrected_square) + 1e-8)`.

Return the new `w`, `mean` and `square`. The averages are carried to the next step *uncorrected*.
"""


# %%
def adamw(w, g, mean, square, t, lr, decay):
    raise NotImplementedError  # about five lines


# %%
check("t06.adamw", adamw)

# %%
my_adamw = yours("t06.adamw")

path, mean, square = [np.array([-1.0, 0.2])], np.zeros(2), np.zeros(2)
for t in range(1, 31):
    w, mean, square = my_adamw(path[-1], gradient(path[-1]), mean, square, t, 0.04, 0)
    path.append(w)

pictures.valley({"gradient descent, lr = 0.019": descend(0.019), "Adam, lr = 0.04": np.array(path)})

# %% [markdown]
"""
Each dot is a step. Adam sets off at 45°, since to it the two directions are alike, and its swings
across the valley do not hold up its progress along it. The price is memory: two more numbers for
every weight.

## Change it as you go

A batch is a small sample of the text, so its gradient is the true one plus noise. Far from the
bottom that hardly matters. Near it, noise is most of what is left, and the weights jitter at a
distance set by the learning rate. So we **decay** the learning rate towards the end. (The word is
the same, but this has nothing to do with weight decay.) And in the first steps `square` rests on
very few gradients, while the model changes fast, so we also begin gently, with a **warm-up**. The
whole plan is the **schedule**.
"""

# %%
pictures.schedule(peak=0.01, floor=0.001, warmup=10, total=100)

# %% [markdown]
"""
### Exercise 2: schedule

Return the learning rate for `step`, which counts from 0.

- Before step `warmup`, it is `peak * (step + 1) / (warmup + 1)`, so that even the first step moves.
- From step `warmup` to step `total`, it falls from `peak` to `floor` along half a cosine wave. As
  `x` goes from 0 to 1, `(1 + cos(π x)) / 2` goes from 1 to 0.
- After that it stays at `floor`.
"""


# %%
def schedule(step, peak, floor, warmup, total):
    raise NotImplementedError  # about four lines


# %%
check("t06.schedule", schedule)

# %% [markdown]
"""
## Your optimizer, in the real trainer

xtrain's `Optimizer` lays all the weights end to end in one flat array, and their gradients in
another. Each parameter is a view of its part, as in lesson 2. A subclass asks for more such arrays
with `new_state`, and writes `update`. Ours goes through the parameters by name, gets each one's
views from `self.flat`, and hands them to your `adamw`.

`update` is handed one number, `scale`, by which to multiply the gradients. Now and then a batch
gives a freakishly large gradient, which would spoil the averages for hundreds of steps. So the
trainer measures the length of the whole gradient, its **norm**, and if that is above 1, `scale`
brings it down to 1. This is **clipping**. (This norm is linear algebra's, and not a LayerNorm. It
is lesson 3's "size of the correction".)
"""

# %%
my_schedule = yours("t06.schedule")


class Mine(optim.Optimizer):
    def __init__(self, model, config):
        super().__init__(model, config)
        self.arrays = self.weights, self.grads, self.new_state("mean"), self.new_state("square")

    def update(self, scale):
        t, config = int(self.step_number), self.config
        lr = my_schedule(t - 1, config.lr, config.min_lr, config.warmup, config.decay_steps)
        for name in self.parameters:
            w, g, mean, square = (self.flat.view(x, name) for x in self.arrays)
            decay = config.weight_decay if w.ndim > 1 else 0  # a norm's weights should stay near 1
            w[:], mean[:], square[:] = my_adamw(w, scale * g, mean, square, t, lr, decay)


optimizers = {"xtrain's AdamW": None, "yours": Mine}
curves = {
    name: losses(tiny_trainer("optim.lr=0.003", optimizer=x), 50) for name, x in optimizers.items()
}
print(f"largest gap: {np.ptp(list(curves.values()), axis=0).max():.0e}")
draw.curves(curves, same=True)

# %% [markdown]
"""
One curve lies on the other. The engine's version is written with tensors, and differs only in
working out first what is the same for every weight: `step_size` is the learning rate with the
mean's correction. `hyper` holds the learning rate, the step's number and the other settings, and
`hyper.eps` is your `1e-8`. `state` holds the two averages from one step to the next. On a GPU all
of this becomes one kernel, as lesson 13 explains.
"""

# %%
show("xtrain/optim/adamw.py:AdamW.rule")

# %% [markdown]
"""
## Your own loop

Your file has the update and its schedule. What is left is to drive them.

### Exercise 3: clip

`weights` is a list of your `Tensor`s, each with its `grad`. Their norm is the square root of the
sum of the squares of *all* the gradients' elements. If it is above `limit`, multiply every gradient
by one factor that brings it down to `limit`, so that the direction stays as it was. As in
`backward`, two gradients may be one array. Return the norm from before.
"""


# %%
def clip(weights, limit):
    raise NotImplementedError  # about five lines


# %%
check("t06.clip", clip)


# %% [markdown]
"""
### Exercise 4: AdamW

This class remembers what `adamw` needs from one step to the next: the list `weights`, a mean and a
square for each, which start as zeros, and the count `t`. `step` updates every weight from its
`grad`. As in `Mine`, write the results into the arrays that are there, with `[:] =`. Give matrices
a decay of 0.1, and vectors none.
"""


# %%
class AdamW:
    def __init__(self, weights):
        raise NotImplementedError  # four lines

    def step(self, lr):
        raise NotImplementedError  # four lines


# %%
check("t06.AdamW", AdamW)


# %% [markdown]
"""
### Exercise 5: train_step

Five moves. Forget the last step's gradients, which `backward` would otherwise add to: the weights
are `optimizer.weights`. Work out the `mean_loss`. Run `backward`. Clip to 1.0. Update. Return the
loss as a plain `float`. The check runs six steps beside xtrain's trainer.
"""


# %%
def train_step(model, optimizer, inputs, targets, lr):
    raise NotImplementedError  # about seven lines


# %%
check("t06.train_step", train_step)


# %% [markdown]
"""
### Exercise 6: Tokenizer and batch

A **tokenizer** turns text into ids and back. Yours has a token for each character that the text
holds. Keep those, sorted, in the list `characters`: a character's id is its place there. `encode`
returns a NumPy array, and a dictionary will make it quick enough for a million characters.

`batch` cuts `size` rows out of the text's ids, each from a random place, and returns lesson 5's
inputs and targets, both (size, context). A row therefore needs `context + 1` tokens.
`rng.integers(n, size=size)` draws whole numbers from 0 to n - 1.
"""


# %%
class Tokenizer:
    def __init__(self, text):
        raise NotImplementedError  # two lines

    def encode(self, text):
        raise NotImplementedError  # one line

    def decode(self, ids):
        raise NotImplementedError  # one line


def batch(ids, size, context, rng):
    raise NotImplementedError  # three lines


# %%
check("t06.Tokenizer", Tokenizer)
check("t06.batch", batch)

# %% [markdown]
"""
That is the simplest way to read a text, and it is wasteful. Let a model read as many tokens as the
text has. How much of the text has it seen?
"""

# %%
inputs, _ = yours("t06.batch")(np.arange(64_000), 1000, 64, np.random.default_rng(0))
print(f"{len(np.unique(inputs)) / 64_000:.0%} of the text")

# %% [markdown]
"""
Rows from random places overlap and leave gaps. So your trainer will deal the rows like cards. Cut
the whole text into consecutive rows, shuffle them, and use each one once. One such trip through the
text is an **epoch**. A long run takes several, and each one gets a new order and new cuts, so that
the model does not meet the same rows again.

### Exercise 7: epoch and rows_at

`epoch` returns the places where one epoch's rows start. The first is a random offset below
`context`, and the others follow `context` apart, for as long as a row fits. `rng.permutation(x)`
returns a shuffled copy of x.

`rows_at` is the second half of `batch`. It cuts a row at each of `starts`, and returns the inputs
and the targets, both (len(starts), context).
"""


# %%
def epoch(ids, context, rng):
    raise NotImplementedError  # two lines


def rows_at(ids, starts, context):
    raise NotImplementedError  # two lines


# %%
check("t06.epoch", epoch)
check("t06.rows_at", rows_at)


# %% [markdown]
"""
## Has it learned anything?

Lesson 5 showed that a low loss may mean only a good memory. So the last tenth of the text is set
aside, or "held out", as a **validation set**. The model never trains on it, and the loss there, the
**validation loss**, is the one to believe.

If the training loss keeps falling while that one rises, the model is overfitting. More text is the
best cure. Another is **dropout**, which sets a random share of the activations to zero in each
training step, so that the model cannot lean on any one of them. xtrain has it, and your trainer,
which stops long before it knows its text by heart, can do without.

### Exercise 8: evaluate and train

`evaluate` returns the mean loss over every token of `ids` but the first. Go through them
`model.context` targets at a time, each row as a batch of one: `row[None]` adds that axis. The last
row may be short, and should count for less. No `backward` follows to empty the tape, which would
come to hold every activation, so call `tape.clear()` after each row.

`train` is the loop. Make one `AdamW` for the model's `parameters`. At each step, `batches(step)`
gives the inputs and targets. The `schedule` warms up for `steps // 20` steps, and ends at a tenth
of `peak`. Print the loss every hundred steps or so, and after the last step the validation loss, to
three decimals. Return the list of every step's loss.
"""


# %%
def evaluate(model, ids):
    raise NotImplementedError  # about seven lines


def train(model, batches, val_ids, steps, peak):
    raise NotImplementedError  # about eleven lines


# %%
check("t06.evaluate", evaluate)
check("t06.train", train)


# %% [markdown]
"""
Now the test that matters. Your trainer and xtrain's start from the same weights, and read the same
batches of Python's source, a byte at a time. Yours runs no line of xtrain's.
"""

# %%
mine = my_trainer("t06")
theirs = tiny_trainer("optim.lr=0.002", "optim.min_lr=0.0002", "optim.warmup=15", "train.steps=300")
model = mine.GPT(theirs.corpus.tokenizer.vocab_size, 16, 32, 2, 1, np.random.default_rng(0))
copy_weights(theirs.model, model)
inputs, targets = theirs.corpus.val.windows(16, limit=2048)
val_ids = np.append(inputs, targets[-1, -1])


def batches(step):
    return theirs.corpus.train.batch(0, step, 8, 16)


curves = {"xtrain": losses(theirs, 300), "yours": mine.train(model, batches, val_ids, 300, 0.002)}
print("xtrain's:", {name: round(value, 3) for name, value in theirs.evaluate().items()})
print(f"largest gap: {np.ptp(list(curves.values()), axis=0).max():.0e}")
draw.curves(curves, same=True)


# %% [markdown]
"""
The gap is only rounding. A longer run, or a higher learning rate, would magnify it until the curves
part.

xtrain's second figure is the same surprise in another unit. Divide a loss by log 2 and it counts
bits: one bit is the surprise of a tossed coin. Share those among the bytes of the text, and you
have **bits per byte**. Plain text takes 8, so a model that scores 4 could be used to compress it to
half its size. Papers also quote `exp(loss)`, the **perplexity**: the model is as unsure as if it
chose evenly among that many tokens.

## Writing

To make the model write, give it the start of a text, a **prompt**. Draw one token at random by the
probabilities of the last position, append it, and repeat. This is **sampling**. Dividing the logits
by a **temperature** first controls the daring: near 0 the likeliest token always wins, and at 1 the
model's own doubts are taken at face value.

### Exercise 9: sample

Return a list of the prompt's ids and `count` more. The model takes a batch, here of one sequence,
and can see only the latest `model.context` ids. `rng.choice(n, p=...)` draws one of 0 to n - 1 by
its probability. At a temperature of exactly 0, take the `argmax`, which is called **greedy**
decoding. And clear the tape after each token.
"""


# %%
def sample(model, prompt, count, temperature, rng):
    raise NotImplementedError  # about ten lines


# %%
check("t06.sample", sample)


# %%
my_sample, tokenizer = my_trainer("t06").sample, theirs.corpus.tokenizer
for temperature in (0, 0.8, 1.5):
    ids = my_sample(model, tokenizer.encode("def "), 50, temperature, np.random.default_rng(0))
    print(f"{temperature:3}", ascii(tokenizer.decode(ids)))


# %% [markdown]
"""
Too cold, and it falls into a rut. Too hot, and it is noise. In between are common letters and
runs of spaces, which is what a second or two of training buys.

### Exercise 10: main

Put it all together. `options` has these attributes, which come from the command line.

| Attributes | For |
|---|---|
| `seed` | `np.random.default_rng(seed)`. A **seed** fixes all the random choices: the weights, the epochs and the sample |
| `context`, `width`, `heads`, `layers` | The `GPT` |
| `batch`, `steps`, `lr` | Training: the rows of a batch, the number of steps, and the peak learning rate |
| `prompt`, `tokens`, `temperature` | Sampling: a string, and how many tokens to add to it |

Make a tokenizer, and encode the text. Hold out the ids from `len(ids) * 9 // 10` on. Make the
model. From the rest of the ids, collect one `epoch` after another in a list, until it has
`steps * batch` starts. `train` the model, giving each step the `rows_at` the next `batch` of those
starts. Then print a sample, as text.
"""


# %%
def main(text, options):
    raise NotImplementedError  # about eighteen lines


# %%
check("t06.main", main)


# %%
sizes = dict(context=16, width=32, heads=2, layers=1, batch=8, steps=200, tokens=70)
options = SimpleNamespace(**sizes, lr=0.01, temperature=0.5, seed=0, prompt="to be")
my_trainer("t06").main("to be, or not to be, that is the question. " * 30, options)


# %% [markdown]
"""
One line is soon learned by heart. With that piece, your file also got the few lines that read a
command line, and it is now a program. In a terminal, from the repository's root:

```sh
python lessons/my_trainer.py
```

It fetches a megabyte of Shakespeare, trains for a few minutes, and writes. (After `make lessons`,
first run `. .venv/bin/activate`.) Name a file of your own to train on that, and see `--help`. Then
compare your file with [trainer.py](trainer.py), which is all the solutions.

## Better tokens

Bytes are a wasteful thing to read. The model spends a whole pass on the `n` of `retur`, and its
context fills up after a few words. Whole words would be better, but no list holds them all.
**Byte-pair encoding**, or BPE, finds a middle way. Start with bytes. Find the pair of neighbours
that is commonest in the text, and make it a new token. Repeat until the vocabulary is as large as
you like. Common words end up as one token, and anything else can still be spelled.

### Exercise 11: merge

`tokens` is a list of strings. Return a new list in which each occurrence of `pair`, taken from left
to right, is joined into one string. Merging `("a", "a")` in `a a a b` gives `aa a b`.
"""


# %%
def merge(tokens, pair):
    raise NotImplementedError  # about seven lines


# %%
check("t06.merge", merge)

# %%
my_merge, tokens = yours("t06.merge"), list("abracadabra_abracadabra_cabra")
for _ in range(6):
    print(f"{len(tokens)} tokens:", *tokens)
    tokens = my_merge(tokens, Counter(pairwise(tokens)).most_common(1)[0][0])

# %% [markdown]
"""
The list of merges, with the code that applies it, is a BPE tokenizer. A larger token is harder to
guess, so losses under different tokenizers cannot be compared. Bits per byte can, and that is what
the unit is for.

## A batch that does not fit

One idea separates your step from a real one. The tape holds every activation of the batch, so a
large batch may not fit in memory. But the loss is a mean over the rows, and `backward` *adds* to
each `grad`. So we can take the rows a few at a time, in **micro-batches**, and weigh each by its
share. This is **gradient accumulation**.
"""

# %%
inputs, targets = batches(0)
for parts in (1, 2, 4):
    for w in mine.parameters(model):
        w.grad = None
    for rows in np.split(np.arange(8), parts):
        loss = mine.mean_loss(model(inputs[rows]), targets[rows])
        mine.backward(loss * mine.Tensor(np.float32(1 / parts)))
    print(f"in {parts}: the gradient's norm is {mine.clip(mine.parameters(model), math.inf):.5f}")

# %% [markdown]
"""
The gradient is the same, and the tape held only a quarter as much at a time.

## The real thing

Here is the whole of xtrain's `train_step`, with the loss that it uses unless you give it another
`objective`. A `Batch` holds your `inputs` and `targets`.
"""

# %%
show("xtrain/step.py:next_token_loss", "xtrain/step.py:train_step")

# %% [markdown]
"""
It is your `train_step` around the loop that you have just seen.

| xtrain's | Yours |
|---|---|
| `optimizer.zero_grad()` | `w.grad = None`, for each weight |
| `for batch in micro_batches` | The loop above |
| `objective(model, batch)` | `mean_loss(model(inputs), targets)`. It divides by `total_targets`, the whole batch's count, which is our `1 / parts` |
| `ForwardPass` | Nothing. It tells dropout which random numbers to use, and collects any loss that a layer adds of its own |
| `.backward()` | `backward(loss)` |
| `sum(losses)` | The whole batch's loss. `detach` takes each share off the tape |
| `optimizer.step` | `clip`, and then `optimizer.step(lr)`. The learning rate is set before the call |

The two remaining arguments are `None` unless a run has several GPUs (lesson 8) or 16-bit numbers of
a small range (lesson 24). Nothing else is hidden, so you can call it yourself. Here it takes three
steps on one batch, in two micro-batches.
"""

# %%
fresh = tiny_trainer()
with xtrain.backend.use(fresh.settings):  # on the CPU, where the trainer is
    halves = Batch(xtrain.tensor(inputs), xtrain.tensor(targets)).split(2)
    for _ in range(3):
        print(f"loss {engines_step(fresh.model, fresh.optimizer, halves).item():.3f}")

# %% [markdown]
"""
Around the step is a loop that logs, evaluates, and saves the weights and the optimizer's averages
in a **checkpoint**, from which a stopped run can go on. To see it all at work, run
`python -m xtrain.train quickstart` in a terminal. `quickstart` is a **preset**, a file of settings
that comes with xtrain.

## Predict, then measure

The experiment trains one model on BPE tokens three times: with gradient descent, with AdamW at a
constant learning rate, and with AdamW on a schedule. Each starts from the same seed.

1. Put the three in order of their final bits per byte.
2. The scheduled run's learning rate is never above the constant one's. Can it ever be ahead?
"""

# %%
experiment("t06")

# %%
recorded("t06")

# %% [markdown]
"""
AdamW beats gradient descent, and the schedule gains again, with steps that are never larger. The
warm-up spares it the damage that full-sized steps do when they are taken blindly at the start. The
decay gives up speed for a quiet finish, so watch the last part of the curves, where the constant
run's weights still jitter and the scheduled run's settle. That pays only once noise has become the
limit: stop a run much earlier than these, and a constant learning rate can be ahead.

## What to keep

- AdamW divides each weight's average gradient by its typical size, so the learning rate is about
  how far a weight moves.
- Warm up, decay, and clip.
- Read the text in epochs: all of it, in a new order each time.
- Believe only the validation loss, and compare tokenizers in bits per byte.
- Writing is guessing the next token, again and again.

Your trainer is whole. Most of its arithmetic is matmuls, and [lesson 7](t07_cublas.ipynb)
hands those to a specialist.

## Papers

- Kingma and Ba, *Adam: A method for stochastic optimization* (2015).
- Loshchilov and Hutter, *Decoupled weight decay regularization* (2019), which is AdamW, and *SGDR:
  Stochastic gradient descent with warm restarts* (2017), for the cosine.
- Pascanu, Mikolov and Bengio, *On the difficulty of training recurrent neural networks* (2013).
  Clipping by the norm.
- Srivastava and others, *Dropout: A simple way to prevent neural networks from overfitting* (2014).
- Sennrich, Haddow and Birch, *Neural machine translation of rare words with subword units* (2016).
  BPE as a tokenizer.
"""
