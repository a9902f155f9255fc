"""Tuning with adapters, beside transformers with PEFT: a step's time, and the peak of memory.

    python -m experiments.bench_lora [--json PATH]
    python -m experiments.bench_lora --tiny        # on the CPU, to see that it runs

The model has Llama 3.2 1B's shape and random weights, held in bf16. A step is one sequence of
1,024 tokens, with clipping and AdamW on float32 adapters of rank 16. Each library gets a fresh
process, and its peak is what its pool took from the driver, from building to the last step.
PEFT runs eagerly, and under torch.compile with its graphs.

Both adapt every layer of a block. PEFT has seven adapters there and we have four, since our
queries, keys and values are one matrix, and so are the MLP's gate and what it gates.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from experiments import lab
from experiments.benchmark import random_corpus
from xtrain import Config
from xtrain.config import config_from_dict
from xtrain.hub.fields import to_theirs
from xtrain.trainer import Trainer

LARGE = dict(layers=16, width=2048, hidden=8192, heads=32, kv_heads=8, vocab_size=128256)
TINY = dict(layers=2, width=64, hidden=128, heads=4, kv_heads=2, vocab_size=256)
WARM_UP, WINDOWS, STEPS = 3, 5, 10  # steps; windows that are timed; steps in each


def config_for(tiny: bool) -> Config:
    model = dict(family="llama", context=32 if tiny else 1024, rope_base=5e5, lora=16)
    compute = dict(device="cpu", cpu="numpy") if tiny else dict(device="cuda", precision="bf16")
    return config_from_dict(
        {
            "model": model | (TINY if tiny else LARGE),
            "optim": {"lr": 1e-4, "warmup": 0},
            "train": {"batch": 1, "accumulate": 1, "sample_tokens": 0},
            "compute": compute,
        }
    )


def timed(step: Callable[[], None], loss: Callable[[], float]) -> lab.Json:
    """Reading the loss waits for the device."""
    seconds = []
    for count in [WARM_UP] + [STEPS] * WINDOWS:
        began = time.perf_counter()
        for _ in range(count):
            step()
        last = loss()
        seconds.append((time.perf_counter() - began) / count)
    return {"ms": 1e3 * statistics.median(seconds[1:]), "seconds": seconds[1:], "loss": last}


def with_xtrain(config: Config) -> lab.Json:
    trainer = Trainer(config, corpus=random_corpus(config.model.vocab_size))
    result = timed(trainer.step, lambda: trainer.metrics()["loss"])
    result["trained"] = sum(p.array.size for p in trainer.optimizer.parameters.values())
    if config.compute.device == "cuda":
        from xtrain.backend.cuda.memory import pool

        result["peak_bytes"] = pool.peak + (32 << 20)  # and cuBLAS's workspace
    return result


def with_peft(config: Config, compiled: bool = False) -> lab.Json:
    import peft
    import torch
    import transformers

    keys, device = config.model, config.compute.device
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    fields = transformers.AutoConfig.for_model(**to_theirs(keys, None))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(fields, dtype=dtype)
    alpha = keys.lora * keys.lora_scale
    adapters = peft.LoraConfig(r=keys.lora, lora_alpha=alpha, target_modules="all-linear")
    model = peft.get_peft_model(model, adapters).train()
    trained = [p for p in model.parameters() if p.requires_grad]
    if compiled and device == "cuda":
        model = torch.compile(model, mode="reduce-overhead")
    optimizer = torch.optim.AdamW(trained, config.optim.lr, fused=True)
    batches = torch.randint(keys.vocab_size, (64, 1, keys.context), device=device)
    losses = []

    def step() -> None:
        ids = batches[len(losses) % len(batches)]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    result = timed(step, lambda: losses[-1].item())
    result["trained"] = sum(p.numel() for p in trained)
    result["versions"] = {name: version(name) for name in ("torch", "transformers", "peft")}
    return result | ({"peak_bytes": torch.cuda.max_memory_reserved()} if device == "cuda" else {})


LIBRARIES = {"xtrain": with_xtrain, "peft": with_peft}
LIBRARIES["peft compiled"] = functools.partial(with_peft, compiled=True)


def in_a_fresh_process(library: str, tiny: bool) -> lab.Json:
    command = [sys.executable, "-m", "experiments.bench_lora", "--worker", library]
    done = subprocess.run(command + ["--tiny"] * tiny, capture_output=True, text=True)
    if done.returncode:
        return {"error": done.stderr.strip()[-600:]}
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", type=Path)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--worker", choices=LIBRARIES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(LIBRARIES[args.worker](config_for(args.tiny))))
        return
    if not (args.tiny or lab.has_bf16()):
        sys.exit("This needs a GPU with bf16. Without one, try --tiny")
    rows = {library: in_a_fresh_process(library, args.tiny) for library in LIBRARIES}
    results = {"machine": lab.machine(), "tiny": args.tiny, "rows": rows}
    for library, row in rows.items():
        peak = f", {row['peak_bytes'] / 2**30:.2f} GiB" if "peak_bytes" in row else ""
        said = row["error"] if "error" in row else f"{row['ms']:.1f} ms a step{peak}"
        print(f"{library:<15}{said}")
    if all("ms" in row for row in rows.values()):
        results["speedup"] = min(rows[x]["ms"] for x in rows if "peft" in x) / rows["xtrain"]["ms"]
        print(f"xtrain is {results['speedup']:.2f} times as fast")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
