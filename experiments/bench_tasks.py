"""Scores a task file with xtrain and with transformers, in fp32, and times both.

    python -m experiments.bench_tasks TASK.jsonl openai-community/gpt2 --json results.json

A time covers reading the file, tokenizing and scoring, but not loading the model or compiling
kernels. The two take turns, and the best round counts. transformers gets batches of like length,
and takes its softmax at the choices' positions alone. It splits prompt and choice as lm-eval does,
so the two differ on a prompt that ends inside a token.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import xtrain
from experiments.cpu_ladder import processor
from xtrain import tasks
from xtrain.backend.cpu.measuring import usable_cores
from xtrain.likelihood import Likelihood
from xtrain.pretrained import load_model
from xtrain.user_model.own import longest_of


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8-sig").split("\n") if line.strip()]


def our_scores(model, tokenizer, path: Path) -> list[float]:
    questions, _ = tasks.read_task([path], tokenizer, longest_of(model))
    endings = [ending for question in questions for ending in question.endings]
    return [score for score, _ in Likelihood(model, tokenizer.vocab_size)(endings)]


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


def race(name: str, path: Path, sample: Path, args: argparse.Namespace) -> dict:
    ours = load_model(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    theirs = model.to(args.device).eval(), transformers.AutoTokenizer.from_pretrained(name)
    contestants = {
        "xtrain": lambda file: our_scores(*ours, file),
        "transformers": lambda file: their_scores(*theirs, file, args.tokens),
    }
    scores, seconds = {}, {who: [] for who in contestants}
    for score in contestants.values():
        score(sample)
    for _ in range(args.rounds):
        for who, score in contestants.items():
            began = time.perf_counter()
            scores[who] = score(path)
            seconds[who].append(round(time.perf_counter() - began, 3))
    row = {who: accuracies(scores[who], read(path)) | {"seconds": seconds[who]} for who in scores}
    row["ratio"] = round(min(seconds["transformers"]) / min(seconds["xtrain"]), 2)
    row["largest_difference"] = float(np.abs(np.subtract(*scores.values())).max())  # in nats
    return {"model": name} | row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", type=Path)
    parser.add_argument("models", nargs="+", help="hub names or Hugging Face folders")
    parser.add_argument("--rows", type=int, help="take only the first so many")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=2048, help="in a batch of transformers")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    xtrain.use(device=args.device, precision="fp32")
    torch.set_num_threads(usable_cores())
    rows = read(args.task)[: args.rows]
    results = {
        "processor": torch.cuda.get_device_name() if args.device == "cuda" else processor(),
        "cores": usable_cores(),
        "compute.cpu": xtrain.backend.current().cpu,
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "task": args.task.name,
        "questions": len(rows),
        "rows": [],
    }
    with tempfile.TemporaryDirectory() as folder:
        path, sample = Path(folder, "task.jsonl"), Path(folder, "sample.jsonl")
        for file, some in (path, rows), (sample, rows[:4]):
            file.write_text("".join(json.dumps(row) + "\n" for row in some))
        for name in args.models:
            results["rows"].append(race(name, path, sample, args))
            print(json.dumps(results["rows"][-1]), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
