# %% [markdown]
"""
# 16. A modern recipe

**GPT-2 dates from 2019. If you opened up a model of today, how much of it would you recognise?**

Almost all of it. The residual stream, attention and the MLP are where you left them. Four parts
have been exchanged for better ones, in a design that is named after the model Llama, and there is a
new optimizer, Muon. Lesson 9 loaded a model of the old design. This lesson builds the new one,
which tries to make each step of training *worth* more, and asks how you would know if it did.
"""

# %%
import json
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np

import experiments
from lessons import check, draw, experiment, losses, recorded, show, swap, tiny_trainer, yours
from lessons.pictures import t16 as pictures
from xtrain import ops, optim, tensor

# %% [markdown]
"""
## Three small changes

**RMSNorm** is LayerNorm with less in it. It does not subtract the mean, and has no bias. It only
divides a token's vector by its root mean square, the usual size of its elements. Keeping the size
in check turns out to be the part that mattered.
"""

# %%
x, ones = tensor([[1.0, 7.0]]), tensor([1.0, 1.0])
print("LayerNorm:", ops.layer_norm(x, ones).numpy().round(2))  # less 4, over 3
print("RMSNorm:  ", ops.rms_norm(x, ones).numpy().round(2))  # over √((1 + 49) / 2), which is 5

# %% [markdown]
"""
**SwiGLU** replaces GELU in the MLP, and you have all but written it: it is lesson 4's `Gate` with
another bend. The first matmul makes *two* hidden vectors. One goes through a bend much like GELU,
and multiplies the other. So one hidden number can turn another up, down or off. Here the first
vector is -6, 0 and 2, and the second is three 10s. The bend makes the first about 0, 0 and 1.8.
"""

# %%
ops.swiglu(tensor([[-6.0, 0, 2, 10, 10, 10]])).numpy().round(1)

# %% [markdown]
"""
**Grouped-query attention** (GQA) is about lesson 9's KV cache, which stores a key and a value for
every head. Let several heads share one key and one value, while each still asks its own query. With
`model.heads = 32` and `model.kv_heads = 8`, the cache is a quarter of the size, and the model is
hardly worse.

## Position as an angle

The fourth change is deeper. GPT-2 adds a learned vector for "position 5" and another for "position
6". But what a head usually wants to know is *how far back* a token is. GPT-2 has to learn that 5 is
just before 6, and then learn separately that 905 is just before 906.

Here is a way to get that for nothing. Take a query and a key with only two elements, so that each
is an arrow in the plane. Their score, the dot product, depends on their lengths and on the angle
between them. Now turn each arrow by an angle that grows with its position: say 20° for each token.
"""

# %%
pictures.arrows(pairs=[(2, 0), (5, 3), (5, 0)], degrees=20)

# %% [markdown]
"""
The first two pairs are in different places, but both are two tokens apart, so the angle between
them is the same and so is the score. The third pair is further apart, and the score can tell. This
is **RoPE**, the rotary position embedding. It has no parameters, and nothing is added to the
residual stream.

One arrow comes round to where it began every 18 tokens, like a clock with only a second hand. But a
head of size 64 has 32 pairs of elements, and we give each pair its own speed. The fast ones tell
neighbours apart, and the slow ones tell near from far.

### Exercise 1: rotate

Turning the arrow `(a, b)` anticlockwise gives `(a * cos - b * sin, b * cos + a * sin)`.

`x` is a `Tensor` of shape `(..., T, size)`. Element `i` is paired with element `i + size / 2`, so
the first half of a vector holds all the `a`s and the second half all the `b`s. `cos` and `sin` are
`Tensor`s of shape `(T, size / 2)`, for each position and pair. Return `x` turned, in the same
layout. You can slice a `Tensor`, and `ops.cat([first, second], -1)` joins two along their last
axis.
"""


# %%
def rotate(x, cos, sin):
    raise NotImplementedError  # about three lines


