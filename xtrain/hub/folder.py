"""Reading, writing and downloading a model folder. One that is read may come from anyone."""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import tokenizers
from msgspec.structs import replace

from xtrain.backend import cpu
from xtrain.backend.types import Shape
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.data.chat import ends_of_turns
from xtrain.errors import XtrainError
from xtrain.files import replace_atomically
from xtrain.hub.families import from_theirs
from xtrain.hub.layout import HEAD, Weights, links, their_tensors
from xtrain.hub.settings import (
    generation_fields,
    keep_of_model,
    kept_of_tokenizer,
    model_fields,
    tokenizer_fields,
    with_class_defaults,
)

CONFIG, TOKENIZER, SETTINGS = "config.json", "tokenizer.json", "tokenizer_config.json"
OLD_SPECIAL, OLD_ADDED = "special_tokens_map.json", "added_tokens.json"
GENERATION, TEMPLATE = "generation_config.json", "chat_template.jinja"
TEMPLATES = "additional_chat_templates"  # a folder
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_JSON_BYTES = 16 << 20
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Older files hold the causal mask and the rotary frequencies, which follow from the config.
_BUFFERS = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")


def member(folder: Path, name: str) -> Path:
    """A regular file that lies inside the folder, or among the blobs of the hub's cache."""
    path, home = folder / name, Path(os.path.realpath(folder))
    allowed = [home]
    if home.parent.name == "snapshots" and home.parents[1].name.startswith("models--"):
        allowed += [home.parents[1] / "blobs", home.parents[2] / "blobs"]
    if not any(map(Path(os.path.realpath(path)).is_relative_to, allowed)):
        raise XtrainError(f"{path} is a link that leads out of its folder: copy the file there")
    if not path.is_file():
        raise XtrainError(f"{folder} has no file {name}")
    return path


def read_folder(folder: Path) -> tuple[ModelConfig, Weights, Tokenizer]:
    config, fields = _read_config(folder)
    tokenizer = _read_tokenizer(folder, config.vocab_size, fields["model_type"])
    if tokenizer.vocab_size > config.vocab_size:
        raise XtrainError(
            f"{folder / TOKENIZER} has {tokenizer.vocab_size:,} tokens, "
            f"but vocab_size in {CONFIG} is {config.vocab_size:,}"
        )
    generation = _optional(folder, GENERATION)
    _set_end_tokens(tokenizer, fields, generation)
    keep_of_model(tokenizer, config, fields, generation)
    with contextlib.ExitStack() as files:
        sources: dict[str, _Stored] = {}  # by their short names
        for path in _weight_files(folder):
            with _errors_about(path):
                file = files.enter_context(safetensors.safe_open(path, "numpy"))
                for name in file.keys():  # noqa: SIM118
                    if _short(name) in sources:
                        raise XtrainError(f"the tensor {name} is stored twice")
                    sources[_short(name)] = _Stored(file, name)
        with _errors_about(folder):
            return config, _read_weights(config, sources), tokenizer


def _read_config(folder: Path) -> tuple[ModelConfig, dict[str, Any]]:
    fields = _read_json(member(folder, CONFIG))
    with _errors_about(folder / CONFIG):
        return from_theirs(fields), fields


# ---- Reading the tokenizer ----


def _set_end_tokens(
    tokenizer: Tokenizer, fields: dict[str, Any], generation: dict[str, Any]
) -> None:
    # The first is the one that is written: the tokenizer's usual one, if the config names it.
    ends = sorted(_ends(fields, tokenizer), key=lambda end: end != tokenizer.end_of_text)
    ends = [*(ends or tokenizer.end_tokens), *_ends(generation, tokenizer)]
    tokenizer.end_tokens = tuple(dict.fromkeys(ends))
    if tokenizer.chat_template:
        tokenizer.end_tokens = tuple(dict.fromkeys(ends + ends_of_turns(tokenizer)))


