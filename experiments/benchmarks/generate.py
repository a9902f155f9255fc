"""Sampling beside transformers with a static KV cache under torch.compile.

    python -m experiments.benchmarks generate
    python -m experiments.benchmarks generate greedy --set compute.device=cpu

Both load the same random weights in SmolLM2-135M's shape, in bf16 on a GPU and in fp32 on the CPU,
and write 128 tokens after prompts of 32. A turn is one whole call, prefill included, and its time
is divided among the tokens. A ratio is transformers' time over ours.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.benchmarks import workloads
from experiments.benchmarks.harness import Contestant, Json, Process, race, timed
from xtrain import Config
from xtrain.generate import generate_batch
from xtrain.pretrained import load_model


class Case(NamedTuple):
    sequences: int
    temperature: float = 0
    top_p: float = 1


CASES = {"greedy": Case(1), "top-p": Case(1, 0.8, 0.9), "batch": Case(64)}
PROMPT = 32
ROUNDS = 5
COLUMNS = {"case": "", "contestant": "", "ms": ".3f", "spread_ms": ".3f", "ratio": ".2f"}
COLUMNS |= {"second_call_ms": ".3f", "new_length_ms": ".3f"}


def with_xtrain(folder: str, config: Config, case: Case, tokens: int):
    workloads.use(config)
    model, _ = load_model(folder)
    options = dict(tokens=tokens, temperature=case.temperature, top_p=case.top_p)
    return lambda prompts: [row.ids for row in generate_batch(model, None, prompts, **options)]


def with_transformers(folder: str, config: Config, case: Case, tokens: int):
    import torch
    from transformers import CompileConfig, LlamaForCausalLM

    device = config.compute.device
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = LlamaForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()
    options = dict(max_new_tokens=tokens, cache_implementation="static", do_sample=False)
    if device == "cuda":  # `generate` compiles its decode step only there
        options["compile_config"] = CompileConfig(mode="reduce-overhead")
    if case.temperature:
        options |= dict(do_sample=True, temperature=case.temperature, top_p=case.top_p, top_k=0)

    def sample(prompts):
        ids = torch.tensor(prompts, device=device)
        made = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert device == "cpu" or hasattr(model, "_compiled_call"), "transformers did not compile"
        return made[:, PROMPT:].tolist()

    return sample


LIBRARIES = {"xtrain": with_xtrain, "transformers": with_transformers}


def config_for(keys: str, smoke: bool) -> Config:
    keys = f"compute.device=cuda {workloads.SMOLLM2} {keys}"
    return workloads.load_config("gpt2-124m", keys, smoke)


def prepare(case: str, name: str, folder: str, tokens: int, keys: str, smoke: bool) -> Contestant:
    config, sequences = config_for(keys, smoke), CASES[case].sequences
    sample = LIBRARIES[name](folder, config, CASES[case], tokens)
    rng = np.random.default_rng(0)

    def call(length: int = PROMPT) -> None:
        prompts = rng.integers(0, config.model.vocab_size, (sequences, length))
        made = sample(prompts.tolist())
        assert np.shape(made) == (sequences, tokens)

    turn, seconds = timed(call, units=tokens), []

    def noted_turn() -> float:
        seconds.append(turn())
        return seconds[-1]

    def figures() -> Json:
        """The race does not count its first round, which is the second call."""
        new_length = timed(lambda: call(PROMPT - 5), units=tokens)()
        return {"second_call_ms": 1e3 * seconds[0], "new_length_ms": 1e3 * new_length}

    call()  # compiles
    return Contestant(noted_turn, figures if name == "xtrain" else dict)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=LIBRARIES, help="leave the other out")
    parser.add_argument("--tokens", type=int, default=128)
    workloads.add_arguments(parser)


def measure(args: argparse.Namespace) -> Json:
    keys, names = " ".join(args.set), [args.only] if args.only else LIBRARIES
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_random_llama(config_for(keys, args.smoke).model, Path(folder))
        common = (folder, args.tokens, keys, args.smoke)
        cases = {
            case: {name: Process(prepare, case, name, *common) for name in names}
            for case in args.cases
        }
        results = race(cases, args.rounds)

    rows = []
    for case, pair in results.items():
        labels = {"case": case, "sequences": CASES[case].sequences}
        own = {name: labels | {"contestant": name} | pair[name].row() for name in names}
        if not args.only and not any(result.error for result in pair.values()):
            own["xtrain"]["ratio"] = pair["xtrain"].speedup_over(pair["transformers"])
        rows += own.values()
    return {"tokens": args.tokens, "keys": args.set, "rows": rows}
