# %% [markdown]
"""
# 26. Data

**Two runs have the same model, the same recipe and the same FLOPs, and one ends far better. What
had it been reading? And can you believe the figure that says so?**

Lesson 22's law counted every token alike. But the text for a large run comes from a **crawl**, a
copy of billions of web pages, and most of that is repeats and rubbish. In this lesson you clean a
small crawl in four steps, and judge each step in the only way that counts: by training on what is
left. The training takes about a minute of one CPU.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import hashlib
import os
from collections import Counter
from pathlib import Path

import numpy as np

from lessons import check, show, tiny_trainer, yours
from lessons.crawl import make_crawl
from lessons.pictures import t26 as pictures
from xtrain.data import Corpus, Split, Tokenizer
from xtrain.data.splits import windows
from xtrain.scoring import Scorer

SMOKE = os.environ.get("XTRAIN_SIZE") == "smoke"  # then it is quick, and its figures are nonsense

# %% [markdown]
"""
## A crawl

Each page is a **document**. Our good documents are the docstrings of your Python's library, and we
have spoilt the collection on purpose. So, unlike anybody with a real crawl, we know each document's
kind. Your functions will not be told. The first rule of data work is to read some.
"""

# %%
raw, kinds, validation = make_crawl()
kind_of = dict(zip(raw, kinds, strict=True))

for kind, count in sorted(Counter(kinds).items()):
    print(f"{count:4} {kind:10} {raw[kinds.index(kind)][:72]!r}")

# %% [markdown]
"""
We want a model of English prose, and there are three validation sets to score it on. `private` is
prose that we have kept to ourselves. `public` is a few passages that are well known, as a
benchmark's questions are. `code` is Python functions.

To judge a step, we hold the model and the *number of training tokens* fixed, and change only the
data. Such a trial, with one thing changed, is an **ablation**. Lesson 22 showed how much luck there
is in one run, so we make three, with different seeds. The scores are lesson 6's bits per byte, and
lower is better.
"""

# %%
STEPS, SEEDS = (2, [0]) if SMOKE else (200, [0, 1, 2])
tokenizer = Tokenizer.from_characters("".join(sum(validation.values(), raw)))
scores = {}


def ids_of(documents):
    return tokenizer.encode("\n\n".join(documents))


def train(corpus, seed):
    """The score on each validation set, and then on a sample of the training text."""
    trainer = tiny_trainer(
        *("optim.name=muon", "optim.lr=0.005", "optim.min_lr=0.0005", "optim.warmup=20"),
        *(f"train.steps={STEPS}", "train.batch=32", f"train.seed={seed}"),
        corpus=corpus,
    )
    for _ in range(STEPS):
        trainer.step()
    texts = [*map(ids_of, validation.values()), corpus.train.read(0, 20_000)]
    scorer = Scorer(trainer.model, tokenizer)
    return [scorer.windows(*windows(ids, 16), rows=256).bits_per_byte for ids in texts]


def judge(step, documents):
    left = sorted(Counter(kind_of[text] for text in documents).items())
    print("left:", ", ".join(f"{count} {kind}" for kind, count in left))
    corpus = Corpus(tokenizer, Split(ids_of(documents)), None, "", Path())
    scores[step] = np.array([train(corpus, seed) for seed in SEEDS])
    for name, found in zip([*validation, "training text"], scores[step].T, strict=True):
        print(f"{name:>14}: {found.mean():.2f}  (from {found.min():.2f} to {found.max():.2f})")


judge("raw", raw)

# %% [markdown]
"""
## Rubbish

Much of a crawl is not writing at all, but menus, tables and spam.
"""

# %%
for text in [text for text in raw if kind_of[text] == "junk"][:6]:
    print(repr(text[:88]))

# %% [markdown]
"""
A **quality filter** drops such pages. The cheapest kind is a list of **heuristics**, rules of thumb
that somebody found by reading. Ours are modelled on those used for the model Gopher. One of them
looks for **stop words**, the little words without which nobody can write a paragraph of English.

### Exercise 1: is_prose

Throughout this lesson, a text's **words** are `text.lower().split()`. Return whether a text passes
all four rules.

1. It has at least 20 words.
2. At least 80% of its words hold at least one letter. A character has the method `isalpha()`.
3. At least two different `STOP_WORDS` are among its words.
4. Of its lines, at most a quarter are the same as some earlier line. Leave out blank lines, which
   are those with no words.
"""

# %%
STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with", "a", "is"}


def is_prose(text):
    raise NotImplementedError  # about ten lines


# %%
check("t26.is_prose", is_prose)

# %% [markdown]
"""
**Predict:** which of the three validation scores will improve?
"""

# %%
filtered = list(filter(yours("t26.is_prose"), raw))
judge("filtered", filtered)

# %% [markdown]
"""
The prose scores improve, since more of the budget goes to prose. But the score on `code` gets
*worse*. Most of the functions broke our rules, and went out with the spam. "Quality" is not a
property of a text: it is a choice of what the model should be good at. In the same way, a filter
that was made for one language or dialect quietly removes the others.