def _ends(fields: dict[str, Any], tokenizer: Tokenizer) -> list[int]:
    """A config that was never edited may name any id. Only an added token can be meant."""
    named = fields.get("eos_token_id")
    ends = [i for i in (named if isinstance(named, list) else [named]) if type(i) is int]
    added = tokenizer.backend.get_added_tokens_decoder()
    return [i for i in ends if i in added]


def _read_tokenizer(folder: Path, rows: int, model_type: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(member(folder, TOKENIZER))
    settings = _optional(folder, SETTINGS)
    if "added_tokens_decoder" not in settings:  # older folders have two more files in its place
        added = {str(i): {"content": name} for name, i in _optional(folder, OLD_ADDED).items()}
        settings |= _optional(folder, OLD_SPECIAL) | {"added_tokens_decoder": added}
    with _errors_about(folder / SETTINGS):
        try:
            tokenizer = _with_added_tokens(_without_legacy(tokenizer, settings), settings, rows)
        except (AttributeError, KeyError, TypeError) as error:
            raise XtrainError(f"its tokens are not as transformers writes them ({error})") from None
    settings = with_class_defaults(settings, model_type)
    tokenizer.hub_settings["tokenizer"] = kept_of_tokenizer(settings, tokenizer)
    tokenizer.named_templates = _read_templates(folder, settings.get("chat_template"))
    tokenizer.chat_template = tokenizer.named_templates.pop("default", "")
    tokenizer.template_tokens = _roles(tokenizer, settings) if tokenizer.chat_template else {}
    return tokenizer


def _read_templates(folder: Path, in_settings: object) -> dict[str, str]:
    """By name. Files of their own come first. The settings hold one template, or several."""
    files = {path.stem: f"{TEMPLATES}/{path.name}" for path in folder.glob(f"{TEMPLATES}/*.jinja")}
    if os.path.lexists(folder / TEMPLATE):
        files["default"] = TEMPLATE
    templates = {}
    for name, file in sorted(files.items()):
        path = member(folder, file)
        with _errors_about(path):
            templates[name] = _read_small(path).decode("utf-8-sig")
    if templates:
        return templates
    named: dict[Any, object] = {"default": in_settings}
    if isinstance(in_settings, list):
        named = {str(x.get("name")): x.get("template") for x in in_settings if isinstance(x, dict)}
    return {name: text for name, text in named.items() if isinstance(text, str)}


def _without_legacy(tokenizer: Tokenizer, settings: dict[str, Any]) -> Tokenizer:
    """Llama 2's tokenizer.json puts a space after each special token. Unless the settings say
    `legacy`, transformers puts one at the start of the text alone."""
    is_llama = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llama or settings.get("legacy"):
        return tokenizer
    spec = json.loads(tokenizer.to_json())
    normalizers = (spec["normalizer"] or {}).get("normalizers", [])
    prepends = [step["type"] for step in normalizers] == ["Prepend", "Replace"]
    if not prepends and (spec["pre_tokenizer"] or {}).get("prepend_scheme") != "always":
        return tokenizer
    scheme = "never" if settings.get("add_prefix_space") is False else "first"
    spec["normalizer"] = None
    spec["pre_tokenizer"] = dict(
        type="Metaspace", replacement="\u2581", prepend_scheme=scheme, split=False
    )
    return Tokenizer.from_json(json.dumps(spec))


def _with_added_tokens(tokenizer: Tokenizer, settings: dict[str, Any], rows: int) -> Tokenizer:
    """transformers adds the tokens that tokenizer_config.json names as it loads. One that comes
    after the embedding's `rows`, as a pad token may, is of no use to the model and stays text."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    before = backend.to_str()
    special = _special_tokens(settings)
    numbered = {int(i): entry for i, entry in (settings.get("added_tokens_decoder") or {}).items()}
    for index, entry in sorted(numbered.items()):
        bare = len(entry) == 1 and index in backend.get_added_tokens_decoder()  # no flags to set
        if index < rows and not bare:
            token = _added_token(entry, entry["content"] in special)
            backend.add_tokens([token])
            if (found := backend.token_to_id(token.content)) != index:
                raise XtrainError(
                    f"it gives {token.content!r} the id {index}, and the tokenizer {found}"
                )
    for name, entry in special.items():
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        fits = backend.token_to_id(name) is not None or backend.get_vocab_size() < rows
        if fits and name not in added:
            backend.add_tokens([_added_token(entry, special=True)])
    return tokenizer if backend.to_str() == before else Tokenizer(backend)


def _roles(tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    """What a chat template means by `bos_token` and the like, as far as the vocabulary has them."""
    entries = {role: settings.get(role) for role in _ROLES}
    names = {role: x["content"] if isinstance(x, dict) else x for role, x in entries.items()}
    return {role: x for role, x in names.items() if isinstance(x, str) and x in tokenizer.vocab}


def _special_tokens(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, in the order in which they get their ids. Each is a string, or has flags too."""
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    entries = [settings.get(key) for key in [*_ROLES, *settings] if key.endswith("_token")]
    entries += more.values() if isinstance(more, dict) else more
    entries = [{"content": entry} if isinstance(entry, str) else entry for entry in entries]
    return {entry["content"]: entry for entry in entries if isinstance(entry, dict)}


def _added_token(entry: dict[str, Any], special: bool) -> tokenizers.AddedToken:
    flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
    if special:
        flags["special"] = True
    return tokenizers.AddedToken(entry["content"], **flags)


# ---- Reading the weights ----


class _Stored(NamedTuple):
    """A tensor in an open file."""

    file: safetensors.safe_open
    name: str

    def read(self) -> np.ndarray:
        return self.file.get_tensor(self.name)


def _weight_files(folder: Path) -> list[Path]:
    if os.path.lexists(folder / WEIGHTS):
        return [member(folder, WEIGHTS)]
    if not os.path.lexists(folder / INDEX):
        raise XtrainError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}. "
            "xtrain does not open pytorch_model.bin, since a pickle can run code"
        )
    sources = _read_json(member(folder, INDEX)).get("weight_map")
    names = sorted(set(map(str, sources.values() if isinstance(sources, dict) else [sources])))
    for name in names:
        if not re.fullmatch(r"[\w. -]{1,200}\.safetensors", name, re.ASCII):
            raise XtrainError(
                f"{folder / INDEX}: weight_map holds {name!r:.200}: "
                "expected the names of .safetensors files in the same folder"
            )
    return [member(folder, name) for name in names]


