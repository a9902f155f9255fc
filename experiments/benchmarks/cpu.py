"""Both CPU backends beside PyTorch, eager and compiled, in fp32, each in a process of its own.

    python -m experiments.benchmarks cpu
    python -m experiments.benchmarks cpu gpt2 token --avx2

`token` and `score` are GPT-2 124M's, beside transformers: a sampled token, and the loss of 512
tokens. The others are training steps. A ratio is PyTorch's best time over the contestant's.
"""

import argparse
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import xtrain
from experiments.benchmarks import training, workloads
from experiments.benchmarks.harness import Contestant, Json, Process, race, timed
from xtrain.generate import generate_ids
from xtrain.models import build_model


class Case(NamedTuple):
    keys: str
    calls: int  # in a turn
    preset: str = "shakespeare-cpu"
    architecture: str = ""


LLAMA = f"{workloads.LLAMA} model.width=192 model.heads=6 model.kv_heads=2"
CASES = {
    "gpt2": Case("model.vocab_size=65", 6),
    "llama": Case(f"{LLAMA} model.vocab_size=512", 6),
    "speedrun": Case("model.hidden=512 model.vocab_size=2048", 6, architecture="Speedrun"),
    "long": Case("model.context=1024 train.batch=2 model.vocab_size=65", 1),
    "token": Case("model.vocab_size=50257", 1, "gpt2-124m"),
    "score": Case("model.vocab_size=50257", 1, "gpt2-124m"),
}
INFERENCE = ("token", "score")
PEERS = {"torch": "eager", "torch compile": "compile"}  # `generate` compiles nothing on a CPU
TOKENS = 32  # in the prompt, and sampled after it
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
ROUNDS = 15
COLUMNS = {"case": "", "contestant": "", "ms": ".1f", "spread_ms": ".1f", "ratio": ".2f"}


def our_inference(case: str, config: xtrain.Config):
    workloads.use(config)
    model = build_model(config.model).eval()
    if case == "token":
        return lambda: list(generate_ids(model, range(TOKENS), tokens=TOKENS, temperature=0))
    ids = xtrain.tensor(np.arange(config.model.context // 2)[None])
    return xtrain.no_grad()(lambda: xtrain.ops.cross_entropy(model(ids), ids).item())


def their_inference(case: str, config: xtrain.Config):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    keys = config.model
    shape = dict(n_layer=keys.layers, n_embd=keys.width, n_head=keys.heads)
    fields = GPT2Config(vocab_size=keys.vocab_size, eos_token_id=None, **shape)
    model = GPT2LMHeadModel(fields).eval()
    if case == "token":
        prompt = torch.arange(TOKENS)[None]
        return lambda: model.generate(prompt, max_new_tokens=TOKENS, do_sample=False)
    ids = torch.arange(keys.context // 2)[None]
    return torch.inference_mode()(lambda: model(ids, labels=ids, use_cache=False).loss.item())


def config_for(case: str, keys: str, smoke: bool) -> xtrain.Config:
    keys = f"compute.device=cpu {CASES[case].keys} {keys}"
    return workloads.load_config(CASES[case].preset, keys, smoke)


def prepare(case: str, name: str, keys: str, smoke: bool) -> Contestant:
    cpu = "numba" if name == "numba" else "numpy"
    config = config_for(case, f"compute.cpu={cpu} {keys}", smoke)
    calls, architecture = CASES[case].calls, CASES[case].architecture
    if case in INFERENCE:
        call = their_inference(case, config) if name == "torch" else our_inference(case, config)
        call()  # compiles
        return Contestant(timed(call, calls, units=TOKENS if case == "token" else 1))
    if name in PEERS:
        return training.with_torch(config, calls, architecture, PEERS[name])
    return training.with_xtrain(config, calls, architecture)


def mpiexec(batch: int) -> list[str]:
    """The command for a process on each core, as long as each gets a sequence."""
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not found:
        raise xtrain.XtrainError("--mpi needs the mpi extra")
    return [found, "-n", str(min(psutil.cpu_count(logical=False) or 1, batch))]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--avx2", action="store_true", help="switch AVX-512 off, for everyone")
    parser.add_argument("--mpi", action="store_true", help="add NumPy with a process on each core")
    workloads.add_arguments(parser)


def measure(args: argparse.Namespace) -> Json:
    keys, rows = " ".join(args.set), []
    environment = AVX2 if args.avx2 else {}
    for case in args.cases:
        peers = ["torch"] if case in INFERENCE or args.smoke else list(PEERS)
        contestants = {
            name: Process(prepare, case, name, keys, args.smoke, environment=environment)
            for name in (*peers, "numpy", "numba")
        }
        if args.mpi and case not in INFERENCE:
            options = {
                "environment": environment | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                "launcher": mpiexec(config_for(case, keys, args.smoke).train.batch),
            }
            contestants["mpiexec"] = Process(prepare, case, "mpiexec", keys, args.smoke, **options)
        results = race({case: contestants}, args.rounds, pause=0.15)[case]
        finished = [results[name] for name in peers if not results[name].error]
        best = min(finished, key=lambda result: result.median, default=None)
        for name, result in results.items():
            row = {"case": case, "contestant": name} | result.row()
            if not result.error and best:
                row["ratio"] = result.speedup_over(best)
            rows.append(row)
    return {"avx2": args.avx2, "keys": args.set, "rows": rows}
