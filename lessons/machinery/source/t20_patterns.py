# %% [markdown]
"""
# 20. How fusion finds its patterns

**Python runs a model one op at a time. How can an op be fused with one that has not been called
yet?**

Lesson 13 gave the answer: lazy evaluation, in which an op waits. Here you build that, in about
fifty lines: a tensor that waits, a chain that becomes one formula, and a pattern. You will also
fall into the trap that every such engine must climb out of. We build only the way forward, and
leave out gradients.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

from unittest import mock

import numpy as np

import xtrain
from lessons import check, show, swap, tiny_trainer, yours
from lessons.pictures import t20 as pictures
from xtrain import backend, ops
from xtrain.backend import cpu
from xtrain.diagnostics.profiler import profile
from xtrain.models.gpt2 import MLP

# %% [markdown]
"""
## A lazy op

A lazy, or pending, tensor is a note of work to be done: a function, and its inputs. An input is an
array, a number, or another such note. The function is either `np.matmul`, of two matrices, or
**pointwise**, which means that each element of its result needs only the same element of each
input.

One thing cannot wait, and that is the shape. The model asks for it all the time. And if two shapes
do not fit, the error should point at the line that joined them, and not at a `print` far below.

These two helpers serve the whole lesson.
"""


# %%
def waiting(x):
    """Whether x is an op that has not run."""
    return hasattr(x, "run") and x.result is None


def value_of(x):
    return x.run() if hasattr(x, "run") else x


# %% [markdown]
"""
### Exercise 1: Pending

Finish `__init__`: set `self.shape`, or raise `ValueError`, and do no arithmetic. `np.shape(x)`
works on all three kinds of input, and `np.broadcast_shapes` raises that error by itself.

`run` gets the inputs' values, launches one kernel with `backend.matmul(a, b)` or
`backend.elementwise(function, *values)`, and returns the result. It does the work only the first
time. Then it empties `self.inputs`, or one small result would keep a whole step's arrays alive.
"""


# %%
class Pending:
    def __init__(self, function, *inputs):
        self.function, self.inputs, self.result = function, list(inputs), None
        raise NotImplementedError  # about eight lines

    def run(self):
        raise NotImplementedError  # about eight lines


# %%
check("t20.Pending", Pending)

# %%
later = yours("t20.Pending")
random = np.random.default_rng(0)
x, w = random.standard_normal((2, 64, 64), np.float32)
bias, log_gain = random.standard_normal((2, 64), np.float32)


def layer():
    """tanh(h) + h * exp(log_gain), where h = x @ w + bias."""
    h = later(np.add, later(np.matmul, x, w), bias)
    return later(np.add, later(np.tanh, h), later(np.multiply, h, later(np.exp, log_gain)))


def counted(work):
    with mock.patch.object(cpu, "apply_formula", wraps=cpu.apply_formula) as launch:
        result = work()
    print("pointwise launches:", launch.call_count)
    return result


y = counted(layer)
one_by_one = counted(y.run)

# %% [markdown]
"""
## Where a chain ends

So far we have only put the work off. But when `run` is called at last, everything behind that op,
the **root**, is there to be looked at. We walk back from it, and sort what we meet into **steps**,
which will share one kernel, and **leaves**, which that kernel fetches from memory.
"""

# %%
pictures.chain()

# %% [markdown]
"""
Arrays and numbers are leaves. So are three kinds of op.

| An op that | Is a leaf, because |
|---|---|
| Has run | Its result is in memory already |
| Is a matmul | A thread has one element of each input, and a matmul needs a whole row and column |
| Has another shape than the root | It is broadcast. Here `exp` makes 64 numbers, and inside the kernel it would be worked out 4,096 times |

### Exercise 2: gather

Return the leaves and the steps of a root that is pointwise and waiting. Run nothing. Each step must
come after the steps that it reads, so the root is last. The first `add` above is reached by two
ways, and must be listed once. So must a leaf. Tell things apart by `id(x)`, since `==` on arrays
compares their numbers.
"""


# %%
def gather(root):
    raise NotImplementedError  # about thirteen lines


# %%
check("t20.gather", gather)

# %% [markdown]
"""
### Exercise 3: as_formula

