# %% [markdown]
"""
# 15. A mixture of experts

**More parameters make a better model, and every parameter costs arithmetic for every token. Must
it?**

More GPUs make room for more parameters, but somebody has to pay for their arithmetic. A hospital
knows far more than any doctor, yet a visit takes no longer, because someone at the front desk sends
you to the right one. Many of the largest language models are built like that, as a **mixture of
experts**, or **MoE**. In this lesson you will build one, and meet the two troubles of any front
desk: the queues are of different lengths, and everybody wants the same doctor.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np

from lessons import check, experiment, losses, recorded, show, tiny_trainer, yours
from lessons.pictures import t15 as pictures
from xtrain import nn, ops, tensor
from xtrain.models import build_model

# %% [markdown]
"""
## The front desk

Two thirds of a layer's parameters are in its MLP, which treats each token alone. So we can replace
it with several MLPs, called **experts**, and send each token to just one. Eight experts have eight
times the parameters, and a token meets no more of them than before. Those that it meets are the
**active** parameters.

The choice is made by a **router**: a small linear layer that gives each expert a score, and then a
softmax. Here are its probabilities for five tokens and three experts.
"""

# %%
probabilities = np.array(
    [
        [0.1, 0.2, 0.7],
        [0.6, 0.3, 0.1],
        [0.2, 0.3, 0.5],
        [0.1, 0.8, 0.1],
        [0.5, 0.1, 0.4],
    ]
)
chosen = probabilities.argmax(1)
chosen

# %% [markdown]
"""
Nobody tells the experts what to be expert in. They and the router must learn that together, and
here there is a snag. Nudge token 0's 0.7 a little, and it still goes to expert 2. A choice has no
slope, so no gradient would ever reach the router.

The fix is to multiply the expert's output by the probability that chose it, called its **gate**.
Now the loss does depend on the 0.7. If the expert's output helped, backward asks for more of it,
and the router grows surer. If it did harm, the 0.7 falls, until another expert gets a turn.

## Sort the queue

We could loop over the tokens, and multiply each by its own expert's matrix. Lessons 3 and 10 both
say not to: a matmul with one row reuses nothing, and a call for each token is far too many. An
expert should get all of its tokens together, as one matrix. So we sort them, and afterwards put
them back.
"""

# %%
pictures.sorting(chosen)

# %% [markdown]
"""
Both moves are lookups of rows, like an embedding's. `x[order]` is the sorted tokens, so `order`
says for each *row* which token goes there. `y[back]` undoes it, so `back` says for each *token*
which row it went to. Token 0 went to row 3, so `order[3]` is 0 and `back[0]` is 3. They are not the
same list.

### Exercise 1: line_up

Given `chosen` and the number of experts, return `(order, counts, back)` as NumPy arrays. `counts`
says how many tokens each expert has, even if that is none. Look up `np.argsort` and `np.bincount`.
Among one expert's tokens, any order will do.
"""


# %%
def line_up(chosen, experts):
    raise NotImplementedError  # about three lines


# %%
check("t15.line_up", line_up)

# %% [markdown]
"""
Try it with experts whose work is easy to recognise. Each is a 1 × 1 matrix, and they multiply by 1,
by 10 and by 100. `ops.grouped_linear` sends the first `counts[0]` rows through the first matrix,
the next `counts[1]` through the second, and so on.
"""

# %%
sort = yours("t15.line_up")
order, counts, back = sort(chosen, 3)
x, matrices = tensor([[1.0], [2], [3], [4], [5]]), tensor([[[1.0]], [[10]], [[100]]])

y = ops.grouped_linear(x[tensor(order)], matrices, counts)
print("sorted:  ", y.numpy().ravel())
print("put back:", y[tensor(back)].numpy().ravel())

# %% [markdown]
"""
Lesson 10's strided-batched GEMM cannot do this, because it needs all its matrices to have one
shape, and the queues differ in length. A **grouped GEMM** can. It is one call that takes a list of
matmuls, each with its own shape and addresses.

## The whole layer

