# %% [markdown]
"""
# 27. Learning from rewards

**Nobody will write the right answers for your model. But somebody can mark the answers that it
writes. A mark has no gradient, so how can it learn from that?**

Lesson 23's SFT imitates, faults and all. The second stage of post-training lets the model try, and
makes whatever went well more likely. That is **reinforcement learning**, or **RL**. You will derive
its gradient, build the method called GRPO, and watch it cheat. Then you will learn from comparisons
alone, with DPO. All the training takes about half a minute of one CPU.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import os
from itertools import permutations

import numpy as np

from experiments.grpo import as_batch
from lessons import check, draw, show, yours
from lessons.pictures import t27 as pictures
from xtrain import float32, manual_seed, no_grad, ops, optim, tensor
from xtrain.config import ModelConfig, OptimConfig
from xtrain.data import Tokenizer
from xtrain.generate import generate_batch
from xtrain.models import build_model

SMOKE = os.environ.get("XTRAIN_SIZE") == "smoke"  # then it is quick, and its figures are nonsense
SEED = 0

# %% [markdown]
"""
## A lazy teacher

The task is to sort three digits: after `729=` should come `279`. We start with SFT, from a teacher
who sorts three times in ten, and otherwise just copies the question. `as_batch` lays out prompts
and replies as in lesson 23, with the target -1 outside the reply.
"""

# %%
rng = np.random.default_rng(SEED)
manual_seed(SEED)
problems = rng.permutation(["".join(digits) for digits in permutations("0123456789", 3)]).tolist()
held_out, problems = problems[:120], problems[120:]
tokenizer = Tokenizer.from_characters("0123456789=", end_of_text=True)
config = ModelConfig(layers=1, width=48, heads=4, context=8, vocab_size=tokenizer.vocab_size)


def in_order(digits):
    return "".join(sorted(digits))


sft = build_model(config)
optimizer = optim.AdamW(sft, OptimConfig(lr=0.003))
for _ in range(2 if SMOKE else 400):
    asked = rng.choice(problems, 64).tolist()
    answers = [in_order(x) if rng.random() < 0.3 else x for x in asked]
    inputs, targets = as_batch(
        [tokenizer.encode(f"{x}=").tolist() for x in asked],
        [tokenizer.encode(f"{x}<|endoftext|>").tolist() for x in answers],
    )
    optimizer.zero_grad()
    ops.cross_entropy(sft(inputs), targets).backward()
    optimizer.step()

# %% [markdown]
"""
RL has its own words. The model is the **policy**. A reply that it samples is a **rollout**, and the
number with which that is marked is its **reward**. Ours is 1 for the right answer, and otherwise 0.
A reward that a program can work out, as for sums or for code with tests, is called **verifiable**.
"""


# %%
def sample(model, asked, rng):
    """A reply to each, with its `prompt` and its `ids`, its `text`, and whether it `ended`."""
    seeds = rng.integers(2**32, size=len(asked)).tolist()
    prompts = [f"{x}=" for x in asked]
    return generate_batch(model, tokenizer, prompts, tokens=4, temperature=1, seed=seeds)


def is_right(problem, reply):
    return float(reply.ended and reply.text == in_order(problem))


def accuracy(model):
    asked = held_out[:2] if SMOKE else held_out * 3
    return np.mean(list(map(is_right, asked, sample(model, asked, np.random.default_rng(0)))))


print("729=", [reply.text for reply in sample(sft, ["729"] * 8, rng)])
print(f"After SFT, {accuracy(sft):.0%} of the replies to held-out problems are right.")

# %% [markdown]
"""
It is about as lazy as its teacher. (One problem in six is in order already.) More SFT would only
make it a better likeness.

## The policy gradient

We want to raise the mean reward. That is the sum, over all possible replies, of `p * reward`, where
p is the reply's probability. The reward does not depend on the weights, but p does. So the gradient
is the sum of `grad(p) * reward`.

There are far too many replies to add up. But the slope of `log p` is the slope of p divided by p,
so `grad(p) = p * grad(log p)`. The sum becomes that of `p * reward * grad(log p)`, and a sum that
is weighted by p is a *mean over samples*. So sample some replies, and average

