"""The families of transformers that are one of our models with some keys set, and the way from
their config.json to a ModelConfig and back."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.models.sizes import hidden_width

# Our key: their field, and what transformers takes when the field is missing.
Fields = dict[str, tuple[str, Any]]


class Family(NamedTuple):
    """It supports the keys in `fields` and `fixed`, and no others."""

    their_class: str
    fields: Fields
    fixed: dict[str, Any] = {}  # our keys that it implies
    needs: Callable[[ModelConfig], bool] = lambda config: True  # of a model that is exported as it
    window_switch: str = ""  # a field without which their window is off
    base: str = "llama"  # our model.family
    also_written: dict[str, str] = {"attention_dropout": "dropout"}  # their field: our key


_GPT2: Fields = {
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "width": ("n_embd", 768),
    "hidden": ("n_inner", 0),
    "context": ("n_positions", 1024),
    "vocab_size": ("vocab_size", 50257),
    "tied": ("tie_word_embeddings", True),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "activation": ("activation_function", "gelu_new"),
}
_LLAMA: Fields = {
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
    "head_size": ("head_dim", 0),
    "activation": ("hidden_act", "silu"),
}
_MISTRAL = _LLAMA | {
    "kv_heads": ("num_key_value_heads", 8),
    "hidden": ("intermediate_size", 14336),
    "context": ("max_position_embeddings", 131072),
    "window": ("sliding_window", 4096),
}
_MIXTRAL = _MISTRAL | {
    "norm_eps": ("rms_norm_eps", 1e-5),
    "rope_base": ("rope_theta", 1e6),
    "window": ("sliding_window", 0),
    "experts": ("num_local_experts", 8),
    "active_experts": ("num_experts_per_tok", 2),
}
_QWEN = _MISTRAL | {
    "kv_heads": ("num_key_value_heads", 32),
    "hidden": ("intermediate_size", 22016),
    "context": ("max_position_embeddings", 32768),
    "vocab_size": ("vocab_size", 151936),
    "full_layers": ("max_window_layers", 28),
}

# By model_type. A model is exported as the first family that supports all its keys.
FAMILIES = {
    "gpt2": Family(
        "GPT2LMHeadModel",
        _GPT2,
        fixed={"bias": True, "qkv_bias": "auto"},
        base="gpt2",
        also_written={
            "n_ctx": "context",  # n_positions' old name, which llama.cpp's converter reads
            **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], "dropout"),
        },
    ),
    "llama": Family(
        "LlamaForCausalLM",
        _LLAMA,
        needs=lambda config: config.width % config.heads == 0,  # even when it has a head_dim
    ),
    "mistral": Family("MistralForCausalLM", _MISTRAL),
    "mixtral": Family("MixtralForCausalLM", _MIXTRAL, needs=lambda config: config.experts > 0),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        _QWEN,
        fixed={"qkv_bias": True},
        needs=lambda config: config.qkv_bias is True,
        window_switch="use_sliding_window",
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_size": ("head_dim", 128), "qkv_bias": ("attention_bias", False)},
        fixed={"qk_norm": True},
        needs=lambda config: config.qk_norm,
        window_switch="use_sliding_window",
    ),
}

# Their name: ours. Their plain "gelu" is the exact one, and ours is the form with tanh.
_ACTIVATIONS = dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "gelu")
_ACTIVATIONS |= {"silu": "silu", "swish": "silu", "relu": "relu", "relu2": "relu2"}

# Other fields that change what a model computes, with the values at which it is still one of ours.
_ONLY: dict[str, list[Any]] = {
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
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
# The numbers of Llama 3's RoPE scaling: our rope_factor, the two rope_turns, and rope_context.
_SCALING = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
_SCALING_NAMES = {
    "rope_factor": "the rotation's factor",
    "rope_turns": "[low_freq_factor, high_freq_factor]",
    "rope_context": "original_max_position_embeddings",
}


# ---- From their config to ours ----


def from_theirs(fields: dict[str, Any]) -> ModelConfig:
    _expect("model_type", fields.get("model_type"), list(FAMILIES))
    family = FAMILIES[fields["model_type"]]
    # Where their null means "the usual" or "none", so does our 0.
    zeros = dict.fromkeys(fields.keys() & {"num_key_value_heads", "head_dim", "sliding_window"}, 0)
    fields = {name: value for name, value in fields.items() if value is not None}
    rope, scaling = _rope(fields)
    fields |= rope
    given = zeros | fields
    keys = {key: given.get(name, default) for key, (name, default) in family.fields.items()}
    if family.window_switch and not fields.get(family.window_switch):
        keys |= {"window": 0, "full_layers": 0}
    config = _config(family, keys | scaling)

    implied = {"head_dim": [config.head_width], "num_attention_heads": [config.heads]}
    mapped = {name for name, _ in family.fields.values()}
    for name, allowed in (_ONLY | implied).items():
        if name in fields and name not in mapped:
            _expect(name, fields[name], allowed)
    if "experts" in family.fields and config.active_experts < 2:
        raise XtrainError("num_experts_per_tok = 1 cannot be mapped: xtrain needs 2 or more")

    full = _full_layers(family, config, fields.get("layer_types"))
    slides = config.window > 0 and full < config.layers
    return replace(
        config,
        head_size=config.head_size if _has_own_head_size(config) else 0,
        window=config.window if slides else 0,
        full_layers=full if slides else 0,
    )


def _config(family: Family, keys: dict[str, Any]) -> ModelConfig:
    name, default = family.fields["activation"]
    _expect(name, keys["activation"], list(_ACTIVATIONS))
    activation = _ACTIVATIONS[keys["activation"]]
    keys = keys | {"activation": "auto" if activation == _ACTIVATIONS[default] else activation}
    try:
        return ModelConfig(family=family.base, **keys | family.fixed)
    except XtrainError as error:  # say it with the names that the file has
        names = {key: name for key, (name, _) in family.fields.items()} | _SCALING_NAMES
        message = re.sub(r"model\.(\w+)", lambda key: names.get(key[1], key[0]), str(error))
        raise XtrainError(message) from None


def _rope(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that transformers 5 moved into `rope_parameters`, and our keys for its scaling."""
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"  # 4's name wins
    rope = fields.get(name, {})
    if isinstance(rope, dict):
        moved = {x: rope[x] for x in rope.keys() & {"rope_theta", "partial_rotary_factor"}}
        numbers = rope.keys() - moved.keys() - {"rope_type", "type"}
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "default" and not numbers:
            return moved, {}
        if kind == "llama3" and numbers == set(_SCALING):
            factor, low, high, context = (rope[x] for x in _SCALING)
            context = fields.get("original_max_position_embeddings", context)
            return moved, dict(rope_factor=factor, rope_turns=(low, high), rope_context=context)
    raise _refusal(name, rope, f'the rope_type "default", or "llama3" with {", ".join(_SCALING)}')