## Copies

The web repeats itself: a licence or a notice about cookies, called **boilerplate**, stands on
millions of pages. A model spends its budget on whatever is frequent, and learns to recite it.
Removing repeats is **deduplication**.

Exact copies are easy to find. First **normalise** each text, so that differences which do not
matter vanish. Then ask a `set` or a `dict` whether it has been seen. That takes one look, however
many there are, because a set finds things by their **hash**: a number worked out from the text,
which looks random, but is always the same for the same text.

### Exercise 2: drop_copies

Two documents are copies if they have the same words in the same order. Return the list of
documents with only the first of each set of copies, as it was written, and in the order in which
they came.
"""


# %%
def drop_copies(documents):
    raise NotImplementedError  # about five lines


# %%
check("t26.drop_copies", drop_copies)

# %% [markdown]
"""
**Predict:** will the score on the training text rise or fall? And that on `private`?
"""

# %%
unique = list(yours("t26.drop_copies")(filtered))
judge("no copies", unique)

# %% [markdown]
"""
The model does worse on its training text, and better on every validation set. Reciting one notice
was easy, and flattered the training score. So a training loss says nothing about which of two
corpora is the better. But all the form letters are still there.

## Near copies

A form letter with another name in it is no exact copy, and its hash is utterly different. We need a
measure of how alike two texts are. An **n-gram**, or **shingle**, is a run of n neighbouring words.
Changing one word spoils only the n shingles that hold it. The **Jaccard similarity** of two sets of
shingles is the number that are in both, over the number that are in either: 1 for copies, and about
0 for unrelated texts.

### Exercise 3: shingles

Return the set of all runs of `n` words, each as one string with single spaces. They overlap, so
"a b c" with n = 2 gives "a b" and "b c". A text of fewer than `n` words has one shingle, which is
all of its words.
"""


# %%
def shingles(text, n):
    raise NotImplementedError  # about three lines


# %%
check("t26.shingles", shingles)

# %% [markdown]
"""
Sets of shingles are larger than the texts, and slow to compare. **MinHash** replaces each set with
a few numbers. Hash every shingle, and keep only the least hash. Among all the shingles of two
documents, each is equally likely to have the least. If that one is in both, the two documents keep
the same number, and otherwise they do not. So *the chance that they agree is their Jaccard
similarity*. Do it with many hash functions, and the share that agree is an estimate of it. A
document's list of least hashes is its **signature**.
"""

# %%
pictures.minhash()

# %% [markdown]
"""
### Exercise 4: minhash

`hashes(shingle)` returns an array, with that shingle's hash under each of the functions. Given a
set of shingles, return its signature, which is as long as one such array.
"""


# %%
def minhash(shingles, hashes):
    raise NotImplementedError  # one line is enough


# %%
check("t26.minhash", minhash)

# %% [markdown]
"""
For 128 hash functions, we cut one long hash into 128 numbers. (Python's own `hash` of a string
changes from one process to the next, so its signatures could not be stored.) To test the estimate,
we compare documents with copies of themselves in which more and more words are replaced.
"""

# %%
my_shingles, my_minhash = yours("t26.shingles"), yours("t26.minhash")


def hashes(shingle):
    return np.frombuffer(hashlib.shake_128(shingle.encode()).digest(4 * 128), np.uint32).copy()


rng, exact, estimated = np.random.default_rng(0), [], []
for share, text in zip(np.linspace(0, 0.25, 200), unique, strict=False):
    edited = " ".join("?" if rng.random() < share else word for word in text.split())
    a, b = my_shingles(text, 5), my_shingles(edited, 5)
    exact.append(len(a & b) / len(a | b))
    estimated.append(np.mean(np.equal(my_minhash(a, hashes), my_minhash(b, hashes))))
print(f"The estimate is off by {np.abs(np.subtract(exact, estimated)).mean():.3f} on average.")
pictures.estimates(exact, estimated)

# %% [markdown]
"""
A billion documents still make half a billion billion pairs. We want one look in a set, as for exact
copies. So cut each signature into **bands** of `rows` neighbouring numbers, and call two documents
near copies if *any* band is equal in both, in the same place. At a similarity s, one band is equal
with the chance `s ** rows`, so at least one is with the chance `1 - (1 - s ** rows) ** bands`. That
is nearly a step, and `rows` says where it stands. This is **locality-sensitive hashing**, or
**LSH**.
"""

# %%
pictures.bands(128)

# %% [markdown]
"""
### Exercise 5: drop_near_copies

`signatures` is an array with a row for each document, whose length is a multiple of `rows`. Return
the documents in their order, without those that share a band with *any* earlier one, even one that
was itself dropped. An array cannot go into a set, but `tuple(array)` can.
"""


# %%
def drop_near_copies(documents, signatures, rows):
    raise NotImplementedError  # about eight lines


# %%
check("t26.drop_near_copies", drop_near_copies)

# %%
signatures = np.array([my_minhash(my_shingles(text, 5), hashes) for text in unique])
distinct = list(yours("t26.drop_near_copies")(unique, signatures, 8))
judge("no near copies", distinct)

# %% [markdown]
"""
Another large gain, since the letters were more than half of the text that was left. A few of the
real docstrings went too: programmers also copy and edit.