`reward * grad(log p)`

This is the **policy gradient**, and the method is called **REINFORCE**. It never needs the reward's
slope. It is SFT on the model's own replies, with each weighted by its reward.

A reply's `log p` is the sum of its tokens' log-probabilities, as in lesson 23's `score`. Each of
those is minus a cross-entropy, which is 0 where the target is -1.
"""


# %%
def logprobs_of(model, inputs, targets):
    return -ops.cross_entropy(model(inputs), targets, reduction="none")  # (N, T)


# %% [markdown]
"""
### Exercise 1: reinforce_loss

`logprobs` is such a tensor, for N replies, and `rewards` is a tensor of shape `(N,)`. Return a
loss, one number, whose gradient is *minus* the average above, since an optimizer goes downhill.
Tensors have `.sum(axis)` and `.mean()`, and broadcast as arrays do. Keep to tensor ops in all of
this lesson's losses, so that autograd can do the backward.
"""


# %%
def reinforce_loss(logprobs, rewards):
    raise NotImplementedError  # one line is enough


# %%
check("t27.reinforce_loss", reinforce_loss)

# %% [markdown]
"""
Try it where the truth can be worked out. This policy is just three logits, for three replies of one
token, whose rewards are 10, 10 and 11. We estimate the slope for the best reply's logit from 8
samples, many times over.

**Predict:** what changes if we first take 10 off every reward?
"""

# %%
my_reinforce = yours("t27.reinforce_loss")
payoffs = np.array([10.0, 10.0, 11.0])


def estimate(baseline):
    logits, replies = tensor([0.0, 0.0, 0.0], requires_grad=True), rng.integers(3, size=8)
    logprobs = ops.log_softmax(logits, -1)[tensor(replies[:, None])]  # (8, 1)
    my_reinforce(logprobs, tensor(payoffs[replies] - baseline, float32)).backward()
    return -logits.grad.numpy()[2]


exact = (payoffs[2] - payoffs.mean()) / 3  # by the softmax's slope: p * (reward - mean reward)
found = {f"rewards less {x}": [estimate(x) for _ in range(20 if SMOKE else 4000)] for x in (0, 10)}
print(f"The true slope is {exact:.2f}.")
for name, values in found.items():
    wrong_way = np.mean(np.array(values) < 0)
    print(f"{name:16} mean {np.mean(values):.2f}, and the wrong sign {wrong_way:.0%} of the time")
pictures.estimates(found, exact)

# %% [markdown]
"""
Both are right on average, to within their noise. Taking 10 off every reward takes 10 off the mean
reward, and leaves its slope as it was. But with the rewards as they were, every sampled reply is
pushed up hard, and the estimate mostly says which ones happened to be drawn. A number that is
subtracted to calm this is a **baseline**. What is left, how much better a reply did than expected,
is its **advantage**.

## GRPO

A good baseline depends on the prompt, since some are easy and some are hard. **PPO**, proximal
policy optimisation, trains a second network to predict it, the **critic**. **GRPO**, group relative
policy optimisation, does without. It samples a **group** of replies to each prompt, and compares
them with each other.
"""

# %%
pictures.group()

# %% [markdown]
"""
### Exercise 2: advantages

`rewards` is a NumPy array with a row for each group. Return a new one of that shape: each reward
less its group's mean, divided by its group's standard deviation, `std`. Add 1e-6 to the divisor. A
group whose rewards are all equal then has advantages of 0, and teaches nothing.
"""


# %%
def advantages(rewards):
    raise NotImplementedError  # about two lines


# %%
check("t27.advantages", advantages)

# %% [markdown]
"""
Sampling takes a forward pass for every token, so we would like several updates from each round of
rollouts. But the derivation needs samples from the policy *as it is*, which is called
**on-policy**, and after one update they come from an older one.

The remedy is to weigh each token by the **ratio** of its probability now to that when it was
sampled, `exp(new - old)` in log-probabilities. This is **importance sampling**. We then raise
`ratio * advantage`. At the first update the ratio is 1, and its gradient is that of `new`, so this
is REINFORCE again.

