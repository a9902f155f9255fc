# %% [markdown]
"""
# 25. Beyond data parallelism

**A model of 7 billion weights needs 112 GB to train, and your GPU has 80. More GPUs do not help, if
each must hold all of it. What can be cut up, and what does each cut cost?**

Lesson 8 cut the batch. There are three more things to cut: the stored numbers, each layer, and the
stack of layers. A part that one rank holds is called a **shard**. You will make all three cuts, on
simulated ranks that count the bytes that they send and the time for which they stand idle.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np

from lessons import check, losses, show, swap, tiny_trainer, yours
from lessons.cluster import on_ranks, pipeline
from lessons.pictures import t25 as pictures
from xtrain import parallel

# %% [markdown]
"""
## The two halves of an all-reduce

Lesson 8's ring made two laps. Each is a collective in its own right, and this lesson is built from
them, so we take them apart.
"""

# %%
pictures.halves()

# %% [markdown]
"""
As before, `exchange(x)` sends an array to the next rank, and returns the one that came from the
rank before. One thing is new: rank r must end with the total of piece r, its *own* piece. In lesson
8 it began by sending piece r, and ended with the total of piece r + 1.

### Exercise 1: reduce_scatter

`pieces` is a list of this rank's arrays, one for each rank, and their lengths may differ. Return
the sum over all ranks of `pieces[rank]`. Take `size - 1` turns. At each, send one running total,
and add your own part of the same piece to the one that arrives.
"""


# %%
def reduce_scatter(pieces, rank, exchange):
    size = len(pieces)
    raise NotImplementedError  # about four lines


# %%
check("t25.reduce_scatter", reduce_scatter)

# %% [markdown]
"""
### Exercise 2: all_gather

Each rank has one `piece`. Return the list of all of them, with rank 0's first. Again take
`size - 1` turns, and send one piece at each.
"""


# %%
def all_gather(piece, rank, size, exchange):
    raise NotImplementedError  # about six lines


# %%
check("t25.all_gather", all_gather)

# %% [markdown]
"""
`on_ranks` runs a function on every rank, and returns their results and the most bytes that one of
them sent. It hands each a `group`, whose collectives are made of your two.

| Call | Returns |
|---|---|
| `group.own(x)` | This rank's piece of the vector `x`. It sends nothing |
| `group.reduce_scatter(x)` | This rank's piece of the sum of all the ranks' vectors `x` |
| `group.all_gather(piece)` | All the ranks' pieces, joined into one vector |
| `group.all_reduce(x)` | The sum of all the ranks' `x`, which may have any shape, or be one number |
"""

# %%
collectives = yours("t25.reduce_scatter"), yours("t25.all_gather")
vector = np.ones(1000, np.float32)

print(f"\nOf a vector of {vector.nbytes} bytes, a rank sends:")
for size in (2, 4, 20):
    _, half = on_ranks(size, lambda group: group.reduce_scatter(vector), *collectives)
    _, both = on_ranks(size, lambda group: group.all_reduce(vector), *collectives)
    print(f"{size:2} ranks: {half} in a reduce-scatter, {both} in an all-reduce")

# %% [markdown]
"""
## Cut what is stored: ZeRO

In fp32 a weight costs 16 bytes: itself, its gradient, and AdamW's two averages, which are the
**optimizer's state**. In lesson 8 every rank kept the same state, and made the very same update.

But AdamW updates each weight by itself. And half way through the all-reduce, each rank has the
finished gradient of one piece. So let it update that piece there and then, and let the all-gather
carry *new weights* in the place of gradients. Now a rank needs the state of its own piece only.
This is the first stage of **ZeRO**, the zero redundancy optimizer.

One thing does look at all the weights at once. Clipping, from lesson 6, scales the gradient by
`limit / norm` if its norm is above the limit. That norm is the root of the sum of the squares of
the *whole* summed gradient, which no rank has any more.

### Exercise 3: zero_step

`weights` is the whole vector, and is the same on all ranks. `grads` is as long, and is this rank's
contribution, to be added to the others' as in lesson 8. `update(weight, grad)` is the optimizer:
give it this rank's piece of the weights and of the summed, clipped gradient, and it returns that
piece's new weights. Return the whole vector of new weights. Send no more than an all-reduce of the
gradient would, and a number or so for the norm.
"""


# %%
def zero_step(weights, grads, update, limit, group):
    raise NotImplementedError  # about five lines


# %%
check("t25.zero_step", zero_step)

# %% [markdown]
"""
## The real thing

xtrain's `RankShards` is your exercise, in three methods. `train_step` calls the first in the place
of an all-reduce, and the optimizer calls the others before and after its update.

