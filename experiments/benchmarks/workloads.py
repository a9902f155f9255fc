"""The models and the synthetic data that the benchmarks share. Nothing is downloaded.

`regression` runs this file on older checkouts too, so it keeps to the documented API. The one
exception is `peak_memory`.
"""

import argparse
import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
from safetensors.numpy import save_file

import xtrain
from experiments.benchmarks.harness import Json
from xtrain.config import DataConfig, ModelConfig
from xtrain.data import Corpus, Tokenizer, prepare
from xtrain.trainer import Trainer

# Each of these changes the preset `gpt2-124m`.
LLAMA = "model.family=llama model.bias=false"
SMOLLM2 = f"""{LLAMA} model.layers=30 model.heads=9 model.kv_heads=3 model.width=576
    model.hidden=1536 model.vocab_size=49152"""
EXPERTS8 = f"{LLAMA} model.experts=8 model.active_experts=2 model.hidden=1024"
LLAMA1B = f"""{LLAMA} model.layers=16 model.width=2048 model.heads=32 model.kv_heads=8
    model.hidden=8192 model.vocab_size=128256"""
# What `--smoke` does to any model.
SMOKE = """model.layers=1 model.width=32 model.heads=2 model.kv_heads=2 model.hidden=64
    model.context=64 model.vocab_size=128 train.batch=2
    compute.device=cpu compute.gemm=auto compute.attention=auto"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config keys")
    parser.add_argument("--smoke", action="store_true", help="tiny, on the CPU: see that it runs")


def load_config(preset: str, keys: str, smoke: bool = False) -> xtrain.Config:
    """A preset with the overrides in `keys`, for steps of one micro-batch."""
    overrides = ["train.accumulate=1", "train.steps=10000", *keys.split()]
    if smoke:
        overrides += SMOKE.split()
        if hasattr(xtrain.Config().compute, "cpu"):  # the first release has only NumPy
            overrides.append("compute.cpu=numpy")
    return xtrain.load_config(preset, overrides)


def use(config: xtrain.Config) -> None:
    """Switch to the config's `[compute]` settings, for work that has no trainer to do so."""
    xtrain.use(**msgspec.structs.asdict(config.compute))


def alphabet(size: int) -> list[str]:
    """So many different characters, from beyond the control codes and the surrogates."""
    return [chr(0x10000 + i) for i in range(size)]


def random_corpus(vocab: int, context: int, repeat: int = 1) -> Corpus:
    """Tokens spread evenly over the whole vocabulary, so that every row of the embedding is used.

    With each token repeated, there is something to learn, and the loss falls.
    """
    ids = np.random.default_rng(0).permutation(1 << 19) % vocab
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = folder / "random.txt"
    path.write_text("".join(np.array(alphabet(vocab))[ids.repeat(repeat)]), "utf-8")
    with mock.patch.dict(os.environ, XTRAIN_CACHE=str(folder)):  # the shards go there too
        return prepare(DataConfig(path=str(path), tokenizer="char", val_fraction=0), context)


def warm_trainer(config: xtrain.Config, steps: int = 3, repeat: int = 1, **parts) -> Trainer:
    """A trainer on random tokens, past the first two steps, which compile and capture."""
    corpus = random_corpus(config.model.vocab_size, config.model.context, repeat)
    trainer = Trainer(config, corpus=corpus, **parts)
    for _ in range(steps):
        trainer.step()
    trainer.metrics()  # waits for the device
    return trainer


def llama_fields(model: ModelConfig) -> Json:
    """A Llama's shape as transformers names it."""
    return {
        "model_type": "llama",
        "vocab_size": model.vocab_size,
        "hidden_size": model.width,
        "intermediate_size": model.hidden,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "max_position_embeddings": model.context,
        "rope_theta": model.rope_base,
        "tie_word_embeddings": True,
        "eos_token_id": None,  # so that every sample has its full length
    }


def write_random_llama(model: ModelConfig, folder: Path) -> None:
    """A Hugging Face folder with random weights, which xtrain and transformers both load."""
    width, kv_width = model.width, model.width // model.heads * model.kv_heads
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (model.hidden, width),
        "mlp.up_proj": (model.hidden, width),
        "mlp.down_proj": (width, model.hidden),
    }
    shapes = {"embed_tokens": (model.vocab_size, width), "norm": (width,)}
    for layer in range(model.layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in block.items()}
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        mean = 1 if name.endswith("norm") else 0
        weights[f"model.{name}.weight"] = mean + 0.02 * rng.standard_normal(shape, np.float32)
    tokenizer = Tokenizer.from_characters(alphabet(model.vocab_size))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(llama_fields(model)))
    (folder / "tokenizer.json").write_text(tokenizer.to_json(), "utf-8")


def peak_memory(device: str) -> Json:
    """On a GPU, the most that this process's pool took from the driver, and cuBLAS's workspace."""
    if device != "cuda":
        return {}
    from xtrain.backend.cuda.memory import pool

    return {"peak_gib": (pool.peak + 32 * 2**20) / 2**30}
