# %% [markdown]
"""
# 23. Fine-tuning for chat

**A language model continues text. How does it come to answer a question, and then stop? And how
would you know that its answers are any good?**

It needs no new kind of model and no new loss. A conversation is written out as text, and lesson 9's
fine-tuning does the rest. This is called **supervised fine-tuning**, or **SFT**, and it is the
first stage of **post-training**, which is all that is done to a model after it has read its text.
What is new is in the details: which tokens to learn, how to fill a batch with short examples, how
to train a few weights in place of all, and how to mark the result. You write all four, and use them
on a model that is small enough to train here, with no download.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import json
import os
import tempfile
from itertools import product
from pathlib import Path

import numpy as np

from lessons import check, draw, losses, show, tiny_trainer, yours
from lessons.pictures import t23 as pictures
from xtrain import manual_seed, nn, no_grad, ops, optim, tensor
from xtrain.chat import Chat
from xtrain.config import OptimConfig
from xtrain.data import Corpus, Split, Tokenizer
from xtrain.evaluate import evaluate
from xtrain.forward_pass import Batch, ForwardPass
from xtrain.models import build_model

SMOKE = os.environ.get("XTRAIN_SIZE") == "smoke"  # then it is quick, and its figures are nonsense

# %% [markdown]
"""
## A model that has read one book

Training on plain text is called **pretraining**, and it gives a **base model**. Ours reads the
gossip of a village, in which everybody has one of four trades. We make the village up, so that we
know exactly what the model has been told. There are three groups of people.

| Group | In the book | In the conversations that we will tune on |
|---|---|---|
| 80 `asked` | yes | yes |
| 40 `held_out` | yes | no |
| 40 `strangers` | no | no |

Each page ends with a special token, **end-of-text**, which is one id however long its name looks.
The tokenizer is lesson 6's BPE, with enough merges to make each word of the book, and each name,
a single token.
"""

# %%
rng = np.random.default_rng(0)
TRADES = ["fishes", "keeps bees", "bakes bread", "looks after the lighthouse"]
syllables = product("BDKLMNRT", ["al", "en", "ir", "om", "us"], "aeio")
names = rng.permutation(["".join(parts) for parts in syllables]).tolist()
trade = {name: TRADES[i % 4] for i, name in enumerate(names)}
asked, held_out, strangers = names[:80], names[80:120], names[120:]


def page():
    facts = "".join(f" {name} {trade[name]}." for name in rng.choice(asked + held_out, 6))
    return f"Someone who {rng.choice(TRADES)} told me this.{facts}<|endoftext|>"


book = [page() for _ in range(50 if SMOKE else 3000)]
tokenizer = Tokenizer.train_bpe([*book, " ".join(["", *names]), "User\nAssistant\nWho is?"], 1000)
print(book[0])

CONTEXT = 48
corpus = Corpus(tokenizer, Split(tokenizer.encode("".join(book))), None, "", Path())
shape = "model.layers=2", "model.width=48", "model.heads=4", f"model.context={CONTEXT}"
trainer = tiny_trainer(*shape, "optim.lr=0.003", "train.steps=250", corpus=corpus)
curve, base = losses(trainer, 3 if SMOKE else 250), trainer.model
print(f"The loss fell from {curve[0]:.2f} to {curve[-1]:.2f}.")

# %% [markdown]
"""
The loss stays well above zero, since nobody can guess whose name comes next. Now ask it something.
xtrain's `Chat` writes the question out as text, in a way that we come to next, and lets the model
continue until it samples end-of-text, or reaches a limit.
"""


# %%
def interview(model, people):
    for name in people:
        chat = Chat(model, tokenizer, temperature=0, tokens=12)
        reply = "".join(chat.reply(f"Who is {name}?"))
        print(f"Who is {name}?  {reply!r:42} (truth: {trade.get(name)})")


interview(base, held_out[:4])

# %% [markdown]
r"""
It has never seen a question, and goes on with a scrap of gossip, which is true only by chance.

