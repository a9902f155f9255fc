"""Reinforcement learning with GRPO: a model that was taught to add badly learns to add well.

    python -m experiments.grpo --control

First a tiny model imitates a teacher who usually forgets to carry. Then it answers sums by itself,
and is told only whether each answer was right. docs/change-the-training.md has the results.

In the shapes, N counts responses, T positions and V the vocabulary.
"""

import argparse
import json
import os
import platform
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

import xtrain
from xtrain import Tensor, nn, ops, optim
from xtrain.config import ModelConfig, OptimConfig
from xtrain.data import Tokenizer
from xtrain.generate import Completion, generate_batch
from xtrain.models import build_model

Problem = tuple[int, int]
TOKENIZER = Tokenizer.from_characters("0123456789+=", end_of_text=True)
LONGEST = 4  # tokens in a response: three digits and the end of text
MODEL = ModelConfig(layers=2, width=64, hidden=128, context=16, vocab_size=TOKENIZER.vocab_size)


@dataclass
class Settings:
    held_out: int = 500  # pairs of numbers, each in both orders
    forgets: float = 0.75  # how often the teacher drops the carry
    imitation_steps: int = 400
    imitation_batch: int = 64
    rounds: int = 100
    problems: int = 16  # in a round
    group: int = 8  # responses to each problem
    updates: int = 2  # on each round's responses
    temperature: float = 1.0
    clip: float = 0.2
    lr: float = 2e-4


def split(held_out: int, rng: np.random.Generator) -> tuple[list[Problem], list[Problem]]:
    """Sums to train on, and sums to test on. a + b and b + a are always on the same side."""
    pairs = rng.permutation([(a, b) for a in range(100) for b in range(a + 1)]).tolist()

    def both_orders(pairs: list[Problem]) -> list[Problem]:
        return sorted({problem for a, b in pairs for problem in [(a, b), (b, a)]})

    return both_orders(pairs[held_out:]), both_orders(pairs[:held_out])


def sample_problems(problems: list[Problem], count: int, rng: np.random.Generator) -> list[Problem]:
    return [problems[i] for i in rng.integers(len(problems), size=count)]


def prompt(a: int, b: int) -> str:
    return f"{a:02}+{b:02}="


def carries(a: int, b: int) -> bool:
    return a % 10 + b % 10 >= 10


def reward(problem: Problem, response: Completion) -> float:
    return float(response.ended and response.text == str(sum(problem)))


def accuracy(model: nn.Module, problems: list[Problem]) -> dict[str, float]:
    """Greedy, so a model gains nothing by becoming surer of the answers that it already gives."""
    prompts = [prompt(*problem) for problem in problems]
    responses = generate_batch(model, TOKENIZER, prompts, tokens=LONGEST, temperature=0)
    right = np.array(list(map(reward, problems, responses)))
    carry = np.array([carries(*problem) for problem in problems])
    parts = {"all": right, "carry": right[carry], "no_carry": right[~carry]}
    return {name: round(100 * float(part.mean()), 1) for name, part in parts.items()}