That is all that we need. Read `forward` beside the picture. `up` and `down` are stacks of random
weights, with one matrix for each expert, and `amax` picks out each token's largest probability, its
gate. `forward` ends by leaving a second loss, `extra_loss`, which the trainer adds to the first.
For now that is zero.
"""


# %%
class Mixture(nn.Module):
    def __init__(self, width, experts, penalty):
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(nn.normal((experts, 4 * width, width), 0.02))
        self.down = nn.Parameter(nn.normal((experts, width, 4 * width), 0.02))
        self.penalty, self.history = penalty, []

    def forward(self, x):
        B, T, C = x.shape
        x = x.reshape(B * T, C)
        probabilities = ops.softmax(self.router(x))  # (tokens, experts)
        gates = probabilities.amax(1, keepdim=True)
        order, counts, back = sort(probabilities.numpy().argmax(1), probabilities.shape[1])

        hidden = ops.gelu(ops.grouped_linear(x[tensor(order)], self.up, counts))
        y = ops.grouped_linear(hidden, self.down, counts)[tensor(back)]

        self.history.append(counts / counts.sum())
        self.extra_loss = B * self.penalty(probabilities, counts)  # the trainer divides by B
        return (gates * y).reshape(B, T, C)


def train(penalty):
    def with_experts(config):
        model = build_model(config)
        model.blocks[0].mlp = Mixture(config.width, 6, penalty)
        return model

    trainer = tiny_trainer("train.batch=16", "optim.lr=0.001", model=with_experts)
    print(f"loss over the last 20 steps: {np.mean(losses(trainer, 100)[-20:]):.2f}")
    return trainer.model.blocks[0].mlp.history


# %% [markdown]
"""
We put it in the place of the real model's MLP, and watch each expert's share of the tokens, which
is called its **load**. There are six experts. How do you expect the work to be shared after 100
steps?
"""

# %%
pictures.loads(train(lambda probabilities, counts: 0))

# %% [markdown]
"""
## The rich get richer

Every expert begins with some work, and it does not last. An expert that happens to get more tokens
learns faster. Having learned more, it helps more, so the router sends it more tokens still. An
expert that gets no tokens gets no gradient, and has little chance of winning any back. We pay for
six, and use one or two.

Nothing in the loss objects, so we add a term that does, an auxiliary **load-balancing loss**. We
would like to penalise uneven counts, but counts come from choices, and have no slope. The
probabilities have one. So treat each expert's load as a *price*, and charge the router for the
probability that it spends there:

`imbalance = experts * sum over the experts of (load * mean probability)`

In our five-token example, the loads are 0.4, 0.2 and 0.4. The columns' means are 0.30, 0.34 and
0.36. That gives 3 × (0.120 + 0.068 + 0.144), or about 1, which is what an even spread always gives.
If every token went to one expert with certainty, it would be 3. The router can lower its bill only
by moving probability from the busy experts to the idle ones.

### Exercise 2: imbalance

Write it. `probabilities` is a `Tensor` of shape `(tokens, experts)`, and `counts` is a NumPy array.
Return a `Tensor` with one number, through which a gradient can flow. `tensor(...)` makes a constant
from an array, and a `Tensor` has `.mean(axis)` and `.sum()`.
"""


# %%
def imbalance(probabilities, counts):
    raise NotImplementedError  # about two lines


# %%
check("t15.imbalance", imbalance)

# %% [markdown]
"""
The same model, seed and batches, with a tenth of your term added to the loss:
"""

# %%
unevenness = yours("t15.imbalance")
pictures.loads(train(lambda probabilities, counts: 0.1 * unevenness(probabilities, counts)))

# %% [markdown]
"""
Now everyone has work. The loss has hardly changed, because this run is so short: extra parameters
pay only when there is enough text to fill them. And the term's weight is a compromise. Make it too
large, and the router cares more about fairness than about which expert is right.

## The real thing