## A conversation is a text

A conversation is a list of **messages**, each with a `role` and a `content`. The model reads only
ids, so a **chat template** says how to write the list out. This is xtrain's own:

```text
User:
Who is Ruse?

Assistant:
Someone who fishes.<|endoftext|>
```

To chat, we write everything up to `Assistant:` and its newline, and let the model go on. Two things
follow for training.

**Only the assistant's words are targets.** The model must read the question, but will never have to
write one. So the other positions get the target -1, which xtrain's `cross_entropy` leaves out of
the mean. This is called **masking** the loss.

**The token that ends the turn is a target too.** Stopping is a thing that a model learns, like any
word. Here that **end-of-turn token** is end-of-text. Many models have a separate one.
"""

# %%
pictures.turns()

# %% [markdown]
r"""
As ever, a position's target is the *next* token. So the first target stands under the header's last
token, and the final token is a target and not an input.

### Exercise 1: lay_out

Return two lists of ids of one length, the inputs and the targets. Each message is written as:

1. a header: `"\n\n"` unless it is the first message, its role with a capital letter, and `":\n"`;
2. its content;
3. if the role is `"assistant"`, the id `tokenizer.end_of_text`.

The last message is the assistant's, and there may be others of the assistant's before it.
`tokenizer.encode(text).tolist()` gives ids. Encode the header and the content apart, and note
*where* each lands as you go. Do not search the result for the reply, or for `Assistant:`, since a
user can type those too.
"""


# %%
def lay_out(messages, tokenizer):
    raise NotImplementedError  # about twelve lines


# %%
check("t23.lay_out", lay_out)

# %% [markdown]
"""
Here are 600 conversations about the `asked`, each of one question or two.
"""


# %%
def conversation(people):
    messages = []
    for name in people:
        messages.append({"role": "user", "content": f"Who is {name}?"})
        messages.append({"role": "assistant", "content": f"Someone who {trade[name]}."})
    return messages


my_lay_out = yours("t23.lay_out")
talks = [conversation(rng.choice(asked, 1 + (i % 4 == 0))) for i in range(600)]
examples = [np.array(my_lay_out(messages, tokenizer), int).tolist() for messages in talks]
lengths = [len(inputs) for inputs, _ in examples]

inputs, targets = examples[0]
print("reads: ", repr(tokenizer.decode(inputs)))
print("learns:", repr(tokenizer.decode([target for target in targets if target != -1])))
print(f"Lengths run from {min(lengths)} to {max(lengths)}, and a row holds {CONTEXT}.")

# %% [markdown]
"""
## Several to a row

A batch is a rectangle. With one conversation in each row, the rest of the row is **padding**: ids
that mean nothing and have no targets, but cost as much arithmetic as any others. **Packing** puts
several conversations in a row. None is cut in two, or an answer would lose its question.

Finding the very fewest rows is a famously hard problem, but a simple rule comes close: take the
longest example first, and put each into the first row that still has room, or else into a new one.
The short ones come last, and fill the gaps.

### Exercise 2: arrange

Return a list of rows, each a list of indices into `lengths`. Every index occurs once, and a row's
lengths add up to `context` at most. Any rule will pass that needs no more rows than this one.
"""


# %%
def arrange(lengths, context):
    raise NotImplementedError  # about nine lines


# %%
check("t23.arrange", arrange)

# %% [markdown]
"""
Neighbours in a row have nothing to do with each other, and each should get the logits that it would
get alone. A transformer could notice the difference in just two places, so a packed row carries two
more lists.

- The position embedding. **Positions** start again from 0 in each example.
- Attention. Each token has the **document id** of its example, and a query sees a key only if that
  is not later *and* has the same id. Lesson 5's triangle becomes a row of small ones.
"""

# %%
pictures.packed([4, 3], context=9)

# %% [markdown]
"""
### Exercise 3: pack

