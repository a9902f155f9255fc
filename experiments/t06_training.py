"""T6: what do AdamW and a schedule add to plain gradient descent?

One model learns the standard library's source three times from the same seed. It is scored on
validation text in bits per byte, which does not depend on the tokenizer, and then asked to write.
"""

import math

from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import optim
from xtrain.config import apply_overrides
from xtrain.generate import generate

# The fast path, to save time. Its phases come later, and none changes what the model computes.
COMPUTE = lab.named(precision="bf16", gemm="cublas", attention="flash", fused=True, graph=True)
SIZES = {
    "smoke": {"model": lab.TINY, "steps": 3, "lr": 3e-3, "tokens": 4},
    # A schedule pays once noise is the limit, so a short run needs a small model and many steps.
    "quick": {
        "model": lab.TINY | {"heads": 2, "context": 32, "batch": 8, "tokenizer": "bpe"},
        "steps": 1000,
        "lr": 2e-3,
        "tokens": 50,
        "vocab": 400,
    },
    "full": {
        "model": lab.LARGE | {"tokenizer": "bpe", "batch": 32},
        "steps": 500,
        "lr": 1e-3,
        "tokens": 100,
    },
}
LINE, PROMPT = "def forward(self, x): return x + 1", "import os\n\n\ndef"


class GradientDescent(optim.Optimizer):
    def update(self, scale):
        self.apply(lambda w, g, lr, scale: w - lr * scale * g, [], self.lr, scale)


def measure(compute, model, steps, lr, tokens, vocab=2048):
    recipes = {
        "gradient descent": (GradientDescent, {"lr": 0.3, "min_lr": 0.3, "warmup": 0}),
        "AdamW, constant rate": (optim.AdamW, {"lr": lr, "min_lr": lr, "warmup": 0}),
        "AdamW, warm-up and decay": (optim.AdamW, {"lr": lr, "min_lr": lr / 10}),
    }
    runs = []
    for label, (optimizer, schedule) in recipes.items():
        config = lab.config(compute, model, steps, **schedule)
        config = apply_overrides(config, [f"data.vocab_size={vocab}"])
        trainer = lab.trainer(config, optimizer=optimizer)
        tokenizer = trainer.corpus.tokenizer
        untrained = trainer.evaluate()["val_loss"]
        lab.check("the untrained loss", untrained, math.log(tokenizer.vocab_size), tolerance=0.1)
        rates = [optim.learning_rate(trainer.config.optim, step) for step in range(steps)]
        runs.append({"label": label, "rates": rates, "lines": lab.learn(trainer, looks=10)})
    return {
        "runs": runs,
        "tokens": [tokenizer.decode([token]) for token in tokenizer.encode(LINE)],
        "sample": PROMPT
        + "".join(generate(trainer.model, tokenizer, PROMPT, tokens=tokens, seed=0)),
    }


def report(results):
    rows = [run | run["lines"][-1] for run in results["runs"]]
    return [
        "A line as tokens: " + "|".join(results["tokens"]),
        *lab.table(rows, label="", val_loss=".3f", val_bits_per_byte=".3f"),
        "The last model writes:",
        *(f"    {line}" for line in results["sample"].split("\n")),
    ]


def draw(results, figure):
    left, middle, right = figure.subplots(1, 3, width_ratios=[1.3, 0.9, 1.2])
    for run, color in zip(results["runs"], drawing.COLORS, strict=False):
        drawing.scores(left, run, "step")
        if run["label"].startswith("AdamW"):
            middle.plot(run["rates"], color=color)
    middle.set(xlabel="step", title="AdamW's learning rate", ylim=(0, None))
    right.set_title("What the last model writes", loc="left")
    lines = [ascii(line)[1:-1][:48] for line in results["sample"].split("\n")[:20]]
    right.text(0, 0.98, "\n".join(lines), va="top", family="monospace", size=8, parse_math=False)
    right.axis("off")


if __name__ == "__main__":
    main("t06")