## Contamination

The score on `public` has improved at every step, and it is the one that we would publish. But
well-known text gets quoted, and the quotations get crawled. When validation text is also in the
training data, that is **contamination**, and the score then partly measures memory.

Deduplication did not cure it. It compared the training documents only with each other, and a
quotation is a small part of a page, so the pages' similarity is low. The usual test is stricter:
one long n-gram in common is enough. If n is too small, innocent phrases match too. GPT-3's authors
used up to 13 words.

### Exercise 6: decontaminate

`validation` is a list of texts, each of at least `n` words. Return the documents, in their order,
that have no shingle of `n` words in common with any one of them. You may call `my_shingles`.
"""


# %%
def decontaminate(documents, validation, n):
    raise NotImplementedError  # about four lines


# %%
check("t26.decontaminate", decontaminate)

# %%
clean = list(yours("t26.decontaminate")(distinct, sum(validation.values(), []), 13))
judge("decontaminated", clean)

# %% [markdown]
"""
The score on `public` gets clearly worse, while that on `private` hardly moves. So the model is as
good as before, and the earlier figure was false. This is the one step that is meant to make a score
worse. It also removed some documents that we had not planted, which really do share a passage with
a validation text. Splitting a corpus at random does not keep its two parts apart.
"""

# %%
pictures.stages(scores, list(validation))

# %% [markdown]
"""
## How far this carries

Each dot is one seed. Your own figures may differ a little, since the text is your Python's.

- **We chose the dirt,** and made plenty of it, so that seconds of training can show its effect. The
  sizes of these gains say nothing about a real crawl.
- **There was text to spare.** Even the clean corpus is more than our run reads. A filter that
  leaves too little forces more epochs, and then a milder one may win.
- **A large model remembers far more.** Ours needed a passage many times over. One with billions of
  weights can recite text that it saw a few times. And no n-gram finds a benchmark that was
  translated or reworded, so the safest validation text is written after the crawl.

Real pipelines also pull the text out of HTML, pick out languages, remove personal details, and
train a small **classifier** to score each page's quality. Then they choose how much to take from
each source, which is the **data mixture**. Every one of those choices is judged as you did here.

## The real thing

xtrain trains on the text that you give it, so do your cleaning first, and write the documents to
[a file that it reads](../docs/your-own-text.md#sources). It does guard against the plainest kind
of contamination. It hashes every document, here called a record, and leaves out of training any
whose hash is also a validation record's. `where` names a record, and `cut` is where the training
text ends, if the end of the corpus is held out. That finds whole, exact copies, and would have
missed our quotations.
"""

# %%
show("xtrain/data/from_text.py:TextSplits._compared")

# %% [markdown]
"""
## What to keep

- Judge data by ablation: the same model and tokens, several seeds, and one validation set. Training
  losses on different data cannot be compared.
- A hash finds copies. MinHash estimates Jaccard similarity, and its bands find near copies without
  comparing pairs.
- A filter says what you want the model to be good at. Read what it drops.
- Look for your validation text in your training text, before you believe a score.

## As others write it

The library `datasets` holds a corpus as a table, and runs your functions over it, in several
processes if you ask. PyTorch's `DataLoader` then makes the batches. For whole crawls, `datatrove`
has this lesson's steps ready made, and `datasketch` has MinHash and LSH.

```python
import torch
from datasets import Dataset

pages = Dataset.from_dict({"text": ["The cat sat.", "the  cat sat.", "404", "A dog ran by."]})
pages = pages.map(lambda page: {"key": " ".join(page["text"].lower().split())})
first = {}
for index, key in enumerate(pages["key"]):
    first.setdefault(key, index)
pages = pages.select(list(first.values()))  # your `drop_copies`
pages = pages.filter(lambda page: len(page["text"].split()) >= 3)  # a heuristic
batch = next(iter(torch.utils.data.DataLoader(pages, batch_size=8)))
assert batch["text"] == ["The cat sat.", "A dog ran by."]
```

That was the last lesson. You can build a model, make it fast, spread it over GPUs, and judge it
honestly. In [the capstone](capstone/README.md) the data and the FLOPs are fixed, and the model is
up to you.

## Papers

- Broder, *On the resemblance and containment of documents* (1997). Shingles and MinHash.
- Lee and others, *Deduplicating Training Data Makes Language Models Better* (2022).
- Rae and others, *Scaling Language Models: Methods, Analysis & Insights from Training Gopher*
  (2021). The heuristics are in its appendix.
- Brown and others, *Language Models are Few-Shot Learners* (2020). GPT-3, and its search for
  contamination.
- Penedo and others, *The FineWeb Datasets: Decanting the Web for the Finest Text Data at Scale*
  (2024). A whole pipeline, with an ablation for every step.
"""