# %%
check("t16.rotate", rotate)

# %% [markdown]
"""
Give every position the very same query, and the very same key. Without RoPE all the scores would be
equal. With it, look along the diagonals.
"""

# %%
turn = yours("t16.rotate")
angles = np.outer(np.arange(5), [0.5, 0.05])  # 5 positions; a fast pair and a slow one
cos, sin = tensor(np.cos(angles)), tensor(np.sin(angles))
q, k = (turn(tensor(np.ones((5, 4))), cos, sin) for _ in "qk")
np.tril((q @ k.T).numpy()).round(2)

# %% [markdown]
"""
Each diagonal is one distance, and has one score. The values are not turned: position decides where
a head looks, and not what it finds there.

Here are the engine's speeds. `size` is a head's, and `rope_base` is 10,000 or more, so they fall
from one radian a token, for the first pair, to nearly `1 / rope_base` for the last. Each position
times each speed makes the tables `cos` and `sin`, as in the cell above.
"""

# %%
show("xtrain/models/llama.py:rotary_tables", start="# Each pair", stop="# To reach past")

# %% [markdown]
"""
The engine's Llama is lesson 5's model, handed another norm and another MLP. Its `embed` adds no
position to the tokens. It looks up their rows of the two tables, and returns them as `angles`.
"""

# %%
show("xtrain/models/llama.py:Llama.embed")

# %% [markdown]
"""
You now know enough to read the engine's `Attention`, which serves both designs. One `Linear`, three
times as wide, makes the queries, keys and values, and `ops.split` cuts them apart, with fewer heads
for the keys and values under GQA. Then come three options. **QK-norm** is an RMSNorm on each query
and key, which keeps the scores from growing without limit. `angles` is RoPE, and `cache` is lesson
9's. In the call, `p` is dropout's share, a **sliding window** limits how far back a query looks,
and `documents` is for the next lesson. After it comes a run with your `rotate` in the place of the
engine's.
"""

# %%
show("xtrain/models/transformer.py:Attention.forward")


# %%
def rope(x, cos, sin):  # the model's queries or keys, (B, T, heads, size)
    return turn(x.transpose(1, 2), cos, sin).transpose(1, 2)


curves = {"the engine's RoPE": losses(tiny_trainer("model.family=llama"), 30)}
with swap(ops, "rotate", rope):
    curves["yours"] = losses(tiny_trainer("model.family=llama"), 30)
draw.curves(curves, same=True)

# %% [markdown]
"""
## An optimizer that knows about matrices

AdamW sees a weight matrix as a bag of separate numbers. But a matrix *does* something: it takes
vectors in and gives vectors out. So does an update to it, and we can ask what that does.

Any matrix turns a circle of inputs into an ellipse. The half-lengths of the ellipse's axes are its
**singular values**: how much it stretches each of a set of perpendicular directions. Here is a 2 ×
2 gradient with singular values 3 and 0.3.
"""

# %%
gradient = np.array([[2.4, -0.18], [1.8, 0.24]])
pictures.ellipses(gradient)

# %% [markdown]
"""
A step along this gradient changes the layer ten times as much in one direction as in the other.
Real gradients are far more lopsided. Look at one from our own model, for the first matrix of its
MLP.
"""

# %%
trainer = tiny_trainer("model.family=llama")
losses(trainer, 20)
real = trainer.model.blocks[0].mlp.up.weight.grad.numpy()
stretches = np.linalg.svd(real, compute_uv=False)
print("the first 8 of 32, over the largest:", (stretches[:8] / stretches[0]).round(3))

