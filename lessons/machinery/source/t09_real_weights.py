# %% [markdown]
"""
# 9. Real weights

**GPT-2 was trained years ago, by other people, with other code. What does it take to run it in
ours?**

Very little, because a trained model is only a set of named arrays. If our model does the same
arithmetic, their arrays will work in it. That is also the hardest test an engine can take: a
trainer learns its way round many of its own bugs, but somebody else's weights forgive nothing.

You have built a GPT, and this part of the course follows it to the models of today. In this lesson
you will load a model from the files that people share, make it write without redoing its old work,
and teach it something new. We work on a miniature in the same format, which needs no download, and
come to the real one at the end.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from lessons import check, draw, experiment, losses, recorded, show, swap, tiny_trainer, yours
from lessons.pictures import t09 as pictures
from xtrain import hub, no_grad, ops, tensor
from xtrain.generate import generate
from xtrain.hub.layout import links
from xtrain.models import build_model

# %% [markdown]
"""
## A model is a folder

Our stand-in for GPT-2 has one layer and knows one sentence by heart. That makes it a good patient:
we can tell at a glance whether it is well. At temperature 0 it always takes the likeliest token.
"""

# %%
SENTENCE = "the quick brown fox jumps over the lazy dog. "
SHAPE = "model.bias=true", "model.context=48"

trainer = tiny_trainer(*SHAPE, text=SENTENCE * 20)
losses(trainer, 100)
config, tokenizer = trainer.config.model, trainer.corpus.tokenizer


def recite(model):
    return "the q" + "".join(generate(model, tokenizer, "the q", tokens=39, temperature=0))


recite(trainer.model)

# %% [markdown]
"""
Most public models are shared on a site called the Hugging Face hub, as folders that its library,
`transformers`, can read. Writing our model in that form is called **exporting** it. `state_dict()`
gives a model's parameters as a dictionary, from name to array. Let us write them out, and then look
at the result as a stranger would.
"""

# %%
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    hub.write_folder(folder, config, trainer.model.state_dict(), tokenizer)
    print(*sorted(path.name for path in folder.iterdir()), "\n")
    theirs = load_file(folder / "model.safetensors")

their_name = {link.ours: next(iter(link.theirs)) for link in links(config)}
for name, ours in trainer.model.state_dict().items():
    if ours.ndim == 2:
        other = their_name[name]
        print(f"{name:31}{ours.shape!s:12}{other:37}{theirs[other].shape}")

# %% [markdown]
"""
`config.json` gives the sizes, the tokenizer's files say which id stands for which text, and
`model.safetensors` holds the arrays: a table of names and shapes, and then raw bytes. There is no
code in it. The list shows the matrices, with our names on the left and GPT-2's on the right.

The names differ, which is dull. But look at the shapes. We keep a linear layer's weight as
`(outputs, inputs)` and compute `x @ weight.T`. GPT-2 keeps it as `(inputs, outputs)` and computes
`x @ weight`. Neither is wrong, and they are the same layer only if the matrix is transposed on its
way from one to the other.
"""

# %%
pictures.layouts()

# %% [markdown]
"""
### Exercise 1: convert

Write `convert`, which is given one of GPT-2's arrays with GPT-2's name for it, and returns the
array as our model wants it. Use the list above. The two embeddings, `wte` and `wpe`, are tables in
which a row is looked up, and not linear layers. Biases and the norms' weights are vectors.
"""


# %%
def convert(name, array):
    raise NotImplementedError  # about three lines


# %%
check("t09.convert", convert)

# %% [markdown]
"""
Now build a model with random weights, and pour the file into it with `load_state_dict`. (`eval()`
turns dropout off.)
"""

# %%
to_ours = yours("t09.convert")
state = {ours: to_ours(other, theirs[other]) for ours, other in their_name.items()}

model = build_model(config).eval()
print("random:", recite(model))
model.load_state_dict(state)
print("loaded:", recite(model))

# %% [markdown]
"""
The random model repeats itself because its head is tied to its embedding: with nothing learned in
between, a token's vector is most like its own row.

One matrix in that list is square. Suppose that you had found the transposes by the tempting method:
load, read the complaint about a shape, fix it, and repeat until the complaints stop.
"""

# %%
square = "blocks.0.attention.out.weight"
broken = build_model(config)
broken.load_state_dict(state | {square: state[square].T})  # no complaint
recite(broken)

# %% [markdown]
"""
No error, and a damaged model. A large one might still write passable English, and you would never
know. So a loader is not tested by reading its prose. It is tested by giving the same tokens to both
programs and comparing the logits.