def _full_layers(family: Family, config: ModelConfig, layer_types: object) -> int:
    """transformers 5 lists each layer's kind, and the list overrules a count."""
    if layer_types is None:
        return config.full_layers
    may_mix = "full_layers" in family.fields or not config.window
    for full in range(config.layers + 1) if may_mix else [0]:
        sliding = config.layers - full
        if layer_types == ["full_attention"] * full + ["sliding_attention"] * sliding:
            return full
    pattern = "some full layers and then sliding ones" if may_mix else "a window in every layer"
    raise _refusal("layer_types", layer_types, f"{pattern}, {config.layers} in all")


def _expect(name: str, value: object, allowed: list[Any]) -> None:
    if value not in allowed:
        raise _refusal(name, value, " or ".join(map(json.dumps, allowed)))


def _refusal(name: str, value: object, ours: str) -> XtrainError:
    shown = json.dumps(value)[:200]
    return XtrainError(f"{name} = {shown} cannot be mapped: xtrain has only {ours}")


def _has_own_head_size(config: ModelConfig) -> bool:
    return config.head_width * config.heads != config.width


# ---- From our config to theirs ----


def _unsupported_keys(family: Family, config: ModelConfig) -> list[str]:
    """The keys that change what this model computes, and that the family lacks."""
    slides = 0 < config.window < config.longest and config.full_layers < config.layers
    in_use = {
        "experts": config.experts > 0,
        "qk_norm": config.qk_norm,
        "qkv_bias": config.qkv_bias is True,
        "head_size": _has_own_head_size(config),
        "window": slides,
        "full_layers": slides and config.full_layers > 0,
        "softcap": config.softcap != 0,
    }
    return [key for key in in_use if in_use[key] and key not in family.fields | family.fixed]


def model_type(config: ModelConfig) -> str:
    """The type that transformers has for this model. What the nearest one lacks is refused."""
    lacks = {
        kind: _unsupported_keys(family, config)
        for kind, family in FAMILIES.items()
        if family.base == config.family and family.needs(config)
    }
    if not lacks:
        raise XtrainError(
            f'model.family = "{config.family}" cannot be exported: transformers has a class only '
            'for "gpt2" and "llama". In Python, load_model gives your model and its weights'
        )
    kind = min(lacks, key=lambda kind: ("experts" in lacks[kind], len(lacks[kind])))
    if "experts" in lacks[kind] or (config.experts and config.active_experts < 2):
        raise XtrainError(
            f"model.experts = {config.experts} cannot be exported: transformers has the same "
            'layer only for model.family = "llama" with model.active_experts of 2 or more'
        )
    if keys := lacks[kind]:
        named = ", ".join(f"model.{key} = {json.dumps(getattr(config, key))}" for key in keys)
        their_class = FAMILIES[kind].their_class
        raise XtrainError(f"{named} cannot be exported: {their_class} has no such setting")
    return kind


def to_theirs(config: ModelConfig, end_of_text: int | None) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too."""
    kind = model_type(config)
    family = FAMILIES[kind]
    activations = {"auto": family.fields["activation"][1], "gelu": "gelu_new"}
    keys = asdict(config) | {
        "context": config.longest,
        "hidden": hidden_width(config),
        "kv_heads": config.kv_heads or config.heads,
        "head_size": config.head_width,
        "window": config.window if config.window and config.full_layers < config.layers else None,
        "qkv_bias": config.qkv_bias is True,
        "activation": activations.get(config.activation, config.activation),
    }
    fields: dict[str, Any] = {"model_type": kind, "architectures": [family.their_class]}
    fields |= {name: keys[key] for key, (name, _) in family.fields.items()}
    fields |= {name: keys[key] for name, key in family.also_written.items()}
    if family.window_switch:
        fields[family.window_switch] = keys["window"] is not None
    if "rope_base" in family.fields and config.rope_factor > 1:
        low, high = config.rope_turns  # transformers divides by both, so neither may be 0
        numbers = config.rope_factor, low or 1e-30, high, config.rope_context
        fields["rope_scaling"] = dict(zip(_SCALING, numbers, strict=True), rope_type="llama3")
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], end_of_text)
    return fields | ends | {"torch_dtype": "float32"}
