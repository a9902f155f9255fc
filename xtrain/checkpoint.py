"""The checkpoint format, as docs/formats.md describes it: a safetensors file, and no pickle."""

import dataclasses
import json
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from xtrain.config import Config, config_from_dict, config_to_dict
from xtrain.data import Tokenizer
from xtrain.data.sources import inside
from xtrain.errors import Diverged, XtrainError
from xtrain.files import InUse, replace_atomically
from xtrain.models.sizes import weight_count
from xtrain.optim.loss_scale import MOST

LAST, BEST, BASE = "checkpoint.safetensors", "best.safetensors", "base.safetensors"
FORMAT_VERSION = 3  # the newest. A file is written in the oldest that can hold it
_EXACT_TYPES = ("I64", "I32", "BOOL")  # which format 3 has besides float32
FROM_PYTHON = (
    "it holds a custom model, which only its own code can build. Add model.family=file.py:Class, "
    "or in Python, train(folder, model=...) returns a trainer with these weights"
)
_Amount = Annotated[float, msgspec.Meta(ge=0)]
# The entries of the metadata that are JSON, and what each must be.
_FACTS: dict[str, Any] = {
    "step": Annotated[int, msgspec.Meta(ge=0, le=10**9)],
    "seconds": _Amount,
    "val_loss": float | None,
}
_Count = Annotated[float, msgspec.Meta(ge=0, le=2**32)]
_Sequences = Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None
LossScaleState = tuple[Annotated[float, msgspec.Meta(ge=1, le=MOST)], _Count, _Count]
Groups = dict[str, tuple[float | None, float | None]]  # by parameter: its own lr and weight decay
Part = Literal["model", "optimizer", "corpus", "loss", "objective", "schedule", "groups"]


@dataclasses.dataclass
class Checkpoint:
    config: Config
    tokenizer: Tokenizer
    step: int
    weights: dict[str, np.ndarray]
    optimizer: dict[str, np.ndarray]  # empty in best.safetensors
    corpus: str = ""  # the fingerprint of the tokens trained on
    sequences: int | None = None  # how many of its shuffled rows are used up
    seconds: float = 0.0
    val_loss: float | None = None
    custom_parts: list[str] = dataclasses.field(default_factory=list)  # not made from `config`
    sources: dict[str, str] = dataclasses.field(default_factory=dict)  # each file's SHA-256
    stock: bool = False  # whether a model from Python was one of ours, except for what it froze
    loss_scale: LossScaleState | None = None  # only in fp16
    groups: Groups = dataclasses.field(default_factory=dict)
    buffers: Collection[str] = ()  # names among the weights, which may be infinite; not stored
    base: str = ""  # to `save`: the checksum of the file that has the rest of the weights

    @property
    def model_from_python(self) -> bool:
        return "model" in self.custom_parts and not self.stock

    @property
    def model_name(self) -> str:
        return "from Python" if self.model_from_python else self.config.model.family


