"""Fine-tuning with LoRA, beside transformers with PEFT: a step's time, and the peak of memory.

    python -m experiments.benchmarks lora

The model has Llama 3.2 1B's shape and random weights, held in bf16. A step is one sequence of
1,024 tokens, with clipping and AdamW on float32 adapters of rank 16. A library's peak is what its
pool took from the driver, from building to the last step. PEFT runs eagerly, and under
torch.compile with CUDA graphs. The speedup is over the faster of those.

Both adapt every layer of a block. PEFT has seven adapters there and we have four, since our
queries, keys and values are one matrix, and so are the MLP's gate and what it gates.
"""

import argparse
import itertools
from importlib.metadata import version

from experiments.benchmarks import workloads
from experiments.benchmarks.harness import Contestant, Json, Process, race, timed
from xtrain import Config

KEYS = f"""{workloads.LLAMA1B} model.rope_base=5e5 model.lora=16 train.batch=1
    optim.lr=1e-4 optim.warmup=0 compute.device=cuda"""
STEPS = 10  # in a turn
ROUNDS = 5
COLUMNS = {"contestant": "", "ms": ".1f", "spread_ms": ".1f", "peak_gib": ".2f", "trained": ","}

add_arguments = workloads.add_arguments


def with_xtrain(config: Config) -> Contestant:
    trainer = workloads.warm_trainer(config)

    def figures() -> Json:
        memory = workloads.peak_memory(config.compute.device)
        trained = sum(p.numpy().size for p in trainer.model.parameters() if p.requires_grad)
        return memory | {"trained": trained}

    return Contestant(timed(trainer.step, STEPS, wait=trainer.metrics), figures)


def with_peft(config: Config, compiled: bool) -> Contestant:
    import peft
    import torch
    import transformers

    keys, device = config.model, config.compute.device
    on_gpu = device == "cuda"
    fields = transformers.AutoConfig.for_model(**workloads.llama_fields(keys))
    with torch.device(device):
        dtype = torch.bfloat16 if on_gpu else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(fields, dtype=dtype)
    alpha = keys.lora * keys.lora_scale
    adapters = peft.LoraConfig(r=keys.lora, lora_alpha=alpha, target_modules="all-linear")
    model = peft.get_peft_model(model, adapters).train()
    trained = [p for p in model.parameters() if p.requires_grad]
    if compiled and on_gpu:
        model = torch.compile(model, mode="reduce-overhead")
    optimizer = torch.optim.AdamW(trained, config.optim.lr, fused=True)
    shape = (64, config.train.batch, keys.context)
    batches = itertools.cycle(torch.randint(keys.vocab_size, shape, device=device))

    def step() -> None:
        ids = next(batches)
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()

    def figures() -> Json:
        memory = {"peak_gib": torch.cuda.max_memory_reserved() / 2**30} if on_gpu else {}
        versions = {name: version(name) for name in ("torch", "transformers", "peft")}
        return memory | {"trained": sum(p.numel() for p in trained), "versions": versions}

    for _ in range(3):  # compiles, and captures
        step()
    return Contestant(timed(step, STEPS, wait=getattr(torch, device).synchronize), figures)


def prepare(name: str, keys: str, smoke: bool) -> Contestant:
    config = workloads.load_config("gpt2-124m", f"{KEYS} {keys}", smoke)
    return with_xtrain(config) if name == "xtrain" else with_peft(config, name == "peft compiled")


def measure(args: argparse.Namespace) -> Json:
    names = ["xtrain", "peft", "peft compiled"]
    contestants = {name: Process(prepare, name, " ".join(args.set), args.smoke) for name in names}
    results = race({"step": contestants}, args.rounds)["step"]
    found = {"keys": args.set, "rows": [{"contestant": x} | results[x].row() for x in names]}
    if not any(result.error for result in results.values()):
        ours, *theirs = (results[name].median for name in names)
        found["speedup"] = min(theirs) / ours
    return found
