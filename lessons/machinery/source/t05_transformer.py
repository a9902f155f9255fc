# %% [markdown]
"""
# 5. The transformer

**In "abracadabra", what comes after an `a`?**

It depends. After `bra` comes a `c` or the end, after `ca` a `d`, after `da` a `b`. Lesson 4's
guesser sees one letter, so it cannot tell these apart however long it trains. A model has to look
back, and where it should look differs from one sentence to the next. In this lesson you build the
model that works out for itself where to look. It is the design of GPT-2, a well-known language
model of 2019, at a size that trains in a second. Piece by piece, it goes into your trainer.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import math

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
from lessons.pictures import t05 as pictures
from xtrain import nn, ops

globals().update(my_pieces("t04"))  # Tensor, record, backward and your ops, from my_trainer.py

# %% [markdown]
"""
## The game

First the rules, which so far we have left inside the trainer. Text is cut into pieces called
**tokens**. For now a token is one character, or one byte as in lesson 4. The list of all possible
tokens is the **vocabulary**, and a token's place in that list is its **id**.

The model reads a **sequence** of tokens, whose greatest length is its **context**. At *every*
position it guesses the token that comes next. So the right answers, the **targets**, are the same
text moved one place along, and one sequence of five tokens is five questions. A step takes several
sequences at once, a **batch**.
"""

# %%
pictures.game("abraca")

# %% [markdown]
"""
A guess is not one token. It is a score for each token of the vocabulary, and these scores are
called **logits**. They may be any numbers, so to make probabilities of them we take `exp`, which
makes them positive, and divide by the total. That is the **softmax**.
"""

# %%
logits = np.array([2.0, 1.0, -1.0])  # for a, b and c

shares = np.exp(logits) / np.exp(logits).sum()
print("probabilities:             ", shares.round(2))
print("loss if a, b or c is right:", -np.log(shares).round(2))

# %% [markdown]
"""
The loss is minus the logarithm of the probability that went to the right token, averaged over all
the questions. Its name is **cross-entropy**, and you can read it as surprise: 0 if the model was
sure and right, and without limit if it was sure and wrong. A model that knows nothing gives each of
V tokens 1 / V, and scores log V. For 256 bytes that is 5.55, which is where lesson 4's curves
began.

### Exercise 1: probabilities and cross_entropy

Write both for plain NumPy arrays. `probabilities` is the softmax along the last axis, however many
axes there are. For `cross_entropy`, `logits` is `(N, V)`, one row for each question, and `targets`
holds the N right ids.

There is a trap. `exp(1000)` is too large for a float. But only the *differences* within a row
matter: add 5 to all three logits above, and the extra factor cancels in the division. Use that to
keep `exp` from ever passing 1.

The loss has a second trap. If the model is sure and wrong, the target's probability rounds to 0,
whose logarithm is infinite. Adding a tiny number to it would only cap the loss. So do not call
`probabilities`. Take the logarithm on paper instead: `-log(exp(right) / total)` is
`log(total) - right`. This is known as the **log-sum-exp** trick.
"""


# %%
def probabilities(scores):
    raise NotImplementedError  # two lines


def cross_entropy(logits, targets):
    raise NotImplementedError  # about three lines


# %%
check("t05.probabilities", probabilities)
check("t05.cross_entropy", cross_entropy)

# %% [markdown]
"""
To go on your tape, each needs a rule. For one question, the loss is
`log(sum(exp(logits))) - logits[target]`. The slope of the first term in a logit is that logit's
`exp` over the sum, which is its probability. The slope of the second is -1 for the target, and 0
for the rest. So the gradient is *what the model said, less what was so*. Nudging agrees, here with
`b` as the target:
"""


# %%
def surprise(logits):
    return np.log(np.exp(logits).sum()) - logits[1]


nudged = [(surprise(logits + h) - surprise(logits - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
print("by nudging: ", np.round(nudged, 3))
print("by the rule:", (shares - [0, 1, 0]).round(3))


# %% [markdown]
"""
### Exercise 2: mean_loss

Make that an op. In the shapes from here on, B counts the sequences of the batch, T the positions,
and V the vocabulary. `logits` is a `Tensor` of shape (B, T, V), and `targets` a plain array (B, T).
Lay the B × T questions out as rows, and call `cross_entropy`. In the rule, remember that the loss
is a mean, and that the chain rule multiplies by `grad`.
"""


# %%
def mean_loss(logits, targets):
    raise NotImplementedError  # about seven lines


# %%
check("t05.mean_loss", mean_loss)


# %% [markdown]
"""
### Exercise 3: softmax

