# %% [markdown]
"""
# 8. Data parallelism

**You are given a second GPU. How can two GPUs train one model, and end with the very model that
one GPU would have made?**

Part V got the most out of one GPU. This part of the course is about more: more GPUs, more weights
and more data. Training looks hopelessly serial, since each step needs the weights from the step
before. But *within* a step there is a sum, and a sum can be shared out. In this lesson you write
the sharing and the adding up, and three trainers use them to learn as one. You need no second GPU,
nor a first.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np

from lessons import check, draw, experiment, losses, recorded, show, swap, tiny_trainer, yours
from lessons.pictures import t08 as pictures
from lessons.ranks import together
from xtrain import parallel

# %% [markdown]
"""
## The gradient is a sum

A batch's loss is the mean of its sequences' losses, and no sequence looks at another. So the
batch's gradient is the mean of their gradients, and it does not matter who computes which.

That gives us the plan, called **data parallelism**. Start one copy of the program, a **process**,
for each GPU. They are numbered from 0, and each is called a **rank** (no relation to LoRA's). Their
number is the **world size**. Every rank holds the whole model, and takes a share of the batch.
After backward, they add up their gradients, so that each has the total. That operation is an
**all-reduce**, one of the **collectives**, in which every rank takes part. Then each runs the
optimizer by itself.
"""

# %%
pictures.step([[2, 4], [6, 8, 10]])

# %% [markdown]
"""
The weights are never sent anywhere. The ranks start equal, because they use one seed, and they make
equal updates, so they stay equal.

The picture follows one weight, and a batch of five sequences. Look at what each rank divides by. It
is tempting to let each take the mean of its own share, as it would if it were alone, and then to
average the ranks.
"""

# %%
first, second = np.array([2, 4]), np.array([6, 8, 10])

print("one process:        ", np.mean([2, 4, 6, 8, 10]))
print("the mean of means:  ", (first.mean() + second.mean()) / 2)
print("each divides by all:", first.sum() / 5 + second.sum() / 5)

# %% [markdown]
"""
The mean of means gives the smaller share too loud a voice. It is right only when all shares hold
equally many targets, so it passes the obvious test and fails later. Divide by the count of the
*whole* batch, and plain addition is always right.

In xtrain a batch depends only on the seed and the step's number. So no rank has to hand out the
data: each draws the same batch, and keeps its own rows.

### Exercise 1: share

Return the `slice` of `count` things that belongs to `rank`, out of `size` ranks. Rank 0 has the
first stretch, rank 1 the next, and so on. Every thing must be taken once. A step lasts as long as
its slowest rank, so the shares may differ by one at most.
"""


# %%
def share(count, rank, size):
    raise NotImplementedError  # one line is enough


# %%
check("t08.share", share)

# %% [markdown]
"""
## Adding up across ranks

Ranks share no memory, so they must send messages. If all sent their gradients to rank 0, its one
connection would carry everything while the others stood idle. Seat them in a **ring** instead,
where each sends to the next and receives from the one before, all at once.

`together` runs a function once for each rank, inside this notebook. It hands each an `exchange`,
which sends an array to the next rank, and returns the one that came from the rank before. Here is a
first all-reduce: pass on whatever you were passed, and add up all that goes by.
"""


# %%
def pass_it_on(rank, exchange):
    total = passing = np.float32([1, 10, 100]) * (rank + 1)
    for _ in range(2):  # there are two other ranks
        passing = exchange(passing)
        total = total + passing
    return total


together(3, pass_it_on)

# %% [markdown]
"""
It works, and it has two faults. With 100 ranks, each would send its whole gradient 99 times. And
each rank adds in a different order, which, as lesson 7 said, can change the rounding. Here is an
extreme case.
"""

# %%
x, y, z = np.float32([1e8, -1e8, 1])
print((x + y) + z, (y + z) + x)

# %% [markdown]
"""
Ranks whose totals differ in the last bit no longer hold the same model, and nothing would ever
bring them back together.

One idea cures both. Cut the gradient into as many pieces as there are ranks, and let each piece be
added up *once*, on its own trip round the ring. All the pieces travel at the same time, each
starting from a different rank. After that lap, which is called a **reduce-scatter**, every rank
holds the total of one piece. A second lap, an **all-gather**, hands the totals round.
"""

# %%
pictures.ring()

# %% [markdown]
"""
Follow piece 0, the left column. Rank 0 sends its 1 to rank 1, which adds its 2. Rank 1 sends the 3
to rank 2, which adds its 3, and has the total. In the last two turns that 6 is copied to rank 0,
and then to rank 1.

Now follow one rank, a row. It first sends the piece with its own number. What it receives is the
piece before that one, counting round. And at every later turn, *it sends the piece that it has just
received*.

### Exercise 2: ring

`pieces` is a list of views of this rank's gradient, one for each rank. Change them in place, so
that all ranks end with the totals. There are `size - 1` turns in which you add what arrives, and
`size - 1` in which you overwrite with it. `% size` does the counting round.
"""


# %%
def ring(pieces, rank, exchange):
    size = len(pieces)
    raise NotImplementedError  # about eight lines


# %%
check("t08.ring", ring)

# %% [markdown]
"""
Count the traffic. A rank sends 2 × (size − 1) pieces, and each is 1 / size of the gradient. That is
*less than twice the gradient, however many ranks there are*, which is why this way of training
reaches thousands of GPUs.

## Your ring, in the real trainer

The trainer knows its fellows through an object called its `World`. We give three trainers a world
made of your two functions. The batch is 8 sequences, so the shares are
unequal. The step also uses your ring to add up the loss, so every rank reports the whole batch's.
"""

# %%
my_share, my_ring = yours("t08.share"), yours("t08.ring")


class World(parallel.World):
    def __init__(self, rank, size, exchange):
        super().__init__()
        self.rank, self.size, self.exchange = rank, size, exchange

    def share(self, count):
        return my_share(count, self.rank, self.size)

    def all_reduce(self, x, by):
        flat = x.reshape(-1)  # a view. The loss is a single number, with no axis to cut
        pieces = [flat[my_share(len(flat), i, self.size)] for i in range(self.size)]
        my_ring(pieces, self.rank, self.exchange)


def one_rank(rank, exchange):
    with swap(parallel, "world", lambda: World(rank, 3, exchange)):
        trainer = tiny_trainer()
    return losses(trainer, 30), trainer.optimizer.weights


ranks_losses, weights = zip(*together(3, one_rank), strict=True)
alone = tiny_trainer()
curves = {"one rank": losses(alone, 30), "three ranks": ranks_losses[0]}

print("largest gap between the ranks' weights:", np.ptp(weights, axis=0).max())
print(
    f"and between theirs and the lone one's:  {abs(weights[0] - alone.optimizer.weights).max():.0e}"
)
draw.curves(curves, same=True)

# %% [markdown]
"""
The three agree with each other to the last bit, and with the lone trainer to within rounding.

## The real thing

Here is lesson 6's `train_step` again, from its loop on. Each rank calls it with its own rows of the
batch. But `batch.total_targets`, by which the objective divides the sum of its losses, counts the
targets of the *whole* batch. So the ranks' gradients need only be added up.
"""

# %%
show("xtrain/step.py:train_step", start="for batch in micro_batches")

# %% [markdown]
"""
The loop is data parallelism on one GPU. If a rank's share does not fit in memory, it goes through
forward and backward a few sequences at a time, and lesson 4's `+=` adds up the gradients of these
micro-batches. This is lesson 6's gradient accumulation, and `train.accumulate` sets their number.

After the loop comes `all_reduce`, which is `None` for a rank that is alone. All the gradients lie
in one flat array, so one call serves the whole model. It comes before the optimizer's `step`,
because clipping needs the norm of the *whole* batch's gradient. The second call adds up the loss.
If one rank's loss is infinite or NaN then so is the sum, and every rank stops at the same step.

The messages themselves are left to two libraries. **MPI** is the standard way for processes to find
and talk to each other. **NCCL** is NVIDIA's library for sums that go straight from GPU to GPU, and
a ring is one of its methods. So there are two cases below: NCCL between GPUs, and otherwise MPI.
For a GPU without NCCL, `_on_host` copies the gradient to the CPU and back.

`comm`, a **communicator**, is either library's name for the group of ranks. NCCL is given `x`'s
address, `x.ptr`, twice: where to read, and where to write. MPI's `IN_PLACE` says the same. (The
stream is lesson 11's.)
"""

# %%
show("xtrain/parallel.py:World.all_reduce")

# %% [markdown]
"""
After `pip install -e ".[mpi]"`, MPI's launcher starts real ranks, on CPUs as well:

```
mpiexec -n 2 python -m xtrain.train quickstart
```

Will two GPUs be twice as fast? The arithmetic is halved, but the all-reduce is new, and its cost
depends on the model and not on the batch. Take 100 million weights, lesson 3's round-numbered GPU,
and a connection of 20 GB/s.
"""

# %%
count = 100e6
talking = 4 * count / 20e9  # with two ranks, each sends the gradient's bytes once

for tokens in (2_000, 20_000, 500_000):
    # Each weight costs a token 2 FLOPs forward, and twice that backward.
    working = 6 * count * tokens / 60e12
    print(f"{tokens:7,} tokens a step: {working / (working / 2 + talking):.2f} times as fast")

# %% [markdown]
"""
With a small batch, the second GPU makes things *worse*. Data parallelism wants large batches.

## Predict, then measure

The experiment trains with one rank, and with two. It also trains a rank that takes half of each
batch and skips the sum. If MPI is missing, accumulation stands in for the second process, and the
result says so.

1. How far will the two ranks' loss be from the one's: exactly 0, about a millionth, or about a
   hundredth?
2. Will the rank that skips the sum fail to learn?
"""

# %%
experiment("t08")

# %%
recorded("t08")

# %% [markdown]
"""
The table's `loss gap` is the largest distance from one rank's loss at any step. The plot on the
right has every step's, on a logarithmic scale with 0 added at its foot. Two ranks differ from one
in a `float32`'s last bits, or not at all. The rank that skips the sum is far off, partly because
its loss is measured on other sequences, and yet its last loss shows that it learns quite well. That
is the danger: a broken all-reduce gives a falling loss, and wastes every GPU but one. Only a
comparison with one rank shows it.

## What to keep

- Each rank has the whole model and a share of the batch. One all-reduce a step keeps them equal.
- Divide by the whole batch's count, and add. Never average averages.
- In a ring, a rank sends less than twice the gradient, whatever the number of ranks.
- Accumulation is the same sum, made one micro-batch after another.

## As others write it

PyTorch calls this **DDP**, for `DistributedDataParallel`, and
`torchrun --nproc-per-node 2 train.py` starts the ranks. It takes the mean of the ranks' gradients,
so their shares must be equal.

```python
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")  # between CPUs. Between GPUs it is "nccl"
model = DistributedDataParallel(torch.nn.Linear(4, 1))
share = torch.arange(32.0).reshape(8, 4).chunk(dist.get_world_size())[dist.get_rank()]
model(share).square().mean().backward()  # the all-reduce runs inside backward
dist.destroy_process_group()
```

Every rank still holds the whole model, with its gradients and the optimizer's averages.
[Lesson 25](t25_sharding.ipynb) asks what to do when those do not fit.

## Papers

- Patarasuk and Yuan, *Bandwidth Optimal All-reduce Algorithms for Clusters of Workstations* (2009).
  The ring, and why no method sends less.
- Goyal and others, *Accurate, Large Minibatch SGD: Training ImageNet in 1 Hour* (2017). Large
  batches, and the trap of dividing by the wrong count.
- Li and others, *PyTorch Distributed: Experiences on Accelerating Data Parallel Training* (2020).
  Sending some gradients while backward still works on the others.
"""