# %% [markdown]
"""
A few directions take nearly the whole step. The learning rate must be small enough for those, and
so the rest hardly move, though they may have as much to teach. **Muon** keeps the directions and
throws away the sizes: it sets every singular value to about 1, as on the right of the picture. That
is called **orthogonalizing** the matrix.

The textbook way is to find the singular values, which is slow on a GPU. But there is a way that
uses only matmuls. `x @ x.T @ x` has the same directions as `x`, with each singular value
`s` made `s³`. Multiply by `x @ x.T` again, and you have `s⁵`. So we can apply a polynomial to all
the singular values at once, without ever knowing them. We want one that pushes everything between 0
and 1 towards 1.
"""

# %%
s = np.array([0.01, 0.1, 0.5, 1.0])
for _ in range(5):
    s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    print(s.round(2))

# %% [markdown]
"""
A small value more than triples each time, and a large one bounces about near 1. They began a
hundredfold apart and end within a factor of two, which is all that an optimizer needs. These three
coefficients are Muon's own, chosen to be quick and not exact. The method is called the
**Newton-Schulz** iteration.

### Exercise 2: orthogonalize

Do the same to a NumPy matrix `x`, of any shape. First divide it by `np.linalg.norm(x)`, the root of
the sum of its squares. No singular value is larger than that, so they now all lie between 0 and 1.
Then apply the polynomial five times, with matmuls.
"""


# %%
def orthogonalize(x):
    a, b, c = 3.4445, -4.7750, 2.0315  # a s + b s³ + c s⁵
    raise NotImplementedError  # about five lines


# %%
check("t16.orthogonalize", orthogonalize)

# %% [markdown]
"""
The rest of Muon is lesson 6's momentum: what gets orthogonalized is a running average of the
gradient. It is used for the matrices inside the layers. Embeddings are tables and norms' weights
are vectors, so those stay with AdamW.

Now your function steers the real optimizer. This time the curves are *meant* to differ, so we
smooth out the luck of the batches by plotting the validation loss.
"""

# %%
level = yours("t16.orthogonalize")


def validation_losses(name):
    trainer, found = tiny_trainer("model.family=llama", f"optim.name={name}"), {}
    for step in range(10, 101, 10):
        losses(trainer, 10)
        found[step] = trainer.evaluate()["val_loss"]
    return found


with swap(optim.muon, "orthogonalize", lambda stack: np.array([level(x) for x in stack])):
    runs = {"AdamW": validation_losses("adamw"), "Muon, with yours": validation_losses("muon")}
pictures.scores(runs)

# %% [markdown]
"""
Muon ends lower. Whether that means anything is a question for the end of the lesson.

## The real thing

The engine's version does a whole stack of matrices at once, and in 16-bit numbers if the run uses
them, since a rough answer is all that we want. `_of_norm_one` divides each matrix by its
norm, as you did. `x @ x.T` is called the Gram matrix, `G`. Each iteration builds one `factor`,
`a + b G + c G²`, with `a` on the diagonal alone, and multiplies `x` by it: three matmuls each time.
For a tall `x` it uses `x.T @ x`, which is smaller and comes to the same thing.

`i` and `j` are an element's row and column, so `i == j` is 1 on the diagonal and 0 elsewhere. The
matmul with `alpha` and `beta` is lesson 7's: it adds `c * gram @ gram` to what `factor` already
holds.
"""

# %%
show(optim.orthogonalize)
show("xtrain/optim/muon.py:_iterate")

# %% [markdown]
"""
## Predict, then measure

The experiment takes lesson 6's scheduled recipe as its **baseline**, the result to beat, and
changes one thing at a time: first the model, and then the optimizer. Its Llama shares no keys,
since that is for the cache's sake and not the loss's. It plots each run against steps, and again
against seconds.

1. Which will gain more, the other three changes to the model together, or the optimizer?
2. Muon adds fifteen matmuls for each shape of matrix to every step, however small the batch. Could
   a run win on the first plot and lose on the second?
"""

# %%
experiment("t16")

# %%
recorded("t16")

