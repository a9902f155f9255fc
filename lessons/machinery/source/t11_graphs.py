# %% [markdown]
"""
# 11. A memory pool and CUDA graphs

**Python is slow, and our whole trainer is Python. How can it keep a GPU busy?**

The usual answers are to rewrite it in C++, or to hand it to a compiler. Ours is lazier. A training
step does the same things in the same order every time, so we will let Python do them once, take a
recording, and play the recording from then on. That takes very little code. The interesting part is
what has to be true of a program before a recording of it is any good.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import weakref

import numpy as np

from lessons import check, experiment, recorded, show, swap, tiny_trainer, yours
from lessons.pictures import t11 as pictures
from xtrain import backend
from xtrain.backend import cpu

# %% [markdown]
"""
## Two workers and a queue

A launch does not wait for its kernel. It puts the kernel on a queue, called a **stream**, and
returns. The GPU takes kernels from the other end, in order. So the **host**, which is the CPU that
runs Python, and the GPU work at the same time, and a step takes as long as the slower of the two.

Say that Python needs 20 microseconds to get from one launch to the next. If a kernel runs for
longer than that, the queue never empties and Python costs nothing at all. If it runs for 5, the GPU
spends three quarters of its life waiting, and a faster GPU would only wait more. Such a step is
called **launch-bound**, or overhead-bound.
"""

# %%
pictures.timelines()

# %% [markdown]
"""
The third timeline is where we are going. A **CUDA graph** is a recording of launches. Making one is
called **capture**: you tell the stream to write down what it is given instead of running it. Then
one call **replays** the lot.

But what is written down? Not Python, and not tensors. For each launch it is only the kernel and its
arguments, and an array argument is only an address in the GPU's memory, lesson 2's `ptr`. A
recording is useless unless those addresses stay ours. So memory comes first.

## Memory that stays put

Memory on the GPU is handed out by NVIDIA's **driver**, the program that runs the GPU. Asking it
is slow. Giving memory back is worse, since the driver first waits for the queue to empty, in case
some kernel still needs it. And a step makes and drops arrays all the time.

But it makes the *same sizes* every step. So we never give anything back. A **pool** keeps each
freed piece on a shelf marked with its size, and goes to the driver only when the right shelf is
empty. PyTorch calls its pool the **caching allocator**.
"""

# %%
pictures.pool()

# %% [markdown]
"""
### Exercise 1: Pool

Write the two methods. `take(size)` returns the address of a piece of exactly `size` bytes that
nobody else is using, and calls `self.allocate(size)`, the driver, only if it must. `give_back` says
that the piece is free.
"""


# %%
class Pool:
    def __init__(self, allocate):
        self.allocate = allocate
        self.idle = {}  # size -> a list of addresses

    def take(self, size):
        raise NotImplementedError  # about three lines

    def give_back(self, address, size):
        raise NotImplementedError  # one line


# %%
check("t11.Pool", Pool)

# %% [markdown]
"""
Let us put it under the real trainer. Each time the engine asks for an empty array, we take a piece
from your pool, and `weakref.finalize` gives it back when Python drops the array. Our pretend driver
only keeps a list.
"""

# %%
from_driver, requests = [], []


def allocate(size):
    from_driver.append(size)
    return sum(from_driver) - size  # the next free address


def empty(shape, dtype):
    array = np.empty(shape, dtype)
    requests.append(address := pool.take(array.nbytes))
    weakref.finalize(array, pool.give_back, address, array.nbytes)
    return array


pool, trainer = yours("t11.Pool")(allocate), tiny_trainer("compute.cpu=numpy")
with swap(cpu, "empty", empty):
    for step in range(1, 5):
        asked, allocated = len(requests), len(from_driver)
        trainer.step()
        asked, allocated = len(requests) - asked, len(from_driver) - allocated
        print(f"step {step}: {asked} arrays, {allocated} from the driver")

# %% [markdown]
"""
The first step fills the shelves. It also keeps a few small arrays for good, so the second step may
find a shelf empty, but after that the driver is never called again.