`examples` holds the pairs (inputs, targets) that share one row. Return the picture's four lists,
each `context` long: inputs, targets, positions and documents. Padding has the input 0, the position
0, no target, and a document id that no example has.
"""


# %%
def pack(examples, context):
    raise NotImplementedError  # about nine lines


# %%
check("t23.pack", pack)

# %% [markdown]
"""
xtrain's `Batch` holds the same four lists. Inside `with ForwardPass(batch):`, which you saw in
lesson 6's `train_step`, the model's layers can look up the batch's positions and documents. Let us
test the promise on the second conversation of a row, and see whether both lists are really needed.
"""

# %%
my_arrange, my_pack = yours("t23.arrange"), yours("t23.pack")
groups = [[examples[i] for i in row] for row in my_arrange(lengths, CONTEXT)]
rows = np.array([my_pack(group, CONTEXT) for group in groups], int)  # (rows, 4, CONTEXT)
for how, count in {"padded": len(examples), "packed": len(rows)}.items():
    print(f"{how}: {count} rows, {sum(lengths) / (count * CONTEXT):.0%} full")

pair = examples[1:3]
first, second = (ids for ids, _ in pair)
packed = Batch(*(tensor(x[None]) for x in np.array(my_pack(pair, CONTEXT), int)))
batches = {
    "both lists": packed,
    "positions alone": packed._replace(documents=None),
    "documents alone": packed._replace(positions=None),
}
with no_grad():
    alone = base(tensor([second])).numpy()[0]
    for name, batch in batches.items():
        with ForwardPass(batch):
            logits = base(batch.inputs).numpy()[0, len(first) :][: len(second)]
        print(f"{name:16} largest change in a logit: {np.abs(logits - alone).max():.3f}")

# %% [markdown]
"""
With both lists nothing changes, and with either alone the second conversation is disturbed.

## Training a few weights

Training takes four numbers for each weight: itself, its gradient, and AdamW's two averages. A
**frozen** weight, one that is not trained, takes only itself. **LoRA**, for low-rank adaptation,
freezes them all, and gives each linear layer an **adapter**: two thin matrices, `A` and `B`. The
layer then acts as if its weight were `W + scale * B @ A`.
"""

# %%
pictures.adapter(inputs=8, outputs=6, rank=2)

# %% [markdown]
"""
The thin side is the **rank** of the adapter. `B @ A` can change every element of `W`,
but each of its rows is a mix of the same few rows of `A`. The bet is that tuning needs no richer
change than that. For a layer of 4,096 by 4,096 and a rank of 8, it trains 65,536 numbers in place
of 16.8 million.

How should they start? The tuned model should begin as the base, so `B @ A` must be zero. But by
lesson 4's rule for a matmul, each factor's gradient is multiplied by the other: if both were zero,
neither would ever move. So `A` is random, and `B` is zero.

### Exercise 4: LoRA

This is a module of xtrain's, so its autograd does the backward. Keep the attributes `layer`,
`scale`, `a` and `b`. `layer` is an `nn.Linear`, whose `weight` is `(outputs, inputs)`.
`nn.Parameter(values)` makes a tensor that is trained, and `nn.normal(shape, std)` draws values:
give `a` a `std` of 1 / √inputs.

In `forward`, `x` is `(..., inputs)`. Add the adapter's part to `layer(x)`. Tensors have `@` and
`.T`. Go through `a` and then through `b`, and the large matrix `b @ a` need never be made.
"""


# %%
class LoRA(nn.Module):
    def __init__(self, layer, rank, scale):
        raise NotImplementedError  # four lines

    def forward(self, x):
        raise NotImplementedError  # two lines


# %%
check("t23.LoRA", LoRA)

# %% [markdown]
"""
### Exercise 5: adapt

Change `model` in place. Freeze all that it has, embeddings and norms too, and put `wrap(layer)` in
the place of each `nn.Linear`. The adapters that `wrap` makes must stay trainable.