def checksum(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    total = 0
    for key in sorted(metadata.keys() - {"crc32"}):
        total = zlib.crc32((key + metadata[key]).encode(), total)
    for name in sorted(tensors):
        total = zlib.crc32(name.encode(), total)
        total = zlib.crc32(np.ascontiguousarray(tensors[name]).data, total)
    return f"{total:08x}"


def save(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"model.{name}": x for name, x in checkpoint.weights.items()}
    tensors |= {f"optim.{name}": x for name, x in checkpoint.optimizer.items()}
    # Weights whose squares overflow are finite, and yet no step can follow them.
    squares = [
        np.vdot(x, x) for name, x in checkpoint.weights.items() if name not in checkpoint.buffers
    ]
    if not all(np.isfinite(x).all() for x in [*squares, *checkpoint.optimizer.values()]):
        raise Diverged(checkpoint.step, "the weights have overflowed", "Try a lower optim.lr")
    metadata = {key: json.dumps(getattr(checkpoint, key)) for key in _FACTS} | {
        "format_version": "1",
        "config": json.dumps(config_to_dict(checkpoint.config)),
        "tokenizer": checkpoint.tokenizer.to_json(),
        "corpus": checkpoint.corpus,
        "sequences": json.dumps(checkpoint.sequences),
        "own": json.dumps(checkpoint.custom_parts),
        "sources": json.dumps(checkpoint.sources),
        "stock": json.dumps(checkpoint.stock),
    }
    if checkpoint.loss_scale:
        metadata["loss_scale"] = json.dumps(checkpoint.loss_scale)
    if checkpoint.groups:
        metadata["groups"] = json.dumps(checkpoint.groups)
    if checkpoint.base:
        metadata |= {"format_version": "2", "base": checkpoint.base}
    _write(path, metadata, tensors)


def save_base(path: Path, weights: dict[str, np.ndarray]) -> str:
    """Returns the checksum, by which checkpoints know their base."""
    return _write(path, {"format_version": "2"}, {f"base.{k}": x for k, x in weights.items()})


def load_base(path: Path, wanted: str = "") -> tuple[str, dict[str, np.ndarray]]:
    """The checksum, which must be `wanted` if that is given, and the weights."""
    try:
        metadata, tensors = _read(path) if inside(path).is_file() else ({}, {})
    except (XtrainError, OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        problem = f"is damaged ({str(error)[:300]})"
    else:
        if metadata and wanted in ("", metadata["crc32"]):
            return metadata["crc32"], _part(tensors, "base.")
        problem = "is another run's" if metadata else "is missing"
    raise XtrainError(
        f"its frozen weights belong in {path}, which {problem}. Put the {BASE} of its run beside it"
    )


def _write(path: Path, metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    if any(x.dtype.kind in "ib" for x in tensors.values()):
        metadata["format_version"] = "3"
    metadata["crc32"] = checksum(metadata, tensors)
    try:
        with replace_atomically(path) as temporary:
            safetensors.numpy.save_file(tensors, temporary, metadata)
    except InUse:
        raise
    except (OSError, safetensors.SafetensorError) as error:
        raise XtrainError(f"cannot write {path}: {error}") from None
    return metadata["crc32"]


def load(path: Path, own_model: bool = False) -> Checkpoint:
    """With `own_model`, the caller will build the model, and the weights need not be of ours."""
    try:
        metadata, tensors = _read(path)
        if _part(tensors, "base."):
            raise XtrainError("it holds only a run's frozen weights. Name the run's folder")
        base = load_base(path.with_name(BASE), metadata["base"])[1] if "base" in metadata else {}
        scale = metadata.get("loss_scale")
        found = Checkpoint(
            config=config_from_dict(json.loads(metadata["config"])),
            tokenizer=Tokenizer.from_json(metadata["tokenizer"]),
            weights=base | _part(tensors, "model."),
            optimizer=_part(tensors, "optim."),
            corpus=metadata["corpus"],
            sequences=msgspec.json.decode(metadata.get("sequences", "null"), type=_Sequences),
            custom_parts=msgspec.json.decode(metadata["own"], type=list[Part]),
            sources=msgspec.json.decode(metadata.get("sources", "{}"), type=dict[str, str]),
            stock=metadata.get("stock") == "true",
            loss_scale=msgspec.json.decode(scale, type=LossScaleState) if scale else None,
            groups=msgspec.json.decode(metadata.get("groups", "{}"), type=Groups),
            **{key: msgspec.json.decode(metadata[key], type=kind) for key, kind in _FACTS.items()},
        )
        _check_sizes(found, own_model)
        return found
    except (XtrainError, OSError) as error:
        raise XtrainError(f"cannot use {path}: {error}") from None
    except KeyError as error:
        raise XtrainError(f"{path} is damaged: its metadata has no {error}") from None
    except (safetensors.SafetensorError, msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise XtrainError(f"{path} is damaged: {str(error)[:200]}") from None


def supersedes(last: Path, best: Path) -> bool:
    """Whether a run went on with other data or a longer context than its best weights know."""
    try:
        with safetensors.safe_open(last, "numpy") as a, safetensors.safe_open(best, "numpy") as b:
            new, old = a.metadata() or {}, b.metadata() or {}
        contexts = {json.loads(x["config"])["model"]["context"] for x in (new, old)}
        has_changed = new["corpus"] != old["corpus"] or len(contexts) > 1
        return has_changed and int(new["step"]) > int(old["step"])
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError):
        return False  # `load` says what is wrong with the one that is used


def _read(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    with safetensors.safe_open(path, "numpy") as file:
        metadata, names = file.metadata() or {}, file.keys()
        if "format_version" not in metadata:
            raise XtrainError("it is not an xtrain checkpoint")
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise XtrainError(
                f"it has format version {version}, and this xtrain reads up to {FORMAT_VERSION}. "
                "Upgrade xtrain"
            )
        allowed = ("F32", *_EXACT_TYPES) if version >= 3 else ("F32",)
        if any(file.get_slice(name).get_dtype() not in allowed for name in names):
            raise ValueError("a tensor is not float32")
        tensors = {name: file.get_tensor(name) for name in names}
    if checksum(metadata, tensors) != metadata["crc32"]:
        raise ValueError("its checksum does not match")
    return metadata, tensors


def _part(tensors: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}


def _check_sizes(found: Checkpoint, own_model: bool) -> None:
    """Without this, a small file could describe a model that takes any amount of memory."""
    model, held = found.config.model, sum(x.size for x in found.weights.values())
    if found.tokenizer.vocab_size > model.vocab_size:
        raise XtrainError(
            f"its tokenizer has {found.tokenizer.vocab_size:,} tokens, "
            f"and its model only {model.vocab_size:,}"
        )
    if model.is_stock and not found.model_from_python and weight_count(model) > held:
        raise ValueError(f"it describes {weight_count(model):,} weights, and holds {held:,}")
    if found.model_from_python and not own_model:
        raise XtrainError(FROM_PYTHON)