Attention, which comes next, has a softmax in the middle of the model, so that must be an op too.
Call its result `y`. A nudge to score `i` does two things. Through its own `exp` it raises `y[i]` at
the rate `y[i]`. And through the total it lowers *every* `y[j]` of the row, at the rate
`y[j] * y[i]`. Multiply each by the gradient that it meets, and add:

```
the gradient of score i  =  y[i] * (grad[i] - sum over j of grad[j] * y[j])
```

Write it with no loop, along the last axis.
"""


# %%
def softmax(x):
    raise NotImplementedError  # about five lines


# %%
check("t05.softmax", softmax)


# %% [markdown]
"""
## Looking back

Inside the model, each position holds a vector, which begins as its token's row of an embedding. The
vector's length is the model's **width**. We want each position to take in something from the
positions before it. The crudest way is to average them, but then the one letter that matters drowns
among the rest. We want a *weighted* average, with weights that depend on the text. (These are not
the model's learned weights. They are worked out afresh for each sequence.)

So each position makes three short vectors from its own, each with a `Linear`:

| Vector | What it says |
|---|---|
| a **query** | "This is what I am looking for." |
| a **key** | "This is what I am." |
| a **value** | "This is what I will tell you, if you pick me." |

Multiply one position's query by another's key, pair by pair, and add up. That **dot product** is
large when the two match. A softmax turns those scores into weights, and the result is the weighted
average of the values. This is **attention**.

Training finds the queries and keys. To see the mechanism, we choose them by hand for the text
`bra`. Let a key's two numbers mean "I am a vowel" and "I am an r". The `b` looks for a vowel, the
`r` for nothing in particular, and the `a` for an r.
"""

# %%
q = np.array([[2, 0], [0, 0], [0, 2]])
k = np.array([[0, 0], [0, 1], [1, 0]])
v = np.array([[10], [50], [0]])

pictures.attention("bra", q @ k.T, v)

# %% [markdown]
"""
Read it a row at a time. The `a` finds its r, and takes most of its result from there. The `r` has
no preference, and gets a plain average. The `b` would love the vowel, but that lies in its future,
and a model that can see the next token has nothing to learn. So the scores of later positions are
set to minus infinity, whose `exp` is 0. Attention with this **mask** is called **causal**. It is
what lets one pass answer all the questions honestly.

One detail remains. Real queries have a **size** of about 64 numbers, not 2, and the more terms a
dot product has, the further it strays from zero.
"""

# %%
rng = np.random.default_rng(0)
for size in (4, 64, 1024):
    scores = (rng.standard_normal((1000, size)) * rng.standard_normal((1000, size))).sum(1)
    print(f"size {size:4}: a typical score is ±{scores.std():.0f}")

# %% [markdown]
"""
They grow as √size. A softmax of scores that are 30 apart gives everything to one position, and a
nudge changes nothing, so there is no gradient to learn from. We therefore divide the scores by
√size.

### Exercise 4: attend

First in its plainest form, on xtrain's tape. Write causal attention for one sequence of T
positions. `q`, `k` and `v` are xtrain tensors of shape `(T, size)`, and so is the result. Use `@`,
`.T`, ordinary arithmetic, and `ops.softmax`, which works along each row. You need no backward pass:
as long as you stay with tensors, the tape has it.
"""


# %%
def attend(q, k, v):
    T, size = q.shape
    future = xtrain.tensor(np.triu(np.full((T, T), -np.inf), 1))  # 0, but -inf above the diagonal
    raise NotImplementedError  # about two lines


# %%
check("t05.attend", attend)

# %% [markdown]
"""
### Exercise 5: attention

Now the same for your own trainer, and for many sequences at once. `q`, `k` and `v` are your
`Tensor`s, of shape (..., T, size). Your `@` takes stacks and your `+` broadcasts, so there is still
no loop. But your ops take only `Tensor`s: wrap the mask in one, and multiply by another that holds
1 / √size.

As in lesson 4, `float32` must stay `float32`. So write `np.float32(number)`, and give `np.full`
that type as its third argument.
"""


# %%
def attention(q, k, v):
    raise NotImplementedError  # about five lines


# %%
check("t05.attention", attention)


# %% [markdown]
"""
## The rest of the model

Attention is the only part in which positions talk to each other. Five smaller ideas surround it.

**Positions.** A weighted average does not know the order of its terms, so attention could not tell
`bra` from `rba`. We add a second embedding to each token's, with a row for "first", one for
"second", and so on.

**Heads.** One softmax looks for one kind of thing. So the width is shared among several attentions
that run side by side, called heads. Their results are laid end to end, and a `Linear` mixes them.
The whole is **multi-head self-attention**.

**The MLP.** Having gathered something, a position needs to work on it. A "multi-layer perceptron"
is two `Linear`s: out to a **hidden** vector of four times the width, and back. Between them sits
**GELU**, an elementwise function that lets positive numbers through and turns negative ones to
nearly 0. Such a bend is called an **activation function**. Without one, two matrices in a row would
just be one matrix.

**The residual stream.** Neither part *replaces* a position's vector. Each computes a correction,
which is added to it. Recall from lesson 4 that an addition hands its gradient back unchanged. So
the gradient has a clear road from the loss to the first embedding, however many parts stand along
it.

**Norms.** All that adding lets the vector drift in size. So each part reads it through a
**LayerNorm**, which shifts and scales each position's vector to mean 0 and standard deviation 1,
and then multiplies by learned weights. (A norm or a `Linear` may also add a learned vector, its
**bias**. GPT-2's do. Ours do without, as xtrain's own model does by default.)

Attention and an MLP together make one **layer**, also called a block, though it has nothing to do
with a block of threads. A **transformer** is a pile of them.
"""

# %%
pictures.layer()

# %% [markdown]
"""
### Exercise 6: standardize and gelu

These are your last two ops. `standardize` is the first half of a LayerNorm. Along the last axis,
take off the mean, and divide by `deviation`: the square root of the mean of the squares of what is
left, with `1e-5` added under the root so that it is never 0. Call the result `y`.

If the mean and the deviation were constants, the gradient would be `grad / deviation`. But shifting
a whole row does not change `y`, and nor does stretching it. So the gradient can have no part in
either of those directions, which are "all ones" and `y` itself, and the rule takes both parts out:

```
(grad - mean(grad) - y * mean(grad * y)) / deviation        each mean is along the row
```

GELU is `x * gate`, where the gate opens smoothly from 0 to 1:

```
gate = (1 + tanh(u)) / 2        u = √(2/π) * (x + 0.044715 * x³)
```

Work this rule out yourself. `x` reaches the result by two roads, as a factor and through the gate,
and the slope of `tanh(u)` in `u` is `1 - tanh(u)**2`. Use `math.sqrt`, which widens nothing, and
write `x * x * x`, which NumPy does many times faster than `x**3`.
"""


# %%
def standardize(x):
    raise NotImplementedError  # about eight lines


def gelu(x):
    raise NotImplementedError  # about seven lines


# %%
check("t05.standardize", standardize)
check("t05.gelu", gelu)


# %% [markdown]
"""
## The parts that own weights

You have written your last rule: all the rest is made of your ops, so the tape differentiates it. A
part is a class that makes its weights in `__init__`. Python runs its `__call__` when you write
`part(x)`. Keep to the attributes' names as given, because the checks put xtrain's weights there.

How should weights start? Not at zero: then all the hidden numbers would be alike, get the same
gradient, and stay alike. So they start random, from a bell curve whose standard deviation is called
`std`. Too large, and the activations grow with each matrix. GPT-2's choice is 0.02. The matrices
that write into the residual stream start smaller still. There are two in each layer, and a sum of n
random terms grows as √n, as the scores did. So theirs is 0.02 / √(2 × layers).

### Exercise 7: Linear and LayerNorm

A `Linear` has a `weight`, a `Tensor` of shape (outputs, inputs). `rng` is a NumPy random generator,
and `rng.standard_normal(shape, np.float32)` draws numbers whose `std` is 1. It turns (..., inputs)
into (..., outputs), by multiplying by the weight's transpose. Reshape `x` to one tall matrix first,
and back afterwards: one large matmul is quicker than a stack of small ones.

A `LayerNorm` has a `weight` too, a vector that starts as ones.
"""


# %%
class Linear:
    def __init__(self, inputs, outputs, rng, std=0.02):
        raise NotImplementedError  # one line

    def __call__(self, x):
        raise NotImplementedError  # three lines


class LayerNorm:
    def __init__(self, width):
        raise NotImplementedError  # one line

    def __call__(self, x):
        raise NotImplementedError  # one line


# %%
check("t05.Linear", Linear)
check("t05.LayerNorm", LayerNorm)


# %% [markdown]
"""
### Exercise 8: Attention

It has four `Linear`s from the width, C, to the width: `q`, `k`, `v`, and `out`, which mixes the
heads' results. Only `out` writes into the stream, so only it starts at the given `std`.

Head 0 takes the first `size = C // heads` numbers of each query, key and value, head 1 the next,
and so on. Your `attention` wants T and size as the last two axes, so the shapes go:

```
(B, T, C)   reshape   (B, T, heads, size)   transpose   (B, heads, T, size)
```

Afterwards, take the same road back.
"""


# %%
class Attention:
    def __init__(self, width, heads, rng, std):
        raise NotImplementedError  # five lines

    def __call__(self, x):
        raise NotImplementedError  # about seven lines


# %%
check("t05.Attention", Attention)


# %% [markdown]
"""
### Exercise 9: MLP

Its `Linear`s are `up`, to four times the width, and `down`. Which of them starts at `std`?
"""


# %%
class MLP:
    def __init__(self, width, rng, std):
        raise NotImplementedError  # two lines

    def __call__(self, x):
        raise NotImplementedError  # one line


# %%
check("t05.MLP", MLP)


# %% [markdown]
"""
### Exercise 10: layer

Write the picture's dashed frame. `x` is the residual stream, and the other four arguments are
functions from a tensor to a tensor of the same shape. Look closely at where each arrow leaves the
stream.
"""


# %%
def layer(x, attention_norm, attention, mlp_norm, mlp):
    raise NotImplementedError  # two lines


# %%
check("t05.layer", layer)

# %% [markdown]
"""
### Exercise 11: Block and GPT

A `Block` owns an `attention_norm`, an `attention`, an `mlp_norm` and an `mlp`, and hands them to
`layer`. A `GPT` is the whole picture. It turns a plain array of ids, (B, T), into logits, (B, T,
V), and T may be less than the context.

The last `Linear` has a row of weights for each token, and so has the token embedding. GPT-2 uses
one matrix for both, which is called **tying** them. Your tape will add up the two gradients
unasked.

| Attribute | Holds |
|---|---|
| `context` | The context, for later |
| `tokens` | A `Linear` from the width to the vocabulary. Its `weight` is also the token embedding |
| `positions` | A `Tensor` (context, width), with a `std` of 0.02. Look up its rows 0 to T - 1 |
| `blocks` | A list, with a `Block` for each layer |
| `final_norm` | A `LayerNorm` |
"""


# %%
class Block:
    def __init__(self, width, heads, rng, std):
        raise NotImplementedError  # four lines

    def __call__(self, x):
        raise NotImplementedError  # one line


class GPT:
    def __init__(self, vocab, context, width, heads, layers, rng):
        raise NotImplementedError  # six lines

    def __call__(self, ids):
        raise NotImplementedError  # five lines


# %%
check("t05.Block", Block)
check("t05.GPT", GPT)


# %% [markdown]
"""
### Exercise 12: parameters

To train a model, we need a flat list of all its weights. Write a function that calls itself. A
`Tensor` is a list of one. A list holds whatever its items hold. An object that has a `__dict__`
holds whatever the values of `vars(part)` hold. Anything else, such as a number, holds none.
"""


# %%
def parameters(part):
    raise NotImplementedError  # about seven lines


# %%
check("t05.parameters", parameters)


# %% [markdown]
"""
## Your GPT, beside xtrain's

Each piece has matched the engine's. Here is the whole. `copy_weights` gives your model the weights
of xtrain's, and both take the same batch, forward and back.
"""

# %%
mine = my_trainer("t05")
theirs = tiny_trainer("model.layers=2")
model = mine.GPT(theirs.corpus.tokenizer.vocab_size, 16, 32, 2, 2, rng)
copy_weights(theirs.model, model)

inputs, targets = theirs.corpus.train.batch(seed=0, step=0, batch=8, context=16)
loss = mine.mean_loss(model(inputs), targets)
mine.backward(loss)
length = math.sqrt(sum((w.grad * w.grad).sum() for w in mine.parameters(model)))
print(f"yours:    loss {loss.data:.4f}, length of the whole gradient {length:.4f}")

theirs.step()
print(
    "xtrain's: loss {loss:.4f}, length of the whole gradient {grad_norm:.4f}".format(
        **theirs.metrics()
    )
)


# %% [markdown]
"""
## What looking back buys

Your file cannot train until lesson 6, so for now we put your `attend` and `layer` into a model of
xtrain's parts, with one layer and one head. `attend` takes one sequence, so we call it for each,
and `ops.cat` joins the results end to end.

We train it on "abracadabra " over and over, beside a second model whose attention only returns each
position's own value. You can work out that model's best possible loss. Five of the twelve letters
are an `a`, which is followed by `b` twice and by `c`, `d` and a space once each. All the other
letters leave no doubt.
"""

# %%
my_attend, my_layer = yours("t05.attend"), yours("t05.layer")


def transformer_with(attend):
    class Transformer(nn.Module):
        def __init__(self, config):
            V, T, C = config.vocab_size, config.context, config.width
            self.tokens, self.positions = nn.Embedding(V, C), nn.Embedding(T, C)
            self.q, self.k, self.v, self.mix = (nn.Linear(C, C) for _ in range(4))
            self.up, self.down = nn.Linear(C, 4 * C), nn.Linear(4 * C, C)
            self.norms = [nn.LayerNorm(C) for _ in range(3)]
            self.logits = nn.Linear(C, V)

        def attention(self, x):
            q, k, v = self.q(x), self.k(x), self.v(x)
            results = [attend(q[i], k[i], v[i]) for i in range(x.shape[0])]
            return self.mix(ops.cat(results).reshape(x.shape))

        def mlp(self, x):
            return self.down(ops.gelu(self.up(x)))

        def forward(self, ids):  # (B, T)
            x = self.tokens(ids) + self.positions.weight  # (B, T, C)
            x = my_layer(x, self.norms[0], self.attention, self.norms[1], self.mlp)
            return self.logits(self.norms[2](x))  # (B, T, V)

    return Transformer


curves, settings = {}, ["train.batch=4", "train.steps=200"]
for name, how in [("cannot look back", lambda q, k, v: v), ("with attention", my_attend)]:
    trainer = tiny_trainer(*settings, text="abracadabra " * 20, model=transformer_with(how))
    curves[name] = losses(trainer, 200)

best = -(2 * np.log(2 / 5) + 3 * np.log(1 / 5)) / 12
draw.curves(curves | {f"the best from one letter, {best:.2f}": [best] * 200})

# %% [markdown]
"""
The model that cannot look back lands on the floor that we computed, and yours goes through it. It
does not quite reach 0, and it should not: a sequence may begin at any letter, and its first
positions have little to look back at.

## The real thing

xtrain's GPT-2 has the same parts as yours, and calls a part's `__call__` its `forward`. Here is its
MLP. `ACTIVATIONS` is a dictionary of activation functions, from which a setting picks GELU.
"""

# %%
show("xtrain/models/gpt2.py:MLP.forward")

# %% [markdown]
"""
And this is its `standardize`. It has no rule, because it is made of ops that have their own, as
your `attention` is. The first line makes sure of at least `float32`, and for a LayerNorm `centre`
is true. The mark `@fusable` allows the engine to run all these ops as one kernel.
"""

# %%
show("xtrain/ops/norms.py:standardize")

# %% [markdown]
"""
The engine's attention also serves newer models than GPT-2. You will read it in lesson 16, when you
have met those.
"""


# %% [markdown]
"""
## Predict, then measure

The experiment trains the real model on Python source twice: once with a fresh batch at every step,
and once with the *same* batch again and again. Then it draws some heads' weights, as in the `bra`
picture.

1. At what loss will both curves start? A token is a byte here.
2. Which curve ends lower? Is that the better model?
3. Which half of every square of weights will be empty?
"""

# %%
experiment("t05")

# %%
recorded("t05")

# %% [markdown]
"""
Both curves start near log V, since a new model knows nothing. Given enough steps, the model that
sees one batch learns it by heart, and learns next to nothing about Python. That is **overfitting**.
As a goal it is useless, but it is the best first test of any new model: one that *cannot* overfit a
single batch has a bug.

In each square, a row is a position and a column is what it looks at, so the upper right half is the
masked future. Not every dark spot was learned. An untrained head takes a plain average, which is
drawn beside the trained ones: its first row gives all its weight to the only byte that it can see,
its second a half to each, and so on. So the top left corner is always dark, and what was learned is
how a square *differs* from that one. A stripe just under the diagonal is a head that fetches the
byte before, and a column is a byte that many later positions consult. Crisp patterns take longer to
form than a laptop's minute, so look at the recorded ones too.

## What to keep

- At every position the model gives logits for the next token. The loss is its surprise at the right
  one.
- Attention is a weighted average of values, with weights from queries and keys, and the future
  masked.
- Everything else works on one position at a time, and adds its result to the residual stream.
- Test a model by checking that its loss starts at log V, and that it can overfit one batch.

Your file has a model and its gradient. [Lesson 6](t06_training.ipynb) asks how far to step.

## Papers

- Vaswani and others, *Attention is all you need* (2017). The transformer, with its heads and √size.
- Radford and others, *Language models are unsupervised multitask learners* (2019). GPT-2.
- He, Zhang, Ren and Sun, *Deep residual learning for image recognition* (2016). Adding
  corrections to a stream.
- Ba, Kiros and Hinton, *Layer normalization* (2016).
- Hendrycks and Gimpel, *Gaussian error linear units (GELUs)* (2016).
- Press and Wolf, *Using the output embedding to improve language models* (2017). Tying.
"""