Return a function that takes one value for each leaf, in their order, and returns the root's value.
It calls each step's `function` once, and launches nothing: it is what will be launched. It must use
its arguments and not the leaves' own numbers, since a backend may call it on a piece of each array,
or on symbols from which it writes a kernel.
"""


# %%
def as_formula(leaves, steps):
    raise NotImplementedError  # about seven lines


# %%
check("t20.as_formula", as_formula)

# %%
walk, join = yours("t20.gather"), yours("t20.as_formula")


def fused(root):
    leaves, steps = walk(root)
    print("steps:", ", ".join(step.function.__name__ for step in steps))
    return backend.elementwise(join(leaves, steps), *map(value_of, leaves))


together = counted(lambda: fused(layer()))
print("largest difference:", abs(together - one_by_one).max())

# %% [markdown]
"""
Five launches have become two, the small `exp` and the chain, and `layer` was not touched.

## The trap

Laziness must never show in a result. What should this print, and what will it?
"""

# %%
weights = np.float32([1, 2])
doubled = later(np.multiply, weights, 2.0)
weights[...] = 0  # as an optimizer's step overwrites them
doubled.run()

# %%
pictures.trap()

# %% [markdown]
"""
There is no error, only a wrong number. The op noted *where* its input is, and the program meant
*what it was*. Copying every input would cure that, and cost more trips than fusion saves. So turn
it round. Writes are rare, so let each write first warn those who still need the old values.

### Exercise 4: write

Do `array[...] = values`, without changing what any op in the list `readers` will give. Run none of
them, since they may yet be fused. Give them copies, of only those inputs that are in danger. A view
is in danger too, as lesson 2 showed, and `np.shares_memory(a, b)` finds it. So is the `result` of
an op that has run. Ops that read the same array should get the same copy, so that it is still one
leaf.
"""


# %%
def write(array, values, readers):
    raise NotImplementedError  # about nine lines


# %%
check("t20.write", write)

# %%
weights = np.float32([1, 2])
doubled = later(np.multiply, weights, 2.0)
yours("t20.write")(weights, 0, [doubled])
doubled.run(), weights

# %% [markdown]
"""
## A pattern

A chain takes any pointwise ops, since we make its kernel to order. A ready-made kernel is fussier.
Suppose that a library has just one epilogue, which gives `tanh(a @ b + bias)`, where `bias` has one
number for each column. A **pattern** is a function that looks behind an op for exactly that.

If it finds anything else, it **declines**, and the ops run in the ordinary way. A pattern that
declines too often costs some time. One that matches too often gives wrong answers.

### Exercise 5: epilogue

Return `(a, b, bias)` if the library's kernel can take over the work of `root`, and otherwise
`None`. Run nothing. People write a sum either way round, and work that has been done cannot be
taken over.
"""


# %%
def epilogue(root):
    raise NotImplementedError  # about nine lines


# %%
check("t20.epilogue", epilogue)

# %%
pattern = yours("t20.epilogue")

for looked in (False, True):
    product = later(np.matmul, x, w)
    if looked:
        product.run()  # as a print would
    found = pattern(later(np.tanh, later(np.add, product, bias)))
    print(f"looked at the product: {looked!s:5}  the pattern", "matches" if found else "declines")

# %% [markdown]
"""
So a line that only looks can change how a model runs, though not, rounding aside, what it computes.

## The real thing