Old samples can be trusted only near the old policy. So GRPO borrows PPO's **clipping**, which is
not lesson 6's. A token's **gain** is the smaller of `ratio * advantage`, and of the same with the
ratio clamped between `1 - clip` and `1 + clip`.
"""

# %%
pictures.clipping(clip=0.2)

# %% [markdown]
"""
Once a token has moved far enough the right way, its gain is flat, and it gets no more gradient. One
that has moved the wrong way is still pulled back.

### Exercise 3: clipped_loss

`new`, `old` and `mask` are tensors of shape `(N, T)`, and `advantage` is `(N, 1)`. `mask` is 1 at
the replies' tokens, and 0 elsewhere. Return minus the mean gain of all those tokens together.
There are `ops.exp(x)`, `ops.minimum(x, y)` and `x.clamp(low, high)`.
"""


# %%
def clipped_loss(new, old, advantage, mask, clip):
    raise NotImplementedError  # about three lines


# %%
check("t27.clipped_loss", clipped_loss)

# %% [markdown]
"""
Here is the whole method. A round samples 8 replies to each of 8 problems, and makes two updates.
(`penalty` comes in the next section.) To be sure that it is the rewards that teach, we also run a
**control**, whose rewards are tosses of a coin.
"""

# %%
my_advantages, my_clipped = yours("t27.advantages"), yours("t27.clipped_loss")


def from_sft(lr):
    model = build_model(config)
    model.load_state_dict(sft.state_dict())
    return model, optim.AdamW(model, OptimConfig(lr=lr, weight_decay=0))


def batch_of(replies):
    return as_batch([reply.prompt for reply in replies], [reply.ids for reply in replies])


def grpo(reward, penalty=None):
    """The new model, and each round's mean reward and share of right replies."""
    (model, optimizer), rng, rounds = from_sft(lr=0.0005), np.random.default_rng(SEED), []
    for _ in range(1 if SMOKE else 80):
        asked = np.repeat(rng.choice(problems, 8), 8).tolist()
        replies = sample(model, asked, rng)
        rewards = np.reshape(list(map(reward, asked, replies)), (8, 8))
        advantage = tensor(np.reshape(my_advantages(rewards), (64, 1)), float32)
        inputs, targets = batch_of(replies)
        mask = (targets >= 0).float()
        with no_grad():
            old, reference = (logprobs_of(x, inputs, targets) for x in (model, sft))
        for _ in range(2):
            new = logprobs_of(model, inputs, targets)
            loss = my_clipped(new, old, advantage, mask, 0.2)
            if penalty:
                loss = loss + penalty(new, reference, mask)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        rounds.append((rewards.mean(), np.mean(list(map(is_right, asked, replies)))))
    return model, np.array(rounds)


curves = {}
for name, reward in {"GRPO": is_right, "control": lambda *_: float(rng.integers(2))}.items():
    model, rounds = grpo(reward)
    curves[name] = rounds[:, 1]
    print(f"{name:8} held-out accuracy: {accuracy(model):.0%}")
draw.curves(curves, ylabel="share right")

# %% [markdown]
"""
The pupil has far outdone its teacher, on problems that it never saw, and nobody showed it one more
answer. The control only wanders, and loses what it knew.

Note what GRPO needed: some right replies among its own samples. It made a rare habit the usual one.
If no reply in a group is ever right, all the advantages are 0, which is why SFT comes first.

## You get what you pay for

Few tasks can be marked as exactly as ours. Suppose that we had written this reward, which sounds
reasonable: 1 if the reply's digits are in order, less a little for each, to discourage rambling.
"""


# %%
def careless(problem, reply):
    return float(reply.text == in_order(reply.text)) - 0.1 * len(reply.text)


# %% [markdown]
"""
**Predict:** which reply earns the most?

Finding such a hole is called **reward hacking**. The usual guard is to keep the policy near a
**reference**, a frozen copy of the model that RL began with. The distance is the **KL divergence**:
the mean, over the policy's own samples, of its log-probability less the reference's. It is 0 if the
two agree, and otherwise positive.

Write r for the reference's probability of a token over the policy's, so that the KL divergence is
the mean of `-log r`. For a single token, that may well be negative. But the mean of r over the
policy's samples is 1, so adding `r - 1` changes nothing on average. And `r - 1 - log r` is never
negative, and is 0 where the two models agree. GRPO adds some multiple of that to its loss, as a
**KL penalty**.

### Exercise 4: kl_penalty

`new` and `reference` are log-probabilities, and all three tensors are `(N, T)`. Return the mean of
`r - 1 - log r` over the replies' tokens.
"""