# %% [markdown]
"""
Find where each curve crosses the dashed line. That is what it needed to match the baseline, and the
plot in seconds is the one that you pay for. The run that ends lowest need not be the first to
cross, so which recipe is best can depend on how long you mean to train. It can depend on the
model's size too, so the small run and the recorded one need not agree on which change gains more.

Then be suspicious. Your trainer and your `rotate` had an easy test, that their curves must lie on
the engine's. A new recipe has none. This is one seed, one small model and one text, and nobody has
searched for each recipe's best learning rate. Before you believe a gap, see how large a gap you get
by changing only the seed, and tune the loser as hard as the winner. The `quickstart` preset is a
Llama with Muon, so you can put it on trial yourself:

```
python -m xtrain.train quickstart train.seed=1
python -m xtrain.train quickstart train.seed=2
python -m xtrain.train quickstart train.seed=1 optim.name=adamw
```

## What is each part worth?

The recipe did not stop at Llama. In the GPT-2 *speedruns*, people compete to reach a fixed loss in
the least time, and xtrain's `speedrun` preset follows what they found. It keeps the rotary
positions and Muon, and adds these:

- **QK-norm** normalises each query and key, so that no score can grow without limit.
- **ReLU²** is `relu(x) ** 2`, a cheap activation that needs no gate.
- **Zero initialisation** of each branch's last matrix lets every block start as the identity.
- **Value embeddings** are further tables of token vectors, which are added to attention's values.
  They add many weights and hardly any arithmetic.
- The embeddings have **a learning rate of their own**, over a hundred times the head's.
- Most layers attend only within a **sliding window** of recent tokens.
- Each block mixes the token's embedding, **x0**, into the stream again.
- A **soft cap**, `15 * tanh(logits / 15)`, bounds the logits.

Which of them matter? An **ablation** answers that: take the whole recipe, remove one part, and
train again. These were recorded on a GPU, with a model of four layers, 10 million tokens of English
novels and three seeds. Before you look, guess which two parts will be missed the most.
"""

# %%
ablations = json.loads((experiments.RESULTS / "benchmarks/ablations.json").read_text())
pictures.ablations(ablations["rows"])

# %% [markdown]
"""
A bar is the mean rise in validation loss without that part, and the dots are the three seeds. The
optimizer is worth the most: first Muon, and then the embeddings' learning rate. The decay of the
learning rate and the value embeddings come next. Everything else is small. Where the dots reach
into the grey band, in which the whole recipe's own seeds lie, three seeds can hardly tell the part
from luck.

That does not make the small parts useless. The soft cap and QK-norm are there to keep a long run
stable, and this run is short. An ablation also removes one part at a time, so two parts that do the
same job can each look worthless. Finally, a part must pay for the time that it takes.
[The manual](../docs/speed.md#what-each-part-of-the-recipe-is-worth) has the same table in equal
time, with Muon's own refinements.

## What to keep

- A modern layer is GPT-2's with RMSNorm, a gated MLP, shared keys and values, and rotary positions.
- Turn queries and keys by their positions, and scores depend only on distance.
- Muon gives every direction of a matrix's update the same size, using only matmuls.
- Judge a recipe by its validation loss, against the clock, and against the luck of the seed.
- An ablation shows what one part is worth. In a short run, the optimizer is worth the most.

However good the recipe, the model that comes out only continues text. [Lesson 23](t23_chat.ipynb)
teaches it to answer.

## Papers

- Zhang and Sennrich, *Root Mean Square Layer Normalization* (2019).
- Shazeer, *GLU Variants Improve Transformer* (2020). SwiGLU.
- Ainslie and others, *GQA: Training Generalized Multi-Query Transformer Models from Multi-Head
  Checkpoints* (2023). Shared keys and values.
- Su and others, *RoFormer: Enhanced Transformer with Rotary Position Embedding* (2021).
- Touvron and others, *LLaMA: Open and Efficient Foundation Language Models* (2023).
- Jordan and others, *Muon: An optimizer for hidden layers in neural networks* (a blog post, 2024).
  The method, and its three coefficients.
"""