def _short(name: str) -> str:
    """A model that was saved without its head lacks the first part of every name."""
    return name.removeprefix("transformer.").removeprefix("model.")


def _read_weights(config: ModelConfig, sources: dict[str, _Stored]) -> Weights:
    # A tied matrix may be stored under either of its names, or both.
    ((embedding, shape),) = next(links(config)).theirs.items()
    head = sources.pop(HEAD, None) if config.tied else None
    if head:
        sources.setdefault(_short(embedding), head)
        _check_header(head, HEAD, shape)
    # The headers alone show whether the config is true, so a false one costs no memory.
    unused = {name for name in sources if not _BUFFERS.search(f".{name}")}
    elements = 0
    for link in links(config):
        for name, shape in link.theirs.items():
            _check_header(sources.get(_short(name)), name, shape)
            unused.remove(_short(name))
            elements += math.prod(shape)
    if unused:
        raise XtrainError(f"the tensor {sources[min(unused)].name} has no place in this model")
    if 4 * elements > (free := cpu.free_memory()):
        raise XtrainError(
            f"its weights take {elements / 2**28:,.1f} GiB of memory, "
            f"and the machine has {free / 2**30:,.1f} GiB free"
        )
    if head and not np.array_equal(head.read(), sources[_short(embedding)].read()):
        raise XtrainError(f"tie_word_embeddings is true, but {HEAD} differs from {embedding}")
    weights = {}
    for link in links(config):
        weights[link.ours] = link.join([sources[_short(name)].read() for name in link.theirs])
        if link.zeros and weights.pop(link.ours).any():
            raise XtrainError(f"the tensor {min(link.theirs)} has no place, unless it is zeros")
    return weights


