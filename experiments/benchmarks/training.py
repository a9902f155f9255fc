"""A training step on a GPU, beside PyTorch's: the same model, the same work, the same machine.

    python -m experiments.benchmarks training gpt2 shakespeare smollm2
    python -m experiments.benchmarks training relu2 gemma3 olmo2 --together
    python -m experiments.benchmarks training speedrun gpt2 long latent --together --rounds 6 \\
        --only "flash|overhead|autotune"
    python -m experiments.benchmarks training gpt2 medium llama1b --only "flash|fp8$|torch"

A ratio is PyTorch's best time over the contestant's. docs/speed.md has the method and the figures.
"""

import argparse
import itertools
import re
from typing import NamedTuple
from unittest import mock

from experiments import architectures
from experiments.benchmarks import workloads
from experiments.benchmarks.harness import Contestant, Json, Process, race, timed
from experiments.benchmarks.workloads import EXPERTS8, LLAMA, LLAMA1B, SMOLLM2
from xtrain import Config, XtrainError
from xtrain.ops import fp8

FP8 = "compute.attention=flash compute.precision=fp8"
OURS = {
    "xtrain flash": "compute.attention=flash",
    "xtrain cudnn": "compute.attention=cudnn",
    "xtrain unfused": "compute.attention=batched compute.fused=false",
    "xtrain tensor_core": "compute.attention=flash compute.gemm=tensor_core",
    "xtrain fp16": "compute.attention=flash compute.precision=fp16",
    "xtrain fp8": FP8,
    "xtrain fp8_bf16_head": FP8,
}
USUAL = ("xtrain flash", "torch compile", "torch reduce-overhead")
GPT2 = (
    *USUAL,
    *[f"xtrain {name}" for name in ("cudnn", "tensor_core", "fp16", "fp8", "fp8_bf16_head")],
    "torch eager",
    "torch max-autotune",
    "torch torchao",
)
LARGE = (*USUAL, "xtrain fp8", "torch max-autotune", "torch torchao")


class Case(NamedTuple):
    keys: str
    steps: int  # in a turn, which takes about half a second
    contestants: tuple[str, ...] = USUAL
    preset: str = "gpt2-124m"
    architecture: str = ""  # a class that both `architectures` and `peer_architectures` have


LONG = "model.heads=6 model.hidden=2048 model.vocab_size=32768 model.context=8192 train.batch=2"
SPEEDRUN = """model.layers=8 model.width=512 model.heads=4 model.context=1024 model.window=512
    model.vocab_size=8192 train.batch=64"""
LATENT = "model.layers=6 model.heads=6 model.hidden=2048 model.vocab_size=32768"
CASES = {
    "gpt2": Case("", 15, GPT2),
    "shakespeare": Case(
        "model.vocab_size=65", 75, (*USUAL, "xtrain unfused", "torch eager"), preset="shakespeare"
    ),
    "smollm2": Case(SMOLLM2, 9),
    "speedrun": Case(SPEEDRUN, 16, (*USUAL, "torch max-autotune"), preset="speedrun"),
    "relu2": Case("model.heads=6 model.hidden=3072", 12, architecture="Speedrun"),
    "gemma3": Case(
        f"{LLAMA} model.heads=6 model.kv_heads=2 model.hidden=2048", 12, architecture="Gemma3"
    ),
    "olmo2": Case("model.heads=6 model.hidden=2048", 12, architecture="Olmo2"),
    "latent": Case(LATENT, 30, (*USUAL, "torch max-autotune"), architecture="Latent"),
    "experts8": Case(EXPERTS8, 10),
    "experts64": Case(f"{LLAMA} model.experts=64 model.active_experts=8 model.hidden=256", 8),
    "long": Case(f"{LLAMA} {LONG}", 9, (*USUAL, "xtrain cudnn", "torch max-autotune")),
    "medium": Case("model.layers=24 model.width=1024 model.heads=16", 4, LARGE),
    "llama1b": Case(f"{LLAMA1B} model.context=2048 train.batch=8", 2, LARGE),
}
ROUNDS = 10
COLUMNS = {
    "case": "",
    "contestant": "",
    "ms": ".2f",
    "spread_ms": ".2f",
    "tokens_per_s": ",.0f",
    "ratio": ".2f",
    "peak_gib": ".2f",
}


