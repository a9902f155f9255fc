"""A config from a file, a preset, overrides or a dict, and back."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from xtrain.config import options, scaling
from xtrain.config.keys import Config
from xtrain.config.parsing import read_toml, show, types_of, unknown
from xtrain.errors import XtrainError

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("presets/*.toml"))}
KEYS = [f"{name}.{key}" for name, kind in types_of(Config).items() for key in types_of(kind)]
_OPTIONS = "model.options."
# A stored config.toml may lack these, and still be whole.
OPTIONAL_KEYS = {"optim.groups", "optim.momentum_start", "optim.momentum_warmup"}
OPTIONAL_KEYS |= {"optim.weight_decay_schedule", "optim.embedding_lr", "data.mix"}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a TOML file or a preset, with `section.key=value` overrides on top."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path) or not os.path.exists(path):
        if str(source) not in PRESETS:
            raise unknown("config file or preset", str(source), PRESETS)
        path = PRESETS[str(source)]
    return config_from_dict(_flatten(read_toml(path)) | parse_overrides(overrides))


def typed_keys(source: str | Path) -> set[str]:
    """The keys that a user wrote in this file. A preset has none, and neither has a listing of
    every key, such as a run's config.toml, which shows by its whole [optim] section."""
    if not os.path.isfile(path := Path(os.path.expanduser(source))):
        return set()
    keys = set(_flatten(read_toml(path)))
    whole_section = {key for key in KEYS if key.startswith("optim.")} - OPTIONAL_KEYS
    return set() if keys >= whole_section else keys


def changed_keys(old: Config, new: Config) -> set[str]:
    before, after = (_flatten(config_to_dict(config)) for config in (old, new))
    return {key for key in KEYS if before[key] != after[key]}


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """A copy of the config with `section.key=value` overrides, which may come in any order."""
    values, changes = _flatten(config_to_dict(config)), parse_overrides(overrides)
    by_rule = _with_auto(values, given=())
    edited = [key for key in config.train.auto if values[key] != by_rule[key]]  # from Python
    return _build(_with_auto(values | changes, given=[*edited, *changes]))


def scaled(config: Config, layers: int, tokens: float, corpus_tokens: int) -> Config:
    """With the keys of `train.auto` settled, for this depth and a run on so many tokens."""
    values = _flatten(config_to_dict(config)) | {"model.layers": layers}
    values = _with_auto(values, ["model.layers"], tokens, epochs=tokens / corpus_tokens)
    return _build(values | {"train.auto": ()})


def config_from_dict(sections: Mapping[str, Any]) -> Config:
    """From `{"train": {"steps": 5}, ...}`. Keys that are left out take their defaults."""
    values = _flatten(sections)
    return _build(_with_auto(values, given=values))


def config_to_dict(config: Config) -> dict[str, dict[str, Any]]:
    """Every key, in the form that `config_from_dict` reads."""
    return msgspec.to_builtins(config)


def config_to_toml(config: Config) -> str:
    """Every key, as the text of a TOML file."""
    import tomli_w

    sections = config_to_dict(config)
    if not config.optim.groups:  # after `groups = []`, TOML allows no `[[optim.groups]]`
        del sections["optim"]["groups"]
    if not config.data.mix:
        del sections["data"]["mix"]
    return tomli_w.dumps(sections)


def _flatten(sections: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(sections, Mapping):
        raise XtrainError(f"a config is a table of sections, not {show(sections)}")
    values: dict[str, Any] = {}
    for name, section in sections.items():
        if isinstance(section, Mapping):
            values |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            values[str(name)] = section
    return values


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        key = key.strip().removeprefix("--")
        if not equals:
            raise XtrainError(f"{show(override)}: expected section.key=value, with no spaces")
        if f"{key}.".startswith(_OPTIONS):
            values[key] = _option(key, value)
            continue
        # Some shells pass quotes on. In a prompt they are part of the text.
        if key != "train.prompt" and len(value) > 1 and value[0] == value[-1] in "'\"":
            value = value[1:-1]
        values[key] = value
    if "train.steps" in values:  # it takes the place of a budget in the file
        values.setdefault("train.minutes", 0)
    return values


def _option(key: str, text: str) -> Any:
    try:
        return options.typed(text)
    except XtrainError as error:
        raise XtrainError(f"{key}: {error}") from None


def _with_entry(table: Any, dotted: str, value: Any) -> dict[str, Any]:
    """A copy of `table`. As in TOML, the dots of `a.b` lead into tables."""
    name, _, rest = dotted.partition(".")
    table = dict(dict.items(table)) if isinstance(table, dict) else {}
    return table | {name: _with_entry(table.get(name), rest, value) if rest else value}


def _with_auto(
    values: dict[str, Any], given: Collection[str], tokens: float = 0, epochs: float = 1
) -> dict[str, Any]:
    """The keys that are `given` leave `train.auto`, and the scaling rule sets those that stay."""
    listed = _typed("train.auto", values)
    for key in listed:
        if key not in scaling.KEYS:
            raise unknown("key in train.auto", key, scaling.KEYS)
    auto = [key for key in listed if key not in given]
    if auto:
        fixed = {key: _typed(key, values) for key in scaling.NUMBERS if key not in auto}
        chosen = scaling.keys_for(fixed, tokens, epochs)
        values = values | {key: chosen[key] for key in auto}
    return values | {"train.auto": auto}


def _typed(dotted: str, values: Mapping[str, Any]) -> Any:
    name, key = dotted.split(".")
    section = types_of(Config)[name]
    return section.typed(key, values[dotted]) if dotted in values else getattr(section(), key)


def _build(values: dict[str, Any]) -> Config:
    sections: dict[str, dict[str, Any]] = {name: {} for name in types_of(Config)}
    for dotted, value in values.items():
        if dotted.startswith(_OPTIONS) and "" not in dotted.split(".") and len(dotted) < 200:
            value = _with_entry(sections["model"].get("options"), dotted[len(_OPTIONS) :], value)
            dotted = "model.options"
        if dotted not in KEYS:
            raise unknown("key", dotted, KEYS)
        name, key = dotted.split(".")
        sections[name][key] = value
    return Config(**{name: kind(**sections[name]) for name, kind in types_of(Config).items()})
