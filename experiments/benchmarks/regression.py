"""This checkout against another: the time, the peak GPU memory and the loss of each case.

    python -m experiments.benchmarks regression --against DIR
    python -m experiments.benchmarks regression cpu --against DIR

DIR holds `xtrain/` and `kernels/`. A ratio is this checkout's figure over the other's, so above 1
is worse. Each checkout starts with an empty kernel cache. A training case's loss is that of its
20th step, and `token`'s is that of a prompt.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import xtrain
from experiments.benchmarks import workloads
from experiments.benchmarks.harness import ROOT, Contestant, Json, Process, race, timed
from xtrain.generate import generate_ids
from xtrain.pretrained import load_model


class Case(NamedTuple):
    preset: str
    keys: str
    calls: int  # in a turn, which takes about 0.4 s on an H100


BF16 = "compute.device=cuda compute.precision=bf16"
# The speed ladder's third rung. With no fusion and no CUDA graph, it measures Python's time per op.
EAGER = """model.context=1024 model.dropout=0 model.vocab_size=257 train.batch=4
    compute.device=cuda compute.precision=fp32 compute.gemm=cublas compute.attention=batched
    compute.fused=false compute.graph=false"""
CASES = {
    "gpt2": Case("gpt2-124m", BF16, 14),
    "fp8": Case("gpt2-124m", "compute.device=cuda compute.precision=fp8", 16),
    "shakespeare": Case("shakespeare", f"{BF16} model.vocab_size=65", 100),
    "token": Case("gpt2-124m", f"{BF16} {workloads.SMOLLM2}", 4),
    "eager": Case("shakespeare", EAGER, 6),
    "experts8": Case("gpt2-124m", f"{BF16} {workloads.EXPERTS8}", 10),
    "cpu": Case("shakespeare-cpu", "compute.device=cpu compute.cpu=numba model.vocab_size=65", 12),
}
# The cases of a group are in memory at the same time. All at once would barely fit in 80 GB.
GROUPS = [["gpt2", "fp8", "shakespeare", "token", "eager"], ["experts8", "cpu"]]
LOSS_STEP = 20
PROMPT, TOKENS = 32, 128

ROUNDS = 10
COLUMNS = {
    "case": "",
    "checkout": "",
    "ms": ".3f",
    "spread_ms": ".3f",
    "time_ratio": ".3f",
    "peak_gib": ".3f",
    "memory_ratio": ".3f",
    "loss": ".6f",
}


def train(case: str, keys: str, smoke: bool) -> Contestant:
    config = workloads.load_config(CASES[case].preset, keys, smoke)
    trainer = workloads.warm_trainer(config, LOSS_STEP, repeat=2)
    loss = trainer.metrics()["loss"]
    turn = timed(trainer.step, 1 if smoke else CASES[case].calls, wait=trainer.metrics)
    return Contestant(turn, lambda: workloads.peak_memory(config.compute.device) | {"loss": loss})


def sample(case: str, keys: str, smoke: bool) -> Contestant:
    config = workloads.load_config(CASES[case].preset, keys, smoke)
    workloads.use(config)
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_random_llama(config.model, Path(folder))
        model, _ = load_model(folder)
    prompt = np.random.default_rng(0).integers(0, config.model.vocab_size, PROMPT)
    tokens = 4 if smoke else TOKENS

    def call() -> None:
        list(generate_ids(model, prompt.tolist(), tokens=tokens, temperature=0))

    def figures() -> Json:
        memory = workloads.peak_memory(config.compute.device)  # before the loss adds to it
        inputs, targets = xtrain.tensor(prompt[None, :-1]), xtrain.tensor(prompt[None, 1:])
        with xtrain.no_grad():
            return memory | {"loss": xtrain.ops.cross_entropy(model(inputs), targets).item()}

    call()  # compiles
    return Contestant(timed(call, CASES[case].calls, units=tokens), figures)


def isolate(checkout: Path, folder: Path) -> dict[str, str]:
    """The environment in which Python finds this checkout's xtrain, but not its benchmarks."""
    for package in checkout / "xtrain", checkout / "kernels" / "xtrain_kernels":
        if not (package / "__init__.py").is_file():
            raise xtrain.XtrainError(f"{checkout} is not a checkout of xtrain: it lacks {package}")
        shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("*.pyc"))
    return {"PYTHONPATH": str(folder), "XTRAIN_CACHE": str(folder / "cache")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", type=Path, required=True, metavar="DIR")
    workloads.add_arguments(parser)


def measure(args: argparse.Namespace) -> Json:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        environments = {
            "this": isolate(ROOT, Path(folder, "this")),
            "other": isolate(args.against, Path(folder, "other")),
        }

        def contestants(case: str) -> dict[str, Process]:
            prepare = sample if case == "token" else train
            keys = " ".join([CASES[case].keys, *args.set])
            return {
                name: Process(prepare, case, keys, args.smoke, environment=environment)
                for name, environment in environments.items()
            }

        for group in GROUPS:
            cases = {case: contestants(case) for case in group if case in args.cases}
            results |= race(cases, args.rounds)

    rows = []
    for case, pair in results.items():
        this, other = pair["this"].row(), pair["other"].row()
        if "ms" in this and "ms" in other:
            this["time_ratio"] = pair["other"].speedup_over(pair["this"])
        if "peak_gib" in this and "peak_gib" in other:
            this["memory_ratio"] = this["peak_gib"] / other["peak_gib"]
        rows.append({"case": case, "checkout": "this"} | this)
        rows.append({"case": case, "checkout": "other"} | other)
    return {"against": str(args.against), "rows": rows}
