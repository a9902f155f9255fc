"""Scores a task file with xtrain and with transformers, in fp32, and times both.

    python -m experiments.benchmarks tasks TASK.jsonl openai-community/gpt2

A time covers reading the file, tokenizing and scoring, but not loading the model or compiling
kernels. transformers gets batches of similar lengths, and takes its softmax at the choices'
positions alone. It splits prompt and choice as lm-eval does, so the two differ on a prompt that
ends inside a token. The ratio is transformers' time over ours, and the difference is in nats.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import xtrain
from experiments.benchmarks.harness import Contestant, Json, race, timed
from xtrain import tasks
from xtrain.backend.cpu.measuring import usable_cores
from xtrain.pretrained import load_model
from xtrain.scoring import Scorer
from xtrain.user_model.interface import max_context

ROUNDS = 1
COLUMNS = {
    "model": "",
    "contestant": "",
    "accuracy": ".3f",
    "accuracy_norm": ".3f",
    "seconds": ".1f",
    "ratio": ".2f",
    "largest_difference": ".1e",
}


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8-sig").split("\n") if line.strip()]


def our_scores(model, tokenizer, path: Path) -> list[float]:
    questions, _ = tasks.read_task([path], tokenizer, max_context(model))
    endings = [ending for question in questions for ending in question.endings]
    return [score for score, _ in Scorer(model, tokenizer).endings(endings)]


@torch.inference_mode()
def their_scores(model, tokenizer, path: Path, tokens_at_once: int) -> list[float]:
    longest, pairs = model.config.max_position_embeddings, []
    for row in read(path):
        prompt = tokenizer(row["prompt"].rstrip()).input_ids
        for ids in tokenizer([row["prompt"] + choice for choice in row["choices"]]).input_ids:
            pairs.append((torch.tensor(ids[-longest - 1 :]), len(ids) - len(prompt)))
    left = sorted(range(len(pairs)), key=lambda i: -len(pairs[i][0]))
    scores = torch.zeros(len(pairs), device=model.device)
    while left:
        count = max(1, tokens_at_once // (len(pairs[left[0]][0]) - 1))
        batch, left = left[:count], left[count:]
        padded = torch.nn.utils.rnn.pad_sequence([pairs[i][0] for i in batch], batch_first=True)
        padded = padded.to(model.device)
        logits = model(padded[:, :-1], use_cache=False).logits
        for row, i in enumerate(batch):
            end, length = len(pairs[i][0]) - 1, pairs[i][1]
            picked, targets = logits[row, end - length : end], padded[row, 1:][end - length : end]
            scores[i] = -torch.nn.functional.cross_entropy(picked, targets, reduction="sum")
    return scores.tolist()


def accuracies(scores: list[float], rows: list[dict]) -> dict[str, float]:
    right, ends = [], np.cumsum([len(row["choices"]) for row in rows])
    for row, sums in zip(rows, np.split(np.array(scores), ends[:-1]), strict=True):
        picks = sums.argmax(), (sums / [len(choice) for choice in row["choices"]]).argmax()
        right.append([pick == row["answer"] for pick in picks])
    return dict(zip(["accuracy", "accuracy_norm"], np.mean(right, 0).tolist(), strict=True))


def scorer(score: Callable[[Path], list[float]], task: Path, sample: Path) -> Contestant:
    """It warms up on a few questions, and reports the scores of its last turn."""
    figures = {"scores": score(sample)}
    return Contestant(timed(lambda: figures.update(scores=score(task))), lambda: figures)


def compare(name: str, task: Path, sample: Path, args: argparse.Namespace) -> list[Json]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ours = partial(our_scores, *load_model(name))
    theirs = partial(
        their_scores, model.to(args.device).eval(), tokenizer, tokens_at_once=args.tokens
    )
    contestants = {
        "xtrain": scorer(ours, task, sample),
        "transformers": scorer(theirs, task, sample),
    }
    results = race({name: contestants}, args.rounds, warm_up=False)[name]

    scores = {who: result.figures["scores"] for who, result in results.items()}
    rows = [
        {"model": name, "contestant": who, "seconds": results[who].median}
        | accuracies(scores[who], read(task))
        for who in results
    ]
    rows[0]["ratio"] = results["xtrain"].speedup_over(results["transformers"])
    rows[0]["largest_difference"] = float(np.abs(np.subtract(*scores.values())).max())
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", type=Path)
    parser.add_argument("models", nargs="+", help="hub names or Hugging Face folders")
    parser.add_argument("--rows", type=int, help="take only the first so many")
    parser.add_argument("--tokens", type=int, default=2048, help="in a batch of transformers")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])


def measure(args: argparse.Namespace) -> Json:
    torch.set_num_threads(usable_cores())
    questions = read(args.task)[: args.rows]
    with xtrain.use(device=args.device, precision="fp32"), tempfile.TemporaryDirectory() as folder:
        task, sample = Path(folder, "task.jsonl"), Path(folder, "sample.jsonl")
        for file, some in (task, questions), (sample, questions[:4]):
            file.write_text("".join(json.dumps(question) + "\n" for question in some))
        return {
            "device": args.device,
            "compute.cpu": xtrain.backend.current().cpu,
            "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
            "task": args.task.name,
            "questions": len(questions),
            "rows": [row for name in args.models for row in compare(name, task, sample, args)],
        }
