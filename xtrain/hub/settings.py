"""The settings that a model comes with, and that its export gets back.

xtrain has no use for most of them, such as the padding side. They travel with the tokenizer, and
so through a run's checkpoints and into any run that starts from those.
"""

import json
from typing import Any

from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.data.template import BUILT_IN
from xtrain.hub.families import to_theirs

Fields = dict[str, Any]  # of a JSON file
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id")
# Only known keys are kept from tokenizer_config.json: others name code, or rebuild the tokenizer.
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_OPTIONS = (
    "padding_side",
    "truncation_side",
    "model_max_length",
    "clean_up_tokenization_spaces",
    "response_schema",
    "response_template",
)
# Older folders have no generation_config.json, and keep these in config.json.
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "max_length")
_END = "<|endoftext|>"
# What a tokenizer's class says where its file is silent. An export names none of these classes.
_CLASS_DEFAULTS: dict[str, Fields] = {
    "gpt2": dict(bos_token=_END, eos_token=_END, unk_token=_END),
    "llama": dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>", padding_side="left"),
    "qwen2": dict(eos_token=_END, unk_token=_END, pad_token=_END),
}


def with_class_defaults(settings: Fields, model_type: str) -> Fields:
    name = str(settings.get("tokenizer_class") or model_type).lower()
    return _CLASS_DEFAULTS.get(name.partition("tokenizer")[0], {}) | settings


# ---- From a folder's files ----


def kept_of_tokenizer(settings: Fields, tokenizer: Tokenizer) -> Fields:
    """Of tokenizer_config.json. transformers would give a new id to a token that is not special."""
    added = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    kept = {key: settings[key] for key in _OPTIONS if key in settings}
    for key, value in settings.items():
        if key.endswith("_token") and (value is None or _name(value) in added):
            kept[key] = _name(value)
        elif key in _TOKEN_LISTS and isinstance(value, list):
            kept[key] = [_name(entry) for entry in value if _name(entry) in added]
        elif key in _TOKEN_LISTS and isinstance(value, dict):
            kept[key] = {role: _name(x) for role, x in value.items() if _name(x) in added}
    return kept


def _name(entry: object) -> str | None:
    """A token is written as its name, or as an object with flags."""
    name = entry.get("content") if isinstance(entry, dict) else entry
    return name if isinstance(name, str) else None


def keep_of_model(
    tokenizer: Tokenizer, config: ModelConfig, fields: Fields, generation: Fields
) -> None:
    """Of config.json and generation_config.json, once the tokenizer has its end tokens."""
    kept = {key: fields[key] for key in (*_IDS, "vocab_size") if key in fields}
    tokenizer.hub_settings["model"] = kept
    options = tokenizer.hub_settings["tokenizer"]
    if options.get("model_max_length") == config.longest:  # it follows the model's, if that changes
        del options["model_max_length"]
    if not generation and any(key in fields for key in _SAMPLING):
        generation = {key: fields[key] for key in (*_IDS, *_SAMPLING) if key in fields}
    about_the_file = ("transformers_version", "_from_model_config")
    generation = {key: value for key, value in generation.items() if key not in about_the_file}
    tokenizer.generation_config = _stopping(generation, tokenizer) if generation else {}


# ---- To an export's files ----


def model_fields(config: ModelConfig, tokenizer: Tokenizer) -> Fields:
    """config.json."""
    fields = _stopping(to_theirs(config, tokenizer.end_of_text), tokenizer)
    if tokenizer.begin_tokens:
        fields["bos_token_id"] = tokenizer.begin_tokens[0]
    if "model" not in tokenizer.hub_settings:
        return fields
    kept = {key: value for key, value in tokenizer.hub_settings["model"].items() if key in _IDS}
    ends = _listed(kept.get("eos_token_id"))
    if not ends or any(end not in tokenizer.end_tokens for end in ends):
        kept.pop("eos_token_id", None)  # a config that was never edited may name any id
    if isinstance(pad := kept.get("pad_token_id"), int) and pad >= config.vocab_size:
        del kept["pad_token_id"]  # its row of the embedding is not exported
    del fields["bos_token_id"]
    return fields | kept


def generation_fields(model: Fields, tokenizer: Tokenizer) -> Fields:
    """generation_config.json, or nothing if `model`, which is config.json, says it all."""
    if tokenizer.generation_config:
        return _stopping(tokenizer.generation_config, tokenizer)
    ids = {key: model[key] for key in _IDS if key in model}
    completed = _stopping(ids, tokenizer)
    return {} if completed == ids else completed


def _stopping(fields: Fields, tokenizer: Tokenizer) -> Fields:
    """The fields with all the end tokens. A base model's may lack the one that ends a turn."""
    ends = list(tokenizer.end_tokens)
    if sorted(_listed(fields.get("eos_token_id"))) == sorted(ends):
        return fields
    return fields | {"eos_token_id": ends if len(ends) > 1 else tokenizer.end_of_text}


def _listed(ids: object) -> list[int]:
    return [x for x in (ids if isinstance(ids, list) else [ids]) if type(x) is int]


def tokenizer_fields(config: ModelConfig, tokenizer: Tokenizer) -> Fields:
    """tokenizer_config.json."""
    settings: dict[str, Any] = {
        # A model's own class would rebuild the tokenizer, rather than take the JSON as it is.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": None,
        **tokenizer.special_token_roles(),
        "model_max_length": config.longest,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    # A checkpoint may come from anyone, so what it kept is sifted again.
    settings |= kept_of_tokenizer(tokenizer.hub_settings.get("tokenizer", {}), tokenizer)
    template = tokenizer.chat_template
    if template == BUILT_IN:
        template = _roles_as_in_training(tokenizer, settings) + template
    if tokenizer.named_templates:
        named = ({"default": template} | tokenizer.named_templates).items()
        settings["chat_template"] = [dict(name=name, template=text) for name, text in named if text]
    elif template:
        settings["chat_template"] = template
    return settings


def _roles_as_in_training(tokenizer: Tokenizer, settings: Fields) -> str:
    """Jinja for the built-in template. GPT-2 names a bos_token, but starts no text with it."""
    trained = tokenizer.special_token_roles()
    changed = [
        role for role in ("bos_token", "eos_token") if settings.get(role) != trained.get(role)
    ]
    names = {role: json.dumps(trained.get(role, ""), ensure_ascii=False) for role in changed}
    return "".join(f"{{%- set {role} = {name} -%}}\n" for role, name in names.items())