def head_in_bf16():
    """A patch that keeps FP8 away from a layer as wide as the head, to see what the head adds."""
    gains = fp8.gains
    return mock.patch.object(fp8, "gains", lambda w: gains(w) and w.shape[0] < 16 * w.shape[1])


def with_xtrain(config: Config, steps: int, architecture: str = "") -> Contestant:
    model = getattr(architectures, architecture) if architecture else None
    trainer = workloads.warm_trainer(config, model=model)
    turn = timed(trainer.step, steps, wait=trainer.metrics)
    return Contestant(turn, lambda: workloads.peak_memory(trainer.settings.device))


def with_torch(config: Config, steps: int, architecture: str, mode: str) -> Contestant:
    import torch

    from experiments import peer, peer_architectures, peer_speedrun

    device = config.compute.device
    if config.model.family == "speedrun":
        mode = "default" if mode == "compile" else mode
        trainer = peer_speedrun.Trainer(config, device, mode)
    else:
        stock = peer.Routed if device == "cuda" else peer.Model
        model = getattr(peer_architectures, architecture) if architecture else stock
        trainer = peer.Trainer(config, device, mode, model=model)
    shape = (16, 2, config.train.batch, config.model.context)  # 16 pairs of inputs and targets
    batches = itertools.cycle(torch.randint(config.model.vocab_size, shape, device=device))

    def step() -> None:
        trainer.step(*next(batches))

    for _ in range(3):  # compiles, and captures
        step()
    if device == "cpu":
        return Contestant(timed(step, steps))
    torch.cuda.empty_cache()  # for the others, while this one waits for its turn
    turn = timed(step, steps, wait=torch.cuda.synchronize)
    return Contestant(turn, lambda: {"peak_gib": torch.cuda.max_memory_allocated() / 2**30})


def config_for(case: str, keys: str, smoke: bool) -> Config:
    keys = f"compute.device=cuda {CASES[case].keys} {keys}"
    return workloads.load_config(CASES[case].preset, keys, smoke)


def prepare(case: str, name: str, keys: str, smoke: bool) -> Contestant:
    steps, architecture = CASES[case].steps, CASES[case].architecture
    if name not in OURS:
        mode = name.removeprefix("torch ")
        return with_torch(config_for(case, keys, smoke), steps, architecture, mode)
    if name == "xtrain fp8_bf16_head":
        head_in_bf16().start()  # for the rest of this process
    return with_xtrain(config_for(case, f"{OURS[name]} {keys}", smoke), steps, architecture)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", help='a regular expression for "CASE CONTESTANT"')
    parser.add_argument("--together", action="store_true", help="compile at once, and take turns")
    workloads.add_arguments(parser)


def measure(args: argparse.Namespace) -> Json:
    keys, cases = " ".join(args.set), {}
    for case in args.cases:
        names = [name for name in CASES[case].contestants if re.search(args.only, f"{case} {name}")]
        cases[case] = {name: Process(prepare, case, name, keys, args.smoke) for name in names}
    if not any(cases.values()):
        raise XtrainError(f"no contestant matches {args.only!r}")

    if args.together:
        large = [case for case in cases if CASES[case].contestants is LARGE]
        results = race({case: cases[case] for case in cases if case not in large}, args.rounds)
        for case in large:  # its contestants leave no memory for those of another
            results |= race({case: cases[case]}, args.rounds)
    else:  # each has the GPU's memory to itself
        results = {case: {} for case in cases}
        for case in cases:
            for name, process in cases[case].items():
                results[case] |= race({case: {name: process}}, args.rounds)[case]

    rows = []
    for case in results:
        config = config_for(case, keys, args.smoke)
        finished = {name: x.median for name, x in results[case].items() if not x.error}
        theirs = [seconds for name, seconds in finished.items() if name not in OURS]
        for name, result in results[case].items():
            row = {"case": case, "contestant": name} | result.row()
            if name in finished:
                row["tokens_per_s"] = config.train.batch * config.model.context / finished[name]
            if name in finished and theirs:
                row["ratio"] = min(theirs) / finished[name]
            rows.append(row)
    return {"keys": args.set, "rows": rows}
