# %% [markdown]
"""
# 4. Autograd

**A model has a hundred million adjustable numbers, and one score that says how wrong it is. How do
you find out which way to adjust each, without trying them one by one?**

The adjustable numbers are called **parameters** or **weights**, and the score is the **loss**.
Trying them one by one would take a hundred million runs of the model. The method of this lesson
costs about as much as three, and the heart of it fits on a postcard.

In this part of the course you also write a trainer of your own: one file that needs only NumPy, and
that by the end of lesson 6 learns to imitate Shakespeare.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np

import xtrain
from lessons import check, draw, experiment, losses, my_trainer, recorded, show, tiny_trainer, yours
from lessons.pictures import t04 as pictures
from xtrain import nn

# %% [markdown]
"""
## The slow way

Take the smallest model there is. It predicts `w * x + b`, and for `x = 3` the right answer is 5.
Its loss is the error, squared. To learn how the loss depends on `w`, nudge `w` a little each way
and watch.
"""


# %%
def loss(w, b):
    error = w * 3 + b - 5
    return error * error


h = 0.001
print("loss:      ", loss(2, 1))
print("slope in w:", round((loss(2 + h, 1) - loss(2 - h, 1)) / (2 * h), 6))
print("slope in b:", round((loss(2, 1 + h) - loss(2, 1 - h)) / (2 * h), 6))

# %% [markdown]
"""
Raise `w` by a hair, and the loss rises by twelve hairs. So we should lower it. The slopes for all
the parameters together are the **gradient**, and we also say "the gradient of `w`" for its own one.
Nudging is called taking **finite differences**. It is hard to get wrong, which makes it a fine
test, but it runs the model twice *for each parameter*.

## The fast way

Break the formula into single operations, or **ops**. Compute their values from left to right: that
is the **forward pass**. Then walk back from right to left, asking of each value, "if this rose by a
hair, how many hairs would the loss rise?" That is the **backward pass**.
"""

# %%
pictures.graph()

# %% [markdown]
"""
Follow the red numbers from the right.

- The loss moves one for one with itself: **1**.
- The loss is `error * error`. In a product, a nudge to one factor is multiplied by the other
  factor, here 2. But `error` is *both* factors, so the nudge arrives by two roads, and they add:
  2 + 2 = **4**.
- An addition passes a nudge on unchanged. So `b`, and the product beside it, each get the same
  **4**.
- A nudge to `w` is multiplied by 3 on its way to that product, where each hair is worth 4: **12**.

Those are the slopes that we measured, all from one walk. No step needed the whole formula. An op
needs only its own inputs, and the gradient of its output, which it multiplies by its own slope.
That is the chain rule. Applying it from the loss backwards is **backpropagation**, and a program
that does so for you is an **autograd**. Here is the postcard.
"""

# %%
tape = []


class Number:
    def __init__(self, value, sources=()):
        self.value, self.grad = value, 0
        self.sources = sources  # pairs: an input, and this op's slope in that input
        tape.append(self)

    def __add__(self, other):
        return Number(self.value + other.value, [(self, 1), (other, 1)])

    def __mul__(self, other):
        return Number(self.value * other.value, [(self, other.value), (other, self.value)])


w, b = Number(2), Number(1)
error = w * Number(3) + b + Number(-5)
(error * error).grad = 1

for number in reversed(tape):
    for source, slope in number.sources:
        source.grad += slope * number.grad

w.grad, b.grad

# %% [markdown]
"""
The **tape** lists the values in the order they were made. Everything that uses a value was made
after it, so when we reach it going backwards, its gradient is complete. And note the `+=`: *a value
used several times gets the sum of the gradients from all its uses.* The first two exercises are
both that one rule.

## From numbers to tensors

A Python object for each number would be hopelessly slow, so a real autograd records ops on whole
tensors. A tensor's gradient is a tensor of the same shape, with one slope for each element.