def _check_header(source: _Stored | None, name: str, shape: Shape) -> None:
    if source is None:
        raise XtrainError(f"the tensor {name} is missing")
    header = source.file.get_slice(source.name)
    if (found := tuple(header.get_shape())) != shape:
        raise XtrainError(f"the tensor {name} has shape {found}, but {CONFIG} implies {shape}")
    if (dtype := header.get_dtype()) not in ("F32", "BF16", "F16", "F64"):
        raise XtrainError(f"the tensor {name} is {dtype}: expected F32, BF16, F16 or F64")


# ---- Reading small files ----


def _optional(folder: Path, name: str) -> dict[str, Any]:
    return _read_json(member(folder, name)) if os.path.lexists(folder / name) else {}


def _read_small(path: Path) -> bytes:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise XtrainError(f"it is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    return path.read_bytes()


def _read_json(path: Path) -> dict[str, Any]:
    with _errors_about(path):
        if not isinstance(found := json.loads(_read_small(path)), dict):
            raise ValueError("expected a JSON object")
        return found


@contextlib.contextmanager
def _errors_about(path: Path) -> Iterator[None]:
    try:
        yield
    except XtrainError as error:
        raise XtrainError(f"cannot use {path}: {error}") from None
    except (safetensors.SafetensorError, ValueError, RecursionError) as error:
        raise XtrainError(f"{path} is damaged, or only partly downloaded: {error}") from None


# ---- Writing and downloading ----


def write_folder(folder: Path, config: ModelConfig, weights: Weights, tokenizer: Tokenizer) -> None:
    config = replace(config, vocab_size=tokenizer.vocab_size)
    fields = model_fields(config, tokenizer)
    texts = tokenizer_files(config, tokenizer)
    if generation := generation_fields(fields, tokenizer):
        texts[GENERATION] = json.dumps(generation, indent=2)
    texts[CONFIG] = json.dumps(fields, indent=2)  # last, so that a folder which has it is whole
    tensors = their_tensors(config, weights)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with replace_atomically(folder / WEIGHTS) as temporary:
            safetensors.numpy.save_file(tensors, temporary, {"format": "pt"})
        for name, text in texts.items():
            with replace_atomically(folder / name) as temporary:
                temporary.write_text(text + "\n", "utf-8")
        shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors keeps its files private
    except (OSError, safetensors.SafetensorError) as error:
        for name in (WEIGHTS, *texts):
            (folder / name).unlink(missing_ok=True)
        raise XtrainError(f"cannot write {folder}: {error}") from None


def tokenizer_files(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, str]:
    """Their texts, by name."""
    settings = tokenizer_fields(config, tokenizer)
    return {TOKENIZER: tokenizer.to_json(chat=False), SETTINGS: json.dumps(settings, indent=2)}


def download(name: str) -> Path:
    """A model's folder in the hub's cache. One that cannot be mapped costs only its config."""
    missing = f"there is no folder {name} in {os.getcwd()}"
    try:
        from huggingface_hub import hf_hub_download, snapshot_download
    except ImportError:
        raise XtrainError(
            f"{missing}. If that is a model on the hub: pip install huggingface_hub"
        ) from None
    try:
        folder = Path(hf_hub_download(name, CONFIG)).parent
        _read_config(folder)
        wanted = [CONFIG, TOKENIZER, SETTINGS, OLD_SPECIAL, OLD_ADDED, GENERATION, TEMPLATE]
        wanted += [f"{TEMPLATES}/*.jinja", WEIGHTS, INDEX, "model-*.safetensors"]
        return Path(snapshot_download(name, revision=folder.name, allow_patterns=wanted))
    except XtrainError:
        raise
    except Exception as error:  # which kinds, depends on the library's HTTP client
        reason = " ".join(str(error).split())[:400]
        raise XtrainError(
            f"{missing}, and no model of that name could be had from the hub ({reason})"
        ) from None
