"""T9: can GPT-2 be loaded, sampled quickly, fine-tuned, and handed back?

Without a KV cache, each new token costs a forward pass over the whole text; with one, a decode step
of one position. $XTRAIN_MODEL, or --model, names another Hugging Face folder or hub model to use.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
import warnings
from pathlib import Path

from msgspec.structs import replace

import xtrain
from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import XtrainError, hub
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.generate import generate, generate_ids
from xtrain.models import build_model
from xtrain.pretrained import read_model

COMPUTE = lab.named(precision="fp32", gemm="cublas", attention="batched", fused=True, graph=True)
GPT2 = {"layers": 12, "heads": 12, "width": 768, "context": 1024, "vocab_size": 50257}
SHAPES = {  # of the stand-in, for when the real weights cannot be had
    "": {"layers": 1, "heads": 1, "width": 16, "context": 16, "vocab_size": 257},
    "distilbert/distilgpt2": GPT2 | {"layers": 6},
    "openai-community/gpt2": GPT2,
}
SIZES = {
    "smoke": {
        "source": "",
        "lengths": [8, 16],
        "tokens": 5,
        "tuning": {"batch": 1, "context": 16},
        "steps": 3,
    },
    "quick": {
        "source": "distilbert/distilgpt2",
        "lengths": [64, 128, 256],
        "tokens": 24,
        "tuning": {"batch": 1, "context": 128},
        "steps": 8,
    },
    "full": {
        "source": "openai-community/gpt2",
        "lengths": [64, 128, 256, 512, 1024],
        "tokens": 40,
        "tuning": {"batch": 4, "context": 256},
        "steps": 30,
    },
}
PROMPT = "def add(a, b):"
TEXT = argparse.__file__  # it is fine-tuned on one file of the standard library


def write_stand_in(folder, shape):
    """A Hugging Face folder with random weights. Its tokenizer has bytes, then unused entries."""
    spec = json.loads(Tokenizer.from_bytes().to_json())
    spec["model"]["vocab"] |= {f"<{i}>": i for i in range(257, shape["vocab_size"])}
    xtrain.manual_seed(0)
    config = ModelConfig(bias=True, **shape)
    weights = build_model(config).state_dict()
    hub.write_folder(folder, config, weights, Tokenizer.from_json(json.dumps(spec)))


def find_model(source, folder):
    """The model, what to call it, and what was left out. One that you name is never replaced."""
    if named := os.environ.get("XTRAIN_MODEL"):
        return read_model(named), Path(named).name, []
    why = "this size downloads nothing"
    if source:
        try:
            # In a notebook the hub's progress bar would be noise, and warns that it has no widgets.
            with (
                warnings.catch_warnings(action="ignore"),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                return read_model(source), source, []
        except XtrainError:
            why = f"{source} could not be fetched (it needs a network)"
    write_stand_in(folder, SHAPES[source])
    name = f"random weights in the shape of {source or 'a tiny GPT-2'}"
    return (
        read_model(folder),
        name,
        [f"real weights: {why}. Times hold; text and losses are a random model's."],
    )


def decode(model, tokenizer, length, cache):
    """Tokens that end at `length`, and the time for one. The first four compile and capture.
    A GPU hands its tokens over a few at a time, so only the mean of the rest says anything."""
    count = min(8, length - 3)
    prompt = tokenizer.encode(Path(TEXT).read_text("utf-8")[: 20 * length])[: length - count]
    options = {"tokens": count, "top_k": 5, "seed": 0, "vocab": tokenizer.vocab_size}
    ids, times = [], []
    for token in generate_ids(model, prompt.tolist(), cache=cache, **options):
        ids.append(token)
        times.append(time.perf_counter())
    return ids, 1e3 * (times[-1] - times[3]) / (count - 4)


def fine_tune(found, compute, tuning, steps):
    config = lab.config(compute, tuning, steps, lr=1e-4, min_lr=1e-5)
    model = found.config_for_tuning(config.model)
    config = replace(config, model=model, data=replace(config.data, path=TEXT))
    trainer = lab.trainer(config, tokenizer=found.tokenizer)
    trainer.model.load_state_dict(found.weights)
    before, losses = trainer.evaluate()["val_loss"], lab.curve(trainer, steps)["loss"]
    return trainer, {"loss": losses, "val_loss": [before, trainer.evaluate()["val_loss"]]}


def check_export(trainer, folder):
    """Written out and read back, the fine-tuned model must give the same logits."""
    tokenizer = trainer.corpus.tokenizer
    hub.write_folder(folder, trainer.config.model, trainer.model.state_dict(), tokenizer)
    ids, models = (
        xtrain.tensor([tokenizer.encode(PROMPT)]),
        (read_model(folder).build(), trainer.model.eval()),
    )
    with xtrain.no_grad():
        logits = [model(ids).numpy()[..., : tokenizer.vocab_size] for model in models]
    return lab.check("the exported model", *logits, tolerance=1e-5)


def measure(compute, source, lengths, tokens, tuning, steps):
    def sample(model):
        return PROMPT + "".join(generate(model, tokenizer, PROMPT, tokens=tokens, top_k=40, seed=0))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        found, name, left_out = find_model(source, Path(folder, "start"))
        model, tokenizer = found.build(), found.tokenizer
        lengths = sorted({min(length, found.config.longest) for length in lengths})
        ms = {"the whole text again": [], "with a KV cache": []}
        for length in lengths:
            (expected, slow), (ids, fast) = (
                decode(model, tokenizer, length, c) for c in (False, True)
            )
            lab.check("sampling with a cache", ids, expected, tolerance=0)
            ms["the whole text again"].append(slow)
            ms["with a KV cache"].append(fast)
        samples = {"before": sample(model)}
        del model
        trainer, tuned = fine_tune(found, compute, tuning, steps)
        samples["after"] = sample(trainer.model)
        error = check_export(trainer, Path(folder, "tuned"))
    return {
        "weights": name,
        "lengths": lengths,
        "ms": ms,
        "tuning": tuned,
        "samples": samples,
        "export_error": error,
        "left_out": left_out,
    }


def report(results):
    ms = results["ms"]
    rows = [
        {"tokens": n} | {k: v[i] for k, v in ms.items()} for i, n in enumerate(results["lengths"])
    ]
    return [
        f"Model: {results['weights']}. Milliseconds for one more token:",
        *lab.table(rows, tokens=",", **dict.fromkeys(ms, ".2f")),
        "Fine-tuning takes the validation loss from {:.3f} to {:.3f}.".format(
            *results["tuning"]["val_loss"]
        ),
        *(f"A sample {when}: {text!r}" for when, text in results["samples"].items()),
        f"Exported and read back, its logits differ by {results['export_error']:.1e}.",
    ]


def draw(results, figure):
    (left, right), tuned = figure.subplots(1, 2), results["tuning"]
    for label, ms in results["ms"].items():
        left.loglog(results["lengths"], ms, "o-", label=label)
    drawing.plain_ticks(left, results["lengths"])
    left.set(xlabel="tokens so far", ylabel="milliseconds for one more", title=results["weights"])
    left.legend()
    steps = len(tuned["loss"])
    right.plot(range(1, steps + 1), tuned["loss"], label="training batches")
    right.plot([0, steps], tuned["val_loss"], "D", label="validation text")
    right.set(xlabel="step", ylabel="loss", title="Fine-tuning on one Python file")
    right.legend()


if __name__ == "__main__":
    main("t09")
