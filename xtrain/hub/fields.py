"""config.json to a ModelConfig, and back."""

import json
import re
from typing import Any

from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.models import gpt2, llama

# Our key: their field, and what transformers takes when the field is missing.
_GPT2: dict[str, tuple[str, Any]] = {
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "width": ("n_embd", 768),
    "hidden": ("n_inner", 0),
    "context": ("n_positions", 1024),
    "vocab_size": ("vocab_size", 50257),
    "tied": ("tie_word_embeddings", True),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
}
_LLAMA: dict[str, tuple[str, Any]] = {
    "layers": ("num_hidden_layers", 32),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", 0),
    "width": ("hidden_size", 4096),
    "hidden": ("intermediate_size", 11008),
    "context": ("max_position_embeddings", 2048),
    "vocab_size": ("vocab_size", 32000),
    "tied": ("tie_word_embeddings", False),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "rope_base": ("rope_theta", 10000.0),
}
_MIXTRAL = _LLAMA | {
    "kv_heads": ("num_key_value_heads", 8),
    "hidden": ("intermediate_size", 14336),
    "context": ("max_position_embeddings", 131072),
    "norm_eps": ("rms_norm_eps", 1e-5),
    "rope_base": ("rope_theta", 1e6),
    "experts": ("num_local_experts", 8),
    "active_experts": ("num_experts_per_tok", 2),
}
_FIELDS = {"gpt2": _GPT2, "llama": _LLAMA, "mixtral": _MIXTRAL}
_CLASSES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "mixtral": "MixtralForCausalLM"}

# Fields that change what a model computes, with the values at which it is still one of ours.
_ONLY: dict[str, list[Any]] = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "is_causal": [True],
    "sliding_window": [None],
    "pruned_heads": [{}],
    "quantization_config": [None],
    "auto_map": [{}],  # names code in the folder, which we never run
}


def from_theirs(fields: dict[str, Any]) -> ModelConfig:
    kind = fields.get("model_type")
    _expect("model_type", kind, list(_FIELDS))
    fields = {name: value for name, value in fields.items() if value is not None}
    fields |= _rope_fields(fields)
    table, family = _FIELDS[str(kind)], "gpt2" if kind == "gpt2" else "llama"
    values = {key: fields.get(name, default) for key, (name, default) in table.items()}
    try:
        config = ModelConfig(family=family, bias=kind == "gpt2", **values)  # type: ignore[arg-type]
    except XtrainError as error:  # say it with the names that the file has
        names = {f"model.{key}": name for key, (name, _) in table.items()}
        raise XtrainError(
            re.sub(r"model\.\w+", lambda key: names.get(key[0], key[0]), str(error))
        ) from None
    implied = {"head_dim": [config.width // config.heads], "num_attention_heads": [config.heads]}
    for name, allowed in (_ONLY | implied).items():
        if name in fields:
            _expect(name, fields[name], allowed)
    if kind == "mixtral" and config.active_experts < 2:
        raise XtrainError("num_experts_per_tok = 1 cannot be mapped: xtrain needs 2 or more")
    return config


def _rope_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 gathers in `rope_parameters` what 4 spread over several fields."""
    found: dict[str, Any] = {}
    for name in ("rope_parameters", "rope_scaling"):
        rope = fields.get(name, {})
        plain = isinstance(rope, dict) and all(
            key in ("rope_theta", "partial_rotary_factor")
            or (key in ("rope_type", "type") and value == "default")
            for key, value in rope.items()
        )
        if not plain:
            _expect(name, rope, [{"rope_type": "default"}])
        found |= rope
    return found


def _expect(name: str, value: Any, allowed: list[Any]) -> None:
    if value not in allowed:
        raise XtrainError(
            f"{name} = {json.dumps(value)[:200]} cannot be mapped: "
            f"xtrain has only {' or '.join(map(json.dumps, allowed))}"
        )


def hidden_width(config: ModelConfig) -> int:
    return (gpt2 if config.family == "gpt2" else llama).hidden_width(config)


def to_theirs(config: ModelConfig, end_of_text: int | None) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too."""
    if config.experts and (config.family == "gpt2" or config.active_experts < 2):
        raise XtrainError(
            f"model.experts = {config.experts} cannot be exported: transformers has the same "
            'layer only for model.family = "llama" with model.active_experts of 2 or more'
        )
    kind = "mixtral" if config.experts else config.family
    settled = {
        "context": config.longest,
        "hidden": hidden_width(config),
        "kv_heads": config.kv_heads or config.heads,
    }
    fields = {"model_type": kind, "architectures": [_CLASSES[kind]], "torch_dtype": "float32"}
    sizes = {name: settled.get(k, getattr(config, k)) for k, (name, _) in _FIELDS[kind].items()}
    dropouts = (
        ["attn_pdrop", "embd_pdrop", "resid_pdrop"] if kind == "gpt2" else ["attention_dropout"]
    )
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], end_of_text)
    return fields | sizes | dict.fromkeys(dropouts, config.dropout) | ends