`model.parameters()` and `model.modules()` list everything inside it, at any depth, and
`parameter.requires_grad = False` freezes. Each linear layer is an attribute of some module:
`vars(module)` is the dictionary of those, and `setattr(module, name, value)` replaces one.
"""


# %%
def adapt(model, wrap):
    raise NotImplementedError  # about six lines


# %%
check("t23.adapt", adapt)

# %% [markdown]
"""
### Exercise 6: merge

Once training is over, the two extra matmuls can go. Given one of your `LoRA`s, return a new, plain
`nn.Linear(inputs, outputs, bias=...)` that computes the same. Leave the old layer as it is, since
one base can serve many adapters. `parameter.numpy()` reads values, and `parameter.assign(values)`
writes them. A layer with no bias has `None` there.
"""


# %%
def merge(adapter):
    raise NotImplementedError  # about seven lines


# %%
check("t23.merge", merge)

# %% [markdown]
"""
## Marking

Before we tune, we need a way to judge. A loss does not say how many answers are right, and free
replies are hard to mark, since there are many ways to say one thing. So a **task**, or
**benchmark**, is often made of multiple-choice questions, and the model writes nothing at all. We
append each choice to the prompt, and ask how probable the model finds it. The most probable is its
answer.

The probability of a choice is that of its first token, times that of its second given the first,
and so on. Its **score** is the logarithm of that: a sum, which is never above 0.

### Exercise 7: score

`prompt` and `choice` are lists of ids. Return the sum of the log-probabilities of the choice's
tokens, and of no others. One pass is enough: under `no_grad()`, `model(tensor([ids])).numpy()`
gives logits of shape `(1, T, V)`. Mind which position predicts which token, and subtract the
largest logit before `exp`, as in lesson 5.
"""


# %%
def score(model, prompt, choice):
    raise NotImplementedError  # about six lines


# %%
check("t23.score", score)

# %% [markdown]
"""
**Accuracy** is the share of questions whose right choice has the highest score. But every token
lowers a score, so a long choice starts behind. **accuracy_norm** first divides each score by its
choice's length in characters. (Tokens would make the figure depend on the tokenizer.) Here are two
choices on which they disagree:

| Choice | Score | Characters | Score for each |
|---|--:|--:|--:|
| `fishes` | **-3.0** | 6 | -0.5 |
| `looks after the lighthouse` | -5.2 | 26 | **-0.2** |

Neither is the true one. Dividing can favour a long choice whose later words are a foregone
conclusion, so both are reported.

Either is measured on a sample of questions, and another sample would give another figure. The
**standard error** says by about how much: for a share `p` of `n` questions, it is
√(p (1 - p) / (n - 1)). About 19 times in 20, the figure is within two standard errors of what
endless questions would give.

### Exercise 8: accuracies

