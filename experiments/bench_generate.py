"""Sampling beside transformers with a static cache under torch.compile.

    python -m experiments.bench_generate --json results.json

Both get random weights in SmolLM2-135M's shape, in bf16 on a GPU and in fp32 on the CPU, and write
128 tokens after prompts of 32. The whole call is timed, from the second call on. Each contestant
has a fresh process for each work. On a GPU they all make their first call, which compiles, side by
side, and are then timed one at a time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import xtrain
from experiments.benchmark import SMOLLM2, turn
from xtrain.backend import hardware
from xtrain.config import load_config
from xtrain.generate import generate_batch
from xtrain.models import build_model

# Sequences, temperature and top-p.
WORK = {"greedy": (1, 0, 1.0), "top-p": (1, 0.8, 0.9), "batch": (64, 0, 1.0)}
PROMPT, TOKENS, CALLS = 32, 128, 6


def ours(config, device, tokens, temperature, top_p):
    xtrain.use(device=device, precision="bf16" if device == "cuda" else "fp32")
    model = build_model(config).eval()
    xtrain.nn.keep_bf16_copies(model)  # as `load_model` does
    options = dict(tokens=tokens, temperature=temperature, top_p=top_p)
    return lambda prompts: [row.ids for row in generate_batch(model, None, prompts, **options)]


def theirs(config, device, tokens, temperature, top_p):
    import torch
    from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM

    shape = LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.width,
        intermediate_size=config.hidden,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with torch.device(device):
        model = LlamaForCausalLM(shape).eval()
    options = dict(max_new_tokens=tokens, cache_implementation="static", do_sample=temperature > 0)
    if device == "cuda":  # `generate` compiles its step only there
        model = model.bfloat16()
        options["compile_config"] = CompileConfig(mode="reduce-overhead")
    if temperature:
        options |= dict(temperature=temperature, top_p=top_p, top_k=0)

    def produce(prompts):
        ids = torch.tensor(prompts, device=device)
        made = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert device == "cpu" or hasattr(model, "_compiled_call"), "transformers did not compile"
        return made[:, PROMPT:].tolist()

    return produce


CONTESTANTS = {"xtrain": ours, "transformers": theirs}


def measure(work, contestant, args):
    sequences, *drawing = WORK[work]
    config = load_config("gpt2-124m", [*SMOLLM2, *args.set]).model
    produce = CONTESTANTS[contestant](config, args.device, args.tokens, *drawing)
    rng = np.random.default_rng(0)

    def call():
        prompts = rng.integers(0, config.vocab_size, (sequences, PROMPT)).tolist()
        began, made = time.perf_counter(), produce(prompts)
        assert np.shape(made) == (sequences, args.tokens)
        return 1e3 * (time.perf_counter() - began) / args.tokens

    first = call()
    with turn():
        times = [call() for _ in range(CALLS - 1)]
    return {"ms_a_step": statistics.median(times), "each_call": [first, *times]}


def in_a_fresh_process(work, name, folder):
    """With a folder, it waits in `turn` for as long as any other has a file there."""
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--worker", work, name]
    environment = dict(os.environ)
    if folder:
        (unready := Path(folder, f"{work} {name}.unready")).touch()
        environment |= {"XTRAIN_BENCHMARK_FOLDER": folder, "XTRAIN_BENCHMARK_UNREADY": str(unready)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if folder:
        unready.unlink(missing_ok=True)  # if it failed
    failure = {"error": done.stderr.strip()[-600:]}
    result = failure if done.returncode else json.loads(done.stdout.splitlines()[-1])
    print(work, name, json.dumps(result), flush=True)
    return result


def race(works, names, together):
    """A row for each work. `ratio` is transformers' time over ours."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(works) * len(names) if together else 1) as threads,
    ):
        results = {
            (work, name): threads.submit(in_a_fresh_process, work, name, together and folder)
            for work in works
            for name in names
        }
    rows = [{"work": work, "sequences": WORK[work][0]} for work in works]
    for row in rows:
        row |= {name: results[row["work"], name].result() for name in names}
        if all("ms_a_step" in row.get(name, ()) for name in CONTESTANTS):
            row["ratio"] = row["transformers"]["ms_a_step"] / row["xtrain"]["ms_a_step"]
            print(f"{row['work']}: {row['ratio']:.2f} times as fast as transformers")
    return rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--only", choices=CONTESTANTS, help="leave the other out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--set", nargs="+", default=[], help="such as model.layers=2")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(*args.worker, args)))
        return
    card = hardware.ask_driver()[0] if args.device == "cuda" else None
    result = {"machine": card.name if card else f"{os.cpu_count()} CPU cores"}
    rows = race(args.work, [args.only] if args.only else list(CONTESTANTS), args.device == "cuda")
    result |= {"tokens": args.tokens, "changes": args.set, "rows": rows}
    if args.json:
        args.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
