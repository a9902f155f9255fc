"""LoRA adapters alone, in the files that PEFT loads.

Our queries, keys and values are one layer, where transformers has three. B @ A splits by rows, so
each of theirs gets all of A and its own rows of B. The same goes for the MLP's gate and up.
"""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.hub.layout import Weights, links

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def write_adapter(folder: Path, config: ModelConfig, weights: Weights, base: str | None) -> None:
    """`config.vocab_size` is that of `base`, the model that the adapters are for."""
    tensors = {}
    layers = []
    for link in links(config):
        ours = link.ours.removesuffix(".weight")
        if f"{ours}.lora_a" not in weights:
            continue
        b = weights[f"{ours}.lora_b"][: link.shape[0]]  # a head's padding is left out
        # PEFT stores B as (out, rank) even where the layer's own matrix is transposed.
        parts = dict.fromkeys(link.theirs, b) if link.transposed else link.split(b)
        for name, rows in parts.items():
            layer = name.removesuffix(".weight")
            layers.append(layer)
            tensors[f"base_model.model.{layer}.lora_A.weight"] = weights[f"{ours}.lora_a"]
            tensors[f"base_model.model.{layer}.lora_B.weight"] = np.ascontiguousarray(rows)
    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.lora,
        "lora_alpha": config.lora * config.lora_scale,  # PEFT's scale is lora_alpha / r
        "target_modules": layers,
        "fan_in_fan_out": config.family == "gpt2",
        "inference_mode": True,
    }
    try:
        # safetensors' own writer would make a file that only its owner can read.
        (folder / ADAPTER_WEIGHTS).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        (folder / ADAPTER_CONFIG).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")
    except OSError as error:
        raise XtrainError(f"cannot write {folder}: {error}") from None