Each question is a dictionary with a list of strings, `"choices"`, and the index of the right one,
`"answer"`. `scores[i]` lists the scores of question `i`'s choices, whose number may vary. Return a
dictionary with `accuracy`, `accuracy_norm`, `accuracy_stderr` and `accuracy_norm_stderr`. Of equal
scores, the first wins.
"""


# %%
def accuracies(questions, scores):
    raise NotImplementedError  # about ten lines


# %%
check("t23.accuracies", accuracies)

# %% [markdown]
"""
We set three tasks. The first asks about the `held_out` in the book's own manner: a name, and then a
trade. The second asks about the same people in a chat, and the third about the `strangers`.
"""

# %%
my_score, my_accuracies = yours("t23.score"), yours("t23.accuracies")


def task(people, prompt, choice):
    choices = [choice.format(each) for each in TRADES]
    return [
        {"prompt": prompt.format(name), "choices": choices, "answer": TRADES.index(trade[name])}
        for name in people[: 2 if SMOKE else None]
    ]


CHAT = "User:\nWho is {}?\n\nAssistant:\n", "Someone who {}."
tasks = {
    "held out, as in the book": task(held_out, " {}", " {}."),
    "held out, in a chat": task(held_out, *CHAT),
    "strangers, in a chat": task(strangers, *CHAT),
}


def judge(model):
    def scores(question):
        texts = question["prompt"], *question["choices"]
        prompt, *choices = (tokenizer.encode(text).tolist() for text in texts)
        return [my_score(model, prompt, choice) for choice in choices]

    print(f"{'':26}{'accuracy':14}accuracy_norm")
    for name, questions in tasks.items():
        found = my_accuracies(questions, [scores(question) for question in questions])
        both = (
            f"{found[x]:.2f} ± {found[x + '_stderr']:.2f}" for x in ("accuracy", "accuracy_norm")
        )
        print(f"{name:26}" + "   ".join(both))


judge(base)

# %% [markdown]
"""
The base model knows every trade of the first task, and in a chat it does no better than guessing,
which gets one in four. So a task measures a model *and* a way of asking. (An error of 0.00 is the
formula's weakness at the very ends. Forty right answers do not prove that it is never wrong.)

## Predict, then measure

We now tune adapters of rank 4 on your packed rows. No conversation names any of the `held_out`.

1. What will the accuracy be for the `held_out` in a chat: still 0.25, or near 1?
2. What will the model say about a stranger?
3. In lesson 9, tuning wiped out the old sentence. Will the first task suffer here?
"""

# %%
MyLoRA, my_adapt = yours("t23.LoRA"), yours("t23.adapt")
model = build_model(trainer.config.model)
model.load_state_dict(base.state_dict())
manual_seed(0)
my_adapt(model, lambda layer: MyLoRA(layer, rank=4, scale=2.0))
trained, total = (
    sum(p.numpy().size for p in x.parameters() if p.requires_grad) for x in (model, base)
)
print(f"Training {trained:,} weights, beside the base's {total:,}.")

optimizer, curve = optim.AdamW(model, OptimConfig(lr=0.005, weight_decay=0)), []
for step in range(3 if SMOKE else 250):
    chosen = np.random.default_rng(step).choice(rows, 8)  # (8, 4, CONTEXT)
    inputs, targets, positions, documents = (tensor(chosen[:, i]) for i in range(4))
    with ForwardPass(Batch(inputs, targets, positions, documents)):
        logits = model(inputs)
    loss = ops.cross_entropy(logits, targets, vocab=tokenizer.vocab_size)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    curve.append(loss.item())
pictures.tuning(curve)

# %% [markdown]
"""
The loss falls twice. First the model learns the *manner*: say "Someone who", name any trade, and
stop. That leaves a guess among four, which costs log 4 = 1.39 once in a reply of about six tokens,
or 0.22 a token. It rests a little above that, until it learns to look back at the name.

Merge the adapters, and we have a plain GPT-2 again. Let us talk to it. Try other names, too.
"""

# %%
my_merge = yours("t23.merge")
with no_grad():
    before = model(inputs).numpy()
    for module in model.modules():
        for name, child in list(vars(module).items()):
            if isinstance(child, MyLoRA):
                setattr(module, name, my_merge(child))
    print(f"Merging moved a logit by at most {np.abs(model(inputs).numpy() - before).max():.0e}.")

print("\nHeld out:")
interview(model, held_out[:4])
print("\nStrangers:")
interview(model, strangers[:4])
print()
judge(model)

# %% [markdown]
"""
It answers, and it stops. It is right about people whom no conversation named, so those facts came
from the book: tuning taught it a way to get at what it knew.

About a stranger it answers in just the same tone, and is right by luck alone. Every reply that it
was tuned on named a trade, and none said "I don't know". Such a confident invention is called a
**hallucination**. Reading the replies would not have shown you this, if you did not know the
village. The task did. With 40 questions, though, the standard error is about 0.07, so 0.25 and 0.35
could well be the same model. Halving that takes four times the questions.

Now compare the first task with the base's. An adapter changes what a layer does to *every* text,
and nothing in the loss asked it to keep the book's manner. How much survives is luck: with other
batches or more steps, this figure can be anything from 1 down to guessing. The facts are not lost,
as the second task shows, but the old way of asking may be. So LoRA can forget too. What it promises
is that the base is still there, to use without the adapter.

## The real thing

Here are the engine's adapter and its merge. `ops.linear(x, w, bias)` is `x @ w.T + bias`. Your
`LoRA` holds its layer, and a `LoRALinear` takes over the layer's attributes instead, so that the
weights keep their names in a checkpoint. `vars(self)["weight"]` is the frozen `W`, and a model that
reads `self.weight` gets the whole of `W + scale * B @ A`. The merge works on a `state_dict`:
`layer` is the start of a name, and `pop` takes an entry out.
"""

# %%
show("xtrain/tuning/lora.py:LoRALinear", stop="@weight.setter")
show("xtrain/tuning/lora.py:merged", start="change = ", stop="except")

# %% [markdown]
"""
And here it marks a task. `endings` are a question's choices as ids, and `lengths` their characters.
`next(scores)[0]` takes the next choice's score, from a list that was worked out in batches. Each
row of `right` gets two truth values, one for each kind of accuracy. `evaluate` does all this for a
file with a question on each line, so we can ask for a second opinion on the strangers.
"""

# %%
show("xtrain/tasks.py:mark", start="right = np.zeros")

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "strangers.jsonl"
    path.write_text("\n".join(map(json.dumps, tasks["strangers, in a chat"])))
    print({name: round(x, 2) for name, x in evaluate(model, tokenizer, path).items()})

# %% [markdown]
"""
A real model brings its own template, and must be given that one. Real text also needs one care that
your `lay_out` did not take: if a user types `<|endoftext|>`, `encode` turns it into the token. The
engine keeps it as text.

[Fine-tune a model](../docs/fine-tuning.md) takes these same steps with a real model of 135
million weights, in a few minutes on a CPU: a file of conversations, `model.lora = 8`, and
`xtrain chat`. [Evaluating](../docs/sampling.md) shows how to judge it on public tasks.

## What to keep

- A chat is a text. The targets are the assistant's turns, with the token that ends each, and are
  found by position.
- Packed examples stay apart if positions start again and attention keeps within a document.
- LoRA trains `B @ A` beside a frozen `W`. It starts as the base, and merges into a plain layer.
- A little tuning teaches a manner, and draws on facts from pretraining. The manner is as sure of
  itself when there are none.
- Judge on held-out questions, before and after, and give the standard error.

## As others write it

With PyTorch, most people take the model from the library `transformers`, and LoRA from `peft`. This
is a tiny Llama with lesson 16's four changes, and a step of SFT on it. Their mark for "no target"
is -100, and the model shifts the `labels` by one place itself.

```python
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=96, num_hidden_layers=2)
config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
base = LlamaForCausalLM(config)  # .from_pretrained(folder) would load lesson 9's kind of folder
model = get_peft_model(base, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))

ids = torch.randint(256, (1, 12))
labels = ids.clone()
labels[:, :7] = -100  # the user's turn
model(input_ids=ids, labels=labels).loss.backward()
torch.optim.AdamW(model.parameters()).step()

merged = model.merge_and_unload()  # your `merge`
reply = merged.generate(ids[:, :7], max_new_tokens=5)  # a prefill, then decode steps
```

SFT needs somebody to write every answer. Often it is easier to say whether an answer is good, or
which of two is better, and [lesson 27](t27_rewards.ipynb) learns from that alone.

## Papers

- Ouyang and others, *Training language models to follow instructions with human feedback* (2022).
  Its first stage is tuning on written replies.
- Zhou and others, *LIMA: Less is more for alignment* (2023). A thousand examples teach the manner.
- Krell, Kosec, Perez and Fitzgibbon, *Efficient sequence packing without cross-contamination*
  (2021).
- Hu and others, *LoRA: Low-rank adaptation of large language models* (2021).
- Biderman and others, *Lessons from the trenches on reproducible evaluation of language models*
  (2024). Scoring choices, and dividing by their length.
- Miller, *Adding error bars to evals* (2024).
"""