xtrain spells this as PyTorch does, the library that most people train with. `requires_grad=True`
marks the tensors whose gradients we want. `.backward()`, called on a single number such as a loss,
walks the tape, and leaves each gradient in `.grad`.
"""

# %%
x = xtrain.tensor([[1, 2, 3], [4, 5, 6]], requires_grad=True)
row = xtrain.tensor([10, 20, 30], requires_grad=True)

(x * row).sum().backward()
print(x.grad.numpy())
print(row.grad.numpy())

# %% [markdown]
"""
Each element of `x` got the factor that it was multiplied by. But `row` was broadcast, as in lesson
2, so its 10 was used twice, once with 1 and once with 4. Its gradient is their sum, 5. What is a
broadcast on the way forward is a sum on the way back.

### Exercise 1: unbroadcast

An input of shape `shape` was broadcast, and `grad` is a NumPy array with the larger shape. Return
the input's gradient. There are two kinds of stretched axis: those that were missing on the left,
and those that had length 1. For example, (3, 1) can be broadcast to (2, 3, 4).

This is the first **piece** of your trainer. When a piece passes its check, it is copied into
`lessons/my_trainer.py`, along with any helper that it calls. If you leave one blank, the solution
stands in until you come back to it. The file is yours: a change that you make there is never
overwritten, and every answer that has passed is also kept in `lessons/my_answers/`. JupyterLab does
not notice when a check changes a file that you have open, so choose *File > Reload Python File from
Disk* before you read or edit it.
"""


# %%
def unbroadcast(grad, shape):
    raise NotImplementedError


# %%
check("t04.unbroadcast", unbroadcast)

# %% [markdown]
r"""
### Exercise 2: matmul_backward

Now lesson 3's matmul, `c = a @ b`. Where is `a[i, p]` used? In every element of row `i` of `c`,
and in `c[i, j]` it is multiplied by `b[p, j]`. So, summing over its uses, and writing `dc` for the
gradient of `c`:

$$da[i, p] = \sum_j dc[i, j] \cdot b[p, j]$$

A sum of products over a shared index is itself a matmul. Write it as one, with no loop.
Then reason in the same way for `b`, and return `(da, db)`. If you get lost, let the shapes guide
you: `da` must be (m, k), and there is only one way to make that from `dc` and `b`.
"""


# %%
def matmul_backward(a, b, dc):
    raise NotImplementedError


# %%
check("t04.matmul_backward", matmul_backward)

# %% [markdown]
"""
One matmul forward, two matmuls back. That is where "about three runs of the model" came from, and
it is why lesson 3's trainer gave your kernel so many transposed views.
"""

# %% [markdown]
"""
## Your own autograd

Now build the postcard again, for arrays. One thing changes. `Number` kept each slope as a number,
but between two tensors there is a slope for every *pair* of elements, which is far too many to
store. So an op keeps a function in their place, its **rule**, which is given the gradient of the
result and returns a list of gradients, one for each input. A whole op then looks like this:

```python
def exp(x):
    y = np.exp(x.data)

    def rule(grad):
        return [grad * y]  # exp is its own slope

    return record(y, [x], rule)
```

`rule` is not run until the backward pass, but a function that is defined inside another remembers
its variables. That is how `y` is kept.

Mind the type of the numbers too, which NumPy calls their `dtype`. A trainer works in `float32`,
which has 4 bytes and about 7 digits. NumPy's default is `float64`, which takes twice the memory and
time, and one such array widens every result that it touches. So the checks want `float32` to stay
`float32`. `np.ones(shape)` and `np.zeros(shape)` give `float64`, but `np.ones_like(x)` and
`np.zeros_like(x)` keep the type of `x`. Python's own numbers, such as the 2 in `2 * x`, widen
nothing.

Your file already has these two lines.
"""

# %%
tape = []
product = np.matmul  # the function behind @. Lesson 7 puts another in its place


# %% [markdown]
"""
### Exercise 3: Tensor and record

