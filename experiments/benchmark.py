"""xtrain beside PyTorch: the same model, the same work, the same machine, one after the other.

    python -m experiments.benchmark gpt2 shakespeare smollm2 startup --json results.json
    python -m experiments.benchmark speedrun gemma3 olmo2
    python -m experiments.benchmark experts8 experts64 long
    python -m experiments.benchmark gpt2 medium llama1b --only "flash|fp8$|torch"
    python -m experiments.benchmark cpu

Every contestant gets a fresh process. docs/speed.md has the method and the figures.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from filelock import FileLock

from experiments import architectures
from xtrain import backend, parallel
from xtrain.backend import hardware
from xtrain.config import Config, load_config
from xtrain.data import Corpus, Split, Tokenizer, prepare
from xtrain.ops import fp8

SMOLLM2 = """model.family=llama model.layers=30 model.heads=9 model.kv_heads=3 model.width=576
model.hidden=1536 model.bias=false model.vocab_size=49152""".split()  # noqa: SIM905
LLAMA = "model.family=llama model.bias=false"
EXPERTS8 = f"{LLAMA} model.experts=8 model.active_experts=2 model.hidden=1024"
EXPERTS64 = f"{LLAMA} model.experts=64 model.active_experts=8 model.hidden=256"
LONG = f"""{LLAMA} model.heads=6 model.hidden=2048 model.vocab_size=32768
model.context=8192 train.batch=2"""
LLAMA1B = f"""{LLAMA} model.layers=16 model.width=2048 model.heads=32 model.kv_heads=8
model.hidden=8192 model.vocab_size=128256 model.context=2048 train.batch=8"""
GEMMA3 = "model.family=llama model.bias=false model.heads=6 model.kv_heads=2 model.hidden=2048"
# Models that xtrain does not ship: their classes in `architectures` and in `peer_architectures`.
CLASSES = {"speedrun": "Speedrun", "gemma3": "Gemma3", "olmo2": "Olmo2"}
# The preset, changes to it, the vocabulary, and steps: several seconds' worth, in 12 windows.
WORK = {
    "gpt2": ("gpt2-124m", [], 50304, 180),
    "shakespeare": ("shakespeare", [], 65, 900),
    "smollm2": ("gpt2-124m", SMOLLM2, 49152, 108),
    "speedrun": ("gpt2-124m", ["model.heads=6", "model.hidden=3072"], 50304, 144),
    "gemma3": ("gpt2-124m", GEMMA3.split(), 50304, 144),
    "olmo2": ("gpt2-124m", ["model.heads=6", "model.hidden=2048"], 50304, 144),
    "experts8": ("gpt2-124m", EXPERTS8.split(), 50304, 120),
    "experts64": ("gpt2-124m", EXPERTS64.split(), 50304, 96),
    "long": ("gpt2-124m", LONG.split(), 32768, 108),
    "medium": ("gpt2-124m", ["model.layers=24", "model.width=1024", "model.heads=16"], 50304, 48),
    "llama1b": ("gpt2-124m", LLAMA1B.split(), 128256, 24),
    "cpu": ("shakespeare-cpu", ["compute.device=cpu"], 65, 120),
}
BUT_HEAD = "fp8_but_head"
TORCH = ["torch eager", "torch compile", "torch reduce-overhead"]
CONTESTANTS = {
    "gpt2": [
        *[f"xtrain {name}" for name in ("flash", "cudnn", "tensor_core", "fp16", "fp8", BUT_HEAD)],
        *[*TORCH, "torch torchao"],
    ],
    # Steps this long gain nothing from PyTorch's graphs.
    **{
        work: ["xtrain flash", "xtrain fp8", "torch compile", "torch torchao"]
        for work in ["medium", "llama1b"]
    },
    "long": ["xtrain flash", "xtrain cudnn", *TORCH[1:]],
    "shakespeare": ["xtrain flash", "xtrain unfused", *TORCH],
    **{
        work: ["xtrain flash", *TORCH[1:]]
        for work in ["smollm2", "experts8", "experts64", *CLASSES]
    },
    "cpu": ["xtrain batched", "xtrain mpiexec", "torch eager"],
}
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
WINDOWS, WARM_UP = 12, 2
CPU_ROUNDS = 15  # a CPU's speed drifts with its neighbours' load, so the contestants alternate


def config_for(work: str, *more: str) -> Config:
    preset, changes, _, steps = WORK[work]
    quiet = ["train.eval_every=0", "train.save_every=0", "train.sample_tokens=0", "train.prompt="]
    pace = [f"train.steps={steps}", f"train.log_every={steps // WINDOWS}", "train.accumulate=1"]
    return load_config(preset, [*changes, *quiet, *pace, *more])


def random_corpus(vocab: int) -> Corpus:
    """Ids spread over the whole vocabulary, so that no table or gradient gets off lightly."""
    ids = np.random.default_rng(0).integers(0, vocab, 1 << 22, np.int32)
    first = 32 if vocab < 0xD000 else 1 << 16  # the surrogates lie between
    tokenizer = Tokenizer.from_characters(map(chr, range(first, first + vocab)))
    return Corpus(tokenizer, Split(ids), None, "random", Path())


def head_as_in(variant: str) -> contextlib.AbstractContextManager:
    """To see what FP8 does to the head, one variant keeps a layer as wide as that in bf16."""
    if variant != BUT_HEAD:
        return contextlib.nullcontext()
    gains = fp8.gains
    return mock.patch.object(fp8, "gains", lambda w: gains(w) and w.shape[0] < 16 * w.shape[1])


def turn() -> contextlib.AbstractContextManager:
    """With --together, contestants get ready side by side, and are then timed one at a time."""
    if not (folder := os.environ.get("XTRAIN_BENCHMARK_FOLDER")) or parallel.world().rank:
        return contextlib.nullcontext()
    Path(os.environ["XTRAIN_BENCHMARK_UNREADY"]).unlink(missing_ok=True)
    while any(Path(folder).glob("*.unready")):
        time.sleep(0.1)
    return FileLock(Path(folder, "turn"))


def train_xtrain(work: str, variant: str) -> dict:
    """The real loop, read from its own metrics."""
    from xtrain.run.run import Run
    from xtrain.train import train

    others = {
        "unfused": ["compute.attention=batched", "compute.fused=false"],
        "tensor_core": ["compute.attention=flash", "compute.gemm=tensor_core"],
        "fp16": ["compute.attention=flash", "compute.precision=fp16"],
        "fp8": ["compute.attention=flash", "compute.precision=fp8"],
        BUT_HEAD: ["compute.attention=flash", "compute.precision=fp8"],
        "mpiexec": [],
    }
    switches = others.get(variant, [f"compute.attention={variant}"])
    corpus, world = random_corpus(WORK[work][2]), parallel.world()
    with tempfile.TemporaryDirectory() as own, contextlib.redirect_stdout(sys.stderr):
        folder = world.gather(own)[0]
        config = config_for(work, *switches, f"run.dir={folder}")
        with backend.use(device=config.compute.device):
            backend.one()  # starts the device, as PyTorch has by its turn
        began = time.time()
        no_save = mock.patch.object(Run, "save")  # it comes after the last window anyway
        with turn(), no_save, head_as_in(variant):
            train(config, corpus=corpus, model=getattr(architectures, CLASSES.get(work, ""), None))
        metrics = world.first(Path(folder, "metrics.jsonl").read_text)
    lines = list(map(json.loads, metrics.splitlines()))
    tokens = config.train.batch * config.model.context
    result = {"seconds": [tokens / line["tokens_per_s"] for line in lines], "tokens": tokens}
    # The first window holds the first step and then ordinary ones.
    ordinary = (config.train.log_every - 1) * np.median(result["seconds"])
    result["first_step_at"] = began + lines[0]["seconds"] - ordinary
    if work != "cpu":
        from xtrain.backend.cuda.memory import pool

        result["peak_bytes"] = pool.peak + (32 << 20)  # and cuBLAS's workspace
    return result


def train_torch(work: str, mode: str) -> dict:
    import torch

    from experiments import peer, peer_architectures

    vocab, device = WORK[work][2], "cpu" if work == "cpu" else "cuda"
    config = config_for(work, f"model.vocab_size={vocab}")
    train, context = config.train, config.model.context
    batches = torch.randint(vocab, (16, 2, train.batch, context), device=device)
    model = getattr(peer_architectures, CLASSES.get(work, ""), peer.Routed)
    trainer = peer.Trainer(config, device, mode, model=model)
    result = {"seconds": [], "tokens": train.batch * context}
    trainer.step(*batches[0]).item()
    result["first_step_at"] = time.time()
    torch.cuda.empty_cache()  # for the others, while this one waits
    with turn():
        for _ in range(WINDOWS):
            began = time.perf_counter()
            for step in range(train.log_every):
                loss = trainer.step(*batches[step % len(batches)])
            loss.item()
            result["seconds"].append((time.perf_counter() - began) / train.log_every)
    return result | ({"peak_bytes": torch.cuda.max_memory_allocated()} if device == "cuda" else {})


def in_a_fresh_process(work: str, contestant: str) -> dict:
    began = time.time()
    command = [sys.executable, "-m", "experiments.benchmark", work, "--worker", contestant]
    environment = dict(os.environ)
    if contestant == "xtrain mpiexec":  # a process for each core, while each gets a sequence
        if not MPIEXEC:
            return {"error": "needs the mpi extra"}
        ranks = min(psutil.cpu_count(logical=False) or 1, config_for(work).train.batch)
        command = [MPIEXEC, "-n", str(ranks), *command]
        environment["OMP_NUM_THREADS"] = environment["OPENBLAS_NUM_THREADS"] = "1"
    if folder := environment.get("XTRAIN_BENCHMARK_FOLDER"):
        (unready := Path(folder, f"{work} {contestant}.unready")).touch()
        environment["XTRAIN_BENCHMARK_UNREADY"] = str(unready)
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if folder:
        unready.unlink(missing_ok=True)  # if it failed
    result = {"error": done.stderr.strip()[-600:]}
    if not done.returncode:
        result = json.loads(done.stdout.splitlines()[-1]) | {"began": began}
    print(work, contestant, json.dumps(summarize([result])), file=sys.stderr)  # as each ends
    return result


def summarize(rounds: list[dict]) -> dict:
    if failed := [one for one in rounds if "error" in one]:
        return failed[0]
    windows, first = [time for one in rounds for time in one["seconds"][WARM_UP:]], rounds[0]
    low, median, high = np.percentile(windows, [10, 50, 90])
    row = {"ms": 1e3 * median, "spread_ms": 1e3 * (high - low)}
    row["tokens_per_s"] = first["tokens"] / median
    if "peak_bytes" in first:
        row["peak_gib"] = first["peak_bytes"] / 2**30
    if "first_step_at" in first:
        row["first_step_s"] = first["first_step_at"] - first["began"]
    return row


def race(work: str, only: str, each=map) -> list[dict]:
    """A row for each contestant. `ratio` is of tokens per second, against PyTorch's best."""
    rounds = {name: [] for name in CONTESTANTS[work] if re.search(only, f"{work} {name}")}
    for _ in range(CPU_ROUNDS if work == "cpu" else 1):
        results = each(lambda name: in_a_fresh_process(work, name), rounds)
        for name, result in zip(rounds, results, strict=True):
            rounds[name].append(result)
    rows = [{"work": work, "contestant": name} | summarize(rounds[name]) for name in rounds]
    timed = [row for row in rows if "ms" in row]
    if theirs := [row["ms"] for row in timed if "torch" in row["contestant"]]:
        for row in timed:
            row["ratio"] = min(theirs) / row["ms"]
    return rows