The engine asks its patterns at the call, where ours asked at the end. This wrapper stands around
every op that has one. `patterns` is a table, in which the wrapper looks itself up. `None`
is a pattern declining, and then `definition`, the reference implementation, runs.
"""

# %%
show("xtrain/autograd.py:fusable")

# %% [markdown]
"""
This is the head of that table, with each op on the left and its pattern on the right. These are the
ops that can be steps of a chain, and a **program** is the engine's word for your `as_formula`'s
result. Further rows hold patterns like your `epilogue`, for linear layers, attention and the loss.
"""

# %%
show("xtrain/fusion/patterns.py:PATTERNS", stop="views.without_edge")

# %% [markdown]
"""
Most patterns just return a lazy tensor. Your `Pending` is two classes there: a `LazyOp` is the
work, and a `LazyTensor` is what the model holds. Python calls `__getattr__` when an object lacks an
attribute, and a lazy tensor lacks its `array`. So whoever wants the numbers sets the work off,
without knowing it. Running the op turns the tensor into a plain one, so the last line finds the
attribute.
"""

# %%
show("xtrain/fusion/lazy.py:LazyTensor", stop="def __setattr__")

# %% [markdown]
"""
Here is your `gather`. Each leaf and each step gets a number, its place in the chain's program.
`seen` is your set, `joins` is your table of where a chain ends, and `_add_op` calls `step_of` for
each operand before it adds the op's own step. A leaf is a step of the kind `INPUT`, and
`self.inputs` holds the leaves. (A plain number is written into the program. `simplify` sees through
slices, and a `Mask` is dropout's.)
"""

# %%
show("xtrain/fusion/chain.py:Chain.step_of")

# %% [markdown]
"""
And here is the first half of your `write`. Every primitive that overwrites an array calls
`announce`. A **memory** is what an array and all its views have in common. Each lazy op signs up as
a reader when it is made, and so does each op on the tape, since the activations that it saved are
in the same danger. `_take_readers_of` finds the readers of one memory, without visiting the others,
in an index that `_index_new_readers` keeps up to date.
(`written` tells a CUDA graph what it overwrites.)
"""

# %%
show("xtrain/backend/writes.py:announce", "xtrain/backend/writes.py:before_write")

# %% [markdown]
"""
The second half is up to each reader. Your `write` always copies, but a lazy op has a choice: it can
also run at once, while its input is still good. It takes the way that stores fewer numbers. Below
the method, we overwrite the input of two lazy ops, and the second has a result larger than that
input.
"""

# %%
show("xtrain/fusion/lazy.py:LazyOp.before_write")

# %%
weights = xtrain.tensor(np.float32([1, 2]))
results = {"doubled": weights * 2, "table": weights * xtrain.tensor(np.float32([[2], [3]]))}
backend.write(weights.array, 0)
for name, result in results.items():
    print(f"{name:8} is a {type(result).__name__:10}  {result.numpy().tolist()}")

# %% [markdown]
"""
The first ran before the write. The second took a copy and stayed lazy, and both are right. The
engine goes further than you did in two more ways. A chain may hold a sum along the row, so norms
join in. And the steps are a small tape, from which `xtrain/fusion/rules.py` works out a second
program, for backward.

## Predict, then measure

Here are three ways to write the same bend, `h * sigmoid(h)`, in the real model's MLP. (**Sigmoid**
is `1 / (1 + exp(-h))`, which rises smoothly from 0 to 1.) One looks at its middle, and one turns it
over and back, which moves no number. The profiler tells us which ops ran as one, and the bytes of
the whole step.

1. Which will be one chain?
2. Will the losses differ?
"""


# %%
def plain(h):
    return h * ops.sigmoid(h)


def looked_at(h):
    gate = ops.sigmoid(h)
    gate.numpy()
    return h * gate


def turned(h):
    return h * ops.sigmoid(h).transpose(0, 1).transpose(0, 1)


for bend in (plain, looked_at, turned):
    with swap(MLP, "forward", lambda mlp, x, bend=bend: mlp.down(bend(mlp.up(x)))):
        trainer = tiny_trainer()
        entries = profile(trainer, repeats=1)
    chains = {e.fused for e in entries if "sigmoid" in e.fused} or {"nothing"}
    moved, loss = sum(e.bytes for e in entries), trainer.metrics()["loss"]
    print(f"{bend.__name__:9}  {moved / 1e3:,.0f} kB  loss {loss:.4f}  fused: {chains.pop()}")

# %% [markdown]
"""
Only the plain one is fused. Looking makes `sigmoid` run. So does a transpose, which has no pattern
and so asks for its input's array. Both cost bytes, and neither changes the loss. When a model of
yours is slower than it should be, `train.profile=true` names the costliest pass that was not fused.
Look just before that line for whatever ended the chain.

## What to keep

- A lazy op settles its shape and its errors at once, and its numbers when they are needed.
- A chain is found by walking back. It ends at what has run, at matmuls, and at what is broadcast.
- Whoever puts off a read must hear of every write.
- A pattern may always decline, because the plain ops are always there.

One very large array is still written and read back several times in every layer, and no chain can
remove it: attention's scores. [Lesson 14](t14_flash_attention.ipynb) fuses it out of existence.

## Papers

- Abrams, *An APL Machine* (1970). Array operations that are put off, and then done together.
- Suhan and others, *LazyTensor: combining eager execution with domain-specific compilers* (2021).
- Chen and others, *TVM: An Automated End-to-End Optimizing Compiler for Deep Learning* (2018).
  Rules for which kinds of op may fuse.
- Ansel and others, *PyTorch 2: Faster Machine Learning Through Dynamic Python Bytecode
  Transformation and Graph Compilation* (2024). The other way: read the program before it runs.
"""
