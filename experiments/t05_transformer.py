"""T5: can the transformer learn one batch by heart, and where does it look?

A model that cannot drive one batch's loss to nearly zero has a bug. The same model, given fresh
batches, must learn the language instead, and its attention weights show how.
"""

import dataclasses
import math
from unittest import mock

import numpy as np

import xtrain
from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import ops

# The fast path, to save time. Its phases come later, and none changes what the model computes.
COMPUTE = lab.named(precision="bf16", gemm="cublas", attention="flash", fused=True, graph=True)
SIZES = {
    "smoke": {"model": lab.TINY, "steps": 4},
    "quick": {"model": lab.SMALL | {"batch": 8}, "steps": 400},
    "full": {"model": lab.LARGE | {"batch": 16, "context": 128}, "steps": 600},
}
TEXT = "for x in xs: print(x, xs)"


@dataclasses.dataclass
class OneBatch:
    """A training split that gives the same batch at every step."""

    split: object

    def batch(self, seed, step, batch, context):
        return self.split.batch(seed, 0, batch, context)


def check_causal(model, ids):
    """Changing the last token must change no prediction before it."""
    before, after = (model(xtrain.tensor([x])).numpy() for x in (ids, [*ids[:-1], 0]))
    lab.check("the causal mask", after[:, :-1], before[:, :-1], tolerance=0)


def attention_maps(model, ids, block):
    """(heads, T, T): softmax(q @ k.T / √size), from what the block gives to its attention."""
    attention = block.attention
    with mock.patch.object(attention, "forward", wraps=attention.forward) as spy:
        model(xtrain.tensor([ids]))
    qkv = attention.qkv(spy.call_args.args[0]).reshape(len(ids), 3, attention.heads, -1)
    q, k = (qkv[:, i].transpose(0, 1) for i in (0, 1))  # (heads, T, size)
    weights = ops.softmax(q @ k.transpose(1, 2), scale=attention.size**-0.5, causal=True)
    return weights.numpy().astype(float).round(3)


def measure(compute, model, steps):
    config = lab.config(compute, model, steps)
    trainer = lab.trainer(config)
    corpus, text = trainer.corpus, TEXT[: model["context"]]
    ids = corpus.tokenizer.encode(text).tolist()
    with xtrain.no_grad():
        check_causal(trainer.model, ids)
    losses = {"a fresh batch every step": lab.curve(trainer, steps)["loss"]}
    with xtrain.no_grad():
        blocks = {i: trainer.model.blocks[i] for i in (0, model["layers"] - 1)}
        maps = [
            {"layer": i, "heads": attention_maps(trainer.model, ids, block)[:3].tolist()}
            for i, block in blocks.items()
        ]
    trainer = lab.trainer(config, corpus=dataclasses.replace(corpus, train=OneBatch(corpus.train)))
    losses["one batch again and again"] = lab.curve(trainer, steps)["loss"]
    guessing = math.log(corpus.tokenizer.vocab_size)
    return {"losses": losses, "guessing": guessing, "text": text, "maps": maps}


def report(results):
    rows = [
        {"data": k, "first_loss": v[0], "last_loss": v[-1]} for k, v in results["losses"].items()
    ]
    lines = lab.table(rows, data="", first_loss=".3f", last_loss=".3f")
    return [*lines, f"Guessing evenly would give {results['guessing']:.3f}."]


def draw(results, figure):
    figure.set_size_inches(12.5, 6.8)
    maps, marks = results["maps"], results["text"].replace(" ", "·")
    heads = len(maps[0]["heads"])
    grid = figure.add_gridspec(2, heads + 1, width_ratios=[1.15] + [1] * heads, hspace=0.08)
    left = figure.add_subplot(grid[0, 0])
    for label, losses in results["losses"].items():
        left.plot(np.arange(len(losses)) + 1, losses, label=label, lw=1.2)
    left.axhline(results["guessing"], color=drawing.GREY, ls="--", label="guessing evenly")
    left.set(xlabel="step", ylabel="training loss", ylim=(0, None))
    left.legend(loc="upper right", bbox_to_anchor=(1, 0.92))
    average = np.tri(len(marks)) / np.arange(1, len(marks) + 1)[:, None]
    draw_head(figure.add_subplot(grid[1, 0]), average, marks, "a plain average, as when untrained")
    for row, layer in enumerate(maps):
        for head, weights in enumerate(layer["heads"]):
            title = f"layer {layer['layer']}, head {head}"
            draw_head(figure.add_subplot(grid[row, head + 1]), weights, marks, title)


def draw_head(axes, weights, marks, title):
    # Not held square: the layout leaves space for titles and labels only around axes that it sizes.
    axes.imshow(weights, cmap="Blues", vmin=0, vmax=0.6, aspect="auto")
    axes.set_xticks(range(len(marks)), marks)
    axes.set_yticks(range(len(marks)), marks)
    axes.tick_params(length=0, labelsize=6.5, labelfontfamily="monospace")
    axes.set(title=title, ylabel="this byte", xlabel="looks at")


if __name__ == "__main__":
    main("t05")