xtrain's loader is a table, read forwards to import and backwards to export. Each `Link` holds our
name for an array, their name and shape for it, and whether to transpose it on the way. (Transposing
a norm's vector changes nothing.) Here is the table for GPT-2, in which each `yield` gives a row,
and `yield from layer(...)` two: a weight and a bias. `C` is the width, `H` the MLP's hidden width,
and `longest` the number of positions.
"""

# %%
show("xtrain/hub/layout.py:_gpt2")

# %% [markdown]
"""
## Writing without rereading

To write, a model reads the text so far, we sample one token from its last position's logits, append
it, and go round again. So the 1,000th token costs a pass over 1,000 positions, of which we use the
last. The whole text costs 1 + 2 + ... + 1,000, about half a million positions, for a thousand
tokens.

How much of that work is new? Run the model on five tokens and then on six, and compare the first
five positions. We want no gradients, so `no_grad` tells the tape not to record.
"""

# %%
ids = tokenizer.encode("the qu").tolist()
with no_grad():
    five, six = (model(tensor([ids[:n]])).numpy() for n in (5, 6))
np.allclose(five, six[:, :5], atol=1e-4)

# %% [markdown]
"""
None of it. Attention is causal, so nothing at a position depends on what comes later, and once a
position has been computed it is finished for good.

What does the *new* position need from the old ones? The norms and the MLP treat each position
alone. Only attention looks back, and it looks at just two things: the earlier **k**eys and
**v**alues. Keep those, for each layer, and everything else can be thrown away. That store is the
**KV cache**. (Lesson 2's cache was hardware. This one is an ordinary array, with the same purpose:
to keep what will be wanted again.)
"""

# %%
pictures.cache(length=5, slots=7)

# %% [markdown]
"""
We make the cache once, with a row, or **slot**, for every position that the text could reach.
Reading the prompt fills the first slots, all in one forward pass, which is called the **prefill**.
Each **decode** step after it fills one slot, and computes one row of scores. (Using a trained
model, as we do here, is called **inference**.)

### Exercise 2: attend_next

Write a decode step for one head, in NumPy. `q`, `k` and `v` are the new token's vectors, each of
shape `(size,)`, and `t` is its position. `keys` and `values` are the cache, each `(slots, size)`.
Slots before `t` are filled, and the rest hold rubbish.

Store `k` and `v`, and return the token's attention output, `(size,)`. As in lesson 5, the scores
are divided by √size before the softmax, and a token attends to itself too.
"""


# %%
def attend_next(q, k, v, keys, values, t):
    raise NotImplementedError  # about five lines


# %%
check("t09.attend_next", attend_next)

# %% [markdown]
"""
Given a cache, the engine's `Attention` does two things that yours did not. It asks the cache for
the `positions` that we have reached, and hands it the new `k` and `v` with `extend`. Then it calls
`ops.attention`. Your function both stores and attends, so we put it in the place of that call.
(`swap` replaces one of the engine's functions for the length of a `with` block, and complains if
nothing calls it.) Our `extend` only picks out the layer's store: keys and values for each head.
Look at the loop below it: the model is never given more than **one** token.
"""

# %%
step = yours("t09.attend_next")


class Cache:
    def __init__(self):
        self.t, self.stores = 0, {}

    @property
    def positions(self):
        return tensor([self.t])

    def extend(self, layer, k, v):
        _, _, heads, size = k.shape
        empty = np.zeros((heads, 2, config.context, size), np.float32)
        self.store = self.stores.setdefault(layer, empty)
        return k, v

    def attention(self, q, k, v, p, **options):
        q, k, v = (x.numpy()[0, 0] for x in (q, k, v))  # one sequence, one token: (heads, size)
        return tensor([[[step(q[h], k[h], v[h], *self.store[h], self.t) for h in range(len(q))]]])


cache, ids = Cache(), tokenizer.encode("the q").tolist()
with no_grad(), swap(ops, "attention", cache.attention):
    for cache.t in range(43):
        logits = model(tensor([[ids[cache.t]]]), cache)
        if cache.t == len(ids) - 1:  # the prompt has been read
            ids.append(int(logits.numpy().argmax()))
tokenizer.decode(ids)

# %% [markdown]
"""
The engine's cache only stores. Its `extend` calls the method below twice, with a layer's keys and
with its values. `new` is `(B, T, heads, size)`: all the heads together, for `B` texts, and perhaps
a whole prompt of `T` tokens at once. `.array` is the array inside a `Tensor`.

A table is made at its first use, full of zeros, with a row for each slot of each text. `indices`
holds the rows to fill, which for one text are just the positions. So `put_rows` is your
`keys[t] = k`. (`announce` warns any op that still needs the table's old numbers, and `@fusable` is
explained in lesson 13.)
"""

# %%
show("xtrain/models/cache.py:KVCache.store")

# %% [markdown]
"""
It returns the whole table. The attending is left to the same `ops.attention` that trains the model.
That differs from yours in one way that matters: it does not slice off the unwritten slots, but
scores them all, and sets those beyond the query's position to minus infinity. That wastes a little
arithmetic so that every step has the same shapes, and lesson 11 shows what that buys.

The price is memory. GPT-2 has 12 layers of width 768, so a token leaves 12 × 2 × 768 numbers
behind, and a full context of 1,024 tokens leaves 75 MB in `float32`. That is for one conversation
with a small model. Lesson 16 has a way to shrink it.

## A head start

**Fine-tuning** is training that starts from a trained model's weights instead of random ones. There
is no new machinery. Here two models learn a new sentence, and one of them has seen the old one.
"""

# %%
NEW = "the quick brown dog jumps over the lazy fox. "
fresh, tuned = (tiny_trainer(*SHAPE, "optim.lr=0.003", text=NEW * 20) for _ in range(2))
tuned.model.load_state_dict(state)
draw.curves({"from random weights": losses(fresh, 40), "fine-tuned": losses(tuned, 40)})

# %%
recite(tuned.model)

# %% [markdown]
r"""
The tuned model already knew how to spell, and had only the news to learn. But the old sentence has
gone: nothing in the loss asks a model to remember. That is why fine-tuning uses few steps and a low
learning rate. It must also keep the old tokenizer, since row 17 of the embedding means whatever
token 17 meant when it was trained.

For the real GPT-2, a download of about 550 MB, put some text of your own in `my.txt`, and
run these in a terminal. The preset's optimizer and learning rates are meant for random weights, so
the second command asks for AdamW and far smaller steps.

```
python -m xtrain.sample openai-community/gpt2 --prompt "The trouble with GPUs is"
python -m xtrain.train quickstart model.init=openai-community/gpt2 data.path=my.txt \
    optim.name=adamw optim.lr=3e-5 optim.min_lr=3e-6 \
    train.batch=4 train.steps=200 run.dir=runs/tuned
python -m xtrain.export runs/tuned my-gpt2
```

## Predict, then measure

The experiment makes the same round: it loads a model, samples from it with and without the cache,
tunes it and exports it. If you are online, it downloads DistilGPT2, a GPT-2 with half the layers
(about 350 MB). Otherwise it uses random weights of the same shape, and says so.

1. The cache cuts the positions computed by a factor of hundreds. Will it cut the *time* as much?
   Think of lesson 1: for one token or for many, every weight must be fetched once.
2. Which machine gains more from the cache, a CPU or a GPU?
"""

# %%
experiment("t09")

# %%
recorded("t09")

# %% [markdown]
"""
See first which weights each result names. The recorded run's are not OpenAI's: they are those of a
GPT-2 that xtrain trained on Python source for half a minute, which is why it indents. Random ones
take just as long as trained ones, but write nonsense, and with no tokenizer to name them, their
tokens show as ids in angle brackets. Each model is then tuned for only a few steps. That lowers the
validation loss, and is far too little to teach it Python, so the sample after may well read worse
than the one before.

The cached line is nearly flat, and the other climbs. At 256 tokens, the cache computes 256 times
fewer positions. Divide the two times in that row of each table, and you get far less, and least on
the GPU. With the cache, every matmul has a single row: each weight is fetched, used for one
multiplication and one addition, and dropped. That is lesson 1's memory-bound kernel again. A GPU
has so much arithmetic to spare that, once a weight has been fetched, using it for many more rows
costs next to nothing. So much of the work that the cache saves was nearly free there, whereas a CPU
paid for every row. That is also why a service that runs a model answers many people in one batch.

## What to keep

- A model is named arrays, a few sizes and a tokenizer. Loading one is renaming and transposing.
- Shapes that fit prove nothing. Compare logits.
- The past never changes, so keep its keys and values, and compute one position for each new token.
- Fine-tuning is ordinary training from a better start.

GPT-2 now runs in our engine, but nobody would design a model that way today.
[Lesson 16](t16_modern_recipe.ipynb) brings it up to date.

## Papers

- Radford, Wu, Child, Luan, Amodei and Sutskever, *Language Models are Unsupervised Multitask
  Learners* (2019). GPT-2.
- Radford, Narasimhan, Salimans and Sutskever, *Improving Language Understanding by Generative
  Pre-Training* (2018). Train once, and fine-tune for each task.
- Pope and others, *Efficiently Scaling Transformer Inference* (2022). What the KV cache costs, and
  why writing waits for memory.
"""