A `Tensor` holds a NumPy array as `data`, that array's `shape`, and a `grad` that is `None` until a
gradient arrives. As in the postcard, Python turns `a + b` into `a.__add__(b)`. Give it `__add__`,
`__mul__` and, for `@`, `__matmul__`, which return `add(self, other)`, `mul(self, other)` and
`matmul(self, other)`. You write those three in a moment, and until then the check lends you them.

`record` wraps an op's result in a `Tensor`, appends `(result, inputs, rule)` to the tape, and
returns that tensor.
"""


# %%
class Tensor:
    def __init__(self, data):
        raise NotImplementedError  # three lines, and then three more methods


def record(data, inputs, rule):
    raise NotImplementedError  # three lines


# %%
check("t04.Tensor", Tensor)
check("t04.record", record)


# %% [markdown]
"""
### Exercise 4: backward

Give the loss a gradient of 1, as an array of the shape and type of its `data`. Then `pop` the tape
until it is empty. For each entry, run the rule on the result's gradient, `unbroadcast` what it
returns, and add that to each input's `grad`. Two things can go wrong that could not on the
postcard.

- A result that the loss never used still has a `grad` of `None`. Skip it.
- A rule may hand *the same array* to two inputs. NumPy's `+=` would then change both gradients, so
  make a new array for each sum.
"""


# %%
def backward(loss):
    raise NotImplementedError  # about eight lines


# %%
check("t04.backward", backward)


# %% [markdown]
"""
### Exercise 5: add, mul and matmul

The first two are the postcard's rules, and `backward` sees to their broadcasting. The third is
exercise 2, with two changes. Its operands may be **stacks** of matrices, of shapes (..., m, k) and
(..., k, n), which NumPy multiplies pair by pair. `.T` would turn all their axes round, so
transpose with `.swapaxes(-1, -2)`. And write `product(x, y)` for each `x @ y`, so that lesson 7 can
take over all your trainer's matmuls at one stroke.

From here on, a check runs your op and xtrain's on the same numbers, and compares both the results
and the gradients.
"""


# %%
def add(a, b):
    raise NotImplementedError  # one line, with a lambda for the rule


def mul(a, b):
    raise NotImplementedError  # likewise


def matmul(a, b):
    raise NotImplementedError  # about five lines


# %%
check("t04.add", add)
check("t04.mul", mul)
check("t04.matmul", matmul)


# %% [markdown]
"""
### Exercise 6: reshape and transpose

These compute nothing: they only move elements about, as lesson 2's views did. So their rules move
each gradient back to where its element came from. `transpose` swaps the axes `i` and `j`.
"""


# %%
def reshape(x, shape):
    raise NotImplementedError  # one line


def transpose(x, i, j):
    raise NotImplementedError  # one line


# %%
check("t04.reshape", reshape)
check("t04.transpose", transpose)


# %% [markdown]
"""
### Exercise 7: embedding

An **embedding** is a table of parameters, from which we look up rows by their numbers, or **ids**.
That is how a model turns a letter into a vector. Forward it is `table.data[ids]`. The ids are a
plain array of whole numbers, of any shape, and have no gradient, so the table is the only input.

Backward, each row of the table gets the sum over the places that looked it up, and 0 if none did.
The obvious way to write that is a trap:
"""

# %%
counts, ids = np.zeros(3), np.array([0, 2, 2, 2])
counts[ids] += 1
print("with +=:       ", counts)

counts = np.zeros(3)
np.add.at(counts, ids, 1)
print("with np.add.at:", counts)


# %%
def embedding(table, ids):
    raise NotImplementedError  # about five lines


# %%
check("t04.embedding", embedding)


# %% [markdown]
"""
## Your autograd learns