`model.experts = 8` gives you the layer below, and `model.balance` is the term's weight. It has one
thing that yours lacks. Each of its `N` tokens goes to the best `K` of the `E` experts, two by
default, which `topk` finds. Their outputs are averaged, weighted by their gates. So there are
`N * K` rows to sort. `route` is exercise 1, and its `places` is your `back`; `dispatch` makes the
sorted rows, and `combine` puts them back and weights them. The lines under `if self.training` call
exercise 2, worked out for each sequence by itself: `count_choices` gives each token a row with a 1
for each of its experts, and `load` keeps a tally for the log. (`Linear.apply` is a linear layer
without lesson 12's autocast, and `activate` is the MLP's bend, which here is GELU.)
"""

# %%
show("xtrain/models/experts.py:Experts.forward")

# %% [markdown]
"""
Your layer calls `.numpy()`, and so breaks lesson 11's third rule: its step cannot be captured. This
one never asks the host. Its counts change every step, but they stay in device memory, and there are
always `N * K` rows, so no shape changes. That needs a matmul that reads the counts there. cuBLAS
must be told them by the host, so in bf16 the engine uses a grouped kernel of its own, and the step
is replayed like any other. In fp32 it reads the counts, calls cuBLAS, and goes without a graph.

Arithmetic is not the only cost of a parameter: every expert's weights, gradients and AdamW averages
take memory, whether or not a token visits. So large runs put different experts on different GPUs,
and send the tokens to them, which is called **expert parallelism**.

## Predict, then measure

The experiment times eight experts' matmuls as a loop, as one grouped call to cuBLAS, and with the
sizes on the device, for longer and longer queues. Beside them is a **dense** matmul: the same
number of tokens, all through one matrix. Then it trains the engine's layer with and without the
balancing term.

1. Does the grouped call gain more on short queues, or on long ones? Think of lesson 10.
2. The dense matmul does just as many FLOPs. Why might it be faster than the others?
3. Without the term, how much of the load will the busiest expert take? With `K = 2`, no expert can
   have more than half.
"""

# %%
experiment("t15")

# %%
recorded("t15")

# %% [markdown]
"""
Take care with the recorded times: **most of them are Python's, and not the GPU's**. From the first
row to the last there is a thousand times the work, and the loop takes no longer. Work out what the
arithmetic should cost, on lesson 13's round-numbered GPU. An expert's matrix there is 384 × 1,536.
"""

# %%
for tokens in (16, 1024, 4096, 16384):
    print(f"{tokens:6,} tokens each: {1e3 * 8 * tokens * 2 * 384 * 1536 / 600e12:.4f} ms")

# %% [markdown]
"""
Only in the table's last two rows does that come near any of the times. Before then, as in lesson
11, a flat line is the price of asking, with no graph to hide it.
The loop asks eight times and the dense matmul once. The grouped call is one launch, but
Python must still describe eight matmuls to it, so it saves only a part of that price. With the
sizes on the device there is one matmul to describe, however many experts there are. So the short
queues show which way is cheapest to ask for, and not whose kernel is fastest.

The last row does say something of the kernels. With the sizes on the device, eight experts cost
what one dense matmul does. cuBLAS's grouped call has fallen behind the loop: each matmul now
fills the GPU by itself, and cuBLAS has better kernels for single large matmuls. So where the
engine uses cuBLAS for experts, it groups small matmuls and loops over large ones.

A CPU's arithmetic is slow enough to show much sooner. There the loop is furthest behind the dense
matmul when the queues are short, since it asks eight times and fetches eight matrices, to use each
very little.

The bars show the rich getting richer in the engine's layer too. Compare the busiest expert and the
idlest with the even share, first without the term and then with it.

## What to keep

- Experts add parameters without adding arithmetic for each token. They still cost memory.
- A choice has no gradient, so the router learns through the gate.
- Sort the tokens by expert, run a grouped GEMM, and put them back.
- If the counts stay on the device, the step can still be replayed.
- Left alone, a router starves most of its experts. A small extra loss keeps them in work.

We can now spend on more GPUs, more parameters or more steps. [Lesson 22](t22_scaling.ipynb) works
out beforehand what the spending will buy.

## Papers

- Jacobs, Jordan, Nowlan and Hinton, *Adaptive Mixtures of Local Experts* (1991).
- Shazeer and others, *Outrageously Large Neural Networks: The Sparsely-Gated Mixture-of-Experts
  Layer* (2017). Only the best few experts run.
- Fedus, Zoph and Shazeer, *Switch Transformers: Scaling to Trillion Parameter Models with Simple
  and Efficient Sparsity* (2021). One expert for each token, and exercise 2's loss.
- Gale, Narayanan, Young and Zaharia, *MegaBlocks: Efficient Sparse Training with
  Mixture-of-Experts* (2022). Queues of any length, with no token dropped.
"""