# %%
def kl_penalty(new, reference, mask):
    raise NotImplementedError  # about two lines


# %%
check("t27.kl_penalty", kl_penalty)

# %%
my_kl, runs = yours("t27.kl_penalty"), {}
for name, penalty in {"no penalty": None, "KL penalty": my_kl}.items():
    model, runs[name] = grpo(careless, penalty)
    replies = [reply.text for reply in sample(model, ["729"] * 6, rng)]
    print(f"{name}: held-out accuracy {accuracy(model):.0%}, and 729= gives {replies}")
pictures.hacking(runs)

# %% [markdown]
"""
A reply of one digit, or of none, is always in order, and costs the least. Without a penalty, the
policy first learns to sort, and then finds that out. Its reward goes on rising while its accuracy
falls to about nothing, so the left plot alone would have told of a success.

The penalty makes it costly to say what the reference would hardly ever say, and the accuracy
survives. But it holds on to the teacher's laziness too, and ends far below what the exact reward
reached. It limits the harm of a bad reward, and does not make it a good one.

## Preferences

No program can mark a poem, and people who give marks disagree about the scale. It is easier to show
somebody two replies, and ask which is better. That gives a **preference pair**: a prompt, a
**chosen** reply, and a **rejected** one.

The **Bradley-Terry model** turns rewards into preferences. It says that the chance of choosing a
reply is `sigmoid(its reward - the other's)`, where the **sigmoid**, `1 / (1 + exp(-x))`, is a
softmax over two. So one can train a **reward model**, a network whose marks make the recorded
choices likely, and then run RL on its marks, with a KL penalty. That is **RLHF**, reinforcement
learning from human feedback.

There is a short cut. The policy with the highest mean reward, less `beta` times its KL divergence,
is known: it is the reference, with each reply's probability multiplied by `exp(reward / beta)`, and
scaled to add up to 1. Take logarithms and turn that round:

`reward = beta * (log p - log p_reference) + a constant for each prompt`

So every policy *is* a reward model. The constant cancels in the **margin**, which is the chosen
reply's reward less the rejected one's. Make the choices likely, by lowering `-log sigmoid(margin)`,
and you have trained the policy itself, with no reward model and no sampling. This is **DPO**,
direct preference optimisation.

### Exercise 5: dpo_loss

`new` and `reference` are tokens' log-probabilities, of shape `(B, 2, T)`, and are 0 outside the
replies. Each of the B pairs has its chosen reply first. Return the mean of the pairs' losses.
`ops.logsigmoid(x)` stays finite where the sigmoid itself would round to 0.
"""


# %%
def dpo_loss(new, reference, beta):
    raise NotImplementedError  # about three lines


# %%
check("t27.dpo_loss", dpo_loss)

# %% [markdown]
"""
We collect the pairs once, from the SFT model, with `is_right` in the place of a person.

**Predict:** the loss asks for an ever larger margin. Must the chosen replies become more likely?
"""

# %%
my_dpo, pairs = yours("t27.dpo_loss"), []
asked = np.repeat(problems, 4).tolist()
replies = sample(sft, asked, rng)
for i, problem in enumerate(problems):
    worst, *_, best = sorted(replies[4 * i : 4 * i + 4], key=lambda x: is_right(problem, x))
    if SMOKE or is_right(problem, best) > is_right(problem, worst):
        pairs.append((best, worst))


def of_pairs(model, pairs):
    inputs, targets = batch_of([reply for pair in pairs for reply in pair])
    return logprobs_of(model, inputs, targets).reshape(len(pairs), 2, -1)