`my_trainer()` imports your file as it now stands. It can already learn. We hide three weights, show
it 50 examples of their work, and start from zeros. Learning is a short loop: run forward, run
backward, move each parameter a little way *against* its gradient, and repeat.
"""

# %%
mine = my_trainer("t04")
examples = np.random.default_rng(0).standard_normal((50, 3))
answers = examples @ [[2.0], [-1.0], [0.5]]

weights = mine.Tensor(np.zeros((3, 1)))
for step in range(31):
    errors = mine.Tensor(examples) @ weights + mine.Tensor(-answers)  # (50, 1)
    squares = mine.transpose(errors, 0, 1) @ errors  # their sum, which is the loss
    if step % 10 == 0:
        print(
            f"step {step:2}: loss {squares.data.item():7.3f}, weights", weights.data.T[0].round(2)
        )
    weights.grad = None
    mine.backward(squares)
    weights.data -= 0.002 * weights.grad


# %% [markdown]
"""
## The real thing

In xtrain an op is a class with two methods, which work on plain arrays. `forward` keeps on `self`
whatever `backward` will need. `backward` is your rule. You run an op with `apply`, which calls
`forward` and does what your `record` does. Here is your `reshape`. (`x: Array` and `-> Array` are
**type annotations**: notes on what goes in and comes out, which change nothing. An `Array` is a
NumPy array, or its like on a GPU.) `asynchronous` promises that the op never looks at its numbers
from Python, so Python may go on while the op's kernels are still running.
"""

# %%
show("xtrain/ops/views.py:Reshape")

# %% [markdown]
"""
Elementwise ops are so alike that they share one class, `Pointwise`, and each is only a `Rule` for
it to follow: a name, a formula for the value, and a formula for each input's gradient. These two
are `a + b` and `a * b`. (The last formula is for integers, which have no gradient.)
"""

# %%
show("xtrain/ops/arithmetic.py:ADD", "xtrain/ops/arithmetic.py:MULTIPLY")

# %% [markdown]
"""
Those are your `add` and `mul`: a sum hands on the `same` gradient, and a product multiplies it by
the *other* factor. The values that a model computes on its way to the loss are called
**activations**. Those that ops keep for `backward` often take more memory than the weights. This is
why `Pointwise` keeps only what a gradient's formula names, and only if someone needs that gradient.

Here is the heart of the walk, which xtrain does for each gradient that a rule returns. An `edge`
notes where an input came from, with its shape and its number type, `dtype`. `op` is the op that
made the input, and `op._grads[edge.output]` is your `x.grad`. `backend.elementwise(np.add, a, b)`
is `a + b` on either kind of device, and `backend.cast` sets the number type. Find exercise 1, and
both cases of your sum.
"""

# %%
show("xtrain/autograd.py:_send", start="queue.add(op)")


# %% [markdown]
"""
xtrain keeps no list, so that a result which you drop is freed at once. Each op takes a number when
it runs. The `queue` holds the ops that a gradient has reached, and the one with the highest number
goes next. That is the order in which you pop the tape.
"""

# %% [markdown]
"""
### Exercise 8: an op for xtrain

Write the op `Gate`, which computes `a * tanh(b)`, elementwise. The slope of `tanh(b)` is
`1 - tanh(b)**2`. Plain NumPy will do, since we are on the CPU, and you can leave broadcasting to
the tape. The check compares your `backward` with finite differences.
"""


# %%
class Gate(xtrain.Op):
    def forward(self, a, b):
        raise NotImplementedError

    def backward(self, grad):
        raise NotImplementedError  # return the gradients of a and of b


# %%
check("t04.Gate", Gate)

# %% [markdown]
"""
## Your op, in the real trainer

A text is stored as bytes, numbers from 0 to 255, and in English or Python one byte is one
character. Here is a model that guesses the next byte from the current byte alone. It is built from
three of xtrain's parts.

- A `Module` is an object that owns parameters, and whose `forward` says what to do with them. (A
  whole tensor of adjustable numbers is also called "a parameter".)
- An `Embedding` owns exercise 7's table. This one has a row for each of the `vocab_size` possible
  bytes, and each row has `width` numbers.