Here is the engine's pool. `_reuse` takes a block from the right shelf, if there is one, and `_grow`
is our `allocate`. The three sets are bookkeeping. `live` holds the addresses in use, and `taken`
those handed out during a capture, so a graph can tell whether its addresses are still good.
`for_graphs` reserves the small blocks that a graph has used, so that other work cannot take one and
keep it.
"""

# %%
show("xtrain/backend/cuda/memory.py:Pool.take", "xtrain/backend/cuda/memory.py:Pool.give_back")

# %% [markdown]
"""
Something should bother you. Python runs ahead of the GPU, so it may drop an array, and the pool
may hand out its memory again, while a kernel that reads it is still in the queue. Why is that safe?
Because whatever writes to that memory next joins the same queue, further back.

## A recording

We can build a graph on the CPU, and make all the classic mistakes in comfort. Every
`backend.elementwise` ends in a call to `apply_formula`, the CPU's stand-in for a launch. To
capture, we swap that for a function that only takes notes.
"""


# %%
def capture(function):
    launches = []
    noting = swap(cpu, "apply_formula", lambda *launch: launches.append(launch))
    with backend.use(device="cpu", cpu="numpy"), noting:
        function()

    def replay():
        for launch in launches:
            cpu.apply_formula(*launch)

    return replay


x = np.ones(3, np.float32)
lr = 0.5


def shrink():
    print("Python is running")
    backend.elementwise(lambda x, lr: x - lr * x, x, lr, out=x)


replay = capture(shrink)
print("after capture:", x)
for _ in range(2):
    replay()
    print("after a replay:", x)

# %% [markdown]
"""
Capture ran the Python and did none of the work. Replay did the work and ran none of our function:
the `print` never came back. Now let the schedule take the learning rate to zero, which should stop
`x` from changing.
"""

# %%
lr = 0.0
replay()
x

# %% [markdown]
"""
It halved again. The launch was recorded with the number 0.5, and knows nothing of a variable called
`lr`. There is no error, only a run whose learning rate never decays. Three rules follow.

1. **Whatever changes lives in an array**, and changes in place. The graph holds the address, and
   finds the new value there.
2. **All the work is launches.** A Python counter or an `if` runs once, at capture, and never again.
3. **The host reads nothing.** During capture no result exists yet, so there is nothing to read.

### Exercise 2: descend

This update takes smaller steps as time goes on. It is correct when Python runs it, and wrong when
it is replayed.

```python
def descend(weights, grads, lr, count):
    count += 1
    rate = float(lr) / np.sqrt(float(count))
    backend.elementwise(lambda w, g: w - rate * g, weights, grads, out=weights)
```

Rewrite it so that it can be captured. All four arguments are arrays, and `lr` and `count` hold one
number each. Between replays, the check writes new values into `grads` and `lr`. A formula can be
given such arrays like any others, since they broadcast, and `out=` may name one of its own inputs.
Make *every* array that the formula uses one of its arguments. A GPU replays a compiled kernel,
which cannot look up Python's variables, and the check is as strict.
"""


# %%
def descend(weights, grads, lr, count):
    raise NotImplementedError  # two launches


# %%
check("t11.descend", descend)

# %% [markdown]
"""
## The real thing