(model, optimizer), history = from_sft(lr=0.0005), []
print(f"\n{len(pairs)} pairs\nstep   loss  accuracy  log p of chosen  of rejected")
for step in range(2 if SMOKE else 201):
    some = [pairs[i] for i in rng.integers(len(pairs), size=32)]
    with no_grad():
        reference = of_pairs(sft, some)
    loss = my_dpo(of_pairs(model, some), reference, 0.1)
    if step in (0, 10, 20, 40, 80, 140, 200):
        with no_grad():
            chosen, rejected = of_pairs(model, pairs).numpy().sum(-1).mean(0)
        history.append((step, right := accuracy(model), chosen, rejected))
        print(f"{step:4}{loss.item():7.3f}{right:10.0%}{chosen:17.2f}{rejected:13.2f}")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
pictures.preferences(np.array(history))

# %% [markdown]
"""
The first steps do much good, with no sampling at all. After that the loss goes on falling, but the
accuracy does not follow, and the chosen replies become *less* likely than they were at their best.
The loss sees only the margin, and gets it by driving the rejected replies ever further down. The
probability that they lose may go to replies that are in no pair. This is called **likelihood
displacement**, and how far it goes is luck: try another `SEED`.

GRPO would have sampled those new mistakes, and marked them. DPO's pairs are fixed, or **offline**,
so it never hears of them. It is far cheaper, and is usually run only briefly.

## The real thing

[experiments/grpo.py](../experiments/grpo.py) teaches a model to carry when it adds, and
[the manual](../docs/change-the-training.md#reinforcement-learning) has its results. Here are your
exercises 2 and 3. It has no KL penalty, since its reward is exact, and the first model's habit is
the very thing to lose. GRPO's paper takes a mean for each reply first, and the last comment says
why this does not.
"""

# %%
show("experiments/grpo.py:advantages", "experiments/grpo.py:grpo_loss")

# %% [markdown]
"""
DPO samples nothing, so it needs no loop of its own. [experiments/dpo.py](../experiments/dpo.py)
gives xtrain's trainer this **objective**, a function that takes the place of the next-token loss,
and can tune a real model on a file of pairs. `nll` is the negative log-probability. Its `accuracy`
is the share of pairs that are ranked rightly, which is not ours.
"""

# %%
show("experiments/dpo.py:Preference")

# %% [markdown]
"""
## What to keep

- The policy gradient is SFT on the model's own samples, weighted by their advantages.
- GRPO's baseline is the mean of a group. Clipping lets it use a round of rollouts more than once.
- RL raises the reward that you wrote, and not the one that you meant. A KL penalty limits the harm.
- DPO learns from fixed pairs, and sees only their margin. With either method, sample, and read.

## As others write it

Most people take both methods from the library `trl`, as `GRPOTrainer` and `DPOTrainer`, and sample
with a server such as vLLM. At the heart of those trainers are your lines, here in PyTorch on
made-up logits.

```python
import torch
import torch.nn.functional as F

logits = torch.randn(8, 5, 100, requires_grad=True)  # (N, T, V): two groups of four replies
policy = torch.distributions.Categorical(logits=logits)
new = policy.log_prob(policy.sample())  # (N, T)
old = reference = new.detach()  # as at the first update

rewards = torch.rand(2, 4)
advantage = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
ratio, advantage = (new - old).exp(), advantage.reshape(8, 1)
grpo = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

chosen, rejected = (0.1 * (new - reference).sum(-1)).reshape(4, 2).unbind(1)  # as four pairs
dpo = -F.logsigmoid(chosen - rejected).mean()
(grpo + dpo).backward()
```

That ends the models: you have seen pretraining, SFT and RL, and all of them spend their time in the
same few sums and matmuls. Part IV goes back down to the GPU to write those, and
[lesson 17](t17_reductions.ipynb) begins with a sum.

## Papers

- Williams, *Simple statistical gradient-following algorithms for connectionist reinforcement
  learning* (1992). REINFORCE, and baselines.
- Schulman and others, *Proximal policy optimization algorithms* (2017). Clipping.
- Ouyang and others, *Training language models to follow instructions with human feedback* (2022).
  RLHF.
- Shao and others, *DeepSeekMath: Pushing the limits of mathematical reasoning in open language
  models* (2024). GRPO.
- Rafailov and others, *Direct preference optimization: Your language model is secretly a reward
  model* (2023).
- Razin and others, *Unintentional unalignment: Likelihood displacement in direct preference
  optimization* (2024).
"""