- A `Linear`, or linear layer, multiplies each vector by a matrix of parameters. This one turns
  `width` numbers into a score for each possible next byte.

Your op sits in the middle, and the two tables can learn only from what your `backward` tells them.
To prove it, we also train a copy whose `backward` has the wrong sign. `optim.lr`, the **learning
rate**, sets how far the parameters move in a step, and `losses` takes 60 steps and returns the loss
of each.
"""

# %%
Right = yours("t04.Gate")


class Backwards(Right):
    def backward(self, grad):
        return super().backward(-grad)


def model_with(op):
    class Guesser(nn.Module):
        def __init__(self, config):
            self.a = nn.Embedding(config.vocab_size, config.width)
            self.b = nn.Embedding(config.vocab_size, config.width)
            self.scores = nn.Linear(config.width, config.vocab_size, bias=False)
            self.scores.weight.assign(5 * self.scores.weight.numpy())
            self.scores.weight.requires_grad = False  # frozen, so that it is up to the tables

        def forward(self, ids):
            return self.scores(op.apply(self.a(ids), self.b(ids)))

    return Guesser


twins = {"Gate": Right, "Gate with the wrong sign": Backwards}
trainers = {name: tiny_trainer("optim.lr=0.05", model=model_with(op)) for name, op in twins.items()}
draw.curves({name: losses(trainer, 60) for name, trainer in trainers.items()})

# %% [markdown]
"""
Both ran without an error. A wrong gradient never raises one, and most are subtler than this: the
model merely learns a little worse than it should. That is why every op in xtrain is tested against
finite differences, and `xtrain.gradcheck` will do the same for yours.

## Predict, then measure

How far can we trust that test? The experiment compares `backward` with finite differences, for
nudges from a tenth downwards. It does so in `float32`, which keeps about 7 digits, and in
`float64`, which keeps about 16. Its measure is the **relative error**: the largest gap between a
slope from `backward` and the same slope from nudging, divided by the largest slope from `backward`.
So 0 is perfect, and 0.01 is a gap of a hundredth of the gradient's size.

1. Is a smaller nudge always better? Think about subtracting two numbers that agree in their first
   seven digits.
2. One of the functions has a deliberate bug: `x * x` that forgets one of its two uses of `x`. What
   slope will `backward` give, what will nudging give, and so what is the relative error?
"""

# %%
experiment("t04")

# %%
recorded("t04")

# %% [markdown]
"""
The plot calls the size of the nudge its "step". A large nudge measures the curve's bend as well as
its slope. A tiny one is lost in rounding. The best lies between, and with `float64` it is so good
that a right gradient and a wrong one cannot be confused. (`softmax` and `gelu` are two ops that you
will meet in the next lesson.)

The bug's error is 1.0 whatever the numbers. The true slope of `x * x` is `2x`, and with one use
forgotten `backward` says `x`. The gap is `x` too: as large as the gradient that it reported.

## What to keep

- One backward pass gives the slope for every parameter, at about twice the cost of the forward
  pass.
- An op knows only its own slope. The tape chains them, latest first.
- A value that was used many times, by broadcasting or otherwise, gets the sum of the gradients.
- Check a gradient against finite differences. Nothing else will tell you.

Open `my_trainer.py`, or reload it from disk if it is open: its first part is a whole autograd. But
our guesser sees one byte. In [lesson 5](t05_transformer.ipynb) it learns to look back.

## Papers

- Rumelhart, Hinton and Williams, *Learning representations by back-propagating errors* (1986). The
  backward pass, as the way to train a network.
- Baydin, Pearlmutter, Radul and Siskind, *Automatic differentiation in machine learning: a survey*
  (2018). The method's longer history, and how it differs from nudging.
- Paszke and others, *PyTorch: An imperative style, high-performance deep learning library* (2019).
  A tape that is recorded as the program runs.
"""