`flat` holds all the weights in one array, and all the gradients in another. Its `message` is the
gradients, followed by `flags` that say which parameters got one. A **bucket** is a stretch of
weights that are updated alike, and `cuts` lists each rank's slice of each bucket. Muon needs whole
matrices, so its buckets are cut only between them. `half_weights` is lesson 12's 16-bit copy.
"""

# %%
show("xtrain/sharding.py:RankShards", start="def sum_over_ranks", stop="def gather(")

# %% [markdown]
"""
As in lesson 8, we give the real trainer a `World` that is made of your functions.

**Predict:** with four ranks, what does `compute.shard=true` do to the state that a rank keeps, to
the bytes that it sends, and to the loss?
"""

# %%
my_reduce_scatter, my_all_gather = collectives


class World(parallel.World):
    def __init__(self, group):
        super().__init__()
        self.group, self.rank, self.size = group, group.rank, group.size

    def all_reduce(self, x, by):
        x[...] = self.group.all_reduce(x)

    def reduce_scatter(self, x, cuts, by):
        for parts in cuts:
            pieces = [x[part].copy() for part in parts]
            x[parts[self.rank]] = my_reduce_scatter(pieces, self.rank, self.group.exchange)

    def all_gather(self, x, cuts, by):
        for parts in cuts:
            x[parts[0].start : parts[-1].stop] = self.group.all_gather(x[parts[self.rank]])


def one_rank(group):
    with swap(parallel, "world", lambda: World(group)):
        trainer = tiny_trainer(f"compute.shard={shard}")
    state = [x for bucket, _ in trainer.optimizer.buckets for x in bucket.state.values()]
    return losses(trainer, 20)[-1], sum(x.nbytes for x in state)


print("shard  bytes of state  bytes sent a step  last loss")
for shard in ("false", "true"):
    results, sent = on_ranks(4, one_rank, *collectives)
    loss, state = np.max(results, axis=0)
    print(f"{shard:5}{state:16,.0f}{sent / 20:19,.0f}{loss:11.4f}")

# %% [markdown]
"""
A quarter of the state, for the same traffic and the same loss. A rank also does only a quarter of
the update's arithmetic. That is why xtrain [shards by default](../docs/gpus.md#a-sharded-optimizer)
once a model has a million weights. It goes no further, but ZeRO has two more stages.
"""

# %%
pictures.stages(size=4)

# %% [markdown]
"""
**ZeRO-2** reduce-scatters each layer's gradient as soon as backward has made it, and frees the
rest. **ZeRO-3** does not even keep the weights. Just before a layer runs, the ranks all-gather its
weights, and just after, they free them again. Backward needs them too, so that makes two
all-gathers and a reduce-scatter: half as much again as an all-reduce. PyTorch's name for it is
**FSDP**, for fully sharded data parallel. With it, 8 GPUs hold 14 GB each of our 112.

## Cut each layer: tensor parallelism

ZeRO is still data parallelism. Each rank runs the whole model on sequences of its own, so there can
be no more ranks than sequences, and a whole sequence's activations must fit on one GPU. In **tensor
parallelism** the ranks work on the *same* tokens, and each does a part of every matmul.

Take an MLP, `y = relu(x @ up) @ down + bias`, for N tokens of width C, with H hidden units. (ReLU
is `max(x, 0)`, and any function of one element would do.) Each hidden unit is worked out from `x`
alone, and `y` is a sum over the units. So share out the units.
"""

# %%
pictures.split_mlp()

# %% [markdown]
"""
The first matmul is called **column-parallel**, and the second **row-parallel**. In that order,
nothing needs to be sent between them. The other way round, a rank would hold only a part of each
unit's sum, and `relu(a) + relu(b)` is not `relu(a + b)`. Attention is cut in the same way, with
whole heads in the place of hidden units.

### Exercise 4: split_mlp

Return this rank's parts of `up` and of `down`. H is a multiple of `size`.
"""


# %%
def split_mlp(up, down, rank, size):
    raise NotImplementedError  # about three lines


# %%
check("t25.split_mlp", split_mlp)

# %% [markdown]
"""
Here are forward and backward on one GPU, by lesson 4's rules. `grad_y` is the gradient that comes
back from the next layer.
"""


# %%
def whole_pass(x, grad_y, up, down, bias):
    hidden = np.maximum(x @ up, 0)  # (N, H)
    y = hidden @ down + bias  # (N, C)
    grad_hidden = (grad_y @ down.T) * (hidden > 0)
    grad_x = grad_hidden @ up.T
    grad_up, grad_down = x.T @ grad_hidden, hidden.T @ grad_y
    return y, grad_x, grad_up, grad_down


# %% [markdown]
"""
### Exercise 5: mlp_pass

