"""Small jobs whose results a change must not alter. `pinned.json` holds what a release gave.

They use documented names alone. To pin a new release, run `python -m tests.release.jobs` in it,
and delete `batches.py`.
"""

import gc
import hashlib
import json
import os
import tempfile
from pathlib import Path

import pytest

import xtrain
from tests.emulator.driver import emulated_gpu
from xtrain.config import DataConfig
from xtrain.data import prepare
from xtrain.generate import generate_ids
from xtrain.trainer import Trainer

PINNED = Path(__file__).with_name("pinned.json")
BASE = PINNED.with_name("base.toml")
TEXT = (Path(__file__).parents[1] / "fixtures" / "text.txt").read_text("utf-8")
USUAL = (
    "data.path=text.txt data.tokenizer=char model.layers=2 model.heads=2 model.width=32 "
    "model.context=16 train.batch=4 train.steps=6 optim.warmup=2 optim.lr=1e-2"
)
GPT2 = "model.family=gpt2 model.bias=true optim.name=adamw"
LLAMA = "model.family=llama model.kv_heads=1 model.qk_norm=true optim.name=muon"
CPU_RUNS = {
    "gpt2": f"{GPT2} model.dropout=0.1",
    "gpt2 unfused": f"{GPT2} model.dropout=0.1 compute.fused=false",
    "gpt2 accumulated": f"{GPT2} model.dropout=0.1 train.accumulate=2",
    "gpt2 fp16": f"{GPT2} compute.precision=fp16",
    "llama": f"{LLAMA} model.softcap=10 model.window=8",
    "llama bf16": f"{LLAMA} compute.precision=bf16",
    "llama recomputed": f"{LLAMA} model.dropout=0.1 compute.recompute=true",
    "llama lora": f"{LLAMA} model.lora=2",
    "experts": f"{LLAMA} model.experts=4",
    "sgd": f"{GPT2} optim.name=sgd",
    "conversations": f"{LLAMA} data.path=talks.jsonl data.tokenizer=byte model.context=64",
}
# Heads of 64 take flash attention.
SMALL = "model.layers=1 model.heads=1 model.width=64 model.context=8 train.batch=1"
GPU_RUNS = {
    "gpt2": f"{SMALL} {GPT2} model.dropout=0.1",
    "llama": f"{SMALL} {LLAMA} optim.name=adamw",
    "experts": f"{SMALL} {LLAMA} optim.name=adamw model.experts=2",
}
CORPORA = {
    "byte": dict(path="text.txt", tokenizer="byte"),
    "char": dict(path="text.txt", tokenizer="char"),
    "bpe": dict(path="text.txt", tokenizer="bpe", vocab_size=300),
    "documents": dict(path="documents.jsonl", tokenizer="byte"),
    "completions": dict(path="completions.jsonl", tokenizer="byte"),
    "conversations": dict(path="talks.jsonl", tokenizer="byte"),
}


def write_inputs():
    lines = [line[:20] for line in TEXT.splitlines() if line.strip()]
    pairs = list(zip(lines, lines[1:], strict=False))
    files = {
        "documents": [{"text": line} for line in lines],
        "completions": [{"prompt": a, "completion": b} for a, b in pairs],
        "talks": [
            {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
            for a, b in pairs
        ],
    }
    Path("text.txt").write_text(TEXT, "utf-8", newline="")
    for name, records in files.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)), "utf-8")


def make_trainer(keys):
    overrides = dict(key.split("=") for key in f"{USUAL} {keys}".split())
    config = xtrain.load_config(BASE, [f"{key}={x}" for key, x in overrides.items()])
    return Trainer(config)


def losses(name):
    """Each step's loss, and then the validation loss."""
    trainer, found = make_trainer(f"compute.device=cpu {CPU_RUNS[name]}"), []
    for _ in range(6):
        trainer.step()
        found.append(trainer.metrics()["loss"])
    return [*found, trainer.evaluate()["val_loss"]]


def shard_hashes(name):
    corpus = prepare(DataConfig(**CORPORA[name]), context=32)
    shards = sorted(Path(corpus.folder).glob("*.bin"))
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in shards}
    return hashes | {"fingerprint": corpus.fingerprint}


def launches(name):
    """The kernels and cuBLAS calls of a training step and of a sampled token, when emulated."""
    with emulated_gpu() as gpu:
        keys = "compute.device=cuda compute.precision=bf16 compute.graph=false"
        trainer = make_trainer(f"{keys} {GPU_RUNS[name]}")

        def count(work):
            gc.collect()  # or a write would first run the lazy ops that are only garbage
            before = gpu.launches
            work()
            return gpu.launches - before

        def sample(tokens):
            with xtrain.use(trainer.settings):
                list(generate_ids(trainer.model, [1, 2], tokens=tokens, temperature=0))

        trainer.step()
        sample(2)
        token = count(lambda: sample(3)) - count(lambda: sample(2))
        return {"step": count(trainer.step), "token": token}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        os.environ["XTRAIN_CPU"] = "numpy"
        write_inputs()
        pinned = {
            "losses": {name: losses(name) for name in CPU_RUNS},
            "shards": {name: shard_hashes(name) for name in CORPORA},
            "launches": {name: launches(name) for name in GPU_RUNS},
        }
    PINNED.write_text(json.dumps(pinned, indent=1) + "\n", "utf-8")