def as_batch(prompts: list[list[int]], responses: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Inputs and targets (N, T). The target is -1 wherever the next token is not a response's."""
    length = max(len(p) + len(r) for p, r in zip(prompts, responses, strict=True)) - 1
    inputs, targets = np.zeros((len(prompts), length), int), np.full((len(prompts), length), -1)
    for row, (asked, answered) in enumerate(zip(prompts, responses, strict=True)):
        end = len(asked) + len(answered) - 1
        inputs[row, :end] = (asked + answered)[:-1]
        targets[row, len(asked) - 1 : end] = answered
    return xtrain.tensor(inputs), xtrain.tensor(targets)


def imitate(
    model: nn.Module, problems: list[Problem], how: Settings, rng: np.random.Generator
) -> None:
    """The supervised stage. To the teacher, 47 + 38 is usually 75, and sometimes 85."""
    optimizer = optim.Muon(model, OptimConfig(lr=3e-3, muon_lr=0.01, momentum=0.9))
    for _ in range(how.imitation_steps):
        prompts, answers = [], []
        for a, b in sample_problems(problems, how.imitation_batch, rng):
            answer = a + b - 10 * (carries(a, b) and rng.random() < how.forgets)
            prompts.append(TOKENIZER.encode(prompt(a, b)).tolist())
            answers.append([*TOKENIZER.encode(str(answer)).tolist(), TOKENIZER.end_of_text])
        inputs, targets = as_batch(prompts, answers)
        optimizer.zero_grad()
        ops.cross_entropy(model(inputs), targets).backward()
        optimizer.step()


def advantages(rewards: np.ndarray) -> np.ndarray:
    """How much better each response did than the others to its problem. A row is a group."""
    return (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)


def log_probabilities(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """(N, T), and 0 where the target is -1. The policy is what was sampled, temperature and all."""
    return -ops.cross_entropy(logits / temperature, targets, reduction="none")


def grpo_loss(new: Tensor, old: Tensor, advantage: Tensor, mask: Tensor, clip: float) -> Tensor:
    """`new` and `old` are log-probabilities (N, T), now and when sampled. `advantage` is (N, 1)."""
    ratio = ops.exp(new - old)
    # A token that has already moved by `clip` in the advantage's direction gets no more gradient.
    gain = ops.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    # Every token weighs the same. A mean for each response would punish long wrong ones less.
    return -(gain * mask).sum() / mask.sum()


def replay(responses: list[Completion]) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets, and the log-probability with which each target was sampled: all (N, T)."""
    inputs, targets = as_batch([one.prompt for one in responses], [one.ids for one in responses])
    old = np.zeros(targets.shape, np.float32)
    old[targets.numpy() >= 0] = np.concatenate([one.logprobs for one in responses])
    return inputs, targets, xtrain.tensor(old)


def reinforce(
    model: nn.Module, problems: list[Problem], how: Settings, seed: int, shuffle: bool = False
) -> None:
    """GRPO. With `shuffle`, each group's rewards go to its responses at random."""
    model.eval()  # with dropout, the model that learns would not be the one that answered
    optimizer = optim.AdamW(model, OptimConfig(lr=how.lr, weight_decay=0))
    rng, shuffler = np.random.default_rng(seed).spawn(2)
    for _ in range(how.rounds):
        chosen = sample_problems(problems, how.problems, rng)
        asked = [problem for problem in chosen for _ in range(how.group)]
        responses = generate_batch(
            model,
            TOKENIZER,
            [prompt(*problem) for problem in asked],
            tokens=LONGEST,
            temperature=how.temperature,
            seed=rng.integers(2**32, size=len(asked)).tolist(),
            logprobs=True,
        )
        rewards = np.reshape(list(map(reward, asked, responses)), (how.problems, how.group))
        if shuffle:
            rewards = shuffler.permuted(rewards, axis=1)
        advantage = xtrain.tensor(advantages(rewards).reshape(-1, 1), xtrain.float32)
        inputs, targets, old = replay(responses)
        for _ in range(how.updates):
            new = log_probabilities(model(inputs), targets, how.temperature)
            optimizer.zero_grad()
            grpo_loss(new, old, advantage, targets >= 0, how.clip).backward()
            optimizer.step()


def run(seed: int, how: Settings, control: bool = False) -> dict:
    """The held-out accuracies of one seed, which fixes the split, the weights and every sample."""
    cpu, wall = time.process_time(), time.perf_counter()
    rng = np.random.default_rng(seed)
    xtrain.manual_seed(seed)
    problems, held_out = split(how.held_out, rng)
    model = build_model(MODEL)
    imitate(model, problems, how, rng)
    start, row = model.state_dict(), {"seed": seed, "before": accuracy(model, held_out)}
    for name in ["after", "shuffled"] if control else ["after"]:
        model.load_state_dict(start)
        reinforce(model, problems, how, seed, shuffle=name == "shuffled")
        row[name] = accuracy(model, held_out)
    row["cpu_seconds"] = round(time.process_time() - cpu, 1)
    row["wall_seconds"] = round(time.perf_counter() - wall, 1)
    return row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--control", action="store_true", help="also train on shuffled rewards")
    parser.add_argument("--cpu", default="auto", choices=["auto", "numpy", "numba"])
    parser.add_argument("--out", type=Path, default="runs/grpo.json", help="where the JSON goes")
    args, how = parser.parse_args(argv), Settings()
    if min(args.seeds) < 0:
        parser.error("a seed must be 0 or more")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    machine = f"a CPU ({platform.machine()}, {os.cpu_count()} cores)"
    results = {"machine": machine, "cpu": args.cpu, "settings": asdict(how), "rows": []}
    with xtrain.use(device="cpu", precision="fp32", cpu=args.cpu):
        for seed in args.seeds:
            results["rows"].append(row := run(seed, how, args.control))
            stages = [name for name in ["before", "after", "shuffled"] if name in row]
            print(f"seed {seed}:", ", ".join(f"{x} {row[x]['all']}%" for x in stages), flush=True)
            args.out.write_text(json.dumps(results, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