Copy it, and make it right for a rank whose `up` and `down` are shards. Every rank is given the
whole `x`, `grad_y` and `bias`. Each must return the whole `y` and `grad_x`, and the gradients of
its own two shards. Ask of each matmul whether it sums over H, and use `group.all_reduce` no more
than you must.
"""


# %%
def mlp_pass(x, grad_y, up, down, bias, group):
    raise NotImplementedError  # about six lines


# %%
check("t25.mlp_pass", mlp_pass)

# %% [markdown]
"""
**Predict:** data parallelism would all-reduce this MLP's gradients. Which of the two sends less?
"""

# %%
my_split, my_pass = yours("t25.split_mlp"), yours("t25.mlp_pass")
rng = np.random.default_rng(0)
up, down, bias = (rng.normal(size=shape) for shape in [(64, 256), (256, 64), 64])


def by_tensor(group):
    return my_pass(x, grad_y, *my_split(up, down, group.rank, group.size), bias, group)


def by_data(group):
    _, _, grad_up, grad_down = whole_pass(group.own(x), group.own(grad_y), up, down, bias)
    return group.all_reduce(grad_up), group.all_reduce(grad_down)


print("\ntokens  bytes sent, by tensor    by data  largest error in y")
for tokens in (16, 256, 4096):
    x, grad_y = rng.normal(size=(2, tokens, 64))
    results, tensor_sent = on_ranks(4, by_tensor, *collectives)
    _, data_sent = on_ranks(4, by_data, *collectives)
    error = np.abs(results[0][0] - whole_pass(x, grad_y, up, down, bias)[0]).max()
    print(f"{tokens:6}{tensor_sent:23,}{data_sent:11,}{error:20.0e}")

# %% [markdown]
"""
It depends. Data parallelism sends weights' gradients, whatever the batch. Tensor parallelism sends
activations, which grow with the tokens, and a real step has a great many. A block needs four such
all-reduces, two for attention and two for the MLP, and the next layer has to wait for each.

## Cut the stack: pipeline parallelism

The third cut is the plainest. In **pipeline parallelism** each rank is a **stage**, which holds a
few consecutive blocks. Forward hands the activations on to the next stage, and backward hands their
gradient back. Little is sent, but a stage can do nothing until its input arrives.

So the batch is cut into `count` micro-batches, and stage 0 starts on the second while stage 1 works
on the first. A **schedule** is each stage's list of jobs: `("F", i)` is micro-batch i's forward,
and `("B", i)` its backward. The simplest, **GPipe**, does all the forwards first. In our simulator
a forward takes one tick, a backward two, and a message none.
"""


# %%
def gpipe(stage, stages, count):
    return [("F", i) for i in range(count)] + [("B", i) for i in range(count)]


pictures.timelines({f"count = {count}": pipeline(gpipe, 4, count) for count in (1, 6)})

# %% [markdown]
"""
The white is called the **bubble**. The pipeline has to fill and to drain in every step, since the
weights may change only when all the gradients are in.

### Exercise 6: bubble

Return the share of the whole step for which a stage is idle under GPipe, as a number from 0 to 1.
Find the formula from the picture. The check runs the simulator, with other sizes too.
"""


# %%
def bubble(stages, count):
    raise NotImplementedError  # one line


# %%
check("t25.bubble", bubble)

# %% [markdown]
"""
More micro-batches make the bubble's share smaller. But a stage must keep a micro-batch's
activations from its forward until its backward, so under GPipe it holds all `count` of them. And we
came here to save memory.

The cure is to start each backward as early as it can be. The last stage can do a micro-batch's
backward straight after its forward, and so holds just one. The stage before it needs two in hand to
stay busy while it waits for that, and so on: stage s needs `stages - s`. After that many forwards,
it does one backward and one forward in turn, and at the end the backwards that are left. This
schedule is called **1F1B**.

### Exercise 7: one_f_one_b

