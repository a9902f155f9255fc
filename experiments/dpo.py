"""Direct preference optimisation (DPO): a model learns to prefer one reply to another.

    python -m experiments.dpo [--pairs FILE.jsonl] [--model MODEL] [section.key=value ...]

Each line of the file has a `prompt`, a `chosen` reply and a `rejected` one, as text or as lists of
messages. Without a file, the prompts name two letters, and the later in the alphabet is preferred.
Without a model, a tiny one first imitates both replies. The same command continues a stopped run.

In the shapes, B counts pairs and T positions.
"""

import argparse
import itertools
import json
import string
from pathlib import Path

import numpy as np

import xtrain
from xtrain import Tensor, nn, ops
from xtrain.config import Config
from xtrain.data import Tokenizer, chat_prompt, from_arrays
from xtrain.pretrained import load_model
from xtrain.train import train
from xtrain.trainer import Trainer

BETA = 0.1  # the lower it is, the further the model may move from its reference
KEYS = "optim.name=adamw train.steps=200 train.eval_every=50 train.sample_tokens=0"
TINY = "model.layers=2 model.width=64"


class Preference:
    def __init__(self, reference: nn.Module, vocab: int) -> None:
        self.reference, self.vocab = reference, vocab

    def __call__(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """An example is a whole pair, (2, T), so no split of the batch can part its rows."""
        with xtrain.no_grad():
            before = self.log_likelihoods(self.reference, inputs, targets)
        rewards = BETA * (self.log_likelihoods(model, inputs, targets) - before)  # (B, 2)
        margin = rewards[:, 0] - rewards[:, 1]  # (B,), which the trainer averages over the pairs
        return {"loss": -ops.logsigmoid(margin), "margin": margin, "accuracy": margin > 0}

    def log_likelihoods(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        """Of each reply, (B, 2)."""
        logits = model(inputs.flatten(0, 1))
        nll = ops.cross_entropy(logits, targets.flatten(0, 1), vocab=self.vocab, reduction="none")
        return -nll.sum(-1).reshape(-1, 2)


def read_pairs(file: Path | None) -> list[dict]:
    if file is None:
        letters = itertools.permutations(string.ascii_lowercase, 2)
        return [dict(prompt=f"{a}{b}?", chosen=max(a, b), rejected=min(a, b)) for a, b in letters]
    pairs = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
    if len(pairs) < 2 or not all(pair.keys() >= {"prompt", "chosen", "rejected"} for pair in pairs):
        raise SystemExit(f"{file}: expected two lines or more of prompt, chosen and rejected")
    return pairs


def encode(pairs: list[dict], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets, (pairs, 2, T). Only the replies are targets."""
    rows = []
    for pair in pairs:
        prompt = pair["prompt"]
        if isinstance(prompt, str) and tokenizer.chat_template:
            prompt = [{"role": "user", "content": prompt}]
        is_text = isinstance(prompt, str)
        start = list(tokenizer.encode_prompt(prompt) if is_text else chat_prompt(tokenizer, prompt))
        for reply in pair["chosen"], pair["rejected"]:
            text = reply if isinstance(reply, str) else reply[-1]["content"]
            end = [*tokenizer.encode(text), *tokenizer.end_tokens[:1]]
            rows.append(((start + end)[:-1], ([-1] * len(start) + end)[1:]))
    shape = len(rows), max(len(ids) for ids, _ in rows)
    inputs, targets = np.zeros(shape, int), np.full(shape, -1)
    for i, (ids, following) in enumerate(rows):
        inputs[i, : len(ids)], targets[i, : len(ids)] = ids, following
    return inputs.reshape(len(pairs), 2, -1), targets.reshape(len(pairs), 2, -1)


def start_or_continue(config: Config, folder: Path, **parts: object) -> Trainer:
    source = folder if (folder / "config.toml").exists() else config
    return train(source, f"run.dir={folder}", **parts)


def main(argv: list[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=Path, metavar="FILE.jsonl")
    parser.add_argument("--model", metavar="MODEL")
    parser.add_argument("--out", type=Path, default=Path("runs/dpo"))
    parser.add_argument("keys", nargs="*", metavar="section.key=value")
    args = parser.parse_intermixed_args(argv)

    tokenizer = load_model(args.model)[1] if args.model else Tokenizer.from_bytes()
    inputs, targets = encode(read_pairs(args.pairs), tokenizer)
    order = np.random.default_rng(0).permutation(len(inputs))
    val, rest = np.split(order, [max(1, len(order) // 10)])
    context = inputs.shape[-1]

    def config_of(*keys: str) -> Config:
        keys = (*KEYS.split(), f"model.context={context}", *keys, *args.keys)
        return xtrain.load_config("quickstart", keys)

    if not args.model:
        replies = inputs[rest].reshape(-1, context), targets[rest].reshape(-1, context)
        corpus = from_arrays(tokenizer, replies)
        start_or_continue(config_of(*TINY.split()), args.out / "base", corpus=corpus)
    base = args.model or args.out / "base"
    lr = 1e-5 if args.model else 5e-4  # a real model needs a gentle one
    config = config_of(f"model.init={base}", f"optim.lr={lr}")
    with xtrain.use(device=config.compute.device, precision=config.compute.precision):
        objective = Preference(load_model(base)[0], tokenizer.vocab_size)
    corpus = from_arrays(tokenizer, (inputs[rest], targets[rest]), (inputs[val], targets[val]))
    return start_or_continue(config, args.out / "tuned", corpus=corpus, objective=objective)


if __name__ == "__main__":
    main()