def race_together(works: list[str], only: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(64) as threads:
        os.environ["XTRAIN_BENCHMARK_FOLDER"] = folder
        races = list(threads.map(lambda work: race(work, only, threads.map), works))
        del os.environ["XTRAIN_BENCHMARK_FOLDER"]
    return [row for rows in races for row in rows]


def startup() -> list[dict]:
    """From starting the real command to the first line of its metrics, with the data prepared."""
    with tempfile.TemporaryDirectory() as folder:
        cache, rows = Path(folder, "cache"), []
        environment = os.environ | {"XTRAIN_CACHE": str(cache)}
        with mock.patch.dict(os.environ, environment):
            prepare(load_config("gpt2-124m").data, 1024)
        for state in ("without cached kernels", "with cached kernels"):
            run = Path(folder, "run")
            keys = ["train.log_every=1", f"run.dir={run}"]
            command = [sys.executable, "-m", "xtrain.train", "gpt2-124m", *keys]
            began, metrics = time.time(), run / "metrics.jsonl"
            with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
                while not (metrics.exists() and metrics.stat().st_size):
                    if process.poll() is not None:
                        raise RuntimeError("the run ended before its first step")
                    time.sleep(0.01)
                row = {"work": "startup", "contestant": f"xtrain {state}"}
                rows.append(row | {"first_step_s": time.time() - began})
                process.kill()
            shutil.rmtree(run)
    return rows


def table(rows: list[dict]) -> str:
    columns = {
        "ms": ".2f",
        "spread_ms": ".2f",
        "tokens_per_s": ",.0f",
        "ratio": ".2f",
        "peak_gib": ".2f",
        "first_step_s": ".1f",
    }
    lines = [f"{'work':<12}{'contestant':<31}" + "".join(f"{name:>13}" for name in columns)]
    for row in rows:
        cells = "".join(
            f"{format(row[name], style) if name in row else '':>13}"
            for name, style in columns.items()
        )
        lines.append(f"{row['work']:<12}{row['contestant']:<31}{row.get('error', cells)}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", nargs="+", choices=[*CONTESTANTS, "startup"])
    parser.add_argument("--only", default="", help="only those whose work and name match this")
    parser.add_argument("--together", action="store_true", help="compile all at once; needs 80 GB")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        (work,), (library, variant) = args.work, args.worker.split()
        step = train_xtrain if library == "xtrain" else train_torch
        result = step(work, variant)
        parallel.world().first(lambda: print(json.dumps(result)))
        return

    works = [work for work in args.work if work != "startup"]
    if args.together:
        rows = race_together(works, args.only)
    else:
        rows = [row for work in works for row in race(work, args.only)]
    rows += startup() if "startup" in args.work else []
    card = hardware.ask_driver()[0]
    machine = card.name if card and args.work != ["cpu"] else f"{os.cpu_count()} CPU cores"
    print(machine, table(rows), sep="\n")
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