Return the list of jobs for `stage`, which counts from 0. There may be fewer micro-batches than
stages. Any schedule passes that is as fast as GPipe, and holds at most `stages - stage` at a time.
If the stages wait for each other in a circle, that is a **deadlock**, and real ranks would hang.
"""


# %%
def one_f_one_b(stage, stages, count):
    raise NotImplementedError  # about seven lines


# %%
check("t25.one_f_one_b", one_f_one_b)

# %%
my_bubble, my_schedule = yours("t25.bubble"), yours("t25.one_f_one_b")

print("\ncount  your bubble  idle in 1F1B  most held by GPipe  by 1F1B  most messages sent")
for count in (1, 6, 32):
    old, new = pipeline(gpipe, 4, count), pipeline(my_schedule, 4, count)
    held = f"{max(old.held):20}{max(new.held):9}"
    print(f"{count:5}{my_bubble(4, count):13.0%}{new.idle:14.0%}{held}{max(new.messages):20}")
pictures.timelines({"1F1B, count = 6": pipeline(my_schedule, 4, 6)})

# %% [markdown]
"""
1F1B is no faster than GPipe. But its memory stops growing with `count`, so you can afford the
micro-batches that shrink the bubble. A stage in the middle sends two messages for each, one forward
and one back, and each has C numbers for every token.

## Which cut?

Put the counts together, for a model near our 7 billion weights, on 8 GPUs. A step has half a
million tokens, and the numbers are sent in bf16. The GPUs of one machine are joined by **NVLink**,
at some hundreds of GB/s, and the network between machines is about ten times slower.
"""

# %%
size, layers, width, tokens = 8, 32, 4096, 500_000
weight_count = 12 * layers * width**2  # four C x C in attention, and eight in the MLP
lap = 2 * (size - 1) / size  # the bytes that a reduce-scatter or an all-gather sends for a number
traffic = {
    "data, or ZeRO-1": 2 * lap * weight_count,
    "ZeRO-3": 3 * lap * weight_count,
    "tensor": 4 * layers * 2 * lap * tokens * width,
    "pipeline": 2 * 2 * tokens * width,
}
print(f"A step's arithmetic takes {6 * weight_count * tokens / size / 600e12:.1f} s at the peak.")
print(f"{'':16}GB sent  s at 400 GB/s  s at 40 GB/s")
for name, sent in traffic.items():
    print(f"{name:16}{sent / 1e9:7.0f}{sent / 400e9:15.2f}{sent / 40e9:14.2f}")
print(
    f"With 64 micro-batches, the pipeline is also idle for {my_bubble(size, 64):.0%} of the step."
)

# %% [markdown]
"""
These are estimates, for lesson 13's round-numbered GPU. ZeRO-3's is for one micro-batch a rank,
since each needs the weights again. And real systems hide much of the sending behind arithmetic.
But the order holds: over the network, tensor parallelism would spend longer sending than computing.

So take ZeRO first, for as long as it is enough. The largest runs use all three cuts, which is
called **3D parallelism**: tensor parallelism inside each machine, a pipeline across machines, and
data parallelism across copies of that pipeline.

## What to keep

- An all-reduce is a reduce-scatter and an all-gather. Update between them, and the optimizer's
  state is sharded for no more traffic. Only the gradient's norm needs care.
- FSDP shards the weights too, and gathers each layer's when it is needed.
- Tensor parallelism cuts by columns and then by rows. It sends activations in every layer, so it
  needs the fastest links.
- A pipeline sends little, and pays with a bubble. Many micro-batches shrink that, and 1F1B keeps
  their activations from piling up.

## As others write it

In PyTorch, `fully_shard` is ZeRO-3. A **device mesh** arranges the ranks in a grid, with an axis
for each kind of parallelism. Each parameter becomes a `DTensor`, which knows its whole shape and
holds this rank's shard. `torch.distributed.tensor.parallel` has the column and row cuts, and
`torch.distributed.pipelining` both of our schedules.

```python
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
for part in model[0], model[2], model:  # each part's weights are gathered and freed together
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())  # it sees only shards, so its state is sharded
model(torch.randn(4, 8)).square().mean().backward()  # all-gathers, and reduce-scatters
optimizer.step()
dist.destroy_process_group()
```

Now the weights fit, however many there are. But every token still pays for the arithmetic of every
one of them, and [lesson 15](t15_experts.ipynb) asks whether it must.

## Papers

- Rajbhandari and others, *ZeRO: Memory Optimizations Toward Training Trillion Parameter Models*
  (2020).
- Zhao and others, *PyTorch FSDP: Experiences on Scaling Fully Sharded Data Parallel* (2023).
- Shoeybi and others, *Megatron-LM: Training Multi-Billion Parameter Language Models Using Model
  Parallelism* (2019). Columns, then rows.
- Huang and others, *GPipe: Efficient Training of Giant Neural Networks using Pipeline Parallelism*
  (2019).
- Narayanan and others, *Efficient Large-Scale Language Model Training on GPU Clusters Using
  Megatron-LM* (2021). 1F1B's bubble, and how to combine the three cuts.
"""