In xtrain one class obeys rule 1 for everybody. `backend.replay(function)` returns an object that
you call with NumPy arrays. It copies them into device arrays that it made once, runs the function
on those, and leaves the results in arrays of its own too. Here it runs your `descend`. A CPU has no
graphs, so there the function is simply called each time, but the arrays are handled just the same.
"""

# %%
my_descend, addresses = yours("t11.descend"), set()
weights, count = np.ones(3, np.float32), np.zeros((), np.float32)


def update(grads, lr):
    addresses.add(grads.ctypes.data)
    my_descend(weights, grads, lr, count)


with backend.use(device="cpu", cpu="numpy"):
    replayed = backend.replay(update)
    batches = [np.full(3, value, np.float32) for value in (1, 2, 3)]
    for grads, lr in zip(batches, (0.5, 0.25, 0.0), strict=True):
        replayed(grads, np.array(lr, np.float32))
        print(f"learning rate {lr:4}:", weights.round(3))
print(f"{len(batches)} arrays of gradients arrived at {len(addresses)} address")

# %% [markdown]
"""
This is the call. A graph fits one set of shapes, so `key` holds the shapes, with the settings and
any argument that is not an array. For each key there are `buffers`, and a `run` that calls the
function on them. `write` copies from the host into a device array, outside the recording.
"""

# %%
show("xtrain/backend/replay.py:Replay.__call__")

# %% [markdown]
"""
On a GPU, `run` is the object whose call is below. Its first call runs **eagerly**, which means in
the ordinary way, launch by launch. That compiles the kernels and fills the pool. The second call is
captured, and from then on each call is one `graph.launch()`. `warm` says that the first call is
over, and `capturable` that no capture has failed by breaking rule 3. `_is_current` asks whether
there is a graph, and whether its addresses are still good. (A function that is `repeatable` can be
cut short and run again without harm, so even its first call may be captured. Sampling uses that,
and a training step cannot.)
"""

# %%
show("xtrain/backend/cuda/graph.py:CapturedCall.__call__", start="if self.warm")

# %% [markdown]
"""
The trainer's `self.replay` wraps lesson 6's `train_step`: forward, backward, clipping and the
optimizer. What is left for the host is whatever differs from one step to the next. The tokens, the
count of targets and dropout's random `key` are the replay's arguments. The learning rate is still
worked out in Python, by lesson 6's schedule or one of your own, and `set_clock` writes it and the
step's number into the optimizer's arrays. Looking for a run that has blown up means reading from
the GPU, so that too happens out here, and only now and then. (If the very first step runs out of
memory, `_fit` tries it again with more of lesson 6's micro-batches. `_prepare_replay` and
`_check_split` guard against surprises in a user's own code.)
"""

# %%
show("xtrain/trainer.py:Trainer._update", stop="self._last_lr")

# %% [markdown]
"""
Think what this does to lesson 4's autograd. The tape and all those small objects exist for two
steps of a run. We could afford to write them for the reader, because their speed does not matter.

The rules explain some other oddities too. Clipping multiplies by `np.minimum(clip / norm, 1)` where
you might have written `if norm > clip`. And in lesson 9, attention scores all the cache's
slots every time, so that one graph serves for every token.

## Predict, then measure

The experiment compares `compute.graph = false` with `true`. A CPU has no graphs, so there it shows
only the problem, and the recorded result shows the cure. It also times the pool.

1. A replay runs the same kernels on the same numbers. How far apart will the two loss curves be?
2. A bigger batch launches just as many kernels, and each runs for longer. Sketch a step's time
   against the batch, with a graph and without. Where is each line flat, and where do they draw
   together?
"""

# %%
experiment("t11")

# %%
recorded("t11")

# %% [markdown]
"""
In the recorded run the losses are equal to the last bit, as the plot's title says. For the times,
go back to the timelines. Where the line without a graph is flat, you are looking at Python: the
GPU could do many times the work, and the step would take no longer. A graph makes no kernel
faster. It closes the gaps between them, so it gains a great deal where the kernels are short, and
next to nothing where the queue was full already.

The bars are the price of one array, with the pool and without. A real model's step asks for
hundreds. (On a CPU, the operating system plays the driver's part, and most of its price is paid
when the memory is first touched.)

The gain shrinks as the batch grows, but do not write graphs off for large ones. The next lessons
make the kernels several times shorter, which would leave Python further behind than ever.

## What to keep

- The host and the GPU work at once, and a step takes as long as the slower.
- A pool makes memory free to ask for after the first steps, and keeps its addresses ours.
- A graph records kernels, addresses and numbers. Whatever changes must live in an array.

The GPU is now never idle, so the only way forward is to give it less to do.
[Lesson 12](t12_bf16.ipynb) throws away half of every number.

## Papers

- Wilson, Johnstone, Neely and Boles, *Dynamic Storage Allocation: A Survey and Critical Review*
  (1995). Our shelves are its segregated free lists.
- Paszke and others, *PyTorch: An Imperative Style, High-Performance Deep Learning Library* (2019).
  A host that runs ahead of the GPU, and a pool that relies on the stream's order.
- Kwon, Yu, Jeong and Chun, *Nimble: Lightweight and Parallel GPU Task Scheduling for Deep Learning*
  (2020). Recording a step once, and replaying it.
"""
